//! Counts the misses that a trace would have with the real policy, with plain LRU, and at best.

use std::collections::BTreeSet;

use serde::Serialize;
use strata_kernels::ops::MissTimes;

use super::{Pass, Step, Trace, use_of};
use crate::runner::expert_cache::dry::DryCache;

/// One part in this many of the tokens only warms the caches up.
const WARMING_SHARE: usize = 5;
/// A link and a CPU that are equally fast.
const EVEN_TIMES: MissTimes = MissTimes { fetch: 1, host: 1, host_row: 0 };

/// What a cache of some size makes of a [`Trace`]. All but its size are averages for each kept token.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Replay {
    /// The experts that the cache holds.
    pub slots: usize,
    /// The misses of Strata's own policy.
    pub misses: f64,
    /// Those of them that the CPU computes.
    pub on_host: f64,
    /// The experts that the policy also copies to the GPU while nothing waits for them.
    pub admissions: f64,
    /// The misses if each layer has an equal share of the slots, and evicts what was least recently used.
    pub lru_misses: f64,
    /// The fewest misses of any policy that copies only what is missed, which takes knowing the future (Belady's).
    pub optimal_misses: f64,
}

impl Trace {
    /// Replays it on a cache that starts empty. The prompts, and the first fifth of the tokens, only warm that up.
    pub fn replay(&self, slots: usize) -> Replay {
        let (slots, (warming, tokens)) = (slots.min(self.experts()), self.warm_up());
        let (mut cache, layers) = (DryCache::new(self.layers.clone(), slots), self.layers.len());
        self.run(&mut cache, &self.steps[..warming], EVEN_TIMES);
        cache.counts = Default::default();
        let admissions = self.run(&mut cache, &self.steps[warming..], EVEN_TIMES);

        let directory = &cache.policy.directory;
        let shares: Vec<_> = (0..layers).map(|layer| (layer..slots).step_by(layers).len()).collect();
        let pooled: Vec<_> = directory.pools.iter().map(|pool| pool.iter().map(|&layer| shares[layer]).sum()).collect();
        let lru = self.misses(warming, &shares, |layer| layer, |index| index as u32);
        let next = self.next_uses(warming);
        let optimal = self.misses(warming, &pooled, |layer| directory.pool_of(layer), |index| !next[index]);
        let counts = [cache.counts.fetched + cache.counts.on_host, cache.counts.on_host, admissions, lru, optimal];
        let [misses, on_host, admissions, lru_misses, optimal_misses] =
            counts.map(|count| count as f64 / tokens as f64);
        Replay { slots, misses, on_host, admissions, lru_misses, optimal_misses }
    }

    /// How many steps warm a cache up, and the tokens after them, of which there is at least one.
    fn warm_up(&self) -> (usize, usize) {
        let (all, mut steps, mut tokens) = (self.tokens(), 0, 0);
        for (index, step) in self.steps.iter().enumerate() {
            match step {
                Step::Kept(kept) if tokens + kept > all / WARMING_SHARE => break,
                Step::Kept(kept) => (steps, tokens) = (index + 1, tokens + kept),
                _ => {}
            }
        }
        (steps, all - tokens)
    }

    /// Gives the admissions, for all of which there is taken to be time by each window's end.
    pub(super) fn run(&self, cache: &mut DryCache, steps: &[Step], times: MissTimes) -> u64 {
        let mut admitted = 0;
        for step in steps {
            match step {
                Step::Window(passes) => {
                    let mut window = cache.begin_window(|_| true);
                    for pass in passes {
                        window.place(&Vec::from_iter(self.uses(pass)), |misses| times.share(misses));
                    }
                    admitted += window.admissions_left() as u64;
                    window.admit(window.admissions_left());
                    window.end();
                }
                Step::Chunk(rows) => cache.policy.disturb().demand.fade_for_prompt(*rows),
                Step::Choices(pass) => {
                    let experts = cache.policy.directory.experts_of(pass.layer);
                    let choices: Vec<_> = self.uses(pass).map(|(expert, _)| (expert - experts.start) as u16).collect();
                    let mut is_chosen = vec![false; experts.len()];
                    choices.iter().for_each(|&expert| is_chosen[usize::from(expert)] = true);
                    let has_landed = |expert: usize| is_chosen[expert - experts.start];
                    for (expert, slot) in cache.policy.keep_from_prompt(pass.layer, &choices, has_landed, |_| true) {
                        cache.policy.directory.put(expert, slot);
                    }
                }
                Step::Kept(_) => {}
            }
        }
        admitted
    }

    /// Every pass, and whether its misses count.
    fn passes(&self, warming: usize) -> impl DoubleEndedIterator<Item = (&Pass, bool)> {
        self.steps.iter().enumerate().flat_map(move |(index, step)| {
            let (passes, counts) = match step {
                Step::Window(passes) => (&passes[..], index >= warming),
                Step::Choices(pass) => (std::slice::from_ref(pass), false),
                Step::Kept(_) | Step::Chunk(_) => (&[][..], false),
            };
            passes.iter().map(move |pass| (pass, counts))
        })
    }

    /// For each use, its expert's next one. That is as good as never if a miss would not count there.
    fn next_uses(&self, warming: usize) -> Vec<u32> {
        let (mut next, mut by_expert) = (vec![0; self.uses.len()], vec![u32::MAX; self.experts()]);
        for (pass, counts) in self.passes(warming).rev() {
            for index in pass.uses.clone().rev() {
                let own = if counts { index as u32 } else { u32::MAX };
                next[index] = std::mem::replace(&mut by_expert[use_of(self.uses[index]).0], own);
            }
        }
        next
    }

    /// The misses of caches with these `sizes`, which after each pass keep the experts whose last use has the highest `rank`.
    fn misses(
        &self,
        warming: usize,
        sizes: &[usize],
        cache_of_layer: impl Fn(usize) -> usize,
        rank: impl Fn(usize) -> u32,
    ) -> u64 {
        let (mut caches, mut ranks, mut misses) = (vec![BTreeSet::new(); sizes.len()], vec![0; self.experts()], 0);
        for (pass, counts) in self.passes(warming) {
            let (cache, size) = (&mut caches[cache_of_layer(pass.layer)], sizes[cache_of_layer(pass.layer)]);
            for (index, (expert, _)) in pass.uses.clone().zip(self.uses(pass)) {
                let was_cached = cache.remove(&(ranks[expert], expert as u32));
                (misses, ranks[expert]) = (misses + u64::from(counts && !was_cached), rank(index));
                cache.insert((ranks[expert], expert as u32));
            }
            while cache.len() > size {
                cache.pop_first();
            }
        }
        misses
    }
}
