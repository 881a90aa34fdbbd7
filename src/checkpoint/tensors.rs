//! Named tensors in safetensors or PyTorch files, read on demand as f32.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use half::{bf16, f16};
use safetensors::Dtype;

use super::{Checkpoint, Config, damaged, read_json, torch};
use crate::{Error, Result};

/// The names that weights go by, in order of preference.
pub const ENTRY_FILES: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];

/// The most bytes that a file's table of contents may take.
pub const LARGEST_HEADER: u64 = 16 << 20;

/// Where a tensor lies in its file.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// The position of its first byte.
    pub offset: u64,
    /// Whether a matrix is stored column by column.
    pub transposed: bool,
}

/// The names of the files in `folder` that hold the weights: one file, or an index's shards.
pub fn weight_files(folder: &Path) -> Result<Vec<String>> {
    let Some(name) = ENTRY_FILES.into_iter().find(|name| folder.join(name).exists()) else {
        return Err(Error::file(folder, "has no model.safetensors or pytorch_model.bin"));
    };
    if !name.ends_with(".json") {
        return Ok(vec![name.into()]);
    }
    let path = folder.join(name);
    let weight_map = read_json(&path)?.remove("weight_map").unwrap_or_default();
    let weight_map: HashMap<String, String> =
        serde_json::from_value(weight_map).map_err(|cause| damaged(&path, cause))?;
    let shards: BTreeSet<String> = weight_map.into_values().collect();
    let stays_inside =
        |shard: &str| Path::new(shard).components().all(|part| matches!(part, Component::Normal(_)));
    match shards.iter().find(|shard| !stays_inside(shard)) {
        Some(shard) => Err(Error::file(&path, format!("the shard {shard:?} is outside the model's folder"))),
        None => Ok(shards.into_iter().collect()),
    }
}

/// A checkpoint's tensors under GPT-2's own names, all known to have the configured shapes.
pub struct Tensors {
    entries: HashMap<String, (PathBuf, Entry)>,
}

impl Tensors {
    pub(super) fn open(checkpoint: &Checkpoint) -> Result<Self> {
        let mut found = HashMap::new();
        for path in checkpoint.weight_files()? {
            for (name, entry) in contents(&path)? {
                let name = name.strip_prefix("transformer.").unwrap_or(&name).to_owned();
                found.insert(name, (path.clone(), entry));
            }
        }
        let head = found.get("lm_head.weight").cloned();
        if let Some(head) = head.clone() {
            found.entry("wte.weight".into()).or_insert(head);
        }
        let config = &checkpoint.config;
        let head = head.map(|_| ("lm_head.weight".into(), vec![config.vocab_size, config.n_embd]));

        let mut entries = HashMap::new();
        for (name, shape) in expected_shapes(config).chain(head) {
            let Some((path, entry)) = found.remove(&name) else {
                let problem = format!("the weights lack {name}; they do not belong with config.json");
                return Err(Error::file(&checkpoint.folder, problem));
            };
            if entry.shape != shape {
                let problem =
                    format!("{name} has shape {:?}, but config.json implies {shape:?}", entry.shape);
                return Err(Error::file(&path, problem));
            }
            let bytes = (shape.iter().product::<usize>() * entry.dtype.bitsize() / 8) as u64;
            if entry.offset.saturating_add(bytes) > path.metadata().map_err(Error::io(&path))?.len() {
                return Err(damaged(&path, format!("it ends before {name} does")));
            }
            entries.insert(name, (path, entry));
        }
        if found.contains_key(&format!("h.{}.ln_1.weight", config.n_layer)) {
            let problem = format!(
                "the weights have more layers than the {} of config.json; correct its n_layer",
                config.n_layer
            );
            return Err(Error::file(&checkpoint.folder, problem));
        }
        Ok(Self { entries })
    }

    pub fn shape(&self, name: &str) -> &[usize] {
        &self.entries[name].1.shape
    }

    /// Whether the token embedding is also the head, as it is unless `lm_head` differs from it.
    pub fn is_tied(&self) -> Result<bool> {
        Ok(!self.entries.contains_key("lm_head.weight")
            || self.read("lm_head.weight")? == self.read("wte.weight")?)
    }

    /// A tensor's values, row by row.
    pub fn read(&self, name: &str) -> Result<Vec<f32>> {
        let (path, entry) = &self.entries[name];
        let mut values = match entry.dtype {
            Dtype::F32 => read_as(path, entry, f32::from_le_bytes),
            Dtype::F16 => read_as(path, entry, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Dtype::BF16 => read_as(path, entry, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Dtype::F64 => read_as(path, entry, |bytes| f64::from_le_bytes(bytes) as f32),
            other => return Err(Error::file(path, format!("{name} is {other}; only floats are supported"))),
        }
        .map_err(Error::io(path))?;
        if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
            let problem = format!("{name} holds NaN or infinite weights; use another checkpoint");
            return Err(Error::file(path, problem));
        }
        if let (true, &[rows, columns]) = (entry.transposed, entry.shape.as_slice()) {
            values = (0..rows * columns).map(|at| values[at % columns * rows + at / columns]).collect();
        }
        Ok(values)
    }
}

fn read_as<const SIZE: usize>(
    path: &Path,
    entry: &Entry,
    convert: impl Fn([u8; SIZE]) -> f32,
) -> std::io::Result<Vec<f32>> {
    let count: usize = entry.shape.iter().product();
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(entry.offset))?;
    let mut values = Vec::with_capacity(count);
    let mut buffer = vec![[0; SIZE]; count.min(1 << 16)];
    while values.len() < count {
        buffer.truncate(count - values.len());
        file.read_exact(buffer.as_flattened_mut())?;
        values.extend(buffer.iter().map(|&bytes| convert(bytes)));
    }
    Ok(values)
}

/// A weight file's table of contents.
fn contents(path: &Path) -> Result<Vec<(String, Entry)>> {
    let file = File::open(path).map_err(Error::io(path))?;
    let is_safetensors = path.extension().is_some_and(|ending| ending == "safetensors");
    let entries = if is_safetensors { safetensors_contents(file) } else { torch::contents(file) };
    entries.map_err(|cause| damaged(path, cause))
}

fn safetensors_contents(mut file: File) -> std::io::Result<Vec<(String, Entry)>> {
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > LARGEST_HEADER {
        return Err(std::io::Error::other(format!("its header claims {length} bytes")));
    }
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header)?;
    let metadata: safetensors::tensor::Metadata = serde_json::from_slice(&header)?;
    let entries = metadata.tensors().into_iter().map(|(name, info)| {
        let offset = (8 + length).saturating_add(info.data_offsets.0 as u64);
        (name, Entry { dtype: info.dtype, shape: info.shape.clone(), offset, transposed: false })
    });
    Ok(entries.collect())
}

/// Every tensor of GPT-2. A block's matrices are `[inputs, outputs]`.
fn expected_shapes(config: &Config) -> impl Iterator<Item = (String, Vec<usize>)> {
    let &Config { vocab_size, n_positions, n_embd, n_inner, n_layer, .. } = config;
    let with_bias = |(name, shape): (String, Vec<usize>)| {
        [(format!("{name}.bias"), shape[shape.len() - 1..].to_vec()), (format!("{name}.weight"), shape)]
    };
    let blocks = (0..n_layer).flat_map(move |layer| {
        [
            ("ln_1", vec![n_embd]),
            ("attn.c_attn", vec![n_embd, 3 * n_embd]),
            ("attn.c_proj", vec![n_embd, n_embd]),
            ("ln_2", vec![n_embd]),
            ("mlp.c_fc", vec![n_embd, n_inner]),
            ("mlp.c_proj", vec![n_inner, n_embd]),
        ]
        .map(|(name, shape)| (format!("h.{layer}.{name}"), shape))
    });
    [("wte.weight".into(), vec![vocab_size, n_embd]), ("wpe.weight".into(), vec![n_positions, n_embd])]
        .into_iter()
        .chain(blocks.chain([("ln_f".into(), vec![n_embd])]).flat_map(with_bias))
}
