//! Small uses of each file, as `parallel.rs` and `host_experts/pool.rs` make them.

use std::ops::Range;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use loom::sync::atomic::{AtomicBool, AtomicU32};
use loom::thread;

use crate::board::Board;
use crate::spin;
use crate::takeover::{Repeatable, Takeover};
use crate::team::Team;

fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(model);
}

/// Plain memory, whose unordered uses loom reports.
#[derive(Default)]
struct Plain(UnsafeCell<u32>);

// SAFETY: loom runs one thread at a time.
unsafe impl Sync for Plain {}

impl Plain {
    fn get(&self) -> u32 {
        // SAFETY: as above.
        self.0.with(|value| unsafe { *value })
    }

    fn add(&self, amount: u32) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value += amount });
    }
}

#[test]
fn a_team_runs_each_task_once_and_orders_its_loops() {
    check(3, || {
        let team = Arc::new(Team::new(2));
        let follower = thread::spawn({
            let team = team.clone();
            move || team.follow(1)
        });
        let values: [Plain; 3] = Default::default();
        // SAFETY: this thread leads.
        unsafe {
            team.share(3, &|task| values[task].add(1)).unwrap();
            team.share(2, &|task| values[task].add(10 * values[2].get())).unwrap();
        }
        assert_eq!(values.each_ref().map(Plain::get), [11, 11, 1]);
        team.dismiss();
        follower.join().unwrap();
    });
}

/// Task 0 doubles the input, and task 1 adds one to that and gives it out.
struct Chain {
    input: u32,
    middle: Plain,
    output: Arc<Plain>,
    progress: Takeover,
    /// If there is one, the first thread to compute anything sleeps on it.
    pause: Option<(AtomicBool, Notify)>,
}

impl Chain {
    fn new(input: u32, output: Arc<Plain>) -> Self {
        Self { input, middle: Plain::default(), output, progress: Takeover::new(2), pause: None }
    }

    fn help(&self) -> bool {
        self.progress.help(self, || true)
    }
}

impl Repeatable for Chain {
    type Output = u32;

    fn needs(&self, task: usize) -> Range<usize> {
        0..task
    }

    fn compute(&self, task: usize) -> u32 {
        if let Some((is_taken, wake)) = &self.pause
            && !is_taken.swap(true, Relaxed)
        {
            wake.wait();
        }
        if task == 0 { 2 * self.input } else { self.middle.get() + 1 }
    }

    fn store(&self, task: usize, value: u32) {
        if task == 0 { self.middle.add(value) } else { self.output.add(value) }
    }
}

fn two_helpers_finish_a_chain(pauses: bool) {
    check(3, move || {
        let pause = pauses.then(|| (AtomicBool::new(false), Notify::new()));
        let chain = Arc::new(Chain { pause, ..Chain::new(3, Arc::default()) });
        let help = move || {
            let is_last = chain.help();
            assert_eq!(chain.output.get(), 7);
            chain.pause.iter().for_each(|(_, wake)| wake.notify());
            is_last
        };
        let other = thread::spawn(help.clone());
        assert_ne!(help(), other.join().unwrap(), "exactly one thread answers");
    });
}

#[test]
fn each_task_is_stored_once_after_those_that_it_needs() {
    two_helpers_finish_a_chain(false);
}

#[test]
fn a_thread_that_sleeps_in_a_task_holds_nothing_up() {
    two_helpers_finish_a_chain(true);
}

/// The memory that a GPU shares with the host's threads.
#[derive(Default)]
struct Mailbox {
    request: AtomicU32,
    input: AtomicU32,
    output: Arc<Plain>,
    answer: AtomicU32,
}

impl Mailbox {
    fn ask(&self, request: u32, input: u32) {
        self.input.store(input, Relaxed);
        self.request.store(request, Release);
    }

    fn serve_once(&self, board: &Board<Chain>) {
        let posting = board.job(&self.request, || Chain::new(self.input.load(Relaxed), self.output.clone()));
        if let Some((request, chain)) = posting.as_deref()
            && chain.help()
        {
            self.answer.store(*request, Release);
        }
    }
}

/// The other thread may be at any step of the first request when the second is written, and must not spoil it.
#[test]
fn a_late_thread_spoils_no_later_request() {
    check(3, || {
        let (mailbox, board) = (Arc::new(Mailbox::default()), Arc::new(Board::new()));
        mailbox.ask(1, 3);
        let other = thread::spawn({
            let (mailbox, board) = (mailbox.clone(), board.clone());
            move || mailbox.serve_once(&board)
        });
        for (request, total) in [(1, 7), (2, 7 + 201)] {
            mailbox.serve_once(&board);
            spin::until(|| mailbox.answer.load(Acquire) == request);
            assert_eq!(mailbox.output.get(), total);
            if request == 1 {
                mailbox.ask(2, 100);
            }
        }
        other.join().unwrap();
        assert_eq!((mailbox.output.get(), mailbox.answer.load(Relaxed)), (208, 2));
    });
}
