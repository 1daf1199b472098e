//! `strata bench --replay`: counts the misses that caches of several sizes would have on a routing trace.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;
use strata_runtime::runner::{Replay, Trace};

use crate::load::ModelArgs;
use crate::terminal::out;

/// By default the caches hold one part in so many of the experts.
const SHARES: [usize; 4] = [8, 4, 3, 2];
/// The flags of `bench` that time a model.
const TIMING: [&str; 8] =
    ["profile", "prompts", "depths", "rows", "synthetic", "streams", "stream_prompt", "stream_reply"];

#[derive(clap::Args)]
#[group(id = "replaying", conflicts_with_all = TIMING, conflicts_with_all = ModelArgs::ids())]
pub struct Args {
    /// Count the expert cache's misses on a trace from --record-routing, with no model
    #[arg(long, value_name = "FILE")]
    replay: Option<PathBuf>,
    /// The numbers of experts in the caches that it tries [default: from an eighth to a half of all]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = crate::sizes::count, requires = "replay")]
    slots: Vec<usize>,
}

impl Args {
    /// `None` if no replay was asked for.
    pub fn run(&self, as_json: bool) -> Option<Result<()>> {
        self.replay.as_ref().map(|path| replay(path, &self.slots, as_json))
    }
}

fn replay(path: &Path, sizes: &[usize], as_json: bool) -> Result<()> {
    let trace = Trace::read(path)?;
    let (experts, tokens, usual) = (trace.experts(), trace.tokens(), SHARES.map(|share| trace.experts() / share));
    let replays = if sizes.is_empty() { &usual } else { sizes }.iter().map(|&slots| trace.replay(slots));
    if as_json {
        let replays: Vec<_> = replays.collect();
        return Ok(out!("{:#}", json!({ "version": 1, "experts": experts, "tokens": tokens, "replays": replays }))?);
    }
    out!("{tokens} tokens, {experts} experts. For each kept token after the first fifth:")?;
    out!("  slots   misses  on the CPU  admissions  LRU's misses  fewest possible")?;
    for Replay { slots, misses, on_host, admissions, lru_misses, optimal_misses, .. } in replays {
        out!("{slots:7} {misses:8.1} {on_host:11.1} {admissions:11.1} {lru_misses:13.1} {optimal_misses:16.1}")?;
    }
    Ok(())
}
