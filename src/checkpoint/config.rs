//! `config.json`: the model's shape, with transformers' defaults and aliases.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::read_json;
use crate::{Error, Result};

/// No dimension may exceed this, which keeps every product of sizes far from overflow.
const LARGEST_DIMENSION: usize = 1 << 20;

/// The function between the two layers of a block's MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// GELU through the tanh approximation: GPT-2's own.
    GeluTanh,
    /// GELU through the error function.
    GeluErf,
    /// `max(x, 0)`.
    Relu,
    /// `x * sigmoid(x)`.
    Silu,
}

/// The shape of a GPT-2 model. The fields carry the names that `config.json` gives them.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The number of logits.
    pub vocab_size: usize,
    /// The window: the most tokens that the model sees at once.
    pub n_positions: usize,
    /// The width of the residual stream.
    pub n_embd: usize,
    /// The number of blocks.
    pub n_layer: usize,
    /// The number of attention heads in a block.
    pub n_head: usize,
    /// The width of a block's MLP.
    pub n_inner: usize,
    /// The MLP's activation.
    pub activation_function: Activation,
    /// Added to the variance in each layer norm.
    pub layer_norm_epsilon: f64,
    /// Whether attention scores are divided by the square root of the head size.
    pub scale_attn_weights: bool,
    /// Whether attention scores are also divided by the block's number, counted from 1.
    pub scale_attn_by_inverse_layer_idx: bool,
}

impl Config {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        if !path.exists() {
            let problem = "has no config.json; give the folder that save_pretrained wrote";
            return Err(Error::file(folder, problem));
        }
        Self::parse(&read_json(&path)?).map_err(|problem| Error::file(&path, problem))
    }

    fn parse(json: &Map<String, Value>) -> Result<Self, String> {
        let model_type = field(json, &["model_type"], String::from("gpt2"))?;
        if model_type != "gpt2" {
            return Err(format!("the architecture is {model_type}, and only gpt2 is supported"));
        }
        if field(json, &["add_cross_attention"], false)? {
            return Err("add_cross_attention is set, and cross-attention is not supported".into());
        }
        let activation = field(json, &["activation_function"], String::from("gelu_new"))?;
        let activation_function = match activation.as_str() {
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::GeluTanh,
            "gelu" => Activation::GeluErf,
            "relu" => Activation::Relu,
            "silu" | "swish" => Activation::Silu,
            other => return Err(format!("the activation_function {other} is not supported")),
        };
        let size = |names: &[&str], default: usize| match field(json, names, default)? {
            size @ 1..=LARGEST_DIMENSION => Ok(size),
            size => Err(format!("{} is {size}, outside 1 to {LARGEST_DIMENSION}", names.join(" or "))),
        };
        let n_embd = size(&["hidden_size", "n_embd"], 768)?;
        let n_head = size(&["num_attention_heads", "n_head"], 12)?;
        if n_embd % n_head != 0 {
            return Err(format!("n_embd ({n_embd}) is not a multiple of n_head ({n_head})"));
        }
        Ok(Self {
            vocab_size: size(&["vocab_size"], 50257)?,
            n_positions: size(&["max_position_embeddings", "n_positions"], 1024)?,
            n_embd,
            n_layer: size(&["num_hidden_layers", "n_layer"], 12)?,
            n_head,
            n_inner: size(&["n_inner"], 4 * n_embd)?,
            activation_function,
            layer_norm_epsilon: field(json, &["layer_norm_epsilon"], 1e-5)?,
            scale_attn_weights: field(json, &["scale_attn_weights"], true)?,
            scale_attn_by_inverse_layer_idx: field(json, &["scale_attn_by_inverse_layer_idx"], false)?,
        })
    }

    /// The width of one attention head.
    pub fn head_size(&self) -> usize {
        self.n_embd / self.n_head
    }

    /// The factor on the attention scores of block `layer`.
    pub fn attention_scale(&self, layer: usize) -> f64 {
        let by_size = if self.scale_attn_weights { (self.head_size() as f64).sqrt() } else { 1.0 };
        let by_layer = if self.scale_attn_by_inverse_layer_idx { layer + 1 } else { 1 };
        1.0 / (by_size * by_layer as f64)
    }
}

/// The value under the first of `names` that is there and not null.
fn field<T: DeserializeOwned>(json: &Map<String, Value>, names: &[&str], default: T) -> Result<T, String> {
    let given = |name: &&str| json.get_key_value(*name).filter(|(_, value)| !value.is_null());
    match names.iter().find_map(given) {
        Some((name, value)) => T::deserialize(value).map_err(|cause| format!("{name}: {cause}")),
        None => Ok(default),
    }
}
