//! The layouts that llama.cpp's converter can write give the bytes of the same model with separate tensors.

use std::path::{Path, PathBuf};

use strata_model::gguf::Metadata;
use strata_model::{Companions, Error, Model};
use strata_runtime::runner::{DeviceChoice, Outcome, Sampling};
use strata_tests::{Checkpoint, Weights, fixture};

use crate::kit::*;

on_each_device!(joined_tensors_give_the_same_bytes);

const TABLE: &str = "per_layer_token_embd.weight";

/// Joins every set of matrices that the converter can join, where the storage types allow it.
pub fn join(mut model: Checkpoint) -> Checkpoint {
    let joins: [(&str, &[&str]); 5] = [
        ("hc_attn_down_inject", &["hc_attn_down", "hc_attn_inject"]),
        ("hc_ffn_down_inject", &["hc_ffn_down", "hc_ffn_inject"]),
        ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
        ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
        ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ];
    let count = model.tensors.len();
    for (layer, (joined, parts)) in (0..8).flat_map(|layer| joins.map(|join| (layer, join))) {
        let name = |stem: &str| format!("blk.{layer}.{stem}.weight");
        let parts = parts.iter().filter_map(|part| model.tensors.remove(&name(part)));
        let whole = parts.reduce(|first, second| first.join(&second));
        model.tensors.extend(whole.map(|whole| (name(joined), whole)));
    }
    assert!(model.tensors.len() < count);
    model
}

/// A fixture in which the matrices of each such set have one storage type.
fn joinable(name: &str) -> Checkpoint {
    let mut model = Checkpoint::read(&fixture(name));
    for (_, weights) in model.tensors.iter_mut().filter(|(name, _)| name.contains(".hc_")) {
        *weights = Weights::floats(&weights.shape, weights.values());
    }
    model
}

fn results(model: &Model, device: DeviceChoice) -> (Vec<u32>, Vec<Outcome>) {
    let (mut runner, tokens) = (load_model(model, &options(device)), random_tokens(45, 380));
    let logits = [chunk_logits(&mut runner, &tokens, 32), window_logits(&mut runner, &tokens, 8)].concat();
    (logits.into_iter().map(f32::to_bits).collect(), speculate(&mut runner, &tokens, &Sampling::default(), 2, 6))
}

fn joined_tensors_give_the_same_bytes(device: DeviceChoice) {
    for names in [&[QWEN4EXP][..], &["conformance/qwen35.gguf"], &[MINI_NEXT, MINI_NEXT_DRAFT]] {
        let [separate, joined] = [std::convert::identity, join].map(|lay_out| {
            let folder = tempfile::tempdir().unwrap();
            for (name, file) in names.iter().zip(["model.gguf", "mtp-model.gguf"]) {
                lay_out(joinable(name)).write(&folder.path().join(file));
            }
            let model = Model::open(folder.path()).unwrap();
            assert_eq!(model.draft.is_some(), names.len() == 2);
            results(&model, device)
        });
        assert!(joined == separate, "{names:?}");
    }
}

#[test]
fn a_part_beside_its_joined_tensor_is_refused() {
    let (folder, separate) = (tempfile::tempdir().unwrap(), joinable(QWEN4EXP));
    let (mut model, name) = (join(separate.clone()), "blk.0.ssm_alpha.weight");
    model.tensors.insert(name.into(), separate.tensors[name].clone());
    model.write(&folder.path().join("model.gguf"));
    assert_refused(folder.path(), name);
}

/// Writes the fixture without its n-gram table, and gives the file's path and the table.
pub fn write_without_table(folder: &Path) -> (PathBuf, Checkpoint) {
    let (path, mut model) = (folder.join("no-ple-model.gguf"), Checkpoint::read(&fixture(QWEN4EXP)));
    let tensors = model.tensors.remove_entry(TABLE).into_iter().collect();
    model.write(&path);
    (path, Checkpoint { metadata: model.metadata, tensors })
}

#[test]
fn a_table_in_a_file_of_its_own_is_found_named_or_packed() {
    let (folder, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (path, table) = write_without_table(folder.path());
    let expected = results(&Model::open(fixture(QWEN4EXP)).unwrap(), DeviceChoice::Cpu);
    let check = |model: &Model| assert!(results(model, DeviceChoice::Cpu) == expected);
    assert!(matches!(Model::open(&path), Err(Error::NoNgramTable { candidates, .. }) if candidates.is_empty()));

    let named = elsewhere.path().join("table.gguf");
    Checkpoint { metadata: Metadata::default(), ..table.clone() }.write(&named);
    check(&Model::open_with(&path, Companions { ngram_table: Some(named), ..Default::default() }).unwrap());

    table.write(&folder.path().join("rows.gguf"));
    let model = Model::open(folder.path()).unwrap();
    check(&model);
    model.write_pack(&elsewhere.path().join("packed.gguf"), &|_, _| {}).unwrap();
    check(&Model::open(elsewhere.path().join("packed.gguf")).unwrap());

    table.write(&folder.path().join("ple-other.gguf"));
    assert!(matches!(Model::open(&path), Err(Error::NoNgramTable { candidates, .. }) if candidates.len() == 2));
    table.write(&folder.path().join("ple-model.gguf"));
    assert_eq!(Model::open(&path).unwrap().files()[1], folder.path().join("ple-model.gguf"));
}

#[test]
fn another_models_table_is_not_taken() {
    let folder = tempfile::tempdir().unwrap();
    let ((path, table), file) = (write_without_table(folder.path()), folder.path().join("ple-model.gguf"));
    let named = |model: &Path| {
        let companions = Companions { ngram_table: Some(file.clone()), ..Default::default() };
        Model::open_with(model, companions).unwrap_err().to_string()
    };
    let mut other = table.clone();
    other.metadata.set("general.name", "a fine-tune");
    other.write(&file);
    assert_refused(&path, "does not hold its n-gram table");
    assert!(named(&fixture("conformance/qwen35.gguf")).contains("no use for an n-gram table"));

    let mut other = table;
    other.metadata.set("qwen4exp.ple.layer_multipliers", vec![1_u64, 2, 3]);
    other.write(&file);
    assert_refused(&path, "does not hold its n-gram table");
    assert!(named(&path).contains("qwen4exp.ple.layer_multipliers differs"));
}
