//! The step: ragged rows of tokens in, logits for the rows that ask out.
//!
//! Prefill, decoding, batches, draft checking and scoring differ only in their rows.

pub mod candle;
pub mod cpu;
#[cfg(test)]
mod tests;

use crate::Result;
use crate::team::Team;

/// Names one sequence's keys and values.
pub type CacheId = u64;

/// Byte-pair encoding numbers tokens from common to rare; these many make up most of any text.
pub const COMMON_TOKENS: u32 = 16_384;

/// Consecutive tokens of one sequence. A step has at most one feed for each cache.
#[derive(Clone, Copy, Debug)]
pub struct Feed<'a> {
    pub cache: CacheId,
    /// The position of the first token. What the cache held from there on is forgotten.
    pub position: usize,
    pub tokens: &'a [u32],
    /// How many of the last tokens need logits.
    pub logits: usize,
}

/// Which weights a step runs on.
#[derive(Clone, Copy, Debug)]
pub enum Pass<'a> {
    /// The model itself.
    Full,
    /// A quick approximation, whose keys and values a full pass must overwrite before reading.
    /// Given `rare_tokens`, other ids from [`COMMON_TOKENS`] on may get minus infinity.
    Draft { rare_tokens: Option<&'a [u32]> },
}

pub trait Backend: Send {
    /// Runs the model over `feeds` and returns the logits asked for, in order.
    fn step(&mut self, feeds: &[Feed<'_>], pass: Pass<'_>, team: &mut Team) -> Result<Vec<&[f32]>>;

    /// Makes `to` hold the first `length` positions of `from`.
    fn fork(&mut self, from: CacheId, to: CacheId, length: usize);

    fn release(&mut self, cache: CacheId);

    /// The memory that a cache of `length` positions takes.
    fn cache_bytes(&self, length: usize) -> usize;

    /// The bytes of weights that a full pass reads.
    fn weight_bytes(&self) -> usize;

    /// How many rows a full pass takes in about the time of one. At 1 there is no draft pass.
    fn free_rows(&self) -> usize {
        1
    }
}

/// A few channels of GPT-2's last hidden state are up to hundreds of times the rest, and ruin a
/// head of any lower precision. This many stay in f32.
const PROTECTED: usize = 16;

/// The channels with the largest gain in `ln_f`.
fn protected_channels(gains: &[f32]) -> Vec<usize> {
    let mut channels: Vec<usize> = (0..gains.len()).collect();
    channels.sort_by(|&a, &b| gains[b].abs().total_cmp(&gains[a].abs()));
    channels.truncate(PROTECTED);
    channels
}
