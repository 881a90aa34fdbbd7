//! Multiplies integer rows by a packed matrix, a tile at a time on every thread.

use std::cell::RefCell;
use std::ops::Range;

use fearless_simd::{f32x16, prelude::*};

use super::activations::IntegerRows;
use super::matrix::{Bits, Matrix};
use super::memory::{LINE_BYTES, Line};
use super::tile::{self, Ahead, PANELS, Pair, ROWS, with_rows};
use crate::backend::PROTECTED;
use crate::checkpoint::Activation;
use crate::simd::math::{erf, exp};
use crate::simd::{Isa, LANES, Lanes, dispatch, load, splat};
use crate::team::{Cell, Team};

/// How much a single tile has asked for and not yet read. Less leaves memory idle, and with
/// more the CPU drops requests.
const BYTES_IN_FLIGHT: usize = 9216;

/// The inputs whose weights stay in the nearest cache together: whole groups at any precision.
const BLOCK: usize = Bits::Sixteen.group();

/// With more tiles of rows than this, arithmetic is the limit, and longer blocks waste less of it.
const MANY_TILES: usize = 8;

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

/// One row's products so far, as floats.
type Sums = [Line; PANELS];

thread_local!(static SUMS: RefCell<Vec<Sums>> = RefCell::default());

impl Product<'_> {
    /// Computes the given tiles' columns of `output`, and leaves the others as they are.
    pub fn write(&self, tiles: &[usize], output: &mut [Lanes], team: &mut Team) {
        // Rows are split as well only when the columns alone would leave threads idle.
        let rows = self.input.len();
        let bands = (4 * team.threads()).div_ceil(tiles.len().max(1));
        let bands: Vec<_> = split(0..rows, rows.div_ceil(bands).next_multiple_of(ROWS)).collect();
        let widths = (self.matrix.outputs / LANES, PANELS);
        team.for_each_cell(output, widths, (&bands, tiles), |mut cell| match self.matrix.bits {
            Bits::Sixteen => self.write_cell::<1>(&mut cell),
            Bits::Eight => self.write_cell::<2>(&mut cell),
            Bits::Four => self.write_cell::<4>(&mut cell),
        });
    }

    /// Takes the inputs a block at a time, so that every tile of rows finds the block's weights
    /// in the nearest cache. A word holds `F` weights.
    fn write_cell<const F: usize>(&self, cell: &mut Cell<'_, Lanes>) {
        let bits = self.matrix.bits;
        let (first_row, tiles) = (cell.rows().start, cell.rows().len().div_ceil(ROWS));
        let height = cell.rows().len().div_ceil(tiles);
        let mut rest = [0, 1, 2, 3].map(|panel| self.matrix.panel(self.model, cell.column(), panel));
        SUMS.with_borrow_mut(|sums| {
            sums.clear();
            sums.resize(cell.rows().len(), Default::default());
            for inputs in split(0..self.matrix.inputs, if tiles > MANY_TILES { 4 * BLOCK } else { BLOCK }) {
                let lines = bits.lines_with_scales(inputs.len());
                let panels = rest.map(|panel| &panel[..lines]);
                rest = rest.map(|panel| &panel[lines..]);
                for (index, sums) in sums.chunks_mut(height).enumerate() {
                    let (distance, step) = fetch_plan(lines * LINE_BYTES, height, index, tiles);
                    let address = panels[0].as_ptr().cast::<u8>().wrapping_add(distance);
                    let ahead = Ahead { address, stride: self.matrix.stream_lines() * LINE_BYTES, step };
                    let pairs = |row| {
                        &self.input.pairs(first_row + index * height + row)[inputs.start / 2..inputs.end / 2]
                    };
                    with_rows!(sums.len(), R => {
                        let rows = std::array::from_fn(pairs);
                        dispatch!(simd => add_groups::<_, F, R>(simd, bits, rows, panels, ahead, sums));
                    });
                }
            }
            dispatch!(simd => self.finish_rows(simd, sums, cell));
        });
    }

    #[inline(always)]
    fn finish_rows<S: Simd>(&self, simd: S, sums: &[Sums], cell: &mut Cell<'_, Lanes>) {
        let first = cell.column() * PANELS;
        for (row, sums) in cell.rows().zip(sums) {
            let (output, scale) = (cell.row(row), self.input.scale(row));
            let mut values = [splat(simd, 0.0); PANELS];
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
                let value = load(simd, sum.floats()).mul_add_precise(scale, value);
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

/// From where in each stream the `index`th of `tiles` asks for weights, counted from the start of
/// a block of `bytes`, and how fast it advances.
fn fetch_plan(bytes: usize, height: usize, index: usize, tiles: usize) -> (usize, usize) {
    // A first pass over some of the panels reaches the block's end that much sooner.
    let later_panels = PANELS - dispatch!(simd => tile::panels_per_pass(simd, height));
    let lead = (BYTES_IN_FLIGHT + later_panels * bytes) / PANELS;
    match (tiles, index) {
        // Memory is the limit, and sets the first tile's pace; a second tops up what is in flight.
        (1 | 2, 0) if tiles == 1 || height < ROWS => (lead, LINE_BYTES),
        (2, _) if height < ROWS => (bytes + lead, LINE_BYTES / 4),
        // The tiles share out the next block, so that memory is busy for as long as they are.
        _ => (bytes * (tiles + index) / tiles, LINE_BYTES.div_ceil(tiles)),
    }
}

/// Adds each group's products, times its scales, to `sums`.
#[inline(always)]
fn add_groups<S: Isa, const F: usize, const R: usize>(
    simd: S,
    bits: Bits,
    mut rows: [&[Pair]; R],
    mut panels: [&[Line]; PANELS],
    mut ahead: Ahead,
    sums: &mut [Sums],
) {
    let sums = &mut sums[..R];
    while !rows[0].is_empty() {
        let pairs = rows[0].len().min(bits.group() / 2);
        let lines = 1 + pairs / F;
        let (mut inputs, mut weights) = (rows, panels);
        for (input, rest) in inputs.iter_mut().zip(&mut rows) {
            (*input, *rest) = rest.split_at(pairs);
        }
        for weights in &mut weights {
            *weights = &weights[1..lines];
        }
        let products = tile::products::<S, F, R>(simd, inputs, weights, ahead);
        for (index, panel) in panels.iter_mut().enumerate() {
            let scale = load(simd, panel[0].floats());
            for row in 0..R {
                let sum = sums[row][index].floats_mut();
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
