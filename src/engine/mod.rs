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
use crate::sampling::{Scorer, TokenScore};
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
        let feeds: Vec<_> =
            self.running.iter().zip(&ends).map(|(sequence, &end)| sequence.feed(end)).collect();
        let counts: Vec<_> = feeds.iter().map(|feed| feed.logits).collect();
        let feeds: Vec<_> = feeds.into_iter().filter(|feed| !feed.tokens.is_empty()).collect();
        let logits = if feeds.is_empty() { Vec::new() } else { backend.step(&feeds, Pass::Full, team)? };

        // Rows inside a prompt are scored; the others pick tokens.
        let (mut rest, mut scoring, mut picking) = (logits.as_slice(), Vec::new(), Vec::new());
        for ((sequence, &end), count) in self.running.iter().zip(&ends).zip(counts) {
            let (rows, later) = rest.split_at(count);
            let scored = end.min(sequence.settled() - 1).saturating_sub(end - count);
            scoring
                .extend(rows[..scored].iter().zip(end - count..).map(|(row, index)| (sequence, *row, index)));
            picking.push((scored, &rows[scored..]));
            rest = later;
        }
        let mut scores = team.map(scoring, |(sequence, row, index)| score(sequence, row, index)).into_iter();
        let work = self.running.iter_mut().zip(ends).zip(picking).map(|((sequence, end), (scored, rows))| {
            (sequence, end, scores.by_ref().take(scored).collect::<Vec<_>>(), rows)
        });
        let events = team.map(work, |(sequence, end, scores, rows)| {
            let ticket = sequence.cache;
            settle(sequence, end, scores, rows).into_iter().map(move |event| (ticket, event))
        });
        self.retired.extend(self.running.extract_if(.., |sequence| sequence.finished));
        Ok(events.into_iter().flatten().collect())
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

/// Scores the prompt token that follows row `index`.
fn score(sequence: &Sequence, logits: &[f32], index: usize) -> Result<TokenScore> {
    let request = &sequence.request;
    let word_starts = request.scoring.as_ref().and_then(|scoring| scoring.word_starts.as_deref());
    Scorer { top: request.settings().logprobs.unwrap_or(0), word_starts }
        .score(logits, sequence.tokens[index + 1])
}

/// Takes in a step's results for one sequence, which was fed up to `end`.
fn settle(
    sequence: &mut Sequence,
    end: usize,
    scores: Vec<Result<TokenScore>>,
    rows: &[&[f32]],
) -> Vec<Event> {
    let mut events = Vec::new();
    let outcome = scores.into_iter().collect::<Result<Vec<_>>>().and_then(|scores| {
        sequence.prompt_scores.extend(scores);
        sequence.cached = end;
        if rows.is_empty() && !sequence.wanted_rows().is_empty() {
            return Ok(());
        }
        if sequence.request.scoring.is_some() && sequence.generated() == 0 {
            events.push(Event::Scored(std::mem::take(&mut sequence.prompt_scores)));
        }
        sequence.finished = rows.is_empty();
        sequence.advance(rows, &mut events)
    });
    sequence.finished |= outcome.is_err();
    if sequence.finished {
        events.push(Event::Done(outcome.map(|()| std::mem::take(&mut sequence.completion))));
    }
    events
}
