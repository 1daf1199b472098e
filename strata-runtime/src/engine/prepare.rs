//! Turns a request into a job for the scheduler: renders, tokenises and checks it, on the caller's thread.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use strata_kernels::ops::MAX_ALTERNATIVES;
use strata_model::grammar::CallFormat;
use strata_model::{Chat, ChatError, ChatTemplate, Model, Prompt, Tokenizer};

use super::defaults::Defaults;
use crate::constraint::Compiler;
use crate::error::invalid;
use crate::prompt::Gallery;
use crate::runner::{MAX_LOGIT_BIAS, Sampling, check_tokens};
use crate::{Error, Input, Request, Result, ToolChoice};

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_TOKENS: usize = 1024;
const MAX_STOP_BYTES: usize = 1024;
/// One place is kept for forbidding tool calls.
const MAX_BIASED_TOKENS: usize = MAX_LOGIT_BIAS - 1;

/// The parts of a model that deal in text.
pub(super) struct Frontend {
    pub tokenizer: Arc<Tokenizer>,
    template: Option<ChatTemplate>,
    /// Made on first use, since indexing a large vocabulary takes a while.
    pub compiler: OnceLock<Result<Compiler>>,
    pub call_format: OnceLock<Result<CallFormat, ChatError>>,
    pub gallery: Gallery,
    has_tower: bool,
    defaults: Defaults,
    pub vocabulary: usize,
}

impl Frontend {
    pub(super) fn new(model: &Model, max_pixels: usize) -> Result<Self> {
        Ok(Self {
            tokenizer: Arc::new(model.tokenizer()?),
            template: model.chat_template()?,
            compiler: OnceLock::new(),
            call_format: OnceLock::new(),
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
            Input::Infill { prefix, suffix } => {
                let [before, after, gap] = self.infill_markers()?;
                let [prefix, suffix] = [prefix, suffix].map(|text| self.tokenizer.encode_plain(text));
                [self.tokenizer.bos().as_slice(), &[before], &prefix, &[after], &suffix, &[gap]].concat()
            }
        };
        Ok(Prompt { tokens, ..Prompt::default() })
    }

    /// A conversation as the prompt of its next request will begin.
    pub(super) fn history(&self, chat: &Chat) -> Result<crate::prompt::Prompt> {
        self.gallery.outline(self.template()?.history(&self.tokenizer, chat)?)
    }

    pub(super) fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().ok_or(Error::NoChatTemplate)
    }

    /// Checks what does not depend on the prompt.
    pub(super) fn check(&self, request: &Request) -> Result<()> {
        let alternatives = MAX_ALTERNATIVES as usize;
        if request.max_tokens == Some(0) {
            return Err(invalid("the token limit must be at least 1"));
        }
        if request.max_tokens.is_some_and(|most| request.min_tokens > most) {
            return Err(invalid("min_tokens is above the token limit"));
        }
        if request.stop_tokens.len() > MAX_STOP_TOKENS {
            return Err(invalid(format!("at most {MAX_STOP_TOKENS} stop tokens are allowed")));
        }
        check_tokens(request.stop_tokens.iter().copied(), self.vocabulary)?;
        if request.logprobs.max(request.prompt_logprobs).is_some_and(|count| count > alternatives) {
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

    /// The tokens that mark the text before a gap, the text after it, and the gap.
    pub(super) fn infill_markers(&self) -> Result<[u32; 3]> {
        let find = |name: &str| {
            [format!("<|fim_{name}|>"), format!("<fim_{name}>")]
                .iter()
                .find_map(|text| self.tokenizer.added_token(text))
        };
        match ["prefix", "suffix", "middle"].map(find) {
            [Some(prefix), Some(suffix), Some(middle)] => Ok([prefix, suffix, middle]),
            _ => Err(invalid("this model has no fill-in-the-middle tokens, so it takes no suffix")),
        }
    }
}
