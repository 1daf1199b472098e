//! Lends a prompt chunk part of the arena, and chooses how it gets the experts that the cache lacks.

use std::ptr::null_mut;

use strata_kernels::Buffer;
use strata_kernels::ops::MAX_HOST_ROWS;

use super::{ExpertCache, Layer, Prefetch};
use crate::runner::error::Result;

/// With nothing pinned, the CPU computes the misses of this many rows in about the time that it takes to stream all.
const UNPINNED_HOST_ROWS: usize = 128;

/// How the experts that the cache lacks reach a window.
#[derive(Clone, Copy)]
pub(crate) enum Supply {
    /// They are fetched or given to the host once each layer has routed. Any that no slot can take go to `overflow`.
    OnDemand { overflow: *mut u8, overflow_bytes: usize },
    /// A [`Prefetch`] brings all of them ahead of each layer.
    Prefetched,
}

impl Default for Supply {
    fn default() -> Self {
        Self::OnDemand { overflow: null_mut(), overflow_bytes: 0 }
    }
}

/// Memory that a chunk has until the next window.
pub(crate) struct ChunkMemory {
    pub memory: Buffer,
    pub supply: Supply,
    pub prefetch: Option<Prefetch>,
}

impl ExpertCache {
    /// Lends `bytes` to a chunk of `rows`, below the `sequence_bytes` at the top, unless it must be shorter.
    pub fn chunk_memory(&mut self, rows: usize, bytes: usize, sequence_bytes: usize) -> Result<Option<ChunkMemory>> {
        let Some(end) = (self.arena.bytes() - sequence_bytes).checked_sub(bytes) else { return Ok(None) };
        // On demand, only the host can serve a layer that is not pinned.
        let host_rows = if self.backing.is_pinned(0) { MAX_HOST_ROWS as usize } else { UNPINNED_HOST_ROWS };
        let is_beyond_host = rows > host_rows && self.layers.iter().any(|layer| layer.fetch_time == 0);
        let streams = rows >= self.sizes.prefetch_rows || is_beyond_host;
        let (least, most) =
            if streams { self.sizes.landing_room() } else { (0, self.overflow_bytes(rows).min(end / 2)) };
        if end < least {
            return Ok(None);
        }
        let start = end.saturating_sub(most) / 256 * 256;
        self.leave_free(self.arena.bytes() - start)?;

        // SAFETY: the runner uses a loan only for the chunk that it is for, through the device's own queue.
        let memory = unsafe { self.arena.part(end, bytes) };
        if streams {
            return Ok(Some(ChunkMemory {
                memory,
                supply: Supply::Prefetched,
                prefetch: Some(self.prefetch(start..end)?),
            }));
        }
        let supply = Supply::OnDemand { overflow: self.arena.range(start, end - start), overflow_bytes: end - start };
        Ok(Some(ChunkMemory { memory, supply, prefetch: None }))
    }

    /// Room for the experts that a layer of a chunk may fetch beyond half of its slots.
    fn overflow_bytes(&self, rows: usize) -> usize {
        let bytes = |Layer { experts, .. }: &Layer| {
            experts.count.min(rows * experts.active).saturating_sub(self.slot_count / 2) * experts.blob_bytes
        };
        self.layers[..self.main_layers].iter().map(bytes).max().unwrap_or(0)
    }
}
