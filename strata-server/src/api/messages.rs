//! Anthropic's Messages.

use std::collections::HashSet;

use serde_json::{Value, json};
use strata_model::Part;
use strata_runtime::{Finish, FinishReason, Request, Usage};

use super::content::Content;
use super::history::History;
use super::settings;
use super::thinking::{self, Thinking};
use super::toolbox::Toolbox;
use super::unsupported::refuse_stored;
use crate::body::Incoming;
use crate::error::{Dialect, Result};
use crate::field::Field;
use crate::reply::{Block, Kind, Reply, Step};
use crate::respond::Protocol;

pub(super) struct Messages {
    hides_thinking: bool,
}

impl Protocol for Messages {
    const DIALECT: Dialect = Dialect::Anthropic;
    const NAMES_EVENTS: bool = true;

    fn read(incoming: &Incoming) -> Result<(Self, Request)> {
        let body = &incoming.body;
        let (mut history, mut updated) = (History::default(), Thinking::default());
        let (mut tools, mut withdrawn): (Vec<_>, _) = (body.at("tools").items()?.collect(), HashSet::new());
        refuse_stored(body)?;
        history.instruct(settings::system(body))?;
        let messages: Vec<_> = History::entries(&body.at("messages"))?.collect();
        let last_question = messages.iter().rposition(|message| message.at("role").text() == "user");
        for (index, message) in messages.iter().enumerate() {
            let (role, content) = (message.at("role"), message.at("content"));
            match role.required()? {
                "user" => read_user(&mut history, &content)?,
                "assistant" => history.answer_in_blocks("", &content)?,
                "system" if message.at("clear_at").text() == "next_user_message" && Some(index) < last_question => {}
                "system" => {
                    updated =
                        Thinking { is_on: None, ..Thinking::of(&message.at("output_config.effort"))? }.or(updated);
                    history.instruct(change_tools(&content, &mut tools, &mut withdrawn))?;
                }
                _ => history.say(&role, &content)?,
            }
        }
        body.at("logprobs").refuse(false, "this API has no log probabilities: use /v1/chat/completions")?;
        let mut toolbox = Toolbox::read(&tools)?;
        toolbox.retain(|name| !withdrawn.contains(name));
        // This API thinks only when asked to.
        let thinking = |asked| updated.or(asked).or(Thinking { is_on: Some(false), effort: None });
        let request = settings::chat_request(incoming, history.finish()?, &mut toolbox, thinking)?;
        Ok((Self { hides_thinking: thinking::is_hidden(body)? }, request))
    }

    fn events(&mut self, reply: &Reply, step: Step) -> Vec<Value> {
        let delta = |delta| json!({"type": "content_block_delta", "index": reply.last().0, "delta": delta});
        match step {
            Step::Start => {
                let so_far = Usage { prompt_tokens: reply.prompt_tokens, ..Usage::default() };
                vec![json!({"type": "message_start", "message": self.message(reply, &so_far)})]
            }
            Step::Heartbeat => vec![json!({"type": "ping"})],
            Step::Open => {
                let (index, block) = reply.last();
                vec![json!({"type": "content_block_start", "index": index, "content_block": self.content(block)})]
            }
            Step::Append(_) if self.hides_thinking && reply.last().1.kind == Kind::Reasoning => Vec::new(),
            Step::Append(text) => vec![delta(match reply.last().1.kind {
                Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                Kind::Text => json!({"type": "text_delta", "text": text}),
                Kind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
            })],
            Step::Close => {
                let (index, block) = reply.last();
                let signature = (block.kind == Kind::Reasoning)
                    .then(|| delta(json!({"type": "signature_delta", "signature": self.signature(block)})));
                signature.into_iter().chain([json!({"type": "content_block_stop", "index": index})]).collect()
            }
            Step::Finish(finish) => {
                let (reason, sequence) = stop(finish);
                let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
                vec![
                    json!({"type": "message_delta", "delta": delta, "usage": usage(&finish.usage)}),
                    json!({"type": "message_stop"}),
                ]
            }
        }
    }

    fn whole(&mut self, reply: &Reply, finish: &Finish) -> Value {
        let mut message = self.message(reply, &finish.usage);
        let (reason, sequence) = stop(finish);
        (message["stop_reason"], message["stop_sequence"]) = (reason.into(), sequence.into());
        message
    }
}

/// Results become turns of their own, and whatever else the user says follows them.
fn read_user<'a>(history: &mut History<'a>, content: &Field<'a>) -> Result<()> {
    let mut said = Content::default();
    for block in content.one_or_many() {
        if block.kind() == "tool_result" {
            let mut result = Content::read_result(&block.at("content"))?;
            if block.at("is_error").or_default()? {
                result.parts.insert(0, Part::Text("Error: ".into()));
            }
            history.result(&block.at("tool_use_id"), result)?;
        } else {
            said.add(&block)?;
        }
    }
    if !said.parts.is_empty() {
        history.ask(said);
    }
    Ok(())
}

/// Applies the blocks of a system message that add or withdraw tools, and returns the others.
fn change_tools<'a>(
    content: &Field<'a>,
    tools: &mut Vec<Field<'a>>,
    withdrawn: &mut HashSet<&'a str>,
) -> Vec<Field<'a>> {
    let mut blocks = content.one_or_many();
    blocks.retain(|block| {
        let (definition, name) = (block.at("tool.definition"), block.any_of(&["tool.name", "tool.definition.name"]));
        match block.kind() {
            "tool_addition" => {
                withdrawn.remove(name.text());
                tools.extend(definition.is_present().then_some(definition));
            }
            "tool_removal" => drop(withdrawn.insert(name.text())),
            _ => return true,
        }
        false
    });
    blocks
}

impl Messages {
    fn message(&self, reply: &Reply, counts: &Usage) -> Value {
        json!({
            "id": format!("msg_{}", reply.id), "type": "message", "role": "assistant", "model": reply.model,
            "content": reply.closed().map(|block| self.content(block)).collect::<Value>(),
            "stop_reason": null, "stop_sequence": null, "usage": usage(counts),
        })
    }

    fn content(&self, block: &Block) -> Value {
        match &block.kind {
            Kind::Reasoning => {
                let shown = if self.hides_thinking { "" } else { &block.text };
                json!({"type": "thinking", "thinking": shown, "signature": self.signature(block)})
            }
            Kind::Text => json!({"type": "text", "text": block.text}),
            Kind::Call(name) => {
                json!({"type": "tool_use", "id": format!("toolu_{}", block.id), "name": name, "input": block.arguments()})
            }
        }
    }

    /// Clients drop thinking that has no signature. It carries thinking that is not shown, and is never checked.
    fn signature(&self, block: &Block) -> String {
        match (block.closed, self.hides_thinking) {
            (false, _) => String::new(),
            (true, true) => thinking::seal(&block.text),
            (true, false) => block.id.clone(),
        }
    }
}

fn stop(finish: &Finish) -> (&'static str, Option<&str>) {
    match &finish.reason {
        FinishReason::StopString(sequence) => ("stop_sequence", Some(sequence)),
        FinishReason::ToolCalls => ("tool_use", None),
        FinishReason::Length => ("max_tokens", None),
        _ => ("end_turn", None),
    }
}

/// Unlike OpenAI's, this API's input count leaves out what came from the cache.
fn usage(usage: &Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
    })
}
