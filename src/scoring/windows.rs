//! Cuts texts into windows of tokens, each a request for the engine.

use std::sync::Arc;

use super::{Passages, ScoreOptions, Unit};
use crate::sampling::WordStarts;
use crate::{Error, Job, ModelInfo, Request, Result};

/// What a window's scores are about.
pub struct Window<T> {
    pub text: Arc<T>,
    /// The tokens that no earlier window covered, each with its part of the text.
    pub tokens: Vec<(u32, String)>,
    /// Whether the first of them stands at the window's start, where nothing predicts it.
    pub first_is_unscored: bool,
    pub is_last: bool,
}

/// The text that is being cut.
struct Cursor<'a, T> {
    tag: Arc<T>,
    passages: std::iter::Fuse<Passages<'a>>,
    /// The tokens from the next window's start on.
    tokens: std::collections::VecDeque<(u32, String)>,
    /// How many of them are only context.
    covered: usize,
}

pub struct Windows<'a, T, I> {
    info: Arc<ModelInfo>,
    texts: I,
    cursor: Option<Cursor<'a, T>>,
    stride: usize,
    bos: Option<u32>,
    needs_pieces: bool,
    word_starts: Option<Arc<WordStarts>>,
}

impl<'a, T, I: Iterator<Item = Result<(T, Passages<'a>)>>> Windows<'a, T, I> {
    pub fn new(info: &Arc<ModelInfo>, texts: I, options: ScoreOptions) -> Result<Self> {
        let (window, tokenizer) = (info.config().n_positions, &info.tokenizer);
        let stride = options.stride.map_or(window, usize::from);
        if stride > window {
            return Err(Error::setting(
                "stride",
                format!("is {stride}, more than the model's window of {window}"),
            ));
        }
        let no_bos = || Error::setting("bos", "cannot be used: this model has no start-of-text token");
        let bos = options.bos.then(|| tokenizer.start_of_text().ok_or_else(no_bos)).transpose()?;
        let first_bytes = (0..info.config().vocab_size as u32).map(|id| tokenizer.bytes(id).first().copied());
        let corrects = options.by == Unit::Word && !options.plain_words;
        let word_starts = corrects.then(|| Arc::new(WordStarts::new(first_bytes, tokenizer.end_of_text())));
        Ok(Self {
            info: info.clone(),
            texts,
            cursor: None,
            stride,
            bos,
            needs_pieces: options.by != Unit::Text,
            word_starts,
        })
    }

    /// Reads until a token beyond the next window is known, or the text ends.
    fn read_ahead(&self, cursor: &mut Cursor<'a, T>) -> Result<()> {
        while cursor.tokens.len() <= self.info.config().n_positions {
            let Some(passage) = cursor.passages.next().transpose()? else { break };
            if self.needs_pieces {
                cursor.tokens.extend(self.info.tokenizer.encode_with_pieces(&passage)?);
            } else {
                cursor
                    .tokens
                    .extend(self.info.tokenizer.encode(&passage)?.into_iter().map(|id| (id, String::new())));
            }
        }
        Ok(())
    }

    fn next_job(&mut self, mut cursor: Cursor<'a, T>) -> Job<Window<T>> {
        let read = self.read_ahead(&mut cursor);
        let length = cursor.tokens.len().min(self.info.config().n_positions);
        let mut ids: Vec<u32> = cursor.tokens.range(..length).map(|&(id, _)| id).collect();
        let beyond = cursor.tokens.get(length).map(|&(id, _)| id);
        if let Some(word_starts) = &self.word_starts {
            // The last word's score needs the chance that another word follows.
            ids.push(beyond.unwrap_or(word_starts.example()));
        }
        let request =
            read.and_then(|()| Request::scoring(&self.info, ids, cursor.covered, self.word_starts.clone()));
        let window = Window {
            text: cursor.tag.clone(),
            tokens: cursor
                .tokens
                .range_mut(cursor.covered..length)
                .map(|(id, piece)| (*id, std::mem::take(piece)))
                .collect(),
            first_is_unscored: cursor.covered == 0,
            is_last: beyond.is_none() || request.is_err(),
        };
        if !window.is_last {
            cursor.tokens.drain(..self.stride);
            cursor.covered = length - self.stride;
            self.cursor = Some(cursor);
        }
        Job::new(window, request, 0)
    }
}

impl<'a, T, I: Iterator<Item = Result<(T, Passages<'a>)>>> Iterator for Windows<'a, T, I> {
    type Item = Result<Job<Window<T>>>;

    fn next(&mut self) -> Option<Self::Item> {
        let bos = self.bos;
        let start = |(tag, passages): (T, Passages<'a>)| Cursor {
            tag: Arc::new(tag),
            passages: passages.fuse(),
            tokens: bos.into_iter().map(|id| (id, String::new())).collect(),
            covered: bos.iter().len(),
        };
        let cursor = self.cursor.take().map(Ok).or_else(|| Some(self.texts.next()?.map(start)))?;
        Some(cursor.map(|cursor| self.next_job(cursor)))
    }
}
