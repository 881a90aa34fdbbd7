//! How likely the model itself found a token, before any setting touched the logits.

use serde::Serialize;

use super::WordStarts;
use super::softmax::Softmax;
use crate::Result;

/// A token and its log-probability.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Alternative {
    /// The token's id.
    pub id: u32,
    /// The natural logarithm of its probability.
    pub logprob: f32,
}

/// What the model's distribution said of one token.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenScore {
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// 1 for the most likely token.
    pub rank: usize,
    /// The distribution's entropy in nats.
    pub entropy: f32,
    /// The most likely tokens, as many as were asked for.
    pub top: Vec<Alternative>,
    /// The log-probability that a word began here in the way that this token would begin one, if words are being scored.
    pub(crate) word_start: f32,
}

#[derive(Clone, Copy)]
pub struct Scorer<'a> {
    pub top: usize,
    pub word_starts: Option<&'a WordStarts>,
}

impl Scorer<'_> {
    pub fn score(self, logits: &[f32], token: u32) -> Result<TokenScore> {
        Softmax::with(logits, |softmax| {
            softmax.exponentiate(1.0)?;
            let logit = logits[token as usize];
            Ok(TokenScore {
                logprob: (f64::from(logit) - softmax.log_total()) as f32,
                rank: 1 + softmax.count_above(logit),
                entropy: softmax.entropy() as f32,
                top: softmax.top(self.top, softmax.log_total()),
                word_start: self
                    .word_starts
                    .map_or(0.0, |starts| softmax.mean_of(starts.like(token)).max(1e-38).ln() as f32),
            })
        })
    }
}
