//! Collects a request's conversation, turn by turn.

use serde_json::{Map, Value};
use strata_model::{Message, Part, Role, ToolCall};

use super::content::{Content, trace};
use super::thinking::{self, Inline};
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::fit::fresh_message;

pub(super) const MAX_MESSAGES: usize = 20_000;
const MAX_CALLS_PER_TURN: usize = 1024;
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Default)]
pub(super) struct History<'a> {
    messages: Vec<Message>,
    /// The ids of the latest assistant turn's calls.
    call_ids: Vec<&'a str>,
    /// For each of the results that end `messages`, the place of its call.
    result_places: Vec<usize>,
    /// What the latest user's message holds that cannot be read.
    refusal: Option<ApiError>,
}

pub(super) struct Conversation {
    pub messages: Vec<Message>,
    /// Whether it ends with an empty block of thinking, which is how a prefill asks for none.
    pub skips_thinking: bool,
}

impl<'a> History<'a> {
    /// Adds a message whose content is a string or a list of blocks.
    pub fn say(&mut self, role: &Field, content: &Field<'a>) -> Result<()> {
        match role.required()? {
            "system" | "developer" => self.instruct(content.one_or_many())?,
            "user" => self.ask(Content::read(content)?),
            "assistant" => self.answer_in_blocks("", content)?,
            _ => return Err(role.error("unknown role")),
        }
        Ok(())
    }

    /// Adds system text. Its blocks are separate instructions, so each starts a line.
    pub fn instruct(&mut self, blocks: Vec<Field>) -> Result<()> {
        let mut kept = Vec::new();
        for block in blocks {
            for part in Content::read(&block)?.parts {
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
        }
        if !kept.is_empty() {
            self.push(Role::System, kept);
        }
        Ok(())
    }

    pub fn ask(&mut self, content: Content) {
        self.refusal = content.refusal;
        self.push(Role::User, content.parts);
    }

    /// Adds what an assistant thought and said. Some protocols send one turn as several items, so a new turn begins
    /// only after one that has said something and waits for no result.
    pub fn answer(&mut self, reasoning: &str, content: Content) {
        let is_over =
            |last: &Message| last.role == Role::Assistant && last.calls.is_empty() && says_something(&last.parts);
        if self.messages.last().is_some_and(is_over) && (!reasoning.is_empty() || says_something(&content.parts)) {
            self.push(Role::Assistant, Vec::new());
        }
        let turn = self.assistant();
        thinking::append(&mut turn.reasoning, reasoning);
        if says_something(&content.parts) {
            turn.parts.extend(says_something(&turn.parts).then(|| Part::Text("\n\n".into())));
            turn.parts.extend(content.parts);
        }
    }

    /// Adds an assistant's message, whose content may hold its thinking and its calls too.
    pub fn answer_in_blocks(&mut self, reasoning: &str, blocks: &Field<'a>) -> Result<()> {
        let (mut thought, mut said, mut calls) = (String::new(), Content::default(), Vec::new());
        for block in blocks.one_or_many() {
            match block.kind() {
                "thinking" | "redacted_thinking" | "reasoning" => {
                    thinking::append(&mut thought, &thinking::of_block(&block)?)
                }
                "tool_use" => calls.push(block),
                "compaction" => said.add_text(block.at("content").text()),
                // Another provider ran these tools, in a session that began there.
                kind if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => {
                    said.add_text(&trace(block.value))
                }
                _ => said.add(&block)?,
            }
        }
        self.answer(if reasoning.is_empty() { &thought } else { reasoning }, said);
        for call in calls {
            self.call(call.at("id").text(), call.at("name").required()?, arguments(&call.at("input")));
        }
        Ok(())
    }

    pub fn push(&mut self, role: Role, parts: Vec<Part>) {
        self.result_places.clear();
        self.messages.push(Message::with_parts(role, parts));
    }

    /// The assistant's turn, which goes on until someone else speaks.
    fn assistant(&mut self) -> &mut Message {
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
    pub fn result(&mut self, id: &Field, content: Content) -> Result<()> {
        if self.result_places.len().max(self.call_ids.len()) > MAX_CALLS_PER_TURN {
            return Err(id.error(format!("at most {MAX_CALLS_PER_TURN} calls and results are allowed in one turn")));
        }
        let place = self.call_ids.iter().position(|&call| call == id.text()).unwrap_or(usize::MAX);
        let rank = self.result_places.partition_point(|&earlier| earlier <= place);
        let first = self.messages.len() - self.result_places.len();
        self.messages.insert(first + rank, Message::with_parts(Role::Tool, content.parts));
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

    pub fn finish(mut self) -> Result<Conversation> {
        let mut inline = Inline::None;
        for message in &mut self.messages {
            inline = if message.role == Role::Assistant { thinking::take_inline(message) } else { Inline::None };
        }
        let has_thought = self.messages.last().is_some_and(|last| !last.reasoning.is_empty());
        if inline == Inline::Unfinished && has_thought {
            return Err(ApiError::invalid("unfinished thinking cannot be continued: close it, or leave it out"));
        }
        // A model that is shown turns which say nothing learns to answer in kind.
        self.messages
            .retain(|turn| turn.role != Role::Assistant || says_something(&turn.parts) || !turn.calls.is_empty());
        match self.refusal.filter(|_| fresh_message(&self.messages).is_some()) {
            Some(refusal) => Err(refusal),
            None => {
                Ok(Conversation { messages: self.messages, skips_thinking: inline == Inline::Closed && !has_thought })
            }
        }
    }
}

fn says_something(parts: &[Part]) -> bool {
    parts.iter().any(|part| !matches!(part, Part::Text(text) if text.trim().is_empty()))
}

/// A call's arguments, given as an object or as JSON text. Broken ones are kept, since they recur in every later turn.
pub(super) fn arguments(field: &Field) -> Map<String, Value> {
    let as_written = |value: &Value| Map::from_iter([("arguments".into(), value.clone())]);
    match field.value {
        Value::Object(arguments) => arguments.clone(),
        _ if field.is_blank() || matches!(field.value.as_str().map(str::trim), Some("" | "null")) => Map::new(),
        Value::String(text) => serde_json::from_str(text).unwrap_or_else(|_| as_written(field.value)),
        other => as_written(other),
    }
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
