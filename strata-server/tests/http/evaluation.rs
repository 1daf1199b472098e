//! What evaluation harnesses and editors send: `echo`, lists of prompts, `n` and `suffix`.

use serde_json::{Value, json};

use crate::harness::*;

fn listed(value: &Value) -> &Vec<Value> {
    value.as_array().unwrap()
}

#[test]
fn an_echo_has_a_log_probability_for_every_token_even_the_one_that_ends_the_reply() {
    let prompt = "<|im_start|>assistant\nThe capital of France is Paris.";
    let end = &SHARED.ask("/tokenize", &json!({"content": "<|im_end|>"}))["tokens"][0];
    let body = json!({"prompt": prompt, "echo": true, "logprobs": 1, "logit_bias": {end.to_string(): 100}, "n": 2});
    for (max_tokens, written) in [(0, 0), (1, 1)] {
        let body = with(body.clone(), json!({"max_tokens": max_tokens}));
        let answer = SHARED.ask(COMPLETIONS, &body);
        let (choice, usage) = (&answer["choices"][0], &answer["usage"]);
        let scores = listed(&choice["logprobs"]["token_logprobs"]);
        assert_eq!((choice["text"].as_str(), &usage["completion_tokens"]), (Some(prompt), &json!(2 * written)));
        assert_eq!(usage["prompt_tokens"], scores.len() - written);
        assert!(
            scores[0].is_null() && scores[1..].iter().all(|score| score.as_f64().is_some_and(|score| score <= 0.0))
        );
        assert_eq!(answer["choices"][1]["logprobs"], choice["logprobs"]);
        let chunks = SHARED.stream(COMPLETIONS, &body).events();
        assert!(chunks.len() == 2 && chunks.iter().all(|chunk| chunk["choices"][0]["logprobs"] == choice["logprobs"]));
    }
}

#[test]
fn each_prompt_of_a_list_gets_n_replies_which_are_those_of_the_next_seeds() {
    let (prompts, settings) = (["Once upon a time", "The"], json!({"max_tokens": 8, "temperature": 2}));
    let body = with(settings.clone(), json!({"prompt": prompts, "n": 2, "seed": 5}));
    let answer = SHARED.ask(COMPLETIONS, &body);
    let chunks = SHARED.stream(COMPLETIONS, &with(body, json!({"stream_options": {"include_usage": true}}))).events();
    let mut tokens = 0;
    for index in 0..4 {
        let alone = with(settings.clone(), json!({"prompt": prompts[index / 2], "seed": 5 + index % 2}));
        let alone = SHARED.ask(COMPLETIONS, &alone);
        let own = Vec::from_iter(chunks.iter().filter(|chunk| chunk["choices"][0]["index"] == index).cloned());
        assert_eq!(answer["choices"][index], with(alone["choices"][0].clone(), json!({"index": index})));
        assert_eq!(alone["choices"][0]["text"], joined(&own, "/choices/0/text"));
        tokens += alone["usage"][if index % 2 == 0 { "total_tokens" } else { "completion_tokens" }].as_u64().unwrap();
    }
    let usages = Vec::from_iter(chunks.iter().filter_map(|chunk| chunk["usage"]["total_tokens"].as_u64()));
    assert_eq!((usages, &answer["usage"]["total_tokens"]), (vec![tokens], &json!(tokens)));
}

#[test]
fn a_chat_has_n_choices_where_its_api_has_a_list_of_them() {
    let body = with(question("Hello!"), json!({"n": 3}));
    let answer = SHARED.ask(CHAT, &body);
    assert_eq!(Vec::from_iter(listed(&answer["choices"]).iter().map(|choice| &choice["index"])), [0, 1, 2]);
    assert!(SHARED.refusal(MESSAGES, &body).contains("`n`"));
}

#[test]
fn a_suffix_makes_the_reply_fill_a_gap() {
    let ask = |body| SHARED.ask(COMPLETIONS, &with(body, json!({"max_tokens": 4, "temperature": 0})));
    let filled = ask(json!({"prompt": "a = ", "suffix": "\nb = 2"}));
    let spelt = ask(json!({"prompt": "<|fim_prefix|>a = <|fim_suffix|>\nb = 2<|fim_middle|>"}));
    assert_eq!(
        (&filled["choices"], &filled["usage"]["prompt_tokens"]),
        (&spelt["choices"], &spelt["usage"]["prompt_tokens"])
    );
    assert!(SHARED.refusal(COMPLETIONS, &json!({"prompt": [1], "suffix": "b"})).contains("`suffix`"));
}

#[test]
fn offsets_count_characters_that_span_several_tokens_once() {
    let body = json!({"prompt": "é😀a", "echo": true, "logprobs": 0, "max_tokens": 1});
    assert_eq!(
        SHARED.ask(COMPLETIONS, &body)["choices"][0]["logprobs"]["text_offset"],
        json!([0, 0, 1, 1, 1, 1, 2, 3])
    );
}

#[test]
fn token_ids_may_be_floats_and_best_of_may_equal_n() {
    let ask =
        |body| SHARED.ask(COMPLETIONS, &with(body, json!({"max_tokens": 2, "seed": 1, "n": 2})))["choices"].take();
    let tidy = ask(json!({"prompt": [5, 6], "stop_token_ids": [7]}));
    assert_eq!(ask(json!({"prompt": [5.0, 6.0], "stop_token_ids": [7.0], "best_of": 2})), tidy);
}
