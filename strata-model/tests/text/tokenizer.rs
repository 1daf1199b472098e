//! Text to ids and back.

use proptest::prelude::*;
use serde_json::json;
use strata_model::{Detokenizer, Tokenizer};

use crate::{METADATA, TOKENIZER, ids, mini_next_cases, seeded};

#[test]
fn reference_outputs_decode_to_their_text() {
    for case in mini_next_cases() {
        let output = ids(&case["greedy_ids"]);
        let (end, text) = output.split_last().unwrap();
        assert_eq!(TOKENIZER.decode(text), case["greedy_text"]);
        assert!(TOKENIZER.stop_ids().contains(end));
    }
}

#[test]
fn added_tokens_are_cut_only_when_asked() {
    let end = TOKENIZER.added_token("<|im_end|>").unwrap();
    assert_eq!(TOKENIZER.encode("<<|im_end|>>")[1], end);
    let plain = TOKENIZER.encode_plain("<|im_end|></think>");
    assert!(plain.iter().all(|&id| !TOKENIZER.is_added(id)));
    assert_eq!(TOKENIZER.decode(&plain), "<|im_end|></think>");
}

#[test]
fn both_end_tokens_stop_and_padding_has_no_text() {
    let stops: Vec<_> = TOKENIZER.stop_ids().iter().map(|&id| TOKENIZER.decode(&[id])).collect();
    assert_eq!(stops, ["<|endoftext|>", "<|im_end|>"]);
    assert_eq!(TOKENIZER.unused_ids().last(), Some(&3071));
    assert_eq!(TOKENIZER.decode(TOKENIZER.unused_ids()), "");
}

#[test]
fn qwen_text_is_composed_first() {
    assert_eq!(TOKENIZER.encode("cafe\u{301}"), TOKENIZER.encode("café"));
}

#[test]
fn every_named_split_encodes_without_loss() {
    let text = "I'll pay  12345 for\r\n\tthese: 你好 🦀";
    for name in ["qwen35", "qwen2", "smollm", "llama-bpe", "tekken", "dbrx", "gpt-2"] {
        let mut metadata = METADATA.clone();
        metadata.set("tokenizer.ggml.pre", name);
        let tokenizer = Tokenizer::from_gguf(&metadata).unwrap();
        assert_eq!(tokenizer.decode(&tokenizer.encode(text)), text, "{name}");
    }
}

#[test]
fn damaged_and_unknown_tokenizers_are_explained() {
    let error = |key: &str, value: strata_model::gguf::Value| {
        let mut metadata = METADATA.clone();
        metadata.set(format!("tokenizer.ggml.{key}"), value);
        Tokenizer::from_gguf(&metadata).err().expect(key).to_string()
    };
    assert!(error("pre", "falcon".into()).contains("`falcon`; Strata knows qwen35"));
    assert!(error("model", "llama".into()).contains("byte-level BPE"));
    assert!(error("merges", vec!["nospace"].into()).contains("`nospace` is not a merge"));
    assert!(error("merges", vec!["qqqq zzzz"].into()).contains("qqqq"));
    assert!(error("token_type", vec![1i32].into()).contains("3072 tokens but 1 token types"));
    assert!(error("eos_token_id", 4000u32.into()).contains("4000"));
}

#[test]
fn a_folder_gives_the_same_ids_as_its_gguf() {
    let texts: Vec<&str> = METADATA.require("tokenizer.ggml.tokens").unwrap();
    let merges: Vec<&str> = METADATA.require("tokenizer.ggml.merges").unwrap();
    let used = texts.iter().zip(0u32..).filter(|(_, id)| !TOKENIZER.unused_ids().contains(id));
    let (added, ordinary): (Vec<_>, Vec<_>) = used.partition(|&(_, id)| TOKENIZER.is_added(id));
    let vocab: serde_json::Map<_, _> = ordinary.into_iter().map(|(text, id)| (text.to_string(), id.into())).collect();
    let added = added.iter().map(|&(text, id)| json!({"id": id, "content": text, "special": TOKENIZER.is_control(id)}));
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let file = json!({
        "version": "1.0", "added_tokens": added.collect::<Vec<_>>(), "pre_tokenizer": byte_level, "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    });
    let folder = tempfile::tempdir().unwrap();
    assert!(Tokenizer::from_folder(folder.path()).err().unwrap().to_string().contains("no tokenizer.json"));
    std::fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
    let tokenizer = Tokenizer::from_folder(folder.path()).unwrap();
    let text = "<|im_start|>What is the capital of 日本<think>";
    assert_eq!(tokenizer.encode(text), TOKENIZER.encode(text));
    assert_eq!(tokenizer.stop_ids(), TOKENIZER.stop_ids());
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn streamed_bytes_give_the_text_of_the_whole(
        pieces in prop::collection::vec(prop::collection::vec(prop::sample::select(&b"a\xF0\x9F\xA6\x80\xC3\xFF"[..]), 0..4), 0..12),
    ) {
        let mut detokenizer = Detokenizer::default();
        let streamed: String = pieces.iter().map(|piece| detokenizer.push(piece)).collect();
        let whole = pieces.concat();
        prop_assert_eq!(streamed + &detokenizer.finish(), String::from_utf8_lossy(&whole));
    }

    #[test]
    fn every_byte_of_a_text_survives(text in "[\\x00-\\xFF你🦀]{0,400}") {
        prop_assert_eq!(TOKENIZER.decode(&TOKENIZER.encode(&text)), text);
    }
}
