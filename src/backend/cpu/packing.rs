//! Turns a checkpoint's f32 tensors into packed integer weights.

use fearless_simd::{f32x16, i32x16, prelude::*};

use super::matrix::{Bits, NORM, padded};
use super::memory::{Line, Memory};
use super::weights::{Floats, Layout, Linear, Matrices, Norm, TokenTable};
use crate::Result;
use crate::backend::protected_channels;
use crate::checkpoint::{Config, Tensors};
use crate::simd::{LANES, Lanes, dispatch, load, splat};
use crate::team::Team;

/// For each packed row or column, the checkpoint's; `None` is padding.
type Order = Vec<Option<usize>>;

pub fn pack(config: &Config, tensors: &Tensors, layout: &Layout, team: &mut Team) -> Result<Memory> {
    let (width, size) = (config.n_embd, config.head_size());
    let (channels, inner) = (run(0, width), run(0, config.n_inner));
    let heads = || (0..config.n_head).map(|head| head * size);
    let attended: Order = heads().flat_map(|head| run(head, size)).collect();
    let qkv: Order =
        heads().flat_map(|head| [0, 1, 2].map(|part| run(part * width + head, size))).flatten().collect();

    let mut packer = Packer { tensors, team, memory: Memory::new(layout.lines)? };
    let positions = (0..config.n_positions).flat_map(|position| run(position * width, width));
    packer.floats(&layout.wpe, &tensors.read("wpe.weight")?, positions);
    for (layer, block) in layout.h.iter().enumerate() {
        let name = |part: &str| format!("h.{layer}.{part}");
        packer.norm(&block.ln_1, &name("ln_1"))?;
        packer.linear(&block.c_attn, &name("attn.c_attn"), &channels, &qkv)?;
        packer.linear(&block.attn_c_proj, &name("attn.c_proj"), &attended, &channels)?;
        packer.norm(&block.ln_2, &name("ln_2"))?;
        packer.linear(&block.c_fc, &name("mlp.c_fc"), &channels, &inner)?;
        packer.linear(&block.mlp_c_proj, &name("mlp.c_proj"), &inner, &channels)?;
    }
    packer.norm(&layout.ln_f, "ln_f")?;
    let protected = protected_channels(bytemuck::cast_slice(&packer.memory[layout.ln_f.weight.clone()]));
    if let Some(wte) = &layout.wte {
        packer.token_table(wte, "wte.weight", &protected)?;
    }
    let head = if layout.wte.is_some() { "lm_head.weight" } else { "wte.weight" };
    packer.token_table(&layout.lm_head, head, &protected)?;
    Ok(packer.memory)
}

/// `count` indices from `start` on, then padding.
fn run(start: usize, count: usize) -> Order {
    (0..padded(count)).map(|index| (index < count).then_some(start + index)).collect()
}

struct Packer<'a> {
    tensors: &'a Tensors,
    team: &'a mut Team,
    memory: Memory,
}

impl Packer<'_> {
    fn floats(&mut self, place: &Floats, values: &[f32], order: impl IntoIterator<Item = Option<usize>>) {
        let floats: &mut [f32] = bytemuck::cast_slice_mut(&mut self.memory[place.clone()]);
        for (float, index) in floats.iter_mut().zip(order) {
            *float = index.map_or(0.0, |index| values[index]);
        }
    }

    fn norm(&mut self, norm: &Norm, name: &str) -> Result<()> {
        for (place, part) in [(&norm.weight, "weight"), (&norm.bias, "bias")] {
            let values = self.tensors.read(&format!("{name}.{part}"))?;
            self.floats(place, &values, run(0, values.len()));
        }
        Ok(())
    }

    fn linear(&mut self, linear: &Linear, name: &str, inputs: &Order, outputs: &Order) -> Result<()> {
        let bias = self.tensors.read(&format!("{name}.bias"))?;
        self.floats(&linear.bias, &bias, outputs.iter().copied());
        let weight = self.tensors.read(&format!("{name}.weight"))?;
        self.matrices(&linear.weight, inputs, outputs, |input, output| weight[input * bias.len() + output]);
        Ok(())
    }

    fn token_table(&mut self, table: &TokenTable, name: &str, protected: &[usize]) -> Result<()> {
        let (weight, shape) = (self.tensors.read(name)?, self.tensors.shape(name));
        let (tokens, width) = (run(0, shape[0]), shape[1]);
        let mut channels = run(0, width);
        let protected: Order = protected.iter().map(|&channel| channels[channel].take()).collect();
        self.matrices(&table.weight, &channels, &tokens, |channel, token| weight[token * width + channel]);
        let lines =
            tokens.chunks(LANES).flat_map(|tokens| protected.iter().map(move |&channel| (tokens, channel)));
        let order = lines
            .flat_map(|(tokens, channel)| tokens.iter().map(move |&token| Some(token? * width + channel?)));
        self.floats(&table.protected, &weight, order);
        Ok(())
    }

    fn matrices(
        &mut self,
        place: &Matrices,
        inputs: &Order,
        outputs: &Order,
        weight: impl Fn(usize, usize) -> f32 + Sync,
    ) {
        let Matrices { full, draft } = place;
        let (full_lines, draft_lines) =
            self.memory[full.start..draft.lines().end].split_at_mut(full.lines().len());
        let panels =
            full_lines.chunks_mut(full.panel_lines()).zip(draft_lines.chunks_mut(draft.panel_lines()));
        self.team.map(panels.enumerate(), |(index, (full_panel, draft_panel))| {
            let columns = &outputs[full.first_column(index)..][..LANES];
            let value = |input: Option<usize>, lane: usize| Some(weight(input?, columns[lane]?));
            let row = |&input| std::array::from_fn(|lane| value(input, lane).unwrap_or(0.0));
            let values: Vec<Lanes> = inputs.iter().map(row).collect();
            for (bits, panel) in [(full.bits, full_panel), (draft.bits, draft_panel)] {
                let groups = panel.chunks_mut(bits.group_lines());
                for (values, lines) in values.chunks(bits.group()).zip(groups) {
                    dispatch!(simd => pack_group(simd, bits, values, lines));
                }
            }
        });
    }
}

/// Writes a line of scales, and then the rounded weights.
#[inline(always)]
fn pack_group<S: Simd>(simd: S, bits: Bits, values: &[Lanes], lines: &mut [Line]) {
    let (scales, lines) = lines.split_at_mut(1);
    // Dead channels are all zeros, and must not be divided by.
    let (mut peak, mut squares) = (splat(simd, 1e-20), splat(simd, 0.0));
    for value in values {
        let value = load(simd, value);
        peak = value.abs().simd_gt(peak.abs()).select(value, peak);
        squares = value.mul_add_precise(value, squares);
    }
    let mut best = (squares.sqrt() / NORM).max(peak.abs() / f32::from(i16::MAX));
    if bits != Bits::Sixteen {
        // The levels reach further below zero than above, so the peak goes there. Clipping it a
        // little can buy the other weights finer steps: keep whichever scale loses least.
        let mut least_error = splat(simd, f32::INFINITY);
        for clip in -3..9 {
            let scale = peak / (f32::from(i16::MIN) - 0.25 * clip as f32 * bits.level());
            let error = round_group(simd, bits, values, scale, lines);
            best = error.simd_lt(least_error).select(scale, best);
            least_error = error.min(least_error);
        }
    }
    round_group(simd, bits, values, best, lines);
    *scales[0].floats_mut() = best.to_array();
}

/// Writes `values / scale` into `lines`, and returns each column's squared error. A word is filled
/// from the bottom, so that each weight can allow for the bits that will be read along with it.
#[inline(always)]
fn round_group<S: Simd>(
    simd: S,
    bits: Bits,
    values: &[Lanes],
    scale: f32x16<S>,
    lines: &mut [Line],
) -> f32x16<S> {
    let (size, level) = (bits as u32, bits.level());
    let (lowest, inverse, mut error) = (f32::from(i16::MIN) / level, scale.recip(), splat(simd, 0.0));
    for (line, values) in lines.iter_mut().zip(values.chunks(32 / size as usize)) {
        let mut words = [i32x16::splat(simd, 0); 2];
        for pair in values.as_chunks::<2>().0.iter().rev() {
            for (word, value) in words.iter_mut().zip(pair) {
                let (below, wanted) = (f32x16::float_from(*word >> size), load(simd, value) * inverse);
                let levels =
                    ((wanted - below) * level.recip()).round_ties_even().max(lowest).min(-lowest - 1.0);
                let stored = levels.mul_add_precise(level, below);
                error = (stored - wanted).mul_add_precise(stored - wanted, error);
                *word = i32x16::truncate_from(stored) & 0xffff;
            }
        }
        *line = bytemuck::cast((words[0] | words[1] << 16).to_array());
    }
    error * scale * scale
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::super::matrix::Matrix;
    use super::super::tile::COLUMNS;
    use super::*;

    #[test]
    fn weights_that_share_a_word_lose_no_more_than_plain_rounding_would() {
        let random = &mut StdRng::seed_from_u64(1);
        for bits in [Bits::Eight, Bits::Four] {
            let matrix = Matrix { bits, inputs: bits.group(), outputs: COLUMNS, start: 0 };
            let values: Vec<Lanes> =
                (0..matrix.inputs).map(|_| std::array::from_fn(|_| random.random_range(-1.0..1.0))).collect();
            let mut lines = vec![Line::default(); matrix.lines().len()];
            dispatch!(simd => pack_group(simd, bits, &values, &mut lines[..matrix.panel_lines()]));

            let (mut read, mut squares) = (vec![0.0; matrix.inputs], 0.0);
            for column in 0..LANES {
                matrix.read_column(&lines, column, &mut read);
                squares +=
                    read.iter().zip(&values).map(|(read, row)| (read - row[column]).powi(2)).sum::<f32>();
            }
            let step = 2.0 / ((1 << bits as u32) - 1) as f32;
            let share = squares / (matrix.inputs * LANES) as f32 / (step * step / 12.0);
            assert!(share < 1.0, "{bits:?} loses {share} times as much");
        }
    }

    #[test]
    fn the_largest_group_of_short_weights_cannot_overflow() {
        for bits in [Bits::Eight, Bits::Four] {
            let root = (bits.group() as f64).sqrt();
            let rounded_inputs = f64::from(bits.input_norm()) + 0.5 * root;
            assert!(rounded_inputs * 32_768.0 * root < f64::from(i32::MAX));
        }
    }
}
