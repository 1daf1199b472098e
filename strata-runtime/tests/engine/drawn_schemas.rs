//! Seeded properties: whatever schema is drawn, a forced call fits it, as a validator that is not ours sees it.

use fastrand::Rng;
use strata_model::grammar::GrammarError;
use strata_runtime::{Error, FinishReason, ToolChoice};

use super::grammars::{bytes, call_matcher, read};
use super::*;

/// Text that lies near the edges of the format.
const PIECES: [&str; 28] = [
    "\n</parameter>\n<",
    "\n</parameter>\n<",
    "</parameter>",
    "\n</parameter>\n",
    "<parameter=",
    "parameter=",
    "a>\n",
    "b>\n",
    "z>\n",
    "/function>\n",
    "</function>",
    "\n",
    " ",
    "<",
    "12",
    "1.5",
    "-",
    "null",
    "true",
    "[",
    "]",
    "{",
    "}",
    "\"",
    "[1]",
    "{}",
    "é",
    "'a'",
];

fn pick<T: Clone>(random: &mut Rng, all: &[T]) -> T {
    all[random.usize(..all.len())].clone()
}

fn value(random: &mut Rng, depth: usize) -> Value {
    let least = random.i64(0..4);
    match random.usize(..if depth == 0 { 12 } else { 19 }) {
        0 => json!({ "type": "string" }),
        1 => json!({ "type": "string", "minLength": least * 3 }),
        2 => json!({ "type": ["string", "null"], "minLength": least, "maxLength": least + random.i64(0..30) }),
        3 => json!({ "type": "string", "pattern": pick(random, &[r"^\d{2}$", "^[a-c]+$", "^(x|null)$", r"^\[1?\]$"]) }),
        4 => json!({ "type": "string", "format": pick(random, &["date", "time", "uuid", "ipv4", "ipv6", "duration"]) }),
        5 => json!({ "type": "integer", "minimum": least * 50, "maximum": 300, "multipleOf": random.u8(1..4) }),
        6 => json!({ "type": "number", "exclusiveMinimum": -1.5, "maximum": least }),
        7 => json!({ "type": pick(random, &["boolean", "null", "integer"]) }),
        8 => json!({ "enum": pick(random, &[json!(["a", "ab", "1"]), json!([1, "2", null]), json!([[1], true, ""])]) }),
        9 => json!({ "const": pick(random, &[json!("true"), json!(7), json!({ "a": null })]) }),
        10 => json!({ "$ref": "#/$defs/tree", "description": "A tree." }),
        11 => json!({ "type": "string", "maxLength": 6, "minLength": 1 }),
        12 => json!({ "type": "array", "items": value(random, depth - 1), "minItems": least / 2, "maxItems": 2 }),
        13 => json!({ "type": "array", "prefixItems": [value(random, 0), value(random, 0)], "items": false }),
        14 => object(random, depth - 1),
        15 | 16 => json!({ "anyOf": [value(random, depth - 1), value(random, depth - 1)] }),
        17 => json!({ "oneOf": [value(random, depth - 1), value(random, depth - 1)] }),
        _ => json!({ "allOf": [value(random, depth - 1), { "maxLength": 40 }] }),
    }
}

fn object(random: &mut Rng, depth: usize) -> Value {
    let mut keys = ["a", "b", "city", "a b"];
    random.shuffle(&mut keys);
    let keys = &keys[..random.usize(1..4)];
    let properties: Value = keys.iter().map(|&key| (key, value(random, depth))).collect();
    let required: Vec<_> = keys.iter().filter(|_| random.u8(..3) > 0).collect();
    let mut schema = json!({ "type": "object", "properties": properties, "required": required });
    match random.u8(..6) {
        0 => schema["additionalProperties"] = value(random, 0),
        1 => schema["patternProperties"] = json!({ "^z": value(random, 0) }),
        2 | 3 => schema["additionalProperties"] = false.into(),
        _ => {}
    }
    schema
}

fn parameters(random: &mut Rng) -> Value {
    let mut schema = match random.u8(..8) {
        0 => json!({ "oneOf": [object(random, 1), object(random, 1)] }),
        1 => json!({ "anyOf": [object(random, 1), object(random, 1)] }),
        2 => json!({ "allOf": [object(random, 1), { "required": ["z"] }] }),
        3 => json!({ "allOf": [object(random, 1)], "minProperties": 1, "maxProperties": 2 }),
        _ => object(random, 2),
    };
    schema["$defs"] = json!({ "tree": { "type": "array", "items": { "$ref": "#/$defs/tree" }, "maxItems": 1 } });
    schema
}

#[track_caller]
fn assert_fits(schema: &Value, value: &Value, source: &str) {
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.enable_format_assertions();
    compiler.add_resource("urn:test:schema", schema.clone()).unwrap();
    let index = compiler.compile("urn:test:schema", &mut schemas).unwrap();
    if let Err(error) = schemas.validate(value, index) {
        panic!("{value} from {source:?} does not fit {schema}: {error:#}");
    }
}

#[test]
fn a_call_forced_with_hot_sampling_fits_its_schema() {
    let (engine, mut random, mut checked) = (engine(), Rng::with_seed(1), 0);
    for seed in 0..60 {
        let schema = parameters(&mut random);
        let chat = Chat { tools: vec![tool("f", "", schema.clone())], ..chat("What is the weather in Oslo?", false) };
        let sampling =
            SamplingOptions { temperature: Some(1.5), top_p: Some(1.0), seed: Some(seed), ..Default::default() };
        let request = Request {
            sampling,
            tool_choice: ToolChoice::Named("f".into()),
            max_tokens: Some(160),
            ..Request::new(chat)
        };
        let replies = match engine.submit_many(request, 3) {
            Err(Error::Schema(reason)) if reason.contains("overlap") || reason.contains("no call of") => continue,
            replies => replies.unwrap(),
        };
        for mut reply in replies {
            if reply.wait().unwrap().reason != FinishReason::Length {
                let arguments = reply.message().calls.remove(0).arguments.into();
                assert_fits(&schema, &arguments, &engine.tokenizer().decode(reply.tokens()));
                checked += 1;
            }
        }
    }
    assert!(checked >= 50, "only {checked} calls were finished");
}

/// A model is too orderly to find where the grammar and the parser might disagree.
#[test]
fn any_text_that_the_grammar_allows_is_read_as_a_fitting_call() {
    let (mut random, mut checked) = (Rng::with_seed(2), 0);
    for _ in 0..300 {
        let schema = parameters(&mut random);
        let start = match call_matcher(&schema, true) {
            Err(GrammarError::Overlap | GrammarError::Uncallable(_)) => continue,
            matcher => matcher.unwrap(),
        };
        for _ in 0..4 {
            let (mut matcher, mut text) = (start.clone(), Vec::new());
            while !matcher.is_stopped() && text.len() < 600 {
                let mut next = bytes(pick(&mut random, &PIECES));
                if random.u8(..8) == 0 || matcher.validate_tokens(&next).unwrap() < next.len() {
                    let mask = matcher.compute_mask();
                    let mut allowed =
                        mask.unwrap_or_else(|error| panic!("{error} after {text:?} in {schema}")).to_list();
                    // An exponent may be too large for the validator.
                    allowed
                        .retain(|&byte| !b"eE".contains(&(byte as u8)) || !text.last().is_some_and(u8::is_ascii_digit));
                    next = vec![pick(&mut random, &allowed)];
                }
                matcher.consume_tokens(&next).unwrap();
                text.extend(next.into_iter().map(|byte| byte as u8));
            }
            if matcher.is_stopped() {
                let text = String::from_utf8(text).unwrap();
                assert_fits(&schema, &read(&schema, &text), &text);
                checked += 1;
            }
        }
    }
    assert!(checked >= 500, "only {checked} calls were finished");
}
