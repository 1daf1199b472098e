//! Events, limits and errors of single requests.

use strata_model::{Delta, Draft, Part};
use strata_runtime::{Error, Event, FinishReason, Input, Progress, ToolChoice};

use super::*;

#[test]
fn events_give_progress_then_reasoning_then_text_then_the_finish() {
    let engine = engine();
    let reply = engine.submit(greedy(chat("What is the capital of France?", true))).unwrap();
    let events: Vec<_> = reply.map(Result::unwrap).collect();
    let progress = |read| Event::Reading(Progress { cached: 0, read, total: 17 });
    assert_eq!(events[..2], [progress(0), progress(17)]);
    let (mut reasoning, mut text) = (String::new(), String::new());
    for event in &events[2..events.len() - 1] {
        match event {
            Event::Delta(Delta::Reasoning(more)) if text.is_empty() => reasoning += more,
            Event::Delta(Delta::Text(more)) => text += more,
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(reasoning, "The user asks about France. I know its capital.");
    assert_eq!(text, "The capital of France is Paris.");
    let Some(Event::Finished(Finish { reason: FinishReason::Stop, usage, .. })) = events.last() else { panic!() };
    assert_eq!((usage.prompt_tokens, usage.output_tokens, usage.reasoning_tokens), (17, 21, 12));
}

#[test]
fn a_stop_string_ends_the_answer_but_not_the_reasoning() {
    let request = Request { stop: vec!["France".into()], ..greedy(chat("What is the capital of France?", true)) };
    let (message, finish) = answer(&engine(), request);
    assert_eq!(
        (message.text().as_str(), finish.reason),
        ("The capital of ", FinishReason::StopString("France".into()))
    );
    assert!(message.reasoning.contains("France"));
    assert_eq!(finish.usage.output_tokens, 17);
}

#[test]
fn stop_tokens_and_stop_strings_wait_for_min_tokens() {
    let engine = engine();
    let request = greedy(chat("What is the capital of France?", false));
    let france = Request { stop_tokens: engine.tokenizer().encode(" France"), ..request.clone() };
    let (message, finish) = answer(&engine, france.clone());
    assert_eq!((message.text().as_str(), finish.reason), ("The capital of", FinishReason::Stop));
    assert!(answer(&engine, Request { min_tokens: 30, ..france }).1.usage.output_tokens > 30);

    let stop = vec!["capital".into(), "Paris".into()];
    assert_eq!(answer(&engine, Request { stop, min_tokens: 4, ..request }).0.text(), "The capital of France is ");
}

#[test]
fn a_request_can_keep_out_of_the_prefix_cache() {
    let engine = engine();
    let cached = |prefix_cache| {
        let request = Request { prefix_cache, max_tokens: Some(1), ..greedy(chat("Tell me a story", false)) };
        answer(&engine, request).1.usage.cached_tokens > 0
    };
    assert_eq!([false, true, true, false].map(cached), [false, false, true, false]);
}

#[test]
fn calls_are_typed_and_one_cut_off_is_no_call() {
    let engine = engine();
    let request = greedy(Chat { tools: vec![weather()], ..chat("What is the weather in Paris for 3 days?", false) });
    let (message, finish) = answer(&engine, request.clone());
    assert_eq!(finish.reason, FinishReason::ToolCalls);
    assert_eq!(Value::Object(message.calls[0].arguments.clone()), json!({ "city": "Paris", "days": 3 }));

    let (message, finish) = answer(&engine, Request { max_tokens: Some(20), ..request });
    assert_eq!((message.calls.len(), finish.reason, finish.usage.output_tokens), (0, FinishReason::Length, 20));
}

#[test]
fn an_allowance_beyond_the_context_is_trimmed() {
    let mut options = options(DeviceChoice::Cpu);
    options.runner.max_context = Some(50);
    let (_, Finish { reason, usage, .. }) = answer(&load(&options), greedy(chat("Tell me a story", false)));
    assert_eq!((reason, usage.prompt_tokens + usage.output_tokens), (FinishReason::Length, 50));
}

#[test]
fn raw_text_is_continued_and_can_run_past_its_end() {
    let engine = engine();
    let request = Request { input: Input::Text("Once upon a time".into()), ..greedy(Chat::default()) };
    let (message, finish) = answer(&engine, request.clone());
    assert!(message.text().starts_with(", a small fox named Pip") && finish.reason == FinishReason::Stop);
    assert_eq!(answer(&engine, Request { ignore_eos: true, ..request }).1.usage.output_tokens, 300);
}

#[test]
fn seeds_decide_what_is_sampled_and_bias_overrules_them() {
    let engine = engine();
    let roll = |seed, logit_bias| {
        let sampling = SamplingOptions { seed: Some(seed), logit_bias, ..SamplingOptions::default() };
        answer(&engine, Request { sampling, max_tokens: Some(12), ..greedy(chat("Roll a die.", false)) }).0.text()
    };
    let rolls: Vec<_> = (0..8).map(|seed| roll(seed, Vec::new())).collect();
    assert!(rolls.iter().any(|other| *other != rolls[0]), "{rolls:?}");
    assert_eq!(roll(3, Vec::new()), rolls[3]);
    assert_eq!(roll(3, vec![(engine.tokenizer().encode("x")[0], 100.0)]), "x".repeat(12));
}

#[test]
fn copied_text_is_drafted_without_a_draft_layer() {
    let model = Model::open_with(fixture(MINI_NEXT), Draft::None).unwrap();
    let engine = Engine::load(&model, &options(DeviceChoice::Cpu), &|_, _| {}).unwrap();
    let text = "qzv 81 Kolm;x wub 7c3f tarnex #Jy 052 plo";
    let (message, finish) = answer(&engine, greedy(chat(&format!("Repeat: {text}"), false)));
    assert_eq!(message.text(), text);
    assert!(finish.usage.drafts_accepted > 0, "{finish:?}");
}

#[test]
fn a_full_queue_refuses_until_a_request_is_dropped() {
    let engine = load(&EngineOptions { parallel: 1, max_queue: 1, ..options(DeviceChoice::Cpu) });
    let endless = Request { ignore_eos: true, max_tokens: None, ..greedy(chat("Hello!", false)) };
    let replies = [(); 2].map(|()| engine.submit(endless.clone()).unwrap());
    assert!(matches!(engine.submit(endless), Err(Error::QueueFull { limit: 1 })));
    drop(replies);
    assert_eq!(answer(&engine, greedy(chat("Hello!", false))).0.text(), "Hello! How can I help you today?");
}

#[test]
fn dropping_the_engine_fails_what_is_left() {
    let request = Request { ignore_eos: true, max_tokens: None, ..greedy(chat("Hello!", false)) };
    let mut reply = engine().submit(request).unwrap();
    assert!(matches!(reply.wait(), Err(Error::Stopped(_))));
    assert!(reply.next().is_none());
}

#[test]
fn bad_requests_fail_when_they_are_submitted() {
    let engine = engine();
    let hello = || greedy(chat("Hello!", false));
    let sampled = |sampling| Request { sampling, ..hello() };
    let picture = Message::with_parts(Role::User, vec![Part::Picture([0].into())]);
    let cases = [
        (Request::new(vec![1; 16_384]), "has 16384 tokens"),
        (Request::new(vec![1, 3072]), "3072 is out of range"),
        (Request::new(Vec::new()), "empty"),
        (Request { max_tokens: Some(0), ..hello() }, "at least 1"),
        (Request { logprobs: Some(21), ..hello() }, "at most 20"),
        (Request { stop: vec!["a".into(); 65], ..hello() }, "stop strings"),
        (Request { stop_tokens: vec![9999], ..hello() }, "9999 is out of range"),
        (Request { min_tokens: 301, ..hello() }, "min_tokens"),
        (Request { regex: Some("(?=a)".into()), ..hello() }, "lookaround"),
        (Request { regex: Some("a".into()), choices: vec!["a".into()], ..hello() }, "only one"),
        (Request { tool_choice: ToolChoice::Required, ..hello() }, "tool_choice"),
        (Request { json_schema: Some(json!({ "type": "nonsense" })), ..hello() }, "schema"),
        (Request { json_schema: Some(json!({ "$ref": "#" })), ..hello() }, "schema"),
        (Request { json_schema: Some(json!(7)), ..hello() }, "schema"),
        (sampled(SamplingOptions { temperature: Some(f32::NAN), ..Default::default() }), "temperature"),
        (sampled(SamplingOptions { top_p: Some(1.5), ..Default::default() }), "top_p"),
        (sampled(SamplingOptions { logit_bias: vec![(9999, 1.0)], ..Default::default() }), "9999 is out of range"),
        (Request::new(Chat { messages: vec![picture], ..Chat::default() }), "picture"),
    ];
    for (request, expected) in cases {
        let Err(error) = engine.submit(request) else { panic!("no error about {expected}") };
        assert!(error.is_bad_request() && error.to_string().contains(expected), "{error}");
    }
    assert_eq!(answer(&engine, hello()).1.reason, FinishReason::Stop);
}
