//! The cache's state on the device: its slots, which expert owns each, and how much each expert has been used.
//!
//! Every layer has the same number of slots. Their first slots lie side by side, then their second ones, and so on, so
//! the cache grows and shrinks at its end.

use std::mem::offset_of;
use std::ops::Range;

use strata_kernels::ops::{ExpertUse, Place, TierCounts, TierPlan, Tiers};
use strata_kernels::{Buffer, Device};

use super::backing::{BackedLayer, BackingStore};
use super::link::{Link, Transfer};
use super::sizes::CacheSizes;
use crate::runner::error::Result;
use crate::runner::memory::arena::Division;
use crate::runner::memory::staging::Staging;
use crate::runner::weights::experts::ExpertLayout;

pub(super) struct Slots {
    device: Device,
    sizes: CacheSizes,
    layers: Vec<LayerSlots>,
    /// The cache's present part of the arena, which always has the same start.
    memory: Buffer,
    /// The slots of each layer.
    pub count: usize,
    count_staging: Staging,
    plan: Buffer,
    owners: Buffer,
    /// The host's copy of `owners`, until a window changes them.
    known_owners: Option<Owners>,
    uses: Buffer,
}

struct LayerSlots {
    /// Of its first slot.
    offset: usize,
    blob_bytes: usize,
    /// Its entries in `uses`: one for each expert, and then its clock.
    uses: Range<usize>,
}

/// Which expert is in each slot.
pub(super) struct Owners {
    /// One more than the expert, or zero, in the order of the slots in memory.
    pub words: Vec<u32>,
    pub layers: usize,
}

impl Owners {
    /// The expert in each of a layer's slots.
    pub fn of(&self, layer: usize) -> impl Iterator<Item = Option<usize>> {
        self.words.iter().skip(layer).step_by(self.layers).map(|&word| (word as usize).checked_sub(1))
    }
}

/// An expert that the host puts in a slot.
pub(super) struct Admission {
    pub layer: usize,
    pub expert: usize,
    pub slot: usize,
}

impl Slots {
    /// A cache at the start of `memory`, with no slots until it is resized.
    pub fn new(device: &Device, layout: &ExpertLayout, sizes: CacheSizes, memory: &Buffer) -> Result<Self> {
        let layers = layout.layers.iter().enumerate().scan(0, |end, (index, layer)| {
            let (offset, first) = (std::mem::replace(end, *end + layer.blob_bytes), layer.first + index);
            Some(LayerSlots { offset, blob_bytes: layer.blob_bytes, uses: first..first + layer.count + 1 })
        });
        Ok(Self {
            device: device.clone(),
            sizes,
            layers: layers.collect(),
            memory: memory.slice(..0),
            count: 0,
            count_staging: Staging::new(device, size_of::<u32>())?,
            plan: device.allocate(size_of::<TierPlan>())?,
            owners: device.allocate(sizes.most_slots * layout.layers.len() * size_of::<u32>())?,
            known_owners: None,
            uses: device.allocate((layout.count() + layout.layers.len()) * size_of::<ExpertUse>())?,
        })
    }

    /// Takes the part of the arena that a division gives the cache, and forgets the experts that it has lost.
    pub fn resize(&mut self, division: &Division) -> Result<()> {
        let [intact, count] = [division.intact_bytes, division.cache.bytes()].map(|bytes| self.sizes.slots_in(bytes));
        if intact < self.count {
            let kept = intact * self.layers.len();
            self.device.clear(&self.owners.slice(kept * size_of::<u32>()..))?;
            self.known_owners
                .iter_mut()
                .for_each(|owners| owners.words.iter_mut().skip(kept).for_each(|word| *word = 0));
        }
        self.memory = division.cache.clone();
        if std::mem::replace(&mut self.count, count) != count {
            self.count_staging.send(&self.plan.slice(offset_of!(TierPlan, slot_count)..), &[count as u32])?;
        }
        Ok(())
    }

    /// A layer's operation, without rows, overflow or a way to serve a miss.
    pub fn place(&self, index: usize, BackedLayer { experts, blobs, .. }: &BackedLayer) -> Place {
        Place {
            count: experts.count as u32,
            active: experts.active as u32,
            width: experts.shape.width as u32,
            layer: index as u32,
            host_blobs: blobs.pointer(),
            blob_bytes: experts.blob_bytes as u32,
            slots: self.memory.pointer::<u8>().wrapping_add(self.layers[index].offset),
            slot_stride: self.sizes.slot_stride,
            owners: self.owners.pointer::<u32>().wrapping_add(index),
            owner_stride: self.layers.len() as u32,
            uses: self.uses.pointer::<ExpertUse>().wrapping_add(self.layers[index].uses.start),
            tiers: Tiers { plan: self.plan.pointer(), ..Tiers::default() },
            ..Place::default()
        }
    }

    pub fn slot(&self, layer: usize, slot: usize) -> Buffer {
        let LayerSlots { offset, blob_bytes, .. } = self.layers[layer];
        self.memory.part(slot * self.sizes.slot_stride + offset, blob_bytes)
    }

    /// Copies experts to slots between windows.
    pub fn fill(&mut self, admissions: &[Admission], backing: &BackingStore, link: &Link) -> Result<()> {
        if admissions.is_empty() {
            return Ok(());
        }
        // Reading waits for the device, so no window is using the slots.
        let mut owners = self.read_owners()?;
        let transfers = admissions.iter().map(|&Admission { layer, expert, slot }| {
            owners.words[slot * owners.layers + layer] = expert as u32 + 1;
            Transfer::new(&backing.layers[layer], expert..expert + 1, &self.slot(layer, slot))
        });
        link.send(&transfers.collect::<Vec<_>>())?;
        link.queue.synchronize()?;
        self.forget_owners();
        Ok(self.owners.write(0, &owners.words)?)
    }

    /// Waits for the device.
    pub fn read_owners(&self) -> Result<Owners> {
        Ok(Owners { words: self.owners.read(0, self.count * self.layers.len())?, layers: self.layers.len() })
    }

    /// Makes [`Self::known_owners`] known. It waits only if a window may have changed them, so that the host can
    /// prepare a chunk while the one before it runs.
    pub fn learn_owners(&mut self) -> Result<()> {
        if self.known_owners.is_none() {
            self.known_owners = Some(self.read_owners()?);
        }
        Ok(())
    }

    /// The expert in each of a layer's first slots. The others are empty.
    pub fn known_owners(&self, layer: usize) -> impl Iterator<Item = Option<usize>> {
        self.known_owners.iter().flat_map(move |owners| owners.of(layer))
    }

    pub fn forget_owners(&mut self) {
        self.known_owners = None;
    }

    /// Which of the counters that [`Self::read_uses`] gives are a layer's.
    pub fn uses_of(&self, layer: usize) -> Range<usize> {
        self.layers[layer].uses.clone()
    }

    pub fn read_uses(&self) -> Result<Vec<ExpertUse>> {
        let uses: Vec<[u32; 3]> = self.uses.read(0, self.uses.bytes() / size_of::<ExpertUse>())?;
        Ok(uses.into_iter().map(|[last, host_runs, demand]| ExpertUse { last, host_runs, demand }).collect())
    }

    pub fn write_uses(&self, uses: &[ExpertUse]) -> Result<()> {
        let words: Vec<_> =
            uses.iter().map(|&ExpertUse { last, host_runs, demand }| [last, host_runs, demand]).collect();
        Ok(self.uses.write(0, &words)?)
    }

    /// Waits for the device.
    pub fn read_counts(&self) -> Result<TierCounts> {
        let counts: Vec<u64> = self.plan.read(offset_of!(TierPlan, counts), 3)?;
        Ok(TierCounts { cached: counts[0], fetched: counts[1], on_host: counts[2] })
    }

    /// Forgets all uses and counts of a cache that has no slots yet.
    pub fn reset(&self) -> Result<()> {
        Ok([&self.plan, &self.uses].into_iter().try_for_each(|counters| self.device.clear(counters))?)
    }

    /// Lets the GPU wait for the host again after it has given up. It waits for the device.
    pub fn trust_host(&self) -> Result<()> {
        Ok(self.plan.write(offset_of!(TierPlan, gave_up), &[0_u32])?)
    }
}
