//! The twin's metadata: Flash-Next's sizes, and a tokenizer of as many made-up words.

use strata_model::gguf::{Metadata, Value};

use crate::tensors::EXPERTS;
use crate::walk::{VOCABULARY, WIDTH, WORDS};

/// The control tokens, from id `WORDS` on.
const CONTROLS: &str = "endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start \
                        quad_end vision_start vision_end vision_pad image_pad video_pad";
const TAGS: [(usize, &str); 6] = [
    (248_058, "<tool_call>"),
    (248_059, "</tool_call>"),
    (248_066, "<tool_response>"),
    (248_067, "</tool_response>"),
    (248_068, "<think>"),
    (248_069, "</think>"),
];
/// A reply starts with the first word, so that it walks on through words and not through bytes.
const TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n\
    {% if message.role == 'assistant' %} a{% endif %}\
    {% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}\
    {% if 'text' in part %}{{ part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}\
    {% endfor %}{% endif %}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n a{% endif %}";

/// The rows of each head of the n-gram table, which differ as the real model's primes do.
pub fn table_heads(rows: u32) -> Vec<u64> {
    [3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171].map(|more| u64::from(rows) + more).into()
}

fn set_all<V: Into<Value>>(metadata: &mut Metadata, prefix: &str, pairs: impl IntoIterator<Item = (&'static str, V)>) {
    pairs.into_iter().for_each(|(key, value)| metadata.set(format!("{prefix}.{key}"), value));
}

/// The main model's keys.
pub fn model(layers: u32, table_heads: &[u64]) -> Metadata {
    let mut metadata = sizes(layers, table_heads, false);
    add_tokenizer(&mut metadata);
    metadata
}

/// Marks one of two shards.
pub fn shard(mut metadata: Metadata, number: u16, tensors: usize) -> Metadata {
    set_all(&mut metadata, "split", [("no", number), ("count", 2)]);
    metadata.set("split.tensors.count", tensors as i32);
    metadata
}

/// The keys that the model and its draft layer share.
pub fn sizes(layers: u32, table_heads: &[u64], with_draft: bool) -> Metadata {
    let blocks = layers + u32::from(with_draft);
    let counts = [
        ("block_count", blocks),
        ("context_length", 262_144),
        ("embedding_length", WIDTH as u32),
        ("full_attention_interval", 4),
        ("attention.head_count", 24),
        ("attention.head_count_kv", 2),
        ("attention.key_length", 256),
        ("attention.value_length", 256),
        ("attention.indexer.head_count", 4),
        ("attention.indexer.key_length", 128),
        ("attention.indexer.top_k", 2048),
        ("rope.dimension_count", 64),
        ("expert_count", EXPERTS as u32),
        ("expert_used_count", 10),
        ("expert_feed_forward_length", 640),
        ("expert_shared_feed_forward_length", 640),
        ("ssm.conv_kernel", 4),
        ("ssm.state_size", 128),
        ("ssm.inner_size", 6144),
        ("ssm.group_count", 16),
        ("ssm.time_step_rank", 48),
        ("hyper_connection.count", 4),
        ("hyper_connection.low_rank", 320),
        ("ple.ngram_size", 3),
        ("ple.heads_per_ngram", 8),
        ("ple.conv_kernel", 4),
        ("ple.eos_token_id", 248_044),
        ("ple.image_token_id", 248_056),
        ("embedding_length_per_layer_input", 160),
    ];
    let ratios = (0..blocks).map(|layer| if layer % 4 == 3 || layer == layers { 4 } else { 0 }).collect();
    let lists: [(_, Vec<i32>); 3] = [
        ("attention.compress_ratios", ratios),
        ("rope.dimension_sections", vec![11, 11, 10, 0]),
        ("ple.layers", vec![1]),
    ];
    let table = [
        ("ple.layer_multipliers", vec![23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071]),
        ("ple.head_vocab_sizes", table_heads.to_vec()),
        ("ple.head_offsets", (0..table_heads.len()).map(|head| table_heads[..head].iter().sum()).collect()),
    ];
    let mut metadata = Metadata::default();
    set_all(&mut metadata, "general", [("architecture", "qwen4exp"), ("name", "Flash-Next twin (synthetic)")]);
    set_all(&mut metadata, "qwen4exp", counts.into_iter().chain(with_draft.then_some(("nextn_predict_layers", 1))));
    set_all(&mut metadata, "qwen4exp", [("attention.layer_norm_rms_epsilon", 1e-6f32), ("rope.freq_base", 1e7)]);
    set_all(&mut metadata, "qwen4exp", lists);
    set_all(&mut metadata, "qwen4exp", table);
    metadata
}

/// After the 256 bytes come the words " a", " b" and so on to " abcd", each merged from a shorter one and a letter.
fn add_tokenizer(metadata: &mut Metadata) {
    // Byte-level BPE spells printable bytes as themselves, and the other 68 from U+0100 on; a space is `Ġ`.
    let bytes = (33..127).chain(161..173).chain(174..256 + 68).filter_map(char::from_u32);
    let mut tokens: Vec<_> = bytes.map(String::from).collect();
    let mut merges = Vec::new();
    for word in 0..WORDS - 256 {
        let stem = if word < 26 { "Ġ" } else { &tokens[256 + word / 26 - 1] };
        let letter = char::from(b'a' + (word % 26) as u8);
        merges.push(format!("{stem} {letter}"));
        tokens.push(format!("{stem}{letter}"));
    }
    let [normal, control, user_defined, unused] = [1, 3, 4, 5];
    let mut kinds: Vec<i32> = vec![normal; WORDS];
    tokens.extend(CONTROLS.split(' ').map(|name| format!("<|{name}|>")));
    kinds.resize(tokens.len(), control);
    tokens.extend((tokens.len()..VOCABULARY).map(|id| format!("[PAD{id}]")));
    kinds.resize(VOCABULARY, unused);
    for (id, tag) in TAGS {
        (tokens[id], kinds[id]) = (tag.to_owned(), user_defined);
    }
    let ids = [("eos_token_id", 248_046u32), ("bos_token_id", 248_044), ("padding_token_id", 248_044)];
    set_all(metadata, "tokenizer.ggml", ids);
    set_all(metadata, "tokenizer.ggml", [("model", "gpt2"), ("pre", "qwen35")]);
    set_all(metadata, "tokenizer.ggml", [("tokens", tokens), ("merges", merges)]);
    metadata.set("tokenizer.ggml.token_type", kinds);
    metadata.set("tokenizer.ggml.add_bos_token", false);
    metadata.set("tokenizer.chat_template", TEMPLATE);
}

/// The vision tower's keys.
pub fn tower() -> Metadata {
    let counts = [
        ("block_count", 27),
        ("embedding_length", 1152),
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
