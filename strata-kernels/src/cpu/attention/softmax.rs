//! Attention of some queries to one split of a list of tokens, and the merging of splits.
//!
//! Each query has a SIMD lane, so no sum crosses lanes and a query's bits do not depend on the others.

use half::f16;

use crate::cpu::math::exp;
use crate::cpu::matmul::floats::{FloatBlock, Vector, add_products};
use crate::cpu::matmul::lanes::{Kernel, Lanes};
use crate::pack::{ROWS as LANES, WIDTH as SPAN};

pub(super) const SPLIT_TOKENS: usize = 128;

/// Up to sixteen queries of one KV head.
pub(super) struct Queries {
    /// One vector for each value of the head, already scaled.
    pub(super) values: Vec<Vector>,
    /// How many of the listed tokens each attends to.
    pub(super) counts: [u32; LANES],
}

/// Their softmax over some of the tokens, not yet divided by its total.
pub(super) struct Partial {
    largest: [f32; LANES],
    pub(super) total: [f32; LANES],
    pub(super) sums: Vec<Vector>,
}

impl Partial {
    /// Takes in the tokens of another.
    #[inline(always)]
    pub(super) fn merge(&mut self, other: &Partial) {
        let (mut own_factors, mut factors) = ([0.0; LANES], [0.0; LANES]);
        for lane in 0..LANES {
            let largest = self.largest[lane].max(other.largest[lane]);
            (own_factors[lane], factors[lane]) =
                (exp(self.largest[lane] - largest), exp(other.largest[lane] - largest));
            self.total[lane] = other.total[lane].mul_add(factors[lane], self.total[lane] * own_factors[lane]);
            self.largest[lane] = largest;
        }
        for (own, other) in self.sums.iter_mut().zip(&other.sums) {
            for lane in 0..LANES {
                own.0[lane] = other.0[lane].mul_add(factors[lane], own.0[lane] * own_factors[lane]);
            }
        }
    }
}

/// Gives one [`Partial`] for each of `queries`.
pub(super) struct Split<'a> {
    pub(super) queries: &'a [Queries],
    /// Each token's key and then its value.
    pub(super) entries: &'a [&'a [f16]],
    /// The place of the first of them in the list.
    pub(super) first: usize,
    pub(super) partials: &'a mut Vec<Partial>,
}

/// Converts `SPAN` values of each entry, from value `start` on.
#[inline(always)]
fn widen<V: Lanes>(entries: &[&[f16]], start: usize, blocks: &mut [FloatBlock]) {
    for (entry, block) in entries.iter().zip(blocks) {
        let bytes: &[u8] = bytemuck::cast_slice(&entry[start..][..SPAN]);
        for (floats, halves) in block.0.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks().0) {
            *floats = V::from_halves(halves).half_to_float().to_floats();
        }
    }
}

impl Kernel for Split<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let (tokens, width) = (self.entries.len(), self.entries[0].len() / 2);
        // One span of this many tokens at a time stays in the first-level cache.
        let mut blocks = [FloatBlock([0.0; SPAN]); SPAN];
        let mut scores = vec![Vector::default(); self.queries.len() * tokens];
        for (piece, entries) in self.entries.chunks(SPAN).enumerate() {
            for start in (0..width).step_by(SPAN) {
                widen::<V>(entries, start, &mut blocks);
                for (queries, scores) in self.queries.iter().zip(scores.chunks_mut(tokens)) {
                    let scores = &mut scores[piece * SPAN..][..entries.len()];
                    add_products::<V, false>(&queries.values[start..][..SPAN], &blocks, scores);
                }
            }
        }
        for (queries, scores) in self.queries.iter().zip(scores.chunks_mut(tokens)) {
            let (largest, total) = exponentiate(scores, self.first as u32, &queries.counts);
            self.partials.push(Partial { largest, total, sums: vec![Vector::default(); width] });
        }
        for (piece, entries) in self.entries.chunks(SPAN).enumerate() {
            for start in (0..width).step_by(SPAN) {
                widen::<V>(entries, width + start, &mut blocks);
                for (partial, weights) in self.partials.iter_mut().zip(scores.chunks(tokens)) {
                    let weights = &weights[piece * SPAN..][..entries.len()];
                    add_products::<V, true>(weights, &blocks, &mut partial.sums[start..][..SPAN]);
                }
            }
        }
    }
}

/// Turns scores into weights, which are zero from each lane's count on. Gives the largest score and the total.
#[inline(always)]
fn exponentiate(scores: &mut [Vector], first: u32, counts: &[u32; LANES]) -> ([f32; LANES], [f32; LANES]) {
    let (mut largest, mut total) = ([f32::MIN; LANES], [0.0; LANES]);
    for (token, scores) in (first..).zip(&*scores) {
        for lane in 0..LANES {
            let beats = (token < counts[lane]) & (scores.0[lane] > largest[lane]);
            largest[lane] = if beats { scores.0[lane] } else { largest[lane] };
        }
    }
    for (token, scores) in (first..).zip(scores) {
        for lane in 0..LANES {
            let weight = exp(scores.0[lane] - largest[lane]);
            scores.0[lane] = if token < counts[lane] { weight } else { 0.0 };
            total[lane] += scores.0[lane];
        }
    }
    (largest, total)
}
