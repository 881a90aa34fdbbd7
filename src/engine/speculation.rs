//! Guesses the next few tokens, so that one pass over the weights can settle several.
//!
//! A step waits on memory, so extra rows are nearly free. A guess is kept only if the model's own
//! pick is that same token, so nothing here can change the text, only how soon it comes.

use super::Model;
use super::sequence::Sequence;
use crate::Result;
use crate::backend::{COMMON_TOKENS, Feed, Pass};
use crate::sampling::{Draft, repeats};

/// A draft pass costs about this share of the time that a token takes, so its guess must be at
/// least this likely to be kept.
const WORTH_A_PASS: f32 = 0.48;
/// A token copied from the context replaces a draft pass if it is about as reliable.
const AS_GOOD_AS_A_PASS: f32 = 0.8;
/// Once drafting is over, spare rows may as well check long shots.
const WORTH_A_ROW: f32 = 0.25;
/// A longer repeat is no more certain to go on.
const LONGEST_MATCH: usize = 16;

/// The share of a sequence's recent drafts that were right.
#[derive(Clone)]
pub struct Acceptance(f32);

const USUAL_ACCEPTANCE: f32 = 0.85;

impl Default for Acceptance {
    fn default() -> Self {
        Self(USUAL_ACCEPTANCE)
    }
}

impl Acceptance {
    pub fn record(&mut self, drafted: usize, accepted: usize) {
        if drafted == 0 {
            // Drifting back makes a sequence that stopped drafting try again now and then.
            self.0 += 0.003 * (USUAL_ACCEPTANCE - self.0);
        }
        for draft in 0..drafted.min(accepted + 1) {
            self.0 += 0.04 * (f32::from(draft < accepted) - self.0);
        }
    }
}

/// One sequence's run of guesses.
struct Run<'a> {
    sequence: &'a mut Sequence,
    /// The length at which it must stop.
    limit: usize,
    /// The tokens before this one have been through the model or its draft.
    fed: usize,
    /// The estimated chance that every guess so far is right.
    chance: f32,
}

/// Appends drafts to the sequences, where that is likely to pay.
pub fn draft(model: &mut Model, sequences: &mut [Sequence]) -> Result<()> {
    let window = model.info().config().n_positions;
    let Model { backend, team, .. } = model;
    let rows: usize = sequences.iter().map(|sequence| sequence.tokens.len() - sequence.cached).sum();
    let spare = backend.free_rows().saturating_sub(rows) / sequences.len().max(1);
    let count = sequences.len() as f32;
    let mut runs: Vec<_> =
        sequences.iter_mut().filter_map(|sequence| Run::start(sequence, spare, window)).collect();
    let rare_tokens = rare_tokens(&runs);
    loop {
        runs.iter_mut().for_each(|run| run.copy_from_context(AS_GOOD_AS_A_PASS));
        runs.retain(|run| run.sequence.tokens.len() < run.limit);
        let expected: f32 = runs.iter().map(|run| run.chance * run.sequence.acceptance.0).sum();
        if expected < WORTH_A_PASS * count || runs.is_empty() {
            break;
        }
        let feeds: Vec<_> = runs.iter().map(Run::feed).collect();
        let logits = backend.step(&feeds, Pass::Draft { rare_tokens: rare_tokens.as_deref() }, team)?;
        team.map(runs.iter_mut().zip(logits), |(run, logits)| run.guess(logits));
    }
    let hopeful = runs.iter_mut().filter(|run| run.chance * run.sequence.acceptance.0 >= WORTH_A_ROW);
    hopeful.for_each(|run| run.copy_from_context(WORTH_A_ROW));
    Ok(())
}

/// The rare tokens that a draft should consider: those in the contexts, or all (`None`) if the
/// texts keep bringing in new ones, as they do at high temperatures.
fn rare_tokens(runs: &[Run<'_>]) -> Option<Vec<u32>> {
    const RECENT: usize = 48;
    let (mut rare, mut new) = (Vec::new(), 0);
    for Run { sequence, .. } in runs {
        let context = &sequence.tokens[sequence.window_start..];
        let recent = context.len().saturating_sub(sequence.generated().min(RECENT));
        for (index, &token) in context.iter().enumerate().filter(|&(_, &token)| token >= COMMON_TOKENS) {
            new += usize::from(index >= recent && !context[..index].contains(&token));
            rare.push(token);
        }
    }
    (new * 12 < RECENT * runs.len()).then_some(rare)
}

impl<'a> Run<'a> {
    fn start(sequence: &'a mut Sequence, spare: usize, window: usize) -> Option<Self> {
        let (settings, length) = (sequence.request.settings(), sequence.tokens.len());
        let decoding = sequence.generated() > 0 && sequence.cached + 1 == length;
        let to_come = settings.max_new_tokens.saturating_sub(sequence.generated() + 1);
        let limit = (length + spare.min(to_come)).min(sequence.window_start + window);
        let allowed = settings.draft == Draft::Auto && sequence.request.constraint.is_none();
        (allowed && decoding).then_some(Self { limit, fed: sequence.cached, chance: 1.0, sequence })
    }

    fn feed(&self) -> Feed<'_> {
        let Sequence { cache, window_start, tokens, .. } = &*self.sequence;
        Feed { cache: *cache, position: self.fed - window_start, tokens: &tokens[self.fed..], logits: 1 }
    }

    /// Samples from the draft's logits with the noise that the model itself will get.
    fn guess(&mut self, logits: &[f32]) {
        let sequence = &mut *self.sequence;
        self.fed = sequence.tokens.len();
        match sequence.request.sampler.pick(logits, &sequence.history(None), sequence.seed) {
            Ok(pick) => {
                sequence.tokens.push(pick.token);
                // Fitted to GPT-2: a close call is a coin toss, and a clear lead nearly sure.
                self.chance *= 0.99 - 0.56 * (-pick.margin / 0.38).exp();
            }
            // The settings may allow only tokens that the draft does not know.
            Err(_) => self.limit = 0,
        }
    }

    /// Continues a run that the text has had before, while each token is at least this likely.
    fn copy_from_context(&mut self, least_chance: f32) {
        let sequence = &mut *self.sequence;
        while sequence.tokens.len() < self.limit {
            let context = &sequence.tokens[sequence.window_start..];
            let Some((token, length)) = repeats(context, LONGEST_MATCH).max_by_key(|&(_, length)| length)
            else {
                break;
            };
            let temperature = sequence.request.settings().temperature as f32;
            // Fitted to GPT-2: long repeats go on, and more so at low temperatures.
            let chance = length as f32 / (length as f32 + 0.9 + 1.5 * temperature * temperature);
            if chance < least_chance {
                break;
            }
            sequence.tokens.push(token);
            self.chance *= chance;
        }
    }
}
