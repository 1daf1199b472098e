//! Collects a request's conversation, from content blocks in any protocol's spelling.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use serde_json::{Map, Value};
use strata_model::{Message, Part, Role, ToolCall};

use crate::body::Field;
use crate::error::Result;

const MAX_MESSAGES: usize = 20_000;
const MAX_CALLS_PER_TURN: usize = 1024;
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Default)]
pub(super) struct History<'a> {
    messages: Vec<Message>,
    /// The ids of the latest assistant turn's calls.
    call_ids: Vec<&'a str>,
    /// For each of the results that end `messages`, the place of its call.
    result_places: Vec<usize>,
}

impl<'a> History<'a> {
    /// Adds a message whose content is a string or a list of blocks.
    pub fn say(&mut self, role: &Field, content: &Field) -> Result<()> {
        match role.required()? {
            "system" | "developer" => self.instruct(content)?,
            "user" => self.push(Role::User, parts(content)?),
            "assistant" => self.assistant().parts.extend(parts(content)?),
            _ => return Err(role.error("unknown role")),
        }
        Ok(())
    }

    /// Adds system text. Its blocks are separate instructions, so each starts a line.
    pub fn instruct(&mut self, content: &Field) -> Result<()> {
        let mut kept = Vec::new();
        for part in parts(content)? {
            match part {
                Part::Text(text) => {
                    let text = without_billing_header(text);
                    if !text.trim().is_empty() {
                        kept.push(Part::Text(if kept.is_empty() { text } else { format!("\n{text}") }));
                    }
                }
                picture => kept.push(picture),
            }
        }
        if !kept.is_empty() {
            self.push(Role::System, kept);
        }
        Ok(())
    }

    pub fn push(&mut self, role: Role, parts: Vec<Part>) {
        self.result_places.clear();
        self.messages.push(Message::with_parts(role, parts));
    }

    /// The assistant's turn, which goes on until someone else speaks: some protocols send it as several items.
    pub fn assistant(&mut self) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != Role::Assistant) {
            self.call_ids.clear();
            self.push(Role::Assistant, Vec::new());
        }
        self.messages.last_mut().expect("a turn was just added")
    }

    pub fn call(&mut self, id: &'a str, name: &str, arguments: Map<String, Value>) {
        self.assistant().calls.push(ToolCall { name: name.into(), arguments });
        self.call_ids.push(id);
    }

    /// The model matches results with calls by their order alone, so results are put in the order of their calls.
    pub fn result(&mut self, id: &Field, parts: Vec<Part>) -> Result<()> {
        if self.result_places.len().max(self.call_ids.len()) > MAX_CALLS_PER_TURN {
            return Err(id.error(format!("at most {MAX_CALLS_PER_TURN} calls and results are allowed in one turn")));
        }
        let id: &str = id.or_default()?;
        let place = self.call_ids.iter().position(|&call| call == id).unwrap_or(usize::MAX);
        let rank = self.result_places.partition_point(|&earlier| earlier <= place);
        let first = self.messages.len() - self.result_places.len();
        self.messages.insert(first + rank, Message::with_parts(Role::Tool, parts));
        self.result_places.insert(rank, place);
        Ok(())
    }

    /// The entries of the list that holds the conversation.
    pub fn entries(list: &Field<'a>) -> Result<impl Iterator<Item = Field<'a>> + use<'a>> {
        match list.value.as_array().map(Vec::len) {
            Some(1..=MAX_MESSAGES) => list.items(),
            _ => Err(list.error(format!("expected a list of 1 to {MAX_MESSAGES} messages"))),
        }
    }

    pub fn finish(self) -> Vec<Message> {
        self.messages
    }
}

/// A call's arguments, given as an object or as JSON text. Broken ones are kept, since they recur in every later turn.
pub(super) fn arguments(field: &Field) -> Result<Map<String, Value>> {
    match field.value {
        Value::String(text) if text.trim().is_empty() => Ok(Map::new()),
        Value::String(text) => {
            let as_written = |_| Map::from_iter([("arguments".into(), text.as_str().into())]);
            Ok(serde_json::from_str(text).unwrap_or_else(as_written))
        }
        _ => field.or_default(),
    }
}

/// Content that is absent, a string or a list of blocks.
pub(super) fn parts(content: &Field) -> Result<Vec<Part>> {
    match content.value {
        Value::String(text) => Ok(vec![Part::Text(text.clone())]),
        Value::Null | Value::Array(_) => content.items()?.map(|block| part(&block)).collect(),
        _ => Err(content.error("expected a string or a list of content blocks")),
    }
}

pub(super) fn part(block: &Field) -> Result<Part> {
    let text = |field: Field| field.required().map(Part::Text);
    let source = block.at("source");
    match block.kind() {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => text(block.at("text")),
        "refusal" => text(block.at("refusal")),
        "tool_reference" => text(block.at("tool_name")),
        "document" if source.kind() == "text" => text(source.at("data")),
        "search_result" => Ok(Part::Text(Message::with_parts(Role::Tool, parts(&block.at("content"))?).text())),
        "image" if source.kind() == "base64" => picture(&source.at("data"), source.at("data").required()?),
        "image" => data_url(&source.at("url")),
        "image_url" | "input_image" => data_url(&block.at("image_url").at("url").or(block.at("image_url"))),
        _ => Err(block.at("type").error("only text and pictures are supported")),
    }
}

fn data_url(field: &Field) -> Result<Part> {
    let inline = field.value.as_str().and_then(|url| url.strip_prefix("data:")?.split_once(";base64,"));
    let (_, data) = inline.ok_or_else(|| field.error("the server fetches nothing: send the picture as base64 data"))?;
    picture(field, data)
}

fn picture(field: &Field, base64: &str) -> Result<Part> {
    let digits: Vec<u8> = base64.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    let file = STANDARD_PAD_INDIFFERENT.decode(digits).map_err(|error| field.error(format!("bad base64: {error}")))?;
    Ok(Part::Picture(file.into()))
}

/// Claude Code opens its system text with `key=value;` pairs that change on each request and would defeat the cache.
fn without_billing_header(text: String) -> String {
    let Some((before, mut rest)) = text.split_once(BILLING_HEADER) else { return text };
    if !(before.is_empty() || before.ends_with('\n')) {
        return text;
    }
    loop {
        rest = rest.trim_start_matches([' ', ';']);
        let word = rest.split([' ', ';', '\n']).next().unwrap_or_default();
        if !word.contains('=') {
            return format!("{before}{}", rest.trim_start());
        }
        rest = &rest[word.len()..];
    }
}
