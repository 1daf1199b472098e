//! The experts' home in RAM, pinned layer by layer so that the GPU can read it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::ThreadPool;
use strata_kernels::{Buffer, Device};

use crate::runner::error::Result;
use crate::runner::experts::{Experts, LayerExperts};
use crate::runner::options::RunnerOptions;

pub(super) struct Home {
    /// For each layer, its pin or else its size. Dropped before the memory.
    pins: Vec<OnceLock<Result<Buffer, usize>>>,
    memory: Buffer,
}

impl Home {
    pub fn load(
        experts: &mut Experts,
        device: &Device,
        pool: &ThreadPool,
        options: &RunnerOptions,
        progress: &(dyn Fn(usize) + Sync),
    ) -> Result<Self> {
        let (image, layers) = (std::mem::take(&mut experts.image), &experts.layers);
        let home = Self {
            pins: layers.iter().map(|_| OnceLock::new()).collect(),
            memory: device.allocate_ram(image.bytes())?,
        };

        // Pinning takes as long as one thread's share of the packing, so it follows close behind that.
        let (done, next) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let pin_up_to = |end: usize| {
            let claim = |index: usize| layers.get(index).filter(|layer| layer.bytes.end <= end).map(|_| index + 1);
            while let Ok(index) = next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, claim) {
                let bytes = &layers[index].bytes;
                let is_allowed = bytes.end <= options.pinned_memory.unwrap_or(usize::MAX);
                // SAFETY: the range is in the memory, which outlives the pin.
                let pin =
                    is_allowed.then(|| unsafe { device.pin(home.memory.range(bytes.start, bytes.len()), bytes.len()) });
                home.pins[index].get_or_init(|| pin.and_then(|pin| pin.ok()).ok_or(bytes.len()));
            }
        };
        let advance = |bytes| {
            progress(bytes);
            pin_up_to(done.fetch_add(bytes, Ordering::Relaxed));
        };
        pool.install(|| image.fill(&home.memory, None, &advance))?;
        pin_up_to(usize::MAX);
        Ok(home)
    }

    pub fn blobs(&self, layer: &LayerExperts) -> *const u8 {
        self.memory.range(layer.bytes.start, layer.bytes.len())
    }

    pub fn is_pinned(&self, layer: usize) -> bool {
        matches!(self.pins[layer].get(), Some(Ok(_)))
    }

    pub fn unpinned_bytes(&self) -> usize {
        self.pins.iter().filter_map(|pin| pin.get()?.as_ref().err()).sum()
    }
}
