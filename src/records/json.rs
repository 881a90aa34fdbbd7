//! JSON Lines, a JSON array, or indented objects one after another, without holding the file.

use std::io::{self, BufRead, Read};

use serde::Deserialize;
use serde_json::Value;

use super::canonical;
use super::input::{LARGEST_RECORD, Row, lines, too_large};
use super::text::TextReader;

/// How many records are read to see which fields they have.
const SAMPLED_RECORDS: usize = 1000;

/// Whether a file with no telling extension starts as JSON records do, and as no prose does.
pub fn looks_like_records(start: &[u8]) -> bool {
    let may_be_cut = |error: &serde_json::Error| error.is_eof() && start.len() > 1 << 16;
    let mut values = serde_json::Deserializer::from_slice(start).into_iter::<Value>();
    let first = values.next();
    let rest_of_line = start[values.byte_offset()..].split(|&byte| byte == b'\n').next().unwrap_or_default();
    match first {
        Some(Ok(_)) if !rest_of_line.trim_ascii().is_empty() => false,
        Some(Ok(Value::Array(items))) => {
            items.first().is_some_and(|item| item.is_object() || item.is_string())
        }
        Some(Ok(value)) => value.is_object(),
        Some(Err(error)) => may_be_cut(&error),
        None => false,
    }
}

/// The one field besides `id` that the records have, if none of them has one of `names`.
pub fn only_field(rows: impl Iterator<Item = Row>, names: &[String]) -> Option<String> {
    let objects = rows.take(SAMPLED_RECORDS).map_while(Result::ok).filter_map(|(_, value)| value.ok());
    let mut fields = objects
        .flat_map(|value| {
            Vec::from_iter(
                value.as_object().into_iter().flat_map(|object| object.keys().map(|name| canonical(name))),
            )
        })
        .filter(|name| name != "id");
    let first = fields.next().filter(|first| !names.contains(first))?;
    fields.all(|name| name == first).then_some(first)
}

pub fn rows(open: impl Fn() -> io::Result<TextReader<'static>>) -> io::Result<Box<dyn Iterator<Item = Row>>> {
    let mut text = open()?;
    let (first, first_line) = (skip(&mut text, b"")?, text.line);
    if first == Some(b'[') {
        text.consume(1);
        return Ok(Box::new(values(text, Some(b']'))));
    }
    if first == Some(b'{') && read_value(&mut text).is_ok() && text.line > first_line {
        return Ok(Box::new(values(open()?, None)));
    }
    // Line by line, a broken record spoils no other.
    Ok(Box::new(lines(open()?, |line| serde_json::from_str(&line).map_err(|error| not_json(&error)))))
}

/// The values up to `closing`, or to the end of the file.
fn values(mut text: TextReader<'static>, mut closing: Option<u8>) -> impl Iterator<Item = Row> {
    let mut next = move || loop {
        match (skip(&mut text, b",")?, text.line) {
            (None, _) if closing.is_none() => return Ok(None),
            (None, line) => return Err(io::Error::other(format!("line {line} ends before the array does"))),
            (next, _) if next == closing => {
                text.consume(1);
                closing = None;
            }
            // The parser would read a byte past a number, which may be the closing bracket.
            (Some(b'-' | b'0'..=b'9'), line) => {
                return skip(&mut text, b"+-.eE0123456789").map(|_| Some((line, Ok(Value::Null))));
            }
            (_, line) => {
                let value = read_value(&mut text)
                    .map_err(|problem| io::Error::other(format!("line {} {problem}", text.line)))?;
                return Ok(Some((line, Ok(value))));
            }
        }
    };
    std::iter::from_fn(move || next().transpose())
}

/// Skips white space and `separators`, and returns the byte after them.
fn skip(text: &mut TextReader<'_>, separators: &[u8]) -> io::Result<Option<u8>> {
    loop {
        match text.fill_buf()?.first().copied() {
            Some(byte) if byte.is_ascii_whitespace() || separators.contains(&byte) => text.consume(1),
            next => return Ok(next),
        }
    }
}

fn read_value(text: &mut TextReader<'_>) -> Result<Value, String> {
    let mut limited = text.take(LARGEST_RECORD as u64);
    let value = Value::deserialize(&mut serde_json::Deserializer::from_reader(&mut limited));
    value.map_err(|error| if limited.limit() == 0 { too_large() } else { not_json(&error) })
}

/// The parser counts lines from the record's start, so its position is left out.
fn not_json(error: &serde_json::Error) -> String {
    format!("is not valid JSON ({})", error.to_string().split(" at line ").next().unwrap_or_default())
}
