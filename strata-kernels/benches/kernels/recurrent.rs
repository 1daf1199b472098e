//! The gated delta net and the n-gram embedding.

use criterion::Criterion;
use strata_kernels::ops::{Gdn, Ple, RowKind, Window};

use crate::gdn_layer::GdnLayer;
use crate::harness::{Work, measure};
use crate::kit::{Rig, assert_close};
use crate::ple_layer::PleLayer;
use crate::sequences::{Layer, STATE_OFFSET, Sequence, random_tokens, run_rows, window};

/// Each shape's kind, sequences and rows a sequence.
const SHAPES: [(RowKind, usize, usize); 7] = [
    (RowKind::Generated, 1, 1),
    (RowKind::Generated, 1, 4),
    (RowKind::Generated, 1, 8),
    (RowKind::Generated, 32, 1),
    (RowKind::Generated, 32, 4),
    (RowKind::Prompt, 1, 128),
    (RowKind::Prompt, 1, 4096),
];

/// Windows of one shape at each place in a chunk, with states of their own.
fn windows(rig: &Rig, layer: &impl Layer, (kind, sequences, length): (RowKind, usize, usize)) -> Vec<Window> {
    let count = if kind == RowKind::Prompt { 2 } else { 32_usize.div_ceil(sequences).max(2) };
    let state = || rig.zeroed(STATE_OFFSET + layer.state_bytes());
    let kept = if kind == RowKind::Prompt { 0 } else { length / 2 };
    let rows = |step: usize| (0..sequences).flat_map(move |own| run_rows(state(), 4096 + step + own, length, kept));
    (0..count).map(|step| window(rig, kind, &rows(step).collect::<Vec<_>>())).collect()
}

fn name(op: &str, (kind, sequences, length): (RowKind, usize, usize)) -> String {
    format!("{op}/{kind:?}/{sequences}x{length}").to_lowercase()
}

fn repeated(tokens: &[Vec<f32>], count: u32) -> Vec<Vec<f32>> {
    tokens.iter().cycle().take(count as usize).cloned().collect()
}

pub fn gdn(criterion: &mut Criterion, rig: &Rig) {
    const MATRIX_VALUES: f64 = 48.0 * 128.0 * 128.0;
    let layer = GdnLayer::new(rig, 16, 48);
    let tokens = random_tokens(rig, &layer, 36);
    let sequence = Sequence::new(rig, &layer, &tokens).read(rig, &layer, 30, 30).finish(rig, &layer);
    assert_close(&sequence.outputs(), &layer.reference(&tokens), 1e-3, "gdn");
    for shape in SHAPES {
        let windows = windows(rig, &layer, shape);
        let op = layer.op(rig, windows[0], &repeated(&tokens, windows[0].count));
        let steps: Vec<_> = windows.into_iter().map(|window| vec![Gdn { window, ..op }.into()]).collect();
        let (sequences, rows) = (shape.1 as f64, f64::from(op.window.count));
        let row_bytes = (10240 + 2 * 6144) * rig.device.activation_bytes();
        let work = Work {
            bytes: sequences * 4.0 * MATRIX_VALUES + rows * row_bytes as f64,
            flops: rows * 6.0 * MATRIX_VALUES,
        };
        measure(criterion, rig, &name("gdn", shape), work, &steps);
    }
}

pub fn ple(criterion: &mut Criterion, rig: &Rig) {
    const WIDTH: usize = 2560;
    let layer = PleLayer::new(rig, WIDTH, 3);
    let tokens = random_tokens(rig, &layer, 16);
    let sequence = Sequence::new(rig, &layer, &tokens).read(rig, &layer, 12, 12).finish(rig, &layer);
    assert_close(&sequence.outputs(), &layer.reference(&tokens), 1e-5, "ple");
    for shape in SHAPES {
        let windows = windows(rig, &layer, shape);
        let op = layer.op(rig, windows[0], &repeated(&tokens, windows[0].count));
        let steps: Vec<_> = windows.into_iter().map(|window| vec![Ple { window, ..op }.into()]).collect();
        let row_bytes = WIDTH * (2 * 4 * size_of::<f32>() + 5 * rig.device.activation_bytes());
        let work = Work { bytes: f64::from(op.window.count) * row_bytes as f64, flops: 0.0 };
        measure(criterion, rig, &name("ple", shape), work, &steps);
    }
}
