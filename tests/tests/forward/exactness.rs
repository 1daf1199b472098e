//! The same bytes, however a text is cut, guessed at, batched, copied or parked.

use strata_model::Model;
use strata_runtime::runner::{DeviceChoice, Runner, RunnerOptions, Sampling, Sequence};
use strata_tests::fixture;

use crate::kit::*;

on_each_device!(
    every_cut_of_a_prompt,
    every_cut_of_a_quantised_prompt_with_a_draft_layer,
    every_window_width,
    a_rejection_at_every_depth_and_place_in_a_block,
    any_companions,
    forks_and_parked_copies,
    keys_and_values_in_ram,
);

/// Reads `tokens` with cuts at `ends`, and gives the sequence and its logits.
fn read_cut(runner: &mut Runner, tokens: &[u32], ends: impl Iterator<Item = usize>) -> (Sequence, Vec<f32>) {
    let (mut sequence, mut logits) = (open(runner), Vec::new());
    for end in ends.chain([tokens.len()]) {
        runner.read_logits(&mut sequence, tokens, end, &[], |row| logits.extend(row)).unwrap();
    }
    (sequence, logits)
}

fn check_cuts(mut runner: Runner, length: usize, chunks: &[usize], stop: usize) {
    let width = runner.info().vocabulary;
    let tokens = random_tokens(length, width);
    let (expected, expected_logits) = read_cut(&mut runner, &tokens, [stop].into_iter());
    for &chunk in chunks {
        let (sequence, logits) = read_cut(&mut runner, &tokens, (chunk..length).step_by(chunk));
        assert_same_bits(&format!("chunks of {chunk}"), &logits, &expected_logits, width);
        assert_same_state(&format!("chunks of {chunk}"), &mut runner, &sequence, &expected);
    }
    let mut sequence = open(&mut runner);
    runner.read(&mut sequence, &tokens, length, &[]).unwrap();
    assert_same_state("without logits", &mut runner, &sequence, &expected);
}

fn every_cut_of_a_prompt(device: DeviceChoice) {
    check_cuts(load(QWEN4EXP, device), 1301, &[1, 7, 64, 512], 1229);
}

fn every_cut_of_a_quantised_prompt_with_a_draft_layer(device: DeviceChoice) {
    check_cuts(load(MINI_NEXT, device), 301, &[7, 64], 229);
}

fn every_window_width(device: DeviceChoice) {
    for name in [QWEN4EXP, MINI_NEXT, "conformance/qwen35.gguf"] {
        let mut runner = load(name, device);
        let width = runner.info().vocabulary;
        let tokens = random_tokens(61, width);
        let expected = window_logits(&mut runner, &tokens, 1);
        for rows in 2..=8 {
            let logits = window_logits(&mut runner, &tokens, rows);
            assert_same_bits(&format!("{name} by {rows} rows"), &logits, &expected, width);
        }
    }
}

fn a_rejection_at_every_depth_and_place_in_a_block(device: DeviceChoice) {
    // Both prompts are past their indexer's budget, so a block pooled from rejected rows would be chosen from.
    for (name, length) in [(QWEN4EXP, 50), (MINI_NEXT, 270)] {
        let mut runner = load(name, device);
        let (width, greedy) = (runner.info().vocabulary, Sampling::default());
        let prompt = random_tokens(length, width);
        let mut text = prompt[length - 1..].to_vec();
        text.extend(first_tokens(&speculate(&mut runner, &prompt, &greedy, 0, 170), 170));
        let mut plain = prompted(&mut runner, &prompt);
        let expected = continued_logits(&mut runner, &mut plain, &text, 8);

        let (mut sequence, mut logits, mut at) = (prompted(&mut runner, &prompt), Vec::new(), 0);
        // A round moves on by 37 tokens, so each depth meets each place in a block.
        for kept in (0..4).flat_map(|_| (1..=8).chain([1])) {
            let mut tokens = text[at..at + 8].to_vec();
            tokens[kept..].iter_mut().for_each(|token| *token = (*token + 1) % width as u32);
            let runs = &mut [run(&mut sequence, &tokens, &greedy)];
            let outcome = runner.generate(runs, 7, Some(&mut logits)).unwrap().remove(0);
            assert_eq!(outcome.tokens, text[at + 1..=at + kept], "{name} at {at}");
            let what = format!("{name} at {at}, keeping {kept}");
            assert_same_bits(&what, &logits[..kept * width], &expected[at * width..(at + kept) * width], width);
            at += kept;
        }
    }
}

fn any_companions(device: DeviceChoice) {
    let mut runner = load(MINI_NEXT, device);
    let width = runner.info().vocabulary;
    for (count, longest_run) in [(3, 2), (9, 5), (16, 8), (31, 8)] {
        let texts: Vec<_> = (0..count).map(|index| random_tokens(20 + 3 * index, width)).collect();
        let rows = |index: usize| if longest_run == 8 { 8 } else { 1 + index % longest_run };
        assert_same_alone_and_together(&mut runner, &texts, rows);
    }
}

fn forks_and_parked_copies(device: DeviceChoice) {
    let mut runner = load(QWEN4EXP, device);
    let (width, all_free) = (runner.info().vocabulary, runner.available_bytes());
    let (prompt, answer) = (random_tokens(330, width), random_tokens(12, width));
    let mut whole = prompted(&mut runner, &prompt);
    let expected = continued_logits(&mut runner, &mut whole, &answer, 3);

    // The original goes on with another text, into the page that it had half filled.
    let mut original = open(&mut runner);
    runner.read(&mut original, &prompt, 301, &[]).unwrap();
    let fork = runner.fork(&original).unwrap().unwrap();
    runner.read(&mut original, &random_tokens(340, width), 340, &[]).unwrap();
    let parked = runner.park(&fork).unwrap();
    let (one_copy, sibling) = (runner.parked_bytes(), runner.park(&original).unwrap());
    assert!(runner.parked_bytes() < 2 * one_copy, "the full page is parked once");
    drop((whole, original, fork, sibling));
    assert_eq!((runner.available_bytes(), runner.parked_bytes()), (all_free, one_copy));

    let mut restored = runner.restore(&parked).unwrap().unwrap();
    runner.read(&mut restored, &prompt, prompt.len() - 1, &[]).unwrap();
    let mut logits = continued_logits(&mut runner, &mut restored, &answer[..7], 7);
    let parked = runner.park(&restored).unwrap();
    drop(restored);
    let mut restored = runner.restore(&parked).unwrap().unwrap();
    logits.extend(continued_logits(&mut runner, &mut restored, &answer[7..], 2));
    assert_same_bits("restored twice", &logits, &expected, width);
}

fn keys_and_values_in_ram(device: DeviceChoice) {
    let model = Model::open(fixture(MINI_NEXT)).unwrap();
    let (tokens, width) = (random_tokens(4104, model.vocabulary), model.vocabulary);
    let results = |options: RunnerOptions| {
        let mut runner = load_model(&model, &options);
        let (mut sequence, mut logits) = (open(&mut runner), Vec::new());
        runner.read_logits(&mut sequence, &tokens, 270, &[], |row| logits.extend(row)).unwrap();
        runner.skip(&mut sequence, 3810).unwrap();
        // The first two chunks swap in their pages, across a page's end, and the third is short enough to read in place.
        for end in [4090, 4098, 4099] {
            sequence = runner.fork(&sequence).unwrap().unwrap();
            runner.read_logits(&mut sequence, &tokens, end, &[], |row| logits.extend(row)).unwrap();
        }
        let parked = runner.park(&sequence).unwrap();
        drop(sequence);
        let mut sequence = runner.restore(&parked).unwrap().unwrap();
        logits.extend(continued_logits(&mut runner, &mut sequence, &tokens[4099..], 3));
        (logits, runner.park(&sequence).unwrap(), runner.info().pool_bytes - runner.available_bytes())
    };
    let (expected, state, device_bytes) = results(options(device));
    for options in [
        RunnerOptions { gpu_context: Some(256), ..options(device) },
        RunnerOptions { gpu_context: Some(0), expert_slots: Some(6), ..options(with_own_memory(device)) },
    ] {
        let (logits, far_state, far_device_bytes) = results(options);
        assert_same_bits("in RAM", &logits, &expected, width);
        assert_eq!(far_state.contents().zip(state.contents()).position(|(far, near)| far != near), None);
        assert!(3 * far_device_bytes < device_bytes, "{far_device_bytes} of {device_bytes}");
    }
}
