//! One prompt's tokens as an iterator.

use std::iter::{Once, once};

use super::{Completion, Engine, Event, InOrder, Job, Limits, Model, Prompt, Request, Token};
use crate::sampling::{Settings, fresh_seed};
use crate::{Error, Result};

impl Model {
    /// Continues `prompt`, a token at a time. For several samples or prompts at once, or for
    /// beams, use an [`Engine`].
    pub fn generate(&mut self, prompt: &str, settings: &Settings) -> Result<Generation<'_>> {
        let request = Request::new(self.info(), Prompt::Text(prompt), settings)?;
        self.run(request)
    }

    /// Like [`Model::generate`], for a request that is already prepared.
    pub fn run(&mut self, request: Request) -> Result<Generation<'_>> {
        let &Settings { num_beams, num_samples, seed, .. } = request.settings();
        if num_beams > 1 || num_samples > 1 {
            let name = if num_beams > 1 { "num_beams" } else { "num_samples" };
            return Err(Error::setting(name, "must be 1 to follow one text token by token"));
        }
        let seed = seed.unwrap_or_else(fresh_seed);
        let updates =
            Engine::new(self, Limits::default()).in_order(once(Ok(Job::new((), Ok(request), seed))));
        Ok(Generation { updates, seed, completion: None })
    }
}

/// An iterator over the tokens of one continuation.
pub struct Generation<'m> {
    updates: InOrder<'m, (), Once<Result<Job<()>>>>,
    seed: u64,
    completion: Option<Completion>,
}

impl Generation<'_> {
    /// The seed that replays this continuation.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// Generates whatever is left, and returns the whole continuation.
    pub fn finish(mut self) -> Result<Completion> {
        self.try_for_each(|token| token.map(drop))?;
        self.completion.ok_or_else(|| Error::Input("this generation has already failed".into()))
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.updates.next()?.map(|update| update.event) {
                Ok(Event::Token(token)) => return Some(Ok(token)),
                Ok(Event::Done(Ok(completion))) => self.completion = Some(completion),
                Ok(Event::Done(Err(error))) | Err(error) => return Some(Err(error)),
                Ok(Event::Scored(_)) => {}
            }
        }
    }
}
