//! A tokenizer of made-up words, with Flash-Next's control tokens as far from the end as they are there.

use strata_model::gguf::Metadata;

use crate::shape::set_all;

/// The ids at the end of a vocabulary that are not ordinary text.
pub const RESERVED: usize = 276;

/// The control tokens, from the first reserved id on.
const CONTROLS: &str = "endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start \
                        quad_end vision_start vision_end vision_pad image_pad video_pad";
const TAGS: [(usize, &str); 6] = [
    (14, "<tool_call>"),
    (15, "</tool_call>"),
    (22, "<tool_response>"),
    (23, "</tool_response>"),
    (24, "<think>"),
    (25, "</think>"),
];
/// A reply starts with the first word, so that it walks on through words and not through bytes.
const TEMPLATE: &str = "{% if tools %}{{ tools | tojson }} <function=NAME>{% endif %}\
    {% for message in messages %}<|im_start|>{{ message.role }}\n\
    {% if message.role == 'assistant' %} a{% endif %}\
    {% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}\
    {% if 'text' in part %}{{ part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}\
    {% endfor %}{% endif %}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n a{% endif %}";

/// After the 256 bytes come the words " a", " b" and so on to " abcd", each merged from a shorter one and a letter.
pub fn add(metadata: &mut Metadata, vocabulary: usize) {
    let words = vocabulary - RESERVED;
    // Byte-level BPE spells printable bytes as themselves, and the other 68 from U+0100 on; a space is `Ġ`.
    let bytes = (33..127).chain(161..173).chain(174..256 + 68).filter_map(char::from_u32);
    let mut tokens: Vec<_> = bytes.map(String::from).collect();
    let mut merges = Vec::new();
    for word in 0..words - 256 {
        let stem = if word < 26 { "Ġ" } else { &tokens[256 + word / 26 - 1] };
        let letter = char::from(b'a' + (word % 26) as u8);
        merges.push(format!("{stem} {letter}"));
        tokens.push(format!("{stem}{letter}"));
    }
    let [normal, control, user_defined, unused] = [1, 3, 4, 5];
    let mut kinds: Vec<i32> = vec![normal; words];
    tokens.extend(CONTROLS.split(' ').map(|name| format!("<|{name}|>")));
    kinds.resize(tokens.len(), control);
    tokens.extend((tokens.len()..vocabulary).map(|id| format!("[PAD{id}]")));
    kinds.resize(vocabulary, unused);
    for (place, tag) in TAGS {
        (tokens[words + place], kinds[words + place]) = (tag.to_owned(), user_defined);
    }
    let ids = [("eos_token_id", words + 2), ("bos_token_id", words), ("padding_token_id", words)];
    set_all(metadata, "tokenizer.ggml", ids.map(|(key, id)| (key, id as u32)));
    set_all(metadata, "tokenizer.ggml", [("model", "gpt2"), ("pre", "qwen35")]);
    set_all(metadata, "tokenizer.ggml", [("tokens", tokens), ("merges", merges)]);
    metadata.set("tokenizer.ggml.token_type", kinds);
    metadata.set("tokenizer.ggml.add_bos_token", false);
    metadata.set("tokenizer.chat_template", TEMPLATE);
}
