//! A whole model: opening it from its files, and what it is made of.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use strata_kernels::ops::STREAMS;

use crate::describe::{Describer, by_name, draft, hugging_face, vision};
use crate::error::{Result, ensure, invalid};
use crate::files::{self, Weights};
use crate::gguf::{Gguf, Metadata};
use crate::layers::{DraftLayer, Layer, Ple, Read};
use crate::rope::Rope;
use crate::tensor::Tensor;
use crate::tokenizer::Kind;
use crate::vision::Vision;

/// A family of models. It displays as its GGUF name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    /// Qwen3.8-Flash-Next.
    Qwen4Exp,
    /// Dense Qwen3.5.
    Qwen35,
    /// Qwen3.5 and Qwen3.6 with experts.
    Qwen35Moe,
    /// Llama and its likes, such as SmolLM2.
    Llama,
}

impl Architecture {
    pub(crate) fn from_name(name: &str) -> Result<Self> {
        let all = [Self::Qwen4Exp, Self::Qwen35, Self::Qwen35Moe, Self::Llama];
        all.into_iter().find(|architecture| architecture.to_string() == name).ok_or_else(|| {
            invalid!("architecture `{name}` is not supported; use a qwen4exp, qwen35, qwen35moe or llama model")
        })
    }

    /// Streams in the residual.
    pub fn streams(self) -> usize {
        if self == Self::Qwen4Exp { STREAMS as usize } else { 1 }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The sampling settings that a model's makers recommend, where its files give them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RecommendedSampling {
    /// Divides the logits.
    pub temperature: Option<f32>,
    /// Keeps the likeliest tokens, up to this share of the probability.
    pub top_p: Option<f32>,
    /// Keeps this many of the likeliest tokens.
    pub top_k: Option<u32>,
    /// Keeps tokens that are at least this likely, relative to the likeliest.
    pub min_p: Option<f32>,
}

/// Where a model's draft layer comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Draft {
    /// The model's own file, or else an `mtp-*.gguf` beside it or in a nearby folder `MTP`, if one fits.
    #[default]
    Find,
    /// This file, which must fit.
    File(PathBuf),
    /// Nowhere.
    None,
}

/// A model's description. Its matrices stay in their files, so opening and cloning are quick.
#[derive(Clone, Debug)]
pub struct Model {
    /// The name that the model gives itself, or else its file's.
    pub name: String,
    /// Its family.
    pub architecture: Architecture,
    /// Values in one stream of the residual.
    pub width: usize,
    /// Rows of the embedding and of the head.
    pub vocabulary: usize,
    /// Ids from here up only pad the vocabulary, and must never be sampled.
    pub sampled_vocabulary: usize,
    /// The longest sequence that it was made for.
    pub context_length: usize,
    /// Added to the mean square in every norm.
    pub epsilon: f32,
    /// How positions are encoded.
    pub rope: Rope,
    /// How its makers suggest sampling.
    pub sampling: RecommendedSampling,
    /// One row a token.
    pub embedding: Tensor,
    /// The layers, in order.
    pub layers: Vec<Layer>,
    /// Makes the head's input.
    pub head_read: Read,
    /// To the logits. It may be the embedding.
    pub head: Tensor,
    /// The layer that guesses further tokens.
    pub draft: Option<DraftLayer>,
    /// The draft layer's file, if it has one of its own.
    pub draft_file: Option<PathBuf>,
    /// The tower that reads pictures: a `*mmproj*.gguf` beside the model or one level up, if one fits.
    pub vision: Option<Vision>,
    source: Arc<Gguf>,
    folder: Option<PathBuf>,
}

impl Model {
    /// Opens a GGUF file, any of its shards, or a folder that holds one model as GGUF or safetensors.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, Draft::Find)
    }

    /// Like [`Self::open`], with a choice of draft layer.
    pub fn open_with(path: impl AsRef<Path>, draft: Draft) -> Result<Self> {
        let path = path.as_ref();
        let (source, folder) = open_source(path)?;
        let mut model = Self::describe(source, folder, draft == Draft::Find).map_err(|error| error.in_file(path))?;
        let separate = match draft {
            Draft::File(path) => Some((path.clone(), draft::open(&model, &path)?)),
            Draft::Find if model.draft.is_none() && model.architecture != Architecture::Llama => draft::find(&model),
            Draft::Find | Draft::None => None,
        };
        if let Some((path, layer)) = separate {
            (model.draft_file, model.draft) = (Some(path), Some(layer));
        }
        model.vision = vision::find(&model);
        Ok(model)
    }

    /// Takes the vision tower from this file, which must fit.
    pub fn with_vision(self, path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { vision: Some(vision::open_for(&self, path.as_ref())?), ..self })
    }

    fn describe(source: Gguf, folder: Option<PathBuf>, with_own_draft: bool) -> Result<Self> {
        let source = Arc::new(source);
        let metadata = &source.metadata;
        let tensors = if folder.is_some() { hugging_face::llama(&source.tensors) } else { by_name(&source.tensors) };
        let has_layers = tensors.keys().any(|name| name.starts_with("blk.0."));
        ensure!(
            has_layers || !tensors.keys().any(|name| name.contains(".nextn.") || name.starts_with("mtp.")),
            "this is only a draft layer; give the main model, which finds it if they share a folder"
        );
        let mut describer = Describer::new(metadata, tensors)?;
        describer.interleaved_heads &= folder.is_none();
        let (embedding, head) = describer.vocabulary_matrices()?;
        Ok(Self {
            name: metadata.get("general.name")?.map_or_else(|| files::model_name(&source.paths[0]), <&str>::into),
            architecture: describer.architecture,
            width: describer.width,
            vocabulary: embedding.outputs(),
            sampled_vocabulary: used_tokens(metadata)?.unwrap_or(usize::MAX).min(embedding.outputs()),
            context_length: describer.size("context_length")?,
            epsilon: describer.epsilon()?,
            rope: describer.rope()?,
            sampling: RecommendedSampling {
                temperature: metadata.get("general.sampling.temp")?,
                top_p: metadata.get("general.sampling.top_p")?,
                top_k: metadata.get::<i64>("general.sampling.top_k")?.map(|top_k| top_k.try_into().unwrap_or(0)),
                min_p: metadata.get("general.sampling.min_p")?,
            },
            embedding,
            layers: describer.layers()?,
            head_read: describer.head_read()?,
            head,
            draft: if with_own_draft { describer.draft()? } else { None },
            draft_file: None,
            vision: None,
            source: source.clone(),
            folder,
        })
    }

    /// The GGUF metadata. A safetensors model has only its sizes here.
    pub fn metadata(&self) -> &Metadata {
        &self.source.metadata
    }

    /// The folder of a safetensors model.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// The files that hold the weights, but for a separate draft layer's.
    pub fn files(&self) -> &[PathBuf] {
        &self.source.paths
    }

    /// Every tensor of [`Self::files`], as stored.
    pub fn tensors(&self) -> &[Tensor] {
        &self.source.tensors
    }

    /// The layers, and then the draft layer.
    pub fn all_layers(&self) -> impl Iterator<Item = &Layer> {
        self.layers.iter().chain(self.draft.as_ref().map(|draft| &draft.layer))
    }

    /// The n-gram embedding, which at most one layer has.
    pub fn ple(&self) -> Option<&Ple> {
        self.layers.iter().find_map(|layer| layer.ple.as_ref())
    }
}

/// How many tokens come before the padding at the end of a GGUF's vocabulary.
fn used_tokens(metadata: &Metadata) -> Result<Option<usize>> {
    let kinds: Vec<u32> = metadata.get("tokenizer.ggml.token_type")?.unwrap_or_default();
    Ok(kinds.into_iter().rposition(|kind| Kind::from_gguf(kind) != Kind::Unused).map(|last| last + 1))
}

/// The model's keys and tensors, and its folder if they come from safetensors.
fn open_source(path: &Path) -> Result<(Gguf, Option<PathBuf>)> {
    match files::find_weights(path)? {
        Weights::Gguf(file) => Ok((Gguf::open(file)?, None)),
        Weights::Safetensors { folder, files } => {
            let (metadata, tensors) = (hugging_face::read_config(&folder)?, hugging_face::read_tensors(&files)?);
            Ok((Gguf { metadata, tensors, paths: files }, Some(folder)))
        }
    }
}
