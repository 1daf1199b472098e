//! Projections against decode-then-multiply in f64.

use half::f16;
use strata_kernels::Format;
use strata_kernels::ops::{Part, Project, Residual, RowKind, Sink};

use crate::kit::{Rig, assert_close, assert_same};
use crate::weights::{Weights, difference, formats, gated};

const KINDS: [RowKind; 2] = [RowKind::Generated, RowKind::Prompt];
/// Most GPUs multiply a prompt's rows in f16 for floats, and in 8 bits for the other sinks.
const WAYS: [(RowKind, Sink); 3] =
    [(RowKind::Generated, Sink::Floats), (RowKind::Prompt, Sink::Floats), (RowKind::Prompt, Sink::Residual)];

/// Values that 8-bit blocks hold exactly, which leaves a tolerance no room to hide a misread weight.
fn exact_input(rig: &Rig, rows: usize, width: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(rig.seed());
    let mut input = vec![0.0; rows * width];
    for block in input.chunks_mut(width).flat_map(|row| row.chunks_mut(64)) {
        let scale = 0.5_f32.powi(random.i32(5..8));
        block.fill_with(|| scale * f32::from(random.i8(-127..)));
        block.chunks_mut(32).for_each(|half| half[random.usize(..half.len())] = scale * 127.0);
    }
    input
}

fn operation(rig: &Rig, kind: RowKind, input: &[f32], parts: &[Part]) -> Project {
    let rows = input.len() as u32 / parts[0].weights.inputs;
    let mut op =
        Project { kind, rows, input: rig.activations(input), part_count: parts.len() as u32, ..Default::default() };
    op.parts[..parts.len()].copy_from_slice(parts);
    op
}

/// The product, stored as floats or added to a residual of zeros.
fn floats(rig: &Rig, (kind, sink): (RowKind, Sink), weights: &Weights, input: &[f32]) -> Vec<f32> {
    let count = input.len() / weights.inputs * weights.outputs;
    let output = if sink == Sink::Floats { rig.poisoned::<f32>(count) } else { rig.zeroed(count) };
    let part = Part { weights: weights.upload(rig), sink, output: output.cast() };
    let residual = Residual { streams: output, stream_count: 1, ..Default::default() };
    rig.run(&[Project { residual, ..operation(rig, kind, input, &[part]) }.into()]);
    rig.read(output, count)
}

fn every_format_matches_the_reference(rig: &Rig) {
    for format in formats() {
        for (inputs, outputs, rows) in
            [(2560, 72, 11), (6144, 20, 3), (640, 37, 8), (320, 48, 1), (96, 3, 2), (96, 8, 2)]
        {
            if inputs % format.block_weights() != 0 {
                continue;
            }
            let weights = Weights::random(rig, format, inputs, outputs);
            let input = exact_input(rig, rows, inputs);
            let expected = weights.multiply(&input);
            // A residual's width is a multiple of eight.
            for way in WAYS.into_iter().filter(|way| way.1 != Sink::Residual || outputs % 8 == 0) {
                let what = format!("{format} {inputs} x {outputs}, {rows} rows, {way:?}");
                assert_close(&floats(rig, way, &weights, &input), &expected, 1e-3, &what);
            }
        }
    }
}

fn tall_and_wide_matrices_match_the_reference(rig: &Rig) {
    for (format, inputs, outputs) in [
        (Format::Q5_K, 512, 70_000),
        (Format::Q4_K, 14_336, 48),
        (Format::BF16, 12_288, 40),
        (Format::Q6_K, 2560, 4200),
    ] {
        let weights = Weights::random(rig, format, inputs, outputs);
        let input = exact_input(rig, 8, inputs);
        let expected = weights.multiply(&input);
        for way in WAYS {
            assert_close(&floats(rig, way, &weights, &input), &expected, 1e-3, &format!("{format} {inputs} {way:?}"));
        }
    }
}

fn parts_mix_formats_and_sinks(rig: &Rig) {
    let (rows, width) = (13, 512);
    let shapes = [(Format::Q3_K, 200), (Format::BF16, 6), (Format::IQ4_XS, 96), (Format::F32, 1), (Format::Q2_0, 72)];
    let sinks = [Sink::Activations, Sink::Activations, Sink::Floats, Sink::Floats, Sink::Residual];
    let weights = shapes.map(|(format, outputs)| Weights::random(rig, format, width, outputs));
    let input = exact_input(rig, rows, width);
    for (kind, stream_count) in KINDS.into_iter().flat_map(|kind| [(kind, 4), (kind, 1)]) {
        let part = |(weights, sink): (&Weights, Sink)| Part {
            weights: weights.upload(rig),
            sink,
            output: rig.poisoned::<f32>(rows * weights.outputs).cast(),
        };
        let parts: Vec<_> = weights.iter().zip(sinks).map(part).collect();
        let before = rig.random(rows * stream_count * 72, 1.0);
        let gates = if stream_count == 1 { vec![1.0; rows] } else { rig.random(rows * stream_count, 1.0) };
        let residual = Residual {
            streams: rig.upload(&before),
            gates: if stream_count == 1 { std::ptr::null() } else { rig.upload(&gates) },
            stream_count: stream_count as u32,
            ..Default::default()
        };
        rig.run(&[Project { residual, ..operation(rig, kind, &input, &parts) }.into()]);
        for (part, weights) in parts.iter().zip(&weights) {
            let product = weights.multiply(&input);
            let (actual, expected) = match part.sink {
                Sink::Activations => (rig.read_activations(part.output.cast(), product.len()), product),
                Sink::Floats => (rig.read(part.output.cast(), product.len()), product),
                Sink::Residual => {
                    (difference(&rig.read(residual.streams, before.len()), &before), gated(&product, &gates, 72))
                }
            };
            assert_close(&actual, &expected, 1e-3, &format!("{} to {:?}, {kind:?}", weights.format, part.sink));
        }
    }
}

fn a_row_does_not_depend_on_its_companions(rig: &Rig) {
    for (format, inputs, outputs) in [(Format::Q4_K, 2560, 40), (Format::BF16, 640, 152)] {
        let weights = Weights::random(rig, format, inputs, outputs);
        let input = rig.random(300 * inputs, 1.0);
        for way in WAYS {
            let whole = floats(rig, way, &weights, &input);
            for (first, rows) in [(0, 1), (5, 2), (9, 7), (100, 8), (3, 64), (170, 130)] {
                let part = floats(rig, way, &weights, &input[first * inputs..][..rows * inputs]);
                assert_same(&part, &whole[first * outputs..][..rows * outputs], &format!("{format}, {rows} {way:?}"));
            }
        }
    }
}

/// The shapes make a GPU's blocks take several passes, or one, or several segments of a strip at once.
fn wide_windows_give_the_bits_of_narrow_ones(rig: &Rig) {
    use Format::*;
    let scale = rig.device.gpu().map_or(1, |gpu| gpu.multiprocessors as usize);
    for (formats, inputs, outputs) in [
        (&[Q3_K, Q4_K, F16, Q2_0][..], 2560, 30),
        (&[IQ4_XS, Q8_0], 6144, 10),
        (&[Q5_K, Q6_K, IQ3_S], 768, 130),
        (&[Q2_0, Q8_0, F16], 320, 17),
    ] {
        let outputs = outputs * scale + 1;
        let matrices: Vec<_> =
            formats.iter().map(|&format| Weights::random(rig, format, inputs, outputs).upload(rig)).collect();
        let products = |input: &[f32]| {
            let count = input.len() / inputs * outputs;
            let part = |&weights| Part { weights, sink: Sink::Floats, output: rig.poisoned::<f32>(count).cast() };
            let parts: Vec<_> = matrices.iter().map(part).collect();
            rig.run(&[operation(rig, RowKind::Generated, input, &parts).into()]);
            parts.iter().map(|part| rig.read(part.output.cast::<f32>(), count)).collect::<Vec<_>>()
        };
        let input = rig.random(256 * inputs, 1.0);
        let narrow: Vec<_> = input.chunks(7 * inputs).map(products).collect();
        for rows in [9, 16, 35, 64, 128, 256] {
            for (part, wide) in products(&input[..rows * inputs]).iter().enumerate() {
                let narrow: Vec<_> = narrow.iter().flat_map(|parts| parts[part].clone()).collect();
                assert_same(wide, &narrow[..rows * outputs], &format!("{}, {rows} rows", formats[part]));
            }
        }
    }
}

/// A GPU cuts a prompt's product into taller tasks only if they still fill it, and each height has its own kernel.
fn tasks_of_every_height_give_the_same_bits(rig: &Rig) {
    let (inputs, outputs) = (256, 128 * rig.device.gpu().map_or(1, |gpu| gpu.multiprocessors as usize));
    let formats = [Format::Q3_K, Format::Q4_K, Format::Q8_0, Format::IQ3_S, Format::F32];
    for (format, &way) in formats.into_iter().flat_map(|format| WAYS[1..].iter().map(move |way| (format, way))) {
        let weights = Weights::random(rig, format, inputs, outputs);
        let input = exact_input(rig, 500, inputs);
        let (whole, what) = (floats(rig, way, &weights, &input), format!("{format}, {way:?}"));
        assert_close(&whole[499 * outputs..], &weights.multiply(&input[499 * inputs..]), 1e-3, &what);
        for first in [250, 380, 450] {
            let part = floats(rig, way, &weights, &input[first * inputs..]);
            assert_same(&part, &whole[first * outputs..], &format!("{what} from row {first}"));
        }
    }
}

/// An identity matrix shows every code, times its block's scale, in the place that the interleaving gave it.
fn fused_quantising_equals_the_plain_steps(rig: &Rig) {
    for width in [2560, 6144, 10_240] {
        let row_bytes = Format::Q8_0.row_bytes(width);
        let mut blocks = vec![0; width * row_bytes];
        for (index, row) in blocks.chunks_mut(row_bytes).enumerate() {
            let block = &mut row[index / 32 * 34..];
            block[..2].copy_from_slice(&f16::ONE.to_le_bytes());
            block[2 + index % 32] = 1;
        }
        let identity = Weights { format: Format::Q8_0, inputs: width, outputs: width, blocks }.upload(rig);
        for rows in 1..=8 {
            let mut input = rig.random(rows * width, 3.0);
            input.chunks_mut(32).step_by(7).for_each(|block| block.fill(0.0));
            let quantise = |block: &[f32]| {
                let largest = block.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
                let factor = if largest == 0.0 { 0.0 } else { 127.0 / largest };
                let code = |value: f32| (value * factor).round_ties_even() as i8;
                block.iter().map(|&value| f32::from(code(value)) * (largest / 127.0)).collect::<Vec<_>>()
            };
            let expected: Vec<_> = input.chunks(32).flat_map(quantise).collect();
            // Logits may have more precise inputs, so the product is added to zeros.
            let residual = Residual { streams: rig.zeroed(input.len()), stream_count: 1, ..Default::default() };
            let part = Part { weights: identity, sink: Sink::Residual, ..Default::default() };
            rig.run(&[Project { residual, ..operation(rig, RowKind::Generated, &input, &[part]) }.into()]);
            assert_same(&rig.read(residual.streams, input.len()), &expected, &format!("{rows} rows of {width}"));
        }
    }
}

#[test]
fn the_cpu_gives_logits_inputs_of_15_bits() {
    let rig = Rig::cpu();
    for format in formats().filter(|format| format.has_half_blocks()) {
        let (weights, input) = (Weights::random(&rig, format, 320, 40), rig.random(50 * 320, 1.0));
        let logits = floats(&rig, WAYS[0], &weights, &input);
        assert_close(&logits, &weights.multiply(&input), 4e-5, format.name());
    }
}

crate::on_both_devices!(
    every_format_matches_the_reference,
    tall_and_wide_matrices_match_the_reference,
    parts_mix_formats_and_sinks,
    a_row_does_not_depend_on_its_companions,
    tasks_of_every_height_give_the_same_bits,
    wide_windows_give_the_bits_of_narrow_ones,
    fused_quantising_equals_the_plain_steps,
);
