//! Hands a step's logits back to the sequences: rows inside a prompt are scored, and the others
//! pick tokens.

use super::sequence::Sequence;
use super::{Event, Ticket};
use crate::Result;
use crate::sampling::{Scorer, TokenScore};
use crate::team::Team;

/// Each sequence was fed up to its entry in `ends`.
pub fn pick_and_append(
    sequences: &mut [Sequence],
    ends: &[usize],
    mut logits: &[&[f32]],
    team: &mut Team,
) -> Vec<(Ticket, Event)> {
    let (mut to_score, mut shares) = (Vec::new(), Vec::new());
    for (sequence, &end) in sequences.iter().zip(ends) {
        let (rows, later) = logits.split_at(sequence.feed(end).logits);
        let first = end - rows.len();
        let (scoring, picking) = rows.split_at(end.min(sequence.settled() - 1).saturating_sub(first));
        to_score.extend(scoring.iter().zip(first..).map(|(row, index)| (sequence, *row, index)));
        shares.push((end, scoring.len(), picking));
        logits = later;
    }
    // Row by row, since one long prompt may have them all.
    let mut scores = team.map(to_score, |(sequence, row, index)| score(sequence, row, index)).into_iter();
    let work = sequences.iter_mut().zip(shares).map(|(sequence, (end, scored, rows))| {
        (sequence, end, scores.by_ref().take(scored).collect::<Vec<_>>(), rows)
    });
    let events = team.map(work, |(sequence, end, scores, rows)| {
        let mut events = Vec::new();
        let outcome = take_in(sequence, end, scores, rows, &mut events);
        sequence.finished |= outcome.is_err();
        if sequence.finished {
            events.push(Event::Done(outcome.map(|()| std::mem::take(&mut sequence.completion))));
        }
        std::iter::repeat(sequence.cache).zip(events)
    });
    events.into_iter().flatten().collect()
}

/// Scores the prompt token that follows row `index`.
fn score(sequence: &Sequence, logits: &[f32], index: usize) -> Result<TokenScore> {
    let request = &sequence.request;
    let word_starts = request.scoring.as_ref().and_then(|scoring| scoring.word_starts.as_deref());
    Scorer { top: request.settings().logprobs.unwrap_or(0), word_starts }
        .score(logits, sequence.tokens[index + 1])
}

fn take_in(
    sequence: &mut Sequence,
    end: usize,
    scores: Vec<Result<TokenScore>>,
    rows: &[&[f32]],
    events: &mut Vec<Event>,
) -> Result<()> {
    for score in scores {
        sequence.prompt_scores.push(score?);
    }
    sequence.cached = end;
    let is_inside_prompt = rows.is_empty() && !sequence.wanted_rows().is_empty();
    if is_inside_prompt {
        return Ok(());
    }
    if sequence.request.scoring.is_some() && sequence.generated() == 0 {
        events.push(Event::Scored(std::mem::take(&mut sequence.prompt_scores)));
    }
    // With no row to pick from, no new token was asked for.
    sequence.finished = rows.is_empty();
    sequence.advance(rows, events)
}
