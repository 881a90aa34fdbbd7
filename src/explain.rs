//! One sampling step laid out in figures, for `generate explain` and the playground.

use serde::Serialize;

use crate::{Trace, TracedToken};

/// Plain exponentials are shown while the largest scaled logit is within this of zero.
const PLAIN_RANGE: f64 = 20.0;

/// Every figure of one step.
#[derive(Debug, Serialize)]
pub struct Explanation {
    /// The temperature; at 0 the figures are those of temperature 1.
    pub temperature: f64,
    /// What was subtracted from every scaled logit, where exponentials would overflow or vanish.
    pub subtracted: f64,
    /// The sum of all exponentials.
    pub sum: f64,
    /// The entropy in bits before the filters.
    pub entropy: f64,
    /// The probability that the kept tokens had before the filters.
    pub kept_mass: f64,
    /// The token that was picked.
    pub picked: Kept,
    /// The most likely tokens, and the picked one if it is not among them.
    pub rows: Vec<Row>,
    /// All other tokens together.
    pub rest: Rest,
    /// Every token that reached the draw, most likely first.
    pub kept: Vec<Kept>,
}

/// A token that reached the draw.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Kept {
    /// Its text.
    pub token: String,
    /// Its id.
    pub id: u32,
    /// Its probability among the kept tokens.
    pub probability: f64,
}

/// One token's figures, in the order of the sampler's stages.
#[derive(Debug, Serialize)]
pub struct Row {
    /// 1 for the most likely token.
    pub rank: usize,
    /// Its text.
    pub token: String,
    /// Its id.
    pub id: u32,
    /// The model's logit.
    pub logit: f32,
    /// The logit after penalties and bans.
    pub penalised: f32,
    /// That, divided by the temperature.
    pub scaled: f64,
    /// The exponential of that, less `subtracted`.
    pub exponential: f64,
    /// That, divided by the sum.
    pub probability: f64,
    /// The probability of this token and the more likely ones.
    pub cumulative: f64,
    /// The stage that removed it.
    pub removed_by: Option<&'static str>,
    /// Its probability among the kept tokens.
    pub renormalised: f64,
    /// The logarithm of that plus the seed's Gumbel noise. The largest wins.
    pub draw: Option<f64>,
}

/// The tokens that have no row.
#[derive(Debug, Default, Serialize)]
pub struct Rest {
    /// How many there are.
    pub tokens: usize,
    /// How many of them reached the draw.
    pub kept: usize,
    /// The sum of their exponentials.
    pub exponential: f64,
    /// Their probability before the filters.
    pub probability: f64,
    /// Their probability after the filters.
    pub renormalised: f64,
}

impl Rest {
    pub(crate) fn add(&mut self, row: &Row) {
        self.tokens += 1;
        self.kept += usize::from(row.removed_by.is_none());
        self.exponential += row.exponential;
        self.probability += row.probability;
        self.renormalised += row.renormalised;
    }
}

impl Trace {
    /// Lays the step out with a row for each of the `top` tokens. `name` gives a token's text.
    pub fn explain(&self, top: usize, name: impl Fn(u32) -> String) -> Explanation {
        let (temperature, kept_mass) = (self.temperature(), self.kept_mass());
        let scale = |token: &TracedToken| {
            f64::from(token.penalised) / if temperature == 0.0 { 1.0 } else { temperature }
        };
        let largest = scale(&self.tokens[0]);
        let subtracted = if largest.abs() > PLAIN_RANGE { largest } else { 0.0 };
        let (mut rows, mut rest, mut kept) = (Vec::new(), Rest::default(), Vec::new());
        let (mut sum, mut cumulative) = (0.0, 0.0);
        for (rank, token) in (1..).zip(&self.tokens) {
            let &TracedToken { id, logit, penalised, probability, removed_by } = token;
            let (scaled, stays) = (scale(token), removed_by.is_none());
            let exponential = (scaled - subtracted).exp();
            let renormalised = if stays { probability / kept_mass } else { 0.0 };
            (sum, cumulative) = (sum + exponential, cumulative + probability);
            kept.extend(stays.then(|| Kept { token: name(id), id, probability: renormalised }));
            let draw = (stays && temperature > 0.0).then(|| renormalised.ln() + self.noise(id));
            let row = Row {
                rank,
                token: String::new(),
                id,
                logit,
                penalised,
                scaled,
                exponential,
                probability,
                cumulative,
                removed_by,
                renormalised,
                draw,
            };
            if rank <= top || id == self.picked {
                rows.push(Row { token: name(id), ..row });
            } else {
                rest.add(&row);
            }
        }
        let picked = kept.iter().find(|token| token.id == self.picked).cloned().unwrap_or_default();
        Explanation {
            temperature,
            subtracted,
            sum,
            entropy: self.entropy() / std::f64::consts::LN_2,
            kept_mass,
            picked,
            rows,
            rest,
            kept,
        }
    }
}
