//! Embeddings, decoded from a packed table.

use strata_kernels::ops::{Embed, Row, RowKind};

use crate::kit::Rig;
use crate::sequences::window;
use crate::weights::{Weights, formats};

crate::on_both_devices!(every_format_decodes_exactly_with_pictures_and_given_tokens);

fn every_format_decodes_exactly_with_pictures_and_given_tokens(rig: &Rig) {
    const VOCABULARY: usize = 37;
    for format in formats() {
        // Where the format allows it, the last tile is partly padding.
        let width = 520_usize.next_multiple_of(format.block_weights());
        let weights = Weights::random(rig, format, width, VOCABULARY);
        let decoded: Vec<_> = (0..VOCABULARY).flat_map(|token| weights.decode(token)).collect();
        let embedding = |token: u32| &decoded[token as usize * width..][..width];

        let picture = rig.random(width, 1.0);
        let mut rows: Vec<_> = (0..VOCABULARY as u32).rev().map(|token| Row { token, ..Row::default() }).collect();
        rows[3].embedding = rig.upload(&picture);
        let own = rows.iter().map(|row| if row.embedding.is_null() { embedding(row.token) } else { &picture });
        let given: Vec<_> = rows.iter().map(|row| row.token / 2).collect();
        let cases: [(*const u32, usize, Vec<_>); 2] = [
            (std::ptr::null(), 4, own.collect()),
            (rig.upload(&given), 1, given.iter().copied().map(embedding).collect()),
        ];

        let (window, table) = (window(rig, RowKind::Prompt, &rows), weights.upload(rig));
        for (tokens, count, expected) in cases {
            let expected: Vec<_> = expected.iter().flat_map(|row| row.repeat(count)).collect();
            let streams = rig.poisoned(expected.len());
            rig.run(&[Embed { window, table, tokens, streams, stream_count: count as u32 }.into()]);
            assert!(rig.read(streams, expected.len()) == expected, "{format} into {count} streams");
        }
    }
}
