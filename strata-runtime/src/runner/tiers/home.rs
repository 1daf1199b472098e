//! The experts' home: RAM, pinned layer by layer so that the GPU can read it, or a pack file's mapping.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::ThreadPool;
use strata_kernels::matmul::HostLayer;
use strata_kernels::{Buffer, Device};

use crate::runner::error::Result;
use crate::runner::experts::{Experts, LayerExperts};
use crate::runner::options::RunnerOptions;

pub(super) struct Home {
    /// For each layer, its pin if it has one. Dropped before the memory.
    pins: Vec<OnceLock<Buffer>>,
    memory: Buffer,
    layers: Vec<LayerExperts>,
}

impl Home {
    pub fn load(
        experts: &mut Experts,
        device: &Device,
        threads: &ThreadPool,
        options: &RunnerOptions,
        progress: &(dyn Fn(usize) + Sync),
    ) -> Result<Self> {
        let (blueprint, layers) = (std::mem::take(&mut experts.blueprint), &experts.layers);
        let (pins, memory) =
            (layers.iter().map(|_| OnceLock::new()).collect(), device.allocate_ram(blueprint.bytes())?);
        let home = Self { pins, memory, layers: layers.clone() };

        // Pinning takes as long as one thread's share of the packing, so it follows close behind that.
        let (done, next) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let pin_up_to = |end: usize| {
            let claim = |index: usize| layers.get(index).filter(|layer| layer.copied.end <= end).map(|_| index + 1);
            while let Ok(index) = next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, claim) {
                let bytes = &layers[index].copied;
                if !bytes.is_empty() && bytes.end <= options.pinned_memory.unwrap_or(usize::MAX) {
                    // SAFETY: the range is in the memory, which outlives the pin.
                    let pin = unsafe { device.pin(home.memory.range(bytes.start, bytes.len()), bytes.len()) };
                    // A layer that cannot be pinned is left to the CPU.
                    let _ = pin.map(|pin| home.pins[index].set(pin));
                }
            }
        };
        let advance = |bytes| {
            progress(bytes);
            pin_up_to(done.fetch_add(bytes, Ordering::Relaxed));
        };
        threads.install(|| blueprint.fill_ram(&home.memory, &advance))?;
        pin_up_to(usize::MAX);
        Ok(home)
    }

    pub fn blobs(&self, layer: usize) -> *const u8 {
        self.layers[layer].blobs(&self.memory)
    }

    pub fn layer(&self, index: usize) -> HostLayer {
        let LayerExperts { shape, count, active, blob_bytes, .. } = self.layers[index];
        HostLayer { shape, count, active, home: self.blobs(index), blob_bytes }
    }

    pub fn is_pinned(&self, layer: usize) -> bool {
        self.pins[layer].get().is_some()
    }

    pub fn unpinned_bytes(&self) -> usize {
        (0..self.layers.len()).filter(|&layer| !self.is_pinned(layer)).map(|layer| self.layers[layer].bytes()).sum()
    }
}
