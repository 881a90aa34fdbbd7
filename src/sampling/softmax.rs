//! The passes over a whole row of logits. They are vectorised, and everything else works on a
//! short list of candidates.

use std::cell::RefCell;

use fearless_simd::{mask32x16, prelude::*};

use super::Alternative;
use super::filters::{Candidate, sort_best};
use crate::simd::math::{exp2, maximum};
use crate::simd::{LANES, Lanes, dispatch, load, splat};
use crate::{Error, Result};

/// Sums go to f64 after this many vectors, before rounding errors pile up.
const BLOCK: usize = 32;

#[derive(Default)]
pub struct Softmax {
    /// Padded with minus infinity.
    logits: Vec<Lanes>,
    /// `exp((logit - largest) / temperature)`, so the best token has 1.
    weights: Vec<Lanes>,
    length: usize,
    largest: f32,
    temperature: f64,
    total: f64,
}

impl Softmax {
    /// Calls `work` with a copy of `logits` in this thread's buffers.
    pub fn with<T>(logits: &[f32], work: impl FnOnce(&mut Self) -> T) -> T {
        thread_local!(static BUFFERS: RefCell<Softmax> = RefCell::default());
        BUFFERS.with_borrow_mut(|softmax| {
            softmax.length = logits.len();
            softmax.logits.resize(logits.len().div_ceil(LANES), [0.0; LANES]);
            softmax.weights.resize(softmax.logits.len(), [0.0; LANES]);
            let (copy, padding) = softmax.logits.as_flattened_mut().split_at_mut(logits.len());
            copy.copy_from_slice(logits);
            padding.fill(f32::NEG_INFINITY);
            work(softmax)
        })
    }

    pub fn logits(&self) -> &[f32] {
        &self.logits.as_flattened()[..self.length]
    }

    pub fn logits_mut(&mut self) -> &mut [f32] {
        &mut self.logits.as_flattened_mut()[..self.length]
    }

    pub fn weights(&self) -> &[Lanes] {
        &self.weights
    }

    pub fn largest(&self) -> f32 {
        self.largest
    }

    pub fn temperature(&self) -> f64 {
        self.temperature
    }

    /// The sum of the weights.
    pub fn total(&self) -> f64 {
        self.total
    }

    /// What turns a logit into a log-probability at temperature 1.
    pub fn log_total(&self) -> f64 {
        f64::from(self.largest) + self.total.ln()
    }

    pub fn exponentiate(&mut self, temperature: f64) -> Result<()> {
        self.temperature = temperature;
        dispatch!(simd => self.exponentiate_with(simd))
    }

    #[inline(always)]
    fn exponentiate_with<S: Simd>(&mut self, simd: S) -> Result<()> {
        let inverse = ((std::f64::consts::LOG2_E / self.temperature) as f32).min(f32::MAX);
        let (largest, mut total, mut finite) =
            (maximum(simd, &self.logits), 0.0, mask32x16::splat(simd, true));
        for (logits, weights) in self.logits.chunks(BLOCK).zip(self.weights.chunks_mut(BLOCK)) {
            let mut sum = splat(simd, 0.0);
            for (logits, weights) in logits.iter().zip(weights) {
                let logits = load(simd, logits);
                finite &= logits.simd_lt(f32::INFINITY);
                // Drafts and constraints ban most of the vocabulary.
                let all_banned = logits.simd_eq(f32::NEG_INFINITY).all_true();
                let weight = if all_banned { splat(simd, 0.0) } else { exp2((logits - largest) * inverse) };
                *weights = weight.to_array();
                sum += weight;
            }
            total += f64::from(sum.reduce_sum());
        }
        (self.largest, self.total) = (largest, total);
        match (finite.all_true(), largest) {
            (false, _) => Err(Error::NotANumber),
            (_, f32::NEG_INFINITY) => Err(Error::NoTokenLeft),
            _ => Ok(()),
        }
    }

    /// The probability-weighted mean of `values`, which has a number for each logit.
    pub fn mean_of(&self, values: &[Lanes]) -> f64 {
        dispatch!(simd => self.weighted_sum(simd, values, 0.0)) / self.total
    }

    /// The entropy in nats, at temperature 1.
    pub fn entropy(&self) -> f64 {
        self.total.ln() - dispatch!(simd => self.weighted_sum(simd, &self.logits, self.largest)) / self.total
    }

    #[inline(always)]
    fn weighted_sum<S: Simd>(&self, simd: S, values: &[Lanes], offset: f32) -> f64 {
        let mut total = 0.0;
        for (values, weights) in values.chunks(BLOCK).zip(self.weights.chunks(BLOCK)) {
            let mut sum = splat(simd, 0.0);
            for (values, weights) in values.iter().zip(weights) {
                // A banned token has no weight, but zero times infinity is NaN.
                sum += (load(simd, values) - offset).max(f32::MIN) * load(simd, weights);
            }
            total += f64::from(sum.reduce_sum());
        }
        total
    }

    /// How many tokens have a logit above `logit`.
    pub fn count_above(&self, logit: f32) -> usize {
        dispatch!(_simd => self.logits().iter().map(|&other| u32::from(other > logit)).sum::<u32>()) as usize
    }

    /// A logit that every token of at least this weight reaches.
    pub fn logit_below_weight(&self, weight: f64) -> f32 {
        ((f64::from(self.largest) + self.temperature * (weight.ln() - 1e-3)) as f32).next_down()
    }

    /// A logit that at least `count` tokens reach, and not many more: the `count`th largest of
    /// the maxima of some interleaved groups.
    pub fn logit_below_rank(&self, count: usize) -> f32 {
        let mut maxima = vec![[f32::NEG_INFINITY; LANES]; (count / 4 + 4).min(self.logits.len())];
        dispatch!(simd => {
            for stripe in self.logits.chunks(maxima.len()) {
                for (largest, logits) in maxima.iter_mut().zip(stripe) {
                    *largest = load(simd, largest).max(load(simd, logits)).to_array();
                }
            }
        });
        let maxima = maxima.as_flattened_mut();
        *maxima.select_nth_unstable_by(count.min(maxima.len()) - 1, |a, b| b.total_cmp(a)).1
    }

    /// The tokens that are not banned and whose logit is at least `lowest`.
    pub fn shortlist(&self, lowest: f32) -> Vec<Candidate> {
        let mut chosen = vec![0; self.logits.len()];
        dispatch!(simd => {
            for (lanes, logits) in chosen.iter_mut().zip(&self.logits) {
                *lanes = load(simd, logits).simd_ge(lowest.max(f32::MIN)).to_bitmask() as u16;
            }
        });
        self.candidates(&chosen)
    }

    /// The tokens whose bits are set in `chosen`, which has an entry for each vector.
    pub fn candidates(&self, chosen: &[u16]) -> Vec<Candidate> {
        let count = dispatch!(_simd => chosen.iter().map(|lanes| lanes.count_ones()).sum::<u32>());
        let mut candidates = Vec::with_capacity(count as usize);
        for (vector, &lanes) in chosen.iter().enumerate().filter(|&(_, &lanes)| lanes != 0) {
            let (logits, weights) = (&self.logits[vector], &self.weights[vector]);
            // Adding zero turns -0 into 0, so that the two tie.
            let candidate = |lane: usize| Candidate {
                id: (vector * LANES + lane) as u32,
                logit: logits[lane] + 0.0,
                weight: weights[lane],
            };
            if lanes == u16::MAX {
                candidates.extend((0..LANES).map(candidate));
            } else {
                let mut left = lanes;
                while left != 0 {
                    candidates.push(candidate(left.trailing_zeros() as usize));
                    left &= left - 1;
                }
            }
        }
        candidates
    }

    /// The `count` largest logits, less `offset`, best first.
    pub fn top(&self, count: usize, offset: f64) -> Vec<Alternative> {
        if count == 0 {
            return Vec::new();
        }
        let mut best = self.shortlist(self.logit_below_rank(count));
        sort_best(&mut best, count);
        best.iter()
            .map(|token| Alternative { id: token.id, logprob: (f64::from(token.logit) - offset) as f32 })
            .collect()
    }
}
