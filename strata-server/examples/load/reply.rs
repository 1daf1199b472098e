//! One long reply, as a user who chats would get it.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::json;

use crate::Result;
use crate::client::Client;

pub const PROMPT_TOKENS: usize = 4096;
/// An expert cache settles during the first half, and the second is timed.
const REPLY_TOKENS: usize = 1024;
/// Far from the ids of the conversation that follows.
const START: usize = 50_000;

pub fn measure(client: &Client) -> Result<String> {
    let misses = || -> Result<f64> {
        Ok(client.counter("strata:expert_cache_queries")? - client.counter("strata:expert_cache_hits")?)
    };
    let before = misses()?;
    let arrivals = client.complete(&client.ids(START, PROMPT_TOKENS), REPLY_TOKENS)?.arrivals;
    let missed = (misses()? - before) / REPLY_TOKENS as f64;
    let timed = &arrivals[arrivals.len() / 2..];
    let rate = (timed.len() - 1) as f64 / (timed[timed.len() - 1] - timed[0]).as_secs_f64();
    Ok(format!("{rate:.1} tokens/s; {missed:.1} misses a token; digest {:016x}", digest(client)?))
}

/// Of a short reply's log probabilities. Set-ups that give the same bytes have the same digest.
fn digest(client: &Client) -> Result<u64> {
    let body = json!({"prompt": client.ids(START + 2 * PROMPT_TOKENS, 300), "max_tokens": 32, "temperature": 0, "logprobs": 5});
    let logprobs = client.ask("/v1/completions", body)?["choices"][0]["logprobs"].take();
    let mut hasher = DefaultHasher::new();
    logprobs["top_logprobs"].as_array().ok_or("a reply lacks its log probabilities")?.hash(&mut hasher);
    Ok(hasher.finish())
}
