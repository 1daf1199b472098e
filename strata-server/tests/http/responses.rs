//! OpenAI's Responses.

use serde_json::{Value, json};

use crate::harness::*;

const QUESTION: &str = "What is the weather in Paris for 3 days?";

fn tool(name: &str) -> Value {
    with(json!({"type": "function"}), function(name, "parameters"))
}

#[test]
fn a_stream_builds_the_same_items_as_its_final_response() {
    let events = SHARED.stream(RESPONSES, &json!({"input": "What is the capital of France?"})).events();
    let expected = "created output_item.added content_part.added reasoning_text.delta reasoning_text.done \
        content_part.done output_item.done output_item.added content_part.added output_text.delta output_text.done \
        content_part.done output_item.done completed";
    assert_eq!(types(&events).join(" ").replace("response.", ""), expected);
    assert!(events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number));
    let response = &events.last().unwrap()["response"];
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    assert!(done.map(|event| &event["item"]).eq(response["output"].as_array().unwrap()));
    assert_eq!(response["output"][1]["content"][0]["text"], "The capital of France is Paris.");
    assert_eq!(response["usage"]["total_tokens"], 38);
}

#[test]
fn a_summary_that_is_asked_for_is_the_thinking() {
    let body = json!({"input": "What is the capital of France?", "reasoning": {"summary": "auto"}});
    let events = SHARED.stream(RESPONSES, &body).events();
    let expected = "created output_item.added reasoning_summary_part.added reasoning_summary_text.delta \
        reasoning_summary_text.done reasoning_summary_part.done output_item.done";
    assert!(types(&events).join(" ").replace("response.", "").starts_with(expected));
    let thinking = "The user asks about France. I know its capital.";
    assert_eq!(joined(&events, "/delta"), format!("{thinking}The capital of France is Paris."));
    let item = &events.last().unwrap()["response"]["output"][0];
    assert_eq!(item["summary"], json!([{"type": "summary_text", "text": thinking}]));
}

#[test]
fn truncation_drops_the_oldest_turns_and_keeps_the_cache() {
    let server = Running::start(|_, engine| engine.runner.max_context = Some(1024));
    let mut input = Vec::from_iter((0..40).flat_map(|_| [user(&filler(3)), assistant("Hello!")]));
    input.push(user("What is the capital of France?"));
    let mut body = json!({"instructions": "Be brief.", "input": input, "reasoning": {"effort": "none"}});
    assert_eq!(server.post(RESPONSES, &body).json(400)["error"]["code"], "context_length_exceeded");
    body["truncation"] = "auto".into();
    let answer = server.ask(RESPONSES, &body);
    assert!(answer["status"] == "completed" && (512..=896).contains(&server.count(RESPONSES, &body)), "{answer}");
    let more = [answer["output"][0].clone(), user("Hello!")];
    body["input"].as_array_mut().unwrap().extend(more);
    assert!(server.ask(RESPONSES, &body)["usage"]["input_tokens_details"]["cached_tokens"].as_u64() > Some(500));

    // In one long run of calls, the question stays and the first calls go.
    let step = |id: usize| {
        let call = json!({"type": "function_call", "call_id": id.to_string(), "name": "get_time", "arguments": "{}"});
        [call, json!({"type": "function_call_output", "call_id": id.to_string(), "output": filler(5)})]
    };
    body["input"] = [user("What time is it?")].into_iter().chain((0..40).flat_map(step)).collect();
    assert!((512..=896).contains(&server.count(RESPONSES, &body)));
    body["input"] = filler(200).into();
    assert_eq!(server.post(RESPONSES, &body).json(400)["error"]["code"], "context_length_exceeded");
}

#[test]
fn output_items_go_back_in_as_history() {
    let mut body =
        json!({"input": [user(QUESTION)], "tools": [tool("get_weather")], "include": ["reasoning.encrypted_content"]});
    let mut items = SHARED.ask(RESPONSES, &body)["output"].as_array().unwrap().clone();
    assert_eq!(items[1]["arguments"], r#"{"city":"Paris","days":3}"#);
    items.push(json!({"type": "function_call_output", "call_id": items[1]["call_id"], "output": "sunny"}));
    body["input"].as_array_mut().unwrap().extend(items);
    let answer = SHARED.ask(RESPONSES, &body);
    assert_eq!(answer["output"][1]["content"][0]["text"], "Weather in Paris: sunny");

    let mut count_without = |field: &str| {
        body["input"][1][field].take();
        SHARED.ask("/v1/responses/input_tokens", &body)["input_tokens"].take()
    };
    assert_eq!(count_without("content"), answer["usage"]["input_tokens"]);
    assert_ne!(count_without("encrypted_content"), answer["usage"]["input_tokens"]);
}

#[test]
fn a_namespaced_tool_is_called_and_a_hosted_one_skipped() {
    let namespace =
        json!({"type": "namespace", "name": "sky", "description": "Forecasts.", "tools": [tool("get_weather")]});
    let body =
        json!({"input": QUESTION, "reasoning": {"effort": "none"}, "tools": [{"type": "web_search"}, namespace]});
    let call = &SHARED.ask(RESPONSES, &body)["output"][0];
    assert_eq!([&call["type"], &call["namespace"], &call["name"]], ["function_call", "sky", "get_weather"]);
}

#[test]
fn namespaces_keep_equal_names_apart() {
    let namespace = |name| json!({"type": "namespace", "name": name, "description": "", "tools": [tool("get_time")]});
    let choice = json!({"type": "function", "namespace": "moon", "name": "get_time"});
    let body = json!({
        "input": "What time is it?", "reasoning": {"effort": "none"}, "parallel_tool_calls": false,
        "tools": [namespace("earth"), namespace("moon")], "tool_choice": choice,
    });
    let call = &SHARED.ask(RESPONSES, &body)["output"][0];
    assert_eq!([&call["namespace"], &call["name"]], ["moon", "get_time"]);
}

#[test]
fn a_custom_tool_takes_free_text() {
    let custom = json!({"type": "custom", "name": "write_file", "description": "Write text to a file."});
    // The model has never seen this tool's one parameter, and would close it at once.
    let closing = &SHARED.ask("/tokenize", &json!({"content": "</"}))["tokens"][0];
    let body = json!({
        "input": "Write this to a.txt:\nsay \"hi\"", "reasoning": {"effort": "none"}, "max_output_tokens": 100,
        "tools": [custom], "temperature": 0, "logit_bias": {closing.to_string(): -7},
    });
    let events = SHARED.stream(RESPONSES, &body).events();
    let call = &events.last().unwrap()["response"]["output"][0];
    assert_eq!([&call["type"], &call["name"]], ["custom_tool_call", "write_file"]);
    assert!(call["input"].as_str().unwrap().ends_with("\nsay \"hi\""), "{call}");
    assert_eq!(joined(&events, "/delta"), call["input"]);
    assert!(types(&events).contains(&"response.custom_tool_call_input.done"));
}

#[test]
fn a_call_cut_off_leaves_the_response_incomplete() {
    let body = json!({"input": QUESTION, "reasoning": {"effort": "none"}, "tools": [tool("get_weather")], "max_output_tokens": 20});
    let events = SHARED.stream(RESPONSES, &body).events();
    assert!(!types(&events).contains(&"response.output_item.done"));
    let last = events.last().unwrap();
    assert_eq!(
        [&last["type"], &last["response"]["incomplete_details"]["reason"]],
        ["response.incomplete", "max_output_tokens"]
    );
}
