//! What the GPU keeps, from one generated window to the next. It touches no device, so a trace can be replayed on it.
//!
//! Before a window, the host *offers* the slots that are worth least, and the window's fetches take them in turn. While
//! it runs, the host ranks the slots for the next one. It also *admits* experts that are worth a slot but were not
//! fetched, because the link was slow or their RAM is not pinned.

use std::ops::Range;

use strata_kernels::ops::{Served, WAY_CACHED, WAY_HOST, WAY_IN_PLACE};

use super::directory::{Directory, Ranked, best};
use crate::runner::info::TierCounts;

/// The most vacancies that a window is offered, for each layer.
pub(super) const MOST_VACANCIES: usize = 128;
/// It is offered this many for each layer, and three times what the last window took.
const LEAST_VACANCIES: usize = 8;
/// An admission takes time from the window's own fetches, so it must be worth this many times what it replaces.
const ADMISSION_GAIN: f32 = 1.5;
const LEAST_ADMITTED_WORTH: f32 = 1.0;
/// A window has room for this many more admissions than the last one had time for.
const MORE_ADMISSIONS: usize = 16;
/// An expert that is worth less after a chunk does not move to a slot.
const LEAST_KEPT_WORTH: f32 = 0.25;

pub(super) struct Policy {
    pub directory: Directory,
    pools: Vec<Pool>,
    /// Whether the ranking has seen the last change other than a generated window's.
    is_ranked: bool,
    /// The slots of the last offer, pool after pool.
    vacancies: Vec<usize>,
    /// How much text the last window stood for, which demand has yet to fade by.
    tokens: f32,
}

#[derive(Clone, Default)]
struct Pool {
    ranked: Vec<Ranked>,
    /// Its part of the offer.
    offered: Range<usize>,
    /// Slots that were emptied for admissions.
    spare: Vec<usize>,
    /// What the last window fetched, would have liked to admit, and did admit.
    fetched: usize,
    wanted: usize,
    admitted: usize,
}

impl Policy {
    pub fn new(directory: Directory) -> Self {
        let pools = vec![Pool::default(); directory.pools.len()];
        Self { directory, pools, is_ranked: false, vacancies: Vec::new(), tokens: 0.0 }
    }

    /// The directory, for a change that the ranking will have to see.
    pub fn disturb(&mut self) -> &mut Directory {
        self.is_ranked = false;
        &mut self.directory
    }

    /// Chooses the next window's vacancies. An expert for which `may_evict` is false keeps its slot.
    pub fn offer(&mut self, may_evict: impl Fn(usize) -> bool) {
        if !self.is_ranked {
            self.rank();
        }
        self.vacancies.clear();
        for pool in &mut self.pools {
            let directory = &self.directory;
            let is_still_low = |ranked: &&Ranked| {
                let is_unused = |owner| directory.demand.worth(owner) <= ranked.worth && may_evict(owner);
                directory.owner(ranked.slot) == ranked.owner && ranked.owner.is_none_or(is_unused)
            };
            let mut slots = pool.ranked.iter().filter(is_still_low).map(|ranked| ranked.slot);
            pool.spare = slots.by_ref().take(pool.wanted.min(pool.admitted + MORE_ADMISSIONS)).collect();
            let start = self.vacancies.len();
            self.vacancies.extend(slots);
            (pool.offered, pool.admitted) = (start..self.vacancies.len(), 0);
            pool.spare.iter().for_each(|&slot| self.directory.evict(slot));
        }
    }

    /// The offered slots, and each pool's range of them.
    pub fn vacancies(&self) -> (&[usize], impl Iterator<Item = Range<usize>>) {
        (&self.vacancies, self.pools.iter().map(|pool| pool.offered.clone()))
    }

    /// Call it while the window runs. It gives experts for which `may_admit` holds, each with a slot that the window does
    /// not use, in the order of their layers.
    pub fn look_ahead(&mut self, may_admit: impl Fn(usize) -> bool) -> Vec<(usize, usize)> {
        self.directory.demand.fade(std::mem::take(&mut self.tokens));
        self.rank();
        let (directory, mut admissions) = (&self.directory, Vec::new());
        for (index, pool) in self.pools.iter_mut().enumerate() {
            let worth = |expert: usize| directory.demand.worth(expert);
            let is_wanted = |&expert: &usize| {
                directory.slot_of(expert).is_none() && worth(expert) > LEAST_ADMITTED_WORTH && may_admit(expert)
            };
            let wanted = best(directory.experts_in(index).filter(is_wanted), pool.ranked.len(), worth);
            // The spare slots are empty by now, so they are filled whatever their owners were worth.
            admissions.extend(wanted.iter().copied().zip(pool.spare.iter().copied()));
            let later =
                wanted.iter().skip(pool.spare.len()).zip(pool.ranked.iter().skip(pool.spare.len() + pool.fetched));
            pool.wanted = later.take_while(|&(&expert, victim)| worth(expert) > ADMISSION_GAIN * victim.worth).count();
        }
        admissions.sort_unstable();
        admissions
    }

    /// The slots that are next in line for eviction.
    pub fn lowest(&self, pool: usize) -> &[Ranked] {
        &self.pools[pool].ranked
    }

    /// Takes in what a window did, and the admissions that were carried out meanwhile.
    pub fn record(&mut self, journal: &[Served], admitted: &[(usize, usize)], counts: &mut TierCounts) {
        let directory = &mut self.directory;
        self.pools.iter_mut().for_each(|pool| pool.fetched = 0);
        for &Served { expert, way, .. } in journal {
            directory.credit(expert as usize);
            match way {
                WAY_CACHED => counts.cached += 1,
                WAY_HOST => counts.on_host += 1,
                _ => {
                    counts.fetched += 1;
                    self.pools[directory.pool_of(directory.layer_of(expert as usize))].fetched += 1;
                    if way != WAY_IN_PLACE {
                        directory.put(expert as usize, self.vacancies[usize::from(way)]);
                    }
                }
            }
        }
        for &(expert, slot) in admitted {
            directory.put(expert, slot);
            self.pools[directory.pool_of_slot(slot)].admitted += 1;
        }
        // Rows that choose the same experts count as one token.
        self.tokens += journal.len() as f32 / directory.layers.iter().map(|layer| layer.active).sum::<usize>() as f32;
    }

    /// Counts the `choices` of a chunk's last rows in one layer. It gives the experts that have reached the GPU for the
    /// chunk and are worth more than a slot's owner, each with that slot.
    pub fn keep_from_prompt(
        &mut self,
        layer: usize,
        choices: &[u16],
        has_landed: impl Fn(usize) -> bool,
        may_evict: impl Fn(usize) -> bool,
    ) -> Vec<(usize, usize)> {
        let directory = self.disturb();
        let experts = directory.experts_of(layer);
        directory.demand.credit_prompt(experts.start, choices, directory.layers[layer].active);
        let worth = |expert| directory.demand.worth(expert);
        let is_worthy = |&expert: &usize| {
            has_landed(expert) && worth(expert) >= LEAST_KEPT_WORTH && directory.slot_of(expert).is_none()
        };
        let most = directory.usable().len().div_ceil(directory.layers.len());
        let worthy = best(experts.clone().filter(is_worthy), most, worth);
        // This chunk has yet to use the later layers' experts, and to say what they are worth.
        let may_go = |owner: usize| owner < experts.end && may_evict(owner);
        let places =
            directory.rank(directory.pool_of(layer), worthy.len(), |owner| may_go(owner).then(|| worth(owner)));
        let moves = worthy.into_iter().zip(places).take_while(|(expert, place)| worth(*expert) > place.worth);
        moves.map(|(expert, place)| (expert, place.slot)).collect()
    }

    /// Forgets what the offered slots held, for a window whose journal cannot be trusted.
    pub fn abandon(&mut self) {
        self.vacancies.iter().for_each(|&slot| self.directory.evict(slot));
        self.is_ranked = false;
    }

    fn rank(&mut self) {
        self.directory.refresh_entries();
        let directory = &self.directory;
        for (index, (pool, layers)) in self.pools.iter_mut().zip(&directory.pools).enumerate() {
            let used = pool.fetched + pool.spare.len();
            let count = (LEAST_VACANCIES * layers.len() + 3 * used).min(MOST_VACANCIES * layers.len());
            pool.ranked = directory.rank(index, count, |owner| Some(directory.demand.worth(owner)));
        }
        self.is_ranked = true;
    }
}
