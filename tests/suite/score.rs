//! `generate score`.

use next_token::Precision;
use serde_json::{Value, json};

use crate::harness::*;

fn numbers(records: &[Value], field: &str) -> Vec<Option<f64>> {
    records.iter().map(|record| record[field].as_f64()).collect()
}

#[track_caller]
fn assert_close(actual: &[Option<f64>], expected: &[f64], tolerance: f64) {
    let close = actual.len() == expected.len()
        && actual.iter().zip(expected).all(|(a, b)| (a.unwrap() - b).abs() < tolerance);
    assert!(close, "{actual:?} is not {expected:?}");
}

#[test]
fn plain_word_scores_match_those_published_for_minicons() {
    for (precision, tolerance) in [("32", 1e-3), ("16", 3e-3)] {
        let flags = "score --by word --plain-words --format json --precision";
        let words =
            generate(flags).arg(precision).arg("--text=The sketch of those trucks hasn't").run().records();
        assert_eq!(words[0]["logprob"], Value::Null);
        assert_close(&numbers(&words, "logprob")[1..], &[-10.880, -2.511, -6.663, -8.962, -8.682], tolerance);
    }
}

#[test]
fn corrected_word_scores_match_the_authors_package() {
    for (text, surprisals) in fixture_json::<Vec<(String, Vec<f64>)>>("words.json") {
        let words = generate("score --by word --bos --format json --text").arg(text).run().records();
        assert_close(
            &numbers(&words, "logprob"),
            &surprisals.iter().map(|nats| -nats).collect::<Vec<_>>(),
            5e-3,
        );
    }
}

#[test]
fn token_scores_follow_from_the_logits_of_their_window() {
    let (mut model, text) = (load(fixture("checkpoints/plain"), Precision::Sixteen), &PROSE[..150]);
    for (stride, bos) in [(32, false), (32, true), (10, false), (1, true)] {
        let flags =
            format!("score --format json --stride {stride} {} --text", if bos { "--bos" } else { "" });
        let tokens = tiny(&flags).arg(text).arg("--by=token").run().records();
        let ids = [&[279][..usize::from(bos)], &model.info().tokenizer.encode(text).unwrap()].concat();
        assert_eq!(tokens.len() + usize::from(bos), ids.len());
        for (token, at) in tokens.iter().zip(usize::from(bos)..) {
            let start = (at + 1).saturating_sub(32).next_multiple_of(stride);
            let Some(logits) = model.logits(&ids[start..=at]).unwrap().into_iter().nth_back(1) else {
                assert_eq!(token["logprob"], Value::Null);
                continue;
            };
            let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
            let probabilities: Vec<_> = logits.iter().map(|&logit| f64::from(logit).exp() / total).collect();
            let own = probabilities[ids[at] as usize];
            let (rank, entropy) = (
                1 + probabilities.iter().filter(|&&p| p > own).count(),
                probabilities.iter().map(|p| -p * p.log2()).sum(),
            );
            assert_close(
                &["logprob", "surprisal", "rank", "entropy"].map(|field| token[field].as_f64()),
                &[own.ln(), -own.log2(), rank as f64, entropy],
                1e-4,
            );
        }
        let scored: Vec<f64> = numbers(&tokens, "logprob").into_iter().flatten().collect();
        let (count, sum) = (scored.len() as f64, scored.iter().sum::<f64>());
        let whole = tiny(&flags).arg(text).run().records().remove(0);
        assert_close(
            &["tokens", "logprob", "perplexity"].map(|field| whole[field].as_f64()),
            &[count, sum, (-sum / count).exp()],
            1e-3,
        );
    }
}

#[test]
fn empty_and_one_token_texts_have_a_defined_result() {
    for text in ["", "a"] {
        let whole = tiny("score --format json --text").arg(text).run().records();
        assert_eq!(
            whole,
            [
                json!({"index": 0, "text": text, "tokens": 0, "logprob": 0.0, "surprisal": 0.0, "perplexity": null})
            ]
        );
        assert_eq!(tiny("score --format json --by word --text").arg(text).run().records().len(), text.len());
    }
}

#[test]
fn pieces_join_back_to_the_text_in_any_script() {
    let text = "  東京は 晴れ。\n\nΚαλημέρα  🦀🦀\tمرحبا<|endoftext|>e\u{301} ";
    for unit in ["word", "token"] {
        let rows =
            generate("score --bos --format json --by").arg(unit).arg("--text").arg(text).run().records();
        assert_eq!(rows.iter().map(|row| row[unit].as_str().unwrap()).collect::<String>(), text);
        assert!(
            numbers(&rows, "logprob").iter().all(|logprob| logprob.is_some_and(|logprob| logprob <= 1e-4)),
            "{rows:?}"
        );
    }
}

#[test]
fn a_long_file_is_tokenized_as_if_read_whole() {
    let text = PROSE.repeat(20) + &"日本語".repeat(9000) + "\nend";
    let rows = tiny("score - --by token --format json").feed(format!("{text}\n")).records();
    let ids = load(fixture("checkpoints/plain"), Precision::Sixteen).info().tokenizer.encode(&text).unwrap();
    assert!(rows.iter().map(|row| row["token_id"].as_u64().unwrap() as u32).eq(ids));
}

#[test]
fn lines_and_records_are_scored_as_texts_of_their_own() {
    let alone = ["the end", "=1+1"].map(|text| {
        tiny("score --format json --text").arg(text).run().records().remove(0)["logprob"].clone()
    });
    let lines = tiny("score - --each-line --format json").feed("the end\r\n\r\n=1+1\r\n").records();
    assert_eq!([&lines[0]["logprob"], &lines[1]["logprob"]], alone.each_ref());

    let outcome = tiny("score - --column sentence --format csv")
        .feed("id;Sentence;kind\na;the end;x\nb;=1+1;y\nc;\"open;z\n");
    outcome.fails(1, "line 4");
    let rows: Vec<_> = outcome.stdout.lines().collect();
    assert_eq!(
        rows[0],
        r#""index","id","tokens","logprob","surprisal","perplexity","text","error","input.kind""#
    );
    assert!(rows[2].contains(&alone[1].to_string()) && rows[2].ends_with(r#""'=1+1","","y""#), "{rows:?}");
}
