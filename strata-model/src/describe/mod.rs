//! Builds a model's description from GGUF metadata and tensors, checking every size on the way.
//!
//! Checkpoints with other names are translated first, by [`hugging_face`].

mod blocks;
pub(crate) mod draft;
pub(crate) mod hugging_face;
pub(crate) mod vision;

use std::collections::HashMap;

use crate::error::{Result, ensure, invalid};
use crate::gguf::{FromValue, Metadata};
use crate::layers::Vector;
use crate::model::Architecture;
use crate::rope::{Rope, Yarn};
use crate::tensor::Tensor;

/// No size of a model comes near this, and products of two such sizes cannot overflow.
const MAX_SIZE: usize = 1 << 24;

/// Tensors by their GGUF names.
pub(crate) type Tensors = HashMap<String, Tensor>;

pub(crate) fn by_name(tensors: &[Tensor]) -> Tensors {
    tensors.iter().map(|tensor| (tensor.name().to_owned(), tensor.clone())).collect()
}

/// Reads the parts of a model.
pub(crate) struct Describer<'a> {
    pub architecture: Architecture,
    pub width: usize,
    metadata: &'a Metadata,
    /// What the keys start with.
    prefix: String,
    tensors: Tensors,
    /// What the file subtracts from each norm weight.
    norm_offset: f32,
    /// Whether query and key rows hold each rotated pair side by side.
    pub interleaved_heads: bool,
}

impl<'a> Describer<'a> {
    pub fn new(metadata: &'a Metadata, tensors: Tensors) -> Result<Self> {
        let architecture = Architecture::from_name(metadata.require("general.architecture")?)?;
        Self::with_prefix(architecture, architecture.to_string(), metadata, tensors)
    }

    fn with_prefix(
        architecture: Architecture,
        prefix: String,
        metadata: &'a Metadata,
        tensors: Tensors,
    ) -> Result<Self> {
        let interleaved_heads = architecture == Architecture::Llama;
        let mut describer =
            Self { architecture, width: 0, metadata, prefix, tensors, norm_offset: 0.0, interleaved_heads };
        describer.width = describer.width_key("embedding_length")?;
        Ok(describer)
    }

    /// The main model's layers, which a draft layer may follow.
    pub fn depth(&self) -> Result<usize> {
        let drafts = self.get("nextn_predict_layers")?.unwrap_or(0);
        let depth = self.size("block_count")?.saturating_sub(drafts);
        ensure!(depth > 0, "the model has no layers; convert it again");
        Ok(depth)
    }

    pub fn epsilon(&self) -> Result<f32> {
        self.require("attention.layer_norm_rms_epsilon")
    }

    pub fn rope(&self) -> Result<Rope> {
        let head_width = self.head_width()?;
        let rotated = self.get("rope.dimension_count")?.unwrap_or(head_width);
        // The indexer's heads turn too, and an interleaved file's rows are reordered by whole heads.
        let supported = if self.architecture == Architecture::Llama { head_width } else { 64 };
        self.require_supported("rope.dimension_count", rotated, &[supported])?;
        let yarn = match self.get("rope.scaling.type")? {
            None | Some("none") => None,
            Some("yarn") => Some(Yarn {
                factor: self.require::<f32>("rope.scaling.factor")?.max(1.0),
                original_context: self.size("rope.scaling.original_context_length")?,
            }),
            Some(other) => return Err(invalid!("RoPE scaling `{other}` is not supported; use a model without it")),
        };
        let pairs = rotated / 2;
        let divisors = self.has("rope_freqs").then(|| self.vector("rope_freqs.weight", &[pairs])).transpose()?;
        Ok(Rope { pairs, base: self.get("rope.freq_base")?.unwrap_or(10_000.0), divisors, yarn })
    }

    /// The embedding and the head.
    pub fn vocabulary_matrices(&self) -> Result<(Tensor, Tensor)> {
        let vocabulary = self.find("token_embd.weight")?.outputs();
        ensure!(vocabulary <= MAX_SIZE, "a vocabulary of {vocabulary} tokens is not supported");
        let head = if self.has("output") { "output" } else { "token_embd" };
        Ok((self.matrix("token_embd", self.width, vocabulary)?, self.matrix(head, self.width, vocabulary)?))
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.prefix)
    }

    fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.key(key))
    }

    fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.metadata.require(&self.key(key))
    }

    /// A count that must be positive.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.size_up_to(key, MAX_SIZE)
    }

    fn size_up_to(&self, key: &str, limit: usize) -> Result<usize> {
        let size = self.require(key)?;
        ensure!((1..=limit).contains(&size), "{} is {size}, but only 1 to {limit} is supported", self.key(key));
        Ok(size)
    }

    /// The length of a row of activations.
    fn width_key(&self, key: &str) -> Result<usize> {
        let width = self.size(key)?;
        ensure!(width.is_multiple_of(8), "{} is {width}, but only multiples of 8 are supported", self.key(key));
        Ok(width)
    }

    /// A size that the kernels fix.
    fn fixed(&self, key: &str, supported: usize) -> Result<usize> {
        self.require_supported(key, self.require(key)?, &[supported])
    }

    fn require_supported(&self, key: &str, size: usize, supported: &[usize]) -> Result<usize> {
        ensure!(supported.contains(&size), "{} is {size}, but the supported values are {supported:?}", self.key(key));
        Ok(size)
    }

    fn head_width(&self) -> Result<usize> {
        let width = self.get("attention.key_length")?.unwrap_or(self.width / self.size("attention.head_count")?);
        self.require_supported("attention.key_length", width, &[64, 128, 256])
    }

    fn has(&self, stem: &str) -> bool {
        self.tensors.contains_key(&format!("{stem}.weight"))
    }

    fn find(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| invalid!("tensor {name} is missing; download or convert the model again"))
    }

    /// A tensor of this shape, give or take trailing axes of one.
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.find(name)?;
        let length = |shape: &[usize], axis| shape.get(axis).copied().unwrap_or(1);
        ensure!(
            (0..tensor.shape().len().max(shape.len())).all(|axis| length(tensor.shape(), axis) == length(shape, axis)),
            "tensor {} has shape {:?}, but the model's sizes call for {shape:?}; download or convert the model again",
            tensor.name(),
            tensor.shape()
        );
        Ok(tensor.clone())
    }

    fn matrix(&self, stem: &str, inputs: usize, outputs: usize) -> Result<Tensor> {
        ensure!(!self.tensors.contains_key(&format!("{stem}.bias")), "{stem} has a bias, which is not supported");
        self.tensor(&format!("{stem}.weight"), &[inputs, outputs])
    }

    fn vector(&self, name: &str, shape: &[usize]) -> Result<Vector> {
        Ok(self.tensor(name, shape)?.to_floats().into())
    }

    fn norm(&self, stem: &str, width: usize) -> Result<Vector> {
        Ok(self.vector(&format!("{stem}.weight"), &[width])?.iter().map(|weight| weight + self.norm_offset).collect())
    }
}
