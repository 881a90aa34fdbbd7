//! Adds up one text's token scores into the units that were asked for.

use std::f64::consts::LN_2;

use super::windows::Window;
use super::{Score, ScoreOptions, Sum, Unit};
use crate::{TokenScore, Tokenizer};

impl Sum {
    fn new(tokens: usize, logprob: Option<f64>) -> Self {
        let perplexity = logprob.filter(|_| tokens > 0).map(|logprob| (-logprob / tokens as f64).exp());
        Self { tokens, logprob, surprisal: logprob.map(|logprob| (0.0 - logprob) / LN_2), perplexity }
    }
}

pub struct Tally<'a> {
    tokenizer: &'a Tokenizer,
    by: Unit,
    position: usize,
    /// The text or word so far.
    word: String,
    tokens: usize,
    logprob: Option<f64>,
    /// The log-probability that a word starts right after the last window.
    boundary: f32,
}

impl<'a> Tally<'a> {
    pub fn new(tokenizer: &'a Tokenizer, options: ScoreOptions) -> Self {
        Self {
            tokenizer,
            by: options.by,
            position: 0,
            word: String::new(),
            tokens: 0,
            logprob: Some(0.0),
            boundary: 0.0,
        }
    }

    /// Takes in a window, and returns the scores that it completes.
    pub fn add<T>(&mut self, window: &Window<T>, scores: Vec<TokenScore>) -> Vec<Score> {
        let mut scores =
            window.first_is_unscored.then_some(None).into_iter().chain(scores.into_iter().map(Some));
        let mut done = Vec::new();
        for (id, piece) in &window.tokens {
            let score = scores.next().flatten();
            match self.by {
                Unit::Text => score.iter().for_each(|score| self.count(Some(score))),
                Unit::Word => done.extend(self.add_to_word(*id, piece, score.as_ref())),
                Unit::Token => done.push(self.token(*id, piece, score.as_ref())),
            }
        }
        self.boundary = scores.next().flatten().map_or(0.0, |score| score.word_start);
        match self.by {
            Unit::Text if window.is_last => {
                done.push(Score::Text { sum: Sum::new(self.tokens, self.logprob) })
            }
            Unit::Word if window.is_last && self.tokens > 0 => done.push(self.end_word(self.boundary)),
            _ => {}
        }
        done
    }

    fn count(&mut self, score: Option<&TokenScore>) {
        self.tokens += 1;
        self.logprob = self.logprob.zip(score).map(|(sum, score)| sum + f64::from(score.logprob));
    }

    /// GPT-2's tokens carry the space before a word, but it is the space after it that says the
    /// word is over. So a word gives up the chance of its own start, and takes on the next one's.
    fn add_to_word(&mut self, id: u32, piece: &str, score: Option<&TokenScore>) -> Option<Score> {
        let is_gap = self.tokenizer.bytes(id).first().is_some_and(u8::is_ascii_whitespace)
            || self.tokenizer.end_of_text().contains(&id);
        let start = score.map_or(self.boundary, |score| score.word_start);
        let ended = (is_gap && !self.word.trim_ascii_end().is_empty()).then(|| self.end_word(start));
        if self.tokens == 0 {
            self.logprob = Some(-f64::from(start));
        }
        self.word.push_str(piece);
        self.count(score);
        ended
    }

    fn end_word(&mut self, next_start: f32) -> Score {
        let sum = Sum::new(
            std::mem::take(&mut self.tokens),
            self.logprob.map(|logprob| logprob + f64::from(next_start)),
        );
        self.position += 1;
        Score::Word { position: self.position - 1, word: std::mem::take(&mut self.word), sum }
    }

    fn token(&mut self, token_id: u32, piece: &str, score: Option<&TokenScore>) -> Score {
        let bits = |nats: f32| nats / LN_2 as f32;
        self.position += 1;
        Score::Token {
            position: self.position - 1,
            token: piece.into(),
            token_id,
            logprob: score.map(|score| score.logprob),
            surprisal: score.map(|score| bits(0.0 - score.logprob)),
            rank: score.map(|score| score.rank),
            entropy: score.map(|score| bits(score.entropy)),
        }
    }
}
