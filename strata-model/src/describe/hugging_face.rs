//! Translates Hugging Face checkpoints into GGUF's keys and tensor names.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::{Dtype, SafeTensors};
use serde_json::Value as Json;
use strata_kernels::Format;

use super::Inventory;
use crate::error::{Error, Result, ensure, invalid, support, unsupported};
use crate::files::read_optional_json;
use crate::gguf::{Gguf, Metadata};
use crate::mapped::MappedFile;
use crate::tensor::Tensor;

/// Applied in order, each to whatever the ones before it left of a name.
const RENAMES: &[(&str, &str)] = &[
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("model.layers", "blk"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.indexer", "indexer"),
    ("_layernorm", "_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("attn_hyper_connection.", "hc_attn_"),
    ("mlp_hyper_connection.", "hc_ffn_"),
    ("hyper_connection_mixer.", "hc_head_"),
    ("_hc_norm", "_norm"),
    ("input_mix_weight_", ""),
    ("block_inject_weight", "inject"),
    ("pre_fc_norm_embedding", "enorm"),
    ("pre_fc_norm_hidden", "hnorm"),
];

/// Keys of `config.json` or `generation_config.json`, and their GGUF names.
const KEYS: &[(&str, &str)] = &[
    ("num_hidden_layers", "llama.block_count"),
    ("max_position_embeddings", "llama.context_length"),
    ("hidden_size", "llama.embedding_length"),
    ("intermediate_size", "llama.feed_forward_length"),
    ("num_attention_heads", "llama.attention.head_count"),
    ("num_key_value_heads", "llama.attention.head_count_kv"),
    ("head_dim", "llama.attention.key_length"),
    ("rms_norm_eps", "llama.attention.layer_norm_rms_epsilon"),
    ("rope_theta", "llama.rope.freq_base"),
    ("rope_parameters/rope_theta", "llama.rope.freq_base"),
    ("temperature", "general.sampling.temp"),
    ("top_p", "general.sampling.top_p"),
    ("top_k", "general.sampling.top_k"),
    ("min_p", "general.sampling.min_p"),
];

fn rename(name: &str) -> String {
    let name = RENAMES.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to));
    if name.ends_with(".weight") || name.ends_with(".bias") { name } else { name + ".weight" }
}

/// A `llama` checkpoint's tensors by their GGUF names.
pub(crate) fn llama(tensors: &[Tensor]) -> Inventory {
    tensors.iter().map(|tensor| (rename(tensor.name()), tensor.clone())).collect()
}

/// The `mtp.*` tensors by the names that they would have as block `index`.
pub(super) fn draft(tensors: &[Tensor], index: usize) -> Inventory {
    let mut renamed = Vec::new();
    for tensor in tensors {
        let name = rename(tensor.name()).replace("mtp.layers.0.", &format!("blk.{index}."));
        let name = name.replace("mtp.", &format!("blk.{index}.nextn."));
        // The indexer's one key head follows its query heads.
        let query_rows = tensor.outputs().saturating_sub(super::blocks::INDEXER_HEAD_WIDTH);
        if name.contains("index_qk_proj") && query_rows > 0 {
            let (query, key) = tensor.split_rows(query_rows);
            renamed.push((name.replace("index_qk_proj", "q_proj"), query));
            renamed.push((name.replace("index_qk_proj", "k_proj"), key));
        } else {
            renamed.push((name, tensor.clone()));
        }
    }
    renamed.into_iter().collect()
}

/// A checkpoint's configuration as GGUF metadata, and its tensors under their own names.
pub(crate) fn read(folder: &Path, shards: &[PathBuf]) -> Result<Gguf> {
    let metadata = read_config(folder)?;
    let files = shards.iter().map(|path| MappedFile::open(path)).collect::<Result<Vec<_>>>()?;
    Ok(Gguf::new(read_tensors(&files)?, metadata, files))
}

pub(crate) fn read_config(folder: &Path) -> Result<Metadata> {
    let config = read_optional_json(&folder.join("config.json"))?;
    ensure!(config.is_object(), "{} holds no config.json; download the whole model", folder.display());
    let kind = config["model_type"].as_str().unwrap_or("unknown");
    support!(kind == "llama", "only llama is read from safetensors, and this model is {kind}; use a GGUF of it");
    let rope = if config["rope_scaling"].is_object() { &config["rope_scaling"] } else { &config["rope_parameters"] };
    let scaling = rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default");
    support!(scaling == "default", "RoPE scaling `{scaling}` is not read from safetensors; use a GGUF of the model");
    let turned = rope["partial_rotary_factor"].as_f64().or(config["partial_rotary_factor"].as_f64()).unwrap_or(1.0);
    support!(turned == 1.0, "partial_rotary_factor is {turned}, and only 1 is supported; use another model");
    let activation = config["hidden_act"].as_str().unwrap_or("silu");
    support!(matches!(activation, "silu" | "swish"), "hidden_act `{activation}` is not supported; use another model");

    let generation = read_optional_json(&folder.join("generation_config.json"))?;
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "llama");
    for json in [config, generation] {
        for (from, to) in KEYS {
            let value = json.pointer(&format!("/{from}")).unwrap_or(&Json::Null);
            if let Some(integer) = value.as_u64() {
                metadata.set(*to, integer);
            } else if let Some(float) = value.as_f64() {
                metadata.set(*to, float);
            }
        }
    }
    Ok(metadata)
}

fn read_tensors(files: &[Arc<MappedFile>]) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::new();
    for file in files {
        let path = &file.path;
        let (header_bytes, header) = SafeTensors::read_metadata(&file.bytes).map_err(|cause| {
            invalid!("{}: the file is truncated or damaged ({cause}); download it again", path.display())
        })?;
        let mut entries: Vec<_> = header.tensors().into_iter().collect();
        entries.sort_by_key(|(_, entry)| entry.data_offsets);
        for (name, entry) in entries {
            let format = match entry.dtype {
                Dtype::F32 => Format::F32,
                Dtype::F16 => Format::F16,
                Dtype::BF16 => Format::BF16,
                other => return Err(unsupported!("tensor {name} is {other:?}, which is not supported; use a GGUF")),
            };
            let (shape, offset) = (entry.shape.iter().rev().copied(), size_of::<u64>() + header_bytes);
            let tensor = Tensor::new(&name, format, shape.collect(), Some(file), offset + entry.data_offsets.0);
            tensors.push(tensor.map_err(|error: Error| error.in_file(path))?);
        }
    }
    Ok(tensors)
}
