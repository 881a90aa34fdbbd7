//! A file of prompts in any of its formats, read one record at a time.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tempfile::NamedTempFile;

use super::table::{self, Layout};
use super::text::{NOT_UTF8, TextReader};
use super::{canonical, json};
use crate::{Error, Result};

/// The most bytes in one record.
pub const LARGEST_RECORD: usize = 4 << 20;

/// The most field names that a [`Survey`] collects.
const MOST_FIELDS: usize = 2000;

/// How a file holds its prompts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum InputFormat {
    /// A prompt on each line
    Text,
    /// JSON Lines, or a JSON array
    #[cfg_attr(feature = "cli", value(alias = "jsonl"))]
    Json,
    /// A table with commas or semicolons
    Csv,
    /// A table with tabs
    Tsv,
}

/// How to read a file, where its name and content do not tell.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args), command(about = None, long_about = None))]
pub struct InputOptions {
    /// The column or field with the text; by default prompt, or text, or the only one
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME"))]
    pub column: Option<String>,
    /// The input's format; by default its extension tells
    #[cfg_attr(feature = "cli", arg(long, value_enum, value_name = "FORMAT"))]
    pub input_format: Option<InputFormat>,
}

/// One prompt and what came with it.
#[derive(Clone, Debug, PartialEq)]
pub struct InputRecord {
    /// The line that it starts on.
    pub line: u64,
    /// Its own `id`.
    pub id: Option<Value>,
    /// The prompt, or why this record has none.
    pub prompt: Result<String, String>,
    /// Its other fields.
    pub fields: Map<String, Value>,
}

/// What a first pass over a file found.
#[derive(Default)]
pub struct Survey {
    /// The number of records.
    pub records: u64,
    /// The names of their other fields, in order of appearance.
    pub fields: Vec<String>,
}

/// A line number, and the value there or what is wrong with it. An I/O error ends the file.
pub(super) type Row = io::Result<(u64, Result<Value, String>)>;

/// An open file of prompts, which can be read any number of times.
pub struct Input {
    name: PathBuf,
    /// A copy of a pipe's content.
    copy: Option<NamedTempFile>,
    pub(crate) options: InputOptions,
    format: InputFormat,
    layout: Option<Layout>,
    /// The names that the prompt may go by, best first.
    prompt_names: Vec<String>,
}

impl Input {
    /// Opens a file, or standard input for `-`, and finds its format and its prompts' column.
    pub fn open(path: &Path, options: &InputOptions) -> Result<Self> {
        let name = if path == Path::new("-") { Path::new("standard input") } else { path };
        let copy_of = |pipe: &mut dyn Read| {
            let mut copy = NamedTempFile::new()?;
            io::copy(pipe, &mut copy).map(|_| Some(copy))
        };
        let copy = match path {
            _ if name != path => copy_of(&mut io::stdin()),
            _ if path.is_file() => Ok(None),
            _ => File::open(path).and_then(|mut pipe| copy_of(&mut pipe)),
        };
        let named = options.column.as_deref().map(|column| vec![canonical(column)]);
        let mut input = Self {
            name: name.into(),
            copy: copy.map_err(Error::io(name))?,
            options: options.clone(),
            format: InputFormat::Text,
            layout: None,
            prompt_names: named.unwrap_or(vec!["prompt".into(), "text".into()]),
        };
        input.inspect().map_err(Error::io(name))?;
        Ok(input)
    }

    fn inspect(&mut self) -> io::Result<()> {
        let mut start = Vec::new();
        self.text()?.take(256 << 10).read_to_end(&mut start)?;
        let extension = self.name.extension().unwrap_or_default().to_ascii_lowercase();
        self.format = match (self.options.input_format, extension.to_str().unwrap_or_default()) {
            (Some(format), _) => format,
            (_, "json" | "jsonl" | "ndjson") => InputFormat::Json,
            (_, "csv") => InputFormat::Csv,
            (_, "tsv" | "tab") => InputFormat::Tsv,
            _ if json::looks_like_records(&start) => InputFormat::Json,
            _ if self.options.column.is_some() => InputFormat::Csv,
            _ => InputFormat::Text,
        };
        let may_guess = self.options.column.is_none();
        match self.format {
            InputFormat::Text => {}
            InputFormat::Json if may_guess => {
                self.prompt_names.extend(json::only_field(self.rows()?, &self.prompt_names))
            }
            InputFormat::Json => {}
            InputFormat::Csv | InputFormat::Tsv if start.trim_ascii().is_empty() => {
                self.format = InputFormat::Text
            }
            InputFormat::Csv | InputFormat::Tsv => {
                let layout = Layout::find(&start, self.format, &self.prompt_names, may_guess)
                    .map_err(io::Error::other)?;
                (self.prompt_names, self.layout) = (vec![canonical(&layout.prompt_column)], Some(layout));
            }
        }
        Ok(())
    }

    /// The format that it is read as.
    pub fn format(&self) -> InputFormat {
        self.format
    }

    /// For a table: the line of its header, and the name of the prompts' column.
    pub fn header(&self) -> Option<(u64, &str)> {
        self.layout.as_ref().map(|layout| (layout.header_line, layout.prompt_column.as_str()))
    }

    /// The name for messages.
    pub(crate) fn name(&self) -> &Path {
        &self.name
    }

    /// Where the content is.
    pub(crate) fn path(&self) -> &Path {
        self.copy.as_ref().map_or(&self.name, NamedTempFile::path)
    }

    pub(super) fn text(&self) -> io::Result<TextReader<'static>> {
        Ok(TextReader::new(File::open(self.path())?))
    }

    fn rows(&self) -> io::Result<Box<dyn Iterator<Item = Row>>> {
        Ok(match (&self.layout, self.format) {
            (Some(layout), _) => Box::new(layout.clone().rows(self.text()?)),
            (_, InputFormat::Json) => json::rows(|| self.text())?,
            _ => Box::new(lines(self.text()?, |line| Ok(line.into()))),
        })
    }

    /// The records in order. A bad record is still a record; an error ends the file.
    pub fn records(&self) -> Result<impl Iterator<Item = Result<InputRecord>>> {
        let rows = self.rows().map_err(Error::io(&self.name))?;
        Ok(rows.map(|row| row.map(|(line, value)| self.record(line, value)).map_err(Error::io(&self.name))))
    }

    /// Reads the whole file once, so that a fault in it shows before any work is done.
    pub fn survey(&self) -> Result<Survey> {
        let (mut survey, mut seen) = (Survey::default(), std::collections::HashSet::new());
        for record in self.records()? {
            let record = record?;
            if let (0, InputFormat::Text, None, Ok(first)) =
                (survey.records, self.format, self.options.input_format, &record.prompt)
                && table::looks_like_header(first)
            {
                let problem =
                    "looks like a table's header; add --input-format csv or tsv, or text if it is a prompt";
                return Err(Error::file(&self.name, format!("line {} {problem}", record.line)));
            }
            survey.records += 1;
            let names = record.fields.into_iter().map(|(name, _)| name);
            survey.fields.extend(names.filter(|name| seen.len() <= MOST_FIELDS && seen.insert(name.clone())));
        }
        if survey.fields.len() > MOST_FIELDS {
            return Err(Error::file(
                &self.name,
                format!("has more than {MOST_FIELDS} different fields; nest them in one"),
            ));
        }
        Ok(survey)
    }

    fn record(&self, line: u64, value: Result<Value, String>) -> InputRecord {
        let (mut id, mut fields) = (None, Map::new());
        let prompt = value.and_then(|value| match value {
            Value::String(prompt) => Ok(prompt),
            Value::Object(object) => {
                fields = object;
                let mut take = |wanted: &str| {
                    fields.shift_remove(&fields.keys().find(|name| canonical(name) == wanted)?.clone())
                };
                let prompt = self.prompt_names.iter().find_map(|name| take(name));
                id = take("id").filter(|id| !id.is_null() && id != "");
                if id.as_ref().is_some_and(|id| id.is_f64() && id.as_f64() >= Some(u64::MAX as f64)) {
                    id = None;
                    return Err("has an id with too many digits to keep; put it in quotes".into());
                }
                match prompt {
                    Some(Value::String(prompt)) => Ok(prompt),
                    Some(_) => Err("has a prompt that is not a string".into()),
                    None => Err(format!(
                        "has no field named {}; add it, or name another with --column",
                        self.prompt_names.join(" or ")
                    )),
                }
            }
            _ => Err("is neither an object nor a string".into()),
        });
        InputRecord { line, id, prompt: prompt.map_err(|problem| format!("line {line} {problem}")), fields }
    }
}

pub(super) fn too_large() -> String {
    format!("is larger than the limit of {} MiB for a record", LARGEST_RECORD >> 20)
}

/// A row for each line that is not blank.
pub(super) fn lines(
    mut text: TextReader<'static>,
    parse: fn(String) -> Result<Value, String>,
) -> impl Iterator<Item = Row> {
    let mut next = move || loop {
        let (line, mut bytes) = (text.line, Vec::new());
        if (&mut text).take(LARGEST_RECORD as u64 + 1).read_until(b'\n', &mut bytes)? == 0 {
            return Ok(None);
        }
        if bytes.pop_if(|last| *last == b'\n').is_none() && bytes.len() > LARGEST_RECORD {
            text.skip_until(b'\n')?;
            return Ok(Some((line, Err(too_large()))));
        }
        match String::from_utf8(bytes) {
            Ok(content) if content.trim().is_empty() => {}
            content => return Ok(Some((line, content.map_err(|_| NOT_UTF8.into()).and_then(parse)))),
        }
    };
    std::iter::from_fn(move || next().transpose())
}
