//! Reads and writes GGUF files.
//!
//! Nothing in a file is trusted: every count and offset is checked against the file's length before it is used.

mod header;
mod metadata;
mod parser;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use header::{Contents, Header, TensorInfo};
pub use metadata::{FromValue, Metadata, Value};
pub use writer::Writer;

use crate::error::{Error, Result, ensure, invalid};
use crate::files::FileName;
use crate::mapped::MappedFile;
use crate::tensor::Tensor;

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
    pub(crate) files: Vec<Arc<MappedFile>>,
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
            return Self::join(vec![gguf]).map_err(|error| error.in_file(path));
        };
        let ending = path.extension().unwrap_or_default().display();
        let open_shard = |index: usize| {
            let shard = path.with_file_name(format!("{stem}-{:05}-of-{count:05}.{ending}", index + 1));
            ensure!(shard.exists(), "shard {} is missing; download all {count} into one folder", shard.display());
            let gguf = Self::open_one(&shard)?;
            ensure!(
                gguf.metadata.get("split.no")?.unwrap_or(index) == index,
                "{} holds another shard than its name says; download it again",
                shard.display()
            );
            Ok(gguf)
        };
        let shards = (0..count).map(open_shard).collect::<Result<Vec<_>>>()?;
        Self::join(shards).map_err(|error| error.in_file(path))
    }

    /// Finds a tensor by name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.iter().find(|tensor| tensor.name() == name)
    }

    /// Opens one file, whether or not it is a shard.
    pub(crate) fn open_one(path: &Path) -> Result<Self> {
        let file = MappedFile::open(path)?;
        let open = || {
            let header = parser::parse(&file.bytes)?;
            Ok(Self::new(header.place_tensors(Some(&file))?, header.metadata, vec![file.clone()]))
        };
        open().map_err(|error: Error| error.in_file(path))
    }

    pub(crate) fn new(tensors: Vec<Tensor>, metadata: Metadata, files: Vec<Arc<MappedFile>>) -> Self {
        Self { metadata, tensors, paths: files.iter().map(|file| file.path.clone()).collect(), files }
    }

    /// A file of which only the header is at hand.
    pub(crate) fn from_header(header: &Header) -> Result<Self> {
        Ok(Self::new(header.place_tensors(None)?, header.metadata.clone(), Vec::new()))
    }

    /// The same for all of a file's shards.
    pub(crate) fn from_headers(shards: &[Header]) -> Result<Self> {
        Self::join(shards.iter().map(Self::from_header).collect::<Result<_>>()?)
    }

    pub(crate) fn contents(&self) -> Contents {
        Contents::of(&self.metadata, Some(&self.tensors.iter().map(Tensor::name).collect::<Vec<_>>()))
    }

    pub(crate) fn append(&mut self, other: Self) {
        self.tensors.extend(other.tensors);
        self.paths.extend(other.paths);
        self.files.extend(other.files);
    }

    fn join(shards: Vec<Self>) -> Result<Self> {
        let mut shards = shards.into_iter();
        let mut whole = shards.next().ok_or_else(|| invalid!("a model has at least one file"))?;
        shards.for_each(|shard| whole.append(shard));
        let found = whole.tensors.len();
        if whole.metadata.get::<usize>("split.count")?.is_some_and(|count| count > 1) {
            let expected = whole.metadata.get("split.tensors.count")?.unwrap_or(found);
            ensure!(
                found == expected,
                "the shards hold {found} tensors, not {expected}; download them all from one release"
            );
        }
        let mut names = HashSet::new();
        for name in whole.tensors.iter().map(Tensor::name) {
            ensure!(names.insert(name), "tensor {name} appears twice; convert the model again");
        }
        Ok(whole)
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
