//! The stages that remove unlikely tokens. Each works on what the one before it left, renormalised.

use super::Settings;
use super::softmax::Softmax;

/// Rounding must not cost a sum such as 0.5 + 0.25 its claim to reach 0.75.
const SLACK: f64 = 1.0 - 2e-7;

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub id: u32,
    pub logit: f32,
    /// In proportion to its probability.
    pub weight: f32,
}

impl Candidate {
    /// Sorts the most likely first, and ties by the lower id.
    fn rank(&self) -> u64 {
        let bits = self.logit.to_bits();
        let descending = if self.logit < 0.0 { bits } else { !bits & (u32::MAX >> 1) };
        u64::from(descending) << 32 | u64::from(self.id)
    }
}

/// The tokens still in play.
pub struct Pool {
    /// Before the first filter, this may lack tokens which that filter is sure to remove.
    pub candidates: Vec<Candidate>,
    /// The weight of all tokens in play.
    pub mass: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    TopK(usize),
    TopP(f64),
    MinP(f64),
    Typical(f64),
    Epsilon(f64),
    Eta(f64),
}

impl Filter {
    /// The filters that `settings` asks for, in the order that they apply.
    pub fn active(settings: &Settings) -> impl Iterator<Item = Self> {
        let &Settings { top_k, top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff, .. } = settings;
        let filters = [
            (top_k > 0).then_some(Self::TopK(top_k)),
            (top_p < 1.0).then_some(Self::TopP(top_p)),
            (min_p > 0.0).then_some(Self::MinP(min_p)),
            (typical_p < 1.0).then_some(Self::Typical(typical_p)),
            (epsilon_cutoff > 0.0).then_some(Self::Epsilon(epsilon_cutoff)),
            (eta_cutoff > 0.0).then_some(Self::Eta(eta_cutoff)),
        ];
        filters.into_iter().flatten()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::TopK(_) => "top_k",
            Self::TopP(_) => "top_p",
            Self::MinP(_) => "min_p",
            Self::Typical(_) => "typical_p",
            Self::Epsilon(_) => "epsilon_cutoff",
            Self::Eta(_) => "eta_cutoff",
        }
    }

    pub fn apply(self, pool: &mut Pool, softmax: &Softmax) {
        let Pool { candidates, mass } = pool;
        let (largest, temperature) = (softmax.largest(), softmax.temperature());
        let gap = |token: &Candidate| largest - token.logit;
        let weight = |token: &Candidate| token.weight;
        let mean_gap = |tokens: &[Candidate]| sum(tokens, |token| token.weight * gap(token)) / *mass;
        match self {
            Self::TopK(k) => keep_until(candidates, k as f64, gap, |_| 1.0),
            Self::TopP(p) => keep_until(candidates, p * *mass, gap, weight),
            Self::MinP(p) => keep_above(candidates, p),
            // A token's surprisal is as far from the entropy as its logit is from the mean logit.
            Self::Typical(p) => {
                let typical = mean_gap(candidates) as f32;
                keep_until(candidates, p * *mass, |token| (gap(token) - typical).abs(), weight);
            }
            Self::Epsilon(epsilon) => keep_above(candidates, epsilon * *mass),
            Self::Eta(eta) => {
                let entropy = mass.ln() + mean_gap(candidates) / temperature;
                keep_above(candidates, eta.min(eta.sqrt() * (-entropy).exp()) * *mass);
            }
        }
        *mass = sum(candidates, weight);
    }

    /// A logit below which this filter, coming first, keeps nothing.
    pub fn lowest_logit(self, softmax: &Softmax) -> f32 {
        let weight = match self {
            Self::TopK(k) => return softmax.logit_below_rank(k),
            // All the tokens lighter than this cannot together make up what is left out.
            Self::TopP(p) => (1.0 - p) * softmax.total() / softmax.logits().len() as f64,
            Self::MinP(p) => p,
            Self::Epsilon(epsilon) => epsilon * softmax.total(),
            Self::Typical(_) | Self::Eta(_) => 0.0,
        };
        softmax.logit_below_weight(weight.min(1.0))
    }
}

/// Keeps the `count` most likely candidates, best first.
pub fn sort_best(candidates: &mut Vec<Candidate>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable_by_key(count, Candidate::rank);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by_key(Candidate::rank);
}

/// Keeps the fewest candidates, nearest first, whose `share` adds up to `target`. A histogram
/// settles all but those in the bin where the cut falls, and only they are sorted.
fn keep_until(
    candidates: &mut Vec<Candidate>,
    target: f64,
    distance: impl Fn(&Candidate) -> f32,
    share: impl Fn(&Candidate) -> f32,
) {
    const BINS: usize = 1024;
    const BINS_PER_LOGIT: f32 = 24.0;
    // Adding 2^23 leaves a whole number in a float's low bits, faster than a cast would.
    let bin = |token: &Candidate| {
        ((distance(token) * BINS_PER_LOGIT + 8_388_608.0).to_bits() as usize - 0x4b00_0000).min(BINS - 1)
    };
    let mut histogram = [0.0; BINS];
    candidates.iter().for_each(|token| histogram[bin(token)] += f64::from(share(token)));

    // Whether this much more reaches the target; if not, it is counted.
    let mut missing = (target * SLACK).max(f64::MIN_POSITIVE);
    let mut completes = |more: f64| {
        let is_enough = more >= missing;
        missing -= if is_enough { 0.0 } else { more };
        is_enough
    };
    let Some(cut) = histogram.into_iter().position(&mut completes) else { return };
    let mut edge = Vec::new();
    keep_if(candidates, |token| {
        let bin = bin(token);
        if bin == cut {
            edge.push(*token);
        }
        bin < cut
    });
    edge.sort_unstable_by_key(|token| (distance(token).to_bits(), token.rank()));
    let last = edge.iter().position(|token| completes(share(token).into()));
    candidates.extend(&edge[..last.map_or(edge.len(), |last| last + 1)]);
}

/// Keeps the candidates of at least `weight`, and the best in any case.
fn keep_above(candidates: &mut Vec<Candidate>, weight: f64) {
    let best = f32::from_bits(candidates.iter().map(|token| token.weight.to_bits()).max().unwrap_or(0));
    let least = (weight * SLACK).min(best.into());
    keep_if(candidates, |token| f64::from(token.weight) >= least);
}

/// `Vec::retain` without its branch, which a cut through the vocabulary makes unpredictable.
fn keep_if(candidates: &mut Vec<Candidate>, mut stays: impl FnMut(&Candidate) -> bool) {
    let mut kept = 0;
    for index in 0..candidates.len() {
        let token = candidates[index];
        candidates[kept] = token;
        kept += usize::from(stays(&token));
    }
    candidates.truncate(kept);
}

fn sum(candidates: &[Candidate], term: impl Fn(&Candidate) -> f32) -> f64 {
    candidates.iter().map(|token| f64::from(term(token))).sum()
}
