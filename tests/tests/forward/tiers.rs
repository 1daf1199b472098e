//! The same bytes wherever the experts are: on the GPU, fetched, streamed, or computed by the CPU.

use strata_model::Model;
use strata_runtime::runner::{DeviceChoice, Misses, Outcome, Runner, RunnerError, RunnerOptions, Sampling};
use strata_tests::fixture;

use crate::kit::*;

fn cuda() -> RunnerOptions {
    options(DeviceChoice::Cuda(None))
}

/// The logits of a short chunk, a long one and some windows, then some drafted windows of another sequence.
fn exercise(runner: &mut Runner) -> (Vec<f32>, Vec<Outcome>) {
    let tokens = random_tokens(312, runner.info().vocabulary);
    let (mut sequence, mut logits) = (open(runner), Vec::new());
    for end in [20, 290, 297] {
        runner.read_logits(&mut sequence, &tokens, end, &[], |row| logits.extend(row)).unwrap();
    }
    logits.extend(continued_logits(runner, &mut sequence, &tokens[297..], 4));
    drop(sequence);
    (logits, speculate(runner, &tokens[..5], &Sampling::default(), 2, 4))
}

/// Checks each way of loading against the resident one, and says whether experts were ever cached, fetched and
/// computed by the CPU.
fn check(name: &str, ways: &[RunnerOptions]) -> Vec<[bool; 3]> {
    let model = Model::open(fixture(name)).unwrap();
    let expected = exercise(&mut load_model(&model, &cuda()));
    let counts = ways.iter().map(|options| {
        let mut runner = load_model(&model, options);
        let (logits, windows) = exercise(&mut runner);
        assert_same_bits(&format!("{options:?}"), &logits, &expected.0, model.vocabulary);
        assert_eq!(windows, expected.1, "{options:?}");
        let counts = runner.expert_counts().expect("the experts should be cached");
        [counts.cached, counts.fetched, counts.on_host].map(|count| count > 0)
    });
    counts.collect()
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_serves_misses_either_way() {
    let way = |slots, misses| RunnerOptions { expert_slots: Some(slots), misses, ..cuda() };
    let counts = check(
        MINI_NEXT,
        &[way(6, Misses::Fetch), way(6, Misses::Host), way(0, Misses::Shared), way(16, Misses::Shared)],
    );
    assert!(matches!(counts[..], [[true, true, false], [_, false, true], [false, _, _], _]), "{counts:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_fetches_float_experts() {
    let counts = check(QWEN4EXP, &[RunnerOptions { expert_slots: Some(4), ..cuda() }]);
    assert_eq!(counts, [[true, true, false]]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_goes_on_with_little_pinned_memory() {
    let options =
        RunnerOptions { expert_slots: Some(6), misses: Misses::Fetch, pinned_memory: Some(4 << 20), ..cuda() };
    let counts = check(MINI_NEXT, &[options]);
    assert_eq!(counts, [[true; 3]]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_shares_the_smallest_budget_between_cache_chunks_and_sequences() {
    let capped = |vram| RunnerOptions { expert_slots: Some(16), max_context: Some(312), vram: Some(vram), ..cuda() };
    let refusal = Runner::load(&Model::open(fixture(MINI_NEXT)).unwrap(), &capped(0), &|_, _| {});
    let Err(RunnerError::TooLittleMemory { needed, .. }) = refusal else { panic!("no memory should not do") };
    check(MINI_NEXT, &[capped(needed), capped(needed + (12 << 20))]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_starts_from_the_last_profile() {
    let (folder, model) = (tempfile::tempdir().unwrap(), Model::open(fixture(MINI_NEXT)).unwrap());
    let expert_profile = Some(folder.path().join("profile"));
    let options = RunnerOptions { expert_slots: Some(16), misses: Misses::Fetch, expert_profile, ..cuda() };
    let [(first, cold), (second, warm)] = [(); 2].map(|()| {
        let mut runner = load_model(&model, &options);
        (window_logits(&mut runner, &[5, 6, 7], 1), runner.expert_counts().unwrap())
    });
    assert_same_bits("from a profile", &second, &first, model.vocabulary);
    assert!(cold.fetched > 0 && warm.fetched == 0, "{cold:?}, {warm:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_fits_a_long_context_in_the_budget_that_it_asks_for() {
    let model = Model::open(fixture(MINI_NEXT)).unwrap();
    let capped = |vram| RunnerOptions { expert_slots: Some(16), max_context: Some(65_536), vram: Some(vram), ..cuda() };
    let Err(RunnerError::TooLittleMemory { needed, .. }) = Runner::load(&model, &capped(0), &|_, _| {}) else {
        panic!("no memory should not do");
    };
    let mut runner = load_model(&model, &capped(needed));
    let mut sequence = open(&mut runner);
    assert!(runner.info().device_context < 8192 && runner.reserve(&mut sequence, 65_536).unwrap());
}
