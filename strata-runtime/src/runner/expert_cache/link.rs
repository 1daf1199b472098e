//! Copies experts between RAM and the GPU over PCIe, on a queue of its own.

use std::collections::VecDeque;
use std::sync::Arc;

use rayon::ThreadPool;
use rayon::prelude::*;
use strata_kernels::{Buffer, Device, Fence};

use super::store::{Home, Store};
use super::timer::Timer;
use crate::runner::error::Result;
use crate::runner::memory::staging::Relay;

/// What a thread passes on at a time from memory that is not pinned, which stays in its core's cache.
const RELAYED_BYTES: usize = 768 << 10;
/// Copies are timed if they come to this much at once.
const TIMED_BYTES: usize = 8 << 20;

/// An expert, and where on the device it goes.
pub(super) type Transfer = (usize, Buffer);

pub(super) struct Link {
    pub queue: Device,
    /// Of the copies from pinned RAM, by the byte.
    pub timer: Timer,
    store: Arc<Store>,
    /// For experts that are not pinned, which the driver would copy with one thread.
    relay: Relay,
    /// The ends of the last batches that [`Self::pace`] was told of.
    batches: VecDeque<Fence>,
}

impl Link {
    pub fn new(device: &Device, threads: &ThreadPool, store: &Arc<Store>) -> Result<Self> {
        let queue = device.second_queue()?;
        let relay = Relay::new(&queue, threads, RELAYED_BYTES)?;
        Ok(Self { relay, queue, timer: Timer::default(), store: store.clone(), batches: VecDeque::new() })
    }

    /// Queues the copies of the experts that are pinned, and gives back the others.
    pub fn send_pinned(&mut self, transfers: Vec<Transfer>) -> Result<Vec<Transfer>> {
        let (mut copies, mut others) = (Vec::<(Buffer, Buffer)>::new(), Vec::new());
        for (expert, to) in transfers {
            let Some(home) = self.store.is_pinned(expert).then(|| self.store.home(expert)).flatten() else {
                self.store.read_ahead(expert);
                others.push((expert, to));
                continue;
            };
            let joined = copies.last().and_then(|last| last.0.joined(&to).zip(last.1.joined(&home.blob)));
            copies.truncate(copies.len() - usize::from(joined.is_some()));
            copies.push(joined.unwrap_or_else(|| (to, home.blob.clone())));
        }
        let bytes: usize = copies.iter().map(|(to, _)| to.bytes()).sum();
        let start = (bytes >= TIMED_BYTES).then(|| self.queue.timed_fence()).transpose()?;
        copies.iter().try_for_each(|(to, from)| self.queue.copy(to, from))?;
        start.map_or(Ok(()), |start| self.timer.add(start, &self.queue, bytes))?;
        Ok(others)
    }

    /// Passes an expert on through the calling thread's pinned buffers, which holds it until the copy is nearly done.
    pub fn relay(&self, (expert, to): &Transfer) -> Result<()> {
        let blob = self.store.get(*expert);
        for (start, piece) in (0..).step_by(RELAYED_BYTES).zip((*blob).as_ref().chunks(RELAYED_BYTES)) {
            self.relay.send(&to.part(start, piece.len()), |bytes| {
                bytes.copy_from_slice(piece);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Queues copies, in any order. `threads` relay those that are not pinned.
    pub fn send(&mut self, transfers: Vec<Transfer>, threads: &ThreadPool) -> Result<()> {
        match &self.send_pinned(transfers)?[..] {
            [] => Ok(()),
            [one] => self.relay(one),
            // In order, so that a disk is read from front to back.
            many => threads.install(|| many.iter().par_bridge().try_for_each(|transfer| self.relay(transfer))),
        }
    }

    /// Queues the copy of an expert from the device into a vacant home, or makes it at once if that is not pinned.
    pub fn receive(&self, home: &Home, from: &Buffer) -> Result<()> {
        if home.is_pinned {
            return Ok(self.queue.copy(&home.blob, from)?);
        }
        // The pinned range may end inside this home, and CUDA refuses a copy that crosses its end.
        let (mut bytes, mut blob) = (vec![0_u8; from.bytes()], home.blob.clone());
        self.queue.read(from, &mut bytes)?;
        // SAFETY: a vacant home has no other holder.
        unsafe { blob.host_bytes_mut() }.copy_from_slice(&bytes);
        Ok(())
    }

    /// Ends a batch of copies that nothing is waiting for, and waits for the one before it. The link then stays busy, and
    /// yet is soon free for copies that matter more.
    pub fn pace(&mut self) -> Result<()> {
        self.batches.push_back(self.queue.fence()?);
        if self.batches.len() > 1 {
            self.batches.pop_front().map_or(Ok(()), |before| before.wait())?;
        }
        Ok(())
    }
}
