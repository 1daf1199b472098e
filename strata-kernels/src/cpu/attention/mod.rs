//! Causal attention over the paged f16 cache, dense or over the blocks that an indexer chooses.
//!
//! A page holds, for each KV head and token, the key and then the value. A row's list of tokens is cut at fixed places
//! into splits, which run in parallel and are merged in order, so its bits depend on nothing but the row.

mod head;
mod indexer;

use std::slice;

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::math::{exp, sigmoid};
use super::vector::{add_weighted, dot, vectorised};
use crate::ops::{Activation, Attention, PAGE_TOKENS, Row};
use head::{Rotation, store};

const SPLIT_TOKENS: usize = 128;
/// Values are widened to f32 this many tokens at a time, which the first-level cache holds.
const PIECE_TOKENS: usize = 16;

/// An operation whose pointers `run`'s caller has vouched for. Only `run` makes one.
struct Layer<'a> {
    op: &'a Attention,
    rows: &'a [Row],
    width: usize,
}

// SAFETY: parallel tasks write only their own row's output and cache entries, and nothing reads those meanwhile.
unsafe impl Sync for Layer<'_> {}

/// One head's softmax over some of the tokens, not yet divided by its total.
struct Partial {
    largest: f32,
    total: f32,
    sums: Vec<f32>,
}

/// # Safety
/// The operation's pointers must be valid in host memory, for the sizes that it states.
pub(crate) unsafe fn run(op: &Attention) {
    // SAFETY: passed on from the caller.
    let rows = unsafe { slice::from_raw_parts(op.window.rows, op.window.count as usize) };
    let layer = Layer { op, rows, width: op.head_width as usize };
    (0..rows.len()).into_par_iter().with_min_len(8).for_each(|row| layer.append(row));
    if op.output.is_null() {
        return;
    }
    let row_values = op.heads as usize * layer.width;
    // SAFETY: as above, and no input overlaps the output.
    let output = unsafe { slice::from_raw_parts_mut(op.output.cast::<f32>(), rows.len() * row_values) };
    output.par_chunks_mut(row_values).enumerate().for_each(|(row, output)| layer.attend(row, output));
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

    /// Where a token's key is. Its value follows.
    fn cache_entry(&self, row: &Row, kv_head: usize, token: u32) -> *mut f16 {
        let entry = kv_head * PAGE_TOKENS as usize + (token % PAGE_TOKENS) as usize;
        // SAFETY: the page table covers every token up to the run's last.
        unsafe {
            let page = (*row.pages.add((token / PAGE_TOKENS) as usize)).keys_values;
            page.add(self.op.page_offset).cast::<f16>().add(entry * 2 * self.width)
        }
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
            let entry = unsafe { slice::from_raw_parts_mut(self.cache_entry(row, kv_head, row.index), 2 * self.width) };
            let (key, value) = entry.split_at_mut(self.width);
            store(key, &self.prepare(self.input(op.key, head, self.width), op.key_norm, &rotation));
            store(value, self.input(op.value, head, self.width));
        }
        if op.indexer.heads > 0 {
            self.append_to_indexer(at);
        }
    }

    fn attend(&self, at: usize, output: &mut [f32]) {
        let (op, row, width) = (self.op, &self.rows[at], self.width);
        if row.state.is_null() {
            return output.fill(0.0);
        }
        let rotation = self.rotation(row.position);
        let tokens = self.attended_tokens(at, &rotation);
        let group = (op.heads / op.kv_heads) as usize;
        output.par_chunks_mut(group * width).enumerate().for_each(|(kv_head, output)| {
            let op = self.op;
            let first = at * op.heads as usize + kv_head * group;
            let inputs = (first..first + group)
                .map(|head| self.input(op.query, head, if op.gated == 0 { width } else { 2 * width }).split_at(width));
            let queries: Vec<_> =
                inputs.clone().map(|(query, _)| self.prepare(query, op.query_norm, &rotation)).collect();
            let splits: Vec<_> = tokens
                .par_chunks(SPLIT_TOKENS)
                .map(|tokens| {
                    vectorised(
                        #[inline(always)]
                        || self.attend_split(&self.rows[at], kv_head, &queries, tokens),
                    )
                })
                .collect();
            for (head, (output, (_, gates))) in output.chunks_mut(width).zip(inputs).enumerate() {
                vectorised(
                    #[inline(always)]
                    || merge(splits.iter().map(|split| &split[head]), gates, output),
                );
            }
        });
    }

    #[inline(always)]
    fn attend_split(&self, row: &Row, kv_head: usize, queries: &[Vec<f32>], tokens: &[u32]) -> Vec<Partial> {
        let width = self.width;
        // SAFETY: every listed token has been appended, and nothing writes the cache now.
        let entry = |token| unsafe { slice::from_raw_parts(self.cache_entry(row, kv_head, token), 2 * width) };
        let scale = (width as f32).sqrt().recip();
        let mut piece = vec![0.0; PIECE_TOKENS * width];
        let mut weights = vec![[0.0; SPLIT_TOKENS]; queries.len()];
        for (place, &token) in tokens.iter().enumerate() {
            let key = &mut piece[..width];
            entry(token)[..width].convert_to_f32_slice(key);
            for (weights, query) in weights.iter_mut().zip(queries) {
                weights[place] = scale * dot(query, key);
            }
        }

        let mut partials = Vec::with_capacity(queries.len());
        for weights in &mut weights {
            let weights = &mut weights[..tokens.len()];
            let largest = weights.iter().copied().fold(f32::MIN, f32::max);
            for weight in weights.iter_mut() {
                *weight = exp(*weight - largest);
            }
            partials.push(Partial { largest, total: weights.iter().sum(), sums: vec![0.0; width] });
        }

        for (index, tokens) in tokens.chunks(PIECE_TOKENS).enumerate() {
            for (&token, value) in tokens.iter().zip(piece.chunks_exact_mut(width)) {
                entry(token)[width..].convert_to_f32_slice(value);
            }
            for (partial, weights) in partials.iter_mut().zip(&weights) {
                add_weighted(&mut partial.sums, &weights[index * PIECE_TOKENS..][..tokens.len()], &piece);
            }
        }
        partials
    }
}

/// Joins a head's splits, and applies its gates if it has any.
#[inline(always)]
fn merge<'a>(splits: impl Iterator<Item = &'a Partial> + Clone, gates: &[f32], output: &mut [f32]) {
    let largest = splits.clone().map(|split| split.largest).fold(f32::MIN, f32::max);
    let total: f32 = splits.clone().map(|split| split.total * exp(split.largest - largest)).sum();
    output.fill(0.0);
    for split in splits {
        add_weighted(output, &[exp(split.largest - largest) / total], &split.sums);
    }
    for (value, &gate) in output.iter_mut().zip(gates) {
        *value *= sigmoid(gate);
    }
}
