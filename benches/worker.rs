//! This project's side of `benches/peers/compare.py`: a JSON job on each line in, an answer out.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use candle_core::{Device, IndexOp, Tensor};
use candle_transformers::generation::LogitsProcessor;
use next_token::{
    Checkpoint, Engine, Event, Gpt2, Job, KvCache, Limits, LoadOptions, Model, Precision, Prompt, Request,
    Settings, Tokenizer,
};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Work {
    Generate { prompts: Vec<String>, settings: Box<Settings> },
    Logits { ids: Vec<u32>, path: String },
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let usage = "benches/peers/compare.py runs this, with MODEL, THREADS and 16, 8 or candle";
    let mut next = || arguments.next().context(usage);
    let options = LoadOptions {
        source: next()?.as_str().into(),
        threads: Some(next()?.parse()?),
        ..Default::default()
    };
    match next()?.as_str() {
        "16" => serve_engine(Model::load_with(&options)?),
        "8" => serve_engine(Model::load_with(&LoadOptions { precision: Precision::Eight, ..options })?),
        "candle" => serve_candle_loop(&Checkpoint::open(&options.source)?),
        _ => bail!(usage),
    }
}

/// Answers each job with its number of tokens.
fn serve(mut run: impl FnMut(Work) -> Result<usize>) -> Result<()> {
    for line in std::io::stdin().lines() {
        println!("{}", run(serde_json::from_str(&line?)?)?);
    }
    Ok(())
}

fn serve_engine(mut model: Model) -> Result<()> {
    let info = Arc::clone(model.info());
    serve(|work| match work {
        Work::Generate { prompts, settings } => {
            let job = |(index, prompt): (u64, &String)| {
                let request = Request::new(&info, Prompt::Text(prompt), &settings);
                Ok(Job { index, ..Job::new((), request, settings.seed.unwrap_or(0)) })
            };
            let mut tokens = 0;
            for update in Engine::new(&mut model, Limits::default()).in_order((0..).zip(&prompts).map(job)) {
                if let Event::Done(completion) = update?.event {
                    tokens += completion?.token_ids.len();
                }
            }
            Ok(tokens)
        }
        Work::Logits { ids, path } => {
            std::fs::write(path, bytemuck::cast_slice(&model.logits(&ids)?.concat()))?;
            Ok(ids.len())
        }
    })
}

/// What a Rust user would write with candle alone.
fn serve_candle_loop(checkpoint: &Checkpoint) -> Result<()> {
    let model = Gpt2::load(checkpoint, &Device::Cpu)?;
    let tokenizer = Tokenizer::load(&checkpoint.folder, checkpoint.config.vocab_size)?;
    serve(|work| {
        let Work::Generate { prompts, settings } = work else { bail!("the candle loop only generates") };
        for prompt in &prompts {
            let mut sampler = LogitsProcessor::new(
                settings.seed.unwrap_or(0),
                Some(settings.temperature),
                Some(settings.top_p),
            );
            let (mut unseen, mut cache) = (tokenizer.encode(prompt)?, KvCache::default());
            for _ in 0..settings.max_new_tokens {
                let logits = model
                    .forward(&Tensor::new(unseen.as_slice(), &Device::Cpu)?.unsqueeze(0)?, &mut cache)?;
                unseen = vec![sampler.sample(&logits.i((0, unseen.len() - 1))?)?];
                std::hint::black_box(tokenizer.decode(&unseen));
            }
        }
        Ok(prompts.len() * settings.max_new_tokens)
    })
}
