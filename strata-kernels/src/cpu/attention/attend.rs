//! Appends a window's rows to the KV cache, and then attends from each.

use std::ops::Range;
use std::slice;

use super::entry;
use super::layer::Layer;
use super::softmax::{Partial, Queries, SPLIT_TOKENS, Split, merge};
use crate::ops::{Attention, Row};
use crate::pack::ROWS as LANES;
use crate::simd::InstructionSet;
use crate::simd::lanes::Vector;
use crate::simd::loops::vectorised;
use crate::simd::math::sigmoid;
use crate::threads::{Scatter, parallel};

/// Rows that attend densely share their reading of the cache, until they have this many queries a KV head.
const BUNDLE_QUERIES: usize = 3 * LANES;

/// # Safety
/// The operation's pointers must be valid in host memory, for the sizes that it states.
pub(crate) unsafe fn run(op: &Attention) {
    // SAFETY: passed on from the caller.
    let rows = unsafe { slice::from_raw_parts(op.window.rows, op.window.count as usize) };
    let layer = Layer { op, rows, width: op.head_width as usize };
    parallel::for_each(rows.len(), |row| layer.append(row));
    if op.output.is_null() {
        return;
    }
    let row_values = op.heads as usize * layer.width;
    // SAFETY: as above, and no input overlaps the output.
    let output = unsafe { Scatter::from_raw(op.output.cast(), rows.len() * row_values) };
    let bundles: Vec<_> = layer.bundles().collect();
    parallel::for_each_outer(bundles.len(), |bundle| {
        let rows = bundles[bundle].clone();
        // SAFETY: bundles do not overlap.
        layer.attend(rows.clone(), unsafe { output.range(rows.start * row_values, rows.len() * row_values) });
    });
}

impl Layer<'_> {
    fn append(&self, at: usize) {
        let (op, row) = (self.op, &self.rows[at]);
        if row.state.is_null() {
            return;
        }
        let rotation = self.rotation(row.position);
        for kv_head in 0..op.kv_heads as usize {
            let head = at * op.kv_heads as usize + kv_head;
            // SAFETY: the entry belongs to this row alone.
            let entry = unsafe { &mut *self.cache_entry(row, kv_head, row.index) };
            let key = self.prepare(self.input(op.key, head, self.width), op.key_norm, &rotation);
            entry::write(op.cache, entry, [&key, self.input(op.value, head, self.width)]);
        }
        if op.indexer.heads > 0 {
            self.append_to_indexer(at);
        }
    }

    /// Cuts the window into rows whose lists of tokens are all prefixes of the last one's.
    fn bundles(&self) -> impl Iterator<Item = Range<usize>> {
        let most = BUNDLE_QUERIES.div_ceil((self.op.heads / self.op.kv_heads) as usize);
        let follows = |_: &Row, row: &Row| !row.state.is_null() && row.run_offset > 0 && self.is_dense(row);
        self.rows.chunk_by(follows).flat_map(move |rows| rows.chunks(most)).scan(0, |end, rows| {
            *end += rows.len();
            Some(*end - rows.len()..*end)
        })
    }

    fn attend(&self, rows: Range<usize>, output: &mut [f32]) {
        let (op, last, width) = (self.op, rows.end - 1, self.width);
        if self.rows[last].state.is_null() {
            return output.fill(0.0);
        }
        let rotations: Vec<_> = self.rows[rows.clone()].iter().map(|row| self.rotation(row.position)).collect();
        let tokens = self.attended_tokens(last, &rotations[rows.len() - 1]);
        let (heads, group) = (op.heads as usize, (op.heads / op.kv_heads) as usize);
        let query_and_gates = |row: usize, head: usize| {
            let index = (rows.start + row) * heads + head;
            self.input(self.op.query, index, if self.op.gated == 0 { width } else { 2 * width }).split_at(width)
        };
        let group_queries = |kv_head: usize| {
            let empty = |_| Queries { values: vec![Vector::default(); width], counts: [0; LANES] };
            let mut queries: Vec<_> = (0..rows.len() * group).step_by(LANES).map(empty).collect();
            let scale = (width as f32).sqrt().recip();
            for place in 0..rows.len() * group {
                let (row, queries, lane) = (place / group, &mut queries[place / LANES], place % LANES);
                let query = query_and_gates(row, kv_head * group + place % group).0;
                let query = self.prepare(query, self.op.query_norm, &rotations[row]);
                queries.values.iter_mut().zip(query).for_each(|(vector, value)| vector.0[lane] = scale * value);
                queries.counts[lane] = (tokens.len() + row + 1 - rows.len()) as u32;
            }
            queries
        };
        let queries = parallel::map(op.kv_heads as usize, group_queries);
        let splits = self.attend_splits(last, &queries, &tokens);
        let groups: Vec<_> = splits.chunks(splits.len() / queries.len()).collect();
        let output = Scatter::new(output);
        parallel::for_each(heads, |head| {
            vectorised(
                #[inline(always)]
                || {
                    for row in 0..rows.len() {
                        // SAFETY: each head has one thread.
                        let output = unsafe { output.range((row * heads + head) * width, width) };
                        let place = row * group + head % group;
                        merge(groups[head / group].iter().map(|split| &split[place / LANES]), place % LANES, output);
                        for (value, &gate) in output.iter_mut().zip(query_and_gates(row, head).1) {
                            *value *= sigmoid(gate);
                        }
                    }
                },
            );
        });
    }

    /// For each KV head in turn, the partials of its `queries` over each split of `tokens`, which the row `at` lists.
    fn attend_splits(&self, at: usize, queries: &[Vec<Queries>], tokens: &[u32]) -> Vec<Vec<Partial>> {
        let count = tokens.len().div_ceil(SPLIT_TOKENS);
        parallel::map(queries.len() * count, |task| {
            let (kv_head, first) = (task / count, task % count * SPLIT_TOKENS);
            let tokens = tokens[first..].iter().take(SPLIT_TOKENS);
            let entries = tokens.map(|&token| self.cache_entry(&self.rows[at], kv_head, token));
            // SAFETY: every listed token has been appended, and nothing writes the cache now.
            let entries = entries.map(|entry| unsafe { &*entry });
            let mut widened = Vec::new();
            let entries = entry::read(self.op.cache, self.width, entries, &mut widened);
            let (queries, mut partials) = (&queries[kv_head], Vec::new());
            InstructionSet::best().run(Split { queries, entries: &entries, first, partials: &mut partials });
            partials
        })
    }
}
