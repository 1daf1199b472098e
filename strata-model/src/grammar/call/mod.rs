//! The format of tool calls in Qwen3.5 and later: its spelling, its grammar and its parser.
//!
//! ```text
//! <tool_call>
//! <function=NAME>
//! <parameter=KEY>
//! VALUE
//! </parameter>
//! </function>
//! </tool_call>
//! ```
//!
//! The outer tags are tokens and the rest is text. A string is written raw and any other value as JSON, so only the
//! schema tells `12` from `"12"`. The grammar and the parser both ask [`Parameters`] that, and the grammar allows no
//! text that the parser would cut or type in another way.

mod lark;
mod parser;
mod value;

pub(crate) use parser::{CallParser, NotACall};
use serde_json::{Value, json};

use super::schema::{Branch, Kinds, Schema};
use crate::{Chat, ChatError, ChatTemplate, Message, Role, Tokenizer, Tool, ToolCall};

pub(crate) const CALL: &str = "<tool_call>";
pub(crate) const CALL_END: &str = "</tool_call>";
const FUNCTION: &str = "<function=";
const FUNCTION_END: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";
/// The most white space between two tags.
const MAX_GAP: usize = 8;
const MAX_NAME_BYTES: usize = 256;
/// The keys of one call that a grammar can keep from being written twice.
const MAX_TRACKED_KEYS: usize = 40;

/// How a model spells its calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallFormat {
    /// The token that opens a call.
    pub open: u32,
    /// The token that closes it.
    pub close: u32,
}

/// A tool that a grammar lets the model call.
#[derive(Clone, Copy, Debug)]
pub struct Callable<'a> {
    /// Its name and schema.
    pub tool: &'a Tool,
    /// Whether the values must fit the schema. Otherwise only the keys must.
    pub strict: bool,
}

impl CallFormat {
    /// How much of the end of a reply [`Self::begun`] and [`Self::lacks_one_tag`] need.
    pub const TAIL_BYTES: usize = 2 * MAX_NAME_BYTES;

    /// The model's format, or the reason why it cannot be given tools.
    pub fn of(template: &ChatTemplate, tokenizer: &Tokenizer) -> Result<Self, ChatError> {
        let refused = |reason| ChatError::Refused(format!("this model cannot be given tools, since {reason}"));
        let tool = Tool { name: "offered".into(), description: "a probe".into(), parameters: json!({}) };
        let call = ToolCall { name: "called".into(), ..ToolCall::default() };
        let answer = Message { calls: vec![call], ..Message::new(Role::Assistant, "") };
        let messages = vec![Message::new(Role::User, "a"), answer, Message::new(Role::Tool, "b")];
        let prompt = template.prompt(tokenizer, &Chat { messages, tools: vec![tool], ..Chat::default() });
        let text = prompt.map(|prompt| tokenizer.decode(&prompt.tokens)).unwrap_or_default();
        match tokenizer.added_token(CALL).zip(tokenizer.added_token(CALL_END)) {
            _ if !text.contains("offered") => Err(refused("its chat template has no place for them")),
            Some((open, close)) if text.contains(FUNCTION) => Ok(Self { open, close }),
            _ => Err(refused("it does not write calls in the `<function=NAME>` format of Qwen3.5 and later")),
        }
    }

    /// The grammar of what lies between the two tokens.
    pub fn grammar(&self, tools: &[Callable]) -> super::Result<String> {
        lark::write(tools)
    }

    /// The start of a call, if `tail` ends with a function's first line and its last `fresh` bytes completed that.
    pub fn begun<'a>(&self, tail: &'a [u8], fresh: usize) -> Option<&'a [u8]> {
        let recent = tail.len().saturating_sub(fresh);
        let end = recent + tail[recent..].iter().position(|&byte| byte == b'\n')?;
        let mut tags = tail[..end].strip_suffix(b">")?.windows(FUNCTION.len());
        Some(&tail[tags.rposition(|tag| tag == FUNCTION.as_bytes())?..])
    }

    /// Whether the parser takes a call that ends with `tail` for whole, although the grammar is still in a value.
    pub fn lacks_one_tag(&self, tail: &[u8]) -> bool {
        let text = tail.trim_ascii_end();
        tail.len() - text.len() <= MAX_GAP
            && [PARAMETER_END, FUNCTION_END].iter().any(|tag| text.ends_with(tag.as_bytes()))
    }
}

/// A tool's schema, which is that of an object.
struct Parameters(Schema);

impl Parameters {
    fn of(tool: &Tool) -> Self {
        let none = json!({ "properties": {} });
        let mut schema = Schema::read(if tool.parameters.is_null() { &none } else { &tool.parameters });
        if !schema.root.is_object() {
            schema.root = json!({});
        }
        schema.root["type"] = json!(["object"]);
        Self(schema)
    }

    /// The sets of parameters that a call may have.
    fn shapes(&self) -> Vec<Branch<'_>> {
        self.0.branches(&[&self.0.root])
    }

    /// What the value of `key` may be in one shape: nothing, if that has no such key.
    fn values<'a>(&'a self, shape: &Branch<'a>, key: &str) -> Vec<Branch<'a>> {
        let is_named = |all: &Value| all.get(key).is_some();
        let is_taken =
            shape.each("properties").any(is_named) || shape.is_open() || shape.required().any(|own| own == key);
        if is_taken { self.0.branches(&shape.property(key)) } else { Vec::new() }
    }

    /// The types that the parser may give the value of `key` in any of `shapes`.
    fn kinds(&self, shapes: &[Branch], key: &str) -> Kinds {
        shapes.iter().flat_map(|shape| self.values(shape, key)).map(|value| value.kinds()).collect()
    }
}

/// Whether a function or a key of this name can stand in a tag.
fn is_spellable(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.trim() == name && !name.contains(['>', '\n'])
}
