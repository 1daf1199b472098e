//! Exactness at the real model's sizes, on a twin of four layers.

use std::path::Path;

use clap::Parser;
use strata_model::Model;
use strata_runtime::runner::{DeviceChoice, RunnerOptions, Sampling};
use strata_twin::Twin;

use crate::kit::*;

fn twin(folder: &Path) -> Model {
    Twin::parse_from(["twin", folder.to_str().unwrap(), "--layers=4", "--table-rows=100000"]).write().unwrap();
    Model::open(folder).unwrap()
}

#[test]
#[ignore = "needs a GPU, and 8 GB in the temporary folder"]
fn cuda_gives_the_same_bits_in_any_split() {
    let folder = tempfile::tempdir().unwrap();
    let (model, tokens): (_, Vec<u32>) = (twin(folder.path()), (1000..10_000).collect());
    let results = |device: &str, expert_slots| {
        let device = device.parse().unwrap();
        let options = RunnerOptions { device, expert_slots, max_context: Some(16_384), ..Default::default() };
        let runner = &mut load_model(&model, &RunnerOptions { vram: Some(10 << 30), ..options });
        let mut sequence = prompted(runner, &tokens[..8985]);
        let logits = continued_logits(runner, &mut sequence, &tokens[8984..], 4);
        let state = runner.park(&sequence).unwrap().contents().collect::<Vec<_>>().concat();
        (logits, state, first_tokens(&speculate(runner, &tokens[..300], &Sampling::default(), 3, 20), 20))
    };
    let expected = results("cuda:0", None);
    for (parts, expert_slots) in [(2, None), (3, None), (4, None), (2, Some(64))] {
        let (actual, what) = (results(&["cuda:0"; 4][..parts].join(","), expert_slots), format!("{parts} parts"));
        assert_same_bits(&what, &actual.0, &expected.0, model.vocabulary);
        assert!(actual == expected, "{what}");
    }
}

#[test]
#[ignore = "needs a GPU, and 8 GB in the temporary folder"]
fn cuda_gives_the_same_bits_for_every_cut_of_20000_tokens() {
    let folder = tempfile::tempdir().unwrap();
    let model = twin(folder.path());
    let options = RunnerOptions { device: DeviceChoice::Cuda(None), max_chunk: Some(16_384), ..Default::default() };
    let mut runner = load_model(&model, &options);
    assert_eq!(runner.info().chunk_tokens, 16_384);
    let (tokens, width): (Vec<u32>, _) = ((1000..21_000).collect(), model.vocabulary);

    // Logits for every token would be 20 GB, so only the last few are compared. The state depends on all.
    let quiet = tokens.len() - 16;
    let mut read = |chunk: usize, stop: usize| {
        let (mut sequence, mut logits) = (open(&mut runner), Vec::new());
        for end in (chunk..stop).step_by(chunk).chain([stop]).chain((stop + chunk..quiet).step_by(chunk)).chain([quiet])
        {
            runner.read(&mut sequence, &tokens, end, &[]).unwrap();
        }
        runner.read_logits(&mut sequence, &tokens, tokens.len(), &[], |row| logits.extend(row)).unwrap();
        (format!("chunks of {chunk}, stopping at {stop}"), sequence, logits)
    };
    let (_, expected, expected_logits) = read(16_384, 0);
    for (what, sequence, logits) in [read(7, 0), read(512, 0), read(8192, 0), read(16_384, 9229)] {
        assert_same_bits(&what, &logits, &expected_logits, width);
        assert_same_state(&what, &mut runner, &sequence, &expected);
    }
}

#[test]
#[ignore = "needs a GPU, and 8 GB in the temporary folder"]
fn cuda_gives_the_same_bits_alone_and_among_127_others() {
    let folder = tempfile::tempdir().unwrap();
    let options = RunnerOptions { device: DeviceChoice::Cuda(None), max_context: Some(4096), ..Default::default() };
    let mut runner = load_model(&twin(folder.path()), &options);
    let texts: Vec<Vec<u32>> =
        (1..=128).map(|index| (1000 * index..).take(20 + index as usize % 9).collect()).collect();
    for rows in 1..=runner.info().window_rows / texts.len() {
        assert_same_alone_and_together(&mut runner, &texts, |_| rows);
    }
}
