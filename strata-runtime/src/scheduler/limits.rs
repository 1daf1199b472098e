//! The sizes that the scheduler works within, which follow from the options and from where the model is.

use strata_kernels::ops::ROW_TILE;

use crate::EngineOptions;
use crate::runner::RunnerInfo;

/// Tokens reserved beyond a sequence's end: a window's run, and the draft layer's steps after it.
const LOOKAHEAD: usize = 2 * ROW_TILE as usize;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub context: usize,
    /// The most requests that run at once.
    pub parallel: usize,
    /// The most rows in a window, and tokens in a chunk.
    pub window_rows: usize,
    pub chunk: usize,
    /// The prompt tokens that take as long as starting another chunk.
    pub chunk_cost: usize,
    /// The most drafts in a run.
    pub drafts: usize,
    pub has_draft_layer: bool,
    /// The most RAM for the prefix cache and for parked requests. Zero turns the prefix cache off.
    pub cache_bytes: usize,
    /// What each token id of a checkpoint's prompt takes of that.
    pub token_bytes: usize,
    /// A shorter prompt is read again sooner than its recurrent state is copied to RAM and back.
    pub least_parked: usize,
    /// The most checkpoints on the device.
    pub resident_checkpoints: usize,
}

impl Limits {
    pub(crate) fn new(info: &RunnerInfo, options: &EngineOptions) -> Self {
        let on_gpu = Self {
            context: info.context,
            parallel: options.parallel,
            window_rows: info.window_rows,
            chunk: info.chunk_tokens,
            chunk_cost: 256,
            drafts: options.spec - 1,
            has_draft_layer: info.has_draft_layer,
            cache_bytes: options.cache_bytes.min(info.spare_ram.unwrap_or(usize::MAX)),
            token_bytes: size_of::<u32>(),
            least_parked: 1024,
            resident_checkpoints: usize::MAX,
        };
        match (info.gpu.is_some(), &info.cache) {
            (true, None) => on_gpu,
            // Every chunk fetches many experts that the GPU lacks, and every checkpoint makes it lack more.
            (true, Some(_)) => Self { chunk_cost: 2048, least_parked: 0, resident_checkpoints: 4, ..on_gpu },
            // The device's memory is RAM too, and only what is parked counts toward the cache's budget.
            (false, _) => Self { chunk_cost: 16, least_parked: 0, resident_checkpoints: 0, ..on_gpu },
        }
    }

    /// The most tokens in a chunk that is shared, or runs beside replies. New prompts must wait for its end, so it is
    /// no longer than it takes to make its fixed cost small.
    pub(super) fn shared_chunk(&self) -> usize {
        self.chunk.min(16 * self.chunk_cost)
    }

    pub(super) fn with_lookahead(&self, tokens: usize) -> usize {
        self.context.min(tokens + LOOKAHEAD)
    }
}
