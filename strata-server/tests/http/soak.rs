//! Runs of mixed requests, with pictures, schemas, large bodies and clients that stall or hang up.
//!
//! Each runs in a process of its own, since it sets the size of the global thread pool and measures all memory.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::json;
use strata_model::Pixels;
use strata_tests::seeing_mini_next;

use crate::guards::bad_requests;
use crate::harness::*;
use crate::limits::showing;

const CLIENTS: usize = 8;
const REQUEST_BYTES: usize = 96 << 20;
const CACHE_BYTES: usize = 16 << 20;
const STORE_BYTES: usize = 1 << 20;
const SEQUENCE_BYTES: usize = 32 << 20;
/// The fixed allowance for decoded pictures and for the tokenizer's recent texts.
const FIXED_BYTES: usize = (64 + 32) << 20;
/// Allowed from the end of the first fifth of a long run, by when the caches are full, to the end.
const MAX_GROWTH_BYTES: u64 = 32 << 20;

#[test]
fn short_on_a_pool_of_2() {
    in_own_process(2, || _ = soak(300));
}

#[test]
fn short_on_a_pool_of_16() {
    in_own_process(16, || _ = soak(300));
}

#[test]
#[ignore = "takes minutes"]
fn long_ends_with_the_same_memory() {
    in_own_process(16, || {
        let resident = soak(5000);
        assert!(resident[4] < resident[0] + MAX_GROWTH_BYTES);
    });
}

/// Runs the calling test again in a child with a pool of this size, where it does `work`.
fn in_own_process(pool: usize, work: impl FnOnce()) {
    let (thread, pool) = (std::thread::current(), pool.to_string());
    let test = thread.name().unwrap();
    if std::env::var("RAYON_NUM_THREADS").is_ok_and(|size| size == pool) && std::env::args().any(|word| word == test) {
        return work();
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args([test, "--exact", "--include-ignored", "--nocapture"]).env("RAYON_NUM_THREADS", pool);
    let output = child.output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!("{printed}");
    assert!(output.status.success() && printed.contains("1 passed"));
}

/// Returns the resident bytes after each fifth of the requests.
fn soak(requests: usize) -> [u64; 5] {
    let folder = tempfile::tempdir().unwrap();
    let server = try_serve(seeing_mini_next(folder.path()), |options, engine| {
        (options.request_bytes, options.store_bytes) = (REQUEST_BYTES, STORE_BYTES);
        options.client_timeout = Duration::from_secs(5);
        (engine.parallel, engine.cache_bytes, engine.max_picture_pixels) = (4, CACHE_BYTES, Pixels::LEAST);
        engine.runner.threads = 2;
        engine.runner.sequence_memory = Some(SEQUENCE_BYTES);
    });
    let server = Running::serve(server.unwrap());
    let probe =
        with(question("Tell me a story"), json!({"temperature": 1.5, "seed": 1, "max_tokens": 60, "logprobs": true}));
    let before = server.ask(CHAT, &probe)["choices"].take();
    // Written out once, so that the clients' own copies of large bodies do not count as the server's memory.
    let mut bad: Vec<_> = bad_requests().into_iter().map(|(path, body, _)| (path, body.to_string())).collect();
    bad.push((CHAT, json!({"user": " ".repeat(10 << 20)}).to_string()));
    let (sent, is_over, at_rest) = (AtomicUsize::new(0), AtomicBool::new(false), resident_bytes());
    let run_fifth = |fifths: usize| {
        let next = || {
            sent.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| (n < requests * fifths / 5).then_some(n + 1))
        };
        let client = || {
            std::iter::from_fn(|| next().ok())
                .filter_map(|number| send(&server, &bad, number as u64))
                .collect::<Vec<_>>()
        };
        let stalled = std::thread::scope(|scope| {
            [(); CLIENTS].map(|()| scope.spawn(client)).map(|client| client.join().unwrap())
        });
        // The stalled clients are still connected, so all of this is the server's own doing.
        for idle in ["vllm:num_requests_running", "vllm:num_requests_waiting", "strata:request_bytes"] {
            server.await_metric(idle, 0.0);
        }
        drop(stalled);
        resident_bytes()
    };
    let (resident, peak) = std::thread::scope(|scope| {
        let samples = std::iter::from_fn(|| {
            std::thread::sleep(Duration::from_millis(10));
            (!is_over.load(Ordering::Relaxed)).then(resident_bytes)
        });
        let peak = scope.spawn(|| samples.max().unwrap());
        let resident = scope.spawn(|| [1, 2, 3, 4, 5].map(run_fifth)).join();
        is_over.store(true, Ordering::Relaxed);
        (resident.unwrap(), peak.join().unwrap())
    });
    println!(
        "MiB at rest {}, at the peak {}, after each fifth {:?}",
        at_rest >> 20,
        peak >> 20,
        resident.map(|bytes| bytes >> 20)
    );
    assert_eq!(server.ask(CHAT, &probe)["choices"], before);
    assert_eq!(server.get("/health").status, 200);
    assert!(peak < at_rest + (REQUEST_BYTES + CACHE_BYTES + STORE_BYTES + SEQUENCE_BYTES + FIXED_BYTES) as u64);
    resident
}

/// Sends one request. A client that stalls leaves its connection open.
fn send(server: &Running, bad: &[(&str, String)], number: u64) -> Option<std::net::TcpStream> {
    let mut random = fastrand::Rng::with_seed(number);
    let mut path = random.choice([CHAT, COMPLETIONS, RESPONSES, MESSAGES]).unwrap();
    let text = format!("Repeat: {}", random.u32(..3000));
    let mut body = json!({
        "messages": [user(&text)], "input": text, "prompt": text, "max_tokens": random.usize(1..12),
        "reasoning_effort": random.choice(["none", "low"]), "temperature": random.f32(), "seed": number,
    });
    match random.u8(..10) {
        0 if path != COMPLETIONS => body["tools"] = json!([chat_tool("get_time")]),
        1 => body["response_format"] = json!({"type": "json_object"}),
        2 => {
            let properties = (0..random.usize(1..200)).map(|index| (format!("p{index}"), json!({"type": "integer"})));
            body["json_schema"] = json!({"type": "object", "properties": serde_json::Map::from_iter(properties)});
        }
        3 => {
            // An answer that ends by itself is read into the prefix cache, with its picture.
            let picture = showing(&photo(random.u32(..40), 800, 600));
            (path, body) = (CHAT, with(picture, json!({"guided_choice": ["Hello!"]})));
        }
        _ => {}
    }
    match random.u8(..12) {
        0 | 1 => {
            let (path, body) = if random.bool() { random.choice(bad).unwrap() } else { &bad[bad.len() - 1] };
            assert!([400, 429].contains(&server.send("POST", path, &[], body.as_bytes()).status));
        }
        2 => {
            let text = body.to_string();
            server.send("POST", path, &[], &text.as_bytes()[..random.usize(..text.len())]).json(400);
        }
        3 => {
            let whole = raw_post(path, &with(body, json!({"stream": true})).to_string(), 0);
            let sent = random.choice([0, 20, whole.len() - 1, whole.len()]).unwrap();
            return Some(server.connect(&whole[..sent]));
        }
        4 | 5 => {
            let lines = server.stream(path, &with(body, json!({"max_tokens": 2000, "ignore_eos": true}))).lines();
            lines.take(random.usize(..8)).for_each(drop);
        }
        6..9 => assert!(server.stream(path, &body).events().iter().all(|event| event["error"].is_null())),
        _ => assert!(server.ask(path, &body)["usage"].is_object()),
    }
    None
}

fn resident_bytes() -> u64 {
    let (pid, mut system) = (sysinfo::get_current_pid().unwrap(), sysinfo::System::new().unwrap());
    system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[pid]), false);
    system.process(pid).unwrap().memory()
}
