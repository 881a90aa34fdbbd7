//! Causal attention over the paged cache, on the same integer kernel as the linear layers.

use std::cell::RefCell;
use std::sync::Arc;

use fearless_simd::{f32x16, prelude::*};

use super::activations::round;
use super::kv_cache::{KvCache, PAGE, Shape};
use super::linear::split;
use super::matrix::Bits;
use super::memory::{LINE_BYTES, Line, Memory};
use super::tile::{self, Ahead, COLUMNS, PANELS, Pair, ROWS, with_rows};
use crate::backend::{CacheId, Feed};
use crate::simd::math::{exp2, maximum, round_to_i16};
use crate::simd::{Isa, LANES, Lanes, dispatch, lane_numbers, load, prefetch, splat};
use crate::team::{Cell, Team};

/// What a page's weights add up to as integers. Times the largest value, that fits an `i32`.
const WEIGHT_SUM: f32 = 32_700.0;

/// Up to a tile of consecutive rows of one sequence.
pub struct Queries {
    cache: CacheId,
    /// The first one's position, and its row in the step.
    position: usize,
    row: usize,
    count: usize,
}

impl Queries {
    /// Tiles for the last `wanted(feed)` rows of each feed.
    pub fn of(feeds: &[Feed<'_>], wanted: impl Fn(&Feed<'_>) -> usize) -> Vec<Self> {
        let (mut tiles, mut first_row) = (Vec::new(), 0);
        for feed in feeds {
            let length = feed.tokens.len();
            tiles.extend(split(length - wanted(feed)..length, ROWS).map(|rows| Self {
                cache: feed.cache,
                position: feed.position + rows.start,
                row: first_row + rows.start,
                count: rows.len(),
            }));
            first_row += length;
        }
        tiles
    }

    pub fn rows(&self) -> std::ops::Range<usize> {
        self.row..self.row + self.count
    }
}

/// One thread's working space.
#[derive(Default)]
struct Scratch {
    queries: Vec<Line>,
    /// For each row and page, a score for each position.
    scores: Vec<[Lanes; PANELS]>,
    /// For each row and page, the softmax's weights as integers, and their scale.
    weights: Vec<([Line; 2], f32)>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

pub struct Attention<'a> {
    pub cache: &'a KvCache,
    pub layer: usize,
    pub scale: f32,
    pub qkv: &'a [Lanes],
}

impl Attention<'_> {
    /// Writes a row of `output` for each query.
    pub fn write(&self, tiles: &[Queries], output: &mut [Lanes], team: &mut Team) {
        let Shape { heads, width, .. } = self.cache.shape;
        let mut end = 0;
        let mut next_band = |tile: &Queries| {
            end += tile.count;
            end - tile.count..end
        };
        let (bands, columns): (Vec<_>, Vec<_>) =
            (tiles.iter().map(&mut next_band).collect(), (0..heads).collect());
        team.for_each_cell(output, (heads * width / LANES, width / LANES), (&bands, &columns), |mut cell| {
            let queries = &tiles[cell.band()];
            SCRATCH.with_borrow_mut(|scratch| self.write_cell(queries, scratch, &mut cell));
        });
    }

    fn write_cell(&self, queries: &Queries, scratch: &mut Scratch, cell: &mut Cell<'_, Lanes>) {
        let length = queries.position + queries.count;
        let pages = &self.cache.pages(queries.cache)[..length.div_ceil(PAGE)];
        let head = &Head { shape: self.cache.shape, pages, length, layer: self.layer, index: cell.column() };
        with_rows!(queries.count, R => dispatch!(simd => self.score::<_, R>(simd, head, queries, scratch)));
        dispatch!(simd => softmax(simd, head, queries, scratch));
        with_rows!(queries.count, R => dispatch!(simd => mix::<_, R>(simd, head, scratch, cell)));
    }

    /// Each query times each key, in bits: the softmax takes powers of two.
    #[inline(always)]
    fn score<S: Isa, const R: usize>(
        &self,
        simd: S,
        head: &Head<'_>,
        queries: &Queries,
        scratch: &mut Scratch,
    ) {
        let (width, pages) = (head.shape.width, head.pages.len());
        let vectors = width / LANES;
        scratch.queries.resize(R * vectors / 2, Line::default());
        let mut scales = [0.0; R];
        for (row, integers) in scratch.queries.chunks_mut(vectors / 2).enumerate() {
            let query =
                &self.qkv[((queries.row + row) * head.shape.heads + head.index) * 3 * vectors..][..vectors];
            scales[row] = self.scale * std::f32::consts::LOG2_E * round(simd, query, Bits::Sixteen, integers);
        }
        let pairs: &[Pair] = bytemuck::cast_slice(&scratch.queries);
        let rows: [_; R] = std::array::from_fn(|row| &pairs[row * width / 2..][..width / 2]);
        scratch.scores.resize(ROWS * pages, Default::default());
        for page in 0..pages {
            let keys = head.keys(page);
            // The values' scales are wanted next, by the softmax.
            head.values(page)[..PANELS].iter().for_each(|scales| prefetch(std::ptr::from_ref(scales).cast()));
            let next = if page + 1 < pages { head.keys_ahead(page + 1) } else { head.values_ahead(0) };
            // A panel of positions still to come is masked later: rereading the first costs nothing.
            let used = head.filled(page).div_ceil(LANES);
            let panels =
                [0, 1, 2, 3].map(|index| panel(keys, if index < used { index } else { 0 }, width / 2));
            let scores = &mut scratch.scores[page..];
            tile::products::<S, 1, R>(
                simd,
                rows,
                panels,
                next,
                #[inline(always)]
                |panel, products| {
                    for row in 0..R {
                        let scale = load(simd, keys[panel].floats()) * scales[row];
                        scores[row * pages][panel] = (f32x16::float_from(products[row]) * scale).to_array();
                    }
                },
            );
        }
    }
}

/// One head's view of one sequence's pages.
struct Head<'a> {
    shape: Shape,
    pages: &'a [Arc<Memory>],
    length: usize,
    layer: usize,
    index: usize,
}

impl Head<'_> {
    #[inline(always)]
    fn keys(&self, page: usize) -> &[Line] {
        self.shape.halves(&self.pages[page], self.layer, self.index).0
    }

    #[inline(always)]
    fn values(&self, page: usize) -> &[Line] {
        self.shape.halves(&self.pages[page], self.layer, self.index).1
    }

    /// How many of a page's positions are in use.
    #[inline(always)]
    fn filled(&self, page: usize) -> usize {
        PAGE.min(self.length - page * PAGE)
    }

    /// Four streams that cover the keys in use.
    #[inline(always)]
    fn keys_ahead(&self, page: usize) -> Ahead {
        let step = LINE_BYTES * self.filled(page).div_ceil(LANES) / PANELS;
        Ahead {
            address: self.keys(page)[PANELS..].as_ptr().cast(),
            stride: step * self.shape.width / 2,
            step,
        }
    }

    #[inline(always)]
    fn values_ahead(&self, page: usize) -> Ahead {
        let step = LINE_BYTES * self.filled(page) / PAGE;
        Ahead { address: self.values(page)[PANELS..].as_ptr().cast(), stride: LINE_BYTES * PAGE / 2, step }
    }
}

/// One panel of a half page whose panels have `lines` lines.
#[inline(always)]
fn panel(half: &[Line], index: usize, lines: usize) -> &[Line] {
    &half[PANELS + index * lines..][..lines]
}

/// Turns scores into integer weights that carry the values' scales. Positions after a row's own
/// get exactly zero, whatever the page holds there, so a row does not depend on its tile.
#[inline(always)]
fn softmax<S: Simd>(simd: S, head: &Head<'_>, queries: &Queries, scratch: &mut Scratch) {
    let pages = head.pages.len();
    scratch.weights.resize(ROWS * pages, Default::default());
    let rows = scratch.scores.chunks_mut(pages).zip(scratch.weights.chunks_mut(pages));
    for (position, (scores, weights)) in (queries.position..queries.position + queries.count).zip(rows) {
        let future = scores.as_flattened_mut().iter_mut().enumerate().skip(position / LANES);
        for (index, lanes) in future {
            let seen = lane_numbers(simd).simd_le(position as i32 - (index * LANES) as i32);
            *lanes = seen.select(load(simd, lanes), splat(simd, f32::NEG_INFINITY)).to_array();
        }
        let largest = maximum(simd, scores.as_flattened());
        let mut total = splat(simd, 0.0);
        for (page, (scores, (_, step))) in scores.iter_mut().zip(&mut *weights).enumerate() {
            let mut sum = splat(simd, 0.0);
            for (lanes, scales) in scores.iter_mut().zip(&head.values(page)[..PANELS]) {
                let score = load(simd, lanes);
                let weight = exp2(score - largest);
                let scaled = score
                    .simd_eq(f32::NEG_INFINITY)
                    .select(splat(simd, 0.0), weight * load(simd, scales.floats()));
                (total, sum, *lanes) = (total + weight, sum + scaled, scaled.to_array());
            }
            *step = sum.reduce_sum() * (1.0 / WEIGHT_SUM);
        }
        // A loop of its own, so that rounding does not wait for each page's sum.
        let share = total.reduce_sum().recip();
        for (scaled, (integers, step)) in scores.iter().zip(weights) {
            let inverse = step.max(1e-30).recip();
            for (line, [low, high]) in integers.iter_mut().zip(scaled.as_chunks().0) {
                line.0 = round_to_i16(load(simd, low) * inverse, load(simd, high) * inverse);
            }
            *step *= share;
        }
    }
}

/// The weights times the values.
#[inline(always)]
fn mix<S: Isa, const R: usize>(simd: S, head: &Head<'_>, scratch: &Scratch, cell: &mut Cell<'_, Lanes>) {
    let pages = head.pages.len();
    for tile in 0..head.shape.width / COLUMNS {
        let mut sums = [[[0.0; LANES]; PANELS]; R];
        for page in 0..pages {
            let weights: [_; R] = std::array::from_fn(|row| &scratch.weights[row * pages + page]);
            // The pairs that rounding up adds have no weight.
            let pairs = head.filled(page).div_ceil(2).next_multiple_of(PANELS);
            let rows = weights.map(|(integers, _)| &bytemuck::cast_slice(integers)[..pairs]);
            let panels = [0, 1, 2, 3].map(|index| panel(head.values(page), tile * PANELS + index, PAGE / 2));
            let next = head.values_ahead((page + 1).min(pages - 1));
            tile::products::<S, 1, R>(
                simd,
                rows,
                panels,
                next,
                #[inline(always)]
                |panel, products| {
                    for row in 0..R {
                        let sum = &mut sums[row][panel];
                        *sum = f32x16::float_from(products[row])
                            .mul_add_precise(weights[row].1, load(simd, sum))
                            .to_array();
                    }
                },
            );
        }
        for (row, sums) in cell.rows().zip(&sums) {
            cell.row(row)[tile * PANELS..][..PANELS].copy_from_slice(sums);
        }
    }
}
