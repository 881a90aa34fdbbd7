//! What the fuzz targets share. Each takes its input's first byte as a choice of file or options.

use std::path::{Path, PathBuf};

use next_token::{LoadOptions, Model, Result, Settings};

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
}

pub fn copy_of(name: &str) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in fixture(name).read_dir().unwrap().map(Result::unwrap) {
        // `fs::copy` gives up when libFuzzer's timer interrupts it; these two try again.
        std::fs::write(copy.path().join(file.file_name()), std::fs::read(file.path()).unwrap()).unwrap();
    }
    copy
}

pub fn load(folder: &Path) -> Result<Model> {
    let source = folder.to_str().unwrap().into();
    Model::load_with(&LoadOptions { source, threads: Some(1), pack_folder: None, ..Default::default() })
}

/// Generates from a tiny checkpoint in which one file has been replaced.
pub fn generate_with(checkpoint: &str, file: &str, content: &[u8]) -> Result<()> {
    let folder = copy_of(&format!("checkpoints/{checkpoint}"));
    std::fs::write(folder.path().join(file), content).unwrap();
    let settings = Settings { max_new_tokens: 2, seed: Some(0), ..Settings::default() };
    load(folder.path())?.generate("the é ", &settings)?.finish().map(drop)
}
