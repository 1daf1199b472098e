//! The threads that parse, tokenise and compile grammars, or wait for the model to load.
//!
//! They are few and stay, unlike those of tokio's blocking pool. The allocator keeps for each thread what its largest
//! request needed, so a changing cast of threads makes the process grow.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};

use tokio::sync::oneshot;

const THREADS: usize = 4;

type Job = Box<dyn FnOnce() + Send>;

/// The threads end when this is dropped.
pub(crate) struct Workers(mpsc::Sender<Job>);

impl Workers {
    pub fn start() -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Job>();
        let jobs = Arc::new(Mutex::new(jobs));
        for _ in 0..THREADS {
            let jobs = jobs.clone();
            let next = move || jobs.lock().ok()?.recv().ok();
            let work = move || std::iter::from_fn(next).for_each(|job| drop(catch_unwind(AssertUnwindSafe(job))));
            std::thread::Builder::new().name("strata-prepare".into()).spawn(work)?;
        }
        Ok(Self(sender))
    }

    /// The result of `work`, or `None` if it panicked. It is skipped if the future is dropped before its turn.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let (answer, answered) = oneshot::channel();
        let job = move || {
            if !answer.is_closed() {
                answer.send(work()).ok();
            }
        };
        self.0.send(Box::new(job)).ok()?;
        answered.await.ok()
    }
}
