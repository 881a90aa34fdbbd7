//! Beam search, as transformers does it by default, on the same step as sampling.

use std::sync::Arc;

use super::schedule::STEP_ROWS;
use super::sequence::Sequence;
use super::{Completion, Engine, Model, Request};
use crate::backend::{CacheId, Pass};
use crate::{Error, Result};

/// Beams take turns between two sets of caches, far from any ticket.
fn cache_of(step: usize, beam: usize) -> CacheId {
    CacheId::MAX - (2 * beam + step % 2) as CacheId
}

struct Beam {
    sequence: Sequence,
    logprob: f32,
}

impl Engine<'_> {
    /// Searches for the most likely continuations, and returns the best `num_samples` of them.
    /// Submitted sequences wait meanwhile.
    pub fn beam_search(&mut self, request: Arc<Request>) -> Result<Vec<Completion>> {
        let width = request.settings().num_beams;
        let found = search(self.model, request);
        (0..2 * width).for_each(|index| self.model.backend.release(cache_of(index, index / 2)));
        found
    }
}

fn search(model: &mut Model, request: Arc<Request>) -> Result<Vec<Completion>> {
    let settings = request.settings();
    let score =
        |logprob: f32, length: usize| logprob / (length.max(1) as f32).powf(settings.length_penalty as f32);
    let mut root = Sequence::new(cache_of(0, 0), request.clone(), 0);
    root.completion.seed = None;
    if settings.max_new_tokens == 0 {
        return Ok(vec![Completion { score: Some(0.0), ..root.completion }; settings.num_samples]);
    }
    let mut beams = vec![Beam { sequence: root, logprob: 0.0 }];
    let mut finished: Vec<Completion> = Vec::new();
    for length in 1.. {
        let (going, ended): (Vec<_>, Vec<_>) =
            extend(model, &mut beams)?.into_iter().partition(|beam| !beam.sequence.finished);
        let ended = ended
            .into_iter()
            .map(|beam| Completion { score: Some(score(beam.logprob, length)), ..beam.sequence.completion });
        finished.extend(ended);
        finished.sort_by(|a, b| b.score.unwrap_or_default().total_cmp(&a.score.unwrap_or_default()));
        finished.truncate(settings.num_beams);

        let to_beat = finished.get(settings.num_beams - 1).and_then(|worst| worst.score);
        if going.first().is_none_or(|best| Some(score(best.logprob, length)) <= to_beat) {
            break;
        }
        let parents = std::mem::replace(&mut beams, going);
        for (index, Beam { sequence, .. }) in beams.iter_mut().enumerate() {
            model.backend.fork(
                sequence.cache,
                cache_of(length, index),
                sequence.cached - sequence.window_start,
            );
            sequence.cache = cache_of(length, index);
        }
        parents.iter().for_each(|parent| model.backend.release(parent.sequence.cache));
    }
    finished.truncate(settings.num_samples);
    if finished.is_empty() { Err(Error::NoTokenLeft) } else { Ok(finished) }
}

/// The best ways to add a token to `beams`, best first: enough unfinished ones to fill the
/// search, and the finished ones that rank within its width.
fn extend(model: &mut Model, beams: &mut [Beam]) -> Result<Vec<Beam>> {
    let Model { backend, team, .. } = model;
    let request = beams[0].sequence.request.clone();
    let width = request.settings().num_beams;
    for Beam { sequence, .. } in beams.iter_mut() {
        while sequence.cached + 1 < sequence.tokens.len() {
            let end = (sequence.cached + STEP_ROWS).min(sequence.tokens.len() - 1);
            backend.step(&[sequence.feed(end)], Pass::Full, team)?;
            sequence.cached = end;
        }
    }
    let feeds: Vec<_> = beams.iter().map(|beam| beam.sequence.feed(beam.sequence.tokens.len())).collect();
    let logits = backend.step(&feeds, Pass::Full, team)?;

    let considered = width * (1 + request.sampler.bans.endings.len()).max(2);
    let best = team.map(beams.iter_mut().zip(&logits), |(Beam { sequence, .. }, logits)| {
        let allowed = sequence.allowed()?;
        request.sampler.best(logits, &sequence.history(allowed.as_ref()), considered)
    });
    let mut options = Vec::new();
    for (parent, tokens) in best.into_iter().enumerate() {
        options.extend(
            tokens?.into_iter().map(|token| (beams[parent].logprob + token.logprob, parent, token.id)),
        );
    }
    options.sort_by(|a, b| b.0.total_cmp(&a.0));

    let (mut extended, mut going) = (Vec::new(), 0);
    for (rank, &(logprob, parent, token)) in options.iter().enumerate().take(considered) {
        let mut sequence = beams[parent].sequence.clone();
        sequence.append(token, logits[parent])?;
        going += usize::from(!sequence.finished);
        if !sequence.finished || rank < width {
            extended.push(Beam { sequence, logprob });
        }
        if going == width {
            break;
        }
    }
    Ok(extended)
}
