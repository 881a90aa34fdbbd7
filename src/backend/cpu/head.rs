//! From the last hidden states to logits.

use super::activations::IntegerRows;
use super::linear::{Finish, Product};
use super::memory::Memory;
use super::tile::{COLUMNS, PANELS};
use super::weights::Weights;
use crate::Result;
use crate::backend::{COMMON_TOKENS, Pass};
use crate::simd::math::maximum;
use crate::simd::{LANES, Lanes, dispatch};
use crate::team::Team;

/// A third of a draft's error comes from its head, so its best tiles are computed again at full
/// precision: this many at most, of those this close to the best logit.
const REFINED_TILES: usize = 12;
const REFINED_LOGITS: f32 = 3.5;

/// A row of logits for each row of `input`.
pub fn logits<'m>(
    weights: &Weights,
    input: IntegerRows<'_>,
    pass: Pass<'_>,
    memory: &'m mut Memory,
    team: &mut Team,
) -> Result<Vec<&'m [f32]>> {
    let table = &weights.layout.lm_head;
    let finish = Finish::Head(weights.floats(&table.protected));
    let full = Product { input, matrix: &table.weight.full, model: weights.lines(), finish };
    let vectors = full.matrix.outputs / LANES;
    let logits: &mut [Lanes] = memory.scratch(input.len() * vectors)?;
    let mut tiles: Vec<_> = (0..full.matrix.tiles()).collect();
    if let Pass::Draft { rare_tokens } = pass {
        if let Some(rare_tokens) = rare_tokens {
            let mut wanted = vec![false; tiles.len()];
            rare_tokens.iter().for_each(|&token| wanted[token as usize / COLUMNS] = true);
            tiles.retain(|&tile| tile < COMMON_TOKENS as usize / COLUMNS || wanted[tile]);
            logits.as_flattened_mut().fill(f32::NEG_INFINITY);
        }
        Product { matrix: &table.weight.draft, ..full }.write(&tiles, logits, team);
        tiles = logits
            .chunks(vectors)
            .flat_map(|row| best_tiles(row, &tiles, weights.config.vocab_size))
            .collect();
        tiles.sort_unstable();
        tiles.dedup();
    }
    full.write(&tiles, logits, team);
    Ok(logits.chunks(vectors).map(|row| &row.as_flattened()[..weights.config.vocab_size]).collect())
}

fn best_tiles(row: &[Lanes], tiles: &[usize], vocab_size: usize) -> Vec<usize> {
    // The last tile's padding has logits of zero, which would beat all of GPT-2's.
    let whole = tiles.iter().filter(|&&tile| (tile + 1) * COLUMNS <= vocab_size);
    let mut peaks: Vec<_> = whole
        .map(|&tile| (dispatch!(simd => maximum(simd, &row[tile * PANELS..][..PANELS])), tile))
        .collect();
    let best = peaks.iter().map(|&(peak, _)| peak).fold(f32::NEG_INFINITY, f32::max);
    peaks.retain(|&(peak, _)| peak > best - REFINED_LOGITS);
    peaks.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
    peaks.iter().take(REFINED_TILES).map(|&(_, tile)| tile).collect()
}
