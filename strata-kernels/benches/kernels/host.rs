//! The CPU's work beside a GPU: routed experts by format and instruction set, and packing.
//!
//! These always run on the CPU, in rayon's global pool. `RAYON_NUM_THREADS` sets its size.

use std::cell::Cell;
use std::hint::black_box;
use std::time::Instant;

use criterion::Criterion;
use half::vec::HalfFloatVecExt;
use rayon::prelude::*;
use strata_kernels::matmul::{ExpertShape, InstructionSet};
use strata_kernels::{Device, Format, pack};

use crate::kit::{Rig, assert_close};
use crate::weights::{Weights, sigmoid};

const WIDTH: usize = 2560;
const HIDDEN: usize = 640;
/// Far more than any cache holds.
const RING_BYTES: usize = 1 << 30;
/// What one timed step reads of it.
const STEP_BYTES: usize = 512 << 20;

/// The types that published files give to experts, and those of their large dense matrices.
const FORMATS: [Format; 15] = {
    use Format::*;
    [Q2_0, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS, Q3_K, Q4_K, Q5_K, Q6_K, Q5_1, Q8_0]
};

/// Times `step`, which is given a count of steps so far, and gives its best time unless it was filtered out.
fn time(criterion: &mut Criterion, name: &str, mut step: impl FnMut(usize)) -> Option<f64> {
    let (best, mut steps) = (Cell::new(f64::INFINITY), 0..);
    criterion.bench_function(name, |bencher| {
        bencher.iter_custom(|iterations| {
            let start = Instant::now();
            steps.by_ref().take(iterations as usize).for_each(&mut step);
            best.set(best.get().min(start.elapsed().as_secs_f64() / iterations as f64));
            start.elapsed()
        });
    });
    Some(best.get()).filter(|best| best.is_finite())
}

/// One random expert, checked against its formula with every instruction set.
fn checked_expert(rig: &Rig, format: Format, input: &[f32]) -> (ExpertShape, Vec<u8>) {
    // All three matrices have the format, so the hidden width must be whole blocks.
    let (hidden, mut blob) = (HIDDEN.next_multiple_of(format.block_weights()), Vec::new());
    let sizes = [(WIDTH, hidden), (WIDTH, hidden), (hidden, WIDTH)];
    let weights = sizes.map(|(inputs, outputs)| Weights::random(rig, format, inputs, outputs));
    let [gate, up, down] = weights.each_ref().map(|weights| weights.append_to(&mut blob));
    let shape = ExpertShape { width: WIDTH, hidden, gate, up, down };
    let products = weights[0].multiply(input).into_iter().zip(weights[1].multiply(input));
    let expected = weights[2].multiply(&products.map(|(gate, up)| gate * sigmoid(gate) * up).collect::<Vec<_>>());
    for set in InstructionSet::available() {
        let actual: Vec<_> = shape.run(set, &blob, &Vec::from_f32_slice(input)).into_iter().map(f32::from).collect();
        assert_close(&actual, &expected, 2e-2, &format!("{format}, {set}"));
    }
    (shape, blob)
}

pub fn experts(criterion: &mut Criterion, rig: &Rig) {
    let buffer = Device::cpu(1).unwrap().allocate(RING_BYTES).unwrap();
    // SAFETY: the buffer is in RAM, and nothing else uses it.
    let ring = unsafe { std::slice::from_raw_parts_mut(buffer.pointer::<u8>(), RING_BYTES) };
    let part = |step: usize| step % (RING_BYTES / STEP_BYTES) * STEP_BYTES;
    let threads = rayon::current_num_threads();
    let peaks = Device::cpu(threads).unwrap().peaks().unwrap();
    println!(
        "=> host: {:.1} GB/s and {:.2} TOP/s at most, {threads} threads",
        peaks.bytes / 1e9,
        peaks.integer_operations / 1e12
    );

    let input = rig.random(WIDTH, 1.0);
    for format in FORMATS {
        let mut expert = None;
        for (set, rows) in InstructionSet::available().flat_map(|set| [1, 4, 48].map(|rows| (set, rows))) {
            // The portable form takes seconds for one row.
            if set == InstructionSet::PORTABLE && rows > 1 {
                continue;
            }
            let name = format!("host/{format}/{set}/{rows}");
            let halves = Vec::from_f32_slice(&input.repeat(rows));
            let seconds = time(criterion, &name, |step| {
                let (shape, size) = *expert.get_or_insert_with(|| {
                    let (shape, blob) = checked_expert(rig, format, &input);
                    let steps = ring.par_chunks_mut(STEP_BYTES);
                    steps.for_each(|step| step.chunks_exact_mut(blob.len()).for_each(|to| to.copy_from_slice(&blob)));
                    (shape, blob.len())
                });
                let blobs = ring[part(step)..][..STEP_BYTES].par_chunks_exact(size).with_max_len(1);
                blobs.for_each(|blob| drop(black_box(shape.run(set, blob, &halves))));
            });
            if let Some((seconds, (shape, size))) = seconds.zip(expert) {
                let each_second = (STEP_BYTES / size) as f64 / seconds;
                let (rate, operations) =
                    (each_second * size as f64, each_second * (6 * WIDTH * shape.hidden * rows) as f64);
                let shares = [rate / peaks.bytes, operations / peaks.integer_operations].map(|share| 100.0 * share);
                println!(
                    "=> {name}: {:.1} GB/s ({:.0}%), {:.2} TOP/s ({:.0}%)",
                    rate / 1e9,
                    shares[0],
                    operations / 1e12,
                    shares[1]
                );
            }
        }
    }
}

pub fn packing(criterion: &mut Criterion, rig: &Rig) {
    for format in FORMATS.into_iter().chain([Format::BF16]) {
        let weights = Weights::random(rig, format, WIDTH, HIDDEN);
        let (mut packed, row_bytes) = (weights.packed(), format.row_bytes(WIDTH));
        let (mut actual, mut expected) = ([0.0; WIDTH], [0.0; WIDTH]);
        let row = |output: usize| &weights.blocks[output * row_bytes..][..row_bytes];
        pack::unpack_row(format, &packed, 37, &mut actual);
        format.decode(row(37), &mut expected);
        assert_eq!(actual, expected, "{format}");
        let name = format!("packing/{format}");
        if let Some(seconds) = time(criterion, &name, |_| pack::pack(format, WIDTH, 0..HIDDEN, row, &mut packed)) {
            println!("=> {name}: {:.2} GB/s on one thread", weights.blocks.len() as f64 / seconds / 1e9);
        }
    }
}
