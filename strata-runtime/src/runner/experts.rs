//! Where the routed experts are: one blob each, behind a table of pointers for each layer.

use rayon::ThreadPool;
use strata_kernels::ops::{self, ExpertMatrix};
use strata_kernels::{Buffer, Device, pack};
use strata_model::layers::{Ffn, Moe};
use strata_model::{Model, Tensor};

use super::error::Result;
use super::image::Image;

/// The routed experts of every layer, all in the device's memory.
#[derive(Default)]
pub(super) struct Experts {
    image: Image,
    /// Where each expert's blob starts in the image, layer after layer.
    offsets: Vec<usize>,
    /// Empty for a layer without experts.
    layers: Vec<LayerExperts>,
    blobs: Option<Buffer>,
    table: Option<Buffer>,
}

#[derive(Default)]
struct LayerExperts {
    /// The layer's place in the table.
    first: usize,
    /// Gate, up and down.
    matrices: [ExpertMatrix; 3],
}

impl Experts {
    pub fn plan(model: &Model) -> Self {
        let mut experts = Self::default();
        for layer in model.all_layers() {
            let placed = match &layer.ffn {
                Ffn::Moe(moe) => experts.add_layer(moe),
                Ffn::Dense(_) => LayerExperts::default(),
            };
            experts.layers.push(placed);
        }
        experts
    }

    fn add_layer(&mut self, moe: &Moe) -> LayerExperts {
        let mut layer = LayerExperts { first: self.offsets.len(), ..LayerExperts::default() };
        for expert in 0..moe.count {
            let blob = self.image.bytes();
            self.offsets.push(blob);
            layer.matrices =
                [&moe.experts.gate, &moe.experts.up, &moe.experts.down].map(|stack: &Tensor| ExpertMatrix {
                    offset: (self.image.add_matrix(&stack.matrix(expert), 1) - blob) as u32,
                    format: stack.format(),
                    strip_bytes: pack::strip_bytes(stack.format(), stack.inputs()) as u32,
                });
        }
        layer
    }

    pub fn bytes(&self) -> usize {
        self.image.bytes()
    }

    pub fn load(&mut self, device: &Device, pool: &ThreadPool, progress: &(dyn Fn(usize) + Sync)) -> Result<()> {
        let blobs = std::mem::take(&mut self.image).load(device, pool, progress)?;
        let table: Vec<*mut u8> = self.offsets.iter().map(|&offset| blobs.range(offset, 0)).collect();
        (self.table, self.blobs) = (Some(device.upload(&table)?), Some(blobs));
        Ok(())
    }

    /// The operation of one layer, with only the fields that say where its routed experts are.
    pub fn placement(&self, layer: usize) -> ops::Experts {
        let LayerExperts { first, matrices: [gate, up, down] } = self.layers[layer];
        let blobs = super::base_of(&self.table).cast::<*const u8>().wrapping_add(first);
        ops::Experts { blobs, gate, up, down, ..Default::default() }
    }
}
