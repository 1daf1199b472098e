//! Threads that compute experts for a GPU while it runs a window.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::crew::{Awake, Crew};
use super::desk::Desk;
use super::headcount::{counts_to_try, fewest_fast};
use super::layer::{BlobSource, HostLayer};
use crate::ops::Tiers;
use crate::threads::spin;
use crate::{Device, Error, Result};

/// A request has too few tasks for more.
const MOST_WORKERS: usize = 31;
/// The rows and experts of a request by which the threads are chosen, as in a window with drafts.
const USUAL_REQUEST: (usize, usize) = (2, 4);
/// Each count of threads is timed in so many rounds, each of so many requests.
const TRIES: (usize, usize) = (3, 6);

/// The host's side of [`Tiers`].
pub struct HostExperts {
    desk: Arc<Desk>,
    crew: Arc<Crew>,
}

impl HostExperts {
    /// Starts `threads` threads that serve these layers, which requests name by their index.
    ///
    /// With zero, their number is [chosen](Self::choose_threads), and falls while other programs keep cores busy. The
    /// thread that drives the GPU then counts as one, and should [help](Self::help_until) whenever it would wait.
    pub fn start(device: &Device, layers: Vec<HostLayer>, blobs: Arc<dyn BlobSource>, threads: usize) -> Result<Self> {
        let desk = Arc::new(Desk::new(device, layers, blobs)?);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let workers = if threads == 0 { (cores - 1).clamp(1, MOST_WORKERS) } else { threads };
        Ok(Self { crew: Arc::new(Crew::start(vec![desk.clone()], workers, threads == 0)?), desk })
    }

    /// Keeps the fewest threads that are nearly as fast as any number, unless they were started with a number. It times
    /// these experts of a layer, which should be in RAM and together far outweigh the CPU's caches.
    ///
    /// # Safety
    /// No work that may ask for experts can be running.
    pub unsafe fn choose_threads(&mut self, layer: usize, experts: &[u16]) -> Result<()> {
        let (rows, count) = (USUAL_REQUEST.0, USUAL_REQUEST.1.min(self.desk.layer(layer).active));
        if !self.crew.adapts() || self.crew.workers() == 1 || experts.len() < count {
            return Ok(());
        }
        let mut times: Vec<_> = counts_to_try(self.crew.workers()).map(|count| (count, Duration::MAX)).collect();
        let mut requests = experts.chunks_exact(count).cycle();
        for _ in 0..TRIES.0 {
            for (workers, best) in &mut times {
                let _awake = self.crew.wake_some(*workers);
                for experts in requests.by_ref().take(TRIES.1) {
                    *best = self.time_awake(layer, rows, experts)?.min(*best);
                }
            }
        }
        let workers = fewest_fast(&times, self.crew.take_waits());
        self.crew = Arc::new(Crew::start(self.crew.desks().to_vec(), workers, true)?);
        Ok(())
    }

    /// Has one set of threads serve all of these, each of which answers its own GPU. They are as many as the most that
    /// any had. None of them may be [awake](Self::wake).
    pub fn share_threads(all: &mut [&mut Self]) -> Result<()> {
        let Some(largest) = all.iter().map(|each| &each.crew).max_by_key(|crew| crew.workers()) else { return Ok(()) };
        let desks = all.iter().map(|each| each.desk.clone()).collect();
        let crew = Arc::new(Crew::start(desks, largest.workers(), largest.adapts())?);
        all.iter_mut().for_each(|each| each.crew = crew.clone());
        Ok(())
    }

    /// How many threads compute at present.
    pub fn threads(&self) -> usize {
        self.crew.threads()
    }

    /// Waits until no thread works on a request. Requests then go unanswered.
    pub fn stop(&mut self) {
        self.desk.close();
    }

    /// Forgets a failure and any request that was left, and answers again on the same [`Self::tiers`].
    ///
    /// # Safety
    /// No work that may ask for experts can be running.
    pub unsafe fn restart(&mut self) {
        self.desk.reopen();
    }

    /// The fields of [`Tiers`] that are in host memory.
    pub fn tiers(&self) -> Tiers {
        self.desk.tiers()
    }

    /// Call it before queueing work that may ask for experts, and keep the result until that work has ended.
    pub fn wake(&self) -> Awake {
        self.crew.wake()
    }

    /// Computes experts on this thread too, until `is_done`. It returns at once if the threads were given a number.
    pub fn help_until(&self, is_done: impl Fn() -> bool) {
        self.crew.help_until(is_done);
    }

    /// How long all requests so far have taken, from the first sight of each to its answer.
    pub fn busy_time(&self) -> Duration {
        self.desk.busy_time()
    }

    /// Whether every request so far was answered. If not, results are wrong from then until a [`Self::restart`].
    pub fn check(&self) -> Result<()> {
        self.desk.check()
    }

    /// Asks as the GPU would for so many rows that all choose these experts, and gives the time until the answer.
    ///
    /// # Safety
    /// No work that may ask for experts can be running.
    pub unsafe fn time(&mut self, layer: usize, rows: usize, experts: &[u16]) -> Result<Duration> {
        let _awake = self.wake();
        self.time_awake(layer, rows, experts)
    }

    fn time_awake(&self, layer: usize, rows: usize, experts: &[u16]) -> Result<Duration> {
        let start = Instant::now();
        self.desk.ask(layer, rows, experts);
        self.help_until(|| !self.desk.is_asked());
        spin::until(|| !self.desk.is_asked());
        self.check()?;
        if self.desk.is_answered() { Ok(start.elapsed()) } else { Err(Error::HostExpertsTimedOut) }
    }
}

impl Drop for HostExperts {
    fn drop(&mut self) {
        self.stop();
    }
}
