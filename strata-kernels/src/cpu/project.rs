//! Several matrices times the same rows.

use std::mem::MaybeUninit;
use std::slice;

use super::matmul::{Input, InstructionSet, Scatter, Weights, for_each_piece};
use crate::ops::{Project, Residual, Sink};

/// A [`Residual`] in host memory.
#[derive(Clone, Copy)]
pub(super) struct Streams<'a> {
    values: Scatter<'a>,
    gates: Option<&'a [f32]>,
    count: usize,
    width: usize,
}

impl Streams<'_> {
    /// # Safety
    /// The residual must be valid for these sizes, and used by nothing else for the lifetime chosen.
    pub(super) unsafe fn new(residual: &Residual, rows: usize, width: usize) -> Self {
        let count = residual.stream_count as usize;
        // SAFETY: passed on from the caller.
        let (values, gates) = unsafe {
            let gates = (!residual.gates.is_null()).then(|| slice::from_raw_parts(residual.gates, rows * count));
            (slice::from_raw_parts_mut(residual.streams, rows * count * width), gates)
        };
        Self { values: Scatter::new(values), gates, count, width }
    }

    /// Adds some of a row's output, from value `first` on, to each of its streams.
    ///
    /// # Safety
    /// No other thread may be adding to the same values.
    #[inline(always)]
    pub(super) unsafe fn add(self, row: usize, first: usize, output: &[f32]) {
        for stream in row * self.count..(row + 1) * self.count {
            let gate = self.gates.map_or(1.0, |gates| gates[stream]);
            // SAFETY: passed on from the caller.
            let values = unsafe { self.values.range(stream * self.width + first, output.len()) };
            for (value, output) in values.iter_mut().zip(output) {
                *value = gate.mul_add(*output, *value);
            }
        }
    }
}

enum Target<'a> {
    Values(Scatter<'a, MaybeUninit<f32>>),
    Streams(Streams<'a>),
}

pub(crate) unsafe fn run(op: &Project) {
    let parts = &op.parts[..op.part_count as usize];
    let (rows, width) = (op.rows as usize, op.parts[0].weights.inputs as usize);
    assert!(parts.iter().filter(|part| part.sink == Sink::Residual).count() <= 1, "one part may add to the residual");
    // SAFETY: the caller vouches for the operation's pointers, and the CPU's activations are f32.
    let (input, (matrices, targets)): (_, (Vec<_>, Vec<_>)) = unsafe {
        let parts = parts.iter().filter(|part| part.weights.outputs > 0).map(|part| {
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
    let input = Input::new(matrices.iter().map(|matrix| matrix.format), input, width);
    for_each_piece(
        InstructionSet::best(),
        &matrices.iter().map(|&matrix| (matrix, &input)).collect::<Vec<_>>(),
        #[inline(always)]
        |piece| {
            let at = piece.row * matrices[piece.matrix].outputs + piece.output;
            // SAFETY: pieces do not overlap, and no two parts share a target.
            unsafe {
                match targets[piece.matrix] {
                    Target::Values(values) => piece.copy_to(values.range(at, piece.values.len())),
                    Target::Streams(streams) => streams.add(piece.row, piece.output, piece.values),
                }
            }
        },
    );
}
