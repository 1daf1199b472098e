//! Which expert is in which slot of the GPU. It is only the host's record, and touches no device.
//!
//! Memory is cut into rows that have one slot of each layer's size, so that any part of it has the right mix of sizes.
//! The slots of one size form a *pool*, which all layers of that size share.

use std::ops::Range;

use strata_kernels::ops::{CACHED, ONE_USE, SLOT_UNIT};

use super::demand::Demand;

/// What the directory needs to know of a layer.
#[derive(Clone, Copy, Debug)]
pub(super) struct LayerSize {
    pub count: usize,
    pub active: usize,
    pub blob_bytes: usize,
}

impl LayerSize {
    pub fn slot_bytes(&self) -> usize {
        self.blob_bytes.next_multiple_of(SLOT_UNIT as usize)
    }
}

/// Experts are numbered through all layers, and slots in the order of their addresses.
pub(super) struct Directory {
    pub layers: Vec<LayerSize>,
    /// For each pool, its layers. A slot's number is one of those, plus a multiple of the number of layers.
    pub pools: Vec<Vec<usize>>,
    pub demand: Demand,
    /// Each layer's first expert, pool, and offset in a row. Both `firsts` and `offsets` also have an end.
    firsts: Vec<usize>,
    pool_of: Vec<usize>,
    offsets: Vec<usize>,
    /// The slots that the cache may use at present.
    usable: Range<usize>,
    owners: Vec<Option<u32>>,
    slots: Vec<Option<u32>>,
    /// As the device reads them.
    entries: Vec<u32>,
}

/// A slot as it was when it was ranked. An empty one is worth less than any expert.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ranked {
    pub slot: usize,
    pub owner: Option<usize>,
    pub worth: f32,
}

impl Directory {
    /// It has up to `rows` slots for each layer, and none is usable until it is resized.
    pub fn new(layers: Vec<LayerSize>, rows: usize) -> Self {
        let running_sums = |size: fn(&LayerSize) -> usize| -> Vec<_> {
            (0..=layers.len()).map(|end| layers[..end].iter().map(size).sum()).collect()
        };
        let (firsts, offsets) = (running_sums(|layer| layer.count), running_sums(LayerSize::slot_bytes));
        let (mut pools, mut pool_of) = (Vec::<Vec<usize>>::new(), Vec::new());
        for (index, layer) in layers.iter().enumerate() {
            let known = pools.iter().position(|pool| layers[pool[0]].blob_bytes == layer.blob_bytes);
            pool_of.push(known.unwrap_or(pools.len()));
            pools.resize(pools.len().max(pool_of[index] + 1), Vec::new());
            pools[pool_of[index]].push(index);
        }
        let experts = firsts[layers.len()];
        Self {
            demand: Demand::new(experts),
            usable: 0..0,
            owners: vec![None; rows * layers.len()],
            slots: vec![None; experts],
            entries: vec![0; experts],
            layers,
            pools,
            firsts,
            pool_of,
            offsets,
        }
    }

    pub fn experts_of(&self, layer: usize) -> Range<usize> {
        self.firsts[layer]..self.firsts[layer + 1]
    }

    pub fn experts_in(&self, pool: usize) -> impl Iterator<Item = usize> {
        self.pools[pool].iter().flat_map(|&layer| self.experts_of(layer))
    }

    pub fn layer_of(&self, expert: usize) -> usize {
        self.firsts.partition_point(|&first| first <= expert) - 1
    }

    pub fn pool_of(&self, layer: usize) -> usize {
        self.pool_of[layer]
    }

    pub fn pool_of_slot(&self, slot: usize) -> usize {
        self.pool_of[slot % self.layers.len()]
    }

    pub fn usable(&self) -> Range<usize> {
        self.usable.clone()
    }

    /// Where a slot's blob lies in the cache's memory.
    pub fn bytes_of(&self, slot: usize) -> Range<usize> {
        let (row, layer) = (slot / self.layers.len(), slot % self.layers.len());
        let start = row * self.offsets[self.layers.len()] + self.offsets[layer];
        start..start + self.layers[layer].blob_bytes
    }

    /// The slots that lie wholly within some bytes.
    pub fn slots_in(&self, bytes: Range<usize>) -> Range<usize> {
        let (layers, stride) = (self.layers.len(), self.offsets[self.layers.len()]);
        let starts_before =
            |byte: usize| byte / stride * layers + self.offsets.partition_point(|&at| at < byte % stride);
        let end = (starts_before(bytes.end + 1) - 1).min(self.owners.len());
        starts_before(bytes.start).min(end)..end
    }

    #[inline(always)]
    pub fn slot_of(&self, expert: usize) -> Option<usize> {
        self.slots[expert].map(|slot| slot as usize)
    }

    #[inline(always)]
    pub fn owner(&self, slot: usize) -> Option<usize> {
        self.owners[slot].map(|owner| owner as usize)
    }

    /// The entry of an expert that is in this slot.
    pub fn entry_for(&self, slot: usize) -> u32 {
        CACHED + (self.bytes_of(slot).start / SLOT_UNIT as usize) as u32
    }

    pub fn entries(&self) -> &[u32] {
        &self.entries
    }

    /// Evicts the slot's owner, and frees any slot that the expert had.
    pub fn put(&mut self, expert: usize, slot: usize) {
        self.evict(slot);
        self.slot_of(expert).into_iter().for_each(|old| self.evict(old));
        (self.owners[slot], self.slots[expert]) = (Some(expert as u32), Some(slot as u32));
        self.entries[expert] = self.entry_for(slot);
    }

    pub fn evict(&mut self, slot: usize) {
        if let Some(owner) = self.owners[slot].take() {
            self.slots[owner as usize] = None;
            self.refresh_entry(owner as usize);
        }
    }

    /// Counts a generated window's use.
    pub fn credit(&mut self, expert: usize) {
        self.demand.credit(expert, [1.0; 3]);
        self.refresh_entry(expert);
    }

    /// Brings the entries of the experts that have no slot up to their worth.
    pub fn refresh_entries(&mut self) {
        (0..self.entries.len()).for_each(|expert| self.refresh_entry(expert));
    }

    #[inline(always)]
    fn refresh_entry(&mut self, expert: usize) {
        if self.slots[expert].is_none() {
            self.entries[expert] = (self.demand.worth(expert) * ONE_USE as f32) as u32;
        }
    }

    /// The `count` usable slots of a pool that are worth least, in that order. Any whose owner has no `worth` is left out.
    pub fn rank(&self, pool: usize, count: usize, worth: impl Fn(usize) -> Option<f32>) -> Vec<Ranked> {
        let (layers, mut keys) = (self.layers.len(), Vec::with_capacity(self.usable.len()));
        for &layer in &self.pools[pool] {
            for slot in (layer..self.usable.end).step_by(layers).filter(|&slot| slot >= self.usable.start) {
                // The bits of floats that are not negative are in the floats' order.
                let key = self.owner(slot).map_or(Some(0), |owner| Some(worth(owner)?.to_bits() + 1));
                keys.extend(key.map(|key| u64::from(key) << 32 | slot as u64));
            }
        }
        let ranked = |&key: &u64| {
            let (slot, worth) = (key as u32 as usize, ((key >> 32) as u32).checked_sub(1).map_or(-1.0, f32::from_bits));
            Ranked { slot, owner: self.owner(slot), worth }
        };
        lowest(&mut keys, count).iter().map(ranked).collect()
    }

    /// Makes the slots in `bytes` the usable ones. What lay beyond `intact_end` is lost. The other experts that are
    /// now outside replace any that are worth less, and the result lists those moves, from one slot to another.
    pub fn resize(
        &mut self,
        bytes: Range<usize>,
        intact_end: usize,
        worth: impl Fn(&Demand, usize) -> f32,
    ) -> Vec<(usize, usize)> {
        let (usable, intact) = (self.slots_in(bytes), self.slots_in(0..intact_end).end);
        let before = std::mem::replace(&mut self.usable, usable.clone());
        (intact..before.end).for_each(|slot| self.evict(slot));
        let outside = (before.start..usable.start.min(before.end)).chain(usable.end.max(before.start)..before.end);
        let mut leaving: Vec<_> = outside.filter_map(|slot| Some((slot, self.owner(slot)?))).collect();
        leaving.sort_by(|a, b| worth(&self.demand, b.1).total_cmp(&worth(&self.demand, a.1)));
        let mut moves = Vec::new();
        for pool in (0..self.pools.len()).filter(|_| !leaving.is_empty()) {
            let own: Vec<_> = leaving.iter().filter(|&&(slot, _)| self.pool_of_slot(slot) == pool).collect();
            let places = self.rank(pool, own.len(), |owner| Some(worth(&self.demand, owner)));
            for (&(from, expert), place) in own.into_iter().zip(places) {
                if worth(&self.demand, expert) > place.worth {
                    self.put(expert, place.slot);
                    moves.push((from, place.slot));
                }
            }
        }
        leaving.iter().for_each(|&(slot, _)| self.evict(slot));
        moves
    }
}

/// Sorts the `count` lowest keys to the front, and gives them.
pub(super) fn lowest(keys: &mut [u64], count: usize) -> &[u64] {
    let front = if count < keys.len() { keys.select_nth_unstable(count).0 } else { keys };
    front.sort_unstable();
    front
}

/// The `count` of these experts that have the highest `value`, which is not negative, in that order.
pub(super) fn best(experts: impl Iterator<Item = usize>, count: usize, value: impl Fn(usize) -> f32) -> Vec<usize> {
    let mut keys: Vec<_> = experts.map(|expert| u64::from(!value(expert).to_bits()) << 32 | expert as u64).collect();
    lowest(&mut keys, count).iter().map(|&key| key as u32 as usize).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rows of 256, 512 and 256 bytes.
    fn directory() -> Directory {
        Directory::new([256, 500, 256].map(|blob_bytes| LayerSize { count: 8, active: 2, blob_bytes }).into(), 4)
    }

    #[test]
    fn slots_lie_within_their_bytes() {
        let directory = directory();
        assert_eq!(directory.pools, [vec![0, 2], vec![1]]);
        for (start, end) in (0..20).flat_map(|start| (start..20).map(move |end| (256 * start, 256 * end))) {
            let fits = |&slot: &usize| directory.bytes_of(slot).start >= start && directory.bytes_of(slot).end <= end;
            assert!(directory.slots_in(start..end).eq((0..12).filter(fits)), "{start}..{end}");
        }
    }

    #[test]
    fn a_loan_costs_the_experts_that_are_worth_least_wherever_they_lie() {
        let (mut directory, worth) = (directory(), |_: &Demand, expert: usize| expert as f32);
        directory.resize(0..3072, 3072, worth);
        for (slot, expert) in [23, 15, 1, 2, 8, 20, 21, 9, 22].into_iter().enumerate() {
            directory.put(expert, slot);
        }
        // The first row is lent, and a sequence has written over the last slot.
        assert_eq!(directory.resize(1024..2816, 2816, worth), [(0, 3), (1, 4)]);
        let cached: Vec<_> = (0..24).filter(|&expert| directory.entries()[expert] >= CACHED).collect();
        assert_eq!(cached, [9, 15, 20, 21, 23]);
        assert_eq!(directory.entries()[23], CACHED + 4);
    }
}
