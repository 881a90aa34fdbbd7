//! How far each precision is from the f32 model, on a text file.
//!
//!     cargo bench --bench fidelity -- TEXT_FILE [MODEL] [WINDOWS]

#[path = "../tests/suite/distance.rs"]
mod distance;

use anyhow::Context;
use distance::Distance;
use next_token::{LoadOptions, Model, Precision};

fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let text = std::fs::read_to_string(arguments.next().context("usage: TEXT_FILE [MODEL] [WINDOWS]")?)?;
    let name = arguments.next().unwrap_or("gpt2".into());
    let windows = arguments.next().map_or(Ok(8), |count| count.parse())?;
    let load = |precision| {
        Model::load_with(&LoadOptions { source: name.as_str().into(), precision, ..Default::default() })
    };

    let mut oracle = load(Precision::ThirtyTwo)?;
    let mut models =
        [(load(Precision::Sixteen)?, Distance::default()), (load(Precision::Eight)?, Distance::default())];
    let tokens = oracle.info().tokenizer.encode(&text)?;
    for window in tokens.chunks(oracle.info().config().n_positions).take(windows) {
        let expected = oracle.logits(window)?;
        for (model, distance) in &mut models {
            distance.add(&expected, &model.logits(window)?);
        }
    }
    for (model, distance) in models {
        let (bits, kl, same) =
            (model.info().precision as u32, distance.mean_kl(), 100.0 * distance.same_top_token());
        println!("{name} at precision {bits}: mean KL {kl:.1e}, same top token {same:.2}%");
    }
    Ok(())
}
