//! A long run of mixed requests.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use crate::guards::bad_requests;
use crate::harness::*;

const REQUESTS: usize = 5000;
const CLIENTS: usize = 8;
/// Allowed from the end of the first fifth, by when the caches are full, to the end.
const MAX_GROWTH_KIB: u64 = 32 << 10;

#[test]
#[ignore = "takes minutes, and measures the whole process: run it alone"]
fn soak_ends_with_the_same_answer_and_the_same_memory() {
    let server = Running::start(|_, engine| (engine.parallel, engine.cache_bytes) = (4, 32 << 20));
    let probe =
        with(question("Tell me a story"), json!({"temperature": 1.5, "seed": 1, "max_tokens": 60, "logprobs": true}));
    let before = server.ask(CHAT, &probe)["choices"].take();
    // Written out once, so that the clients' own copies of large bodies do not count as the server's growth.
    let bad: Vec<_> = bad_requests().into_iter().map(|(path, body, _)| (path, body.to_string())).collect();
    let sent = AtomicUsize::new(0);
    let resident = [1, 2, 3, 4, 5].map(|fifths| {
        let next = || {
            sent.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| (n < REQUESTS * fifths / 5).then_some(n + 1))
        };
        std::thread::scope(|scope| {
            for _ in 0..CLIENTS {
                scope
                    .spawn(|| std::iter::from_fn(|| next().ok()).for_each(|number| send(&server, &bad, number as u64)));
            }
        });
        server.await_metric("vllm:num_requests_running", 0.0);
        server.await_metric("vllm:num_requests_waiting", 0.0);
        resident_kib()
    });
    println!("resident KiB after each {} requests: {resident:?}", REQUESTS / 5);
    assert_eq!(server.ask(CHAT, &probe)["choices"], before);
    assert!(resident[4] < resident[0] + MAX_GROWTH_KIB);
}

fn send(server: &Running, bad: &[(&str, String)], number: u64) {
    let mut random = fastrand::Rng::with_seed(number);
    let path = random.choice([CHAT, COMPLETIONS, RESPONSES, MESSAGES]).unwrap();
    let text = format!("Repeat: {}", random.u32(..3000));
    let mut body = json!({
        "messages": [user(&text)], "input": text, "prompt": text, "max_tokens": random.usize(1..12),
        "reasoning_effort": random.choice(["none", "low"]), "temperature": random.f32(), "seed": number,
    });
    match random.u8(..10) {
        0 => body["tools"] = json!([chat_tool("get_time")]),
        1 => body["response_format"] = json!({"type": "json_object"}),
        _ => {}
    }
    match random.u8(..10) {
        0 => {
            let (path, body) = random.choice(bad).unwrap();
            server.send("POST", path, &[], body.as_bytes()).json(400);
        }
        1 => {
            let text = body.to_string();
            server.send("POST", path, &[], &text.as_bytes()[..random.usize(..text.len())]).json(400);
        }
        2 | 3 => {
            let lines = server.stream(path, &with(body, json!({"max_tokens": 2000, "ignore_eos": true}))).lines();
            lines.take(random.usize(..8)).for_each(drop);
        }
        4..7 => assert!(server.stream(path, &body).events().iter().all(|event| event["error"].is_null())),
        _ => assert!(server.ask(path, &body)["usage"].is_object()),
    }
}

fn resident_kib() -> u64 {
    let (pid, mut system) = (sysinfo::get_current_pid().unwrap(), sysinfo::System::new().unwrap());
    system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[pid]), false);
    system.process(pid).unwrap().memory() >> 10
}
