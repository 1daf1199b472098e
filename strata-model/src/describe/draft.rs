//! Finds and describes a draft layer, in a model's own file or in any of the layouts that draft files have.

use super::{Describer, Inventory, block_of, hugging_face};
use crate::architecture::Architecture;
use crate::error::{Result, ensure, invalid};
use crate::files::{FileKind, companions};
use crate::gguf::{Gguf, Metadata};
use crate::layers::DraftLayer;
use crate::model::{Description, Model};

/// The architecture of draft files that keep Hugging Face's names and have no sizes of their own.
const BARE_ARCHITECTURE: &str = "qwen4exp-mtp";

/// What a draft layer may bring along of the model's own: the embedding, the head and the norm before it.
const COPIES: [&str; 3] = [".nextn.embed_tokens.", ".nextn.shared_head_head.", ".nextn.shared_head_norm."];
/// What a draft file holds outside its blocks, so that llama.cpp can load it like a model.
const MODEL_PARTS: [&str; 6] =
    ["token_embd.", "output.", "output_norm.", "output_hc_", "rope_freqs.", "per_layer_token_embd."];

pub(super) fn is_copy(name: &str) -> bool {
    COPIES.iter().any(|part| name.contains(part))
}

impl Describer<'_> {
    /// The draft layer that follows the main layers, if there is one.
    pub fn draft(&self) -> Result<Option<DraftLayer>> {
        if !self.traits.takes_draft {
            return Ok(None);
        }
        let index = self.depth()?;
        let name = |name: &str| format!("blk.{index}.nextn.{name}");
        let (embedding_projection, hidden_projection) = if self.has(&name("eh_proj")) {
            self.matrix(&name("eh_proj"), 2 * self.width, self.width)?.halve_columns()?
        } else if self.has(&name("fc_hidden")) {
            let square = |stem| self.matrix(&name(stem), self.width, self.width);
            (square("fc_embedding")?, square("fc_hidden")?)
        } else {
            return Ok(None);
        };
        let mixer = if self.has(&name("hc_head_norm")) { name("hc_head") } else { "output_hc".to_owned() };
        let norm =
            if self.has(&name("shared_head_norm")) { name("shared_head_norm") } else { "output_norm".to_owned() };
        Ok(Some(DraftLayer {
            embedding_norm: self.norm(&name("enorm"), self.width)?,
            hidden_norm: self.norm(&name("hnorm"), self.traits.streams * self.width)?,
            embedding_projection,
            hidden_projection,
            layer: self.layer(index, false)?,
            head_read: self.read(&mixer, &norm, false)?,
        }))
    }
}

/// Reads `model`'s draft layer from a file.
pub(crate) fn describe(model: &Description, file: &Gguf) -> Result<DraftLayer> {
    let depth = model.layers.len();
    let bare = file.metadata.get("general.architecture")? == Some(BARE_ARCHITECTURE);
    let describer = if bare && model.architecture == Architecture::Qwen4Exp {
        Describer { norm_offset: 1.0, ..Describer::new(model.metadata(), hugging_face::draft(&file.tensors, depth))? }
    } else {
        Describer::new(&file.metadata, Inventory::new(&file.tensors))?
    };
    let (architecture, width, layers) = (describer.architecture, describer.width, describer.depth()?);
    ensure!(
        (architecture, width, layers) == (model.architecture, model.width, depth),
        "it is for a {architecture} of {layers} layers and width {width}, not a {} of {depth} and {}",
        model.architecture,
        model.width
    );
    let tokens = |metadata: &Metadata| {
        metadata.get::<Vec<&str>>("tokenizer.ggml.tokens").map(|tokens| tokens.map(|tokens| tokens.len()))
    };
    if let (Some(theirs), Some(ours)) = (tokens(&file.metadata)?, tokens(model.metadata())?) {
        ensure!(theirs == ours, "its vocabulary has {theirs} tokens, not {ours}");
    }
    let layer = describer.draft()?.ok_or_else(|| invalid!("it holds no draft tensors"))?;
    describer.tensors.refuse_unused(|name| match block_of(name) {
        Some(block) => block != depth || is_copy(name),
        None => MODEL_PARTS.iter().any(|part| name.starts_with(part)),
    })?;
    Ok(layer)
}

/// The model with the first fitting draft file beside it, or in a folder `MTP` there or one level up.
pub(crate) fn find(model: &Model) -> Option<Model> {
    if !model.architecture.traits().takes_draft {
        return None;
    }
    let mut refusal = None;
    for candidate in companions(&model.files()[0], FileKind::Draft) {
        match model.with_draft(candidate) {
            Ok(model) => return Some(model),
            Err(error) => refusal = refusal.or(Some(error)),
        }
    }
    tracing::warn!("going on without a draft layer: {}", refusal?);
    None
}
