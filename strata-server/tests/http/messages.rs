//! Anthropic's Messages.

use serde_json::{Value, json};

use crate::harness::*;

fn weather(text: &str) -> Value {
    json!({"max_tokens": 200, "messages": [user(text)], "tools": [function("get_weather", "input_schema")]})
}

#[test]
fn a_stream_opens_and_closes_each_block() {
    let body = with(
        weather("Explain first. What is the weather in Rome for 5 days?"),
        json!({"thinking": {"type": "adaptive"}}),
    );
    let events = SHARED.stream(MESSAGES, &body).events();
    let block = ["content_block_start", "content_block_delta", "content_block_stop"];
    assert_eq!(
        types(&events),
        [&["message_start"][..], &block, &block, &block, &["message_delta", "message_stop"]].concat()
    );
    assert_eq!(joined(&events, "/content_block/type"), "thinkingtexttool_use");
    assert_eq!(joined(&events, "/delta/text"), "Let me check that for you.");
    assert_eq!(joined(&events, "/delta/partial_json"), r#"{"city":"Rome","days":5}"#);
    assert_eq!(joined(&events, "/delta/stop_reason"), "tool_use");
    assert_ne!(joined(&events, "/delta/signature"), "");
}

#[test]
fn the_cache_hits_through_a_changing_billing_header_thinking_and_calls() {
    let server = Running::start(|_, _| ());
    let system = |nonce: &str| {
        let header = format!("x-anthropic-billing-header: cc_version=2.1.0.{nonce}; cc_entrypoint=cli; cch={nonce};");
        json!([{"type": "text", "text": header}, {"type": "text", "text": "You are a travel agent."}])
    };
    let thinking = json!({"type": "enabled", "budget_tokens": 1024});
    let mut body = with(
        weather("What is the weather in Paris for 3 days?"),
        json!({"system": system("a1"), "thinking": thinking}),
    );
    let first = server.ask(MESSAGES, &body);
    assert_eq!(first["content"][1]["input"], json!({"city": "Paris", "days": 3}));
    assert_eq!(first["usage"]["input_tokens"], server.ask("/v1/messages/count_tokens", &body)["input_tokens"]);

    let result = json!({"type": "tool_result", "tool_use_id": first["content"][1]["id"], "content": "sunny"});
    let turns =
        [json!({"role": "assistant", "content": first["content"]}), json!({"role": "user", "content": [result]})];
    body["messages"].as_array_mut().unwrap().extend(turns);
    body["system"] = system("b2");
    let second = server.ask(MESSAGES, &body);
    assert_eq!(second["content"][1]["text"], "Weather in Paris: sunny");

    // The answer is read again in the background, which the second request may or may not have waited for.
    let count = |answer: &Value, name: &str| answer["usage"][name].as_u64().unwrap();
    assert!(count(&second, "cache_read_input_tokens") + 8 >= count(&first, "input_tokens"), "{second}");
    body["system"] = system("c3");
    body["messages"][2]["content"][0]["content"] = "rainy".into();
    let third = server.ask(MESSAGES, &body);
    assert!(count(&third, "cache_read_input_tokens") >= count(&first, "input_tokens") + count(&first, "output_tokens"));
}

#[test]
fn stop_reasons_and_prefill_follow_the_reference() {
    let count = json!({"messages": [user("Count from 1 to 12.")], "max_tokens": 100});
    let stopped = SHARED.ask(MESSAGES, &with(count.clone(), json!({"stop_sequences": ["4"]})));
    assert_eq!([&stopped["stop_reason"], &stopped["stop_sequence"]], ["stop_sequence", "4"]);
    assert_eq!(SHARED.ask(MESSAGES, &count)["stop_reason"], "end_turn");

    let messages = json!([user("What is the capital of France?"), {"role": "assistant", "content": "The capital of"}]);
    assert_eq!(SHARED.ask(MESSAGES, &json!({"messages": messages}))["content"][0]["text"], " France is Paris.");
}

#[test]
fn a_call_cut_off_is_never_finished() {
    let body = with(weather("What is the weather in Paris for 3 days?"), json!({"max_tokens": 20}));
    let answer = SHARED.ask(MESSAGES, &body);
    assert_eq!((&answer["stop_reason"], &answer["content"]), (&json!("max_tokens"), &json!([])));
    let events = SHARED.stream(MESSAGES, &body).events();
    assert_eq!(joined(&events, "/delta/stop_reason"), "max_tokens");
    assert!(!types(&events).contains(&"content_block_stop"));
}

#[test]
fn errors_have_this_apis_shape() {
    let error = SHARED.post(MESSAGES, &with(question(&filler(CONTEXT)), json!({"stream": true}))).json(400);
    assert_eq!([&error["type"], &error["error"]["type"]], ["error", "invalid_request_error"]);
    let message = error["error"]["message"].as_str().unwrap();
    assert!(message.starts_with("prompt is too long: ") && message.ends_with(" tokens > 4096 maximum"), "{message}");
    assert_eq!(SHARED.get("/v1/messages/batches").json(404)["error"]["type"], "not_found_error");
}
