//! Measures a loaded model through the scheduler and runner that serve requests, against the hardware's limits.
//!
//! Prompts are consecutive token ids, which give the context lookup nothing to copy. Replies with drafts, and in a
//! batch, are checked against the plain one before their speed is reported.

mod measurement;
mod reply;
mod serving;

use std::ops::Range;
use std::time::{Duration, Instant};

pub use measurement::{ExpertShares, Measurement, Operation};
pub use reply::{Reply, reply};
use strata_kernels::ops::{MAX_PLACED_ROWS, ROW_TILE};

use self::serving::{COUNTED_WINDOWS, Replies, Served, counting_room, options, serve};
use crate::engine::defaults::Defaults;
use crate::error::invalid;
use crate::event::rate;
use crate::runner::{Peaks, Run, Runner, RunnerError, RunnerInfo, Sequence, Work};
use crate::scheduler::Tokens;
use crate::{Error, Result, SamplingOptions};

/// The id that the first stream's prompt starts with.
const FIRST_ID: usize = 1000;
/// The ids below stand for single bytes.
const BYTE_IDS: usize = 256;
/// A measurement is repeated until it has this many times, or has used up the plan's patience.
const REPEATS: usize = 21;
/// The tokens that a sequence needs beyond a depth to time windows there.
const WINDOW_ROOM: usize = (REPEATS + 4) * ROW_TILE as usize;
/// The longest prompt whose experts are counted. Longer ones use nearly all, and are bound by their products anyway.
const COUNTED_PROMPT: usize = 1024;
/// The tokens that are really read when a depth is filled by copying.
const SYNTHETIC_SOURCE: usize = 4096;

/// What to measure. An empty list leaves its part out.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// The lengths of the prompts to time.
    pub prompts: Vec<usize>,
    /// The depths at which to time windows. At the least of them, sampling and the draft layer are timed too.
    pub depths: Vec<usize>,
    /// The rows in those windows. Up to 8 are of one sequence; more are of as many sequences.
    pub rows: Vec<usize>,
    /// Reaches a depth by copying the cache of a short prompt, which is far quicker than reading a long one.
    pub synthetic: bool,
    /// The numbers of streams with which to time whole replies, without drafts and with them.
    pub streams: Vec<usize>,
    /// The prompt's and the reply's length for one stream.
    pub alone: (usize, usize),
    /// The same for each of several streams.
    pub together: (usize, usize),
    /// The most rows that one stream has in a window.
    pub spec: usize,
    /// Also profiles each window, and the last chunk of each prompt.
    pub profile: bool,
    /// The time after which a measurement is no longer repeated.
    pub patience: Duration,
}

impl Plan {
    /// A plan of a minute or so for this device, within its context.
    pub fn for_runner(runner: &Runner) -> Self {
        let (context, is_gpu) = (runner.info().context, runner.info().gpu.is_some());
        let fitting =
            |lengths: &[usize]| lengths.iter().copied().filter(|length| length + WINDOW_ROOM <= context).collect();
        let room = context.saturating_sub(counting_room(ROW_TILE as usize));
        let reply = |prompt: usize, tokens: usize| (prompt.min(room / 2), tokens.min(room / 4));
        Self {
            prompts: fitting(if is_gpu { &[128, 512, 4096, 32_768, 131_072] } else { &[128, 512] }),
            depths: fitting(if is_gpu { &[4096, 32_768, 131_072] } else { &[512] }),
            rows: vec![1, 4, 8],
            synthetic: false,
            streams: if is_gpu { vec![1, 8, 32] } else { vec![1, 4] },
            alone: if is_gpu { reply(4096, 512) } else { reply(128, 64) },
            together: if is_gpu { reply(1024, 256) } else { reply(32, 64) },
            spec: ROW_TILE as usize,
            profile: false,
            patience: Duration::from_millis(400),
        }
    }

    fn lengths(&self, streams: usize) -> (usize, usize) {
        if streams == 1 { self.alone } else { self.together }
    }

    fn check(&self, &RunnerInfo { context, window_rows, .. }: &RunnerInfo) -> Result<()> {
        let replies = || self.streams.iter().map(|&streams| self.lengths(streams));
        let prompts = self.prompts.iter().map(|&length| (length, 1));
        let depths = self.depths.iter().map(|&depth| (depth, WINDOW_ROOM));
        let room = counting_room(self.spec.min(ROW_TILE as usize));
        for (prompt, more) in prompts.chain(depths) {
            if prompt.saturating_add(more) > context {
                return Err(Error::ContextOverflow { prompt, context });
            }
        }
        let overflows = |&(prompt, reply): &(usize, usize)| prompt.saturating_add(reply).saturating_add(room) > context;
        if let Some((prompt, reply)) = replies().find(overflows) {
            return Err(invalid(format!(
                "a stream's prompt of {prompt} tokens, its reply of {reply} and {room} more do not fit in a context of {context}"
            )));
        }
        if !self.streams.iter().all(|streams| (1..=MAX_PLACED_ROWS as usize).contains(streams)) {
            return Err(invalid(format!("there can be 1 to {MAX_PLACED_ROWS} streams")));
        }
        if self.prompts.contains(&0) || replies().any(|(prompt, reply)| prompt == 0 || reply < 2) {
            return Err(invalid("a prompt to time needs one token, and a reply two"));
        }
        if !self.rows.iter().all(|rows| (1..=window_rows).contains(rows)) {
            return Err(invalid(format!("a window holds 1 to {window_rows} rows")));
        }
        self.streams.iter().try_for_each(|&streams| options(streams, self.spec).check())
    }
}

/// Carries out a plan, and gives `report` each result as it comes. Shares are of `peaks`: see [`Runner::peaks`].
pub fn run(runner: &mut Runner, plan: &Plan, peaks: &Peaks, mut report: impl FnMut(&Measurement)) -> Result<()> {
    plan.check(runner.info())?;
    let ids = ordinary_ids(runner);
    let mut bench = Bench { runner, plan, peaks, unread: ids.len() / 2, ids, report: &mut report };
    // The first work on a device pays for loading its code.
    bench.serve(1, (bench.runner.info().context / 2).clamp(1, 64), plain(1))?;
    plan.prompts.iter().try_for_each(|&length| bench.prompt(length))?;
    bench.windows()?;
    plan.streams.iter().try_for_each(|&streams| bench.generation(streams))
}

struct Bench<'a> {
    runner: &'a mut Runner,
    plan: &'a Plan,
    peaks: &'a Peaks,
    ids: Range<usize>,
    /// The place among them at which the next timed prompt starts.
    unread: usize,
    report: &'a mut dyn FnMut(&Measurement),
}

impl Bench<'_> {
    /// The first tokens of one stream's text. Streams start far apart, so that they share experts only by chance.
    fn text(&self, stream: usize, streams: usize, length: usize) -> Vec<u32> {
        let offset = FIRST_ID.saturating_sub(self.ids.start) + stream * self.ids.len() / (streams + 1);
        self.text_from(offset, length)
    }

    fn text_from(&self, offset: usize, length: usize) -> Vec<u32> {
        (offset..offset + length).map(|place| (self.ids.start + place % self.ids.len()) as u32).collect()
    }

    /// Serves a prompt of consecutive ids for each stream.
    fn serve(&mut self, streams: usize, prompt: usize, replies: Replies) -> Result<Served> {
        let prompts: Vec<_> = (0..streams).map(|stream| self.text(stream, streams, prompt)).collect();
        // Ids that have wrapped round would be copied from the context.
        let lookup = replies.spec > 1 && prompt + replies.tokens < self.ids.len();
        serve(self.runner, prompts, Replies { lookup, ..replies })
    }

    fn prompt(&mut self, tokens: usize) -> Result<()> {
        // A repeated text would find its experts and its n-grams cached.
        let time = median(self.plan.patience, || {
            let text = self.text_from(self.unread, tokens);
            self.unread += tokens;
            serve(self.runner, vec![text], plain(1)).map(drop)
        })?;
        let tokens_per_second = rate(tokens, time);
        let mut work = self.runner.prompt_work(tokens);
        if work.experts > 0.0 && tokens <= COUNTED_PROMPT.min(self.runner.info().chunk_tokens) {
            let (text, mut sequence) = (self.text(0, 1, tokens), found(self.runner.open()?)?);
            work = self.count(|runner| Ok(runner.read(&mut sequence, &text, tokens, &[])?))?;
        }
        let share = self.share(work, time);
        (self.report)(&Measurement::Prompt { tokens, milliseconds: milliseconds(time), tokens_per_second, share });
        if self.plan.profile {
            let (text, chunk) = (self.text(0, 1, tokens), tokens.min(self.runner.info().chunk_tokens));
            let mut sequence = found(self.runner.open()?)?;
            self.deepen(&mut sequence, &text, tokens - chunk)?;
            let subject = format!("a chunk of {chunk} at {}", tokens - chunk);
            self.profile(subject, |runner| Ok(runner.read(&mut sequence, &text, tokens, &[])?))?;
        }
        Ok(())
    }

    fn deepen(&mut self, sequence: &mut Sequence, text: &[u32], depth: usize) -> Result<()> {
        let real = if self.plan.synthetic { depth.min(SYNTHETIC_SOURCE).max(sequence.len()) } else { depth };
        self.runner.read(sequence, text, real, &[])?;
        if real < depth {
            self.runner.skip(sequence, depth - real)?;
        }
        Ok(self.runner.synchronize()?)
    }

    fn windows(&mut self) -> Result<()> {
        let mut depths = self.plan.depths.clone();
        depths.sort_unstable();
        let text = self.text(0, 1, depths.last().copied().unwrap_or(0));
        let mut sequence = found(self.runner.open()?)?;
        for &depth in &depths {
            self.deepen(&mut sequence, &text, depth)?;
            for &rows in &self.plan.rows {
                self.window(&sequence, rows, false, 0)?;
                if depth == depths[0] {
                    self.window(&sequence, rows, true, 0)?;
                }
                if depth == depths[0] && (2..=self.plan.spec).contains(&rows) && self.runner.info().has_draft_layer {
                    self.window(&sequence, rows, false, rows - 1)?;
                }
            }
        }
        Ok(())
    }

    fn window(&mut self, start: &Sequence, rows: usize, sampled: bool, draft_steps: usize) -> Result<()> {
        let options = if sampled { SamplingOptions::default() } else { SamplingOptions::greedy() };
        let sampling = Defaults::of(self.runner.model()).apply(&options, false)?;
        let (depth, streams) = (start.len(), if rows > ROW_TILE as usize { rows } else { 1 });
        let fork = |stream| Ok((found(self.runner.fork(start)?)?, self.text(stream, streams, depth + WINDOW_ROOM)));
        let mut forks = (0..streams).map(fork).collect::<Result<Vec<_>>>()?;
        let mut step = |runner: &mut Runner| {
            let runs = forks.iter_mut().map(|(sequence, text)| {
                let tokens = &text[sequence.len()..][..rows / streams];
                Run { sequence, tokens, sampling: &sampling, masks: &[], keep_all: true }
            });
            Ok(runner.generate(&mut runs.collect::<Vec<_>>(), draft_steps, None).map(drop)?)
        };
        step(self.runner)?;
        let time = median(self.plan.patience, || step(self.runner))?;
        let work = self.count(&mut step)?;
        let share = self.share(work, time);
        (self.report)(&Measurement::Window {
            rows,
            depth,
            sampled,
            draft_steps,
            milliseconds: milliseconds(time),
            share,
            bytes: work.bytes,
            experts: work.experts,
        });
        if self.plan.profile && !sampled {
            self.profile(format!("a window of {rows} at {depth} with {draft_steps} draft steps"), step)?;
        }
        Ok(())
    }

    fn generation(&mut self, streams: usize) -> Result<()> {
        let (depth, tokens) = self.plan.lengths(streams);
        let joined = |windows: &[Tokens]| windows.iter().flat_map(|window| window.tokens.clone()).collect::<Vec<_>>();
        let mut expected =
            if streams > 1 { vec![joined(&self.serve(1, depth, plain(tokens))?.windows[0])] } else { Vec::new() };
        if self.runner.info().cache.is_some() {
            // An expert cache starts empty. It settles on the text just before the part that is timed.
            let settling = tokens.min(depth / 2);
            self.serve(streams, depth - settling, plain(settling.max(1)))?;
        }
        let may_draft = self.plan.spec > 1 && self.runner.info().has_draft_layer;
        for spec in [1].into_iter().chain(may_draft.then_some(self.plan.spec)) {
            let before = self.runner.expert_counts();
            let replies = Replies { spec, counts_work: true, ..plain(tokens) };
            let Served { windows: served, stats, work } = self.serve(streams, depth, replies)?;
            let experts =
                before.zip(self.runner.expert_counts()).map(|(before, after)| ExpertShares::of(before, after));
            let replies: Vec<_> = served.iter().map(|windows| joined(windows)).collect();
            if !replies.starts_with(&expected) {
                return Err(invalid(format!(
                    "the reply changed with {streams} streams and windows of {spec} rows: this is a bug"
                )));
            }
            expected = replies;

            let from = served.iter().filter_map(|windows| Some(windows.first()?.at)).max();
            let until = served.iter().filter_map(|windows| Some(windows.last()?.at)).min();
            let Some((from, until)) = from.zip(until).filter(|(from, until)| from < until) else {
                return Err(invalid(format!("{streams} streams never ran together: give them longer replies")));
            };
            let counted = || served.iter().flatten().filter(|window| from < window.at && window.at <= until);
            let kept: usize = counted().map(|window| window.tokens.len()).sum();
            // How many times the counted work was done in that time.
            let repeats = counted().count() as f64 / (streams * COUNTED_WINDOWS) as f64;
            let share = repeats * self.share(work, until - from);
            (self.report)(&Measurement::Generation {
                streams,
                depth,
                drafts: spec > 1,
                tokens_per_second: rate(kept, until - from),
                drafts_offered: stats.drafts_offered,
                drafts_accepted: stats.drafts_accepted,
                experts,
                share,
                bytes_per_token: repeats * work.bytes / kept as f64,
            });
        }
        Ok(())
    }

    fn profile(&mut self, subject: String, work: impl FnOnce(&mut Runner) -> Result<()>) -> Result<()> {
        self.runner.set_profiling(true);
        let result = work(self.runner);
        let operations = self.runner.take_profile().into_iter().map(|time| Operation {
            name: time.name,
            calls: time.calls,
            launches: time.launches,
            microseconds: 1e6 * time.seconds,
        });
        self.runner.set_profiling(false);
        result.map(|()| (self.report)(&Measurement::Profile { subject, operations: operations.collect() }))
    }

    fn count(&mut self, work: impl FnOnce(&mut Runner) -> Result<()>) -> Result<Work> {
        self.runner.start_counting();
        let result = work(self.runner);
        let work = self.runner.stop_counting();
        result.map(|()| work)
    }

    fn share(&self, work: Work, time: Duration) -> f64 {
        work.seconds(self.peaks) / time.as_secs_f64()
    }
}

/// Replies without drafts.
fn plain(tokens: usize) -> Replies {
    Replies { spec: 1, lookup: false, tokens, counts_work: false }
}

/// The ids between those of single bytes and the next special token. A model without a tokenizer has only plain ids.
fn ordinary_ids(runner: &Runner) -> Range<usize> {
    let vocabulary = runner.info().vocabulary;
    let start = BYTE_IDS.min(vocabulary / 2);
    let special =
        runner.model().tokenizer().ok().and_then(|tokenizer| {
            (start + 1..tokenizer.len().min(vocabulary)).find(|&id| tokenizer.is_added(id as u32))
        });
    start..special.unwrap_or(vocabulary)
}

fn found(sequence: Option<Sequence>) -> Result<Sequence> {
    Ok(sequence.ok_or(RunnerError::NoSequenceMemory)?)
}

fn median(patience: Duration, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    let mut times: Vec<Duration> = Vec::new();
    while times.len() < REPEATS && times.iter().sum::<Duration>() <= patience {
        let started = Instant::now();
        work()?;
        times.push(started.elapsed());
    }
    times.sort_unstable();
    Ok(times[(times.len() - 1) / 2])
}

fn milliseconds(time: Duration) -> f64 {
    1e3 * time.as_secs_f64()
}
