//! Pictures through each protocol, on the conformance model and its tower. Its random weights give only numbers.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use strata_model::Model;

use crate::harness::*;

const CONFORMANCE: &str = "../tests/fixtures/conformance";

/// The fixture has no chat template, so a copy gets mini-next's as a first key, padded to keep the tensors aligned.
fn seeing_server(folder: &std::path::Path) -> Running {
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let head = [string("tokenizer.chat_template"), 8u32.to_le_bytes().into()].concat();
    let mut source = Model::open(MINI_NEXT).unwrap().chat_template().unwrap().unwrap().source().to_owned();
    while !(head.len() + string(&source).len()).is_multiple_of(32) {
        source.push(' ');
    }
    let mut file = std::fs::read(format!("{CONFORMANCE}/qwen4exp.gguf")).unwrap();
    file[16] += 1;
    file.splice(24..24, [head, string(&source)].concat());
    std::fs::write(folder.join("model.gguf"), file).unwrap();
    std::fs::copy(format!("{CONFORMANCE}/qwen4exp-mmproj.gguf"), folder.join("mmproj.gguf")).unwrap();
    Running::serve(try_start(folder.join("model.gguf").to_str().unwrap(), |_, _| ()).unwrap())
}

#[test]
fn every_protocol_shows_the_model_the_same_picture() {
    let folder = tempfile::tempdir().unwrap();
    let server = seeing_server(folder.path());
    assert_eq!(server.get("/props").json(200)["modalities"]["vision"], true);
    let data = STANDARD.encode(std::fs::read(format!("{CONFORMANCE}/vision.png")).unwrap());
    let url = format!("data:image/png;base64,{data}");
    let showing = |block: Value| {
        let turns = json!([{"role": "user", "content": [block]}]);
        json!({"messages": turns, "input": turns, "reasoning_effort": "none", "max_tokens": 1})
    };
    let image =
        |data: &str| json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}});
    let damaged = server.post(MESSAGES, &showing(image(&data[..400]))).json(400);
    assert!(damaged["error"]["message"].as_str().unwrap().contains("picture"), "{damaged}");

    let first = server.ask(CHAT, &showing(json!({"type": "image_url", "image_url": {"url": url}})));
    let length = first["usage"]["prompt_tokens"].as_u64().unwrap();
    assert!(length > 7 * 10);
    // The cache knows a picture by its content, so a full hit shows that the prompts are the same.
    let second = server.ask(RESPONSES, &showing(json!({"type": "input_image", "image_url": url})));
    assert_eq!(second["usage"]["input_tokens_details"]["cached_tokens"], length - 1);
    assert_eq!(server.ask(MESSAGES, &showing(image(&data)))["usage"]["cache_read_input_tokens"], length - 1);

    let count = |content| {
        let body = showing(json!({"type": "tool_result", "tool_use_id": "a", "content": content}));
        server.ask("/v1/messages/count_tokens", &body)["input_tokens"].as_u64().unwrap()
    };
    assert_eq!(count(json!([image(&data), {"type": "text", "text": "x"}])) - count(json!("x")), 7 * 10 + 2);
}
