//! Refined logits against the product in f64, and what a sketch and its refinement find together.

use strata_kernels::Format;
use strata_kernels::ops::Refine;

use crate::kit::{Rig, assert_close};
use crate::weights::Weights;

crate::on_both_devices!(each_groups_best_strip_becomes_exact, a_refined_sketch_finds_the_best_output);

fn refine(rig: &Rig, weights: &Weights, input: &[f32], estimates: &[f32], groups: u32) -> Vec<f32> {
    let (logits, rows) = (rig.upload(estimates), (input.len() / weights.inputs) as u32);
    rig.run(&[Refine { input: rig.activations(input), weights: weights.upload(rig), logits, rows, groups }.into()]);
    rig.read(logits, estimates.len())
}

/// Values that neither f16 nor 8-bit blocks round, since each block of them holds the largest code.
fn whole_codes(rig: &Rig, count: usize) -> Vec<f32> {
    let code =
        |(at, value): (usize, f32)| if at % 32 == 0 { 127.0 } else { (40.0 * value).round().clamp(-127.0, 127.0) };
    rig.random(count, 1.0).into_iter().enumerate().map(code).map(|code| code / 64.0).collect()
}

fn best<T: PartialOrd>(values: &[T], places: impl Iterator<Item = usize>) -> usize {
    places.reduce(|best, place| if values[place] > values[best] { place } else { best }).unwrap()
}

fn each_groups_best_strip_becomes_exact(rig: &Rig) {
    for (format, inputs, outputs, groups) in
        [(Format::Q5_K, 2560, 200, 13), (Format::F16, 72, 1704, 3), (Format::IQ3_S, 256, 40, 1)]
    {
        let weights = Weights::random(rig, format, inputs, outputs);
        let (input, estimates) = (whole_codes(rig, 2 * inputs), rig.random(2 * outputs, 1.0));
        let (refined, exact) = (refine(rig, &weights, &input, &estimates, groups as u32), weights.multiply(&input));
        let is_chosen = |at: &usize| {
            let (estimates, strip) = (&estimates[at / outputs * outputs..], at % outputs / 16);
            best(estimates, (0..outputs).filter(|output| output / 16 % groups == strip % groups)) / 16 == strip
        };
        let (chosen, others): (Vec<_>, Vec<_>) = (0..2 * outputs).partition(is_chosen);
        assert!(others.iter().all(|&at| refined[at] == f32::NEG_INFINITY), "{format}");
        let (actual, expected): (Vec<_>, Vec<_>) = chosen.iter().map(|&at| (refined[at], exact[at])).unzip();
        assert_close(&actual, &expected, 1e-5, format.name());
    }
}

fn a_refined_sketch_finds_the_best_output(rig: &Rig) {
    let (inputs, outputs, rows) = (128, 4096, 8);
    let values = rig.random(inputs * outputs, 1.0);
    let weights = Weights { format: Format::F32, inputs, outputs, blocks: bytemuck::cast_slice(&values).to_vec() };
    let mut sketch =
        Weights { format: Format::Q2_0, inputs, outputs, blocks: vec![0; Format::Q2_0.row_bytes(values.len())] };
    Format::sketch(&values, &mut sketch.blocks);

    let input = rig.random(rows * inputs, 1.0);
    let (estimates, exact): (Vec<_>, _) =
        (sketch.multiply(&input).iter().map(|&sum| sum as f32).collect(), weights.multiply(&input));
    assert_close(&estimates, &exact, 0.42, "the sketch");
    let refined = refine(rig, &weights, &input, &estimates, 64);
    let row = |row: usize| row * outputs..(row + 1) * outputs;
    let found = |logits: &[f32]| (0..rows).filter(|&at| best(logits, row(at)) == best(&exact, row(at))).count();
    assert!(found(&refined) >= rows - 1 && found(&estimates) < found(&refined));
}
