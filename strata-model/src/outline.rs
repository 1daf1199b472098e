//! Whether a model can be run, told from its files' headers before they are downloaded.

use std::path::Path;

use crate::architecture::Architecture;
use crate::describe::{draft, hugging_face, keys, ngram_table, vision};
use crate::error::{Error, Result};
use crate::gguf::{Gguf, Header};
use crate::model::Description;
use crate::tokenizer::Tokenizer;

/// A model whose headers pass every check of [`Model::open`](crate::Model::open) and of its tokenizer.
#[derive(Clone, Debug)]
pub struct Outline {
    /// Its tensors have no file, so it must never become a `Model`.
    description: Description,
    needs_ngram_table: bool,
}

impl Outline {
    /// Checks a model by the headers of all its shards, in order.
    pub fn check(shards: &[Header]) -> Result<Self> {
        let mut source = Gguf::from_headers(shards)?;
        let needs_ngram_table = ngram_table::is_missing(&source)?;
        if needs_ngram_table {
            source.tensors.push(ngram_table::stand_in(&source.metadata)?);
        }
        let description = Description::new(source, None, true)?;
        check_tokenizer(&shards[0])?;
        Ok(Self { description, needs_ngram_table })
    }

    /// Checks what a model's first shard shows by itself: the architecture, the keys, the tokenizer, and the storage
    /// types of the tensors that it holds.
    pub fn check_first(shard: &Header) -> Result<()> {
        shard.contents().require_model()?;
        keys::refuse_other_arithmetic(&shard.metadata, &Architecture::of(&shard.metadata)?.to_string())?;
        shard.place_tensors(None)?;
        check_tokenizer(shard)
    }

    /// Checks the configuration and the tokenizer of a safetensors model, in a folder that need not hold its weights.
    pub fn check_folder(folder: &Path) -> Result<()> {
        hugging_face::read_config(folder)?;
        Tokenizer::from_folder(folder).map(drop).map_err(|cause| Error::Unsupported(cause.to_string()))
    }

    /// The model's family.
    pub fn architecture(&self) -> Architecture {
        self.description.architecture
    }

    /// Whether the model's own files hold a draft layer.
    pub fn has_draft(&self) -> bool {
        self.description.draft.is_some()
    }

    /// Whether the model needs an n-gram table that its own files do not hold.
    pub fn needs_ngram_table(&self) -> bool {
        self.needs_ngram_table
    }

    /// Checks that a draft file, given by the headers of its shards, fits the model.
    pub fn check_draft(&self, shards: &[Header]) -> Result<()> {
        draft::describe(&self.description, &Gguf::from_headers(shards)?).map(drop)
    }

    /// Checks that a vision tower fits the model.
    pub fn check_tower(&self, header: &Header) -> Result<()> {
        vision::check_fit(&self.description, &vision::describe(&Gguf::from_header(header)?)?)
    }

    /// Checks that a file of an n-gram table fits the model.
    pub fn check_ngram_table(&self, header: &Header) -> Result<()> {
        let mut source = Gguf::clone(&self.description.source);
        ngram_table::attach(&mut source, Gguf::from_header(header)?)?;
        Description::new(source, None, false).map(drop)
    }
}

fn check_tokenizer(first: &Header) -> Result<()> {
    Tokenizer::from_gguf(&first.metadata).map(drop).map_err(|cause| Error::Unsupported(cause.to_string()))
}
