//! The main command as a shell sees it.

use std::io::Read;

use serde_json::{Value, json};

use crate::harness::*;

const ENDLESS: &str = "--prompt the -n 1000000000 --min-new-tokens 1000000000 --quiet";

#[test]
fn the_prompt_and_its_continuation_go_to_stdout_and_the_rest_to_stderr() {
    let outcome = generate("--temperature 0 -n 2").prompt(PARIS).run();
    assert!(outcome.stderr.starts_with("seed ") && outcome.stderr.contains("tokens/s"), "{outcome:?}");
    assert_eq!(outcome.text(), "The weather in Paris is getting worse\n");
    let quiet = generate("--temperature 0 -n 2 --no-echo --quiet").prompt(PARIS).run();
    assert_eq!((quiet.stdout.as_str(), quiet.stderr.as_str()), (" getting worse\n", ""));
}

#[test]
fn a_record_has_the_documented_fields() {
    let mut record = generate("--temperature 0 -n 2 --seed 42 --logprobs --format json")
        .prompt(PARIS)
        .run()
        .records()
        .remove(0);
    let logprob = record["logprobs"].take()[0].as_f64().unwrap();
    assert!((logprob - 0.0352_f64.ln()).abs() < 0.01);
    let expected = json!({
        "index": 0, "sample": 0, "prompt": PARIS, "text": " getting worse", "token_ids": [1972, 4785], "logprobs": null,
        "finish_reason": "length", "seed": 42, "prompt_tokens": 5,
    });
    assert_eq!(record, expected);
}

#[test]
fn bad_flags_are_refused_before_the_model_loads() {
    let cases = [
        ("--temperature -1", "--temperature"),
        ("--temperature NaN", "--temperature"),
        ("--temperature inf", "--temperature"),
        ("--top-p 1.5", "--top-p must be from 0 to 1, not 1.5"),
        ("--top-k -1", "--top-k"),
        ("--stop=", "--stop"),
        ("--repetition-penalty 0", "--repetition-penalty"),
        ("--logit-bias 5=nan", "--logit-bias"),
        ("--logit-bias 5=1 --logit-bias 5=2", "twice"),
        ("--num-samples 0", "--num-samples"),
        ("--threads 0", "--threads"),
        ("--precision 4", "--precision"),
        ("--device tpu", "--device"),
        ("--num-beams 2 --top-p 0.9", "--top-p"),
        ("--num-beams 2 --seed 1", "--seed"),
        ("--regex a --choice b", "--regex"),
    ];
    for (flags, message) in cases {
        generate(flags).arg("--model=./nowhere").prompt("the").run().fails(2, message);
    }
}

#[test]
fn a_word_in_the_wrong_place_gets_a_tip() {
    generate("").arg("The weather is").run().fails(2, "after '--prompt'");
    generate("--seed 1").arg("The weather is").run().fails(2, "after '--prompt'");
    generate("--quiet score --text a").run().fails(2, "put 'score' first");
}

#[test]
fn a_device_that_is_not_built_in_names_its_feature() {
    for (device, built_in) in [("cuda", cfg!(feature = "cuda")), ("metal", cfg!(feature = "metal"))] {
        if !built_in {
            tiny("--prompt the --device").arg(device).run().fails(1, &format!("--features {device}"));
        }
    }
}

#[test]
fn a_prompt_is_the_same_from_a_flag_a_pipe_or_a_file_however_saved() {
    let (prompt, folder) = ("-- é \n\n the ", tempfile::tempdir().unwrap());
    let expected = tiny("--seed 1").prompt(prompt).run().text();
    assert!(expected.starts_with(prompt));
    let windows = format!("\u{feff}{prompt}\n").replace('\n', "\r\n");
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for content in [prompt.into(), format!("{prompt}\n").into_bytes(), windows.into_bytes(), utf16] {
        std::fs::write(folder.path().join("prompt.txt"), &content).unwrap();
        assert_eq!(tiny("--seed 1 --prompt-file prompt.txt").within(&folder).run().text(), expected);
        assert_eq!(tiny("--seed 1").feed(content).text(), expected);
    }
    tiny("").feed(b"one\ncaf\xe9").fails(1, "line 2 is not UTF-8");
    tiny("--truncate-prompt").feed(vec![b'a'; 2 << 20]).fails(1, "limit");
}

#[test]
fn a_closed_pipe_stops_generation_quietly() {
    let mut child = tiny(ENDLESS).spawn();
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let outcome = Outcome::of(child);
    assert_eq!((outcome.status, outcome.stderr.as_str()), (Some(0), ""));
}

#[test]
#[cfg(target_os = "linux")]
fn other_write_errors_are_reported() {
    let mut command = tiny("--prompt the");
    command.0.stdout(std::fs::File::options().write(true).open("/dev/full").unwrap());
    command.run().fails(1, "No space left");
}

#[test]
#[cfg(unix)]
fn ctrl_c_keeps_what_was_printed() {
    let (mut child, mut start) = (tiny(ENDLESS).spawn(), [0; 50]);
    let mut stdout = child.stdout.take().unwrap();
    stdout.read_exact(&mut start).unwrap();
    signal(&child, "INT");
    let mut printed = start.to_vec();
    stdout.read_to_end(&mut printed).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert!(String::from_utf8(printed).unwrap().starts_with("the"));
}

#[test]
fn bench_names_its_machine_and_gives_a_spread_for_each_figure() {
    let report: Value =
        serde_json::from_str(&tiny("bench --rounds 3 --threads 1 --format json").run().text()).unwrap();
    assert_eq!(
        (&report["threads"], &report["precision"], &report["prompt_tokens"]),
        (&json!(1), &json!(16), &json!(32))
    );
    assert!(report["cpu"].is_string() && report["instruction_set"].is_string());
    for figure in
        ["prefill_tokens_per_second", "decode_tokens_per_second", "weights_gb_per_second", "first_token_ms"]
    {
        let [min, median, max] = ["min", "median", "max"].map(|key| report[figure][key].as_f64().unwrap());
        assert!(0.0 < min && min <= median && median <= max);
    }
}

#[test]
fn completions_and_the_man_page_list_the_flags() {
    assert!(generate("completions bash").run().text().contains("--top-p"));
    assert!(generate("man").run().text().contains(r"\-\-top\-p"));
}
