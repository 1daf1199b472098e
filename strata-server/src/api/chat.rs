//! OpenAI's Chat Completions.

use serde_json::{Value, json};
use strata_model::Chat;
use strata_runtime::{Finish, Request, ToolChoice};

use super::history::{History, arguments, parts};
use super::toolbox::{Toolbox, custom_arguments, custom_input};
use super::{openai, settings};
use crate::body::Field;
use crate::error::{Dialect, Result};
use crate::reply::{Block, Kind, Reply, Step};
use crate::respond::Protocol;

pub(super) struct ChatCompletions {
    toolbox: Toolbox,
    include_usage: bool,
    /// How many of the reply's log probabilities have been streamed, if they were asked for.
    logprobs_sent: Option<usize>,
    calls_opened: usize,
}

pub(super) fn read_chat(body: &Field) -> Result<(Chat, Toolbox, ToolChoice)> {
    let mut history = History::default();
    for message in History::entries(&body.at("messages"))? {
        let (role, content) = (message.at("role"), message.at("content"));
        if let "tool" | "function" = role.required()? {
            history.result(&message.at("tool_call_id"), parts(&content)?)?;
            continue;
        }
        history.say(&role, &content)?;
        if *role.value == "assistant" {
            let reasoning = message.at("reasoning_content").or(message.at("reasoning"));
            history.assistant().reasoning += reasoning.or_default()?;
            for call in message.at("tool_calls").items()? {
                let (tool, arguments) = match call.kind() {
                    "custom" => (call.at("custom"), custom_arguments(&call.at("custom").at("input"))?),
                    _ => (call.at("function"), arguments(&call.at("function").at("arguments"))?),
                };
                history.call(call.at("id").or_default()?, tool.at("name").required()?, arguments);
            }
        }
    }
    let mut toolbox = Toolbox::read(&body.at("tools"))?;
    let choice = toolbox.choose(&body.at("tool_choice"))?;
    let chat = settings::chat(body, history.finish(), std::mem::take(&mut toolbox.tools), None)?;
    Ok((chat, toolbox, choice))
}

impl Protocol for ChatCompletions {
    const DIALECT: Dialect = Dialect::OpenAi;
    const NAMES_EVENTS: bool = false;

    fn read(body: &Field) -> Result<(Self, Request)> {
        let (chat, toolbox, tool_choice) = read_chat(body)?;
        let alternatives = body.at("top_logprobs").or_default()?;
        let request = Request {
            tool_choice,
            json_schema: settings::schema(&body.at("response_format"))?,
            logprobs: body.at("logprobs").or_default::<bool>()?.then_some(alternatives),
            ..settings::request(body, chat.into())?
        };
        let include_usage = body.at("stream_options").at("include_usage").or_default()?;
        Ok((Self { toolbox, include_usage, logprobs_sent: request.logprobs.map(|_| 0), calls_opened: 0 }, request))
    }

    fn events(&mut self, reply: &Reply, step: Step) -> Vec<Value> {
        let delta = match step {
            Step::Start => json!({"role": "assistant", "content": ""}),
            Step::Heartbeat => return Vec::new(),
            Step::Finish(finish) => {
                let last = self.chunk(reply, json!({}), Some(openai::finish_reason(finish)));
                return openai::final_chunks(last, finish, self.include_usage);
            }
            Step::Open | Step::Append(_) | Step::Close => match self.block_delta(reply.last().1, step) {
                Some(delta) => delta,
                None => return Vec::new(),
            },
        };
        vec![self.chunk(reply, delta, None)]
    }

    fn whole(&self, reply: &Reply, finish: &Finish) -> Value {
        let (text, reasoning) = (reply.joined(Kind::Text), reply.joined(Kind::Reasoning));
        let calls = reply.closed().filter_map(|block| match &block.kind {
            Kind::Call(name) => Some(self.call(block, name)),
            _ => None,
        });
        let calls: Vec<_> = calls.collect();
        let content = (calls.is_empty() || !text.is_empty()).then_some(text);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        let (logprobs, reason) = (self.unsent_logprobs(reply), openai::finish_reason(finish));
        let choices = json!([{"index": 0, "message": message, "logprobs": logprobs, "finish_reason": reason}]);
        openai::with_usage(openai::envelope(reply, "chatcmpl", "chat.completion", choices), finish)
    }
}

impl ChatCompletions {
    fn block_delta(&mut self, block: &Block, step: Step) -> Option<Value> {
        let mut call = match (&block.kind, step) {
            (Kind::Reasoning, Step::Append(text)) => return Some(json!({"reasoning_content": text})),
            (Kind::Text, Step::Append(text)) => return Some(json!({"content": text})),
            (Kind::Call(name), Step::Open) => {
                self.calls_opened += 1;
                self.call(block, name)
            }
            (Kind::Call(name), Step::Append(text)) if !self.toolbox.origin(name).is_custom => {
                json!({"function": {"arguments": text}})
            }
            (Kind::Call(name), Step::Close) if self.toolbox.origin(name).is_custom => {
                json!({"custom": {"input": custom_input(&block.text)}})
            }
            _ => return None,
        };
        call["index"] = (self.calls_opened - 1).into();
        Some(json!({"tool_calls": [call]}))
    }

    fn call(&self, block: &Block, name: &str) -> Value {
        let id = format!("call_{}", block.id);
        if self.toolbox.origin(name).is_custom {
            json!({"id": id, "type": "custom", "custom": {"name": name, "input": custom_input(&block.text)}})
        } else {
            json!({"id": id, "type": "function", "function": {"name": name, "arguments": block.text}})
        }
    }

    fn chunk(&mut self, reply: &Reply, delta: Value, finish_reason: Option<&str>) -> Value {
        let logprobs = self.unsent_logprobs(reply);
        self.logprobs_sent = self.logprobs_sent.map(|_| reply.logprobs.len());
        let choices = json!([{"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}]);
        openai::envelope(reply, "chatcmpl", "chat.completion.chunk", choices)
    }

    fn unsent_logprobs(&self, reply: &Reply) -> Option<Value> {
        let unsent = &reply.logprobs[self.logprobs_sent?..];
        Some(json!({"content": openai::logprob_list(&reply.tokenizer, unsent), "refusal": null}))
    }
}
