//! Multiplies integer rows by a packed matrix, a tile at a time on every thread.

use std::ops::Range;

use fearless_simd::{f32x16, prelude::*};

use super::activations::IntegerRows;
use super::matrix::{Bits, Matrix};
use super::memory::{LINE_BYTES, Line};
use super::tile::{self, Ahead, PANELS, ROWS, with_rows};
use crate::backend::PROTECTED;
use crate::checkpoint::Activation;
use crate::simd::math::{erf, exp};
use crate::simd::{Isa, LANES, Lanes, dispatch, load, splat};
use crate::team::{Cell, Team};

/// How far ahead of its reading a single tile asks for weights.
const PREFETCH_BYTES: usize = 2048;

/// What becomes of each product.
#[derive(Clone, Copy)]
pub enum Finish<'a> {
    /// `output = product + bias`
    Store(&'a [Lanes]),
    /// `output += product + bias`
    Add(&'a [Lanes]),
    /// `output = activation(product + bias)`
    Activate(&'a [Lanes], Activation),
    /// `output = product + the protected channels times these weights`
    Head(&'a [Lanes]),
}

pub struct Product<'a> {
    pub input: IntegerRows<'a>,
    pub matrix: &'a Matrix,
    /// The lines that `matrix` points into.
    pub model: &'a [Line],
    pub finish: Finish<'a>,
}

type Sums<S> = [f32x16<S>; PANELS];

impl Product<'_> {
    /// Computes the given tiles' columns of `output`, and leaves the others as they are.
    pub fn write(&self, tiles: &[usize], output: &mut [Lanes], team: &mut Team) {
        // Rows are split as well only when the columns alone would leave threads idle.
        let rows = self.input.len();
        let bands = (4 * team.threads()).div_ceil(tiles.len());
        let bands: Vec<_> = split(0..rows, rows.div_ceil(bands).next_multiple_of(ROWS)).collect();
        let widths = (self.matrix.outputs / LANES, PANELS);
        team.for_each_cell(output, widths, (&bands, tiles), |mut cell| match self.matrix.bits {
            Bits::Sixteen => self.write_cell::<16>(&mut cell),
            Bits::Eight => self.write_cell::<8>(&mut cell),
            Bits::Four => self.write_cell::<4>(&mut cell),
        });
    }

    fn write_cell<const BITS: usize>(&self, cell: &mut Cell<'_, Lanes>) {
        let panels = [0, 1, 2, 3].map(|panel| self.matrix.panel(self.model, cell.column(), panel));
        let (panel_bytes, tiles) = (size_of_val(panels[0]), cell.rows().len().div_ceil(ROWS));
        for (index, rows) in split(cell.rows(), ROWS).enumerate() {
            // Several tiles share out the fetching of the next columns, so that memory is busy
            // for as long as they are.
            let distance =
                if tiles == 1 { PREFETCH_BYTES } else { panel_bytes + panel_bytes * index / tiles };
            let ahead = Ahead {
                address: panels[0].as_ptr().cast::<u8>().wrapping_add(distance),
                stride: self.matrix.stream_lines() * LINE_BYTES,
                step: LINE_BYTES.div_ceil(tiles),
            };
            let mut sums = [[[0.0; LANES]; PANELS]; ROWS];
            with_rows!(rows.len(), R => dispatch!(simd => self.sum::<_, BITS, R>(simd, rows.start, panels, ahead, &mut sums)));
            dispatch!(simd => self.finish_rows(simd, rows.clone(), &sums, cell));
        }
    }

    /// Adds up the groups of one tile, each times its scales.
    #[inline(always)]
    fn sum<S: Isa, const BITS: usize, const R: usize>(
        &self,
        simd: S,
        first_row: usize,
        mut panels: [&[Line]; PANELS],
        mut ahead: Ahead,
        sums: &mut [[Lanes; PANELS]; ROWS],
    ) {
        let rows: [_; R] = std::array::from_fn(|row| self.input.pairs(first_row + row));
        for pairs in split(0..self.matrix.inputs / 2, self.matrix.bits.group() / 2) {
            let lines = 1 + pairs.len() * BITS / 16;
            let group = panels.map(|panel| &panel[1..lines]);
            let products =
                tile::products::<S, BITS, R>(simd, rows.map(|row| &row[pairs.clone()]), group, ahead);
            for (index, panel) in panels.iter_mut().enumerate() {
                let scale = load(simd, panel[0].floats());
                for row in 0..R {
                    let sum = &mut sums[row][index];
                    *sum = f32x16::float_from(products[row][index])
                        .mul_add_precise(scale, load(simd, sum))
                        .to_array();
                }
                *panel = &panel[lines..];
            }
            ahead = ahead.after(lines);
        }
    }

    #[inline(always)]
    fn finish_rows<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        sums: &[[Lanes; PANELS]],
        cell: &mut Cell<'_, Lanes>,
    ) {
        let first = cell.column() * PANELS;
        for (row, sums) in rows.zip(sums) {
            let (output, scale) = (cell.row(row), self.input.scale(row));
            let mut values: Sums<S> = [splat(simd, 0.0); PANELS];
            match self.finish {
                Finish::Store(bias) | Finish::Add(bias) | Finish::Activate(bias, _) => {
                    for (value, bias) in values.iter_mut().zip(&bias[first..][..PANELS]) {
                        *value = load(simd, bias);
                    }
                }
                Finish::Head(weights) => {
                    let weights = &weights[first * PROTECTED..][..PANELS * PROTECTED];
                    for (channel, &input) in self.input.protected(row).iter().enumerate() {
                        for (panel, value) in values.iter_mut().enumerate() {
                            *value = load(simd, &weights[panel * PROTECTED + channel])
                                .mul_add_precise(input, *value);
                        }
                    }
                }
            }
            for ((output, sum), value) in output[..PANELS].iter_mut().zip(sums).zip(values) {
                let value = load(simd, sum).mul_add_precise(scale, value);
                *output = match self.finish {
                    Finish::Store(_) | Finish::Head(_) => value,
                    Finish::Add(_) => value + load(simd, output),
                    Finish::Activate(_, activation) => activate(value, activation),
                }
                .to_array();
            }
        }
    }
}

#[inline(always)]
fn activate<S: Simd>(x: f32x16<S>, activation: Activation) -> f32x16<S> {
    use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};
    match activation {
        // (1 + tanh(y)) / 2 is the sigmoid of 2y.
        Activation::GeluTanh => {
            const SLOPE: f32 = -SQRT_2 * FRAC_2_SQRT_PI;
            x / (exp(x * (x * x).mul_add_precise(0.044715 * SLOPE, SLOPE)) + 1.0)
        }
        Activation::GeluErf => x * erf(x * FRAC_1_SQRT_2).mul_add_precise(0.5, 0.5),
        Activation::Relu => x.max(0.0),
        Activation::Silu => x / (exp(-x) + 1.0),
    }
}

/// Cuts a range into pieces of `size`, the last maybe shorter.
#[inline(always)]
pub fn split(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}
