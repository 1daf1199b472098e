//! Stored responses, and the ways to refer to them.

use serde_json::{Value, json};

use crate::harness::*;

const QUESTION: &str = "What is the weather in Paris for 3 days?";

fn path(response: &Value) -> String {
    format!("{RESPONSES}/{}", response["id"].as_str().unwrap())
}

#[test]
fn a_tool_loop_goes_on_by_response_id_or_by_item_ids() {
    let tools = json!({"tools": [with(json!({"type": "function"}), function("get_weather", "parameters"))]});
    let first = SHARED.stream(RESPONSES, &with(tools.clone(), json!({"input": QUESTION}))).events().pop().unwrap();
    let first = &first["response"];
    assert_eq!((&first["store"], &SHARED.get(&path(first)).json(200)), (&json!(true), first));

    let [thought, call] = [&first["output"][0], &first["output"][1]];
    let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": "sunny"});
    let whole = SHARED.ask(RESPONSES, &with(tools.clone(), json!({"input": [user(QUESTION), thought, call, result]})));
    for more in [
        json!({"previous_response_id": first["id"], "input": [result]}),
        json!({"input": [user(QUESTION), {"type": "item_reference", "id": thought["id"]}, {"id": call["id"]}, result]}),
    ] {
        let second = SHARED.ask(RESPONSES, &with(tools.clone(), more));
        assert_eq!(second["output"][1]["content"][0]["text"], "Weather in Paris: sunny");
        assert_eq!(second["usage"]["input_tokens"], whole["usage"]["input_tokens"]);
    }
}

#[test]
fn a_conversation_outlasts_its_first_response_but_not_its_instructions() {
    let say = |more| SHARED.ask(RESPONSES, &with(json!({"input": "Hello!", "think": false}), more));
    let first = say(json!({"instructions": filler(10)}));
    let second = say(json!({"previous_response_id": first["id"]}));
    assert_eq!(SHARED.send("DELETE", &path(&first), &[], &[]).json(200)["deleted"], true);
    assert_eq!(SHARED.get(&path(&first)).status, 404);
    assert_eq!(SHARED.get(&(path(&first) + "?stream=true")).json(400)["error"]["param"], "stream");
    let gone = SHARED.post(RESPONSES, &json!({"previous_response_id": first["id"], "input": "a"})).json(400);
    assert_eq!(gone["error"]["code"], "previous_response_not_found");

    let spelt_out =
        json!({"input": [user("Hello!"), first["output"][0], user("Hello!"), second["output"][0], user("a")]});
    let by_id = json!({"previous_response_id": second["id"], "input": "a"});
    assert_eq!(SHARED.count(RESPONSES, &by_id), SHARED.count(RESPONSES, &spelt_out));
}

#[test]
fn only_what_was_stored_under_the_servers_own_ids_is_found() {
    let refer = |id: &Value| SHARED.post(RESPONSES, &json!({"input": [{"type": "item_reference", "id": id}]})).status;
    let unstored = SHARED.ask(RESPONSES, &json!({"input": "Hello!", "store": false}));
    assert_eq!((&unstored["store"], SHARED.get(&path(&unstored)).status), (&json!(false), 404));
    SHARED.ask(RESPONSES, &json!({"input": [with(user("Hello!"), json!({"id": "msg_1"}))]}));
    assert_eq!([refer(&unstored["output"][0]["id"]), refer(&json!("msg_1"))], [404; 2]);
}

#[test]
fn the_oldest_responses_make_room_and_references_count_toward_a_request() {
    let server = Running::start(|options, _| (options.store_bytes, options.request_bytes) = (100_000, 16 << 20));
    let say = |padding: usize| {
        let item = with(user("Hello!"), json!({"status": " ".repeat(padding)}));
        server.ask(RESPONSES, &json!({"input": [item], "max_output_tokens": 1}))
    };
    let responses = [40_000, 40_000, 40_000, 200_000].map(say);
    assert_eq!(responses.each_ref().map(|response| server.get(&path(response)).status), [404, 200, 200, 404]);
    assert!(responses[3]["store"] == false && server.metric("strata:stored_response_bytes") <= 100_000.0);
    let references = vec![json!({"id": responses[2]["output"][0]["id"]}); 4000];
    assert_eq!(server.post(RESPONSES, &json!({"input": references})).status, 413);
}
