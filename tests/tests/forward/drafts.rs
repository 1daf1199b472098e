//! Draft layers in each layout, made by rearranging the fixtures' tensors.

use std::collections::BTreeMap;

use strata_model::gguf::Metadata;
use strata_model::{Draft, Model};
use strata_runtime::runner::{DeviceChoice, Outcome, Sampling};
use strata_tests::{Checkpoint, Weights, fixture};

use crate::kit::*;

on_each_device!(every_layout_drafts_alike, a_qwen35_draft_takes_the_normalised_hidden_state);

fn layout_b(mut draft: Checkpoint) -> Checkpoint {
    let rename = |(name, weights): (String, _)| (name.replace("blk.4.nextn.hc_head", "output_hc"), weights);
    draft.tensors = draft.tensors.into_iter().map(rename).collect();
    // Published files bring these along, and the draft layer has no use for them.
    for name in ["token_embd", "output", "blk.4.nextn.shared_head_norm", "blk.4.nextn.shared_head_head"] {
        draft.tensors.insert(format!("{name}.weight"), Weights::floats(&[1], [0.0]));
    }
    draft
}

/// Hugging Face's names, with norms less one and some matrices joined or split.
fn layout_c(draft: &Checkpoint) -> Checkpoint {
    let get = |name: &str| draft.tensors[&format!("blk.4.{name}.weight")].clone();
    let norm = |name: &str| Weights::floats(&get(name).shape, get(name).values().iter().map(|weight| weight - 1.0));
    let join = |first: &str, second: &str| get(first).join(&get(second));
    let half = |which: usize| {
        let both = get("nextn.eh_proj");
        let bytes = both.rows().flat_map(|row| row.chunks(row.len() / 2).nth(which).unwrap()).copied().collect();
        Weights { format: both.format, shape: vec![both.shape[1]; 2], bytes }
    };

    let mut tensors = BTreeMap::new();
    let mut add = |name: &str, weights| tensors.insert(format!("mtp.{name}"), weights);
    add("fc_embedding.weight", half(0));
    add("fc_hidden.weight", half(1));
    add("pre_fc_norm_embedding.weight", norm("nextn.enorm"));
    add("pre_fc_norm_hidden.weight", norm("nextn.hnorm"));
    for (theirs, ours) in [
        ("hyper_connection_mixer", "nextn.hc_head"),
        ("layers.0.attn_hyper_connection", "hc_attn"),
        ("layers.0.mlp_hyper_connection", "hc_ffn"),
    ] {
        add(&format!("{theirs}.hc_norm.weight"), norm(&format!("{ours}_norm")));
        add(&format!("{theirs}.input_mix_weight_down.weight"), get(&format!("{ours}_down")));
        add(&format!("{theirs}.input_mix_weight_up.weight"), get(&format!("{ours}_up")));
        if theirs.starts_with("layers") {
            add(&format!("{theirs}.block_inject_weight.weight"), get(&format!("{ours}_inject")));
        }
    }
    for (name, weights) in [
        ("self_attn.q_proj.weight", get("attn_q")),
        ("self_attn.k_proj.weight", get("attn_k")),
        ("self_attn.v_proj.weight", get("attn_v")),
        ("self_attn.o_proj.weight", get("attn_output")),
        ("self_attn.q_norm.weight", norm("attn_q_norm")),
        ("self_attn.k_norm.weight", norm("attn_k_norm")),
        ("self_attn.indexer.index_qk_proj.weight", join("indexer.q_proj", "indexer.k_proj")),
        ("self_attn.indexer.q_layernorm.weight", norm("indexer.q_norm")),
        ("self_attn.indexer.k_layernorm.weight", norm("indexer.k_norm")),
        ("mlp.gate.weight", get("ffn_gate_inp")),
        ("mlp.experts.gate_up_proj", join("ffn_gate_exps", "ffn_up_exps")),
        ("mlp.experts.down_proj", get("ffn_down_exps")),
        ("mlp.shared_expert.gate_proj.weight", get("ffn_gate_shexp")),
        ("mlp.shared_expert.up_proj.weight", get("ffn_up_shexp")),
        ("mlp.shared_expert.down_proj.weight", get("ffn_down_shexp")),
        ("mlp.shared_expert_gate.weight", get("ffn_gate_inp_shexp")),
    ] {
        add(&format!("layers.0.{name}"), weights);
    }
    assert_eq!(tensors.len(), 31);
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "qwen4exp-mtp");
    Checkpoint { metadata, tensors }
}

fn every_layout_drafts_alike(device: DeviceChoice) {
    let (folder, case) = (tempfile::tempdir().unwrap(), Cases::named("repeat-noise"));
    let windows = |model: Model| -> Vec<Outcome> {
        speculate(&mut load_model(&model, &options(device)), &case.prompt_ids, &Sampling::default(), 3, 20)
    };
    let expected = windows(Model::open(fixture(MINI_NEXT)).unwrap());
    assert!(expected[1..].iter().all(|window| window.tokens.len() == 4), "this text is drafted without a miss");

    let draft = Checkpoint::read(&fixture(MINI_NEXT_DRAFT));
    for (name, layout) in [("b.gguf", layout_b(draft.clone())), ("c.gguf", layout_c(&draft))] {
        let path = folder.path().join(name);
        layout.write(&path);
        assert_eq!(windows(Model::open_with(fixture(MINI_NEXT), Draft::File(path)).unwrap()), expected, "{name}");
    }
    let (mut appended, path) = (draft, folder.path().join("appended.gguf"));
    appended.tensors.extend(Checkpoint::read(&fixture(MINI_NEXT)).tensors);
    appended.write(&path);
    assert_eq!(windows(Model::open(path).unwrap()), expected, "as the model's last block");
}

/// A draft layer that only passes its hidden state on must repeat the model's own choice, if and only if that state
/// has been through the model's final norm, whose weights here flip every other sign.
fn a_qwen35_draft_takes_the_normalised_hidden_state(device: DeviceChoice) {
    let (mut model, width) = (Checkpoint::read(&fixture("conformance/qwen35.gguf")), 64);
    model.metadata.set("qwen35.block_count", 5_u32);
    model.metadata.set("qwen35.nextn_predict_layers", 1_u32);
    for (name, mut weights) in model.tensors.clone().into_iter().filter(|(name, _)| name.starts_with("blk.3.")) {
        if name.contains("attn_output") || name.contains("ffn_down") {
            weights.bytes.fill(0);
        }
        model.tensors.insert(name.replace("blk.3.", "blk.4."), weights);
    }
    let signs = Weights::floats(&[width], (0..width).map(|index| if index % 2 == 0 { 1.0 } else { -1.0 }));
    model.tensors.insert("output_norm.weight".into(), signs);
    for name in ["enorm", "hnorm", "shared_head_norm"] {
        model.tensors.insert(format!("blk.4.nextn.{name}.weight"), Weights::floats(&[width], vec![1.0; width]));
    }
    let hidden_only = (0..width).flat_map(|row| (0..2 * width).map(move |column| f32::from(column == width + row)));
    model.tensors.insert("blk.4.nextn.eh_proj.weight".into(), Weights::floats(&[2 * width, width], hidden_only));
    let folder = tempfile::tempdir().unwrap();
    model.write(&folder.path().join("model.gguf"));

    let mut runner = load_path(folder.path(), device);
    for window in speculate(&mut runner, &random_tokens(9, 300), &Sampling::default(), 2, 10) {
        assert_eq!(window.drafts, [*window.tokens.last().unwrap(); 2]);
    }
}
