//! The threads that serve one or several [`Desk`]s.
//!
//! A request lasts tens of microseconds, less than it takes to wake a thread. So the threads spin while they are
//! [`Awake`], and sleep otherwise.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{hint, mem, thread};

use super::desk::Desk;
use super::headcount::{Headcount, Waits};
use crate::threads::spin;
use crate::{Error, Result};

/// The threads stay up this long after a window, since the next one usually follows at once.
const LINGER: Duration = Duration::from_millis(2);
/// A spinning thread that finds this much time gone has been paused. Interrupts take less.
const PAUSE: Duration = Duration::from_micros(100);

pub(super) struct Crew {
    shared: Arc<Shared>,
    workers: Vec<thread::JoinHandle<()>>,
}

struct Shared {
    desks: Vec<Arc<Desk>>,
    /// Absent if the user chose the count. With it, the thread that drives the GPU works too.
    headcount: Option<Mutex<Headcount>>,
    /// The workers beyond this many sleep.
    active: AtomicUsize,
    wakers: AtomicUsize,
    /// Since the headcount last heard of them.
    waits: Mutex<Waits>,
    is_dismissed: AtomicBool,
}

/// Keeps the threads answering until it is dropped.
pub struct Awake(Arc<Shared>);

impl Drop for Awake {
    fn drop(&mut self) {
        self.0.wakers.fetch_sub(1, Ordering::Release);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Crew {
    /// If it `adapts`, it uses only as many of the `workers` as find a core free.
    pub fn start(desks: Vec<Arc<Desk>>, workers: usize, adapts: bool) -> Result<Self> {
        let shared = Arc::new(Shared {
            desks,
            headcount: adapts.then(|| Mutex::new(Headcount::new(workers))),
            active: workers.into(),
            wakers: 0.into(),
            waits: Mutex::default(),
            is_dismissed: false.into(),
        });
        let mut crew = Self { shared, workers: Vec::new() };
        for index in 0..workers {
            let (builder, shared) =
                (thread::Builder::new().name(format!("strata-expert-{index}")), crew.shared.clone());
            crew.workers
                .push(builder.spawn(move || shared.work(index)).map_err(|error| Error::Threads(error.to_string()))?);
        }
        Ok(crew)
    }

    pub fn workers(&self) -> usize {
        self.workers.len()
    }

    pub fn adapts(&self) -> bool {
        self.shared.headcount.is_some()
    }

    pub fn desks(&self) -> &[Arc<Desk>] {
        &self.shared.desks
    }

    /// Those that are at work now.
    pub fn threads(&self) -> usize {
        self.shared.threads()
    }

    /// Wakes as many workers as should be at work now.
    pub fn wake(&self) -> Awake {
        self.wake_some(match &self.shared.headcount {
            Some(headcount) => lock(headcount).observe(self.take_waits()),
            None => self.workers(),
        })
    }

    pub fn wake_some(&self, workers: usize) -> Awake {
        self.shared.wakers.fetch_add(1, Ordering::Release);
        self.shared.active.store(workers, Ordering::Release);
        self.workers[..workers].iter().for_each(|worker| worker.thread().unpark());
        Awake(self.shared.clone())
    }

    pub fn take_waits(&self) -> Waits {
        mem::take(&mut lock(&self.shared.waits))
    }

    /// Makes this thread one of the crew until `is_done`, if the crew adapts. If not, it returns at once.
    pub fn help_until(&self, is_done: impl Fn() -> bool) {
        while self.adapts() && !is_done() {
            self.shared.take_turn(&is_done);
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.shared.is_dismissed.store(true, Ordering::Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A desk catches the panics of its work.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn threads(&self) -> usize {
        self.active.load(Ordering::Relaxed) + usize::from(self.headcount.is_some())
    }

    fn is_awake(&self) -> bool {
        self.wakers.load(Ordering::Acquire) > 0
    }

    /// One worker's life.
    fn work(&self, index: usize) {
        let is_dismissed = || self.is_dismissed.load(Ordering::Acquire);
        let is_spare = || index >= self.active.load(Ordering::Acquire);
        while !is_dismissed() {
            let was_awake = self.is_awake();
            let was_asked = self.take_turn(|| is_spare() || is_dismissed());
            if is_spare() || !(was_asked || was_awake || self.is_awake()) {
                thread::park();
            }
        }
    }

    /// Waits a while for requests unless it `should_leave`, serves them, and says whether there were any.
    fn take_turn(&self, should_leave: impl Fn() -> bool) -> bool {
        let is_asked = || self.desks.iter().any(|desk| desk.is_asked());
        let has_news = || is_asked() || should_leave();
        let waits = match self.headcount {
            Some(_) if self.is_awake() => Some(hold_core_until(|| has_news() || !self.is_awake())),
            _ => {
                spin::for_at_most(LINGER, has_news);
                None
            }
        };
        let asked = self.desks.iter().filter(|desk| desk.is_asked());
        let served = asked.map(|desk| desk.serve(&self.desks, self.threads())).count();
        if let Some(waits) = waits {
            *lock(&self.waits) += waits;
        }
        served > 0
    }
}

/// Spins until `is_ready` or for [`LINGER`], and notes how much of that time the system gave the core to others.
///
/// It never yields: beside a busy program, each yield would cost the thread a whole time slice.
fn hold_core_until(is_ready: impl Fn() -> bool) -> Waits {
    let (mut waits, mut last) = (Waits::default(), Instant::now());
    loop {
        hint::spin_loop();
        let (is_ready, now) = (is_ready(), Instant::now());
        let step = now - mem::replace(&mut last, now);
        waits += Waits { all: step, paused: if step > PAUSE { step } else { Duration::ZERO } };
        if is_ready || waits.all > LINGER {
            return waits;
        }
    }
}
