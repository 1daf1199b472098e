//! The model's reasoning: how requests turn it on and off, and the forms in which clients send it back.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;
use strata_model::{Message, Part, Role};

use super::content::Content;
use crate::error::Result;
use crate::field::Field;
use crate::{EFFORTS, RequestDefaults};

/// Opens reasoning that a client is to send back unread. It is only base64.
const SEAL: &str = "strata1:";

/// Where a request may turn thinking on or off, or name an effort, which turns it on. The first to decide wins.
const SWITCHES: [&str; 11] = [
    "chat_template_kwargs.enable_thinking",
    "enable_thinking",
    "chat_template_kwargs.thinking",
    "thinking.type",
    "thinking",
    "think",
    "reasoning.enabled",
    "reasoning_effort",
    "reasoning.effort",
    "reasoning",
    "chat_template_kwargs.reasoning_effort",
];
const BUDGETS: [&str; 7] = [
    "thinking.budget_tokens",
    "thinking_token_budget",
    "thinking_budget_tokens",
    "reasoning_budget_tokens",
    "thinking_budget",
    "reasoning.max_tokens",
    "chat_template_kwargs.thinking_budget",
];

#[derive(Clone, Default)]
pub(super) struct Thinking {
    pub is_on: Option<bool>,
    pub effort: Option<String>,
}

impl Thinking {
    pub fn read(body: &Field) -> Result<Self> {
        let mut thinking = Self::default();
        for switch in SWITCHES.map(|keys| body.at(keys)).iter().filter(|switch| !switch.value.is_object()) {
            thinking = thinking.or(Self::of(switch)?);
        }
        // Anthropic's effort also concerns the answer, so it turns nothing on.
        Ok(thinking.or(Self { is_on: None, ..Self::of(&body.at("output_config.effort"))? }))
    }

    /// What one switch or effort says.
    pub fn of(switch: &Field) -> Result<Self> {
        let word = match switch.value {
            Value::Null => String::new(),
            Value::String(word) => word.trim().to_ascii_lowercase(),
            other => other.to_string(),
        };
        let (is_on, effort) = match word.as_str() {
            "" | "auto" | "default" => (None, None),
            "none" | "off" | "false" | "disabled" | "disable" | "no" | "0" => (Some(false), None),
            "on" | "true" | "enabled" | "adaptive" | "between_tools" | "1" => (Some(true), None),
            effort if EFFORTS.contains(&effort) => (Some(true), Some(word)),
            _ => return Err(switch.error(format!("expected on, off, or an effort: {}", EFFORTS.join(", ")))),
        };
        Ok(Self { is_on, effort })
    }

    /// The server's effort says how hard the model thinks when it does, so only `none` decides whether.
    pub fn of_server(defaults: &RequestDefaults) -> Self {
        match defaults.effort.as_deref() {
            Some("none") => Self { is_on: Some(false), effort: None },
            _ => Self { is_on: defaults.thinking, effort: defaults.effort.clone() },
        }
    }

    pub fn or(self, other: Self) -> Self {
        Self { is_on: self.is_on.or(other.is_on), effort: self.effort.or(other.effort) }
    }
}

/// The field that limits the thinking's tokens.
pub(super) fn budget<'a>(body: &Field<'a>) -> Field<'a> {
    body.any_of(&BUDGETS)
}

/// Whether the request wants the model to think without showing it.
pub(super) fn is_hidden(body: &Field) -> Result<bool> {
    Ok(body.at("include_reasoning").optional()? == Some(false)
        || body.at("reasoning.exclude").or_default()?
        || body.at("reasoning_format").text() == "hidden"
        || body.at("thinking.display").text() == "omitted")
}

/// Drops the reasoning of earlier turns, as far as the request asks for that.
pub(super) fn forget(body: &Field, messages: &mut [Message]) -> Result<()> {
    if body.at("reasoning.context").text() == "current_turn" {
        let question = messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
        messages[..question].iter_mut().for_each(|message| message.reasoning.clear());
    }
    for edit in body.at("context_management.edits").items()? {
        if !edit.kind().starts_with("clear_thinking") {
            return Err(edit.error("only thinking is cleared by the server: shorten the conversation in the client"));
        }
        let keep = edit.at("keep");
        if keep.text() != "all" && keep.kind() != "all" {
            let thoughtful = messages.iter_mut().rev().filter(|message| !message.reasoning.is_empty());
            thoughtful.skip(keep.at("value").optional()?.unwrap_or(1)).for_each(|message| message.reasoning.clear());
        }
    }
    Ok(())
}

pub(super) fn seal(reasoning: &str) -> String {
    format!("{SEAL}{}", STANDARD.encode(reasoning))
}

/// The reasoning in a block or an item: what this server sealed, or else its text. Another provider's seal is lost.
pub(super) fn of_block(block: &Field) -> Result<String> {
    let sealed = block.any_of(&["signature", "encrypted_content"]).text().strip_prefix(SEAL);
    if let Some(text) = sealed.and_then(|sealed| String::from_utf8(STANDARD.decode(sealed).ok()?).ok()) {
        return Ok(text);
    }
    let text = ["thinking", "text", "content", "summary"].iter().map(|key| block.at(key)).find(|text| !text.is_blank());
    text.map_or(Ok(String::new()), |text| Ok(Content::read(&text)?.text()))
}

/// The reasoning in the fields beside an assistant's content. Clients may send it under several names at once.
pub(super) fn of_message(message: &Field) -> Result<String> {
    let names =
        ["reasoning_content", "reasoning", "reasoning_text", "thinking", "reasoning_details", "thinking_blocks"];
    let mut reasoning = String::new();
    for piece in
        names.iter().map(|name| message.at(name)).find(|field| !field.is_blank()).iter().flat_map(Field::one_or_many)
    {
        append(&mut reasoning, &if piece.value.is_string() { piece.text().into() } else { of_block(&piece)? });
    }
    Ok(reasoning)
}

pub(super) fn append(reasoning: &mut String, more: &str) {
    if !reasoning.is_empty() && !more.is_empty() {
        reasoning.push_str("\n\n");
    }
    reasoning.push_str(more);
}

/// The block of thinking that an assistant's text began with.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Inline {
    None,
    Closed,
    Unfinished,
}

/// Moves thinking from the head of a turn's text, where chat front ends put it, to its reasoning.
pub(super) fn take_inline(turn: &mut Message) -> Inline {
    let Some(Part::Text(text)) = turn.parts.first_mut() else { return Inline::None };
    let head = text.trim_start();
    let between = |open: &str, close: &str| head.strip_prefix(open)?.split_once(close);
    let (thought, answer, inline) = if let Some((thought, answer)) = between("<think>", "</think>") {
        (thought.into(), answer, Inline::Closed)
    } else if let Some(thought) = head.strip_prefix("<think>") {
        (thought.into(), "", Inline::Unfinished)
    } else if let Some((details, answer)) = between("<details type=\"reasoning\"", "</details>") {
        (unquote(details), answer, Inline::Closed)
    } else if let Some((thought, answer)) = between("<thinking>", "</thinking>")
        // Beside reasoning, or with nothing after it, this is markup that the prompt asked the model to write.
        && turn.reasoning.is_empty()
        && !(answer.trim().is_empty() && turn.calls.is_empty())
    {
        (thought.into(), answer, Inline::Closed)
    } else {
        return Inline::None;
    };
    if turn.reasoning.is_empty() {
        turn.reasoning = String::from(thought.trim());
    }
    *text = answer.trim_start().into();
    inline
}

/// Open WebUI keeps thinking as an HTML-escaped block quote, under a summary.
fn unquote(details: &str) -> String {
    let quoted = details.split_once("</summary>").or(details.split_once('>')).map_or("", |(_, quoted)| quoted);
    let entities = [("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&#x27;", "'"), ("&amp;", "&")];
    let text = entities.iter().fold(quoted.to_owned(), |text, (entity, character)| text.replace(entity, character));
    let lines = text.lines().map(|line| line.strip_prefix("> ").or(line.strip_prefix('>')).unwrap_or(line));
    lines.collect::<Vec<_>>().join("\n")
}
