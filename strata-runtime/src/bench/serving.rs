//! Serves greedy requests that arrive together, through the scheduler.

use std::sync::Arc;

use crate::drafting::Drafter;
use crate::prompt::Prompt;
use crate::runner::{Runner, Sampling, Work};
use crate::scheduler::{Job, Limits, Scheduler, SharedStats, Tokens, Update};
use crate::{EngineOptions, Result, Stats};

/// The windows whose work is counted, after the part of a reply that is timed.
pub(super) const COUNTED_WINDOWS: usize = 2;

/// What all the requests ask for.
#[derive(Clone, Copy)]
pub(super) struct Replies {
    pub spec: usize,
    pub lookup: bool,
    pub tokens: usize,
    /// Whether they go on for a few windows more, whose work is counted.
    pub counts_work: bool,
}

pub(super) struct Served {
    /// What each window gave each request, until that had the tokens that it asked for.
    pub windows: Vec<Vec<Tokens>>,
    pub stats: Stats,
    /// That of [`COUNTED_WINDOWS`] together.
    pub work: Work,
}

pub(super) fn options(parallel: usize, spec: usize) -> EngineOptions {
    EngineOptions { parallel, spec, cache_bytes: 0, ..EngineOptions::default() }
}

/// The tokens by which a reply is longer if its work is counted, so that every request is still in those windows.
pub(super) fn counting_room(spec: usize) -> usize {
    (COUNTED_WINDOWS + 1) * spec
}

pub(super) fn serve(runner: &mut Runner, prompts: Vec<Vec<u32>>, replies: Replies) -> Result<Served> {
    let (limits, stats) = (Limits::new(runner.info(), &options(prompts.len(), replies.spec)), SharedStats::default());
    let mut scheduler = Scheduler::new(runner, limits, stats.clone());
    let mut receivers = Vec::new();
    for tokens in prompts {
        let (updates, receiver) = flume::unbounded();
        receivers.push(receiver);
        scheduler.add(Job {
            drafter: Drafter::new(&tokens, replies.lookup),
            prompt: Arc::new(Prompt { tokens, ..Prompt::default() }),
            max_tokens: replies.tokens + if replies.counts_work { counting_room(replies.spec) } else { 0 },
            sampling: Sampling::default(),
            stop_tokens: Vec::new(),
            constraint: None,
            prompt_logprobs: None,
            prefix_cache: true,
            updates,
        });
    }
    let mut streams: Vec<_> = receivers.iter().map(|_| (Vec::new(), replies.tokens)).collect();
    let (mut work, mut is_busy) = (None, true);
    while is_busy {
        is_busy = scheduler.step()?;
        for (receiver, (windows, lacking)) in receivers.iter().zip(&mut streams) {
            for update in receiver.try_iter() {
                match update {
                    Update::Tokens(mut window) if *lacking > 0 => {
                        window.tokens.truncate(*lacking);
                        *lacking -= window.tokens.len();
                        windows.push(window);
                    }
                    Update::Failed(error) => return Err(error),
                    _ => {}
                }
            }
        }
        if replies.counts_work && work.is_none() && streams.iter().any(|(_, lacking)| *lacking == 0) {
            scheduler.backend().start_counting();
            let stepped = (0..COUNTED_WINDOWS).try_for_each(|_| scheduler.step().map(drop));
            work = Some(scheduler.backend().stop_counting());
            stepped?;
        }
    }
    let windows = streams.into_iter().map(|(windows, _)| windows).collect();
    Ok(Served { windows, stats: stats.get(), work: work.unwrap_or_default() })
}
