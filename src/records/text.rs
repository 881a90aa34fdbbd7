//! A text file as people save it, read as UTF-8 with plain line ends.

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::{Error, LONGEST_PROMPT, Result};

pub const NOT_UTF8: &str = "is not UTF-8 text; save the file as UTF-8 (in Excel, CSV UTF-8)";

/// Follows a byte-order mark, turns CRLF and CR into LF, and counts lines. Bytes that are not
/// UTF-8 pass through, for the caller to report with their line.
pub struct TextReader<'a> {
    decoded: BufReader<Box<dyn Read + 'a>>,
    /// The line of the next byte, from 1.
    pub line: u64,
    after_return: bool,
}

impl<'a> TextReader<'a> {
    pub fn new(bytes: impl Read + 'a) -> Self {
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Self { decoded: BufReader::new(Box::new(decoded)), line: 1, after_return: false }
    }
}

impl BufRead for TextReader<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if std::mem::take(&mut self.after_return) && self.decoded.fill_buf()?.starts_with(b"\n") {
            self.decoded.consume(1);
        }
        let bytes = self.decoded.fill_buf()?;
        // A short view keeps this search cheap for callers that take a byte at a time.
        let bytes = &bytes[..bytes.len().min(64)];
        match bytes.iter().position(|byte| matches!(byte, b'\r' | 0)) {
            Some(0) if bytes[0] == 0 => Err(io::Error::other(format!(
                "line {} has a zero byte, so this is not UTF-8 text; save it as UTF-8, or a workbook as CSV",
                self.line
            ))),
            Some(0) => Ok(b"\n"),
            end => Ok(&bytes[..end.unwrap_or(bytes.len())]),
        }
    }

    fn consume(&mut self, count: usize) {
        let bytes = &self.decoded.buffer()[..count];
        self.line += bytes.iter().filter(|byte| matches!(byte, b'\n' | b'\r')).count() as u64;
        self.after_return |= bytes == b"\r";
        self.decoded.consume(count);
    }
}

impl Read for TextReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

/// Reads all of a file or pipe as one prompt, less one final line end. `name` is for errors.
pub fn read_prompt(bytes: impl Read, name: &Path) -> Result<String> {
    let mut text = Vec::new();
    TextReader::new(bytes).take(LONGEST_PROMPT as u64 + 2).read_to_end(&mut text).map_err(Error::io(name))?;
    text.pop_if(|last| *last == b'\n');
    if text.len() > LONGEST_PROMPT {
        return Err(Error::file(
            name,
            format!("is longer than the limit of {LONGEST_PROMPT} bytes for a prompt"),
        ));
    }
    to_text(text, 1, name)
}

/// Checks that `bytes`, which begin on line `first_line` of the file `name`, are UTF-8.
pub fn to_text(bytes: Vec<u8>, first_line: u64, name: &Path) -> Result<String> {
    String::from_utf8(bytes).map_err(|error| {
        let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = first_line + before.iter().filter(|&&byte| byte == b'\n').count() as u64;
        Error::file(name, format!("line {line} {NOT_UTF8}"))
    })
}
