//! Brings a long chunk the experts that the cache lacks, a layer ahead of the compute, on the copy engine.
//!
//! A layer's missing experts go to a *landing area*, in which each has the place that it has in RAM. Even layers have
//! theirs at the start of the room for these, and odd ones at its end. If the two overlap, an expert that lands on the
//! layer before is *late*: it is copied once that layer's experts have run, during the dense work that comes between.

use std::collections::VecDeque;
use std::sync::Arc;

use strata_kernels::{Buffer, Device, Fence};

use super::backing::BackedLayer;
use super::link::{Link, Transfer};
use super::slots::Slots;
use crate::runner::error::Result;

/// The copies of one chunk.
pub(crate) struct Prefetch {
    device: Device,
    link: Arc<Link>,
    /// Those of the layers that have not been started.
    waiting: VecDeque<Copies>,
    /// The end of the last layer's experts.
    last_run: Fence,
}

pub(super) struct Copies {
    early: Vec<Transfer>,
    late: Vec<Transfer>,
}

/// Plans the copies of these layers into `room`, and gives the address that each of their experts will then have.
pub(super) fn plan(layers: &[BackedLayer], slots: &Slots, room: &Buffer) -> (VecDeque<Copies>, Vec<*mut u8>) {
    // The first layer must wait for all earlier work, wherever it lands.
    let (mut copies, mut table, mut area_before) = (VecDeque::new(), Vec::new(), 0..room.bytes());
    for (index, layer) in layers.iter().enumerate() {
        let (blob_bytes, bytes) = (layer.experts.blob_bytes, layer.experts.bytes());
        let start = if index % 2 == 0 { 0 } else { room.bytes() - bytes };
        let landing = |expert: usize| start + expert * blob_bytes;
        let mut cached = vec![None; layer.experts.count];
        for (slot, expert) in slots.known_owners(index).enumerate().filter_map(|(slot, owner)| Some((slot, owner?))) {
            cached[expert] = Some(slots.slot(index, slot).pointer());
        }
        let address = |(expert, cached): (_, &Option<_>)| cached.unwrap_or(room.range(landing(expert), blob_bytes));
        table.extend(cached.iter().enumerate().map(address));

        let is_late = |&expert: &usize| landing(expert) < area_before.end && area_before.start < landing(expert + 1);
        let transfers = |experts: Vec<usize>| {
            let runs = experts.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len());
            runs.map(|run| Transfer::new(layer, run.clone(), &room.slice(landing(run.start)..))).collect()
        };
        let (late, early) = (0..cached.len()).filter(|&expert| cached[expert].is_none()).partition(is_late);
        copies.push_back(Copies { early: transfers(early), late: transfers(late) });
        area_before = start..start + bytes;
    }
    (copies, table)
}

impl Prefetch {
    /// The first copies will wait for the work that has been queued so far.
    pub(super) fn new(device: &Device, link: &Arc<Link>, copies: VecDeque<Copies>) -> Result<Self> {
        Ok(Self { device: device.clone(), link: link.clone(), waiting: copies, last_run: device.fence()? })
    }

    /// Calls `run` to queue the next layer's experts, once they will have arrived.
    pub fn around(&mut self, run: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(copies) = self.waiting.front() else { return run() };
        self.link.queue.wait_for(&self.last_run)?;
        self.link.send(&copies.late)?;
        self.device.wait_for(&self.link.queue.fence()?)?;
        self.waiting.pop_front();
        run()?;
        self.last_run = self.device.fence()?;
        // The early experts of the next layer land clear of this one's.
        self.waiting.front().map_or(Ok(()), |next| self.link.send(&next.early))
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
