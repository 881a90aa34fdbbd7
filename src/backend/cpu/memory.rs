//! Aligned memory straight from the operating system, in huge pages where it has them.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use memmap2::{Mmap, MmapMut};

use crate::simd::Lanes;
use crate::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;

/// One cache line: 32 small integers, or 16 floats.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [i16; 32]);

pub const LINE_BYTES: usize = size_of::<Line>();

impl Line {
    #[inline(always)]
    pub fn floats(&self) -> &Lanes {
        bytemuck::cast_ref(self)
    }

    #[inline(always)]
    pub fn floats_mut(&mut self) -> &mut Lanes {
        bytemuck::cast_mut(self)
    }
}

/// Lines that start as zeros and cost nothing until they are touched.
#[derive(Default)]
pub struct Memory {
    map: Option<MmapMut>,
    lines: usize,
}

impl Memory {
    pub fn new(lines: usize) -> Result<Self> {
        let bytes = lines * LINE_BYTES;
        // Linux aligns a mapping to huge pages only if it is a whole number of them.
        let mapped = if bytes < HUGE_PAGE { bytes } else { bytes.next_multiple_of(HUGE_PAGE) };
        let map = MmapMut::map_anon(mapped)
            .map_err(|cause| Error::Device(format!("cannot allocate {} MiB: {cause}", bytes >> 20)))?;
        #[cfg(target_os = "linux")]
        map.advise_range(memmap2::Advice::HugePage, 0, bytes / HUGE_PAGE * HUGE_PAGE).ok();
        Ok(Self { map: Some(map), lines })
    }

    /// The first `lines` lines, holding anything. The memory is replaced if it is too small.
    pub fn scratch<T: Pod>(&mut self, lines: usize) -> Result<&mut [T]> {
        if lines > self.lines {
            *self = Self::new(lines.next_power_of_two())?;
        }
        Ok(bytemuck::cast_slice_mut(&mut self[..lines]))
    }
}

impl Deref for Memory {
    type Target = [Line];

    fn deref(&self) -> &[Line] {
        self.map.as_ref().map_or(&[], |map| bytemuck::cast_slice(&map[..self.lines * LINE_BYTES]))
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [Line] {
        self.map.as_mut().map_or(&mut [], |map| bytemuck::cast_slice_mut(&mut map[..self.lines * LINE_BYTES]))
    }
}

/// A file's whole lines, read-only.
pub struct MappedFile(Mmap);

impl MappedFile {
    pub fn new(file: &File) -> std::io::Result<Self> {
        // SAFETY: this program replaces its files by renaming and never writes into one. Nothing
        // stops another program from doing so while we run, which may end this one with SIGBUS.
        let map = unsafe { Mmap::map(file)? };
        #[cfg(target_os = "linux")]
        map.advise(memmap2::Advice::HugePage).ok();
        Ok(Self(map))
    }
}

impl Deref for MappedFile {
    type Target = [Line];

    fn deref(&self) -> &[Line] {
        bytemuck::cast_slice(&self.0[..self.0.len() / LINE_BYTES * LINE_BYTES])
    }
}
