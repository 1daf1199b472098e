//! Builds a model's description from GGUF metadata and tensors, checking every size on the way.
//!
//! Checkpoints with other names are translated first, by [`hugging_face`].

mod blocks;
pub(crate) mod draft;
pub(crate) mod hugging_face;
mod inventory;
pub(crate) mod keys;
pub(crate) mod ngram_table;
pub(crate) mod vision;

use crate::architecture::{Architecture, Traits};
use crate::error::{Result, ensure, support, unsupported};
use crate::gguf::{FromValue, Metadata};
use crate::layers::Vector;
use crate::rope::{Rope, Yarn};
use crate::tensor::Tensor;
pub(crate) use inventory::Inventory;

/// No size of a model comes near this, and products of two such sizes cannot overflow.
const MAX_SIZE: usize = 1 << 24;

/// Reads the parts of a model.
pub(crate) struct Describer<'a> {
    pub architecture: Architecture,
    pub traits: Traits,
    pub width: usize,
    metadata: &'a Metadata,
    /// What the keys start with.
    prefix: String,
    tensors: Inventory,
    /// What the file subtracts from each norm weight.
    norm_offset: f32,
}

impl<'a> Describer<'a> {
    pub fn new(metadata: &'a Metadata, tensors: Inventory) -> Result<Self> {
        let architecture = Architecture::of(metadata)?;
        keys::refuse_other_arithmetic(metadata, &architecture.to_string())?;
        Self::with_prefix(architecture, architecture.to_string(), metadata, tensors)
    }

    fn with_prefix(
        architecture: Architecture,
        prefix: String,
        metadata: &'a Metadata,
        tensors: Inventory,
    ) -> Result<Self> {
        let traits = architecture.traits();
        let mut describer = Self { architecture, traits, width: 0, metadata, prefix, tensors, norm_offset: 0.0 };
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

    /// Refuses the tensors of a model's own files that its description has not taken.
    pub fn refuse_unused_in_model(&self, with_draft: bool) -> Result<()> {
        // Draft layers change no text, so those that are not run may be left.
        let idle_drafts = self.depth()? + usize::from(with_draft)..self.size("block_count")?;
        self.tensors.refuse_unused(|name| {
            draft::is_copy(name) || block_of(name).is_some_and(|block| idle_drafts.contains(&block))
        })
    }

    /// A number above zero, which may have a default.
    pub fn positive(&self, key: &str, default: Option<f32>) -> Result<f32> {
        let number = self.get(key)?.or(default).map_or_else(|| self.require(key), Ok)?;
        ensure!(number > 0.0 && number.is_finite(), "{} is {number}; convert the model again", self.key(key));
        Ok(number)
    }

    pub fn rope(&self) -> Result<Rope> {
        let head_width = self.head_width()?;
        let rotated = self.get("rope.dimension_count")?.unwrap_or(head_width);
        // The indexer's heads turn too, and an interleaved file's rows are reordered by whole heads.
        let supported = self.traits.rotated_values.unwrap_or(head_width);
        self.require_supported("rope.dimension_count", rotated, &[supported])?;
        let stretches = self.get::<f32>("rope.scaling.factor")?.is_some_and(|factor| factor != 0.0 && factor != 1.0);
        // A factor without a type is linear, as llama.cpp reads it.
        let yarn = match self.get("rope.scaling.type")?.unwrap_or("linear") {
            "none" => None,
            "linear" if !stretches => None,
            "yarn" => Some(Yarn {
                factor: self.positive("rope.scaling.factor", None)?.max(1.0),
                original_context: self.size("rope.scaling.original_context_length")?,
            }),
            other => {
                let key = self.key("rope.scaling");
                return Err(unsupported!("RoPE scaling `{other}` ({key}.*) is not supported; use a model without it"));
            }
        };
        let pairs = rotated / 2;
        let divisors = self.has("rope_freqs").then(|| self.vector("rope_freqs.weight", &[pairs])).transpose()?;
        Ok(Rope { pairs, base: self.positive("rope.freq_base", Some(10_000.0))?, divisors, yarn })
    }

    /// The embedding and the head.
    pub fn vocabulary_matrices(&self) -> Result<(Tensor, Tensor)> {
        let vocabulary = self.tensors.take("token_embd.weight")?.outputs();
        support!(vocabulary <= MAX_SIZE, "a vocabulary of {vocabulary} tokens is not supported");
        // The embedding is looked up and not multiplied, so nothing could apply a scale to it.
        let embedding = self.tensor("token_embd.weight", &[self.width, vocabulary])?;
        let head = if self.has("output") { self.matrix("output", self.width, vocabulary)? } else { embedding.clone() };
        Ok((embedding, head))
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
        support!((1..=limit).contains(&size), "{} is {size}, but only 1 to {limit} is supported", self.key(key));
        Ok(size)
    }

    /// The length of a row of activations.
    fn width_key(&self, key: &str) -> Result<usize> {
        let width = self.size(key)?;
        support!(width.is_multiple_of(8), "{} is {width}, but only multiples of 8 are supported", self.key(key));
        Ok(width)
    }

    /// A size that the kernels fix.
    fn fixed(&self, key: &str, supported: usize) -> Result<usize> {
        self.require_supported(key, self.require(key)?, &[supported])
    }

    fn require_supported(&self, key: &str, size: usize, supported: &[usize]) -> Result<usize> {
        support!(supported.contains(&size), "{} is {size}, but the supported values are {supported:?}", self.key(key));
        Ok(size)
    }

    fn head_width(&self) -> Result<usize> {
        let width = self.get("attention.key_length")?.unwrap_or(self.width / self.size("attention.head_count")?);
        self.require_supported("attention.key_length", width, &[64, 128, 256])
    }

    fn has(&self, stem: &str) -> bool {
        self.tensors.has(&format!("{stem}.weight"))
    }

    /// A tensor of this shape, give or take trailing axes of one.
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.tensors.take(name)?;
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
        self.scaled(stem, &[inputs, outputs])
    }

    /// A matrix or a stack of them, with the factors of its `.scale` tensor if it has one.
    fn scaled(&self, stem: &str, shape: &[usize]) -> Result<Tensor> {
        let (weights, name) = (self.tensor(&format!("{stem}.weight"), shape)?, format!("{stem}.scale"));
        if !self.tensors.has(&name) {
            return Ok(weights);
        }
        let format = weights.format();
        support!(
            format.scaled().is_some(),
            "tensor {name} scales weights of type {format}, which is not supported; use another quantisation"
        );
        let scales = self.vector(&name, &[shape.get(2).copied().unwrap_or(1)])?;
        ensure!(scales.iter().all(|scale| scale.is_finite()), "tensor {name} is not finite; convert the model again");
        Ok(weights.with_scales(scales))
    }

    /// Matrices that read the same input, by stem and outputs. A file may join them, in this order, as `joined`.
    fn side_by_side<const N: usize>(
        &self,
        joined: &str,
        inputs: usize,
        parts: [(String, usize); N],
    ) -> Result<[Tensor; N]> {
        let all = parts.iter().map(|(_, outputs)| outputs).sum();
        let mut rest = self.has(joined).then(|| self.matrix(joined, inputs, all)).transpose()?;
        let matrices = parts.iter().map(|(stem, outputs)| match rest.take() {
            Some(joined) => {
                let (first, second) = joined.split_rows(*outputs);
                rest = Some(second);
                Ok(first)
            }
            None => self.matrix(stem, inputs, *outputs),
        });
        Ok(matrices.collect::<Result<Vec<_>>>()?.try_into().expect("there is a matrix for each part"))
    }

    /// A small tensor's values, or none if only its header is at hand.
    fn vector(&self, name: &str, shape: &[usize]) -> Result<Vector> {
        let tensor = self.tensor(name, shape)?;
        Ok(if tensor.has_file() { tensor.to_floats().into() } else { Vector::default() })
    }

    fn norm(&self, stem: &str, width: usize) -> Result<Vector> {
        Ok(self.vector(&format!("{stem}.weight"), &[width])?.iter().map(|weight| weight + self.norm_offset).collect())
    }
}

/// The number in a name that starts with `blk.N.`.
fn block_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}
