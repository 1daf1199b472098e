//! Runs the vision tower, which holds GPU memory only while it works.
//!
//! Its packed weights stay in host memory. A GPU is sent them a layer at a time, into two buffers by turns, so that each
//! copy hides behind the layer before it.

use std::sync::Arc;

use strata_kernels::{Buffer, Device, Op};
use strata_model::{Pixels, Vision};

use crate::runner::error::Result;
use crate::runner::forward::program::PLANNED;
use crate::runner::forward::tower::PictureFrame;
use crate::runner::weights::blueprint::Blueprint;
use crate::runner::weights::tower::TowerLayer;

/// A vision tower, ready to run on a device.
pub struct Tower {
    vision: Vision,
    device: Device,
    copier: Device,
    weights: Buffer,
    layers: Vec<TowerLayer>,
    /// The size of each of the two buffers for weights, or zero if the device reads them where they are.
    layer_bytes: usize,
}

impl Tower {
    /// Packs the tower's weights into host memory, on the current thread pool.
    pub fn load(vision: &Vision, device: &Device) -> Result<Self> {
        Self::load_within(vision, device, usize::MAX)
    }

    /// The weights are pinned only if the device then has no more than `pin_limit` bytes that are.
    pub(super) fn load_within(vision: &Vision, device: &Device, pin_limit: usize) -> Result<Self> {
        let mut blueprint = Blueprint::default();
        let layers = TowerLayer::plan_all(vision, &mut blueprint);
        // The experts may have taken all the RAM that can be pinned. Copies from other RAM are only slower.
        let may_pin = device.pinned_bytes() + blueprint.bytes() <= pin_limit;
        let pinned = may_pin.then(|| device.allocate_host(blueprint.bytes()).ok()).flatten();
        let weights = pinned.map_or_else(|| device.allocate_ram(blueprint.bytes()), Ok)?;
        blueprint.fill_ram(&weights, &|_| {})?;
        let layer_bytes = layers.iter().map(|layer| layer.bytes.len()).filter(|_| device.has_own_memory()).max();
        let (vision, copier, layer_bytes) = (vision.clone(), device.second_queue()?, layer_bytes.unwrap_or(0));
        Ok(Self { vision, device: device.clone(), copier, weights, layers, layer_bytes })
    }

    /// One row of the text model's width for each of the picture's cells, in reading order.
    pub fn encode(&self, pixels: &Pixels) -> Result<Arc<[f32]>> {
        self.encode_in(&self.device.allocate(self.memory_bytes(pixels))?, pixels)
    }

    /// The device memory that a picture needs, a multiple of 256 bytes: its frame, two layers' weights, and scratch.
    pub(super) fn memory_bytes(&self, pixels: &Pixels) -> usize {
        let frame = self.frame(pixels);
        let ops = self.record(&frame, PLANNED, |_| PLANNED).concat();
        frame.wide.end + 2 * self.layer_bytes + self.device.scratch_bytes(&ops).next_multiple_of(256)
    }

    /// Like [`Self::encode`], in [`Self::memory_bytes`] that only the device's own queue has used.
    pub(super) fn encode_in(&self, memory: &Buffer, pixels: &Pixels) -> Result<Arc<[f32]>> {
        let (device, frame) = (&self.device, self.frame(pixels));
        let scratch = memory.slice(frame.wide.end + 2 * self.layer_bytes..);
        let in_ram = |index: usize| self.weights.slice(self.layers[index].bytes.clone());
        let on_device = |index: usize| match self.layer_bytes {
            0 => in_ram(index),
            bytes => memory.part(frame.wide.end + index % 2 * bytes, self.layers[index].bytes.len()),
        };
        // This waits for the queue, so the copier finds the memory free.
        device.write(&memory.slice(frame.pixels.clone()), pixels.bytes())?;

        let queue = || {
            for (index, ops) in
                self.record(&frame, memory.pointer(), |index| on_device(index).pointer()).iter().enumerate()
            {
                if self.layer_bytes > 0 {
                    self.copier.copy(&on_device(index), &in_ram(index))?;
                    device.wait_for(&self.copier.fence()?)?;
                    // The next copy lands on the layer before this one.
                    self.copier.wait_for(&device.fence()?)?;
                }
                // SAFETY: the operations name only `memory` and the weights, whose allocations wait for this queue.
                unsafe { device.run(ops, &scratch) }?;
            }
            Result::<()>::Ok(())
        };
        let queued = queue();
        self.copier.synchronize()?;
        queued?;

        let bias = &self.vision.merger_down.bias;
        let mut rows = vec![0_f32; pixels.cells() * bias.len()];
        device.read(&memory.slice(frame.residual), &mut rows)?;
        for row in rows.chunks_mut(bias.len()) {
            row.iter_mut().zip(bias.iter()).for_each(|(value, bias)| *value += bias);
        }
        Ok(rows.into())
    }

    fn frame(&self, pixels: &Pixels) -> PictureFrame {
        PictureFrame::new(&self.vision, pixels, self.device.activation_bytes())
    }

    /// Each layer's operations. `weights` gives a layer's address by its index.
    fn record(&self, frame: &PictureFrame, memory: *mut u8, weights: impl Fn(usize) -> *mut u8) -> Vec<Vec<Op>> {
        let record = |(index, layer)| frame.record(&self.vision, index, layer, memory, weights(index)).ops;
        self.layers.iter().enumerate().map(record).collect()
    }
}
