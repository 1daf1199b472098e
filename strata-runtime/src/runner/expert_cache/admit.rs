//! Fills the cache of layers that the GPU cannot fetch from, by copying between windows.

use std::cmp::Reverse;

use strata_kernels::ops::ExpertUse;

use super::slots::{Admission, Slots};
use crate::runner::error::Result;

/// Reading the usage counters takes tens of microseconds, so it is done once in this many windows.
pub(super) const INTERVAL: usize = 4;
/// A copy from unpinned memory costs about as much as this many runs on the host.
const RUNS_TO_REPLACE: u32 = 4;

/// Chooses the experts of these layers that should have a slot, and forgets their runs on the host.
pub(super) fn choose(slots: &Slots, layers: impl Iterator<Item = usize>) -> Result<Vec<Admission>> {
    let (owners, mut uses, mut chosen) = (slots.read_owners()?, slots.read_uses()?, Vec::new());
    for layer in layers {
        let uses = &mut uses[slots.uses_of(layer)];
        let owners: Vec<_> = owners.of(layer).take(uses.len() - 1).collect();
        for (expert, slot) in admissions(uses, &owners) {
            uses[expert].host_runs = 0;
            chosen.push(Admission { layer, expert, slot });
        }
    }
    slots.write_uses(&uses)?;
    Ok(chosen)
}

/// Pairs the experts that the host has lately run most with the slots that are empty or in least demand.
fn admissions(uses: &[ExpertUse], owners: &[Option<usize>]) -> Vec<(usize, usize)> {
    let now = uses[uses.len() - 1].last;
    let age = |expert: usize| now.wrapping_sub(uses[expert].last);
    let is_wanted = |&expert: &usize| uses[expert].host_runs > 1 && (age(expert) as usize) < INTERVAL;
    let mut wanted: Vec<_> = (0..uses.len() - 1).filter(is_wanted).collect();
    wanted.sort_by_key(|&expert| Reverse(uses[expert].host_runs));
    let is_idle = |&slot: &usize| owners[slot].is_none_or(|owner| age(owner) as usize >= INTERVAL);
    let mut slots: Vec<_> = (0..owners.len()).filter(is_idle).collect();
    slots.sort_by_key(|&slot| owners[slot].map(|owner| uses[owner].demand_at(now)));
    let is_worthwhile =
        |&(expert, slot): &(usize, usize)| owners[slot].is_none() || uses[expert].host_runs >= RUNS_TO_REPLACE;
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
        assert_eq!(admissions(&uses, &[Some(0), Some(1), None]), [(3, 2), (4, 1)]);
        assert_eq!(admissions(&uses, &[None; 4]), [(3, 0), (4, 1), (2, 2)]);
    }

    #[test]
    fn a_slot_in_use_does_not_hide_a_stale_one_in_more_demand() {
        let uses = [(99, 0, 1024), (90, 0, 8192), (100, 9, 9216), (100, 0, 0)];
        let uses = uses.map(|(last, host_runs, demand)| ExpertUse { last, host_runs, demand });
        assert_eq!(admissions(&uses, &[Some(0), Some(1)]), [(2, 1)]);
    }
}
