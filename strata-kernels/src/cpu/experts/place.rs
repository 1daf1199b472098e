//! The expert cache's policy, stated plainly as the reference for the GPU's. It asks no host for anything.

use std::cmp::Reverse;
use std::ptr::null;
use std::slice;

use super::routing::route;
use crate::ops::{ExpertUse, Place};

/// The host computes an expert for this many rows in the time that it takes to read it.
const ROWS_AT_MEMORY_SPEED: u32 = 4;
/// Windows after which an expert's runs on the host no longer count.
const FORGET_AFTER: u32 = 64;
/// What one window adds to an expert's demand.
const ONE_USE: u32 = 1024;
/// Windows in which demand fades by half. Recency alone would do if every miss were kept, but the host's are not.
const HALF_LIFE: u32 = 32;

impl ExpertUse {
    /// Its demand at the layer's clock `now`.
    pub fn demand_at(&self, now: u32) -> u32 {
        let age = now.wrapping_sub(self.last);
        let halved = self.demand >> (age / HALF_LIFE).min(31);
        halved - halved * (age % HALF_LIFE) / (2 * HALF_LIFE)
    }
}

pub(crate) unsafe fn run(op: &Place) {
    let (count, blob_bytes) = (op.count as usize, op.blob_bytes as usize);
    // SAFETY: the caller vouches for the operation's pointers.
    let (plan, uses, logits) = unsafe {
        let logits = slice::from_raw_parts(op.logits, op.rows as usize * count);
        (&mut *op.tiers.plan, slice::from_raw_parts_mut(op.uses, count + 1), logits)
    };
    let owner = |slot: usize| op.owners.wrapping_add(slot * op.owner_stride as usize);
    let slot_address = |slot: usize| op.slots.wrapping_add(slot * op.slot_stride);
    // SAFETY: as above.
    let read_owner = |slot| unsafe { *owner(slot) as usize }.checked_sub(1);
    let owners: Vec<_> = (0..count.min(plan.slot_count as usize)).map(read_owner).collect();

    let mut rows_of = vec![0_u32; count];
    logits.chunks(count).flat_map(|logits| route(logits, op.active as usize)).for_each(|one| rows_of[one.expert] += 1);
    let now = uses[count].last.wrapping_add(1);
    let before = uses.to_vec();
    let age = |expert: usize| now.wrapping_sub(before[expert].last);
    let demand = |expert: usize| before[expert].demand_at(now);
    let host_runs = |expert: usize| if age(expert) > FORGET_AFTER { 0 } else { before[expert].host_runs };

    plan.blobs[..count].fill(null());
    let mut misses = Vec::new();
    for expert in (0..count).filter(|&expert| rows_of[expert] > 0) {
        uses[expert] = ExpertUse { last: now, host_runs: 0, demand: demand(expert) + ONE_USE };
        match owners.iter().position(|&owner| owner == Some(expert)) {
            Some(slot) => (plan.blobs[expert], plan.counts.cached) = (slot_address(slot), plan.counts.cached + 1),
            None => misses.push(expert),
        }
    }
    uses[count].last = now;

    // The experts in most demand go to the GPU, where they can stay.
    misses.sort_by_key(|&expert| Reverse(demand(expert) + rows_of[expert] * ONE_USE));
    let fetched = gpu_share(op, &misses.iter().map(|&miss| (rows_of[miss], host_runs(miss))).collect::<Vec<_>>());
    misses[fetched..].iter().for_each(|&expert| uses[expert].host_runs = host_runs(expert) + 1);
    if op.tiers.mailbox.is_null() {
        // Nobody can be asked, so the CPU that runs the window computes the host's share too, where it lies.
        misses[fetched..]
            .iter()
            .for_each(|&expert| plan.blobs[expert] = op.host_blobs.wrapping_add(expert * blob_bytes));
    }
    plan.counts.fetched += fetched as u64;
    plan.counts.on_host += (misses.len() - fetched) as u64;

    let mut victims: Vec<_> =
        (0..owners.len()).filter(|&slot| owners[slot].is_none_or(|own| rows_of[own] == 0)).collect();
    victims.sort_by_key(|&slot| owners[slot].map(demand));
    let overflow = (0..op.overflow_count as usize).map(|index| op.overflow.wrapping_add(index * blob_bytes));
    let mut targets = victims.iter().map(|&slot| slot_address(slot)).chain(overflow);
    for (index, &expert) in misses[..fetched].iter().enumerate() {
        let (source, target) = (op.host_blobs.wrapping_add(expert * blob_bytes), targets.next());
        plan.blobs[expert] = target.map_or(source, <*mut u8>::cast_const);
        // SAFETY: as above.
        unsafe {
            target.inspect(|target| target.copy_from_nonoverlapping(source, blob_bytes));
            victims.get(index).inspect(|&&slot| *owner(slot) = expert as u32 + 1);
        }
    }
}

/// How many of the misses the GPU takes, given each one's rows and recent runs on the host.
fn gpu_share(op: &Place, misses: &[(u32, u32)]) -> usize {
    let (fetch_time, host_time) = (u64::from(op.fetch_time), u64::from(op.host_time));
    if fetch_time == 0 || host_time == 0 {
        return if fetch_time == 0 { 0 } else { misses.len() };
    }
    // Over a slow link the host always wins the one window, and the cache would never learn. So an expert is fetched
    // regardless once the host has spent the time of two fetches on it.
    let overdue = misses.iter().filter(|&&(_, runs)| u64::from(runs) * host_time >= 2 * fetch_time).count();
    // Asking the host takes about as long as the GPU then needs for a fetched expert, so neither counts.
    let (mut share, mut host_total) = (misses.len(), 0);
    while share > overdue {
        host_total += host_time * u64::from(misses[share - 1].0.div_ceil(ROWS_AT_MEMORY_SPEED));
        if host_total >= fetch_time * share as u64 {
            break;
        }
        share -= 1;
    }
    share
}
