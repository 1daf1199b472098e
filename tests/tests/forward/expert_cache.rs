//! The same bytes wherever the experts are: resident, cached, fetched, computed by the host, or read from disk.
//!
//! Without a GPU, the CPU stands in for one with a limited memory.

use strata_model::{Model, Pixels};
use strata_runtime::runner::{DeviceChoice, Misses, Runner, RunnerError, RunnerOptions, Sampling};
use strata_tests::fixture;

use crate::kit::*;

on_each_device!(
    misses_are_served_either_way,
    float_experts_are_fetched,
    unpinned_experts_go_to_the_host_and_are_cached_meanwhile,
    experts_that_ram_has_no_room_for_come_from_the_gpu_or_the_file,
    the_smallest_budget_is_shared_by_cache_chunks_and_sequences,
    experts_that_a_sequence_has_overwritten_are_evicted,
    a_picture_harms_no_cached_expert,
    a_run_starts_from_the_last_profile,
    a_long_context_fits_in_the_budget_that_it_asks_for,
    a_limit_on_pinning_keeps_a_long_context_on_the_gpu,
);

fn cached(device: DeviceChoice, slots: usize, misses: Misses) -> RunnerOptions {
    RunnerOptions { expert_slots: Some(slots), misses, ..options(with_own_memory(device)) }
}

/// Options with the least memory that is not refused, and `more` bytes.
fn tight(model: &Model, options: RunnerOptions, more: usize) -> RunnerOptions {
    let refusal = Runner::new(model, &RunnerOptions { vram: Some(0), ..options.clone() });
    let Err(RunnerError::TooLittleMemory { needed, .. }) = refusal else { panic!("no memory should not do") };
    RunnerOptions { vram: Some(needed + more), ..options }
}

/// The logits of a short chunk, a long one and some windows, then the tokens of another sequence, with drafts.
fn exercise(runner: &mut Runner) -> (Vec<f32>, Vec<u32>) {
    let tokens = random_tokens(312, runner.info().vocabulary);
    let (mut sequence, mut logits) = (open(runner), Vec::new());
    for end in [20, 290, 297] {
        runner.read_logits(&mut sequence, &tokens, end, &[], |row| logits.extend(row)).unwrap();
    }
    logits.extend(continued_logits(runner, &mut sequence, &tokens[297..], 4));
    drop(sequence);
    (logits, first_tokens(&speculate(runner, &tokens[..5], &Sampling::default(), 2, 4), 4))
}

/// Checks each way of loading against the resident one, and says whether experts were ever cached, fetched and
/// computed by the host.
fn check(model: &Model, device: DeviceChoice, ways: &[RunnerOptions]) -> Vec<[bool; 3]> {
    let expected = exercise(&mut load_model(model, &options(device)));
    let counts = ways.iter().map(|options| {
        let mut runner = load_model(model, options);
        let (logits, tokens) = exercise(&mut runner);
        assert_same_bits(&format!("{options:?}"), &logits, &expected.0, model.vocabulary);
        assert_eq!(tokens, expected.1, "{options:?}");
        let counts = runner.expert_counts().expect("the experts should be cached");
        [counts.cached, counts.fetched, counts.on_host].map(|count| count > 0)
    });
    counts.collect()
}

fn mini_next() -> Model {
    Model::open(fixture(MINI_NEXT)).unwrap()
}

fn misses_are_served_either_way(device: DeviceChoice) {
    let ways = [(6, Misses::Fetch), (6, Misses::Host), (0, Misses::Shared), (16, Misses::Shared)];
    let counts = check(&mini_next(), device, &ways.map(|(slots, misses)| cached(device, slots, misses)));
    assert!(matches!(counts[..], [[true, true, false], [_, false, true], [false, _, _], _]), "{counts:?}");
}

fn float_experts_are_fetched(device: DeviceChoice) {
    let counts = check(&Model::open(fixture(QWEN4EXP)).unwrap(), device, &[cached(device, 4, Misses::Shared)]);
    assert_eq!(counts, [[true, true, false]]);
}

fn partly_pinned(model: &Model, pinning: impl Fn(usize) -> RunnerOptions) -> RunnerOptions {
    let is_partly_pinned = |options: &RunnerOptions| {
        let info = load_model(model, options).info().clone();
        (1..(info.expert_bytes - info.mapped_bytes) * 3 / 4).contains(&info.cache.unwrap().unpinned_bytes)
    };
    (4..16).map(|step| pinning(step << 21)).find(is_partly_pinned).unwrap()
}

fn unpinned_experts_go_to_the_host_and_are_cached_meanwhile(device: DeviceChoice) {
    let pinning = |bytes| RunnerOptions { pinned_memory: Some(bytes), ..cached(device, 6, Misses::Fetch) };
    let model = mini_next();
    assert_eq!(check(&model, device, &[partly_pinned(&model, pinning), pinning(0)]), [[true; 3], [true, false, true]]);
    let on_host = RunnerOptions { misses: Misses::Host, ..pinning(0) };
    assert_eq!(check(&model, device, &[on_host]), [[true, false, true]]);
}

fn experts_that_ram_has_no_room_for_come_from_the_gpu_or_the_file(device: DeviceChoice) {
    let model = mini_next();
    let with_ram = |ram, slots| RunnerOptions { ram: Some(ram), ..cached(device, slots, Misses::Shared) };
    let whole = load_model(&model, &with_ram(1 << 40, 6)).info().clone();
    let least = (1 << 40) - whole.spare_ram.unwrap() + (1536 << 20) - whole.expert_bytes;
    let ways = [(0, 6), (1, 6), (3, 6), (3, 12)]
        .map(|(quarters, slots)| with_ram(least + quarters * whole.expert_bytes / 4, slots));
    let left_out = ways.each_ref().map(|options| load_model(&model, options).info().mapped_bytes);
    assert!(left_out[0] > left_out[1] && left_out[1] > left_out[2] && left_out[2] > 0, "{left_out:?}");
    check(&model, device, &ways);
    // In one of these the pinned range ends inside an expert's home.
    let pinning = |bytes| RunnerOptions { pinned_memory: Some(bytes), ..ways[2].clone() };
    check(&model, device, &[pinning(0), partly_pinned(&model, pinning)]);
}

fn the_smallest_budget_is_shared_by_cache_chunks_and_sequences(device: DeviceChoice) {
    let (model, options) =
        (mini_next(), RunnerOptions { max_context: Some(312), ..cached(device, 16, Misses::Shared) });
    check(&model, device, &[0, 12 << 20].map(|more| tight(&model, options.clone(), more)));
}

fn experts_that_a_sequence_has_overwritten_are_evicted(device: DeviceChoice) {
    let (model, tokens) = (mini_next(), random_tokens(24, 400));
    let long = RunnerOptions { max_context: Some(4096), gpu_context: Some(4096), ..cached(device, 16, Misses::Fetch) };
    let mut runner = load_model(&model, &tight(&model, RunnerOptions { max_chunk: Some(8), ..long }, 0));
    let expected = window_logits(&mut load_model(&model, &options(device)), &tokens, 8);
    let fetches = |runner: &mut Runner| {
        let before = runner.expert_counts().unwrap().fetched;
        assert_same_bits("from the cache", &window_logits(runner, &tokens, 8), &expected, model.vocabulary);
        runner.expert_counts().unwrap().fetched - before
    };
    let [_cold, warm] = [(); 2].map(|()| fetches(&mut runner));
    // Its pages are cleared, and it is gone again before any window could notice it.
    let mut sequence = open(&mut runner);
    assert!(runner.reserve(&mut sequence, 4096).unwrap());
    drop(sequence);
    assert!(fetches(&mut runner) > warm);
}

fn a_picture_harms_no_cached_expert(device: DeviceChoice) {
    let (model, tokens) = (Model::open(fixture(QWEN4EXP)).unwrap(), random_tokens(16, 400));
    let pixels = Pixels::decode(&std::fs::read(fixture("conformance/vision.png")).unwrap(), Pixels::MOST).unwrap();
    let results = |runner: &mut Runner| {
        let before = window_logits(runner, &tokens, 8);
        (runner.encode(&pixels).unwrap(), before, window_logits(runner, &tokens, 8))
    };
    let expected = results(&mut load_model(&model, &options(device)));
    let short = RunnerOptions { max_context: Some(64), ..cached(device, 16, Misses::Fetch) };
    for more in [0, 1, 2, 3, 4, 64].map(|mebibytes| mebibytes << 20) {
        let actual = results(&mut load_model(&model, &tight(&model, short.clone(), more)));
        assert!(actual == expected, "with {more} bytes to spare");
    }
}

fn a_run_starts_from_the_last_profile(device: DeviceChoice) {
    let (folder, model) = (tempfile::tempdir().unwrap(), mini_next());
    let options =
        RunnerOptions { expert_profile: Some(folder.path().join("profile")), ..cached(device, 16, Misses::Fetch) };
    let [(first, cold), (second, warm)] = [(); 2].map(|()| {
        let mut runner = load_model(&model, &options);
        (window_logits(&mut runner, &[5, 6, 7], 1), runner.expert_counts().unwrap())
    });
    assert_same_bits("from a profile", &second, &first, model.vocabulary);
    assert!(cold.fetched > 0 && warm.fetched == 0, "{cold:?}, {warm:?}");
}

fn a_long_context_fits_in_the_budget_that_it_asks_for(device: DeviceChoice) {
    let (model, long) =
        (mini_next(), RunnerOptions { max_context: Some(65_536), ..cached(device, 16, Misses::Shared) });
    let mut runner = load_model(&model, &tight(&model, RunnerOptions { max_chunk: Some(8), ..long }, 0));
    let mut sequence = open(&mut runner);
    assert!(runner.info().device_context < 8192 && runner.reserve(&mut sequence, 65_536).unwrap());
}

fn a_limit_on_pinning_keeps_a_long_context_on_the_gpu(device: DeviceChoice) {
    let (model, long) =
        (mini_next(), RunnerOptions { max_context: Some(65_536), ..cached(device, 16, Misses::Shared) });
    let long = tight(&model, long, 0);
    let refusal = Runner::new(&model, &RunnerOptions { pinned_memory: Some(0), ..long.clone() });
    assert!(matches!(refusal, Err(RunnerError::ContextTooLong { .. } | RunnerError::TooLittleMemory { .. })));
    let runner = load_model(&model, &RunnerOptions { pinned_memory: Some(0), vram: None, ..long });
    assert_eq!(runner.info().device_context, 65_536);
}
