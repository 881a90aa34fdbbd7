//! Keeps packed weights on disk, so that a model is packed once and mapped afterwards.
//!
//! The file is disposable. It is checked before each use, rebuilt when it is stale or damaged,
//! and done without when it cannot be written.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_64;

use super::matrix::Bits;
use super::memory::{LINE_BYTES, Line, MappedFile};
use super::packing::pack;
use super::weights::{Layout, Weights};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::team::Team;

/// Raise this with any change to the layout or the rounding.
const VERSION: u32 = 2;

/// The oldest files make room when the folder would grow past this.
const FOLDER_LIMIT: u64 = 16 << 30;

/// The file's last line: what it was packed from, whether the head is tied, and a checksum.
type Trailer = [u64; LINE_BYTES / 8];

pub fn load(checkpoint: &Checkpoint, bits: Bits, folder: Option<&Path>, team: &mut Team) -> Result<Weights> {
    let config = &checkpoint.config;
    let tensors = checkpoint.tensors()?;
    let origin = hash(&(VERSION, bits, config, checkpoint.weight_stamps()?));
    // One file for each model folder, so that saving a fine-tune again replaces its pack.
    let name = format!("{:016x}-{}.pack", hash(&checkpoint.folder.canonicalize().ok()), bits as u32);
    let path = folder.map(|folder| folder.join(name));

    if let Some((lines, tied)) = path.as_deref().and_then(|path| open(path, origin, team)) {
        let layout = Layout::new(config, bits, tied);
        if layout.lines + 1 == lines.len() {
            return Ok(Weights::new(config, layout, lines));
        }
    }
    let tied = tensors.is_tied()?;
    let layout = Layout::new(config, bits, tied);
    let lines = pack(config, &tensors, &layout, team)?;
    if let Some(path) = path {
        save(&path, &lines, trailer(&lines, origin, tied, team)).ok();
    }
    Ok(Weights::new(config, layout, lines))
}

fn hash(facts: &impl std::fmt::Debug) -> u64 {
    XxHash3_64::oneshot(format!("{facts:?}").as_bytes())
}

/// Reading every byte also maps the pages, which the first step would otherwise do.
fn trailer(lines: &[Line], origin: u64, tied: bool, team: &mut Team) -> Trailer {
    let parts = team.map(bytemuck::cast_slice(lines).chunks(2 << 20), XxHash3_64::oneshot);
    [origin, tied.into(), hash(&parts), 0, 0, 0, 0, 0]
}

fn open(path: &Path, origin: u64, team: &mut Team) -> Option<(MappedFile, bool)> {
    let file = MappedFile::new(&File::open(path).ok()?).ok()?;
    let (&last, lines) = file.split_last()?;
    let stored: Trailer = bytemuck::cast(last);
    let tied = stored[1] != 0;
    (stored[0] == origin && stored == trailer(lines, origin, tied, team)).then_some((file, tied))
}

fn save(path: &Path, lines: &[Line], trailer: Trailer) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::NotFound)?;
    fs::create_dir_all(folder)?;
    // One writer at a time, so one name serves for the unfinished file and none piles up.
    let lock = File::create(folder.join("lock"))?;
    lock.try_lock()?;
    make_room(folder, size_of_val(lines) as u64)?;
    let unfinished = folder.join("unfinished");
    let written = File::create(&unfinished).and_then(|mut file| {
        file.write_all(bytemuck::cast_slice(lines))?;
        file.write_all(bytemuck::bytes_of(&trailer))
    });
    written.and_then(|()| fs::rename(&unfinished, path)).or_else(|_| fs::remove_file(&unfinished))
}

fn make_room(folder: &Path, mut total: u64) -> io::Result<()> {
    let mut packs: Vec<(_, u64, PathBuf)> = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|ending| ending == "pack") {
            let metadata = path.metadata()?;
            packs.push((metadata.modified()?, metadata.len(), path));
        }
    }
    packs.sort();
    for (_, size, path) in packs.iter().rev() {
        total += size;
        if total > FOLDER_LIMIT {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}
