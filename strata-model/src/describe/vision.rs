//! Finds and describes a vision tower's file.

use std::path::Path;
use std::sync::Arc;

use strata_kernels::ops::MAX_PATCH_HEAD_WIDTH;

use super::{Describer, Inventory, keys};
use crate::architecture::Architecture;
use crate::error::{Error, Result, ensure, invalid, support};
use crate::files::{FileKind, companions};
use crate::gguf::Gguf;
use crate::model;
use crate::vision::{Block, Description, LayerNorm, Linear, Vision};

/// How many rotated pairs follow a picture's time, row and column. The kernels deal them out in turn.
const ROPE_SECTIONS: [usize; 3] = [11, 11, 10];

pub(crate) fn open(path: &Path) -> Result<Vision> {
    Ok(Vision(Arc::new(describe(&Gguf::open(path)?).map_err(|error| error.in_file(path))?)))
}

/// The tower in a file, if it makes rows for this model.
pub(crate) fn open_for(model: &model::Description, path: &Path) -> Result<Vision> {
    let vision = open(path)?;
    check_fit(model, &vision).map_err(|error| error.in_file(path))?;
    Ok(vision)
}

pub(crate) fn check_fit(model: &model::Description, tower: &Description) -> Result<()> {
    let width = tower.merger_down.weights.outputs();
    ensure!(
        width == model.width && model.architecture.traits().takes_pictures,
        "this is a vision tower for a Qwen model of width {width}, not for {}. Give that model's own, or none",
        model.name
    );
    let key = format!("{}.rope.dimension_sections", model.architecture);
    let sections: Option<Vec<usize>> = model.metadata().get(&key)?;
    support!(
        sections.is_none_or(|sections| sections.starts_with(&ROPE_SECTIONS)),
        "pictures are supported only if the model's {key} is {ROPE_SECTIONS:?}; give no tower"
    );
    Ok(())
}

/// The first fitting `*mmproj*.gguf` beside the model or one level up.
pub(crate) fn find(model: &model::Description) -> Option<Vision> {
    if !model.architecture.traits().takes_pictures {
        return None;
    }
    let mut refusal = None;
    for candidate in companions(&model.files()[0], FileKind::Tower) {
        match open_for(model, &candidate) {
            Ok(tower) => return Some(tower),
            Err(error @ Error::Unsupported(_)) => refusal = refusal.or(Some(error)),
            // Other models' towers often share a folder, and call for no word.
            Err(_) => {}
        }
    }
    tracing::warn!("going on without a vision tower: {}", refusal?);
    None
}

pub(crate) fn describe(file: &Gguf) -> Result<Description> {
    let metadata = &file.metadata;
    ensure!(
        metadata.get("clip.projector_type")? == Some("qwen3vl_merger"),
        "this is not a vision tower of type qwen3vl_merger; give the model's mmproj file"
    );
    let deepstack: Vec<bool> = metadata.get("clip.vision.is_deepstack_layers")?.unwrap_or_default();
    support!(
        !deepstack.contains(&true),
        "towers with deepstack layers are not supported; give the model's mmproj file"
    );
    keys::refuse_other_arithmetic(metadata, "clip")?;
    let tower =
        Describer::with_prefix(Architecture::Qwen4Exp, "clip.vision".into(), metadata, Inventory::new(&file.tensors))?;
    let (width, heads, hidden) =
        (tower.width, tower.size("attention.head_count")?, tower.width_key("feed_forward_length")?);
    support!(
        width.is_multiple_of(8 * heads) && width / heads <= MAX_PATCH_HEAD_WIDTH as usize,
        "{heads} heads share a width of {width}, \
         but only multiples of 8 up to {MAX_PATCH_HEAD_WIDTH} each are supported"
    );
    let side = tower.fixed("patch_size", Vision::PATCH_SIDE)?;
    tower.fixed("spatial_merge_size", Vision::CELL_SIDE / side)?;
    let position_side = tower.size("image_size")? / side;
    let colours = |key: &str| {
        let values: Vec<f32> = tower.require(key)?;
        values.try_into().map_err(|_| invalid!("{} must have three values; convert the tower again", tower.key(key)))
    };
    let patch_weights = |name| tower.tensor(name, &[side, side, 3, width]).map(|tensor| tensor.into_matrix(width));
    let block = |index: usize| {
        let stem = |name: &str| format!("v.blk.{index}.{name}");
        Ok(Block {
            attention_norm: tower.layer_norm(&stem("ln1"))?,
            qkv: tower.linear(&stem("attn_qkv"), width, 3 * width)?,
            attention_output: tower.linear(&stem("attn_out"), width, width)?,
            ffn_norm: tower.layer_norm(&stem("ln2"))?,
            up: tower.linear(&stem("ffn_up"), width, hidden)?,
            down: tower.linear(&stem("ffn_down"), hidden, width)?,
        })
    };
    let description = Description {
        file: file.paths.first().cloned().unwrap_or_default(),
        width,
        heads,
        epsilon: tower.positive("attention.layer_norm_epsilon", None)?,
        colour_mean: colours("image_mean")?,
        colour_deviation: colours("image_std")?,
        patch_weights: [patch_weights("v.patch_embd.weight")?, patch_weights("v.patch_embd.weight.1")?],
        patch_bias: tower.vector("v.patch_embd.bias", &[width])?,
        positions: tower.vector("v.position_embd.weight", &[width, position_side * position_side])?,
        position_side,
        blocks: (0..tower.size("block_count")?).map(block).collect::<Result<_>>()?,
        merger_norm: tower.layer_norm("v.post_ln")?,
        merger_up: tower.linear("mm.0", 4 * width, 4 * width)?,
        merger_down: tower.linear("mm.2", 4 * width, tower.width_key("projection_dim")?)?,
        mapped: file.files.clone(),
    };
    tower.tensors.refuse_unused(|_| false)?;
    Ok(description)
}

impl Describer<'_> {
    fn linear(&self, stem: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        let weights = self.tensor(&format!("{stem}.weight"), &[inputs, outputs])?;
        Ok(Linear { weights, bias: self.vector(&format!("{stem}.bias"), &[outputs])? })
    }

    fn layer_norm(&self, stem: &str) -> Result<LayerNorm> {
        Ok(LayerNorm {
            weight: self.norm(stem, self.width)?,
            bias: self.vector(&format!("{stem}.bias"), &[self.width])?,
        })
    }
}
