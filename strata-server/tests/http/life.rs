//! Waiting, hanging up, batching, idling, shutting down and failing.

use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::*;

const RUNNING: &str = "vllm:num_requests_running";
const WAITING: &str = "vllm:num_requests_waiting";

/// A reply that outlasts any test, unless its client hangs up.
fn endless() -> Value {
    with(question("Tell me a story"), json!({"ignore_eos": true}))
}

fn one_at_a_time() -> Running {
    Running::start(|options, engine| {
        options.heartbeat = Duration::from_millis(20);
        (engine.parallel, engine.max_queue) = (1, 4);
        engine.runner.max_context = Some(16_384);
    })
}

#[test]
fn queued_requests_get_heartbeats_until_the_queue_is_full() {
    let server = one_at_a_time();
    let first = server.stream(CHAT, &endless());
    server.await_metric(RUNNING, 1.0);
    let hello = with(question("Hello!"), json!({"input": "Hello!"}));
    let beats = [(CHAT, ": heartbeat"), (MESSAGES, "event: ping"), (RESPONSES, "event: response.in_progress")];
    let waiting = beats.map(|(path, beat)| {
        let mut lines = server.stream(path, &hello).lines();
        assert_eq!(lines.by_ref().filter(|line| line == beat).take(3).count(), 3);
        lines
    });
    let unstreamed = server.post(CHAT, &hello);
    let refused = server.post(CHAT, &hello);
    assert_eq!(refused.headers["retry-after"], "1");
    assert_eq!(refused.json(429)["error"]["code"], "rate_limit_exceeded");

    drop(waiting);
    server.await_metric(WAITING, 1.0);
    assert_eq!(server.metric(RUNNING), 1.0);
    drop(first);
    assert_eq!(unstreamed.json(200)["choices"][0]["message"]["content"], "Hello! How can I help you today?");
    assert!(server.metric("vllm:generation_tokens_total") < 16_000.0);
}

#[test]
fn no_chunk_comes_before_the_first_token() {
    let server = one_at_a_time();
    let first = server.stream(CHAT, &endless());
    server.await_metric(RUNNING, 1.0);
    let mut lines = server.stream(CHAT, &question("Hello!")).lines().filter(|line| !line.is_empty());
    assert_eq!(lines.by_ref().take(3).collect::<Vec<_>>(), [": heartbeat"; 3]);
    drop(first);
    assert!(lines.find(|line| line.starts_with("data:")).unwrap().contains(r#""role":"assistant""#));
}

#[test]
fn a_retry_reuses_what_was_read_before_the_hang_up() {
    let server = one_at_a_time();
    let body = with(endless(), json!({"messages": [user(&filler(60))]}));
    assert!(server.stream(CHAT, &body).lines().any(|line| line.contains("content") && !line.contains("role")));
    server.await_metric(RUNNING, 0.0);
    let timings = &server.ask(CHAT, &with(body, json!({"max_tokens": 1})))["timings"];
    assert!(timings["cache_n"].as_u64() > Some(500) && timings["prompt_n"].as_u64() < Some(10), "{timings}");
}

#[test]
fn a_hang_up_in_the_middle_of_a_prompt_keeps_the_chunks_that_were_read() {
    let server = Running::start(|_, engine| (engine.runner.max_chunk, engine.runner.max_context) = (Some(16), None));
    let body = with(question(&filler(1000)), json!({"max_tokens": 1}));
    let stream = server.stream(CHAT, &body);
    server.await_metric(RUNNING, 1.0);
    drop(stream);
    server.await_metric(RUNNING, 0.0);
    assert_eq!(server.metric("vllm:generation_tokens_total"), 0.0);
    let timings = &server.ask(CHAT, &body)["timings"];
    assert!(timings["cache_n"].as_u64() > Some(0) && timings["prompt_n"].as_u64() > Some(1), "{timings}");
}

#[test]
fn an_answer_is_the_same_alone_in_a_batch_and_from_the_cache() {
    let server = Running::start(|_, _| ());
    let story = |seed: u64| {
        let settings = json!({"temperature": 1.5, "seed": seed, "max_tokens": 40, "logprobs": true});
        server.ask(CHAT, &with(question("Tell me a story"), settings))["choices"].take()
    };
    let alone = [story(0), story(1)];
    std::thread::scope(|scope| {
        let batch: Vec<_> = (0..6).map(|index| scope.spawn(move || story(index % 2))).collect();
        for (answer, expected) in batch.into_iter().zip(alone.iter().cycle()) {
            assert_eq!(&answer.join().unwrap(), expected);
        }
    });
}

#[test]
fn an_idle_engine_is_unloaded_and_comes_back() {
    let server = Running::start(|options, _| options.idle_unload = Some(Duration::from_millis(1)));
    for _ in 0..2 {
        server.await_metric("strata:model_loaded", 0.0);
        assert_eq!(server.get("/health").json(200)["loaded"], false);
        let answer = server.ask(CHAT, &question("Count from 1 to 60"));
        assert!(answer["choices"][0]["message"]["content"].as_str().unwrap().contains("59, 60"));
    }
}

#[test]
fn a_shutdown_lets_running_answers_end() {
    let mut server = Running::start(|_, _| ());
    let stream = server.stream(CHAT, &question("Count from 1 to 60"));
    server.begin_shutdown();
    assert!(joined(&stream.events(), "/choices/0/delta/content").contains("59, 60"));
    server.join().unwrap();
}
