//! The gated activation of a dense feed-forward block.

use rayon::prelude::*;

use super::math::silu;
use super::norm::TASK_VALUES;
use super::vector::vectorised;
use crate::ops::Swiglu;

pub(crate) unsafe fn run(op: &Swiglu) {
    // SAFETY: the caller vouches for the operation's pointers, and the CPU's activations are f32.
    let (gate, up, output) = unsafe {
        let input = |values: *const _| std::slice::from_raw_parts(values as *const f32, op.count);
        (input(op.gate), input(op.up), std::slice::from_raw_parts_mut(op.output.cast::<f32>(), op.count))
    };
    let tasks = (output.par_chunks_mut(TASK_VALUES), gate.par_chunks(TASK_VALUES), up.par_chunks(TASK_VALUES));
    tasks.into_par_iter().for_each(|(output, gate, up)| gate_values(gate, up, output));
}

pub(super) fn gate_values(gate: &[f32], up: &[f32], output: &mut [f32]) {
    vectorised(
        #[inline(always)]
        || {
            for ((output, &gate), up) in output.iter_mut().zip(gate).zip(up) {
                *output = silu(gate) * up;
            }
        },
    );
}
