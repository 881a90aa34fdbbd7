//! Decides which sequences run, what they share, and which of their rows go into a step.

use super::sequence::Sequence;
use super::{Engine, Request};

/// A step takes prompt rows up to this many. More gain nothing, and hold up the other sequences.
pub const STEP_ROWS: usize = 256;
/// The logits of prompts that are being scored, at 200 KB a row.
const STEP_LOGITS: usize = 126;
/// A shorter common start is cheaper to compute than to share.
const SHORTEST_SHARED: usize = 4;

/// How much an engine takes on at once.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "cli", derive(clap::Args), command(about = None, long_about = None))]
pub struct Limits {
    /// The most sequences in flight
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", default_value_t = Limits::default().batch_size))]
    #[cfg_attr(feature = "cli", arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..=4096)))]
    pub batch_size: usize,
    /// The most memory for keys and values, in MiB; one sequence always runs
    #[cfg_attr(feature = "cli", arg(long, value_name = "MIB", default_value_t = Limits::default().kv_memory))]
    pub kv_memory: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { batch_size: 48, kv_memory: 2048 }
    }
}

impl Engine<'_> {
    /// Starts waiting sequences while there is a place and memory for their longest outcome.
    pub(super) fn admit(&mut self) {
        let (backend, window) = (&self.model.backend, self.model.info().config().n_positions);
        let need = |request: &Request| {
            backend.cache_bytes(
                request.prompt.len().saturating_add(request.settings().max_new_tokens).min(window),
            )
        };
        let mut reserved: usize = self.running.iter().map(|sequence| need(&sequence.request)).sum();
        while let Some((ticket, request, seed)) = self.waiting.pop_front_if(|(_, request, _)| {
            reserved += need(request);
            self.running.is_empty()
                || self.running.len() < self.limits.batch_size && reserved >> 20 < self.limits.kv_memory
        }) {
            self.running.push(Sequence::new(ticket, request, seed));
        }
    }

    /// For each running sequence, the token before which its feed ends.
    pub(super) fn schedule(&mut self) -> Vec<usize> {
        let (mut rows, mut logits) = (STEP_ROWS, STEP_LOGITS);
        let mut ends = Vec::new();
        for index in 0..self.running.len() {
            let ready = self.running[index].cached > 0 || self.share_start(index);
            let sequence = &self.running[index];
            let wanted = sequence.wanted_rows();
            let end = if wanted.is_empty() || !ready {
                sequence.cached
            } else if sequence.cached + 1 == sequence.settled() {
                wanted.end
            } else {
                let scored = if wanted.len() > 1 { wanted.start + logits } else { usize::MAX };
                wanted.end.min(sequence.cached + rows).min(scored)
            };
            rows = rows.saturating_sub(end - sequence.cached);
            logits = logits.saturating_sub(end.saturating_sub(wanted.start));
            ends.push(end);
        }
        self.retired.drain(..).for_each(|sequence| self.model.backend.release(sequence.cache));
        ends
    }

    /// Gives a new sequence the longest start that an older one has computed. Returns `false`
    /// if it should wait, because an older one is about to compute more of it.
    fn share_start(&mut self, index: usize) -> bool {
        let sequence = &self.running[index];
        let start = &sequence.tokens[..sequence.wanted_rows().start];
        let (mut donor, mut computed, mut coming) = (0, 0, 0);
        for older in self.retired.iter().chain(&self.running[..index]).filter(|older| older.window_start == 0)
        {
            let common = start.iter().zip(&older.tokens).take_while(|(a, b)| a == b).count();
            if common.min(older.cached) > computed {
                (donor, computed) = (older.cache, common.min(older.cached));
            }
            if !older.finished {
                coming = coming.max(common.min(older.request.prompt.len()));
            }
        }
        if coming >= computed + SHORTEST_SHARED {
            return false;
        }
        if computed >= SHORTEST_SHARED {
            self.model.backend.fork(donor, sequence.cache, computed);
            self.running[index].cached = computed;
        }
        true
    }
}
