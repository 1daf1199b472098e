//! Attention of some queries to one split of a list of tokens, and the merging of splits.
//!
//! Each query has a SIMD lane, so no sum crosses lanes and a query's bits do not depend on the others.

use half::f16;

use crate::cpu::matmul::{FloatBlock, add_products};
use crate::pack::{ROWS as LANES, WIDTH};
use crate::simd::lanes::{Kernel, Lanes, Vector};
use crate::simd::math::exp;

pub(super) const SPLIT_TOKENS: usize = 128;

/// Up to sixteen queries of one KV head.
pub(super) struct Queries {
    /// One vector for each value of the head, already scaled.
    pub(super) values: Vec<Vector>,
    /// How many of the listed tokens each attends to. Lanes with a count of zero come last, and are unused.
    pub(super) counts: [u32; LANES],
}

/// Their softmax over some of the tokens, not yet divided by its total.
pub(super) struct Partial {
    largest: [f32; LANES],
    total: [f32; LANES],
    /// Query by query. Another thread reads them, so unused lanes are left out.
    sums: Vec<f32>,
}

/// Joins the splits of one query in order. A split that it does not reach changes no bit.
#[inline(always)]
pub(super) fn merge<'a>(splits: impl Iterator<Item = &'a Partial> + Clone, lane: usize, output: &mut [f32]) {
    let largest = splits.clone().map(|split| split.largest[lane]).fold(f32::MIN, f32::max);
    let (mut total, width) = (0.0, output.len());
    output.fill(0.0);
    for split in splits {
        let factor = exp(split.largest[lane] - largest);
        total = factor.mul_add(split.total[lane], total);
        for (value, sum) in output.iter_mut().zip(&split.sums[lane * width..]) {
            *value = factor.mul_add(*sum, *value);
        }
    }
    let inverse = total.recip();
    for value in output {
        *value *= inverse;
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

/// Converts `WIDTH` values of each entry, from value `start` on.
#[inline(always)]
fn widen<V: Lanes>(entries: &[&[f16]], start: usize, blocks: &mut [FloatBlock]) {
    for (entry, block) in entries.iter().zip(blocks) {
        let bytes: &[u8] = bytemuck::cast_slice(&entry[start..][..WIDTH]);
        for (floats, halves) in block.0.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks().0) {
            *floats = V::from_halves(halves).half_to_float().to_floats();
        }
    }
}

impl Kernel for Split<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let (tokens, width) = (self.entries.len(), self.entries[0].len() / 2);
        // One block each of this many tokens stays in the first-level cache.
        let mut blocks = [FloatBlock([0.0; WIDTH]); WIDTH];
        let mut scores = vec![Vector::default(); self.queries.len() * tokens];
        for (step, entries) in self.entries.chunks(WIDTH).enumerate() {
            for start in (0..width).step_by(WIDTH) {
                widen::<V>(entries, start, &mut blocks);
                for (queries, scores) in self.queries.iter().zip(scores.chunks_mut(tokens)) {
                    let scores = &mut scores[step * WIDTH..][..entries.len()];
                    add_products::<V, false>(&queries.values[start..][..WIDTH], &blocks, scores);
                }
            }
        }
        for (queries, scores) in self.queries.iter().zip(scores.chunks_mut(tokens)) {
            let (largest, total) = exponentiate(scores, self.first as u32, &queries.counts);
            let used = queries.counts.partition_point(|&count| count > 0);
            self.partials.push(Partial { largest, total, sums: vec![0.0; used * width] });
        }
        let mut sums = vec![[Vector::default(); WIDTH]; self.queries.len()];
        for start in (0..width).step_by(WIDTH) {
            for (step, entries) in self.entries.chunks(WIDTH).enumerate() {
                widen::<V>(entries, width + start, &mut blocks);
                for (sums, weights) in sums.iter_mut().zip(scores.chunks(tokens)) {
                    add_products::<V, true>(&weights[step * WIDTH..][..entries.len()], &blocks, sums);
                }
            }
            for (partial, sums) in self.partials.iter_mut().zip(&mut sums) {
                for (lane, values) in partial.sums.chunks_mut(width).enumerate() {
                    values[start..].iter_mut().zip(&*sums).for_each(|(value, sum)| *value = sum.0[lane % LANES]);
                }
                sums.fill(Vector::default());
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
