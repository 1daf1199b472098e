//! A mixture of experts: routing, each expert on all of its rows at once, and the weighted sum.

use std::slice;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::routing::{route, to_halves};
use crate::cpu::matmul::swiglu::gate_values;
use crate::cpu::matmul::{ExpertShape, Input, InstructionSet, Weights, multiply_each};
use crate::cpu::residual::streams::Streams;
use crate::ops::Experts;
use crate::simd::loops::vectorised;
use crate::simd::math::{saturate, sigmoid};
use crate::threads::parallel;

/// With this many rows, and experts for each thread, an expert is left to one thread, whose cache then holds its values.
const MANY_ROWS: usize = 32;
const MANY_EXPERTS: usize = 3;
/// The values of a row that one task sums over its experts.
const TASK_VALUES: usize = 256;

pub(crate) unsafe fn run(op: &Experts) {
    let (rows, count, active) = (op.rows as usize, op.count as usize, op.active as usize);
    let (shape, width) = (ExpertShape::from(op), op.width as usize);
    // SAFETY: the caller vouches for the operation's pointers, and the CPU's activations are f32.
    let floats = |values: *const f32, width: usize| unsafe { slice::from_raw_parts(values, rows * width) };
    let (input, logits) = (floats(op.input.cast(), width), floats(op.logits, count));
    let shared_logits = floats(op.shared_logit, 1);
    let rounded = shape.is_quantised().then(|| parallel::map(rows, |row| to_halves(&input[row * width..][..width])));
    let rounded = rounded.map(|rows| rows.concat().to_f32_vec());
    let input = rounded.as_deref().unwrap_or(input);
    // SAFETY: as above.
    let (shared, streams) = unsafe {
        let shared = [&op.shared_gate, &op.shared_up, &op.shared_down].map(|matrix| Weights::new(matrix));
        (shared, Streams::new(&op.residual, rows, width))
    };

    let choices = parallel::map(rows, |row| route(&logits[row * count..][..count], active));
    // SAFETY: as above.
    let blobs = unsafe { slice::from_raw_parts(op.blobs, count) };
    // Each choice's expert, and its place among all choices.
    let pairs = choices.iter().flatten().map(|choice| choice.expert).zip(0..);
    let (hosts, mut pairs): (Vec<_>, Vec<_>) = pairs.partition(|&(expert, _)| blobs[expert].is_null());
    pairs.sort_unstable();
    let groups: Vec<&[(usize, usize)]> = pairs.chunk_by(|a, b| a.0 == b.0).collect();
    // SAFETY: as above.
    let blob = |expert: usize| unsafe { slice::from_raw_parts(blobs[expert], shape.blob_bytes()) };
    let routed: Vec<_> = groups.iter().map(|group| shape.weights(blob(group[0].0))).collect();
    let formats = [shape.gate.format, shape.up.format];
    let all_rows = Input::new(formats.into_iter().chain([shared[0].format, shared[1].format]), input, width);
    let gather = |group: usize| {
        Input::gather(formats, groups[group].len(), width, |pair| &input[groups[group][pair].1 / active * width..])
    };
    // Rows of outputs in the order of the pairs, and then the shared expert's.
    let mut outputs = if rows < MANY_ROWS || groups.len() < MANY_EXPERTS * rayon::current_num_threads() {
        let gathered = parallel::map(if rows > 1 { groups.len() } else { 0 }, gather);
        let inputs = gathered.iter().chain(std::iter::repeat(&all_rows));
        vec![feed_forward(&routed.into_iter().chain([shared]).zip(inputs).collect::<Vec<_>>())]
    } else {
        let mut outputs = parallel::map(groups.len(), |group| feed_forward(&[(routed[group], &gather(group))]));
        outputs.push(feed_forward(&[(shared, &all_rows)]));
        outputs
    };

    // SAFETY: as above.
    outputs.extend(hosts.iter().map(|&(_, place)| unsafe { host_output(op, place) }.to_f32_vec()));

    let mut chosen: Vec<&[f32]> = vec![&[]; rows * active + rows];
    let places = pairs.iter().map(|pair| pair.1).chain(rows * active..chosen.len());
    let places = places.chain(hosts.iter().map(|pair| pair.1));
    for (place, output) in places.zip(outputs.iter().flat_map(|outputs| outputs.chunks(width))) {
        chosen[place] = output;
    }
    let (row_tasks, rounds) = (width.div_ceil(TASK_VALUES), !shape.down.format.is_float());
    parallel::for_each(rows * row_tasks, |task| {
        let (row, first) = (task / row_tasks, task % row_tasks * TASK_VALUES);
        let sums = &mut [0.0; TASK_VALUES][..TASK_VALUES.min(width - first)];
        for (choice, output) in choices[row].iter().zip(&chosen[row * active..]) {
            add_weighted(sums, choice.weight, &output[first..], rounds);
        }
        add_weighted(sums, sigmoid(shared_logits[row]), &chosen[rows * active + row][first..], false);
        vectorised(
            #[inline(always)]
            // SAFETY: no two tasks share a value.
            || unsafe { streams.add(row, first, sums) },
        );
    });
}

/// What the host has computed for the choice at `place`.
///
/// # Safety
/// The operation's tiers must be valid, and the choice must be the host's.
unsafe fn host_output(op: &Experts, place: usize) -> &[f16] {
    let (tiers, width) = (op.tiers, op.width as usize);
    // SAFETY: passed on from the caller.
    unsafe {
        let row = if tiers.host_places.is_null() { place } else { usize::from(*tiers.host_places.add(place)) };
        slice::from_raw_parts(tiers.host_outputs.cast::<f16>().add(row * width), width)
    }
}

/// The outputs of several experts, each for its own rows. They go step by step together, so that threads meet seldom.
fn feed_forward(experts: &[([Weights; 3], &Input)]) -> Vec<f32> {
    let factors: Vec<_> = experts.iter().flat_map(|&([gate, up, _], input)| [(gate, input), (up, input)]).collect();
    let products = multiply_each(InstructionSet::best(), &factors);
    let hidden = parallel::map(experts.len(), |expert| {
        let ([gate, _, down], gates, ups) = (experts[expert].0, &products[2 * expert], &products[2 * expert + 1]);
        Input::from_fn([down.format], gates.len() / gate.outputs, gate.outputs, |row, first, hidden| {
            let at = row * gate.outputs + first;
            gate_values(&gates[at..], &ups[at..], hidden);
        })
    });
    let factors: Vec<_> = experts.iter().zip(&hidden).map(|(&([.., down], _), hidden)| (down, hidden)).collect();
    multiply_each(InstructionSet::best(), &factors).values
}

/// Adds the start of `values` to `sums`. A quantised expert's values are rounded to f16 first, as they are on a GPU.
fn add_weighted(sums: &mut [f32], weight: f32, values: &[f32], rounds: bool) {
    vectorised(
        #[inline(always)]
        || {
            let (halves, rounded) =
                (&mut [f16::ZERO; TASK_VALUES][..sums.len()], &mut [0.0; TASK_VALUES][..sums.len()]);
            if rounds {
                for (rounded, value) in rounded.iter_mut().zip(values) {
                    *rounded = saturate(*value);
                }
                halves.convert_from_f32_slice(rounded);
                halves.convert_to_f32_slice(rounded);
            }
            for (sum, value) in sums.iter_mut().zip(if rounds { rounded } else { values }) {
                *sum = weight.mul_add(*value, *sum);
            }
        },
    );
}
