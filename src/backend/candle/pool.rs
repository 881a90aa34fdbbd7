//! The keys and values of all sequences, in one preallocated table on the device.

use std::collections::HashMap;

use candle_core::{DType, Device, Result, Tensor};

use super::model::KvStore;
use crate::backend::{CacheId, Feed};
use crate::checkpoint::Config;

/// A row for each token in use. A row is written once, so sequences can share it.
pub struct Pool {
    /// For each layer, the keys and the values (rows x C).
    layers: Vec<[Tensor; 2]>,
    /// How many sequences hold each row. Row 0 is for padding, and is never handed out.
    holders: Vec<usize>,
    free: Vec<u32>,
    sequences: HashMap<CacheId, Vec<u32>>,
}

impl Pool {
    pub fn new(config: &Config, dtype: DType, device: &Device) -> Result<Self> {
        let table = || Tensor::zeros((1, config.n_embd), dtype, device);
        let layers = (0..config.n_layer).map(|_| Ok([table()?, table()?])).collect::<Result<_>>()?;
        let mut pool = Self { layers, holders: vec![1], free: Vec::new(), sequences: HashMap::new() };
        pool.grow(config.n_positions)?;
        Ok(pool)
    }

    fn grow(&mut self, extra: usize) -> Result<()> {
        let rows = self.holders.len();
        for table in self.layers.iter_mut().flatten() {
            *table = table.narrow(0, 0, rows)?.pad_with_zeros(0, 0, extra)?;
        }
        self.holders.resize(rows + extra, 0);
        self.free.extend((rows as u32..(rows + extra) as u32).rev());
        Ok(())
    }

    pub fn fork(&mut self, from: CacheId, to: CacheId, length: usize) {
        let shared = self.sequences[&from][..length].to_vec();
        shared.iter().for_each(|&row| self.holders[row as usize] += 1);
        self.release(to);
        self.sequences.insert(to, shared);
    }

    pub fn release(&mut self, cache: CacheId) {
        self.truncate(cache, 0);
        self.sequences.remove(&cache);
    }

    fn truncate(&mut self, cache: CacheId, length: usize) {
        for row in self.sequences.entry(cache).or_default().drain(length..) {
            self.holders[row as usize] -= 1;
            if self.holders[row as usize] == 0 {
                self.free.push(row);
            }
        }
    }

    /// Gives each feed new rows, and returns the view of them padded to `new` and `seen` tokens.
    pub fn reserve(&mut self, feeds: &[&Feed<'_>], new: usize, seen: usize) -> Result<Padded<'_>> {
        let (mut written, mut read) = (Vec::new(), Vec::new());
        for (index, feed) in feeds.iter().enumerate() {
            self.truncate(feed.cache, feed.position);
            if self.free.len() < feed.tokens.len() {
                self.grow(self.holders.len())?;
            }
            let rows = self.sequences.entry(feed.cache).or_default();
            for row in self.free.drain(self.free.len() - feed.tokens.len()..).rev() {
                self.holders[row as usize] = 1;
                rows.push(row);
            }
            written.extend(&rows[feed.position..]);
            written.resize((index + 1) * new, 0);
            read.extend(&*rows);
            read.resize((index + 1) * seen, 0);
        }
        let (device, width) = (self.layers[0][0].device(), self.layers[0][0].dim(1)?);
        let written = Tensor::new(written, device)?.unsqueeze(1)?.repeat((1, width))?.contiguous()?;
        Ok(Padded { layers: &self.layers, written, read: Tensor::new(read, device)? })
    }
}

/// The pool as one batch sees it.
pub struct Padded<'a> {
    layers: &'a [[Tensor; 2]],
    written: Tensor,
    read: Tensor,
}

impl KvStore for Padded<'_> {
    fn extend(&mut self, layer: usize, keys: Tensor, values: Tensor) -> Result<(Tensor, Tensor)> {
        let extend = |table: &Tensor, new: Tensor| {
            let (sequences, _, width) = new.dims3()?;
            table.scatter_set(&self.written, &new.flatten_to(1)?.to_dtype(table.dtype())?, 0)?;
            table.index_select(&self.read, 0)?.to_dtype(DType::F32)?.reshape((sequences, (), width))
        };
        let [key_table, value_table] = &self.layers[layer];
        Ok((extend(key_table, keys)?, extend(value_table, values)?))
    }
}
