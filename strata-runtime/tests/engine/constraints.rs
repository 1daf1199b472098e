//! Schemas, forced calls and thinking budgets. The model knows little, so it is the masks that make these pass.

use strata_runtime::{Error, FinishReason, ToolChoice};

use super::*;

fn forced_call(
    engine: &Engine,
    tools: Vec<Tool>,
    choice: ToolChoice,
    question: &str,
    thinking: bool,
) -> (String, Value) {
    let request = greedy(Chat { tools, ..chat(question, thinking) });
    let request = Request { tool_choice: choice, parallel_tool_calls: false, thinking_budget: Some(30), ..request };
    let (message, finish) = answer(engine, request);
    assert_eq!((finish.reason, message.calls.len(), message.text().as_str()), (FinishReason::ToolCalls, 1, ""));
    (message.calls[0].name.clone(), Value::Object(message.calls[0].arguments.clone()))
}

#[test]
fn a_schema_leaves_a_fitting_answer_alone_and_keeps_drafts_on() {
    let properties = json!({ "name": { "type": "string" }, "age": { "type": "integer" } });
    let json_schema = Some(json!({ "type": "object", "properties": properties, "required": ["name", "age"] }));
    let request = Request { json_schema, ..greedy(chat("Give me JSON for Alice, age 30.", false)) };
    let (message, finish) = answer(&engine(), request);
    assert_eq!(message.text(), r#"{"name": "Alice", "age": 30}"#);
    assert!(finish.usage.drafts_accepted > 0);
}

#[test]
fn a_schema_holds_the_answer_and_not_the_reasoning() {
    let properties = json!({ "sure": { "type": "boolean" }, "city": { "enum": ["Oslo", "Lima"] } });
    let schema = json!({ "properties": properties, "required": ["sure", "city"], "additionalProperties": false, "type": "object" });
    let request = Request { json_schema: Some(schema), ..greedy(chat("What is the capital of France?", true)) };
    let (message, finish) = answer(&engine(), request);
    assert_eq!(message.reasoning, "The user asks about France. I know its capital.");
    let value: Value = serde_json::from_str(&message.text()).unwrap();
    assert!(value["sure"].is_boolean() && ["Oslo", "Lima"].contains(&value["city"].as_str().unwrap()), "{value}");
    assert_eq!(finish.reason, FinishReason::Stop);
}

#[test]
fn a_budget_closes_the_reasoning() {
    let engine = engine();
    for budget in [0, 1, 6] {
        let request = Request { thinking_budget: Some(budget), ..greedy(chat("What is the capital of France?", true)) };
        let (message, finish) = answer(&engine, request);
        assert_eq!(finish.usage.reasoning_tokens, budget + 1);
        assert!(!message.text().is_empty());
    }
}

#[test]
fn a_forced_call_is_the_models_own_where_that_fits() {
    let engine = engine();
    for thinking in [false, true] {
        let question = "What is the weather in Oslo and New York for 2 days?";
        let call = forced_call(&engine, vec![weather()], ToolChoice::Required, question, thinking);
        assert_eq!(call, ("get_weather".into(), json!({ "city": "Oslo", "days": 2 })));
    }
}

#[test]
fn a_forced_value_may_have_lines_and_tags() {
    let properties = json!({ "path": { "type": "string" }, "content": { "type": ["string", "null"] } });
    let parameters = json!({ "type": "object", "properties": properties, "required": ["path", "content"] });
    let content = "fn main() {\n    println!(\"a < b\");\n}";
    let (tools, question) = (
        vec![tool("write_file", "Write text to a file.", parameters)],
        format!("Write this to src/main.rs:\n{content}"),
    );
    let (_, arguments) = forced_call(&engine(), tools, ToolChoice::Required, &question, false);
    assert_eq!(arguments, json!({ "path": "src/main.rs", "content": content }));
}

#[test]
fn a_named_call_fits_its_schema() {
    let parameters = json!({
        "type": "object",
        "$defs": { "point": { "type": "array", "items": { "$ref": "#/$defs/digit" }, "minItems": 2, "maxItems": 2 },
                   "digit": { "type": "integer", "minimum": 0, "maximum": 9 } },
        "properties": {
            "colour": { "type": "string", "enum": ["red", "dark \"blue\""] },
            "at": { "$ref": "#/$defs/point" },
            "bold": { "anyOf": [{ "type": "boolean" }, { "type": "null" }] },
            "code": { "type": "string", "pattern": "^[a-f]{2}/\\d$" },
            "note": { "type": "string", "minLength": 2, "maxLength": 5 },
        },
        "required": ["colour", "at", "bold", "code", "note"],
    });
    let engine = engine();
    let tools = vec![weather(), tool("paint", "", parameters), tool("wait", "", Value::Null)];
    let call = |name: &str| forced_call(&engine, tools.clone(), ToolChoice::Named(name.into()), "Hello!", false);
    assert_eq!(call("wait"), ("wait".into(), json!({})));

    let (name, arguments) = call("paint");
    let text = |key: &str| arguments[key].as_str().unwrap();
    assert_eq!(name, "paint");
    assert!(["red", "dark \"blue\""].contains(&text("colour")), "{arguments}");
    assert!(serde_json::from_value::<[u8; 2]>(arguments["at"].clone()).is_ok_and(|at| at < [10, 0]), "{arguments}");
    assert!(matches!(arguments.get("bold"), Some(Value::Bool(_) | Value::Null)), "{arguments}");
    assert!(matches!(text("code").as_bytes(), [b'a'..=b'f', b'a'..=b'f', b'/', b'0'..=b'9']), "{arguments}");
    assert!((2..=5).contains(&text("note").chars().count()), "{arguments}");
}

#[test]
fn tool_choice_none_forbids_calls() {
    let engine = engine();
    let request = greedy(Chat { tools: vec![weather()], ..chat("What is the weather in Paris for 3 days?", false) });
    let mut reply = engine.submit(Request { tool_choice: ToolChoice::None, max_tokens: Some(30), ..request }).unwrap();
    reply.wait().unwrap();
    assert!(!reply.tokens().contains(&engine.tokenizer().added_token("<tool_call>").unwrap()));
}

#[test]
fn a_schema_still_lets_the_model_call_tools() {
    let request =
        greedy(Chat { tools: vec![weather()], ..chat("What is the weather in Oslo and New York for 2 days?", true) });
    let (message, _) = answer(&engine(), Request { json_schema: Some(json!({ "type": "object" })), ..request });
    assert_eq!(message.calls.len(), 2);
}

#[test]
fn a_long_chain_of_references_is_served_and_a_huge_schema_refused() {
    let engine = engine();
    let request = |links: usize| {
        let link = |index| (format!("d{index}"), json!({ "$ref": format!("#/$defs/d{}", index + 1) }));
        let mut definitions: serde_json::Map<_, _> = (0..links).map(link).collect();
        definitions.insert(format!("d{links}"), json!({ "const": 7 }));
        let json_schema = Some(json!({ "$defs": definitions, "$ref": "#/$defs/d0" }));
        Request { json_schema, ..greedy(chat("Hello!", false)) }
    };
    assert_eq!(answer(&engine, request(4900)).0.text(), "7");
    assert!(matches!(engine.submit(request(5000)), Err(Error::Schema(_))));
}

#[test]
fn choices_and_a_regular_expression_hold_the_whole_answer() {
    let engine = engine();
    for thinking in [false, true] {
        let request = greedy(chat("What is the capital of France?", thinking));
        let choices = vec!["Oslo".to_owned(), "Oslo \"N\"".into(), "Lima".into()];
        assert!(choices.contains(&answer(&engine, Request { choices: choices.clone(), ..request.clone() }).0.text()));
        let text = answer(&engine, Request { regex: Some(r"^\d{3}/x$".into()), ..request }).0.text();
        assert!(
            text.strip_suffix("/x").is_some_and(|digits| digits.len() == 3 && digits.parse::<u16>().is_ok()),
            "{text}"
        );
    }
}

#[test]
fn a_prefill_is_the_start_of_the_json() {
    let engine = engine();
    let request = |prefill: &str| {
        let mut chat = chat("Give me JSON for Alice, age 30.", false);
        chat.messages.push(Message::new(Role::Assistant, prefill));
        Request { json_schema: Some(json!({ "type": "object" })), ..greedy(chat) }
    };
    for prefill in ["{", "{\"name\": \"Al", "{}"] {
        let whole = prefill.to_owned() + &answer(&engine, request(prefill)).0.text();
        assert!(serde_json::from_str::<Value>(&whole).is_ok_and(|value| value.is_object()), "{whole}");
    }
    assert!(engine.submit(request("Sure!")).is_err_and(|error| error.is_bad_request()));
}

#[test]
fn a_wide_schema_gives_the_same_bytes_alone_with_drafts_and_beside_others() {
    let properties: Value = (0..600).map(|n| (format!("name{n}"), json!({ "type": "boolean" }))).collect();
    let json_schema = Some(json!({ "type": "object", "properties": properties, "additionalProperties": false }));
    let request =
        Request { json_schema, max_tokens: Some(40), ..greedy(chat("Give me JSON for Alice, age 30.", false)) };
    let plain = answer(&load(&EngineOptions { spec: 1, ..options(DeviceChoice::Cpu) }), request.clone()).0.text();
    assert!(plain.contains("\"name"), "{plain}");

    let engine = engine();
    assert_eq!(answer(&engine, request.clone()).0.text(), plain);
    let _other =
        engine.submit(Request { ignore_eos: true, max_tokens: None, ..greedy(chat("Hello!", false)) }).unwrap();
    assert_eq!(answer(&engine, request).0.text(), plain);
}
