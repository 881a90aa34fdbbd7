//! From a hub id or a folder to a configuration and named, shape-checked tensors.

mod config;
mod download;
mod hub;
mod pickle;
mod tensors;
mod torch;

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

pub use config::{Activation, Config};
pub use download::{DownloadProgress, ProgressCallback};
pub use tensors::Tensors;

use crate::{Error, Result};

/// Where a model comes from.
#[derive(Clone)]
#[cfg_attr(feature = "cli", derive(clap::Args), command(about = None, long_about = None))]
pub struct Source {
    /// A hub id, a folder, or one of gpt2, gpt2-medium, gpt2-large, gpt2-xl and distilgpt2
    #[cfg_attr(feature = "cli", arg(long, default_value_t = Source::default().model))]
    pub model: String,
    /// A branch, tag or commit of the hub's repository
    #[cfg_attr(feature = "cli", arg(long, default_value_t = Source::default().revision))]
    pub revision: String,
    /// Never use the network
    #[cfg_attr(feature = "cli", arg(long))]
    pub offline: bool,
    /// Called as a download advances.
    #[cfg_attr(feature = "cli", arg(skip))]
    pub on_progress: Option<ProgressCallback>,
}

impl Default for Source {
    fn default() -> Self {
        Self::from("openai-community/gpt2")
    }
}

impl From<&str> for Source {
    fn from(model: &str) -> Self {
        Self { model: model.into(), revision: "main".into(), offline: false, on_progress: None }
    }
}

/// A folder that holds a GPT-2 model, and that model's configuration.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// The user's own folder, or a snapshot in the hub's cache.
    pub folder: PathBuf,
    /// The model's shape.
    pub config: Config,
}

impl Checkpoint {
    /// Finds the model, downloading it first if it is neither a folder nor in the cache.
    pub fn open(source: &Source) -> Result<Self> {
        let path = Path::new(&source.model);
        let folder = if path.is_dir() {
            path.to_owned()
        } else if path.is_file() {
            return Err(Error::file(path, "is a file; give the folder that holds config.json"));
        } else {
            hub::snapshot(source)?
        };
        Ok(Self { config: Config::read(&folder)?, folder })
    }

    /// The files that hold the weights.
    pub(crate) fn weight_files(&self) -> Result<Vec<PathBuf>> {
        let names = tensors::weight_files(&self.folder)?;
        Ok(names.iter().map(|name| self.folder.join(name)).collect())
    }

    /// Facts that change whenever the weights do, and cost no reading.
    pub(crate) fn weight_stamps(&self) -> Result<Vec<impl std::fmt::Debug + use<>>> {
        let stamp = |path: PathBuf| {
            let metadata = path.metadata().map_err(Error::io(&path))?;
            // Copying tools restore the time of the last write, but not that of the last change.
            #[cfg(unix)]
            let changed = {
                use std::os::unix::fs::MetadataExt;
                (metadata.ctime(), metadata.ctime_nsec())
            };
            #[cfg(not(unix))]
            let changed = metadata.created().ok();
            Ok((path.canonicalize().ok(), metadata.len(), metadata.modified().ok(), changed))
        };
        self.weight_files()?.into_iter().map(stamp).collect()
    }

    /// Reads the weight files' tables of contents and checks them against the configuration.
    pub(crate) fn tensors(&self) -> Result<Tensors> {
        Tensors::open(self)
    }
}

/// Reads a model's text file, which an editor may have given a byte-order mark or UTF-16.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    const LIMIT: u64 = 256 << 20;
    if path.metadata().map_err(Error::io(path))?.len() > LIMIT {
        return Err(damaged(path, "it is larger than 256 MiB"));
    }
    let bytes = std::fs::read(path).map_err(Error::io(path))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(damaged(path, "it is not UTF-8 text")),
    }
}

/// Reads a JSON object. A file that is not there counts as an empty one.
pub(crate) fn read_json(path: &Path) -> Result<Map<String, Value>> {
    if !path.exists() {
        return Ok(Map::new());
    }
    serde_json::from_str(&read_text(path)?).map_err(|cause| damaged(path, cause))
}

/// The error for a model file that cannot be parsed, naming the usual impostors.
pub(crate) fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    use std::io::Read;
    let mut start = Vec::new();
    std::fs::File::open(path).and_then(|file| file.take(64).read_to_end(&mut start)).ok();
    let start = start.trim_ascii_start().to_ascii_lowercase();
    let problem = if start.starts_with(b"version https://git-lfs") {
        "is a Git LFS pointer, not the file itself; run `git lfs pull`".into()
    } else if start.starts_with(b"<!doctype") || start.starts_with(b"<html") {
        "is a web page, not a model file; delete it and download it again".into()
    } else {
        format!("is damaged ({cause}); delete it and download or save it again")
    };
    Error::file(path, problem)
}
