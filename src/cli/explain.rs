//! `generate explain`: why a token was picked.

use std::io::{Write, stdout};
use std::num::NonZeroUsize;

use anyhow::Result;
use next_token::explain::Explanation;
use next_token::{Error, LoadOptions, Prompt, Request, Settings, Trace};

use super::explain_tables::{side_by_side, stages};
use super::prompt::PromptArgs;
use super::table::visible;
use super::{Format, Status};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    prompt: PromptArgs,
    /// Made-up logits instead of a model, such as "sunny=3.5,rainy=2" or "2.1,1.3"
    #[arg(long, conflicts_with = "PromptArgs", allow_hyphen_values = true, value_parser = parse_logits, value_name = "LIST")]
    logits: Option<NamedLogits>,
    /// How many tokens of the generation to follow
    #[arg(long, default_value = "1", conflicts_with = "logits", value_name = "N")]
    steps: NonZeroUsize,
    /// Set these temperatures side by side, such as 0.5,1,2
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    temperatures: Vec<f64>,
    /// How many tokens get a row of their own
    #[arg(long, default_value_t = 10, value_name = "N")]
    rows: usize,
    /// Tables, or a JSON object for each step and temperature
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    model: LoadOptions,
}

#[derive(Clone)]
struct NamedLogits(Vec<String>, Vec<f32>);

fn parse_logits(list: &str) -> Result<NamedLogits, String> {
    let entry = |(id, entry): (usize, &str)| {
        let (name, logit) = entry
            .rsplit_once('=')
            .map_or((id.to_string(), entry), |(name, logit)| (name.trim().into(), logit));
        match logit.trim().parse::<f32>() {
            Ok(logit) if logit < f32::INFINITY => Ok((name, logit)),
            _ => Err(format!("{entry:?} is not NAME=NUMBER or a number")),
        }
    };
    list.split(',')
        .enumerate()
        .map(entry)
        .collect::<Result<_, _>>()
        .map(|(names, logits)| NamedLogits(names, logits))
}

#[derive(serde::Serialize)]
struct Step<'a> {
    step: usize,
    seed: u64,
    #[serde(flatten)]
    explanation: &'a Explanation,
}

impl Args {
    pub fn run(self, status: Status) -> Result<()> {
        let Self { prompt, logits, steps, temperatures, rows, format, settings, model } = self;
        if settings.num_beams > 1 {
            let problem = "cannot be explained, because beam search draws nothing; drop it".into();
            return Err(Error::Setting { name: "num_beams", problem }.into());
        }
        settings.validate()?;
        temperatures
            .iter()
            .try_for_each(|&temperature| Settings { temperature, ..Settings::default() }.validate())?;
        let seed = settings.seed.unwrap_or_else(next_token::fresh_seed);
        let show = |step: usize, trace: &Trace, bytes: &dyn Fn(u32) -> Vec<u8>| -> Result<()> {
            let others = temperatures
                .iter()
                .map(|&temperature| trace.at_temperature(temperature))
                .collect::<Result<Vec<_>, Error>>()?;
            let traces = if others.is_empty() { std::slice::from_ref(trace) } else { &others };
            let name = |id| {
                if format == Format::Json {
                    String::from_utf8_lossy(&bytes(id)).into()
                } else {
                    visible(&bytes(id))
                }
            };
            let explanations: Vec<_> = traces.iter().map(|trace| trace.explain(rows, name)).collect();
            match (format, explanations.as_slice()) {
                (Format::Text, [one]) => write!(stdout(), "{}", stages(one))?,
                (Format::Text, several) => write!(stdout(), "{}", side_by_side(several, rows))?,
                (Format::Json, all) => {
                    for explanation in all {
                        writeln!(stdout(), "{}", serde_json::to_string(&Step { step, seed, explanation })?)?;
                    }
                }
            }
            Ok(())
        };
        if let Some(NamedLogits(names, logits)) = logits {
            let trace = Trace::of_logits(&logits, &settings, seed)?;
            status.note(format_args!("seed {seed}"));
            return show(0, &trace, &|id| names[id as usize].clone().into());
        }

        let mut text = prompt.read()?;
        let mut model = status.load(model)?;
        let info = model.info().clone();
        let settings = Settings { max_new_tokens: steps.get(), seed: Some(seed), ..settings };
        let tokens = model.run(Request::new(&info, Prompt::Text(&text), &settings)?.with_traces())?;
        status.note(format_args!("seed {seed}"));
        for (step, token) in tokens.enumerate() {
            let token = token?;
            if format == Format::Text {
                let end = &text[text.ceil_char_boundary(text.len().saturating_sub(80))..];
                writeln!(stdout(), "{}After {end:?}:\n", if step > 0 { "\n" } else { "" })?;
            }
            token
                .trace
                .iter()
                .try_for_each(|trace| show(step, trace, &|id| info.tokenizer.bytes(id).into()))?;
            text.push_str(&token.text);
        }
        Ok(())
    }
}
