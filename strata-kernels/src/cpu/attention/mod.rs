//! Causal attention over the paged cache, dense or over the blocks that an indexer chooses.
//!
//! A page holds, for each KV head and token, the key and then the value. A row's list of tokens is cut at fixed places
//! into splits, which run in parallel and are merged in order, so its bits depend on nothing but the row.

mod entry;
mod head;
mod indexer;
mod softmax;

use std::ops::Range;
use std::slice;

use super::math::sigmoid;
use super::matmul::floats::Vector;
use super::matmul::{InstructionSet, Scatter};
use super::team;
use super::vector::vectorised;
use crate::ops::{Activation, Attention, PAGE_TOKENS, Row};
use crate::pack::ROWS as LANES;
use head::Rotation;
use softmax::{Partial, Queries, SPLIT_TOKENS, Split, merge};

/// Rows that attend densely share their reading of the cache, until they have this many queries a KV head.
const BUNDLE_QUERIES: usize = 3 * LANES;

/// An operation whose pointers `run`'s caller has vouched for. Only `run` makes one.
struct Layer<'a> {
    op: &'a Attention,
    rows: &'a [Row],
    width: usize,
}

// SAFETY: parallel tasks write only their own row's output and cache entries, and nothing reads those meanwhile.
unsafe impl Sync for Layer<'_> {}

/// # Safety
/// The operation's pointers must be valid in host memory, for the sizes that it states.
pub(crate) unsafe fn run(op: &Attention) {
    // SAFETY: passed on from the caller.
    let rows = unsafe { slice::from_raw_parts(op.window.rows, op.window.count as usize) };
    let layer = Layer { op, rows, width: op.head_width as usize };
    team::for_each(rows.len(), |row| layer.append(row));
    if op.output.is_null() {
        return;
    }
    let row_values = op.heads as usize * layer.width;
    // SAFETY: as above, and no input overlaps the output.
    let output = unsafe { Scatter::from_raw(op.output.cast(), rows.len() * row_values) };
    let bundles: Vec<_> = layer.bundles().collect();
    team::for_each_outer(bundles.len(), |bundle| {
        let rows = bundles[bundle].clone();
        // SAFETY: bundles do not overlap.
        layer.attend(rows.clone(), unsafe { output.range(rows.start * row_values, rows.len() * row_values) });
    });
}

impl Layer<'_> {
    /// The `index`th group of `width` values in one of the operation's inputs.
    fn input(&self, from: *const Activation, index: usize, width: usize) -> &[f32] {
        // SAFETY: callers stay within the window's rows and the operation's heads.
        unsafe { slice::from_raw_parts(from.cast::<f32>().add(index * width), width) }
    }

    /// Normalises a head, if there are weights for it, and rotates it.
    fn prepare(&self, values: &[f32], norm: *const f32, rotation: &Rotation) -> Vec<f32> {
        let mut values = values.to_vec();
        if !norm.is_null() {
            // SAFETY: a norm has a weight for each value of its head.
            let weights = unsafe { slice::from_raw_parts(norm, values.len()) };
            head::normalise(&mut values, weights, self.op.epsilon);
        }
        rotation.apply(&mut values);
        values
    }

    fn rotation(&self, position: [u32; 3]) -> Rotation {
        let rope = &self.op.rope;
        // SAFETY: there is a frequency for each pair.
        Rotation::new(unsafe { slice::from_raw_parts(rope.frequencies, rope.pairs as usize) }, rope.gain, position)
    }

    /// A token's key and value.
    fn cache_entry(&self, row: &Row, kv_head: usize, token: u32) -> *mut [u8] {
        let entry = kv_head * PAGE_TOKENS as usize + (token % PAGE_TOKENS) as usize;
        let bytes = 2 * self.op.cache.head_bytes(self.width);
        // SAFETY: the page table covers every token up to the run's last.
        let page = unsafe { (*row.pages.add((token / PAGE_TOKENS) as usize)).keys_values };
        std::ptr::slice_from_raw_parts_mut(page.wrapping_add(self.op.page_offset).wrapping_add(entry * bytes), bytes)
    }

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
        let queries = team::map(op.kv_heads as usize, group_queries);
        let splits = self.attend_splits(last, &queries, &tokens);
        let groups: Vec<_> = splits.chunks(splits.len() / queries.len()).collect();
        let output = Scatter::new(output);
        team::for_each(heads, |head| {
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
        team::map(queries.len() * count, |task| {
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
