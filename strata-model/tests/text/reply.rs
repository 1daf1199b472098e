//! Replies to reasoning, text and calls. Every case is read both in the model's tokens and one byte at a time.

use proptest::prelude::*;
use serde_json::{Value, json};
use strata_model::{Delta, ReplyOptions, ReplyParser, Tool};

use crate::{TOKENIZER, seeded};

/// Separates stretches of a case that are encoded apart, so that `</th¦ink>` is the tag spelt out and not its token.
const CUT: char = '¦';

fn options(thinking: bool, schema: Value) -> ReplyOptions {
    let parameters = json!({"properties": {"x": schema, "s": {"type": "string"}}, "$defs": {"n": {"type": "integer"}}});
    let tools = vec![Tool { name: "f".into(), parameters, ..Tool::default() }];
    ReplyOptions { thinking, tools, ..ReplyOptions::default() }
}

fn with_tools(thinking: bool) -> ReplyOptions {
    options(thinking, json!({"type": "integer"}))
}

fn call(arguments: &[(&str, &str)]) -> String {
    let arguments = arguments.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
    format!("<tool_call>\n<function=f>\n{}</function>\n</tool_call>", arguments.collect::<String>())
}

/// The deltas in short: `r(..)` is reasoning, `t(..)` text, `NAME(..)` a call's arguments and `;` its end.
fn outline(deltas: &[Delta]) -> String {
    let (mut outline, mut open) = (String::new(), "");
    for delta in deltas {
        let (label, text) = match delta {
            Delta::Reasoning(text) => ("r", text.as_str()),
            Delta::Text(text) => ("t", text.as_str()),
            Delta::CallStart { name } => (name.as_str(), ""),
            Delta::CallArguments(text) => (open, text.as_str()),
            Delta::CallEnd => {
                outline.push(';');
                open = "";
                continue;
            }
            other => panic!("{other:?}"),
        };
        if label == open {
            outline.pop();
        } else {
            outline += &format!("{label}(");
        }
        outline += &format!("{text})");
        open = label;
    }
    outline
}

fn read(reply: &str, options: &ReplyOptions, cut_off: bool) -> String {
    let tokens: Vec<u32> = reply.split(CUT).flat_map(|text| TOKENIZER.encode(text)).collect();
    let byte_token = |&byte: &u8| (0..256).find(|&id| TOKENIZER.bytes(id) == [byte]).unwrap();
    let bytewise = tokens.iter().flat_map(|&id| match TOKENIZER.is_added(id) {
        true => vec![id],
        false => TOKENIZER.bytes(id).iter().map(byte_token).collect(),
    });
    let [by_byte, by_token] = [bytewise.collect(), tokens].map(|tokens: Vec<u32>| {
        let mut parser = ReplyParser::new(TOKENIZER.clone(), options.clone());
        let mut deltas: Vec<_> = tokens.into_iter().flat_map(|token| parser.push(token)).collect();
        deltas.extend(parser.finish(cut_off));
        assert_eq!(parser.message().calls.len(), deltas.iter().filter(|&delta| *delta == Delta::CallEnd).count());
        outline(&deltas)
    });
    assert_eq!(by_byte, by_token, "{reply:?}");
    by_token
}

#[test]
fn reasoning_is_kept_apart_from_the_answer() {
    let plain = ReplyOptions { thinking: true, ..ReplyOptions::default() };
    assert_eq!(read("So 🦀.\n</think>\n\nYes.\n<|im_end|>", &plain, false), "r(So 🦀.)t(Yes.\n)");
    assert_eq!(read("Say </th¦ink>.\n</think>\n\nA </think> B", &plain, false), "r(Say </think>.)t(A </think> B)");
    assert_eq!(read("<think>\nHm\n</think>\n\nYes", &ReplyOptions::default(), false), "r(Hm)t(Yes)");
    assert_eq!(read(" a</think>", &ReplyOptions { raw: true, ..plain }, false), "t( a</think>)");
}

#[test]
fn calls_follow_text_and_each_other() {
    let reply = format!("Hm\n</think>\n\nOn it.\n\n{}\n{}\n", call(&[("s", "São"), ("x", "3")]), call(&[]));
    assert_eq!(read(&reply, &with_tools(true), false), r#"r(Hm)t(On it.)f({"s":"São","x":3});f({});"#);
}

#[test]
fn a_call_inside_thinking_counts_only_if_the_thinking_never_closes() {
    let (options, call) = (with_tools(true), call(&[("x", "1")]));
    assert_eq!(read(&format!("Hm\n{call}\n"), &options, false), r#"r(Hm)f({"x":1});"#);
    assert_eq!(read(&format!("Hm\n{call}\nNo.\n</think>\n\nA"), &options, false), format!("r(Hm\n{call}\nNo.)t(A)"));
    assert_eq!(read(&format!("Hm\n{call}"), &options, true), format!("r(Hm\n{call})"));
    assert_eq!(read(&format!("Use <tool_call> so: {call}"), &options, false), r#"r(Use <tool_call> so:)f({"x":1});"#);
    let unfinished = "<tool_call>\n<function=f>\n<parameter=s>\nab";
    assert_eq!(read(unfinished, &options, false), format!("r({unfinished})"));
}

#[test]
fn values_are_typed_by_their_schema() {
    let cases = [
        (json!({"type": "string"}), "3", r#""3""#),
        (json!({"type": "string"}), "", r#""""#),
        (json!({"type": "string"}), r#"{"a": null}"#, r#""{\"a\": null}""#),
        (json!({"type": ["string", "null"]}), "null", "null"),
        (json!({"type": ["string", "null"]}), "nullable", r#""nullable""#),
        (json!({"type": ["string", "null"]}), "12", r#""12""#),
        (json!({"anyOf": [{"type": "integer"}, {"type": "null"}]}), "12", "12"),
        (json!({"anyOf": [{"type": "string"}, {"type": "array"}]}), "[1, 2]", "[1, 2]"),
        (json!({"anyOf": [{"type": "string"}, {"type": "array"}]}), "[draft]", r#""[draft]""#),
        (json!({"oneOf": [{"type": "string"}, {"type": "integer"}]}), "007", r#""007""#),
        (json!({"$ref": "#/$defs/n"}), "123456789012345678901234", "123456789012345678901234"),
        (json!({"allOf": [{"$ref": "#/properties/s"}]}), "true", r#""true""#),
        (json!({"$ref": "#/properties/x"}), "1.5", "1.5"),
        (json!({"enum": ["1", "2"]}), "1", r#""1""#),
        (json!({"type": "boolean"}), "True", "true"),
        (json!({"type": "integer"}), "many", r#""many""#),
        (json!({"type": "array"}), "['a\\'\"', (True, None),]", r#"["a'\"", [true, null]]"#),
        (json!({"type": "object"}), "{\"a\": \"b\n\tTrue\"}", r#"{"a": "b\n\tTrue"}"#),
        (json!({"type": ["string", "object"]}), "{'a': 1}", r#"{"a": 1}"#),
        (json!({"type": "string"}), "['a']", r#""['a']""#),
        (json!({"type": "string", "nullable": true}), "null", "null"),
        (json!(true), "\"quoted\"", r#""\"quoted\"""#),
    ];
    for (schema, value, expected) in cases {
        let outline = read(&call(&[("x", value)]), &options(false, schema.clone()), false);
        assert_eq!(outline, format!(r#"f({{"x":{expected}}});"#), "{schema}");
    }
}

#[test]
fn strings_arrive_intact() {
    let values = [
        "    indented\n\tlines  \n",
        "\nopens with a blank line",
        "a </parameter> b\n</parameter>\nc\n</parameter>",
        "</parameter>\n<parameter=s>\nagain",
        "x\n</parameter>\n</function>\n</tool_¦call>\nquoted",
        "<tool_call> and </tool_call> and </think> \\ \"",
    ];
    for value in values {
        let expected = format!("f({});", json!({"s": value.replace(CUT, ""), "x": 1}));
        assert_eq!(read(&call(&[("s", value), ("x", "1")]), &with_tools(false), false), expected);
    }
}

#[test]
fn a_missing_closing_tag_is_forgiven() {
    for end in ["\n</function>\n</tool_call>", "\n</parameter>\n</tool_call>", "</parameter></function>"] {
        let reply = format!("<tool_call><function=f><parameter=s>\na{end}");
        assert_eq!(read(&reply, &with_tools(false), false), r#"f({"s":"a"});"#);
    }
}

#[test]
fn a_call_streams_and_stays_unfinished_if_cut_off() {
    let whole = call(&[("s", "ab")]);
    for end in 0..whole.len() {
        assert!(!read(&whole[..end], &with_tools(false), true).contains(';'), "{}", &whole[..end]);
    }
    for schema in [json!({"type": "string"}), json!({"type": ["string", "null"]})] {
        let reply = "<tool_call>\n<function=f>\n<parameter=x>\nso far";
        assert_eq!(read(reply, &options(false, schema), true), r#"f({"x":"so far)"#);
    }
}

#[test]
fn what_is_not_a_call_stays_text() {
    assert_eq!(read("A <tool_call> B</tool_call>", &with_tools(false), false), "t(A <tool_call> B</tool_call>)");
    assert_eq!(read(&call(&[]), &ReplyOptions::default(), false), format!("t({})", call(&[])));
    let spelt = call(&[]).replace("tool_", "tool_¦");
    assert_eq!(read(&spelt, &with_tools(false), false), format!("t({})", call(&[])));
}

#[test]
fn stop_strings_apply_to_the_answer_only() {
    let options = ReplyOptions { stop: vec!["STOP".into(), "A STOPPER".into(), "\n\n".into()], ..with_tools(true) };
    assert_eq!(read("STOP\n</think>\n\nSTO A STOPPER", &options, false), "r(STOP)t(STO A )");
    assert_eq!(read("</think>STO", &options, true), "t(STO)");
    assert_eq!(read(&format!("</think>{}", call(&[("s", "STOP")])), &options, false), r#"f({"s":"STOP"});"#);
}

#[test]
fn a_call_of_a_declared_tool_may_lack_its_opening_token() {
    let bare = call(&[("x", "1")]).replace("<tool_call>\n", "");
    assert_eq!(read(&format!("a < b\n\n{bare}"), &with_tools(false), false), r#"t(a < b)f({"x":1});"#);
    assert_eq!(read(&format!("Hm\n{bare}"), &with_tools(true), false), r#"r(Hm)f({"x":1});"#);
    let (unknown, quoted) = (bare.replace("=f", "=g"), bare.replace("</tool_call>", "```"));
    for text in [&unknown, &quoted, "Write `<function=f>` first."] {
        assert_eq!(read(text, &with_tools(false), false), format!("t({text})"));
    }
    assert_eq!(read(&format!("{quoted}\n{}", call(&[])), &with_tools(false), false), format!("t({quoted})f({{}});"));
}

#[test]
fn a_parameter_may_be_named_as_an_attribute() {
    let reply = call(&[("s", "a"), ("x", "1")]).replace("=s>", " name=\"s\">").replace("=x>", " name='x'>");
    assert_eq!(read(&reply, &with_tools(false), false), r#"f({"s":"a","x":1});"#);
}

#[test]
fn a_stop_string_may_hold_a_control_token() {
    let options = |stop: &str| ReplyOptions { stop: vec![stop.into()], ..with_tools(false) };
    assert_eq!(read("a<|im_start|>b", &options("<|im_start|>"), false), "t(a)");
    assert_eq!(read("a\n<|im_start|>b\n<|im_start|>user c", &options("\n<|im_start|>user"), false), "t(a\nb)");
}

/// If each token searched the run again, this would take hours.
#[test]
fn a_long_run_of_white_space_is_read_in_one_pass() {
    let (space, options) = (" \n".repeat(200_000), ReplyOptions { stop: vec![" STOP".into()], ..with_tools(false) });
    let opened = "<tool_call>\n<function=f>\n<parameter=x>\n1";
    for start in ["a", "<tool_call>", opened, &format!("{opened}\n</parameter>")] {
        let outline = read(&format!("{start}{space}b STOP"), &options, true);
        assert!(outline == format!("t({start}{space}b)") || outline == r#"f({"x":)"#, "{start}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_mix_of_markup_reads_the_same_however_it_is_cut(
        pieces in prop::collection::vec(
            "(<tool_call>\n)?<function=f>\n|</?tool_call>|</think>|<parameter=[sx]>\n?|\n?</parameter>\n?|</function>\n?|[ \n]|1|é|END",
            0..16,
        ),
        thinking: bool,
        cut_off: bool,
    ) {
        let options = ReplyOptions { stop: vec!["END1".into()], ..with_tools(thinking) };
        let outline = read(&pieces.concat(), &options, cut_off);
        for finished in outline.split("f(").skip(1).filter_map(|call| call.split_once(");")) {
            prop_assert!(serde_json::from_str::<Value>(finished.0).is_ok_and(|json| json.is_object()), "{}", outline);
        }
    }
}
