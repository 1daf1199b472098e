//! The vision tower's forward pass, as a list of operations for each of its layers.

use std::ops::Range;

use strata_kernels::ops::{self, Activation, Part, PatchGrid, Residual, RowKind, Sink};
use strata_model::layers::Vector;
use strata_model::vision::{Block, LayerNorm, Linear};
use strata_model::{Pixels, Tensor, Vision};

use super::op_list::OpList;
use crate::runner::weights::tower::{TowerLayer, bias_before};

/// The offsets at which a picture lies while it goes through the tower.
pub(crate) struct PictureFrame {
    grid: PatchGrid,
    pub pixels: Range<usize>,
    /// The patches' residual, and in the end the cells' rows without their bias.
    pub residual: Range<usize>,
    narrow: Range<usize>,
    /// It ends the frame.
    pub wide: Range<usize>,
}

impl PictureFrame {
    pub fn new(vision: &Vision, pixels: &Pixels, activation_bytes: usize) -> Self {
        let grid = PatchGrid { rows: 2 * pixels.rows() as u32, columns: 2 * pixels.columns() as u32 };
        let hidden = vision.blocks.iter().map(|block| block.up.bias.len());
        let widest = hidden.fold((3 * vision.width).max(vision.patch_weights[0].inputs()), usize::max);
        let mut end = 0;
        let mut take = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(256);
            start..end
        };
        Self {
            grid,
            pixels: take(pixels.bytes().len()),
            residual: take(size_of::<f32>() * pixels.cells() * vision.merger_down.bias.len().max(4 * vision.width)),
            narrow: take(grid.count() * vision.width * activation_bytes),
            wide: take(grid.count() * widest * activation_bytes),
        }
    }

    /// The operations of the layer at `index`, for a frame at `memory` and the layer's weights at `weights`.
    pub fn record(
        &self,
        vision: &Vision,
        index: usize,
        layer: &TowerLayer,
        memory: *mut u8,
        weights: *const u8,
    ) -> OpList {
        let at = |part: &Range<usize>| memory.wrapping_add(part.start);
        let mut recorder = TowerRecorder {
            vision,
            layer,
            weights,
            grid: self.grid,
            stream: at(&self.residual).cast(),
            narrow: at(&self.narrow).cast(),
            wide: at(&self.wide).cast(),
            list: OpList::default(),
        };
        match index.checked_sub(1).map(|block| (vision.blocks.get(block), bias_before(vision, block))) {
            None => recorder.embedding(at(&self.pixels)),
            Some((Some(block), bias)) => recorder.block(block, bias),
            Some((None, bias)) => recorder.merger(bias),
        }
        recorder.list
    }
}

struct TowerRecorder<'a> {
    vision: &'a Vision,
    layer: &'a TowerLayer,
    weights: *const u8,
    grid: PatchGrid,
    /// The residual's one stream.
    stream: *mut f32,
    narrow: *mut Activation,
    wide: *mut Activation,
    list: OpList,
}

impl TowerRecorder<'_> {
    fn embedding(&mut self, pixels: *const u8) {
        let vision = self.vision;
        let op = ops::Patches {
            grid: self.grid,
            side: Vision::PATCH_SIDE as u32,
            pixels,
            scale: vision.colour_deviation.map(|deviation| 1.0 / (255.0 * deviation)),
            offset: std::array::from_fn(|colour| -vision.colour_mean[colour] / vision.colour_deviation[colour]),
            output: self.wide,
            positions: self.vector(&vision.positions),
            position_side: vision.position_side as u32,
            width: vision.width as u32,
            stream: self.stream,
        };
        self.list.push("tower.patches", op);
        vision.patch_weights.iter().for_each(|matrix| self.add_product(self.wide, matrix));
    }

    /// `bias` is still owed to the residual by the product before.
    fn block(&mut self, block: &Block, bias: &Vector) {
        self.norm(bias, &block.attention_norm);
        self.multiply(self.patches(), self.narrow, &block.qkv.weights, Sink::Activations, self.wide);
        let op = ops::PatchAttention {
            grid: self.grid,
            qkv: self.wide,
            bias: self.vector(&block.qkv.bias),
            heads: self.vision.heads as u32,
            head_width: (self.vision.width / self.vision.heads) as u32,
            rope_base: Vision::ROPE_BASE,
            output: self.narrow,
        };
        self.list.push("tower.attention", op);
        self.add_product(self.narrow, &block.attention_output.weights);

        self.norm(&block.attention_output.bias, &block.ffn_norm);
        self.hidden(self.patches(), &block.up, false);
        self.add_product(self.wide, &block.down.weights);
    }

    /// Joins each four patches into a cell.
    fn merger(&mut self, bias: &Vector) {
        let (vision, cells) = (self.vision, self.patches() / 4);
        self.norm(bias, &vision.merger_norm);
        self.hidden(cells, &vision.merger_up, true);
        self.multiply(cells, self.wide, &vision.merger_down.weights, Sink::Floats, self.stream);
    }

    fn norm(&mut self, stream_bias: &Vector, norm: &LayerNorm) {
        let op = ops::LayerNorm {
            stream: self.stream,
            stream_bias: self.vector(stream_bias),
            weight: self.vector(&norm.weight),
            bias: self.vector(&norm.bias),
            output: self.narrow,
            rows: self.patches(),
            width: self.vision.width as u32,
            epsilon: self.vision.epsilon,
        };
        self.list.push("tower.norm", op);
    }

    /// The first half of a two-layer network, from the narrow rows to the wide ones.
    fn hidden(&mut self, rows: u32, up: &Linear, exact_gelu: bool) {
        self.multiply(rows, self.narrow, &up.weights, Sink::Activations, self.wide);
        let (bias, width) = (self.vector(&up.bias), up.bias.len() as u32);
        self.list.push("tower.gelu", ops::Gelu { values: self.wide, bias, rows, width, exact: exact_gelu.into() });
    }

    fn add_product(&mut self, input: *const Activation, matrix: &Tensor) {
        self.multiply(self.patches(), input, matrix, Sink::Residual, std::ptr::null_mut::<f32>());
    }

    fn multiply<T>(&mut self, rows: u32, input: *const Activation, matrix: &Tensor, sink: Sink, output: *mut T) {
        let part = Part { weights: self.layer.matrix(self.weights, matrix), sink, output: output.cast() };
        let residual = Residual { streams: self.stream, stream_count: 1, ..Residual::default() };
        self.list.project("tower.product", RowKind::Prompt, rows, input, &[part], residual);
    }

    fn vector(&self, vector: &Vector) -> *const f32 {
        self.layer.vector(self.weights, vector)
    }

    fn patches(&self) -> u32 {
        self.grid.count() as u32
    }
}
