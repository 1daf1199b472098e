//! The pieces that OpenAI's three protocols have in common.

use serde_json::{Value, json};
use strata_model::Tokenizer;
use strata_runtime::{Finish, FinishReason, TokenLogprobs};

use crate::metrics::seconds_per_output_token;
use crate::reply::Reply;

/// What OpenAI reports for an impossible token, as JSON has no infinity.
const LEAST_LOGPROB: f32 = -9999.0;

/// The envelope of a completion or of one of its chunks.
pub(super) fn envelope(reply: &Reply, id_prefix: &str, object: &str, choices: Value) -> Value {
    let id = format!("{id_prefix}-{}", reply.id);
    json!({"id": id, "object": object, "created": reply.created, "model": reply.model, "choices": choices})
}

pub(super) fn finish_reason(finish: &Finish) -> &'static str {
    match finish.reason {
        FinishReason::ToolCalls => "tool_calls",
        FinishReason::Length => "length",
        _ => "stop",
    }
}

pub(super) fn with_usage(mut completion: Value, finish: &Finish) -> Value {
    let usage = &finish.usage;
    completion["usage"] = json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    });
    with_timings(completion, finish)
}

/// Adds llama.cpp's `timings`, from which chat front ends show speeds.
pub(super) fn with_timings(mut completion: Value, finish: &Finish) -> Value {
    let Finish { usage, timings, .. } = finish;
    let read = usage.prompt_tokens - usage.cached_tokens;
    let [prompt_ms, predicted_ms] = [timings.prompt, timings.generation].map(|time| time.as_secs_f64() * 1e3);
    completion["timings"] = json!({
        "cache_n": usage.cached_tokens,
        "prompt_n": read,
        "prompt_ms": prompt_ms,
        "prompt_per_token_ms": prompt_ms / read.max(1) as f64,
        "prompt_per_second": finish.prompt_rate(),
        "predicted_n": usage.output_tokens,
        "predicted_ms": predicted_ms,
        "predicted_per_token_ms": seconds_per_output_token(finish) * 1e3,
        "predicted_per_second": finish.generation_rate(),
        "draft_n": usage.drafts_offered,
        "draft_n_accepted": usage.drafts_accepted,
    });
    completion
}

/// The chunks that end a stream: `last`, which holds the finish reason, and one for the usage if it was asked for.
pub(super) fn final_chunks(last: Value, finish: &Finish, include_usage: bool) -> Vec<Value> {
    if !include_usage {
        return vec![with_timings(last, finish)];
    }
    let mut usage = with_usage(last.clone(), finish);
    usage["choices"] = json!([]);
    vec![last, usage]
}

pub(super) fn finite(logprob: f32) -> f32 {
    logprob.max(LEAST_LOGPROB)
}

/// Log probabilities as Chat Completions and Responses list them.
pub(super) fn logprob_list(tokenizer: &Tokenizer, logprobs: &[TokenLogprobs]) -> Value {
    let entry = |&(token, logprob): &(u32, f32)| {
        let (text, bytes) = (tokenizer.decode(&[token]), tokenizer.bytes(token));
        json!({"token": text, "logprob": finite(logprob), "bytes": bytes})
    };
    let list = logprobs.iter().map(|chosen| {
        let mut json = entry(&(chosen.token, chosen.logprob));
        json["top_logprobs"] = chosen.top.iter().map(entry).collect();
        json
    });
    list.collect()
}
