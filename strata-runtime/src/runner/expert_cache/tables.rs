//! What the host tells each generated window's `Place` operations, and the journal in which they answer.

use std::mem::offset_of;

use strata_kernels::ops::{
    MAX_PLACED_ROWS, MissTimes, NO_OWNER, Place, ROW_TILE, Served, TierPlan, Tiers, Totals, Vacancy, VacancyQueue,
};
use strata_kernels::{Buffer, Device};

use super::directory::Directory;
use super::policy::{MOST_VACANCIES, Policy};
use crate::runner::error::Result;
use crate::runner::memory::staging::{Staging, put};

pub(super) struct Tables {
    /// Sent whole before each window. It starts with [`Totals`] of zero, and the next four are offsets into it.
    window: Buffer,
    times: usize,
    queues: usize,
    entries: usize,
    vacancies: usize,
    window_staging: Staging,
    sources: Buffer,
    sources_staging: Staging,
    /// In pinned RAM, the entry for each slot.
    slot_entries: Buffer,
    plan: Buffer,
    /// In pinned RAM: [`Totals`], and then what was [`Served`].
    journal: Buffer,
}

impl Tables {
    pub fn new(device: &Device, directory: &Directory, slots: usize) -> Result<Self> {
        let (layers, experts) = (&directory.layers, directory.entries().len());
        let times = size_of::<Totals>();
        let queues = times + layers.len() * size_of::<MissTimes>();
        let entries = queues + directory.pools.len() * size_of::<VacancyQueue>();
        let vacancies = entries + size_of_val(directory.entries());
        let bytes = vacancies + layers.len() * MOST_VACANCIES * size_of::<Vacancy>();
        // A draft layer comes last, and runs up to once for each further row of a run.
        let runs = layers.iter().chain(std::iter::repeat_n(&layers[layers.len() - 1], ROW_TILE as usize));
        let served: usize = runs.map(|layer| layer.count.min(MAX_PLACED_ROWS as usize * layer.active)).sum();
        let slot_entries = device.allocate_host(slots * size_of::<u32>())?;
        slot_entries.write(0, &(0..slots).map(|slot| directory.entry_for(slot)).collect::<Vec<_>>())?;
        Ok(Self {
            window: device.allocate(bytes)?,
            window_staging: Staging::new(device, bytes)?,
            sources: device.allocate(experts * size_of::<usize>())?,
            sources_staging: Staging::new(device, experts * size_of::<usize>())?,
            plan: device.allocate(size_of::<TierPlan>())?,
            journal: device.allocate_host(size_of::<Totals>() + served * size_of::<Served>())?,
            slot_entries,
            times,
            queues,
            entries,
            vacancies,
        })
    }

    /// A layer's operation, without its rows, its slots or the host.
    pub fn place(&self, directory: &Directory, layer: usize) -> Place {
        let size = directory.layers[layer];
        Place {
            count: size.count as u32,
            active: size.active as u32,
            layer: layer as u32,
            blob_bytes: size.blob_bytes as u32,
            first: directory.experts_of(layer).start as u32,
            entries: self.window.range(self.entries, 0),
            sources: self.sources.pointer(),
            vacancies: self.window.range(self.vacancies, 0),
            queue: self.window.range::<VacancyQueue>(self.queues, 0).wrapping_add(directory.pool_of(layer)),
            times: self.window.range::<MissTimes>(self.times, 0).wrapping_add(layer),
            totals: self.window.pointer(),
            host_totals: self.journal.pointer(),
            journal: self.journal.range(size_of::<Totals>(), 0),
            tiers: Tiers { plan: self.plan.pointer(), ..Tiers::default() },
            ..Place::default()
        }
    }

    /// Queues the tables of the policy's last offer.
    pub fn send(&mut self, policy: &Policy, times: &[MissTimes]) -> Result<()> {
        let (directory, (slots, ranges)) = (&policy.directory, policy.vacancies());
        let queues: Vec<_> =
            ranges.map(|range| VacancyQueue { next: range.start as u32, end: range.end as u32 }).collect();
        // SAFETY: nothing writes these after `new`.
        let slot_entries: &[u32] = bytemuck::cast_slice(unsafe { self.slot_entries.host_bytes() });
        let vacancy = |&slot: &usize| Vacancy {
            entry: slot_entries[slot],
            owner: directory.owner(slot).map_or(NO_OWNER, |owner| owner as u32),
        };
        let vacancies: Vec<_> = slots.iter().map(vacancy).collect();
        self.window_staging.send_with(&self.window, |bytes| {
            put(bytes, 0, &[Totals::default()]);
            put(bytes, self.times, times);
            put(bytes, self.queues, &queues);
            put(bytes, self.entries, directory.entries());
            Ok(put(bytes, self.vacancies, &vacancies))
        })
    }

    /// Queues each expert's address in pinned RAM, or zero.
    pub fn send_sources(&mut self, sources: &[usize]) -> Result<()> {
        self.sources_staging.send(&self.sources, sources)
    }

    /// Has `queue` tell the running window of an expert, once it has copied that to its slot.
    pub fn announce(&self, queue: &Device, expert: usize, slot: usize) -> Result<()> {
        let word = size_of::<u32>();
        Ok(queue
            .copy(&self.window.part(self.entries + expert * word, word), &self.slot_entries.part(slot * word, word))?)
    }

    /// # Safety
    /// A window must have run at least one `Place` and ended, and none may begin while the result lives.
    pub unsafe fn journal(&self) -> (Totals, &[Served]) {
        // SAFETY: the buffer is aligned, any bytes make these types, and the caller vouches that nothing writes them.
        unsafe {
            let totals = self.journal.host_pointer::<Totals>().read();
            let served = self.journal.part(size_of::<Totals>(), totals.served as usize * size_of::<Served>());
            (totals, std::slice::from_raw_parts(served.host_pointer(), totals.served as usize))
        }
    }

    /// Lets the GPU wait for the host again after it has given up. It waits for the device.
    pub fn trust_host(&self) -> Result<()> {
        Ok(self.plan.write(offset_of!(TierPlan, gave_up), &[0_u32])?)
    }
}
