//! GPT-2's forward pass over the ragged rows of a step.

use super::activations::{Prepare, ROWS_PER_TASK, to_integers};
use super::attention::{Attention, Queries};
use super::head;
use super::kv_cache::KvCache;
use super::linear::{Finish, Product};
use super::matrix::padded;
use super::memory::Memory;
use super::weights::{Linear, Weights};
use crate::Result;
use crate::backend::{Feed, Pass};
use crate::simd::{LANES, Lanes};
use crate::team::Team;

/// Buffers that outlive a step.
#[derive(Default)]
pub struct Scratch {
    x: Memory,
    integers: Memory,
    /// The queries, keys and values, then the MLP's hidden layer.
    wide: Memory,
    attended: Memory,
    logits: Memory,
}

pub struct Forward<'a> {
    pub weights: &'a Weights,
    pub cache: &'a mut KvCache,
    pub team: &'a mut Team,
    pub feeds: &'a [Feed<'a>],
    pub pass: Pass<'a>,
}

impl<'a> Forward<'a> {
    pub fn run(mut self, scratch: &mut Scratch) -> Result<Vec<&[f32]>> {
        let Self { weights, feeds, .. } = self;
        let Weights { config, layout, .. } = weights;
        let Scratch { x, integers, wide, attended, logits } = scratch;
        let vectors = padded(config.n_embd) / LANES;
        feeds.iter().try_for_each(|feed| self.cache.reserve(feed))?;

        let mut x = self.embed(x)?;
        let mut queries = Queries::of(feeds, |feed| feed.tokens.len());
        for (layer, block) in layout.h.iter().enumerate() {
            let qkv = wide.scratch(x.len() / vectors * block.c_attn.bias.len())?;
            self.linear(&block.c_attn, (x, Prepare::Normalize(&block.ln_1)), integers, Finish::Store, qkv)?;
            self.cache.append(layer, feeds, qkv, self.team);
            if layer + 1 == config.n_layer {
                // Past the last keys and values, only the rows that want logits matter.
                queries = Queries::of(feeds, |feed| feed.logits);
                x = keep_rows(x, vectors, &queries);
                if x.is_empty() {
                    return Ok(Vec::new());
                }
            }
            let rows = x.len() / vectors;
            let attended = attended.scratch(rows * block.attn_c_proj.weight.full.inputs / LANES)?;
            let scale = config.attention_scale(layer) as f32;
            Attention { cache: self.cache, layer, scale, qkv }.write(&queries, attended, self.team);
            self.linear(&block.attn_c_proj, (attended, Prepare::Nothing), integers, Finish::Add, x)?;

            let hidden = wide.scratch(rows * block.c_fc.bias.len())?;
            let activate = |bias| Finish::Activate(bias, config.activation_function);
            self.linear(&block.c_fc, (x, Prepare::Normalize(&block.ln_2)), integers, activate, hidden)?;
            self.linear(&block.mlp_c_proj, (hidden, Prepare::Nothing), integers, Finish::Add, x)?;
        }
        let matrix = layout.lm_head.weight.of(self.pass);
        let input = to_integers((x, Prepare::ForHead(&layout.ln_f)), matrix, weights, integers, self.team)?;
        head::logits(weights, input, self.pass, logits, self.team)
    }

    fn embed<'m>(&mut self, memory: &'m mut Memory) -> Result<&'m mut [Lanes]> {
        let vectors = padded(self.weights.config.n_embd) / LANES;
        let rows: Vec<_> =
            self.feeds.iter().flat_map(|feed| feed.tokens.iter().zip(feed.position..)).collect();
        let x = memory.scratch(rows.len() * vectors)?;
        self.team.map(rows.chunks(ROWS_PER_TASK).zip(x.chunks_mut(ROWS_PER_TASK * vectors)), |(rows, x)| {
            for (&(&token, position), row) in rows.iter().zip(x.chunks_mut(vectors)) {
                self.weights.embed(token, position, row);
            }
        });
        Ok(x)
    }

    fn linear(
        &mut self,
        linear: &Linear,
        floats: (&[Lanes], Prepare<'_>),
        integers: &mut Memory,
        finish: impl Fn(&'a [Lanes]) -> Finish<'a>,
        output: &mut [Lanes],
    ) -> Result<()> {
        let matrix = linear.weight.of(self.pass);
        let input = to_integers(floats, matrix, self.weights, integers, self.team)?;
        let finish = finish(self.weights.floats(&linear.bias));
        let tiles: Vec<_> = (0..matrix.tiles()).collect();
        Product { input, matrix, model: self.weights.lines(), finish }.write(&tiles, output, self.team);
        Ok(())
    }
}

/// Moves the rows of `queries` to the front of `x`, and returns that part.
fn keep_rows<'a>(x: &'a mut [Lanes], vectors: usize, queries: &[Queries]) -> &'a mut [Lanes] {
    let mut kept = 0;
    for rows in queries.iter().map(Queries::rows) {
        x.copy_within(rows.start * vectors..rows.end * vectors, kept);
        kept += rows.len() * vectors;
    }
    &mut x[..kept]
}
