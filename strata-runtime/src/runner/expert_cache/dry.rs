//! A cache that runs generated windows with no device and no weights, for replays and simulations.
//!
//! The policy is the real one. Only the bookkeeping of the GPU's `Place` operation is imitated.

use std::ops::Range;

use strata_kernels::ops::{CACHED, Miss, Served, WAY_CACHED, WAY_HOST, WAY_IN_PLACE};

use super::demand::Demand;
use super::directory::{Directory, LayerSize};
use super::policy::Policy;
use crate::runner::info::TierCounts;

/// An expert, and how many of a window's rows chose it.
pub(super) type Use = (usize, u16);

pub(super) struct DryCache {
    pub policy: Policy,
    pub counts: TierCounts,
}

/// What a GPU would hold while it runs a window.
pub(super) struct DryWindow<'a> {
    cache: &'a mut DryCache,
    entries: Vec<u32>,
    /// Each pool's vacancies that are left.
    queues: Vec<Range<usize>>,
    journal: Vec<Served>,
    admissions: Vec<(usize, usize)>,
    admitted: usize,
}

impl DryCache {
    /// It starts empty.
    pub fn new(layers: Vec<LayerSize>, slots: usize) -> Self {
        let rows = slots.div_ceil(layers.len());
        let mut directory = Directory::new(layers, rows + 1);
        directory.resize(0..directory.bytes_of(slots).start, 0, Demand::worth);
        Self { policy: Policy::new(directory), counts: TierCounts::default() }
    }

    /// Only experts that are in RAM are evicted, or admitted.
    pub fn begin_window(&mut self, is_in_ram: impl Fn(usize) -> bool) -> DryWindow<'_> {
        self.policy.offer(&is_in_ram);
        let (entries, queues) = (self.policy.directory.entries().to_vec(), self.policy.vacancies().1.collect());
        let admissions = self.policy.look_ahead(is_in_ram);
        DryWindow { cache: self, entries, queues, journal: Vec::new(), admissions, admitted: 0 }
    }
}

impl DryWindow<'_> {
    #[cfg(test)]
    pub fn policy(&self) -> &Policy {
        &self.cache.policy
    }

    /// The admissions that the policy wants and that have not been made.
    pub fn admissions_left(&self) -> usize {
        self.admissions.len() - self.admitted
    }

    /// Makes the next so many, which later layers then find.
    pub fn admit(&mut self, count: usize) {
        self.admissions[self.admitted..][..count].iter().for_each(|&(expert, _)| self.entries[expert] = CACHED);
        self.admitted += count;
    }

    /// Serves one layer, whose misses `share` sorts and divides. Gives them, and how many of the first are fetched.
    pub fn place(&mut self, uses: &[Use], share: impl FnOnce(&mut [Miss]) -> usize) -> (Vec<Miss>, usize) {
        let (policy, mut misses) = (&self.cache.policy, Vec::new());
        for &(expert, rows) in uses {
            match self.entries[expert] {
                CACHED.. => self.journal.push(Served { expert: expert as u32, rows, way: WAY_CACHED }),
                worth => misses.push(Miss { expert, rows: rows.into(), worth, is_fetchable: true }),
            }
        }
        let (fetched, directory) = (share(&mut misses), &policy.directory);
        let owner = |vacancy: usize| directory.owner(policy.vacancies().0[vacancy]);
        let is_free = |&vacancy: &usize| uses.iter().all(|&(expert, _)| Some(expert) != owner(vacancy));
        for (index, &Miss { expert, rows, .. }) in misses.iter().enumerate() {
            let queue = &mut self.queues[directory.pool_of(directory.layer_of(expert))];
            let way = match (index < fetched).then(|| queue.clone().find(is_free)) {
                None => WAY_HOST,
                Some(None) => WAY_IN_PLACE,
                Some(Some(vacancy)) => {
                    owner(vacancy).into_iter().for_each(|owner| self.entries[owner] = 0);
                    (self.entries[expert], queue.start) = (CACHED, vacancy + 1);
                    vacancy as u16
                }
            };
            self.journal.push(Served { expert: expert as u32, rows: rows as u16, way });
        }
        (misses, fetched)
    }

    pub fn end(self) {
        self.cache.policy.record(&self.journal, &self.admissions[..self.admitted], &mut self.cache.counts);
    }
}
