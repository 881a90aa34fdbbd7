//! How a weight matrix lies in memory.
//!
//! A panel is a run of groups, and a group is a line of 16 scales followed by its weights. The
//! four panels of a tile lie a quarter of the matrix apart, so that a thread going from tile to
//! tile reads four long streams: a single stream does not fill the memory bus.
//!
//! Two 8-bit or four 4-bit weights share a 16-bit word. One is read by shifting it to the top,
//! with no mask: the bits left below it are part of its value, and packing allows for them.

use std::ops::Range;

use super::memory::Line;
use super::tile::{COLUMNS, PANELS};
use crate::simd::LANES;

/// The L2 norm to which both sides of a 16-bit product are scaled. By Cauchy-Schwarz their dot
/// product then fits an `i32`, with room for rounding.
pub const NORM: f32 = 46_200.0;

/// The size of a stored weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bits {
    Sixteen = 16,
    Eight = 8,
    Four = 4,
}

impl Bits {
    /// How many inputs share a scale.
    pub const fn group(self) -> usize {
        match self {
            Self::Sixteen => 256,
            Self::Eight | Self::Four => 64,
        }
    }

    /// The gap between two levels of a weight, read as a whole 16-bit word.
    pub const fn level(self) -> f32 {
        (1 << (16 - self as u32)) as f32
    }

    /// The norm to which inputs are scaled. Short weights use a word's whole range, so a group
    /// of them may have a norm of 2^18.
    pub const fn input_norm(self) -> f32 {
        match self {
            Self::Sixteen => NORM,
            Self::Eight | Self::Four => 8_180.0,
        }
    }

    /// The lines that `inputs` inputs take in a panel.
    pub const fn lines_with_scales(self, inputs: usize) -> usize {
        inputs.div_ceil(self.group()) + inputs * self as usize / 32
    }

    pub const fn group_lines(self) -> usize {
        self.lines_with_scales(self.group())
    }
}

/// Rounds a width up to whole tiles. Padding holds zeros.
pub fn padded(width: usize) -> usize {
    width.next_multiple_of(COLUMNS)
}

#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub bits: Bits,
    pub inputs: usize,
    pub outputs: usize,
    /// Its first line among the model's.
    pub start: usize,
}

impl Matrix {
    pub fn tiles(&self) -> usize {
        self.outputs / COLUMNS
    }

    pub fn panel_lines(&self) -> usize {
        self.bits.lines_with_scales(self.inputs)
    }

    /// The lines between two panels of a tile.
    pub fn stream_lines(&self) -> usize {
        self.tiles() * self.panel_lines()
    }

    pub fn lines(&self) -> Range<usize> {
        self.start..self.start + PANELS * self.stream_lines()
    }

    /// The first column of the `index`th panel in memory.
    pub fn first_column(&self, index: usize) -> usize {
        index % self.tiles() * COLUMNS + index / self.tiles() * LANES
    }

    #[inline(always)]
    pub fn panel<'a>(&self, model: &'a [Line], tile: usize, panel: usize) -> &'a [Line] {
        &model[self.start + panel * self.stream_lines() + tile * self.panel_lines()..][..self.panel_lines()]
    }

    /// Unpacks one column.
    pub fn read_column(&self, model: &[Line], column: usize, values: &mut [f32]) {
        let (bits, lane) = (self.bits as usize, column % LANES);
        let panel = self.panel(model, column / COLUMNS, column % COLUMNS / LANES);
        let groups = panel.chunks(self.bits.group_lines());
        for (group, values) in groups.zip(values.chunks_mut(self.bits.group())) {
            let scale = group[0].floats()[lane];
            for (line, values) in group[1..].iter().zip(values.chunks_mut(32 / bits)) {
                for (input, value) in values.iter_mut().enumerate() {
                    let word = line.0[2 * lane + input % 2];
                    *value = scale * f32::from(word << (input / 2 * bits));
                }
            }
        }
    }
}
