//! The threads that parse, tokenise and compile grammars, or wait for the model to load.
//!
//! A job gets a thread to itself, so that a slow one holds up no other. The thread that was last idle goes first: the
//! allocator keeps for each thread what its largest request needed, so a changing cast makes the process grow.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, oneshot};

use crate::lock;

const MAX_THREADS: usize = 64;

type Thread = mpsc::Sender<Box<dyn FnOnce() + Send>>;

/// The threads end when this is dropped.
pub(crate) struct Workers {
    places: Arc<Semaphore>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    idle: Vec<Thread>,
    /// When each running job began, oldest first.
    running: Vec<Instant>,
}

impl Workers {
    pub fn new() -> Self {
        Self { places: Arc::new(Semaphore::new(MAX_THREADS)), state: Arc::default() }
    }

    /// The result of `work`, or `None` if it panicked or no thread could be started.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let place = self.places.clone().acquire_owned().await.ok()?;
        let idle = lock(&self.state).idle.pop();
        let thread = idle.or_else(start_thread)?;
        let (answer, answered) = oneshot::channel();
        let (state, own_thread) = (self.state.clone(), thread.clone());
        let job = move || {
            let began = Instant::now();
            lock(&state).running.push(began);
            let result = catch_unwind(AssertUnwindSafe(work)).ok();
            let mut state = lock(&state);
            let index = state.running.iter().position(|&time| time == began).expect("it was added above");
            state.running.remove(index);
            state.idle.push(own_thread);
            drop((state, place));
            answer.send(result).ok();
        };
        thread.send(Box::new(job)).ok()?;
        answered.await.ok()?
    }

    /// How long the oldest job has been running.
    pub fn longest_running(&self) -> Duration {
        lock(&self.state).running.first().map_or(Duration::ZERO, Instant::elapsed)
    }
}

fn start_thread() -> Option<Thread> {
    let (thread, jobs): (Thread, _) = mpsc::channel();
    let work = move || jobs.into_iter().for_each(|job| job());
    std::thread::Builder::new().name("strata-prepare".into()).spawn(work).ok().map(|_| thread)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn jobs_that_do_not_end_hold_up_no_other_and_show_their_age() {
        let (workers, gate) = (Workers::new(), Arc::new(std::sync::Barrier::new(17)));
        for _ in 0..16 {
            let gate = gate.clone();
            assert!(workers.run(move || gate.wait()).now_or_never().is_none());
        }
        assert_eq!(workers.run(|| 7).await, Some(7));
        while workers.longest_running().is_zero() {
            std::thread::yield_now();
        }
        gate.wait();
        assert_eq!(workers.run(|| -> u8 { panic!("a job fails") }).await, None);
    }
}
