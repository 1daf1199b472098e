//! Several matrices times the same rows.

use std::mem::MaybeUninit;
use std::slice;

use super::input::Input;
use super::products::for_each_strip_output;
use super::weights::Weights;
use crate::cpu::residual::streams::Streams;
use crate::ops::{Project, Sink};
use crate::simd::InstructionSet;
use crate::threads::Scatter;

enum Target<'a> {
    Values(Scatter<'a, MaybeUninit<f32>>),
    Streams(Streams<'a>),
}

pub(crate) unsafe fn run(op: &Project) {
    let parts = &op.parts[..op.part_count as usize];
    let (rows, width) = (op.rows as usize, op.parts[0].weights.inputs as usize);
    // SAFETY: the caller vouches for the operation's pointers, and the CPU's activations are f32.
    let (input, (matrices, targets)): (_, (Vec<_>, Vec<_>)) = unsafe {
        let parts = parts.iter().map(|part| {
            let weights = Weights::new(&part.weights);
            let target = match part.sink {
                Sink::Residual => Target::Streams(Streams::new(&op.residual, rows, weights.outputs)),
                _ => {
                    Target::Values(Scatter::new(slice::from_raw_parts_mut(part.output.cast(), rows * weights.outputs)))
                }
            };
            (weights, target)
        });
        (slice::from_raw_parts(op.input.cast::<f32>(), rows * width), parts.unzip())
    };
    let prepare = if parts.iter().all(|part| part.sink == Sink::Floats) { Input::for_logits } else { Input::new };
    let input = prepare(matrices.iter().map(|matrix| matrix.format), input, width);
    for_each_strip_output(
        InstructionSet::best(),
        &matrices.iter().map(|&matrix| (matrix, &input)).collect::<Vec<_>>(),
        #[inline(always)]
        |product| {
            let at = product.row * matrices[product.matrix].outputs + product.output;
            // SAFETY: the strips' outputs do not overlap, and no two parts share a target.
            unsafe {
                match targets[product.matrix] {
                    Target::Values(values) => product.copy_to(values.range(at, product.values.len())),
                    Target::Streams(streams) => streams.add(product.row, product.output, product.values),
                }
            }
        },
    );
}
