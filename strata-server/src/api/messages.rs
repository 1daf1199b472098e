//! Anthropic's Messages.

use serde_json::{Value, json};
use strata_model::{Part, Role};
use strata_runtime::{Finish, FinishReason, Request, Usage};

use super::history::{History, arguments, part, parts};
use super::settings;
use super::toolbox::Toolbox;
use crate::body::Field;
use crate::error::{Dialect, Result};
use crate::reply::{Block, Kind, Reply, Step};
use crate::respond::Protocol;

pub(super) struct Messages;

impl Protocol for Messages {
    const DIALECT: Dialect = Dialect::Anthropic;
    const NAMES_EVENTS: bool = true;

    fn read(body: &Field) -> Result<(Self, Request)> {
        let mut history = History::default();
        history.instruct(&body.at("system"))?;
        for message in History::entries(&body.at("messages"))? {
            let (role, content) = (message.at("role"), message.at("content"));
            match role.required()? {
                "user" if content.value.is_array() => read_user(&mut history, &content)?,
                "assistant" if content.value.is_array() => read_assistant(&mut history, &content)?,
                _ => history.say(&role, &content)?,
            }
        }
        let mut toolbox = Toolbox::read(&body.at("tools"))?;
        let choice = body.at("tool_choice");
        let tool_choice = toolbox.choose(&choice)?;
        // This API thinks only when asked to.
        let chat = settings::chat(body, history.finish(), toolbox.tools, Some(false))?;
        let request = Request {
            tool_choice,
            parallel_tool_calls: !choice.at("disable_parallel_tool_use").or_default::<bool>()?,
            json_schema: settings::schema(&body.at("output_config").at("format").or(body.at("output_format")))?,
            ..settings::request(body, chat.into())?
        };
        Ok((Self, request))
    }

    fn events(&mut self, reply: &Reply, step: Step) -> Vec<Value> {
        let delta = |delta| json!({"type": "content_block_delta", "index": reply.last().0, "delta": delta});
        match step {
            Step::Start => {
                let so_far = Usage { prompt_tokens: reply.prompt_tokens, ..Usage::default() };
                vec![json!({"type": "message_start", "message": message(reply, &so_far)})]
            }
            Step::Heartbeat => vec![json!({"type": "ping"})],
            Step::Open => {
                let (index, block) = reply.last();
                vec![json!({"type": "content_block_start", "index": index, "content_block": content(block)})]
            }
            Step::Append(text) => vec![delta(match reply.last().1.kind {
                Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                Kind::Text => json!({"type": "text_delta", "text": text}),
                Kind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
            })],
            Step::Close => {
                let (index, block) = reply.last();
                let signature = (block.kind == Kind::Reasoning)
                    .then(|| delta(json!({"type": "signature_delta", "signature": block.id})));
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

    fn whole(&self, reply: &Reply, finish: &Finish) -> Value {
        let mut message = message(reply, &finish.usage);
        let (reason, sequence) = stop(finish);
        (message["stop_reason"], message["stop_sequence"]) = (reason.into(), sequence.into());
        message
    }
}

/// Results become turns of their own, and whatever else the user says follows them.
fn read_user<'a>(history: &mut History<'a>, content: &Field<'a>) -> Result<()> {
    let mut said = Vec::new();
    for block in content.items()? {
        if block.kind() == "tool_result" {
            let mut result = parts(&block.at("content"))?;
            if block.at("is_error").or_default()? {
                result.insert(0, Part::Text("Error: ".into()));
            }
            history.result(&block.at("tool_use_id"), result)?;
        } else {
            said.push(part(&block)?);
        }
    }
    if !said.is_empty() {
        history.push(Role::User, said);
    }
    Ok(())
}

fn read_assistant<'a>(history: &mut History<'a>, content: &Field<'a>) -> Result<()> {
    history.assistant();
    for block in content.items()? {
        match block.kind() {
            "thinking" => history.assistant().reasoning += block.at("thinking").or_default()?,
            "tool_use" => {
                history.call(
                    block.at("id").or_default()?,
                    block.at("name").required()?,
                    arguments(&block.at("input"))?,
                );
            }
            "text" | "image" => history.assistant().parts.push(part(&block)?),
            // The rest is what another provider left in the history: sealed thinking and its own tools' traces.
            _ => {}
        }
    }
    Ok(())
}

fn message(reply: &Reply, counts: &Usage) -> Value {
    json!({
        "id": format!("msg_{}", reply.id), "type": "message", "role": "assistant", "model": reply.model,
        "content": reply.closed().map(content).collect::<Value>(),
        "stop_reason": null, "stop_sequence": null, "usage": usage(counts),
    })
}

fn content(block: &Block) -> Value {
    match &block.kind {
        // Clients drop thinking that has no signature. This one is never checked.
        Kind::Reasoning => {
            json!({"type": "thinking", "thinking": block.text, "signature": if block.closed { &block.id } else { "" }})
        }
        Kind::Text => json!({"type": "text", "text": block.text}),
        Kind::Call(name) => {
            let input = serde_json::from_str(&block.text).unwrap_or_else(|_| json!({}));
            json!({"type": "tool_use", "id": format!("toolu_{}", block.id), "name": name, "input": input})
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
