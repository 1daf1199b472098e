//! A reply as the protocols see it: blocks of reasoning, text and calls that open, grow and close.

use std::sync::Arc;

use serde_json::{Value, json};
use strata_model::{Delta, Tokenizer};
use strata_runtime::{Event, Finish, TokenLogprobs};

pub(crate) struct Reply {
    /// The unique part of the response's id.
    pub id: String,
    /// The model's name as the request gave it.
    pub model: String,
    pub created: u64,
    pub prompt_tokens: usize,
    pub blocks: Vec<Block>,
    /// Those of the answer's tokens, if asked for.
    pub logprobs: Vec<TokenLogprobs>,
    /// Those of the prompt's tokens but the first, if asked for. Every token of the reply then has its own too.
    pub prompt_logprobs: Option<Vec<TokenLogprobs>>,
    pub tokenizer: Arc<Tokenizer>,
}

pub(crate) struct Block {
    pub kind: Kind,
    /// The unique part of the block's id.
    pub id: String,
    /// The text so far, or a call's arguments.
    pub text: String,
    /// A call that was cut off is never closed.
    pub closed: bool,
}

impl Block {
    /// A call's arguments, which are an empty object until they are whole.
    pub fn arguments(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| json!({}))
    }
}

#[derive(PartialEq)]
pub(crate) enum Kind {
    Reasoning,
    Text,
    /// A call to the function of this name.
    Call(String),
}

/// What has just happened to a reply. `Open`, `Append` and `Close` concern its last block.
#[derive(Clone, Copy)]
pub(crate) enum Step<'a> {
    /// The request has been accepted.
    Start,
    Open,
    Append(&'a str),
    Close,
    Finish(&'a Finish),
    /// Nothing has happened for a while.
    Heartbeat,
}

impl Reply {
    /// Takes in an event and reports each step that it causes. Returns how the reply ended, once it has.
    pub fn advance(&mut self, event: Event, mut report: impl FnMut(&Self, Step)) -> Option<Finish> {
        let (kind, text) = match event {
            Event::PromptLogprobs(more) => {
                self.prompt_logprobs.get_or_insert_default().extend(more);
                return None;
            }
            Event::Logprobs(logprobs) => {
                self.keep(logprobs);
                return None;
            }
            Event::Delta(Delta::Reasoning(text)) => (Some(Kind::Reasoning), text),
            Event::Delta(Delta::Text(text)) => (Some(Kind::Text), text),
            Event::Delta(Delta::CallStart { name }) => (Some(Kind::Call(name)), String::new()),
            Event::Delta(Delta::CallArguments(text)) => (None, text),
            Event::Delta(Delta::CallEnd) => {
                self.close(&mut report);
                return None;
            }
            Event::Finished(finish) => {
                if !matches!(self.open_kind(), Some(Kind::Call(_))) {
                    self.close(&mut report);
                }
                report(self, Step::Finish(&finish));
                return Some(finish);
            }
            _ => return None,
        };
        if let Some(kind) = kind.filter(|kind| self.open_kind() != Some(kind)) {
            self.close(&mut report);
            self.blocks.push(Block { kind, id: unique_id(), text: String::new(), closed: false });
            report(self, Step::Open);
        }
        if let Some(block) = self.blocks.last_mut().filter(|_| !text.is_empty()) {
            block.text.push_str(&text);
            report(self, Step::Append(&text));
        }
        None
    }

    /// The index of the last block, and the block.
    pub fn last(&self) -> (usize, &Block) {
        (self.blocks.len() - 1, self.blocks.last().expect("a block's steps come after it opens"))
    }

    /// The blocks that are whole.
    pub fn closed(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(|block| block.closed)
    }

    /// The text of all blocks of one kind.
    pub fn joined(&self, kind: Kind) -> String {
        self.blocks.iter().filter(|block| block.kind == kind).map(|block| block.text.as_str()).collect()
    }

    fn open_kind(&self) -> Option<&Kind> {
        self.blocks.last().filter(|block| !block.closed).map(|block| &block.kind)
    }

    fn close(&mut self, report: &mut impl FnMut(&Self, Step)) {
        if let Some(block) = self.blocks.last_mut().filter(|block| !block.closed) {
            block.closed = true;
            report(self, Step::Close);
        }
    }

    fn keep(&mut self, logprobs: TokenLogprobs) {
        let is_blank = self.tokenizer.bytes(logprobs.token).trim_ascii().is_empty();
        let pads_reasoning = is_blank && self.open_kind() == Some(&Kind::Reasoning);
        let is_unseen = logprobs.reasoning || pads_reasoning || self.tokenizer.is_control(logprobs.token);
        if !is_unseen || self.prompt_logprobs.is_some() {
            self.logprobs.push(logprobs);
        }
    }
}

/// An id is all that guards a stored response, so it comes from the system's secure generator.
pub(crate) fn unique_id() -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system provides random bytes");
    format!("{:032x}", u128::from_le_bytes(bytes))
}
