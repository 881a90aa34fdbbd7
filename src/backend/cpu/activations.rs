//! Turns rows of floats into the 16-bit integers that the kernel multiplies.

use fearless_simd::prelude::*;

use super::matrix::{Bits, Matrix};
use super::memory::{Line, Memory};
use super::tile::Pair;
use super::weights::{Norm, Weights};
use crate::Result;
use crate::simd::math::round_to_i16;
use crate::simd::{LANES, Lanes, dispatch, load, splat};
use crate::team::Team;

/// Fewer rows than this are not worth another thread's time.
pub const ROWS_PER_TASK: usize = 8;

/// How many inputs share a scale: whole groups of weights at any precision.
pub const GROUP: usize = Bits::Sixteen.group();

/// Rows of integers. Each is followed by a line for its protected channels, and then its scales.
#[derive(Clone, Copy)]
pub struct IntegerRows<'a> {
    lines: &'a [Line],
    stride: usize,
    /// The lines of integers in a row.
    length: usize,
}

impl<'a> IntegerRows<'a> {
    pub fn len(self) -> usize {
        self.lines.len() / self.stride
    }

    #[inline(always)]
    pub fn pairs(self, row: usize) -> &'a [Pair] {
        bytemuck::cast_slice(&self.lines[row * self.stride..][..self.length])
    }

    #[inline(always)]
    pub fn protected(self, row: usize) -> &'a Lanes {
        self.lines[row * self.stride + self.length].floats()
    }

    #[inline(always)]
    pub fn scale(self, row: usize, group: usize) -> f32 {
        self.lines[row * self.stride + self.length + 1 + group / LANES].floats()[group % LANES]
    }
}

/// What happens to a row before it is rounded.
#[derive(Clone, Copy)]
pub enum Prepare<'a> {
    Nothing,
    Normalize(&'a Norm),
    /// Normalize, and set the head's protected channels aside.
    ForHead(&'a Norm),
}

/// Prepares each row of `floats`, and rounds it for a product with `matrix`.
pub fn to_integers<'a>(
    (floats, prepare): (&[Lanes], Prepare<'_>),
    matrix: &Matrix,
    weights: &Weights,
    memory: &'a mut Memory,
    team: &mut Team,
) -> Result<IntegerRows<'a>> {
    let vectors = matrix.inputs / LANES;
    let stride = vectors / 2 + 1 + matrix.inputs.div_ceil(GROUP * LANES);
    let lines = memory.scratch::<Line>(floats.len() / vectors * stride)?;
    let tasks = floats.chunks(ROWS_PER_TASK * vectors).zip(lines.chunks_mut(ROWS_PER_TASK * stride));
    team.map(tasks, |(floats, lines)| {
        let mut normalized = Vec::new();
        for (row, lines) in floats.chunks(vectors).zip(lines.chunks_mut(stride)) {
            dispatch!(simd => convert_row(simd, row, prepare, matrix.bits, weights, &mut normalized, lines));
        }
    });
    Ok(IntegerRows { lines, stride, length: vectors / 2 })
}

#[inline(always)]
fn convert_row<'a, S: Simd>(
    simd: S,
    mut row: &'a [Lanes],
    prepare: Prepare<'_>,
    bits: Bits,
    weights: &Weights,
    normalized: &'a mut Vec<Lanes>,
    lines: &mut [Line],
) {
    let (integers, extras) = lines.split_at_mut(row.len() / 2);
    if let Prepare::Normalize(norm) | Prepare::ForHead(norm) = prepare {
        normalized.resize(row.len(), [0.0; LANES]);
        layer_norm(simd, row, norm, weights, normalized);
        if let Prepare::ForHead(_) = prepare {
            let values = normalized.as_flattened_mut();
            for (kept, &channel) in extras[0].floats_mut().iter_mut().zip(&weights.protected_channels) {
                *kept = std::mem::take(&mut values[channel]);
            }
        }
        row = normalized;
    }
    let groups = row.chunks(GROUP / LANES).zip(integers.chunks_mut(GROUP / LANES / 2));
    for (scale, (group, integers)) in bytemuck::cast_slice_mut(&mut extras[1..]).iter_mut().zip(groups) {
        *scale = round(simd, group, bits, integers);
    }
}

#[inline(always)]
fn layer_norm<S: Simd>(simd: S, row: &[Lanes], norm: &Norm, weights: &Weights, output: &mut [Lanes]) {
    let width = weights.config.n_embd;
    let mut sum = splat(simd, 0.0);
    for lanes in row {
        sum += load(simd, lanes);
    }
    let mean = sum.reduce_sum() / width as f32;
    for (lanes, centred) in row.iter().zip(&mut *output) {
        *centred = (load(simd, lanes) - mean).to_array();
    }
    output.as_flattened_mut()[width..].fill(0.0);
    let variance = squares_and_peak(simd, output).0 / width as f32;
    let inverse = (variance + weights.config.layer_norm_epsilon as f32).sqrt().recip();
    let affine = weights.floats(&norm.weight).iter().zip(weights.floats(&norm.bias));
    for (lanes, (gain, bias)) in output.iter_mut().zip(affine) {
        *lanes = (load(simd, lanes) * inverse).mul_add_precise(load(simd, gain), load(simd, bias)).to_array();
    }
}

/// Rounds `row` so that it cannot overflow a product with weights of `bits`, and returns the value
/// of one step. A NaN in the row makes that NaN.
#[inline(always)]
pub fn round<S: Simd>(simd: S, row: &[Lanes], bits: Bits, integers: &mut [Line]) -> f32 {
    let (squares, peak) = squares_and_peak(simd, row);
    if !squares.is_finite() {
        return f32::NAN;
    }
    let step = (squares.sqrt() / bits.input_norm()).max(peak / f32::from(i16::MAX)).max(1e-20);
    let inverse = step.recip();
    for ([low, high], line) in row.as_chunks().0.iter().zip(integers) {
        line.0 = round_to_i16(load(simd, low) * inverse, load(simd, high) * inverse);
    }
    step
}

/// Four sums side by side, so that no add waits for the one before it.
#[inline(always)]
fn squares_and_peak<S: Simd>(simd: S, row: &[Lanes]) -> (f32, f32) {
    let (mut squares, mut peaks) = ([splat(simd, 0.0); 4], [splat(simd, 0.0); 4]);
    for four in row.as_chunks::<4>().0 {
        for index in 0..4 {
            let value = load(simd, &four[index]);
            squares[index] = value.mul_add_precise(value, squares[index]);
            peaks[index] = peaks[index].max(value.abs());
        }
    }
    let ([a, b, c, d], [e, f, g, h]) = (squares, peaks);
    (((a + b) + (c + d)).reduce_sum(), e.max(f).max(g.max(h)).reduce_max())
}
