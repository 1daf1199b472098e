//! What follows when the CPU's threads leave the GPU waiting.

use strata_model::Model;
use strata_tests::{MINI_NEXT, fixture};

use crate::runner::{DeviceChoice, Misses, Run, Runner, RunnerError, RunnerOptions, Sampling, Sequence};

const PROMPT: [u32; 6] = [5, 6, 7, 8, 9, 10];

fn next_logits(runner: &mut Runner, sequence: &mut Sequence) -> Result<Vec<f32>, RunnerError> {
    let (sampling, mut logits) = (&Sampling::default(), Vec::new());
    let run = Run { sequence, tokens: &PROMPT[5..], sampling, masks: &[], keep_all: false };
    runner.generate(&mut [run], 0, Some(&mut logits)).map(|_| logits)
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_recovers_from_a_stalled_crew() {
    let (device, misses) = (DeviceChoice::Cuda(None), Misses::Host);
    let options = RunnerOptions { device, misses, expert_slots: Some(0), max_context: Some(64), ..Default::default() };
    let model = Model::open(fixture(MINI_NEXT)).unwrap();
    let runner = &mut Runner::load(&model, &options, &|_, _| {}).unwrap();
    let mut checkpoint = runner.open().unwrap().unwrap();
    runner.read(&mut checkpoint, &PROMPT, 3, &[]).unwrap();
    let answer = |runner: &mut Runner| {
        let mut sequence = runner.fork(&checkpoint).unwrap().unwrap();
        runner.read(&mut sequence, &PROMPT, 5, &[]).unwrap();
        next_logits(runner, &mut sequence).unwrap()
    };
    let expected = answer(runner);

    for stalls_in_prompt in [true, false] {
        let mut sequence = runner.fork(&checkpoint).unwrap().unwrap();
        runner.program.experts.cache.as_mut().unwrap().crew.stop();
        let error = match stalls_in_prompt {
            true => runner.read(&mut sequence, &PROMPT, 5, &[]).unwrap_err(),
            false => next_logits(runner, &mut sequence).unwrap_err(),
        };
        assert!(matches!(error, RunnerError::Interrupted(reason) if reason.contains("did not answer")));
        assert!(runner.fork(&sequence).is_err_and(|error| error.to_string().contains("a window that failed")));
        assert_eq!(answer(runner), expected);
    }
}
