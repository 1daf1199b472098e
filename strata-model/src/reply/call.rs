//! Turns the inside of one `<tool_call>` into JSON arguments while it streams.
//!
//! ```text
//! <function=NAME>
//! <parameter=KEY>
//! VALUE
//! </parameter>
//! </function>
//! ```
//!
//! Values are not escaped, so a closing tag ends one only if a new parameter or the end of the call follows it.

use std::sync::Arc;

use serde_json::Value;

use super::Delta;
use super::schema::Types;
use crate::Tool;

const MAX_NAME_BYTES: usize = 256;

/// What followed `<tool_call>` was not a call. Holds the text as the model wrote it.
pub(super) struct NotACall(pub String);

pub(super) struct CallParser {
    tools: Arc<[Tool]>,
    name: Option<String>,
    keys: Vec<String>,
    value: Option<OpenValue>,
    /// Text that has not been placed yet.
    unread: String,
}

struct OpenValue {
    types: Types,
    /// Whether the one newline after the opening tag may still come.
    at_start: bool,
    /// The text so far, until the value is known to be a string and is streamed.
    held: Option<String>,
}

/// How some text compares with a tag.
enum Match<T> {
    Whole(T),
    /// More text is needed to tell.
    Partial,
    No,
}

impl CallParser {
    pub(super) fn new(tools: Arc<[Tool]>) -> Self {
        Self { tools, name: None, keys: Vec::new(), value: None, unread: String::new() }
    }

    pub(super) fn is_named(&self) -> bool {
        self.name.is_some()
    }

    /// What was read, if none of it has been reported as a call.
    pub(super) fn into_text(self) -> Option<String> {
        self.name.is_none().then(|| self.as_written())
    }

    fn as_written(&self) -> String {
        format!("<tool_call>{}", self.unread)
    }

    pub(super) fn push(&mut self, text: &str) -> Result<Vec<Delta>, NotACall> {
        self.unread.push_str(text);
        let mut deltas = Vec::new();
        if self.name.is_none() {
            match named_tag(self.unread.trim_start(), "<function=") {
                Match::Whole((name, rest)) => {
                    deltas.push(Delta::CallStart { name: name.into() });
                    (self.name, self.unread) = (Some(name.into()), rest.into());
                }
                Match::Partial => return Ok(deltas),
                Match::No => return Err(NotACall(self.as_written())),
            }
        }
        let mut json = String::new();
        while let Some(key) = self.read_to_next_parameter(&mut json) {
            json += if self.keys.is_empty() { "{" } else { "," };
            json += &format!("{}:", Value::from(key.as_str()));
            let tool = self.tools.iter().find(|tool| Some(&tool.name) == self.name.as_ref());
            let types = Types::of_parameter(tool.map_or(&Value::Null, |tool| &tool.parameters), &key);
            self.value = Some(OpenValue { types, at_start: true, held: Some(String::new()) });
            self.keys.push(key);
        }
        deltas.push(Delta::CallArguments(json));
        Ok(deltas)
    }

    /// Ends the call, unless the text so far stops in the middle of it.
    pub(super) fn close(&mut self) -> Option<Vec<Delta>> {
        let tags: Vec<_> = self.unread.split_inclusive('>').map(str::trim).filter(|tag| !tag.is_empty()).collect();
        let is_whole = match tags[..] {
            ["</parameter>", "</function>"] | ["</parameter>" | "</function>"] => self.is_named(),
            _ => false,
        };
        is_whole.then(|| {
            let json = self.value.take().map_or("{".into(), OpenValue::finish) + "}";
            vec![Delta::CallArguments(json), Delta::CallEnd]
        })
    }

    /// Moves all text that is surely part of the open value into `json`. Returns the next key once its tag is whole.
    fn read_to_next_parameter(&mut self, json: &mut String) -> Option<String> {
        let mut unread = &self.unread[..];
        if let Some(value) = self.value.as_mut().filter(|value| value.at_start && !unread.is_empty()) {
            value.at_start = false;
            unread = unread.strip_prefix('\n').unwrap_or(unread);
        }
        let boundary = unread.match_indices(['\n', '<']).find_map(|(at, _)| match self.boundary(&unread[at..]) {
            Match::Whole((key, rest)) => Some((at, Some(key.to_owned()), rest)),
            Match::Partial => Some((at, None, &unread[at..])),
            Match::No => None,
        });
        let (end, key, rest) = boundary.unwrap_or((unread.len(), None, ""));
        if let Some(value) = &mut self.value {
            *json += &value.push(&unread[..end]);
        }
        self.unread = rest.into();
        if key.is_some() {
            json.extend(self.value.take().map(OpenValue::finish));
        }
        key
    }

    /// Whether `text` starts with what lies between two values. The tags that end a call stay `Partial` until
    /// [`Self::close`], since only the token after them tells them from a quotation.
    fn boundary<'a>(&self, text: &'a str) -> Match<(&'a str, &'a str)> {
        let mut text = text.strip_prefix('\n').unwrap_or(text);
        let mut value_closed = self.value.is_none();
        match tag(text, "</parameter>") {
            Match::Whole(rest) => (text, value_closed) = (rest.trim_start(), true),
            Match::Partial => return Match::Partial,
            Match::No => {}
        }
        match tag(text, "</function>") {
            Match::Whole(rest) if rest.trim().is_empty() => return Match::Partial,
            Match::Partial => return Match::Partial,
            _ => {}
        }
        match named_tag(text, "<parameter=") {
            Match::Whole((key, _)) if self.keys.iter().any(|seen| seen == key) => Match::No,
            found if value_closed => found,
            _ => Match::No,
        }
    }
}

impl OpenValue {
    fn push(&mut self, text: &str) -> String {
        let Some(held) = &mut self.held else { return escape(text) };
        held.push_str(text);
        if !self.types.is_surely_string(held) {
            return String::new();
        }
        let json = format!("\"{}", escape(held));
        self.held = None;
        json
    }

    fn finish(self) -> String {
        self.held.map_or("\"".into(), |text| self.types.json(&text))
    }
}

/// `text` as the inside of a JSON string.
fn escape(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// Matches `tag` at the start of `text`, giving what follows.
fn tag<'a>(text: &'a str, tag: &str) -> Match<&'a str> {
    match text.strip_prefix(tag) {
        Some(rest) => Match::Whole(rest),
        None if tag.starts_with(text) => Match::Partial,
        None => Match::No,
    }
}

/// Matches `opening`, a name and `>`, giving the name and what follows.
fn named_tag<'a>(text: &'a str, opening: &str) -> Match<(&'a str, &'a str)> {
    let rest = match tag(text, opening) {
        Match::Whole(rest) => rest,
        Match::Partial => return Match::Partial,
        Match::No => return Match::No,
    };
    let (name, after) = rest.split_at(rest.find(['>', '\n']).unwrap_or(rest.len()));
    match after.strip_prefix('>') {
        _ if name.len() > MAX_NAME_BYTES => Match::No,
        Some(after) if !name.trim().is_empty() => Match::Whole((name.trim(), after)),
        None if after.is_empty() => Match::Partial,
        _ => Match::No,
    }
}
