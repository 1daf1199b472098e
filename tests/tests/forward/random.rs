//! Random models whose sizes and storage types are unlike the fixtures'.

use serde_json::json;
use strata_kernels::Format;
use strata_model::{Architecture, Model};
use strata_runtime::runner::DeviceChoice;
use strata_tests::{Checkpoint, Tolerance, Weights};
use strata_twin::{Experts, Shape, Table};

use crate::kit::*;

on_each_device!(
    a_llama_from_gguf_matches_its_safetensors_on_the_cpu,
    a_mix_of_storage_types_matches_its_decoded_weights,
    scales_multiply_nvfp4_matrices_and_experts_in_files_and_packs
);

const VOCABULARY: usize = 533;

/// A `qwen4exp` in which no two sizes coincide.
pub const MIXED: Shape = Shape {
    architecture: Architecture::Qwen4Exp,
    layers: 3,
    width: 512,
    vocabulary: VOCABULARY,
    attention_interval: 2,
    heads: (3, 1),
    head_width: 256,
    gdn_heads: (2, 10),
    hidden: 160,
    experts: Experts { count: 11, active: 6, hidden: 256 },
    rank: 96,
    indexer: (2, 64),
    table: Table { layer: 0, heads: 4, rows: 20, width: 64 },
};

/// It selects every expert and, up to 128 tokens, every block, so there is no near-tie to excuse a row.
const SELECTS_ALL: Shape =
    Shape { experts: Experts { count: MIXED.experts.active, ..MIXED.experts }, indexer: (2, 128), ..MIXED };

/// Makes weights, giving each matrix the next of `formats` that its rows are whole blocks of.
pub fn random_model(shape: Shape, formats: &[Format]) -> Checkpoint {
    let (folder, mut formats) = (tempfile::tempdir().unwrap(), formats.to_vec());
    let next_format = |_, inputs: usize| {
        let next = formats.iter().position(|format| inputs.is_multiple_of(format.block_weights())).unwrap();
        formats[next..].rotate_left(1);
        formats[formats.len() - 1]
    };
    let path = folder.path().join("random.gguf");
    shape.write_random(&path, next_format).unwrap();
    // Norms that are all near one could be confused without a trace.
    let (mut model, mut random) = (Checkpoint::read(&path), fastrand::Rng::with_seed(1));
    for (_, norm) in model.tensors.iter_mut().filter(|(name, _)| name.contains("norm")) {
        *norm = Weights::floats(&norm.shape, (0..norm.shape[0]).map(|_| 0.5 + random.f32()));
    }
    model
}

fn a_llama_from_gguf_matches_its_safetensors_on_the_cpu(device: DeviceChoice) {
    let (width, hidden, head) = (320, 200, 64);
    let architecture = Architecture::Llama;
    let shape = Shape { architecture, layers: 2, width, hidden, heads: (5, 1), head_width: head, ..MIXED };
    let mut model = random_model(shape, &[Format::BF16, Format::F16, Format::F32]);
    // The embedding then serves as the head.
    model.tensors.remove("output.weight");

    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 2, "hidden_size": width, "intermediate_size": hidden,
        "num_attention_heads": 5, "num_key_value_heads": 1, "rms_norm_eps": 1e-6, "rope_theta": 1e7,
        "max_position_embeddings": 1024,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    std::fs::write(folder.path().join("model.safetensors"), safetensors(&model)).unwrap();
    let tokens = random_tokens(70, VOCABULARY);
    let expected = chunk_logits(&mut load_path(folder.path(), DeviceChoice::Cpu), &tokens, 70);

    // llama.cpp's converter puts each rotated pair's rows side by side.
    for (_, weights) in model.tensors.iter_mut().filter(|(name, _)| name.contains("attn_q") || name.contains("attn_k"))
    {
        let rows: Vec<_> = weights.rows().collect();
        let pairs =
            rows.chunks(head).flat_map(|rows| (0..head / 2).map(|pair| [rows[pair], rows[pair + head / 2]].concat()));
        weights.bytes = pairs.flatten().collect();
    }
    let path = folder.path().join("model.gguf");
    model.write(&path);
    let mut runner = load_path(&path, device);
    Tolerance::F16.check("llama by chunks", &chunk_logits(&mut runner, &tokens, 33), &expected, VOCABULARY);
    Tolerance::F16.check("llama by windows", &window_logits(&mut runner, &tokens, 7), &expected, VOCABULARY);
}

fn safetensors(model: &Checkpoint) -> Vec<u8> {
    let renames = [
        ("token_embd", "model.embed_tokens"),
        ("output_norm", "model.norm"),
        ("blk", "model.layers"),
        ("attn_norm", "input_layernorm"),
        ("ffn_norm", "post_attention_layernorm"),
        ("attn_q", "self_attn.q_proj"),
        ("attn_k", "self_attn.k_proj"),
        ("attn_v", "self_attn.v_proj"),
        ("attn_output", "self_attn.o_proj"),
        ("ffn_gate", "mlp.gate_proj"),
        ("ffn_up", "mlp.up_proj"),
        ("ffn_down", "mlp.down_proj"),
    ];
    let (mut header, mut data) = (json!({}), Vec::new());
    for (name, Weights { format, shape, bytes }) in &model.tensors {
        let name = renames.iter().fold(name.clone(), |name, (from, to)| name.replace(from, to));
        let shape: Vec<_> = shape.iter().take(2).rev().collect();
        header[name] =
            json!({"dtype": format.name(), "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()]});
        data.extend_from_slice(bytes);
    }
    let header = header.to_string().into_bytes();
    [(header.len() as u64).to_le_bytes().to_vec(), header, data].concat()
}

fn a_mix_of_storage_types_matches_its_decoded_weights(device: DeviceChoice) {
    check_against_decoded(MIXED, Tolerance::INT8.excusing_near_ties(), device);
    check_against_decoded(SELECTS_ALL, Tolerance::INT8, device);
}

fn check_against_decoded(shape: Shape, tolerance: Tolerance, device: DeviceChoice) {
    let (folder, mut model) = (tempfile::tempdir().unwrap(), random_model(shape, &Format::ALL));
    let (mixed, decoded) = (folder.path().join("mixed.gguf"), folder.path().join("decoded.gguf"));
    model.write(&mixed);
    model.tensors.values_mut().for_each(|weights| *weights = Weights::floats(&weights.shape, weights.values()));
    model.write(&decoded);

    let tokens = random_tokens(90, VOCABULARY);
    let expected = chunk_logits(&mut load_path(&decoded, DeviceChoice::Cpu), &tokens, 90);
    let mut runner = load_path(&mixed, device);
    tolerance.check("mixed types by chunks", &chunk_logits(&mut runner, &tokens, 50), &expected, VOCABULARY);
    tolerance.check("mixed types by windows", &window_logits(&mut runner, &tokens, 8), &expected, VOCABULARY);
}

fn scales_multiply_nvfp4_matrices_and_experts_in_files_and_packs(device: DeviceChoice) {
    let (folder, mut scaled) =
        (tempfile::tempdir().unwrap(), random_model(Shape { hidden: 192, rank: 128, ..SELECTS_ALL }, &[Format::NVFP4]));
    let (mut decoded, mut random) = (scaled.clone(), fastrand::Rng::with_seed(2));
    for (name, weights) in &mut decoded.tensors {
        let mut values = weights.values();
        if weights.format == Format::NVFP4 && !name.contains("token_embd") {
            // As in real files, the stored weights are far larger than they stand for. Each expert has its own scale.
            let count = weights.shape.get(2).copied().unwrap_or(1);
            let rms = (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt();
            let large = Weights { bytes: Format::NVFP4.random(values.len(), 100.0, random.u64(..)), ..weights.clone() };
            let scales: Vec<_> = (0..count).map(|_| rms / 100.0 * (0.6 + 0.8 * random.f32())).collect();
            values = large.values();
            let matrices = values.chunks_mut(weights.shape.iter().take(2).product()).zip(&scales);
            matrices.for_each(|(matrix, scale)| matrix.iter_mut().for_each(|value| *value *= scale));
            scaled.tensors.insert(name.replace(".weight", ".scale"), Weights::floats(&[count], scales));
            scaled.tensors.insert(name.clone(), large);
        }
        *weights = Weights::floats(&weights.shape, values);
    }
    for name in ["blk.0.ffn_gate_exps.scale", "blk.0.ffn_down_exps.scale", "output.scale"] {
        assert!(scaled.tensors.contains_key(name), "{name}");
    }
    let [file, floats, pack] = ["scaled.gguf", "floats.gguf", "pack.gguf"].map(|name| folder.path().join(name));
    scaled.write(&file);
    decoded.write(&floats);
    Model::open(&file).unwrap().write_pack(&pack, &|_, _| {}).unwrap();

    let tokens = random_tokens(60, VOCABULARY);
    let expected = chunk_logits(&mut load_path(&floats, DeviceChoice::Cpu), &tokens, 60);
    let logits = |path| {
        let mut runner = load_path(path, device);
        [chunk_logits(&mut runner, &tokens, 50), window_logits(&mut runner, &tokens, 8)]
    };
    for ((what, actual), packed) in ["chunks", "windows"].into_iter().zip(logits(&file)).zip(logits(&pack)) {
        Tolerance::INT8.check(what, &actual, &expected, VOCABULARY);
        assert_same_bits(what, &packed, &actual, VOCABULARY);
    }
}
