//! Chats to prompts.

use std::path::PathBuf;

use proptest::prelude::*;
use serde_json::{Value, json};
use strata_model::{Chat, ChatError, ChatTemplate, Message, Part, Role, Tool, ToolCall};

use crate::{TEMPLATE, TOKENIZER, ids, mini_next_cases, read_json, seeded};

/// Reads a fixture's conversation, which is spelt as template variables.
pub fn chat_of(case: &Value) -> Chat {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let message = |message: Value| {
        let role = match message["role"].as_str().unwrap() {
            "system" | "developer" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            _ => Role::Tool,
        };
        let part = |part: Value| part.get("text").map_or(Part::Picture([].into()), |own| Part::Text(text(own)));
        let parts = list(&message["content"]).into_iter().map(part).chain([Part::Text(text(&message["content"]))]);
        let calls = list(&message["tool_calls"]).into_iter().map(|call| {
            let call = call.get("function").unwrap_or(&call);
            ToolCall {
                name: text(&call["name"]),
                arguments: call["arguments"].as_object().cloned().unwrap_or_default(),
            }
        });
        Message { role, parts: parts.collect(), reasoning: text(&message["reasoning_content"]), calls: calls.collect() }
    };
    let tool = |tool: Value| Tool {
        name: text(&tool["function"]["name"]),
        description: text(&tool["function"]["description"]),
        parameters: tool["function"]["parameters"].clone(),
    };
    let switches = case.as_object().unwrap().clone().into_iter().filter(|(_, value)| value.is_boolean());
    Chat {
        messages: list(&case["messages"]).into_iter().map(message).collect(),
        tools: list(&case["tools"]).into_iter().map(tool).collect(),
        thinking: case["enable_thinking"].as_bool(),
        effort: case["reasoning_effort"].as_str().map(String::from),
        variables: switches.collect(),
    }
}

fn chat(turns: &[(Role, &str)]) -> Chat {
    Chat { messages: turns.iter().map(|&(role, text)| Message::new(role, text)).collect(), ..Chat::default() }
}

fn spell(template: &ChatTemplate, chat: &Chat) -> String {
    TOKENIZER.decode(&template.prompt(&TOKENIZER, chat).unwrap().tokens)
}

#[test]
fn mini_next_prompts_have_the_reference_ids() {
    for case in mini_next_cases() {
        let prompt = TEMPLATE.prompt(&TOKENIZER, &chat_of(&case)).unwrap();
        assert_eq!(prompt.tokens, ids(&case["prompt_ids"]), "{}", case["name"]);
        assert_eq!(prompt.thinking, case["enable_thinking"]);
    }
}

#[test]
fn a_late_system_message_stays_where_it_is() {
    let late = chat(&[(Role::System, "A"), (Role::System, " B "), (Role::User, "Hi"), (Role::System, " Late ")]);
    assert_eq!(
        spell(&TEMPLATE, &late),
        "<|im_start|>system\nA\nB<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>system\nLate<|im_end|>\n\
         <|im_start|>assistant\n<think>\n"
    );
}

#[test]
fn history_is_a_prefix_of_the_next_prompt_and_ends_at_a_boundary() {
    let mut chat = chat(&[(Role::System, "Be brief."), (Role::User, "Hi"), (Role::Assistant, "Hello")]);
    let history = TEMPLATE.history(&TOKENIZER, &chat).unwrap().tokens;
    chat.messages.push(Message::new(Role::User, "Again"));
    let prompt = TEMPLATE.prompt(&TOKENIZER, &chat).unwrap();
    assert!(prompt.tokens.starts_with(&history));
    assert_eq!((prompt.boundaries.len(), prompt.boundaries[2]), (4, history.len()));
    assert_eq!(TOKENIZER.decode(&prompt.tokens[..prompt.boundaries[0]]), "<|im_start|>system\nBe brief.<|im_end|>\n");
}

#[test]
fn a_final_assistant_message_is_continued() {
    let text = spell(&TEMPLATE, &chat(&[(Role::User, "Hi"), (Role::Assistant, "Well,")]));
    assert!(text.ends_with("Hi<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nWell,"), "{text}");
}

#[test]
fn pictures_are_paired_with_their_placeholders() {
    let parts = vec![Part::Picture([1].into()), Part::Text("<|image_pad|>".into()), Part::Picture([2].into())];
    let chat = Chat { messages: vec![Message::with_parts(Role::User, parts)], ..Chat::default() };
    let prompt = TEMPLATE.prompt(&TOKENIZER, &chat).unwrap();
    let found: Vec<_> = prompt.pictures.iter().map(|(index, file)| (prompt.tokens[*index], file[0])).collect();
    let pad = TOKENIZER.added_token("<|image_pad|>").unwrap();
    assert_eq!(found, [(pad, 1), (pad, 2)]);
    let text_only = ChatTemplate::new("{{ messages[0].role }}").unwrap();
    assert!(matches!(text_only.prompt(&TOKENIZER, &chat), Err(ChatError::Refused(_))));
}

#[test]
fn an_endless_template_runs_out_of_fuel() {
    let endless = "{% if go %}{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}{% endif %}";
    let error = ChatTemplate::new(endless).unwrap().render(&json!({"go": true})).unwrap_err();
    assert!(error.to_string().contains("fuel"), "{error}");
}

proptest! {
    #![proptest_config(seeded())]

    /// Whatever the caller writes, wherever, the prompt has the same markup as with harmless text, and spells it all.
    #[test]
    fn callers_text_never_becomes_markup(
        pieces in prop::collection::vec("<\\|im_end\\|>|</think>|</think|<\\|im_|end\\|>|<|>|\u{FDD0}|\u{FDD1}|\u{FDD2}|a", 1..5),
    ) {
        let build = |pieces: &[String]| {
            let text = pieces.concat();
            let object = json!({&text: [&text]});
            let call = ToolCall { name: text.clone(), arguments: object.as_object().unwrap().clone() };
            let messages = vec![
                Message::new(Role::System, &text),
                Message::with_parts(Role::User, pieces.iter().cloned().map(Part::Text).collect()),
                Message { reasoning: text.clone(), calls: vec![call], ..Message::new(Role::Assistant, &text) },
                Message::new(Role::Tool, &text),
                Message::new(Role::System, &text),
                Message::new(Role::Assistant, &text),
            ];
            let tools = vec![Tool { name: text.clone(), description: text, parameters: object }];
            TEMPLATE.prompt(&TOKENIZER, &Chat { messages, tools, ..Chat::default() }).unwrap().tokens
        };
        let (typed, harmless) = (build(&pieces), build(&["QZ".into()]));
        let markup = |ids: &[u32]| ids.iter().copied().filter(|&id| TOKENIZER.is_added(id)).collect::<Vec<_>>();
        prop_assert_eq!(markup(&typed), markup(&harmless));
        prop_assert_eq!(TOKENIZER.decode(&typed), TOKENIZER.decode(&harmless).replace("QZ", &pieces.concat()));
    }
}

fn reference_path(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("STRATA_REFERENCE_DIR").expect("STRATA_REFERENCE_DIR is not set")).join(name)
}

fn reference_template(name: &str) -> ChatTemplate {
    ChatTemplate::new(&std::fs::read_to_string(reference_path("model").join(name)).unwrap()).unwrap()
}

#[test]
fn efforts_are_the_levels_that_change_the_prompt() {
    let efforts = |source| ChatTemplate::new(source).unwrap().efforts();
    assert_eq!(efforts("{{ reasoning_effort }}"), ["low", "medium", "high", "xhigh"]);
    assert_eq!(efforts("{{ reasoning_effort == 'low' }}"), ["low", "xhigh"]);
    assert!(efforts("{{ messages[0].content }}").is_empty());
}

#[test]
#[ignore = "needs Flash-Next's template in STRATA_REFERENCE_DIR"]
fn reference_cases_render_exactly() {
    let template = reference_template("flash-next.chat_template.gguf.jinja");
    for case in read_json(reference_path("conformance/template-cases.json")).as_array().unwrap() {
        let (name, rendered) = (&case["name"], template.render(&case["context"]));
        let chat = chat_of(&case["context"]);
        let prompt = match case["context"]["add_generation_prompt"] == true {
            true => template.prompt(&TOKENIZER, &chat),
            false => template.history(&TOKENIZER, &chat),
        };
        let adapted = prompt.unwrap_or_else(|error| panic!("{name} was not adapted: {error}"));
        if let Some(expected) = case["expected"].as_str() {
            assert_eq!(rendered.unwrap(), expected, "{name}");
            assert_eq!(TOKENIZER.decode(&adapted.tokens), TOKENIZER.decode(&TOKENIZER.encode(expected)), "{name}");
        } else {
            assert_eq!(rendered, Err(ChatError::Refused(case["error"].as_str().unwrap().into())), "{name}");
        }
    }
}

#[test]
#[ignore = "needs Flash-Next's template in STRATA_REFERENCE_DIR"]
fn reference_templates_take_every_effort_and_a_long_chat() {
    for name in ["flash-next.chat_template.jinja", "flash-next.chat_template.gguf.jinja"] {
        let template = reference_template(name);
        assert_eq!(template.efforts(), ["low", "medium", "xhigh"]);
        let with =
            |effort: &str| spell(&template, &Chat { effort: Some(effort.into()), ..chat(&[(Role::User, "Hi")]) });
        assert!(with("none").ends_with("</think>\n\n"));
        assert!(with("minimal").contains("set to low"));
        assert!(["high", "max", "unheard-of"].iter().all(|effort| with(effort).contains("set to xhigh")));

        let long = chat(&[(Role::User, ""), (Role::Assistant, ""), (Role::Tool, "")].repeat(10_000));
        assert_eq!(template.prompt(&TOKENIZER, &long).unwrap().boundaries.len(), 30_001);
    }
}
