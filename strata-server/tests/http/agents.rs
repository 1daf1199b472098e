//! A tool round trip in the shape that each coding agent gives it, with mini-next's tool in place of theirs.

use serde_json::{Value, json};

use crate::harness::*;

const QUESTION: &str = "What is the weather in Paris for 3 days?";
const ANSWER: &str = "Weather in Paris: sunny";

fn append(list: &mut Value, items: impl IntoIterator<Item = Value>) {
    list.as_array_mut().unwrap().extend(items);
}

/// As of 2.1: a system message follows the first question, and turns from blocks into a string once it is old.
#[test]
fn claude_code() {
    let marked = |text| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let header = json!({"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.0.1; cc_entrypoint=cli;"});
    let mut body = json!({
        "model": "strata", "max_tokens": 32_000, "metadata": {"user_id": "{}"},
        "system": [header, marked("You are a travel agent."), marked("\nKeep your answers short.")],
        "messages": [{"role": "user", "content": [marked(QUESTION)]}, {"role": "system", "content": [marked("Today is Monday.")]}],
        "tools": [function("get_weather", "input_schema")],
        "thinking": {"type": "adaptive", "display": "omitted"}, "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    });
    let path = "/v1/messages?beta=true";
    let content = SHARED.ask(path, &body)["content"].take();
    let result = json!({"type": "tool_result", "tool_use_id": content[1]["id"], "content": "sunny", "is_error": false});
    append(
        &mut body["messages"],
        [json!({"role": "assistant", "content": content}), json!({"role": "user", "content": [result]})],
    );
    assert_eq!(joined(&SHARED.stream(path, &body).events(), "/delta/text"), ANSWER);
    body["messages"][1]["content"] = "Today is Monday.".into();
    assert_eq!(SHARED.ask(path, &body)["usage"]["input_tokens"], 1);
}

/// As of 0.177: no `instructions` but developer messages, tools in namespaces, and every item with an id.
#[test]
fn codex() {
    let message = |role, text| json!({"type": "message", "id": "msg_1", "role": role, "content": [{"type": "input_text", "text": text}]});
    let tool = |name| with(json!({"type": "function", "strict": false}), function(name, "parameters"));
    let mut body = json!({
        "model": "strata", "store": false, "prompt_cache_key": "a", "client_metadata": {"turn_id": "b"},
        "input": [message("developer", "You are a travel agent."), message("developer", "Be brief."), message("user", QUESTION)],
        "tools": [
            tool("get_weather"),
            {"type": "namespace", "name": "clock", "description": "", "tools": [tool("get_time")]},
            {"type": "web_search", "external_web_access": false},
        ],
        "tool_choice": "auto", "parallel_tool_calls": true,
        "reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"],
    });
    let done = |body: &Value| -> Vec<Value> {
        let events = SHARED.stream(RESPONSES, body).events().into_iter();
        events
            .filter(|event| event["type"] == "response.output_item.done")
            .map(|mut event| event["item"].take())
            .collect()
    };
    let items = done(&body);
    let result =
        json!({"type": "function_call_output", "id": "fco_1", "call_id": items[1]["call_id"], "output": "sunny"});
    append(&mut body["input"], items.into_iter().chain([result]));
    assert_eq!(done(&body)[1]["content"][0]["text"], ANSWER);
}

/// With a model name that it knows, as by default, Codex sends its tools as an item and may defer some.
#[test]
fn codex_with_its_own_model_name() {
    let weather = with(json!({"type": "function"}), function("get_weather", "parameters"));
    let namespace = json!({"type": "namespace", "name": "functions", "description": "", "tools": [weather]});
    let tools = json!({"type": "additional_tools", "role": "developer", "tools": [namespace]});
    let body = json!({
        "model": "gpt-6.3-astra", "store": false, "input": [tools, user(QUESTION)], "tool_choice": "auto",
        "reasoning": {"effort": "low", "context": "all_turns"}, "text": {"verbosity": "low"},
    });
    let call = &SHARED.ask(RESPONSES, &body)["output"][1];
    assert_eq!([&call["namespace"], &call["name"]], ["functions", "get_weather"]);

    let search =
        json!({"type": "tool_search", "execution": "client", "parameters": {"type": "object", "properties": {}}});
    let mut body = json!({
        "input": [user(QUESTION)], "tools": [search], "tool_choice": "required", "parallel_tool_calls": false,
        "reasoning": {"effort": "none"},
    });
    let call = SHARED.ask(RESPONSES, &body)["output"][0].take();
    assert!(call["type"] == "tool_search_call" && call["execution"] == "client" && call["arguments"].is_object());
    let found = json!({"type": "tool_search_output", "call_id": call["call_id"], "tools": [namespace]});
    append(&mut body["input"], [call, found]);
    (body["tool_choice"], body["max_output_tokens"]) = (json!({"type": "function", "name": "get_weather"}), 30.into());
    assert_eq!(joined(&SHARED.stream(RESPONSES, &body).events(), "/item/name")[..11], *"get_weather");
}

/// As of 1.19: an allowance beyond any context, and an empty string for content beside calls.
#[test]
fn opencode() {
    let mut body = json!({
        "model": "strata", "max_tokens": 32_000, "stream_options": {"include_usage": true},
        "messages": [{"role": "system", "content": "You are a travel agent."}, user(QUESTION)],
        "tools": [chat_tool("get_weather")], "tool_choice": "auto",
    });
    let chunks = SHARED.stream(CHAT, &body).events();
    let said = |field: &str| joined(&chunks, &format!("/choices/0/delta/{field}"));
    let function =
        json!({"name": said("tool_calls/0/function/name"), "arguments": said("tool_calls/0/function/arguments")});
    let call = json!({"id": said("tool_calls/0/id"), "type": "function", "function": function});
    let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "sunny\n"});
    let turn = json!({"role": "assistant", "content": "", "reasoning_content": said("reasoning_content"), "tool_calls": [call]});
    append(&mut body["messages"], [turn, result]);
    assert_eq!(joined(&SHARED.stream(CHAT, &body).events(), "/choices/0/delta/content"), ANSWER);
}
