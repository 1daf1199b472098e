//! Every setting is obeyed or refused, in each protocol and each engine's spelling.

use serde_json::{Value, json};
use strata_model::{ChatTemplate, Model};
use strata_server::{RequestDefaults, ServerError};

use crate::harness::*;

const CAPITAL: &str = "What is the capital of France?";
const PARIS: &str = "The capital of France is Paris.";

/// A body that each protocol takes.
fn asking(text: &str, more: Value) -> Value {
    with(json!({"messages": [user(text)], "input": text, "max_tokens": 60}), more)
}

/// The reasoning and the answer in a reply.
fn reply(server: &Running, path: &str, body: &Value) -> (String, String) {
    let events = server.stream(path, body).events();
    let of_type = |name: &str| Vec::from_iter(events.iter().filter(|event| event["type"] == name).cloned());
    let [reasoning, answer] = match path {
        CHAT => ["reasoning_content", "content"].map(|key| joined(&events, &format!("/choices/0/delta/{key}"))),
        MESSAGES => ["/delta/thinking", "/delta/text"].map(|pointer| joined(&events, pointer)),
        _ => ["reasoning", "output"].map(|kind| joined(&of_type(&format!("response.{kind}_text.delta")), "/delta")),
    };
    (reasoning, answer)
}

fn answer(text: &str, more: Value) -> String {
    reply(&SHARED, CHAT, &with(asking(text, more), json!({"think": false}))).1
}

#[test]
fn every_switch_for_thinking_works_in_every_protocol() {
    let switches = |on: bool, effort: &str, mode: &str| {
        [
            json!({"think": on}),
            json!({"think": effort}),
            json!({"reasoning": {"enabled": on}}),
            json!({"reasoning_effort": effort}),
            json!({"thinking": {"type": mode}}),
            json!({"chat_template_kwargs": {"thinking": on}}),
        ]
    };
    for path in [CHAT, RESPONSES, MESSAGES] {
        for (on, effort, mode) in [(false, "off", "disabled"), (true, "Low", "enabled")] {
            for switch in switches(on, effort, mode) {
                let body = with(asking(CAPITAL, switch), json!({"max_tokens": 3}));
                assert_eq!(reply(&SHARED, path, &body).0.is_empty(), !on, "{path} {body}");
            }
        }
        for unknown in [json!({"reasoning_effort": "vast"}), json!({"output_config": {"effort": 7}})] {
            assert!(SHARED.refusal(path, &asking(CAPITAL, unknown)).contains("minimal, low, medium"));
        }
        for budget in [json!({"reasoning": {"max_tokens": 3}}), json!({"reasoning_budget_tokens": 3})] {
            let body = with(asking(CAPITAL, budget), json!({"think": true, "max_tokens": 8}));
            assert_eq!(reply(&SHARED, path, &body).0, "The user asks");
        }
        let hidden = asking(CAPITAL, json!({"reasoning": {"enabled": true, "exclude": true}}));
        assert_eq!(reply(&SHARED, path, &hidden), (String::new(), PARIS.into()));
    }
}

fn token(text: &str) -> Value {
    SHARED.ask("/tokenize", &json!({"content": text}))["tokens"][0].take()
}

#[test]
fn every_spelling_of_a_schema_a_choice_and_a_regex_binds_the_answer() {
    let schema = json!({"enum": [42]});
    for guide in [
        json!({"guided_json": schema}),
        json!({"guided_json": schema.to_string()}),
        json!({"json_schema": schema, "response_format": {"type": "json_object"}}),
        json!({"structured_outputs": {"json": schema, "regex": null}}),
        json!({"guided_choice": ["42"]}),
        json!({"structured_outputs": {"choice": ["42"]}}),
        json!({"guided_regex": "4[2]"}),
        json!({"structured_outputs": {"regex": "4[2]"}}),
    ] {
        let body = with(asking(CAPITAL, guide), json!({"think": false}));
        for path in [CHAT, RESPONSES, MESSAGES] {
            assert_eq!(reply(&SHARED, path, &body).1.trim(), "42", "{path} {body}");
        }
        let completion = SHARED.ask(COMPLETIONS, &with(body, json!({"prompt": "Once"})));
        assert_eq!(completion["choices"][0]["text"].as_str().unwrap().trim(), "42");
    }
    let two = json!({"guided_json": schema, "json_schema": {"type": "string"}});
    assert!(SHARED.refusal(CHAT, &asking(CAPITAL, two)).contains("two different schemas"));
}

#[test]
fn stops_and_least_lengths_are_obeyed() {
    assert_eq!(answer(CAPITAL, json!({"stop_token_ids": [token(" is")]})), "The capital of France");
    assert_eq!(answer(CAPITAL, json!({"stop": " is", "include_stop_str_in_output": true})), "The capital of France is");
    let long = SHARED.ask(CHAT, &with(question(CAPITAL), json!({"min_tokens": 30, "max_tokens": 40})));
    assert!(long["usage"]["completion_tokens"].as_u64() >= Some(30));
    assert!(!answer(CAPITAL, json!({"logit_bias": [[token("The"), false]]})).starts_with("The "));
}

#[test]
fn a_request_can_stay_out_of_the_prefix_cache() {
    let server = Running::start(|_, _| ());
    let cached = |more| server.ask(CHAT, &with(question(CAPITAL), more))["timings"]["cache_n"].as_u64().unwrap() > 0;
    let (off, salted) = (json!({"cache_prompt": false}), json!({"cache_salt": "mine"}));
    assert_eq!(
        [off.clone(), salted.clone(), json!({}), json!({}), off, salted].map(cached),
        [false, false, false, true, false, false]
    );
}

#[test]
fn a_prefill_is_the_start_of_the_json() {
    let turns = json!([user("Give me JSON for Alice, age 30."), assistant("{")]);
    let body =
        json!({"messages": turns, "input": turns, "response_format": {"type": "json_object"}, "max_tokens": 100});
    for path in [CHAT, RESPONSES, MESSAGES] {
        let whole = format!("{{{}", reply(&SHARED, path, &body).1);
        assert!(serde_json::from_str::<Value>(&whole).is_ok(), "{whole}");
    }
}

#[test]
fn a_stop_string_that_is_a_control_token_fires() {
    let marker = "<|im_start|>";
    let body = json!({"prompt": "Once", "logit_bias": {token(marker).to_string(): 100}, "stop": marker});
    let completion = SHARED.ask(COMPLETIONS, &body);
    assert_eq!(
        (&completion["choices"][0]["finish_reason"], &completion["usage"]["completion_tokens"]),
        (&json!("stop"), &json!(1))
    );
}

#[test]
fn a_turn_does_not_end_inside_its_thinking() {
    let eager_to_end = json!({"logit_bias": {token("<|im_end|>").to_string(): 100}});
    let usage = SHARED.ask(CHAT, &asking(CAPITAL, eager_to_end))["usage"].take();
    assert!(usage["completion_tokens"].as_u64() > usage["completion_tokens_details"]["reasoning_tokens"].as_u64());
}

#[test]
fn a_strict_tool_is_held_to_its_schema() {
    let mut tool = function("get_weather", "input_schema");
    tool["input_schema"]["properties"]["days"] = json!({"enum": [7]});
    let body = json!({"messages": [user("What is the weather in Paris for 3 days?")], "tools": [with(tool, json!({"strict": true}))]});
    assert_eq!(SHARED.ask(MESSAGES, &body)["content"][0]["input"]["days"], 7);
}

#[test]
fn tools_that_the_template_cannot_take_are_refused() {
    let source = "{% for message in messages %}{{ message.content }}{% endfor %}";
    let model = Model::open(MINI_NEXT).unwrap().with_chat_template(ChatTemplate::new(source).unwrap());
    let server = Running::serve(try_serve(model, |_, _| ()).unwrap());
    assert_eq!(server.get("/props").json(200)["chat_template_caps"]["supports_tools"], false);
    for path in [CHAT, RESPONSES, MESSAGES] {
        assert!(server.refusal(path, &asking(CAPITAL, json!({"tools": [chat_tool("get_time")]}))).contains("tools"));
    }
}

#[test]
fn another_protocols_system_text_or_stored_response_is_never_dropped() {
    let read = |path, more| {
        let usage =
            SHARED.ask(path, &with(asking(CAPITAL, more), json!({"max_tokens": 1, "cache_prompt": false})))["usage"]
                .take();
        usage["prompt_tokens"].as_u64().or(usage["input_tokens"].as_u64()).unwrap()
    };
    for key in ["system", "instructions"] {
        for path in [CHAT, RESPONSES, MESSAGES] {
            assert!(read(path, json!({key: "Be brief."})) > read(path, json!({key: ""})), "{path} {key}");
        }
        assert!(SHARED.refusal(COMPLETIONS, &json!({"prompt": "Once", key: "Be brief."})).contains(key));
    }
    let body = asking(CAPITAL, json!({"prompt": "Once", "previous_response_id": "resp_1"}));
    for path in [CHAT, COMPLETIONS, MESSAGES] {
        assert!(SHARED.refusal(path, &body).contains("previous_response_id"));
    }
}

#[test]
fn the_older_form_of_functions_goes_round() {
    let mut body = question("What is the weather in Paris for 3 days?");
    body["functions"] = json!([function("get_weather", "parameters")]);
    let choice = SHARED.ask(CHAT, &body)["choices"][0].take();
    let call = json!({"name": "get_weather", "arguments": r#"{"city":"Paris","days":3}"#});
    assert_eq!((&choice["message"]["function_call"], &choice["finish_reason"]), (&call, &json!("function_call")));
    assert_eq!(
        joined(&SHARED.stream(CHAT, &body).events(), "/choices/0/delta/function_call/arguments"),
        call["arguments"]
    );
    let forbidden = SHARED.ask(CHAT, &with(body.clone(), json!({"function_call": "none", "max_tokens": 30})));
    assert!(forbidden["choices"][0]["message"]["function_call"].is_null());
    let result = json!({"role": "function", "name": "get_weather", "content": "sunny"});
    body["messages"].as_array_mut().unwrap().extend([choice["message"].clone(), result]);
    assert_eq!(SHARED.ask(CHAT, &body)["choices"][0]["message"]["content"], "Weather in Paris: sunny");
}

#[test]
fn a_setting_that_is_not_offered_is_refused_unless_it_is_off() {
    let settings = json!({
        "grammar": ["root ::= \"a\"", ""], "guided_grammar": ["a", null], "mirostat": [2, 0], "typical_p": [0.5, 1.0],
        "dry_multiplier": [0.8, 0.0], "xtc_probability": [0.5, 0], "top_n_sigma": [1, -1], "dynatemp_range": [0.3, 0],
        "samplers": [["top_k"], []], "lora": [[{"id": 0}], []], "t_max_predict_ms": [100, -1], "best_of": [2, 1],
        "use_beam_search": [true, false], "bad_words": [["a"], []], "allowed_token_ids": [[1], null],
        "truncate_prompt_tokens": [5, null], "skip_special_tokens": [false, true], "chat_template": ["a", ""],
        "documents": [[{"text": "a"}], []], "modalities": [["audio"], ["text"]], "web_search_options": [{}, null],
        "mcp_servers": [[{"name": "a"}], []], "background": [true, false], "conversation": ["a", null],
        "context_management": [[{"type": "compaction"}], []], "reasoning_format": ["none", "auto"],
        "truncation": ["middle", "disabled"], "verbosity": ["vast", "medium"], "echo": [true, false],
        "format": ["json", ""], "options": [{"temperature": 0}, {"num_ctx": 4096}], "images": [["AAAA"], []],
    });
    let pick = |index: usize| {
        settings.as_object().unwrap().iter().map(move |(name, values)| (name.clone(), values[index].clone()))
    };
    for path in [CHAT, RESPONSES, MESSAGES] {
        for (name, value) in pick(0) {
            assert!(SHARED.refusal(path, &asking(CAPITAL, json!({&name: value}))).contains(&name), "{path} {name}");
        }
        assert_eq!(reply(&SHARED, path, &asking(CAPITAL, pick(1).collect())).1, PARIS);
    }
    let pictured = json!({"messages": [{"role": "user", "content": "Hello!", "images": ["AAAA"]}]});
    assert!(SHARED.refusal(CHAT, &pictured).contains("messages[0].images"));
    let windowed = json!({"repeat_last_n": 64, "repeat_penalty": 1.1});
    assert!(SHARED.refusal(CHAT, &asking(CAPITAL, windowed)).contains("repeat_last_n"));
}

#[test]
fn harmless_spellings_are_served() {
    let loose = json!({
        "max_tokens": 40.0, "temperature": "0", "top_k": -1, "seed": "7", "n": "1", "stop": ["", null], "model": "",
        "ignore_eos": 0, "logprobs": "False", "tools": {}, "tool_choice": "", "response_format": {}, "logit_bias": [],
        "chat_template_kwargs": [],
        "reasoning_effort": "", "repeat_last_n": 64, "messages": [{"role": "user", "content": {"text": CAPITAL}}],
    });
    assert_eq!(answer("", loose), PARIS);
    let marked = format!("\u{feff}{}", with(question("Hello!"), json!({"max_tokens": 1})));
    for path in ["/chat/completions", "/v1/chat/completions/", "//v1//chat/completions", "/v1/v1/messages?beta=true"] {
        assert_eq!(SHARED.send("POST", path, &[], marked.as_bytes()).status, 200, "{path}");
    }
    assert_eq!(["/models", "/v1/health", "/v1/props"].map(|path| SHARED.get(path).status), [200; 3]);
    assert_eq!(SHARED.send("POST", CHAT, &[("content-encoding", "gzip")], b"{}").status, 415);
}

#[test]
fn a_route_that_is_not_offered_says_so() {
    for (path, hint) in
        [("/v1/embeddings", "no embeddings"), ("/api/chat", "Ollama"), ("/v1/responses/compact", "no such")]
    {
        let message = SHARED.post(path, &json!({})).json(404)["error"]["message"].to_string();
        assert!(message.contains("is not offered") && message.contains(hint), "{message}");
    }
    let caps = SHARED.get("/props").json(200)["chat_template_caps"].take();
    assert!(caps["supports_tools"] == true && caps["supports_tool_calls"] == true, "{caps}");
}

#[test]
fn typed_tools_are_served_or_refused() {
    let offering = |kind: &str, name: &str| asking("Hello!", json!({"tools": [{"type": kind, "name": name}]}));
    for (kind, name, parameter) in [
        ("bash_20250124", "bash", "restart"),
        ("text_editor_20250728", "str_replace_based_edit_tool", "insert_text"),
        ("memory_20250818", "memory", "new_path"),
    ] {
        assert!(SHARED.prompt(&offering(kind, name)).contains(parameter));
        let forced = with(offering(kind, name), json!({"tool_choice": {"type": "any"}}));
        assert!(joined(&SHARED.stream(MESSAGES, &forced).events(), "/content_block/name").starts_with(name));
    }
    for (path, kind) in [(MESSAGES, "computer_20250124"), (MESSAGES, "web_search_20250305"), (RESPONSES, "mcp")] {
        assert!(SHARED.refusal(path, &offering(kind, "a")).contains("`tools[0].type`"));
    }
}

#[test]
fn the_servers_defaults_apply_where_a_request_is_silent() {
    // Mini-next's own template has no levels of effort.
    let model = Model::open(MINI_NEXT).unwrap();
    let effort = "{% if show_effort is defined %}Effort is set to {{ reasoning_effort }}.{% endif %}";
    let template = ChatTemplate::new(&format!("{effort}{}", model.chat_template().unwrap().unwrap().source()));
    let model = model.with_chat_template(template.unwrap());
    let start = |defaults: RequestDefaults| {
        try_serve(model.clone(), |options, _| (options.defaults, options.alias) = (defaults, Some("mine".into())))
    };
    let mut defaults = RequestDefaults {
        thinking: Some(false),
        effort: Some("low".into()),
        thinking_budget: Some(3),
        max_tokens: Some(4),
        system: Some("Be brief.".into()),
        ..RequestDefaults::default()
    };
    (defaults.sampling.temperature, defaults.sampling.seed) = (Some(50.0), Some(1));
    let server = Running::serve(start(defaults.clone()).unwrap());
    assert_eq!(server.get("/v1/models").json(200)["data"][0]["id"], "mine");
    assert_eq!(server.get("/props").json(200)["default_generation_settings"]["enable_thinking"], false);
    let silent = json!({"messages": [user(CAPITAL)], "input": CAPITAL});
    for path in [CHAT, RESPONSES, MESSAGES] {
        let said = |more| reply(&server, path, &with(silent.clone(), more));
        assert_eq!(said(json!({})), (String::new(), "The capital of France".into()));
        assert_eq!(said(json!({"think": true, "max_tokens": 8})).0, "The user asks");
        assert_eq!(said(json!({"think": true, "max_tokens": -1, "thinking_token_budget": -1})).1, PARIS);
        let hot = said(json!({"temperature": null}));
        assert!(hot != said(json!({})) && hot == said(json!({"temperature": 50, "seed": 1})));
    }
    let prompt =
        |more| server.prompt(&with(with(silent.clone(), json!({"chat_template_kwargs": {"show_effort": true}})), more));
    assert!(prompt(json!({"think": true})).contains("set to low") && prompt(json!({})).contains("Be brief."));
    assert!(
        !prompt(json!({"think": "high"})).contains("set to low")
            && !prompt(json!({"system": "a"})).contains("Be brief.")
    );

    defaults.sampling.top_p = Some(2.0);
    assert!(matches!(start(defaults), Err(ServerError::BadDefault(message)) if message.contains("top_p")));
}
