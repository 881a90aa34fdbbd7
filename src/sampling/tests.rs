use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use super::*;
use crate::Error;

const START: History<'_> = History { tokens: &[], generated: 0, allowed: None };

fn sampler(settings: Value) -> Sampler {
    Sampler { settings: serde_json::from_value(settings).unwrap(), bans: Bans::default() }
}

fn trace(logits: &[f32], settings: Value) -> Trace {
    sampler(settings).trace(logits, &START, 0).unwrap()
}

fn kept(trace: &Trace) -> Vec<u32> {
    let mut ids: Vec<_> = trace.kept().map(|token| token.id).collect();
    ids.sort_unstable();
    ids
}

fn kept_of(probabilities: &[f32], settings: Value) -> usize {
    trace(&probabilities.iter().map(|p| p.ln()).collect::<Vec<_>>(), settings).kept().count()
}

fn penalised(logits: &[f32], tokens: &[u32], generated: usize, sampler: &Sampler) -> Vec<f32> {
    let mut logits = logits.to_vec();
    sampler.penalise(&mut logits, &History { tokens, generated, allowed: None });
    logits
}

#[test]
fn temperature_gives_the_textbook_probabilities() {
    let shown = |logits: &[f32], temperature: f64| {
        let tokens = trace(logits, json!({"temperature": temperature})).tokens;
        tokens.iter().map(|token| format!("{:.4}", token.probability)).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(shown(&[3.5, 2.0, 1.8, 0.9, -0.5], 0.7), "0.8109 0.0951 0.0715 0.0198 0.0027");
    assert!(shown(&[3.5, 2.0, 1.8, 0.9, -0.5], 2.0).ends_with("0.0586"));
    assert_eq!(shown(&[2.1, 1.3, 0.2, -0.4, -1.2], 1.0), "0.5821 0.2616 0.0871 0.0478 0.0215");
    assert_eq!(shown(&[2.1, 1.3, 0.2, -0.4, -1.2], 0.5), "0.8114 0.1638 0.0182 0.0055 0.0011");
    for (temperature, scaled) in [(0.5, [4.0, 2.0]), (2.0, [1.0, 0.5])] {
        let rows = trace(&[2.0, 1.0], json!({"temperature": temperature})).explain(2, |_| String::new()).rows;
        assert_eq!([rows[0].scaled, rows[1].scaled], scaled);
    }
}

#[test]
fn top_p_keeps_the_smallest_set_that_reaches_p() {
    assert_eq!(kept(&trace(&[3.5, 2.0, 1.8, 0.9, -0.5], json!({"temperature": 0.7, "top_p": 0.9}))), [0, 1]);
    assert_eq!(kept_of(&[0.5, 0.25, 0.15, 0.1], json!({"top_p": 0.8})), 3);
    for (p, count) in [(0.75, 2), (0.76, 3), (0.0, 1), (1.0, 4)] {
        assert_eq!(kept_of(&[0.5, 0.25, 0.125, 0.125], json!({"top_p": p})), count, "top-p {p}");
    }
}

#[test]
fn top_p_works_on_what_top_k_left() {
    for (p, count) in [(0.5, 1), (0.8, 2)] {
        assert_eq!(
            kept_of(&[0.4, 0.2, 0.1, 0.075, 0.075, 0.075, 0.075], json!({"top_k": 3, "top_p": p})),
            count
        );
    }
}

#[test]
fn top_k_keeps_exactly_k_and_ties_go_to_the_lower_id() {
    for (k, count) in [(2, 2), (0, 4), (99, 4), (usize::MAX, 4)] {
        assert_eq!(kept_of(&[0.5, 0.25, 0.15, 0.1], json!({"top_k": k})), count);
    }
    for settings in [json!({"top_k": 1}), json!({"temperature": 0})] {
        let sampler = sampler(settings);
        assert!((0..50).all(|seed| sampler.pick(&[2.0, 5.0, 5.0, 1.0], &START, seed).unwrap().token == 1));
    }
}

#[test]
fn tiny_temperatures_pick_the_best_token() {
    for settings in [
        json!({"temperature": 1e-4}),
        json!({"temperature": 1e-45}),
        json!({"temperature": 1e-300, "top_p": 0.9}),
    ] {
        assert_eq!(sampler(settings).pick(&[-120.0, -119.0, -121.0], &START, 1).unwrap().token, 1);
    }
}

#[test]
fn broken_or_banned_logits_are_errors() {
    for settings in [json!({}), json!({"temperature": 0}), json!({"top_p": 0.5})] {
        let sampler = sampler(settings);
        assert!(matches!(sampler.pick(&[1.0, f32::NAN], &START, 0), Err(Error::NotANumber)));
        assert!(matches!(sampler.pick(&[1.0, f32::INFINITY], &START, 0), Err(Error::NotANumber)));
        assert!(matches!(sampler.pick(&[f32::NEG_INFINITY; 2], &START, 0), Err(Error::NoTokenLeft)));
    }
}

#[test]
fn the_repetition_penalty_depends_on_the_sign_and_counts_the_prompt() {
    assert_eq!(
        penalised(&[-4.0, 4.0, 1.0], &[0, 1, 0, 1], 0, &sampler(json!({"repetition_penalty": 2}))),
        [-8.0, 2.0, 1.0]
    );
}

#[test]
fn presence_and_frequency_count_only_the_output() {
    let sampler = sampler(json!({"presence_penalty": 0.5, "frequency_penalty": 0.25}));
    assert_eq!(penalised(&[0.0; 3], &[0, 1, 1, 2], 3, &sampler), [0.0, -1.0, -0.75]);
}

#[test]
fn dry_matches_its_definition() {
    let random = &mut StdRng::seed_from_u64(3);
    let mut sampler = sampler(json!({"dry_multiplier": 0.8}));
    sampler.bans.breaks_dry_run = Some(Box::new(|token| token == 3));
    for _ in 0..2000 {
        let tokens: Vec<u32> = (0..random.random_range(1..40))
            .map(|_| [0, 0, 0, 1, 1, 2, 3][random.random_range(0..7)])
            .collect();
        // The longest end of the text, free of breakers, that the token has followed before.
        let penalty = |token: u32| {
            let repeats = |length: &usize| {
                let run = [&tokens[tokens.len() - length..], &[token]].concat();
                !run.contains(&3) && tokens.windows(run.len()).any(|window| window == run)
            };
            (2..tokens.len())
                .rfind(repeats)
                .map_or(0.0, |length| -(0.8 * 1.75_f64.powi(length as i32 - 2)) as f32)
        };
        assert_eq!(penalised(&[0.0; 4], &tokens, 0, &sampler), [0, 1, 2, 3].map(penalty), "{tokens:?}");
    }
}

#[test]
fn each_stage_keeps_what_transformers_keeps() {
    #[derive(serde::Deserialize)]
    struct Case {
        ids: Vec<u32>,
        logits: Vec<f32>,
        kept: Vec<(Value, Vec<u32>)>,
    }
    for case in serde_json::from_str::<Vec<Case>>(include_str!("../../tests/fixtures/filters.json")).unwrap()
    {
        for (settings, expected) in case.kept {
            let trace =
                sampler(settings.clone()).trace(&case.logits, &History { tokens: &case.ids, ..START }, 0);
            assert_eq!(kept(&trace.unwrap()), expected, "{settings}");
        }
    }
}

/// The filters as a textbook writes them: sort, then cut.
fn kept_by_sorting(logits: &[f32], settings: &Settings) -> Vec<u32> {
    let mut ids: Vec<u32> = (0..logits.len() as u32).collect();
    ids.sort_by(|&a, &b| logits[b as usize].partial_cmp(&logits[a as usize]).unwrap());
    let best = logits[ids[0] as usize];
    let weight = |id: &u32| (f64::from(logits[*id as usize] - best) / settings.temperature).exp();
    if settings.top_k > 0 {
        ids.truncate(settings.top_k);
    }
    let mut missing = settings.top_p * ids.iter().map(weight).sum::<f64>();
    ids.retain(|id| {
        let needed = missing > 0.0 || settings.top_p == 1.0;
        missing -= weight(id);
        needed && weight(id) >= settings.min_p
    });
    ids.sort_unstable();
    ids
}

#[test]
fn the_filters_match_a_sort_and_the_short_cuts_change_no_pick() {
    let random = &mut StdRng::seed_from_u64(4);
    for seed in 0..3000 {
        // Whole steps make many ties.
        let (length, step) = (random.random_range(1..400), [1.0, 0.013][seed as usize % 2]);
        let logits: Vec<f32> =
            (0..length).map(|_| (random.random_range(-9.0_f32..3.0) / step).round() * step).collect();
        let mut settings = Settings { temperature: random.random_range(0.2..2.0), ..Settings::default() };
        settings.top_k = if random.random() { random.random_range(1..60) } else { 0 };
        settings.top_p = if random.random() { random.random_range(0.01..0.99) } else { 1.0 };
        settings.min_p = if random.random() { random.random_range(0.0..0.3) } else { 0.0 };
        let sampler = Sampler { settings, bans: Bans::default() };
        let trace = sampler.trace(&logits, &START, seed).unwrap();
        assert_eq!(kept(&trace), kept_by_sorting(&logits, &sampler.settings), "case {seed}");
        assert_eq!(sampler.pick(&logits, &START, seed).unwrap().token, trace.picked, "case {seed}");
    }
}

#[test]
fn draws_follow_the_filtered_distribution() {
    const DRAWS: usize = 60_000;
    let logits: Vec<f32> = (0..40).map(|id| (id as f32 * 0.7).sin() * 2.0).collect();
    let tokens = vec![0; DRAWS];
    for settings in
        [json!({}), json!({"temperature": 0.7, "top_p": 0.9}), json!({"temperature": 1.5, "top_k": 12})]
    {
        let sampler = sampler(settings);
        let kept = kept_by_sorting(&logits, &sampler.settings);
        let weight = |id: u32| (f64::from(logits[id as usize]) / sampler.settings.temperature).exp();
        // Over seeds at one step, and over steps with one seed.
        for over_seeds in [true, false] {
            let mut counts = [0.0; 40];
            for draw in 0..DRAWS {
                let (seed, generated) = if over_seeds { (draw as u64, 0) } else { (7, draw) };
                let history = History { tokens: &tokens, generated, allowed: None };
                counts[sampler.pick(&logits, &history, seed).unwrap().token as usize] += 1.0;
            }
            let expected = |id| DRAWS as f64 * weight(id) / kept.iter().map(|&id| weight(id)).sum::<f64>();
            let chi_square: f64 =
                kept.iter().map(|&id| (counts[id as usize] - expected(id)).powi(2) / expected(id)).sum();
            let freedom = kept.len() as f64 - 1.0;
            assert_eq!(kept.iter().map(|&id| counts[id as usize]).sum::<f64>(), DRAWS as f64);
            assert!(
                chi_square < freedom + 4.0 * (2.0 * freedom).sqrt(),
                "{chi_square} with {freedom} degrees of freedom"
            );
        }
    }
}

#[test]
fn the_far_tail_gets_its_share() {
    // 50,000 tokens of probability 1e-6 each hold a twentieth of the mass.
    let mut logits = vec![1e-6_f32.ln(); 50_001];
    logits[0] = 0.95_f32.ln();
    let sampler = sampler(json!({}));
    let tail = (0..10_000).filter(|&seed| sampler.pick(&logits, &START, seed).unwrap().token != 0).count();
    assert!((420..580).contains(&tail), "{tail} of 10,000");
}

#[test]
fn derived_seeds_differ_and_fit_a_spreadsheet() {
    assert_eq!(derive_seed(u64::MAX, 0, 0), u64::MAX);
    let seeds: std::collections::HashSet<_> =
        (0..8000).map(|n| derive_seed(n % 20, n / 20 % 20, n as usize / 400)).collect();
    assert!(seeds.len() == 8000 && seeds.iter().chain(&[fresh_seed()]).all(|&seed| seed < 10_u64.pow(15)));
}
