//! Measures texts: log-probability, surprisal and perplexity by text, word or token.

mod tally;
mod windows;

use serde::Serialize;

use crate::{Engine, Error, Event, Limits, Model, Result, Update};
use tally::Tally;
use windows::Windows;

/// What gets a score of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Unit {
    /// Each text
    #[default]
    Text,
    /// Each word, with the white space before it
    Word,
    /// Each token
    Token,
}

/// How to score.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "cli", derive(clap::Args), command(about = None, long_about = None))]
pub struct ScoreOptions {
    /// What gets a score of its own
    #[cfg_attr(feature = "cli", arg(long, value_enum, default_value_t, value_name = "UNIT"))]
    pub by: Unit,
    /// The tokens from one window's start to the next; by default a whole window
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub stride: Option<std::num::NonZeroUsize>,
    /// Put the start-of-text token first, so that the first token gets a score too
    #[cfg_attr(feature = "cli", arg(long))]
    pub bos: bool,
    /// Score a word as the plain sum of its tokens, without the white-space correction
    #[cfg_attr(feature = "cli", arg(long))]
    pub plain_words: bool,
}

/// The score of a text, word or token. A figure that nothing predicts is `None`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Score {
    /// A whole text.
    Text {
        /// Its figures, over the tokens that have a score.
        #[serde(flatten)]
        sum: Sum,
    },
    /// A word.
    Word {
        /// Its place among the text's words, from 0.
        position: usize,
        /// The word and the white space before it.
        word: String,
        /// Its figures.
        #[serde(flatten)]
        sum: Sum,
    },
    /// A token.
    Token {
        /// Its place among the text's tokens, from 0.
        position: usize,
        /// Its part of the text. A character that is split goes with its first token.
        token: String,
        /// Its id.
        token_id: u32,
        /// The natural logarithm of its probability.
        logprob: Option<f32>,
        /// Its surprisal in bits.
        surprisal: Option<f32>,
        /// 1 if it was the most likely token.
        rank: Option<usize>,
        /// The entropy in bits of the distribution that it came from.
        entropy: Option<f32>,
    },
}

/// The figures of a run of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Sum {
    /// How many tokens it covers.
    pub tokens: usize,
    /// The natural logarithm of their probability.
    pub logprob: Option<f64>,
    /// Their surprisal in bits.
    pub surprisal: Option<f64>,
    /// Their perplexity for each token.
    pub perplexity: Option<f64>,
}

/// A text in passages, each cut between two tokens.
pub type Passages<'a> = Box<dyn Iterator<Item = Result<String>> + 'a>;

impl Model {
    /// Scores one text.
    pub fn score(&mut self, text: &str, options: ScoreOptions) -> Result<Vec<Score>> {
        let (passages, mut scores): (Passages<'_>, _) =
            (Box::new(std::iter::once(Ok(text.to_owned()))), Vec::new());
        self.score_all(std::iter::once(Ok(((), passages))), options, |(), score| {
            score.map(|score| scores.push(score))
        })?;
        Ok(scores)
    }

    /// Scores many texts together, and gives `sink` each score in order with its text's tag. A
    /// text that fails gives `sink` an error and ends there.
    pub fn score_all<'a, T, E: From<Error>>(
        &mut self,
        texts: impl Iterator<Item = Result<(T, Passages<'a>)>>,
        options: ScoreOptions,
        mut sink: impl FnMut(&T, Result<Score>) -> Result<(), E>,
    ) -> Result<(), E> {
        let info = self.info().clone();
        let (mut tally, mut failed) = (Tally::new(&info.tokenizer, options), false);
        for update in Engine::new(self, Limits::default()).in_order(Windows::new(&info, texts, options)?) {
            let Update { tag: window, event, .. } = update?;
            let is_done = matches!(event, Event::Done(_));
            match event {
                _ if failed => {}
                Event::Scored(scores) => tally
                    .add(&window, scores)
                    .into_iter()
                    .try_for_each(|score| sink(&window.text, Ok(score)))?,
                Event::Done(Err(error)) => {
                    failed = true;
                    sink(&window.text, Err(error))?;
                }
                _ => {}
            }
            if is_done && window.is_last {
                (tally, failed) = (Tally::new(&info.tokenizer, options), false);
            }
        }
        Ok(())
    }
}
