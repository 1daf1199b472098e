//! Threads that compute experts for the GPU while it runs a window.
//!
//! A request lasts tens of microseconds, less than it takes to wake a thread. So the threads spin while they are
//! [awake](HostExperts::wake), and sleep otherwise.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use half::f16;

use super::job::Job;
use super::layer::HostLayer;
use crate::ops::{MAX_HOST_ROWS, Mailbox, NOT_FOR_HOST, Tiers};
use crate::simd::InstructionSet;
use crate::threads::Scatter;
use crate::{Buffer, Device, Error, Result};

/// The threads stay up this long after a window, since the next one usually follows at once.
const LINGER: Duration = Duration::from_millis(2);

/// The host's side of [`Tiers`].
pub struct HostExperts {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    layers: Vec<HostLayer>,
    thread_count: usize,
    mailbox: Buffer,
    inputs: Buffer,
    outputs: Buffer,
    /// The latest job and the request that it answers.
    job: RwLock<Option<Arc<(Job, u32)>>>,
    jobs_begun: AtomicU32,
    wakers: AtomicUsize,
    has_panicked: AtomicBool,
    is_stopped: AtomicBool,
}

/// Keeps the threads answering until it is dropped.
pub struct Awake(Arc<Shared>);

impl Drop for Awake {
    fn drop(&mut self) {
        self.0.wakers.fetch_sub(1, Ordering::Release);
    }
}

impl HostExperts {
    /// Starts `threads` threads that serve these layers, which requests name by their index.
    ///
    /// # Safety
    /// The layers' blobs must stay valid and unchanged until the result is dropped.
    pub unsafe fn start(device: &Device, layers: Vec<HostLayer>, threads: usize) -> Result<Self> {
        let most = |size: fn(&HostLayer) -> usize| layers.iter().map(size).max().unwrap_or(0);
        let row_bytes = MAX_HOST_ROWS as usize * most(|layer| layer.shape.width) * size_of::<f16>();
        let shared = Arc::new(Shared {
            thread_count: threads.max(1),
            mailbox: device.allocate_host(size_of::<Mailbox>())?,
            inputs: device.allocate_host(row_bytes)?,
            outputs: device.allocate_host(row_bytes * most(|layer| layer.active))?,
            layers,
            job: RwLock::default(),
            jobs_begun: 0.into(),
            wakers: 0.into(),
            has_panicked: false.into(),
            is_stopped: false.into(),
        });
        let mut experts = Self { shared, threads: Vec::new() };
        experts.spawn()?;
        Ok(experts)
    }

    fn spawn(&mut self) -> Result<()> {
        for index in 0..self.shared.thread_count {
            let shared = self.shared.clone();
            let serve = move || {
                if catch_unwind(AssertUnwindSafe(|| shared.serve(index == 0))).is_err() {
                    shared.has_panicked.store(true, Ordering::Release);
                }
            };
            let thread = thread::Builder::new().name(format!("strata-expert-{index}")).spawn(serve);
            self.threads.push(thread.map_err(|error| Error::Threads(error.to_string()))?);
        }
        Ok(())
    }

    /// Ends the threads, and waits for them. Requests then go unanswered.
    pub fn stop(&mut self) {
        self.shared.is_stopped.store(true, Ordering::Release);
        for thread in self.threads.drain(..) {
            thread.thread().unpark();
            // A panic has been caught and reported already.
            let _ = thread.join();
        }
    }

    /// Forgets a failure and any request that was left, and starts new threads on the same [`Self::tiers`].
    ///
    /// # Safety
    /// No work that may ask for experts can be running.
    pub unsafe fn restart(&mut self) -> Result<()> {
        self.stop();
        let shared = &self.shared;
        for word in [shared.request(), shared.answer(), shared.timed_out(), &shared.jobs_begun] {
            word.store(0, Ordering::Release);
        }
        shared.has_panicked.store(false, Ordering::Release);
        shared.is_stopped.store(false, Ordering::Release);
        self.spawn()
    }

    /// The fields of [`Tiers`] that are in host memory.
    pub fn tiers(&self) -> Tiers {
        let Shared { mailbox, inputs, outputs, .. } = &*self.shared;
        Tiers {
            mailbox: mailbox.pointer(),
            host_inputs: inputs.pointer(),
            host_outputs: outputs.pointer(),
            ..Tiers::default()
        }
    }

    /// Call it before queueing work that may ask for experts, and keep the result until that work has ended.
    pub fn wake(&self) -> Awake {
        self.shared.wakers.fetch_add(1, Ordering::Release);
        self.threads.iter().for_each(|thread| thread.thread().unpark());
        Awake(self.shared.clone())
    }

    /// Whether every request so far was answered. If not, results are wrong from then until a [`Self::restart`].
    pub fn check(&self) -> Result<()> {
        if self.shared.has_panicked.load(Ordering::Acquire) {
            return Err(Error::HostExperts("have panicked"));
        }
        match self.shared.timed_out().load(Ordering::Acquire) {
            0 => Ok(()),
            _ => Err(Error::HostExperts("did not answer within a second")),
        }
    }

    /// Asks for one row's experts as the GPU would, and gives the time until the answer.
    ///
    /// # Safety
    /// No work that may ask for experts can be running.
    pub unsafe fn time(&mut self, layer: usize, experts: &[u16]) -> Result<Duration> {
        let (_awake, shared) = (self.wake(), &*self.shared);
        // SAFETY: between requests nothing else touches these fields.
        unsafe {
            let mailbox = shared.mailbox.pointer::<Mailbox>();
            ((*mailbox).layer, (*mailbox).rows) = (layer as u32, 1);
            (*mailbox).choices = std::array::from_fn(|rank| experts.get(rank).copied().unwrap_or(NOT_FOR_HOST));
        }
        // The GPU counts its requests upwards, so going down from its last cannot be taken for its next.
        let (start, request, mut spin) =
            (Instant::now(), shared.request().load(Ordering::Relaxed).wrapping_sub(1), Spin(0));
        shared.request().store(request, Ordering::Release);
        while shared.answer().load(Ordering::Acquire) != request {
            self.check()?;
            spin.pause();
        }
        Ok(start.elapsed())
    }
}

impl Drop for HostExperts {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the word is aligned host memory that lives as long as `self`, and the host uses it only atomically.
        unsafe { AtomicU32::from_ptr(self.mailbox.range(offset, size_of::<u32>())) }
    }

    fn request(&self) -> &AtomicU32 {
        self.word(std::mem::offset_of!(Mailbox, request))
    }

    fn answer(&self) -> &AtomicU32 {
        self.word(std::mem::offset_of!(Mailbox, answer))
    }

    fn timed_out(&self) -> &AtomicU32 {
        self.word(std::mem::offset_of!(Mailbox, timed_out))
    }

    fn is_running(&self) -> bool {
        !self.is_stopped.load(Ordering::Acquire) && !self.has_panicked.load(Ordering::Acquire)
    }

    /// One thread's life. The leader also turns requests into jobs.
    fn serve(&self, is_leader: bool) {
        let (mut last_request, mut jobs_seen, mut idle_since, mut spin) = (0, 0, None, Spin(0));
        // SAFETY: the outputs are host memory that the GPU reads only between an answer and its next request.
        let outputs = unsafe { Scatter::from_raw(self.outputs.pointer(), self.outputs.bytes() / size_of::<f16>()) };
        while self.is_running() {
            if is_leader && self.request().load(Ordering::Acquire) != last_request {
                last_request = self.request().load(Ordering::Acquire);
                let job = Arc::new((self.read_job(), last_request));
                let previous = self.job.write().unwrap_or_else(PoisonError::into_inner).replace(job);
                self.jobs_begun.fetch_add(1, Ordering::Release);
                drop(previous);
            }
            let begun = self.jobs_begun.load(Ordering::Acquire);
            if std::mem::replace(&mut jobs_seen, begun) != begun {
                let job = self.job.read().unwrap_or_else(PoisonError::into_inner).clone();
                let go_on = || (spin.pause(), self.is_running()).1;
                if let Some((job, request)) = job.as_deref()
                    && job.work(outputs, go_on)
                {
                    self.answer().store(*request, Ordering::Release);
                }
            }
            if self.wakers.load(Ordering::Acquire) > 0 {
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() > LINGER {
                thread::park();
            }
            spin.pause();
        }
    }

    fn read_job(&self) -> Job {
        // SAFETY: the GPU wrote these before the request, and writes nothing more until it is answered.
        unsafe {
            let mailbox = self.mailbox.pointer::<Mailbox>();
            let (layer, rows) = (self.layers[(*mailbox).layer as usize], (*mailbox).rows as usize);
            let values = rows * layer.shape.width;
            let inputs = std::slice::from_raw_parts(self.inputs.range(0, values * size_of::<f16>()), values);
            Job::new(
                InstructionSet::best(),
                layer,
                &(&(*mailbox).choices)[..rows * layer.active],
                inputs,
                self.thread_count,
            )
        }
    }
}

/// Busy waiting that lets another thread have the core now and then, in case there are more threads than cores.
struct Spin(u32);

impl Spin {
    fn pause(&mut self) {
        self.0 = self.0.wrapping_add(1);
        if self.0.is_multiple_of(128) { thread::yield_now() } else { std::hint::spin_loop() }
    }
}
