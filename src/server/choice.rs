//! One sample's part of a reply, built up from the engine's events.

use std::sync::Arc;

use serde::Serialize;

use super::parameters::OwnedPrompt;
use crate::{Event, FinishReason, Request, Result, TokenScore, Tokenizer};

/// A whole choice, or the part of it that one chunk of a stream carries.
#[derive(Clone, Default, Serialize)]
pub struct Choice {
    text: String,
    index: usize,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
    seed: u64,
    token_ids: Vec<u32>,
}

#[derive(Clone, Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Top>>,
    /// In characters, from the start of the prompt.
    text_offset: Vec<usize>,
}

/// An object from token to log-probability, most likely first.
#[derive(Clone)]
struct Top(Vec<(String, f32)>);

impl Serialize for Top {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(token, logprob)| (token, logprob)))
    }
}

pub struct ChoiceBuilder {
    request: Arc<Request>,
    /// What has not been sent yet.
    unsent: Choice,
    offset: usize,
    pub generated: usize,
}

impl ChoiceBuilder {
    pub fn new(index: usize, (request, seed): (Arc<Request>, u64), prompt: &OwnedPrompt, echo: bool) -> Self {
        let (tokenizer, ids) = (&request.info().tokenizer, request.prompt_ids());
        let logprobs = request.settings().logprobs.map(|_| Logprobs::default());
        let text = match prompt {
            // A scored echo shows the very tokens that were scored.
            OwnedPrompt::Text(text) if !(echo && logprobs.is_some()) => text.clone(),
            _ => tokenizer.decode(ids),
        };
        let offset = text.chars().count() - request.healed().chars().count();
        let unsent = Choice {
            text: if echo { text } else { String::new() },
            index,
            logprobs,
            seed,
            ..Choice::default()
        };
        Self { request, unsent, offset, generated: 0 }
    }

    pub fn add(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Scored(scores) => {
                self.offset = 0;
                let scores = std::iter::once(None).chain(scores.iter().map(Some));
                self.request
                    .clone()
                    .prompt_ids()
                    .iter()
                    .zip(scores)
                    .for_each(|(&id, score)| self.add_logprob(id, score));
            }
            Event::Token(token) => {
                self.generated += 1;
                self.unsent.text.push_str(&token.text);
                self.unsent.token_ids.push(token.id);
                self.add_logprob(token.id, token.score.as_ref());
            }
            Event::Done(completion) => {
                self.unsent.finish_reason =
                    Some(if completion?.finish_reason == FinishReason::Length { "length" } else { "stop" });
            }
        }
        Ok(())
    }

    /// Everything since the last call.
    pub fn take(&mut self) -> Choice {
        let Choice { index, seed, ref logprobs, .. } = self.unsent;
        let next = Choice {
            index,
            seed,
            logprobs: logprobs.as_ref().map(|_| Logprobs::default()),
            ..Choice::default()
        };
        std::mem::replace(&mut self.unsent, next)
    }

    fn add_logprob(&mut self, id: u32, score: Option<&TokenScore>) {
        let Some(logprobs) = &mut self.unsent.logprobs else { return };
        let tokenizer = &self.request.info().tokenizer;
        // The token itself is always among its alternatives.
        let top = |score: &TokenScore| {
            let own = score.top.iter().all(|other| other.id != id).then_some((id, score.logprob));
            let all = score.top.iter().map(|other| (other.id, other.logprob)).chain(own);
            Top(all.map(|(id, logprob)| (token_name(tokenizer, id), logprob)).collect())
        };
        logprobs.tokens.push(token_name(tokenizer, id));
        logprobs.token_logprobs.push(score.map(|score| score.logprob));
        logprobs.top_logprobs.push(score.map(top));
        logprobs.text_offset.push(self.offset);
        let starts_character = |byte: &&u8| **byte & 0xc0 != 0x80;
        self.offset += tokenizer.bytes(id).iter().filter(starts_character).count();
    }
}

/// A token's text, or as OpenAI writes part of a character: `bytes:\xe2\x80`.
pub fn token_name(tokenizer: &Tokenizer, id: u32) -> String {
    let bytes = tokenizer.bytes(id);
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), String::from)
}
