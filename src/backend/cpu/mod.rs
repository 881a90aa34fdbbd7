//! The tuned engine: GPT-2 in 16-bit integer products on packed weights.
//!
//! Integer sums do not depend on their order, and every float sum has one fixed order within its
//! row. So a row's logits depend neither on the other rows of the step nor on the threads.

mod activations;
mod attention;
mod forward;
mod head;
mod kv_cache;
mod linear;
mod matrix;
mod memory;
mod pack_file;
mod packing;
mod tile;
mod weights;

use std::path::Path;

pub use matrix::Bits;

use super::{Backend, CacheId, Feed, Pass};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::simd::dispatch;
use crate::team::Team;
use forward::{Forward, Scratch};
use kv_cache::KvCache;
use weights::Weights;

pub struct CpuBackend {
    weights: Weights,
    cache: KvCache,
    scratch: Scratch,
}

impl CpuBackend {
    /// Maps the packed weights from `pack_folder`, packing them first if they are not there.
    pub fn load(
        checkpoint: &Checkpoint,
        bits: Bits,
        pack_folder: Option<&Path>,
        team: &mut Team,
    ) -> Result<Self> {
        let weights = pack_file::load(checkpoint, bits, pack_folder, team)?;
        let cache = KvCache::new(&checkpoint.config);
        Ok(Self { weights, cache, scratch: Scratch::default() })
    }
}

impl Backend for CpuBackend {
    fn step(&mut self, feeds: &[Feed<'_>], pass: Pass<'_>, team: &mut Team) -> Result<Vec<&[f32]>> {
        let Self { weights, cache, scratch } = self;
        Forward { weights, cache, team, feeds, pass }.run(scratch)
    }

    fn fork(&mut self, from: CacheId, to: CacheId, length: usize) {
        self.cache.fork(from, to, length);
    }

    fn release(&mut self, cache: CacheId) {
        self.cache.release(cache);
    }

    fn cache_bytes(&self, length: usize) -> usize {
        self.cache.bytes(length)
    }

    fn weight_bytes(&self) -> usize {
        self.weights.layout.full_pass_bytes()
    }

    fn free_rows(&self) -> usize {
        let bits = self.weights.layout.lm_head.weight.full.bits;
        dispatch!(simd => tile::free_rows(simd)) * bits as usize / 16
    }
}
