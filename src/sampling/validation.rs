//! Checks the settings that can be checked without a model, and applies overrides to them.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::Settings;
use crate::{Error, Result};

const LONGEST_STOP: usize = 1000;

impl Settings {
    /// Refuses values out of range and settings that contradict each other.
    pub fn validate(&self) -> Result<()> {
        const LARGE: f64 = 1e6;
        let ranges: [(&str, f64, RangeInclusive<f64>); 16] = [
            ("temperature", self.temperature, 0.0..=LARGE),
            ("top_p", self.top_p, 0.0..=1.0),
            ("min_p", self.min_p, 0.0..=1.0),
            ("typical_p", self.typical_p, 0.0..=1.0),
            ("epsilon_cutoff", self.epsilon_cutoff, 0.0..=1.0),
            ("eta_cutoff", self.eta_cutoff, 0.0..=1.0),
            ("repetition_penalty", self.repetition_penalty, 1.0 / LARGE..=LARGE),
            ("presence_penalty", self.presence_penalty, -LARGE..=LARGE),
            ("frequency_penalty", self.frequency_penalty, -LARGE..=LARGE),
            ("dry_multiplier", self.dry_multiplier, 0.0..=LARGE),
            ("dry_base", self.dry_base, 1.0..=LARGE),
            ("dry_allowed_length", self.dry_allowed_length as f64, 1.0..=50.0),
            ("length_penalty", self.length_penalty, -10.0..=10.0),
            ("num_samples", self.num_samples as f64, 1.0..=LARGE),
            ("num_beams", self.num_beams as f64, 1.0..=64.0),
            ("logprobs", self.logprobs.unwrap_or(0) as f64, 0.0..=1000.0),
        ];
        let biases = self.logit_bias.iter().filter(|(_, bias)| *bias != f32::NEG_INFINITY);
        let biases = biases.map(|&(_, bias)| ("logit_bias", f64::from(bias), -LARGE..=LARGE));
        if let Some((name, value, range)) =
            ranges.into_iter().chain(biases).find(|(_, value, range)| !range.contains(value))
        {
            return Err(Error::setting(
                name,
                format!("must be from {} to {}, not {value}", range.start(), range.end()),
            ));
        }
        for (name, texts) in
            [("stop", &self.stop), ("ban", &self.ban), ("dry_sequence_breakers", &self.dry_sequence_breakers)]
        {
            if texts.iter().any(|text| text.is_empty() || text.len() > LONGEST_STOP) {
                return Err(Error::setting(
                    name,
                    format!("cannot be empty, or longer than {LONGEST_STOP} bytes"),
                ));
            }
        }
        let mut biased = std::collections::HashSet::new();
        if let Some((id, _)) = self.logit_bias.iter().find(|(id, _)| !biased.insert(id)) {
            return Err(Error::setting(
                "logit_bias",
                format!("names the token {id} twice; give it one bias"),
            ));
        }
        self.validate_constraint()?;
        self.validate_beams()
    }

    fn validate_constraint(&self) -> Result<()> {
        let constraints = [
            ("choice", !self.choice.is_empty()),
            ("regex", self.regex.is_some()),
            ("json_schema", self.json_schema.is_some()),
        ];
        let stops = [("stop", !self.stop.is_empty()), ("stop_token_ids", !self.stop_token_ids.is_empty())];
        let mut given = constraints.into_iter().chain(stops).filter(|(_, given)| *given);
        match (given.next(), given.next()) {
            (Some((first, _)), Some((second, _))) if first != "stop" => Err(Error::setting(
                second,
                format!("cannot be used with the {first} constraint; drop one of them"),
            )),
            _ => Ok(()),
        }
    }

    fn validate_beams(&self) -> Result<()> {
        if self.num_beams == 1 {
            return match self.length_penalty == 1.0 {
                true => Ok(()),
                false => Err(Error::setting(
                    "length_penalty",
                    "applies only to beam search; ask for two or more beams",
                )),
            };
        }
        if self.num_samples > self.num_beams {
            return Err(Error::setting("num_samples", format!("cannot exceed the {} beams", self.num_beams)));
        }
        let filter = super::filters::Filter::active(self).next().map(|filter| filter.name());
        let temperature = (self.temperature != 1.0 && self.temperature != 0.0).then_some("temperature");
        match temperature.or(filter).or(self.seed.map(|_| "seed")) {
            Some(name) => {
                Err(Error::setting(name, "has no meaning in beam search, which draws nothing; drop it"))
            }
            None => Ok(()),
        }
    }

    /// The settings by name, as they appear in a batch record.
    pub fn to_json(&self) -> Map<String, Value> {
        match serde_json::to_value(self) {
            Ok(Value::Object(fields)) => fields,
            _ => unreachable!("a struct of numbers and text is a JSON object"),
        }
    }

    /// Every setting's name and default value.
    pub(crate) fn defaults() -> &'static Map<String, Value> {
        static DEFAULTS: LazyLock<Map<String, Value>> = LazyLock::new(|| Settings::default().to_json());
        &DEFAULTS
    }

    /// These settings with some replaced by name. A null changes nothing, and a single value
    /// counts as a list of one.
    pub fn overridden(&self, overrides: &Map<String, Value>) -> Result<Self> {
        if overrides.is_empty() {
            return Ok(self.clone());
        }
        let mut fields = self.to_json();
        for (name, value) in overrides.iter().filter(|(_, value)| !value.is_null()) {
            let wants_list = fields.get(name).is_some_and(Value::is_array) && !value.is_array();
            let value = if wants_list { Value::Array(vec![value.clone()]) } else { value.clone() };
            let alone = Value::from_iter([(name.as_str(), value.clone())]);
            Self::deserialize(alone).map_err(|cause| invalid(name, cause))?;
            fields.insert(name.clone(), value);
        }
        Self::deserialize(Value::Object(fields)).map_err(|cause| Error::Input(cause.to_string()))
    }
}

/// The error for a value of the wrong type, or for a name that is no setting.
fn invalid(name: &str, cause: serde_json::Error) -> Error {
    match Settings::defaults().get_key_value(name) {
        Some((name, _)) => Error::setting(name, format!("is not valid: {cause}")),
        None => Error::Input(format!("{name} is not a setting")),
    }
}
