//! Copies experts from their home to the GPU, on a queue of its own.

use std::sync::Arc;

use rayon::ThreadPool;
use rayon::prelude::*;
use strata_kernels::Device;

use crate::runner::error::Result;
use crate::runner::memory::staging::Relay;

/// What a thread passes on at a time from memory that is not pinned, which stays in its core's cache.
const RELAYED_BYTES: usize = 1 << 20;

pub(super) struct Link {
    pub queue: Device,
    threads: Arc<ThreadPool>,
    /// For experts that are not pinned, which the driver would copy with one thread.
    relay: Option<Relay>,
}

#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub target: *mut u8,
    pub source: *const u8,
    pub bytes: usize,
    pub is_pinned: bool,
}

// SAFETY: a transfer only names memory. Whoever sends it vouches for that memory, on whichever thread.
unsafe impl Send for Transfer {}

impl Transfer {
    fn pieces(self) -> impl Iterator<Item = Self> {
        (0..self.bytes).step_by(RELAYED_BYTES).map(move |offset| Self {
            target: self.target.wrapping_add(offset),
            source: self.source.wrapping_add(offset),
            bytes: RELAYED_BYTES.min(self.bytes - offset),
            ..self
        })
    }
}

impl Link {
    pub fn new(device: &Device, threads: &Arc<ThreadPool>, all_pinned: bool) -> Result<Self> {
        let queue = device.second_queue()?;
        let relay = if all_pinned { None } else { Some(Relay::new(&queue, threads, RELAYED_BYTES)?) };
        Ok(Self { queue, threads: threads.clone(), relay })
    }

    /// Queues copies, in any order. Those that are not pinned hold the caller until they are nearly done.
    ///
    /// # Safety
    /// The sources must be in the experts' home. The targets must be GPU memory that nothing else uses meanwhile.
    pub unsafe fn send(&self, transfers: &[Transfer]) -> Result<()> {
        for transfer in transfers.iter().filter(|transfer| transfer.is_pinned) {
            // SAFETY: passed on from the caller.
            unsafe { self.queue.copy(transfer.target, transfer.source, transfer.bytes) }?;
        }
        let Some(relay) = &self.relay else { return Ok(()) };
        let unpinned = transfers.iter().filter(|transfer| !transfer.is_pinned);
        let pieces: Vec<_> = unpinned.flat_map(|transfer| transfer.pieces()).collect();
        let pass_on = |piece: Transfer| {
            // SAFETY: passed on from the caller. The home is host memory that nothing writes.
            unsafe {
                relay.send(piece.target, piece.bytes, |bytes| {
                    bytes.copy_from_slice(std::slice::from_raw_parts(piece.source, piece.bytes));
                    Ok(())
                })
            }
        };
        // In order, so that a disk is read from front to back.
        self.threads.install(|| pieces.into_iter().par_bridge().try_for_each(pass_on))
    }
}
