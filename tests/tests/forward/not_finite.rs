//! Logits that are not finite end their own request with an error, and no other.

use strata_kernels::Format;
use strata_model::{Draft, Model};
use strata_runtime::runner::{DeviceChoice, RunnerError, Sampling};
use strata_runtime::score::{Pass, score};
use strata_runtime::{Engine, EngineOptions, Error, Event, Input, Request, SamplingOptions};
use strata_tests::{Checkpoint, fixture};

use crate::kit::*;

on_each_device!(only_the_run_that_meets_them_fails, scoring_fails, a_request_ends_with_an_error_and_the_engine_goes_on);

/// Mini-next with an embedding of NaNs for one token.
fn poisoned(folder: &tempfile::TempDir, token: u32) -> Model {
    let (mut model, path) = (Checkpoint::read(&fixture(MINI_NEXT)), folder.path().join("model.gguf"));
    let table = model.tensors.get_mut("token_embd.weight").unwrap();
    assert_eq!(table.format, Format::Q8_0);
    let start = token as usize * table.format.row_bytes(table.shape[0]);
    table.bytes[start..][..2].fill(0xFF);
    model.write(&path);
    Model::open_with(path, Draft::File(fixture(MINI_NEXT_DRAFT))).unwrap()
}

fn only_the_run_that_meets_them_fails(device: DeviceChoice) {
    let (folder, greedy) = (tempfile::tempdir().unwrap(), Sampling::default());
    let mut runner = load_model(&poisoned(&folder, 9), &options(device));
    let expected = speculate(&mut runner, &[5, 6, 7], &greedy, 2, 1).remove(0);
    let [mut bad, mut good] = [[5, 9, 7], [5, 6, 7]].map(|prompt| prompted(&mut runner, &prompt));
    let outcomes = runner.generate_each(&mut [run(&mut bad, &[7], &greedy), run(&mut good, &[7], &greedy)], 2).unwrap();
    assert!(matches!(outcomes[0], Err(RunnerError::NotFinite { tokens: 3 })), "{outcomes:?}");
    assert_eq!(outcomes[1].as_ref().unwrap(), &expected);
    drop(bad);
    assert_eq!(speculate(&mut runner, &[5, 6, 7], &greedy, 2, 1), [expected], "in the memory that it gave back");
}

fn scoring_fails(device: DeviceChoice) {
    let folder = tempfile::tempdir().unwrap();
    let mut runner = load_model(&poisoned(&folder, 9), &options(device));
    for pass in [Pass::Chunks(2), Pass::Windows(2)] {
        let result = score(&mut runner, &[5, 6, 9, 7], pass, |logits| assert!(logits.iter().all(|x| x.is_finite())));
        assert!(matches!(result, Err(Error::Runner(RunnerError::NotFinite { tokens: 3 }))), "{pass:?}: {result:?}");
    }
}

fn a_request_ends_with_an_error_and_the_engine_goes_on(device: DeviceChoice) {
    let (folder, case) = (tempfile::tempdir().unwrap(), Cases::named("count"));
    let is_new =
        |&at: &usize| !case.prompt_ids.iter().chain(&case.greedy_ids[..at]).any(|&id| id == case.greedy_ids[at]);
    let last = (3..case.greedy_ids.len()).find(is_new).unwrap();
    let model = poisoned(&folder, case.greedy_ids[last]);
    for spec in [1, 8] {
        let engine =
            Engine::new(&model, &EngineOptions { runner: options(device), spec, ..Default::default() }).unwrap();
        let end = |prompt: &[u32], max_tokens| {
            let request = Request::new(Input::Tokens(prompt.to_vec()));
            let request = Request { max_tokens: Some(max_tokens), sampling: SamplingOptions::greedy(), ..request };
            engine.submit(request).unwrap().last().unwrap()
        };
        let Err(Error::Runner(RunnerError::NotFinite { tokens })) = end(&case.prompt_ids, last + 20) else {
            panic!("the reply should fail with {spec} rows");
        };
        // Attention weighs a later row of the window by zero, which does not hide its NaNs.
        let exact = case.prompt_ids.len() + last + 1;
        assert!((exact + 1 - spec..=exact).contains(&tokens), "{tokens} with {spec} rows");
        assert!(matches!(end(&[5, 6, 7], 1), Ok(Event::Finished(_))));
    }
}
