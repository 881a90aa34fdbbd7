//! Turns records into lines of JSON Lines, CSV or TSV.

use std::path::Path;

use serde::Serialize;
use serde_json::Value;

/// How results are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum OutputFormat {
    /// JSON Lines: the exact form
    #[default]
    #[cfg_attr(feature = "cli", value(alias = "jsonl"))]
    Json,
    /// Comma-separated, for spreadsheets
    Csv,
    /// Tab-separated, for spreadsheets
    Tsv,
}

impl OutputFormat {
    /// CSV or TSV by the extension, and otherwise JSON Lines.
    pub fn of(path: &Path) -> Self {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("csv") => Self::Csv,
            Some("tsv") => Self::Tsv,
            _ => Self::Json,
        }
    }

    pub(crate) fn delimiter(self) -> Option<u8> {
        match self {
            Self::Json => None,
            Self::Csv => Some(b','),
            Self::Tsv => Some(b'\t'),
        }
    }
}

/// Encodes records. In a table, each of the input's fields gets a column `input.NAME`.
pub struct Encoder {
    format: OutputFormat,
    columns: Vec<String>,
}

impl Encoder {
    /// An encoder for records with these fields, and these under `input`.
    pub fn new(format: OutputFormat, fields: &[&str], input_fields: &[String]) -> Self {
        let inputs = input_fields.iter().map(|name| format!("input.{name}"));
        Self { format, columns: fields.iter().map(|&name| name.to_owned()).chain(inputs).collect() }
    }

    /// What goes before the first record.
    pub fn header(&self) -> std::io::Result<Vec<u8>> {
        self.format
            .delimiter()
            .map_or(Ok(Vec::new()), |delimiter| row(delimiter, self.columns.iter().cloned()))
    }

    /// One record, with its line end.
    pub fn encode(&self, record: &impl Serialize) -> std::io::Result<Vec<u8>> {
        let mut line = serde_json::to_vec(record)?;
        let Some(delimiter) = self.format.delimiter() else {
            line.push(b'\n');
            return Ok(line);
        };
        // Going through the text keeps an f32's few digits.
        let record: Value = serde_json::from_slice(&line)?;
        let value = |column: &String| {
            column.strip_prefix("input.").map_or(&record[column], |name| &record["input"][name])
        };
        row(delimiter, self.columns.iter().map(value).map(cell))
    }
}

/// Text is always quoted, so that a spreadsheet set to another delimiter cannot split it.
fn row(delimiter: u8, cells: impl Iterator<Item = String>) -> std::io::Result<Vec<u8>> {
    let mut writer = csv::WriterBuilder::new()
        .delimiter(delimiter)
        .quote_style(csv::QuoteStyle::NonNumeric)
        .from_writer(Vec::new());
    writer.write_record(cells)?;
    writer.into_inner().map_err(|error| error.into_error())
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
fn cell(value: &Value) -> String {
    let is_number = |text: &str| text.parse::<f64>().is_ok_and(f64::is_finite);
    let is_formula =
        |text: &str| text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    match value {
        Value::Null => String::new(),
        Value::String(text) if is_formula(text) && !is_number(text) => format!("'{text}"),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
