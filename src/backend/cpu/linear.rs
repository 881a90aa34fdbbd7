//! Multiplies integer rows by a packed matrix, a tile at a time on every thread.

use std::ops::Range;

use fearless_simd::{f32x16, prelude::*};

use super::activations::{GROUP, IntegerRows};
use super::matrix::{Bits, Matrix};
use super::memory::{LINE_BYTES, Line};
use super::tile::{self, Ahead, PANELS, Pair, ROWS, with_rows};
use crate::backend::PROTECTED;
use crate::checkpoint::Activation;
use crate::simd::math::{erf, exp2};
use crate::simd::{Isa, LANES, Lanes, dispatch, load, prefetch, splat};
use crate::team::{Cell, Team};

/// How much a single tile has asked for and not yet read. Less leaves memory idle, and with
/// more the CPU drops requests.
const BYTES_IN_FLIGHT: usize = 9216;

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

impl<'a> Finish<'a> {
    /// One tile's part of the biases or weights.
    #[inline(always)]
    fn floats(self, tile: usize) -> &'a [Lanes] {
        match self {
            Self::Store(bias) | Self::Add(bias) | Self::Activate(bias, _) => &bias[tile * PANELS..][..PANELS],
            Self::Head(weights) => &weights[tile * PANELS * PROTECTED..][..PANELS * PROTECTED],
        }
    }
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

thread_local! {
    /// All zeros between cells.
    static SUMS: std::cell::Cell<Vec<Sums>> = Default::default();
}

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
        self.finish.floats(cell.column()).iter().for_each(|lanes| prefetch(lanes.as_ptr().cast()));
        let mut buffer = SUMS.take();
        buffer.resize(buffer.len().max(cell.rows().len()), Default::default());
        let sums = &mut buffer[..cell.rows().len()];
        for inputs in split(0..self.matrix.inputs, if tiles > MANY_TILES { 4 * GROUP } else { GROUP }) {
            let lines = bits.lines_with_scales(inputs.len());
            let panels = rest.map(|panel| &panel[..lines]);
            rest = rest.map(|panel| &panel[lines..]);
            for (index, sums) in sums.chunks_mut(height).enumerate() {
                let (distance, step) = fetch_plan(lines * LINE_BYTES, height, index, tiles);
                let address = panels[0].as_ptr().cast::<u8>().wrapping_add(distance);
                let ahead = Ahead { address, stride: self.matrix.stream_lines() * LINE_BYTES, step };
                let place = (first_row + index * height, inputs.clone());
                with_rows!(sums.len(), R => {
                    dispatch!(simd => self.add_groups::<_, F, R>(simd, place, panels, ahead, sums));
                });
            }
        }
        dispatch!(simd => self.finish_rows(simd, sums, cell));
        SUMS.set(buffer);
    }

    /// Adds the products of each group of `inputs`, times its scales, to the sums of `R` rows.
    #[inline(always)]
    fn add_groups<S: Isa, const F: usize, const R: usize>(
        &self,
        simd: S,
        (first_row, inputs): (usize, Range<usize>),
        mut panels: [&[Line]; PANELS],
        mut ahead: Ahead,
        sums: &mut [Sums],
    ) {
        let sums = &mut sums[..R];
        for block in split(inputs, GROUP) {
            let (mut rows, mut row_scales): ([&[Pair]; R], _) = ([&[]; R], [0.0; R]);
            for row in 0..R {
                rows[row] = &self.input.pairs(first_row + row)[block.start / 2..block.end / 2];
                row_scales[row] = self.input.scale(first_row + row, block.start / GROUP);
            }
            while !rows[0].is_empty() {
                let pairs = rows[0].len().min(self.matrix.bits.group() / 2);
                let lines = 1 + pairs / F;
                let (mut inputs, mut weights) = (rows, panels);
                for (input, rest) in inputs.iter_mut().zip(&mut rows) {
                    (*input, *rest) = rest.split_at(pairs);
                }
                for weights in &mut weights {
                    *weights = &weights[1..lines];
                }
                tile::products::<S, F, R>(
                    simd,
                    inputs,
                    weights,
                    ahead,
                    #[inline(always)]
                    |panel, products| {
                        let column_scales = load(simd, panels[panel][0].floats());
                        for row in 0..R {
                            let (sum, scales) =
                                (sums[row][panel].floats_mut(), column_scales * row_scales[row]);
                            *sum = f32x16::float_from(products[row])
                                .mul_add_precise(scales, load(simd, sum))
                                .to_array();
                        }
                    },
                );
                for panel in &mut panels {
                    *panel = &panel[lines..];
                }
                ahead = ahead.after(lines);
            }
        }
    }

    #[inline(always)]
    fn finish_rows<S: Simd>(&self, simd: S, sums: &mut [Sums], cell: &mut Cell<'_, Lanes>) {
        let floats = self.finish.floats(cell.column());
        for (row, sums) in cell.rows().zip(sums) {
            let output = cell.row(row);
            let mut values = [splat(simd, 0.0); PANELS];
            if let Finish::Head(_) = self.finish {
                let weights = &floats[..PANELS * PROTECTED];
                for (channel, &input) in self.input.protected(row).iter().enumerate() {
                    for (panel, value) in values.iter_mut().enumerate() {
                        *value =
                            load(simd, &weights[panel * PROTECTED + channel]).mul_add_precise(input, *value);
                    }
                }
            } else {
                for (value, bias) in values.iter_mut().zip(&floats[..PANELS]) {
                    *value = load(simd, bias);
                }
            }
            for ((output, sum), value) in output[..PANELS].iter_mut().zip(sums).zip(values) {
                let value = load(simd, std::mem::take(sum).floats()) + value;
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

#[inline(always)]
fn activate<S: Simd>(x: f32x16<S>, activation: Activation) -> f32x16<S> {
    use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E, SQRT_2};
    match activation {
        // (1 + tanh(y)) / 2 is the sigmoid of 2y.
        Activation::GeluTanh => {
            const SLOPE: f32 = -SQRT_2 * FRAC_2_SQRT_PI * LOG2_E;
            x / (exp2(x * (x * x).mul_add_precise(0.044715 * SLOPE, SLOPE)) + 1.0)
        }
        Activation::GeluErf => x * erf(x * FRAC_1_SQRT_2).mul_add_precise(0.5, 0.5),
        Activation::Relu => x.max(0.0),
        Activation::Silu => x / (exp2(x * -LOG2_E) + 1.0),
    }
}

/// Cuts a range into pieces of `size`, the last maybe shorter.
#[inline(always)]
pub fn split(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}
