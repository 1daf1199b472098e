//! The twin's vision tower.

use strata_kernels::Format::{BF16, F32};
use strata_model::gguf::Metadata;

use crate::shape::set_all;
use crate::tensors::{Content, List, Tensor};
use crate::walk::WIDTH;

const TOWER_WIDTH: usize = 1152;

pub fn metadata() -> Metadata {
    let counts = [
        ("block_count", 27),
        ("embedding_length", TOWER_WIDTH as u32),
        ("feed_forward_length", 4304),
        ("projection_dim", WIDTH as u32),
        ("attention.head_count", 16),
        ("image_size", 768),
        ("patch_size", 16),
        ("spatial_merge_size", 2),
    ];
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "clip");
    metadata.set("clip.projector_type", "qwen3vl_merger");
    set_all(&mut metadata, "clip", [("use_gelu", true), ("has_vision_encoder", true)]);
    set_all(&mut metadata, "clip.vision", counts);
    set_all(&mut metadata, "clip.vision", [("image_mean", vec![0.5f32; 3]), ("image_std", vec![0.5; 3])]);
    metadata.set("clip.vision.attention.layer_norm_epsilon", 1e-6f32);
    metadata.set("clip.vision.is_deepstack_layers", vec![false; 27]);
    metadata
}

pub fn tensors() -> Vec<Tensor> {
    let linear = |list: &mut List, name, inputs, outputs| {
        list.matrix(name, BF16, &[inputs, outputs], 1.0);
        list.bias(name, outputs, 0.02);
    };
    let layer_norm = |list: &mut List, name| {
        list.norm(name, TOWER_WIDTH);
        list.bias(name, TOWER_WIDTH, 0.02);
    };
    let mut list = List::default();
    for name in ["v.patch_embd.weight", "v.patch_embd.weight.1"] {
        list.add(name, F32, &[16, 16, 3, TOWER_WIDTH], Content::Noise { rms: 0.03 });
    }
    list.bias("v.patch_embd", TOWER_WIDTH, 0.02);
    list.matrix("v.position_embd", F32, &[TOWER_WIDTH, 2304], 4.0);
    layer_norm(&mut list, "v.post_ln");
    linear(&mut list, "mm.0", 4 * TOWER_WIDTH, 4 * TOWER_WIDTH);
    linear(&mut list, "mm.2", 4 * TOWER_WIDTH, WIDTH);
    for index in 0..27 {
        list.prefix = format!("v.blk.{index}.");
        layer_norm(&mut list, "ln1");
        layer_norm(&mut list, "ln2");
        linear(&mut list, "attn_qkv", TOWER_WIDTH, 3 * TOWER_WIDTH);
        linear(&mut list, "attn_out", TOWER_WIDTH, TOWER_WIDTH);
        linear(&mut list, "ffn_up", TOWER_WIDTH, 4304);
        linear(&mut list, "ffn_down", 4304, TOWER_WIDTH);
    }
    list.tensors
}
