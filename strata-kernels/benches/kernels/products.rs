//! The operations that multiply by weights: projections, the hyper-connection read and the experts.

#[path = "../../tests/ops/experts/case.rs"]
mod experts_case;
#[path = "../../tests/ops/mix/case.rs"]
mod mix_case;

use criterion::Criterion;
use strata_kernels::ops::{Experts, Matrix, Mix, Part, Project, Residual, RowKind, Sink};
use strata_kernels::{Format, Op};

use crate::harness::{Work, measure};
use crate::kit::{Rig, assert_close};
use crate::weights::Weights;

const WIDTH: usize = 2560;
/// Enough copies of the weights to fill this keep them out of the caches.
const COLD_BYTES: usize = 200 << 20;

fn windows(rig: &Rig) -> Vec<(RowKind, usize)> {
    let prompts: &[usize] = if rig.is_gpu() { &[128, 512, 8192] } else { &[128] };
    let generated = [1, 4, 8, 32].map(|rows| (RowKind::Generated, rows));
    generated.into_iter().chain(prompts.iter().map(|&rows| (RowKind::Prompt, rows))).collect()
}

fn bytes(matrix: &Matrix) -> usize {
    matrix.outputs.div_ceil(16) as usize * matrix.strip_bytes as usize
}

fn copy_of(rig: &Rig, from: *const u8, bytes: usize) -> *const u8 {
    rig.upload(&rig.read(from, bytes))
}

fn copies(rig: &Rig, matrix: Matrix, count: usize) -> Vec<Matrix> {
    (0..count).map(|_| Matrix { data: copy_of(rig, matrix.data, bytes(&matrix)), ..matrix }).collect()
}

fn steps<T: Into<Op>>(kind: RowKind, ops: impl Iterator<Item = T>) -> Vec<Vec<Op>> {
    // A prompt's step is long, and flushes the caches itself.
    ops.take(if kind == RowKind::Prompt { 4 } else { usize::MAX }).map(|op| vec![op.into()]).collect()
}

pub fn project(criterion: &mut Criterion, rig: &Rig) {
    use Format::*;
    let windows = windows(rig);
    let most_rows = windows.iter().map(|window| window.1).max().unwrap();
    let inward = [Q2_0, Q3_K, IQ4_XS, Q4_K, Q6_K, Q8_0, IQ3_S, BF16].map(|format| (format, WIDTH, 16_384));
    let outward = [Q3_K, Q4_K].map(|format| (format, 6144, WIDTH));
    let values = rig.random(6144, 1.0);
    let input = rig.activations(&values.repeat(most_rows));
    let output = rig.poisoned::<f32>(most_rows * 16_384);
    let residual = Residual { streams: rig.zeroed(most_rows * 4 * WIDTH), stream_count: 4, ..Default::default() };
    for (format, inputs, outputs) in inward.into_iter().chain(outward) {
        let weights = Weights::random(rig, format, inputs, outputs);
        let expected = weights.multiply(&values[..inputs]);
        let matrix = weights.upload(rig);
        let matrices = copies(rig, matrix, COLD_BYTES / bytes(&matrix) + 1);
        for &(kind, rows) in &windows {
            let operation = |weights, sink| {
                let parts = [Part { weights, sink, output: output.cast() }; _];
                Project { kind, rows: rows as u32, input, parts, part_count: 1, residual }
            };
            let name = format!("project/{format} {inputs}x{outputs}/{rows} {kind:?}");
            rig.run(&[operation(matrix, Sink::Floats).into()]);
            assert_close(&rig.read(output, outputs), &expected, 1e-2, &name);
            let sink = if outputs == WIDTH { Sink::Residual } else { Sink::Activations };
            let work = Work { bytes: bytes(&matrix) as f64, flops: (2 * rows * inputs * outputs) as f64 };
            measure(criterion, rig, &name, work, &steps(kind, matrices.iter().map(|&matrix| operation(matrix, sink))));
        }
    }
}

pub fn mix(criterion: &mut Criterion, rig: &Rig) {
    let mixer = mix_case::Mixer::random(rig, WIDTH, 320, Format::BF16, Some(Format::BF16));
    let row = mixer.streams(rig, 1);
    let expected = mixer.reference(&row).0;
    for (kind, rows) in windows(rig) {
        let name = format!("mix/BF16/{rows} {kind:?}");
        assert_close(&mixer.run(rig, kind, &row).0, &expected, 1e-3, &name);
        let op = mixer.operation(rig, kind, &row.repeat(rows));
        let weight_bytes = bytes(&op.down) + bytes(&op.up);
        let count = COLD_BYTES / weight_bytes + 1;
        let pairs = copies(rig, op.down, count).into_iter().zip(copies(rig, op.up, count));
        let work = Work { bytes: (weight_bytes + rows * 18 * WIDTH) as f64, flops: (rows * weight_bytes) as f64 };
        measure(criterion, rig, &name, work, &steps(kind, pairs.map(|(down, up)| Mix { down, up, ..op })));
    }
}

pub fn experts(criterion: &mut Criterion, rig: &Rig) {
    use Format::*;
    const COUNT: usize = 512;
    const ACTIVE: usize = 10;
    for format in [Q2_0, IQ2_XS, IQ3_S] {
        let sizes = experts_case::Sizes { width: WIDTH, hidden: 640, count: 2, active: 2, rows: 1 };
        let case = experts_case::Case::random(rig, [format, format, Q2_0, Q4_0], sizes);
        case.check(rig);
        let small = case.operation(rig, RowKind::Generated, 0..1);
        let blob_bytes = (small.down.offset + small.down.strip_bytes * WIDTH as u32 / 16) as usize;
        let blob = std::ptr::with_exposed_provenance(rig.read(small.blobs.cast::<usize>(), 1)[0]);
        let blobs = rig.upload(&(0..COUNT).map(|_| copy_of(rig, blob, blob_bytes)).collect::<Vec<_>>());
        for (kind, rows) in windows(rig) {
            let input = rig.activations(&rig.random(WIDTH, 1.0).repeat(rows));
            let op = Experts {
                kind,
                rows: rows as u32,
                input,
                count: COUNT as u32,
                active: ACTIVE as u32,
                blobs,
                shared_logit: rig.zeroed(rows),
                residual: Residual { streams: rig.zeroed(rows * 4 * WIDTH), stream_count: 4, ..Default::default() },
                ..small
            };
            // Rows route independently here, which is harder than text.
            let touched = COUNT as f64 * (1.0 - (1.0 - ACTIVE as f64 / COUNT as f64).powi(rows as i32));
            let work = Work { bytes: touched * blob_bytes as f64, flops: (rows * ACTIVE * 6 * WIDTH * 640) as f64 };
            let ops = (0..24).map(|_| Experts { logits: rig.upload(&rig.random(rows * COUNT, 1.0)), ..op });
            measure(criterion, rig, &format!("experts/{format}/{rows} {kind:?}"), work, &steps(kind, ops));
        }
    }
}
