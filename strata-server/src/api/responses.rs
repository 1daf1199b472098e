//! OpenAI's Responses, without stored state: each request brings its whole conversation.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use strata_model::{Message, Role};
use strata_runtime::{Finish, FinishReason, Request};

use super::history::{History, arguments, parts};
use super::toolbox::{CUSTOM_INPUT, Toolbox, custom_arguments, custom_input};
use super::{openai, settings};
use crate::body::Field;
use crate::error::{ApiError, Dialect, Result};
use crate::reply::{Block, Kind, Reply, Step};
use crate::respond::Protocol;

const NOT_STORED: &str = "responses are not stored: send the whole conversation in `input`";
/// Opens our `encrypted_content`, which is only the reasoning in base64, for clients that send back nothing else.
const SEAL: &str = "strata1:";

pub(super) struct Responses {
    toolbox: Toolbox,
    /// The request's settings, which every response repeats.
    echo: Value,
    seals_reasoning: bool,
    events_sent: usize,
    logprobs_sent: usize,
    /// How much of the open custom call's input has been streamed.
    input_sent: usize,
}

impl Protocol for Responses {
    const DIALECT: Dialect = Dialect::OpenAi;
    const NAMES_EVENTS: bool = true;

    fn read(body: &Field) -> Result<(Self, Request)> {
        body.at("previous_response_id").refuse("", NOT_STORED)?;
        body.at("conversation").refuse("", NOT_STORED)?;
        body.at("background").refuse(false, "responses are not stored, so they cannot run in the background")?;
        let mut toolbox = Toolbox::read(&body.at("tools"))?;
        let tool_choice = toolbox.choose(&body.at("tool_choice"))?;
        let chat = settings::chat(body, read_input(body, &toolbox)?, std::mem::take(&mut toolbox.tools), None)?;
        let included: Vec<&str> = body.at("include").or_default()?;
        let alternatives = body.at("top_logprobs").or_default()?;
        let request = Request {
            tool_choice,
            json_schema: settings::schema(&body.at("text").at("format"))?,
            logprobs: included.contains(&"message.output_text.logprobs").then_some(alternatives),
            ..settings::request(body, chat.into())?
        };
        let seals_reasoning = included.contains(&"reasoning.encrypted_content");
        Ok((
            Self { toolbox, echo: echo(body), seals_reasoning, events_sent: 0, logprobs_sent: 0, input_sent: 0 },
            request,
        ))
    }

    fn events(&mut self, reply: &Reply, step: Step) -> Vec<Value> {
        let progress = |name| (name, json!({"response": self.response(reply, "in_progress")}));
        let events = match step {
            Step::Start => vec![progress("created"), progress("in_progress")],
            // Codex times a stream out by its events, and does not see comments.
            Step::Heartbeat => vec![progress("in_progress")],
            Step::Finish(finish) => {
                let name = if finish.reason == FinishReason::Length { "incomplete" } else { "completed" };
                vec![(name, json!({"response": self.whole(reply, finish)}))]
            }
            Step::Open | Step::Append(_) | Step::Close => self.block_events(reply, step),
        };
        events.into_iter().map(|(name, fields)| self.event(name, fields)).collect()
    }

    fn failure(&mut self, reply: &Reply, error: &ApiError) -> Value {
        let mut response = self.response(reply, "failed");
        response["error"] = error.body(Dialect::OpenAi)["error"].take();
        self.event("failed", json!({"response": response}))
    }

    fn whole(&self, reply: &Reply, finish: &Finish) -> Value {
        let cut_off = finish.reason == FinishReason::Length;
        let mut response = self.response(reply, if cut_off { "incomplete" } else { "completed" });
        if cut_off {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        let usage = &finish.usage;
        response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        });
        response
    }
}

/// The settings that a response repeats: the request's, or else the API's defaults.
fn echo(body: &Field) -> Value {
    let mut echo = json!({
        "tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "text": {"format": {"type": "text"}},
        "metadata": {}, "instructions": null, "max_output_tokens": null, "reasoning": null, "temperature": null,
        "top_p": null,
    });
    for (name, value) in echo.as_object_mut().into_iter().flatten() {
        if !body.value[name].is_null() {
            value.clone_from(&body.value[name]);
        }
    }
    echo
}

fn read_input(body: &Field, toolbox: &Toolbox) -> Result<Vec<Message>> {
    let mut history = History::default();
    history.instruct(&body.at("instructions"))?;
    let input = body.at("input");
    if input.value.is_string() {
        history.push(Role::User, parts(&input)?);
        return Ok(history.finish());
    }
    for item in History::entries(&input)? {
        let call_id = item.at("call_id").or_default()?;
        match item.kind() {
            "" | "message" => history.say(&item.at("role"), &item.at("content"))?,
            "reasoning" => history.assistant().reasoning += &read_reasoning(&item)?,
            "function_call" => history.call(call_id, &toolbox.own_name(&item)?, arguments(&item.at("arguments"))?),
            "custom_tool_call" => {
                history.call(call_id, &toolbox.own_name(&item)?, custom_arguments(&item.at("input"))?)
            }
            "function_call_output" | "custom_tool_call_output" => {
                history.result(&item.at("call_id"), parts(&item.at("output"))?)?
            }
            "item_reference" => return Err(item.error(NOT_STORED)),
            // The rest are traces of tools that another provider ran.
            _ => {}
        }
    }
    Ok(history.finish())
}

fn read_reasoning(item: &Field) -> Result<String> {
    let sealed = item.at("encrypted_content").or_default::<&str>()?.strip_prefix(SEAL);
    if let Some(text) = sealed.and_then(|sealed| String::from_utf8(STANDARD.decode(sealed).ok()?).ok()) {
        return Ok(text);
    }
    let text = |name| parts(&item.at(name)).map(|parts| Message::with_parts(Role::Assistant, parts).text());
    let content = text("content")?;
    if content.is_empty() { text("summary") } else { Ok(content) }
}

impl Responses {
    fn event(&mut self, name: &str, mut fields: Value) -> Value {
        fields["type"] = format!("response.{name}").into();
        fields["sequence_number"] = self.events_sent.into();
        self.events_sent += 1;
        fields
    }

    fn response(&self, reply: &Reply, status: &str) -> Value {
        let mut response = json!({
            "id": format!("resp_{}", reply.id), "object": "response", "created_at": reply.created, "model": reply.model,
            "status": status, "error": null, "incomplete_details": null, "store": false, "usage": null,
            "output": reply.closed().map(|block| self.item(reply, block)).collect::<Value>(),
        });
        for (name, value) in self.echo.as_object().into_iter().flatten() {
            response[name] = value.clone();
        }
        response
    }

    /// A block as an output item. One that has just opened has no content parts yet.
    fn item(&self, reply: &Reply, block: &Block) -> Value {
        let content = || Vec::from_iter(block.closed.then(|| part(reply, block)));
        let mut item = match &block.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content()}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content()}),
            Kind::Call(name) => {
                let origin = self.toolbox.origin(name);
                let mut call = match origin.is_custom {
                    true => json!({"type": "custom_tool_call", "input": custom_input(&block.text)}),
                    false => json!({"type": "function_call", "arguments": block.text}),
                };
                (call["call_id"], call["name"]) = (format!("call_{}", block.id).into(), origin.name.into());
                if let Some(namespace) = origin.namespace {
                    call["namespace"] = namespace.into();
                }
                call
            }
        };
        if block.kind == Kind::Reasoning && block.closed && self.seals_reasoning {
            item["encrypted_content"] = format!("{SEAL}{}", STANDARD.encode(&block.text)).into();
        }
        item["id"] = item_id(block).into();
        item["status"] = if block.closed { "completed" } else { "in_progress" }.into();
        item
    }

    fn block_events(&mut self, reply: &Reply, step: Step) -> Vec<(&'static str, Value)> {
        let (index, block) = reply.last();
        let mut events = match &block.kind {
            Kind::Call(name) if self.toolbox.origin(name).is_custom => self.custom_call_events(block, step),
            Kind::Call(name) => Vec::from_iter(match step {
                Step::Append(text) => Some(("function_call_arguments.delta", json!({"delta": text}))),
                Step::Close => {
                    let name = self.toolbox.origin(name).name;
                    Some(("function_call_arguments.done", json!({"name": name, "arguments": block.text})))
                }
                _ => None,
            }),
            Kind::Reasoning | Kind::Text => self.text_events(reply, block, step),
        };
        events.iter_mut().for_each(|(_, fields)| fields["item_id"] = item_id(block).into());
        match step {
            Step::Open => events.insert(0, ("output_item.added", json!({"item": self.item(reply, block)}))),
            Step::Close => events.push(("output_item.done", json!({"item": self.item(reply, block)}))),
            _ => {}
        }
        events.iter_mut().for_each(|(_, fields)| fields["output_index"] = index.into());
        events
    }

    fn text_events(&mut self, reply: &Reply, block: &Block, step: Step) -> Vec<(&'static str, Value)> {
        let logprobs = |from| openai::logprob_list(&reply.tokenizer, &reply.logprobs[from..]);
        let whole_part = |name| (name, json!({"part": part(reply, block)}));
        let mut events = match (step, &block.kind) {
            (Step::Append(text), Kind::Reasoning) => vec![("reasoning_text.delta", json!({"delta": text}))],
            (Step::Append(text), _) => {
                let from = std::mem::replace(&mut self.logprobs_sent, reply.logprobs.len());
                vec![("output_text.delta", json!({"delta": text, "logprobs": logprobs(from)}))]
            }
            (Step::Close, Kind::Reasoning) => {
                vec![("reasoning_text.done", json!({"text": block.text})), whole_part("content_part.done")]
            }
            (Step::Close, _) => {
                let done = json!({"text": block.text, "logprobs": logprobs(0)});
                vec![("output_text.done", done), whole_part("content_part.done")]
            }
            _ => vec![whole_part("content_part.added")],
        };
        events.iter_mut().for_each(|(_, fields)| fields["content_index"] = 0.into());
        events
    }

    fn custom_call_events(&mut self, block: &Block, step: Step) -> Vec<(&'static str, Value)> {
        let input = match step {
            Step::Close => custom_input(&block.text),
            _ => input_so_far(&block.text).unwrap_or_default(),
        };
        let sent = std::mem::replace(&mut self.input_sent, input.len());
        let new = input.get(sent..).filter(|new| !new.is_empty());
        let delta = new.map(|new| ("custom_tool_call_input.delta", json!({"delta": new})));
        delta
            .into_iter()
            .chain(block.closed.then(|| ("custom_tool_call_input.done", json!({"input": input}))))
            .collect()
    }
}

/// The text in a custom call's unfinished arguments. The parser never cuts them inside an escape.
fn input_so_far(arguments: &str) -> Option<String> {
    let closed = arguments.strip_prefix(&format!("{{\"{CUSTOM_INPUT}\":"))?.to_owned() + "\"";
    serde_json::Deserializer::from_str(&closed).into_iter().next()?.ok()
}

fn item_id(block: &Block) -> String {
    let prefix = match block.kind {
        Kind::Reasoning => "rs",
        Kind::Text => "msg",
        Kind::Call(_) => "fc",
    };
    format!("{prefix}_{}", block.id)
}

fn part(reply: &Reply, block: &Block) -> Value {
    if block.kind == Kind::Reasoning {
        return json!({"type": "reasoning_text", "text": block.text});
    }
    let logprobs = openai::logprob_list(&reply.tokenizer, if block.closed { &reply.logprobs } else { &[] });
    json!({"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs})
}

#[cfg(test)]
mod tests {
    use super::input_so_far;

    #[test]
    fn a_custom_input_is_read_while_it_grows() {
        assert_eq!(input_so_far(r#"{"input":"#), None);
        assert_eq!(input_so_far(r#"{"input":"a\n\""#).unwrap(), "a\n\"");
        assert_eq!(input_so_far(r#"{"input":"a","more":1}"#).unwrap(), "a");
    }
}
