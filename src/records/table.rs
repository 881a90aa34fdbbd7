//! CSV and TSV as spreadsheets save them and people type them.

use std::io::{self, Read};

use csv::ByteRecord;
use serde_json::{Map, Value};

use super::canonical;
use super::input::{InputFormat, LARGEST_RECORD, Row, too_large};
use super::text::{NOT_UTF8, TextReader};

/// The header may have this many rows of titles and notes above it.
const MOST_TITLE_ROWS: usize = 20;

/// Never in a text file. With it, a table of one column keeps its commas.
const NO_DELIMITER: u8 = 0;

/// Where a table's header is, and what it says.
#[derive(Clone)]
pub struct Layout {
    delimiter: u8,
    /// Whether a space follows each delimiter, as in a table typed by hand.
    spaced: bool,
    pub header_line: u64,
    columns: Vec<String>,
    pub prompt_column: String,
}

/// Whether a line of plain text is more likely the header of a table.
pub fn looks_like_header(line: &str) -> bool {
    let cells: Vec<_> = line.split([',', ';', '\t']).map(|cell| canonical(cell.trim_matches('"'))).collect();
    cells.len() > 1 && cells.iter().any(|cell| cell == "prompt" || cell == "text")
}

impl Layout {
    /// Finds the header in the `start` of a file: a row that has one of `names`, or failing that,
    /// if we `may_guess`, the first row if it has just one column besides `id`.
    pub fn find(
        start: &[u8],
        format: InputFormat,
        names: &[String],
        may_guess: bool,
    ) -> Result<Self, String> {
        let delimiters = if format == InputFormat::Tsv { *b"\t,;|" } else { *b",;\t|" };
        let rows: Vec<Self> =
            delimiters.into_iter().flat_map(|delimiter| Self::candidates(start, delimiter)).collect();
        // A line splits best at the true delimiter.
        let widest_on = |line: u64| {
            rows.iter().rev().filter(|row| row.header_line == line).max_by_key(|row| row.columns.len())
        };
        let first =
            rows.iter().map(|row| row.header_line).min().and_then(widest_on).ok_or("has no header")?;
        let column = |row: &Self| {
            names.iter().find_map(|name| row.named().find(|column| canonical(column) == *name).cloned())
        };
        let mut headers: Vec<_> =
            rows.iter().filter(|row| column(row).is_some() && row.stands_out(&rows)).collect();
        headers.sort_by_key(|row| (row.header_line, std::cmp::Reverse(row.columns.len())));
        // The first of them is the header, unless it is a one-word title right above a wider one.
        let header = headers.first().map(|&top| {
            let follows = |row: &Self| {
                rows.iter().all(|other| {
                    other.delimiter != row.delimiter
                        || !(top.header_line + 1..row.header_line).contains(&other.header_line)
                })
            };
            let wider = headers.iter().find(|row| follows(row) && row.named().count() > 1 && !row.spaced);
            *wider.filter(|_| top.named().count() == 1).unwrap_or(&top)
        });
        let (header, prompt_column) = match header.and_then(|header| Some((header, column(header)?))) {
            Some(found) => found,
            None => (first, first.only_column(names, may_guess)?),
        };
        let mut seen = std::collections::HashSet::new();
        if let Some(twice) = header.named().find(|column| !seen.insert(canonical(column))) {
            return Err(format!("line {} has two columns named {twice:?}; rename one", header.header_line));
        }
        let delimiter = if header.columns.len() == 1 { NO_DELIMITER } else { header.delimiter };
        Ok(Self { delimiter, prompt_column, ..header.clone() })
    }

    /// Each of the first rows that is not blank, as if it were the header.
    fn candidates(start: &[u8], delimiter: u8) -> Vec<Self> {
        let mut cells = Cells::new(TextReader::new(start), delimiter);
        let rows = std::iter::from_fn(|| cells.next_row().ok().flatten());
        let layout = |(header_line, cells): CheckedRow| {
            let cells = cells.ok()?;
            let spaced = !cells[0].starts_with(' ') && cells[1..].iter().all(|cell| cell.starts_with(' '));
            let columns = cells.iter().map(|cell| cell.trim().to_owned()).collect();
            Some(Self { delimiter, spaced, header_line, columns, prompt_column: String::new() })
        };
        rows.filter_map(layout).filter(|row| row.named().count() > 0).take(MOST_TITLE_ROWS + 1).collect()
    }

    /// Whether the `rows` above this one can be titles. `text` and `prompt` are common values
    /// too, and do not make a header of a row that is like the one before it.
    fn stands_out(&self, rows: &[Self]) -> bool {
        let above = || {
            rows.iter().filter(|row| row.delimiter == self.delimiter && row.header_line < self.header_line)
        };
        above().all(|row| row.named().count() < self.named().count().max(2))
            || above().count() == 1
                && (self.header_line > 2 || self.named().any(|column| canonical(column) == "id"))
    }

    fn named(&self) -> impl Iterator<Item = &String> {
        self.columns.iter().filter(|column| !column.is_empty())
    }

    fn only_column(&self, names: &[String], may_guess: bool) -> Result<String, String> {
        let line = self.header_line;
        let reads_as_prose =
            |name: &str| name.split_whitespace().count() > 2 || name.ends_with(['.', '?', '!', ':']);
        match self.named().filter(|column| canonical(column) != "id").collect::<Vec<_>>()[..] {
            [only] if may_guess && !reads_as_prose(only) => Ok(only.clone()),
            [only] if may_guess => Err(format!(
                "line {line} ({only:?}) does not look like a header; put a line with `prompt` above the prompts, or name the column with --column"
            )),
            _ => Err(format!(
                "has no column named {}; line {line} has {:?}, so name the right one with --column",
                names.join(" or "),
                self.named().collect::<Vec<_>>()
            )),
        }
    }

    pub fn rows(self, text: TextReader<'static>) -> impl Iterator<Item = Row> {
        let mut cells = Cells::new(text, self.delimiter);
        let rows = std::iter::from_fn(move || cells.next_row().transpose());
        let is_blank = |cells: &[String]| cells.iter().all(|cell| cell.trim().is_empty());
        rows.filter_map(move |row| match row {
            Ok((line, _)) if line <= self.header_line => None,
            Ok((_, Ok(cells))) if is_blank(&cells) => None,
            row => Some(row.map(|(line, cells)| (line, cells.and_then(|cells| self.object(cells))))),
        })
    }

    fn object(&self, mut cells: Vec<String>) -> Result<Value, String> {
        let width = self.columns.iter().rposition(|column| !column.is_empty()).map_or(0, |last| last + 1);
        if cells.iter().skip(width).any(|cell| !cell.trim().is_empty()) {
            let delimiter = char::from(self.delimiter);
            return Err(format!(
                "has more cells than the header; put quotes around a cell that holds {delimiter:?}"
            ));
        }
        if !self.columns.iter().take(cells.len()).any(|column| *column == self.prompt_column) {
            return Err(format!("ends before the column {:?}", self.prompt_column));
        }
        cells.resize(width, String::new());
        for cell in cells.iter_mut().skip(1).filter(|cell| self.spaced && cell.starts_with(' ')) {
            cell.remove(0);
            if cell.starts_with('"') {
                return Err("has a space before a quoted cell; remove the space".into());
            }
        }
        let mut fields = Map::new();
        for (number, (column, cell)) in (1..).zip(self.columns.iter().zip(cells)) {
            match column.is_empty() {
                true if cell.is_empty() => None,
                true => fields.insert(format!("column {number}"), cell.into()),
                false => fields.insert(column.clone(), cell.into()),
            };
        }
        Ok(fields.into())
    }
}

/// The csv crate's rows, checked against the bytes that they came from: it lets a stray quote
/// drop characters, or swallow the rest of the file, without a word.
struct Cells<'a> {
    reader: csv::Reader<Recorder<'a>>,
    /// The line of the first recorded byte.
    line: u64,
}

/// Keeps what has been read since the last row.
struct Recorder<'a> {
    text: TextReader<'a>,
    bytes: Vec<u8>,
}

impl Read for Recorder<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.bytes.len() > LARGEST_RECORD {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let count = self.text.read(buffer)?;
        self.bytes.extend(&buffer[..count]);
        Ok(count)
    }
}

/// A row's first line, and its cells or what is wrong with them.
type CheckedRow = (u64, Result<Vec<String>, String>);

impl<'a> Cells<'a> {
    fn new(text: TextReader<'a>, delimiter: u8) -> Self {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(delimiter).has_headers(false).flexible(true);
        Self { reader: builder.from_reader(Recorder { text, bytes: Vec::new() }), line: 1 }
    }

    fn next_row(&mut self) -> io::Result<Option<CheckedRow>> {
        let (before, mut row) = (self.reader.position().byte(), ByteRecord::new());
        let found = self.reader.read_byte_record(&mut row).map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(cause) if cause.kind() != io::ErrorKind::FileTooLarge => cause,
            _ => io::Error::other(format!("line {} {}; is a quote left open?", self.line, too_large())),
        })?;
        let length = (self.reader.position().byte() - before) as usize;
        let raw: Vec<u8> = self.reader.get_mut().bytes.drain(..length).collect();
        let blank_lines = raw.iter().take_while(|&&byte| byte == b'\n').count();
        let line = self.line + blank_lines as u64;
        self.line += raw.iter().filter(|&&byte| byte == b'\n').count() as u64;

        let checked = str::from_utf8(&raw[blank_lines..]).map_err(|_| NOT_UTF8.to_owned()).and_then(|raw| {
            let cells: Vec<String> = row.iter().map(|cell| String::from_utf8_lossy(cell).into()).collect();
            let last_line = line + raw.trim_end().matches('\n').count() as u64;
            let reach = if last_line > line { format!(", and takes in the lines up to {last_line}") } else { String::new() };
            let problem = || format!("has a quote that does not end with its cell{reach}; put quotes around the whole cell, and double those inside");
            quotes_enclose_cells(raw, &cells).then_some(cells).ok_or_else(problem)
        });
        Ok(found.then_some((line, checked)))
    }
}

/// Whether writing each cell back as it was opened, quoted or not, gives `raw` again.
fn quotes_enclose_cells(raw: &str, cells: &[String]) -> bool {
    let after = cells.iter().try_fold(raw, |raw, cell| {
        let written =
            if raw.starts_with('"') { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell.clone() };
        raw.strip_prefix(&written).map(|rest| rest.get(1..).unwrap_or_default())
    });
    after.is_some()
}
