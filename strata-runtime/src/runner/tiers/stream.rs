//! Brings a long chunk the experts that the cache lacks, a layer ahead of the compute, on the copy engine.
//!
//! A layer's missing experts go to a *stage*, in which each has the place that it has in RAM. Even layers have theirs
//! at the start of the room for stages, and odd ones at its end. If the two overlap, an expert that lands on the layer
//! before is *late*: it is copied once that layer's experts have run, during the dense work that comes between.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rayon::ThreadPool;
use rayon::prelude::*;
use strata_kernels::matmul::HostLayer;
use strata_kernels::{Buffer, Device, Fence};

use super::Cache;
use crate::runner::error::Result;
use crate::runner::staging::{Relay, put};

/// What a thread passes on at a time from memory that is not pinned, which stays in its core's cache.
const RELAYED_BYTES: usize = 1 << 20;

/// How experts get from RAM to a stage.
pub(super) struct Link {
    queue: Device,
    threads: Arc<ThreadPool>,
    /// For layers that are not pinned, which the driver would copy with one thread.
    relay: Option<Relay>,
}

/// The copies of one chunk.
pub(in crate::runner) struct Stream {
    device: Device,
    link: Arc<Link>,
    /// Those of the layers that have not been started.
    waiting: VecDeque<Copies>,
    /// The end of the last layer's experts.
    last_run: Fence,
}

struct Copies {
    home: HostLayer,
    stage: Buffer,
    is_pinned: bool,
    early: Vec<Range<usize>>,
    late: Vec<Range<usize>>,
}

impl Link {
    pub fn new(device: &Device, threads: &Arc<ThreadPool>, all_pinned: bool) -> Result<Self> {
        let queue = device.second_queue()?;
        let relay = if all_pinned { None } else { Some(Relay::new(&queue, threads, RELAYED_BYTES)?) };
        Ok(Self { queue, threads: threads.clone(), relay })
    }

    /// # Safety
    /// No other work may use these ranges of the stage until the copies have ended.
    unsafe fn copy(&self, copies: &Copies, ranges: &[Range<usize>]) -> Result<()> {
        let ends = |start, bytes| (copies.stage.range(start, bytes), copies.home.home.wrapping_add(start));
        let Some(relay) = self.relay.as_ref().filter(|_| !copies.is_pinned) else {
            for range in ranges {
                let (target, source) = ends(range.start, range.len());
                // SAFETY: the stage is checked and as large as the home, and the caller vouches for the rest.
                unsafe { self.queue.copy(target, source, range.len()) }?;
            }
            return Ok(());
        };
        let pieces = ranges.iter().flat_map(|range| {
            range.clone().step_by(RELAYED_BYTES).map(|start| (start, RELAYED_BYTES.min(range.end - start)))
        });
        let send = |(start, bytes)| {
            let (target, source) = ends(start, bytes);
            // SAFETY: as above. The home is host memory that nothing writes.
            unsafe {
                relay.send(target, bytes, |piece| {
                    piece.copy_from_slice(std::slice::from_raw_parts(source, bytes));
                    Ok(())
                })
            }
        };
        self.threads.install(|| pieces.par_bridge().try_for_each(send))
    }
}

impl Cache {
    /// Plans a chunk's copies into stages in this part of the arena.
    pub(super) fn stream(&mut self, room: Range<usize>) -> Result<Stream> {
        let owners = match self.known_owners.take() {
            Some(owners) => owners,
            None => self.owners.read(0, self.owners.bytes() / size_of::<u32>())?,
        };
        // The first layer must wait for all earlier work, wherever it lands.
        let (mut table, mut waiting, mut stage_before) = (Vec::new(), VecDeque::new(), room.clone());
        for (index, layer) in self.layers[..self.main_layers].iter().enumerate() {
            let (blob_bytes, bytes) = (layer.experts.blob_bytes, layer.experts.bytes());
            let start = if index % 2 == 0 { room.start } else { room.end - bytes };
            let mut slots = vec![None; layer.experts.count];
            for (rank, owners) in owners.chunks(self.layers.len()).enumerate().filter(|(_, owners)| owners[index] > 0) {
                slots[owners[index] as usize - 1] = Some(rank * self.shape.rank_bytes + layer.slot_offset);
            }
            let places = slots.iter().zip((start..).step_by(blob_bytes)).map(|(slot, staged)| slot.unwrap_or(staged));
            table.extend(places.map(|place| self.arena.range::<u8>(place, blob_bytes)));

            let missing = (0..slots.len()).filter(|&expert| slots[expert].is_none()).map(|expert| expert * blob_bytes);
            let is_late =
                |offset: &usize| start + offset < stage_before.end && stage_before.start < start + offset + blob_bytes;
            let (late, early): (Vec<_>, Vec<_>) = missing.partition(is_late);
            // SAFETY: a stream ends with its chunk, which has the loan of this room.
            let (home, stage) = (self.home.layer(index), unsafe { self.arena.part(start, bytes) });
            let (early, late) = (join(&early, blob_bytes), join(&late, blob_bytes));
            waiting.push_back(Copies { home, stage, is_pinned: self.home.is_pinned(index), early, late });
            stage_before = start..start + bytes;
        }
        self.known_owners = Some(owners);
        put(self.table_staging.open()?, &table);
        // SAFETY: the table has an entry for every expert, and only this queue uses it.
        unsafe { self.table_staging.send(self.stream_table.pointer(), size_of_val(&table[..])) }?;
        Ok(Stream { device: self.device.clone(), link: self.link.clone(), waiting, last_run: self.device.fence()? })
    }
}

/// The bytes of the blobs at these offsets, with neighbours joined.
fn join(offsets: &[usize], blob_bytes: usize) -> Vec<Range<usize>> {
    offsets.chunk_by(|a, b| a + blob_bytes == *b).map(|run| run[0]..run[0] + run.len() * blob_bytes).collect()
}

impl Stream {
    /// Calls `run` to queue the next layer's experts, once they will have arrived.
    pub fn supply(&mut self, run: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(copies) = self.waiting.front() else { return run() };
        self.link.queue.wait_for(&self.last_run)?;
        // SAFETY: the layers before this one will have run, and this one waits for the copies.
        unsafe { self.link.copy(copies, &copies.late) }?;
        self.device.wait_for(&self.link.queue.fence()?)?;
        self.waiting.pop_front();
        run()?;
        self.last_run = self.device.fence()?;
        // SAFETY: as above, and the early experts of the next layer lie clear of this one's stage.
        self.waiting.front().map_or(Ok(()), |next| unsafe { self.link.copy(next, &next.early) })
    }
}

impl Drop for Stream {
    /// A chunk that fails midway must not leave copies running into memory that it gives back.
    fn drop(&mut self) {
        if !self.waiting.is_empty() {
            let _ = self.link.queue.synchronize();
        }
    }
}
