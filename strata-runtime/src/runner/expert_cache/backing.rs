//! The *backing store*: every expert in RAM or in a pack file's mapping, pinned layer by layer so that the GPU can
//! read it.

use std::sync::mpsc::{self, Receiver};
use std::thread;

use rayon::ThreadPool;
use strata_kernels::host_experts::HostLayer;
use strata_kernels::{Buffer, Device};

use crate::runner::error::Result;
use crate::runner::weights::blueprint::Advance;
use crate::runner::weights::experts::{Backing, ExpertLayout, LayerExperts};

pub(super) struct BackingStore {
    /// The blobs that are copied from their file.
    memory: Buffer,
    pub layers: Vec<BackedLayer>,
}

pub(super) struct BackedLayer {
    pub experts: LayerExperts,
    pub blobs: Buffer,
    pub is_pinned: bool,
}

impl BackingStore {
    /// Sets address space aside. The host's addresses of the blobs never change after this.
    pub fn new(layout: &ExpertLayout, device: &Device) -> Result<Self> {
        let memory = device.allocate_ram(layout.blueprint.bytes())?;
        let layer = |experts: &LayerExperts| BackedLayer {
            experts: experts.clone(),
            blobs: experts.blobs(device, &memory),
            is_pinned: false,
        };
        Ok(Self { layers: layout.layers.iter().map(layer).collect(), memory })
    }

    /// Reads the experts, and pins the first layers up to `pin_limit` bytes.
    pub fn load(
        &mut self,
        layout: &ExpertLayout,
        (device, threads): (&Device, &ThreadPool),
        pin_limit: Option<usize>,
        progress: Advance,
    ) -> Result<()> {
        let Self { memory, layers } = self;
        // The driver pins one range at a time, so a thread of its own does that close behind the reading.
        thread::scope(|scope| {
            let (sender, loaded) = mpsc::channel();
            scope.spawn(|| pin_layers(layers, device, layout.backing, pin_limit, loaded));
            let advance = |bytes| {
                progress(bytes);
                sender.send(bytes).ok();
            };
            layout.check_mapped(threads, &advance)?;
            threads.install(|| layout.blueprint.fill_ram(memory, &advance))?;
            sender.send(usize::MAX).ok();
            Ok(())
        })
    }

    pub fn unpinned_bytes(&self) -> usize {
        self.layers.iter().filter(|layer| !layer.is_pinned).map(|layer| layer.blobs.bytes()).sum()
    }
}

impl BackedLayer {
    pub fn for_host(&self) -> HostLayer {
        let LayerExperts { shape, count, active, blob_bytes, .. } = self.experts;
        HostLayer { shape, count, active, blobs: self.blobs.host_pointer(), blob_bytes }
    }
}

/// Pins each layer once `loaded` has told of enough bytes, and gives up if that ends early.
fn pin_layers(
    layers: &mut [BackedLayer],
    device: &Device,
    backing: Backing,
    limit: Option<usize>,
    loaded: Receiver<usize>,
) {
    let (mut ready, mut end) = (0, 0);
    for layer in layers {
        end += layer.blobs.bytes();
        while ready < end {
            let Ok(bytes) = loaded.recv() else { return };
            ready = bytes.saturating_add(ready);
        }
        let is_paged = layer.experts.mapped.is_some() && backing == Backing::PagedPack;
        // A layer that cannot be pinned is left to the CPU.
        if !is_paged
            && limit.is_none_or(|limit| end <= limit)
            && let Ok(pinned) = device.pin(&layer.blobs)
        {
            (layer.blobs, layer.is_pinned) = (pinned, true);
        }
    }
}
