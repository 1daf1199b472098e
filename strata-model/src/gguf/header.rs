//! What a GGUF file's header says, whether or not the rest of the file is at hand or can be run.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use strata_kernels::Format;

use super::{Metadata, parser};
use crate::error::{Result, ensure, unsupported};
use crate::mapped::MappedFile;
use crate::ngram;
use crate::tensor::Tensor;

/// The keys and the list of tensors at the start of one GGUF file.
#[derive(Clone, Debug)]
pub struct Header {
    /// Its keys.
    pub metadata: Metadata,
    /// Its tensors, in the file's order.
    pub tensors: Vec<TensorInfo>,
}

/// A tensor as a header lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    /// Its name.
    pub name: String,
    /// The lengths of the axes, the contiguous one first.
    pub shape: Vec<usize>,
    /// ggml's number for its storage type.
    pub type_id: u32,
    /// Bytes from the start of the file to its data.
    pub offset: usize,
}

/// What a GGUF file holds, by its header and whatever its name. It displays as a noun, such as "a vision tower".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// A model of any architecture, or its first shard.
    Model,
    /// A shard after the first.
    LaterShard,
    /// A draft layer alone.
    Draft,
    /// A vision tower.
    Tower,
    /// An n-gram table alone.
    NgramTable,
    /// An importance matrix, which only guides quantising.
    Imatrix,
    /// Something else, such as a LoRA adapter or a bare vocabulary.
    Other,
}

impl Header {
    /// Parses the first bytes of a file. Gives none if the header goes on beyond them.
    pub fn parse(start: &[u8]) -> Result<Option<Self>> {
        parser::parse_start(start)
    }

    /// Reads the header of one file, which may be cut off after it.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        parser::parse(&MappedFile::open(path)?.bytes).map_err(|error| error.in_file(path))
    }

    /// What kind of file this is.
    pub fn contents(&self) -> Contents {
        let number = |key| self.metadata.get::<usize>(key).ok().flatten().unwrap_or(0);
        if number("split.no") > 0 {
            return Contents::LaterShard;
        }
        // A first shard may hold any of the tensors, or none.
        let names: Vec<_> = self.tensors.iter().map(|tensor| tensor.name.as_str()).collect();
        Contents::of(&self.metadata, (number("split.count") <= 1).then_some(&names))
    }

    /// Checks that a file of `length` bytes holds all the tensors of known types that its header lists.
    pub fn check_length(&self, length: u64) -> Result<()> {
        for (info, format) in self.tensors.iter().filter_map(|info| Some((info, info.format()?))) {
            let end = info.offset + Tensor::new(&info.name, format, info.shape.clone(), None, info.offset)?.bytes();
            ensure!(end as u64 <= length, "the file is truncated: it ends before tensor {} does", info.name);
        }
        Ok(())
    }

    /// The tensors, checked against their file if it is at hand.
    pub(crate) fn place_tensors(&self, file: Option<&Arc<MappedFile>>) -> Result<Vec<Tensor>> {
        let place = |info: &TensorInfo| {
            let format = info.format().ok_or_else(|| {
                let (name, kind) = (&info.name, info.type_name());
                unsupported!("tensor {name} has storage type {kind}, which is not supported; use another quantisation")
            })?;
            Tensor::new(&info.name, format, info.shape.clone(), file, info.offset)
        };
        self.tensors.iter().map(place).collect()
    }
}

impl TensorInfo {
    /// Its storage type, if that is one that can be run.
    pub fn format(&self) -> Option<Format> {
        Format::from_id(self.type_id)
    }

    /// ggml's name for its storage type, or else the type's number.
    pub fn type_name(&self) -> String {
        let name = match (self.format(), self.type_id) {
            (Some(format), _) => format.name(),
            (None, 9) => "Q8_1",
            (None, 15) => "Q8_K",
            (None, 24) => "I8",
            (None, 25) => "I16",
            (None, 26) => "I32",
            (None, 27) => "I64",
            (None, 28) => "F64",
            (None, 34) => "TQ1_0",
            (None, 35) => "TQ2_0",
            (None, 41) => "Q1_0",
            (None, 43) => "F8_E4M3",
            (None, id) => return id.to_string(),
        };
        name.to_owned()
    }
}

impl Contents {
    /// Judges by the keys, and by the names of all tensors if those are known.
    pub(crate) fn of(metadata: &Metadata, names: Option<&[&str]>) -> Self {
        let text = |key| metadata.get::<&str>(key).ok().flatten();
        let any = |test: fn(&str) -> bool| names.is_some_and(|names| names.iter().any(|name| test(name)));
        let has_layers = any(|name| name.starts_with("blk.0."));
        match (text("general.type"), text("general.architecture"), names) {
            (Some("imatrix"), ..) => Self::Imatrix,
            (_, Some("clip"), _) => Self::Tower,
            (.., Some([only])) if only.strip_suffix(".weight") == Some(ngram::TABLE) => Self::NgramTable,
            (Some("adapter"), ..) | (_, None | Some("controlvector"), _) | (.., Some([])) => Self::Other,
            _ if !has_layers && any(|name| name.contains(".nextn.") || name.starts_with("mtp.")) => Self::Draft,
            _ => Self::Model,
        }
    }

    pub(crate) fn require_model(self) -> Result<()> {
        ensure!(self == Self::Model, "this is only {self}; give the main model's file or its folder");
        Ok(())
    }
}

impl fmt::Display for Contents {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(match self {
            Self::Model => "a model",
            Self::LaterShard => "a later shard",
            Self::Draft => "a draft layer",
            Self::Tower => "a vision tower",
            Self::NgramTable => "an n-gram table",
            Self::Imatrix => "an importance matrix",
            Self::Other => "an adapter, a vocabulary or other data",
        })
    }
}
