//! Elementary functions on vectors, accurate to a few units in the last place.

use fearless_simd::{f32x16, i32x16, prelude::*};

use super::{Lanes, load, splat};

/// 2 to the power `x`. Exactly 0 from -127 down, where f32 runs out, and capped at 127.
#[inline(always)]
pub fn exp2<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    // Adding this leaves the nearest whole number, as a float's exponent, in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // The least relative error between -0.5 and 0.5.
    #[allow(clippy::approx_constant, reason = "the fitted term is near ln 2, not equal to it")]
    const TERMS: [f32; 6] = [0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0];

    let clamped = x.max(-127.0).min(127.0);
    let rounded = clamped + ROUNDER;
    let whole_power = (rounded.bitcast::<i32x16<S>>() << 23).bitcast::<f32x16<S>>();
    polynomial(clamped - (rounded - ROUNDER), &TERMS) * whole_power
}

/// The error function, by formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
pub fn erf<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    const TERMS: [f32; 6] = [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0];
    let one = splat(x.simd, 1.0);
    let t = one / x.abs().mul_add_precise(0.327_591_1, 1.0);
    (one - polynomial(t, &TERMS) * exp2(x * x * -std::f32::consts::LOG2_E)).copysign(x)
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
    fn exp2_matches_the_standard_library_on_every_instruction_set() {
        for set in InstructionSet::available() {
            let power = |x: f32| dispatch!(set, simd => exp2(splat(simd, x))[0]);
            for step in -12_600..12_700 {
                let x = step as f32 / 100.0;
                let error = f64::from(power(x)) / f64::from(x).exp2() - 1.0;
                assert!(error.abs() < 4e-7, "exp2({x}) is off by {error} on {set:?}");
            }
            assert_eq!([power(0.0), power(-127.0), power(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
        }
    }
}
