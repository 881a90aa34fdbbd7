//! Downloads from a local mock of the hub that misbehaves on request.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use sha2::Digest;

use crate::harness::*;

const WEIGHTS: &str = "model.safetensors";

/// What happens to a request for the weights.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Status(u16),
    /// The size and hash are announced, and then the transfer gets this status.
    LateStatus(u16),
    CutOff,
    CutOffAndIgnoresRanges,
    WrongBody,
    Silence,
    Stall,
    HashIsAPath,
    RedirectTo(u16),
}

#[derive(Default)]
struct Script {
    fault: Option<Fault>,
    /// Each request's head, in lower case.
    requests: Vec<String>,
}

struct Hub {
    port: u16,
    script: Arc<Mutex<Script>>,
    home: tempfile::TempDir,
}

impl Hub {
    fn start(checkpoint: &'static str, fault: Option<Fault>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, script) = (
            listener.local_addr().unwrap().port(),
            Arc::new(Mutex::new(Script { fault, requests: Vec::new() })),
        );
        let shared = script.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let script = shared.clone();
                std::thread::spawn(move || answer(stream, checkpoint, &script));
            }
        });
        Self { port, script, home: tempfile::tempdir().unwrap() }
    }

    fn command(&self) -> Generate {
        let command = generate("--prompt the --seed 1 --model someone/tiny")
            .env("HF_ENDPOINT", format!("http://127.0.0.1:{}", self.port));
        let command = command
            .env("HF_HUB_CACHE", self.home.path())
            .env("NEXT_TOKEN_CACHE", self.home.path().join("packs"));
        command.env("HF_TOKEN", "secret").env("HF_HUB_DOWNLOAD_TIMEOUT", "60").env("HF_HUB_OFFLINE", "0")
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.script.lock().unwrap().requests)
    }
}

fn answer(stream: TcpStream, checkpoint: &str, script: &Mutex<Script>) -> std::io::Result<()> {
    let lines: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let request = lines.join("\n").to_lowercase();
    script.lock().unwrap().requests.push(request.clone());
    let (is_get, name) = (
        request.starts_with("get"),
        request.split(' ').nth(1).unwrap_or_default().rsplit('/').next().unwrap(),
    );
    let fault = script.lock().unwrap().fault.filter(|_| name == WEIGHTS);
    let reply = |status: u16, headers: String, length: usize, body: &[u8]| {
        let commit = "c".repeat(40);
        write!(
            &stream,
            "HTTP/1.1 {status} X\r\nconnection: close\r\nx-repo-commit: {commit}\r\ncontent-length: {length}\r\n{headers}\r\n"
        )?;
        (&stream).write_all(if is_get { body } else { &[] })
    };
    let Ok(file) = std::fs::read(fixture("checkpoints").join(checkpoint).join(name)) else {
        return reply(404, String::new(), 0, &[]);
    };
    let hash = match name.ends_with(".json") {
        true => hex::encode(
            sha1::Sha1::new_with_prefix(format!("blob {}\0", file.len())).chain_update(&file).finalize(),
        ),
        false => hex::encode(sha2::Sha256::digest(&file)),
    };
    let start =
        request.split_once("range: bytes=").and_then(|(_, range)| range.split('-').next()?.parse().ok());
    let start = start.filter(|_| fault != Some(Fault::CutOffAndIgnoresRanges));
    let (status, body, etag) = (
        if start.is_some() { 206 } else { 200 },
        &file[start.unwrap_or(0)..],
        format!("etag: \"{hash}\"\r\n"),
    );
    let until_the_client_leaves = || (&stream).read_to_end(&mut Vec::new()).map(drop);
    match fault {
        Some(Fault::Status(status)) => reply(status, String::new(), 0, &[]),
        Some(Fault::LateStatus(status)) if is_get => reply(status, String::new(), 4, b"oops"),
        Some(Fault::CutOff | Fault::CutOffAndIgnoresRanges) => {
            reply(status, etag, body.len(), &body[..body.len().min(3000)])
        }
        Some(Fault::WrongBody) => reply(status, etag, body.len(), &vec![b'x'; body.len()]),
        Some(Fault::Silence) => until_the_client_leaves(),
        Some(Fault::Stall) => reply(status, etag, body.len(), &[]).and_then(|()| until_the_client_leaves()),
        Some(Fault::HashIsAPath) => reply(status, "etag: \"../../escaped\"\r\n".into(), body.len(), body),
        Some(Fault::RedirectTo(port)) => {
            let size = file.len();
            reply(
                302,
                format!(
                    "location: http://127.0.0.1:{port}/{name}\r\nx-linked-etag: {hash}\r\nx-linked-size: {size}\r\n"
                ),
                0,
                &[],
            )
        }
        _ => reply(status, etag, body.len(), body),
    }
}

fn expected() -> String {
    tiny("--prompt the --seed 1").run().text()
}

#[test]
fn a_model_is_fetched_once_and_then_needs_no_network() {
    for checkpoint in ["plain", "shards", "pickle-zip", "vocab-and-merges"] {
        let hub = Hub::start(checkpoint, None);
        hub.command().arg("--offline").run().fails(1, "not in the cache");
        hub.command().env("HF_HUB_OFFLINE", "1").run().fails(1, "not in the cache");
        assert_eq!(hub.take_requests().len(), 0);
        assert_eq!(hub.command().run().text(), expected());
        assert!(
            hub.home
                .path()
                .join("models--someone--tiny/snapshots")
                .join("c".repeat(40))
                .join("config.json")
                .exists()
        );
        hub.take_requests();
        assert_eq!((hub.command().run().text(), hub.take_requests().len()), (expected(), 0));
    }
}

#[test]
fn a_cut_off_download_resumes() {
    let hub = Hub::start("plain", Some(Fault::CutOff));
    assert_eq!(hub.command().run().text(), expected());
    assert!(hub.take_requests().iter().any(|request| request.contains("range: bytes=3000-")));
}

#[test]
fn each_fault_has_its_own_message_and_the_next_run_succeeds() {
    let faults = [
        (Fault::Status(401), "HF_TOKEN (401"),
        (Fault::Status(403), "terms"),
        (Fault::Status(404), "no model.safetensors"),
        (Fault::Status(429), "too many requests"),
        (Fault::Status(503), "having trouble"),
        (Fault::LateStatus(500), "having trouble"),
        (Fault::CutOffAndIgnoresRanges, "connection broke"),
        (Fault::WrongBody, "checksum"),
        (Fault::Silence, "silent"),
        (Fault::Stall, "silent"),
        (Fault::HashIsAPath, "did not answer as the hub does"),
    ];
    std::thread::scope(|scope| {
        for (fault, message) in faults {
            scope.spawn(move || {
                let hub = Hub::start("plain", Some(fault));
                hub.command()
                    .env("HF_HUB_DOWNLOAD_TIMEOUT", if message == "silent" { "2" } else { "60" })
                    .run()
                    .fails(1, message);
                hub.script.lock().unwrap().fault = None;
                assert_eq!(hub.command().run().text(), expected());
            });
        }
    });
}

#[test]
fn the_token_goes_only_to_the_hub() {
    let storage = Hub::start("plain", None);
    let hub = Hub::start("plain", Some(Fault::RedirectTo(storage.port)));
    assert_eq!(hub.command().run().text(), expected());
    assert!(hub.take_requests().iter().all(|request| request.contains("bearer secret")));
    let elsewhere = storage.take_requests();
    assert!(!elsewhere.is_empty() && elsewhere.iter().all(|request| !request.contains("secret")));
}

#[test]
fn a_missing_model_and_a_missing_network_are_told_apart() {
    let hub = Hub::start("no-such-checkpoint", None);
    hub.command().run().fails(1, "no such model or revision (404)");
    // Nothing can listen on port 0, whereas a port that was just freed may go to another test's hub.
    hub.command().env("HF_ENDPOINT", "http://127.0.0.1:0").run().fails(1, "cannot reach");
    generate("--prompt the --model ./nowhere").run().fails(1, "no such folder");
}
