//! One reply to a given prompt, so that one loaded model can be tried with drafts and without.

use std::time::Instant;

use super::serving::{Replies, Served, options, serve};
use crate::error::invalid;
use crate::event::rate;
use crate::runner::{Runner, check_tokens};
use crate::{Error, Result};

/// A greedy reply, and what it took.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    /// Its ids. They go on past the end of a turn.
    pub tokens: Vec<u32>,
    /// Draft tokens that were checked.
    pub drafts_offered: u64,
    /// Draft tokens that were right.
    pub drafts_accepted: u64,
    /// Prompt tokens read each second.
    pub prompt_rate: f64,
    /// Tokens generated each second after the first.
    pub generation_rate: f64,
}

/// Continues `prompt` by `length` tokens through the scheduler that serves requests. `spec` and `lookup` are as in
/// [`EngineOptions`](crate::EngineOptions).
pub fn reply(runner: &mut Runner, prompt: &[u32], spec: usize, lookup: bool, length: usize) -> Result<Reply> {
    let context = runner.info().context;
    if prompt.is_empty() || length == 0 {
        return Err(invalid("a prompt and its reply need one token each"));
    }
    if prompt.len().saturating_add(length) > context {
        return Err(Error::ContextOverflow { prompt: prompt.len().saturating_add(length), context });
    }
    options(1, spec).check()?;
    check_tokens(prompt.iter().copied(), runner.info().vocabulary)?;

    let started = Instant::now();
    let replies = Replies { spec, lookup: lookup && spec > 1, tokens: length, counts_work: false };
    let Served { windows: served, stats, .. } = serve(runner, vec![prompt.to_vec()], replies)?;
    let [first, last] = [served[0].first(), served[0].last()].map(|window| window.map_or(started, |window| window.at));
    let tokens: Vec<_> = served[0].iter().flat_map(|window| window.tokens.clone()).collect();
    Ok(Reply {
        drafts_offered: stats.drafts_offered,
        drafts_accepted: stats.drafts_accepted,
        prompt_rate: rate(prompt.len(), first - started),
        generation_rate: rate(tokens.len().saturating_sub(1), last - first),
        tokens,
    })
}
