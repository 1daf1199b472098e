//! Templates run as `transformers` runs them.

use serde_json::json;
use strata_model::{ChatError, ChatTemplate};

use crate::template::chat_of;
use crate::{METADATA, TOKENIZER, read_json};

/// This one marks some text as safe HTML, which makes Python escape the JSON that is joined to it. We leave that JSON.
const ESCAPES_ITS_TOOLS: &str = "meetkai-functionary-medium-v3.1.jinja";

fn render(source: &str) -> Result<String, ChatError> {
    ChatTemplate::new(source)?.render(&json!({"x": {"b": [1e-7, 1e16, 0.5, {}], "a": "é<🙂>"}}))
}

#[test]
fn the_additions_of_transformers_work() {
    for (source, expected) in [
        ("a\n  {% generation %}\nb{% set y = 1 %} {%- endgeneration -%} c{{ y }} generation", "a\nbc generation"),
        ("\u{feff}{%if x%}\r\na\r\n{%endif%}", "a\n"),
        ("{{ x }} {{ x.b[0] | string }}", "{'b': [1e-07, 1e+16, 0.5, {}], 'a': 'é<🙂>'} 1e-07"),
        ("{{ x | tojson }}", r#"{"b": [1e-07, 1e+16, 0.5, {}], "a": "é<🙂>"}"#),
        ("{{ x | tojson(sort_keys=true, separators=(',', ':')) }}", r#"{"a":"é<🙂>","b":[1e-07,1e+16,0.5,{}]}"#),
        ("{{ x.a | tojson(ensure_ascii=true) }}", r#""\u00e9<\ud83d\ude42>""#),
        ("{{ {'k': [1, []]} | tojson(indent=1) }}", "{\n \"k\": [\n  1,\n  []\n ]\n}"),
        ("{{ [x is sequence, 'a' is sequence, 1 is sequence, none is iterable] }}", "[True, True, False, False]"),
        ("{{ strftime_now('%Y') | int > 2024 }} {{ strftime_now('%d %b') | length }}", "True 6"),
    ] {
        assert_eq!(render(source).unwrap(), expected, "{source}");
    }
    assert!(render("{{ strftime_now('%!') }}").is_err() && render("{{ x | tojson(colour=1) }}").is_err());
}

#[test]
fn a_models_broken_template_fails_only_when_it_is_used() {
    let mut metadata = METADATA.clone();
    metadata.set("tokenizer.chat_template", "{% nonsense %}");
    let template = ChatTemplate::from_gguf(&metadata).unwrap().unwrap();
    let error = template.prompt(&TOKENIZER, &chat_of(&json!({"messages": [{"role": "user", "content": "Hi"}]})));
    assert!(matches!(error, Err(ChatError::Template(message)) if message.contains("nonsense")));
    assert!(ChatTemplate::new("{% nonsense %}").is_err());
}

#[test]
fn a_template_that_would_drop_the_conversation_is_refused() {
    let chat = chat_of(&json!({"messages": [{"role": "user", "content": "Hi"}]}));
    for source in ["", "chatml", "USER: {{ prompt }}"] {
        let error = ChatTemplate::new(source).unwrap().prompt(&TOKENIZER, &chat);
        assert!(matches!(error, Err(ChatError::Template(message)) if message.contains("`messages`")), "{source}");
    }
}

#[test]
fn a_folders_template_is_used_or_refused_however_it_was_saved() {
    let folder = tempfile::tempdir().unwrap();
    let render_with = |name, bytes: &[u8]| {
        std::fs::write(folder.path().join(name), bytes).unwrap();
        ChatTemplate::from_folder(folder.path())?.unwrap().render(&json!({}))
    };
    assert_eq!(render_with("tokenizer_config.json", b"\xEF\xBB\xBF{\"chat_template\": \"old\"}").unwrap(), "old");
    assert_eq!(render_with("chat_template.jinja", b"\xEF\xBB\xBFnew").unwrap(), "new");
    let error = render_with("chat_template.jinja", b"\xFF\xFEn\0").unwrap_err().to_string();
    assert!(error.contains("chat_template.jinja") && error.contains("UTF-8"), "{error}");
}

#[test]
fn a_chat_with_tools_takes_the_template_for_tools() {
    let mut metadata = METADATA.clone();
    metadata.set("tokenizer.chat_template", "{{ messages[0].content }}");
    metadata.set("tokenizer.chat_template.tool_use", "{{ tools[0].function.name }} {{ messages | length }}");
    let template = ChatTemplate::from_gguf(&metadata).unwrap().unwrap();
    for (tools, expected) in [(json!([]), "Hi"), (json!([{"function": {"name": "edit"}}]), "edit 1")] {
        let chat = chat_of(&json!({"messages": [{"role": "user", "content": "Hi"}], "tools": tools}));
        assert_eq!(TOKENIZER.decode(&template.prompt(&TOKENIZER, &chat).unwrap().tokens), expected);
    }
}

#[test]
#[ignore = "needs what tests/templates/render.py writes, in STRATA_TEMPLATE_CASES"]
fn real_templates_render_as_in_transformers() {
    let cases = read_json(std::env::var_os("STRATA_TEMPLATE_CASES").expect("STRATA_TEMPLATE_CASES is not set"));
    let (templates, mut failures, mut compared) = (cases["templates"].as_array().unwrap(), Vec::new(), 0);
    for real in templates.iter().filter(|real| real["name"] != ESCAPES_ITS_TOOLS) {
        let template = ChatTemplate::new(real["source"].as_str().unwrap());
        for (name, chat) in cases["chats"].as_object().unwrap() {
            let Some(expected) = real["expected"][name].as_str() else { continue };
            let prompt = template.clone().and_then(|template| template.prompt(&TOKENIZER, &chat_of(chat)));
            let actual = prompt.map_or_else(|error| error.to_string(), |prompt| TOKENIZER.decode(&prompt.tokens));
            compared += 1;
            if actual != expected {
                let same = actual.chars().zip(expected.chars()).take_while(|(a, b)| a == b).count();
                let near = |text: &str| text.chars().skip(same.saturating_sub(20)).take(120).collect::<String>();
                failures.push(format!(
                    "{}, {name}: {:?} in place of {:?}",
                    real["name"],
                    near(&actual),
                    near(expected)
                ));
            }
        }
    }
    println!("{compared} prompts from {} templates", templates.len());
    assert!(
        failures.is_empty() && compared > 1000,
        "{} of {compared} differ:\n{}",
        failures.len(),
        failures.join("\n")
    );
}
