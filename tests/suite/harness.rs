//! Ways to run the library and the binary.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard};

use next_token::{
    Completion, Engine, Event, Job, Limits, LoadOptions, Model, Precision, Prompt, Request, Settings,
};
use serde_json::Value;

pub const PARIS: &str = "The weather in Paris is";
pub const PROSE: &str = include_str!("../fixtures/prose.txt");
pub const PACKS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/packs");

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn fixture_json<T: serde::de::DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&std::fs::read(fixture(name)).unwrap()).unwrap()
}

/// A scratch copy of one of the tiny checkpoints.
pub fn copy_of(checkpoint: &str) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in fixture("checkpoints").join(checkpoint).read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    copy
}

pub fn options(model: impl AsRef<Path>, precision: Precision) -> LoadOptions {
    let pack_folder = (!model.as_ref().is_dir()).then(|| PACKS.into());
    LoadOptions {
        source: model.as_ref().to_str().unwrap().into(),
        precision,
        pack_folder,
        device: next_token::Device::Cpu,
        threads: None,
    }
}

pub fn load(model: impl AsRef<Path>, precision: Precision) -> Model {
    Model::load_with(&options(model, precision)).unwrap()
}

/// The real GPT-2, loaded once.
pub fn gpt2() -> MutexGuard<'static, Model> {
    static MODEL: LazyLock<Mutex<Model>> = LazyLock::new(|| Mutex::new(load("gpt2", Precision::Sixteen)));
    MODEL.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

pub fn settings(json: Value) -> Settings {
    Settings::default().overridden(json.as_object().unwrap()).unwrap()
}

pub fn complete(model: &mut Model, prompt: &str, json: Value) -> Completion {
    model.generate(prompt, &settings(json)).unwrap().finish().unwrap()
}

/// Every sample of every prompt, run together.
pub fn complete_all(model: &mut Model, limits: Limits, work: &[(Prompt<'_>, Settings)]) -> Vec<Completion> {
    let info = model.info().clone();
    let jobs = work.iter().map(|(prompt, settings)| {
        Ok(Job::new((), Request::new(&info, *prompt, settings), settings.seed.unwrap_or(0)))
    });
    let events = Engine::new(model, limits).in_order(jobs).map(|update| update.unwrap().event);
    events
        .filter_map(|event| if let Event::Done(done) = event { Some(done.unwrap()) } else { None })
        .collect()
}

/// The binary, with the words of `flags` as its arguments.
pub struct Generate(pub Command);

pub fn generate(flags: &str) -> Generate {
    let mut command = Command::new(env!("CARGO_BIN_EXE_generate"));
    command.args(flags.split_whitespace()).env("NEXT_TOKEN_CACHE", PACKS);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Generate(command)
}

/// The binary on a tiny made-up model.
pub fn tiny(flags: &str) -> Generate {
    let (subcommand, flags) =
        flags.split_at(if flags.starts_with('-') { 0 } else { flags.find(' ').unwrap_or(0) });
    let mut command = generate(subcommand).arg("--model").arg(fixture("checkpoints/plain"));
    command.0.args(flags.split_whitespace());
    command
}

impl Generate {
    pub fn arg(mut self, argument: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.arg(argument);
        self
    }

    pub fn prompt(self, prompt: &str) -> Self {
        self.arg("--prompt").arg(prompt)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn within(mut self, folder: impl AsRef<Path>) -> Self {
        self.0.current_dir(folder);
        self
    }

    pub fn spawn(mut self) -> Child {
        self.0.spawn().unwrap()
    }

    pub fn run(self) -> Outcome {
        self.feed("")
    }

    pub fn feed(self, input: impl AsRef<[u8]>) -> Outcome {
        let mut child = self.spawn();
        child.stdin.take().unwrap().write_all(input.as_ref()).ok();
        Outcome::of(child)
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    pub fn text(self) -> String {
        assert_eq!(self.status, Some(0), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn records(self) -> Vec<Value> {
        json_lines(&self.text())
    }

    #[track_caller]
    pub fn fails(&self, status: i32, message: &str) {
        assert!(
            self.status == Some(status) && self.stderr.contains(message),
            "expected {status} and {message:?}: {self:?}"
        );
    }
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn signal(child: &Child, name: &str) {
    assert!(
        Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]).status().unwrap().success()
    );
}

/// Polls until `ready`, for a minute at most.
#[track_caller]
pub fn wait_until(mut ready: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !ready() {
        assert!(start.elapsed().as_secs() < 60, "gave up waiting");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}
