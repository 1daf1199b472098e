//! The experts' home: RAM or a pack file's mapping, pinned layer by layer so that the GPU can read it.

use std::sync::mpsc::{self, Receiver};
use std::thread;

use rayon::ThreadPool;
use strata_kernels::host_experts::HostLayer;
use strata_kernels::{Buffer, Device};

use crate::runner::error::Result;
use crate::runner::options::RunnerOptions;
use crate::runner::weights::experts::{Backing, Experts, LayerExperts};

pub(super) struct BackingStore {
    /// For each layer, its pin if it has one. Dropped before the memory and the mappings.
    pins: Vec<Option<Buffer>>,
    memory: Buffer,
    layers: Vec<LayerExperts>,
}

impl BackingStore {
    pub fn load(
        experts: &mut Experts,
        device: &Device,
        threads: &ThreadPool,
        options: &RunnerOptions,
        progress: &(dyn Fn(usize) + Sync),
    ) -> Result<Self> {
        let (blueprint, backing) = (std::mem::take(&mut experts.blueprint), experts.backing);
        let memory = device.allocate_ram(blueprint.bytes())?;
        let mut home = Self { pins: Vec::new(), memory, layers: experts.layers.clone() };

        // The driver pins one range at a time, so a thread of its own does that close behind the reading.
        home.pins = thread::scope(|scope| {
            let (sender, loaded) = mpsc::channel();
            let pinner = scope.spawn(|| home.pin_layers(device, backing, options.pinned_memory, loaded));
            let advance = |bytes| {
                progress(bytes);
                sender.send(bytes).ok();
            };
            experts.check_mapped(threads, &advance)?;
            threads.install(|| blueprint.fill_ram(&home.memory, &advance))?;
            sender.send(usize::MAX).ok();
            Result::<_>::Ok(pinner.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        Ok(home)
    }

    /// Pins each layer once `loaded` has told of enough bytes, and gives up if that ends early.
    fn pin_layers(
        &self,
        device: &Device,
        backing: Backing,
        limit: Option<usize>,
        loaded: Receiver<usize>,
    ) -> Vec<Option<Buffer>> {
        let (mut pins, mut ready, mut end) = (Vec::new(), 0, 0);
        for layer in &self.layers {
            end += layer.bytes();
            while ready < end {
                let Ok(bytes) = loaded.recv() else { return pins };
                ready = bytes.saturating_add(ready);
            }
            let (start, bytes) = (layer.blobs(&self.memory), layer.bytes());
            // A layer that cannot be pinned is left to the CPU.
            pins.push(match (&layer.mapped, backing) {
                _ if limit.is_some_and(|limit| end > limit) => None,
                // SAFETY: the range is in the memory, which outlives the pin.
                (None, _) => unsafe { device.pin(start.cast_mut(), bytes) }.ok(),
                // SAFETY: the mapping is only read, and outlives the pin.
                (Some(_), Backing::PinnedPack) => unsafe { device.pin_read_only(start, bytes) }.ok(),
                (Some(_), _) => None,
            });
        }
        pins
    }

    pub fn blobs(&self, layer: usize) -> *const u8 {
        self.layers[layer].blobs(&self.memory)
    }

    pub fn layer(&self, index: usize) -> HostLayer {
        let LayerExperts { shape, count, active, blob_bytes, .. } = self.layers[index];
        HostLayer { shape, count, active, blobs: self.blobs(index), blob_bytes }
    }

    pub fn is_pinned(&self, layer: usize) -> bool {
        self.pins[layer].is_some()
    }

    pub fn unpinned_bytes(&self) -> usize {
        (0..self.layers.len()).filter(|&layer| !self.is_pinned(layer)).map(|layer| self.layers[layer].bytes()).sum()
    }
}
