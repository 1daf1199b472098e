//! Copies experts from the backing store to the GPU over PCIe, on a queue of its own.

use std::ops::Range;
use std::sync::Arc;

use rayon::ThreadPool;
use rayon::prelude::*;
use strata_kernels::{Buffer, Device};

use super::backing::BackedLayer;
use crate::runner::error::Result;
use crate::runner::memory::staging::Relay;

/// What a thread passes on at a time from memory that is not pinned, which stays in its core's cache.
const RELAYED_BYTES: usize = 1 << 20;

pub(super) struct Link {
    pub queue: Device,
    threads: Arc<ThreadPool>,
    /// For experts that are not pinned, which the driver would copy with one thread.
    relay: Relay,
}

/// The copy of some adjacent experts.
pub(super) struct Transfer {
    target: Buffer,
    source: Buffer,
    is_pinned: bool,
}

impl Transfer {
    /// They go to the start of `target`.
    pub fn new(layer: &BackedLayer, experts: Range<usize>, target: &Buffer) -> Self {
        let blob_bytes = layer.experts.blob_bytes;
        let source = layer.blobs.part(experts.start * blob_bytes, experts.len() * blob_bytes);
        Self { target: target.slice(..source.bytes()), source, is_pinned: layer.is_pinned }
    }

    fn pieces(&self) -> impl Iterator<Item = (&Self, Range<usize>)> {
        let bytes = self.source.bytes();
        (0..bytes).step_by(RELAYED_BYTES).map(move |start| (self, start..bytes.min(start + RELAYED_BYTES)))
    }
}

impl Link {
    pub fn new(device: &Device, threads: &Arc<ThreadPool>) -> Result<Self> {
        let queue = device.second_queue()?;
        Ok(Self { relay: Relay::new(&queue, threads, RELAYED_BYTES)?, queue, threads: threads.clone() })
    }

    /// Queues copies, in any order. Those that are not pinned hold the caller until they are nearly done.
    pub fn send(&self, transfers: &[Transfer]) -> Result<()> {
        for transfer in transfers.iter().filter(|transfer| transfer.is_pinned) {
            self.queue.copy(&transfer.target, &transfer.source)?;
        }
        let unpinned = transfers.iter().filter(|transfer| !transfer.is_pinned);
        let pieces: Vec<_> = unpinned.flat_map(Transfer::pieces).collect();
        if pieces.is_empty() {
            return Ok(());
        }
        let pass_on = |(transfer, piece): (&Transfer, Range<usize>)| {
            self.relay.send(&transfer.target.slice(piece.clone()), |bytes| {
                // SAFETY: nothing writes the backing store once it is loaded.
                bytes.copy_from_slice(&unsafe { transfer.source.host_bytes() }[piece]);
                Ok(())
            })
        };
        // In order, so that a disk is read from front to back.
        self.threads.install(|| pieces.into_iter().par_bridge().try_for_each(pass_on))
    }
}
