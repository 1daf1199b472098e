//! Makes the most promising strips of roughly estimated logits as the whole product would.

use std::slice;

use crate::cpu::matmul::{Input, InstructionSet, Weights, multiply_each};
use crate::ops::{Matrix, Refine};
use crate::pack::ROWS;
use crate::threads::parallel;

pub(crate) unsafe fn run(op: &Refine) {
    let (rows, inputs, outputs) = (op.rows as usize, op.weights.inputs as usize, op.weights.outputs as usize);
    let (groups, strips) = (op.groups as usize, outputs.div_ceil(ROWS));
    // SAFETY: the caller vouches for the operation's pointers.
    let (input, logits) = unsafe {
        let input = slice::from_raw_parts(op.input.cast::<f32>(), rows * inputs);
        (input, slice::from_raw_parts_mut(op.logits, rows * outputs))
    };
    let strip_weights = |strip: usize| {
        let data = op.weights.data.wrapping_add(strip * op.weights.strip_bytes as usize);
        // SAFETY: as above, and the strip is one of the matrix's.
        unsafe { Weights::new(&Matrix { data, outputs: ROWS.min(outputs - strip * ROWS) as u32, ..op.weights }) }
    };
    for (input, logits) in input.chunks(inputs).zip(logits.chunks_mut(outputs)) {
        let peak = |strip: usize| logits[strip * ROWS..].iter().take(ROWS).copied().fold(f32::MIN, f32::max);
        let chosen = parallel::map(groups, |group| {
            let peaks = (group..strips).step_by(groups).map(|strip| (strip, peak(strip)));
            peaks.fold((group, f32::MIN), |best, next| if next.1 > best.1 { next } else { best }).0
        });
        let input = Input::for_logits([op.weights.format], input, inputs);
        let factors: Vec<_> = chosen.iter().map(|&strip| (strip_weights(strip), &input)).collect();
        logits.fill(f32::NEG_INFINITY);
        let exact = multiply_each(InstructionSet::best(), &factors);
        for (place, strip) in chosen.iter().enumerate() {
            logits[strip * ROWS..][..exact[place].len()].copy_from_slice(&exact[place]);
        }
    }
}
