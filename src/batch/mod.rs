//! Runs a file of prompts into a file of results: in order, and able to resume after any kill.

mod output;
mod overrides;
mod progress;
mod state;

use std::io::Write;
use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::records::{Encoder, Input, InputFormat, InputRecord, OutputFormat, ResultRecord, Survey};
use crate::{
    Engine, Error, Event, Job, Limits, Model, Prompt, Request, Result, Settings, Update, fresh_seed,
};
use output::OutputFile;
pub use progress::Progress;
use state::State;

/// The columns of a table of results, in order.
const COLUMNS: [&str; 15] = [
    "index",
    "id",
    "sample",
    "prompt",
    "text",
    "finish_reason",
    "seed",
    "prompt_tokens",
    "token_ids",
    "logprobs",
    "top_logprobs",
    "score",
    "healed",
    "window_slid",
    "error",
];

/// One of several equal parts of a file: the records whose index leaves `part` when divided by `of`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    part: u64,
    of: u64,
}

impl Default for Shard {
    fn default() -> Self {
        Self { part: 0, of: 1 }
    }
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let shard = text
            .split_once('/')
            .and_then(|(part, of)| Some(Self { part: part.parse().ok()?, of: of.parse().ok()? }));
        shard.filter(|shard| shard.part < shard.of).ok_or("expected I/N with I from 0 to N - 1, such as 0/4")
    }
}

/// A checked input file and the settings to run it with.
pub struct Batch {
    input: Input,
    survey: Survey,
    settings: Settings,
    shard: Shard,
}

/// Where a batch's results go.
pub enum Destination<'a> {
    /// A file, which a later run can resume.
    File {
        /// Its path. The resume state goes beside it.
        path: &'a Path,
        /// Whether to start again instead of resuming.
        overwrite: bool,
    },
    /// A pipe or the like.
    Stream(&'a mut dyn Write),
}

impl Batch {
    /// Checks the settings and reads through the input, with no need of a model.
    pub fn new(input: Input, settings: Settings, shard: Option<Shard>) -> Result<Self> {
        settings.validate()?;
        if shard.is_some() && settings.seed.is_none() && settings.num_beams == 1 {
            return Err(Error::setting("shard", "needs --seed, so that the shards add up to one run"));
        }
        Ok(Self { survey: input.survey()?, input, settings, shard: shard.unwrap_or_default() })
    }

    /// The number of prompts in this shard.
    pub fn prompts(&self) -> u64 {
        self.survey.records.saturating_sub(self.shard.part).div_ceil(self.shard.of)
    }

    /// The input's columns or fields that are read as decoding settings.
    pub fn setting_fields(&self) -> impl Iterator<Item = &str> {
        self.survey.fields.iter().map(String::as_str).filter(|name| overrides::is_setting(name))
    }

    /// Runs what is left to do. `report` is called before the first record, and after each with
    /// its error if it failed.
    pub fn run(
        &self,
        model: &mut Model,
        limits: Limits,
        (destination, format): (Destination<'_>, OutputFormat),
        report: impl FnMut(&Progress, Option<&str>),
    ) -> Result<Progress> {
        let passed_on: Vec<_> =
            self.survey.fields.iter().filter(|name| !overrides::is_setting(name)).cloned().collect();
        let encoder = Encoder::new(format, &COLUMNS, &passed_on);
        let start = Progress::new(self.settings.seed.unwrap_or_else(fresh_seed), self.shard);
        let engine = Engine::new(model, limits);
        match destination {
            Destination::Stream(stream) => {
                let failed = Error::io(Path::new("the output"));
                encoder.header().and_then(|header| stream.write_all(&header)).map_err(&failed)?;
                self.generate(engine, start, report, |record| {
                    stream.write_all(&encoder.encode(record).map_err(&failed)?).map_err(&failed)
                })
            }
            Destination::File { path, overwrite } => {
                let state = State::new(self, engine.info(), start.seed, format)?;
                let (mut file, start) = OutputFile::open(path, &self.input, state, &encoder, overwrite)?;
                let end = self.generate(engine, start, report, |record| {
                    file.append(&encoder.encode(record).map_err(Error::io(path))?)
                })?;
                file.sync().map(|()| end)
            }
        }
    }

    fn generate(
        &self,
        engine: Engine<'_>,
        mut progress: Progress,
        mut report: impl FnMut(&Progress, Option<&str>),
        mut write: impl FnMut(&ResultRecord<'_>) -> Result<()>,
    ) -> Result<Progress> {
        report(&progress, None);
        let (info, seed, (first_index, first_sample)) = (engine.info().clone(), progress.seed, progress.next);
        let from_table = matches!(self.input.format(), InputFormat::Csv | InputFormat::Tsv);
        let job = |(index, record): (u64, Result<InputRecord>)| {
            let mut record = record?;
            let settings = overrides::take(&mut record.fields, &self.settings, from_table);
            let own_seed = settings.as_ref().ok().and_then(|(_, seed)| *seed);
            let request = record.prompt.as_deref().map_err(|problem| Error::Input(problem.clone())).and_then(
                |prompt| {
                    let request = settings
                        .and_then(|(settings, _)| Request::new(&info, Prompt::Text(prompt), &settings));
                    request.map_err(|error| Error::Input(format!("line {}: {error}", record.line)))
                },
            );
            if request.is_err() {
                // It may be huge, and may wait long for its turn.
                record.prompt = Err(String::new());
            }
            let (seed, place) = own_seed.map_or((seed, index), |seed| (seed, 0));
            let first_sample = if index == first_index { first_sample } else { 0 };
            Ok(Job { tag: (index, record), request, seed, index: place, first_sample })
        };
        let is_due =
            |&(index, _): &(u64, _)| index >= first_index && index % self.shard.of == self.shard.part;
        for update in engine.in_order((0..).zip(self.input.records()?).filter(is_due).map(job)) {
            let Update { tag, sample, event: Event::Done(outcome) } = update? else { continue };
            let (index, record) = &*tag;
            let result = ResultRecord {
                index: *index,
                id: record.id.as_ref(),
                sample,
                prompt: record.prompt.as_deref().ok(),
                completion: outcome.as_ref().ok(),
                error: outcome.as_ref().err().map(Error::to_string),
                input: Some(&record.fields).filter(|fields| !fields.is_empty()),
            };
            write(&result)?;
            progress.count(*index, sample, outcome.is_err());
            progress.tokens += result.completion.map_or(0, |completion| completion.token_ids.len() as u64);
            report(&progress, result.error.as_deref());
        }
        Ok(progress)
    }
}
