//! RMS norm of each row.

use std::slice;

use crate::ops::Norm;
use crate::simd::loops::{inverse_rms, vectorised};
use crate::threads::parallel;

pub(crate) unsafe fn run(op: &Norm) {
    let (width, count) = (op.width as usize, op.rows as usize * op.width as usize);
    // SAFETY: the caller vouches for the operation's pointers, and the CPU's activations are f32.
    let (input, weight, output) = unsafe {
        let output = slice::from_raw_parts_mut(op.output.cast::<f32>(), count);
        (slice::from_raw_parts(op.input, count), slice::from_raw_parts(op.weight, width), output)
    };
    let epsilon = op.epsilon;
    parallel::for_each_of(output.chunks_mut(width).zip(input.chunks(width)), |(output, input)| {
        normalise_row(input, weight, epsilon, output)
    });
    if !op.floats.is_null() {
        // SAFETY: as above. The input, which this may overwrite, is not used again.
        unsafe { slice::from_raw_parts_mut(op.floats, count) }.copy_from_slice(output);
    }
}

fn normalise_row(input: &[f32], weight: &[f32], epsilon: f32, output: &mut [f32]) {
    vectorised(
        #[inline(always)]
        || {
            let scale = inverse_rms(input, epsilon);
            for ((output, input), weight) in output.iter_mut().zip(input).zip(weight) {
                *output = input * scale * weight;
            }
        },
    );
}
