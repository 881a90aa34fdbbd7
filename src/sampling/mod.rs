//! From one row of logits to one token.
//!
//! The order is transformers': penalties and bans, temperature, the filters, the draw. A pick
//! depends only on the logits, the tokens so far and the seed, so it can be made twice, as
//! speculation does, or observed, as `explain` does.

mod constraint;
mod filters;
mod noise;
mod penalties;
mod score;
mod settings;
mod softmax;
#[cfg(test)]
mod tests;
mod trace;
mod validation;
mod word_starts;

pub(crate) use constraint::{Constraint, ConstraintCompiler};
pub use noise::{derive_seed, fresh_seed};
pub(crate) use penalties::{Bans, History, repeats};
pub(crate) use score::Scorer;
pub use score::{Alternative, TokenScore};
pub use settings::{Draft, Settings, TokenHealing};
pub use trace::{Trace, TracedToken};
pub(crate) use word_starts::WordStarts;

use crate::Result;
use filters::{Filter, Pool};
use noise::Noise;
use softmax::Softmax;

/// A margin of this many logits is as good as any larger one, so no runner-up is sought beyond it.
const CLEAR_MARGIN: f32 = 2.0;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pick {
    pub token: u32,
    /// How much the runner-up's logit would have had to rise for it to be picked.
    pub margin: f32,
}

pub(crate) struct Sampler {
    pub settings: Settings,
    pub bans: Bans,
}

impl Sampler {
    pub fn pick(&self, logits: &[f32], history: &History<'_>, seed: u64) -> Result<Pick> {
        Softmax::with(logits, |softmax| {
            self.penalise(softmax.logits_mut(), history);
            choose(softmax, &self.settings, Noise::new(seed, history.generated), None)
        })
    }

    /// The `count` best tokens by their log-probabilities after penalties, as beam search ranks them.
    pub fn best(&self, logits: &[f32], history: &History<'_>, count: usize) -> Result<Vec<Alternative>> {
        Softmax::with(logits, |softmax| {
            softmax.exponentiate(1.0)?;
            let log_total = softmax.log_total();
            softmax.logits_mut().iter_mut().for_each(|logit| *logit = (f64::from(*logit) - log_total) as f32);
            self.penalise(softmax.logits_mut(), history);
            Ok(softmax.top(count, 0.0))
        })
    }
}

/// Temperature, filters and draw. An observer sees every token, and what each filter leaves.
fn choose(
    softmax: &mut Softmax,
    settings: &Settings,
    noise: Noise,
    mut observer: Option<&mut Trace>,
) -> Result<Pick> {
    if settings.temperature == 0.0 {
        softmax.exponentiate(1.0)?;
        let mut best = softmax.shortlist(softmax.largest() - CLEAR_MARGIN);
        filters::sort_best(&mut best, 2);
        let margin = best.get(1).map_or(CLEAR_MARGIN, |second| best[0].logit - second.logit);
        if let Some(trace) = observer {
            trace.start(softmax);
            trace.after("greedy", &best[..1]);
        }
        return Ok(Pick { token: best[0].id, margin });
    }
    softmax.exponentiate(settings.temperature)?;

    // The vocabulary is never sorted: a cheap bound sets aside the tokens that cannot matter.
    let candidates = match (&mut observer, Filter::active(settings).next()) {
        (Some(trace), _) => trace.start(softmax),
        (None, Some(first)) => softmax.shortlist(first.lowest_logit(softmax)),
        (None, None) => {
            noise.shortlist(softmax, (f64::from(CLEAR_MARGIN) / settings.temperature).min(10.0).exp())
        }
    };
    let mut pool = Pool { candidates, mass: softmax.total() };
    for filter in Filter::active(settings) {
        filter.apply(&mut pool, softmax);
        if let Some(trace) = &mut observer {
            trace.after(filter.name(), &pool.candidates);
        }
    }
    let (token, lead) = noise.draw(&pool.candidates);
    Ok(Pick { token, margin: (lead * settings.temperature) as f32 })
}
