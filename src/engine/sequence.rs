//! One sample's state: its tokens, how many of them the model has seen, and its text.

use std::ops::Range;
use std::sync::Arc;

use llguidance::toktrie::SimpleVob;

use super::speculation::Acceptance;
use super::{Completion, Event, FinishReason, Request, Token};
use crate::Result;
use crate::backend::{CacheId, Feed};
use crate::sampling::{Constraint, History, Scorer, TokenScore};
use crate::text::TextStream;

#[derive(Clone)]
pub struct Sequence {
    pub cache: CacheId,
    pub request: Arc<Request>,
    pub seed: u64,
    /// The prompt, the output, and during a step the drafts.
    pub tokens: Vec<u32>,
    /// The token at position 0.
    pub window_start: usize,
    /// The tokens before this one have their keys and values in the cache.
    pub cached: usize,
    pub acceptance: Acceptance,
    pub prompt_scores: Vec<TokenScore>,
    pub finished: bool,
    pub completion: Completion,
    constraint: Option<Constraint>,
    text: TextStream,
}

impl Sequence {
    pub fn new(cache: CacheId, request: Arc<Request>, seed: u64) -> Self {
        let logprobs = request.settings().logprobs;
        let completion = Completion {
            logprobs: logprobs.map(|_| Vec::new()),
            top_logprobs: logprobs.filter(|&top| top > 0).map(|_| Vec::new()),
            seed: Some(seed),
            prompt_tokens: request.prompt.len(),
            healed: request.healed.clone(),
            ..Completion::default()
        };
        Self {
            cache,
            seed,
            tokens: request.prompt.clone(),
            window_start: 0,
            cached: 0,
            acceptance: Acceptance::default(),
            prompt_scores: Vec::new(),
            finished: false,
            completion,
            constraint: request.constraint.clone(),
            text: TextStream::new(request.stops.clone()),
            request,
        }
    }

    pub fn generated(&self) -> usize {
        self.completion.token_ids.len()
    }

    /// The number of tokens, drafts aside.
    pub fn settled(&self) -> usize {
        self.request.prompt.len() + self.generated()
    }

    /// The rows whose logits are still wanted. A row's logits predict the token after it.
    pub fn wanted_rows(&self) -> Range<usize> {
        let first = match &self.request.scoring {
            Some(scoring) if self.generated() == 0 => scoring.from - 1,
            _ => self.settled() - 1,
        };
        let generates = self.request.settings().max_new_tokens > 0;
        first.max(self.cached)..self.tokens.len() - usize::from(!generates)
    }

    /// The feed for the tokens from the first uncached one up to `end`.
    pub fn feed(&self, end: usize) -> Feed<'_> {
        Feed {
            cache: self.cache,
            position: self.cached - self.window_start,
            tokens: &self.tokens[self.cached..end],
            logits: end.saturating_sub(self.wanted_rows().start),
        }
    }

    pub fn history<'a>(&'a self, allowed: Option<&'a SimpleVob>) -> History<'a> {
        History { tokens: &self.tokens, generated: self.tokens.len() - self.request.prompt.len(), allowed }
    }

    /// The tokens that healing and the constraint allow next, if they have a say.
    pub fn allowed(&mut self) -> Result<Option<SimpleVob>> {
        let healing = self.request.first_tokens.as_ref().filter(|_| self.completion.token_ids.is_empty());
        let Some(constraint) = &mut self.constraint else { return Ok(healing.cloned()) };
        let mut allowed = constraint.allowed()?;
        healing.inspect(|healing| allowed.and(healing));
        Ok(Some(allowed))
    }

    /// Picks a token from each row for as long as the drafts turn out to be those very tokens.
    pub fn advance(&mut self, rows: &[&[f32]], events: &mut Vec<Event>) -> Result<()> {
        let drafts = self.tokens.split_off(self.settled());
        let mut accepted = 0;
        for logits in rows {
            let allowed = self.allowed()?;
            let (sampler, history) = (&self.request.sampler, self.history(allowed.as_ref()));
            let trace =
                self.request.traced.then(|| sampler.trace(logits, &history, self.seed)).transpose()?;
            let id = sampler.pick(logits, &history, self.seed)?.token;
            events.push(Event::Token(Token { trace: trace.map(Box::new), ..self.append(id, logits)? }));
            if self.finished || drafts.get(accepted) != Some(&id) {
                break;
            }
            accepted += 1;
        }
        self.acceptance.record(drafts.len(), accepted);
        Ok(())
    }

    /// Appends the token that was picked from `logits`, and decides whether the text ends.
    pub fn append(&mut self, id: u32, logits: &[f32]) -> Result<Token> {
        let Request { info, sampler, healed, .. } = &*self.request;
        let score = sampler
            .settings
            .logprobs
            .map(|top| Scorer { top, word_starts: None }.score(logits, id))
            .transpose()?;
        let mut reason = match sampler.bans.endings.contains(&id) {
            true if info.tokenizer.end_of_text().contains(&id) => Some(FinishReason::Eos),
            true => Some(FinishReason::Stop),
            false => None,
        };
        let skipped = if self.generated() == 0 { healed.len() } else { 0 };
        let bytes = if reason.is_some() { &[] } else { &info.tokenizer.bytes(id)[skipped..] };
        if let (None, Some(constraint)) = (reason, &mut self.constraint) {
            reason = constraint.advance(id)?.then_some(FinishReason::Stop);
        }
        let last = reason.is_some() || self.generated() + 1 == sampler.settings.max_new_tokens;
        let text = self.text.push(bytes, last);

        let completion = &mut self.completion;
        completion.finish_reason =
            if self.text.stopped() { FinishReason::Stop } else { reason.unwrap_or_default() };
        completion.text.push_str(&text);
        completion.token_ids.push(id);
        if let Some(score) = &score {
            completion.logprobs.iter_mut().for_each(|logprobs| logprobs.push(score.logprob));
            completion.top_logprobs.iter_mut().for_each(|tops| tops.push(score.top.clone()));
        }
        self.finished = last || self.text.stopped();
        self.cached = self.tokens.len();
        self.tokens.push(id);
        self.slide_window();
        Ok(Token { id, text, score, trace: None })
    }

    /// Positions are absolute, so a full window cannot be shifted: its last half starts over.
    fn slide_window(&mut self) {
        let window = self.request.info.config().n_positions;
        if !self.finished && self.tokens.len() - self.window_start > window {
            self.window_start = self.tokens.len() - window.div_ceil(2);
            self.cached = self.window_start;
            self.completion.window_slid = true;
        }
    }
}
