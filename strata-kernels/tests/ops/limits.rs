//! Dry runs at Flash-Next's sizes, set against the shared memory of each kind of card. They need nvcc, but no GPU.

use std::ptr::dangling_mut;

use strata_kernels::ops::*;

use crate::checks::matrix;

/// A compute capability, the kilobytes of shared memory in a multiprocessor as the CUDA programming guide gives them,
/// and the fewest and the most multiprocessors of such cards.
const TARGETS: [(u32, usize, [u32; 2]); 7] = [
    (75, 64, [30, 72]),
    (80, 164, [56, 108]),
    (86, 100, [20, 84]),
    (89, 100, [24, 142]),
    (90, 228, [78, 132]),
    (100, 228, [148, 160]),
    (120, 100, [20, 188]),
];
const WIDTH: u32 = 2560;
const HIDDEN: u32 = 640;
const RANK: u32 = 320;
const VOCABULARY: u32 = 248_320;

/// The shared expert is like the routed ones.
fn experts(Window { count: rows, kind, .. }: Window, gate: Matrix, up: Matrix, down: Matrix) -> Experts {
    let (width, hidden, residual) =
        (gate.inputs, gate.outputs, Residual { stream_count: STREAMS, ..Residual::default() });
    let sizes = Experts { kind, rows, count: 512, active: 10, width, hidden, residual, ..Default::default() };
    let shared = Experts { shared_gate: gate, shared_up: up, shared_down: down, ..sizes };
    let [gate, up, down] =
        [gate, up, down].map(|Matrix { format, strip_bytes, .. }| ExpertMatrix { offset: 0, format, strip_bytes });
    Experts { gate, up, down, ..shared }
}

/// A layer's operations and those around the layers, with every matrix in `format` that its width lets be.
fn operations(window: Window, format: Format) -> Vec<Op> {
    let Window { count: rows, kind, .. } = window;
    let weights = |inputs: u32, outputs| {
        matrix(
            if (inputs as usize).is_multiple_of(format.block_weights()) { format } else { Format::Q2_0 },
            inputs,
            outputs,
        )
    };
    let residual = Residual { stream_count: STREAMS, ..Residual::default() };
    let project = |inputs, outputs: &[u32], sink| {
        let mut parts = [Part::default(); MAX_PARTS as usize];
        for (part, &outputs) in parts.iter_mut().zip(outputs) {
            *part = Part { weights: weights(inputs, outputs), sink, ..Part::default() };
        }
        Project { kind, rows, parts, part_count: outputs.len() as u32, residual, ..Default::default() }.into()
    };
    let attention = |cache| {
        let indexer = Indexer { heads: 4, budget_blocks: 512, ..Default::default() };
        let sizes = Attention { heads: 24, kv_heads: 2, head_width: 256, gated: 1, ..Default::default() };
        Attention { window, indexer, cache, output: dangling_mut(), ..sizes }.into()
    };
    let [down, inject, up] = [(STREAMS * WIDTH, RANK), (STREAMS * WIDTH, STREAMS), (RANK, STREAMS * WIDTH)]
        .map(|(inputs, outputs)| matrix(Format::F16, inputs, outputs));
    let head_rows = rows.min(MAX_GENERATED_ROWS);
    vec![
        Embed { window, table: weights(WIDTH, VOCABULARY), stream_count: STREAMS, ..Default::default() }.into(),
        Ple { window, width: WIDTH, dilation: 3, ..Default::default() }.into(),
        Mix { kind, rows, down, inject, up, ..Default::default() }.into(),
        project(WIDTH, &[10_240, 6144, 48, 48], Sink::Activations),
        Gdn { window, key_heads: 16, value_heads: 48, ..Default::default() }.into(),
        project(WIDTH, &[12_288, 512, 512, 512, 128], Sink::Activations),
        attention(CacheFormat::F16),
        attention(CacheFormat::Int8),
        project(6144, &[WIDTH], Sink::Residual),
        project(WIDTH, &[512, 1], Sink::Floats),
        experts(window, weights(WIDTH, HIDDEN), weights(WIDTH, HIDDEN), weights(HIDDEN, WIDTH)).into(),
        project(WIDTH, &[VOCABULARY], Sink::Floats),
        Sample { rows: head_rows, width: VOCABULARY, vocabulary: VOCABULARY, ..Default::default() }.into(),
    ]
}

fn windows() -> impl Iterator<Item = Window> {
    let generated = [1, 2, 3, 4, 5, 8, 9, 16, 32, 64, 128, 256].map(|count| (RowKind::Generated, count));
    let prompts = [1, 8, 64, 128, 256, 1000, 4096, 16_384].map(|count| (RowKind::Prompt, count));
    let sizes = generated.into_iter().chain(prompts);
    sizes.flat_map(|(kind, count)| [count, 262_144].map(|depth| Window { count, kind, depth, ..Window::default() }))
}

fn assert_fits(op: Op) {
    op.check().unwrap();
    for (architecture, kilobytes, sizes) in TARGETS {
        for multiprocessors in sizes {
            let bytes = op.shared_bytes(architecture, multiprocessors);
            assert!((1..=kilobytes << 10).contains(&bytes), "sm_{architecture} lacks {bytes} bytes for {op:#?}");
        }
    }
}

#[test]
#[cfg_attr(not(has_cuda), ignore = "needs a build with nvcc")]
fn every_launch_fits_every_card() {
    windows().flat_map(|window| Format::ALL.map(|format| operations(window, format))).flatten().for_each(assert_fits);
}

#[test]
#[cfg_attr(not(has_cuda), ignore = "needs a build with nvcc")]
fn experts_fit_whatever_formats_they_mix() {
    for window in windows() {
        let mixed = |gate, up, width| {
            experts(window, matrix(gate, width, HIDDEN), matrix(up, width, HIDDEN), matrix(Format::Q2_0, HIDDEN, width))
        };
        for gate in Format::ALL {
            Format::ALL.into_iter().for_each(|up| assert_fits(mixed(gate, up, WIDTH).into()));
        }
        // On Turing this leaves room for only one copy of the codebook.
        let (wide, shared_gate) = (mixed(Format::IQ1_M, Format::IQ1_S, 10_240), matrix(Format::Q8_0, 10_240, HIDDEN));
        assert_fits(Experts { shared_gate, ..wide }.into());
    }
}
