//! Neither the other passages of a chunk nor the windows between its layers change a bit.

use strata_model::Model;
use strata_tests::{MINI_NEXT, MINI_NEXT_DRAFT, fixture};

use super::{Passage, Picture};
use crate::runner::{DeviceChoice, Outcome, Run, Runner, RunnerOptions, Sampling, Sequence};

/// Where each passage starts and ends. The last is long enough to swap its pages in, if they are offloaded.
const PASSAGES: [(usize, usize); 4] = [(0, 37), (21, 22), (70, 121), (250, 275)];

/// A reply that goes on by a window at a time.
struct Reply {
    sequence: Sequence,
    rows: Vec<u32>,
    windows: Vec<(Outcome, Vec<u32>)>,
}

impl Reply {
    fn new(runner: &mut Runner) -> Self {
        Self { sequence: runner.open().unwrap().unwrap(), rows: vec![7], windows: Vec::new() }
    }

    fn step(&mut self, runner: &mut Runner) {
        let (sampling, mut logits) = (&Sampling::default(), Vec::new());
        let run = Run { sequence: &mut self.sequence, tokens: &self.rows, sampling, masks: &[], keep_all: false };
        let outcome = runner.generate(&mut [run], 2, Some(&mut logits)).unwrap().remove(0);
        self.rows = outcome.tokens.last().into_iter().chain(&outcome.drafts).copied().collect();
        self.windows.push((outcome, logits.into_iter().map(f32::to_bits).collect()));
    }
}

fn contents(runner: &mut Runner, sequence: &Sequence) -> (u32, Vec<u8>) {
    (sequence.cursor.position, runner.park(sequence).unwrap().contents().flatten().copied().collect())
}

fn check(options: RunnerOptions, expected_chunks: usize) {
    let model = Model::open(fixture(MINI_NEXT)).unwrap().with_draft(fixture(MINI_NEXT_DRAFT)).unwrap();
    let runner = &mut Runner::new(&model, &RunnerOptions { threads: 2, max_context: Some(1024), ..options }).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let prompts = PASSAGES.map(|(start, end)| {
        let tokens: Vec<_> = (0..=end).map(|_| random.u32(..model.vocabulary as u32)).collect();
        let embeddings = (0..6 * model.width).map(|_| random.f32() - 0.5).collect();
        let picture = (end - start > 30).then_some(Picture { start: start + 9, rows: 2, columns: 3, embeddings });
        let mut checkpoint = runner.open().unwrap().unwrap();
        runner.read(&mut checkpoint, &tokens, start, &[]).unwrap();
        (checkpoint, tokens, Vec::from_iter(picture), end)
    });
    let forks = |runner: &mut Runner| prompts.each_ref().map(|prompt| runner.fork(&prompt.0).unwrap().unwrap());

    let mut expected = forks(runner);
    for (sequence, (_, tokens, pictures, end)) in expected.iter_mut().zip(&prompts) {
        runner.read(sequence, tokens, *end, pictures).unwrap();
    }

    let (mut reply, mut chunks) = (Reply::new(runner), 0);
    let (mut abandoned, mut actual) = (forks(runner), forks(runner));
    while actual[3].len() < PASSAGES[3].1 {
        for (sequences, is_abandoned) in [(&mut abandoned, true), (&mut actual, false)] {
            let passages = sequences.iter_mut().zip(&prompts);
            let passages = passages
                .filter(|(sequence, prompt)| !sequence.is_spoiled && sequence.len() < prompt.3)
                .map(|(sequence, (_, tokens, pictures, end))| Passage { sequence, tokens, end: *end, pictures });
            let mut chunk = runner.begin_chunk(passages.collect(), false).unwrap();
            reply.step(runner);
            while chunk.layers_left() > if is_abandoned { 2 } else { 0 } {
                runner.run_layers(&mut chunk, 1).unwrap();
                reply.step(runner);
            }
            if !is_abandoned {
                runner.finish_chunk(chunk, &mut |_| {}).unwrap();
            }
        }
        chunks += 1;
    }
    assert_eq!(chunks, expected_chunks);
    assert!(abandoned.iter().all(|sequence| runner.fork(sequence).is_err()));
    for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
        assert!(contents(runner, actual) == contents(runner, expected), "passage {index}");
    }
    let mut alone = Reply::new(runner);
    reply.windows.iter().for_each(|_| alone.step(runner));
    assert!(reply.windows == alone.windows);
}

fn check_each_placement(device: DeviceChoice) {
    let options = RunnerOptions { device, ..Default::default() };
    check(options.clone(), 1);
    check(RunnerOptions { expert_slots: Some(6), ..options.clone() }, 1);
    check(RunnerOptions { gpu_context: Some(256), ..options.clone() }, 2);
    // Micro-batches start and end inside passages.
    let device = DeviceChoice::split(&[device; 3]).unwrap();
    let split = RunnerOptions { device, layers_each: vec![1, 2, 1], max_chunk: Some(48), ..options };
    check(split.clone(), 1);
    check(RunnerOptions { expert_slots: Some(6), ..split }, 1);
}

#[test]
fn a_chunk_can_be_shared_paused_and_abandoned() {
    check(RunnerOptions { device: DeviceChoice::Cpu, ..Default::default() }, 1);
    check_each_placement(DeviceChoice::LimitedCpu(1 << 30));
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_chunks_can_be_shared_paused_and_abandoned() {
    check_each_placement(DeviceChoice::Cuda(Some(0)));
}
