//! Fills the cache of layers that the GPU cannot fetch from, by copying between windows.

use std::cmp::Reverse;

use strata_kernels::ops::ExpertUse;

use super::ExpertCache;
use crate::runner::error::Result;

/// Reading the counters takes tens of microseconds, so it is done once in this many windows.
const INTERVAL: usize = 4;
/// A copy from unpinned memory costs about as much as this many runs on the host.
const RUNS_TO_REPLACE: u32 = 4;

impl ExpertCache {
    pub(super) fn admit_unpinned(&mut self) -> Result<()> {
        self.windows += 1;
        if self.backing.unpinned_bytes() == 0 || !self.windows.is_multiple_of(INTERVAL) {
            return Ok(());
        }
        let mut owners: Vec<u32> = self.owners.read(0, self.slot_count * self.layers.len())?;
        let uses: Vec<[u32; 3]> = self.uses.read(0, self.uses.bytes() / size_of::<ExpertUse>())?;
        let mut uses: Vec<_> =
            uses.into_iter().map(|[last, host_runs, demand]| ExpertUse { last, host_runs, demand }).collect();
        let mut transfers = Vec::new();
        for (index, layer) in self.layers.iter().enumerate().filter(|&(index, _)| !self.backing.is_pinned(index)) {
            let count = layer.experts.count;
            let slots: Vec<_> = owners.iter().skip(index).step_by(self.layers.len()).take(count).copied().collect();
            let uses = &mut uses[layer.experts.first + index..][..=count];
            for (expert, rank) in admissions(uses, &slots) {
                transfers.push(self.transfer(index, self.slot(index, rank), expert..expert + 1));
                (owners[rank * self.layers.len() + index], uses[expert].host_runs) = (expert as u32 + 1, 0);
            }
        }
        self.uses.write(0, &uses)?;
        self.fill_slots(&transfers, &owners)
    }
}

/// Pairs the experts that the host has lately run most with the slots that are empty or in least demand.
fn admissions(uses: &[ExpertUse], owners: &[u32]) -> Vec<(usize, usize)> {
    let now = uses[uses.len() - 1].last;
    let age = |expert: usize| now.wrapping_sub(uses[expert].last);
    let is_wanted = |&expert: &usize| uses[expert].host_runs > 1 && (age(expert) as usize) < INTERVAL;
    let mut wanted: Vec<_> = (0..uses.len() - 1).filter(is_wanted).collect();
    wanted.sort_by_key(|&expert| Reverse(uses[expert].host_runs));
    let owner = |slot: usize| (owners[slot] as usize).checked_sub(1);
    let is_idle = |&slot: &usize| owner(slot).is_none_or(|owner| age(owner) as usize >= INTERVAL);
    let mut slots: Vec<_> = (0..owners.len()).filter(is_idle).collect();
    slots.sort_by_key(|&slot| owner(slot).map(|owner| uses[owner].demand_at(now)));
    let is_worthwhile =
        |&(expert, slot): &(usize, usize)| owner(slot).is_none() || uses[expert].host_runs >= RUNS_TO_REPLACE;
    wanted.into_iter().zip(slots).take_while(is_worthwhile).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_experts_take_empty_slots_and_then_stale_ones() {
        // Experts 0 and 1 hold slots. The last entry is the clock.
        let uses = [(100, 0), (40, 0), (99, 2), (100, 9), (100, 5), (60, 9), (100, 1), (100, 0)];
        let uses = uses.map(|(last, host_runs)| ExpertUse { last, host_runs, demand: 1024 });
        assert_eq!(admissions(&uses, &[1, 2, 0]), [(3, 2), (4, 1)]);
        assert_eq!(admissions(&uses, &[0, 0, 0, 0]), [(3, 0), (4, 1), (2, 2)]);
    }

    #[test]
    fn a_slot_in_use_does_not_hide_a_stale_one_in_more_demand() {
        let uses = [(99, 0, 1024), (90, 0, 8192), (100, 9, 9216), (100, 0, 0)];
        let uses = uses.map(|(last, host_runs, demand)| ExpertUse { last, host_runs, demand });
        assert_eq!(admissions(&uses, &[1, 2]), [(2, 1)]);
    }
}
