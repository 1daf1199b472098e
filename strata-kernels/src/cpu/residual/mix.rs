//! Hyper-connections: mixes the residual streams into a block's input.

use std::{iter, slice};

use crate::cpu::matmul::{Input, InstructionSet, Weights, for_each_strip_output, multiply_each};
use crate::ops::{self, Mix, RowKind};
use crate::simd::loops::{inverse_rms, vectorised};
use crate::simd::math::{sigmoid, silu};
use crate::threads::{Scatter, parallel};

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

    let epsilon = op.epsilon;
    let scales = parallel::map(rows * STREAMS, |at| {
        vectorised(
            #[inline(always)]
            || inverse_rms(&streams[at * width..][..width], epsilon),
        )
    });
    let normalised = Normalised { streams, scales: &scales, norm };
    let formats = [down, inject].into_iter().filter(|matrix| matrix.outputs > 0).map(|matrix| matrix.format);
    let input = Input::from_fn(
        formats,
        rows,
        all,
        #[inline(always)]
        |row, first, values| {
            // A tile may cross from one stream to the next, but eight values do not.
            let mut stream = first / width;
            for (values, at) in values.as_chunks_mut::<8>().0.iter_mut().zip((first..).step_by(8)) {
                stream += usize::from(at == (stream + 1) * width);
                *values = normalised.values(row, stream, at);
            }
        },
    );
    let segments = if op.kind == RowKind::Generated { SEGMENTS } else { 1 };
    // The two matrices take turns, so that threads get equal shares, and each reads one part of the input.
    let parts = down.segments(segments).zip(inject.segments(segments).map(Some).chain(iter::repeat(None)));
    let factors: Vec<_> =
        parts.flat_map(|(down, inject)| iter::once(down).chain(inject)).map(|part| (part, &input)).collect();
    let mut hidden = add_up(multiply_each(set, &factors).values, rows * (down.outputs + inject.outputs));
    let gates = hidden.split_off(rows * down.outputs);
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

    for_each_strip_output(
        set,
        &[(up, &Input::new([up.format], &hidden, down.outputs))],
        #[inline(always)]
        |product| {
            let mut gates: [f32; 16] = product.values.try_into().expect("widths are multiples of 8");
            for gate in &mut gates {
                *gate = sigmoid(*gate);
            }
            let first = product.output / STREAMS;
            let mut sums = [0.0; 16 / STREAMS];
            for stream in 0..STREAMS {
                let values = normalised.values::<{ 16 / STREAMS }>(product.row, stream, stream * width + first);
                for (place, sum) in sums.iter_mut().enumerate() {
                    *sum = gates[STREAMS * place + stream].mul_add(values[place], *sum);
                }
            }
            // SAFETY: the strips' outputs do not overlap, so neither do the values that they gate.
            unsafe { output.range(product.row * width + first, sums.len()) }
                .copy_from_slice(&sums.map(|sum| sum * SHARE));
        },
    );
}

/// The RMS norm of each stream, with its own part of `norm`. Making a value twice costs less than storing it.
struct Normalised<'a> {
    streams: &'a [f32],
    scales: &'a [f32],
    norm: &'a [f32],
}

impl Normalised<'_> {
    /// Values of one stream, from place `at` of the whole row on.
    #[inline(always)]
    fn values<const N: usize>(&self, row: usize, stream: usize, at: usize) -> [f32; N] {
        let (values, norm) = (&self.streams[row * self.norm.len() + at..][..N], &self.norm[at..][..N]);
        let scale = self.scales[row * STREAMS + stream];
        std::array::from_fn(|place| values[place] * scale * norm[place])
    }
}

/// The sum of vectors of this length that lie end to end.
fn add_up(mut terms: Vec<f32>, length: usize) -> Vec<f32> {
    let (sums, others) = terms.split_at_mut(length);
    vectorised(
        #[inline(always)]
        || {
            for term in others.chunks(length) {
                sums.iter_mut().zip(term).for_each(|(sum, value)| *sum += value);
            }
        },
    );
    terms.truncate(length);
    terms
}
