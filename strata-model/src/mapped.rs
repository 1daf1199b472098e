//! An open weights file, and noticing that it has been rewritten since.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use memmap2::Mmap;
use positioned_io::ReadAt;
use strata_kernels::platform;

use crate::error::{Error, Result, ensure};

/// A weights file, both open and mapped.
#[derive(Debug)]
pub(crate) struct MappedFile {
    pub path: PathBuf,
    pub bytes: Mmap,
    pub file: File,
    opened_as: Stamp,
}

/// A file's length and the time of its last write. Moving, replacing or deleting its name changes neither, and
/// leaves the open file as it was.
type Stamp = (u64, SystemTime);

fn stamp(file: &File) -> io::Result<Stamp> {
    let metadata = file.metadata()?;
    Ok((metadata.len(), metadata.modified()?))
}

impl MappedFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        // Asked before opening, which would wait for ever on a pipe.
        ensure!(path.metadata().map_err(Error::io(path))?.is_file(), "{} is not a regular file", path.display());
        let file = File::open(path).map_err(Error::io(path))?;
        let opened_as = stamp(&file).map_err(Error::io(path))?;
        // SAFETY: the mapping is only read, and a model's files must not change while it is open. No program can
        // enforce that, so `check_unchanged` keeps anything that was read after a change from being used.
        let bytes = unsafe { Mmap::map(&file) }.map_err(Error::io(path))?;
        ensure!(!bytes.is_empty(), "{} is empty; download it again", path.display());
        let start = bytes[..bytes.len().min(64)].trim_ascii_start();
        ensure!(
            !start.starts_with(b"version https://git-lfs"),
            "{} is a Git LFS pointer, not a model; run `git lfs pull`, or download the file itself",
            path.display()
        );
        ensure!(
            ![&b"<!doctype"[..], b"<html"].iter().any(|tag| start.to_ascii_lowercase().starts_with(tag)),
            "{} is a web page, not a model; download the file itself (a link with /resolve/, not /blob/)",
            path.display()
        );
        Ok(Arc::new(Self { path: path.to_owned(), bytes, file, opened_as }))
    }

    pub fn check_unchanged(&self) -> Result<()> {
        if stamp(&self.file).map_err(Error::io(&self.path))? == self.opened_as {
            Ok(())
        } else {
            Err(Error::Changed { path: self.path.clone() })
        }
    }

    /// Copies bytes without mapping their pages.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.read_through(&self.file, offset, bytes)
    }

    /// The same, through some handle of this file.
    pub fn read_through(&self, handle: &File, offset: usize, bytes: &mut [u8]) -> Result<()> {
        handle.read_exact_at(offset as u64, bytes).or_else(|cause| {
            self.check_unchanged()?;
            Err(Error::io(&self.path)(cause))
        })
    }

    pub fn prefetch(&self, offset: usize, length: usize) {
        platform::prefetch(&self.file, offset, length);
    }
}
