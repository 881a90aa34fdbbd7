//! `generate serve`, over real connections.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Child;

use serde_json::{Value, json};

use crate::harness::*;

struct Server {
    child: Child,
    address: String,
}

impl Server {
    fn start(flags: &str) -> Self {
        let mut child = tiny(&format!("serve --port 0 {flags}")).spawn();
        let line = BufReader::new(child.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        Self { address: line.split_once("http://").unwrap().1.into(), child }
    }

    /// HTTP/1.0, so that a reply is not chunked and ends with the connection.
    fn send(&self, path: &str, headers: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        let method = if body.is_empty() { "GET" } else { "POST" };
        let host =
            if headers.contains("host:") { String::new() } else { format!("host: {}\r\n", self.address) };
        stream
            .write_all(
                format!(
                    "{method} {path} HTTP/1.0\r\n{host}{headers}content-length: {}\r\n\r\n{body}",
                    body.len()
                )
                .as_bytes(),
            )
            .ok();
        stream
    }

    fn post(&self, body: &Value) -> TcpStream {
        self.send("/v1/completions", "", &body.to_string())
    }

    fn complete(&self, body: Value) -> Value {
        let (status, body) = reply(self.post(&body));
        assert_eq!(status, 200, "{body}");
        body.parse().unwrap()
    }

    /// Starts a long stream of 256 samples, and reads only its status.
    fn occupy(&self) -> TcpStream {
        let mut stream = self.post(
            &json!({"prompt": "the", "n": 256, "max_tokens": 4096, "min_new_tokens": 4096, "stream": true}),
        );
        let mut status = [0; 12];
        stream.read_exact(&mut status).unwrap();
        assert!(status.ends_with(b"200"));
        stream
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

fn reply(mut stream: TcpStream) -> (u16, String) {
    let mut text = String::new();
    stream.read_to_string(&mut text).ok();
    (text[9..12].parse().unwrap(), text.split_once("\r\n\r\n").unwrap().1.into())
}

#[test]
fn a_seeded_request_gives_the_commands_text_alone_or_among_others() {
    let server = Server::start("");
    let body = |seed: u64| json!({"model": "any", "prompt": "the ", "seed": seed, "temperature": 0.8, "top_k": 50, "max_tokens": 40, "logprobs": 1});
    let streams: Vec<_> = (0..32).map(|seed| server.post(&body(seed))).collect();
    for (stream, seed) in streams.into_iter().zip(0..) {
        let choice = reply(stream).1.parse::<Value>().unwrap()["choices"][0].take();
        let record =
            tiny(&format!("--seed {seed} --temperature 0.8 --top-k 50 -n 40 --logprobs --format json"))
                .prompt("the ")
                .run()
                .records()
                .remove(0);
        assert_eq!(
            [&choice["text"], &choice["logprobs"]["token_logprobs"]],
            [&record["text"], &record["logprobs"]]
        );
    }
}

#[test]
fn a_stream_joins_to_the_plain_reply() {
    let server = Server::start("");
    let mut body = json!({"prompt": ["the", [1, 2, 3]], "n": 2, "seed": -5, "echo": true, "stop": "e", "max_tokens": 20});
    let plain = server.complete(body.clone());
    (body["stream"], body["stream_options"]) = (json!(true), json!({"include_usage": true}));
    let events = reply(server.post(&body)).1;
    let mut chunks = json_lines(
        &events.strip_suffix("data: [DONE]\n\n").unwrap().replace("\n\n", "\n").replace("data: {", "{"),
    );
    assert_eq!(chunks.pop().unwrap()["usage"], plain["usage"]);
    assert_eq!(plain["usage"]["prompt_tokens"], 5);
    for index in 0..4 {
        let parts: Vec<_> = chunks
            .iter()
            .map(|chunk| &chunk["choices"][0])
            .filter(|choice| choice["index"] == index)
            .collect();
        assert_eq!(
            parts.iter().map(|part| part["text"].as_str().unwrap()).collect::<String>(),
            plain["choices"][index]["text"]
        );
        assert_eq!(parts.last().unwrap()["finish_reason"], plain["choices"][index]["finish_reason"]);
    }
}

#[test]
fn an_echo_scores_the_prompt_as_it_was_given() {
    let choice = Server::start("")
        .complete(json!({"prompt": "é the ", "echo": true, "logprobs": 2, "max_tokens": 0}))["choices"][0]
        .take();
    let scores = tiny("score --by token --format json --text").arg("é the ").run().records();
    assert_eq!(
        choice["logprobs"]["token_logprobs"],
        scores.iter().map(|score| score["logprob"].clone()).collect::<Value>()
    );
    assert_eq!(choice["logprobs"]["tokens"], json!(["bytes:\\xc3", "bytes:\\xa9", " the", " "]));
    assert_eq!(
        [&choice["text"], &choice["logprobs"]["text_offset"]],
        [&json!("é the "), &json!([0, 1, 1, 5])]
    );
}

#[test]
fn a_bad_or_unsupported_parameter_is_refused_by_name() {
    let server = Server::start("");
    let cases = [
        ("suffix", json!("x")),
        ("best_of", json!(3)),
        ("tools", json!([])),
        ("num_beams", json!(2)),
        ("temperature", json!(-1)),
        ("top_p", json!("high")),
        ("max_tokens", json!(5000)),
        ("n", json!(0)),
        ("logprobs", json!(21)),
        ("logit_bias", json!({"9999": 1})),
        ("regex", json!("(")),
        ("stop", json!(vec!["word"; 20_000])),
        ("prompt", json!([])),
        ("prompt", json!(vec![1; 33])),
        ("prompt", json!(vec!["a"; 257])),
    ];
    for (name, value) in cases {
        let (status, body) = reply(server.post(&json!({name: value})));
        assert_eq!(
            (status, &body.parse::<Value>().unwrap()["error"]["param"]),
            (400, &json!(name)),
            "{body}"
        );
    }
    for (path, body, status) in [
        ("/v1/completions", "{".into(), 400),
        ("/v1/completions", " ".repeat((4 << 20) + 1), 413),
        ("/v1/chat/completions", "{}".into(), 404),
    ] {
        let answer = reply(server.send(path, "", &body));
        assert!(answer.0 == status && answer.1.starts_with(r#"{"error":{"message""#), "{answer:?}");
    }
}

#[test]
fn other_sites_and_missing_keys_are_kept_out() {
    let open = Server::start("--allow-host box.test");
    let status = |server: &Server, path, headers: &str| reply(server.send(path, headers, "")).0;
    let cases = [
        ("origin: http://other.test\r\n", 403),
        ("origin: null\r\n", 403),
        ("host: other.test\r\n", 403),
        ("host: box.test:1\r\n", 200),
        ("host: localhost:1\r\norigin: http://localhost:1\r\n", 200),
    ];
    cases.into_iter().for_each(|(headers, expected)| {
        assert_eq!(status(&open, "/v1/models", headers), expected, "{headers}")
    });

    let locked = Server::start("--api-key sesame");
    let cases =
        [("", 401), ("authorization: Bearer sesam\r\n", 401), ("authorization: Bearer sesame\r\n", 200)];
    cases.into_iter().for_each(|(headers, expected)| {
        assert_eq!(status(&locked, "/v1/models", headers), expected, "{headers}")
    });
    assert_eq!(
        [
            status(&locked, "/health", ""),
            reply(locked.send("/explain", "", "{}")).0,
            reply(locked.post(&json!({}))).0
        ],
        [200, 401, 401]
    );
    tiny("serve --port 0 --host 0.0.0.0").run().fails(2, "--api-key");
}

#[test]
fn a_full_queue_answers_429_until_its_clients_go_away() {
    let server = Server::start("");
    let clients = [(); 4].map(|()| server.occupy());
    assert_eq!(reply(server.post(&json!({}))).0, 429);
    drop(clients);
    wait_until(|| reply(server.post(&json!({}))).0 == 200);
}

#[test]
fn a_client_that_does_not_read_holds_up_nobody() {
    let server = Server::start("--batch-size 300");
    let _idle = server.occupy();
    assert_eq!(
        server.complete(json!({"max_tokens": 300, "min_new_tokens": 300}))["usage"]["completion_tokens"],
        300
    );
}

#[test]
#[cfg(unix)]
fn sigterm_lets_a_running_request_finish_and_no_prompt_is_logged() {
    let mut server = Server::start("");
    let mut stream = server.post(
        &json!({"prompt": "private", "n": 8, "max_tokens": 4096, "min_new_tokens": 4096, "stream": true}),
    );
    stream.read_exact(&mut [0]).unwrap();
    signal(&server.child, "TERM");
    let [mut rest, mut log] = [String::new(), String::new()];
    stream.read_to_string(&mut rest).unwrap();
    assert_eq!(rest.matches(r#""finish_reason":"length""#).count(), 8);
    server.child.stderr.take().unwrap().read_to_string(&mut log).unwrap();
    assert_eq!((server.child.wait().unwrap().code(), log.as_str()), (Some(0), ""));
}
