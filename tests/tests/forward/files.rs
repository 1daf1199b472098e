//! Shards, draft files and damaged models: each opens, or gets one message that names the cause.

use std::path::{Path, PathBuf};

use strata_model::gguf::Metadata;
use strata_model::{Draft, Model};
use strata_runtime::runner::DeviceChoice;
use strata_tests::{Checkpoint, Weights, fixture};

use crate::kit::*;

/// Writes the fixture as three shards: one of metadata alone, one of the n-gram table, and one of the rest.
pub fn write_shards(folder: &Path) -> [PathBuf; 3] {
    let Checkpoint { mut metadata, tensors } = Checkpoint::read(&fixture(QWEN4EXP));
    metadata.set("split.tensors.count", tensors.len() as i32);
    let (table, rest) = tensors.into_iter().partition(|(name, _)| name.starts_with("per_layer"));
    let mut number = 0_u16;
    [(metadata, Default::default()), (Metadata::default(), table), (Metadata::default(), rest)].map(
        |(mut metadata, tensors)| {
            metadata.set("split.no", number);
            metadata.set("split.count", 3_u16);
            number += 1;
            let path = folder.join(format!("model-{number:05}-of-00003.gguf"));
            Checkpoint { metadata, tensors }.write(&path);
            path
        },
    )
}

#[test]
fn any_shard_or_their_folder_opens_the_model() {
    let (folder, tokens) = (tempfile::tempdir().unwrap(), random_tokens(5, 416));
    let expected = chunk_logits(&mut load(QWEN4EXP, DeviceChoice::Cpu), &tokens, 5);
    for path in write_shards(folder.path()).iter().map(PathBuf::as_path).chain([folder.path()]) {
        assert_same_bits("shards", &chunk_logits(&mut load_path(path, DeviceChoice::Cpu), &tokens, 5), &expected, 416);
    }
}

#[test]
fn a_truncated_missing_or_renamed_shard_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second, third] = write_shards(folder.path());
    std::fs::File::options().write(true).open(&third).unwrap().set_len(1 << 20).unwrap();
    assert_refused(&first, "model-00003-of-00003.gguf: the file is truncated");
    std::fs::rename(&second, &third).unwrap();
    assert_refused(&first, "model-00002-of-00003.gguf is missing");
    let renamed = folder.path().join("model.gguf");
    std::fs::rename(&first, &renamed).unwrap();
    assert_refused(&renamed, "is one of 3 shards");
}

#[test]
fn what_is_no_model_is_told_apart() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    assert_refused(folder.path(), "holds no model");
    assert_refused(&path, "No such file");
    assert_refused(&fixture(MINI_NEXT_DRAFT), "only a draft layer");
    assert_refused(&fixture("conformance/qwen4exp-mmproj.gguf"), "only a vision tower");
    for (contents, words) in [
        ("\n<!DOCTYPE html><html></html>", "is a web page"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0", "is a Git LFS pointer"),
        ("", "is empty"),
        ("text", "not a GGUF file"),
        ("GGUF\0\0\0\x03", "version 50331648 is not supported"),
    ] {
        std::fs::write(&path, contents).unwrap();
        assert_refused(&path, words);
    }
}

#[test]
fn a_folder_opens_despite_stray_files() {
    let (top, model) = (tempfile::tempdir().unwrap(), Checkpoint::read(&fixture(MINI_NEXT)));
    let folder = top.path().join("Q8_0");
    std::fs::create_dir_all(folder.join("old.gguf")).unwrap();
    for name in ["._model.gguf", "model.gguf.part", "empty.gguf", "adapter_model.safetensors", "README.md"] {
        std::fs::write(folder.join(name), if name == "empty.gguf" { "" } else { "stray" }).unwrap();
    }
    for (name, key, value) in [
        ("model-imatrix.gguf", "general.type", "imatrix"),
        ("style-lora.gguf", "general.type", "adapter"),
        ("dflash-model.gguf", "general.architecture", "dflash"),
    ] {
        let mut stray = Checkpoint { metadata: model.metadata.clone(), ..Checkpoint::default() };
        stray.tensors.insert("blk.0.x".into(), Weights::floats(&[1], [0.0]));
        stray.metadata.set(key, value);
        stray.write(&folder.join(name));
    }
    std::fs::copy(fixture(MINI_NEXT_DRAFT), folder.join("model-MTP-Q8_0.gguf")).unwrap();
    model.write(&folder.join("model.GGUF"));
    for path in [&folder, top.path()] {
        let opened = Model::open(path).unwrap();
        assert_eq!(
            opened.all_files().collect::<Vec<_>>(),
            ["model.GGUF", "model-MTP-Q8_0.gguf"].map(|name| folder.join(name))
        );
    }
    model.write(&folder.join("other.gguf"));
    assert_refused(&folder, "several models");
}

#[test]
fn wrong_tensors_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut model) = (folder.path().join("model.gguf"), Checkpoint::read(&fixture("conformance/qwen35.gguf")));
    model.tensors.get_mut("blk.3.attn_k.weight").unwrap().shape.reverse();
    model.write(&path);
    assert_refused(&path, "tensor blk.3.attn_k.weight has shape [512, 64], but the model's sizes call for [64, 512]");
    model.tensors.remove("blk.1.ssm_a");
    model.write(&path);
    assert_refused(&path, "tensor blk.1.ssm_a is missing");
}

#[test]
fn any_size_in_the_metadata_opens_or_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (path, original) = (folder.path().join("model.gguf"), std::fs::read(fixture(QWEN4EXP)).unwrap());
    std::fs::write(&path, &original).unwrap();
    let (mut file, metadata) =
        (std::fs::File::options().write(true).open(&path).unwrap(), Checkpoint::read(&path).metadata);
    let mut refused = 0;
    for (key, value) in metadata.iter().filter(|(key, _)| key.starts_with("qwen4exp.")) {
        let strata_model::gguf::Value::U32(size) = *value else { continue };
        let entry = [key.as_bytes(), &4_u32.to_le_bytes()].concat();
        let offset = original.windows(entry.len()).position(|bytes| bytes == entry).unwrap() + entry.len();
        for size in [0, size + 1, size + 8, 1 << 24, u32::MAX, size] {
            positioned_io::WriteAt::write_all_at(&mut file, offset as u64, &size.to_le_bytes()).unwrap();
            refused += usize::from(Model::open(&path).is_err());
        }
    }
    assert!(refused > 80 && Model::open(&path).is_ok(), "{refused} were refused");
}

#[test]
fn zero_compress_ratios_still_mean_sparse_attention() {
    let (folder, mut model) = (tempfile::tempdir().unwrap(), Checkpoint::read(&fixture(QWEN4EXP)));
    model.metadata.set("qwen4exp.attention.compress_ratios", vec![0; 6]);
    model.write(&folder.path().join("model.gguf"));
    let tokens = random_tokens(60, 416);
    let logits = |path: &Path| chunk_logits(&mut load_path(path, DeviceChoice::Cpu), &tokens, 60);
    assert_same_bits("ratios of zero", &logits(folder.path()), &logits(&fixture(QWEN4EXP)), 416);
}

#[test]
fn a_file_may_scale_its_own_rope() {
    let (folder, mut model) = (tempfile::tempdir().unwrap(), Checkpoint::read(&fixture("conformance/qwen35.gguf")));
    model.metadata.set("qwen35.rope.scaling.type", "yarn");
    model.metadata.set("qwen35.rope.scaling.factor", 2.0_f32);
    model.metadata.set("qwen35.rope.scaling.original_context_length", 262_144_u32);
    model.tensors.insert("rope_freqs.weight".into(), Weights::floats(&[32], [4.0; 32]));
    model.write(&folder.path().join("model.gguf"));
    let (scaled, plain) = (&Model::open(folder.path()).unwrap().rope, &Model::open(fixture(QWEN4EXP)).unwrap().rope);
    let ratios: Vec<_> =
        scaled.frequencies().iter().zip(plain.frequencies()).map(|(new, old)| 4.0 * new / old).collect();
    // At this length the ramp runs from pair 14 to pair 22.
    for (pair, expected) in [(0, 1.0), (14, 1.0), (18, 0.75), (22, 0.5), (31, 0.5)] {
        assert!((ratios[pair] - expected).abs() < 1e-6, "{ratios:?}");
    }
    assert!((scaled.gain() - 1.0693).abs() < 1e-4);
}

#[test]
fn a_draft_file_is_found_unless_it_is_for_another_model() {
    assert!(Model::open(fixture(MINI_NEXT)).unwrap().draft_file.as_ref().unwrap().ends_with(MINI_NEXT_DRAFT));
    assert!(Model::open_with(fixture(MINI_NEXT), Draft::None).unwrap().draft.is_none());

    let message = Model::open_with(fixture(QWEN4EXP), Draft::File(fixture(MINI_NEXT_DRAFT))).unwrap_err().to_string();
    assert!(message.contains("mtp-mini-next-q8_0.gguf is not a draft layer for qwen4exp fixture"), "{message}");
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(fixture(QWEN4EXP), folder.path().join("model.gguf")).unwrap();
    std::fs::copy(fixture(MINI_NEXT_DRAFT), folder.path().join("mtp-model.gguf")).unwrap();
    assert!(Model::open(folder.path()).unwrap().draft.is_none());
}
