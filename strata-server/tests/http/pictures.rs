//! Pictures through each protocol, on the conformance model and its tower. Its random weights give only numbers.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use strata_tests::{fixture, write_seeing_model};

use crate::harness::*;

#[test]
fn every_protocol_shows_the_model_the_same_picture() {
    let folder = tempfile::tempdir().unwrap();
    let server = Running::serve(try_start(write_seeing_model(folder.path()), |_, _| ()).unwrap());
    assert_eq!(server.get("/props").json(200)["modalities"]["vision"], true);
    let data = STANDARD.encode(std::fs::read(fixture("conformance/vision.png")).unwrap());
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
