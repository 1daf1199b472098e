//! Splits a reply into reasoning, answer and tool calls while it is generated.
//!
//! `</think>`, `<tool_call>` and `</tool_call>` count only as the added tokens of those names, never when spelt out,
//! so a model can quote them. How the rest of the text is cut into tokens does not change the result.

mod call;
mod schema;
mod text;

use std::sync::Arc;

use call::{CallParser, NotACall};
use text::TextFilter;

use crate::{Detokenizer, Message, Role, Tokenizer, Tool, ToolCall};

/// The next piece of a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Delta {
    /// More of the reasoning.
    Reasoning(String),
    /// More of the answer.
    Text(String),
    /// A call begins.
    CallStart {
        /// The function's name.
        name: String,
    },
    /// More of the open call's arguments. The pieces of a finished call join to one JSON object.
    CallArguments(String),
    /// The open call is whole. A call that is cut off never gets this.
    CallEnd,
}

/// What a [`ReplyParser`] needs to know of the request.
#[derive(Clone, Debug, Default)]
pub struct ReplyOptions {
    /// Whether the reply starts inside the reasoning: [`Prompt::thinking`](crate::Prompt::thinking).
    pub thinking: bool,
    /// The tools on offer, whose schemas type the arguments. Without any, calls are plain text.
    pub tools: Vec<Tool>,
    /// Strings that end the reply when they occur in the answer.
    pub stop: Vec<String>,
    /// Takes the whole reply as the answer, as for a raw prompt.
    pub raw: bool,
}

/// A streaming parser for one reply.
pub struct ReplyParser {
    tokenizer: Arc<Tokenizer>,
    detokenizer: Detokenizer,
    tools: Arc<[Tool]>,
    raw: bool,
    thinking: bool,
    at_start: bool,
    reasoning: TextFilter,
    answer: TextFilter,
    call: Option<CallParser>,
    /// Reasoning from its first call on. It counts as calls only if the thinking is never closed.
    undecided: Option<Undecided>,
    deltas: Vec<Delta>,
    transcript: Transcript,
}

#[derive(Default)]
struct Undecided {
    as_text: String,
    /// Only the finished calls, and the reasoning around them.
    as_calls: Vec<Delta>,
    open_call: Vec<Delta>,
}

#[derive(Default)]
struct Transcript {
    reasoning: String,
    text: String,
    calls: Vec<ToolCall>,
    open_name: String,
    open_arguments: String,
}

impl ReplyParser {
    /// A parser at the start of a reply.
    pub fn new(tokenizer: Arc<Tokenizer>, options: ReplyOptions) -> Self {
        let ReplyOptions { thinking, tools, stop, raw } = options;
        let has_tools = !tools.is_empty() && !raw;
        let mut reasoning = TextFilter::new(Vec::new(), true);
        reasoning.skip_leading_space();
        Self {
            tokenizer,
            detokenizer: Detokenizer::default(),
            tools: if has_tools { tools.into() } else { Arc::default() },
            raw,
            thinking: thinking && !raw,
            at_start: true,
            reasoning,
            answer: TextFilter::new(stop, has_tools),
            call: None,
            undecided: None,
            deltas: Vec::new(),
            transcript: Transcript::default(),
        }
    }

    /// Reads the next token, and returns what has become certain.
    pub fn push(&mut self, token: u32) -> Vec<Delta> {
        if self.stopped_at().is_some() || self.tokenizer.is_control(token) {
            return Vec::new();
        }
        let tokenizer = self.tokenizer.clone();
        let bytes = tokenizer.bytes(token);
        if tokenizer.is_added(token) && !self.raw {
            let broken = self.detokenizer.finish();
            self.text(&broken);
            self.marker(&String::from_utf8_lossy(bytes));
        } else {
            let text = self.detokenizer.push(bytes);
            self.text(&text);
        }
        self.at_start = false;
        self.take_deltas()
    }

    /// Ends the reply and returns what was held back. `cut_off` says that a limit ended it, not the model.
    pub fn finish(&mut self, cut_off: bool) -> Vec<Delta> {
        // Half a character at a limit is an accident of counting tokens, not something that the model wrote.
        let broken = self.detokenizer.finish();
        if !cut_off {
            self.text(&broken);
            self.close_call();
        }
        if let Some(text) = self.call.take().and_then(CallParser::into_text).filter(|_| !cut_off) {
            self.plain(&text);
        }
        if let Some(undecided) = self.undecided.take() {
            let is_call = !cut_off && undecided.as_calls.contains(&Delta::CallEnd);
            for delta in if is_call { undecided.as_calls } else { vec![Delta::Reasoning(undecided.as_text)] } {
                match delta {
                    Delta::Reasoning(text) => self.plain(&text),
                    delta => self.deltas.push(delta),
                }
            }
        }
        let rest = self.answer.finish();
        self.deltas.push(Delta::Text(rest));
        self.take_deltas()
    }

    /// The stop string that ended the answer. Tokens after it are ignored.
    pub fn stopped_at(&self) -> Option<&str> {
        self.answer.stopped_at()
    }

    /// Whether the reply is inside its reasoning.
    pub fn is_thinking(&self) -> bool {
        self.thinking
    }

    /// The assistant's turn so far, without any unfinished call.
    pub fn message(&self) -> Message {
        let Transcript { reasoning, text, calls, .. } = &self.transcript;
        Message { reasoning: reasoning.clone(), calls: calls.clone(), ..Message::new(Role::Assistant, text) }
    }

    fn marker(&mut self, marker: &str) {
        match marker {
            "<think>" if self.at_start => self.thinking = true,
            "</think>" if self.thinking => {
                self.call = None;
                self.give_up_undecided();
                self.thinking = false;
                self.answer.skip_leading_space();
            }
            "<tool_call>" if !self.tools.is_empty() && !self.call.as_ref().is_some_and(CallParser::is_named) => {
                if let Some(text) = self.call.take().and_then(CallParser::into_text) {
                    self.plain(&text);
                }
                if self.thinking {
                    self.undecided.get_or_insert_default().as_text.push_str(marker);
                }
                self.call = Some(CallParser::new(self.tools.clone()));
            }
            "</tool_call>" if self.close_call() => {
                self.undecided.iter_mut().for_each(|undecided| undecided.as_text.push_str(marker));
            }
            _ => self.text(marker),
        }
    }

    fn text(&mut self, text: &str) {
        if let Some(undecided) = &mut self.undecided {
            undecided.as_text.push_str(text);
        }
        let Some(call) = &mut self.call else { return self.plain(text) };
        match call.push(text) {
            Ok(deltas) => self.call_deltas(deltas),
            Err(NotACall(text)) => {
                self.call = None;
                self.plain(&text);
                if self.undecided.as_ref().is_some_and(|undecided| !undecided.as_calls.contains(&Delta::CallEnd)) {
                    self.give_up_undecided();
                }
            }
        }
    }

    /// Text outside any call.
    fn plain(&mut self, text: &str) {
        match &mut self.undecided {
            Some(undecided) => undecided.as_calls.push(Delta::Reasoning(text.into())),
            None if self.thinking => self.deltas.push(Delta::Reasoning(self.reasoning.push(text))),
            None => self.deltas.push(Delta::Text(self.answer.push(text))),
        }
    }

    fn give_up_undecided(&mut self) {
        if let Some(undecided) = self.undecided.take() {
            self.plain(&undecided.as_text);
        }
    }

    fn close_call(&mut self) -> bool {
        let Some(deltas) = self.call.as_mut().and_then(CallParser::close) else { return false };
        self.call = None;
        self.call_deltas(deltas);
        true
    }

    fn call_deltas(&mut self, deltas: Vec<Delta>) {
        for delta in deltas {
            if let Some(undecided) = &mut self.undecided {
                undecided.open_call.push(delta);
                if undecided.open_call.last() == Some(&Delta::CallEnd) {
                    undecided.as_calls.append(&mut undecided.open_call);
                }
                continue;
            }
            if let Delta::CallStart { .. } = delta {
                let before = self.answer.finish();
                self.deltas.push(Delta::Text(before.trim_end().into()));
                self.answer.skip_leading_space();
            }
            self.deltas.push(delta);
        }
    }

    fn take_deltas(&mut self) -> Vec<Delta> {
        let mut deltas = std::mem::take(&mut self.deltas);
        deltas.retain(|delta| {
            !matches!(delta, Delta::Reasoning(text) | Delta::Text(text) | Delta::CallArguments(text) if text.is_empty())
        });
        deltas.iter().for_each(|delta| self.transcript.record(delta));
        deltas
    }
}

impl Transcript {
    fn record(&mut self, delta: &Delta) {
        match delta {
            Delta::Reasoning(text) => self.reasoning.push_str(text),
            Delta::Text(text) => self.text.push_str(text),
            Delta::CallStart { name } => self.open_name = name.clone(),
            Delta::CallArguments(text) => self.open_arguments.push_str(text),
            Delta::CallEnd => self.calls.push(ToolCall {
                name: std::mem::take(&mut self.open_name),
                arguments: serde_json::from_str(&std::mem::take(&mut self.open_arguments)).unwrap_or_default(),
            }),
        }
    }
}
