//! The replay promise: a prompt, its settings and its seed fix every token and log-probability.

use next_token::{Completion, Draft, Limits, LoadOptions, Model, Precision, Prompt, Settings};
use serde_json::json;

use crate::harness::*;
use crate::made_up;

fn many_settings(seed: u64, length: usize) -> Vec<Settings> {
    let choices = [
        json!({"temperature": 0.7, "top_p": 0.9}),
        json!({}),
        json!({"temperature": 0}),
        json!({"temperature": 1.6, "top_k": 50, "min_p": 0.02}),
        json!({"temperature": 0.5, "repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.2}),
        json!({"temperature": 0.6, "no_repeat_ngram_size": 3, "dry_multiplier": 0.8, "ban": ["the"], "stop": [". The"]}),
        json!({"typical_p": 0.8, "epsilon_cutoff": 0.001, "eta_cutoff": 0.002, "logit_bias": {"13": 2}, "min_new_tokens": 9}),
    ];
    choices
        .map(|json| Settings {
            seed: Some(seed),
            logprobs: Some(2),
            max_new_tokens: length,
            ..settings(json)
        })
        .into()
}

fn alone_without_drafts(model: &mut Model, work: &[(Prompt<'_>, Settings)]) -> Vec<Completion> {
    let plain =
        |(prompt, settings): &(_, Settings)| [(*prompt, Settings { draft: Draft::Off, ..settings.clone() })];
    work.iter().flat_map(|job| complete_all(model, Limits::default(), &plain(job))).collect()
}

#[test]
fn threads_batches_sharing_and_drafts_change_no_bit() {
    // Several pages, padding in every width, common starts, and a window that slides.
    let folder = made_up::checkpoint(80, 2, 200);
    let lengths = [150, 1, 150, 70, 3, 199, 64, 200];
    let ids: Vec<u32> = (0..200).map(|index| index * index % 270).collect();
    let all_settings = (0..4).flat_map(|seed| many_settings(seed, 70));
    let work: Vec<_> =
        lengths.iter().cycle().map(|&length| Prompt::Ids(&ids[..length])).zip(all_settings).collect();
    for precision in [Precision::Sixteen, Precision::Eight] {
        let expected = alone_without_drafts(&mut load(&folder, precision), &work);
        assert!(expected.iter().any(|completion| completion.window_slid));
        for (threads, batch_size, kv_memory) in [(1, 1, 99), (2, 2, 99), (3, 5, 99), (2, 64, 99), (7, 64, 1)]
        {
            let mut model =
                Model::load_with(&LoadOptions { threads: Some(threads), ..options(&folder, precision) })
                    .unwrap();
            assert!(
                complete_all(&mut model, Limits { batch_size, kv_memory }, &work) == expected,
                "{threads} threads, {batch_size} at once"
            );
        }
    }
}

#[test]
fn drafts_change_no_bit_of_gpt2() {
    let prompts = [PARIS, "1, 2, 3,", "My favourite city is "].map(Prompt::Text);
    let work: Vec<_> =
        prompts.into_iter().cycle().zip((0..5).flat_map(|seed| many_settings(seed, 32))).collect();
    let model = &mut gpt2();
    let expected = alone_without_drafts(model, &work);
    for batch_size in [1, 3] {
        assert!(complete_all(model, Limits { batch_size, ..Limits::default() }, &work) == expected);
    }
}

#[test]
fn prompts_of_900_30_and_3_tokens_are_each_as_when_alone() {
    let model = &mut gpt2();
    let ids = model.info().tokenizer.encode(PROSE).unwrap();
    let work: Vec<_> = [&ids[..900], &ids[900..930], &ids[930..933]]
        .map(Prompt::Ids)
        .into_iter()
        .zip(many_settings(1, 8))
        .collect();
    assert_eq!(complete_all(model, Limits::default(), &work), alone_without_drafts(model, &work));
}

#[test]
fn a_context_in_one_step_equals_one_built_a_token_at_a_time() {
    let model = &mut gpt2();
    let mut ids = model.info().tokenizer.encode(PARIS).unwrap();
    let greedy =
        |length| settings(json!({"temperature": 0, "logprobs": 3, "draft": "off", "max_new_tokens": length}));
    let stepped = alone_without_drafts(model, &[(Prompt::Ids(&ids), greedy(140))]).remove(0);
    ids.extend(&stepped.token_ids[..135]);
    let whole = alone_without_drafts(model, &[(Prompt::Ids(&ids), greedy(5))]).remove(0);
    assert_eq!(whole.top_logprobs.unwrap(), stepped.top_logprobs.unwrap()[135..]);
}

#[test]
fn every_instruction_set_gives_the_portable_codes_bits() {
    let folder = made_up::checkpoint(320, 4, 200);
    for precision in [16, 8] {
        let flags = format!(
            "--precision {precision} --seed 1 -n 90 --min-new-tokens 90 --logprobs 2 --format json --model"
        );
        // A set that this CPU lacks gives way to its best.
        let run = |set| {
            generate(&flags)
                .arg(folder.path())
                .prompt(&PROSE[..120])
                .env("NEXT_TOKEN_CACHE", folder.path().join(set))
                .env("NEXT_TOKEN_SIMD", set)
                .run()
                .text()
        };
        let portable = run("portable");
        ["avx2", "avx512", "neon"].into_iter().for_each(|set| assert_eq!(run(set), portable, "{set}"));
    }
}

#[test]
fn samples_and_unseeded_runs_differ_and_each_replays_from_its_seed() {
    let run = |flags: &str| {
        tiny(flags).arg("--format=json").arg("--min-new-tokens=20").prompt("the").run().records()
    };
    let records = [run("--num-samples 3"), run("")].concat();
    for (index, record) in records.iter().enumerate() {
        assert!(records[..index].iter().all(|earlier| earlier["token_ids"] != record["token_ids"]));
        assert_eq!(run(&format!("--seed {}", record["seed"]))[0]["token_ids"], record["token_ids"]);
    }
}
