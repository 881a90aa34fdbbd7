//! `generate`: continues one prompt.

use std::io::{Write, stdout};
use std::iter::once;
use std::time::Instant;

use anyhow::Result;
use next_token::records::ResultRecord;
use next_token::{
    Completion, Engine, Event, Job, Limits, LoadOptions, Prompt, Request, Settings, Tokenizer, Update,
};

use super::prompt::PromptArgs;
use super::table::{Table, visible};
use super::{Format, Status};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    prompt: PromptArgs,
    /// text streams the prompt and its continuation; json prints one record a line
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// Print the continuation without the prompt
    #[arg(long)]
    no_echo: bool,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    model: LoadOptions,
}

impl Args {
    pub fn run(self, status: Status) -> Result<()> {
        let Self { settings, format, no_echo, .. } = self;
        settings.validate()?;
        let prompt = self.prompt.read()?;
        let mut model = status.load(self.model)?;
        let info = model.info().clone();
        let request = Request::new(&info, Prompt::Text(&prompt), &settings)?;
        let (seed, samples) = (settings.seed.unwrap_or_else(next_token::fresh_seed), settings.num_beams == 1);

        let (start, mut tokens, mut current, mut out) = (Instant::now(), 0, None, stdout());
        for update in
            Engine::new(&mut model, Limits::default()).in_order(once(Ok(Job::new((), Ok(request), seed))))
        {
            let Update { sample, event, .. } = update?;
            let event = if let Event::Done(Err(error)) = event { return Err(error.into()) } else { event };
            if let Some(number) = sample.filter(|_| current != sample) {
                current = sample;
                if format == Format::Text && number > 0 {
                    writeln!(out, "---")?;
                }
                if samples {
                    status.note(format_args!("seed {}", next_token::derive_seed(seed, 0, number)));
                }
                if format == Format::Text && !no_echo {
                    write!(out, "{prompt}")?;
                }
            }
            match (event, format) {
                (Event::Token(token), Format::Text) => write!(out, "{}", token.text)?,
                (Event::Done(Ok(completion)), _) => {
                    tokens += completion.token_ids.len();
                    if format == Format::Json {
                        let record = ResultRecord {
                            sample,
                            prompt: Some(&prompt),
                            completion: Some(&completion),
                            ..Default::default()
                        };
                        writeln!(out, "{}", serde_json::to_string(&record)?)?;
                    } else {
                        // Beams are not streamed.
                        writeln!(out, "{}", if samples { "" } else { &completion.text })?;
                        write_logprobs(&mut out, &completion, &info.tokenizer)?;
                    }
                }
                _ => {}
            }
            out.flush()?;
        }
        let seconds = start.elapsed().as_secs_f64();
        status
            .note(format_args!("{tokens} tokens in {seconds:.2} s, {:.1} tokens/s", tokens as f64 / seconds));
        // Freeing the vocabulary string by string takes as long as several tokens.
        std::mem::forget(model);
        Ok(())
    }
}

fn write_logprobs(out: &mut impl Write, completion: &Completion, tokenizer: &Tokenizer) -> Result<()> {
    let Some(logprobs) = &completion.logprobs else { return Ok(()) };
    let tops = completion.top_logprobs.as_deref();
    let mut table =
        Table::new(&["<token", "id", "logprob", if tops.is_some() { "<most likely" } else { "" }]);
    for (index, (&id, logprob)) in completion.token_ids.iter().zip(logprobs).enumerate() {
        let top = tops.into_iter().flat_map(|tops| &tops[index]);
        let top: Vec<_> =
            top.map(|other| format!("{} {:.3}", visible(tokenizer.bytes(other.id)), other.logprob)).collect();
        table.push([visible(tokenizer.bytes(id)), id.to_string(), format!("{logprob:.3}"), top.join("  ")]);
    }
    Ok(write!(out, "\n{table}")?)
}
