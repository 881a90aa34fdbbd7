//! What a run was asked to do, saved beside its output. How far it got is read from the output.

use std::hash::Hasher;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Batch, Shard};
use crate::records::{InputOptions, OutputFormat};
use crate::{Error, ModelInfo, Result, Settings};

/// Raise this with any change that an older release would misread, and migrate the older ones.
const FORMAT_VERSION: u64 = 1;

/// The files besides the weights that decide what a model writes.
const MODEL_FILES: [&str; 6] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
];

#[derive(Clone, Serialize, Deserialize)]
pub struct State {
    format_version: u64,
    /// The seed in use, given or picked.
    pub seed: u64,
    pub shard: Shard,
    pub output_format: OutputFormat,
    input_hash: String,
    input_options: InputOptions,
    model: String,
    model_hash: String,
    precision: u32,
    settings: Settings,
}

impl State {
    pub fn new(batch: &Batch, info: &ModelInfo, seed: u64, output_format: OutputFormat) -> Result<Self> {
        let folder = &info.checkpoint.folder;
        // The hub's cache may gain these two later, unread beside tokenizer.json.
        let vocabulary =
            ["vocab.json", "merges.txt"].into_iter().filter(|_| !folder.join("tokenizer.json").exists());
        let mut model_files = info.checkpoint.weight_files()?;
        model_files.extend(MODEL_FILES.into_iter().chain(vocabulary).map(|name| folder.join(name)));
        Ok(Self {
            format_version: FORMAT_VERSION,
            seed,
            shard: batch.shard,
            output_format,
            input_hash: hash(&[batch.input.path().into()])?,
            input_options: batch.input.options.clone(),
            model: info.name.clone(),
            model_hash: hash(&model_files)?,
            precision: info.precision as u32,
            settings: batch.settings.clone(),
        })
    }

    pub fn path_beside(output: &Path) -> PathBuf {
        output.with_added_extension("state")
    }

    pub fn read(path: &Path) -> Result<Option<Self>> {
        if !path.exists() {
            return Ok(None);
        }
        let foreign = |_| {
            Error::file(
                path,
                "is not a resume state that this program wrote; move it, or choose another --output",
            )
        };
        let file = std::fs::File::open(path).map_err(Error::io(path))?;
        let saved: Value = serde_json::from_reader(std::io::BufReader::new(file)).map_err(foreign)?;
        if saved["format_version"].as_u64().is_some_and(|version| version > FORMAT_VERSION) {
            return Err(Error::file(path, "was written by a newer release; use that one to resume"));
        }
        Self::deserialize(saved).map(Some).map_err(foreign)
    }

    /// Replaces the file in one step, so that it is always whole.
    pub fn write(&self, path: &Path, permissions: std::fs::Permissions) -> Result<()> {
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""))?;
            file.write_all(&serde_json::to_vec_pretty(self)?)?;
            file.as_file().set_permissions(permissions)?;
            file.as_file().sync_all()?;
            file.persist(path).map(drop).map_err(|error| error.error)
        };
        write().map_err(Error::io(path))
    }

    /// What keeps this run from carrying on the `saved` one.
    pub fn differences(&self, saved: &Self) -> Vec<String> {
        let changed = |name: &str, was: Value, is: Value| {
            (was != is).then(|| format!("{name} was {was} and is now {is}"))
        };
        let shard = |state: &Self| Value::from(format!("{}/{}", state.shard.part, state.shard.of));
        let mut differences = vec![
            (self.input_hash != saved.input_hash).then(|| "the input's content differs".into()),
            (self.input_options != saved.input_options)
                .then(|| "the input's --column or --input-format differs".into()),
            (self.model_hash != saved.model_hash).then(|| {
                format!("the model ({}) differs from the one used before ({})", self.model, saved.model)
            }),
            changed("precision", saved.precision.into(), self.precision.into()),
            changed("format", json!(saved.output_format), json!(self.output_format)),
            changed("shard", shard(saved), shard(self)),
            self.settings.seed.and_then(|seed| changed("seed", saved.seed.into(), seed.into())),
        ];
        let (was, is) = (saved.settings.to_json(), self.settings.to_json());
        let settings = is.into_iter().filter(|(name, _)| name != "seed" && name != "draft");
        differences.extend(settings.map(|(name, is)| changed(&name, was[&name].clone(), is)));
        differences.into_iter().flatten().collect()
    }
}

/// XXH3 of the content of those of `paths` that exist.
fn hash(paths: &[PathBuf]) -> Result<String> {
    let (mut hasher, mut buffer) = (twox_hash::XxHash3_64::new(), vec![0; 256 << 10]);
    for path in paths.iter().filter(|path| path.exists()) {
        let mut file = std::fs::File::open(path).map_err(Error::io(path))?;
        while let count @ 1.. = file.read(&mut buffer).map_err(Error::io(path))? {
            hasher.write(&buffer[..count]);
        }
    }
    Ok(format!("{:016x}", hasher.finish()))
}
