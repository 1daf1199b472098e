//! Turns a [`Chat`] into a [`Prompt`] through the model's own template.
//!
//! The template runs unchanged. What it would refuse, though clients commonly send it, is adapted on the way in.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};

use super::jinja::Jinja;
use super::mask::{Mask, SYSTEM_MARK, unmask};
use crate::files::{read_optional_json, read_optional_text};
use crate::gguf::Metadata;
use crate::tokenizer::Piece;
use crate::{Chat, ChatError, Message, Model, Part, Prompt, Role, Tokenizer, Tool};

const PICTURE_PLACEHOLDER: &str = "<|image_pad|>";

/// A model's chat template.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    source: Arc<str>,
    /// A model whose template does not compile still serves raw text, so the error waits for a chat.
    jinja: Result<Jinja, ChatError>,
    takes_late_system: bool,
    /// What the template appends to ask for a reply.
    reply_header: String,
    /// Some models have a second template, named `tool_use`, for chats with tools.
    for_tools: Option<Arc<Self>>,
}

impl Model {
    /// The model's chat template. Base models have none. One that does not compile is given too, and fails each chat.
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>, ChatError> {
        let own = || self.folder().map_or_else(|| ChatTemplate::from_gguf(self.metadata()), ChatTemplate::from_folder);
        self.template.get_or_init(own).clone()
    }
}

impl ChatTemplate {
    /// Compiles a Jinja template.
    pub fn new(source: &str) -> Result<Self, ChatError> {
        let template = Self::lenient(source);
        template.jinja.as_ref().map_err(ChatError::clone)?;
        Ok(template)
    }

    fn lenient(source: &str) -> Self {
        let jinja = Jinja::compile(source);
        let late = "a late instruction";
        let takes_late_system = probe(&jinja, json!({"messages": [turn("user", "a"), turn("system", late)]}))
            .is_some_and(|text| text.contains(late));
        let [without, with] = [false, true].map(|ask| probe(&jinja, json!({"add_generation_prompt": ask})));
        let reply_header = with.zip(without).and_then(|(with, without)| with.strip_prefix(&without).map(String::from));
        let reply_header = reply_header.unwrap_or_default();
        Self { source: source.into(), jinja, takes_late_system, reply_header, for_tools: None }
    }

    /// A model's own templates, by the names that `transformers` gives them.
    fn of_model(default: Option<&str>, tool_use: Option<&str>) -> Option<Self> {
        let for_tools = tool_use.map(|source| Arc::new(Self::lenient(source)));
        let template = Self { for_tools, ..Self::lenient(default.or(tool_use)?) };
        if let Err(error) = &template.jinja {
            tracing::warn!("this model takes only raw text unless it is given another template, since {error}");
        }
        Some(template)
    }

    /// The template in a GGUF's metadata, as [`Model::chat_template`] gives it.
    pub fn from_gguf(metadata: &Metadata) -> Result<Option<Self>, ChatError> {
        let source = |key| metadata.get(key).map_err(failed);
        Ok(Self::of_model(source("tokenizer.chat_template")?, source("tokenizer.chat_template.tool_use")?))
    }

    /// The same from a Hugging Face folder's `chat_template.jinja` or `tokenizer_config.json`.
    pub fn from_folder(folder: &Path) -> Result<Option<Self>, ChatError> {
        let file = |name| read_optional_text(&folder.join(name)).map_err(failed);
        if let Some(source) = file("chat_template.jinja")? {
            return Ok(Self::of_model(Some(&source), file("additional_chat_templates/tool_use.jinja")?.as_deref()));
        }
        let config = read_optional_json(&folder.join("tokenizer_config.json")).map_err(failed)?;
        let listed = &config["chat_template"];
        let named = |name: &str| listed.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str();
        Ok(Self::of_model(listed.as_str().or_else(|| named("default")), named("tool_use")))
    }

    /// The template that takes this one's place for `chat`, if there is one.
    fn substitute(&self, chat: &Chat) -> Option<&Self> {
        self.for_tools.as_deref().filter(|_| !chat.tools.is_empty())
    }

    /// The Jinja source.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The levels of reasoning effort that the template tells apart, lowest first. Most templates have none.
    pub fn efforts(&self) -> Vec<&'static str> {
        let with = |level| Some((level, probe(&self.jinja, json!({"reasoning_effort": level}))?));
        // Of two names for one level, the higher is kept.
        let mut levels: Vec<_> = ["xhigh", "high", "medium", "low"].into_iter().filter_map(with).collect();
        levels.dedup_by(|lower, higher| lower.1 == higher.1);
        if levels.len() < 2 { Vec::new() } else { levels.into_iter().rev().map(|(level, _)| level).collect() }
    }

    /// Runs the template on an object of variables, adapting nothing.
    pub fn render(&self, variables: &Value) -> Result<String, ChatError> {
        self.jinja.as_ref().map_err(ChatError::clone)?.render(variables)
    }

    /// The prompt that asks for the next reply in `chat`.
    pub fn prompt(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<Prompt, ChatError> {
        if let Some(template) = self.substitute(chat) {
            return template.prompt(tokenizer, chat);
        }
        // Any text is valid Jinja, so a template's name or a wrong file would otherwise become the whole prompt.
        if self.jinja.is_ok() && !self.source.contains("messages") {
            return Err(ChatError::Template("it never reads `messages`, so it is no chat template".into()));
        }
        let mask = Mask::new(tokenizer);
        let (messages, opening) = match chat.messages.split_last() {
            Some((last, earlier)) if last.role == Role::Assistant && last.calls.is_empty() => (earlier, last.text()),
            _ => (&chat.messages[..], String::new()),
        };
        let mut variables = self.variables(tokenizer, &mask, chat, messages);
        variables["add_generation_prompt"] = true.into();
        if !opening.is_empty() {
            variables["enable_thinking"] = false.into();
        }
        let mut text = self.render(&variables)?;
        // The thinking that led to the opening goes where the template has left a block empty.
        if let Some(begun) = chat.messages.get(messages.len()).filter(|_| !opening.is_empty())
            && let Some(head) = text.strip_suffix("\n</think>\n\n").filter(|head| head.ends_with("<think>\n"))
        {
            text = format!("{head}{}\n</think>\n\n", mask.text(begun.reasoning.trim()));
        }
        self.encode(tokenizer, text + &mask.text(&opening), messages)
    }

    /// The turns of `chat` as a later prompt will spell them, without asking for a reply.
    pub fn history(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<Prompt, ChatError> {
        if let Some(template) = self.substitute(chat) {
            return template.history(tokenizer, chat);
        }
        let mut variables = self.variables(tokenizer, &Mask::new(tokenizer), chat, &chat.messages);
        variables["add_generation_prompt"] = false.into();
        self.encode(tokenizer, self.render(&variables)?, &chat.messages)
    }

    fn variables(&self, tokenizer: &Tokenizer, mask: &Mask, chat: &Chat, messages: &[Message]) -> Value {
        let mut variables = Value::from(mask.object(&chat.variables));
        let (bos, eos) = tokenizer.end_texts();
        variables["bos_token"] = bos.into();
        variables["eos_token"] = eos.into();
        variables["messages"] = self.messages(mask, messages).into();
        variables["tools"] = match &chat.tools[..] {
            [] => Value::Null,
            tools => tools.iter().map(|tool| mask.json(&tool_json(tool))).collect(),
        };
        let effort = chat.effort.as_deref();
        if let Some(thinking) = chat.thinking.or((effort == Some("none")).then_some(false)) {
            variables["enable_thinking"] = thinking.into();
        }
        if let Some(effort) = effort.and_then(|effort| self.nearest_effort(effort)) {
            variables["reasoning_effort"] = effort.into();
        }
        variables
    }

    fn nearest_effort(&self, effort: &str) -> Option<&'static str> {
        let candidates: &[&str] = match effort {
            "minimal" | "low" => &["low"],
            "medium" => &["medium"],
            "high" => &["high", "xhigh"],
            "xhigh" | "max" => &["xhigh", "high"],
            _ => &[],
        };
        candidates.iter().copied().find(|level| probe(&self.jinja, json!({"reasoning_effort": level})).is_some())
    }

    fn messages(&self, mask: &Mask, messages: &[Message]) -> Vec<Value> {
        let is_instruction = |message: &Message| message.role == Role::System && message.pictures().next().is_none();
        let (leading, rest) = messages.split_at(messages.iter().take_while(|message| is_instruction(message)).count());
        let system = match leading {
            [] => None,
            [only] => Some(only.text()),
            several => {
                let texts = several.iter().map(|message| message.text().trim().to_owned());
                Some(texts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n"))
            }
        };
        let mut calls = CallIds::default();
        let rest = rest.iter().map(|message| {
            let disguised = message.role == Role::System && !(self.takes_late_system && is_instruction(message));
            let mut json = message_json(mask, message, disguised);
            calls.link(&mut json);
            json
        });
        system.map(|text| turn("system", &mask.text(&text))).into_iter().chain(rest).collect()
    }

    fn encode(&self, tokenizer: &Tokenizer, mut text: String, messages: &[Message]) -> Result<Prompt, ChatError> {
        if messages.is_empty() {
            return Err(ChatError::Refused("the chat has no message to answer".into()));
        }
        if text.contains(SYSTEM_MARK) {
            text = text.replace(&format!("user\n{SYSTEM_MARK}"), "system\n");
        }
        let turn_start = match tokenizer.pieces(&self.reply_header).first() {
            Some(&Piece::Added(id)) => Some(id),
            _ => None,
        };
        let placeholder = tokenizer.added_token(PICTURE_PLACEHOLDER);
        let mut prompt = Prompt { thinking: text.trim_end().ends_with("<think>"), ..Prompt::default() };
        let mut places = Vec::new();
        for piece in tokenizer.pieces(&text) {
            match piece {
                Piece::Text(text) => tokenizer.append_plain(&unmask(text), &mut prompt.tokens),
                Piece::Added(id) => {
                    let index = prompt.tokens.len();
                    if Some(id) == turn_start && index > 0 {
                        prompt.boundaries.push(index);
                    }
                    if Some(id) == placeholder {
                        places.push(index);
                    }
                    prompt.tokens.push(id);
                }
            }
        }
        let pictures: Vec<_> = messages.iter().flat_map(Message::pictures).cloned().collect();
        if pictures.len() != places.len() {
            return Err(ChatError::Refused(
                "this model's chat format has no place for pictures; send text only".into(),
            ));
        }
        prompt.pictures = places.into_iter().zip(pictures).collect();
        Ok(prompt)
    }
}

fn failed(error: crate::Error) -> ChatError {
    ChatError::Template(error.to_string())
}

/// Renders a one-line chat with `overrides`, to learn what the template accepts.
fn probe(jinja: &Result<Jinja, ChatError>, overrides: Value) -> Option<String> {
    let mut variables = json!({"messages": [turn("user", "a")], "bos_token": "", "eos_token": ""});
    variables.as_object_mut()?.extend(overrides.as_object()?.clone());
    jinja.as_ref().ok()?.render(&variables).ok()
}

fn turn(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}

/// A `disguised` system message goes in as a user's, marked so that its header can be put right afterwards.
fn message_json(mask: &Mask, message: &Message, disguised: bool) -> Value {
    let role = match message.role {
        Role::System if !disguised => "system",
        Role::System | Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    // Many templates take only strings, so a list is passed only where pictures need one.
    let content = if message.pictures().next().is_some() {
        let parts = message.parts.iter().map(|part| match part {
            Part::Text(text) => json!({"type": "text", "text": mask.text(text)}),
            Part::Picture(_) => json!({"type": "image"}),
        });
        parts.collect()
    } else if disguised {
        Value::from(SYSTEM_MARK.to_owned() + &mask.text(message.text().trim()))
    } else {
        mask.text(&message.text()).into()
    };
    let mut json = json!({"role": role});
    json["content"] = content;
    if !message.reasoning.is_empty() {
        // Templates know it by either name.
        json["reasoning_content"] = mask.text(&message.reasoning).into();
        json["thinking"] = json["reasoning_content"].clone();
    }
    if !message.calls.is_empty() {
        let calls = message.calls.iter().map(|call| {
            let function = json!({"name": mask.text(&call.name), "arguments": mask.object(&call.arguments)});
            json!({"id": null, "type": "function", "function": function})
        });
        json["tool_calls"] = calls.collect();
    }
    json
}

/// Gives calls the ids that some templates print or check, and each result the id and name of its call.
#[derive(Default)]
struct CallIds {
    count: usize,
    unanswered: VecDeque<(Value, Value)>,
}

impl CallIds {
    fn link(&mut self, message: &mut Value) {
        if let Some(Value::Array(calls)) = message.get_mut("tool_calls") {
            self.unanswered.clear();
            for call in calls {
                self.count += 1;
                // Mistral's templates insist on nine letters or digits.
                call["id"] = format!("call{:05}", self.count).into();
                self.unanswered.push_back((call["id"].clone(), call["function"]["name"].clone()));
            }
        } else if message["role"] == "tool"
            && let Some((id, name)) = self.unanswered.pop_front()
        {
            (message["tool_call_id"], message["name"]) = (id, name);
        }
    }
}

fn tool_json(tool: &Tool) -> Value {
    let mut function = json!({"name": tool.name});
    if !tool.description.is_empty() {
        function["description"] = tool.description.clone().into();
    }
    if !tool.parameters.is_null() {
        function["parameters"] = tool.parameters.clone();
    }
    json!({"type": "function", "function": function})
}
