//! `generate batch`: what its records hold.

use serde_json::{Value, json};

use crate::harness::*;

const PROMPTS: &str = "the\nthe\nin the town\nx\nthe harbour was \n";

#[test]
fn each_record_replays_alone_whatever_the_batch_size_threads_or_shard() {
    let run = |flags: &str| {
        tiny(&format!("batch - --seed 7 --num-samples 2 --logprobs -n 40 {flags}")).feed(PROMPTS).records()
    };
    let records = run("");
    assert_eq!((records.len(), &records[0]["seed"]), (10, &json!(7)));
    assert_ne!(records[0]["text"], records[2]["text"]);
    for (place, record) in records.iter().enumerate() {
        let flags = format!("--logprobs -n 40 --format json --seed {}", record["seed"]);
        let mut alone = tiny(&flags).prompt(record["prompt"].as_str().unwrap()).run().records().remove(0);
        (alone["index"], alone["sample"]) = (json!(place / 2), json!(place % 2));
        assert_eq!(&alone, record);
    }
    assert_eq!(run("--batch-size 1 --threads 1"), records);
    assert_eq!(run("--batch-size 3 --threads 3 --draft off"), records);
    let mut shards = [0, 1, 2].map(|part| run(&format!("--shard {part}/3"))).concat();
    shards.sort_by_key(|record| record["index"].as_u64());
    assert_eq!(shards, records);
    tiny("batch - --shard 0/2").feed(PROMPTS).fails(2, "--seed");
    tiny("batch - --shard 2/2 --seed 1").feed(PROMPTS).fails(2, "--shard");
}

#[test]
fn a_record_has_its_own_settings_and_its_other_fields_come_back() {
    let expected = tiny("--seed 5 --temperature 0.5 -n 9 --stop 1 --truncate-prompt --format json")
        .prompt("the")
        .run()
        .records()
        .remove(0);
    let json = r#"{"id": "q", "prompt": "the", "seed": 5, "temperature": 0.5, "max_new_tokens": 9, "stop": "1", "top_k": null, "topic": "x"}"#;
    let table = "id;prompt;Seed;Temperature;Max new tokens;stop;top_k;truncate_prompt;topic\nq;the;5;0,5;9.0;1;NA;TRUE;x";
    for (format, content) in [("json", json), ("csv", table)] {
        let record = tiny("batch - --seed 1 --input-format").arg(format).feed(content).records().remove(0);
        assert_eq!([&record["id"], &record["input"]], [&json!("q"), &json!({"topic": "x"})]);
        assert_eq!([&record["token_ids"], &record["seed"]], [&expected["token_ids"], &json!(5)]);
    }
}

#[test]
fn a_bad_record_gets_an_error_record_and_the_others_go_on() {
    let lines = [
        json!({"prompt": "a"}),
        json!({"id": 1, "prompt": "a", "top_p": 2}),
        json!({"prompt": "a", "top_k": "x"}),
        json!({"prompt": "x".repeat(99)}),
        json!(3),
        json!({"prompt": "a", "num_beams": 2}),
        json!({"prompt": "z"}),
    ];
    let outcome = tiny("batch - -n 3 --seed 1").feed(lines.map(|line| format!("{line}\n")).concat());
    outcome.fails(1, "4 of 7 records failed");
    let records = json_lines(&outcome.stdout);
    let errors: Vec<_> = records.iter().map(|record| record["error"].as_str().unwrap_or_default()).collect();
    let expected = [
        "",
        "line 2: top_p must",
        "line 3: top_k is not valid",
        "line 4: the prompt has 99",
        "line 5 is neither",
        "",
        "",
    ];
    assert!(
        errors
            .iter()
            .zip(expected)
            .all(|(error, start)| error.starts_with(start) && error.is_empty() == start.is_empty()),
        "{errors:?}"
    );
    assert_eq!(
        (&records[1]["id"], records[5]["score"].is_number(), &records[6]["index"]),
        (&json!(1), true, &json!(6))
    );
}

#[test]
fn a_table_holds_the_same_results_and_no_formula() {
    let folder = tempfile::tempdir().unwrap();
    let input = ["=1+1", " @A1", "+a", "-b", "\tc", "-3.5", "a,\"b\"\n"]
        .map(|prompt| json!({"prompt": prompt, "=note": prompt}).to_string())
        .join("\n");
    let expected = tiny("batch - --seed 1 -n 5").feed(&input).records();
    for (name, delimiter) in [("out.csv", b','), ("out.tsv", b'\t')] {
        tiny("batch - --seed 1 -n 5 --output").arg(name).within(&folder).feed(&input).text();
        let mut reader =
            csv::ReaderBuilder::new().delimiter(delimiter).from_path(folder.path().join(name)).unwrap();
        let rows: Vec<std::collections::HashMap<String, String>> =
            reader.deserialize().map(Result::unwrap).collect();
        for column in ["prompt", "input.=note"] {
            assert!(
                rows.iter().map(|row| &row[column]).eq([
                    "'=1+1",
                    "' @A1",
                    "'+a",
                    "'-b",
                    "'\tc",
                    "-3.5",
                    "a,\"b\"\n"
                ]),
                "{rows:?}"
            );
        }
        assert!(
            rows.iter()
                .map(|row| row["token_ids"].parse::<Value>().unwrap())
                .eq(expected.iter().map(|record| record["token_ids"].clone()))
        );
    }
}

#[test]
fn a_result_is_not_held_up_by_later_searches() {
    use next_token::{Engine, Job, Precision, Prompt, Request};
    let mut model = load(fixture("checkpoints/plain"), Precision::Sixteen);
    let (info, taken) = (model.info().clone(), std::cell::Cell::new(0));
    let jobs = (0..50).map(|index| {
        taken.set(index + 1);
        let settings = settings(json!({"num_beams": if index == 0 { 1 } else { 2 }}));
        Ok(Job::new((), Request::new(&info, Prompt::Text("the"), &settings), 0))
    });
    Engine::new(&mut model, Default::default()).in_order(jobs).next().unwrap().unwrap();
    assert_eq!(taken.get(), 2);
}

#[test]
fn a_column_that_is_read_as_a_setting_is_named() {
    let outcome = tiny("batch - --input-format csv -n 2").feed("prompt,Temperature,town\nthe,35,x");
    assert!(outcome.stderr.contains("\"Temperature\" as a decoding setting"), "{}", outcome.stderr);
    assert!(!outcome.stderr.contains("town"));
}

#[test]
fn a_workbook_is_refused_as_the_output() {
    let folder = tempfile::tempdir().unwrap();
    tiny("batch - --output out.XLSX").within(&folder).feed(PROMPTS).fails(2, "name a .csv file");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
