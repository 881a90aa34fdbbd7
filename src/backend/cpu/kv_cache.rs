//! Keys and values as 16-bit integers, in pages that sequences share until one writes.
//!
//! Both are stored as the kernel's panels: keys with a column for each position, values with a
//! pair of inputs for each two positions.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use fearless_simd::Simd;

use super::activations::round;
use super::matrix::{Bits, padded};
use super::memory::{LINE_BYTES, Line, Memory};
use super::tile::{COLUMNS, PANELS, Pair};
use crate::Result;
use crate::backend::{CacheId, Feed};
use crate::checkpoint::Config;
use crate::simd::{LANES, Lanes, dispatch};
use crate::team::Team;

/// The positions in a page.
pub const PAGE: usize = COLUMNS;

/// A page holds, for each layer and head, a half of keys and a half of values. A half starts
/// with a scale for each position.
#[derive(Clone, Copy)]
pub struct Shape {
    pub heads: usize,
    /// A head's padded size.
    pub width: usize,
    layers: usize,
}

impl Shape {
    pub fn half_lines(self) -> usize {
        PANELS + 2 * self.width
    }

    fn page_lines(self) -> usize {
        self.layers * self.heads * 2 * self.half_lines()
    }

    /// One head's keys and values in a page.
    #[inline(always)]
    pub fn halves(self, page: &[Line], layer: usize, head: usize) -> (&[Line], &[Line]) {
        let half = self.half_lines();
        page[(layer * self.heads + head) * 2 * half..][..2 * half].split_at(half)
    }
}

pub struct KvCache {
    pub shape: Shape,
    sequences: HashMap<CacheId, Vec<Arc<Memory>>>,
    /// Released pages. What they hold is never used, so they are not cleared.
    spare: Vec<Memory>,
}

impl KvCache {
    pub fn new(config: &Config) -> Self {
        let shape = Shape { heads: config.n_head, width: padded(config.head_size()), layers: config.n_layer };
        Self { shape, sequences: HashMap::new(), spare: Vec::new() }
    }

    pub fn bytes(&self, length: usize) -> usize {
        length.div_ceil(PAGE) * self.shape.page_lines() * LINE_BYTES
    }

    pub fn pages(&self, cache: CacheId) -> &[Arc<Memory>] {
        &self.sequences[&cache]
    }

    pub fn fork(&mut self, from: CacheId, to: CacheId, length: usize) {
        let shared = self.pages(from)[..length.div_ceil(PAGE)].to_vec();
        self.release(to);
        self.sequences.insert(to, shared);
    }

    pub fn release(&mut self, cache: CacheId) {
        let pages = self.sequences.remove(&cache).unwrap_or_default();
        self.spare.extend(pages.into_iter().filter_map(Arc::into_inner));
    }

    /// Gives a feed pages of its own for the positions that it will write.
    pub fn reserve(&mut self, feed: &Feed<'_>) -> Result<()> {
        let pages = self.sequences.entry(feed.cache).or_default();
        let mut fresh = || self.spare.pop().map_or_else(|| Memory::new(self.shape.page_lines()), Ok);
        for index in feed.position / PAGE..(feed.position + feed.tokens.len()).div_ceil(PAGE) {
            if index == pages.len() {
                pages.push(Arc::new(fresh()?));
            } else if Arc::strong_count(&pages[index]) > 1 {
                let mut copy = fresh()?;
                copy.copy_from_slice(&pages[index]);
                pages[index] = Arc::new(copy);
            }
        }
        Ok(())
    }

    /// Stores the keys and values of every row of `qkv` for one layer.
    pub fn append(&mut self, layer: usize, feeds: &[Feed<'_>], mut qkv: &[Lanes], team: &mut Team) {
        let shape = self.shape;
        let (head_vectors, head_lines) = (3 * shape.width / LANES, 2 * shape.half_lines());
        let row_vectors = shape.heads * head_vectors;
        let mut sequences: HashMap<_, _> = self.sequences.iter_mut().collect();
        let mut tasks = Vec::new();
        for feed in feeds {
            let pages = sequences.remove(&feed.cache).expect("each feed has a reserved cache");
            let end = feed.position + feed.tokens.len();
            for (index, page) in pages[..end.div_ceil(PAGE)].iter_mut().enumerate().skip(feed.position / PAGE)
            {
                let slots = feed.position.saturating_sub(index * PAGE)..PAGE.min(end - index * PAGE);
                let page = Arc::get_mut(page).expect("reserved pages are not shared");
                let heads = page.chunks_mut(head_lines).skip(layer * shape.heads).take(shape.heads);
                for (head, lines) in heads.enumerate() {
                    tasks.push((head, lines, slots.clone(), &qkv[head * head_vectors..]));
                }
                qkv = &qkv[slots.len() * row_vectors..];
            }
        }
        // Head by head, as attention goes, so that the thread that writes is the one that reads.
        tasks.sort_by_key(|task| task.0);
        team.for_each(&mut tasks, |(_, lines, slots, rows)| {
            dispatch!(simd => store(simd, shape, rows.chunks(row_vectors), slots.clone(), lines));
        });
    }
}

/// Each of `rows` starts with this head's query, key and value.
#[inline(always)]
fn store<'a, S: Simd>(
    simd: S,
    shape: Shape,
    rows: impl Iterator<Item = &'a [Lanes]>,
    slots: Range<usize>,
    lines: &mut [Line],
) {
    let (width, vectors) = (shape.width, shape.width / LANES);
    let (keys, values) = lines.split_at_mut(shape.half_lines());
    let mut integers = vec![Line::default(); vectors / 2];
    for (slot, row) in slots.zip(rows) {
        let (panel, lane) = (slot / LANES, slot % LANES);
        keys[panel].floats_mut()[lane] =
            round(simd, &row[vectors..][..vectors], Bits::Sixteen, &mut integers);
        let key_lines = &mut keys[PANELS + panel * width / 2..];
        for (line, &pair) in key_lines.iter_mut().zip(bytemuck::cast_slice::<_, Pair>(&integers)) {
            bytemuck::cast_mut::<_, [Pair; LANES]>(line)[lane] = pair;
        }
        values[panel].floats_mut()[lane] =
            round(simd, &row[2 * vectors..][..vectors], Bits::Sixteen, &mut integers);
        let value_panels = values[PANELS..].chunks_mut(PAGE / 2);
        for (lines, channels) in value_panels.zip(bytemuck::cast_slice::<_, [i16; LANES]>(&integers)) {
            for (pair, &channel) in lines[slot / 2].0.as_chunks_mut::<2>().0.iter_mut().zip(channels) {
                pair[slot % 2] = channel;
            }
        }
    }
}
