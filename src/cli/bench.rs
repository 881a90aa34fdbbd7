//! `generate bench`: this machine's speed, with sampling and text decoding included.

use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::Result;
use next_token::{Draft, LoadOptions, Model, Prompt, Request, Settings};
use serde::Serialize;
use serde_json::json;

use super::table::Table;
use super::{Format, Status};

const PROMPTS: [&str; 5] = [
    "The weather in Paris is",
    "In a study published last week, researchers found that",
    "She opened the door and",
    "To make a good loaf of bread, you",
    "The city council voted on Tuesday to",
];

#[derive(clap::Args)]
pub struct Args {
    /// How many times to measure, each with another prompt and seed
    #[arg(long, default_value_t = 5, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The length of the prompt for prefill, or the window if that is shorter
    #[arg(long, default_value_t = 512, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    prompt_tokens: u32,
    /// The tokens to decode after a short prompt
    #[arg(long, short = 'n', default_value_t = 128, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    max_new_tokens: u32,
    /// The temperature to decode at
    #[arg(long, default_value_t = 0.7, value_name = "T")]
    temperature: f64,
    /// The top-p to decode with
    #[arg(long, default_value_t = 0.9, value_name = "P")]
    top_p: f64,
    /// Speculative decoding
    #[arg(long, value_enum, default_value_t = Draft::Auto, value_name = "WHEN")]
    draft: Draft,
    /// A table, or one JSON document
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    model: LoadOptions,
}

#[derive(Serialize)]
struct Spread {
    median: f64,
    min: f64,
    max: f64,
}

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self {
            median: values[last / 2].midpoint(values[last.div_ceil(2)]),
            min: values[0],
            max: values[last],
        }
    }
}

/// The names of a round's figures, in JSON and in the table.
const FIGURES: [(&str, &str); 5] = [
    ("prefill_tokens_per_second", "prefill, tokens/s"),
    ("decode_tokens_per_second", "decode, tokens/s"),
    ("decode_without_drafts_tokens_per_second", "decode without drafts, tokens/s"),
    ("weights_gb_per_second", "weights read without drafts, GB/s"),
    ("first_token_ms", "time to the first token, ms"),
];

impl Args {
    pub fn run(self, status: Status) -> Result<()> {
        let (temperature, top_p, draft, length) =
            (self.temperature, self.top_p, self.draft, self.max_new_tokens as usize);
        let settings = Settings {
            temperature,
            top_p,
            draft,
            max_new_tokens: length,
            min_new_tokens: length,
            truncate_prompt: true,
            ..Settings::default()
        };
        settings.validate()?;
        let start = Instant::now();
        let mut model = status.load(self.model)?;
        let (load_ms, info) = (start.elapsed().as_secs_f64() * 1e3, model.info().clone());
        let prompt_tokens = (self.prompt_tokens as usize).min(info.config().n_positions);

        let bar = status.bar(u64::from(self.rounds) + 1, "measuring {wide_bar} {pos}/{len}")?;
        let rounds =
            bar.wrap_iter(0..=self.rounds).map(|round| measure(&mut model, &settings, prompt_tokens, round));
        // The first round only warms up.
        let rounds = &rounds.collect::<Result<Vec<_>>>()?[1..];
        bar.finish_and_clear();
        let spreads = (0..FIGURES.len()).map(|figure| Spread::of(rounds.iter().map(|round| round[figure])));

        let mut report = json!({
            "model": info.name, "cpu": cpu_name(), "instruction_set": info.runs_on, "threads": info.threads,
            "precision": info.precision as u32, "rounds": self.rounds, "prompt_tokens": prompt_tokens, "new_tokens": length,
            "temperature": temperature, "top_p": top_p, "draft": draft,
            "load_ms": load_ms.round(), "peak_memory_mib": peak_memory_mib(),
        });
        if self.format == Format::Json {
            FIGURES.iter().zip(spreads).for_each(|((key, _), spread)| report[key] = json!(spread));
            return Ok(writeln!(stdout(), "{report:#}")?);
        }
        let mut table = Table::new(&["<", "median", "min", "max"]);
        for ((_, label), Spread { median, min, max }) in FIGURES.iter().zip(spreads) {
            table.push(
                std::iter::once((*label).into()).chain([median, min, max].map(|value| format!("{value:.1}"))),
            );
        }
        for (key, value) in report.as_object().into_iter().flatten() {
            writeln!(
                stdout(),
                "{:16} {}",
                key.replace('_', " "),
                value.as_str().map_or(value.to_string(), String::from)
            )?;
        }
        Ok(write!(stdout(), "\n{table}")?)
    }
}

fn measure(
    model: &mut Model,
    settings: &Settings,
    prompt_tokens: usize,
    round: u16,
) -> Result<[f64; FIGURES.len()]> {
    let info = model.info().clone();
    let ids = info.tokenizer.encode(PROMPTS[usize::from(round) % PROMPTS.len()])?;
    let mut time = |ids: &[u32], settings: Settings| -> Result<(f64, f64)> {
        let start = Instant::now();
        let mut tokens = model.run(Request::new(
            &info,
            Prompt::Ids(ids),
            &Settings { seed: Some(round.into()), ..settings },
        )?)?;
        tokens.next().transpose()?;
        let first = start.elapsed().as_secs_f64();
        let others = tokens.finish()?.token_ids.len() - 1;
        Ok((first, others as f64 / (start.elapsed().as_secs_f64() - first)))
    };
    let long: Vec<u32> = ids.iter().copied().cycle().take(prompt_tokens).collect();
    let (prefill_seconds, _) = time(&long, Settings { max_new_tokens: 1, ..settings.clone() })?;
    let (first_seconds, decode) = time(&ids, settings.clone())?;
    let (_, plain) = time(&ids, Settings { draft: Draft::Off, ..settings.clone() })?;
    Ok([
        prompt_tokens as f64 / prefill_seconds,
        decode,
        plain,
        plain * info.weight_bytes as f64 / 1e9,
        first_seconds * 1e3,
    ])
}

fn cpu_name() -> String {
    let mut system = sysinfo::System::new();
    system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
    system.cpus().first().map_or("unknown".into(), |cpu| cpu.brand().trim().into())
}

/// Only Linux tells.
fn peak_memory_mib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"))?;
    Some(kib.parse::<u64>().ok()? >> 10)
}
