//! Everything that goes to stderr: notices and progress bars.

use std::fmt::Display;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use next_token::records::{Input, InputOptions};
use next_token::{DownloadProgress, LoadOptions, Model};

/// A bar for a file smaller than this would only flicker.
const SMALLEST_SHOWN_DOWNLOAD: u64 = 4 << 20;

#[derive(Clone, Copy)]
pub struct Status {
    quiet: bool,
}

impl Status {
    pub fn new(quiet: bool) -> Self {
        Self { quiet }
    }

    pub fn note(self, message: impl Display) {
        if !self.quiet {
            writeln!(std::io::stderr(), "{}", console::style(message).for_stderr().dim()).ok();
        }
    }

    /// A bar, which shows only on a terminal.
    pub fn bar(self, length: u64, template: &str) -> Result<ProgressBar> {
        let bar = if self.quiet { ProgressBar::hidden() } else { ProgressBar::new(length) };
        Ok(bar.with_style(ProgressStyle::with_template(template)?).with_finish(ProgressFinish::AndClear))
    }

    /// Opens a file of prompts, saying what was taken for a table's header if that was a choice.
    pub fn open(self, path: &Path, options: &InputOptions) -> Result<Input> {
        let input = Input::open(path, options)?;
        if let Some((line, column)) = input.header().filter(|&header| header != (1, "prompt")) {
            self.note(format_args!("reading the column {column:?}, under the header on line {line}"));
        }
        Ok(input)
    }

    /// Loads a model, showing any download.
    pub fn load(self, mut options: LoadOptions) -> Result<Model> {
        let bar = self.bar(0, "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        let shown = std::sync::Mutex::new(String::new());
        options.source.on_progress = Some(Arc::new(move |DownloadProgress { file, done, total }| {
            let Some(mut shown) = shown.lock().ok().filter(|_| total >= SMALLEST_SHOWN_DOWNLOAD) else {
                return;
            };
            if *shown != file {
                *shown = file.into();
                self.note(format_args!("downloading {file} ({} MiB)", total >> 20));
                bar.reset();
                bar.set_length(total);
            }
            bar.set_position(done);
            if done == total {
                bar.finish_and_clear();
            }
        }));
        Ok(Model::load_with(&options)?)
    }
}
