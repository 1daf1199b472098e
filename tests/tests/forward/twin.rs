//! Exactness at the real model's sizes, on a twin of four layers.

use clap::Parser;
use strata_model::Model;
use strata_runtime::runner::{DeviceChoice, RunnerOptions};
use strata_twin::Twin;

use crate::kit::*;

#[test]
#[ignore = "needs a GPU, and 8 GB in the temporary folder"]
fn cuda_gives_the_same_bits_for_every_cut_of_20000_tokens() {
    let folder = tempfile::tempdir().unwrap();
    Twin::parse_from(["twin", folder.path().to_str().unwrap(), "--layers=4", "--table-rows=100000"]).write().unwrap();
    let model = Model::open(folder.path()).unwrap();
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
