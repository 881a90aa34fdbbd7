//! What the engine hands back.

use serde::Serialize;

use crate::Result;
use crate::sampling::{Alternative, TokenScore, Trace};

/// Something that happened to a sequence in a step.
#[derive(Debug)]
pub enum Event {
    /// The scores of the prompt's tokens, if the request asked for them.
    Scored(Vec<TokenScore>),
    /// A token was generated.
    Token(Token),
    /// The sequence is over. This is always its last event.
    Done(Result<Completion>),
}

/// One generated token.
#[derive(Clone, Debug)]
pub struct Token {
    /// The token's id.
    pub id: u32,
    /// The text that became certain with this token. It is empty while a character is
    /// incomplete or a stop string may be starting.
    pub text: String,
    /// What the model thought of it, if [`Settings::logprobs`](crate::Settings::logprobs) is set.
    pub score: Option<TokenScore>,
    /// How it was picked, if the request asked.
    pub trace: Option<Box<Trace>>,
}

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FinishReason {
    /// The model picked end-of-text.
    Eos,
    /// The token limit cut it short.
    #[default]
    Length,
    /// A stop string or stop id matched, or the constraint is complete.
    Stop,
}

/// A finished continuation.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Completion {
    /// The continuation alone.
    pub text: String,
    /// Every token that was picked, with the one that ended the text.
    pub token_ids: Vec<u32>,
    /// The model's raw log-probability of each token, if asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logprobs: Option<Vec<f32>>,
    /// The most likely tokens at each step, if asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_logprobs: Option<Vec<Vec<Alternative>>>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The seed that replays it. A beam has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    /// A beam's log-probability over its penalised length.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub score: Option<f32>,
    /// The number of tokens that the model started from.
    pub prompt_tokens: usize,
    /// The text at the prompt's end that token healing backed up over.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub healed: String,
    /// Whether the text outgrew the window, so that its start was forgotten.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub window_slid: bool,
}
