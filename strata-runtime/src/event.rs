//! What the engine reports: the events of one request, and the statistics of all.

use std::time::Duration;

use serde::Serialize;
use strata_model::Delta;

use crate::runner::TierCounts;

/// One step in the life of a request.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// Sent when the request leaves the queue, and after each chunk of its prompt.
    Reading(Progress),
    /// The log probabilities of the prompt's next tokens, if asked for. Its first token has none.
    PromptLogprobs(Vec<TokenLogprobs>),
    /// A token's log probability, if asked for. It comes before the token's text.
    Logprobs(TokenLogprobs),
    /// A piece of reasoning, of the answer or of a tool call.
    Delta(Delta),
    /// The last event.
    Finished(Finish),
}

/// How much of a prompt has been read, in tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// Taken from the prefix cache.
    pub cached: usize,
    /// Done so far, the cached ones included.
    pub read: usize,
    /// The prompt's length.
    pub total: usize,
}

/// Natural logarithms of probabilities, after penalties, bias and grammar but before temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    /// The chosen token.
    pub token: u32,
    /// Its log probability.
    pub logprob: f32,
    /// The most likely tokens, best first.
    pub top: Vec<(u32, f32)>,
    /// Whether the token is part of the reasoning.
    pub reasoning: bool,
}

/// How a request ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Finish {
    /// Why it ended.
    pub reason: FinishReason,
    /// What it counted.
    pub usage: Usage,
    /// How long it took.
    pub timings: Timings,
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended its turn.
    Stop,
    /// The answer reached this stop string.
    StopString(String),
    /// The model ended its turn after calling tools.
    ToolCalls,
    /// The token limit or the context was reached.
    Length,
}

/// A request's token counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Usage {
    /// The whole prompt.
    pub prompt_tokens: usize,
    /// The part of the prompt that came from the prefix cache.
    pub cached_tokens: usize,
    /// Everything generated, with the reasoning and the token that ends the turn.
    pub output_tokens: usize,
    /// The part of the output that was reasoning.
    pub reasoning_tokens: usize,
    /// Draft tokens that were checked.
    pub drafts_offered: usize,
    /// Draft tokens that were right.
    pub drafts_accepted: usize,
}

/// A request's times, as the device saw them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timings {
    /// From submission until it left the queue.
    pub queued: Duration,
    /// From then until the first token.
    pub prompt: Duration,
    /// From the first token to the last.
    pub generation: Duration,
}

impl Finish {
    /// Prompt tokens read each second, leaving out the cached ones.
    pub fn prompt_rate(&self) -> f64 {
        rate(self.usage.prompt_tokens - self.usage.cached_tokens, self.timings.prompt)
    }

    /// Tokens generated each second after the first.
    pub fn generation_rate(&self) -> f64 {
        rate(self.usage.output_tokens.saturating_sub(1), self.timings.generation)
    }
}

pub(crate) fn rate(tokens: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() }
}

/// The engine's present load, and its totals since it was loaded.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    /// Requests being read or answered.
    pub running: usize,
    /// Requests waiting for a place or for memory.
    pub waiting: usize,
    /// The share of the memory for sequences that requests and checkpoints hold, from 0 to 1.
    pub memory_used: f64,
    /// Checkpoints in the prefix cache.
    pub checkpoints: usize,
    /// RAM held by parked checkpoints and requests.
    pub parked_bytes: usize,
    /// Checkpoints that are still to be written to the disk.
    pub unsaved_checkpoints: usize,
    /// Bytes of checkpoints written to the disk.
    pub disk_written_bytes: u64,
    /// Bytes of checkpoints read from the disk.
    pub disk_read_bytes: u64,
    /// The time that reading those took, from finding memory for them until they were on the device.
    pub disk_read_time: Duration,
    /// Prompt tokens of all requests that have left the queue.
    pub prompt_tokens: u64,
    /// Those that came from the prefix cache.
    pub cached_tokens: u64,
    /// Tokens generated.
    pub output_tokens: u64,
    /// Draft tokens that were checked.
    pub drafts_offered: u64,
    /// Draft tokens that were right.
    pub drafts_accepted: u64,
    /// Times that a request was moved to RAM to let older ones go on.
    pub preemptions: u64,
    /// Who computed the experts of windows and short chunks, if they do not all fit on the GPU.
    pub experts: Option<TierCounts>,
}
