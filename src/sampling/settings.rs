//! The decoding settings: one type for the flags, batch records, the server and the library.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// How to continue a prompt. No filter or penalty applies unless it is set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(feature = "cli", derive(clap::Args), command(about = None, long_about = None))]
pub struct Settings {
    /// The most tokens to generate
    #[cfg_attr(feature = "cli", arg(long, short = 'n', value_name = "N", default_value_t = Settings::default().max_new_tokens, help_heading = "Length"))]
    pub max_new_tokens: usize,
    /// End-of-text cannot be picked before this many tokens
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", default_value_t = Settings::default().min_new_tokens, help_heading = "Length"))]
    pub min_new_tokens: usize,
    /// Cut the text before the first match of this string (repeatable)
    #[cfg_attr(
        feature = "cli",
        arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Length")
    )]
    pub stop: Vec<String>,
    /// Token ids that end the text as end-of-text does
    #[cfg_attr(
        feature = "cli",
        arg(long, value_name = "IDS", value_delimiter = ',', help_heading = "Length")
    )]
    pub stop_token_ids: Vec<u32>,

    /// Divides the logits; 0 is greedy
    #[cfg_attr(feature = "cli", arg(long, value_name = "T", default_value_t = Settings::default().temperature, help_heading = "Sampling"))]
    pub temperature: f64,
    /// Keep the K most likely tokens; 0 keeps all
    #[cfg_attr(feature = "cli", arg(long, value_name = "K", default_value_t = Settings::default().top_k, help_heading = "Sampling"))]
    pub top_k: usize,
    /// Keep the fewest most likely tokens whose probability reaches P
    #[cfg_attr(feature = "cli", arg(long, value_name = "P", default_value_t = Settings::default().top_p, help_heading = "Sampling"))]
    pub top_p: f64,
    /// Keep tokens at least P times as likely as the best
    #[cfg_attr(feature = "cli", arg(long, value_name = "P", default_value_t = Settings::default().min_p, help_heading = "Sampling"))]
    pub min_p: f64,
    /// Keep the tokens whose surprisal is nearest the entropy, up to probability P
    #[cfg_attr(feature = "cli", arg(long, value_name = "P", default_value_t = Settings::default().typical_p, help_heading = "Sampling"))]
    pub typical_p: f64,
    /// Remove tokens less likely than this
    #[cfg_attr(feature = "cli", arg(long, value_name = "P", default_value_t = Settings::default().epsilon_cutoff, help_heading = "Sampling"))]
    pub epsilon_cutoff: f64,
    /// Like the epsilon cutoff, but lower where the entropy is high
    #[cfg_attr(feature = "cli", arg(long, value_name = "P", default_value_t = Settings::default().eta_cutoff, help_heading = "Sampling"))]
    pub eta_cutoff: f64,
    /// Fixes every draw; a fresh one is picked and reported if there is none
    #[cfg_attr(feature = "cli", arg(long, help_heading = "Sampling"))]
    pub seed: Option<u64>,
    /// How many continuations to make, or beams to return
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", default_value_t = Settings::default().num_samples, help_heading = "Sampling"))]
    pub num_samples: usize,

    /// Shrinks the logits of tokens in the prompt or output, as in transformers
    #[cfg_attr(feature = "cli", arg(long, value_name = "X", default_value_t = Settings::default().repetition_penalty, help_heading = "Penalties and bans"))]
    pub repetition_penalty: f64,
    /// Subtracted once from the logit of each token in the output
    #[cfg_attr(feature = "cli", arg(long, value_name = "X", default_value_t = Settings::default().presence_penalty, help_heading = "Penalties and bans"))]
    pub presence_penalty: f64,
    /// Subtracted for each time that a token is in the output
    #[cfg_attr(feature = "cli", arg(long, value_name = "X", default_value_t = Settings::default().frequency_penalty, help_heading = "Penalties and bans"))]
    pub frequency_penalty: f64,
    /// No run of N tokens may occur twice; 0 is off
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", default_value_t = Settings::default().no_repeat_ngram_size, help_heading = "Penalties and bans"))]
    pub no_repeat_ngram_size: usize,
    /// The DRY penalty for extending a repeated run; 0 is off
    #[cfg_attr(feature = "cli", arg(long, value_name = "X", default_value_t = Settings::default().dry_multiplier, help_heading = "Penalties and bans"))]
    pub dry_multiplier: f64,
    /// The DRY penalty grows by this factor with each token of the run
    #[cfg_attr(feature = "cli", arg(long, value_name = "X", default_value_t = Settings::default().dry_base, help_heading = "Penalties and bans"))]
    pub dry_base: f64,
    /// The length of run from which DRY applies
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", default_value_t = Settings::default().dry_allowed_length, help_heading = "Penalties and bans"))]
    pub dry_allowed_length: usize,
    /// A token that holds this text ends a DRY run (repeatable)
    #[cfg_attr(feature = "cli", arg(long, value_name = "TEXT", default_values_t = Settings::default().dry_sequence_breakers, help_heading = "Penalties and bans"))]
    pub dry_sequence_breakers: Vec<String>,
    /// Added to a token's logit; -inf bans it (repeatable)
    #[serde(with = "bias")]
    #[cfg_attr(feature = "cli", arg(long, value_name = "ID=BIAS", value_parser = bias::parse, help_heading = "Penalties and bans"))]
    pub logit_bias: Vec<(u32, f32)>,
    /// A word or phrase that may not be generated (repeatable)
    #[cfg_attr(
        feature = "cli",
        arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Penalties and bans")
    )]
    pub ban: Vec<String>,

    /// The text must be one of these (repeatable)
    #[cfg_attr(
        feature = "cli",
        arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Constraints")
    )]
    pub choice: Vec<String>,
    /// The whole text must match this regular expression
    #[cfg_attr(feature = "cli", arg(long, allow_hyphen_values = true, help_heading = "Constraints"))]
    pub regex: Option<String>,
    /// The text must be JSON that fits this schema
    #[cfg_attr(feature = "cli", arg(long, value_name = "JSON", value_parser = <Value as std::str::FromStr>::from_str, help_heading = "Constraints"))]
    pub json_schema: Option<Value>,

    /// Search with this many beams instead of sampling
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", default_value_t = Settings::default().num_beams, help_heading = "Beam search"))]
    pub num_beams: usize,
    /// A beam's score is its log-probability over its length to this power
    #[cfg_attr(feature = "cli", arg(long, value_name = "X", default_value_t = Settings::default().length_penalty, help_heading = "Beam search"))]
    pub length_penalty: f64,

    /// Report each token's raw log-probability, and the N most likely tokens
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "0", help_heading = "Decoding"))]
    pub logprobs: Option<usize>,
    /// Keep the end of a prompt that is longer than the window
    #[cfg_attr(feature = "cli", arg(long, help_heading = "Decoding"))]
    pub truncate_prompt: bool,
    /// Back up over the prompt's end and make the first token begin with it
    #[cfg_attr(feature = "cli", arg(long, value_enum, value_name = "WHAT", default_value_t = Settings::default().token_healing, help_heading = "Decoding"))]
    pub token_healing: TokenHealing,
    /// Speculative decoding; the output is the same either way
    #[cfg_attr(feature = "cli", arg(long, value_enum, value_name = "WHEN", default_value_t = Settings::default().draft, help_heading = "Decoding"))]
    pub draft: Draft,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_new_tokens: 100,
            min_new_tokens: 0,
            stop: Vec::new(),
            stop_token_ids: Vec::new(),
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            typical_p: 1.0,
            epsilon_cutoff: 0.0,
            eta_cutoff: 0.0,
            seed: None,
            num_samples: 1,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            no_repeat_ngram_size: 0,
            dry_multiplier: 0.0,
            dry_base: 1.75,
            dry_allowed_length: 2,
            dry_sequence_breakers: ["\n", ":", "\"", "*"].map(String::from).into(),
            logit_bias: Vec::new(),
            ban: Vec::new(),
            choice: Vec::new(),
            regex: None,
            json_schema: None,
            num_beams: 1,
            length_penalty: 1.0,
            logprobs: None,
            truncate_prompt: false,
            token_healing: TokenHealing::Space,
            draft: Draft::Auto,
        }
    }
}

/// What token healing backs up over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum TokenHealing {
    /// A final lone space
    Space,
    /// Any last token
    Last,
    /// Nothing
    Off,
}

/// When to draft tokens ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Draft {
    /// Whenever it pays
    Auto,
    /// Never
    Off,
}

/// Biases are `ID=BIAS` on the command line, and an object from id to bias in JSON.
mod bias {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Deserializer, Serializer};

    #[cfg(feature = "cli")]
    pub fn parse(text: &str) -> Result<(u32, f32), &'static str> {
        let pair = text.split_once('=').and_then(|(id, bias)| Some((id.parse().ok()?, bias.parse().ok()?)));
        pair.ok_or("expected a token id and a bias, such as 198=-5")
    }

    /// JSON has no infinity; the lowest float bans a token just as well.
    pub fn serialize<S: Serializer>(biases: &[(u32, f32)], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(biases.iter().map(|&(id, bias)| (id, bias.max(f32::MIN))))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Vec<(u32, f32)>, D::Error> {
        let ban = |(id, bias)| (id, if bias == f32::MIN { f32::NEG_INFINITY } else { bias });
        Ok(BTreeMap::deserialize(deserializer)?.into_iter().map(ban).collect())
    }
}
