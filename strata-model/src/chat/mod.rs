//! Conversations, and the prompts that a model's template makes of them.

mod jinja;
mod mask;
mod python;
mod template;

use std::sync::Arc;

use serde_json::{Map, Value};
pub use template::ChatTemplate;

/// A conversation. If it ends with an assistant's text, the reply continues that text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chat {
    /// The turns, oldest first.
    pub messages: Vec<Message>,
    /// The functions that the model may call.
    pub tools: Vec<Tool>,
    /// Whether the model reasons before it answers. `None` leaves it to the template.
    pub thinking: Option<bool>,
    /// How hard it reasons, from `none` to `max`. The nearest level that the template knows is used.
    pub effort: Option<String>,
    /// Further variables for the template, such as `preserve_thinking`.
    pub variables: Map<String, Value>,
}

impl Chat {
    /// About how many bytes of text its prompt will have.
    pub fn text_bytes(&self) -> usize {
        let schema_bytes = |tool: &Tool| tool.parameters.as_object().map_or(0, json_bytes);
        let tools = self.tools.iter().map(|tool| tool.description.len() + schema_bytes(tool));
        self.messages.iter().map(Message::text_bytes).chain(tools).sum::<usize>() + json_bytes(&self.variables)
    }

    /// The size of its pictures' files.
    pub fn picture_bytes(&self) -> usize {
        self.messages.iter().flat_map(Message::pictures).map(|file| file.len()).sum()
    }
}

fn json_bytes(object: &Map<String, Value>) -> usize {
    serde_json::to_vec(object).map_or(0, |json| json.len())
}

/// Who a message is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Instructions, which OpenAI also calls `developer`.
    System,
    /// The person or program that asks.
    User,
    /// The model.
    Assistant,
    /// The result of a call. Results follow in the order of their calls.
    Tool,
}

/// One turn.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// Its content, in order.
    pub parts: Vec<Part>,
    /// What an assistant thought before it answered.
    pub reasoning: String,
    /// The calls that an assistant made.
    pub calls: Vec<ToolCall>,
}

impl Message {
    /// A message of plain text.
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self::with_parts(role, vec![Part::Text(text.into())])
    }

    /// A message of text and pictures.
    pub fn with_parts(role: Role, parts: Vec<Part>) -> Self {
        Self { role, parts, reasoning: String::new(), calls: Vec::new() }
    }

    /// Its text parts, joined.
    pub fn text(&self) -> String {
        let texts = self.parts.iter().filter_map(|part| match part {
            Part::Text(text) => Some(text.as_str()),
            Part::Picture(_) => None,
        });
        texts.collect()
    }

    /// The bytes of its text, reasoning and calls.
    pub fn text_bytes(&self) -> usize {
        let calls = self.calls.iter().map(|call| call.name.len() + json_bytes(&call.arguments));
        self.text().len() + self.reasoning.len() + calls.sum::<usize>()
    }

    /// Its pictures, in order.
    pub fn pictures(&self) -> impl Iterator<Item = &Arc<[u8]>> {
        self.parts.iter().filter_map(|part| match part {
            Part::Text(_) => None,
            Part::Picture(file) => Some(file),
        })
    }
}

/// A piece of a message's content.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Part {
    /// Text. Anything in it that looks like markup stays text.
    Text(String),
    /// The bytes of a picture file, not yet decoded.
    Picture(Arc<[u8]>),
}

/// A function that the model may call.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tool {
    /// The name that calls use.
    pub name: String,
    /// What it does; may be empty.
    pub description: String,
    /// The JSON schema of its arguments, or null.
    pub parameters: Value,
}

/// A call that the model made.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolCall {
    /// The function's name.
    pub name: String,
    /// The arguments, in the order they were written.
    pub arguments: Map<String, Value>,
}

/// A chat as the model reads it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prompt {
    /// The token ids.
    pub tokens: Vec<u32>,
    /// Where each turn but the first starts, ascending: the places at which later prompts tend to branch off.
    pub boundaries: Vec<usize>,
    /// Each picture's file, with the index of the one placeholder token that stands for it.
    pub pictures: Vec<(usize, Arc<[u8]>)>,
    /// Whether the reply starts inside the reasoning.
    pub thinking: bool,
}
