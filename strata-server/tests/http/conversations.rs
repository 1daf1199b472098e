//! What a conversation holds reaches the model, and what the model cannot read ends no session.

use serde_json::{Value, json};
use strata_tests::seeing_mini_next;

use crate::harness::*;

fn prompt(messages: Value) -> String {
    SHARED.prompt(&json!({"messages": messages}))
}

fn saying(role: &str, content: Value) -> Value {
    json!({"role": role, "content": content})
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// The length of the prompt that these messages make, which must be the same in all three protocols.
#[track_caller]
fn length(messages: Value) -> u64 {
    let body = json!({"messages": messages, "input": messages, "think": true});
    let count = SHARED.ask("/tokenize", &body)["count"].as_u64().unwrap();
    assert_eq!([SHARED.count(MESSAGES, &body), SHARED.count(RESPONSES, &body)], [count; 2], "{messages}");
    count
}

#[test]
fn thinking_is_thinking_however_it_comes_back() {
    let around = |turn: Value| json!([user("Hello!"), turn, user("Hello!")]);
    let beside = |more| around(with(assistant("Hi"), more));
    let expected = prompt(beside(json!({"reasoning_content": "a < b\nSo"})));
    assert!(expected.contains("<think>\na < b\nSo\n</think>\n\nHi"));
    let details =
        "<details type=\"reasoning\" done=\"true\">\n<summary>Thought</summary>\n> a &lt; b\n> So\n</details>\nHi";
    for content in [
        json!("<think>a < b\nSo</think>Hi"),
        json!("\n<think>\na < b\nSo\n</think>\n\nHi"),
        json!("<thinking>a < b\nSo</thinking>\nHi"),
        json!(details),
        json!([text("<think>a < b\nSo</think>"), text("Hi")]),
        json!([{"type": "thinking", "thinking": "a < b\nSo"}, text("Hi")]),
        json!([{"type": "reasoning", "text": "a < b\nSo"}, text("Hi")]),
    ] {
        let messages = around(saying("assistant", content));
        assert_eq!(prompt(messages.clone()), expected);
        length(messages);
    }
    let listed = json!({"reasoning_details": [{"type": "reasoning.text", "text": "a < b\nSo"}]});
    for more in [json!({"reasoning": "a < b\nSo"}), json!({"thinking": "a < b\nSo", "reasoning": ""}), listed] {
        assert_eq!(prompt(beside(more)), expected);
    }
    for forget in [
        json!({"reasoning": {"context": "current_turn"}}),
        json!({"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": {"value": 0}}]}}),
    ] {
        assert!(
            !SHARED.prompt(&with(json!({"messages": beside(json!({"reasoning": "So"}))}), forget)).contains("So\n")
        );
    }
    assert!(prompt(json!([user("Hello!"), assistant("<think>So</think>Hi")])).ends_with("<think>\nSo\n</think>\n\nHi"));
    assert!(prompt(json!([user("Hello!"), assistant("<think>\n\n</think>\n\n")])).ends_with("<think>\n\n</think>\n\n"));
    assert!(
        SHARED.refusal(CHAT, &json!({"messages": [user("Hello!"), assistant("<think>So")]})).contains("unfinished")
    );
}

#[test]
fn texts_and_turns_are_kept_apart() {
    let parts = json!([saying("user", json!([text("Total: 12"), text("34 items")]))]);
    assert!(prompt(parts.clone()).contains("Total: 12\n34 items"));
    assert_eq!(length(parts), length(json!([user("Total: 12\n34 items")])));
    let turns = json!([user("Hello!"), assistant("Total: 12"), assistant("34 items"), user("Hello!")]);
    assert!(prompt(turns.clone()).contains("Total: 12<|im_end|>"));
    length(turns);
    let named = |name| with(user("Hello!"), json!({"name": name}));
    assert!(prompt(json!([named("Ann"), named("Bob")])).contains("Bob: Hello!"));
    assert_eq!(prompt(json!([named("Ann")])), prompt(json!([user("Hello!")])));

    let finished = json!({"messages": [user("Hello!"), assistant("Hi")], "continue_final_message": false});
    assert!(SHARED.prompt(&finished).ends_with("Hi<|im_end|>\n<|im_start|>assistant\n<think>\n"));
    assert!(SHARED.prompt(&json!({"messages": [user("Hello!")], "verbosity": "low"})).contains("brief"));
}

#[test]
fn a_document_keeps_its_title_and_source() {
    let blocks = json!([
        {"type": "document", "title": "Plan", "context": "A draft", "source": {"type": "text", "data": "12"}},
        {"type": "search_result", "title": "Wiki", "source": "wiki/1", "content": [text("34"), text("56")]},
        {"type": "file", "file": {"filename": "a.txt", "file_data": data_url("text/plain", "78")}},
    ]);
    let messages = json!([saying("user", blocks)]);
    let expected = "Title: Plan\nContext: A draft\n12\nTitle: Wiki\nSource: wiki/1\n34\n56\nFile: a.txt\n78";
    assert!(prompt(messages.clone()).contains(expected));
    length(messages);
}

#[test]
fn turns_that_say_nothing_are_left_out() {
    let expected = length(json!([user("Hello!"), user("Again")]));
    for content in [json!(""), json!(null), json!([]), json!([text(" \n")]), json!("<think>So</think>")] {
        assert_eq!(length(json!([user("Hello!"), saying("assistant", content), user("Again")])), expected);
    }
}

#[test]
fn what_cannot_be_read_is_refused_when_fresh_and_a_note_afterwards() {
    let pdf = data_url("application/pdf", "%PDF-1.4");
    let source = json!({"type": "base64", "media_type": "application/pdf", "data": pdf.split_once(',').unwrap().1});
    for block in [
        json!({"type": "document", "source": source}),
        json!({"type": "input_file", "filename": "a.pdf", "file_data": pdf}),
        json!({"type": "image_url", "image_url": {"url": data_url("image/png", photo(0, 8, 8))}}),
        json!({"type": "input_image", "file_id": "file_1"}),
        json!({"type": "input_audio"}),
    ] {
        let attached = saying("user", json!([block]));
        let earlier = json!([attached, assistant("Hi"), user("Hello!")]);
        assert!(prompt(earlier.clone()).contains("was left out here"));
        length(earlier);

        let use_tool = saying("assistant", json!([{"type": "tool_use", "id": "a", "name": "read", "input": {}}]));
        let result = |content| json!({"type": "tool_result", "tool_use_id": "a", "content": content});
        let after_call = |blocks| json!({"messages": [user("Hello!"), use_tool, saying("user", blocks)]});
        let bare = SHARED.count(MESSAGES, &after_call(json!([result(json!([]))])));
        // Claude Code puts a PDF that it has read beside the result, and other agents inside it.
        for blocks in [json!([result(json!([block]))]), json!([result(json!([])), block])] {
            assert!(SHARED.count(MESSAGES, &after_call(blocks)) > bare + 10);
        }
        assert!(
            prompt(json!([user("Hello!"), use_tool, saying("tool", json!([block]))])).contains("was left out here")
        );
        for path in [CHAT, RESPONSES, MESSAGES] {
            SHARED.refusal(path, &json!({"messages": [attached], "input": [attached]}));
        }
    }
}

#[test]
fn a_damaged_picture_from_earlier_is_a_note() {
    let folder = tempfile::tempdir().unwrap();
    let server = Running::serve(try_serve(seeing_mini_next(folder.path()), |_, _| ()).unwrap());
    let whole = photo(1, 300, 300);
    let prompt = |file: &[u8]| server.prompt(&crate::limits::showing(file));
    assert!(prompt(&whole).contains("<|image_pad|>"));
    for damaged in [&whole[..whole.len() / 2], b"<svg/>"] {
        assert!(prompt(damaged).contains("A picture was left out here"));
        server.ask(CHAT, &crate::limits::showing(damaged));
    }
}

#[test]
fn no_item_or_block_with_meaning_is_dropped() {
    let responses = |items: Value| {
        let input = [&[user("Hello!")], &items.as_array().unwrap()[..], &[user("Again")]].concat();
        SHARED.count(RESPONSES, &json!({"input": input}))
    };
    for item in [
        json!({"type": "web_search_call", "action": {"query": "walrus"}}),
        json!({"type": "local_shell_call", "call_id": "a", "action": {"command": ["ls"]}}),
        json!({"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "a.txt"}]}),
        json!({"type": "agent_message", "author": "scout", "content": [{"type": "input_text", "text": "Done"}]}),
        json!({"type": "compaction", "encrypted_content": "abc"}),
        json!({"type": "configuration_update", "reasoning": {"effort": "none"}}),
    ] {
        assert_ne!(responses(json!([item])), responses(json!([])), "{item}");
    }
    let rows = json!([{"type": "row", "city": "Oslo"}, {"type": "encrypted_content", "encrypted_content": "Rome"}]);
    assert!(prompt(json!([user("Hello!"), saying("tool", rows)])).contains("\"Oslo\"}\nRome"));
    let messages = |turn: Value| SHARED.count(MESSAGES, &json!({"messages": [user("Hello!"), turn, user("Again")]}));
    let found = json!({"type": "web_search_tool_result", "content": [{"title": "Walrus"}]});
    assert!(messages(saying("assistant", json!([text("Hi"), found]))) > messages(assistant("Hi")));
    let added = json!({"type": "tool_addition", "tool": {"definition": function("get_time", "input_schema")}});
    let removed = json!({"type": "tool_removal", "tool": {"type": "tool_reference", "name": "get_time"}});
    let [none, one, none_again] =
        [json!([]), json!([added]), json!([added, removed])].map(|blocks| messages(saying("system", blocks)));
    assert!(one > none && none_again == none);
}
