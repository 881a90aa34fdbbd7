//! Turns a hub id into a complete snapshot folder in the cache that Python uses.

use std::path::{Component, Path, PathBuf};

use super::download::Downloader;
use super::tensors::{ENTRY_FILES, weight_files};
use super::{Config, Source};
use crate::{Error, Result};

/// Small files that a model may or may not have.
const OPTIONAL_FILES: [&str; 4] =
    ["generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"];

/// The model's folder in the cache. The network is used only if something is missing from it.
pub fn snapshot(source: &Source) -> Result<PathBuf> {
    let id = hub_id(&source.model)?;
    let fail = |problem: &str| Error::Hub { model: id.clone(), problem: problem.into() };
    if !Path::new(&source.revision).components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(Error::setting(
            "revision",
            format!("{:?} is not a branch, tag or commit", source.revision),
        ));
    }
    // Python files a model under the name that it was asked for, short or full.
    let mut cached = [&id, &source.model].into_iter().map(|name| cached_snapshot(name, &source.revision));
    if let Some(folder) = cached.find(|folder| is_complete(folder)) {
        return Ok(folder);
    }
    if source.offline || offline_by_environment() {
        return Err(fail(
            "it is not a folder, and not in the cache; run once without --offline and HF_HUB_OFFLINE",
        ));
    }

    let mut hub = Downloader::new(&id, repository_folder(&id), source)?;
    if !hub.fetch("config.json")? {
        return Err(fail(
            "it is not a folder, and the hub has no such model or revision (404); check --model and --revision",
        ));
    }
    let folder = cached_snapshot(&id, &source.revision);
    // Refuse another architecture before fetching gigabytes of it.
    Config::read(&folder)?;
    for name in OPTIONAL_FILES {
        hub.fetch(name)?;
    }
    if !(hub.fetch("tokenizer.json")? || hub.fetch("vocab.json")? && hub.fetch("merges.txt")?) {
        return Err(fail("it has neither tokenizer.json nor vocab.json and merges.txt"));
    }
    for name in ENTRY_FILES {
        if hub.fetch(name)? {
            break;
        }
    }
    for name in weight_files(&folder)? {
        if !folder.join(&name).exists() && !hub.fetch(&name)? {
            return Err(fail(&format!("its index lists {name}, which the hub does not have")));
        }
    }
    Ok(folder)
}

fn hub_id(model: &str) -> Result<String> {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    match model {
        "gpt2" | "gpt2-medium" | "gpt2-large" | "gpt2-xl" => Ok(format!("openai-community/{model}")),
        "distilgpt2" => Ok("distilbert/distilgpt2".into()),
        _ if model.splitn(2, '/').all(is_name) && !model.starts_with("models/") => Ok(model.into()),
        _ => Err(Error::file(Path::new(model), "no such folder; --model takes a folder or a hub id")),
    }
}

fn offline_by_environment() -> bool {
    let value = std::env::var("HF_HUB_OFFLINE").unwrap_or_default();
    ["1", "ON", "YES", "TRUE"].contains(&value.to_ascii_uppercase().as_str())
}

fn repository_folder(id: &str) -> PathBuf {
    hf_hub::resolve_cache_dir().join(format!("models--{}", id.replace('/', "--")))
}

/// Found without hf-hub's client, which loads the system's certificates when it is built.
fn cached_snapshot(id: &str, revision: &str) -> PathBuf {
    let repository = repository_folder(id);
    let commit = std::fs::read_to_string(repository.join("refs").join(revision));
    repository.join("snapshots").join(commit.as_deref().map_or(revision, str::trim))
}

fn is_complete(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).exists();
    has("config.json")
        && (has("tokenizer.json") || has("vocab.json") && has("merges.txt"))
        && weight_files(folder).is_ok_and(|names| names.iter().all(|name| has(name)))
}
