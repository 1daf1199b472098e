//! Decides what RAM keeps if it cannot hold every expert.
//!
//! RAM need not keep what the GPU holds, so it first gives up the homes of the GPU's most lasting experts. If such an
//! expert sinks toward eviction, it is *written back* to RAM. A miss on the disk costs as much as dozens of others, so
//! the coldest experts stay there alone only if the GPU would otherwise have too few that it may evict.

use super::directory::best;
use super::policy::Policy;

/// Sequences take the slots at the cache's end without warning, so RAM keeps the experts of one part in this many if
/// it has the room.
const EXPOSED_SHARE: usize = 16;
/// The most experts that are written back during one window.
const MOST_WRITTEN_BACK: usize = 128;
/// What a disk gives in that time. The window's own misses would wait behind any more.
const MOST_READ: usize = 8;

/// What to do in one pool.
pub(super) struct Spill {
    /// During this window, each into a vacant home.
    pub write_back: Vec<usize>,
    pub read: Vec<usize>,
    /// After it, when the GPU can be told.
    pub vacate: Vec<usize>,
}

impl Spill {
    /// The pool has so many `vacant` homes, and `missed` experts had to be read from disk for the last window.
    pub fn plan(policy: &Policy, pool: usize, is_in_ram: impl Fn(usize) -> bool, vacant: usize, missed: usize) -> Self {
        let (directory, lowest) = (&policy.directory, policy.lowest(pool));
        // So many are a burst, for which no homes should be given up.
        let missed = missed.min(MOST_WRITTEN_BACK);
        let (usable, demand) = (directory.usable(), &directory.demand);
        let held = |on_gpu: bool, in_ram: bool| -> Vec<_> {
            let matches =
                |&expert: &usize| directory.slot_of(expert).is_some() == on_gpu && is_in_ram(expert) == in_ram;
            directory.experts_in(pool).filter(matches).collect()
        };
        let (twice_held, on_disk) = (held(true, true), held(false, false));
        // A quarter of the ranking lasts for about a window. As many homes again are on their way to new owners.
        let (least, spare) = (lowest.len().div_ceil(4), twice_held.len() + vacant);
        let (surplus, shortfall) = (spare.saturating_sub(2 * least), (least + missed).saturating_sub(spare));

        let exposed = (usable.end - usable.len() / EXPOSED_SHARE..usable.end).rev();
        let exposed = exposed.filter(|&slot| directory.pool_of_slot(slot) == pool);
        let at_risk = lowest[..lowest.len().div_ceil(2)].iter().map(|ranked| ranked.slot).chain(exposed);
        let (mut is_at_risk, mut write_back) = (vec![false; directory.entries().len()], Vec::new());
        let affordable = least + surplus.saturating_sub(on_disk.len()) / 2;
        for expert in at_risk.take(affordable).filter_map(|slot| directory.owner(slot)) {
            if !std::mem::replace(&mut is_at_risk[expert], true) && !is_in_ram(expert) {
                write_back.push(expert);
            }
        }
        write_back.truncate(MOST_WRITTEN_BACK);
        let mut read = best(on_disk.into_iter(), surplus.min(MOST_READ), |expert| demand.worth(expert));

        // This window takes vacant homes, and the next will want about as many.
        let wanted = write_back.len() + read.len() + missed + 4;
        let lacking = wanted.saturating_sub(vacant.saturating_sub(wanted));
        let unneeded = twice_held.into_iter().filter(|&expert| !is_at_risk[expert]);
        let mut vacate = best(unneeded, lacking, |expert| demand.lasting(expert));
        if shortfall > 0 {
            vacate.extend(best(held(false, true).into_iter(), shortfall, |expert| 1.0 / demand.worth(expert)));
        }
        write_back.truncate(vacant.saturating_sub(missed));
        read.truncate(vacant.saturating_sub(missed + write_back.len()));
        Self { write_back, read, vacate }
    }
}
