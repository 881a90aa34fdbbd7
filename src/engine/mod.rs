//! The loop: schedule rows, run one step, pick, append, repeat.
//!
//! A single prompt is a batch of one. Sequences join and leave between steps.

mod beam;
mod generation;
mod in_order;
mod model;
mod options;
mod output;
mod request;
mod schedule;
mod sequence;
mod settle;
mod speculation;

use std::collections::VecDeque;
use std::sync::Arc;

pub use generation::Generation;
pub use in_order::{InOrder, Job, Update};
pub use model::{Model, ModelInfo};
pub use options::{Device, LoadOptions, Precision};
pub use output::{Completion, Event, FinishReason, Token};
pub use request::{LONGEST_PROMPT, Prompt, Request};
pub use schedule::Limits;

use crate::Result;
use crate::backend::Pass;
use sequence::Sequence;

/// Names a submitted sequence. Tickets count up from 0.
pub type Ticket = u64;

/// Runs any number of sequences together on one model.
pub struct Engine<'m> {
    model: &'m mut Model,
    limits: Limits,
    next_ticket: Ticket,
    waiting: VecDeque<(Ticket, Arc<Request>, u64)>,
    running: Vec<Sequence>,
    /// Those that finished in the last step, whose caches a newcomer may still share.
    retired: Vec<Sequence>,
}

impl<'m> Engine<'m> {
    /// An engine with nothing to do yet.
    pub fn new(model: &'m mut Model, limits: Limits) -> Self {
        Self {
            model,
            limits,
            next_ticket: 0,
            waiting: VecDeque::new(),
            running: Vec::new(),
            retired: Vec::new(),
        }
    }

    /// The model's name, shape and tokenizer.
    pub fn info(&self) -> &Arc<ModelInfo> {
        self.model.info()
    }

    /// Queues one sample of `request`. Beams are the business of [`Engine::beam_search`].
    pub fn submit(&mut self, request: Arc<Request>, seed: u64) -> Ticket {
        self.waiting.push_back((self.next_ticket, request, seed));
        self.next_ticket += 1;
        self.next_ticket - 1
    }

    /// Drops a sequence and frees its place. It has no more events.
    pub fn cancel(&mut self, ticket: Ticket) {
        self.waiting.retain(|(waiting, ..)| *waiting != ticket);
        for sequence in self.running.extract_if(.., |sequence| sequence.cache == ticket) {
            self.model.backend.release(sequence.cache);
        }
    }

    /// The number of sequences that are waiting or running.
    pub fn unfinished(&self) -> usize {
        self.waiting.len() + self.running.len()
    }

    /// Whether one more sequence would start without waiting for a place.
    pub fn has_room(&self) -> bool {
        self.unfinished() < self.limits.batch_size
    }

    /// Runs the model once, and returns what happened, in order for each sequence.
    pub fn step(&mut self) -> Result<Vec<(Ticket, Event)>> {
        self.admit();
        speculation::draft(self.model, &mut self.running)?;
        let ends = self.schedule();

        let Model { backend, team, .. } = self.model;
        let feeds = self.running.iter().zip(&ends).map(|(sequence, &end)| sequence.feed(end));
        let feeds: Vec<_> = feeds.filter(|feed| !feed.tokens.is_empty()).collect();
        let logits = if feeds.is_empty() { Vec::new() } else { backend.step(&feeds, Pass::Full, team)? };

        let events = settle::pick_and_append(&mut self.running, &ends, &logits, team);
        self.retired.extend(self.running.extract_if(.., |sequence| sequence.finished));
        Ok(events)
    }
}

impl Drop for Engine<'_> {
    fn drop(&mut self) {
        self.running
            .iter()
            .chain(&self.retired)
            .for_each(|sequence| self.model.backend.release(sequence.cache));
    }
}
