//! Attention between all patches of a picture.
//!
//! A task takes some of one head's queries and holds them across the vector lanes. Both products are then weighted
//! sums of whole vectors, whatever the head's width.

use std::slice;

use crate::ops::PatchAttention;
use crate::simd::loops::{HELD_SUMS as QUERIES, add_weighted, rotate, vectorised};
use crate::simd::math::exp;
use crate::threads::parallel;

/// Keys between two rescalings of the running sums.
const STEP_KEYS: usize = 64;

pub(crate) unsafe fn run(op: &PatchAttention) {
    let PatchAttention { grid, rope_base, .. } = *op;
    let (count, heads, width) = (grid.count(), op.heads as usize, op.head_width as usize);
    // SAFETY: the caller vouches for the operation's pointers, and the CPU's activations are f32.
    let (qkv, bias, output) = unsafe {
        (
            slice::from_raw_parts(op.qkv.cast::<f32>(), count * 3 * heads * width),
            slice::from_raw_parts(op.bias, 3 * heads * width),
            slice::from_raw_parts_mut(op.output.cast::<f32>(), count * heads * width),
        )
    };
    let quarter = width / 4;
    let angles = |patch| {
        let turn =
            move |at: usize, pair: usize| (at as f32 * rope_base.powf(-(pair as f32) / quarter as f32)).sin_cos();
        grid.place(patch).into_iter().flat_map(move |at| (0..quarter).map(move |pair| turn(at, pair)))
    };
    let turns = parallel::map(count, |patch| angles(patch).collect::<Vec<_>>());
    // Queries, keys or values of one patch and head.
    let read = |part: usize, head: usize, patch: usize| {
        let start = (part * heads + head) * width;
        let values = qkv[patch * bias.len() + start..][..width].iter().zip(&bias[start..]);
        let mut values: Vec<_> = values.map(|(value, bias)| value + bias).collect();
        if part < 2 {
            rotate(&mut values, &turns[patch]);
        }
        values
    };

    for head in 0..heads {
        let [keys, values] = [1, 2].map(|part| parallel::map(count, |patch| read(part, head, patch)));
        let values =
            parallel::map(count.div_ceil(STEP_KEYS), |step| transpose::<STEP_KEYS>(&values[step * STEP_KEYS..], width));
        parallel::for_each_of(output.chunks_mut(QUERIES * heads * width).enumerate(), |(task, output)| {
            let queries: Vec<_> = (task * QUERIES..count).take(QUERIES).map(|patch| read(0, head, patch)).collect();
            let queries = transpose::<QUERIES>(&queries, width);
            let results = vectorised(
                #[inline(always)]
                || attend(&queries, &keys, &values),
            );
            for (lane, output) in output.chunks_mut(heads * width).enumerate() {
                output[head * width..].iter_mut().zip(&results).for_each(|(output, result)| *output = result[lane]);
            }
        });
    }
}

fn transpose<const LANES: usize>(rows: &[Vec<f32>], width: usize) -> Vec<[f32; LANES]> {
    (0..width).map(|value| std::array::from_fn(|lane| rows.get(lane).map_or(0.0, |row| row[value]))).collect()
}

#[inline(always)]
fn attend(queries: &[[f32; QUERIES]], keys: &[Vec<f32>], values: &[Vec<[f32; STEP_KEYS]>]) -> Vec<[f32; QUERIES]> {
    let scale = (queries.len() as f32).sqrt().recip();
    let (mut largest, mut totals) = ([f32::MIN; QUERIES], [0.0; QUERIES]);
    let mut sums = vec![[0.0; QUERIES]; queries.len()];
    for (keys, values) in keys.chunks(STEP_KEYS).zip(values) {
        let weights = &mut [[0.0; QUERIES]; STEP_KEYS][..keys.len()];
        let mut shrink = largest;
        for (scores, key) in weights.iter_mut().zip(keys) {
            add_weighted(scores, key, queries.as_flattened());
            for lane in 0..QUERIES {
                largest[lane] = largest[lane].max(scale * scores[lane]);
            }
        }
        for lane in 0..QUERIES {
            shrink[lane] = exp(shrink[lane] - largest[lane]);
            totals[lane] *= shrink[lane];
        }
        for weights in weights.iter_mut() {
            for lane in 0..QUERIES {
                weights[lane] = exp(scale * weights[lane] - largest[lane]);
                totals[lane] += weights[lane];
            }
        }
        for (sums, values) in sums.iter_mut().zip(values) {
            for lane in 0..QUERIES {
                sums[lane] *= shrink[lane];
            }
            add_weighted(sums, &values[..keys.len()], weights.as_flattened());
        }
    }
    for sums in &mut sums {
        for lane in 0..QUERIES {
            sums[lane] /= totals[lane];
        }
    }
    sums
}
