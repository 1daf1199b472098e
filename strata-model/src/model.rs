//! A whole model: opening it from its files, and what it is made of.

use std::fs::File;
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crate::architecture::Architecture;
use crate::chat::ChatTemplate;
use crate::describe::{Describer, Inventory, draft, hugging_face, ngram_table, vision};
use crate::error::{ChatError, Result, ensure};
use crate::files::{self, Weights};
use crate::gguf::{Gguf, Metadata};
use crate::layers::{DraftLayer, Layer, Ple, Read};
use crate::mapped::MappedFile;
use crate::rope::{Rope, Yarn};
use crate::tensor::Tensor;
use crate::tokenizer::Kind;
use crate::vision::Vision;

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
#[non_exhaustive]
pub enum Draft {
    /// The model's own file, or else an `mtp-*.gguf` beside it or in a nearby folder `MTP`, if one fits.
    #[default]
    Find,
    /// This file, which must fit.
    File(PathBuf),
    /// Nowhere.
    None,
}

/// Where the parts of a model come from that may have files of their own. A [`Draft`] converts into it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Companions {
    /// The draft layer.
    pub draft: Draft,
    /// A file that holds only an n-gram table, which takes the place of any in the model. Without it, a model that
    /// lacks its table takes the one beside it.
    pub ngram_table: Option<PathBuf>,
}

impl From<Draft> for Companions {
    fn from(draft: Draft) -> Self {
        Self { draft, ..Self::default() }
    }
}

/// A model whose files have been checked. Its matrices stay in their files, so opening and cloning are quick.
///
/// Its [`Description`] can be read through it:
///
/// ```no_run
/// let model = strata_model::Model::open("model.gguf").unwrap();
/// println!("{} has {} layers", model.name, model.layers.len());
/// ```
///
/// The kernels rely on the sizes that were checked, so it cannot be changed:
///
/// ```compile_fail,E0594
/// let mut model = strata_model::Model::open("model.gguf").unwrap();
/// model.vocabulary *= 1000;
/// ```
#[derive(Clone, Debug)]
pub struct Model(Arc<Description>);

impl Deref for Model {
    type Target = Description;

    fn deref(&self) -> &Description {
        &self.0
    }
}

/// What a model is made of.
#[derive(Clone, Debug)]
pub struct Description {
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
    /// How many more come before them, if this is only a [part](Model::part) of a model.
    pub layers_before: usize,
    /// How many more come after them.
    pub layers_after: usize,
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
    pub(crate) source: Arc<Gguf>,
    folder: Option<PathBuf>,
    draft_shards: Vec<Arc<MappedFile>>,
    /// Compiled when it is first asked for.
    pub(crate) template: OnceLock<Result<Option<ChatTemplate>, ChatError>>,
}

impl Model {
    /// Opens a GGUF file, any of its shards, or a folder that holds one model as GGUF or safetensors.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, Draft::Find)
    }

    /// Like [`Self::open`], with a choice of [`Draft`] or of all [`Companions`].
    pub fn open_with(path: impl AsRef<Path>, companions: impl Into<Companions>) -> Result<Self> {
        let (path, Companions { draft, ngram_table }) = (path.as_ref(), companions.into());
        let (mut source, folder) = open_source(path)?;
        let in_file = |error: crate::Error| error.in_file(path);
        match ngram_table {
            Some(table) => ngram_table::open(&mut source, &table)?,
            None if ngram_table::is_missing(&source).map_err(in_file)? => ngram_table::find(&mut source)?,
            None => {}
        }
        let mut description = Description::new(source, folder, draft == Draft::Find).map_err(in_file)?;
        description.vision = vision::find(&description);
        let model = Self(Arc::new(description));
        match draft {
            Draft::File(path) => model.with_draft(path),
            Draft::Find if model.draft.is_none() => Ok(draft::find(&model).unwrap_or(model)),
            Draft::Find | Draft::None => Ok(model),
        }
    }

    /// The same model with the draft layer in this file, which must fit.
    pub fn with_draft(&self, path: impl AsRef<Path>) -> Result<Self> {
        let (path, name) = (path.as_ref(), &self.name);
        let file = Gguf::open(path)?;
        let layer = draft::describe(self, &file).map_err(|error| {
            error.reworded(|cause| {
                format!("{} is not a draft layer for {name}: {cause}. Give that model's own, or none", path.display())
            })
        })?;
        Ok(self.with(|model| {
            (model.draft, model.draft_file, model.draft_shards) = (Some(layer), Some(path.to_owned()), file.files);
        }))
    }

    /// The same model with the vision tower in this file, which must fit.
    pub fn with_vision(&self, path: impl AsRef<Path>) -> Result<Self> {
        let vision = vision::open_for(self, path.as_ref())?;
        Ok(self.with(|model| model.vision = Some(vision)))
    }

    /// The same model with its context stretched.
    #[must_use]
    pub fn with_yarn(&self, yarn: Yarn) -> Self {
        self.with(|model| model.rope.yarn = Some(yarn))
    }

    /// Only the first `count` layers, or at least one, and no draft layer. Its text means nothing, but it takes less
    /// memory, and two devices should still agree on its logits.
    #[must_use]
    pub fn first_layers(&self, count: usize) -> Self {
        self.with(|model| {
            model.layers.truncate(count.max(1));
            (model.draft, model.draft_file) = (None, None);
        })
    }

    /// A run of its layers, for one of several devices that share the model. The draft layer goes with the last
    /// layer. Panics if the run is empty or out of range.
    #[must_use]
    pub fn part(&self, layers: Range<usize>) -> Self {
        assert!(!layers.is_empty(), "a part needs a layer");
        self.with(|model| {
            model.layers = self.layers[layers.clone()].to_vec();
            model.layers_before += layers.start;
            model.layers_after += self.layers.len() - layers.end;
            model.draft.take_if(|_| layers.end < self.layers.len());
        })
    }

    /// The same model with another chat template in place of its own.
    #[must_use]
    pub fn with_chat_template(&self, template: ChatTemplate) -> Self {
        self.with(|model| model.template = Ok(Some(template)).into())
    }

    fn with(&self, change: impl FnOnce(&mut Description)) -> Self {
        let mut description = Description::clone(self);
        change(&mut description);
        Self(Arc::new(description))
    }

    /// Every file of weights that the model reads: [`Description::files`], and its draft layer's and tower's.
    pub fn all_files(&self) -> impl Iterator<Item = &Path> {
        self.mapped_files().map(|file| file.path.as_path())
    }

    /// The same files as they were opened, whatever their paths have come to name since.
    pub fn open_files(&self) -> impl Iterator<Item = &File> {
        self.mapped_files().map(|mapped| &mapped.file)
    }

    /// Gives [`Error::Changed`](crate::Error::Changed) if any of those files has been written to since it was opened.
    /// If this passes, all that was read before it is sound. It costs one system call a file.
    pub fn check_unchanged(&self) -> Result<()> {
        self.mapped_files().try_for_each(|file| file.check_unchanged())
    }

    fn mapped_files(&self) -> impl Iterator<Item = &Arc<MappedFile>> {
        let tower = self.vision.iter().flat_map(|tower| &tower.mapped);
        self.source.files.iter().chain(&self.draft_shards).chain(tower)
    }
}

impl Description {
    pub(crate) fn new(source: Gguf, folder: Option<PathBuf>, with_own_draft: bool) -> Result<Self> {
        source.contents().require_model()?;
        let source = Arc::new(source);
        let metadata = &source.metadata;
        let is_gguf = folder.is_none();
        let tensors = if is_gguf { Inventory::new(&source.tensors) } else { hugging_face::llama(&source.tensors) };
        let mut describer = Describer::new(metadata, tensors)?;
        describer.traits.interleaved_heads &= is_gguf;
        let (embedding, head) = describer.vocabulary_matrices()?;
        let file_name = || source.paths.first().map_or_else(|| "this model".to_owned(), |file| files::model_name(file));
        let description = Self {
            name: metadata.get("general.name")?.map_or_else(file_name, <&str>::into),
            architecture: describer.architecture,
            width: describer.width,
            vocabulary: embedding.outputs(),
            sampled_vocabulary: used_tokens(metadata)?.unwrap_or(usize::MAX).min(embedding.outputs()),
            context_length: describer.size("context_length")?,
            epsilon: describer.positive("attention.layer_norm_rms_epsilon", None)?,
            rope: describer.rope()?,
            sampling: RecommendedSampling {
                temperature: finite(metadata, "general.sampling.temp")?,
                top_p: finite(metadata, "general.sampling.top_p")?,
                top_k: metadata.get::<i64>("general.sampling.top_k")?.map(|top_k| top_k.try_into().unwrap_or(0)),
                min_p: finite(metadata, "general.sampling.min_p")?,
            },
            embedding,
            layers: describer.layers()?,
            layers_before: 0,
            layers_after: 0,
            head_read: describer.head_read()?,
            head,
            draft: if with_own_draft { describer.draft()? } else { None },
            draft_file: None,
            vision: None,
            source: source.clone(),
            folder,
            draft_shards: Vec::new(),
            template: OnceLock::new(),
        };
        describer.refuse_unused_in_model(description.draft.is_some())?;
        Ok(description)
    }

    /// The GGUF metadata. A safetensors model has only its sizes here.
    pub fn metadata(&self) -> &Metadata {
        &self.source.metadata
    }

    /// The folder of a safetensors model.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// The model's shards, and then its n-gram table if that has a file of its own.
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

    /// Whether its layers start from the embedding. Those of a later [part](Model::part) start from a residual.
    pub fn is_first_part(&self) -> bool {
        self.layers_before == 0
    }

    /// Whether its layers lead to the head. Those of an earlier [part](Model::part) leave a residual.
    pub fn is_last_part(&self) -> bool {
        self.layers_after == 0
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
        Weights::Safetensors { folder, files } => Ok((hugging_face::read(&folder, &files)?, Some(folder))),
    }
}

/// A number that a file may leave out.
fn finite(metadata: &Metadata, key: &str) -> Result<Option<f32>> {
    let number = metadata.get::<f32>(key)?;
    ensure!(number.is_none_or(f32::is_finite), "{key} is not a finite number; convert the model again");
    Ok(number)
}
