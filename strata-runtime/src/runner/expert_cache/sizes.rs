//! The sizes of an expert cache, which the budget needs before there is one.

use strata_kernels::ops::MAX_PLACED_ROWS;

use super::directory::LayerSize;
use crate::runner::options::RunnerOptions;
use crate::runner::weights::experts::LayerExperts;

/// A chunk is *long* if it has this many choices for each expert of a layer, and so needs most of them.
pub(super) const LONG_CHOICES: usize = 32;
/// Sequences' offloaded pages may take one part in this many of a limit on pinned RAM.
pub(crate) const PINNED_PAGES_SHARE: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct CacheSizes {
    /// One slot of each layer's size.
    pub slot_stride: usize,
    /// The fewest slots for each layer that sequences should leave, and the most that are of use.
    pub least_slots: usize,
    pub most_slots: usize,
    /// Device memory outside the arena.
    pub state_bytes: usize,
    /// Room for any one of the main layers, and for the experts that a row chooses in it.
    layer_bytes: usize,
    row_bytes: usize,
    pub(super) long_rows: usize,
    /// Room for the outputs that the host computes for one layer of a generated window.
    pub(super) collected_bytes: usize,
}

impl LayerExperts {
    pub(super) fn size(&self) -> LayerSize {
        LayerSize { count: self.count, active: self.active, blob_bytes: self.blob_bytes }
    }
}

impl CacheSizes {
    pub fn new(layers: &[LayerExperts], main_layers: usize, options: &RunnerOptions) -> Self {
        let most = |size: fn(&LayerExperts) -> usize| layers.iter().map(size).max().unwrap_or(0);
        let most_of_main = |size: fn(&LayerExperts) -> usize| layers[..main_layers].iter().map(size).max().unwrap_or(0);
        let most_slots = most(|layer| layer.count).min(options.expert_slots.unwrap_or(usize::MAX));
        let collected_bytes =
            MAX_PLACED_ROWS as usize * most(|layer| layer.active * layer.shape.width) * size_of::<half::f16>();
        Self {
            slot_stride: layers.iter().map(|layer| layer.size().slot_bytes()).sum(),
            least_slots: most(|layer| layer.active).min(most_slots),
            most_slots,
            // The tables are a few hundred kilobytes, and each allocation is rounded up.
            state_bytes: collected_bytes + (8 << 20),
            layer_bytes: most_of_main(LayerExperts::bytes),
            row_bytes: most_of_main(|layer| layer.active * layer.blob_bytes),
            long_rows: most(|layer| LONG_CHOICES * layer.count / layer.active),
            collected_bytes,
        }
    }

    /// The least and the most room in which a chunk's missing experts land. It holds all that one layer can need, and in
    /// a long chunk some of the next one's, which keeps the link busy.
    pub fn landing_room(&self, rows: usize) -> (usize, usize) {
        let layer = self.layer_bytes.min(rows * self.row_bytes);
        let (least, most) = if rows >= self.long_rows { (layer + layer / 4, 2 * layer) } else { (layer, layer) };
        (least.next_multiple_of(256), most.next_multiple_of(256))
    }
}
