//! Turns a request into a job for the scheduler: renders, tokenises and checks it, on the caller's thread.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use strata_kernels::ops::MAX_ALTERNATIVES;
use strata_model::{Chat, ChatTemplate, Model, Prompt, Tokenizer, Tool};

use super::defaults::Defaults;
use crate::constraint::{Calls, Constraint, Grammars, Phase};
use crate::error::invalid;
use crate::prompt::Gallery;
use crate::runner::{MAX_LOGIT_BIAS, Sampling, check_tokens};
use crate::{Error, Input, Request, Result, ToolChoice};

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
/// One place is kept for forbidding tool calls.
const MAX_BIASED_TOKENS: usize = MAX_LOGIT_BIAS - 1;

/// The parts of a model that deal in text.
pub(super) struct Frontend {
    pub tokenizer: Arc<Tokenizer>,
    template: Option<ChatTemplate>,
    /// Made on first use, since indexing a large vocabulary takes a while.
    grammars: OnceLock<Result<Grammars>>,
    pub gallery: Gallery,
    has_tower: bool,
    defaults: Defaults,
    vocabulary: usize,
}

impl Frontend {
    pub(super) fn new(model: &Model, max_pixels: usize) -> Result<Self> {
        Ok(Self {
            tokenizer: Arc::new(model.tokenizer()?),
            template: model.chat_template()?,
            grammars: OnceLock::new(),
            gallery: Gallery::new(max_pixels),
            has_tower: model.vision.is_some(),
            defaults: Defaults::of(model),
            vocabulary: model.vocabulary,
        })
    }

    pub(super) fn prompt(&self, input: &Input) -> Result<Prompt> {
        let tokens = match input {
            Input::Chat(chat)
                if !self.has_tower && chat.messages.iter().any(|turn| turn.pictures().next().is_some()) =>
            {
                return Err(Error::NoVisionTower);
            }
            Input::Chat(chat) => return Ok(self.template()?.prompt(&self.tokenizer, chat)?),
            Input::Text(text) => self.tokenizer.encode_prompt(text),
            Input::Tokens(tokens) => tokens.clone(),
        };
        Ok(Prompt { tokens, ..Prompt::default() })
    }

    /// A conversation as the prompt of its next request will begin.
    pub(super) fn history(&self, chat: &Chat) -> Result<crate::prompt::Prompt> {
        self.gallery.outline(self.template()?.history(&self.tokenizer, chat)?)
    }

    fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().ok_or(Error::NoChatTemplate)
    }

    /// Checks what does not depend on the prompt.
    pub(super) fn check(&self, request: &Request) -> Result<()> {
        let alternatives = MAX_ALTERNATIVES as usize;
        if request.max_tokens == Some(0) {
            return Err(invalid("the token limit must be at least 1"));
        }
        if request.logprobs.is_some_and(|count| count > alternatives) {
            return Err(invalid(format!("at most {alternatives} alternatives can be given with each log probability")));
        }
        if request.stop.len() > MAX_STOP_STRINGS || request.stop.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            return Err(invalid(format!(
                "at most {MAX_STOP_STRINGS} stop strings of {MAX_STOP_BYTES} bytes are allowed"
            )));
        }
        let bias = &request.sampling.logit_bias;
        if bias.len() > MAX_BIASED_TOKENS || bias.iter().any(|&(_, bias)| bias.is_nan() || bias == f32::INFINITY) {
            return Err(invalid(format!("logit_bias takes at most {MAX_BIASED_TOKENS} tokens, each with a number")));
        }
        Ok(check_tokens(bias.iter().map(|&(token, _)| token), self.vocabulary)?)
    }

    pub(super) fn sampling(&self, request: &Request, prompt: &Prompt) -> Result<Sampling> {
        let direct = matches!(request.input, Input::Chat(_)) && !prompt.thinking;
        let sampling = self.defaults.apply(&request.sampling, direct)?;
        let mut bias: BTreeMap<u32, f32> = request.sampling.logit_bias.iter().copied().collect();
        if request.tool_choice == ToolChoice::None {
            bias.extend(self.tokenizer.added_token("<tool_call>").map(|token| (token, f32::NEG_INFINITY)));
        }
        Ok(Sampling { logit_bias: bias.into_iter().collect(), top_logprobs: request.logprobs, ..sampling })
    }

    pub(super) fn constraint(&self, request: &Request, prompt: &Prompt) -> Result<Option<Constraint>> {
        let marker = |text| self.tokenizer.added_token(text);
        let offered = tools(request);
        let forced = matches!(request.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let callable: Vec<&Tool> = match &request.tool_choice {
            ToolChoice::Named(name) => offered.iter().filter(|tool| tool.name == *name).collect(),
            _ => offered.iter().collect(),
        };
        let markers = marker("<tool_call>").zip(marker("</tool_call>"));
        if forced && callable.is_empty() {
            return Err(invalid("tool_choice asks for a tool that is not among the request's tools"));
        }
        if forced && markers.is_none() {
            return Err(invalid("this model has no tool call format to enforce: leave tool_choice on auto"));
        }
        let calls = markers.filter(|_| !callable.is_empty()).map(|markers| Calls { tools: callable, markers });
        let schema = request.json_schema.as_ref().filter(|_| !forced);

        let phase = match marker("</think>").filter(|_| prompt.thinking) {
            Some(close) => Phase::Thinking { close, budget: request.thinking_budget.unwrap_or(usize::MAX) },
            None => Phase::Answering,
        };
        let mut matcher = None;
        if forced || schema.is_some() {
            let grammars = self.grammars.get_or_init(|| Grammars::new(&self.tokenizer, self.vocabulary));
            let grammars = grammars.as_ref().map_err(|error| invalid(error.to_string()))?;
            matcher = Some(grammars.compile(schema, calls.as_ref(), phase != Phase::Answering)?);
        }
        let single = !request.parallel_tool_calls || matches!(request.tool_choice, ToolChoice::Named(_));
        let last_call_end = calls.filter(|_| single).map(|calls| calls.markers.1);
        let needed = matcher.is_some() || last_call_end.is_some() || request.thinking_budget.is_some();
        let stop_tokens = self.tokenizer.stop_ids().to_vec();
        Ok(needed.then_some(Constraint { vocabulary: self.vocabulary, stop_tokens, phase, matcher, last_call_end }))
    }
}

/// The tools that the reply may call.
pub(super) fn tools(request: &Request) -> &[Tool] {
    match &request.input {
        Input::Chat(chat) if request.tool_choice != ToolChoice::None => &chat.tools,
        _ => &[],
    }
}
