//! What a runner refuses, how it runs out of memory, and how many kernels a layer may launch.

use strata_model::Model;
use strata_model::layers::Mixer;
use strata_runtime::runner::{DeviceChoice, Runner, RunnerError, RunnerOptions, Sampling};
use strata_tests::fixture;

use crate::kit::*;

on_each_device!(bad_input_is_refused_and_harms_nothing, sequences_wait_for_memory, drafts_stop_at_the_context);

fn load_with(name: &str, options: RunnerOptions) -> Result<Runner, RunnerError> {
    Runner::load(&Model::open(fixture(name)).unwrap(), &options, &|_, _| {})
}

fn bad_input_is_refused_and_harms_nothing(device: DeviceChoice) {
    let mut runner = load_with(QWEN4EXP, RunnerOptions { max_context: Some(20), ..options(device) }).unwrap();
    let (mut sequence, greedy, tokens) = (open(&mut runner), Sampling::default(), random_tokens(21, 416));
    let refusal = |result: Result<(), RunnerError>| result.unwrap_err().to_string();
    assert!(refusal(runner.read(&mut sequence, &[1, 416], 2, &[])).contains("token id 416 is out of range"));
    assert!(
        refusal(runner.read(&mut sequence, &tokens, 21, &[])).contains("21 tokens do not fit in the context of 20")
    );
    assert!(refusal(runner.read(&mut sequence, &tokens, 22, &[])).contains("within the unread tokens"));
    for (tokens, message) in [(&[416][..], "out of range"), (&[1; 9], "1 to 8 tokens"), (&[], "from one row to")] {
        assert!(
            refusal(runner.generate(&mut [run(&mut sequence, tokens, &greedy)], 0, None).map(drop)).contains(message)
        );
    }
    assert!(refusal(load(QWEN4EXP, device).read(&mut sequence, &tokens, 1, &[])).contains("another runner"));

    let logits = continued_logits(&mut runner, &mut sequence, &tokens[..20], 8);
    assert_same_bits("after refusals", &logits, &window_logits(&mut runner, &tokens[..20], 8), 416);
    assert!(
        refusal(runner.generate(&mut [run(&mut sequence, &[1], &greedy)], 0, None).map(drop)).contains("do not fit")
    );
    let stretched = load_with(QWEN4EXP, RunnerOptions { max_context: Some(5 * 4096), ..options(device) });
    assert!(refusal(stretched.map(drop)).contains("more than the model allows, which is 16384"));
}

fn sequences_wait_for_memory(device: DeviceChoice) {
    let limited = |max_context| RunnerOptions { max_context, sequence_memory: Some(12 << 20), ..options(device) };
    let Err(RunnerError::ContextTooLong { most, .. }) = load_with(QWEN4EXP, limited(Some(4096))) else {
        panic!("4,096 tokens should not fit");
    };
    let mut runner = load_with(QWEN4EXP, limited(Some(most))).unwrap();
    let (mut first, mut second) = (open(&mut runner), open(&mut runner));
    let available = runner.available_bytes();
    assert!(!runner.reserve(&mut first, most).unwrap());
    assert_eq!(runner.available_bytes(), available, "a failed reservation keeps nothing");
    assert!(runner.reserve(&mut second, 1).unwrap());
    drop(second);
    assert!(runner.reserve(&mut first, most).unwrap());
    assert!(runner.open().unwrap().is_none());
}

fn drafts_stop_at_the_context(device: DeviceChoice) {
    let case = Cases::named("count");
    let max_context = Some(case.prompt_ids.len() + 3);
    let mut runner = load_with(MINI_NEXT, RunnerOptions { max_context, ..options(device) }).unwrap();
    let windows = speculate(&mut runner, &case.prompt_ids, &Sampling::default(), 7, 3);
    assert_eq!(windows[0].drafts.len(), 2);
    assert_eq!(first_tokens(&windows, 3), case.greedy_ids[..3]);
}

#[test]
#[ignore = "needs a GPU"]
fn too_little_cuda_memory_is_refused_with_what_would_do() {
    let capped = |vram| RunnerOptions { vram: Some(vram), ..options(DeviceChoice::Cuda(None)) };
    let Err(RunnerError::TooLittleMemory { needed, .. }) = load_with(MINI_NEXT, capped(1 << 20)) else {
        panic!("a mebibyte should not do");
    };
    let info = load_with(MINI_NEXT, capped(needed)).unwrap().info().clone();
    assert!((4096..16_384).contains(&info.context), "the context is cut to what fits: {info}");
}

#[test]
#[cfg_attr(not(has_cuda), ignore = "needs a build with nvcc")]
fn layers_stay_within_their_launches() {
    let runner = load(MINI_NEXT, DeviceChoice::Cpu);
    for (architecture, rows) in [75, 80, 86, 89, 90, 120].into_iter().flat_map(|sm| (1..=8).map(move |rows| (sm, rows)))
    {
        let ops = runner.window_ops(rows);
        let layers = ops[1..].split_inclusive(|(name, _)| *name == "experts");
        for (layer, ops) in runner.model().layers.iter().zip(layers) {
            let launches: u32 = ops.iter().map(|(_, op)| op.launches(architecture)).sum();
            let most = if matches!(layer.mixer, Mixer::Gdn(_)) { 11 } else { 14 } + 3 * u32::from(layer.ple.is_some());
            assert!(
                (ops.len() as u32..=most).contains(&launches),
                "sm_{architecture}, {rows} rows: {launches} launches"
            );
        }
    }
}
