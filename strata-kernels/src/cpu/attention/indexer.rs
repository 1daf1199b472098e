//! The indexer: pools each block's keys, scores the pooled keys against a row, and keeps the best blocks.

use std::slice;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::head::{Rotation, store};
use super::layer::Layer;
use crate::ops::{BLOCK_TOKENS, INDEXER_WIDTH, PAGE_TOKENS, RECENT_KEYS, RecentKey, Row};
use crate::simd::loops::{dot, vectorised};
use crate::threads::parallel;

const WIDTH: usize = INDEXER_WIDTH as usize;
const PAGE_BLOCKS: usize = (PAGE_TOKENS / BLOCK_TOKENS) as usize;

impl Layer<'_> {
    fn pooled_key(&self, row: &Row, block: usize) -> *mut f16 {
        // SAFETY: the page table covers every token up to the run's last.
        unsafe {
            let page = (*row.pages.add(block / PAGE_BLOCKS)).pooled_keys;
            page.add(self.op.indexer.page_offset).cast::<f16>().add(block % PAGE_BLOCKS * WIDTH)
        }
    }

    fn ring_entry(&self, row: &Row, index: u32) -> *mut RecentKey {
        let ring = row.state.wrapping_add(self.op.indexer.state_offset).cast::<RecentKey>();
        ring.wrapping_add((index % RECENT_KEYS) as usize)
    }

    /// A row of the window as the ring would hold it, so that a block pools alike wherever the prompt was cut.
    fn recent_key(&self, at: usize) -> RecentKey {
        let mut recent = RecentKey { key: [0; WIDTH], position: self.rows[at].position, unused: 0 };
        store(bytemuck::cast_slice_mut(&mut recent.key), self.input(self.op.indexer.key, at, WIDTH));
        recent
    }

    /// A block that the run completes is pooled by its first row in the run. So only a run's first row reads the
    /// ring, and it also writes it.
    pub(super) fn append_to_indexer(&self, at: usize) {
        let row = &self.rows[at];
        let remaining = row.run_length - row.run_offset;
        let earlier = row.index % BLOCK_TOKENS;
        if (earlier == 0 || row.run_offset == 0) && earlier + remaining >= BLOCK_TOKENS {
            let tokens = (0..BLOCK_TOKENS).map(|token| match token.checked_sub(earlier) {
                Some(later) => self.recent_key(at + later as usize),
                // SAFETY: no other row of the run touches the ring.
                None => unsafe { self.ring_entry(row, row.index - earlier + token).read() },
            });
            self.pool(row, &tokens.collect::<Vec<_>>());
        }
        if row.run_offset == 0 {
            for later in remaining.saturating_sub(RECENT_KEYS)..remaining {
                // SAFETY: as above.
                unsafe { self.ring_entry(row, row.index + later).write(self.recent_key(at + later as usize)) };
            }
        }
    }

    fn pool(&self, row: &Row, tokens: &[RecentKey]) {
        let sum = |value: usize| tokens.iter().map(|token| f16::from_bits(token.key[value]).to_f32()).sum::<f32>();
        let mean: [f32; WIDTH] = std::array::from_fn(|value| sum(value) / BLOCK_TOKENS as f32);
        let key = self.prepare(&mean, self.op.indexer.key_norm, &self.rotation(tokens[0].position));
        let pooled = self.pooled_key(row, (row.index / BLOCK_TOKENS) as usize);
        // SAFETY: no other row pools this block.
        store(unsafe { slice::from_raw_parts_mut(pooled, WIDTH) }, &key);
    }

    /// Whether a row attends to every token up to itself.
    pub(super) fn is_dense(&self, row: &Row) -> bool {
        self.op.indexer.heads == 0 || (row.index + 1) / BLOCK_TOKENS <= self.op.indexer.budget_blocks
    }

    /// The tokens that a row attends to, ascending.
    pub(super) fn attended_tokens(&self, at: usize, rotation: &Rotation) -> Vec<u32> {
        let (indexer, index) = (&self.op.indexer, self.rows[at].index);
        let (blocks, budget) = ((index + 1) / BLOCK_TOKENS, indexer.budget_blocks as usize);
        if self.is_dense(&self.rows[at]) {
            return (0..=index).collect();
        }
        let heads = at * indexer.heads as usize..(at + 1) * indexer.heads as usize;
        let queries: Vec<_> = heads
            .map(|head| self.prepare(self.input(indexer.query, head, WIDTH), indexer.query_norm, rotation))
            .collect();
        let mut sort_keys = vec![0; blocks as usize];
        parallel::for_each_of(sort_keys.chunks_mut(PAGE_BLOCKS).enumerate(), |(page, sort_keys)| {
            vectorised(
                #[inline(always)]
                || self.score_blocks(&self.rows[at], &queries, page * PAGE_BLOCKS, sort_keys),
            );
        });
        let best = sort_keys.select_nth_unstable(budget).0;
        best.sort_unstable_by_key(|&sort_key| sort_key as u32);
        let chosen = best
            .iter()
            .flat_map(|&sort_key| (0..BLOCK_TOKENS).map(move |token| sort_key as u32 * BLOCK_TOKENS + token));
        chosen.chain(blocks * BLOCK_TOKENS..=index).collect()
    }

    /// Gives each block a number that is lower for a higher score, with the block's index below it to break ties.
    #[inline(always)]
    fn score_blocks(&self, row: &Row, queries: &[Vec<f32>], first: usize, sort_keys: &mut [u64]) {
        let mut key = [0.0; WIDTH];
        for (sort_key, block) in sort_keys.iter_mut().zip(first..) {
            // SAFETY: the block is complete, and nothing writes pooled keys now.
            unsafe { slice::from_raw_parts(self.pooled_key(row, block), WIDTH) }.convert_to_f32_slice(&mut key);
            let mut score = 0.0;
            for query in queries {
                score += dot(query, &key).max(0.0);
            }
            *sort_key = u64::from(!f32::to_bits(score)) << 32 | block as u64;
        }
    }
}
