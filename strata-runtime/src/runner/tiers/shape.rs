//! The sizes of an expert cache, which the budget needs before there is one.

use strata_kernels::ops::MAX_HOST_ROWS;

use crate::runner::experts::LayerExperts;
use crate::runner::options::RunnerOptions;

/// A chunk with this many choices for each expert of a layer needs most of them, so it streams them all.
const STREAMING_CHOICES: usize = 32;

pub(in crate::runner) struct Shape {
    pub rank_bytes: usize,
    /// The fewest ranks that it should be left with, and the most that it can use.
    pub least_ranks: usize,
    pub most_ranks: usize,
    /// Device memory for the plan and the books.
    pub state_bytes: usize,
    /// Room for any one of the main layers.
    stage_bytes: usize,
    /// The fewest rows of a chunk that streams its experts.
    pub streaming_rows: usize,
    /// Room for the outputs that the host computes for one layer.
    pub collected_bytes: usize,
}

impl Shape {
    pub fn new(layers: &[LayerExperts], main_layers: usize, options: &RunnerOptions) -> Self {
        let most = |size: fn(&LayerExperts) -> usize| layers.iter().map(size).max().unwrap_or(0);
        let most_ranks = most(|layer| layer.count).min(options.expert_slots.unwrap_or(usize::MAX));
        let collected_bytes =
            MAX_HOST_ROWS as usize * most(|layer| layer.active * layer.shape.width) * size_of::<half::f16>();
        Self {
            rank_bytes: layers.iter().map(|layer| layer.blob_bytes).sum(),
            least_ranks: most(|layer| layer.active).min(most_ranks),
            most_ranks,
            // The books are a few hundred kilobytes, and each allocation is rounded up.
            state_bytes: collected_bytes + (8 << 20),
            stage_bytes: layers[..main_layers].iter().map(LayerExperts::bytes).max().unwrap_or(0),
            streaming_rows: most(|layer| STREAMING_CHOICES * layer.count / layer.active),
            collected_bytes,
        }
    }

    /// The least that a chunk of this many rows borrows besides its own memory.
    pub fn stream_bytes(&self, rows: usize) -> usize {
        if rows >= self.streaming_rows { self.stage_room().0 } else { 0 }
    }

    /// The least and the most room for a stream's stages. A quarter of a layer keeps the link busy while experts run.
    pub fn stage_room(&self) -> (usize, usize) {
        ((self.stage_bytes + self.stage_bytes / 4).next_multiple_of(256), 2 * self.stage_bytes)
    }
}
