//! The vision tower, which turns a picture into rows of the text model's width.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::layers::Vector;
use crate::mapped::MappedFile;
use crate::tensor::Tensor;

/// A matrix with a bias.
#[derive(Clone, Debug)]
pub struct Linear {
    /// The matrix.
    pub weights: Tensor,
    /// Added to each product.
    pub bias: Vector,
}

/// The weights of a layer norm.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    /// Multiplies the normalised values.
    pub weight: Vector,
    /// Added to them.
    pub bias: Vector,
}

/// Attention between all patches and then a two-layer network, each after a norm and added to the stream.
#[derive(Clone, Debug)]
pub struct Block {
    /// Before attention.
    pub attention_norm: LayerNorm,
    /// To all queries, all keys and all values.
    pub qkv: Linear,
    /// From the heads.
    pub attention_output: Linear,
    /// Before the network.
    pub ffn_norm: LayerNorm,
    /// To GELU in its tanh form.
    pub up: Linear,
    /// From it.
    pub down: Linear,
}

/// Qwen3-VL's tower, from an `mmproj` file. Each 2 x 2 patches make one *cell*, which is one token of a prompt.
///
/// Its [`Description`] can be read through it, but not changed, since the kernels rely on the sizes that were checked.
#[derive(Clone, Debug)]
pub struct Vision(pub(crate) Arc<Description>);

impl Deref for Vision {
    type Target = Description;

    fn deref(&self) -> &Description {
        &self.0
    }
}

/// What a vision tower is made of.
#[derive(Clone, Debug)]
pub struct Description {
    /// Its file.
    pub file: PathBuf,
    /// Values in a patch's stream.
    pub width: usize,
    /// Attention heads.
    pub heads: usize,
    /// Added to the variance in every norm.
    pub epsilon: f32,
    /// Subtracted from red, green and blue, which run from 0 to 1.
    pub colour_mean: [f32; 3],
    /// What they are then divided by.
    pub colour_deviation: [f32; 3],
    /// From a patch to its stream, for the two frames of a video. A still picture is both.
    pub patch_weights: [Tensor; 2],
    /// Added to their sum.
    pub patch_bias: Vector,
    /// A square of embeddings, which is stretched over the patches.
    pub positions: Vector,
    /// Embeddings along a side of that square.
    pub position_side: usize,
    /// The blocks, in order.
    pub blocks: Vec<Block>,
    /// Of each patch, before a cell's four are joined.
    pub merger_norm: LayerNorm,
    /// From a cell to exact GELU.
    pub merger_up: Linear,
    /// From that to the text model's width.
    pub merger_down: Linear,
    pub(crate) mapped: Vec<Arc<MappedFile>>,
}

impl Vision {
    /// Pixels along a patch's side.
    pub const PATCH_SIDE: usize = 16;
    /// Pixels along a cell's side.
    pub const CELL_SIDE: usize = 2 * Self::PATCH_SIDE;
    /// The base of the frequencies at which heads turn with a patch's row and column.
    pub const ROPE_BASE: f32 = 10_000.0;

    /// Opens an `mmproj` file.
    pub fn open(path: impl AsRef<Path>) -> crate::Result<Self> {
        crate::describe::vision::open(path.as_ref())
    }
}
