//! The draw, by the Gumbel-max trick with noise keyed on the seed, the step and the token.
//!
//! Each token waits a random, exponentially distributed time divided by its weight, and the first
//! to arrive wins. A token's wait does not depend on the other tokens, so a draft model that
//! shares the noise usually picks the same one.

use fearless_simd::{f32x16, i32x16, prelude::*, u32x16};

use super::filters::Candidate;
use super::softmax::Softmax;
use crate::simd::{LANES, dispatch, lane_numbers, load};

/// Seeds have at most 15 digits, so that any JSON reader or spreadsheet keeps them.
const SEED_LIMIT: u64 = 10_u64.pow(15);

const TWO_TO_32: f64 = (1_u64 << 32) as f64;

/// A random seed.
pub fn fresh_seed() -> u64 {
    rand::random_range(0..SEED_LIMIT)
}

/// The seed of one sample of the prompt at `index`. The very first uses `seed` as given.
pub fn derive_seed(seed: u64, index: u64, sample: usize) -> u64 {
    match (index, sample) {
        (0, 0) => seed,
        _ => combine(combine(seed, index), sample as u64) % SEED_LIMIT,
    }
}

/// The `count`th output of a SplitMix64 generator started from a scrambled `seed`.
fn combine(seed: u64, count: u64) -> u64 {
    let scramble = |mut bits: u64| {
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    };
    scramble(scramble(seed).wrapping_add(count.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

/// Two keyed rounds of MurmurHash3's finaliser, for one id or a vector of them.
macro_rules! hash {
    ($bits:expr, $keys:expr, $multiply:expr) => {{
        let mut bits = $bits;
        for key in $keys {
            bits ^= key;
            bits = $multiply(bits ^ (bits >> 16), 0x85eb_ca6b_u32);
            bits = $multiply(bits ^ (bits >> 13), 0xc2b2_ae35_u32);
            bits ^= bits >> 16;
        }
        bits
    }};
}

/// The noise of one step of one sample.
#[derive(Clone, Copy, Debug)]
pub struct Noise([u32; 2]);

impl Noise {
    pub fn new(seed: u64, step: usize) -> Self {
        let key = combine(seed, step as u64);
        Self([key as u32, (key >> 32) as u32])
    }

    /// Strictly between 0 and 1, and never more than the token's wait.
    fn uniform(self, token: u32) -> f64 {
        (f64::from(hash!(token, self.0, u32::wrapping_mul)) + 0.5) / TWO_TO_32
    }

    pub fn wait(self, token: u32) -> f64 {
        -(-self.uniform(token)).ln_1p()
    }

    /// The winner, and the logarithm of its lead.
    pub fn draw(self, candidates: &[Candidate]) -> (u32, f64) {
        let (mut winner, mut fastest, mut second) = (candidates[0].id, 0.0, 0.0);
        for tokens in candidates.chunks(LANES) {
            let ids = std::array::from_fn(|lane| tokens.get(lane).map_or(0, |token| token.id));
            let uniforms = dispatch!(simd => self.uniforms(u32x16::load_array(simd, ids)).to_array());
            for (token, uniform) in tokens.iter().zip(uniforms) {
                // The logarithm is worth taking only for a token that may come first or second.
                if token.weight > second as f32 * uniform {
                    let speed = f64::from(token.weight) / self.wait(token.id);
                    second = speed.min(fastest).max(second);
                    if speed > fastest {
                        (winner, fastest) = (token.id, speed);
                    }
                }
            }
        }
        (winner, (fastest / second).ln())
    }

    /// The tokens that may win a draw among all, or lose by a factor of less than `close`.
    pub fn shortlist(self, softmax: &Softmax, close: f64) -> Vec<Candidate> {
        let favourite = softmax.shortlist(softmax.largest())[0].id;
        let too_slow = (1.0 / (self.wait(favourite) * close)) as f32;
        let mut chosen = vec![0; softmax.weights().len()];
        dispatch!(simd => {
            for (vector, (lanes, weights)) in chosen.iter_mut().zip(softmax.weights()).enumerate() {
                let ids = (lane_numbers(simd) + (vector * LANES) as i32).bitcast();
                *lanes = load(simd, weights).simd_gt(self.uniforms(ids) * too_slow).to_bitmask() as u16;
            }
        });
        softmax.candidates(&chosen)
    }

    /// A shade below each token's `uniform`.
    #[inline(always)]
    fn uniforms<S: Simd>(self, ids: u32x16<S>) -> f32x16<S> {
        let top_bits = hash!(ids, self.0, std::ops::Mul::mul) >> 8;
        f32x16::float_from(top_bits.bitcast::<i32x16<S>>()) * (0.999 / (1 << 24) as f32)
    }
}
