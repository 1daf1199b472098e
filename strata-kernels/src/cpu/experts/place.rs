//! Who computes a layer's experts, stated plainly as the reference for the GPU's kernel.

use std::cmp::Reverse;
use std::ptr::null;
use std::slice;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use super::routing::{route, to_halves};
use crate::cpu::host_address;
use crate::ops::{
    CACHED, HOST_WAIT_NANOSECONDS, MissTimes, NO_OWNER, NOT_FOR_HOST, ONE_USE, PLACE_VACANCIES, Place, SLOT_UNIT,
    Served, TierPlan, WAY_CACHED, WAY_HOST, WAY_IN_PLACE,
};
use crate::threads::spin;

/// An expert that a layer's rows chose and the GPU lacks.
#[derive(Clone, Copy, Debug)]
pub struct Miss {
    /// Its index.
    pub expert: usize,
    /// How many rows chose it.
    pub rows: u32,
    /// Its entry in [`Place::entries`].
    pub worth: u32,
    /// Whether it has a source in pinned RAM.
    pub is_fetchable: bool,
}

impl MissTimes {
    /// The host's time for an expert that so many rows chose.
    pub fn on_host(&self, rows: u32) -> u64 {
        u64::from(self.host) + u64::from(self.host_row) * u64::from(rows - 1)
    }

    /// Sorts a layer's misses, and says how many of the first the GPU takes. The host takes the others.
    ///
    /// Those that are worth most come first, since what is fetched also stays.
    pub fn share(&self, misses: &mut [Miss]) -> usize {
        misses.sort_by_key(|miss| (!miss.is_fetchable, Reverse(miss.worth + miss.rows * ONE_USE), miss.expert));
        // Asking the host takes about as long as the GPU then needs for a fetched expert, so neither counts.
        let mut host_time = 0;
        let stays = |&(index, miss): &(usize, &Miss)| {
            host_time += self.on_host(miss.rows);
            let host_is_slower = self.host == 0 || host_time >= u64::from(self.fetch) * (index as u64 + 1);
            self.fetch > 0 && miss.is_fetchable && host_is_slower
        };
        misses.iter().enumerate().rev().find(stays).map_or(0, |(index, _)| index + 1)
    }
}

pub(crate) unsafe fn run(op: &Place) {
    let (count, first) = (op.count as usize, op.first as usize);
    // SAFETY: the caller vouches for the operation's pointers.
    let (plan, queue, totals, times, logits, sources) = unsafe {
        let logits = slice::from_raw_parts(op.logits, op.rows as usize * count);
        let sources = slice::from_raw_parts(op.sources.add(first), count);
        (&mut *op.tiers.plan, &mut *op.queue, &mut *op.totals, *op.times, logits, sources)
    };
    let mut rows_of = vec![0_u32; count];
    let choices = logits.chunks(count).flat_map(|logits| route(logits, op.active as usize));
    let choices: Vec<_> = choices.map(|choice| choice.expert).collect();
    choices.iter().for_each(|&expert| rows_of[expert] += 1);
    let slot_of = |entry: u32| op.slots.wrapping_add((entry - CACHED) as usize * SLOT_UNIT as usize);
    plan.blobs[..count].fill(null());
    let mut serve = |expert: usize, way: u16, blob: *const u8| {
        let served = Served { expert: (first + expert) as u32, rows: rows_of[expert] as u16, way };
        // SAFETY: as above.
        unsafe { op.journal.add(totals.served as usize).write(served) };
        (plan.blobs[expert], totals.served) = (blob, totals.served + 1);
    };

    let mut misses = Vec::new();
    for expert in (0..count).filter(|&expert| rows_of[expert] > 0) {
        // SAFETY: as above.
        match unsafe { *op.entries.add(first + expert) } {
            entry @ CACHED.. => serve(expert, WAY_CACHED, slot_of(entry)),
            worth => {
                misses.push(Miss { expert, rows: rows_of[expert], worth, is_fetchable: !sources[expert].is_null() })
            }
        }
    }
    let fetched = times.share(&mut misses);
    misses[fetched..].iter().for_each(|miss| serve(miss.expert, WAY_HOST, null()));

    let offered = queue.next..queue.end.min(queue.next + PLACE_VACANCIES);
    // SAFETY: as above.
    let offered = offered.map(|index| (index, unsafe { *op.vacancies.add(index as usize) }));
    let is_needed = |owner: u32| rows_of.get((owner as usize).wrapping_sub(first)).is_some_and(|&rows| rows > 0);
    let mut vacancies = offered.filter(|(_, vacancy)| !is_needed(vacancy.owner));
    for &Miss { expert, .. } in &misses[..fetched] {
        let Some((index, vacancy)) = vacancies.next() else {
            serve(expert, WAY_IN_PLACE, host_address(sources[expert]));
            continue;
        };
        // SAFETY: as above.
        unsafe {
            slot_of(vacancy.entry).copy_from_nonoverlapping(host_address(sources[expert]), op.blob_bytes as usize);
            if vacancy.owner != NO_OWNER {
                *op.entries.add(vacancy.owner as usize) = 0;
            }
            *op.entries.add(first + expert) = vacancy.entry;
        }
        queue.next = index + 1;
        serve(expert, index as u16, slot_of(vacancy.entry));
    }
    // SAFETY: as above.
    unsafe { op.host_totals.write(*totals) };
    if fetched < misses.len() && plan.gave_up == 0 {
        // SAFETY: as above.
        unsafe { ask_host(op, plan, &choices) };
    }
}

/// Has the host compute the choices that the plan has no blob for, and waits for it.
///
/// # Safety
/// The operation's input and tiers must be valid.
unsafe fn ask_host(op: &Place, plan: &mut TierPlan, choices: &[usize]) {
    let mailbox = op.tiers.mailbox;
    plan.request = plan.request.wrapping_add(1);
    // SAFETY: passed on from the caller. Everyone uses the mailbox and the inputs only as atomics of these sizes.
    let [answer, progress, timed_out] = unsafe {
        let input = to_halves(slice::from_raw_parts(op.input.cast(), (op.rows * op.width) as usize));
        for (place, &four) in input.as_chunks::<4>().0.iter().enumerate() {
            let word = AtomicU64::from_ptr(op.tiers.host_inputs.cast::<u64>().add(place));
            word.store(bytemuck::cast(four), Ordering::Relaxed);
        }
        for (place, &expert) in choices.iter().enumerate() {
            let choice = if plan.blobs[expert].is_null() { expert as u16 } else { NOT_FOR_HOST };
            AtomicU16::from_ptr(&raw mut (*mailbox).choices[place]).store(choice, Ordering::Relaxed);
        }
        AtomicU32::from_ptr(&raw mut (*mailbox).layer).store(op.layer, Ordering::Relaxed);
        AtomicU32::from_ptr(&raw mut (*mailbox).rows).store(op.rows, Ordering::Relaxed);
        AtomicU32::from_ptr(&raw mut (*mailbox).request).store(plan.request, Ordering::Release);
        [&raw mut (*mailbox).answer, &raw mut (*mailbox).progress, &raw mut (*mailbox).timed_out]
            .map(|word| AtomicU32::from_ptr(word))
    };
    let (mut before, is_answered) =
        (progress.load(Ordering::Relaxed), || answer.load(Ordering::Acquire) == plan.request);
    while !spin::for_at_most(Duration::from_nanos(HOST_WAIT_NANOSECONDS), is_answered) {
        let now = progress.load(Ordering::Relaxed);
        if std::mem::replace(&mut before, now) == now {
            timed_out.store(1, Ordering::Release);
            plan.gave_up = 1;
            return;
        }
    }
}
