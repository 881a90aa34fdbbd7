//! The textbook loop: forward, take the last position, sample, append, stop.
//!
//!     cargo run --release --example textbook -- "The weather in Paris is"

use candle_core::{Device, IndexOp, Tensor};
use candle_transformers::generation::LogitsProcessor;
use next_token::{Checkpoint, Gpt2, KvCache, Source, Tokenizer};

fn main() -> anyhow::Result<()> {
    let prompt = std::env::args().nth(1).unwrap_or("The weather in Paris is".into());
    let checkpoint = Checkpoint::open(&Source::from("gpt2"))?;
    let tokenizer = Tokenizer::load(&checkpoint.folder, checkpoint.config.vocab_size)?;
    let model = Gpt2::load(&checkpoint, &Device::Cpu)?;
    let mut sampler = LogitsProcessor::new(rand::random(), Some(0.7), Some(0.9)); // temperature, top-p

    let mut tokens = tokenizer.encode(&prompt)?;
    let mut cache = KvCache::default();
    let mut unseen = tokens.clone(); // the cache remembers the rest
    for _ in 0..40 {
        let input = Tensor::new(unseen.as_slice(), &Device::Cpu)?.unsqueeze(0)?; // B x T
        let logits = model.forward(&input, &mut cache)?; // B x T x V
        let last = logits.i((.., unseen.len() - 1, ..))?; // B x V: logits[:, -1, :]
        let next = sampler.sample(&last.squeeze(0)?)?;
        if tokenizer.end_of_text().contains(&next) {
            break;
        }
        tokens.push(next);
        unseen = vec![next];
    }
    println!("{}", tokenizer.decode(&tokens));
    Ok(())
}
