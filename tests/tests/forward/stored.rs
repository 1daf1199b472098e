//! What users stored with version 0.1.0 still opens. That version wrote these fixtures, so never write them again.
//!
//! The pack is of a random `qwen4exp` with two layers of four experts, and the logits are those of its source file.

use std::collections::BTreeMap;
use std::fs::File;

use flate2::read::GzDecoder;
use strata_kernels::{Format, pack};
use strata_model::Model;
use strata_runtime::runner::{DeviceChoice, Misses, RunnerOptions};
use strata_tests::{Tolerance, fixture, read_json, read_npy};

use crate::kit::*;

on_each_device!(a_pack_gives_its_logits, an_expert_profile_fills_the_cache);

const TOKENS: [u32; 4] = [5, 300, 77, 412];

fn stored_pack(folder: &tempfile::TempDir) -> Model {
    let path = folder.path().join("tiny.pack.gguf");
    let mut bytes = GzDecoder::new(File::open(fixture("stored-0.1.0/tiny.pack.gguf.gz")).unwrap());
    std::io::copy(&mut bytes, &mut File::create(&path).unwrap()).unwrap();
    Model::open(path).unwrap()
}

fn a_pack_gives_its_logits(device: DeviceChoice) {
    let folder = tempfile::tempdir().unwrap();
    let (model, expected) = (stored_pack(&folder), read_npy(&fixture("stored-0.1.0/tiny.logits.npy")));
    let paged = RunnerOptions { ram: Some(0), expert_slots: Some(2), ..options(with_own_memory(device)) };
    for options in [options(device), paged] {
        let logits = chunk_logits(&mut load_model(&model, &options), &TOKENS, 4);
        Tolerance::INT8.check("the stored pack", &logits, &expected, model.vocabulary);
    }
}

fn an_expert_profile_fills_the_cache(device: DeviceChoice) {
    let folder = tempfile::tempdir().unwrap();
    let (model, path) = (stored_pack(&folder), folder.path().join("profile"));
    let stored = std::fs::read(fixture("stored-0.1.0/tiny.profile")).unwrap();
    std::fs::write(&path, &stored).unwrap();
    let (expert_profile, expert_slots, misses) = (Some(path.clone()), Some(4), Misses::Fetch);
    let warm = RunnerOptions { expert_profile, expert_slots, misses, ..options(with_own_memory(device)) };

    let mut runner = load_model(&model, &warm);
    let expected = window_logits(&mut load_model(&model, &options(device)), &TOKENS, 1);
    assert_same_bits("from the stored profile", &window_logits(&mut runner, &TOKENS, 1), &expected, model.vocabulary);
    let counts = runner.expert_counts().unwrap();
    assert_eq!((counts.cached, counts.fetched), (16, 0));
    std::fs::remove_file(&path).unwrap();
    drop(runner);
    assert_eq!(std::fs::read(path).unwrap(), stored);
}

/// A pack holds experts as the kernels read them, so a new layout for any format needs a new version of the pack.
#[test]
fn every_format_keeps_its_layout() {
    let checksums: BTreeMap<String, u32> = read_json("stored-0.1.0/layouts.json");
    for (name, expected) in checksums {
        let format = Format::ALL.into_iter().find(|format| format.name() == name).unwrap();
        let row_bytes = format.row_bytes(512);
        let rows: Vec<_> = (0..20 * row_bytes as u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        let mut packed = vec![0; pack::packed_bytes(format, 512, 20)];
        pack::pack(format, 512, 0..20, |row| &rows[row * row_bytes..][..row_bytes], &mut packed);
        assert_eq!(crc32fast::hash(&packed), expected, "{name}");
    }
}
