//! The same bytes however the layers are split among devices.
//!
//! One device is named several times. A GPU then has a CUDA context for each part.

use std::path::Path;

use strata_model::{Model, Pixels};
use strata_runtime::runner::{
    DeviceChoice, Misses, Outcome, Picture, Run, Runner, RunnerError, RunnerOptions, Sampling, Sequence,
};
use strata_tests::{Checkpoint, fixture, seeing_mini_next};

use crate::kit::*;

on_each_device!(
    every_architecture_in_two_three_and_four_parts,
    the_ngram_layer_on_any_part,
    each_part_with_an_expert_cache,
    one_device_and_any_split_share_an_expert_profile,
    a_part_with_little_memory_in_any_place,
    wide_windows_whole_and_in_halves,
    a_picture_across_chunks,
    keys_and_values_in_ram,
    a_pack_in_two_parts,
);

/// Chunks are short, so that a prompt makes a pipeline of several.
fn alone(device: DeviceChoice) -> RunnerOptions {
    RunnerOptions { max_chunk: Some(48), max_context: Some(1024), multiprocessors: None, ..options(device) }
}

/// With so many layers on each part.
fn split(device: DeviceChoice, layers: &[usize]) -> RunnerOptions {
    RunnerOptions { layers_each: layers.to_vec(), ..alone(strata_tests::split_of!(device, layers.len())) }
}

fn mini_next() -> Model {
    Model::open(fixture(MINI_NEXT)).unwrap()
}

fn parked_bytes(runner: &mut Runner, sequence: &Sequence) -> Vec<u8> {
    runner.park(sequence).unwrap().contents().collect::<Vec<_>>().concat()
}

/// What a model makes of a prompt of so many tokens.
struct Results {
    logits: Vec<f32>,
    /// After the prompt, and after some generated rows.
    states: [Vec<u8>; 2],
    drafted: Vec<Outcome>,
}

impl Results {
    fn of(model: &Model, options: &RunnerOptions, length: usize) -> Self {
        let (runner, tokens) = (&mut load_model(model, options), random_tokens(length + 9, model.vocabulary));
        let (mut sequence, mut logits) = (open(runner), Vec::new());
        runner.read(&mut sequence, &tokens, length - 5, &[]).unwrap();
        let mut fork = runner.fork(&sequence).unwrap().unwrap();
        runner.read_logits(&mut fork, &tokens, length, &[], |row| logits.extend(row)).unwrap();
        let (after_prompt, parked) = (parked_bytes(runner, &fork), runner.park(&fork).unwrap());
        drop((sequence, fork));
        let mut sequence = runner.restore(&parked).unwrap().unwrap();
        logits.extend(continued_logits(runner, &mut sequence, &tokens[length..], 4));
        let states = [after_prompt, parked_bytes(runner, &sequence)];
        drop(sequence);
        let sampling = Sampling { temperature: 1.0, frequency_penalty: 0.5, seed: 7, ..Sampling::default() };
        Self { logits, states, drafted: speculate(runner, &tokens[..5], &sampling, 3, 8) }
    }

    #[track_caller]
    fn assert_same(&self, expected: &Self, what: &str) {
        assert_same_bits(what, &self.logits, &expected.logits, self.logits.len() / 14);
        assert!(self.states == expected.states, "{what}: the states differ");
        assert_eq!(self.drafted, expected.drafted, "{what}");
    }
}

fn every_architecture_in_two_three_and_four_parts(device: DeviceChoice) {
    for name in [MINI_NEXT, QWEN4EXP, "conformance/qwen35.gguf", "conformance/qwen35moe.gguf"] {
        let model = Model::open(fixture(name)).unwrap();
        let expected = Results::of(&model, &alone(device), 270);
        for parts in 2..=4 {
            let options = alone(strata_tests::split_of!(device, parts));
            Results::of(&model, &options, 270).assert_same(&expected, &format!("{name} in {parts} parts"));
        }
    }
}

/// Mini-next with its n-gram embedding moved to another layer.
fn with_ngrams_in(layer: usize, folder: &Path) -> Model {
    let mut file = Checkpoint::read(&fixture(MINI_NEXT));
    let moved = |(name, weights): (String, _)| (name.replace("blk.1.ple_", &format!("blk.{layer}.ple_")), weights);
    file.tensors = file.tensors.into_iter().map(moved).collect();
    file.metadata.set("qwen4exp.ple.layers", vec![layer as u32]);
    let path = folder.join(format!("{layer}.gguf"));
    file.write(&path);
    Model::open(path).unwrap().with_draft(fixture(MINI_NEXT_DRAFT)).unwrap()
}

fn the_ngram_layer_on_any_part(device: DeviceChoice) {
    let folder = tempfile::tempdir().unwrap();
    for layer in 0..4 {
        let model = with_ngrams_in(layer, folder.path());
        assert!(model.layers[layer].ple.is_some());
        let expected = Results::of(&model, &alone(device), 70);
        for layers in [&[2, 2][..], &[1, 2, 1], &[1, 1, 1, 1]] {
            let what = format!("n-grams in layer {layer} of {layers:?}");
            Results::of(&model, &split(device, layers), 70).assert_same(&expected, &what);
        }
    }
}

fn each_part_with_an_expert_cache(device: DeviceChoice) {
    let (model, device) = (mini_next(), with_own_memory(device));
    let cached = |options| RunnerOptions { expert_slots: Some(6), max_chunk: Some(300), ..options };
    let expected = Results::of(&model, &cached(alone(device)), 420);
    for (layers, pinned_memory) in [(&[1, 3][..], None), (&[2, 1, 1], Some(0))] {
        let options = RunnerOptions { pinned_memory, ..cached(split(device, layers)) };
        Results::of(&model, &options, 420).assert_same(&expected, &format!("{layers:?}"));
    }
}

fn one_device_and_any_split_share_an_expert_profile(device: DeviceChoice) {
    let (model, folder, device) = (mini_next(), tempfile::tempdir().unwrap(), with_own_memory(device));
    let expert_profile = Some(folder.path().join("profile"));
    let misses = [split(device, &[2, 2]), alone(device), split(device, &[1, 2, 1])].map(|options| {
        let (expert_slots, expert_profile) = (Some(16), expert_profile.clone());
        let options = RunnerOptions { expert_slots, expert_profile, misses: Misses::Fetch, ..options };
        let mut runner = load_model(&model, &options);
        window_logits(&mut runner, &[5, 6, 7], 1);
        runner.expert_counts().unwrap().fetched
    });
    assert!(misses[0] > 0 && misses[1..] == [0, 0], "{misses:?}");
}

/// That part takes shorter chunks than the others, and may be the one with the head and the draft layer.
fn a_part_with_little_memory_in_any_place(device: DeviceChoice) {
    let (model, device) = (mini_next(), with_own_memory(device));
    let cached = |options| RunnerOptions { expert_slots: Some(6), max_chunk: Some(512), ..options };
    let expected = Results::of(&model, &cached(alone(device)), 700);
    for place in 0..3 {
        let with = |bytes: usize| {
            let vram_each = (0..3).map(|part| if part == place { bytes } else { 2 << 30 }).collect();
            RunnerOptions { vram_each, ..cached(split(device, &[1, 1, 2])) }
        };
        let Err(RunnerError::OnDevice { device, cause }) = Runner::new(&model, &with(0)) else { panic!("no refusal") };
        assert!(device.contains(["layer 0", "layer 1", "layers 2 to 3"][place]), "{device}");
        let RunnerError::TooLittleMemory { needed, .. } = *cause else { panic!("{cause}") };
        Results::of(&model, &with(needed + (24 << 20)), 700).assert_same(&expected, &format!("part {place} is small"));
    }
}

fn wide_windows_whole_and_in_halves(device: DeviceChoice) {
    let model = mini_next();
    let sampling = Sampling { top_logprobs: Some(2), presence_penalty: 1.0, ..Sampling::default() };
    let even_tokens = vec![0x5555_5555; model.vocabulary.div_ceil(32)];
    let windows = |options: RunnerOptions| {
        let runner = &mut load_model(&model, &options);
        let texts: Vec<_> = (0..7).map(|index| random_tokens(20 + index, model.vocabulary)).collect();
        let mut sequences: Vec<_> = texts.iter().map(|text| prompted(runner, text)).collect();
        // A shape's first windows are halved and whole by turns.
        let window = |(step, depth): (usize, usize)| {
            let (masks, mut logits) = ([Some(&even_tokens[..])], Vec::new());
            let runs = sequences.iter_mut().zip(&texts).enumerate().map(|(index, (sequence, text))| Run {
                masks: &masks[..index % 2],
                keep_all: index % 3 == 0,
                ..run(sequence, &text[step..][..1 + index % 5], &sampling)
            });
            let outcomes = runner.generate(&mut runs.collect::<Vec<_>>(), depth, Some(&mut logits)).unwrap();
            (outcomes, logits.into_iter().map(f32::to_bits).collect::<Vec<_>>())
        };
        [2, 2, 0, 0, 2].into_iter().enumerate().map(window).collect::<Vec<_>>()
    };
    let expected = windows(alone(device));
    assert_eq!([0, 3].map(|run| expected[0].0[run].drafts.len()), [2, 0], "drafts follow only right guesses");
    for layers in [&[3, 1][..], &[1, 1, 1, 1]] {
        for (step, (actual, expected)) in windows(split(device, layers)).iter().zip(&expected).enumerate() {
            assert_eq!(actual.0, expected.0, "{layers:?}, window {step}");
            assert!(actual.1 == expected.1, "{layers:?}, window {step}: the logits differ");
        }
    }
}

fn a_picture_across_chunks(device: DeviceChoice) {
    let folder = tempfile::tempdir().unwrap();
    let (model, file) = (seeing_mini_next(folder.path()), std::fs::read(fixture("conformance/vision.png")).unwrap());
    let (pixels, tokens) = (Pixels::decode(&file, Pixels::MOST).unwrap(), random_tokens(124, model.vocabulary));
    let results = |options: RunnerOptions| {
        let runner = &mut load_model(&model, &options);
        let (embeddings, mut sequence) = (runner.encode(&pixels).unwrap(), open(runner));
        let picture = Picture { start: 9, rows: pixels.rows(), columns: pixels.columns(), embeddings };
        runner.read(&mut sequence, &tokens, 120, &[picture]).unwrap();
        continued_logits(runner, &mut sequence, &tokens[120..], 4)
    };
    assert_same_bits("split", &results(split(device, &[1, 2, 1])), &results(alone(device)), model.vocabulary);
}

fn keys_and_values_in_ram(device: DeviceChoice) {
    let model = Model::open(fixture(QWEN4EXP)).unwrap();
    let far = RunnerOptions { gpu_context: Some(256), ..split(device, &[3, 3]) };
    Results::of(&model, &far, 600).assert_same(&Results::of(&model, &alone(device), 600), "in RAM");
}

fn a_pack_in_two_parts(device: DeviceChoice) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pack.gguf");
    mini_next().write_pack(&path, &|_, _| {}).unwrap();
    let pack = Model::open(path).unwrap().with_draft(fixture(MINI_NEXT_DRAFT)).unwrap();
    Results::of(&pack, &split(device, &[2, 2]), 70)
        .assert_same(&Results::of(&mini_next(), &alone(device), 70), "packed");
}

#[test]
fn the_larger_device_takes_more_layers_and_the_plan_says_so() {
    let (model, ample) = (Model::open(fixture(QWEN4EXP)).unwrap(), DeviceChoice::LimitedCpu(2 << 30));
    let refusal = Runner::new(&model, &RunnerOptions { vram_each: vec![0, 2 << 30], ..split(ample, &[1, 5]) });
    let Err(RunnerError::OnDevice { cause, .. }) = refusal else { panic!("no refusal") };
    let RunnerError::TooLittleMemory { needed, .. } = *cause else { panic!("{cause}") };
    let plan = |vram_each| {
        let options = RunnerOptions { vram_each, ..alone(strata_tests::split_of!(ample, 2)) };
        load_model(&model, &options).info().to_string()
    };
    let (equal, unequal) = (plan(Vec::new()), plan(vec![needed, 2 << 30]));
    assert!(equal.contains("layers 0 to 2") && equal.contains("layers 3 to 5"), "{equal}");
    assert!(unequal.contains("layer 0\n") && unequal.contains("layers 1 to 5"), "{unequal}");
}

#[test]
fn ram_holds_each_expert_once_within_one_limit() {
    let (model, device) = (mini_next(), with_own_memory(DeviceChoice::Cpu));
    let load = |options, ram| {
        let options = RunnerOptions { expert_slots: Some(6), ram: Some(ram), ..options };
        let info = load_model(&model, &options).info().clone();
        (info.embedding_bytes + info.expert_bytes, info.mapped_bytes, info.spare_ram.unwrap())
    };
    let (one, three) = (load(alone(device), 8 << 30), load(split(device, &[1, 1, 2]), 8 << 30));
    // The first part and the draft layer's each have the embedding.
    let slack = model.embedding.bytes() + (256 << 10);
    assert!(three.0.abs_diff(one.0) < slack && three.1 == 0 && three.2.abs_diff(one.2) < slack, "{three:?}, {one:?}");

    let short = (1..).map(|step| (3 << 30) + (step << 20)).find(|&ram| load(alone(device), ram).0 > one.0 / 2).unwrap();
    let (held, left_out, _) = load(split(device, &[1, 1, 2]), short);
    assert!(left_out > 0 && held <= load(alone(device), short).0 + (256 << 10), "{held} and {left_out}");
    let options = RunnerOptions { expert_slots: Some(6), ram: Some(short), ..split(device, &[1, 1, 2]) };
    let expected = Results::of(&model, &RunnerOptions { expert_slots: Some(6), ..alone(device) }, 70);
    Results::of(&model, &options, 70).assert_same(&expected, "short of RAM");
}

#[test]
fn a_reservation_that_one_part_refuses_keeps_nothing_in_another() {
    let options = RunnerOptions { sequence_memory: Some(24 << 20), ..split(DeviceChoice::Cpu, &[3, 1]) };
    let runner = &mut load_model(&mini_next(), &options);
    let (all, mut kept) = (runner.available_bytes(), Vec::new());
    loop {
        let before = runner.available_bytes();
        let Some(mut sequence) = runner.open().unwrap() else { break assert_eq!(runner.available_bytes(), before) };
        let before = runner.available_bytes();
        if !runner.reserve(&mut sequence, 1024).unwrap() {
            assert_eq!(runner.available_bytes(), before);
        }
        kept.push(sequence);
    }
    assert!(!kept.is_empty());
    drop(kept);
    assert_eq!(runner.available_bytes(), all);
}

#[test]
fn lists_that_do_not_fit_the_devices_are_refused() {
    let (model, cpu) = (mini_next(), DeviceChoice::Cpu);
    for (model, options, words) in [
        (&model, split(cpu, &[1, 2]), "must have all 4"),
        (&model, split(cpu, &[0, 4]), "needs a layer"),
        (&model, split(cpu, &[usize::MAX, 5]), "must have all 4"),
        (&model, RunnerOptions { layers_each: vec![2, 2], ..alone(cpu) }, "one for each device"),
        (&model, RunnerOptions { vram_each: vec![1 << 30; 3], ..split(cpu, &[2, 2]) }, "one for each device"),
        (&model.first_layers(2), alone(strata_tests::split_of!(cpu, 3)), "too few"),
        (&model.part(1..4), alone(cpu), "cannot run alone"),
    ] {
        let message = Runner::new(model, &options).err().unwrap().to_string();
        assert!(message.contains(words), "{message}");
    }
}
