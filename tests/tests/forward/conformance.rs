//! Logits against those that transformers computed for the same weights.
//!
//! The inputs avoid near-ties among experts and blocks, so every row is held to the bound.

use strata_kernels::{Format, Op};
use strata_model::Model;
use strata_runtime::runner::{DeviceChoice, HyperFormat, Picture, Runner, RunnerOptions};
use strata_tests::{Tolerance, fixture, read_json, read_npy};

use crate::kit::*;

on_each_device!(
    qwen4exp,
    qwen35,
    qwen35moe,
    yarn_comes_on_past_the_native_context,
    a_picture_takes_its_own_positions,
    hyper_connections_are_held_in_8_bits_if_stored_or_asked
);

fn check(mut runner: Runner, input: &str, output: &str) {
    let tokens: Vec<u32> = read_json(&format!("conformance/{input}.tokens.json"));
    let expected = read_npy(&fixture(&format!("conformance/{output}.logits.npy")));
    let width = runner.info().vocabulary;
    Tolerance::F16.check(&format!("{output} by chunks"), &chunk_logits(&mut runner, &tokens, 512), &expected, width);
    Tolerance::F16.check(&format!("{output} by windows"), &window_logits(&mut runner, &tokens, 8), &expected, width);
}

fn qwen4exp(device: DeviceChoice) {
    check(load(QWEN4EXP, device), "qwen4exp", "qwen4exp");
}

fn qwen35(device: DeviceChoice) {
    check(load("conformance/qwen35.gguf", device), "qwen35", "qwen35");
}

fn qwen35moe(device: DeviceChoice) {
    check(load("conformance/qwen35moe.gguf", device), "qwen35moe", "qwen35moe");
}

fn yarn_comes_on_past_the_native_context(device: DeviceChoice) {
    let model = Model::open(fixture(QWEN4EXP)).unwrap();
    let options = RunnerOptions { max_context: Some(2 * model.context_length), ..options(device) };
    check(load_model(&model, &options), "qwen4exp", "qwen4exp-yarn");
}

fn hyper_connections_are_held_in_8_bits_if_stored_or_asked(device: DeviceChoice) {
    let formats = |runner: &Runner| -> Vec<_> {
        let mixes =
            runner.window_ops(1).into_iter().filter_map(|(_, op)| if let Op::Mix(op) = op { Some(op) } else { None });
        mixes.flat_map(|mix| [mix.down.format, mix.up.format]).collect()
    };
    let options = RunnerOptions { hyper: HyperFormat::Int8, ..options(device) };
    let mut runner = load_model(&Model::open(fixture(QWEN4EXP)).unwrap(), &options);
    // One file stores them as BF16, and the other as Q8_0.
    let [stored, rounded, bytes] = [&load(QWEN4EXP, device), &runner, &load(MINI_NEXT, device)].map(formats);
    assert!(!stored.is_empty() && stored.iter().all(|format| format.is_float()), "{stored:?}");
    assert!(rounded.iter().chain(&bytes).all(|&format| format == Format::Q8_0), "{rounded:?}, {bytes:?}");

    let tokens: Vec<u32> = read_json("conformance/qwen4exp.tokens.json");
    let (expected, width) = (read_npy(&fixture("conformance/qwen4exp.logits.npy")), runner.info().vocabulary);
    for logits in [chunk_logits(&mut runner, &tokens, 512), window_logits(&mut runner, &tokens, 8)] {
        Tolerance::INT8.excusing_near_ties().check("8-bit hyper-connections", &logits, &expected, width);
    }
}

fn a_picture_takes_its_own_positions(device: DeviceChoice) {
    let mut runner = load(QWEN4EXP, device);
    let tokens: Vec<u32> = read_json("conformance/vision.tokens.json");
    let placeholder: u32 = runner.model().metadata().require("qwen4exp.ple.image_token_id").unwrap();
    let start = tokens.iter().position(|&token| token == placeholder).unwrap();
    let embeddings = read_npy(&fixture("conformance/vision.rows.npy")).into();
    let pictures = [Picture { start, rows: 7, columns: 10, embeddings }];

    // One cut goes through the picture, and the last tokens are generated rows.
    let (mut sequence, mut logits, prompt) = (open(&mut runner), Vec::new(), tokens.len() - 24);
    for end in [start + 33, prompt] {
        runner.read_logits(&mut sequence, &tokens, end, &pictures, |row| logits.extend(row)).unwrap();
    }
    logits.extend(continued_logits(&mut runner, &mut sequence, &tokens[prompt..], 5));
    let expected = read_npy(&fixture("conformance/vision.logits.npy"));
    Tolerance::F16.check("a picture", &logits, &expected, runner.info().vocabulary);
}

#[test]
#[should_panic(expected = "worst 0.0100")]
fn one_row_that_is_off_by_a_hundredth_fails() {
    let expected = read_npy(&fixture("conformance/qwen4exp.logits.npy"));
    let (mut actual, width) = (expected.clone(), Model::open(fixture(QWEN4EXP)).unwrap().vocabulary);
    actual[16 * width..][..width].iter_mut().for_each(|logit| *logit *= 1.01001);
    Tolerance::F16.check("one row", &actual, &expected, width);
}
