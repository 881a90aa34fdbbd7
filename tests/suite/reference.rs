//! The real models against transformers, and the tuned engine against the f32 model.

use std::collections::HashMap;

use candle_core::{Device, IndexOp, Tensor};
use next_token::{Checkpoint, Gpt2, KvCache, Limits, Precision, Prompt};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::distance::Distance;
use crate::harness::*;

#[test]
fn the_f32_model_gives_transformers_logits() {
    #[derive(Deserialize)]
    struct Case {
        text: String,
        ids: Vec<u32>,
        rows: Vec<Vec<(usize, f32)>>,
    }
    for (name, cases) in fixture_json::<HashMap<String, Vec<Case>>>("logits.json") {
        let mut model = load(&name, Precision::ThirtyTwo);
        for case in cases {
            assert_eq!(model.info().tokenizer.encode(&case.text).unwrap(), case.ids);
            for (actual, expected) in model.logits(&case.ids).unwrap().iter().zip(case.rows) {
                let error =
                    expected.iter().map(|&(id, logit)| (actual[id] - logit).abs()).fold(0.0, f32::max);
                assert!(error < 1e-3, "{name} is off by {error} on {:?}", case.text);
            }
        }
    }
}

#[test]
fn the_tuned_engine_is_faithful_to_f32() {
    for name in ["gpt2", "distilgpt2"] {
        let mut oracle = load(name, Precision::ThirtyTwo);
        let tokens = &oracle.info().tokenizer.encode(PROSE).unwrap()[..1024];
        let expected = oracle.logits(tokens).unwrap();
        for (precision, most_kl, least_same) in
            [(Precision::Sixteen, 1e-5, 0.999), (Precision::Eight, 1e-3, 0.97)]
        {
            let mut distance = Distance::default();
            distance.add(&expected, &load(name, precision).logits(tokens).unwrap());
            assert!(
                distance.mean_kl() <= most_kl && distance.same_top_token() >= least_same,
                "{name} {precision:?}: {distance:?}"
            );
        }
    }
}

#[test]
fn greedy_paris_is_getting_worse() {
    let greedy = json!({"temperature": 0, "max_new_tokens": 10});
    assert_eq!(gpt2().info().tokenizer.encode(PARIS).unwrap(), [464, 6193, 287, 6342, 318]);
    for completion in [
        complete(&mut load("gpt2", Precision::ThirtyTwo), PARIS, greedy.clone()),
        complete(&mut gpt2(), PARIS, greedy),
    ] {
        assert_eq!(completion.token_ids, [1972, 4785, 13, 198, 198, 464, 4141, 1230, 468, 3414]);
        assert_eq!(completion.text, " getting worse.\n\nThe French government has announced");
    }
}

#[test]
fn the_readable_model_gives_b_by_t_by_v_and_its_cache_changes_nothing() {
    let checkpoint = Checkpoint::open(&fixture("checkpoints/plain").to_str().unwrap().into()).unwrap();
    let model = Gpt2::load(&checkpoint, &Device::Cpu).unwrap();
    let tokens = Tensor::arange(0_u32, 12, &Device::Cpu).unwrap().reshape((2, 6)).unwrap();
    let logits = model.forward(&tokens, &mut KvCache::default()).unwrap();
    let last = logits.i((.., 5, ..)).unwrap();
    assert_eq!((logits.dims(), last.dims()), (&[2, 6, 280][..], &[2, 280][..]));

    let mut cache = KvCache::default();
    let mut part =
        |range| model.forward(&tokens.i((.., range)).unwrap().contiguous().unwrap(), &mut cache).unwrap();
    let (_, stepped) = (part(0..5), part(5..6));
    assert!(
        (stepped.squeeze(1).unwrap() - last)
            .unwrap()
            .abs()
            .unwrap()
            .max_all()
            .unwrap()
            .to_scalar::<f32>()
            .unwrap()
            < 1e-5
    );
}

#[test]
fn beam_search_finds_transformers_beams_and_scores() {
    #[derive(Deserialize)]
    struct Case {
        prompt: String,
        settings: Value,
        beams: Vec<(Vec<u32>, f32)>,
    }
    for case in fixture_json::<Vec<Case>>("beams.json") {
        let found = complete_all(
            &mut gpt2(),
            Limits::default(),
            &[(Prompt::Text(&case.prompt), settings(case.settings))],
        );
        assert_eq!(found.len(), case.beams.len());
        for (beam, (ids, score)) in found.iter().zip(case.beams) {
            assert_eq!(beam.token_ids, ids, "{:?}", case.prompt);
            assert!(
                (beam.score.unwrap() / score - 1.0).abs() < 2e-3,
                "{:?}: {beam:?} and {score}",
                case.prompt
            );
        }
    }
}
