//! Runs each `console` example in the docs. With `UPDATE_DOCS` set, rewrites their output instead.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::harness::*;

fn run(line: &str) -> String {
    let binaries = Path::new(env!("CARGO_BIN_EXE_generate")).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
    let mut shell = Command::new("sh");
    shell.args(["-c", line]).env("PATH", path).env("NEXT_TOKEN_CACHE", PACKS);
    Outcome::of(shell.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()).text()
}

fn with_fresh_output(page: &str) -> String {
    let (mut fresh, mut in_example) = (String::new(), false);
    for line in page.lines() {
        match line.strip_prefix("$ ").filter(|_| in_example) {
            Some(command) => fresh += &format!("{line}\n{}", run(command)),
            None if in_example && line != "```" => {}
            None => {
                in_example = line == "```console";
                fresh += &format!("{line}\n");
            }
        }
    }
    fresh
}

#[test]
#[cfg(unix)]
fn examples_print_what_the_docs_show_and_links_lead_somewhere() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = root
        .join("docs")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain([root.join("README.md")]);
    for path in pages.filter(|path| path.extension().is_some_and(|ending| ending == "md")) {
        let page = std::fs::read_to_string(&path).unwrap();
        match with_fresh_output(&page) {
            fresh if std::env::var_os("UPDATE_DOCS").is_some() => std::fs::write(&path, fresh).unwrap(),
            fresh => assert_eq!(page, fresh, "{}", path.display()),
        }
        let links = page.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next());
        for link in links.filter(|link| !link.is_empty() && !link.starts_with("https://")) {
            assert!(path.with_file_name(link).exists(), "{} links to {link}", path.display());
        }
    }
}
