//! Finds and describes a draft layer, in a model's own file or in any of the layouts that draft files have.

use std::path::{Path, PathBuf};

use super::{Describer, by_name, hugging_face};
use crate::error::{Result, ensure, invalid};
use crate::files::{FileKind, companions};
use crate::gguf::{Gguf, Metadata};
use crate::layers::DraftLayer;
use crate::model::{Architecture, Model};

/// The architecture of draft files that keep Hugging Face's names and have no sizes of their own.
const BARE_ARCHITECTURE: &str = "qwen4exp-mtp";

impl Describer<'_> {
    /// The draft layer that follows the main layers, if there is one.
    pub fn draft(&self) -> Result<Option<DraftLayer>> {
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
        Ok(Some(DraftLayer {
            embedding_norm: self.norm(&name("enorm"), self.width)?,
            hidden_norm: self.norm(&name("hnorm"), self.architecture.streams() * self.width)?,
            embedding_projection,
            hidden_projection,
            layer: self.layer(index, false)?,
            head_read: self.read(&mixer, &name("shared_head_norm"), false)?,
        }))
    }
}

/// Reads `model`'s draft layer from a file.
pub(crate) fn open(model: &Model, path: &Path) -> Result<DraftLayer> {
    describe(model, &Gguf::open(path)?).map_err(|cause| {
        invalid!("{} is not a draft layer for {}: {cause}. Give that model's own, or none", path.display(), model.name)
    })
}

fn describe(model: &Model, file: &Gguf) -> Result<DraftLayer> {
    let depth = model.layers.len();
    let bare = file.metadata.get("general.architecture")? == Some(BARE_ARCHITECTURE);
    let describer = if bare && model.architecture == Architecture::Qwen4Exp {
        Describer { norm_offset: 1.0, ..Describer::new(model.metadata(), hugging_face::draft(&file.tensors, depth))? }
    } else {
        Describer::new(&file.metadata, by_name(&file.tensors))?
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
    describer.draft()?.ok_or_else(|| invalid!("it holds no draft tensors"))
}

/// The first fitting `mtp-*.gguf` beside the model, or in a folder `MTP` there or one level up.
pub(crate) fn find(model: &Model) -> Option<(PathBuf, DraftLayer)> {
    let mut refusal = None;
    for candidate in companions(&model.files()[0], FileKind::Draft) {
        match open(model, &candidate) {
            Ok(layer) => return Some((candidate, layer)),
            Err(error) => refusal = refusal.or(Some(error)),
        }
    }
    tracing::warn!("going on without a draft layer: {}", refusal?);
    None
}
