//! OpenAI's Chat Completions.

use std::collections::HashSet;

use serde_json::{Value, json};
use strata_model::Part;
use strata_runtime::{Finish, FinishReason, Request};

use super::content::Content;
use super::history::{Conversation, History, arguments};
use super::toolbox::{Form, Toolbox, custom_arguments, custom_input};
use super::unsupported::refuse_stored;
use super::{openai, settings, thinking};
use crate::body::Incoming;
use crate::error::{Dialect, Result};
use crate::field::Field;
use crate::reply::{Block, Kind, Reply, Step};
use crate::respond::Protocol;

#[derive(Clone)]
pub(super) struct ChatCompletions {
    toolbox: Toolbox,
    /// Whether the tools came as `functions`, the older form, whose reply has one `function_call`.
    is_legacy: bool,
    include_usage: bool,
    hides_reasoning: bool,
    /// How many of the reply's log probabilities have been streamed, if they were asked for.
    logprobs_sent: Option<usize>,
    has_begun: bool,
    calls_opened: usize,
}

fn read_conversation(body: &Field) -> Result<Conversation> {
    let messages: Vec<_> = History::entries(&body.at("messages"))?.collect();
    let users = messages.iter().filter(|message| message.at("role").text() == "user");
    let names: HashSet<_> = users.map(|user| user.at("name").text()).filter(|name| !name.is_empty()).collect();
    let mut history = History::default();
    refuse_stored(body)?;
    history.instruct(settings::system(body))?;
    for message in messages {
        let (role, content, name) = (message.at("role"), message.at("content"), message.at("name").text());
        match role.required()? {
            "tool" | "function" => history.result(&message.at("tool_call_id"), Content::read_result(&content)?)?,
            // Templates have no place for names, which matter only where they tell users apart.
            "user" if names.len() > 1 && !name.is_empty() => {
                let mut said = Content::read(&content)?;
                said.parts.insert(0, Part::Text(format!("{name}: ")));
                history.ask(said);
            }
            "assistant" => {
                history.answer_in_blocks(&thinking::of_message(&message)?, &content.or(message.at("refusal")))?;
                let legacy = Some(message.at("function_call")).filter(|call| !call.is_blank());
                for call in message.at("tool_calls").items()?.chain(legacy) {
                    let tool = call.any_of(&["function", "custom"]).or(call.clone());
                    let arguments = match call.kind() {
                        "custom" => custom_arguments(&tool.at("input"))?,
                        _ => arguments(&tool.at("arguments")),
                    };
                    history.call(call.at("id").text(), tool.at("name").required()?, arguments);
                }
            }
            _ => history.say(&role, &content)?,
        }
    }
    history.finish()
}

impl Protocol for ChatCompletions {
    const DIALECT: Dialect = Dialect::OpenAi;
    const NAMES_EVENTS: bool = false;

    fn read(incoming: &Incoming) -> Result<(Self, Request)> {
        let body = &incoming.body;
        let (tools, functions) = (body.at("tools"), body.at("functions"));
        let is_legacy = tools.is_blank() && !functions.is_blank();
        let mut toolbox = Toolbox::read(&tools.items()?.chain(functions.items()?).collect::<Vec<_>>())?;
        let mut request = settings::chat_request(incoming, read_conversation(body)?, &mut toolbox, |asked| asked)?;
        request.logprobs = settings::logprobs(body)?;
        request.parallel_tool_calls &= !is_legacy;
        let protocol = Self {
            toolbox,
            is_legacy,
            include_usage: body.at("stream_options.include_usage").or_default()?,
            hides_reasoning: thinking::is_hidden(body)?,
            logprobs_sent: request.logprobs.map(|_| 0),
            has_begun: false,
            calls_opened: 0,
        };
        Ok((protocol, request))
    }

    fn another_choice(&self) -> Option<Self> {
        Some(self.clone())
    }

    fn events(&mut self, reply: &Reply, step: Step) -> Vec<Value> {
        if matches!(step, Step::Start | Step::Heartbeat) {
            return Vec::new();
        }
        // Benchmarks take the first chunk for the end of the prefill, so it waits for the first token.
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        let mut chunks =
            Vec::from_iter(is_first.then(|| self.chunk(reply, json!({"role": "assistant", "content": ""}), None)));
        if let Step::Finish(finish) = step {
            let last = self.chunk(reply, json!({}), Some(self.finish_reason(finish)));
            chunks.extend(openai::final_chunks(last, finish, self.include_usage));
        } else if let Some(delta) = self.block_delta(reply.last().1, step) {
            chunks.push(self.chunk(reply, delta, None));
        }
        chunks
    }

    fn whole(&mut self, reply: &Reply, finish: &Finish) -> Value {
        let (text, reasoning) = (reply.joined(Kind::Text), reply.joined(Kind::Reasoning));
        let calls = reply.closed().filter_map(|block| match &block.kind {
            Kind::Call(name) => Some(self.call(block, name)),
            _ => None,
        });
        let calls: Vec<_> = calls.collect();
        let content = (calls.is_empty() || !text.is_empty()).then_some(text);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !reasoning.is_empty() && !self.hides_reasoning {
            message["reasoning_content"] = reasoning.into();
        }
        match calls.first() {
            Some(call) if self.is_legacy => message["function_call"] = call["function"].clone(),
            Some(_) => message["tool_calls"] = calls.into(),
            None => {}
        }
        let (logprobs, reason) = (self.unsent_logprobs(reply), self.finish_reason(finish));
        let choices = json!([{"index": 0, "message": message, "logprobs": logprobs, "finish_reason": reason}]);
        openai::with_usage(openai::envelope(reply, "chatcmpl", "chat.completion", choices), finish)
    }
}

impl ChatCompletions {
    fn block_delta(&mut self, block: &Block, step: Step) -> Option<Value> {
        let mut call = match (&block.kind, step) {
            (Kind::Reasoning, Step::Append(text)) if !self.hides_reasoning => {
                return Some(json!({"reasoning_content": text}));
            }
            (Kind::Text, Step::Append(text)) => return Some(json!({"content": text})),
            (Kind::Call(name), Step::Open) => {
                self.calls_opened += 1;
                self.call(block, name)
            }
            (Kind::Call(name), Step::Append(text)) if !self.is_custom(name) => {
                json!({"function": {"arguments": text}})
            }
            (Kind::Call(name), Step::Close) if self.is_custom(name) => {
                json!({"custom": {"input": custom_input(&block.text)}})
            }
            _ => return None,
        };
        if self.is_legacy {
            return Some(json!({"function_call": call["function"]}));
        }
        call["index"] = (self.calls_opened - 1).into();
        Some(json!({"tool_calls": [call]}))
    }

    fn is_custom(&self, name: &str) -> bool {
        self.toolbox.origin(name).form == Form::Custom
    }

    fn finish_reason(&self, finish: &Finish) -> &'static str {
        let is_legacy_call = self.is_legacy && finish.reason == FinishReason::ToolCalls;
        if is_legacy_call { "function_call" } else { openai::finish_reason(finish) }
    }

    fn call(&self, block: &Block, name: &str) -> Value {
        let id = format!("call_{}", block.id);
        if self.is_custom(name) {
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
