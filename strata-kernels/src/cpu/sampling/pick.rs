//! Starts a draft chain from the last kept row of each run.

use std::{ptr, slice};

use crate::ops::{Pick, Row, Sampling};

pub(crate) unsafe fn run(op: &Pick) {
    let (width, count) = (op.width as usize, op.window.count as usize);
    // SAFETY: the caller vouches for the operation's pointers.
    let (mut runs, samples) = unsafe { (op.window.runs(), slice::from_raw_parts(op.samples, count)) };
    for link in 0..op.count as usize {
        // SAFETY: as above. Each output has `op.count` entries.
        let (row, sampling, streams) = unsafe {
            let streams = slice::from_raw_parts_mut(op.chain_streams.add(link * width), width);
            (&mut *op.chain_rows.add(link), &mut *op.chain_sampling.add(link), streams)
        };
        let Some((place, rows)) = runs.next() else {
            (*row, *sampling) = Default::default();
            streams.fill(0.0);
            continue;
        };
        let kept = rows[1..].iter().zip(&samples[place..]).take_while(|&(row, &sample)| row.token == sample).count();
        let (at, token) = (place + kept, samples[place + kept]);
        // SAFETY: as above. Each input has an entry for every row of the window.
        let (entry, source) =
            unsafe { (*op.sampling.add(at), slice::from_raw_parts(op.streams.add(at * width), width)) };
        *row = Row { token, embedding: ptr::null(), run_offset: 0, run_length: 1, kept_drafts: 0, ..rows[kept] };
        *sampling =
            Sampling { token, position: entry.position + 1, run_offset: 0, mask: ptr::null(), logprobs: 1, ..entry };
        streams.copy_from_slice(source);
    }
}
