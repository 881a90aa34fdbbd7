//! The decoding settings that one record carries.

use serde_json::{Map, Value};

use crate::records::canonical;
use crate::{Result, Settings};

pub fn is_setting(name: &str) -> bool {
    Settings::defaults().contains_key(&canonical(name))
}

/// Takes the settings out of `fields`, and returns `base` with them and the record's own seed.
pub fn take(
    fields: &mut Map<String, Value>,
    base: &Settings,
    from_table: bool,
) -> Result<(Settings, Option<u64>)> {
    let mut overrides = Map::new();
    for (name, value) in std::mem::take(fields) {
        match (is_setting(&name), value) {
            (false, value) => fields.insert(name, value),
            (true, Value::String(cell)) if from_table => {
                overrides.insert(canonical(&name), typed(&canonical(&name), cell))
            }
            (true, value) => overrides.insert(canonical(&name), value),
        };
    }
    let mut settings = base.overridden(&overrides)?;
    let own_seed = overrides.get("seed").and_then(Value::as_u64);
    // The run's seed is not this record's business, even if the record asks for beams.
    settings.seed = own_seed;
    Ok((settings, own_seed))
}

/// A cell has no type, so it takes the setting's. An empty one sets nothing.
fn typed(name: &str, cell: String) -> Value {
    let (default, word) = (&Settings::defaults()[name], cell.trim().to_lowercase());
    let parsed = match name {
        _ if cell.is_empty() => Some(Value::Null),
        "regex" | "stop" | "ban" | "choice" | "dry_sequence_breakers" => {
            serde_json::from_str::<Vec<String>>(&cell).ok().filter(|_| default.is_array()).map(Value::from)
        }
        // R writes NA in a gap.
        _ if word.is_empty() || word == "na" => Some(Value::Null),
        _ if default.is_string() => Some(word.into()),
        // Many spreadsheets write a decimal comma. No such setting reaches a thousand.
        _ if default.is_f64() => {
            word.replacen(',', ".", 1).parse().ok().and_then(serde_json::Number::from_f64).map(Value::from)
        }
        "json_schema" => serde_json::from_str(&cell).ok(),
        // Pandas writes whole numbers with a point in a column that has gaps.
        _ => serde_json::from_str(word.strip_suffix(".0").unwrap_or(&word)).ok(),
    };
    parsed.unwrap_or(cell.into())
}
