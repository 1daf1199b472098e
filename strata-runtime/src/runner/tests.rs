//! What follows when other programs hold up the CPU's threads, or take the device's memory.

use strata_kernels::Format;
use strata_kernels::ops::Swiglu;
use strata_model::{Model, Pixels};
use strata_tests::{MINI_NEXT, MINI_NEXT_DRAFT, QWEN4EXP, fixture};

use super::{DeviceChoice, Misses, Run, Runner, RunnerError, RunnerOptions, Sampling, Sequence};

const PROMPT: [u32; 6] = [5, 6, 7, 8, 9, 10];

fn next_logits(runner: &mut Runner, sequence: &mut Sequence) -> Result<Vec<f32>, RunnerError> {
    let (sampling, mut logits) = (&Sampling::default(), Vec::new());
    let run = Run { sequence, tokens: &PROMPT[5..], sampling, masks: &[], keep_all: false };
    runner.generate(&mut [run], 0, Some(&mut logits)).map(|_| logits)
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_recovers_from_a_stalled_host() {
    recovers_from_a_stalled_host(DeviceChoice::Cuda(None));
}

#[test]
fn the_cpu_recovers_from_a_stalled_host() {
    recovers_from_a_stalled_host(DeviceChoice::LimitedCpu(1 << 30));
}

fn recovers_from_a_stalled_host(device: DeviceChoice) {
    let misses = Misses::Host;
    let options = RunnerOptions { device, misses, expert_slots: Some(0), max_context: Some(64), ..Default::default() };
    let model = Model::open(fixture(MINI_NEXT)).unwrap();
    let runner = &mut Runner::new(&model, &options).unwrap();
    let mut checkpoint = runner.open().unwrap().unwrap();
    runner.read(&mut checkpoint, &PROMPT, 3, &[]).unwrap();
    let answer = |runner: &mut Runner| {
        let mut sequence = runner.fork(&checkpoint).unwrap().unwrap();
        runner.read(&mut sequence, &PROMPT, 5, &[]).unwrap();
        next_logits(runner, &mut sequence).unwrap()
    };
    let expected = answer(runner);

    let mut sequence = runner.fork(&checkpoint).unwrap().unwrap();
    runner.split.shards[0].experts.cache_mut().unwrap().host.stop();
    let error = next_logits(runner, &mut sequence).unwrap_err();
    assert!(matches!(error, RunnerError::Interrupted(reason) if reason.contains("did not answer")));
    assert!(runner.fork(&sequence).is_err_and(|error| error.to_string().contains("a window that failed")));
    assert_eq!(answer(runner), expected);
}

#[test]
fn a_cached_model_needs_no_more_memory_than_it_took_while_loading() {
    let (device, expert_slots) = (DeviceChoice::LimitedCpu(1 << 30), Some(4));
    let options = RunnerOptions { device, expert_slots, threads: 2, ..Default::default() };
    let runner = &mut Runner::new(&Model::open(fixture(QWEN4EXP)).unwrap(), &options).unwrap();
    let device = runner.split.shards[0].device.clone();
    let _taken = device.allocate(device.free_memory().unwrap().unwrap()).unwrap();
    assert!(device.allocate(1).is_err());

    let picture = std::fs::read(fixture("conformance/vision.png")).unwrap();
    runner.encode(&Pixels::decode(&picture, Pixels::USUAL).unwrap()).unwrap();
    let mut sequence = runner.open().unwrap().unwrap();
    runner.read(&mut sequence, &PROMPT, 5, &[]).unwrap();
    next_logits(runner, &mut sequence).unwrap();
}

#[test]
fn no_more_is_pinned_than_was_allowed_and_pictures_still_work() {
    let model = Model::open(fixture(QWEN4EXP)).unwrap();
    let pixels = Pixels::decode(&std::fs::read(fixture("conformance/vision.png")).unwrap(), Pixels::USUAL).unwrap();
    let pinned_around_a_picture = |pinned_memory| {
        let (device, expert_slots) = (DeviceChoice::LimitedCpu(1 << 30), Some(4));
        let options = RunnerOptions { device, expert_slots, pinned_memory, threads: 2, ..Default::default() };
        let mut runner = Runner::new(&model, &options).unwrap();
        let before = runner.split.shards[0].device.pinned_bytes();
        (before, runner.encode(&pixels).unwrap(), runner.split.shards[0].device.pinned_bytes())
    };
    let (without_tower, rows, with_tower) = pinned_around_a_picture(None);
    assert!(with_tower > without_tower);
    assert_eq!(pinned_around_a_picture(Some(with_tower - 1)), (without_tower, rows, without_tower));
}

#[test]
fn a_cache_moves_the_embedding_and_shrinks_the_draft_experts_for_the_same_logits() {
    let model = Model::open(fixture(MINI_NEXT)).unwrap().with_draft(fixture(MINI_NEXT_DRAFT)).unwrap();
    let load = |expert_slots, pinned_memory| {
        let device = DeviceChoice::LimitedCpu(1 << 30);
        let options = RunnerOptions { device, expert_slots, pinned_memory, threads: 2, ..Default::default() };
        let runner = &mut Runner::new(&model, &options).unwrap();
        let mut sequence = runner.open().unwrap().unwrap();
        runner.read(&mut sequence, &PROMPT, 5, &[]).unwrap();
        let formats: Vec<_> =
            runner.split.shards[0].program.experts.layers.iter().map(|layer| layer.shape.up.format).collect();
        (next_logits(runner, &mut sequence).unwrap(), runner.info().clone(), formats)
    };
    let (resident, cached, unpinned) = (load(None, None), load(Some(4), None), load(Some(4), Some(0)));
    assert!(cached.0 == resident.0 && unpinned.0 == resident.0);

    assert_eq!([resident.1.embedding_bytes, unpinned.1.embedding_bytes], [0, 0]);
    assert!(cached.1.embedding_bytes >= model.embedding.bytes());
    assert_eq!(cached.1.dense_bytes + cached.1.embedding_bytes, resident.1.dense_bytes);

    assert!(resident.2.iter().all(|&format| format == Format::Q8_0));
    assert_eq!(cached.2, [&resident.2[1..], &[Format::Q2_0]].concat());
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_names_the_part_that_faults() {
    // A fault can spoil the GPU for the whole process, so each has a process of its own.
    const PHASE: &str = "STRATA_TEST_FAULT";
    let Ok(phase) = std::env::var(PHASE) else {
        for phase in ["decode", "prefill"] {
            let mut test = std::process::Command::new(std::env::current_exe().unwrap());
            let output =
                test.args(["--ignored", "cuda_names_the_part_that_faults"]).env(PHASE, phase).output().unwrap();
            let printed = String::from_utf8_lossy(&output.stdout);
            assert!(output.status.success() && printed.contains("1 passed"), "{phase}: {printed}");
        }
        return;
    };
    let device = "cuda:0,cuda:0,cuda:0".parse().unwrap();
    let options = RunnerOptions { device, layers_each: vec![1, 2, 1], ..Default::default() };
    let runner = &mut Runner::new(&Model::open(fixture(MINI_NEXT)).unwrap(), &options).unwrap();
    let (mut sequence, device) = (runner.open().unwrap().unwrap(), runner.split.shards[1].device.clone());
    let (nowhere, count) = (std::ptr::without_provenance_mut(4096), 1024);
    let stray = Swiglu { gate: nowhere, up: nowhere, output: nowhere, count };
    let (scratch, busy) = (device.allocate(0).unwrap(), device.allocate(1 << 30).unwrap());
    // The fault comes only once the window has been queued behind it.
    (0..200).for_each(|_| device.clear(&busy).unwrap());
    // SAFETY: no memory is at that address, so the kernel faults and changes nothing.
    unsafe { device.run(&[stray.into()], &scratch) }.unwrap();
    let error = match &*phase {
        "prefill" => runner.read(&mut sequence, &PROMPT, 5, &[]).and_then(|()| runner.synchronize()).unwrap_err(),
        _ => next_logits(runner, &mut sequence).unwrap_err(),
    };
    let message = runner.blame(error).to_string();
    assert!(message.contains("(cuda:0), with layers 1 to 2") && message.contains("ILLEGAL_ADDRESS"), "{message}");
}

fn check_parking_on_another_thread(device: DeviceChoice) {
    let options = RunnerOptions { device, threads: 2, max_context: Some(1024), ..Default::default() };
    let runner = &mut Runner::new(&Model::open(fixture(MINI_NEXT)).unwrap(), &options).unwrap();
    let (tokens, mut sequence) = (Vec::from_iter(0..600), runner.open().unwrap().unwrap());
    runner.read(&mut sequence, &tokens, 300, &[]).unwrap();
    let earlier = runner.park(&sequence).unwrap();
    runner.read(&mut sequence, &tokens, 600, &[]).unwrap();
    drop(runner.begin_parking(&sequence).unwrap().unwrap());

    let parking = runner.begin_parking(&sequence).unwrap().unwrap();
    let mut other = runner.open().unwrap().unwrap();
    next_logits(runner, &mut other).unwrap();
    let actual = runner.end_parking(&sequence, parking).unwrap();
    assert_eq!(actual.contents().nth(1).unwrap().as_ptr(), earlier.contents().nth(1).unwrap().as_ptr());
    let contents = Vec::from_iter(actual.contents().map(<[u8]>::to_vec));
    drop((actual, earlier));
    assert_eq!(runner.parked_bytes(), 0);
    assert!(runner.park(&sequence).unwrap().contents().eq(&contents));
}

#[test]
fn a_sequence_is_parked_alike_on_another_thread() {
    check_parking_on_another_thread(DeviceChoice::LimitedCpu(1 << 30));
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_sequences_are_parked_alike_on_another_thread() {
    check_parking_on_another_thread(DeviceChoice::Cuda(None));
}
