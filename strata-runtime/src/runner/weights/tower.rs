//! How the vision tower's weights lie in memory: layer by layer, so that a GPU can be sent one at a time.

use std::collections::HashMap;
use std::ops::Range;

use strata_kernels::ops::Matrix;
use strata_model::layers::Vector;
use strata_model::vision::{LayerNorm, Linear};
use strata_model::{Tensor, Vision};

use super::blueprint::Blueprint;
use super::dense::packed_matrix;

/// Where the weights of one layer are among the tower's. Its layers are the embedding, each block, and the merger.
pub(crate) struct TowerLayer {
    pub bytes: Range<usize>,
    matrices: HashMap<Tensor, usize>,
    /// By the address of the description's copy.
    vectors: HashMap<usize, usize>,
}

/// The bias of the last product that was added to the residual before a block, or before the merger.
pub(crate) fn bias_before(vision: &Vision, block: usize) -> &Vector {
    block.checked_sub(1).map_or(&vision.patch_bias, |previous| &vision.blocks[previous].down.bias)
}

impl TowerLayer {
    /// Lays out all layers, in order.
    pub fn plan_all(vision: &Vision, blueprint: &mut Blueprint) -> Vec<Self> {
        let mut layers = vec![Self::plan(blueprint, &vision.patch_weights.each_ref(), &[&vision.positions])];
        let mut add_layer = |block: usize, norms: &[&LayerNorm], linears: &[&Linear]| {
            let matrices: Vec<_> = linears.iter().map(|linear| &linear.weights).collect();
            let biases = linears.iter().map(|linear| &linear.bias).chain([bias_before(vision, block)]);
            let vectors: Vec<_> = norms.iter().flat_map(|norm| [&norm.weight, &norm.bias]).chain(biases).collect();
            layers.push(Self::plan(blueprint, &matrices, &vectors));
        };
        for (index, block) in vision.blocks.iter().enumerate() {
            let linears = [&block.qkv, &block.attention_output, &block.up, &block.down];
            add_layer(index, &[&block.attention_norm, &block.ffn_norm], &linears);
        }
        add_layer(vision.blocks.len(), &[&vision.merger_norm], &[&vision.merger_up, &vision.merger_down]);
        layers
    }

    fn plan(blueprint: &mut Blueprint, matrices: &[&Tensor], vectors: &[&Vector]) -> Self {
        let start = blueprint.bytes();
        let matrices =
            matrices.iter().map(|&matrix| (matrix.clone(), blueprint.add_matrix(matrix, 1) - start)).collect();
        let vectors =
            vectors.iter().map(|vector| (vector.as_ptr().addr(), blueprint.add_floats(vector) - start)).collect();
        Self { bytes: start..blueprint.bytes(), matrices, vectors }
    }

    /// One of its matrices, if the layer starts at `base`.
    pub fn matrix(&self, base: *const u8, matrix: &Tensor) -> Matrix {
        packed_matrix(matrix, base.wrapping_add(self.matrices[matrix]))
    }

    pub fn vector(&self, base: *const u8, vector: &Vector) -> *const f32 {
        base.wrapping_add(self.vectors[&vector.as_ptr().addr()]).cast()
    }
}
