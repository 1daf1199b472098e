//! OpenAI's Responses.

mod input;

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, RawQuery, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use strata_runtime::{Finish, FinishReason, Request};

use self::input::Items;
use super::toolbox::{CUSTOM_INPUT, Form, Toolbox, custom_input};
use super::{openai, settings, thinking};
use crate::app::App;
use crate::body::Incoming;
use crate::error::{ApiError, Dialect, Result};
use crate::field::Field;
use crate::reply::{Block, Kind, Reply, Step};
use crate::respond::Protocol;
use crate::store::{Item, Stored};

/// How a response shows the model's reasoning.
#[derive(Clone, Copy, PartialEq)]
enum Shown {
    AsContent,
    /// Clients that ask for a summary show nothing else, so they get the whole reasoning as one.
    AsSummary,
    Not,
}

pub(super) struct Responses {
    toolbox: Toolbox,
    /// The request's settings, which every response repeats.
    echo: Value,
    /// The conversation so far, if the response is to be stored.
    to_store: Option<(Arc<App>, Vec<Arc<Item>>)>,
    reasoning: Shown,
    seals_reasoning: bool,
    events_sent: usize,
    logprobs_sent: usize,
    /// How much of the open custom call's input has been streamed.
    input_sent: usize,
}

impl Protocol for Responses {
    const DIALECT: Dialect = Dialect::OpenAi;
    const NAMES_EVENTS: bool = true;

    fn read(incoming: &Incoming) -> Result<(Self, Request)> {
        let Incoming { app, body, .. } = incoming;
        let items = Items::resolve(incoming)?;
        let (mut toolbox, updated) = (items.toolbox(body)?, items.thinking()?);
        let conversation = items.conversation(body, &toolbox)?;
        let mut request = settings::chat_request(incoming, conversation, &mut toolbox, |asked| updated.or(asked))?;
        let included: Vec<&str> = body.at("include").or_default()?;
        request.logprobs =
            settings::logprobs(body)?.or(included.contains(&"message.output_text.logprobs").then_some(0));
        let reasoning = match body.any_of(&["reasoning.summary", "reasoning.generate_summary"]).or_default()? {
            _ if thinking::is_hidden(body)? => Shown::Not,
            "" | "none" => Shown::AsContent,
            _ => Shown::AsSummary,
        };
        let stores = body.at("store").optional()?.unwrap_or(true) && app.store.is_on();
        let protocol = Self {
            toolbox,
            echo: echo(body),
            to_store: stores.then(|| (Arc::clone(app), items.to_store())),
            reasoning,
            seals_reasoning: included.contains(&"reasoning.encrypted_content") || reasoning == Shown::Not,
            events_sent: 0,
            logprobs_sent: 0,
            input_sent: 0,
        };
        Ok((protocol, request))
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

    fn whole(&mut self, reply: &Reply, finish: &Finish) -> Value {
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
        // It is stored before its end is sent, since the client may continue it at once.
        if let Some((app, mut conversation)) = self.to_store.take() {
            conversation.extend(response["output"].as_array().into_iter().flatten().map(Item::output));
            response["store"] = app.store.insert(&response_id(reply), Stored::new(&response, conversation)).into();
        }
        response
    }
}

pub(super) async fn retrieve(
    State(app): State<Arc<App>>,
    Path(id): Path<String>,
    RawQuery(query): RawQuery,
) -> Response {
    if query.unwrap_or_default().split('&').any(|setting| setting.eq_ignore_ascii_case("stream=true")) {
        return ApiError::in_field("stream", "a stored response is only sent whole").response(Dialect::OpenAi);
    }
    let found =
        |stored: Arc<Stored>| ([(header::CONTENT_TYPE, "application/json")], stored.json.clone()).into_response();
    app.store.response(&id).map_or_else(not_stored, found)
}

pub(super) async fn delete(State(app): State<Arc<App>>, Path(id): Path<String>) -> Response {
    match app.store.remove(&id) {
        true => Json(json!({"id": id, "object": "response", "deleted": true})).into_response(),
        false => not_stored(),
    }
}

fn not_stored() -> Response {
    ApiError::new(StatusCode::NOT_FOUND, "no response is stored under this id").response(Dialect::OpenAi)
}

/// The settings that a response repeats: the request's, or else the API's defaults.
fn echo(body: &Field) -> Value {
    let mut echo = json!({
        "tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "text": {"format": {"type": "text"}},
        "metadata": {}, "instructions": null, "max_output_tokens": null, "reasoning": null, "temperature": null,
        "top_p": null, "previous_response_id": null, "truncation": "disabled",
    });
    for (name, value) in echo.as_object_mut().into_iter().flatten() {
        if !body.value[name].is_null() {
            value.clone_from(&body.value[name]);
        }
    }
    echo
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
            "id": response_id(reply), "object": "response", "created_at": reply.created, "model": reply.model,
            "status": status, "error": null, "incomplete_details": null, "store": self.to_store.is_some(), "usage": null,
            "output": reply.closed().map(|block| self.item(reply, block)).collect::<Value>(),
        });
        for (name, value) in self.echo.as_object().into_iter().flatten() {
            response[name] = value.clone();
        }
        response
    }

    /// A block as an output item. One that has just opened has no content parts yet.
    fn item(&self, reply: &Reply, block: &Block) -> Value {
        let parts = |are_shown: bool| Vec::from_iter((block.closed && are_shown).then(|| self.part(reply, block)));
        let mut item = match &block.kind {
            Kind::Reasoning => {
                let [summary, content] = [Shown::AsSummary, Shown::AsContent].map(|way| parts(self.reasoning == way));
                json!({"type": "reasoning", "summary": summary, "content": content})
            }
            Kind::Text => json!({"type": "message", "role": "assistant", "content": parts(true)}),
            Kind::Call(name) => {
                let origin = self.toolbox.origin(name);
                let mut call = match origin.form {
                    Form::Function => json!({"type": "function_call", "name": origin.name, "arguments": block.text}),
                    Form::Custom => {
                        json!({"type": "custom_tool_call", "name": origin.name, "input": custom_input(&block.text)})
                    }
                    Form::ToolSearch => {
                        json!({"type": "tool_search_call", "execution": "client", "arguments": block.arguments()})
                    }
                };
                call["call_id"] = format!("call_{}", block.id).into();
                if let Some(namespace) = origin.namespace {
                    call["namespace"] = namespace.into();
                }
                call
            }
        };
        if block.kind == Kind::Reasoning && block.closed && self.seals_reasoning {
            item["encrypted_content"] = thinking::seal(&block.text).into();
        }
        item["id"] = item_id(block).into();
        item["status"] = if block.closed { "completed" } else { "in_progress" }.into();
        item
    }

    fn block_events(&mut self, reply: &Reply, step: Step) -> Vec<(&'static str, Value)> {
        let (index, block) = reply.last();
        let mut events = match &block.kind {
            Kind::Call(name) if self.toolbox.origin(name).form == Form::Custom => self.custom_call_events(block, step),
            Kind::Call(name) if self.toolbox.origin(name).form == Form::ToolSearch => Vec::new(),
            Kind::Call(name) => Vec::from_iter(match step {
                Step::Append(text) => Some(("function_call_arguments.delta", json!({"delta": text}))),
                Step::Close => {
                    let name = self.toolbox.origin(name).name;
                    Some(("function_call_arguments.done", json!({"name": name, "arguments": block.text})))
                }
                _ => None,
            }),
            Kind::Reasoning if self.reasoning == Shown::Not => Vec::new(),
            Kind::Reasoning if self.reasoning == Shown::AsSummary => self.summary_events(reply, block, step),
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
        let whole_part = |name| (name, json!({"part": self.part(reply, block)}));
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

    fn summary_events(&self, reply: &Reply, block: &Block, step: Step) -> Vec<(&'static str, Value)> {
        let whole_part = |name| (name, json!({"part": self.part(reply, block)}));
        let mut events = match step {
            Step::Append(text) => vec![("reasoning_summary_text.delta", json!({"delta": text}))],
            Step::Close => {
                vec![
                    ("reasoning_summary_text.done", json!({"text": block.text})),
                    whole_part("reasoning_summary_part.done"),
                ]
            }
            _ => vec![whole_part("reasoning_summary_part.added")],
        };
        events.iter_mut().for_each(|(_, fields)| fields["summary_index"] = 0.into());
        events
    }

    fn part(&self, reply: &Reply, block: &Block) -> Value {
        if block.kind == Kind::Reasoning {
            let kind = if self.reasoning == Shown::AsSummary { "summary_text" } else { "reasoning_text" };
            return json!({"type": kind, "text": block.text});
        }
        let logprobs = openai::logprob_list(&reply.tokenizer, if block.closed { &reply.logprobs } else { &[] });
        json!({"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs})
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

fn response_id(reply: &Reply) -> String {
    format!("resp_{}", reply.id)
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
