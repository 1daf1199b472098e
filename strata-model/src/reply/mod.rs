//! Splits a reply into reasoning, answer and tool calls while it is generated.
//!
//! `</think>`, `<tool_call>` and `</tool_call>` count only as the added tokens of those names, never when spelt out,
//! so a model can quote them. A call that lacks its opening token counts once its closing token has come. How the
//! rest of the text is cut into tokens does not change the result.

mod text;

use std::sync::Arc;

use text::TextFilter;

use crate::grammar::call::{CALL, CALL_END, CallParser, NotACall};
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
    /// No stop string counts that ends within this many tokens.
    pub min_tokens: usize,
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
    tokens: usize,
    min_tokens: usize,
    reasoning: TextFilter,
    answer: TextFilter,
    call: Option<OpenCall>,
    /// Reasoning from its first call on. It counts as calls only if the thinking is never closed.
    undecided: Option<Undecided>,
    deltas: Vec<Delta>,
    transcript: Transcript,
}

struct OpenCall {
    parser: CallParser,
    /// Whether it began with its token.
    is_opened: bool,
    /// Its deltas, if they must wait for its end, because it is in the reasoning or lacks its opening token.
    withheld: Option<Vec<Delta>>,
    /// As the model wrote it, while it may still turn out to be text.
    written: String,
}

impl OpenCall {
    fn is_certain(&self) -> bool {
        self.withheld.is_none() && self.parser.is_named()
    }
}

#[derive(Default)]
struct Undecided {
    as_text: String,
    /// The calls, and the reasoning around them.
    as_calls: Vec<Delta>,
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
        let ReplyOptions { thinking, tools, stop, min_tokens, raw } = options;
        let has_tools = !tools.is_empty() && !raw;
        let mut reasoning = TextFilter::new(Vec::new(), true);
        reasoning.skip_leading_space();
        Self {
            tokenizer,
            detokenizer: Detokenizer::default(),
            tools: if has_tools { tools.into() } else { Arc::default() },
            raw,
            thinking: thinking && !raw,
            tokens: 0,
            min_tokens,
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
        if self.stopped_at().is_some() {
            return Vec::new();
        }
        self.tokens += 1;
        self.answer.heeds_stops = self.tokens > self.min_tokens;
        let tokenizer = self.tokenizer.clone();
        let bytes = tokenizer.bytes(token);
        if tokenizer.is_control(token) {
            let text = String::from_utf8_lossy(bytes);
            if !self.thinking && !self.call.as_ref().is_some_and(OpenCall::is_certain) && self.answer.awaits(&text) {
                self.give_up_call();
                self.deltas.push(Delta::Text(self.answer.push_unseen(&text)));
            }
        } else if tokenizer.is_added(token) && !self.raw {
            let broken = self.detokenizer.finish();
            self.text(&broken);
            self.marker(&String::from_utf8_lossy(bytes));
        } else {
            let text = self.detokenizer.push(bytes);
            self.text(&text);
        }
        self.take_deltas()
    }

    /// Ends the reply and returns what was held back. `cut_off` says that a limit ended it, not the model.
    pub fn finish(&mut self, cut_off: bool) -> Vec<Delta> {
        // Half a character at a limit is an accident of counting tokens, not something that the model wrote.
        let broken = self.detokenizer.finish();
        if !cut_off {
            self.text(&broken);
        }
        let is_opened = self.call.as_ref().is_some_and(|call| call.is_opened);
        if is_opened && !cut_off {
            self.close_call("");
        }
        if is_opened && cut_off && !self.thinking {
            self.call = None;
        }
        self.give_up_call();
        if let Some(undecided) = self.undecided.take() {
            for delta in if cut_off { vec![Delta::Reasoning(undecided.as_text)] } else { undecided.as_calls } {
                match delta {
                    Delta::Reasoning(text) => self.plain(&text),
                    delta => self.call_deltas(vec![delta]),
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
            "<think>" if self.tokens == 1 => self.thinking = true,
            "</think>" if self.thinking => {
                self.give_up_call();
                if let Some(undecided) = self.undecided.take() {
                    self.plain(&undecided.as_text);
                }
                self.thinking = false;
                self.answer.skip_leading_space();
            }
            CALL if !self.tools.is_empty() && !self.call.as_ref().is_some_and(|call| call.parser.is_named()) => {
                self.give_up_call();
                self.open_call(marker);
            }
            CALL_END if self.close_call(marker) => {}
            _ => self.text(marker),
        }
    }

    fn text(&mut self, mut text: &str) {
        while let Some(first) = text.chars().next() {
            let Some(call) = &mut self.call else {
                let tag = text.find('<').filter(|_| !self.tools.is_empty());
                let (plain, rest) = text.split_at(tag.unwrap_or(text.len()));
                self.plain(plain);
                if tag.is_some() {
                    self.open_call("");
                }
                text = rest;
                continue;
            };
            // One character at a time, so that where a call turns out to be text does not depend on the tokens.
            let (piece, rest) = text.split_at(if call.is_certain() { text.len() } else { first.len_utf8() });
            match call.parser.push(piece) {
                Ok(deltas) => {
                    text = rest;
                    call.written.push_str(if call.is_certain() { "" } else { piece });
                    match &mut call.withheld {
                        Some(withheld) => withheld.extend(deltas),
                        None => self.call_deltas(deltas),
                    }
                }
                Err(NotACall) => self.give_up_call(),
            }
        }
    }

    /// Text outside any call.
    fn plain(&mut self, text: &str) {
        match &mut self.undecided {
            Some(undecided) => {
                undecided.as_text.push_str(text);
                undecided.as_calls.push(Delta::Reasoning(text.into()));
            }
            None if self.thinking => self.deltas.push(Delta::Reasoning(self.reasoning.push(text))),
            None => self.deltas.push(Delta::Text(self.answer.push(text))),
        }
    }

    /// `marker` is empty for a call without its opening token.
    fn open_call(&mut self, marker: &str) {
        let is_doubtful = self.thinking || marker.is_empty();
        self.call = Some(OpenCall {
            parser: CallParser::new(self.tools.clone(), is_doubtful),
            is_opened: !marker.is_empty(),
            withheld: is_doubtful.then(Vec::new),
            written: marker.into(),
        });
    }

    /// Passes an open call on as the text that it was written as, unless it has been reported as a call.
    fn give_up_call(&mut self) {
        if let Some(call) = self.call.take().filter(|call| !call.is_certain()) {
            self.plain(&call.written);
        }
    }

    fn close_call(&mut self, marker: &str) -> bool {
        let Some(last) = self.call.as_mut().and_then(|call| call.parser.close()) else { return false };
        let Some(OpenCall { withheld, written, .. }) = self.call.take() else { return false };
        let deltas = [withheld.unwrap_or_default(), last].concat();
        if self.thinking {
            let undecided = self.undecided.get_or_insert_default();
            undecided.as_text.extend([&written, marker]);
            undecided.as_calls.extend(deltas);
        } else {
            self.call_deltas(deltas);
        }
        true
    }

    fn call_deltas(&mut self, deltas: Vec<Delta>) {
        for delta in deltas {
            match (self.deltas.last_mut(), delta) {
                (Some(Delta::CallArguments(text)), Delta::CallArguments(more)) => text.push_str(&more),
                (_, delta @ Delta::CallStart { .. }) => {
                    let before = self.answer.finish();
                    self.deltas.extend([Delta::Text(before.trim_end().into()), delta]);
                    self.answer.skip_leading_space();
                }
                (_, delta) => self.deltas.push(delta),
            }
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
