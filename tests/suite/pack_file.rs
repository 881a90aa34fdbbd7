//! The file of packed weights is disposable: whatever happens to it, the text is right.

use std::path::{Path, PathBuf};

use crate::harness::*;
use crate::made_up;

fn command(model: &Path, packs: &Path) -> Generate {
    generate("--prompt the --seed 1 --logprobs --format json --model")
        .arg(model)
        .env("NEXT_TOKEN_CACHE", packs)
}

fn only_pack(packs: &Path) -> PathBuf {
    let mut paths: Vec<_> = packs.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|ending| ending == "pack"));
    assert_eq!(paths.len(), 1);
    paths.remove(0)
}

#[test]
fn a_sound_pack_is_reused_and_a_damaged_or_half_written_one_is_rebuilt() {
    let (model, packs) = (copy_of("plain"), tempfile::tempdir().unwrap());
    let run = || command(model.path(), packs.path()).run().text();
    let (expected, path) = (run(), only_pack(packs.path()));
    let (whole, written) = (std::fs::read(&path).unwrap(), path.metadata().unwrap().modified().unwrap());
    assert_eq!((run(), path.metadata().unwrap().modified().unwrap()), (expected.clone(), written));

    let flipped = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
    let damaged = [
        Vec::new(),
        whole[..whole.len() / 2].into(),
        vec![0; whole.len()],
        flipped(3),
        flipped(whole.len() / 2),
        flipped(whole.len() - 56),
    ];
    for content in damaged {
        std::fs::write(&path, &content).unwrap();
        std::fs::write(packs.path().join("unfinished"), content).unwrap();
        assert_eq!(run(), expected);
        assert!(std::fs::read(&path).unwrap() == whole);
    }
}

#[test]
fn new_weights_replace_a_stale_pack() {
    let (model, packs, empty) =
        (copy_of("plain"), tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let before = command(model.path(), packs.path()).run().text();
    made_up::set_first_weight(model.path(), 9.0);
    let after = command(model.path(), packs.path()).run().text();
    assert_ne!(after, before);
    assert_eq!(after, command(model.path(), empty.path()).run().text());
    only_pack(packs.path());
}

#[test]
fn first_runs_at_once_agree() {
    let (model, packs) = (made_up::checkpoint(768, 12, 64), tempfile::tempdir().unwrap());
    let children = [(); 4].map(|()| command(model.path(), packs.path()).spawn());
    let texts = children.map(|child| Outcome::of(child).text());
    let later = command(model.path(), packs.path()).run().text();
    assert!(texts.iter().all(|text| *text == later));
    only_pack(packs.path());
}

#[test]
fn a_folder_that_cannot_be_written_is_done_without() {
    let (model, packs) = (copy_of("plain"), tempfile::tempdir().unwrap());
    let expected = command(model.path(), &packs.path().join("usable")).run().text();
    let mut permissions = packs.path().metadata().unwrap().permissions();
    permissions.set_readonly(true);
    let read_only = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&read_only, permissions).unwrap();
    // Root ignores permissions, but nobody can make a folder inside a file.
    for folder in [read_only.path(), &model.path().join("config.json/packs")] {
        assert_eq!(command(model.path(), folder).run().text(), expected);
    }
}
