//! The record that one sample becomes.

use serde::Serialize;
use serde_json::{Map, Value};

use crate::Completion;

/// A result, as one line of JSON Lines holds it.
#[derive(Default, Serialize)]
pub struct ResultRecord<'a> {
    /// The prompt's place in the whole input, from 0.
    pub index: u64,
    /// The input record's own id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<&'a Value>,
    /// The sample's number, from 0. A prompt that failed as a whole has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sample: Option<usize>,
    /// The prompt as it was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<&'a str>,
    /// The continuation, unless it failed.
    #[serde(flatten)]
    pub completion: Option<&'a Completion>,
    /// Why it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The input record's other fields.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<&'a Map<String, Value>>,
}
