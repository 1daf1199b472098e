//! Writes a file without destroying anything.

use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

use crate::error::{Error, Result};

/// A file that has no name until it is committed, so that it appears whole or not at all.
#[derive(Debug)]
pub struct Output {
    pub(crate) file: AtomicWriteFile,
    pub(crate) path: PathBuf,
}

impl Output {
    /// Starts a file that will be at `path`.
    ///
    /// What is there already may be replaced only if it is a regular file, is none of `inputs`, and is empty or,
    /// by the word of `is_same_kind`, an earlier output. Anything else gives [`Error::WouldReplace`].
    pub fn create<'a>(
        path: &Path,
        inputs: impl IntoIterator<Item = &'a Path>,
        is_same_kind: impl FnOnce(&Path) -> bool,
    ) -> Result<Self> {
        let is_input = |input: &Path| input.canonicalize().is_ok_and(|input| path.canonicalize().ok() == Some(input));
        let obstacle = match path.metadata() {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
            Err(cause) => return Err(Error::io(path)(cause)),
            Ok(old) if old.is_dir() => Some("a folder"),
            Ok(old) if !old.is_file() => Some("not a regular file"),
            Ok(_) if inputs.into_iter().any(is_input) => Some("one of the inputs"),
            Ok(old) => (old.len() > 0 && !is_same_kind(path)).then_some("a file of another kind or model"),
        };
        if let Some(what) = obstacle {
            return Err(Error::WouldReplace { path: path.to_owned(), what });
        }
        Ok(Self { file: AtomicWriteFile::open(path).map_err(Error::io(path))?, path: path.to_owned() })
    }

    /// Gives the file its name. An output that is dropped instead leaves nothing behind.
    pub fn commit(self) -> Result<()> {
        self.file.commit().map_err(Error::io(&self.path))
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Seek for Output {
    fn seek(&mut self, position: io::SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}
