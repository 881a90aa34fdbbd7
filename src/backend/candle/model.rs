//! GPT-2 as the paper tells it. Fields carry the checkpoint's names.
//!
//! Shapes: B sequences, T new tokens each, S positions seen so far, C channels, H heads of size
//! D, and V tokens in the vocabulary.

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::{Embedding, LayerNorm};

use super::layers::{Head, Linear, Loader};
use crate::checkpoint::{Activation, Checkpoint, Config};

/// Remembers the keys and values of earlier tokens, so that each token is computed once.
pub trait KvStore {
    /// Stores the new tokens' keys and values (B x T x C), and returns all so far (B x S x C).
    fn extend(&mut self, layer: usize, keys: Tensor, values: Tensor) -> Result<(Tensor, Tensor)>;
}

/// The plain KV cache, for sequences that are all of one length.
#[derive(Default)]
pub struct KvCache {
    layers: Vec<(Tensor, Tensor)>,
}

impl KvStore for KvCache {
    fn extend(&mut self, layer: usize, keys: Tensor, values: Tensor) -> Result<(Tensor, Tensor)> {
        match self.layers.get_mut(layer) {
            Some(past) => *past = (Tensor::cat(&[&past.0, &keys], 1)?, Tensor::cat(&[&past.1, &values], 1)?),
            None => self.layers.push((keys, values)),
        }
        Ok(self.layers[layer].clone())
    }
}

/// The GPT-2 language model.
pub struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: LayerNorm,
    pub(super) lm_head: Head,
}

impl Gpt2 {
    /// Loads the model in f32.
    pub fn load(checkpoint: &Checkpoint, device: &Device) -> crate::Result<Self> {
        Self::load_as(checkpoint, device, DType::F32)
    }

    /// Loads the model with its matrices in `dtype`. Everything between them stays f32.
    pub(super) fn load_as(checkpoint: &Checkpoint, device: &Device, dtype: DType) -> crate::Result<Self> {
        let config = &checkpoint.config;
        let weights = Loader { tensors: checkpoint.tensors()?, config, device, dtype };
        let wte = weights.embedding("wte")?;
        Ok(Self {
            wpe: weights.embedding("wpe")?,
            h: (0..config.n_layer)
                .map(|layer| Block::load(&weights, config, layer))
                .collect::<crate::Result<_>>()?,
            ln_f: weights.layer_norm("ln_f")?,
            lm_head: weights.head(&wte)?,
            wte,
        })
    }

    /// From token ids (B x T) to logits (B x T x V). The tokens follow those in `cache`.
    pub fn forward(&self, tokens: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let start = cache.layers.first().map_or(Ok(0), |(keys, _)| keys.dim(1))?;
        let end = start + tokens.dim(1)?;
        let positions = Tensor::arange(start as u32, end as u32, tokens.device())?.unsqueeze(0)?;
        self.lm_head.forward(&self.hidden_states(tokens, &positions, end, cache)?)
    }

    /// From token ids and their positions (B x T) to the last hidden states (B x T x C).
    pub(super) fn hidden_states(
        &self,
        tokens: &Tensor,
        positions: &Tensor,
        seen: usize,
        cache: &mut impl KvStore,
    ) -> Result<Tensor> {
        let mask = causal_mask(positions, seen)?;
        let mut x = self.wte.forward(tokens)?.broadcast_add(&self.wpe.forward(positions)?)?;
        for block in &self.h {
            x = (&x + block.attn.forward(&block.ln_1.forward(&x)?, &mask, cache)?)?;
            x = (&x + block.mlp.forward(&block.ln_2.forward(&x)?)?)?;
        }
        self.ln_f.forward(&x)
    }
}

/// 0 where a token may look, and minus infinity where it would see the future (B x 1 x T x S).
fn causal_mask(positions: &Tensor, seen: usize) -> Result<Tensor> {
    let others = Tensor::arange(0, seen as u32, positions.device())?;
    let visible = others.broadcast_le(&positions.unsqueeze(D::Minus1)?)?;
    visible.to_dtype(DType::F32)?.log()?.unsqueeze(1)
}

struct Block {
    ln_1: LayerNorm,
    attn: Attention,
    ln_2: LayerNorm,
    mlp: Mlp,
}

impl Block {
    fn load(weights: &Loader<'_>, config: &Config, layer: usize) -> crate::Result<Self> {
        let name = |part: &str| format!("h.{layer}.{part}");
        Ok(Self {
            ln_1: weights.layer_norm(&name("ln_1"))?,
            attn: Attention {
                c_attn: weights.linear(&name("attn.c_attn"))?,
                c_proj: weights.linear(&name("attn.c_proj"))?,
                n_head: config.n_head,
                scale: config.attention_scale(layer),
                layer,
            },
            ln_2: weights.layer_norm(&name("ln_2"))?,
            mlp: Mlp {
                c_fc: weights.linear(&name("mlp.c_fc"))?,
                c_proj: weights.linear(&name("mlp.c_proj"))?,
                activation: config.activation_function,
            },
        })
    }
}

struct Attention {
    c_attn: Linear,
    c_proj: Linear,
    n_head: usize,
    scale: f64,
    layer: usize,
}

impl Attention {
    fn forward(&self, x: &Tensor, mask: &Tensor, cache: &mut impl KvStore) -> Result<Tensor> {
        let (b, t, c) = x.dims3()?;
        let qkv = self.c_attn.forward(x)?;
        let part = |index: usize| qkv.narrow(2, index * c, c)?.contiguous();
        let (k, v) = cache.extend(self.layer, part(1)?, part(2)?)?;
        let by_head =
            |x: Tensor| x.reshape((b, (), self.n_head, c / self.n_head))?.transpose(1, 2)?.contiguous();
        let (q, k, v) = (by_head(part(0)?)?, by_head(k)?, by_head(v)?);

        let scores = (q.matmul(&k.t()?)? * self.scale)?.broadcast_add(mask)?; // B x H x T x S
        let mixed = candle_nn::ops::softmax_last_dim(&scores)?.matmul(&v)?; // B x H x T x D
        self.c_proj.forward(&mixed.transpose(1, 2)?.reshape((b, t, c))?)
    }
}

struct Mlp {
    c_fc: Linear,
    c_proj: Linear,
    activation: Activation,
}

impl Module for Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.c_fc.forward(x)?;
        self.c_proj.forward(&match self.activation {
            Activation::GeluTanh => x.gelu()?,
            Activation::GeluErf => x.gelu_erf()?,
            Activation::Relu => x.relu()?,
            Activation::Silu => x.silu()?,
        })
    }
}
