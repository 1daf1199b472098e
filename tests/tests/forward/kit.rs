//! Short ways to load a model and put text through it.

use std::path::Path;

use strata_model::Model;
use strata_runtime::runner::{DeviceChoice, Outcome, Run, Runner, RunnerOptions, Sampling, Sequence};
use strata_tests::fixture;
pub use strata_tests::{Case, Cases, MINI_NEXT, MINI_NEXT_DRAFT, QWEN4EXP, on_each_device};

/// Options that leave room for other tests on the same device.
pub fn options(device: DeviceChoice) -> RunnerOptions {
    RunnerOptions { threads: 2, max_chunk: Some(512), ..strata_tests::options_for!(device) }
}

/// The device, or for the CPU one that can have an expert cache.
pub fn with_own_memory(device: DeviceChoice) -> DeviceChoice {
    if device == DeviceChoice::Cpu { DeviceChoice::LimitedCpu(2 << 30) } else { device }
}

pub fn load_model(model: &Model, options: &RunnerOptions) -> Runner {
    Runner::new(model, options).unwrap()
}

pub fn load_path(path: &Path, device: DeviceChoice) -> Runner {
    load_model(&Model::open(path).unwrap(), &options(device))
}

pub fn load(name: &str, device: DeviceChoice) -> Runner {
    load_path(&fixture(name), device)
}

pub fn open(runner: &mut Runner) -> Sequence {
    runner.open().unwrap().expect("no memory for a sequence")
}

pub fn random_tokens(count: usize, vocabulary: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    (0..count).map(|_| random.u32(..vocabulary as u32)).collect()
}

pub fn run<'a>(sequence: &'a mut Sequence, tokens: &'a [u32], sampling: &'a Sampling) -> Run<'a> {
    Run { sequence, tokens, sampling, masks: &[], keep_all: false }
}

/// A sequence that has read all of a prompt but its last token.
pub fn prompted(runner: &mut Runner, prompt: &[u32]) -> Sequence {
    let mut sequence = open(runner);
    runner.read(&mut sequence, prompt, prompt.len() - 1, &[]).unwrap();
    sequence
}

/// The logits of `tokens`, read as a prompt in chunks.
pub fn chunk_logits(runner: &mut Runner, tokens: &[u32], chunk: usize) -> Vec<f32> {
    let (mut sequence, mut logits) = (open(runner), Vec::new());
    while sequence.len() < tokens.len() {
        let end = tokens.len().min(sequence.len() + chunk);
        runner.read_logits(&mut sequence, tokens, end, &[], |row| logits.extend(row)).unwrap();
    }
    logits
}

/// The logits of `tokens`, read after what `sequence` holds as generated windows.
pub fn continued_logits(runner: &mut Runner, sequence: &mut Sequence, tokens: &[u32], rows: usize) -> Vec<f32> {
    let (mut all, mut logits, greedy) = (Vec::new(), Vec::new(), Sampling::default());
    for tokens in tokens.chunks(rows) {
        runner.generate(&mut [Run { keep_all: true, ..run(sequence, tokens, &greedy) }], 0, Some(&mut logits)).unwrap();
        all.extend(&logits);
    }
    all
}

pub fn window_logits(runner: &mut Runner, tokens: &[u32], rows: usize) -> Vec<f32> {
    let mut sequence = open(runner);
    continued_logits(runner, &mut sequence, tokens, rows)
}

/// The windows that generate at least `count` tokens, each verifying the `depth` drafts of the one before.
pub fn speculate(runner: &mut Runner, prompt: &[u32], sampling: &Sampling, depth: usize, count: usize) -> Vec<Outcome> {
    let (mut sequence, mut outcomes) = (prompted(runner, prompt), Vec::new());
    let mut tokens = prompt[prompt.len() - 1..].to_vec();
    while sequence.len() + 1 < prompt.len() + count {
        let outcome = runner.generate(&mut [run(&mut sequence, &tokens, sampling)], depth, None).unwrap().remove(0);
        tokens = outcome.tokens.last().into_iter().chain(&outcome.drafts).copied().collect();
        outcomes.push(outcome);
    }
    outcomes
}

pub fn first_tokens(outcomes: &[Outcome], count: usize) -> Vec<u32> {
    outcomes.iter().flat_map(|outcome| outcome.tokens.clone()).take(count).collect()
}

#[track_caller]
pub fn assert_refused(path: &Path, words: &str) {
    let message = Model::open(path).unwrap_err().to_string();
    assert!(message.contains(words) && !message.contains('\n'), "{message}");
}

#[track_caller]
pub fn assert_same_bits(what: &str, actual: &[f32], expected: &[f32], width: usize) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    if let Some(at) = actual.iter().zip(expected).position(|(a, b)| a.to_bits() != b.to_bits()) {
        panic!("{what}: row {} has {} in place of {}", at / width, actual[at], expected[at]);
    }
}

#[track_caller]
pub fn assert_same_state(what: &str, runner: &mut Runner, actual: &Sequence, expected: &Sequence) {
    let (actual, expected) = (runner.park(actual).unwrap(), runner.park(expected).unwrap());
    assert_eq!(actual.len(), expected.len(), "{what}");
    for (part, (actual, expected)) in actual.contents().zip(expected.contents()).enumerate() {
        let difference = actual.iter().zip(expected).position(|(a, b)| a != b);
        assert_eq!(difference, None, "{what}: part {part} of the sequence differs at this byte");
    }
}

/// Each text is a prompt, and then gives two windows so many rows as `rows` says for its index.
pub fn assert_same_alone_and_together(runner: &mut Runner, texts: &[Vec<u32>], rows: impl Fn(usize) -> usize) {
    let (count, width, greedy) = (texts.len(), runner.info().vocabulary, Sampling::default());
    let mut together: Vec<_> = texts.iter().map(|text| prompted(runner, text)).collect();
    let mut alone: Vec<_> = together.iter().map(|sequence| runner.fork(sequence).unwrap().unwrap()).collect();
    for step in 0..2 {
        let tokens = |index: usize| &texts[index][8 * step..][..rows(index)];
        let (mut logits, mut expected, mut expected_outcomes) = (Vec::new(), Vec::new(), Vec::new());
        for (index, sequence) in alone.iter_mut().enumerate() {
            let runs = &mut [run(sequence, tokens(index), &greedy)];
            expected_outcomes.extend(runner.generate(runs, 2, Some(&mut logits)).unwrap());
            expected.extend(&logits);
        }
        let mut runs: Vec<Run> =
            together.iter_mut().enumerate().map(|(index, sequence)| run(sequence, tokens(index), &greedy)).collect();
        let outcomes = runner.generate(&mut runs, 2, Some(&mut logits)).unwrap();
        assert_same_bits(&format!("{count} sequences"), &logits, &expected, width);
        assert_eq!(outcomes, expected_outcomes, "{count} sequences");
    }
}
