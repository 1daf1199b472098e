//! No client and no request can hold the server up, or take memory beyond its budgets.

use std::io::Read;
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};
use strata_model::Pixels;
use strata_tests::seeing_mini_next;

use crate::harness::*;

const HALF_A_HEADER: &str = "POST /v1/chat/completions HTTP/1.1\r\nHost: loc";
const HEALTH: &str = "GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n";

/// All that the server sends until it closes the connection.
fn rest(mut socket: TcpStream) -> String {
    let mut text = String::new();
    socket.read_to_string(&mut text).unwrap();
    text
}

pub fn showing(file: &[u8]) -> Value {
    let picture = json!({"type": "image_url", "image_url": {"url": data_url("image/png", file)}});
    let turns = [json!({"role": "user", "content": [picture]}), assistant("A picture."), user("Hello!")];
    json!({"messages": turns, "reasoning_effort": "none", "max_tokens": 20})
}

#[test]
fn many_users_photos_are_all_answered() {
    let folder = tempfile::tempdir().unwrap();
    let server = try_serve(seeing_mini_next(folder.path()), |_, engine| engine.max_picture_pixels = Pixels::LEAST);
    let server = &Running::serve(server.unwrap());
    std::thread::scope(|scope| {
        for number in 0..6 {
            scope.spawn(move || {
                let body = with(showing(&photo(number, 2000, 1500)), json!({"guided_choice": ["Hello!"]}));
                assert_eq!(server.ask(CHAT, &body)["choices"][0]["finish_reason"], "stop");
            });
        }
    });
}

#[test]
fn silent_clients_are_disconnected() {
    let server = Running::start(|options, _| options.client_timeout = Duration::from_millis(500));
    let [silent, half, idle, unfinished] =
        ["", HALF_A_HEADER, HEALTH, &raw_post(CHAT, "{", 100)].map(|bytes| server.connect(bytes));
    assert_eq!([rest(silent), rest(half)], ["", ""]);
    assert!(rest(idle).starts_with("HTTP/1.1 200"));
    assert!(rest(unfinished).starts_with("HTTP/1.1 408"));
}

#[test]
fn a_client_that_never_reads_loses_its_place() {
    let server = Running::start(|options, engine| {
        options.client_timeout = Duration::from_millis(500);
        options.idle_unload = Some(Duration::from_millis(1));
        (engine.parallel, engine.max_queue) = (1, 0);
    });
    // Each chunk repeats the name, so a few hundred fill the system's buffers.
    let settings = json!({"model": "m".repeat(100_000), "stream": true, "ignore_eos": true});
    let mut socket = server.connect(&raw_post(CHAT, &with(question("Tell me a story"), settings).to_string(), 0));
    socket.read_exact(&mut [0; 12]).unwrap();
    server.await_metric("strata:model_loaded", 0.0);
    assert_eq!(server.metric("strata:request_bytes"), 0.0);
    server.ask(CHAT, &question("Hello!"));
}

#[test]
fn a_shutdown_waits_for_no_connection_without_a_request() {
    let mut server = Running::start(|options, _| options.client_timeout = Duration::from_secs(3600));
    let sockets = ["", HALF_A_HEADER, HEALTH, &format!("{HEALTH}{HALF_A_HEADER}")].map(|bytes| server.connect(bytes));
    sockets[2..].iter().for_each(|mut socket| socket.read_exact(&mut [0; 12]).unwrap());
    server.begin_shutdown();
    sockets.map(rest).iter().for_each(|text| assert!(text.is_empty() || text.contains("ok")));
    server.join().unwrap();
}

#[test]
fn health_fails_while_work_stands_still() {
    // With no patience at all, every step of a running request counts as too slow.
    let server = Running::start(|options, _| options.stall_timeout = Duration::ZERO);
    assert_eq!(server.get("/health").status, 200);
    let stream = server.stream(CHAT, &with(question("Tell me a story"), json!({"ignore_eos": true})));
    server.await_metric("vllm:num_requests_running", 1.0);
    assert!(server.get("/health").json(503)["error"]["message"].as_str().unwrap().contains("not advanced"));
    drop(stream);
    assert!((0..6000).any(|_| {
        std::thread::sleep(Duration::from_millis(20));
        server.get("/health").status == 200
    }));
}

#[test]
fn bodies_count_toward_one_budget_from_their_first_byte() {
    let server = Running::start(|options, _| options.request_bytes = 96 << 20);
    let padded = |bytes: usize| with(question("Hello!"), json!({"user": " ".repeat(bytes)}));
    let upload = server.connect(&raw_post(CHAT, &" ".repeat(12 << 20), 1));
    server.await_metric("strata:request_bytes", f64::from(48 << 20));
    assert_eq!([4 << 20, 100].map(|bytes| server.post(CHAT, &padded(bytes)).status), [429, 200]);
    drop(upload);
    server.await_metric("strata:request_bytes", 0.0);
    assert_eq!([4 << 20, 17 << 20].map(|bytes| server.post(CHAT, &padded(bytes)).status), [200, 413]);

    // Small values take far more memory than their text.
    assert_eq!(server.post(CHAT, &with(question("Hello!"), json!({"user": vec![0; 300_000]}))).status, 413);
    let variables = json!({"chat_template_kwargs": {"notes": "a".repeat(2 << 20)}});
    assert!(server.refusal(CHAT, &with(question("Hello!"), variables)).contains("chat_template_kwargs"));
    let page = server.get("/metrics").text();
    let errors = |status| page.lines().find(|line| line.contains("request_errors") && line.contains(status)).unwrap();
    assert!(errors("\"413\"").ends_with(" 2") && errors("\"429\"").ends_with(" 1"), "{page}");
}

#[test]
fn a_compiled_schema_counts_too() {
    let server = Running::start(|options, _| options.request_bytes = 16 << 20);
    let properties = serde_json::Map::from_iter((0..1000).map(|index| (format!("p{index}"), json!({}))));
    let status = |field: &str| {
        server.post(CHAT, &with(question("Hello!"), json!({field: {"properties": properties}, "max_tokens": 1}))).status
    };
    assert_eq!(["metadata", "json_schema"].map(status), [200, 413]);
}

#[test]
fn a_response_counts_until_it_has_been_read() {
    let server = Running::start(|options, _| options.client_timeout = Duration::from_secs(3600));
    let body = with(question("Hello!"), json!({"model": "m".repeat(30 << 20), "max_tokens": 1}));
    let socket = server.connect(&raw_post(CHAT, &body.to_string(), 0));
    assert!((0..6000).any(|_| {
        std::thread::sleep(Duration::from_millis(20));
        let is_answered = server.metric("vllm:time_to_first_token_seconds_count") == 1.0;
        is_answered && (30.0..31.0).contains(&(server.metric("strata:request_bytes") / f64::from(1 << 20)))
    }));
    drop(socket);
    server.await_metric("strata:request_bytes", 0.0);
}

#[test]
fn checkpoints_on_the_cpu_are_within_the_caches_budget() {
    let server = Running::start(|_, engine| engine.cache_bytes = 4 << 20);
    for number in 0..20 {
        server.ask(CHAT, &with(question(&format!("{number} {}", filler(3))), json!({"max_tokens": 1})));
    }
    server.await_metric("vllm:kv_cache_usage_perc", 0.0);
    assert!((1.0..20.0).contains(&server.metric("strata:checkpoints")));
    assert!(server.metric("strata:parked_bytes") <= f64::from(4 << 20));
}

#[test]
fn localhost_is_served_at_both_its_addresses() {
    let (_, port) = SHARED.address.split_once(':').unwrap();
    // On a machine without IPv6, no client resolves the name that way.
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    assert_eq!(TcpStream::connect(format!("[::1]:{port}")).is_ok(), has_ipv6);
    assert!(rest(SHARED.connect("GET /health HTTP/1.0\r\n\r\n")).contains("200 OK"));
}
