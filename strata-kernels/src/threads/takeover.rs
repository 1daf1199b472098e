//! Tasks that a paused thread cannot hold up: whoever has waited too long for one does it too.
//!
//! A task is computed without side effects, perhaps several times, and only the first result is stored. Storing is
//! the one step that cannot be taken over, so it should be brief.

use std::cell::Cell;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::spin;
use super::sync::atomic::{AtomicU8, Ordering};
use super::tasks::Tasks;

/// How long a thread waits for another, beyond the time that its own last task took. The system pauses a thread for
/// milliseconds.
pub(super) const PATIENCE: Duration = Duration::from_micros(100);

/// Work whose tasks give the same result each time.
pub(crate) trait Repeatable {
    type Output;

    /// The earlier tasks whose stored results this one reads.
    fn needs(&self, task: usize) -> Range<usize>;
    /// Fills a moment of the wait for those, as by prefetching. The steps count from zero.
    fn prepare(&self, _task: usize, _step: usize) {}
    /// May still be running after the whole work has ended.
    fn compute(&self, task: usize) -> Self::Output;
    /// Called once for each task.
    fn store(&self, task: usize, output: Self::Output);
}

const OPEN: u8 = 0;
const STORING: u8 = 1;
const STORED: u8 = 2;

/// The progress of one [`Repeatable`] piece of work. Its tasks are taken in order.
pub(crate) struct Takeover {
    tasks: Tasks,
    states: Vec<AtomicU8>,
}

impl Takeover {
    pub(crate) fn new(count: usize) -> Self {
        let tasks = Tasks::new(1);
        tasks.deal(count);
        Self { tasks, states: (0..count).map(|_| AtomicU8::new(OPEN)).collect() }
    }

    /// Helps until every task is stored, and says whether this thread stored the last. It gives up if, after a long
    /// wait, `goes_on` says no.
    pub(crate) fn help(&self, work: &impl Repeatable, goes_on: impl Fn() -> bool) -> bool {
        let mut helper = Helper { progress: self, work, goes_on, patience: PATIENCE, stored_last: false };
        helper.run_all();
        helper.stored_last
    }
}

/// One thread's part. Its methods give `None` once it has given up.
struct Helper<'a, W, G> {
    progress: &'a Takeover,
    work: &'a W,
    goes_on: G,
    patience: Duration,
    stored_last: bool,
}

impl<W: Repeatable, G: Fn() -> bool> Helper<'_, W, G> {
    fn run_all(&mut self) -> Option<()> {
        let Takeover { tasks, states } = self.progress;
        while let Some(task) = tasks.take(0, true) {
            self.run(task)?;
            if self.stored_last {
                // The caller has an answer to give.
                return Some(());
            }
        }
        self.wait_for(0..states.len(), || ())
    }

    /// Returns once these tasks are stored, by this thread if need be.
    fn wait_for(&mut self, tasks: Range<usize>, meanwhile: impl Fn()) -> Option<()> {
        for task in tasks {
            let state = &self.progress.states[task];
            let is_stored = || {
                state.load(Ordering::Acquire) == STORED || {
                    meanwhile();
                    false
                }
            };
            while !spin::for_at_most(self.patience, is_stored) {
                (self.goes_on)().then_some(())?;
                self.run(task)?;
            }
        }
        Some(())
    }

    fn run(&mut self, task: usize) -> Option<()> {
        let (work, step) = (self.work, Cell::new(0));
        self.wait_for(work.needs(task), || work.prepare(task, step.replace(step.get() + 1)))?;
        let state = &self.progress.states[task];
        if state.load(Ordering::Relaxed) == OPEN {
            let start = Instant::now();
            let output = self.work.compute(task);
            self.patience = PATIENCE + start.elapsed();
            if state.compare_exchange(OPEN, STORING, Ordering::Relaxed, Ordering::Relaxed).is_ok() {
                self.work.store(task, output);
                state.store(STORED, Ordering::Release);
                self.stored_last |= self.progress.tasks.finish(1);
            }
        }
        Some(())
    }
}
