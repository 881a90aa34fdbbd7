//! `generate score`: how surprised the model is by a text.

use std::io::{BufWriter, Write, stdout};
use std::iter::once;
use std::path::PathBuf;

use anyhow::{Result, bail};
use next_token::records::{Encoder, Input, InputFormat, InputOptions, InputRecord, OutputFormat};
use next_token::scoring::{Passages, Score, ScoreOptions, Unit};
use next_token::{Error, LoadOptions, Tokenizer};
use serde::Serialize;
use serde_json::{Map, Value};

use super::Status;
use super::table::{Table, visible};

/// A table is printed in parts of this many rows, so that memory does not grow with the file.
const TABLE_ROWS: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// One text, or records in JSON Lines, JSON, CSV or TSV; - for standard input
    #[arg(required_unless_present = "text", conflicts_with = "text")]
    file: Option<PathBuf>,
    /// A text to score instead of a file
    #[arg(long, allow_hyphen_values = true)]
    text: Option<String>,
    /// Score each line as a text of its own
    #[arg(long)]
    each_line: bool,
    /// A table for people, or records for programs
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    options: ScoreOptions,
    #[command(flatten)]
    input: InputOptions,
    #[command(flatten)]
    model: LoadOptions,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    #[value(alias = "text")]
    Table,
    #[value(alias = "jsonl")]
    Json,
    Csv,
    Tsv,
}

/// What is known of a text besides its scores.
#[derive(Default, Serialize)]
struct Origin {
    index: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Value>,
    /// Left out for a whole file, and in the rows of words and tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(skip)]
    fields: Map<String, Value>,
}

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    origin: &'a Origin,
    #[serde(flatten)]
    score: Option<&'a Score>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
    #[serde(skip_serializing_if = "Map::is_empty")]
    input: &'a Map<String, Value>,
}

type Texts<'a> = Box<dyn Iterator<Item = next_token::Result<(Origin, Passages<'a>)>> + 'a>;

impl Args {
    pub fn run(self, status: Status) -> Result<()> {
        let input = self.file.as_ref().map(|file| status.open(file, &self.input)).transpose()?;
        let has_records = |input: &&Input| self.each_line || input.format() != InputFormat::Text;
        let survey = input.as_ref().filter(has_records).map(Input::survey).transpose()?;
        let mut model = status.load(self.model.clone())?;
        let info = model.info().clone();

        let columns = columns(self.options.by);
        let format = match self.format {
            Format::Table => None,
            Format::Json => Some(OutputFormat::Json),
            Format::Csv => Some(OutputFormat::Csv),
            Format::Tsv => Some(OutputFormat::Tsv),
        };
        let fields = [&["index", "id"], columns, &["error"]].concat();
        let encoder = format.map(|format| {
            Encoder::new(format, &fields, survey.as_ref().map_or(&[], |survey| &survey.fields))
        });
        let (mut out, mut table) = (BufWriter::new(stdout()), Table::new(&headings(self.options.by)));
        encoder.iter().try_for_each(|encoder| out.write_all(&encoder.header()?))?;

        let bar = status.bar(
            survey.as_ref().map_or(1, |survey| survey.records),
            "{spinner} {pos}/{len} texts, {elapsed}",
        )?;
        bar.enable_steady_tick(std::time::Duration::from_millis(200));
        let (mut failures, mut first_error) = (0, None);
        model.score_all(
            self.texts(input.as_ref(), survey.is_some())?,
            self.options,
            |origin, score| -> Result<()> {
                let error = score.as_ref().err().map(Error::to_string);
                let row = Row {
                    origin,
                    score: score.as_ref().ok(),
                    error: error.as_deref(),
                    input: &origin.fields,
                };
                match &encoder {
                    Some(encoder) => out.write_all(&encoder.encode(&row)?)?,
                    None => table.push(cells(&row, self.options.by, &info.tokenizer)?),
                }
                if table.len() >= TABLE_ROWS {
                    bar.suspend(|| write!(out, "{table}"))?;
                    table.clear();
                }
                bar.set_position(origin.index);
                failures += usize::from(error.is_some());
                first_error = first_error.take().or(error);
                Ok(())
            },
        )?;
        bar.finish_and_clear();
        if encoder.is_none() {
            write!(out, "{table}")?;
        }
        out.flush()?;
        match first_error {
            Some(error) if failures > 1 => bail!("{failures} texts failed, such as: {error}"),
            Some(error) => bail!(error),
            None => Ok(()),
        }
    }

    fn texts<'a>(&'a self, input: Option<&'a Input>, has_records: bool) -> Result<Texts<'a>> {
        let with_origin = |(index, record): (u64, next_token::Result<InputRecord>)| {
            let InputRecord { id, prompt, fields, .. } = record?;
            let text = prompt.clone().ok().filter(|_| self.options.by == Unit::Text);
            Ok((
                Origin { index, id, text, fields },
                Box::new(once(prompt.map_err(Error::Input))) as Passages<'a>,
            ))
        };
        Ok(match input {
            Some(input) if has_records => Box::new((0..).zip(input.records()?).map(with_origin)),
            Some(input) => {
                Box::new(once(Ok((Origin::default(), Box::new(input.passages()?) as Passages<'a>))))
            }
            None => {
                let text = self.text.as_deref().unwrap_or_default();
                let texts = if self.each_line {
                    text.lines().filter(|line| !line.trim().is_empty()).collect()
                } else {
                    vec![text]
                };
                let record = |text: &str| {
                    Ok(InputRecord { line: 0, id: None, prompt: Ok(text.into()), fields: Map::new() })
                };
                Box::new((0..).zip(texts.into_iter().map(record)).map(with_origin))
            }
        })
    }
}

fn columns(by: Unit) -> &'static [&'static str] {
    match by {
        Unit::Text => &["tokens", "logprob", "surprisal", "perplexity", "text"],
        Unit::Word => &["position", "word", "tokens", "logprob", "surprisal", "perplexity"],
        Unit::Token => &["position", "token", "token_id", "logprob", "surprisal", "rank", "entropy"],
    }
}

fn headings(by: Unit) -> Vec<&'static str> {
    let align = |&column| match column {
        "text" => "<text",
        "word" => "<word",
        "token" => "<token",
        number => number,
    };
    once("index").chain(columns(by).iter().map(align)).collect()
}

fn cells(row: &Row<'_>, by: Unit, tokenizer: &Tokenizer) -> Result<Vec<String>> {
    let record = serde_json::to_value(row)?;
    let cell = |&column: &&str| match (&record[column], column, row.score) {
        (_, "token", Some(&Score::Token { token_id, .. })) => visible(tokenizer.bytes(token_id)),
        (_, "text" | "word" | "token", None) => format!("error: {}", row.error.unwrap_or_default()),
        (Value::String(text), "text", _) => {
            console::truncate_str(&visible(text.as_bytes()).replace('␣', " "), 60, "…").into()
        }
        (Value::String(text), ..) => visible(text.as_bytes()),
        (Value::Null, "text", _) => String::new(),
        (Value::Null, ..) => "-".into(),
        (number, ..) => number
            .as_u64()
            .map_or_else(|| format!("{:.3}", number.as_f64().unwrap_or_default()), |whole| whole.to_string()),
    };
    Ok(once(&"index").chain(columns(by)).map(cell).collect())
}
