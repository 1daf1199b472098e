//! Grammars and the reply parser without a model: what the grammars allow, byte by byte, and what that is read as.

use std::sync::{Arc, LazyLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory};
use strata_model::grammar::{self, CallFormat, Callable, GrammarError};
use strata_model::{ReplyOptions, ReplyParser, Tokenizer};

use super::*;

static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| Arc::new(model().tokenizer().unwrap()));
static FORMAT: LazyLock<CallFormat> =
    LazyLock::new(|| CallFormat::of(&model().chat_template().unwrap().unwrap(), &TOKENIZER).unwrap());

/// Its tokens are the bytes.
fn matcher(lark: String) -> Matcher {
    let mut factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
    *factory.quiet().limits_mut() = grammar::limits();
    let matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark.clone())));
    assert_eq!(matcher.get_error(), None, "{lark}");
    matcher
}

pub fn call_matcher(schema: &Value, strict: bool) -> Result<Matcher, GrammarError> {
    FORMAT.grammar(&[Callable { tool: &tool("f", "", schema.clone()), strict }]).map(matcher)
}

pub fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

fn allows(matcher: &Matcher, text: &str) -> bool {
    let mut matcher = matcher.clone();
    matcher.try_consume_tokens(&bytes(text)).unwrap() == text.len() && matcher.is_accepting().unwrap()
}

/// The arguments that the parser makes of what lies between a call's two tokens.
pub fn read(schema: &Value, text: &str) -> Value {
    let options = ReplyOptions { tools: vec![tool("f", "", schema.clone())], ..ReplyOptions::default() };
    let mut parser = ReplyParser::new(TOKENIZER.clone(), options);
    for token in [&[FORMAT.open][..], &TOKENIZER.encode_plain(text), &[FORMAT.close]].concat() {
        parser.push(token);
    }
    let call = parser.message().calls.pop().unwrap_or_else(|| panic!("no call in {text:?}"));
    call.arguments.into()
}

/// Arguments as the chat template writes them.
fn written(arguments: &Value) -> String {
    let each = arguments.as_object().unwrap().iter().map(|(key, value)| {
        format!("<parameter={key}>\n{}\n</parameter>\n", value.as_str().map_or(value.to_string(), Into::into))
    });
    format!("\n<function=f>\n{}</function>\n", String::from_iter(each))
}

#[track_caller]
fn check(schema: Value, fitting: Value, unfitting: Value) {
    let [strict, loose] = [true, false].map(|strict| call_matcher(&schema, strict).unwrap());
    for arguments in fitting.as_array().unwrap() {
        let text = written(arguments);
        assert!(allows(&strict, &text) && allows(&loose, &text), "{arguments} is refused");
        assert_eq!(&read(&schema, &text), arguments);
    }
    for arguments in unfitting.as_array().unwrap() {
        assert!(!allows(&strict, &written(arguments)), "{arguments} is allowed");
    }
}

fn object(properties: Value, required: &[&str]) -> Value {
    json!({ "type": "object", "properties": properties, "required": required })
}

#[track_caller]
fn check_value(schema: Value, fitting: Value, unfitting: Value) {
    let wrap = |values: Value| values.as_array().unwrap().iter().map(|value| json!({ "x": value, "y": 1 })).collect();
    check(object(json!({ "x": schema, "y": { "type": "integer" } }), &["x", "y"]), wrap(fitting), wrap(unfitting));
}

#[test]
fn parameters_come_in_any_order_each_once_and_the_required_ones_always() {
    let schema = object(json!({ "a": { "type": "string" }, "b": { "type": "integer" }, "c": {} }), &["b"]);
    let fitting = json!([{ "b": 1 }, { "c": [1], "b": 1, "a": "2" }, { "b": 1, "a": "" }]);
    check(schema.clone(), fitting, json!([{}, { "a": "x" }, { "b": "x" }, { "b": 1, "d": 1 }]));
    let loose = call_matcher(&schema, false).unwrap();
    let call = written(&json!({ "b": "many", "a": "x" }));
    assert!(allows(&loose, &call));
    for (right, wrong) in [("=a>", "=b>"), ("=a>", " name=\"a\">"), ("=b>", " name=\"b\">"), ("=f>", "=g>")] {
        assert!(!allows(&loose, &call.replace(right, wrong)), "{wrong}");
    }
}

#[test]
fn a_root_may_be_a_union_an_intersection_a_reference_or_open() {
    let setting = |name, kind| object(json!({ "set": { "const": name }, "to": { "type": kind } }), &["set", "to"]);
    let union = json!({
        "$defs": { "A<1>": setting("age", "integer"), "B": setting("on", "boolean") },
        "oneOf": [{ "$ref": "#/$defs/A%3C1%3E" }, { "$ref": "#/$defs/B" }],
    });
    let unfitting = json!([{}, { "set": "age", "to": true }, { "set": "on" }]);
    check(union, json!([{ "set": "age", "to": 3 }, { "to": true, "set": "on" }]), unfitting);

    let [a, b] = ["a", "b"].map(|key| object(json!({ key: { "type": "string" } }), &[key]));
    check(json!({ "allOf": [a, b] }), json!([{ "b": "1", "a": "2" }]), json!([{ "a": "1" }]));
    let either = json!({ "properties": { "a": {}, "b": {} }, "oneOf": [{ "required": ["a"] }, { "required": ["b"] }] });
    check(either, json!([{ "a": 1 }, { "b": 1 }]), json!([{}, { "a": 1, "b": 1 }]));

    check(json!({ "type": "object" }), json!([{}, { "any key": "x", "n": [1] }]), json!([]));
    let map = json!({ "additionalProperties": { "type": "integer" }, "minProperties": 1, "maxProperties": 2 });
    check(map, json!([{ "a": 1 }, { "a": 1, "b": 2 }]), json!([{}, { "a": "x" }, { "a": 1, "b": 2, "c": 3 }]));
    let named = json!({ "propertyNames": { "pattern": "^x-" }, "additionalProperties": { "type": "string" } });
    check(named, json!([{ "x-a": "1" }]), json!([{ "a": "1" }]));
    let dependent = json!({ "properties": { "a": {}, "b": {} }, "dependentRequired": { "a": ["b"] } });
    check(dependent, json!([{}, { "b": 1 }, { "a": 1, "b": 1 }]), json!([{ "a": 1 }]));
}

#[test]
fn an_earlier_parameter_decides_the_type_of_a_later_one() {
    let setting = |name, kind| object(json!({ "set": { "const": name }, "to": { "type": kind } }), &["set", "to"]);
    let schema = json!({ "oneOf": [setting("age", "integer"), setting("name", "string")] });
    for arguments in [json!({ "set": "age", "to": 12 }), json!({ "set": "name", "to": "12" })] {
        assert_eq!(read(&schema, &written(&arguments)), arguments);
    }
}

#[test]
fn raw_strings_keep_to_their_keywords() {
    let lengths = json!({ "type": "string", "minLength": 3, "maxLength": 40 });
    let swallowing = "a\n</parameter>\n<parameter=y>\n1";
    check_value(lengths, json!(["abc", "é<\n", "x".repeat(40)]), json!(["ab", "x".repeat(41), swallowing]));
    check_value(json!({ "type": "string", "pattern": "^a$|b/c" }), json!(["a", "\nb/c."]), json!(["ab", "b"]));
    check_value(json!({ "enum": ["1", "a\nb", "a", null, 2.5] }), json!(["a", "a\nb", null, 2.5]), json!(["b", 1]));
    let formats = [
        ("date-time", "2024-02-29T23:59:00.5+01:00", "2023-02-29T00:00:00Z"),
        ("duration", "P1Y2MT3S", "P"),
        ("email", "a.b+c@d.example", "a@"),
        ("ipv4", "10.0.0.255", "10.0.0.256"),
        ("ipv6", "fe80::1:2", "1::2::3"),
        ("uri", "https://a.example:80/b%20c?d=e#f", "a b"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
    ];
    for (format, fitting, unfitting) in formats {
        check_value(json!({ "type": "string", "format": format }), json!([fitting]), json!([unfitting]));
    }
}

#[test]
fn a_string_is_never_mistaken_for_another_type() {
    let either = json!({ "anyOf": [{ "type": "string" }, { "type": "integer", "minimum": 100 }, { "type": "null" }] });
    check_value(either, json!([100, null, "12 a", "2024-01-01", "1.5", " 12", "nullish"]), json!([12]));
    let list = json!({ "anyOf": [{ "type": "string" }, { "type": "array", "items": { "type": "integer" } }] });
    check_value(list, json!(["a [1]", [1, 2]]), json!([["a"]]));
}

#[test]
fn a_free_string_may_be_markup() {
    let texts = json!([
        "<a>\n  <parameter name=\"b\">c</parameter>\n  <parameter>d</parameter>\n</a>\n",
        "<parameter>a</parameter>\n<parameter>b</parameter>\n</parameters>",
        "a </parameter> b\n</parameter>\nc</parameter>",
        "<function>\n</function>\n<<",
    ]);
    check_value(json!({ "type": "string" }), texts, json!([]));
    check_value(json!({ "type": "array" }), json!([["</parameter> </function>"]]), json!([]));
    let (schema, arguments) =
        (object(json!({ "x": { "type": "array" } }), &[]), json!({ "x": ["</parameter><parameter=y>"] }));
    assert_eq!(read(&schema, &written(&arguments)), arguments);
}

#[test]
fn many_keys_are_served() {
    let properties: Value = (0..600).map(|n| (format!("k{n}"), json!({ "type": "integer", "minimum": n }))).collect();
    let required: Vec<_> = (0..50).map(|n| format!("k{n}")).collect();
    let arguments = |keys: &[usize]| keys.iter().map(|&n| (format!("k{n}"), n)).collect::<Value>();
    let fitting = arguments(&Vec::from_iter([599, 70].into_iter().chain(0..50)));
    let unfitting = arguments(&Vec::from_iter(0..49));
    check(json!({ "properties": properties, "required": required }), json!([fitting]), json!([unfitting]));
}

#[test]
fn a_keyword_that_cannot_be_enforced_fails_only_an_answer() {
    let email = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$";
    let cases = [
        ("pattern", json!({ "type": "string", "format": "email", "pattern": email }), json!("a@b.cd")),
        ("pattern", json!({ "type": "array", "items": { "type": "string", "pattern": r"\ba" } }), json!(["a"])),
        ("uniqueItems", json!({ "type": "array", "uniqueItems": true }), json!([1])),
        ("not", json!({ "type": "integer", "not": { "const": 0 } }), json!(1)),
        ("$ref", json!({ "$ref": "other.json" }), json!(1)),
        ("type", json!({ "type": "float" }), json!(1.5)),
    ];
    for (keyword, schema, value) in cases {
        assert_eq!(grammar::json(&schema), Err(GrammarError::Keyword(keyword.into())));
        check_value(schema, json!([value]), json!([]));
    }
}

#[test]
fn a_tool_is_held_to_the_rest_of_a_pattern_that_looks_around() {
    let decimal = json!({ "type": "string", "pattern": r"^(?!^[-+.)]*$)[+-]?0*\d*\.?\d*(?<!(x))$" });
    assert_eq!(grammar::json(&decimal), Err(GrammarError::Keyword("pattern".into())));
    check_value(decimal, json!(["-1.50"]), json!(["many"]));
}

/// Checks the schema as that of an answer too.
#[track_caller]
fn check_enforced(schema: Value, fitting: Value, unfitting: Value) {
    let answer = matcher(grammar::json(&schema).unwrap());
    assert!(allows(&answer, &fitting.to_string()) && !allows(&answer, &unfitting.to_string()), "{schema}");
    check_value(schema, json!([fitting]), json!([unfitting]));
}

#[test]
fn patterns_are_read_as_javascript_reads_them() {
    for (pattern, fitting, unfitting) in [
        (r"^[^[\]]+$", "a", "a["),
        ("^{{.{1,2}}}$", "{{a}}", "{{abc}}"),
        ("^[^]]+$", "ab", "a]"),
        ("^{}[^]$", "{}a", "{}"),
        (r"^\<[^\0]\>$", "<a>", "a"),
        (r"^[\s-_&&]+$", "- _&", "A"),
        (r"^\p{Lu}[[:digit:](]$", "A(", "a1"),
    ] {
        check_enforced(json!({ "type": "string", "pattern": pattern }), fitting.into(), unfitting.into());
    }
}

#[test]
fn the_bounds_of_a_whole_type_leave_the_others_in_force() {
    check_enforced(json!({ "type": "number", "exclusiveMinimum": 0, "maximum": f64::MAX }), json!(1.5), json!(-1));
    check_enforced(json!({ "type": "integer", "minimum": i64::MIN, "maximum": 5 }), json!(-(1_i64 << 62)), json!(6));
}

#[test]
fn keys_fit_their_enum_format_or_length() {
    let id = "123e4567-e89b-12d3-a456-426614174000";
    let map =
        |names| json!({ "type": "object", "propertyNames": names, "additionalProperties": { "type": "integer" } });
    for (names, fitting) in [
        (json!({ "type": "string", "minLength": 2 }), "ab"),
        (json!({ "minLength": 2, "maxLength": 3 }), "abc"),
        (json!({ "format": "uuid" }), id),
        (json!({ "type": "string", "format": "uuid", "pattern": "^[0-9a-f-]{36}$" }), id),
    ] {
        check_enforced(map(names), json!({ fitting: 1 }), json!({ "a": 1 }));
    }
    let mut colours = map(json!({ "$ref": "#/$defs/Colour" }));
    colours["$defs"] = json!({ "Colour": { "type": "string", "enum": ["red"] } });
    let answer = matcher(grammar::json(&colours).unwrap());
    assert!(allows(&answer, r#"{"red": 1}"#) && !allows(&answer, r#"{"a": 1}"#));
    check(colours, json!([{ "red": 1 }]), json!([{ "a": 1 }, { "red": "x" }]));
    assert_eq!(grammar::json(&map(json!({ "$ref": "#" }))), Err(GrammarError::Keyword("propertyNames".into())));
}

#[test]
fn a_keyword_that_forbids_nothing_is_served_in_an_answer() {
    let cases = [
        (json!({ "type": "array", "uniqueItems": false, "contains": {}, "minContains": 0 }), "[1, 1]"),
        (json!({ "type": "string", "format": "password", "deprecated": true, "uniqueItems": true }), r#""a""#),
        (json!({ "type": "object", "propertyNames": { "type": "string" }, "dependentRequired": {} }), r#"{"a": 1}"#),
        (json!({ "anyOf": [{ "not": {} }, { "type": "integer", "format": "int32" }], "if": { "const": 1 } }), "2"),
        (json!({ "type": "object", "properties": [], "required": null, "enum": null, "items": null }), "{}"),
        (json!({ "$defs": { "unused": { "uniqueItems": true } }, "unevaluatedProperties": true }), "null"),
        (json!({ "type": "integer", "minimum": -9007199254740991_i64, "maximum": 9007199254740991_i64 }), "-5"),
    ];
    for (schema, text) in cases {
        assert!(allows(&matcher(grammar::json(&schema).unwrap()), text), "{schema}");
    }
}

#[test]
fn one_of_means_exactly_one() {
    let one_of = |a: Value, b: Value| json!({ "oneOf": [a, b] });
    let list = |kind| json!({ "type": "array", "items": { "type": kind } });
    let [cat, dog] = ["meow", "bark"].map(|key| object(json!({ key: { "type": "null" } }), &[key]));
    let [low, high] = ["maximum", "exclusiveMinimum"].map(|end| json!({ "type": "number", end: 5 }));
    let [a, b] = ["^a", "^b"].map(|pattern| json!({ "type": "string", "pattern": pattern }));
    let cases = [
        (one_of(list("string"), list("null")), "[null]", "[]"),
        (one_of(cat, dog), r#"{"bark": null}"#, r#"{"meow": null, "bark": null}"#),
        (one_of(low, high), "5", "true"),
        (one_of(a, b), r#""ba""#, r#""c""#),
    ];
    for (schema, fitting, unfitting) in cases {
        let matcher = matcher(grammar::json(&schema).unwrap());
        assert!(allows(&matcher, fitting) && !allows(&matcher, unfitting), "{schema}");
    }
    let overlapping = object(json!({ "x": one_of(json!({ "type": "integer" }), json!({ "type": "number" })) }), &[]);
    assert_eq!(grammar::json(&overlapping), Err(GrammarError::Overlap));
    assert_eq!(call_matcher(&overlapping, true).err(), Some(GrammarError::Overlap));
    assert!(call_matcher(&overlapping, false).is_ok());
}

#[test]
fn alternatives_that_multiply_are_refused_or_left_loose() {
    let choice = |n| json!({ "anyOf": [{ "required": [format!("a{n}")] }, { "required": [format!("b{n}")] }] });
    for count in [12, 40] {
        let schema = json!({ "allOf": Vec::from_iter((0..count).map(choice)) });
        assert_eq!(call_matcher(&schema, true).err(), Some(GrammarError::TooLarge));
        assert!(allows(&call_matcher(&schema, false).unwrap(), &written(&json!({ "a0": 1 }))));
    }
}
