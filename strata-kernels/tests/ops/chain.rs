//! The steps that start and advance a draft chain.

use std::ptr;

use strata_kernels::ops::{Advance, Logprobs, Pick, ROW_TILE, Row, RowKind, Sampling};

use crate::kit::{Rig, assert_same};
use crate::sequences::{run_rows, window};

crate::on_both_devices!(follows_the_last_kept_row_of_each_run);

/// Compares tables by their fields.
#[track_caller]
fn assert_table<T: std::fmt::Debug>(rig: &Rig, actual: *const T, expected: &[T]) {
    let words = rig.read::<u64>(actual.cast(), size_of_val(expected) / 8);
    // SAFETY: the tables hold integers, floats and raw pointers, aligned to 8 bytes, for which any bits are valid.
    let actual = unsafe { std::slice::from_raw_parts(words.as_ptr().cast::<T>(), expected.len()) };
    assert_eq!(format!("{actual:#?}"), format!("{expected:#?}"));
}

fn follows_the_last_kept_row_of_each_run(rig: &Rig) {
    const WIDTH: usize = 2056;
    // Each run's length, and its first wrong draft. Drafts after that one agree with their samples again.
    let runs = [(8, 8), (1, 1), (8, 1), (4, 3), (5, 2), (2, 2)];
    let (mut rows, mut sampling, mut samples, mut kept) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (own, (length, wrong)) in runs.into_iter().enumerate() {
        kept.push(rows.len() + wrong - 1);
        for row in run_rows(rig.zeroed(1), 10 * own + 3, length, 2) {
            let token = if row.run_offset == wrong as u32 { 999 } else { rows.len() as u32 };
            rows.push(Row { token, position: [1, 2, 3].map(|axis| row.index + axis), ..row });
            samples.push(rows.len() as u32);
            let (position, run_offset, mask) = (row.index + 1, row.run_offset, rig.zeroed(1));
            sampling.push(Sampling {
                seed: own as u64,
                token,
                position,
                run_offset,
                mask,
                logprobs: own as u32 % 2,
                ..Sampling::default()
            });
        }
    }
    rows.resize(32, Row::default());
    sampling.resize(32, Sampling::default());
    samples.resize(32, 0);
    let streams = rig.random(32 * WIDTH, 1.0);

    for count in [4, 8] {
        let pick = Pick {
            window: window(rig, RowKind::Generated, &rows),
            sampling: rig.upload(&sampling),
            samples: rig.upload(&samples),
            streams: rig.upload(&streams),
            width: WIDTH as u32,
            count: count as u32,
            chain_rows: rig.poisoned(count),
            chain_sampling: rig.poisoned(count),
            chain_streams: rig.poisoned(count * WIDTH),
        };
        rig.run(&[pick.into()]);
        let (mut links, mut entries) = (vec![Row::default(); count], vec![Sampling::default(); count]);
        let mut picked = vec![0.0; count * WIDTH];
        for (link, &at) in kept.iter().take(count).enumerate() {
            let (token, position) = (samples[at], rows[at].index + 2);
            links[link] = Row { token, run_offset: 0, run_length: 1, kept_drafts: 0, ..rows[at] };
            entries[link] = Sampling { token, position, run_offset: 0, mask: ptr::null(), logprobs: 1, ..sampling[at] };
            picked[link * WIDTH..][..WIDTH].copy_from_slice(&streams[at * WIDTH..][..WIDTH]);
        }
        assert_table(rig, pick.chain_rows, &links);
        assert_table(rig, pick.chain_sampling, &entries);
        assert_same(&rig.read(pick.chain_streams, count * WIDTH), &picked, "the picked streams");

        let mut expected = vec![0; count * ROW_TILE as usize];
        let (drafts, draft_logprobs) = (rig.upload(&expected), rig.upload(&vec![0.0_f32; expected.len()]));
        for step in 1..ROW_TILE {
            let tokens: Vec<_> = (0..count as u32).map(|link| 100 * step + link).collect();
            let (rows, sampling, samples) = (pick.chain_rows, pick.chain_sampling, rig.upload(&tokens));
            let report = |&token: &u32| Logprobs { chosen: token as f32, ..Logprobs::default() };
            let logprobs = rig.upload(&Vec::from_iter(tokens.iter().map(report)));
            rig.run(&[
                Advance { rows, sampling, samples, count: count as u32, drafts, logprobs, draft_logprobs }.into()
            ]);
            for link in 0..count.min(runs.len()) {
                let (row, token) = (&mut links[link], tokens[link]);
                *row = Row { token, index: row.index + 1, position: row.position.map(|axis| axis + 1), ..*row };
                entries[link] = Sampling { token, position: row.index + 2, ..entries[link] };
                expected[link * ROW_TILE as usize + ((row.index + 1) % ROW_TILE) as usize] = token;
            }
            assert_table(rig, rows, &links);
            assert_table(rig, sampling, &entries);
        }
        assert_eq!(rig.read(drafts, expected.len()), expected);
        let logprobs = Vec::from_iter(expected.iter().map(|&token| token as f32));
        assert_eq!(rig.read(draft_logprobs, expected.len()), logprobs);
    }
}
