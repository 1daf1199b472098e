//! A request gives the same tokens and log probabilities with and without drafts, companions and the cache.

use strata_runtime::{Event, Generation, TokenLogprobs, ToolChoice};
use strata_tests::{Case, Cases};

use super::*;

fn plain(device: DeviceChoice) -> Engine {
    load(&EngineOptions { spec: 1, parallel: 1, cache_bytes: 0, ..options(device) })
}

fn record(reply: Generation) -> (Vec<TokenLogprobs>, Finish) {
    let mut tokens = Vec::new();
    for event in reply {
        match event.unwrap() {
            Event::Logprobs(logprobs) => tokens.push(logprobs),
            Event::Finished(finish) => return (tokens, finish),
            _ => {}
        }
    }
    panic!("the events ended without a finish");
}

pub(super) fn run(engine: &Engine, request: &Request) -> (Vec<TokenLogprobs>, Finish) {
    record(engine.submit(request.clone()).unwrap())
}

/// Greedy requests, and seeded ones that are hot enough to leave what the model has learnt by heart.
fn mixed_requests() -> Vec<Request> {
    let questions = ["Tell me a story", "Count from 1 to 20", "Roll a die.", "Repeat: qzv 81 Kolm;x wub 7c3f tarnex"];
    let mut requests = Vec::new();
    for (seed, question) in (0..).zip(questions) {
        let request = Request { logprobs: Some(3), max_tokens: Some(80), ..greedy(chat(question, seed % 2 == 1)) };
        let sampling = SamplingOptions {
            temperature: Some(2.0),
            top_p: Some(1.0),
            frequency_penalty: Some(0.3),
            seed: Some(seed),
            ..SamplingOptions::default()
        };
        requests.extend([Request { sampling, ..request.clone() }, request]);
    }
    let json_schema = Some(json!({ "type": "array", "items": { "type": "integer" }, "maxItems": 9 }));
    requests.push(Request { json_schema, thinking_budget: Some(5), ..requests[2].clone() });
    let input = Chat { tools: vec![weather()], ..chat("What is the weather in Paris for 3 days?", false) }.into();
    let call = Request { input, ..requests[0].clone() };
    requests.extend([Request { tool_choice: ToolChoice::Required, ..call.clone() }, call]);
    requests
}

fn drafts_and_batches_change_nothing(device: DeviceChoice) {
    let (requests, reference) = (mixed_requests(), plain(device));
    let expected: Vec<_> = requests.iter().map(|request| run(&reference, request).0).collect();
    assert_eq!(reference.stats().drafts_offered, 0);
    assert_ne!(expected[0], expected[1]);

    let engine = load(&options(device));
    for (request, expected) in requests.iter().zip(&expected) {
        assert_eq!(&run(&engine, request).0, expected, "alone: {request:?}");
    }
    let stats = engine.stats();
    assert!(0 < stats.drafts_accepted && stats.drafts_accepted < stats.drafts_offered, "{stats:?}");

    let replies: Vec<_> = requests.iter().map(|request| engine.submit(request.clone()).unwrap()).collect();
    for ((reply, request), expected) in replies.into_iter().zip(&requests).zip(&expected) {
        assert_eq!(&record(reply).0, expected, "in a batch: {request:?}");
    }
}

fn the_cache_changes_nothing(device: DeviceChoice) {
    let (engine, reference) = (load(&options(device)), plain(device));
    let mut chat = Chat { tools: vec![weather()], ..chat("What is the weather in Paris for 3 days?", true) };
    let mut known = 0;
    for next in [Message::new(Role::Tool, "sunny"), Message::new(Role::User, "Hello!"), Message::new(Role::User, "Hi")]
    {
        let request = Request { logprobs: Some(3), ..greedy(chat.clone()) };
        let (tokens, finish) = run(&engine, &request);
        assert_eq!(tokens, run(&reference, &request).0);
        assert!(finish.usage.cached_tokens >= known, "{finish:?}");

        let (message, again) = answer(&engine, request);
        known = again.usage.prompt_tokens - 1;
        assert_eq!(again.usage.cached_tokens, known);
        chat.messages.extend([message, next]);
    }
}

/// Memory holds one sequence of the whole context and no more, so these requests must take turns.
fn parking_changes_nothing(device: DeviceChoice) {
    let mut options = options(device);
    options.runner.max_context = Some(1024);
    let mut runner = strata_runtime::Runner::load(&model(), &options.runner, &|_, _| {}).unwrap();
    let mut sequences = [(); 2].map(|()| runner.open().unwrap().unwrap());
    assert!(runner.reserve(&mut sequences[0], 512).unwrap() && runner.reserve(&mut sequences[1], 256).unwrap());
    options.runner.sequence_memory = Some(runner.info().pool_bytes - runner.available_bytes());

    let (engine, reference) = (load(&options), plain(device));
    let requests = ["Tell me a story", "Count from 1 to 60"].map(|question| {
        let mut chat = chat(question, false);
        chat.messages.insert(0, Message::new(Role::System, "You are a helpful assistant. ".repeat(25)));
        Request { logprobs: Some(1), ..greedy(chat) }
    });
    let replies = requests.clone().map(|request| engine.submit(request).unwrap());
    for (reply, request) in replies.into_iter().zip(&requests) {
        assert_eq!(record(reply).0, run(&reference, request).0);
    }
    assert!(engine.stats().preemptions > 0);
}

fn the_reference_cases_come_out(device: DeviceChoice) {
    let engine = load(&options(device));
    let Cases { cases, .. } = Cases::read();
    let request =
        |case: &Case| Request { sampling: SamplingOptions::greedy(), ..Request::new(case.prompt_ids.clone()) };
    let replies: Vec<_> = cases.iter().map(|case| engine.submit(request(case)).unwrap()).collect();
    for (case, mut reply) in cases.iter().zip(replies) {
        reply.wait().unwrap();
        assert_eq!(reply.tokens(), case.greedy_ids, "{}", case.name);
        assert_eq!(reply.message().text(), case.greedy_text);
    }
}

/// The requests' prompts share chunks, and their windows are wide enough to be halved, with masks in either half.
fn a_split_changes_nothing(device: DeviceChoice) {
    let options = |device| {
        let EngineOptions { runner, .. } = options(device);
        let runner = RunnerOptions { max_chunk: Some(24), multiprocessors: None, ..runner };
        EngineOptions { runner, ..EngineOptions::default() }
    };
    let [alone, split] = [device, strata_tests::split_of!(device, 3)].map(|device| {
        let engine = load(&options(device));
        let replies: Vec<_> = mixed_requests().into_iter().map(|request| engine.submit(request).unwrap()).collect();
        replies.into_iter().map(|reply| record(reply).0).collect::<Vec<_>>()
    });
    assert_eq!(split, alone);
}

on_each_device!(
    a_split_changes_nothing,
    drafts_and_batches_change_nothing,
    the_cache_changes_nothing,
    parking_changes_nothing,
    the_reference_cases_come_out
);
