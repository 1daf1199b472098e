//! Where the routed experts are: one blob each, all on the device, or all in RAM with a [`Cache`] on the device.

use std::ops::Range;

use rayon::ThreadPool;
use strata_kernels::matmul::ExpertShape;
use strata_kernels::ops::{self, ExpertMatrix};
use strata_kernels::{Buffer, Device, pack};
use strata_model::layers::{Ffn, Moe};
use strata_model::{Model, Tensor};

use super::error::Result;
use super::image::Image;
use super::tiers::{Cache, Supply};

/// Layers start on pages of their own, so that each can be pinned alone.
const LAYER_ALIGNMENT: usize = 64 << 10;

/// The routed experts of every layer.
#[derive(Default)]
pub(super) struct Experts {
    /// A model has experts in every layer or in none. The draft layer's come last.
    pub layers: Vec<LayerExperts>,
    pub cache: Option<Cache>,
    pub image: Image,
    blobs: Option<Buffer>,
    table: Option<Buffer>,
}

#[derive(Clone)]
pub(super) struct LayerExperts {
    pub shape: ExpertShape,
    pub count: usize,
    pub active: usize,
    /// Its blobs in the image.
    pub bytes: Range<usize>,
    /// The experts of the layers before it.
    pub first: usize,
}

impl LayerExperts {
    pub fn blob_bytes(&self) -> usize {
        self.bytes.len() / self.count
    }
}

impl Experts {
    pub fn plan(model: &Model) -> Self {
        let mut experts = Self::default();
        for layer in model.all_layers() {
            if let Ffn::Moe(moe) = &layer.ffn {
                experts.add_layer(moe);
            }
        }
        experts
    }

    fn add_layer(&mut self, moe: &Moe) {
        self.image.align(LAYER_ALIGNMENT);
        let (start, stacks) = (self.image.bytes(), [&moe.experts.gate, &moe.experts.up, &moe.experts.down]);
        let mut add_expert = |expert| {
            let blob = self.image.bytes();
            stacks.map(|stack: &Tensor| ExpertMatrix {
                offset: (self.image.add_matrix(&stack.matrix(expert), 1) - blob) as u32,
                format: stack.format(),
                strip_bytes: pack::strip_bytes(stack.format(), stack.inputs()) as u32,
            })
        };
        let [gate, up, down] = (1..moe.count).fold(add_expert(0), |_, expert| add_expert(expert));
        self.layers.push(LayerExperts {
            shape: ExpertShape { width: stacks[0].inputs(), hidden: stacks[0].outputs(), gate, up, down },
            count: moe.count,
            active: moe.active,
            bytes: start..self.image.bytes(),
            first: self.layers.last().map_or(0, |layer| layer.first + layer.count),
        });
    }

    pub fn bytes(&self) -> usize {
        self.layers.last().map_or(0, |layer| layer.bytes.end)
    }

    /// Puts every expert on the device.
    pub fn load(&mut self, device: &Device, pool: &ThreadPool, progress: &(dyn Fn(usize) + Sync)) -> Result<()> {
        let blobs = std::mem::take(&mut self.image).load(device, pool, progress)?;
        let offsets = self.layers.iter().flat_map(|layer| layer.bytes.clone().step_by(layer.blob_bytes()));
        let table: Vec<*mut u8> = offsets.map(|offset| blobs.range(offset, 0)).collect();
        (self.table, self.blobs) = (Some(device.upload(&table)?), Some(blobs));
        Ok(())
    }

    /// Completes a layer's operation with where its routed experts are, and gives any that must come just before it.
    pub fn supply(&self, index: usize, op: &mut ops::Experts, supply: Supply) -> Option<ops::Place> {
        let LayerExperts { shape, first, .. } = self.layers[index];
        (op.gate, op.up, op.down) = (shape.gate, shape.up, shape.down);
        op.blobs = super::base_of(&self.table).cast::<*const u8>().wrapping_add(first);
        self.cache.as_ref()?.supply(index, op, supply)
    }
}
