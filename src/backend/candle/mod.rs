//! GPT-2 on candle: the model to read, the tests' oracle, and the back end for GPUs.

mod layers;
mod model;
mod pool;

use std::collections::BTreeMap;

use candle_core::{DType, Device, Module, Tensor};

pub use model::{Gpt2, KvCache};

use super::{Backend, CacheId, Feed, Pass};
use crate::checkpoint::{Checkpoint, Config};
use crate::team::Team;
use crate::{Error, Result};
use pool::Pool;

pub struct CandleBackend {
    model: Gpt2,
    pool: Pool,
    config: Config,
    device: Device,
    dtype: DType,
    logits: Vec<Vec<f32>>,
}

impl CandleBackend {
    pub fn load(checkpoint: &Checkpoint, device: Device, dtype: DType) -> Result<Self> {
        let (model, config) = (Gpt2::load_as(checkpoint, &device, dtype)?, checkpoint.config.clone());
        let pool = Pool::new(&config, dtype, &device)?;
        Ok(Self { model, pool, config, device, dtype, logits: Vec::new() })
    }

    /// Runs feeds as one padded batch, and returns the logits of the rows that ask.
    fn run_batch(&mut self, feeds: &[&Feed<'_>]) -> Result<Vec<f32>> {
        let new = feeds.iter().map(|feed| feed.tokens.len()).max().unwrap_or(0);
        let seen = feeds.iter().map(|feed| feed.position + feed.tokens.len()).max().unwrap_or(0);
        let (mut tokens, mut positions, mut wanted) = (Vec::new(), Vec::new(), Vec::new());
        for (index, feed) in feeds.iter().enumerate() {
            tokens.extend(feed.tokens);
            positions.extend((feed.position as u32..).take(feed.tokens.len()));
            wanted.extend((tokens.len() - feed.logits) as u32..tokens.len() as u32);
            tokens.resize((index + 1) * new, 0_u32);
            positions.resize((index + 1) * new, 0);
        }
        let grid = |ids| Tensor::from_vec(ids, (feeds.len(), new), &self.device);
        let mut cache = self.pool.reserve(feeds, new, seen)?;
        let hidden = self.model.hidden_states(&grid(tokens)?, &grid(positions)?, seen, &mut cache)?;
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let hidden = hidden.flatten_to(1)?.index_select(&Tensor::new(wanted, &self.device)?, 0)?;
        Ok(self.model.lm_head.forward(&hidden)?.flatten_all()?.to_vec1()?)
    }
}

impl Backend for CandleBackend {
    fn step(&mut self, feeds: &[Feed<'_>], _: Pass<'_>, _: &mut Team) -> Result<Vec<&[f32]>> {
        // Feeds of like length go together, or one long prompt would pad every decoding row.
        let class = |feed: &Feed<'_>| feed.tokens.len().next_power_of_two();
        let mut batches = BTreeMap::<_, Vec<_>>::new();
        feeds.iter().for_each(|feed| batches.entry(class(feed)).or_default().push(feed));
        self.logits = batches.values().map(|batch| self.run_batch(batch)).collect::<Result<_>>()?;

        let rows = self.logits.iter().map(|logits| logits.chunks(self.config.vocab_size));
        let mut rows: BTreeMap<_, _> = batches.keys().copied().zip(rows).collect();
        let classes = feeds.iter().flat_map(|feed| std::iter::repeat_n(class(feed), feed.logits));
        Ok(classes.filter_map(|class| rows.get_mut(&class)?.next()).collect())
    }

    fn fork(&mut self, from: CacheId, to: CacheId, length: usize) {
        self.pool.fork(from, to, length);
    }

    fn release(&mut self, cache: CacheId) {
        self.pool.release(cache);
    }

    fn cache_bytes(&self, length: usize) -> usize {
        length * 2 * self.config.n_layer * self.config.n_embd * self.dtype.size_in_bytes()
    }

    fn weight_bytes(&self) -> usize {
        let Config { n_layer, n_embd, n_inner, vocab_size, .. } = self.config;
        (n_layer * (4 * n_embd + 2 * n_inner) + vocab_size) * n_embd * self.dtype.size_in_bytes()
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        // With RUST_BACKTRACE set, candle appends a backtrace to its message.
        let text = error.to_string();
        let cause = text.lines().next().unwrap_or_default();
        Self::Device(match cause.contains("OUT_OF_MEMORY") || cause.contains("ALLOC_FAILED") {
            true => format!("the GPU is out of memory ({cause}); lower --batch-size or use a smaller model"),
            false => format!("the device failed: {cause}"),
        })
    }
}
