//! Nothing in a file is ignored: a tensor or key that would change the results is obeyed, or refused by name.

use std::path::Path;

use strata_kernels::Format;
use strata_model::gguf::{Header, Value};
use strata_model::{Draft, Error, Model, Outline, Vision};
use strata_tests::{Checkpoint, Weights, fixture};
use strata_twin::Shape;

use crate::kit::*;
use crate::random::{MIXED, random_model};

const QWEN35: &str = "conformance/qwen35.gguf";

fn write_with(source: &str, tensor: &str, path: &Path) {
    let mut file = Checkpoint::read(&fixture(source));
    file.tensors.insert(tensor.into(), Weights::floats(&[1], [0.001]));
    file.write(path);
}

/// Opening the file and checking its header must agree.
#[track_caller]
fn assert_unsupported(path: &Path, name: &str) {
    for error in [Model::open(path).unwrap_err(), Outline::check(&[Header::read(path).unwrap()]).unwrap_err()] {
        assert!(matches!(&error, Error::Unsupported(message) if message.contains(name)), "{error}");
    }
}

#[test]
fn a_tensor_that_the_model_does_not_use_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    for name in [
        "blk.0.ffn_down.scale",
        "blk.0.attn_norm.scale",
        "token_embd.scale",
        "blk.3.attn_q.bias",
        "output_norm.bias",
        "blk.3.attn_sinks.weight",
        "blk.4.attn_norm.weight",
        "cls.output.weight",
    ] {
        write_with(QWEN35, name, &path);
        assert_unsupported(&path, name);
    }
    for harmless in ["blk.0.ffn_down.input_scale", "blk.3.attn_k.k_scale"] {
        write_with(QWEN35, harmless, &path);
        Model::open(&path).unwrap();
    }
}

#[test]
fn so_is_one_in_a_draft_file_or_a_tower() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("companion.gguf");
    write_with(MINI_NEXT_DRAFT, "blk.4.attn_q.bias", &path);
    let error = Model::open_with(fixture(MINI_NEXT), Draft::File(path.clone())).unwrap_err();
    assert!(error.to_string().contains("blk.4.attn_q.bias"), "{error}");
    write_with("conformance/qwen4exp-mmproj.gguf", "v.pre_ln.weight", &path);
    assert!(Vision::open(&path).unwrap_err().to_string().contains("v.pre_ln.weight"));
}

#[test]
fn a_draft_layer_that_is_left_out_is_no_stray() {
    let (folder, mut model) = (tempfile::tempdir().unwrap(), Checkpoint::read(&fixture(MINI_NEXT_DRAFT)));
    model.tensors.extend(Checkpoint::read(&fixture(MINI_NEXT)).tensors);
    model.write(&folder.path().join("model.gguf"));
    assert!(Model::open_with(folder.path(), Draft::None).unwrap().draft.is_none());
}

#[test]
fn a_scale_that_cannot_be_applied_to_nvfp4_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let plain = random_model(Shape { layers: 1, hidden: 192, rank: 64, ..MIXED }, &[Format::NVFP4]);
    let write = |mut model: Checkpoint, name: &str, values: &[f32]| {
        model.tensors.insert(name.into(), Weights::floats(&[values.len()], values.iter().copied()));
        model.write(&path);
    };
    for (name, values) in [
        ("token_embd.scale", &[2.0][..]),
        ("per_layer_token_embd.scale", &[2.0]),
        ("blk.0.ffn_down_exps.scale", &[2.0]),
        ("blk.0.ssm_out.scale", &[2.0, 2.0]),
        ("output.scale", &[f32::NAN]),
    ] {
        write(plain.clone(), name, values);
        assert_refused(&path, name);
    }

    // Version 0.1.0 copied the experts' scales into a pack, and left them out of its blobs.
    let pack = folder.path().join("pack.gguf");
    plain.write(&path);
    Model::open(&path).unwrap().write_pack(&pack, &|_, _| {}).unwrap();
    write(Checkpoint::read(&pack), "blk.0.ffn_up_exps.scale", &[2.0; MIXED.experts.count]);
    assert!(matches!(Model::open(&path), Err(Error::BadPack(message)) if message.contains("ffn_up_exps.scale")));
}

#[test]
fn a_key_that_changes_the_arithmetic_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let write = |key: &str, value: Value| {
        let mut model = Checkpoint::read(&fixture(QWEN35));
        model.metadata.set(key, value);
        model.write(&path);
    };
    write("prism.hadamard.version", 1_u32.into());
    assert_unsupported(&path, "prism.hadamard.version");
    for (key, neutral, other) in [
        ("qwen35.attention.scale", Value::from(0.0625_f32), Value::from(0.1_f32)),
        ("qwen35.attention.causal", true.into(), false.into()),
        ("qwen35.attention.sliding_window", 0_u32.into(), 128_u32.into()),
        ("qwen35.final_logit_softcapping", 0.0_f32.into(), 30.0_f32.into()),
        ("qwen35.swiglu_clamp_exp", vec![0.0_f32; 4].into(), vec![0.0_f32, 0.0, 0.0, 7.0].into()),
        ("qwen35.hidden_activation", "silu".into(), "gelu".into()),
        ("qwen35.rope.scaling.factor", 1.0_f32.into(), 4.0_f32.into()),
    ] {
        write(key, neutral);
        Model::open(&path).unwrap();
        write(key, other);
        assert_unsupported(&path, key.trim_end_matches(".factor"));
    }
    write("qwen35.something.new", 7_u32.into());
    Model::open(&path).unwrap();
}
