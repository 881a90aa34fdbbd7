//! Elementary functions on vectors, accurate to a few units in the last place.

use fearless_simd::{f32x16, i32x16, prelude::*};

use super::{Lanes, load, splat};

/// e to the power `x`. Exactly 0 below -87, where f32 runs out, and capped above 87.
#[inline(always)]
pub fn exp<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    // Adding this leaves the nearest whole number in a float's low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let clamped = x.max(-87.0).min(87.0);
    let rounded = clamped.mul_add_precise(std::f32::consts::LOG2_E, ROUNDER);
    let twos = rounded - ROUNDER;
    let rest = twos.mul_add_precise(-LN_2_LOW, twos.mul_add_precise(-LN_2_HIGH, clamped));
    let power_of_two = (rounded.bitcast::<i32x16<S>>() + 127) << 23;
    let value = polynomial(rest, &TAYLOR) * power_of_two.bitcast::<f32x16<S>>();
    x.simd_lt(-87.0).select(splat(x.simd, 0.0), value)
}

/// The error function, by formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
pub fn erf<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    const TERMS: [f32; 6] = [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0];
    let one = splat(x.simd, 1.0);
    let t = one / x.abs().mul_add_precise(0.327_591_1, 1.0);
    (one - polynomial(t, &TERMS) * exp(-(x * x))).copysign(x)
}

/// `terms` starts with the highest power's.
#[inline(always)]
fn polynomial<S: Simd>(x: f32x16<S>, terms: &[f32]) -> f32x16<S> {
    let mut value = splat(x.simd, terms[0]);
    for &term in &terms[1..] {
        value = value.mul_add_precise(x, term);
    }
    value
}

/// The largest of `values`, or minus infinity if there are none.
#[inline(always)]
pub fn maximum<S: Simd>(simd: S, values: &[Lanes]) -> f32 {
    let mut largest = splat(simd, f32::NEG_INFINITY);
    for lanes in values {
        largest = largest.max(load(simd, lanes));
    }
    largest.reduce_max()
}

/// Rounds two vectors to the nearest 16-bit integers.
#[inline(always)]
pub fn round_to_i16<S: Simd>(low: f32x16<S>, high: f32x16<S>) -> [i16; 32] {
    let low = i32x16::truncate_from(low.round_ties_even());
    low.saturating_narrow(i32x16::truncate_from(high.round_ties_even())).to_array()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{InstructionSet, dispatch};

    #[test]
    fn exp_matches_the_standard_library_on_every_instruction_set() {
        for set in InstructionSet::available() {
            let exp_of = |x: f32| dispatch!(set, simd => exp(splat(simd, x))[0]);
            for step in -8690..8690 {
                let x = step as f32 / 100.0;
                let error = f64::from(exp_of(x)) / f64::from(x).exp() - 1.0;
                assert!(error.abs() < 4e-7, "exp({x}) is off by {error} on {set:?}");
            }
            assert_eq!([exp_of(0.0), exp_of(-88.0), exp_of(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
        }
    }
}
