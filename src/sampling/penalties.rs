//! The stages that change or ban logits because of the tokens so far.

use std::collections::HashMap;

use llguidance::toktrie::SimpleVob;

use super::Sampler;

const BANNED: f32 = f32::NEG_INFINITY;

/// DRY looks no further back than this, as in its first implementation.
const LONGEST_DRY_RUN: usize = 50;

/// What a pick may depend on besides the logits and the seed.
pub struct History<'a> {
    /// The prompt and the output.
    pub tokens: &'a [u32],
    /// How many of them are output.
    pub generated: usize,
    /// The tokens that healing or a constraint allows now.
    pub allowed: Option<&'a SimpleVob>,
}

/// The settings that needed a tokenizer to become ids.
#[derive(Default)]
pub struct Bans {
    /// End-of-text and the stop ids.
    pub endings: Vec<u32>,
    pub phrases: Vec<Vec<u32>>,
    /// The model's rows from this one on have no token.
    pub first_unknown: Option<usize>,
    pub breaks_dry_run: Option<Box<dyn Fn(u32) -> bool + Send + Sync>>,
}

impl Sampler {
    pub(super) fn penalise(&self, logits: &mut [f32], history: &History<'_>) {
        let (settings, tokens) = (&self.settings, history.tokens);
        let output = &tokens[tokens.len() - history.generated..];

        for &(token, bias) in &settings.logit_bias {
            logits[token as usize] += bias;
        }
        if settings.repetition_penalty != 1.0 {
            let penalty = settings.repetition_penalty as f32;
            once_each(logits, tokens, |logit| if logit < 0.0 { logit * penalty } else { logit / penalty });
        }
        if settings.presence_penalty != 0.0 {
            once_each(logits, output, |logit| logit - settings.presence_penalty as f32);
        }
        if settings.frequency_penalty != 0.0 {
            output.iter().for_each(|&token| logits[token as usize] -= settings.frequency_penalty as f32);
        }
        if settings.dry_multiplier > 0.0 {
            self.dry(logits, tokens);
        }
        self.ban(logits, history);
    }

    /// "Don't repeat yourself": a token that would extend a repeated run pays for the run's length.
    fn dry(&self, logits: &mut [f32], tokens: &[u32]) {
        let settings = &self.settings;
        let breaks = |token: u32| self.bans.breaks_dry_run.as_ref().is_some_and(|breaks| breaks(token));
        let unbroken = tokens.iter().rev().take(LONGEST_DRY_RUN).take_while(|&&token| !breaks(token)).count();
        let mut runs = HashMap::new();
        for (token, length) in
            repeats(tokens, unbroken).filter(|&(_, length)| length >= settings.dry_allowed_length)
        {
            let longest = runs.entry(token).or_insert(0);
            *longest = length.max(*longest);
        }
        for (token, length) in runs.into_iter().filter(|&(token, _)| !breaks(token)) {
            let excess = (length - settings.dry_allowed_length) as i32;
            logits[token as usize] -= (settings.dry_multiplier * settings.dry_base.powi(excess)) as f32;
        }
    }

    fn ban(&self, logits: &mut [f32], history: &History<'_>) {
        let mut ban = |token: u32| logits[token as usize] = BANNED;
        if let Some(context) = self.settings.no_repeat_ngram_size.checked_sub(1) {
            repeats(history.tokens, context)
                .filter(|&(_, length)| length == context)
                .for_each(|(token, _)| ban(token));
        }
        for (&last, start) in self.bans.phrases.iter().filter_map(|phrase| phrase.split_last()) {
            if history.tokens.ends_with(start) {
                ban(last);
            }
        }
        if history.generated < self.settings.min_new_tokens {
            self.bans.endings.iter().copied().for_each(ban);
        }
        if let Some(first) = self.bans.first_unknown {
            logits[first..].fill(BANNED);
        }
        if let Some(allowed) = history.allowed {
            for (logits, &bits) in logits.chunks_mut(32).zip(allowed.as_slice()) {
                for (bit, logit) in logits.iter_mut().enumerate() {
                    *logit = if bits >> bit & 1 == 1 { *logit } else { BANNED };
                }
            }
        }
    }
}

/// Changes the logit of each of `tokens` once, however often it occurs.
fn once_each(logits: &mut [f32], tokens: &[u32], change: impl Fn(f32) -> f32) {
    let changed: Vec<f32> = tokens.iter().map(|&token| change(logits[token as usize])).collect();
    tokens.iter().zip(changed).for_each(|(&token, logit)| logits[token as usize] = logit);
}

/// Each token, with how many of those before it (`longest` at most) are also the text's last.
pub fn repeats(tokens: &[u32], longest: usize) -> impl Iterator<Item = (u32, usize)> {
    tokens.iter().enumerate().map(move |(index, &token)| {
        let pairs = tokens[..index].iter().rev().zip(tokens.iter().rev());
        (token, pairs.take(longest).take_while(|(a, b)| a == b).count())
    })
}
