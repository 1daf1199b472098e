//! The gated activation of a dense feed-forward block.

use crate::ops::Swiglu;
use crate::simd::loops::vectorised;
use crate::simd::math::silu;
use crate::threads::parallel;

/// Fewer values than this are not worth handing to another thread.
const TASK_VALUES: usize = 2048;

pub(crate) unsafe fn run(op: &Swiglu) {
    // SAFETY: the caller vouches for the operation's pointers, and the CPU's activations are f32.
    let (gate, up, output) = unsafe {
        let input = |values: *const _| std::slice::from_raw_parts(values as *const f32, op.count);
        (input(op.gate), input(op.up), std::slice::from_raw_parts_mut(op.output.cast::<f32>(), op.count))
    };
    parallel::for_each_of(output.chunks_mut(TASK_VALUES).zip((0..).step_by(TASK_VALUES)), |(output, first)| {
        gate_values(&gate[first..], &up[first..], output)
    });
}

pub(crate) fn gate_values(gate: &[f32], up: &[f32], output: &mut [f32]) {
    vectorised(
        #[inline(always)]
        || {
            for ((output, &gate), up) in output.iter_mut().zip(gate).zip(up) {
                *output = silu(gate) * up;
            }
        },
    );
}
