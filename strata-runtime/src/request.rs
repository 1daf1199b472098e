//! What a caller asks of the engine.

use serde_json::Value;
use strata_model::Chat;

/// The text to continue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Input {
    /// A conversation, rendered by the model's template. The reply is split into reasoning, text and tool calls.
    Chat(Chat),
    /// Raw text, in which special tokens are recognised. The reply is all text.
    Text(String),
    /// Token ids. The reply is all text.
    Tokens(Vec<u32>),
    /// The text on both sides of a gap, which the reply fills. The model must have fill-in-the-middle tokens.
    Infill {
        /// What comes before the gap.
        prefix: String,
        /// What comes after it.
        suffix: String,
    },
}

impl From<Chat> for Input {
    fn from(chat: Chat) -> Self {
        Self::Chat(chat)
    }
}

impl From<Vec<u32>> for Input {
    fn from(tokens: Vec<u32>) -> Self {
        Self::Tokens(tokens)
    }
}

/// How tokens are chosen. A setting left out takes the model's recommendation for the thinking mode.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SamplingOptions {
    /// Zero always takes the most likely token.
    pub temperature: Option<f32>,
    /// Keeps this many of the most likely tokens. Zero keeps all.
    pub top_k: Option<u32>,
    /// Keeps the most likely tokens up to this total probability.
    pub top_p: Option<f32>,
    /// Drops tokens less likely than this share of the best one.
    pub min_p: Option<f32>,
    /// Subtracted from the logit of every token already in the reply.
    pub presence_penalty: Option<f32>,
    /// Subtracted from a token's logit for each time it is in the reply.
    pub frequency_penalty: Option<f32>,
    /// Divides the positive logits of repeated tokens and multiplies the negative ones.
    pub repetition_penalty: Option<f32>,
    /// The same seed gives the same reply. Random if left out.
    pub seed: Option<u64>,
    /// Added to these tokens' logits. Negative infinity forbids a token.
    pub logit_bias: Vec<(u32, f32)>,
}

impl SamplingOptions {
    /// Always takes the most likely token.
    pub fn greedy() -> Self {
        Self { temperature: Some(0.0), ..Self::default() }
    }
}

/// Whether the reply calls the chat's tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It calls none.
    None,
    /// It calls at least one, with arguments that fit the schema.
    Required,
    /// It calls this one, once, with arguments that fit the schema.
    Named(String),
}

/// One completion to generate.
#[derive(Clone, Debug)]
pub struct Request {
    /// The text to continue.
    pub input: Input,
    /// The most tokens to generate, reasoning included. Trimmed to what the context has room for.
    pub max_tokens: Option<usize>,
    /// The reply does not end before it has this many tokens, unless its format allows no more.
    pub min_tokens: usize,
    /// How tokens are chosen.
    pub sampling: SamplingOptions,
    /// Reports each token's log probability, with this many alternatives (20 at most).
    pub logprobs: Option<usize>,
    /// Reports the same for the prompt's tokens, and for the token that ends the reply. The prompt is then read whole,
    /// whatever the prefix cache holds.
    pub prompt_logprobs: Option<usize>,
    /// Strings that end the answer and are left out of it. They do not apply to reasoning.
    pub stop: Vec<String>,
    /// Tokens that end the reply, besides the model's own, and are left out of its text.
    pub stop_tokens: Vec<u32>,
    /// Goes on past the model's end-of-turn tokens, for load tests.
    pub ignore_eos: bool,
    /// Whether the reply calls the chat's tools.
    pub tool_choice: ToolChoice,
    /// Whether a reply may hold several calls.
    pub parallel_tool_calls: bool,
    /// The names of the tools whose calls must fit their schemas even when the model calls them of its own accord.
    pub strict_tools: Vec<String>,
    /// A JSON schema that the answer is held to, once the reasoning has ended.
    pub json_schema: Option<Value>,
    /// Texts of which the answer must be one, if there are any.
    pub choices: Vec<String>,
    /// A regular expression that the whole answer must match.
    pub regex: Option<String>,
    /// Closes the reasoning after this many tokens.
    pub thinking_budget: Option<usize>,
    /// Whether the request may resume from the prefix cache, and is kept in it.
    pub prefix_cache: bool,
}

impl Request {
    /// A request with the model's recommended sampling and no limit but the context.
    pub fn new(input: impl Into<Input>) -> Self {
        Self {
            input: input.into(),
            max_tokens: None,
            min_tokens: 0,
            sampling: SamplingOptions::default(),
            logprobs: None,
            prompt_logprobs: None,
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            ignore_eos: false,
            tool_choice: ToolChoice::Auto,
            parallel_tool_calls: true,
            strict_tools: Vec::new(),
            json_schema: None,
            choices: Vec::new(),
            regex: None,
            thinking_budget: None,
            prefix_cache: true,
        }
    }
}
