//! Checkpoints as people have them, whole and damaged.

use std::collections::BTreeMap;
use std::path::Path;

use next_token::{Model, Precision};
use serde::Deserialize;
use serde_json::json;

use crate::distance::Distance;
use crate::harness::*;
use crate::made_up::{self, edit_json};

const PRECISIONS: [Precision; 3] = [Precision::ThirtyTwo, Precision::Sixteen, Precision::Eight];

#[test]
fn every_variation_gives_transformers_ids_text_and_logits() {
    #[derive(Deserialize)]
    struct Case {
        text: String,
        ids: Vec<u32>,
        continuation: String,
        every_seventh_logit: Vec<f32>,
    }
    for (name, case) in fixture_json::<BTreeMap<String, Case>>("checkpoints.json") {
        for (precision, tolerance) in PRECISIONS.into_iter().zip([5e-5, 2e-3, 0.15]) {
            let mut model = load(fixture("checkpoints").join(&name), precision);
            assert_eq!(model.info().tokenizer.encode_prompt(&case.text).unwrap(), case.ids, "{name}");
            assert_eq!(model.info().tokenizer.decode(&case.ids[1..]), case.continuation, "{name}");
            let logits = model.logits(&case.ids).unwrap().pop().unwrap();
            let error = logits
                .iter()
                .step_by(7)
                .zip(&case.every_seventh_logit)
                .map(|(a, b)| (a - b).abs())
                .fold(0.0, f32::max);
            assert!(error < tolerance, "{name} at {precision:?} is off by {error}");
        }
    }
}

#[test]
fn wide_models_and_odd_head_sizes_work() {
    for (width, heads) in [(1600, 25), (160, 2), (384, 1)] {
        let (folder, tokens) = (made_up::checkpoint(width, heads, 100), Vec::from_iter(0..100));
        let [expected, sixteen, eight] =
            PRECISIONS.map(|precision| load(&folder, precision).logits(&tokens).unwrap());
        for (actual, most_kl) in [(sixteen, 1e-5), (eight, 1e-3)] {
            let mut distance = Distance::default();
            distance.add(&expected, &actual);
            assert!(distance.mean_kl() < most_kl, "width {width}: {distance:?}");
        }
    }
}

#[test]
fn end_of_text_comes_from_the_first_file_that_has_a_usable_one() {
    let cases = [
        (json!([3, 4]), json!(5), vec![3, 4]),
        (json!(null), json!(5), vec![5]),
        (json!(50256), json!(50256), vec![279]),
        (json!(null), json!(null), vec![279]),
    ];
    for (generation, config, expected) in cases {
        let folder = copy_of("plain");
        edit_json(&folder.path().join("generation_config.json"), json!({"eos_token_id": generation}));
        edit_json(&folder.path().join("config.json"), json!({"eos_token_id": config}));
        assert_eq!(load(&folder, Precision::Sixteen).info().tokenizer.end_of_text(), expected);
    }
}

#[test]
fn a_models_own_sampling_settings_are_not_applied() {
    let (folder, seeded) = (copy_of("plain"), json!({"seed": 1}));
    let before = complete(&mut load(&folder, Precision::Sixteen), "the", seeded.clone());
    edit_json(
        &folder.path().join("generation_config.json"),
        json!({"top_k": 1, "temperature": 0.1, "max_length": 3}),
    );
    assert_eq!(complete(&mut load(&folder, Precision::Sixteen), "the", seeded), before);
}

#[test]
fn rows_without_a_token_are_never_drawn() {
    for precision in PRECISIONS {
        let model = &mut load(fixture("checkpoints/more-rows-than-tokens"), precision);
        let ids =
            complete(model, "the", json!({"temperature": 5, "max_new_tokens": 300, "min_new_tokens": 300}))
                .token_ids;
        assert!(ids.len() == 300 && ids.iter().all(|&id| id < 280));
    }
}

#[test]
fn only_a_prompt_that_uses_a_token_without_a_row_fails() {
    let folder = copy_of("plain");
    std::fs::copy(fixture("checkpoints/added-tokens/tokenizer.json"), folder.path().join("tokenizer.json"))
        .unwrap();
    let run = |prompt| generate("-n 3 --model").arg(folder.path()).prompt(prompt).run();
    assert!(run("the old").text().starts_with("the old"));
    run("the <new>").fails(1, "token 280");
}

#[test]
fn files_saved_by_a_windows_editor_load() {
    let (folder, seeded) = (copy_of("vocab-and-merges"), json!({"seed": 1}));
    let before = complete(&mut load(&folder, Precision::Sixteen), "the ## theme", seeded.clone());
    for path in ["config.json", "vocab.json", "merges.txt"].map(|name| folder.path().join(name)) {
        std::fs::write(
            &path,
            format!("\u{feff}{}\r\n", std::fs::read_to_string(&path).unwrap().replace('\n', "\r\n")),
        )
        .unwrap();
    }
    assert_eq!(complete(&mut load(&folder, Precision::Sixteen), "the ## theme", seeded), before);
}

#[track_caller]
fn refused(checkpoint: &str, damage: impl FnOnce(&Path), words: &[&str]) {
    let folder = copy_of(checkpoint);
    damage(folder.path());
    for precision in PRECISIONS {
        let error = Model::load_with(&options(&folder, precision)).err().expect("it loaded").to_string();
        assert!(words.iter().all(|word| error.contains(word)), "{error}");
    }
}

#[test]
fn unsupported_models_are_refused_by_name() {
    let cases = [
        (json!({"activation_function": "mish"}), "mish"),
        (json!({"add_cross_attention": true}), "cross-attention"),
        (json!({"model_type": "llama"}), "llama"),
        (json!({"n_head": 0}), "n_head"),
        (json!({"n_head": 3}), "n_head"),
        (json!({"n_layer": 1_000_000}), "h.2.ln_1"),
        (json!({"n_layer": 1}), "more layers than the 1"),
        (json!({"vocab_size": 1_000_000}), "wte.weight"),
        (json!({"n_embd": 1_u64 << 40}), "n_embd"),
    ];
    for (change, word) in cases {
        refused("plain", |folder| edit_json(&folder.join("config.json"), change), &[word]);
    }
}

#[test]
fn damaged_files_are_named_with_their_fix() {
    let files = [
        ("plain", "model.safetensors"),
        ("pickle-zip", "pytorch_model.bin"),
        ("pickle-plain", "pytorch_model.bin"),
        ("plain", "tokenizer.json"),
        ("plain", "config.json"),
    ];
    for (checkpoint, file) in files {
        let whole = std::fs::read(fixture("checkpoints").join(checkpoint).join(file)).unwrap();
        let contents: [(&[u8], &str); 5] = [
            (&whole[..whole.len() * 2 / 3], "again"),
            (b"", "again"),
            (&(1_u64 << 40).to_le_bytes(), "again"),
            (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
            (b"<!DOCTYPE html><html>502 Bad Gateway</html>", "web page"),
        ];
        for (content, fix) in contents {
            refused(checkpoint, |folder| std::fs::write(folder.join(file), content).unwrap(), &[file, fix]);
        }
        refused(checkpoint, |folder| std::fs::remove_file(folder.join(file)).unwrap(), &[file]);
    }
    refused("plain", |folder| made_up::set_first_weight(folder, f32::NAN), &["wte.weight", "NaN"]);
}

#[test]
fn a_shard_cannot_leave_its_folder() {
    for shard in ["../model.safetensors", "/model.safetensors"] {
        let index = |folder: &Path| {
            edit_json(
                &folder.join("model.safetensors.index.json"),
                json!({"weight_map": {"wte.weight": shard}}),
            )
        };
        refused("shards", index, &["outside the model's folder"]);
    }
}

#[test]
fn nothing_in_a_pickle_is_executed() {
    let scratch = tempfile::tempdir().unwrap();
    let command = format!("touch {}/ran", scratch.path().display());
    let pickle =
        [b"\x80\x02cos\nsystem\nU", &[command.len() as u8][..], command.as_bytes(), b"\x85R."].concat();
    refused(
        "pickle-plain",
        |folder| std::fs::write(folder.join("pytorch_model.bin"), pickle.repeat(5)).unwrap(),
        &["lack"],
    );
    assert!(!scratch.path().join("ran").exists());
}
