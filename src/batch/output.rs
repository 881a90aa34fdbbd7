//! The results file: locked, only ever appended to, and cut back to its last whole record on resuming.

use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::state::State;
use super::{COLUMNS, Progress};
use crate::records::{Encoder, Input, OutputFormat};
use crate::{Error, Result};

pub struct OutputFile {
    file: File,
    path: PathBuf,
    /// The end of the last whole record.
    length: u64,
}

/// What an earlier run left in the file.
struct Found {
    progress: Progress,
    length: u64,
    /// Whether anything but a torn record follows the whole ones.
    has_foreign_part: bool,
}

impl OutputFile {
    /// Opens the file to carry on the run that `wanted` describes, or to start it.
    pub fn open(
        path: &Path,
        input: &Input,
        mut wanted: State,
        encoder: &Encoder,
        overwrite: bool,
    ) -> Result<(Self, Progress)> {
        let refuse = |problem: &str| Err(Error::file(path, problem));
        let existed = path.exists();
        if existed && same_file::is_same_file(path, input.path()).map_err(Error::io(path))? {
            return refuse("is the input; choose another --output");
        }
        let state_path = State::path_beside(path);
        State::read(&state_path)?;
        let file =
            File::options().read(true).append(true).create(true).open(path).map_err(Error::io(path))?;
        // Some network file systems have no locks, which is no reason not to run.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return refuse("is being written by another run; wait for it, or choose another --output");
        }
        let metadata = file.metadata().map_err(Error::io(path))?;
        let saved = State::read(&state_path)?.filter(|_| existed);
        let scanned = saved
            .as_ref()
            .map(|saved| scan(&file, saved.output_format, Progress::new(saved.seed, saved.shard)));
        let mut output =
            Self { path: path.into(), length: 0, file: file.try_clone().map_err(Error::io(path))? };

        let not_ours = "exists, and this program did not write it; move it, or choose another --output";
        let progress = match saved.zip(scanned.transpose().map_err(Error::io(path))?) {
            None if metadata.len() > 0 => return refuse(not_ours),
            Some((_, found)) if found.has_foreign_part && found.length == 0 => return refuse(not_ours),
            Some((saved, found)) if !overwrite => match wanted.differences(&saved).join("; ") {
                _ if found.has_foreign_part => {
                    let records = found.progress.records;
                    return refuse(&format!(
                        "was changed after its first {records} records; undo that, or add --overwrite to start again"
                    ));
                }
                differences if differences.is_empty() => {
                    (output.length, wanted) = (found.length, saved);
                    Some(found.progress)
                }
                _ if found.progress.records == 0 => None,
                differences => {
                    return refuse(&format!(
                        "holds another run: {differences}. Add --overwrite to start again"
                    ));
                }
            },
            _ => None,
        };
        // Emptied first, so that old records never stand beside a new state.
        if metadata.len() != output.length {
            output.file.set_len(output.length).map_err(Error::io(path))?;
        }
        if progress.is_none() {
            output.sync()?;
            wanted.write(&state_path, metadata.permissions())?;
        }
        if output.length == 0 {
            output.append(&encoder.header().map_err(Error::io(path))?)?;
        }
        Ok((output, progress.unwrap_or(Progress::new(wanted.seed, wanted.shard))))
    }

    pub fn append(&mut self, record: &[u8]) -> Result<()> {
        if let Err(cause) = self.file.write_all(record) {
            self.file.set_len(self.length).ok();
            return Err(Error::file(
                &self.path,
                format!("{cause}; the finished records are kept, and the same command carries on"),
            ));
        }
        self.length += record.len() as u64;
        Ok(())
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_all().map_err(Error::io(&self.path))
    }
}

/// Counts the whole records, which must be the ones that `progress` expects, in order.
fn scan(file: &File, format: OutputFormat, progress: Progress) -> io::Result<Found> {
    let (mut reader, mut record) = (BufReader::new(file), Vec::new());
    let mut found = Found { progress, length: 0, has_foreign_part: false };
    let mut in_quotes = false;
    loop {
        let start = record.len();
        if reader.read_until(b'\n', &mut record)? == 0 || !record.ends_with(b"\n") {
            // A power cut can leave zeros where the last bytes should be.
            let torn = record.split(|&byte| byte == 0).next().unwrap_or_default();
            found.has_foreign_part = !begins_as_ours(torn, format, found.length == 0);
            return Ok(found);
        }
        in_quotes ^= format != OutputFormat::Json
            && record[start..].iter().filter(|&&byte| byte == b'"').count() % 2 == 1;
        if in_quotes {
            continue;
        }
        let is_header = found.length == 0 && format != OutputFormat::Json;
        match place(&record, format) {
            _ if is_header && begins_as_ours(&record, format, true) => {}
            Some(Place { index, sample, error }) if !is_header && found.progress.expects(index, sample) => {
                found.progress.count(index, sample, error.is_some());
            }
            _ => return Ok(Found { has_foreign_part: true, ..found }),
        }
        found.length += record.len() as u64;
        record.clear();
    }
}

/// Whether `bytes` start as a record or header of ours does, as far as they go.
fn begins_as_ours(bytes: &[u8], format: OutputFormat, is_first: bool) -> bool {
    let agrees = |start: &[u8]| bytes.iter().zip(start).all(|(a, b)| a == b);
    match format.delimiter() {
        None => agrees(b"{\"index\":"),
        Some(delimiter) if is_first => {
            agrees(format!("\"index\"{0}\"id\"{0}\"sample\"", char::from(delimiter)).as_bytes())
        }
        Some(_) => bytes.first().is_none_or(u8::is_ascii_digit),
    }
}

#[derive(Deserialize)]
struct Place {
    index: u64,
    sample: Option<usize>,
    error: Option<String>,
}

fn place(record: &[u8], format: OutputFormat) -> Option<Place> {
    let Some(delimiter) = format.delimiter() else { return serde_json::from_slice(record).ok() };
    let mut reader = csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).from_reader(record);
    reader.records().next()?.ok()?.deserialize(Some(&COLUMNS.as_slice().into())).ok()
}
