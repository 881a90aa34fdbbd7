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

    pub fn apply(self, pool: &mut Pool) {
        let Pool { candidates, mass } = pool;
        match self {
            Self::TopK(k) => keep_best(candidates, k),
            Self::TopP(p) => keep_until(candidates, p * *mass, Candidate::rank, |token| token.weight),
            Self::MinP(p) => keep_above(candidates, p),
            Self::Typical(p) => keep_typical(candidates, p, *mass),
            Self::Epsilon(epsilon) => keep_above(candidates, epsilon * *mass),
            Self::Eta(eta) => {
                let entropy = mass.ln() - mean_log_weight(candidates, *mass);
                keep_above(candidates, eta.min(eta.sqrt() * (-entropy).exp()) * *mass);
            }
        }
        *mass = candidates.iter().map(|token| f64::from(token.weight)).sum();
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

fn keep_best(candidates: &mut Vec<Candidate>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable_by_key(count, Candidate::rank);
        candidates.truncate(count);
    }
}

/// Keeps the `count` most likely candidates, best first.
pub fn sort_best(candidates: &mut Vec<Candidate>, count: usize) {
    keep_best(candidates, count);
    candidates.sort_unstable_by_key(Candidate::rank);
}

/// Keeps the fewest items, taken in the order of `key`, whose weight reaches `target`. Halving
/// the undecided range around its median finds them in linear time.
fn keep_until<T>(items: &mut Vec<T>, target: f64, key: impl Fn(&T) -> u64, weight: impl Fn(&T) -> f32) {
    let (mut low, mut high, mut missing) = (0, items.len(), target * SLACK);
    while high - low > 1 {
        let half = (high - low) / 2;
        let (first_half, ..) = items[low..high].select_nth_unstable_by_key(half, &key);
        let mass: f64 = first_half.iter().map(|item| f64::from(weight(item))).sum();
        if mass >= missing {
            high = low + half;
        } else {
            (low, missing) = (low + half, missing - mass);
        }
    }
    items.truncate(high);
}

/// Keeps the candidates of at least `weight`, and the best in any case.
fn keep_above(candidates: &mut Vec<Candidate>, weight: f64) {
    let best = candidates.iter().map(|token| token.weight).fold(0.0, f32::max);
    candidates.retain(|token| f64::from(token.weight) >= weight * SLACK || token.weight == best);
}

fn keep_typical(candidates: &mut Vec<Candidate>, p: f64, mass: f64) {
    let typical = mean_log_weight(candidates, mass) as f32;
    let oddness = |token: &Candidate| {
        u64::from((token.weight.ln() - typical).abs().to_bits()) << 32 | u64::from(token.id)
    };
    let mut keyed: Vec<_> = candidates.iter().map(|token| (oddness(token), *token)).collect();
    keep_until(&mut keyed, p * mass, |(key, _)| *key, |(_, token)| token.weight);
    *candidates = keyed.into_iter().map(|(_, token)| token).collect();
}

fn mean_log_weight(candidates: &[Candidate], mass: f64) -> f64 {
    let weights = candidates.iter().map(|token| token.weight).filter(|&weight| weight > 0.0);
    weights.map(|weight| f64::from(weight * weight.ln())).sum::<f64>() / mass
}
