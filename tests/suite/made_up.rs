//! Checkpoints of any shape, with seeded random weights and the tiny fixtures' tokenizer.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{Device, Tensor};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use crate::harness::copy_of;

pub fn checkpoint(width: usize, heads: usize, window: usize) -> tempfile::TempDir {
    let (folder, random) = (copy_of("plain"), &mut StdRng::seed_from_u64(5));
    edit_json(
        &folder.path().join("config.json"),
        json!({"n_embd": width, "n_head": heads, "n_positions": window, "n_inner": 100}),
    );
    edit_tensors(folder.path(), |tensors| {
        let mut names: Vec<_> = tensors.keys().cloned().collect();
        names.sort();
        for name in names {
            let resize = |&size: &usize| match size {
                32 if name.contains("wpe") => window,
                32 => 100,
                8 | 24 => size / 8 * width,
                _ => size,
            };
            let shape: Vec<_> = tensors[&name].dims().iter().map(resize).collect();
            let (centre, spread) =
                (f32::from(name.contains("ln_") && name.ends_with("weight")), 2.5 / (width as f32).sqrt());
            let values =
                (0..shape.iter().product()).map(|_: usize| centre + random.random_range(-spread..spread));
            tensors.insert(name, Tensor::from_iter(values, &Device::Cpu).unwrap().reshape(shape).unwrap());
        }
    });
    folder
}

pub fn edit_json(path: &Path, changes: Value) {
    let mut content: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    content.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    std::fs::write(path, content.to_string()).unwrap();
}

pub fn edit_tensors(folder: &Path, edit: impl FnOnce(&mut HashMap<String, Tensor>)) {
    let path = folder.join("model.safetensors");
    let mut tensors = candle_core::safetensors::load(&path, &Device::Cpu).unwrap();
    edit(&mut tensors);
    candle_core::safetensors::save(&tensors, &path).unwrap();
}

/// Changes one weight of the token embedding.
pub fn set_first_weight(folder: &Path, value: f32) {
    edit_tensors(folder, |tensors| {
        let wte = tensors.get_mut("transformer.wte.weight").unwrap();
        *wte = wte.slice_assign(&[0..1, 0..1], &Tensor::new(&[[value]], &Device::Cpu).unwrap()).unwrap();
    });
}
