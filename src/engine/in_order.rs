//! Runs many prompts together, and reports on them as if they ran one after another.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::{Engine, Event, Request, Ticket};
use crate::Result;
use crate::sampling::derive_seed;

/// One slow sample lets this many later ones finish and wait behind it, and no more.
const MOST_UNREPORTED: usize = 4096;

/// One prompt's samples or beams.
pub struct Job<T> {
    /// Comes back with each of the job's events.
    pub tag: T,
    /// What to run. An error is reported in its turn, as an [`Event::Done`].
    pub request: Result<Request>,
    /// With `index`, this gives each sample its seed: see [`derive_seed`].
    pub seed: u64,
    /// The prompt's place among those that share `seed`.
    pub index: u64,
    /// The samples before this one are left out.
    pub first_sample: usize,
}

impl<T> Job<T> {
    /// The job for a prompt on its own.
    pub fn new(tag: T, request: Result<Request>, seed: u64) -> Self {
        Self { tag, request, seed, index: 0, first_sample: 0 }
    }
}

/// An event, and whose it is.
pub struct Update<T> {
    /// The job's tag.
    pub tag: Arc<T>,
    /// The sample's number, or `None` if the job failed as a whole.
    pub sample: Option<usize>,
    /// What happened.
    pub event: Event,
}

struct Slot<T> {
    tag: Arc<T>,
    sample: Option<usize>,
    /// The sample's own ticket, or for one that never ran, that of the next to run.
    ticket: Ticket,
    events: VecDeque<Event>,
}

/// A job with samples still to submit.
struct Started<T> {
    tag: Arc<T>,
    request: Arc<Request>,
    samples: Range<usize>,
    seed: u64,
    index: u64,
}

/// An iterator over all of one sample's events, then all of the next one's. It takes jobs only as
/// it has room for them, and ends after an error.
pub struct InOrder<'m, T, J> {
    engine: Engine<'m>,
    jobs: Option<J>,
    started: Option<Started<T>>,
    /// A search, which waits for the samples before it so as not to hold up their results.
    search: Option<Job<T>>,
    slots: VecDeque<Slot<T>>,
}

impl<'m> Engine<'m> {
    /// Runs `jobs` on an engine that has nothing else to do.
    pub fn in_order<T, J: Iterator<Item = Result<Job<T>>>>(self, jobs: J) -> InOrder<'m, T, J> {
        InOrder { engine: self, jobs: Some(jobs), started: None, search: None, slots: VecDeque::new() }
    }
}

impl<T, J: Iterator<Item = Result<Job<T>>>> InOrder<'_, T, J> {
    fn next_update(&mut self) -> Result<Option<Update<T>>> {
        loop {
            if let Some(Slot { tag, sample, events, .. }) = self.slots.front_mut()
                && let Some(event) = events.pop_front()
            {
                let update = Update { tag: tag.clone(), sample: *sample, event };
                if let Event::Done(_) = update.event {
                    self.slots.pop_front();
                }
                return Ok(Some(update));
            }
            self.fill()?;
            if self.slots.is_empty() {
                return Ok(None);
            }
            for (ticket, event) in self.engine.step()? {
                let after = self.slots.partition_point(|slot| slot.ticket <= ticket);
                self.slots[after - 1].events.push_back(event);
            }
        }
    }

    /// Submits samples until the engine is full or there is something to report.
    fn fill(&mut self) -> Result<()> {
        let has_news = |slots: &VecDeque<Slot<T>>| slots.front().is_some_and(|slot| !slot.events.is_empty());
        while self.engine.has_room() && self.slots.len() < MOST_UNREPORTED && !has_news(&self.slots) {
            if let Some(Started { tag, request, samples, seed, index }) = &mut self.started
                && let Some(sample) = samples.next()
            {
                let ticket = self.engine.submit(request.clone(), derive_seed(*seed, *index, sample));
                self.slots.push_back(Slot {
                    tag: tag.clone(),
                    sample: Some(sample),
                    ticket,
                    events: VecDeque::new(),
                });
            } else if let Some(job) = self.search.take().map(Ok).or_else(|| self.jobs.as_mut()?.next()) {
                let job = job?;
                if !self.slots.is_empty()
                    && job.request.as_ref().is_ok_and(|request| request.settings().num_beams > 1)
                {
                    self.search = Some(job);
                    break;
                }
                self.start(job);
            } else {
                self.jobs = None;
                break;
            }
        }
        Ok(())
    }

    fn start(&mut self, Job { tag, request, seed, index, first_sample }: Job<T>) {
        let (tag, ticket) = (Arc::new(tag), self.engine.next_ticket);
        let done =
            |sample, result| Slot { tag: tag.clone(), sample, ticket, events: [Event::Done(result)].into() };
        let beams = match request.map(Arc::new) {
            Ok(request) if request.settings().num_beams == 1 => {
                let samples = first_sample..request.settings().num_samples;
                self.started = Some(Started { tag, request, samples, seed, index });
                return;
            }
            request => request.and_then(|request| self.engine.beam_search(request)),
        };
        match beams {
            Ok(beams) => {
                let beams = beams.into_iter().enumerate().skip(first_sample);
                self.slots.extend(beams.map(|(sample, beam)| done(Some(sample), Ok(beam))));
            }
            Err(error) => self.slots.push_back(done(None, Err(error))),
        }
    }
}

impl<T, J: Iterator<Item = Result<Job<T>>>> Iterator for InOrder<'_, T, J> {
    type Item = Result<Update<T>>;

    fn next(&mut self) -> Option<Self::Item> {
        let update = self.next_update();
        if update.is_err() {
            (self.jobs, self.started, self.search) = (None, None, None);
            self.slots.clear();
        }
        update.transpose()
    }
}
