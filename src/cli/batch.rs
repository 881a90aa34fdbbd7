//! `generate batch`: runs a file of prompts.

use std::fs::File;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, bail};
use next_token::batch::{Batch, Destination, Progress, Shard};
use next_token::records::{InputOptions, OutputFormat};
use next_token::{Error, Limits, LoadOptions, Settings};
use same_file::Handle;

use super::Status;

#[derive(clap::Args)]
pub struct Args {
    /// Text with a prompt on each line, JSON Lines, a JSON array, CSV or TSV; - for standard input
    file: PathBuf,
    /// The results file; running the same command again resumes it. By default, standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The results' format; by default the output's extension tells
    #[arg(long, value_enum)]
    format: Option<OutputFormat>,
    /// Start again instead of resuming
    #[arg(long)]
    overwrite: bool,
    /// Run only part I of N, counted from 0; needs --seed
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    #[command(flatten)]
    input: InputOptions,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    model: LoadOptions,
}

impl Args {
    pub fn run(self, status: Status) -> Result<()> {
        self.settings.validate()?;
        let ending = self.output.as_deref().and_then(Path::extension).unwrap_or_default();
        if ["xlsx", "xls", "ods"].iter().any(|workbook| ending.eq_ignore_ascii_case(workbook)) {
            let problem = "cannot be a workbook; name a .csv file, which spreadsheets open".into();
            bail!(Error::Setting { name: "output", problem });
        }
        let batch = Batch::new(status.open(&self.file, &self.input)?, self.settings, self.shard)?;
        for name in batch.setting_fields() {
            status.note(format_args!("reading {name:?} as a decoding setting; rename it if it is data"));
        }
        let mut model = status.load(self.model)?;

        let is_stdout = |path: &Path| {
            path == "-" || path.is_file() && Handle::from_path(path).ok() == Handle::stdout().ok()
        };
        let path = self.output.as_deref().filter(|path| !is_stdout(path));
        let format = self.format.or(path.map(OutputFormat::of)).unwrap_or_default();
        let mut stream: Box<dyn Write>;
        let destination = match path {
            Some(path) if !path.exists() || path.is_file() || path.is_dir() => {
                Destination::File { path, overwrite: self.overwrite }
            }
            pipe => {
                stream = if let Some(pipe) = pipe {
                    Box::new(File::options().append(true).open(pipe)?)
                } else {
                    Box::new(stdout())
                };
                Destination::Stream(&mut stream)
            }
        };

        let bar = status.bar(batch.prompts(), "{wide_bar} {pos}/{len} prompts, {msg}, {eta} left")?;
        let (start, mut started, mut first_error) = (Instant::now(), false, None);
        let speed = |progress: &Progress| {
            format!("{:.0} tokens/s", progress.tokens as f64 / start.elapsed().as_secs_f64())
        };
        let end = batch.run(&mut model, self.limits, (destination, format), |progress, error| {
            bar.set_position(progress.prompts);
            bar.set_message(speed(progress));
            if !std::mem::replace(&mut started, true) {
                let resumed = if progress.records > 0 {
                    format!("; {} records are already done", progress.records)
                } else {
                    String::new()
                };
                bar.suspend(|| status.note(format_args!("seed {}{resumed}", progress.seed)));
                bar.reset_eta();
            }
            first_error = first_error.take().or(error.map(String::from));
        })?;
        bar.finish_and_clear();
        status.note(format_args!("{} records, {} new tokens, {}", end.records, end.tokens, speed(&end)));
        if end.failed > 0 {
            let example = first_error.map(|error| format!(", such as: {error}")).unwrap_or_default();
            bail!("{} of {} records failed, and have an `error` field{example}", end.failed, end.records);
        }
        Ok(())
    }
}
