//! A prompt and its settings, checked against a model and turned into token ids.

use std::sync::Arc;

use llguidance::toktrie::SimpleVob;

use super::ModelInfo;
use crate::sampling::{Bans, Constraint, Sampler, Settings, TokenHealing, WordStarts};
use crate::text::Stops;
use crate::{Error, Result};

/// The most bytes in a prompt's text, some 250 windows' worth.
pub const LONGEST_PROMPT: usize = 1 << 20;

/// What to continue.
#[derive(Clone, Copy, Debug)]
pub enum Prompt<'a> {
    /// Text, which token healing may back up over.
    Text(&'a str),
    /// Token ids, used exactly as given.
    Ids(&'a [u32]),
}

/// Which of the prompt's own tokens get a score.
#[derive(Clone)]
pub(super) struct PromptScoring {
    /// The first of them: at least 1, since nothing predicts the first token.
    pub from: usize,
    pub word_starts: Option<Arc<WordStarts>>,
}

/// A checked request, which any number of samples can share.
pub struct Request {
    pub(super) info: Arc<ModelInfo>,
    pub(super) prompt: Vec<u32>,
    /// The text that healing took off the prompt's end.
    pub(super) healed: String,
    /// The tokens that begin with `healed`.
    pub(super) first_tokens: Option<SimpleVob>,
    pub(super) sampler: Sampler,
    pub(super) stops: Stops,
    pub(super) constraint: Option<Constraint>,
    pub(super) scoring: Option<PromptScoring>,
    pub(super) traced: bool,
}

impl Request {
    /// Checks the settings and tokenizes the prompt.
    pub fn new(info: &Arc<ModelInfo>, prompt: Prompt<'_>, settings: &Settings) -> Result<Self> {
        settings.validate()?;
        let (mut prompt, healed) = match prompt {
            Prompt::Ids(ids) => (ids.to_vec(), String::new()),
            Prompt::Text(text) => encode_and_heal(info, text, settings)?,
        };
        let window = info.config().n_positions;
        if prompt.is_empty() {
            let missing =
                || Error::Input("the prompt is empty, and this model has no start-of-text token".into());
            prompt.push(info.tokenizer.start_of_text().ok_or_else(missing)?);
        } else if settings.truncate_prompt {
            prompt.drain(..prompt.len().saturating_sub(window));
        }
        info.check_prompt(&prompt, window)?;

        let constraint = Constraint::grammar(settings)
            .map(|grammar| info.constraint_compiler()?.compile(grammar, &healed));
        Ok(Self {
            first_tokens: (!healed.is_empty()).then(|| tokens_beginning_with(info, &healed)),
            constraint: constraint.transpose()?,
            sampler: Sampler { settings: settings.clone(), bans: bans(info, settings)? },
            stops: Stops::new(&settings.stop),
            info: info.clone(),
            prompt,
            healed,
            scoring: None,
            traced: false,
        })
    }

    /// Only scores `ids`, from the one at `from` on. The last is predicted but never read, so it
    /// may lie beyond the window.
    pub(crate) fn scoring(
        info: &Arc<ModelInfo>,
        ids: Vec<u32>,
        from: usize,
        word_starts: Option<Arc<WordStarts>>,
    ) -> Result<Self> {
        info.check_prompt(&ids, info.config().n_positions + 1)?;
        let idle =
            Self::new(info, Prompt::Ids(&[0]), &Settings { max_new_tokens: 0, ..Settings::default() })?;
        let scoring = Some(PromptScoring { from: from.max(1), word_starts });
        Ok(if ids.is_empty() { Self { scoring, ..idle } } else { Self { prompt: ids, scoring, ..idle } })
    }

    /// Also scores the prompt's tokens after the first, in an [`Event::Scored`](super::Event::Scored).
    pub fn with_prompt_scores(self) -> Self {
        Self { scoring: Some(PromptScoring { from: 1, word_starts: None }), ..self }
    }

    /// Also gives each token a [`Trace`](crate::Trace) of how it was picked.
    pub fn with_traces(self) -> Self {
        Self { traced: true, ..self }
    }

    /// The ids that the model starts from.
    pub fn prompt_ids(&self) -> &[u32] {
        &self.prompt
    }

    /// The text at the prompt's end that token healing backed up over.
    pub fn healed(&self) -> &str {
        &self.healed
    }

    /// The model that it was checked against.
    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// The request's settings.
    pub fn settings(&self) -> &Settings {
        &self.sampler.settings
    }
}

impl ModelInfo {
    pub(super) fn check_prompt(&self, ids: &[u32], window: usize) -> Result<()> {
        if ids.len() > window {
            return Err(Error::PromptTooLong { tokens: ids.len(), window });
        }
        match self.first_without_row(ids.iter().copied()) {
            Some(problem) => Err(Error::Input(format!("the text {problem}"))),
            None => Ok(()),
        }
    }

    fn first_without_row(&self, mut ids: impl Iterator<Item = u32>) -> Option<String> {
        let rows = self.config().vocab_size;
        let id = ids.find(|&id| id as usize >= rows)?;
        Some(format!(
            "has the token {id} ({:?}), but the model knows only ids below {rows}",
            self.tokenizer.decode(&[id])
        ))
    }
}

/// A prompt that ends in a space, or in half a word, ends in a token that the model has hardly
/// seen there. Healing takes that token off, and lets the model pick one that begins with it.
fn encode_and_heal(info: &ModelInfo, text: &str, settings: &Settings) -> Result<(Vec<u32>, String)> {
    if text.len() > LONGEST_PROMPT {
        return Err(Error::Input(format!(
            "the prompt has {} bytes, and the limit is {LONGEST_PROMPT}",
            text.len()
        )));
    }
    let tokenizer = &info.tokenizer;
    let mut ids = tokenizer.encode_prompt(text)?;
    let usable =
        |&&id: &&u32| !tokenizer.end_of_text().contains(&id) && (id as usize) < info.config().vocab_size;
    let last = ids
        .last()
        .filter(usable)
        .and_then(|&id| str::from_utf8(tokenizer.bytes(id)).ok())
        .unwrap_or_default();
    let heals = match settings.token_healing {
        TokenHealing::Space => last == " ",
        TokenHealing::Last => !last.is_empty(),
        TokenHealing::Off => false,
    };
    if !(heals && settings.max_new_tokens > 0 && text.ends_with(last)) {
        return Ok((ids, String::new()));
    }
    ids.pop();
    Ok((ids, last.to_owned()))
}

fn tokens_beginning_with(info: &ModelInfo, start: &str) -> SimpleVob {
    let mut tokens = SimpleVob::alloc(info.config().vocab_size + 1);
    let ids = (0..info.config().vocab_size as u32)
        .filter(|&id| info.tokenizer.bytes(id).starts_with(start.as_bytes()));
    ids.filter(|id| !info.tokenizer.end_of_text().contains(id)).for_each(|id| tokens.allow_token(id));
    tokens
}

fn bans(info: &Arc<ModelInfo>, settings: &Settings) -> Result<Bans> {
    let (tokenizer, rows) = (&info.tokenizer, info.config().vocab_size);
    let biased = info.first_without_row(settings.logit_bias.iter().map(|&(id, _)| id));
    let stopping = info.first_without_row(settings.stop_token_ids.iter().copied());
    if let Some((name, problem)) = Some("logit_bias").zip(biased).or(Some("stop_token_ids").zip(stopping)) {
        return Err(Error::setting(name, problem));
    }
    // Inside a sentence a word has a space before it, and is another token.
    let spellings = settings
        .ban
        .iter()
        .flat_map(|phrase| [phrase.clone(), format!(" {}", phrase.trim_start_matches(' '))]);
    let mut phrases = spellings.map(|phrase| tokenizer.encode(&phrase)).collect::<Result<Vec<_>>>()?;
    phrases.retain(|ids| ids.iter().all(|&id| (id as usize) < rows));

    let (model, breakers) = (info.clone(), settings.dry_sequence_breakers.clone());
    let breaks_dry_run = move |id| {
        let text = String::from_utf8_lossy(model.tokenizer.bytes(id));
        breakers.iter().any(|breaker| text.contains(breaker))
    };
    Ok(Bans {
        endings: [tokenizer.end_of_text(), &settings.stop_token_ids].concat(),
        phrases,
        first_unknown: Some(tokenizer.vocab_size()).filter(|&tokens| tokens < rows),
        breaks_dry_run: Some(Box::new(breaks_dry_run)),
    })
}
