//! Turns the raw text of one parameter into JSON.

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::grammar::schema::Kinds;

/// A value that could still be a number after this many bytes is held until its end.
const DECISIVE_BYTES: usize = 64;

/// A value that is being written.
pub(super) struct OpenValue {
    pub key: String,
    pub text: String,
    kinds: Kinds,
    /// Whether it is known to be a string, and is being passed on.
    is_streamed: bool,
}

impl OpenValue {
    pub fn new(key: String, kinds: Kinds) -> Self {
        Self { key, text: String::new(), kinds, is_streamed: false }
    }

    /// Takes more text, and returns the JSON that has become certain.
    pub fn push(&mut self, text: &str) -> String {
        self.text.push_str(text);
        if self.is_streamed {
            return escape(text);
        }
        self.is_streamed = self.is_surely_string();
        if self.is_streamed { format!("\"{}", escape(&self.text)) } else { String::new() }
    }

    /// The rest of its JSON. A value that has no allowed type is passed on as it is, for the tool to judge.
    pub fn finish(&self) -> String {
        if self.is_streamed {
            return "\"".into();
        }
        let takes_string = self.kinds.meets(Kinds::STRING);
        let text = if takes_string && !self.text.starts_with(['[', '{']) { &self.text } else { self.text.trim() };
        let is_read =
            |json: &str| kind(json).is_some_and(|kind| !takes_string || self.kinds.without(Kinds::STRING).meets(kind));
        // The model's own spelling is kept, since a long number would not survive a round trip.
        if is_read(text) {
            return text.into();
        }
        let respelt = (!takes_string || text.starts_with(['[', '{'])).then(|| from_python(text));
        respelt.filter(|json| is_read(json)).unwrap_or_else(|| Value::from(self.text.as_str()).to_string())
    }

    fn is_surely_string(&self) -> bool {
        let text = &self.text[..self.text.floor_char_boundary(DECISIVE_BYTES)];
        let may_be = |kinds, fits: bool| fits && self.kinds.meets(kinds);
        self.kinds.meets(Kinds::STRING)
            && !text.is_empty()
            && !may_be(Kinds::NULL, "null".starts_with(text))
            && !may_be(Kinds::BOOLEAN, "true".starts_with(text) || "false".starts_with(text))
            && !may_be(Kinds::NUMBER, text.bytes().all(|byte| b"0123456789+-.eE".contains(&byte)))
            && !may_be(Kinds::OBJECT, text.starts_with('{'))
            && !may_be(Kinds::ARRAY, text.starts_with('['))
    }
}

/// The type of `text`, if it is JSON with no space around it.
fn kind(text: &str) -> Option<Kinds> {
    serde_json::from_str::<IgnoredAny>(text).ok().filter(|_| text.trim() == text)?;
    Some(match text.as_bytes()[0] {
        b'n' => Kinds::NULL,
        b't' | b'f' => Kinds::BOOLEAN,
        b'"' => Kinds::STRING,
        b'[' => Kinds::ARRAY,
        b'{' => Kinds::OBJECT,
        _ if text.contains(['.', 'e', 'E']) => Kinds::FRACTION,
        _ => Kinds::INTEGER,
    })
}

/// `text` as the inside of a JSON string.
fn escape(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// Respells as JSON what models take from Python: its quotes, escapes, constants, tuples and trailing commas, and
/// strings with raw line ends. The result is not checked.
fn from_python(mut text: &str) -> String {
    let mut json = String::new();
    while let Some(first) = text.chars().next() {
        let constant = [("True", "true"), ("False", "false"), ("None", "null")].into_iter();
        if let Some((python, own)) = constant.into_iter().find(|(python, _)| text.starts_with(python)) {
            json.push_str(own);
            text = &text[python.len()..];
            continue;
        }
        text = &text[first.len_utf8()..];
        match first {
            '"' | '\'' => text = string_from_python(text, first, &mut json),
            '(' => json.push('['),
            ')' | ']' | '}' => {
                json.truncate(json.trim_end().strip_suffix(',').map_or(json.len(), str::len));
                json.push(if first == ')' { ']' } else { first });
            }
            _ => json.push(first),
        }
    }
    json
}

/// Writes the string that `text` goes on with, and returns what follows its closing `quote`.
fn string_from_python<'a>(text: &'a str, quote: char, json: &mut String) -> &'a str {
    let mut rest = text.chars();
    json.push('"');
    while let Some(next) = rest.next() {
        match (next, rest.clone().next()) {
            _ if next == quote => {
                json.push('"');
                break;
            }
            ('\\', Some(escaped @ ('\'' | '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u' | 'x'))) => {
                rest.next();
                match escaped {
                    '\'' => json.push('\''),
                    'x' => json.push_str("\\u00"),
                    _ => json.extend(['\\', escaped]),
                }
            }
            _ => json.push_str(&escape(next.encode_utf8(&mut [0; 4]))),
        }
    }
    rest.as_str()
}
