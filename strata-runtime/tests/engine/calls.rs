//! Calls that the model opens by itself, and the ends of its turns. A logit bias stands in for a wayward model.

use strata_model::ChatTemplate;
use strata_model::grammar::CallFormat;
use strata_runtime::{FinishReason, ToolChoice};

use super::*;

const QUESTION: &str = "What is the weather in Paris for 3 days?";

fn biased(engine: &Engine, request: Request, bias: &[(&str, f32)]) -> Request {
    let logit_bias = bias.iter().map(|&(text, bias)| (engine.tokenizer().encode(text)[0], bias)).collect();
    Request { sampling: SamplingOptions { logit_bias, ..request.sampling }, ..request }
}

#[test]
fn a_call_of_the_models_own_accord_has_a_declared_name_and_keys() {
    let engine = engine();
    let call = |tool, bias: &[_]| {
        let request =
            Request { parallel_tool_calls: false, ..greedy(Chat { tools: vec![tool], ..chat(QUESTION, false) }) };
        let (mut message, finish) = answer(&engine, biased(&engine, request, bias));
        assert_eq!(finish.reason, FinishReason::ToolCalls, "{message:?}");
        message.calls.remove(0)
    };
    assert_eq!(call(tool("zq", "", Value::Null), &[("<tool_call>", 100.0)]).name, "zq");
    let renamed = serde_json::from_str(&weather().parameters.to_string().replace("days", "nights")).unwrap();
    let arguments = call(Tool { parameters: renamed, ..weather() }, &[]).arguments;
    assert_eq!(Vec::from_iter(arguments.keys()), ["city", "nights"]);
}

#[test]
fn a_strict_tool_holds_the_values_too() {
    let (engine, mut weather) = (engine(), weather());
    weather.parameters["properties"]["days"]["minimum"] = 5.into();
    let request = greedy(Chat { tools: vec![weather], ..chat(QUESTION, false) });
    let days = |strict_tools| {
        let (message, finish) = answer(&engine, Request { strict_tools, ..request.clone() });
        assert!(finish.usage.drafts_accepted > 0);
        message.calls[0].arguments["days"].as_u64().unwrap()
    };
    assert_eq!(days(Vec::new()), 3);
    assert!(days(vec!["get_weather".into()]) >= 5);
}

#[test]
fn a_turn_that_would_end_in_its_reasoning_closes_that_and_answers() {
    let engine = engine();
    for tools in [Vec::new(), vec![weather()]] {
        let request = greedy(Chat { tools, ..chat("What is the capital of France?", true) });
        let mut reply =
            engine.submit(biased(&engine, request, &[("<|im_end|>", 100.0), ("<tool_call>", -100.0)])).unwrap();
        assert_eq!(reply.wait().unwrap().reason, FinishReason::Stop);
        assert_eq!(reply.tokens()[0], engine.tokenizer().added_token("</think>").unwrap());
        assert!(!reply.message().text().trim().is_empty());
    }
}

#[test]
fn a_model_without_the_format_refuses_tools_with_the_reason() {
    let tokenizer = model().tokenizer().unwrap();
    let reason = |source| CallFormat::of(&ChatTemplate::new(source).unwrap(), &tokenizer).unwrap_err().to_string();
    assert!(reason("{{ messages[0].content }}").contains("no place for them"));
    assert!(reason("{{ [tools, messages] | tojson }} Write <tool_call>{...}</tool_call>").contains("<function=NAME>"));
}

#[test]
fn a_huge_schema_fails_only_a_request_that_wants_it_enforced() {
    let engine = engine();
    let wide = json!({ "properties": { "k": { "enum": vec![0; 5100] } } });
    let request = greedy(Chat { tools: vec![tool("wide", "", wide)], ..chat("Hello!", false) });
    let request = Request { max_tokens: Some(1), ..request };
    assert!(engine.submit(request.clone()).is_ok());
    assert!(
        engine
            .submit(Request { tool_choice: ToolChoice::Required, ..request })
            .is_err_and(|error| error.is_bad_request())
    );
}
