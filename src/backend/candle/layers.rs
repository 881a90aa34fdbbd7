//! The layers that hold weights. A matrix may be f16; what goes in and comes out is f32.

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::{Embedding, LayerNorm};

use crate::backend::protected_channels;
use crate::checkpoint::{Config, Tensors};

/// `x @ weight + bias`. GPT-2 stores the weight as inputs x outputs.
pub struct Linear {
    weight: Tensor,
    bias: Tensor,
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        multiply(x, &self.weight)?.broadcast_add(&self.bias)
    }
}

/// From hidden states to logits.
pub enum Head {
    Plain(Tensor),
    /// The few channels that are too large for f16 go through f32 weights, and the rest, with
    /// zeros in those channels, through f16 ones.
    Protected {
        channels: Tensor,
        large: Tensor,
        rest: Tensor,
    },
}

impl Module for Head {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Plain(weight) => multiply(x, weight),
            Self::Protected { channels, large, rest } => {
                multiply(&x.index_select(channels, D::Minus1)?, large)? + multiply(x, rest)?
            }
        }
    }
}

/// One product for all rows, in the weight's type.
fn multiply(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let mut shape = x.dims().to_vec();
    shape[x.rank() - 1] = weight.dim(1)?;
    let rows = x.reshape(((), weight.dim(0)?))?.to_dtype(weight.dtype())?;
    rows.matmul(weight)?.to_dtype(DType::F32)?.reshape(shape)
}

/// Builds layers from a checkpoint's tensors.
pub struct Loader<'a> {
    pub tensors: Tensors,
    pub config: &'a Config,
    pub device: &'a Device,
    /// The type of the matrices.
    pub dtype: DType,
}

impl Loader<'_> {
    fn tensor(&self, name: &str) -> crate::Result<Tensor> {
        Ok(Tensor::from_vec(self.tensors.read(name)?, self.tensors.shape(name), self.device)?)
    }

    fn weight_and_bias(&self, name: &str) -> crate::Result<(Tensor, Tensor)> {
        Ok((self.tensor(&format!("{name}.weight"))?, self.tensor(&format!("{name}.bias"))?))
    }

    pub fn embedding(&self, name: &str) -> crate::Result<Embedding> {
        Ok(Embedding::new(self.tensor(&format!("{name}.weight"))?, self.config.n_embd))
    }

    pub fn layer_norm(&self, name: &str) -> crate::Result<LayerNorm> {
        let (weight, bias) = self.weight_and_bias(name)?;
        Ok(LayerNorm::new(weight, bias, self.config.layer_norm_epsilon))
    }

    pub fn linear(&self, name: &str) -> crate::Result<Linear> {
        let (weight, bias) = self.weight_and_bias(name)?;
        Ok(Linear { weight: weight.to_dtype(self.dtype)?, bias })
    }

    pub fn head(&self, wte: &Embedding) -> crate::Result<Head> {
        let weight =
            if self.tensors.is_tied()? { wte.embeddings().clone() } else { self.tensor("lm_head.weight")? };
        if self.dtype == DType::F32 {
            return Ok(Head::Plain(weight.t()?));
        }
        let channels = protected_channels(&self.tensors.read("ln_f.weight")?);
        let others = (0..self.config.n_embd).map(|channel| f32::from(!channels.contains(&channel)));
        let rest =
            weight.broadcast_mul(&Tensor::from_iter(others, self.device)?)?.to_dtype(self.dtype)?.t()?;
        let channels = Tensor::from_iter(channels.iter().map(|&channel| channel as u32), self.device)?;
        Ok(Head::Protected { large: weight.index_select(&channels, 1)?.t()?, channels, rest })
    }
}
