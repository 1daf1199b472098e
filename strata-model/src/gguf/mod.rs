//! Reads and writes GGUF files.
//!
//! Nothing in a file is trusted: every count and offset is checked against the file's length before it is used.

mod metadata;
mod parser;
#[cfg(test)]
mod tests;
mod writer;

use std::path::{Path, PathBuf};

pub use metadata::{FromValue, Metadata, Value};
pub use writer::Writer;

use crate::error::{Result, ensure};
use crate::files::FileName;
use crate::tensor::{MappedFile, Tensor};

const MAGIC: &[u8; 4] = b"GGUF";
const VERSION: u32 = 3;

/// A GGUF file, or all the shards of one.
#[derive(Clone, Debug)]
pub struct Gguf {
    /// The first shard's metadata.
    pub metadata: Metadata,
    /// The tensors of all shards, in the files' order.
    pub tensors: Vec<Tensor>,
    /// The shards.
    pub paths: Vec<PathBuf>,
}

impl Gguf {
    /// Opens a file. If it is a shard, the others are found beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let Some(FileName { stem, shards: Some(count), .. }) = FileName::of(path) else {
            let gguf = Self::open_one(path)?;
            let count = gguf.metadata.get::<usize>("split.count")?.unwrap_or(1);
            ensure!(
                count <= 1,
                "{} is one of {count} shards; give them their names back (NAME-00001-of-{count:05}.gguf)",
                path.display()
            );
            return Ok(gguf);
        };
        let open_shard = |index: usize| {
            let shard = path.with_file_name(format!("{stem}-{:05}-of-{count:05}.gguf", index + 1));
            ensure!(shard.exists(), "shard {} is missing; download all {count} into one folder", shard.display());
            let gguf = Self::open_one(&shard)?;
            ensure!(
                gguf.metadata.get("split.no")?.unwrap_or(index) == index,
                "{} holds another shard than its name says; download it again",
                shard.display()
            );
            Ok(gguf)
        };
        let mut whole = open_shard(0)?;
        for index in 1..count {
            let shard = open_shard(index)?;
            whole.tensors.extend(shard.tensors);
            whole.paths.extend(shard.paths);
        }
        let found = whole.tensors.len();
        let expected = whole.metadata.get("split.tensors.count")?.unwrap_or(found);
        ensure!(
            found == expected,
            "the shards of {} hold {found} tensors, not {expected}; download them all from one release",
            path.display()
        );
        Ok(whole)
    }

    /// Finds a tensor by name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.iter().find(|tensor| tensor.name() == name)
    }

    fn open_one(path: &Path) -> Result<Self> {
        let (metadata, tensors) = parser::parse(&MappedFile::open(path)?).map_err(|error| error.in_file(path))?;
        Ok(Self { metadata, tensors, paths: vec![path.to_owned()] })
    }
}

/// The multiple that tensors' offsets are rounded to.
fn alignment(metadata: &Metadata) -> Result<usize> {
    let alignment = metadata.get::<u32>("general.alignment")?.unwrap_or(32);
    ensure!(
        alignment.is_power_of_two(),
        "general.alignment is {alignment}, not a power of two; convert the model again"
    );
    Ok(alignment as usize)
}
