//! Files as people save them give the same records as a clean one, or a message with the cause.

use next_token::records::{Input, InputOptions, InputRecord, LARGEST_RECORD};
use serde_json::{Value, json};

fn read_with(
    name: &str,
    content: impl AsRef<[u8]>,
    options: &InputOptions,
) -> Result<Vec<InputRecord>, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), content).unwrap();
    let records = Input::open(&folder.path().join(name), options)
        .and_then(|input| input.survey().and_then(|_| input.records()?.collect()));
    records.map_err(|error| error.to_string())
}

fn read(name: &str, content: impl AsRef<[u8]>) -> Result<Vec<InputRecord>, String> {
    read_with(name, content, &InputOptions::default())
}

/// Each record's prompt, or its error.
fn prompts(name: &str, content: impl AsRef<[u8]>) -> Vec<String> {
    read(name, content)
        .unwrap()
        .into_iter()
        .map(|record| record.prompt.unwrap_or_else(|error| error))
        .collect()
}

/// The same text as Linux, Windows and old Mac programs save it.
fn savings(text: &str) -> Vec<Vec<u8>> {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    let texts =
        [text, text.trim_end_matches('\n'), &format!("\n{text}\n\n"), &windows, &text.replace('\n', "\r")];
    texts.map(Vec::from).into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]).collect()
}

#[test]
fn every_format_however_saved_gives_the_same_records() {
    let [first, second] = [
        json!({"id": "a", "prompt": "Café, \"hi\"; ", "topic": "text"}),
        json!({"id": "b", "prompt": "two\nlines", "topic": "x"}),
    ];
    let array = json!([first, second]);
    let table = |header: &str, gap: &str| {
        format!("{header}\na{gap}\"Café, \"\"hi\"\"; \"{gap}text\n{gap}{gap}\n\nb{gap}\"two\nlines\"{gap}x\n")
    };
    let files = [
        ("p.jsonl", format!("{first}\n\n{second}\n")),
        ("p.json", format!("{first}\n{second}\n")),
        ("p.json", format!("{array}\n")),
        ("p.json", format!("{array:#}\n")),
        ("p.jsonl", format!("{first:#}\n{second:#}\n")),
        ("no-extension", format!("{first}\n{second}\n").replace("prompt", "Text")),
        ("no-extension", format!("{array:#}\n")),
        ("p.csv", table("id,prompt,topic", ",")),
        ("P.CSV", table("ID , Prompt , topic", ",")),
        ("p.csv", table("id,text,topic,,", ",")),
        ("p.csv", table("id;prompt;topic", ";")),
        ("p.csv", table("sep=;\nid;prompt;topic", ";")),
        ("p.csv", table("Prompts, by topic\n\nid,prompt,topic", ",")),
        ("p.csv", table("Prompt;;\n;;\n\"id\";\"prompt\";\"topic\"", ";")),
        ("p.csv", table("id\tprompt\ttopic", "\t")),
        ("p.tsv", table("My study\nid\ttext\ttopic", "\t")),
    ];
    for (name, text) in files {
        for content in savings(&text) {
            let as_json = |record: InputRecord| json!({"id": record.id, "prompt": record.prompt.unwrap(), "topic": record.fields["topic"]});
            assert_eq!(
                read(name, content).unwrap().into_iter().map(as_json).collect::<Value>(),
                array,
                "{name}: {text:?}"
            );
        }
    }
}

#[test]
fn lines_of_text_are_never_trimmed() {
    for content in savings("{not json} \n \n  \"two\", or 2\n") {
        assert_eq!(prompts("p.txt", content), ["{not json} ", "  \"two\", or 2"]);
    }
    assert_eq!(prompts("p.csv", "").len() + prompts("p.json", "[]").len() + prompts("p.txt", "\n").len(), 0);
}

#[test]
fn the_only_column_or_the_named_one_holds_the_prompts() {
    assert_eq!(prompts("p.csv", "sentence\nWell, then; so\n\"a, b\"\n"), ["Well, then; so", "a, b"]);
    assert_eq!(prompts("p.csv", "id;sentence\n1;Well, then\n"), ["Well, then"]);
    assert_eq!(prompts("p.json", r#"[{"id": 1, "question": "Why"}, "How"]"#), ["Why", "How"]);
    assert_eq!(prompts("p.csv", "id, prompt\n1, typed by hand\n"), ["typed by hand"]);
    assert_eq!(prompts("p.csv", "text,prompt\nno,yes\n"), ["yes"]);
    let options = InputOptions { column: Some("first half".into()), input_format: None };
    assert_eq!(
        read_with("p.csv", "prompt,First Half\nno,yes\n", &options).unwrap()[0].prompt,
        Ok("yes".into())
    );
}

#[test]
fn a_value_that_looks_like_a_column_name_is_not_the_header() {
    assert_eq!(prompts("p.csv", "id,text,type\n1,a,story\n2,b,prompt\n3,c,story\n"), ["a", "b", "c"]);
    assert_eq!(prompts("p.csv", "text\nCall, text, or write\nz\n"), ["Call, text, or write", "z"]);
    assert_eq!(prompts("p.csv", "id,prompt\n1,a\n2,Be brief,prompt,kind\n3,z\n").len(), 3);
    assert!(read("p.csv", "question,kind\na,prompt\nc,d\n").unwrap_err().contains("--column"));
    assert_eq!(prompts("p.txt", "{\"a\": 1} is JSON\n"), ["{\"a\": 1} is JSON"]);
    assert_eq!(prompts("p.json", "[\"a\", 5]"), ["a", "line 1 is neither an object nor a string"]);
}

#[test]
fn a_bad_record_names_its_line_and_spoils_no_other() {
    let huge = "x".repeat(LARGEST_RECORD + 1);
    let cases: [(&str, Vec<u8>, &str); 10] = [
        ("p.csv", b"id,prompt\n1,a\n2\n3,z\n".into(), "line 3 ends before the column"),
        (
            "p.json",
            br#"["a", {"id": 12345678901234567890123, "prompt": "b"}, "z"]"#.into(),
            "line 1 has an id with too many digits",
        ),
        ("p.txt", b"a\n\ncaf\xe9\nz\n".into(), "line 3 is not UTF-8"),
        ("p.txt", format!("a\n{huge}\nz\n").into(), "line 2 is larger than the limit"),
        ("p.jsonl", b"\"a\"\n{\"prompt\": \n\"z\"\n".into(), "line 2 is not valid JSON"),
        (
            "p.jsonl",
            b"{\"prompt\":\"a\"}\n{\"topic\":\"x\"}\n\"z\"\n".into(),
            "line 2 has no field named prompt",
        ),
        ("p.json", b"[\"a\",\n{\"prompt\": 5},\n\"z\"]".into(), "line 2 has a prompt that is not a string"),
        ("p.csv", b"id,prompt\n1,a\n\n2,caf\xe9\n3,z\n".into(), "line 4 is not UTF-8"),
        ("p.csv", b"id,prompt\n1,a\n2,Well, then\n3,z\n".into(), "line 3 has more cells than the header"),
        ("p.tsv", b"id\tprompt\n1\ta\n2\t\"Hello,\" she said\n3\tz\n".into(), "line 3 has a quote"),
    ];
    for (name, content, message) in cases {
        let found = prompts(name, content);
        assert!(
            found.len() == 3 && found[0] == "a" && found[1].starts_with(message) && found[2] == "z",
            "{message}: {found:?}"
        );
    }
    assert!(prompts("p.csv", "id,prompt\n1,\"open\n2,b\n3,c\n")[0].contains("up to 4"));
}

#[test]
fn an_ambiguous_or_broken_file_is_refused_with_its_cause() {
    let cases: [(&str, Vec<u8>, &str); 9] = [
        ("p.csv", b"question,answer\na,b\n".into(), "--column"),
        ("p.csv", b"question,kind\na,b\nc,text\n".into(), "--column"),
        ("p.csv", b"prompt,Prompt\na,b\n".into(), "two columns"),
        (
            "p.csv",
            b"The weather in Paris is\nOnce upon a time\n".into(),
            "line 1 (\"The weather in Paris is\") does not look like a header",
        ),
        ("p.csv", format!("prompt\na\n\"{}", "x\n".repeat(LARGEST_RECORD)).into(), "line 3 is larger"),
        ("p.txt", b"id\tprompt\n1\ta\n".into(), "--input-format"),
        ("p.txt", "prompt".encode_utf16().flat_map(u16::to_le_bytes).collect(), "line 1 has a zero byte"),
        ("p.json", b"[\"a\",\n\"b\"".into(), "line 2 ends before the array"),
        ("p.json", b"[\"a\",\n{\"prompt\"\n 5}]".into(), "line 3 is not valid JSON"),
    ];
    for (name, content, message) in cases {
        let error = read(name, content).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}
