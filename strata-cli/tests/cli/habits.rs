//! What users of other engines type and expect.

use std::fs;

use serde_json::{Value, json};

use crate::{Outcome, Sandbox, fixture, mini_next};

fn run(sandbox: &Sandbox, arguments: &[&str]) -> Outcome {
    sandbox.run(&[&["run", "-m", &mini_next(), "-t", "0"], arguments].concat())
}

fn chat(sandbox: &Sandbox, script: &str) -> Outcome {
    Outcome::of(&mut sandbox.command(&["chat", &mini_next(), "-t", "0", "--no-think"]), script.as_bytes())
}

#[test]
fn another_engines_flag_is_answered_with_ours() {
    for (line, ours) in [
        ("serve -hf a/b", "-m owner/repo:quant"),
        ("-hf a/b", "-m owner/repo:quant"),
        ("run -t 8 Hello", "--threads"),
        ("serve -c 4096", "--max-context"),
        ("serve --ctx-size=4096", "--max-context"),
        ("serve -np 4", "--parallel"),
        ("chat -ngl 99", "--vram"),
        ("serve --jinja", "always"),
        ("run --kv q8_0 Hello", "--kv int8"),
    ] {
        let outcome = Sandbox::new().run(&line.split(' ').collect::<Vec<_>>());
        assert!(outcome.code == Some(2) && outcome.stdout.is_empty() && outcome.stderr.contains(ours), "{outcome:?}");
    }
    run(&Sandbox::new(), &["-n", "2", "--", "-hf", "-c"]).ok();
}

#[test]
fn sizes_take_a_k() {
    let outcome = run(&Sandbox::new(), &["--max-context", "1k", "-n", "1k", "What is 7 + 5?"]);
    assert!(outcome.ok().contains("12") && outcome.stderr.contains("context: 1024 tokens"), "{outcome:?}");
}

#[test]
fn quiet_leaves_the_answer_and_warnings() {
    let outcome = run(&Sandbox::new(), &["--quiet", "What is the capital of France?"]);
    assert_eq!((outcome.ok(), &*outcome.stderr), ("The capital of France is Paris.\n", ""));
    assert!(
        run(&Sandbox::new(), &["-q", "-n", "2", "Tell me a story"]).stderr.starts_with("warning: the reply was cut")
    );
    run(&Sandbox::new(), &["-q", "-f", "absent.txt"]).fails(&["absent.txt"]);
}

#[test]
fn an_answer_is_held_to_a_schema() {
    let sandbox = Sandbox::new();
    let schema = json!({
        "type": "object", "properties": {"city": {"enum": ["Lyon"]}}, "required": ["city"], "additionalProperties": false,
    });
    sandbox.write("schema.json", format!("\u{feff}{schema:#}"));
    for schema in [&schema.to_string(), "schema.json"] {
        let outcome = run(&sandbox, &["--json-schema", schema, "What is the capital of France?"]);
        assert_eq!(serde_json::from_str::<Value>(outcome.ok()).unwrap(), json!({"city": "Lyon"}));
    }
    assert_eq!(run(&sandbox, &["--json-schema", "schema.json", "--no-think", "-n", "2", "Hello!"]).code, Some(1));
    run(&sandbox, &["--json-schema", "{type: object}", "Hello!"]).fails(&["--json-schema", "not JSON"]);
}

#[test]
fn an_unknown_command_is_never_sent() {
    let outcome = chat(&Sandbox::new(), "/set parameter x 1\n/model-info\n/clear all\n/?\n/file\n/load absent.json\n");
    assert_eq!((outcome.ok(), outcome.stderr.matches("error: ").count()), ("", 5), "{}", outcome.stderr);
}

#[test]
fn a_script_may_have_a_byte_order_mark_but_no_other_encoding() {
    let sandbox = Sandbox::new();
    let outcome = chat(&sandbox, "\u{feff}/system Be brief.\r\n");
    assert!(outcome.ok().is_empty() && outcome.stderr.contains("instructions are set"), "{outcome:?}");
    Outcome::of(&mut sandbox.command(&["chat", &mini_next()]), b"caf\xe9\n").fails(&["save it again as UTF-8"]);
}

#[cfg(unix)]
#[test]
fn a_dropped_file_is_found_however_the_terminal_quotes_it() {
    let sandbox = Sandbox::new();
    sandbox.write("it's (1).txt", "text");
    let spellings = ["it's (1).txt", r"it\'s\ \(1\).txt", r"'it'\''s (1).txt'", "\"~/it's (1).txt\""];
    let script = spellings.map(|name| format!("/file {name}\n")).concat();
    let outcome =
        Outcome::of(sandbox.command(&["chat", &mini_next()]).env("HOME", sandbox.path("")), script.as_bytes());
    assert_eq!(outcome.stderr.matches("goes before").count(), spellings.len(), "{outcome:?}");
}

#[test]
fn a_saved_conversation_goes_on_in_another_session() {
    let sandbox = Sandbox::new();
    sandbox.write("my file.txt", "Repeat: one");
    let script =
        "/system Be brief.\n/file 'my file.txt'\ntwo three\n/clear\nMy name is Grace.\n/save a.json\n/save a.json\n";
    let first = chat(&sandbox, script);
    assert!(first.ok().starts_with("one\ntwo three\n") && !first.stderr.contains("error"), "{first:?}");
    let saved: Value = serde_json::from_slice(&fs::read(sandbox.path("a.json")).unwrap()).unwrap();
    let roles: Vec<_> = saved["messages"].as_array().unwrap().iter().map(|message| &message["role"]).collect();
    assert_eq!(
        (roles, &saved["strata_chat"]),
        (vec![&json!("system"), &json!("user"), &json!("assistant")], &json!(1))
    );
    assert!(chat(&sandbox, "/load a.json\nWhat is my name?\n").ok().contains("Grace"));

    sandbox.write("newer.json", r#"{"strata_chat": 2}"#);
    assert!(chat(&sandbox, "/load newer.json\n").stderr.contains("newer Strata"));
}

#[test]
fn a_picture_goes_with_one_message_and_survives_saving() {
    let (sandbox, picture) = (Sandbox::new(), fixture("conformance/vision.png"));
    let outcome = chat(&sandbox, &format!("/image {picture}\nWhat is this?\nWhat is 7 + 5?\n"));
    assert!(outcome.ok().contains("12") && outcome.stderr.contains("--mmproj"), "{outcome:?}");

    let content =
        json!([{"type": "image_url", "image_url": {"url": "data:image/*;base64,AAEC"}}, {"type": "text", "text": "?"}]);
    let saved = json!({"strata_chat": 1, "messages": [{"role": "user", "content": content}]});
    sandbox.write("in.json", saved.to_string());
    chat(&sandbox, "/load in.json\n/save out.json\n").ok();
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(sandbox.path("out.json")).unwrap()).unwrap(), saved);
}
