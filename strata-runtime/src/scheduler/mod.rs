//! Continuous batching: decides, one step at a time, what the device does next.
//!
//! A step is some layers of a chunk of prompts, or a window with a run for every request that is generating. They alternate.
//! When memory is short, checkpoints give way first, then new requests wait, then the youngest request is parked in
//! RAM; the oldest always goes on. With no request to serve, finished answers are read into the prefix cache.

mod backend;
mod cache;
mod disk;
mod limits;
mod parking;
mod prefill;
mod slicing;
mod task;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub(crate) use backend::Backend;
use backend::Result;
use cache::{Mark, PrefixCache};
pub(crate) use limits::Limits;
use prefill::Chunk;
use slicing::Slicer;
use strata_kernels::ops::ROW_TILE;
pub(crate) use task::{End, Job, Tokens, Update};
use task::{State, Task};

use crate::drafting::{Policy, Shape};
use crate::prompt::Prompt;
use crate::runner::{Run, RunnerError};
use crate::{Error, Stats};

/// The most finished answers that wait to be read again.
const MAX_HISTORIES: usize = 32;

/// The statistics as other threads see them.
#[derive(Clone, Default)]
pub(crate) struct SharedStats(Arc<Mutex<Published>>);

#[derive(Default)]
struct Published {
    stats: Stats,
    /// When the work last advanced, if there is any.
    moved: Option<Instant>,
}

impl SharedStats {
    pub(crate) fn get(&self) -> Stats {
        self.lock().stats
    }

    pub(crate) fn stalled_for(&self) -> Duration {
        self.lock().moved.map_or(Duration::ZERO, |moved| moved.elapsed())
    }

    fn set_moving(&self, is_moving: bool) {
        self.lock().moved = is_moving.then(Instant::now);
    }

    fn lock(&self) -> MutexGuard<'_, Published> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Scheduler<'a, B: Backend> {
    backend: &'a mut B,
    limits: Limits,
    /// Oldest first.
    tasks: Vec<Task<B>>,
    /// The chunk that has begun and not ended.
    chunk: Option<Chunk<B>>,
    cache: PrefixCache<B>,
    policy: Policy,
    /// Conversations that end with a finished answer, as their next request will spell them.
    histories: VecDeque<Arc<Prompt>>,
    /// Set when a request found no memory. None is let in until another ends.
    short_of_memory: bool,
    /// Whether the next chunk goes to the oldest prompt.
    oldest_next: bool,
    /// Whether the device may still be prefilling, which would spoil the next window's time.
    just_prefilled: bool,
    slicer: Slicer,
    totals: Stats,
    published: SharedStats,
}

impl<'a, B: Backend> Scheduler<'a, B> {
    pub(crate) fn new(backend: &'a mut B, limits: Limits, published: SharedStats) -> Self {
        Self {
            backend,
            limits,
            tasks: Vec::new(),
            chunk: None,
            cache: PrefixCache::new(limits),
            policy: Policy::default(),
            histories: VecDeque::new(),
            short_of_memory: false,
            oldest_next: true,
            just_prefilled: false,
            slicer: Slicer::default(),
            totals: Stats::default(),
            published,
        }
    }

    pub(crate) fn backend(&mut self) -> &mut B {
        self.backend
    }

    pub(crate) fn add(&mut self, mut job: Job) {
        self.policy.introduce(&mut job.drafter);
        // The request has overtaken the reading of its own history.
        self.histories.retain(|history| !job.prompt.tokens.starts_with(&history.tokens));
        self.tasks.push(Task { on_disk: self.find_on_disk(&job), ..Task::new(job) });
        self.published.lock().moved.get_or_insert_with(Instant::now);
    }

    /// Has a conversation read into the prefix cache when there is nothing else to do.
    pub(crate) fn remember(&mut self, history: Prompt) {
        if (1..self.limits.context).contains(&history.tokens.len()) {
            self.histories.truncate(MAX_HISTORIES - 1);
            self.histories.push_front(Arc::new(history));
        }
    }

    /// Takes one step, and says whether there was one to take.
    pub(crate) fn step(&mut self) -> Result<bool> {
        self.retire()?;
        self.abandon_chunk();
        self.publish();
        if self.tasks.is_empty() {
            self.published.set_moving(true);
            let has_worked = self.prefill()? || self.cache.tend_parking(self.backend, true)?;
            self.published.set_moving(has_worked);
            return Ok(has_worked);
        }
        self.cache.tend_parking(self.backend, false)?;
        if self.chunk.is_none() {
            self.unpark()?;
        }
        let is_owed = self.slicer.owes_window() && self.tasks.iter().any(Task::is_generating);
        if is_owed || !self.prefill()? {
            self.generate()?;
        }
        Ok(true)
    }

    fn publish(&self) {
        let waiting = self.tasks.iter().filter(|task| matches!(task.state, State::Queued | State::Parked(_)));
        self.published.lock().stats = Stats {
            running: self.running(),
            waiting: waiting.count(),
            memory_used: self.backend.memory_used(),
            checkpoints: self.cache.len(),
            parked_bytes: self.cache.ram_bytes(self.backend),
            experts: self.backend.expert_counts(),
            ..self.totals
        };
    }

    fn running(&self) -> usize {
        self.tasks.iter().filter(|task| task.is_running()).count()
    }

    /// Removes the requests that have ended or been cancelled. What a cancelled one has read is kept for its retry.
    fn retire(&mut self) -> Result<()> {
        let over = |task: &mut Task<B>| matches!(task.state, State::Ended) || task.job.updates.is_disconnected();
        for task in self.tasks.extract_if(.., over) {
            if let (State::Prefilling(sequence), true) = (&task.state, task.job.prefix_cache) {
                let mark = Mark { length: task.length, shared: false };
                self.cache.save(self.backend, sequence, &task.job.prompt, mark)?;
            }
            self.oldest_next |= std::mem::take(&mut self.short_of_memory);
        }
        Ok(())
    }

    /// Brings parked requests back, oldest first, while they fit.
    fn unpark(&mut self) -> Result<()> {
        for index in 0..self.tasks.len() {
            let task = &self.tasks[index];
            if let (State::Parked(parked), false) = (&task.state, self.short_of_memory) {
                let sequence = self.cache.allocate(self.backend, |backend| backend.restore(parked))?;
                self.place(index, sequence)?;
            }
        }
        Ok(())
    }

    /// Runs a request on this sequence, if there is one and it can hold the prompt. Otherwise the request waits.
    fn place(&mut self, index: usize, sequence: Option<B::Sequence>) -> Result<bool> {
        let alone = self.running() == 0;
        let task = &mut self.tasks[index];
        let tokens = self.limits.with_lookahead(task.length.max(task.job.prompt.tokens.len()));
        if let Some(mut sequence) = sequence
            && self.cache.reserve(self.backend, &mut sequence, tokens)?
        {
            task.run(sequence);
            return Ok(true);
        }
        if alone {
            task.fail(Error::OutOfMemory { tokens });
        }
        self.short_of_memory = true;
        Ok(false)
    }

    /// Starts a queued request on a sequence that holds so many tokens of its prompt.
    fn start(&mut self, index: usize, sequence: Option<B::Sequence>, cached: usize) -> Result<()> {
        let task = &mut self.tasks[index];
        let (prompt, total) = (&task.job.prompt, task.job.prompt.tokens.len());
        task.marks = self.cache.marks(prompt, cached);
        task.marks.retain(|mark| mark.length > cached);
        (task.length, task.cached) = (cached, cached);
        if self.place(index, sequence)? {
            self.totals.prompt_tokens += total as u64;
            self.totals.cached_tokens += cached as u64;
            self.publish();
            self.tasks[index].report_progress();
        }
        Ok(())
    }

    /// Reserves room for each run of the next window, parking the youngest requests if it must.
    ///
    /// An open chunk may hold the memory that is missing, so then a request that finds none just waits for its end.
    fn make_room(&mut self) -> Result<()> {
        for index in 0..self.tasks.len() {
            let task = &mut self.tasks[index];
            let tokens = self.limits.with_lookahead(task.length);
            task.lacks_room = false;
            if let (State::Generating(sequence), Some(_)) = (&mut task.state, &self.chunk) {
                task.lacks_room = !self.backend.reserve(sequence, tokens)?;
                continue;
            }
            while let State::Generating(sequence) = &mut self.tasks[index].state
                && !self.cache.reserve(self.backend, sequence, tokens)?
            {
                let alone = self.running() == 1;
                let Some(youngest) = self.tasks.iter_mut().rfind(|task| task.is_running()) else { break };
                if alone {
                    youngest.fail(Error::OutOfMemory { tokens });
                } else if matches!(youngest.state, State::Fetching(_)) {
                    self.requeue_fetch();
                } else if let Some(sequence) = youngest.take_sequence() {
                    youngest.state = State::Parked(self.backend.park(&sequence)?);
                    self.cache.trim(self.backend);
                    self.totals.preemptions += 1;
                    self.short_of_memory = true;
                }
            }
        }
        Ok(())
    }

    /// Lets slow masks be made aside. If every request is waiting for its own, there is nothing to do for a moment.
    fn poll_constraints(&mut self) {
        let others_wait = self.tasks.len() > 1;
        let generating = self.tasks.iter_mut().filter(|task| task.is_generating());
        generating.flat_map(|task| &mut task.job.constraint).for_each(|constraint| constraint.poll(others_wait));
        if self.tasks.iter().any(Task::is_generating) && !self.tasks.iter().any(Task::is_ready) {
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
    }

    /// Runs one window.
    fn generate(&mut self) -> Result<()> {
        self.slicer.begin_window();
        self.make_room()?;
        let started = self.backend.now();
        let Limits { context, drafts: most_drafts, has_draft_layer, .. } = self.limits;
        self.poll_constraints();
        let mut tasks: Vec<_> = self.tasks.iter_mut().filter(|task| task.is_ready()).collect();
        let Some(deepest) = tasks.iter().map(|task| task.length).max() else { return Ok(()) };

        let room = context.saturating_sub(deepest + ROW_TILE as usize);
        let max_steps = if has_draft_layer { most_drafts.min(room) } else { 0 };
        let drafters: Vec<_> =
            tasks.iter().map(|task| (&task.job.drafter, most_drafts.min(task.allowance - 1))).collect();
        let plan = self.policy.plan(&drafters, self.limits.window_rows, max_steps);

        let mut inputs = plan.drafts;
        for (task, tokens) in tasks.iter().zip(&mut inputs) {
            task.job.constraint.iter().for_each(|constraint| constraint.screen(tokens));
            tokens.insert(0, task.pending);
        }
        let (mut runs, mut constraints) = (Vec::new(), Vec::new());
        for (task, tokens) in tasks.iter_mut().zip(&inputs) {
            if let State::Generating(sequence) = &mut task.state {
                runs.push(Run { sequence, tokens, sampling: &task.job.sampling, masks: &[], keep_all: false });
                constraints.push((task.job.constraint.as_mut(), tokens));
            }
        }
        let mut masks = || {
            let each = constraints.iter_mut().flat_map(|(constraint, tokens)| match constraint {
                Some(constraint) => constraint.masks(&tokens[1..]),
                None => vec![None; tokens.len()],
            });
            each.collect()
        };
        let outcomes = match self.backend.generate(&mut runs, plan.steps, &mut masks) {
            Ok(outcomes) => outcomes,
            Err(error) => return interrupt(tasks, error),
        };

        self.published.set_moving(true);
        if !std::mem::take(&mut self.just_prefilled) {
            let (time, drafts) =
                (self.backend.now() - started, inputs.iter().map(|tokens| tokens.len() as f64 - 1.0).sum());
            self.policy.observe(Shape { runs: inputs.len(), drafts, steps: plan.steps }, time);
            self.slicer.observe_window(time);
        }
        let mut updates = Vec::new();
        for ((task, outcome), tokens) in tasks.into_iter().zip(outcomes).zip(&inputs) {
            let update = match outcome {
                Ok(outcome) => task.advance(outcome, tokens.len() - 1, most_drafts, &mut self.totals),
                Err(error) => {
                    task.state = State::Ended;
                    Update::Failed(error.into())
                }
            };
            updates.push((task.job.updates.clone(), update));
        }
        // A caller that has its reply must find it in the statistics.
        self.publish();
        updates.into_iter().for_each(|(caller, update)| drop(caller.send(update)));
        Ok(())
    }
}

/// Fails the requests of a window that was interrupted or gave no numbers, and passes any other error on. No checkpoint
/// is spoiled, since one is saved only after its chunk has gone well.
fn interrupt<'a, B: Backend + 'a>(tasks: impl IntoIterator<Item = &'a mut Task<B>>, error: RunnerError) -> Result<()> {
    let copy = || match &error {
        RunnerError::Interrupted(reason) => Some(RunnerError::Interrupted(reason.clone())),
        &RunnerError::NotFinite { tokens } => Some(RunnerError::NotFinite { tokens }),
        _ => None,
    };
    if copy().is_none() {
        return Err(error);
    }
    tasks.into_iter().zip(std::iter::from_fn(copy)).for_each(|(task, error)| task.fail(error.into()));
    Ok(())
}
