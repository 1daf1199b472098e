//! Decodes each row's embedding into all of its streams.

use std::slice;

use crate::cpu::host_address;
use crate::ops::Embed;
use crate::pack::{packed_bytes, unpack_row};
use crate::threads::parallel;

enum Source<'a> {
    Token(u32),
    Picture(&'a [f32]),
}

pub(crate) unsafe fn run(op: &Embed) {
    let (count, format, width) = (op.window.count as usize, op.table.format, op.table.inputs as usize);
    let wide = op.stream_count as usize * width;
    // SAFETY: the caller vouches for the operation's pointers.
    let (table, streams, sources) = unsafe {
        let source = |at: usize| match &*op.window.rows.add(at) {
            _ if !op.tokens.is_null() => Source::Token(*op.tokens.add(at)),
            row if row.embedding.is_null() => Source::Token(row.token),
            row => Source::Picture(slice::from_raw_parts(row.embedding, width)),
        };
        let table =
            slice::from_raw_parts(host_address(op.table.data), packed_bytes(format, width, op.table.outputs as usize));
        (table, slice::from_raw_parts_mut(op.streams, count * wide), (0..count).map(source).collect::<Vec<_>>())
    };
    parallel::for_each_of(streams.chunks_mut(wide).zip(sources), |(streams, source)| {
        let (first, others) = streams.split_at_mut(width);
        match source {
            Source::Token(token) => unpack_row(format, table, token as usize, first),
            Source::Picture(values) => first.copy_from_slice(values),
        }
        others.chunks_mut(width).for_each(|stream| stream.copy_from_slice(first));
    });
}
