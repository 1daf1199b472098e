//! Keeps the caller's text apart from the template's on its way through Jinja.
//!
//! Templates trim, join and serialise what they are given, so no table of positions survives rendering. The mark
//! travels in the text instead: a break follows each character of the caller's that could open an added token. Only
//! the template's own markup is then left whole to be cut, even where two texts join to spell a token.

use std::borrow::Cow;

use serde_json::Value;

use crate::Tokenizer;

/// A Unicode noncharacter. Doubled it stands for itself; with any other character after it, for nothing.
const ESCAPE: char = '\u{FDD0}';
const BREAK: &str = "\u{FDD0}\u{FDD1}";
/// Opens a system message that passes through the template as a user's.
pub(super) const SYSTEM_MARK: &str = "\u{FDD0}\u{FDD2}";

pub(super) struct Mask {
    openers: [bool; 128],
}

impl Mask {
    pub(super) fn new(tokenizer: &Tokenizer) -> Self {
        let mut openers = [false; 128];
        // Added words and runs of spaces are vocabulary, not markup, and a break would keep them from being trimmed.
        for first in tokenizer.added_texts().filter_map(|text| text.bytes().next()).filter(u8::is_ascii_punctuation) {
            openers[first as usize] = true;
        }
        Self { openers }
    }

    pub(super) fn text(&self, text: &str) -> String {
        let mut masked = String::with_capacity(text.len() + text.len() / 16);
        let mut start = 0;
        for (at, found) in text.match_indices(|c| c == ESCAPE || self.openers.get(c as usize) == Some(&true)) {
            masked.push_str(&text[start..at + found.len()]);
            masked.push_str(if found.is_ascii() { BREAK } else { found });
            start = at + found.len();
        }
        masked + &text[start..]
    }

    pub(super) fn json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.json(item)).collect(),
            Value::Object(fields) => self.object(fields).into(),
            other => other.clone(),
        }
    }

    pub(super) fn object(&self, fields: &serde_json::Map<String, Value>) -> serde_json::Map<String, Value> {
        fields.iter().map(|(key, value)| (self.text(key), self.json(value))).collect()
    }
}

pub(super) fn is_mark(character: char) -> bool {
    BREAK.contains(character) || SYSTEM_MARK.contains(character)
}

/// Restores rendered text to what the caller and the template wrote.
pub(super) fn unmask(mut text: &str) -> Cow<'_, str> {
    let mut plain = String::new();
    while let Some((before, after)) = text.split_once(ESCAPE) {
        plain.push_str(before);
        let mut rest = after.chars();
        plain.extend(rest.next().filter(|&c| c == ESCAPE));
        text = rest.as_str();
    }
    if plain.is_empty() { text.into() } else { (plain + text).into() }
}
