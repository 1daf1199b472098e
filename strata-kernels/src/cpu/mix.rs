//! The hyper-connection read.

use std::slice;

use rayon::prelude::*;

use super::math::{sigmoid, silu};
use super::matmul::{Input, InstructionSet, Scatter, Weights, for_each_piece, multiply_each};
use super::norm::{TASK_VALUES, normalise_row};
use super::vector::vectorised;
use crate::ops::{self, Mix, RowKind};

const STREAMS: usize = ops::STREAMS as usize;
const SHARE: f32 = 1.0 / STREAMS as f32;
/// `down` has few and long strips, which give every thread work for a generated row only when they are cut up.
const SEGMENTS: usize = 16;

pub(crate) unsafe fn run(op: &Mix) {
    let (rows, all, set) = (op.rows as usize, op.down.inputs as usize, InstructionSet::best());
    let width = all / STREAMS;
    // SAFETY: the caller vouches for the operation's pointers, and the CPU's activations are f32.
    let (streams, norm, output, [down, inject, up]) = unsafe {
        let output = Scatter::new(slice::from_raw_parts_mut(op.output.cast(), rows * width));
        let matrices = [&op.down, &op.inject, &op.up].map(|matrix| Weights::new(matrix));
        (slice::from_raw_parts(op.streams, rows * all), slice::from_raw_parts(op.norm, all), output, matrices)
    };

    let normalised = normalise(streams, norm, op.epsilon);
    let formats = [down, inject].into_iter().filter(|matrix| matrix.outputs > 0).map(|matrix| matrix.format);
    let input = Input::new(formats, &normalised, all);
    let segments = if op.kind == RowKind::Generated { SEGMENTS } else { 1 };
    let factors: Vec<_> =
        [down, inject].iter().flat_map(|matrix| matrix.segments(segments)).map(|part| (part, &input)).collect();
    let mut products = multiply_each(set, &factors).into_iter();
    let [mut hidden, gates] =
        [down, inject].map(|matrix| add_up(products.by_ref().take(matrix.segments(segments).count())));
    for (place, gate) in gates.into_iter().enumerate() {
        // SAFETY: with an `inject`, the operation has room for its outputs.
        unsafe { op.gates.add(place).write(2.0 * sigmoid(gate * SHARE)) };
    }
    vectorised(
        #[inline(always)]
        || {
            for value in &mut hidden {
                *value = silu(*value * SHARE);
            }
        },
    );

    for_each_piece(
        set,
        &[(up, &Input::new([up.format], &hidden, down.outputs))],
        #[inline(always)]
        |piece| {
            let mut gates: [f32; 16] = piece.values.try_into().expect("widths are multiples of 8");
            for gate in &mut gates {
                *gate = sigmoid(*gate);
            }
            let first = piece.output / STREAMS;
            let mut sums = [0.0; 16 / STREAMS];
            for stream in 0..STREAMS {
                let values = &normalised[piece.row * all + stream * width + first..][..sums.len()];
                for (place, sum) in sums.iter_mut().enumerate() {
                    *sum = gates[STREAMS * place + stream].mul_add(values[place], *sum);
                }
            }
            // SAFETY: pieces do not overlap, so neither do the values that they gate.
            unsafe { output.range(piece.row * width + first, sums.len()) }
                .copy_from_slice(&sums.map(|sum| sum * SHARE));
        },
    );
}

fn add_up(mut terms: impl Iterator<Item = Vec<f32>>) -> Vec<f32> {
    let mut sums = terms.next().unwrap_or_default();
    terms.for_each(|term| sums.iter_mut().zip(term).for_each(|(sum, value)| *sum += value));
    sums
}

/// The RMS norm of each stream, with its own part of `norm`.
fn normalise(streams: &[f32], norm: &[f32], epsilon: f32) -> Vec<f32> {
    let width = norm.len() / STREAMS;
    let mut normalised = vec![0.0; streams.len()];
    let pairs = normalised.par_chunks_mut(width).zip(streams.par_chunks(width)).enumerate();
    pairs.with_min_len(TASK_VALUES.div_ceil(width)).for_each(|(stream, (output, input))| {
        normalise_row(input, &norm[stream % STREAMS * width..], epsilon, output);
    });
    normalised
}
