//! A mixture of experts: routing, each expert on all of its rows at once, and the weighted sum.

use std::slice;

use super::math::{exp, sigmoid};
use super::matmul::{ExpertShape, Input, InstructionSet, Weights};
use super::project::Streams;
use super::swiglu::gate_values;
use super::team;
use super::vector::vectorised;
use crate::ops::Experts;

/// From this many rows on, experts are many and each is left to one thread, whose cache then holds its values.
const MANY_ROWS: usize = 32;

/// One of a row's experts.
pub(super) struct Choice {
    pub(super) expert: usize,
    weight: f32,
}

/// The `active` largest logits, with ties to the lowest index, and their softmax.
pub(super) fn route(logits: &[f32], active: usize) -> Vec<Choice> {
    let mut best: Vec<Choice> = Vec::with_capacity(active + 1);
    for (expert, logit) in logits.iter().enumerate() {
        // Adding zero makes the two zeros equal.
        let weight = logit + 0.0;
        let beats = |choice: &Choice| weight.total_cmp(&choice.weight).is_gt();
        if best.get(active - 1).is_none_or(beats) {
            best.insert(best.iter().position(beats).unwrap_or(best.len()), Choice { expert, weight });
            best.truncate(active);
        }
    }
    let largest = best[0].weight;
    best.iter_mut().for_each(|choice| choice.weight = exp(choice.weight - largest));
    let total: f32 = best.iter().map(|choice| choice.weight).sum();
    best.iter_mut().for_each(|choice| choice.weight /= total);
    best
}

pub(crate) unsafe fn run(op: &Experts) {
    let (rows, count, active) = (op.rows as usize, op.count as usize, op.active as usize);
    let (shape, shared_width, set) = (ExpertShape::from(op), op.shared_down.inputs as usize, InstructionSet::best());
    let width = shape.width;
    // SAFETY: the caller vouches for the operation's pointers, and the CPU's activations are f32.
    let floats = |values: *const f32, width: usize| unsafe { slice::from_raw_parts(values, rows * width) };
    let (input, logits) = (floats(op.input.cast(), width), floats(op.logits, count));
    let shared_logits = floats(op.shared_logit, 1);
    // SAFETY: as above.
    let (shared_down, streams) = unsafe { (Weights::new(&op.shared_down), Streams::new(&op.residual, rows, width)) };

    let choices = team::map(rows, |row| route(&logits[row * count..][..count], active));
    let mut pairs: Vec<_> = (0..rows).flat_map(|row| choices[row].iter().map(move |one| (one.expert, row))).collect();
    pairs.sort_unstable();
    let groups: Vec<_> = pairs.chunk_by(|a, b| a.0 == b.0).collect();
    // SAFETY: as above.
    let blob = |expert: usize| unsafe { slice::from_raw_parts(*op.blobs.add(expert), shape.blob_bytes()) };
    let blobs: Vec<_> = groups.iter().map(|group| blob(group[0].0)).collect();
    let gather = |group: usize| shape.input(groups[group].len(), |pair| &input[groups[group][pair].1 * width..]);
    let routed = match rows < MANY_ROWS {
        true => shape.outputs(set, &blobs, &team::map(groups.len(), gather)),
        false => team::map(groups.len(), |group| shape.outputs(set, &[blobs[group]], &[gather(group)]).remove(0)),
    };
    let shared_input = Input::new([op.shared_gate.format, op.shared_up.format], input, width);
    // SAFETY: as above.
    let multiply = |matrix| unsafe { Weights::new(matrix) }.multiply(set, &shared_input);
    let mut hidden = vec![0.0; rows * shared_width];
    gate_values(&multiply(&op.shared_gate), &multiply(&op.shared_up), &mut hidden);
    let shared = shared_down.multiply(set, &Input::new([shared_down.format], &hidden, shared_width));

    // The outputs are in the order of the pairs.
    let outputs: Vec<_> = routed.iter().flat_map(|outputs| outputs.chunks(width)).collect();
    team::for_each(rows, |row| {
        let routed = choices[row]
            .iter()
            .map(|one| (one.weight, outputs[pairs.partition_point(|&pair| pair < (one.expert, row))]));
        let terms = routed.chain([(sigmoid(shared_logits[row]), &shared[row * width..])]);
        let mut sums = vec![0.0; width];
        vectorised(
            #[inline(always)]
            || {
                for (weight, output) in terms {
                    for (sum, value) in sums.iter_mut().zip(output) {
                        *sum = weight.mul_add(*value, *sum);
                    }
                }
                // SAFETY: each row has one thread.
                unsafe { streams.add(row, 0, &sums) };
            },
        );
    });
}
