//! Layer norm of each row, after the stream's pending bias.

use std::slice;

use crate::ops::LayerNorm;
use crate::simd::loops::{inverse_rms, vectorised};
use crate::threads::parallel;

pub(crate) unsafe fn run(op: &LayerNorm) {
    let (width, count, epsilon) = (op.width as usize, op.rows as usize * op.width as usize, op.epsilon);
    // SAFETY: the caller vouches for the operation's pointers, and the CPU's activations are f32.
    let ([stream, output], [stream_bias, weight, bias]) = unsafe {
        (
            [op.stream, op.output.cast()].map(|rows| slice::from_raw_parts_mut(rows, count)),
            [op.stream_bias, op.weight, op.bias].map(|vector| slice::from_raw_parts(vector, width)),
        )
    };
    parallel::for_each_of(stream.chunks_mut(width).zip(output.chunks_mut(width)), |(stream, output)| {
        stream.iter_mut().zip(stream_bias).for_each(|(value, bias)| *value += bias);
        let mean = stream.iter().sum::<f32>() / width as f32;
        output.iter_mut().zip(&*stream).for_each(|(output, value)| *output = value - mean);
        let scale = vectorised(
            #[inline(always)]
            || inverse_rms(output, epsilon),
        );
        for ((output, weight), bias) in output.iter_mut().zip(weight).zip(bias) {
            *output = *output * scale * weight + bias;
        }
    });
}
