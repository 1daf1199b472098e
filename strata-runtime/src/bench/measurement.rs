//! The benchmark's results, as data and as lines of text.

use std::fmt;

use serde::Serialize;

use crate::runner::TierCounts;

/// One result. A `share`, from 0 to 1, is the time of the least [`Work`](crate::runner::Work) over the time taken.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Measurement {
    /// A prompt, from token ids to the first sampled token.
    Prompt {
        /// Its length.
        tokens: usize,
        /// The median time.
        milliseconds: f64,
        /// Its length over that time.
        tokens_per_second: f64,
        /// Its share of the hardware's limit.
        share: f64,
    },
    /// A window, with the host's step, the head and sampling.
    Window {
        /// Its rows.
        rows: usize,
        /// The tokens before it.
        depth: usize,
        /// Whether it used the model's recommended sampling in place of greedy choice.
        sampled: bool,
        /// The steps that the draft layer took after it.
        draft_steps: usize,
        /// The median time.
        milliseconds: f64,
        /// Its share of the hardware's limit.
        share: f64,
        /// The bytes of weights and state that it needed.
        bytes: f64,
        /// The distinct routed experts among those, of all layers together.
        experts: f64,
    },
    /// Greedy replies, counted from the last stream's first token to the first stream's last.
    Generation {
        /// The requests served at once.
        streams: usize,
        /// The length of each one's prompt.
        depth: usize,
        /// Whether drafts were on.
        drafts: bool,
        /// Of all streams together.
        tokens_per_second: f64,
        /// Draft tokens that were checked.
        drafts_offered: u64,
        /// Draft tokens that were right.
        drafts_accepted: u64,
        /// Where experts were found, if they are cached.
        experts: Option<ExpertShares>,
        /// The share of the hardware's limit, by the work that the two windows after the timed ones needed.
        share: f64,
        /// By the same count, the bytes of weights and state for each token that was kept.
        bytes_per_token: f64,
    },
    /// Where the time of one window or chunk goes. Operations are timed one by one, so they do not overlap.
    Profile {
        /// What was run.
        subject: String,
        /// In the order that they first ran.
        operations: Vec<Operation>,
    },
}

/// Where the experts that windows chose were found. The three add up to 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ExpertShares {
    /// In the GPU's cache.
    pub cached: f64,
    /// In RAM, and fetched.
    pub fetched: f64,
    /// In RAM, and computed by the CPU.
    pub on_host: f64,
}

impl ExpertShares {
    pub(super) fn of(before: TierCounts, after: TierCounts) -> Self {
        let counts = [after.cached - before.cached, after.fetched - before.fetched, after.on_host - before.on_host];
        let [cached, fetched, on_host] = counts.map(|count| count as f64 / counts.iter().sum::<u64>().max(1) as f64);
        Self { cached, fetched, on_host }
    }
}

/// One kind of step, summed over the layers.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Operation {
    /// The step.
    pub name: &'static str,
    /// How often it ran.
    pub calls: usize,
    /// The kernels that those launched.
    pub launches: usize,
    /// Their time in all.
    pub microseconds: f64,
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut line = |subject: String, figures: String, share: &f64| {
            write!(f, "{subject:<46}{figures}  {:3.0}% of the limit", 100.0 * share)
        };
        match self {
            Self::Prompt { tokens, milliseconds, tokens_per_second, share } => line(
                format!("prompt of {tokens}"),
                format!("{milliseconds:10.2} ms {tokens_per_second:8.0} tokens/s"),
                share,
            ),
            Self::Window { rows, depth, sampled, draft_steps, milliseconds, share, bytes, experts } => {
                let sampled = if *sampled { ", sampled" } else { "" };
                let drafts = if *draft_steps > 0 { format!(", {draft_steps} draft steps") } else { String::new() };
                let subject = format!("window of {rows} at {depth}{sampled}{drafts}");
                line(subject, format!("{milliseconds:10.3} ms"), share)?;
                write!(f, "; reads {:.0} MB", bytes / 1e6)?;
                if *experts > 0.0 { write!(f, " with {experts} experts") } else { Ok(()) }
            }
            Self::Generation {
                streams,
                depth,
                drafts,
                tokens_per_second,
                drafts_offered,
                drafts_accepted,
                experts,
                share,
                bytes_per_token,
            } => {
                let drafts = if *drafts { format!("{drafts_accepted}/{drafts_offered}") } else { "no".into() };
                let subject = format!("{streams} generating at {depth}, {drafts} drafts");
                line(subject, format!("{tokens_per_second:10.1} tokens/s"), share)?;
                write!(f, "; {:.0} MB a token", bytes_per_token / 1e6)?;
                let Some(shares) = experts else { return Ok(()) };
                let [cached, fetched, on_host] =
                    [shares.cached, shares.fetched, shares.on_host].map(|share| 100.0 * share);
                write!(f, "; experts {cached:.1}% cached, {fetched:.1}% fetched, {on_host:.1}% on the CPU")
            }
            Self::Profile { subject, operations } => {
                let total: f64 = operations.iter().map(|operation| operation.microseconds).sum();
                let launches: usize = operations.iter().map(|operation| operation.launches).sum();
                writeln!(f, "profile of {subject}: {launches} launches, {:.3} ms", total / 1e3)?;
                write!(
                    f,
                    "  {:<22}{:>6}{:>10}{:>12}{:>12}{:>7}",
                    "operation", "calls", "launches", "µs", "µs a call", "%"
                )?;
                operations.iter().try_for_each(|Operation { name, calls, launches, microseconds }| {
                    let (each, percent) = (microseconds / *calls as f64, 100.0 * microseconds / total);
                    write!(f, "\n  {name:<22}{calls:>6}{launches:>10}{microseconds:>12.1}{each:>12.1}{percent:>7.1}")
                })
            }
        }
    }
}
