//! Copies experts between RAM and the GPU over PCIe, on a queue of its own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::ThreadPool;
use rayon::prelude::*;
use strata_kernels::{Buffer, Device, Fence};

use super::store::{Home, Store};
use super::timer::Timer;
use crate::runner::error::Result;
use crate::runner::memory::staging::{Relay, put};

/// What a thread passes on at a time from memory that is not pinned. Each piece takes several calls to the driver, which
/// the threads share, so pieces are long.
const RUN_BYTES: usize = 4 << 20;
/// So many threads copy as fast as any link, and more would only pin more RAM.
const MOST_LANES: usize = 8;
/// Copies are timed if they come to this much at once.
const TIMED_BYTES: usize = 8 << 20;

/// An expert, and where on the device it goes.
pub(super) type Transfer = (usize, Buffer);

/// Experts that are not pinned, for several threads to pass on.
pub(super) struct Relayed {
    pub count: usize,
    /// Each holds experts whose places adjoin, and all of those places.
    runs: Vec<(Vec<usize>, Buffer)>,
    next: AtomicUsize,
    /// How many threads should call [`Link::relay`].
    pub lanes: usize,
}

pub(super) struct Link {
    pub queue: Device,
    /// Of the copies from pinned RAM, by the byte.
    pub timer: Timer,
    store: Arc<Store>,
    /// For experts that are not pinned, which the driver would copy with one thread.
    relay: Relay,
    run_bytes: usize,
    /// The ends of the last batches that [`Self::pace`] was told of.
    batches: VecDeque<Fence>,
}

impl Link {
    pub fn new(device: &Device, threads: &ThreadPool, store: &Arc<Store>) -> Result<Self> {
        let queue = device.second_queue()?;
        let blobs =
            store.layers.iter().map(|layer| layer.blob_bytes * (RUN_BYTES / layer.blob_bytes).clamp(1, layer.count));
        let run_bytes = blobs.max().unwrap_or(1);
        let lanes = (MOST_LANES * RUN_BYTES / run_bytes).clamp(1, MOST_LANES.min(threads.current_num_threads()));
        let (relay, timer) = (Relay::new(&queue, lanes, run_bytes)?, Timer::default());
        Ok(Self { relay, run_bytes, queue, timer, store: store.clone(), batches: VecDeque::new() })
    }

    /// Queues the copies of the experts that are pinned, and gives back the others.
    pub fn send_pinned(&mut self, transfers: Vec<Transfer>) -> Result<Relayed> {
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
        Ok(Relayed::new(others, self.relay.lanes(), self.run_bytes))
    }

    /// Passes experts on through a lane's pinned buffers until none is left, by when their copies are nearly done.
    pub fn relay(&self, lane: usize, relayed: &Relayed) -> Result<()> {
        while let Some((experts, to)) = relayed.runs.get(relayed.next.fetch_add(1, Ordering::Relaxed)) {
            self.relay.send(lane, to, |bytes| {
                experts.iter().fold(0, |offset, &expert| put(bytes, offset, (*self.store.get(expert)).as_ref()));
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Queues copies, in any order. `threads` relay those that are not pinned.
    pub fn send(&mut self, transfers: Vec<Transfer>, threads: &ThreadPool) -> Result<()> {
        let relayed = self.send_pinned(transfers)?;
        match relayed.lanes {
            0 | 1 => self.relay(0, &relayed),
            lanes => threads.install(|| (0..lanes).into_par_iter().try_for_each(|lane| self.relay(lane, &relayed))),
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

impl Relayed {
    /// The runs keep the transfers' order, so that a disk is read from front to back.
    fn new(transfers: Vec<Transfer>, lanes: usize, run_bytes: usize) -> Self {
        let (count, mut runs) = (transfers.len(), Vec::<(Vec<usize>, Buffer)>::new());
        for (expert, to) in transfers {
            // A few experts are better spread over the lanes.
            let longer = runs.last().filter(|run| run.0.len() < count / lanes).and_then(|run| run.1.joined(&to));
            match longer.filter(|to| to.bytes() <= run_bytes).zip(runs.last_mut()) {
                Some((longer, (experts, to))) => {
                    experts.push(expert);
                    *to = longer;
                }
                None => runs.push((vec![expert], to)),
            }
        }
        Self { count, lanes: lanes.min(runs.len()), runs, next: AtomicUsize::new(0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_join_neighbours_as_far_as_a_staging_holds_and_the_lanes_stay_busy() {
        let room = Device::cpu(1).unwrap().allocate(1000).unwrap();
        let runs = |places: &[usize], lanes| {
            let relayed = Relayed::new(places.iter().map(|&at| (at, room.part(10 * at, 10))).collect(), lanes, 30);
            assert!(relayed.runs.iter().all(|(experts, to)| to.bytes() == 10 * experts.len()));
            (relayed.lanes, relayed.runs.into_iter().map(|run| run.0).collect::<Vec<_>>())
        };
        assert_eq!(runs(&[0, 1, 2, 3, 5, 6, 9, 8], 2), (2, vec![vec![0, 1, 2], vec![3], vec![5, 6], vec![9], vec![8]]));
        assert_eq!(runs(&[0, 1, 2], 4), (3, vec![vec![0], vec![1], vec![2]]));
        assert_eq!(runs(&[], 4), (0, vec![]));
    }
}
