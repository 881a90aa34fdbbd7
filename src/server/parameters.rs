//! Reads a request's body. A parameter that we do not support is refused by name.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::ApiError;
use crate::{Error, Prompt, Settings, TokenHealing};

const MOST_SAMPLES: usize = 256;
const MOST_TOKENS: usize = 4096;
const MOST_LOGPROBS: usize = 20;
/// Each prompt gets its own copy of the stop strings, bans and constraint.
const LARGEST_SETTINGS: usize = 64 << 10;

/// The settings that OpenAI calls something else.
const RENAMED: [(&str, &str); 2] = [("max_tokens", "max_new_tokens"), ("n", "num_samples")];

pub fn api_name(setting: &str) -> &str {
    RENAMED.iter().find(|(_, ours)| *ours == setting).map_or(setting, |(theirs, _)| theirs)
}

#[derive(Clone, Deserialize)]
#[serde(untagged)]
pub enum OwnedPrompt {
    Text(String),
    Ids(Vec<u32>),
}

impl OwnedPrompt {
    pub fn borrowed(&self) -> Prompt<'_> {
        match self {
            Self::Text(text) => Prompt::Text(text),
            Self::Ids(ids) => Prompt::Ids(ids),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StreamOptions {
    include_usage: bool,
    include_obfuscation: bool,
}

/// A body's fields that have not been taken yet.
pub struct Fields(Map<String, Value>);

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let invalid = |cause| Error::Input(format!("the body is not a JSON object: {cause}"));
        let mut fields: Map<String, Value> = serde_json::from_slice(body).map_err(invalid)?;
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        let value = self.0.shift_remove(name).map(serde_json::from_value).transpose();
        value.map_err(|cause| ApiError::parameter(name, format!("is not valid: {cause}")))
    }

    /// All remaining fields as decoding settings, within the server's limits.
    pub fn into_settings(mut self) -> Result<Settings, ApiError> {
        for (theirs, ours) in RENAMED {
            if self
                .take::<usize>(theirs)?
                .is_some_and(|value| self.0.insert(ours.into(), value.into()).is_some())
            {
                return Err(ApiError::parameter(
                    ours,
                    format!("is another name for {theirs}; give only one"),
                ));
            }
        }
        // OpenAI's seeds are signed.
        if let Some(seed) = self.0.get("seed").and_then(Value::as_i64) {
            self.0.insert("seed".into(), seed.cast_unsigned().into());
        }
        let settings = Settings { max_new_tokens: 16, ..Settings::default() };
        if let Some(name) = self.0.keys().find(|&name| !Settings::defaults().contains_key(name)) {
            return Err(ApiError::parameter(name, "is not supported"));
        }
        let sizes = || self.0.iter().map(|(name, value)| (value.to_string().len(), name));
        if let Some((_, largest)) =
            sizes().max().filter(|_| sizes().map(|(size, _)| size).sum::<usize>() > LARGEST_SETTINGS)
        {
            return Err(ApiError::parameter(
                largest,
                format!("takes the settings over this server's limit of {} KiB", LARGEST_SETTINGS >> 10),
            ));
        }
        let settings = settings.overridden(&self.0)?;
        let limits = [
            ("max_tokens", settings.max_new_tokens, MOST_TOKENS),
            ("n", settings.num_samples, MOST_SAMPLES),
            ("logprobs", settings.logprobs.unwrap_or(0), MOST_LOGPROBS),
            // A search would hold up every other request.
            ("num_beams", settings.num_beams, 1),
        ];
        match limits.into_iter().find(|(_, value, most)| value > most) {
            Some((name, value, most)) => {
                Err(ApiError::parameter(name, format!("is {value}, and this server's limit is {most}")))
            }
            None => Ok(settings.validate().map(|()| settings)?),
        }
    }
}

pub struct Parameters {
    pub prompts: Vec<OwnedPrompt>,
    pub settings: Settings,
    pub echo: bool,
    pub stream: bool,
    pub stream_usage: bool,
}

impl Parameters {
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let mut fields = Fields::parse(body)?;
        // There is one model, whatever it is called, and no account to attribute a user to.
        fields.take::<String>("model")?;
        fields.take::<String>("user")?;
        let prompts = match fields.take("prompt")?.unwrap_or(Value::from("")) {
            Value::Array(prompts) if !prompts.first().is_some_and(Value::is_number) => prompts,
            prompt => vec![prompt],
        };
        let prompts = serde_json::from_value::<Vec<OwnedPrompt>>(prompts.into())
            .ok()
            .filter(|prompts| !prompts.is_empty());
        let prompts = prompts.ok_or_else(|| {
            ApiError::parameter("prompt", "must be a text, a list of token ids, or a list of either")
        })?;
        let (echo, stream) = (fields.take("echo")?.unwrap_or(false), fields.take("stream")?.unwrap_or(false));
        let stream_options: StreamOptions = fields.take("stream_options")?.unwrap_or_default();
        let (best_of, suffix) = (fields.take::<usize>("best_of")?, fields.take::<String>("suffix")?);
        let mut settings = fields.into_settings()?;

        let unsupported = [
            ("best_of", best_of.is_some_and(|count| count != 1 && count != settings.num_samples)),
            ("suffix", suffix.is_some_and(|suffix| !suffix.is_empty())),
            ("stream_options.include_obfuscation", stream_options.include_obfuscation),
        ];
        if let Some((name, _)) = unsupported.into_iter().find(|(_, asked)| *asked) {
            return Err(ApiError::parameter(name, "is not supported"));
        }
        if prompts.len() * settings.num_samples > MOST_SAMPLES {
            return Err(ApiError::parameter(
                "prompt",
                format!("count times n is over this server's limit of {MOST_SAMPLES}"),
            ));
        }
        if echo && settings.logprobs.is_some() {
            settings.token_healing = TokenHealing::Off;
        }
        Ok(Self { prompts, settings, echo, stream, stream_usage: stream_options.include_usage })
    }
}
