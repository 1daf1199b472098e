//! Decides what RAM keeps if it cannot hold every expert.
//!
//! RAM need not keep what the GPU holds, so it first gives up the homes of the GPU's most lasting experts. If such an
//! expert sinks toward eviction, it is *written back* to RAM. Only when that is not enough do the coldest experts stay
//! on the disk alone.

use super::directory::{Directory, best};
use super::policy::Policy;
use super::store::Store;

/// Sequences take the slots at the cache's end without warning, so RAM keeps the experts of one part in this many.
const EXPOSED_SHARE: usize = 16;
/// The most experts that are written back, and read from disk, during one window.
const MOST_WRITTEN_BACK: usize = 128;
const MOST_READ: usize = 32;

/// What to do in one pool.
#[derive(Default)]
pub(super) struct Spill {
    /// During this window.
    pub write_back: Vec<usize>,
    pub read: Vec<usize>,
    /// After it, when the GPU can be told.
    pub vacate: Vec<usize>,
}

impl Spill {
    /// `missed` experts had to be read from disk for the last window.
    pub fn plan(policy: &Policy, store: &Store, pool: usize, missed: usize) -> Self {
        let directory = &policy.directory;
        let (usable, demand) = (directory.usable(), &directory.demand);
        let exposed = (usable.end - usable.len() / EXPOSED_SHARE..usable.end).rev();
        let exposed = exposed.filter(|&slot| directory.pool_of_slot(slot) == pool);
        // The first half of the ranking lasts for over a window.
        let lowest = policy.lowest(pool);
        let at_risk = lowest[..lowest.len().div_ceil(2)].iter().map(|ranked| ranked.slot).chain(exposed);
        let (mut is_at_risk, mut write_back) = (vec![false; directory.entries().len()], Vec::new());
        for expert in at_risk.filter_map(|slot| directory.owner(slot)) {
            if !std::mem::replace(&mut is_at_risk[expert], true) && !store.is_in_ram(expert) {
                write_back.push(expert);
            }
        }
        write_back.truncate(MOST_WRITTEN_BACK);

        let held = |on_gpu: bool, in_ram: bool| held(directory, store, pool, on_gpu, in_ram);
        let on_disk = best(held(false, false), MOST_READ, |expert| demand.worth(expert));
        // This window takes vacant homes, and the next will want about as many.
        let (needed, vacant) = (write_back.len() + missed + 4, store.vacant_count(pool));
        let lacking = |wanted: usize| wanted.saturating_sub(vacant.saturating_sub(wanted));
        let twice_held = held(true, true).filter(|&expert| !is_at_risk[expert]);
        let mut vacate = best(twice_held, lacking(needed + on_disk.len()), |expert| demand.lasting(expert));
        let coldest = lacking(needed).saturating_sub(vacate.len());
        if coldest > 0 {
            vacate.extend(best(held(false, true), coldest, |expert| 1.0 / demand.worth(expert)));
        }
        let read = on_disk.into_iter().take(vacant.saturating_sub(needed)).collect();
        Self { write_back, read, vacate }
    }
}

fn held(directory: &Directory, store: &Store, pool: usize, on_gpu: bool, in_ram: bool) -> impl Iterator<Item = usize> {
    let matches =
        move |&expert: &usize| directory.slot_of(expert).is_some() == on_gpu && store.is_in_ram(expert) == in_ram;
    directory.experts_in(pool).filter(matches)
}
