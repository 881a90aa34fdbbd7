//! `generate batch --output`: stopped anywhere, it ends with the bytes of an unbroken run.

use std::fs;

use crate::harness::*;

struct Job {
    folder: tempfile::TempDir,
    output: &'static str,
}

impl Job {
    /// Its prompts have quotes and line breaks, one to three samples, and one of them fails.
    fn new(output: &'static str, prompts: usize) -> Self {
        let line = |n: usize| {
            format!(
                "{{\"prompt\": \"é \\\"{n}\\n\", \"num_samples\": {}}}\n",
                if n == 2 { 0 } else { 1 + n % 3 }
            )
        };
        let job = Self { folder: tempfile::tempdir().unwrap(), output };
        job.write("in.jsonl", (0..prompts).map(line).collect::<String>());
        job
    }

    fn command(&self, flags: &str) -> Generate {
        tiny(&format!("batch in.jsonl -n 12 --output {} {flags}", self.output)).within(&self.folder)
    }

    fn finish(&self, flags: &str) -> Vec<u8> {
        self.command(flags).run().fails(1, "error: 1 of");
        self.results()
    }

    fn results(&self) -> Vec<u8> {
        fs::read(self.folder.path().join(self.output)).unwrap_or_default()
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.folder.path().join(name), content).unwrap();
    }
}

#[test]
fn a_file_cut_at_any_byte_is_completed_with_the_seed_that_was_picked() {
    for output in ["out.jsonl", "out.csv", "out.tsv"] {
        let job = Job::new(output, 5);
        let whole = job.finish("");
        let line_ends = (1..=whole.len()).filter(|&end| whole[end - 1] == b'\n');
        for end in (0..whole.len()).step_by(23).chain(line_ends.flat_map(|end| [end - 1, end])) {
            job.write(output, &whole[..end]);
            assert!(job.finish("--batch-size 2 --threads 1 --draft off") == whole, "{output} cut at {end}");
        }
    }
}

#[test]
fn a_run_that_is_killed_again_and_again_loses_and_doubles_nothing() {
    for output in ["out.jsonl", "out.csv"] {
        let (job, whole) = (Job::new(output, 2000), Job::new(output, 2000).finish("--seed 1"));
        let mut interrupted = 0;
        for twelfth in 0..12 {
            let mut child = job.command("--seed 1").spawn();
            wait_until(|| job.results().len() >= whole.len() * twelfth / 12);
            child.kill().unwrap();
            interrupted += usize::from(child.wait().unwrap().code().is_none());
            assert!(whole.starts_with(&job.results()));
        }
        assert!(interrupted > 1 && job.finish("--seed 1") == whole);
    }
}

#[test]
#[cfg(unix)]
fn a_full_disk_leaves_whole_records_and_the_run_resumes() {
    let (job, whole) = (Job::new("out.jsonl", 100), Job::new("out.jsonl", 100).finish("--seed 1"));
    for blocks in [1, 7, 20] {
        let (inner, mut limited) = (job.command("--seed 1").0, std::process::Command::new("sh"));
        limited
            .args(["-c", &format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$@\""), "sh"])
            .arg(inner.get_program())
            .args(inner.get_args());
        let output =
            limited.current_dir(&job.folder).env("NEXT_TOKEN_CACHE", job.folder.path()).output().unwrap();
        assert!(
            output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains("too large"),
            "{output:?}"
        );
        assert!(whole.starts_with(&job.results()) && job.results().last().is_none_or(|&last| last == b'\n'));
    }
    assert!(!job.results().is_empty() && job.finish("--seed 1") == whole);
}

#[test]
fn a_finished_run_exits_0_and_changes_nothing() {
    let job = Job::new("out.jsonl", 2);
    job.command("").run().text();
    let whole = job.results();
    job.command("").run().text();
    assert_eq!(job.results(), whole);
}

#[test]
fn another_run_is_refused_with_what_differs_unless_it_overwrites() {
    let job = Job::new("out.jsonl", 5);
    let whole = job.finish("--seed 1");
    let cases = [
        ("--top-p 0.5", "top_p was 1.0 and is now 0.5"),
        ("--seed 2", "seed was 1"),
        ("--format csv", "format was"),
        ("--precision 8", "precision was 16"),
        ("--seed 1 --shard 0/2", "shard was"),
    ];
    cases.into_iter().for_each(|(flags, message)| job.command(flags).run().fails(1, message));
    generate("batch in.jsonl -n 12 --output out.jsonl --model")
        .arg(fixture("checkpoints/relu"))
        .within(&job.folder)
        .run()
        .fails(1, "the model");
    let (model, with) = (copy_of("plain"), |model| {
        generate("batch in.jsonl -n 12 --output out.jsonl --model").arg(model).within(&job.folder).run()
    });
    with(model.path()).fails(1, "error: 1 of");
    crate::made_up::edit_json(
        &model.path().join("generation_config.json"),
        serde_json::json!({"eos_token_id": 5}),
    );
    with(model.path()).fails(1, "the model");
    job.write("in.jsonl", "\"other\"");
    job.command("").run().fails(1, "the input's content differs");
    assert_eq!(job.results(), whole);
    job.command("--overwrite").run().text();
    assert_eq!(json_lines(str::from_utf8(&job.results()).unwrap()).len(), 1);
}

#[test]
fn the_input_and_other_peoples_files_are_never_overwritten() {
    let job = Job::new("out.jsonl", 5);
    tiny("batch in.jsonl --overwrite --output ./in.jsonl").within(&job.folder).run().fails(1, "is the input");
    let whole = job.finish("");
    let without_second_line: Vec<_> = whole
        .split_inclusive(|&byte| byte == b'\n')
        .enumerate()
        .filter(|(number, _)| *number != 1)
        .map(|(_, line)| line)
        .collect();
    job.write("out.jsonl", without_second_line.concat());
    job.command("").run().fails(1, "was changed after its first 1 records");
    for has_state in [true, false] {
        for content in ["my notes", "my\nnotes\n"] {
            job.write("out.jsonl", content);
            ["", "--overwrite"]
                .into_iter()
                .for_each(|flags| job.command(flags).run().fails(1, "did not write it"));
            assert_eq!(job.results(), content.as_bytes());
        }
        assert_eq!(fs::remove_file(job.folder.path().join("out.jsonl.state")).is_ok(), has_state);
    }
}

#[test]
fn two_runs_cannot_write_one_output() {
    let job = Job::new("out.jsonl", 100_000);
    let mut first = job.command("").spawn();
    wait_until(|| !job.results().is_empty());
    let second = job.command("--overwrite").run();
    first.kill().unwrap();
    first.wait().unwrap();
    second.fails(1, "another run");
}

#[test]
fn a_run_saved_in_format_1_keeps_its_records_and_goes_on() {
    let (job, saved) =
        (Job::new("out.jsonl", 0), |name: &str| fs::read(fixture("format-1").join(name)).unwrap());
    ["in.jsonl", "out.jsonl", "out.jsonl.state"].into_iter().for_each(|name| job.write(name, saved(name)));
    job.command("--top-p 0.9").run().text();
    assert!(job.results().starts_with(&saved("out.jsonl")));
    assert_eq!(json_lines(str::from_utf8(&job.results()).unwrap()).len(), 3);

    job.write("out.jsonl.state", r#"{"format_version": 1000}"#);
    job.command("--top-p 0.9").run().fails(1, "newer release");
}
