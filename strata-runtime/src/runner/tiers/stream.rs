//! Brings a long chunk the experts that the cache lacks, a layer ahead of the compute, on the copy engine.
//!
//! Layers take turns at two *stages*, in which each missing expert has the place that it has in RAM.

use std::collections::VecDeque;
use std::ops::Range;

use strata_kernels::{Device, Fence};

use super::Cache;
use crate::runner::error::Result;
use crate::runner::staging::put;

/// The copies of one chunk.
pub(in crate::runner) struct Stream {
    device: Device,
    copy_queue: Device,
    /// Those of the layers that have not been started.
    waiting: VecDeque<Copies>,
    /// The end of the copies for the next layer to run.
    arrival: Option<Fence>,
}

struct Copies {
    home: *const u8,
    stage: *mut u8,
    ranges: Vec<Range<usize>>,
}

impl Cache {
    /// Plans a chunk's copies into the two stages at `stages`, and starts the first layer's.
    pub(super) fn stream(&mut self, stages: *mut u8) -> Result<Stream> {
        let owners = match self.known_owners.take() {
            Some(owners) => owners,
            None => self.owners.read(0, self.owners.bytes() / size_of::<u32>())?,
        };
        let (mut table, mut waiting) = (Vec::new(), VecDeque::new());
        for (index, layer) in self.layers[..self.main_layers].iter().enumerate() {
            let (stage, blob_bytes) =
                (stages.wrapping_add(index % 2 * self.shape.stage_bytes), layer.experts.blob_bytes);
            let mut slots = vec![None; layer.experts.count];
            for (rank, owners) in owners.chunks(self.layers.len()).enumerate().filter(|(_, owners)| owners[index] > 0) {
                let slot = self.arena.range::<u8>(rank * self.shape.rank_bytes + layer.slot_offset, blob_bytes);
                slots[owners[index] as usize - 1] = Some(slot);
            }
            let missing: Vec<_> = (0..slots.len()).filter(|&expert| slots[expert].is_none()).collect();
            let ranges =
                missing.chunk_by(|a, b| a + 1 == *b).map(|run| run[0] * blob_bytes..(run[0] + run.len()) * blob_bytes);
            waiting.push_back(Copies { home: self.home.blobs(index), stage, ranges: ranges.collect() });
            table
                .extend((0..).zip(slots).map(|(expert, slot)| slot.unwrap_or(stage.wrapping_add(expert * blob_bytes))));
        }
        self.known_owners = Some(owners);
        put(self.table_staging.open()?, &table);
        // SAFETY: the table has an entry for every expert, and only this queue uses it.
        unsafe { self.table_staging.send(self.stream_table.pointer(), size_of_val(&table[..])) }?;

        let mut stream =
            Stream { device: self.device.clone(), copy_queue: self.copy_queue.clone(), waiting, arrival: None };
        stream.start_next(&self.device.fence()?)?;
        Ok(stream)
    }
}

impl Stream {
    /// Calls `run` to queue the next layer's experts, once they will have arrived.
    pub fn supply(&mut self, run: impl FnOnce() -> Result<()>) -> Result<()> {
        // The layer before this one is done with the other stage by now.
        let stage_is_free = self.device.fence()?;
        self.arrival.take().iter().try_for_each(|arrival| self.device.wait_for(arrival))?;
        run()?;
        self.start_next(&stage_is_free)
    }

    fn start_next(&mut self, stage_is_free: &Fence) -> Result<()> {
        let Some(Copies { home, stage, ranges }) = self.waiting.pop_front() else { return Ok(()) };
        self.copy_queue.wait_for(stage_is_free)?;
        for range in ranges {
            // SAFETY: the range lies within the layer's blobs and its stage, which the fences keep other work out of.
            unsafe {
                self.copy_queue.copy(stage.wrapping_add(range.start), home.wrapping_add(range.start), range.len())
            }?;
        }
        self.arrival = Some(self.copy_queue.fence()?);
        Ok(())
    }
}

impl Drop for Stream {
    /// A chunk that fails midway must not leave copies running into memory that it gives back.
    fn drop(&mut self) {
        if let Some(arrival) = &self.arrival {
            let _ = arrival.wait();
        }
    }
}
