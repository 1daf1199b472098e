//! Who is let in, and what bad requests get.

use serde_json::{Value, json};
use strata_server::ServerError;

use crate::harness::*;

#[test]
fn web_pages_are_kept_out() {
    let status = |headers: &[(&str, &str)]| SHARED.send("POST", "/tokenize", headers, br#"{"content": "a"}"#).status;
    for host in ["page.example", "localhost.page.example:8080", "127.0.0.1.page.example"] {
        assert_eq!(status(&[("host", host)]), 403, "{host}");
    }
    for origin in ["https://page.example", "null", "http://127.0.0.1:1"] {
        assert_eq!(status(&[("origin", origin)]), 403, "{origin}");
    }
    for host in ["localhost:8080", "localhost.:8080", "host.docker.internal", "[::1]:8080", &SHARED.address] {
        assert_eq!(status(&[("host", host), ("origin", &format!("http://{host}"))]), 200, "{host}");
    }
}

#[test]
fn flags_admit_a_name_and_an_origin_and_a_key_guards_the_rest() {
    let server = Running::start(|options, _| {
        options.api_key = Some("sesame".into());
        options.allowed_hosts = vec!["box.example".into()];
        options.cors_origins = vec!["https://page.example".into()];
    });
    let status = |headers: &[(&str, &str)]| server.send("GET", "/v1/models", headers, &[]).status;
    assert_eq!(status(&[("authorization", "Bearer sesame"), ("host", "box.example:8080")]), 200);
    assert_eq!(status(&[("x-api-key", "sesame")]), 200);
    assert_eq!([status(&[]), status(&[("x-api-key", "sesam")]), status(&[("authorization", "sesame")])], [401; 3]);
    assert_eq!([server.get("/health").status, server.get("/metrics").status], [200, 401]);
    assert_eq!(server.post(CHAT, &json!({})).json(401)["error"]["code"], "invalid_api_key");
    assert_eq!(server.post(MESSAGES, &json!({})).json(401)["error"]["type"], "authentication_error");

    let preflight =
        |origin| server.send("OPTIONS", CHAT, &[("origin", origin), ("access-control-request-method", "POST")], &[]);
    assert_eq!(preflight("https://page.example").headers["access-control-allow-origin"], "https://page.example");
    assert_eq!(preflight("https://other.example").status, 403);
}

#[test]
fn an_unsafe_or_impossible_start_is_refused() {
    assert!(matches!(try_start(MINI_NEXT, |options, _| options.host = "0.0.0.0".into()), Err(ServerError::Exposed(_))));
    assert!(matches!(try_start(MINI_NEXT, |options, _| options.api_key = Some("".into())), Err(ServerError::BadKey)));
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    assert!(matches!(try_start(MINI_NEXT, |options, _| options.port = port), Err(ServerError::Listen { .. })));
}

/// Bodies that must get a 400, each with a part of its message.
pub fn bad_requests() -> Vec<(&'static str, Value, &'static str)> {
    let chat = |more, hint| (CHAT, with(question("Hello!"), more), hint);
    let schema = |schema| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    vec![
        chat(json!({"messages": []}), "`messages`"),
        chat(json!({"messages": [{"role": "narrator", "content": "a"}]}), "`messages[0].role`"),
        chat(json!({"messages": [{"role": "user", "content": 7}]}), "`messages[0].content`"),
        chat(json!({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}), "text and pictures"),
        chat(json!({"temperature": "hot"}), "`temperature`"),
        chat(json!({"temperature": -1}), "temperature"),
        chat(json!({"max_tokens": -5}), "`max_tokens`"),
        chat(json!({"n": 0}), "`n`"),
        chat(json!({"stop": vec!["a"; 65]}), "at most 64"),
        chat(json!({"logit_bias": {"word": 1}}), "token ids"),
        chat(json!({"logit_bias": {"99999": 1}}), "99999"),
        chat(json!({"logprobs": true, "top_logprobs": 500}), "20"),
        chat(json!({"tools": [{"type": "function", "function": {"name": "a>b"}}]}), "`tools[0].function.name`"),
        chat(
            json!({"tools": Vec::from_iter((0..1025).map(|number| chat_tool(&format!("tool_{number}"))))}),
            "at most 1024",
        ),
        chat(json!({"tool_choice": "required"}), "tool"),
        chat(schema(json!({"type": "nonsense"})), "schema"),
        chat(schema(json!({"enum": (0..100_000).collect::<Vec<_>>()})), "schema"),
        (COMPLETIONS, json!({"prompt": [1, 99999]}), "99999"),
        (COMPLETIONS, json!({"prompt": ["a", "b"], "n": 200}), "replies in all"),
        (COMPLETIONS, json!({"prompt": ""}), "empty"),
        (RESPONSES, json!({"input": "a", "previous_response_id": "resp_1"}), "nothing is stored"),
        (MESSAGES, json!({"messages": "a"}), "`messages`"),
        ("/detokenize", json!({"tokens": [99999]}), "99999"),
    ]
}

#[test]
fn a_bad_field_is_named() {
    for (path, body, hint) in bad_requests() {
        let error = SHARED.post(path, &body).json(400);
        assert!(error["error"]["message"].as_str().unwrap().contains(hint), "{error} lacks {hint}");
    }
}

#[test]
fn bodies_have_limits() {
    let status = |body: &[u8]| SHARED.send("POST", CHAT, &[], body).status;
    let deep = format!(r#"{{"messages": [{}], "x": {}{}}}"#, user("a"), "[".repeat(200), "]".repeat(200));
    assert_eq!([&b""[..], b"[]", b"{\"messages\"", &b"\xFF"[..], deep.as_bytes()].map(status), [400; 5]);
    assert_eq!(status(&vec![b' '; (32 << 20) + 1]), 413);
    let vast = SHARED.post("/tokenize", &question(&"<".repeat(5 << 20))).json(400);
    assert_eq!(vast["error"]["code"], "context_length_exceeded");
    assert!(SHARED.get(CHAT).json(405)["error"]["message"].is_string());
}

#[test]
fn half_an_emoji_does_not_spoil_a_request() {
    let tokens = SHARED.send("POST", "/tokenize", &[], br#"{"content": "\ud83e\udd80 \ud83e \\ud83e"}"#).json(200);
    assert_eq!(SHARED.ask("/detokenize", &tokens)["content"], "🦀 \u{FFFD} \\ud83e");
}

#[test]
fn pictures_are_taken_as_data_only() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let refusals = |url: &str, source: Value| {
        let turn = |block: Value| json!([{"role": "user", "content": [block]}]);
        [
            (CHAT, json!({"messages": turn(json!({"type": "image_url", "image_url": {"url": url}}))})),
            (RESPONSES, json!({"input": turn(json!({"type": "input_image", "image_url": url}))})),
            (MESSAGES, json!({"messages": turn(json!({"type": "image", "source": source}))})),
        ]
        .map(|(path, body)| SHARED.post(path, &body).json(400)["error"]["message"].to_string())
    };
    for url in [&format!("http://{}/a.png", listener.local_addr().unwrap()), "../tests/fixtures/conformance/vision.png"]
    {
        assert!(
            refusals(url, json!({"type": "url", "url": url})).iter().all(|message| message.contains("fetches nothing"))
        );
    }
    assert!(listener.accept().is_err());
    // Data reaches the engine, which has no tower for this model.
    for message in refusals("data:image/png;base64,AAAA", json!({"type": "base64", "data": "AAAA"})) {
        assert!(message.contains("picture") && !message.contains("fetches"), "{message}");
    }
}
