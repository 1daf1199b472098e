//! The sizes of an expert cache, which the budget needs before there is one.

use strata_kernels::ops::MAX_HOST_ROWS;

use crate::runner::options::RunnerOptions;
use crate::runner::weights::experts::LayerExperts;

/// A chunk with this many choices for each expert of a layer needs most of them, so it prefetches them all.
const PREFETCH_CHOICES: usize = 32;

#[derive(Clone, Copy)]
pub(crate) struct CacheSizes {
    /// One slot of each layer, which is also the distance between two slots of one.
    pub slot_stride: usize,
    /// The fewest slots that a layer should be left with, and the most that it can use.
    pub least_slots: usize,
    pub most_slots: usize,
    /// Device memory for the plan and the counters.
    pub state_bytes: usize,
    /// Room for any one of the main layers.
    layer_bytes: usize,
    /// The fewest rows of a chunk that prefetches its experts.
    pub prefetch_rows: usize,
    /// Room for the outputs that the host computes for one layer.
    pub collected_bytes: usize,
}

impl CacheSizes {
    pub fn new(layers: &[LayerExperts], main_layers: usize, options: &RunnerOptions) -> Self {
        let most = |size: fn(&LayerExperts) -> usize| layers.iter().map(size).max().unwrap_or(0);
        let most_slots = most(|layer| layer.count).min(options.expert_slots.unwrap_or(usize::MAX));
        let collected_bytes =
            MAX_HOST_ROWS as usize * most(|layer| layer.active * layer.shape.width) * size_of::<half::f16>();
        Self {
            slot_stride: layers.iter().map(|layer| layer.blob_bytes).sum(),
            least_slots: most(|layer| layer.active).min(most_slots),
            most_slots,
            // The counters are a few hundred kilobytes, and each allocation is rounded up.
            state_bytes: collected_bytes + (8 << 20),
            layer_bytes: layers[..main_layers].iter().map(LayerExperts::bytes).max().unwrap_or(0),
            prefetch_rows: most(|layer| PREFETCH_CHOICES * layer.count / layer.active),
            collected_bytes,
        }
    }

    /// The slots that each layer has in so many bytes.
    pub fn slots_in(&self, bytes: usize) -> usize {
        (bytes / self.slot_stride).min(self.most_slots)
    }

    /// The least that a chunk of this many rows borrows besides its own memory.
    pub fn prefetch_bytes(&self, rows: usize) -> usize {
        if rows >= self.prefetch_rows { self.landing_room().0 } else { 0 }
    }

    /// The least and the most room for prefetched experts. An extra quarter of a layer keeps the link busy.
    pub fn landing_room(&self) -> (usize, usize) {
        ((self.layer_bytes + self.layer_bytes / 4).next_multiple_of(256), 2 * self.layer_bytes)
    }
}
