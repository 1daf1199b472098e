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

/// What is left unpinned below a system's limit, for the driver's own needs.
const DRIVER_HEADROOM: usize = 256 << 20;
/// Sequences' offloaded pages may take one part in this many of what a system can pin.
const PAGES_SHARE: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct PinLimit {
    /// The most that the experts may take.
    pub bytes: usize,
    /// What the offloaded pages of a sequence may need later.
    pub page_bytes: usize,
}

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

    /// Reads the experts, and pins as many of the first layers as `limit` and the system allow.
    pub fn load(
        &mut self,
        layout: &ExpertLayout,
        (device, threads): (&Device, &ThreadPool),
        limit: PinLimit,
        progress: Advance,
    ) -> Result<()> {
        let Self { memory, layers } = self;
        let is_paged = |layer: &BackedLayer| layer.experts.mapped.is_some() && layout.backing == Backing::PagedPack;
        let layers: Vec<_> = layers.iter_mut().filter(|layer| !is_paged(layer)).collect();
        let blobs: Vec<_> = layers.iter().map(|layer| layer.blobs.clone()).collect();
        // The driver pins one range at a time, so a thread of its own does that close behind the reading.
        let pinned = thread::scope(|scope| {
            let (sender, loaded) = mpsc::channel();
            let pinner = scope.spawn(|| pin_layers(&blobs, limit, loaded, |blobs| device.pin(blobs).ok()));
            let advance = |bytes| {
                progress(bytes);
                sender.send(bytes).ok();
            };
            layout.check_mapped(threads, &advance)?;
            threads.install(|| layout.blueprint.fill_ram(memory, &advance))?;
            sender.send(usize::MAX).ok();
            Result::<_>::Ok(pinner.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        for (layer, pinned) in layers.into_iter().zip(pinned) {
            (layer.blobs, layer.is_pinned) = (pinned, true);
        }
        Ok(())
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
///
/// A layer that `pin` refuses shows that the system has a limit, as WSL2 does, and that nothing is left below it. So
/// some layers are released again.
fn pin_layers(
    layers: &[Buffer],
    limit: PinLimit,
    loaded: Receiver<usize>,
    pin: impl Fn(&Buffer) -> Option<Buffer>,
) -> Vec<Buffer> {
    let (mut pinned, mut pinned_bytes, mut ready) = (Vec::new(), 0, 0);
    for layer in layers {
        if pinned_bytes + layer.bytes() > limit.bytes {
            break;
        }
        while ready < pinned_bytes + layer.bytes() {
            let Ok(bytes) = loaded.recv() else { return pinned };
            ready = bytes.saturating_add(ready);
        }
        let Some(layer) = pin(layer) else {
            let most =
                pinned_bytes.saturating_sub(DRIVER_HEADROOM.max(limit.page_bytes.min(pinned_bytes / PAGES_SHARE)));
            while pinned_bytes > most {
                pinned_bytes -= pinned.pop().map_or(pinned_bytes, |layer| layer.bytes());
            }
            break;
        };
        pinned_bytes += layer.bytes();
        pinned.push(layer);
    }
    pinned
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;

    /// How many of 16 layers of a quarter gibibyte are pinned on a system with this limit.
    fn pinned_layers(system: usize, bytes: usize, page_bytes: usize) -> usize {
        let (device, (sender, loaded)) = (Device::cpu(1).unwrap(), mpsc::channel());
        sender.send(usize::MAX).unwrap();
        let pin = |layer: &Buffer| device.pin(layer).ok().filter(|_| device.pinned_bytes() <= system);
        let layers = vec![device.allocate_ram(GIB / 4).unwrap(); 16];
        let pinned = pin_layers(&layers, PinLimit { bytes, page_bytes }, loaded, pin);
        assert_eq!(device.pinned_bytes(), pinned.len() * GIB / 4);
        pinned.len()
    }

    #[test]
    fn pinning_stops_at_its_own_limit_and_short_of_the_systems() {
        assert_eq!(pinned_layers(4 * GIB, usize::MAX, GIB), 16);
        assert_eq!(pinned_layers(4 * GIB, GIB + 1, GIB), 4);
        assert_eq!(pinned_layers(3 * GIB, usize::MAX, 0), 11);
        assert_eq!(pinned_layers(3 * GIB, usize::MAX, GIB / 2), 10);
        assert_eq!(pinned_layers(3 * GIB, usize::MAX, 9 * GIB), 9);
        assert_eq!(pinned_layers(0, usize::MAX, 0), 0);
    }
}
