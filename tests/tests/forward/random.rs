//! Random models whose sizes and storage types are unlike the fixtures'.

use serde_json::json;
use strata_kernels::Format;
use strata_runtime::runner::DeviceChoice;
use strata_tests::{Checkpoint, Tolerance, Weights};

use crate::kit::*;

on_each_device!(
    a_llama_from_gguf_matches_its_safetensors_on_the_cpu,
    a_mix_of_storage_types_matches_its_decoded_weights
);

const VOCABULARY: usize = 333;

/// Makes weights, giving each matrix the next of `formats` that its rows are whole blocks of.
struct Maker {
    model: Checkpoint,
    architecture: &'static str,
    formats: Vec<Format>,
    random: fastrand::Rng,
}

impl Maker {
    fn new(architecture: &'static str, formats: &[Format], sizes: &[(&str, usize)]) -> Self {
        let mut model = Checkpoint::default();
        model.metadata.set("general.architecture", architecture);
        let mut maker = Self { model, architecture, formats: formats.to_vec(), random: fastrand::Rng::with_seed(1) };
        maker.set("attention.layer_norm_rms_epsilon", 1e-5_f32);
        maker.set("context_length", 1024_u32);
        sizes.iter().for_each(|&(key, size)| maker.set(key, size as u32));
        maker
    }

    fn set(&mut self, key: &str, value: impl Into<strata_model::gguf::Value>) {
        self.model.metadata.set(format!("{}.{key}", self.architecture), value);
    }

    fn matrix(&mut self, name: &str, shape: &[usize], gain: f32) {
        let next = self.formats.iter().position(|format| shape[0].is_multiple_of(format.block_weights())).unwrap();
        let format = self.formats.remove(next);
        self.formats.push(format);
        let bytes = format.random(shape.iter().product(), gain / (shape[0] as f32).sqrt(), self.random.u64(..));
        self.model.tensors.insert(format!("{name}.weight"), Weights { format, shape: shape.to_vec(), bytes });
    }

    fn vector(&mut self, name: &str, shape: &[usize], middle: f32) {
        let values = (0..shape.iter().product()).map(|_| middle + self.random.f32() - 0.5);
        self.model.tensors.insert(name.to_owned(), Weights::floats(shape, values));
    }

    fn norm(&mut self, name: &str, width: usize) {
        self.vector(&format!("{name}.weight"), &[width], 1.0);
    }

    fn swiglu(&mut self, prefix: &str, suffix: &str, width: usize, hidden: usize, count: usize) {
        self.matrix(&format!("{prefix}ffn_gate{suffix}"), &[width, hidden, count], 1.0);
        self.matrix(&format!("{prefix}ffn_up{suffix}"), &[width, hidden, count], 1.0);
        self.matrix(&format!("{prefix}ffn_down{suffix}"), &[hidden, width, count], 0.5);
    }
}

fn a_llama_from_gguf_matches_its_safetensors_on_the_cpu(device: DeviceChoice) {
    let (width, hidden, head) = (320, 200, 64);
    let sizes = [
        ("block_count", 2),
        ("embedding_length", width),
        ("feed_forward_length", hidden),
        ("attention.head_count", 5),
        ("attention.head_count_kv", 1),
    ];
    let mut maker = Maker::new("llama", &[Format::BF16, Format::F16, Format::F32], &sizes);
    maker.matrix("token_embd", &[width, VOCABULARY], 8.0);
    maker.norm("output_norm", width);
    for prefix in ["blk.0.", "blk.1."] {
        for (name, outputs) in [("attn_q", width), ("attn_k", head), ("attn_v", head), ("attn_output", width)] {
            maker.matrix(&format!("{prefix}{name}"), &[width, outputs], 1.5);
        }
        maker.swiglu(prefix, "", width, hidden, 1);
        maker.norm(&format!("{prefix}attn_norm"), width);
        maker.norm(&format!("{prefix}ffn_norm"), width);
    }

    let (folder, mut model) = (tempfile::tempdir().unwrap(), maker.model);
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 2, "hidden_size": width, "intermediate_size": hidden,
        "num_attention_heads": 5, "num_key_value_heads": 1, "rms_norm_eps": 1e-5, "max_position_embeddings": 1024,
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

/// A `qwen4exp` in which no two sizes coincide, with matrices of every storage type.
fn mixed_model() -> Checkpoint {
    let (width, rank, hidden, shared, experts, row_width) = (512, 96, 256, 160, 11, 64);
    let sizes = [
        ("block_count", 3),
        ("embedding_length", width),
        ("full_attention_interval", 2),
        ("attention.head_count", 3),
        ("attention.head_count_kv", 1),
        ("attention.key_length", 256),
        ("attention.indexer.head_count", 2),
        ("attention.indexer.key_length", 128),
        ("attention.indexer.top_k", 64),
        ("rope.dimension_count", 64),
        ("expert_count", experts),
        ("expert_used_count", 6),
        ("expert_feed_forward_length", hidden),
        ("expert_shared_feed_forward_length", shared),
        ("ssm.conv_kernel", 4),
        ("ssm.state_size", 128),
        ("ssm.group_count", 2),
        ("ssm.time_step_rank", 10),
        ("hyper_connection.count", 4),
        ("hyper_connection.low_rank", rank),
        ("ple.ngram_size", 3),
        ("ple.heads_per_ngram", 2),
        ("ple.conv_kernel", 4),
        ("ple.eos_token_id", 5),
        ("embedding_length_per_layer_input", row_width),
    ];
    let mut maker = Maker::new("qwen4exp", &Format::ALL, &sizes);
    maker.set("ple.layers", vec![0]);
    maker.set("attention.compress_ratios", vec![0, 4, 0]);
    maker.set("ple.layer_multipliers", vec![23703573157769_u64, 20109073645365, 8052911324071]);
    maker.set("ple.head_offsets", vec![0_u64, 23, 52, 83]);
    maker.set("ple.head_vocab_sizes", vec![23_u64, 29, 31, 37]);
    maker.matrix("token_embd", &[width, VOCABULARY], 24.0);
    maker.matrix("output", &[width, VOCABULARY], 1.0);
    maker.matrix("per_layer_token_embd", &[row_width, 120], 8.0);
    maker.matrix("blk.0.ple_key", &[4 * row_width, 4 * width], 1.0);
    maker.matrix("blk.0.ple_value", &[4 * row_width, width], 1.0);
    maker.vector("blk.0.ple_conv1d.weight", &[4, 4 * width], 0.0);
    ["key", "query", "conv"].iter().for_each(|name| maker.norm(&format!("blk.0.ple_norm_{name}"), 4 * width));

    let layers = ["blk.0.", "blk.1.", "blk.2."];
    let reads = layers.iter().flat_map(|prefix| [format!("{prefix}hc_attn"), format!("{prefix}hc_ffn")]);
    for name in reads.chain(["output_hc".to_owned()]) {
        maker.norm(&format!("{name}_norm"), 4 * width);
        maker.matrix(&format!("{name}_down"), &[4 * width, rank], 4.0);
        maker.matrix(&format!("{name}_up"), &[rank, 4 * width], 2.0);
        maker.matrix(&format!("{name}_inject"), &[4 * width, 4], 2.0);
    }
    for prefix in layers {
        let name = |name: &str| format!("{prefix}{name}");
        let mut inputs = vec![("ffn_gate_inp", experts), ("ffn_gate_inp_shexp", 1)];
        if prefix == "blk.1." {
            inputs.extend([
                ("attn_q", 1536),
                ("attn_k", 256),
                ("attn_v", 256),
                ("indexer.q_proj", 256),
                ("indexer.k_proj", 128),
            ]);
            let norms = [("attn_q_norm", 256), ("attn_k_norm", 256), ("indexer.q_norm", 128), ("indexer.k_norm", 128)];
            norms.iter().for_each(|&(norm, width)| maker.norm(&name(norm), width));
            maker.matrix(&name("attn_output"), &[768, width], 1.0);
        } else {
            inputs.extend([("attn_qkv", 1792), ("attn_gate", 1280), ("ssm_alpha", 10), ("ssm_beta", 10)]);
            maker.vector(&name("ssm_conv1d.weight"), &[4, 1792], 0.0);
            maker.vector(&name("ssm_a"), &[10], -0.51);
            maker.vector(&name("ssm_dt.bias"), &[10], 0.0);
            maker.norm(&name("ssm_norm"), 128);
            maker.matrix(&name("ssm_out"), &[1280, width], 1.0);
        }
        inputs.iter().for_each(|&(matrix, outputs)| maker.matrix(&name(matrix), &[width, outputs], 1.0));
        maker.swiglu(prefix, "_exps", width, hidden, experts);
        maker.swiglu(prefix, "_shexp", width, shared, 1);
    }
    maker.model
}

fn a_mix_of_storage_types_matches_its_decoded_weights(device: DeviceChoice) {
    let (folder, mut model) = (tempfile::tempdir().unwrap(), mixed_model());
    let (mixed, decoded) = (folder.path().join("mixed.gguf"), folder.path().join("decoded.gguf"));
    model.write(&mixed);
    model.tensors.values_mut().for_each(|weights| *weights = Weights::floats(&weights.shape, weights.values()));
    model.write(&decoded);

    let tokens = random_tokens(90, VOCABULARY);
    let expected = chunk_logits(&mut load_path(&decoded, DeviceChoice::Cpu), &tokens, 90);
    let mut runner = load_path(&mixed, device);
    Tolerance::INT8.check("mixed types by chunks", &chunk_logits(&mut runner, &tokens, 50), &expected, VOCABULARY);
    Tolerance::INT8.check("mixed types by windows", &window_logits(&mut runner, &tokens, 8), &expected, VOCABULARY);
}
