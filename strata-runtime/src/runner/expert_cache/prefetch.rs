//! Brings a long chunk the experts that the cache lacks, a layer ahead of the compute, on the copy engine.
//!
//! A layer's missing experts go to a *stage*, in which each has the place that it has in RAM. Even layers have theirs
//! at the start of the room for stages, and odd ones at its end. If the two overlap, an expert that lands on the layer
//! before is *late*: it is copied once that layer's experts have run, during the dense work that comes between.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use strata_kernels::{Device, Fence};

use super::ExpertCache;
use super::link::{Link, Transfer};
use crate::runner::error::Result;
use crate::runner::memory::staging::put;

/// The copies of one chunk.
pub(crate) struct Prefetch {
    device: Device,
    link: Arc<Link>,
    /// Those of the layers that have not been started.
    waiting: VecDeque<Copies>,
    /// The end of the last layer's experts.
    last_run: Fence,
}

struct Copies {
    early: Vec<Transfer>,
    late: Vec<Transfer>,
}

impl ExpertCache {
    /// Plans a chunk's copies into stages in this part of the arena.
    pub(super) fn prefetch(&mut self, room: Range<usize>) -> Result<Prefetch> {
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
                slots[owners[index] as usize - 1] = Some(self.slot(index, rank));
            }
            let places = slots.iter().zip((start..).step_by(blob_bytes)).map(|(slot, staged)| slot.unwrap_or(staged));
            table.extend(places.map(|place| self.arena.range::<u8>(place, blob_bytes)));

            let is_late = |&expert: &usize| {
                let place = start + expert * blob_bytes;
                place < stage_before.end && stage_before.start < place + blob_bytes
            };
            let transfers = |experts: Vec<usize>| {
                let runs = experts.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len());
                runs.map(|run| self.transfer(index, start + run.start * blob_bytes, run)).collect()
            };
            let (late, early) = (0..slots.len()).filter(|&expert| slots[expert].is_none()).partition(is_late);
            waiting.push_back(Copies { early: transfers(early), late: transfers(late) });
            stage_before = start..start + bytes;
        }
        self.known_owners = Some(owners);
        put(self.table_staging.open()?, &table);
        // SAFETY: the table has an entry for every expert, and only this queue uses it.
        unsafe { self.table_staging.send(self.prefetch_table.pointer(), size_of_val(&table[..])) }?;
        Ok(Prefetch { device: self.device.clone(), link: self.link.clone(), waiting, last_run: self.device.fence()? })
    }
}

impl Prefetch {
    /// Calls `run` to queue the next layer's experts, once they will have arrived.
    pub fn supply(&mut self, run: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(copies) = self.waiting.front() else { return run() };
        self.link.queue.wait_for(&self.last_run)?;
        // SAFETY: the layers before this one will have run, and this one waits for the copies.
        unsafe { self.link.send(&copies.late) }?;
        self.device.wait_for(&self.link.queue.fence()?)?;
        self.waiting.pop_front();
        run()?;
        self.last_run = self.device.fence()?;
        // SAFETY: as above, and the early experts of the next layer lie clear of this one's stage.
        self.waiting.front().map_or(Ok(()), |next| unsafe { self.link.send(&next.early) })
    }
}

impl Drop for Prefetch {
    /// A chunk that fails midway must not leave copies running into memory that it gives back.
    fn drop(&mut self) {
        if !self.waiting.is_empty() {
            let _ = self.link.queue.synchronize();
        }
    }
}
