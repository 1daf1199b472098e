//! Makes the most promising strips of roughly estimated logits exactly.

use std::slice;

use rayon::prelude::*;

use super::vector::{dot, vectorised};
use crate::ops::Refine;
use crate::pack::{ROWS, packed_bytes, unpack_row};

pub(crate) unsafe fn run(op: &Refine) {
    let (rows, inputs, outputs) = (op.rows as usize, op.weights.inputs as usize, op.weights.outputs as usize);
    let (format, groups) = (op.weights.format, op.groups as usize);
    // SAFETY: the caller vouches for the operation's pointers.
    let (input, packed, logits) = unsafe {
        let packed = slice::from_raw_parts(op.weights.data, packed_bytes(format, inputs, outputs));
        let input = slice::from_raw_parts(op.input.cast::<f32>(), rows * inputs);
        (input, packed, slice::from_raw_parts_mut(op.logits, rows * outputs))
    };
    for (input, logits) in input.chunks(inputs).zip(logits.chunks_mut(outputs)) {
        let peaks: Vec<_> = logits.chunks(ROWS).map(|strip| strip.iter().copied().fold(f32::MIN, f32::max)).collect();
        let best = |group: usize| {
            let strips = (group..peaks.len()).step_by(groups);
            strips.reduce(|best, strip| if peaks[strip] > peaks[best] { strip } else { best })
        };
        let chosen: Vec<_> = (0..groups).map(best).collect();
        logits.par_chunks_mut(ROWS).enumerate().for_each(|(strip, logits)| {
            if chosen[strip % groups] != Some(strip) {
                return logits.fill(f32::NEG_INFINITY);
            }
            let mut weights = vec![0.0; inputs];
            for (logit, output) in logits.iter_mut().zip(strip * ROWS..) {
                unpack_row(format, packed, output, &mut weights);
                *logit = vectorised(
                    #[inline(always)]
                    || dot(&weights, input),
                );
            }
        });
    }
}
