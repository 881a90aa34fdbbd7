//! The one kernel: a few rows of 16-bit integers times 64 packed columns.
//!
//! The linear layers, the head and both products of attention all run on it.

use fearless_simd::{i16x32, i32x16, prelude::*};

use super::memory::Line;
use crate::simd::{Isa, LANES, prefetch};

/// The most rows in a tile.
pub const ROWS: usize = 6;
/// A panel is 16 columns side by side. Each of its lines holds a pair of inputs for each column,
/// or two or four pairs where weights have 8 or 4 bits.
pub const PANELS: usize = 4;
pub const COLUMNS: usize = PANELS * LANES;

/// Two neighbouring 16-bit inputs.
pub type Pair = i32;

/// Memory to ask for while the kernel works: as many streams as there are panels.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub address: *const u8,
    /// The bytes between two streams.
    pub stride: usize,
    /// The bytes that each stream advances for a line of work.
    pub step: usize,
}

impl Ahead {
    #[inline(always)]
    pub fn after(self, lines: usize) -> Self {
        Self { address: self.address.wrapping_add(lines * self.step), ..self }
    }
}

/// How many rows can be multiplied in the time that 16-bit weights take to arrive from memory.
#[inline(always)]
pub fn free_rows<S: Isa>(_: S) -> usize {
    if S::SUMS_IN_REGISTERS >= ROWS * PANELS { 2 * ROWS } else { ROWS }
}

/// How many panels to multiply side by side for this many rows.
#[inline(always)]
pub fn panels_per_pass<S: Isa>(_: S, rows: usize) -> usize {
    match S::SUMS_IN_REGISTERS / rows {
        PANELS.. => PANELS,
        2.. => 2,
        _ => 1,
    }
}

/// Evaluates an expression with a constant bound to a tile's number of rows.
macro_rules! with_rows {
    ($count:expr, $rows:ident => $body:expr) => {
        with_rows!($count, $rows => $body, 1 2 3 4 5 6)
    };
    ($count:expr, $rows:ident => $body:expr, $($case:literal)*) => {
        match $count {
            $($case => {
                const $rows: usize = $case;
                $body
            })*
            _ => unreachable!("a tile has 1 to 6 rows"),
        }
    };
}
pub(super) use with_rows;

/// Gives `take` each panel's number and the dot products of its columns with each row, where a
/// word holds `F` weights. The rows fill a multiple of four lines, and the caller's scaling rules
/// out overflow.
#[inline(always)]
pub fn products<S: Isa, const F: usize, const R: usize>(
    simd: S,
    rows: [&[Pair]; R],
    panels: [&[Line]; PANELS],
    ahead: Ahead,
    take: impl FnMut(usize, [i32x16<S>; R]),
) {
    match panels_per_pass(simd, R) {
        PANELS => in_passes::<S, F, R, PANELS, 1>(simd, rows, panels, ahead, take),
        2 => in_passes::<S, F, R, 2, 2>(simd, rows, panels, ahead, take),
        _ => in_passes::<S, F, R, 1, PANELS>(simd, rows, panels, ahead, take),
    }
}

/// Works through the panels `P` at a time. A turn reads `L` lines of each, four in all, and asks
/// for one from every stream, so that all streams flow whichever panel is being read.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps the sums in registers")]
fn in_passes<S: Isa, const F: usize, const R: usize, const P: usize, const L: usize>(
    simd: S,
    rows: [&[Pair]; R],
    panels: [&[Line]; PANELS],
    ahead: Ahead,
    mut take: impl FnMut(usize, [i32x16<S>; R]),
) {
    // Cutting every slice to one length lifts the bounds checks out of the loop.
    let turns = rows[0].len() / (L * F);
    let mut inputs: [&[[[Pair; F]; L]]; R] = [&[]; R];
    for r in 0..R {
        inputs[r] = &rows[r].as_chunks().0.as_chunks().0[..turns];
    }
    let mut wanted = ahead.address;
    // If the passes were unrolled, the last would lose registers to whatever follows it.
    let passes = if P == PANELS { 1 } else { std::hint::black_box(PANELS / P) };
    for first in (0..passes).map(|pass| pass * P) {
        let mut part: [&[[Line; L]]; P] = [&[]; P];
        for p in 0..P {
            part[p] = &panels[first + p].as_chunks().0[..turns];
        }
        let mut sums = [[i32x16::splat(simd, 0); R]; P];
        for turn in 0..turns {
            for line in 0..L {
                for p in 0..P {
                    prefetch(wanted.wrapping_add((line * P + p) * ahead.stride));
                }
                for field in 0..F {
                    let mut weights = [i16x32::splat(simd, 0); P];
                    for p in 0..P {
                        weights[p] =
                            i16x32::load_array_ref(simd, &part[p][turn][line].0) << (field * 16 / F) as u32;
                    }
                    for r in 0..R {
                        let pair = inputs[r][turn][line][field];
                        for p in 0..P {
                            sums[p][r] = simd.dot_add(sums[p][r], pair, weights[p]);
                        }
                    }
                }
            }
            wanted = wanted.wrapping_add(ahead.step);
        }
        for p in 0..P {
            take(first + p, sums[p]);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::simd::{InstructionSet, dispatch};

    fn check<const F: usize, const R: usize>(random: &mut StdRng) {
        const LINES: usize = 12;
        let rows: [Vec<[i16; 2]>; R] =
            std::array::from_fn(|_| (0..LINES * F).map(|_| random.random()).collect());
        let panels: [[Line; LINES]; PANELS] =
            std::array::from_fn(|_| std::array::from_fn(|_| Line(random.random())));
        let expected = |row: usize, column: usize| {
            let term = |input: usize| {
                let (pair, side) = (input / 2, input % 2);
                let word = panels[column / LANES][pair / F].0[column % LANES * 2 + side];
                i32::from(word << (pair % F * 16 / F)) * i32::from(rows[row][pair][side])
            };
            (0..LINES * F * 2).map(term).fold(0, i32::wrapping_add)
        };
        let pairs: [Vec<Pair>; R] = rows.each_ref().map(|row| bytemuck::pod_collect_to_vec(row));
        let (pairs, lines) = (pairs.each_ref().map(Vec::as_slice), panels.each_ref().map(|panel| &panel[..]));
        let ahead = Ahead { address: std::ptr::null(), stride: 0, step: 0 };
        for set in InstructionSet::available() {
            let mut sums = [[[0; LANES]; PANELS]; R];
            dispatch!(set, simd => products::<_, F, R>(simd, pairs, lines, ahead, |panel, products| {
                sums.iter_mut().zip(products).for_each(|(row, products)| row[panel] = products.to_array());
            }));
            for (row, sums) in sums.iter().enumerate() {
                let expected: Vec<i32> = (0..COLUMNS).map(|column| expected(row, column)).collect();
                assert_eq!(sums.as_flattened(), expected, "{F} weights a word, {R} rows, {set:?}");
            }
        }
    }

    #[test]
    fn every_instruction_set_gives_the_plain_sums() {
        let random = &mut StdRng::seed_from_u64(1);
        for rows in 1..=ROWS {
            with_rows!(rows, R => {
                check::<1, R>(random);
                check::<2, R>(random);
                check::<4, R>(random);
            });
        }
    }
}
