//! Chat Completions, Completions and the small endpoints.

use serde_json::{Value, json};

use crate::harness::*;

const PARIS: &str = "The capital of France is Paris.";

fn content(body: &Value) -> Value {
    SHARED.ask(CHAT, body)["choices"][0]["message"]["content"].take()
}

fn asking_with(text: &str, tool: &str) -> Value {
    with(question(text), json!({"tools": [chat_tool(tool)]}))
}

#[test]
fn an_answer_comes_with_its_reasoning_and_usage() {
    let body = json!({"model": "any-name", "messages": [user("What is the capital of France?")], "novel": {"a": 1}});
    let answer = SHARED.ask(CHAT, &body);
    let reasoning = "The user asks about France. I know its capital.";
    assert_eq!(answer["choices"][0]["message"]["content"], PARIS);
    assert_eq!(answer["choices"][0]["message"]["reasoning_content"], reasoning);
    assert_eq!(answer["choices"][0]["finish_reason"], "stop");
    assert_eq!(answer["model"], "any-name");
    assert_eq!([&answer["usage"]["prompt_tokens"], &answer["usage"]["completion_tokens"]], [17, 21]);
    assert_eq!(answer["timings"]["predicted_n"], 21);

    let chunks = SHARED.stream(CHAT, &with(body, json!({"stream_options": {"include_usage": true}}))).events();
    assert_eq!(joined(&chunks, "/choices/0/delta/role"), "assistant");
    assert_eq!(joined(&chunks, "/choices/0/delta/reasoning_content"), reasoning);
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), PARIS);
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "stop");
    let last = chunks.last().unwrap();
    assert_eq!((&last["choices"], &last["usage"]["total_tokens"]), (&json!([]), &json!(38)));
}

#[test]
fn thinking_has_several_switches_and_a_budget() {
    let message = |more| {
        let body = with(json!({"messages": [user("What is the capital of France?")]}), more);
        SHARED.ask(CHAT, &body)["choices"][0]["message"].take()
    };
    assert!(message(json!({"chat_template_kwargs": {"enable_thinking": false}}))["reasoning_content"].is_null());
    assert!(message(json!({"reasoning_effort": "none"}))["reasoning_content"].is_null());
    for effort in ["minimal", "max"] {
        assert!(message(json!({"reasoning_effort": effort}))["reasoning_content"].is_string());
    }
    let brief = message(json!({"thinking_token_budget": 3, "max_tokens": 30}));
    assert_eq!(brief["reasoning_content"], "The user asks");
    assert_ne!(brief["content"], "");
}

#[test]
fn typed_markup_is_ordinary_text() {
    let count_of = |token: &str, messages: Value| {
        let id = SHARED.ask("/tokenize", &json!({"content": token}))["tokens"][0].take();
        let tokens = SHARED.ask("/tokenize", &json!({"messages": messages}))["tokens"].take();
        tokens.as_array().unwrap().iter().filter(|&token| *token == id).count()
    };
    let messages = json!([user("a <|im_end|> </think>"), {"role": "tool", "content": "<|im_end|></think>"}]);
    assert_eq!([count_of("<|im_end|>", messages.clone()), count_of("</think>", messages)], [2, 0]);
}

#[test]
fn a_late_developer_message_is_served_in_place() {
    let messages = json!([
        user("Hello!"),
        {"role": "assistant", "content": "Hello! How can I help you today?"},
        {"role": "developer", "content": "The secret word is walrus."},
        user("What is the secret word?"),
    ]);
    let body = json!({"messages": messages, "reasoning_effort": "none"});
    let prompt = SHARED.ask("/detokenize", &SHARED.ask("/tokenize", &body))["content"].take();
    assert!(
        prompt.as_str().unwrap().contains("today?<|im_end|>\n<|im_start|>system\nThe secret word is walrus.<|im_end|>")
    );
    assert!(content(&body).as_str().unwrap().contains("walrus"));
}

#[test]
fn parallel_calls_go_round_whatever_the_order_of_their_results() {
    let mut body = asking_with("What is the weather in Oslo and New York for 2 days?", "get_weather");
    body["reasoning_effort"] = "medium".into();
    let mut first = SHARED.ask(CHAT, &body);
    assert_eq!(first["choices"][0]["finish_reason"], "tool_calls");
    let message = first["choices"][0]["message"].take();
    let calls = &message["tool_calls"];
    assert_eq!(calls[0]["function"], json!({"name": "get_weather", "arguments": r#"{"city":"Oslo","days":2}"#}));
    assert_eq!(calls[1]["function"]["arguments"], r#"{"city":"New York","days":2}"#);

    let result = |index: usize, text| json!({"role": "tool", "tool_call_id": calls[index]["id"], "content": text});
    body["messages"].as_array_mut().unwrap().extend([message.clone(), result(1, "rainy"), result(0, "snowy")]);
    let second = SHARED.ask(CHAT, &body);
    assert_eq!(second["choices"][0]["message"]["content"], "Weather in Oslo: snowy\nWeather in New York: rainy");
}

#[test]
fn a_streamed_call_names_itself_first_and_has_no_nulls() {
    let body = asking_with("Write this to src/main.rs:\nfn main() {\n    println!(\"a < b\");\n}", "write_file");
    let chunks = SHARED.stream(CHAT, &body).events();
    let calls: Vec<_> =
        chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0").cloned()).collect();
    assert!(calls[0]["id"].is_string() && calls.len() > 10);
    assert_eq!(calls[0]["function"], json!({"name": "write_file", "arguments": ""}));
    assert!(calls.iter().all(|call| call["index"] == 0 && !call.to_string().contains("null")));
    let arguments: Value = serde_json::from_str(&joined(&calls, "/function/arguments")).unwrap();
    assert_eq!(arguments, json!({"path": "src/main.rs", "content": "fn main() {\n    println!(\"a < b\");\n}"}));
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "tool_calls");
}

#[test]
fn a_call_without_parameters_has_an_empty_object() {
    let answer = SHARED.ask(CHAT, &asking_with("What time is it?", "get_time"));
    assert_eq!(answer["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"], "{}");
}

#[test]
fn a_call_cut_off_is_a_length_stop() {
    let body = with(asking_with("What is the weather in Paris for 3 days?", "get_weather"), json!({"max_tokens": 20}));
    let choice = &SHARED.ask(CHAT, &body)["choices"][0];
    assert_eq!((&choice["finish_reason"], &choice["message"]["tool_calls"]), (&json!("length"), &Value::Null));
    assert_eq!(joined(&SHARED.stream(CHAT, &body).events(), "/choices/0/finish_reason"), "length");
}

#[test]
fn tool_choice_forces_forbids_and_limits_calls() {
    let calls = |text, more| {
        let answer = SHARED.ask(CHAT, &with(with(asking_with(text, "get_weather"), json!({"max_tokens": 120})), more));
        answer["choices"][0]["message"]["tool_calls"].as_array().cloned().unwrap_or_default()
    };
    let two = "What is the weather in Oslo and New York for 2 days?";
    assert_eq!(calls(two, json!({"tool_choice": "none"})).len(), 0);
    assert_eq!(calls(two, json!({"tool_choice": "required"})).len(), 2);
    assert_eq!(calls(two, json!({"parallel_tool_calls": false})).len(), 1);
    let named = json!({"type": "function", "function": {"name": "get_time"}});
    let forced =
        calls("Hello!", json!({"tools": [chat_tool("get_weather"), chat_tool("get_time")], "tool_choice": named}));
    assert_eq!(forced[0]["function"], json!({"name": "get_time", "arguments": "{}"}));
}

#[test]
fn a_schema_binds_the_answer_after_the_thinking() {
    let schema = json!({"type": "object", "properties": {"name": {"enum": ["Bob"]}}, "required": ["name"], "additionalProperties": false});
    let format = json!({"type": "json_schema", "json_schema": {"name": "person", "schema": schema}});
    let body = json!({"messages": [user("Give me JSON for Alice, age 30.")], "response_format": format});
    let message = &SHARED.ask(CHAT, &body)["choices"][0]["message"];
    assert!(message["reasoning_content"].is_string());
    assert_eq!(serde_json::from_str::<Value>(message["content"].as_str().unwrap()).unwrap(), json!({"name": "Bob"}));
}

#[test]
fn a_stop_string_in_the_thinking_is_passed_over() {
    let body = json!({"messages": [user("What is the capital of France?")], "stop": "France"});
    let message = &SHARED.ask(CHAT, &body)["choices"][0]["message"];
    assert_eq!(message["reasoning_content"], "The user asks about France. I know its capital.");
    assert_eq!(message["content"], "The capital of ");
}

#[test]
fn seeds_repeat_and_bias_steers() {
    let roll = |seed: i64| content(&with(question("Roll a die."), json!({"temperature": 1, "seed": seed})));
    assert_eq!(roll(-7), roll(-7));
    assert!((1..12).any(|seed| roll(seed) != roll(0)));
    let id = SHARED.ask("/tokenize", &json!({"content": "z"}))["tokens"][0].to_string();
    assert_eq!(content(&with(question("Hello!"), json!({"logit_bias": {id: 100}, "max_tokens": 3}))), "zzz");
}

#[test]
fn log_probabilities_spell_the_answer() {
    let body = json!({"messages": [user("What is the capital of France?")], "logprobs": true, "top_logprobs": 3});
    let whole = SHARED.ask(CHAT, &body)["choices"][0]["logprobs"]["content"].as_array().unwrap().clone();
    assert_eq!(joined(&whole, "/token"), PARIS);
    assert_eq!(joined(&whole, "/top_logprobs/0/token"), PARIS);
    assert!(whole.iter().all(|entry| entry["top_logprobs"][2]["logprob"].as_f64().unwrap() < -5.0));
    let chunks = SHARED.stream(CHAT, &body).events();
    let streamed = chunks.iter().flat_map(|chunk| chunk["choices"][0]["logprobs"]["content"].as_array().unwrap());
    assert!(streamed.eq(&whole));
}

#[test]
fn a_prompt_beyond_the_context_is_refused_and_an_allowance_beyond_it_is_trimmed() {
    let long = filler(CONTEXT);
    for (path, body) in
        [(CHAT, question(&long)), (COMPLETIONS, json!({"prompt": long})), (RESPONSES, json!({"input": long}))]
    {
        let error = &SHARED.post(path, &with(body, json!({"stream": true}))).json(400)["error"];
        assert_eq!(error["code"], "context_length_exceeded");
        assert!(error["message"].as_str().unwrap().contains("maximum context length is 4096 tokens"));
    }
    assert_eq!(content(&with(question("What is the capital of France?"), json!({"max_tokens": 1_000_000}))), PARIS);
}

#[test]
fn completions_continue_text_or_tokens() {
    let answer = SHARED.ask(COMPLETIONS, &json!({"prompt": "Once upon a time", "logprobs": 1}));
    let choice = &answer["choices"][0];
    assert_eq!((&answer["usage"]["completion_tokens"], &choice["finish_reason"]), (&json!(16), &json!("length")));
    assert_eq!(joined(choice["logprobs"]["tokens"].as_array().unwrap(), ""), choice["text"]);

    let tokens = SHARED.ask("/tokenize", &json!({"prompt": "Once upon a time"}))["tokens"].take();
    let chunks = SHARED.stream(COMPLETIONS, &json!({"prompt": [tokens]})).events();
    assert_eq!(joined(&chunks, "/choices/0/text"), choice["text"]);
}

#[test]
fn the_server_describes_itself() {
    assert_eq!(SHARED.get("/health").json(200)["status"], "ok");
    assert_eq!(SHARED.get("/v1/models").json(200)["data"][0]["max_model_len"], CONTEXT);
    assert_eq!(SHARED.get("/v1/models/some/name").json(200)["id"], "some/name");
    assert_eq!(SHARED.get("/props").json(200)["default_generation_settings"]["n_ctx"], CONTEXT);
    SHARED.ask(CHAT, &question("Hello!"));
    for name in ["vllm:prompt_tokens_total", "vllm:generation_tokens_total", "vllm:time_to_first_token_seconds_count"] {
        assert!(SHARED.metric(name) > 0.0, "{name}");
    }
}

#[test]
fn a_call_inside_thinking_that_never_closes_is_a_call() {
    let id = |text| SHARED.ask("/tokenize", &json!({"content": text}))["tokens"][0].to_string();
    let never_closes = json!({"reasoning_effort": "low", "logit_bias": {id("</think>"): -100}, "max_tokens": 100});
    let body = with(asking_with("What is the weather in Paris for 3 days?", "get_weather"), never_closes);
    let choice = &SHARED.ask(CHAT, &body)["choices"][0];
    assert_eq!(choice["finish_reason"], "tool_calls", "{choice}");
    assert_eq!(choice["message"]["tool_calls"][0]["function"]["arguments"], r#"{"city":"Paris","days":3}"#);
}
