//! A record of one pick, made by watching the real sampler.

use super::filters::Candidate;
use super::noise::Noise;
use super::softmax::Softmax;
use super::{Bans, Constraint, History, Sampler, Settings, choose};
use crate::{Error, Result};

/// One token's way through the sampler.
#[derive(Clone, Debug)]
pub struct TracedToken {
    /// The token's id.
    pub id: u32,
    /// The model's logit.
    pub logit: f32,
    /// The logit after penalties and bans.
    pub penalised: f32,
    /// The probability after the temperature and before the filters. A greedy pick shows it at
    /// temperature 1.
    pub probability: f64,
    /// The setting that removed it, `ban` or `greedy`.
    pub removed_by: Option<&'static str>,
}

/// Every token's way through the sampler at one step.
#[derive(Clone, Debug)]
pub struct Trace {
    /// All tokens, most likely first.
    pub tokens: Vec<TracedToken>,
    /// The id of the token that was picked.
    pub picked: u32,
    settings: Settings,
    noise: Noise,
}

impl Trace {
    /// Traces the first pick from made-up logits, with no model or earlier tokens.
    pub fn of_logits(logits: &[f32], settings: &Settings, seed: u64) -> Result<Self> {
        settings.validate()?;
        if let Some((id, _)) = settings.logit_bias.iter().find(|(id, _)| *id as usize >= logits.len()) {
            return Err(Error::setting(
                "logit_bias",
                format!("names token {id}, but there are only {}", logits.len()),
            ));
        }
        let ban = (!settings.ban.is_empty()).then_some("ban");
        if let Some(name) = Constraint::grammar(settings)
            .map(|(name, _)| name)
            .or(ban)
            .or((settings.num_beams > 1).then_some("num_beams"))
        {
            return Err(Error::setting(name, "needs a model, not made-up logits"));
        }
        let sampler = Sampler { settings: settings.clone(), bans: Bans::default() };
        sampler.trace(logits, &History { tokens: &[], generated: 0, allowed: None }, seed)
    }

    /// The same step, with the same noise, at another temperature.
    pub fn at_temperature(&self, temperature: f64) -> Result<Self> {
        let settings = Settings { temperature, ..self.settings.clone() };
        settings.validate()?;
        let (mut logits, mut penalised) = (vec![0.0; self.tokens.len()], vec![0.0; self.tokens.len()]);
        for token in &self.tokens {
            (logits[token.id as usize], penalised[token.id as usize]) = (token.logit, token.penalised);
        }
        Softmax::with(&penalised, |softmax| Self::observe(&logits, softmax, settings, self.noise))
    }

    /// The temperature of this pick; 0 is greedy.
    pub fn temperature(&self) -> f64 {
        self.settings.temperature
    }

    /// The tokens that reached the draw, most likely first.
    pub fn kept(&self) -> impl Iterator<Item = &TracedToken> {
        self.tokens.iter().filter(|token| token.removed_by.is_none())
    }

    /// The probability that the kept tokens had before the filters.
    pub fn kept_mass(&self) -> f64 {
        self.kept().map(|token| token.probability).sum()
    }

    /// The entropy in nats of the distribution before the filters.
    pub fn entropy(&self) -> f64 {
        let probabilities = self.tokens.iter().map(|token| token.probability).filter(|&p| p > 0.0);
        probabilities.map(|p| p * p.recip().ln()).sum()
    }

    /// A token's Gumbel noise. The kept token with the largest log-probability plus noise wins.
    pub fn noise(&self, id: u32) -> f64 {
        -self.noise.wait(id).ln()
    }

    fn observe(logits: &[f32], softmax: &mut Softmax, settings: Settings, noise: Noise) -> Result<Self> {
        let unseen = |(id, (&logit, &penalised))| TracedToken {
            id,
            logit,
            penalised,
            probability: 0.0,
            removed_by: Some("ban"),
        };
        let tokens = (0..).zip(logits.iter().zip(softmax.logits())).map(unseen).collect();
        let mut trace = Self { tokens, picked: 0, settings: settings.clone(), noise };
        trace.picked = choose(softmax, &settings, noise, Some(&mut trace))?.token;
        trace.tokens.sort_by(|a, b| (b.penalised + 0.0).total_cmp(&(a.penalised + 0.0)));
        Ok(trace)
    }

    /// Notes the probabilities, and returns every token that is not banned.
    pub(super) fn start(&mut self, softmax: &Softmax) -> Vec<Candidate> {
        let candidates = softmax.shortlist(f32::NEG_INFINITY);
        for candidate in &candidates {
            let token = &mut self.tokens[candidate.id as usize];
            (token.probability, token.removed_by) = (f64::from(candidate.weight) / softmax.total(), None);
        }
        candidates
    }

    /// Notes which tokens a stage has removed.
    pub(super) fn after(&mut self, stage: &'static str, kept: &[Candidate]) {
        self.tokens.iter_mut().for_each(|token| token.removed_by = token.removed_by.or(Some(stage)));
        kept.iter().for_each(|candidate| self.tokens[candidate.id as usize].removed_by = None);
    }
}

impl Sampler {
    /// Picks as [`Sampler::pick`] does, and keeps the whole story.
    pub fn trace(&self, logits: &[f32], history: &History<'_>, seed: u64) -> Result<Trace> {
        Softmax::with(logits, |softmax| {
            self.penalise(softmax.logits_mut(), history);
            Trace::observe(logits, softmax, self.settings.clone(), Noise::new(seed, history.generated))
        })
    }
}
