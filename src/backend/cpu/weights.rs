//! Where each of the model's weights lies in one block of lines.

use std::ops::{Deref, Range};

use super::matrix::{Bits, Matrix, padded};
use super::memory::{LINE_BYTES, Line};
use crate::backend::{PROTECTED, Pass, protected_channels};
use crate::checkpoint::Config;
use crate::simd::{LANES, Lanes};

/// Lines that hold floats.
pub type Floats = Range<usize>;

pub struct Norm {
    pub weight: Floats,
    pub bias: Floats,
}

/// A matrix at the model's precision, and its rough copy for drafting right after it.
pub struct Matrices {
    pub full: Matrix,
    pub draft: Matrix,
}

impl Matrices {
    pub fn of(&self, pass: Pass<'_>) -> &Matrix {
        match pass {
            Pass::Full => &self.full,
            Pass::Draft { .. } => &self.draft,
        }
    }
}

pub struct Linear {
    pub weight: Matrices,
    pub bias: Floats,
}

pub struct Block {
    pub ln_1: Norm,
    /// Its outputs are the query, key and value of the first head, then those of the next.
    pub c_attn: Linear,
    pub attn_c_proj: Linear,
    pub ln_2: Norm,
    pub c_fc: Linear,
    pub mlp_c_proj: Linear,
}

/// A column for each token: the head, or the token embedding.
pub struct TokenTable {
    /// Zero in the protected channels.
    pub weight: Matrices,
    /// For each 16 tokens, a line for each protected channel.
    pub protected: Floats,
}

pub struct Layout {
    pub wpe: Floats,
    pub h: Vec<Block>,
    pub ln_f: Norm,
    pub lm_head: TokenTable,
    /// Present only if it differs from the head.
    pub wte: Option<TokenTable>,
    pub lines: usize,
}

/// Hands out lines in order.
struct Cursor {
    next: usize,
    bits: Bits,
}

impl Cursor {
    fn floats(&mut self, count: usize) -> Floats {
        let start = self.next;
        self.next += count / LANES;
        start..self.next
    }

    fn norm(&mut self, width: usize) -> Norm {
        Norm { weight: self.floats(width), bias: self.floats(width) }
    }

    fn matrices(&mut self, inputs: usize, outputs: usize) -> Matrices {
        let full = Matrix { bits: self.bits, inputs, outputs, start: self.next };
        let draft = Matrix { bits: Bits::Four, start: full.lines().end, ..full };
        self.next = draft.lines().end;
        Matrices { full, draft }
    }

    fn linear(&mut self, inputs: usize, outputs: usize) -> Linear {
        Linear { weight: self.matrices(inputs, outputs), bias: self.floats(outputs) }
    }

    fn token_table(&mut self, width: usize, tokens: usize) -> TokenTable {
        TokenTable { weight: self.matrices(width, tokens), protected: self.floats(PROTECTED * tokens) }
    }
}

impl Layout {
    pub fn new(config: &Config, bits: Bits, tied: bool) -> Self {
        let (width, inner, tokens) =
            (padded(config.n_embd), padded(config.n_inner), padded(config.vocab_size));
        let heads = config.n_head * padded(config.head_size());
        let mut at = Cursor { next: 0, bits };
        let block = |at: &mut Cursor| Block {
            ln_1: at.norm(width),
            c_attn: at.linear(width, 3 * heads),
            attn_c_proj: at.linear(heads, width),
            ln_2: at.norm(width),
            c_fc: at.linear(width, inner),
            mlp_c_proj: at.linear(inner, width),
        };
        Self {
            wpe: at.floats(config.n_positions * width),
            h: (0..config.n_layer).map(|_| block(&mut at)).collect(),
            ln_f: at.norm(width),
            lm_head: at.token_table(width, tokens),
            wte: (!tied).then(|| at.token_table(width, tokens)),
            lines: at.next,
        }
    }

    pub fn full_pass_bytes(&self) -> usize {
        let linears = self.h.iter().flat_map(|h| [&h.c_attn, &h.attn_c_proj, &h.c_fc, &h.mlp_c_proj]);
        let matrices = linears.map(|linear| &linear.weight).chain([&self.lm_head.weight]);
        let lines: usize = matrices.map(|weight| weight.full.lines().len()).sum();
        (lines + self.lm_head.protected.len()) * LINE_BYTES
    }
}

/// Packed weights, in a mapped file or in plain memory.
pub struct Weights {
    pub config: Config,
    pub layout: Layout,
    pub protected_channels: Vec<usize>,
    lines: Box<dyn Deref<Target = [Line]> + Send + Sync>,
}

impl Weights {
    pub fn new(
        config: &Config,
        layout: Layout,
        lines: impl Deref<Target = [Line]> + Send + Sync + 'static,
    ) -> Self {
        let protected_channels = protected_channels(bytemuck::cast_slice(&lines[layout.ln_f.weight.clone()]));
        Self { config: config.clone(), layout, protected_channels, lines: Box::new(lines) }
    }

    pub fn lines(&self) -> &[Line] {
        &self.lines
    }

    pub fn floats(&self, floats: &Floats) -> &[Lanes] {
        bytemuck::cast_slice(&self.lines[floats.clone()])
    }

    /// Writes `wte[token] + wpe[position]`.
    pub fn embed(&self, token: u32, position: usize, row: &mut [Lanes]) {
        let (table, token) = (self.layout.wte.as_ref().unwrap_or(&self.layout.lm_head), token as usize);
        let wpe = self.floats(&self.layout.wpe)[position * row.len()..].as_flattened();
        let row = row.as_flattened_mut();
        table.weight.full.read_column(self.lines(), token, row);
        let protected = &self.floats(&table.protected)[token / LANES * PROTECTED..];
        for (&channel, values) in self.protected_channels.iter().zip(protected) {
            row[channel] = values[token % LANES];
        }
        row.iter_mut().zip(wpe).for_each(|(value, position)| *value += position);
    }
}
