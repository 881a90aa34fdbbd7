//! The loop's handling of text: characters, stops, the window, healing, bans and constraints.

use next_token::{Error, FinishReason, Limits, Precision, Prompt, Request, Settings};
use serde_json::{Value, json};

use crate::harness::*;

/// The streamed pieces of a text in which GPT-2 is made to say `ids`, each once, in order.
fn forced(ids: &[u32], extra: Value) -> Vec<String> {
    let logit_bias = ids.iter().zip(0..).map(|(&id, place)| (id, 1000.0 - 200.0 * place as f32)).collect();
    let settings =
        Settings { logit_bias, max_new_tokens: ids.len(), presence_penalty: 1e4, ..settings(extra) };
    gpt2().generate("Hello", &settings).unwrap().map(|token| token.unwrap().text).collect()
}

#[test]
fn characters_are_streamed_whole() {
    assert_eq!(forced(&[8582, 99, 222], json!({})), ["", "", "🦀"]);
    assert_eq!(forced(&[447, 250], json!({})), ["", "“"]);
    assert_eq!(forced(&[30325, 222], json!({})), [" ", "😀"]);
    assert_eq!(forced(&[8582], json!({})), ["\u{fffd}"]);
    assert_eq!(forced(&[4210], json!({})), ["\u{fffd}"]);
    assert_eq!(forced(&[8582, 50256], json!({})), ["", "\u{fffd}"]);
}

#[test]
fn no_part_of_a_stop_string_is_streamed() {
    let ids = |text| gpt2().info().tokenizer.encode(text).unwrap();
    assert_eq!(forced(&ids(" together we"), json!({"stop": "get"})), [" to"]);
    assert_eq!(forced(&ids(" river bank"), json!({"stop": "er ba"})), [" riv", ""]);
    assert_eq!(forced(&ids(" river<|endoftext|>"), json!({"stop": "er ba"})), [" riv", "er"]);
}

#[test]
fn the_tokenizer_keeps_spaces_and_knows_end_of_text() {
    let model = &mut gpt2();
    let tokenizer = &model.info().tokenizer;
    let every_byte: String = ('\0'..='\u{7ff}').chain("€🦀".chars()).collect();
    for text in ["wait , what .", &every_byte] {
        assert_eq!(tokenizer.decode(&tokenizer.encode(text).unwrap()), text);
    }
    assert_eq!(tokenizer.encode("One.<|endoftext|>Two").unwrap(), [3198, 13, 50256, 7571]);
    assert_eq!(
        complete(model, "One.<|endoftext|>Two", json!({"temperature": 0, "max_new_tokens": 3}))
            .token_ids
            .len(),
        3
    );
    assert_eq!(
        Request::new(model.info(), Prompt::Text(""), &Settings::default()).unwrap().prompt_ids(),
        [50256]
    );
}

#[test]
fn a_text_ends_for_the_reason_that_it_reports() {
    let model = &mut load(fixture("checkpoints/plain"), Precision::Sixteen);
    let mut end = |json| {
        let completion = complete(model, "the", json);
        (completion.finish_reason, completion.token_ids.len())
    };
    assert_eq!(end(json!({"logit_bias": {"279": 100}})), (FinishReason::Eos, 1));
    assert_eq!(end(json!({"logit_bias": {"279": 100}, "min_new_tokens": 4})), (FinishReason::Eos, 5));
    assert_eq!(end(json!({"logit_bias": {"7": 100}, "stop_token_ids": [7]})), (FinishReason::Stop, 1));
    assert_eq!(end(json!({"logit_bias": {"7": 100}, "stop": "((("})), (FinishReason::Stop, 3));
    assert_eq!(end(json!({"logit_bias": {"7": 100}, "max_new_tokens": 6})), (FinishReason::Length, 6));
    assert_eq!(end(json!({"max_new_tokens": 0})), (FinishReason::Length, 0));
}

#[test]
fn prompts_up_to_the_window_work_and_generation_goes_on_past_it() {
    let model = &mut gpt2();
    let ids = model.info().tokenizer.encode(PROSE).unwrap();
    let mut run = |ids: &[u32], count: usize, truncate: bool| {
        let settings = settings(
            json!({"temperature": 0, "max_new_tokens": count, "min_new_tokens": count, "truncate_prompt": truncate}),
        );
        let request = Request::new(model.info(), Prompt::Ids(ids), &settings)?;
        model.run(request)?.finish()
    };
    assert!(!run(&ids[..1023], 2, false).unwrap().window_slid);
    let full = run(&ids[1..1025], 2, false).unwrap();
    assert!(full.window_slid);
    assert_eq!(run(&ids[..1025], 2, true).unwrap().token_ids, full.token_ids);
    let error = run(&ids[..1025], 2, false).unwrap_err().to_string();
    assert!(["1025", "1024", "--truncate-prompt"].iter().all(|part| error.contains(part)), "{error}");

    // The 25th new token overflows the window, and the rest follow from its last half alone.
    let long = run(&ids[..1000], 100, false).unwrap().token_ids;
    assert_eq!(run(&[&ids[513..1000], &long[..25]].concat(), 75, false).unwrap().token_ids, long[25..]);
}

#[test]
fn a_final_space_is_healed_unless_that_is_turned_off() {
    let model = &mut gpt2();
    for seed in 0..10 {
        let healed = complete(
            model,
            "My favourite city is ",
            json!({"seed": seed, "max_new_tokens": 3, "top_p": 0.9}),
        );
        assert!(healed.text.starts_with(|letter: char| !letter.is_whitespace()), "{healed:?}");
        assert_eq!((healed.healed.as_str(), healed.prompt_tokens), (" ", 4));
        assert_eq!(model.info().tokenizer.decode(&healed.token_ids), format!(" {}", healed.text));
    }
    let off = complete(model, "My favourite city is ", json!({"token_healing": "off", "max_new_tokens": 1}));
    assert_eq!((off.healed.as_str(), off.prompt_tokens), ("", 5));
    let last = complete(
        model,
        "The capital of France is Par",
        json!({"token_healing": "last", "temperature": 0, "max_new_tokens": 1}),
    );
    assert_eq!((last.healed.as_str(), last.text.as_str()), (" Par", "is"));
}

#[test]
fn banned_words_and_phrases_do_not_appear() {
    let model = &mut gpt2();
    let mut greedy =
        |ban: Value| complete(model, PARIS, json!({"temperature": 0, "max_new_tokens": 2, "ban": ban})).text;
    assert!(greedy(json!(["getting"])).starts_with(" not"));
    let text = greedy(json!(["getting worse"]));
    assert!(text.starts_with(" getting ") && !text.contains("worse"), "{text}");
}

#[test]
fn banning_every_token_is_an_error() {
    let model = &mut load(fixture("checkpoints/plain"), Precision::Sixteen);
    let settings = settings(json!({"no_repeat_ngram_size": 1, "max_new_tokens": 300, "min_new_tokens": 300}));
    assert!(matches!(model.generate("the", &settings).unwrap().finish(), Err(Error::NoTokenLeft)));
}

#[test]
fn a_thousand_constrained_texts_are_valid_or_marked_as_cut_short() {
    let schema = json!({
        "type": "object", "required": ["name", "age", "tags"], "additionalProperties": false,
        "properties": {
            "name": {"type": "string", "maxLength": 12},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "tags": {"type": "array", "maxItems": 2, "items": {"enum": ["a/b", "é", null]}},
        },
    });
    let (validator, pattern) =
        (jsonschema::validator_for(&schema).unwrap(), r"[0-9]{1,2}/[0-9]{2}( [a-zé]{1,8})?");
    let regex = regex::Regex::new(&format!("^{pattern}$")).unwrap();
    let choices = ["yes", "yes, but", "\"no\"\n", "🦀"];
    type Check<'a> = &'a dyn Fn(&str) -> bool;
    let kinds: [(Value, Check<'_>); 3] = [
        (json!({"json_schema": schema}), &|text| {
            serde_json::from_str(text).is_ok_and(|value| validator.is_valid(&value))
        }),
        (json!({"regex": pattern}), &|text| regex.is_match(text)),
        (json!({"choice": choices}), &|text| choices.contains(&text)),
    ];
    for (constraint, is_valid) in kinds {
        let settings = Settings { num_samples: 167, max_new_tokens: 64, ..settings(constraint) };
        let work = ["Answer:", "Answer: "].map(|prompt| (Prompt::Text(prompt), settings.clone()));
        let mut completions = complete_all(&mut gpt2(), Limits::default(), &work);
        completions.retain(|completion| completion.finish_reason != FinishReason::Length);
        assert!(completions.len() > 250, "only {} finished: {settings:?}", completions.len());
        completions.iter().for_each(|completion| assert!(is_valid(&completion.text), "{completion:?}"));
    }
}
