//! Moves a draft chain on by one token.

use crate::ops::{Advance, ROW_TILE};

pub(crate) unsafe fn run(op: &Advance) {
    for link in 0..op.count as usize {
        // SAFETY: the caller vouches for the operation's pointers, which have `op.count` entries.
        let (row, sampling, token) =
            unsafe { (&mut *op.rows.add(link), &mut *op.sampling.add(link), *op.samples.add(link)) };
        if row.state.is_null() {
            continue;
        }
        let place = link * ROW_TILE as usize + (sampling.position % ROW_TILE) as usize;
        // SAFETY: as above, with `ROW_TILE` drafts an entry.
        unsafe { (*op.drafts.add(place), *op.draft_logprobs.add(place)) = (token, (*op.logprobs.add(link)).chosen) };
        (row.token, row.index, row.position) = (token, row.index + 1, row.position.map(|axis| axis + 1));
        (sampling.token, sampling.position) = (token, sampling.position + 1);
    }
}
