//! Runs the vision tower, which holds GPU memory only while it works.
//!
//! Its packed weights stay in host memory. A GPU is sent them a layer at a time, into two slots by turns, so that
//! each copy hides behind the layer before it.

use std::collections::HashMap;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use strata_kernels::ops::{
    Activation, Gelu, LayerNorm, Part, PatchAttention, PatchGrid, Patches, Project, Residual, RowKind, Sink,
};
use strata_kernels::{Buffer, Device, Op};
use strata_model::layers::Vector;
use strata_model::{Pixels, Tensor, Vision, vision};

use super::error::Result;
use super::weights::blueprint::Blueprint;
use super::weights::dense::packed_matrix;

/// A vision tower, ready to run on a device.
pub struct Tower {
    vision: Vision,
    device: Device,
    copier: Device,
    weights: Buffer,
    /// The embedding, each block, and the merger.
    layers: Vec<TowerLayer>,
}

/// Where one layer's weights are among the tower's.
struct TowerLayer {
    bytes: Range<usize>,
    matrices: HashMap<Tensor, usize>,
    /// By the address of the description's copy.
    vectors: HashMap<usize, usize>,
}

impl TowerLayer {
    fn plan(blueprint: &mut Blueprint, matrices: &[&Tensor], vectors: &[&Vector]) -> Self {
        let start = blueprint.bytes();
        let matrices =
            matrices.iter().map(|&matrix| (matrix.clone(), blueprint.add_matrix(matrix, 1) - start)).collect();
        let vectors =
            vectors.iter().map(|vector| (vector.as_ptr().addr(), blueprint.add_floats(vector) - start)).collect();
        Self { bytes: start..blueprint.bytes(), matrices, vectors }
    }
}

/// The bias of the last product that was added to the stream before a block, or before the merger.
fn bias_before(vision: &Vision, block: usize) -> &Vector {
    block.checked_sub(1).map_or(&vision.patch_bias, |previous| &vision.blocks[previous].down.bias)
}

impl Tower {
    /// Packs the tower's weights into host memory, on the current thread pool.
    pub fn load(vision: &Vision, device: &Device) -> Result<Self> {
        let mut blueprint = Blueprint::default();
        let mut layers = vec![TowerLayer::plan(&mut blueprint, &vision.patch_weights.each_ref(), &[&vision.positions])];
        let mut add_layer = |block: usize, norms: &[&vision::LayerNorm], linears: &[&vision::Linear]| {
            let matrices: Vec<_> = linears.iter().map(|linear| &linear.weights).collect();
            let biases = linears.iter().map(|linear| &linear.bias).chain([bias_before(vision, block)]);
            let vectors: Vec<_> = norms.iter().flat_map(|norm| [&norm.weight, &norm.bias]).chain(biases).collect();
            layers.push(TowerLayer::plan(&mut blueprint, &matrices, &vectors));
        };
        for (index, block) in vision.blocks.iter().enumerate() {
            let linears = [&block.qkv, &block.attention_output, &block.up, &block.down];
            add_layer(index, &[&block.attention_norm, &block.ffn_norm], &linears);
        }
        add_layer(vision.blocks.len(), &[&vision.merger_norm], &[&vision.merger_up, &vision.merger_down]);

        let weights = device.allocate_host(blueprint.bytes())?;
        blueprint.fill_ram(&weights, &|_| {})?;
        Ok(Self { vision: vision.clone(), device: device.clone(), copier: device.second_queue()?, weights, layers })
    }

    /// One row of the text model's width for each of the picture's cells, in reading order.
    pub fn encode(&self, pixels: &Pixels) -> Result<Arc<[f32]>> {
        let (vision, device, on_gpu) = (&self.vision, &self.device, self.device.gpu().is_some());
        let grid = PatchGrid { rows: 2 * pixels.rows() as u32, columns: 2 * pixels.columns() as u32 };
        let output_bias = &vision.merger_down.bias;
        let widest = vision.blocks.iter().map(|block| block.up.bias.len()).fold(3 * vision.width, usize::max);
        let activations = |width: usize| device.allocate(grid.count() * width * device.activation_bytes());
        let pass = Pass {
            vision,
            grid,
            pixels: device.upload(pixels.bytes())?,
            stream: device.allocate(size_of::<f32>() * pixels.cells() * output_bias.len().max(4 * vision.width))?,
            narrow: activations(vision.width)?,
            wide: activations(widest.max(vision.patch_weights[0].inputs()))?,
        };
        let slot_bytes = self.layers.iter().map(|layer| layer.bytes.len()).filter(|_| on_gpu).max().unwrap_or(0);
        let slots = device.allocate(2 * slot_bytes)?;
        let source = |layer: &TowerLayer| self.weights.range::<u8>(layer.bytes.start, layer.bytes.len());
        let slot = |index: usize| slots.range::<u8>(index % 2 * slot_bytes, slot_bytes);
        let record = |(index, layer)| pass.record(index, layer, if on_gpu { slot(index) } else { source(layer) });
        let listings: Vec<_> = self.layers.iter().enumerate().map(record).collect();
        let scratch = device.allocate(device.scratch_bytes(&listings.concat()))?;

        let queue = || {
            for (index, (layer, ops)) in self.layers.iter().zip(&listings).enumerate() {
                if on_gpu {
                    // SAFETY: the slot holds any layer, and the copier has been made to wait for its last reader.
                    unsafe { self.copier.copy(slot(index), source(layer), layer.bytes.len()) }?;
                    device.wait_for(&self.copier.fence()?)?;
                    self.copier.wait_for(&device.fence()?)?;
                }
                // SAFETY: the operations name only buffers of this call and the weights, which outlive the waits below.
                unsafe { device.run(ops, &scratch) }?;
            }
            Result::<()>::Ok(())
        };
        let queued = queue();
        self.copier.synchronize()?;
        queued?;
        let mut rows: Vec<f32> = pass.stream.read(0, pixels.cells() * output_bias.len())?;
        for row in rows.chunks_mut(output_bias.len()) {
            row.iter_mut().zip(output_bias.iter()).for_each(|(value, bias)| *value += bias);
        }
        Ok(rows.into())
    }
}

/// One picture's memory.
struct Pass<'a> {
    vision: &'a Vision,
    grid: PatchGrid,
    pixels: Buffer,
    /// The patches' stream, and in the end the cells' rows without their bias.
    stream: Buffer,
    narrow: Buffer,
    wide: Buffer,
}

impl Pass<'_> {
    /// The operations of a layer whose weights are at `base`.
    fn record(&self, index: usize, layer: &TowerLayer, base: *const u8) -> Vec<Op> {
        let Self { vision, grid, .. } = *self;
        let (patches, width) = (grid.count() as u32, vision.width as u32);
        let (stream, narrow, wide) = (self.stream.pointer::<f32>(), self.narrow.pointer(), self.wide.pointer());
        let vector = |vector: &Vector| base.wrapping_add(layer.vectors[&vector.as_ptr().addr()]).cast::<f32>();
        let project = |rows, input: *mut Activation, matrix: &Tensor, sink, output: *mut Activation| {
            let residual = Residual { streams: stream, stream_count: 1, ..Residual::default() };
            let mut op = Project { kind: RowKind::Prompt, rows, input, part_count: 1, residual, ..Project::default() };
            let weights = packed_matrix(matrix, base.wrapping_add(layer.matrices[matrix]));
            op.parts[0] = Part { weights, sink, output: output.cast() };
            Op::from(op)
        };
        let add = |input, matrix| project(patches, input, matrix, Sink::Residual, null_mut());
        let normalise = |stream_bias, norm: &vision::LayerNorm| {
            let (stream_bias, weight, bias) = (vector(stream_bias), vector(&norm.weight), vector(&norm.bias));
            let epsilon = vision.epsilon;
            Op::from(LayerNorm { stream, stream_bias, weight, bias, output: narrow, rows: patches, width, epsilon })
        };
        let gelu = |rows, bias: &Vector, exact: bool| {
            Op::from(Gelu { values: wide, bias: vector(bias), rows, width: bias.len() as u32, exact: exact.into() })
        };

        let Some(index) = index.checked_sub(1) else {
            let cut = Patches {
                grid,
                side: Vision::PATCH_SIDE as u32,
                pixels: self.pixels.pointer(),
                scale: vision.colour_deviation.map(|deviation| 1.0 / (255.0 * deviation)),
                offset: std::array::from_fn(|colour| -vision.colour_mean[colour] / vision.colour_deviation[colour]),
                output: wide,
                positions: vector(&vision.positions),
                position_side: vision.position_side as u32,
                width,
                stream,
            };
            return vec![cut.into(), add(wide, &vision.patch_weights[0]), add(wide, &vision.patch_weights[1])];
        };
        let Some(block) = vision.blocks.get(index) else {
            return vec![
                normalise(bias_before(vision, index), &vision.merger_norm),
                project(patches / 4, narrow, &vision.merger_up.weights, Sink::Activations, wide),
                gelu(patches / 4, &vision.merger_up.bias, true),
                project(patches / 4, wide, &vision.merger_down.weights, Sink::Floats, stream.cast()),
            ];
        };
        let (heads, bias) = (vision.heads as u32, vector(&block.qkv.bias));
        let (head_width, rope_base) = (width / heads, Vision::ROPE_BASE);
        vec![
            normalise(bias_before(vision, index), &block.attention_norm),
            project(patches, narrow, &block.qkv.weights, Sink::Activations, wide),
            PatchAttention { grid, qkv: wide, bias, heads, head_width, rope_base, output: narrow }.into(),
            add(narrow, &block.attention_output.weights),
            normalise(&block.attention_output.bias, &block.ffn_norm),
            project(patches, narrow, &block.up.weights, Sink::Activations, wide),
            gelu(patches, &block.up.bias, false),
            add(wide, &block.down.weights),
        ]
    }
}
