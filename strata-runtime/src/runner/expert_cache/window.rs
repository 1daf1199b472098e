//! The cache's part in a generated window: its offer before, its upkeep while the GPU runs, and its record after.

use std::sync::Arc;
use std::time::Duration;

use strata_kernels::host_experts::{Awake, HostExperts};
use strata_kernels::ops::{MissTimes, Place, Served, Tiers, WAY_HOST};
use strata_kernels::{Buffer, Fence};

use super::ExpertCache;
use super::spill::Spill;
use super::store::Home;
use crate::runner::error::{Result, RunnerError};
use crate::runner::weights::experts::LayerExperts;

pub(super) struct Windows {
    /// Room for the outputs that the host computes for one layer.
    collected: Buffer,
    /// Whether RAM lacks some experts, and has homes to trade for them. Those that only the GPU holds are then not evicted.
    pub spills: bool,
    open: Option<Open>,
    /// The experts that lose their homes before the next window.
    vacate: Vec<usize>,
    /// The experts that the last window had to wait for the disk for.
    missed: usize,
    /// The store's changes that the device knows of, and the host's time up to the last window.
    sent_changes: Option<usize>,
    host_time: Duration,
}

struct Open {
    /// The work before the window, which may have used the slots that are now spare.
    start: Fence,
    times: Vec<MissTimes>,
    /// The store's, at its start.
    reads: usize,
    _awake: Awake,
}

/// The copies that were queued beside a window.
#[derive(Default)]
struct Upkeep {
    admitted: Vec<(usize, usize)>,
    written_back: Vec<(usize, Arc<Home>)>,
    reads: usize,
}

impl Windows {
    pub fn new(collected: Buffer, host: &HostExperts, spills: bool) -> Self {
        let host_time = host.busy_time();
        Self { collected, spills, open: None, vacate: Vec::new(), missed: 0, sent_changes: None, host_time }
    }
}

impl ExpertCache {
    /// Each layer's operation, without rows.
    pub fn places(&self) -> Vec<Place> {
        let place = |(index, layer): (usize, &LayerExperts)| {
            let place = self.tables.place(&self.policy.directory, index);
            let host = Tiers { collected: self.windows.collected.pointer(), ..self.host.tiers() };
            Place {
                width: layer.shape.width as u32,
                slots: self.arena.memory().pointer(),
                tiers: if layer.shape.is_quantised() { Tiers { plan: place.tiers.plan, ..host } } else { place.tiers },
                ..place
            }
        };
        self.store.layers.iter().enumerate().map(place).collect()
    }

    /// Call it before a generated window's layers are queued. It gives the window's own memory, which is empty.
    pub fn begin_window(&mut self) -> Result<Buffer> {
        self.forget_open_window()?;
        if self.host.check().is_err() {
            self.tables.trust_host()?;
            // SAFETY: that has waited for the device, so no work is running.
            unsafe { self.host.restart() };
        }
        let awake = self.host.wake();
        self.learn_from_last_chunk()?;
        self.follow_arena()?;
        if !self.windows.vacate.is_empty() {
            // A chunk's copies may still be reading the homes.
            self.link.queue.synchronize()?;
            self.windows.vacate.drain(..).for_each(|expert| self.store.vacate(expert));
        }
        let changes = Some(self.store.changes());
        if std::mem::replace(&mut self.windows.sent_changes, changes) != changes {
            self.tables.send_sources(&self.store.sources())?;
        }
        let (times, store) = (self.rates.miss_times(), &self.store);
        self.policy.offer(|expert| !self.windows.spills || store.is_in_ram(expert));
        self.tables.send(&self.policy, &times)?;
        self.windows.open = Some(Open { start: self.device.fence()?, times, reads: store.reads(), _awake: awake });
        Ok(self.arena.memory().slice(..0))
    }

    /// Call it once they are queued. It waits for them, and an error means that their results are wrong.
    pub fn end_window(&mut self) -> Result<()> {
        let (end, mut upkeep) = (self.device.fence()?, Upkeep::default());
        let tended = self.tend(&end, &mut upkeep);
        // The slots may change hands as soon as this returns.
        if tended.is_err() || !upkeep.admitted.is_empty() || !upkeep.written_back.is_empty() {
            self.link.queue.synchronize()?;
        }
        tended?;
        self.host.help_until(|| end.is_reached());
        end.wait()?;
        let Some(Open { times, reads, .. }) = self.windows.open.take() else { return Ok(()) };
        self.windows.missed = (self.store.reads() - reads).saturating_sub(upkeep.reads);
        upkeep.written_back.into_iter().for_each(|(expert, home)| self.store.settle(expert, home));
        // SAFETY: the window has ended, and no other begins while the cache is borrowed.
        let (totals, journal) = unsafe { self.tables.journal() };
        self.trace.window(journal);
        self.policy.record(journal, &upkeep.admitted, &mut self.counts);

        let fetched = (totals.fetched_bytes > 0).then(|| totals.fetch_nanoseconds as f64 / totals.fetched_bytes as f64);
        self.rates.fetch.observe(fetched.map(|nanoseconds| 1e-9 * nanoseconds));
        let directory = &self.policy.directory;
        let time = |served: &Served| times[directory.layer_of(served.expert as usize)].on_host(served.rows.into());
        let expected: u64 = journal.iter().filter(|served| served.way == WAY_HOST).map(time).sum();
        let host_time = self.host.busy_time();
        let taken = host_time - std::mem::replace(&mut self.windows.host_time, host_time);
        // A wait for the disk says nothing about the CPU.
        let is_telling = expected > 0 && self.windows.missed == 0;
        let ratio = is_telling.then(|| taken.as_nanos() as f64 / expected as f64);
        self.rates.window_host.observe(ratio.map(|ratio| ratio * self.rates.window_host.value));

        self.store.check()?;
        self.host.check().map_err(|failure| RunnerError::Interrupted(failure.to_string()))
    }

    /// If a window was begun and never ended, nothing is known of the slots that it was offered.
    pub(super) fn forget_open_window(&mut self) -> Result<()> {
        // It keeps the host's threads awake, which the device may be waiting for.
        if let Some(_open) = self.windows.open.take() {
            self.device.synchronize()?;
            self.policy.abandon();
        }
        Ok(())
    }

    /// Moves experts between the tiers until the window reaches `end`.
    fn tend(&mut self, end: &Fence, upkeep: &mut Upkeep) -> Result<()> {
        let (store, is_gpu) = (self.store.clone(), self.device.gpu().is_some());
        // On the CPU a window has ended before this begins.
        let has_time = || !is_gpu || !end.is_reached();
        let admissions = self.policy.look_ahead(|expert| store.is_in_ram(expert));
        let missed = self.windows.missed;
        // An open chunk has the link.
        let Some(open) = self.windows.open.as_ref().filter(|_| !self.arena.is_lent()) else { return Ok(()) };
        let pools = 0..if self.windows.spills { self.policy.directory.pools.len() } else { 0 };
        let plan = |pool| Spill::plan(&self.policy, pool, |one| store.is_in_ram(one), store.vacant_count(pool), missed);
        let spills: Vec<_> = pools.map(plan).collect();
        if admissions.is_empty() && spills.is_empty() {
            return Ok(());
        }
        self.link.queue.wait_for(&open.start)?;

        for (pool, spill) in spills.iter().enumerate() {
            spill.read.iter().for_each(|&expert| store.read_ahead(expert));
            self.windows.vacate.extend(&spill.vacate);
            for &expert in spill.write_back.iter().take_while(|_| has_time()) {
                // An expert that has had a home since the offer may have been evicted.
                let slot = self.policy.directory.slot_of(expert).filter(|_| !store.is_in_ram(expert));
                let Some((slot, home)) = slot.and_then(|slot| Some((slot, store.take_vacant(pool)?))) else { continue };
                self.link.receive(&home, &self.slot(slot))?;
                upkeep.written_back.push((expert, home));
                self.link.pace()?;
            }
        }
        for (expert, slot) in admissions.into_iter().take_while(|_| has_time()) {
            self.link.send(vec![(expert, self.slot(slot))], &self.threads)?;
            self.tables.announce(&self.link.queue, expert, slot)?;
            upkeep.admitted.push((expert, slot));
            self.link.pace()?;
        }
        for &expert in spills.iter().flat_map(|spill| &spill.read).take_while(|_| has_time()) {
            upkeep.reads += usize::from(!store.is_in_ram(expert));
            store.get(expert);
        }
        Ok(())
    }
}
