//! Threads that compute experts for the GPU while it runs a window.
//!
//! A request lasts tens of microseconds, less than it takes to wake a thread. So the threads spin while they are
//! [awake](HostExperts::wake), and sleep otherwise. Any of them may see a request first and do any of its work,
//! so one that the system pauses does not hold up the GPU.

use std::mem::offset_of;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use half::f16;

use super::job::{Job, Made};
use super::layer::{Blob, BlobSource, HostLayer};
use crate::ops::{MAX_ACTIVE_EXPERTS, MAX_GENERATED_ROWS, Mailbox, NOT_FOR_HOST, Tiers};
use crate::simd::InstructionSet;
use crate::threads::{Board, Repeatable, Scatter, Takeover, spin};
use crate::{Buffer, Device, Error, Result};

/// The threads stay up this long after a window, since the next one usually follows at once.
const LINGER: Duration = Duration::from_millis(2);
/// A request that has taken this long tells the GPU of each step, so that it goes on waiting.
const SLOW: Duration = Duration::from_millis(10);

/// The host's side of [`Tiers`].
pub struct HostExperts {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    layers: Vec<HostLayer>,
    blobs: Arc<dyn BlobSource>,
    busy_nanoseconds: AtomicU64,
    thread_count: usize,
    mailbox: Buffer,
    inputs: Buffer,
    outputs: Buffer,
    wakers: AtomicUsize,
    has_panicked: AtomicBool,
    is_stopped: AtomicBool,
}

/// A request's job and its progress, or `None` if the request names no layer or no expert.
type Posted = Option<(Job<'static, Blob>, Takeover, Instant)>;

/// A job that tells of its progress.
struct Watched<'a> {
    job: &'a Job<'static, Blob>,
    shared: &'a Shared,
    start: Instant,
}

impl Repeatable for Watched<'_> {
    type Output = Made;

    fn needs(&self, task: usize) -> Range<usize> {
        self.job.needs(task)
    }

    fn compute(&self, task: usize) -> Made {
        self.job.compute(task)
    }

    fn store(&self, task: usize, made: Made) {
        self.job.store(task, made);
        self.shared.note_progress(self.start);
    }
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
    pub fn start(device: &Device, layers: Vec<HostLayer>, blobs: Arc<dyn BlobSource>, threads: usize) -> Result<Self> {
        layers.iter().try_for_each(HostLayer::check)?;
        let most = |size: fn(&HostLayer) -> usize| layers.iter().map(size).max().unwrap_or(0);
        let row_bytes = MAX_GENERATED_ROWS as usize * most(|layer| layer.shape.width) * size_of::<f16>();
        let shared = Arc::new(Shared {
            thread_count: threads.max(1),
            mailbox: device.allocate_host(size_of::<Mailbox>())?,
            inputs: device.allocate_host(row_bytes)?,
            outputs: device.allocate_host(row_bytes * most(|layer| layer.active))?,
            layers,
            blobs,
            busy_nanoseconds: 0.into(),
            wakers: 0.into(),
            has_panicked: false.into(),
            is_stopped: false.into(),
        });
        let mut experts = Self { shared, threads: Vec::new() };
        experts.spawn()?;
        Ok(experts)
    }

    fn spawn(&mut self) -> Result<()> {
        let board = Arc::new(Board::new());
        for index in 0..self.shared.thread_count {
            let (shared, board) = (self.shared.clone(), board.clone());
            let serve = move || {
                if catch_unwind(AssertUnwindSafe(|| shared.serve(&board))).is_err() {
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
        for word in [shared.request(), shared.answer(), shared.timed_out()] {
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

    /// How long all requests so far have taken, from the first sight of each to its answer.
    pub fn busy_time(&self) -> Duration {
        Duration::from_nanos(self.shared.busy_nanoseconds.load(Ordering::Relaxed))
    }

    /// Whether every request so far was answered. If not, results are wrong from then until a [`Self::restart`].
    pub fn check(&self) -> Result<()> {
        if self.shared.has_panicked.load(Ordering::Acquire) {
            return Err(Error::HostExpertsPanicked);
        }
        match self.shared.timed_out().load(Ordering::Acquire) {
            0 => Ok(()),
            _ => Err(Error::HostExpertsTimedOut),
        }
    }

    /// Asks as the GPU would for so many rows that all choose these experts, and gives the time until the answer.
    ///
    /// # Safety
    /// No work that may ask for experts can be running.
    pub unsafe fn time(&mut self, layer: usize, rows: usize, experts: &[u16]) -> Result<Duration> {
        let (_awake, shared) = (self.wake(), &*self.shared);
        shared.word(offset_of!(Mailbox, layer)).store(layer as u32, Ordering::Relaxed);
        shared.word(offset_of!(Mailbox, rows)).store(rows as u32, Ordering::Relaxed);
        let active = shared.layers[layer].active;
        for (place, choice) in shared.choices()[..rows * active].iter().enumerate() {
            choice.store(experts.get(place % active).copied().unwrap_or(NOT_FOR_HOST), Ordering::Relaxed);
        }
        // The GPU counts its requests upwards, so going down from its last cannot be taken for its next.
        let (start, request) = (Instant::now(), shared.request().load(Ordering::Relaxed).wrapping_sub(1));
        shared.request().store(request, Ordering::Release);
        let is_answered = || shared.answer().load(Ordering::Acquire) == request;
        spin::until(|| is_answered() || !shared.is_running());
        self.check()?;
        if !is_answered() {
            return Err(Error::HostExpertsTimedOut);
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
        self.word(offset_of!(Mailbox, request))
    }

    fn answer(&self) -> &AtomicU32 {
        self.word(offset_of!(Mailbox, answer))
    }

    fn timed_out(&self) -> &AtomicU32 {
        self.word(offset_of!(Mailbox, timed_out))
    }

    fn choices(&self) -> &[AtomicU16] {
        let count = (MAX_GENERATED_ROWS * MAX_ACTIVE_EXPERTS) as usize;
        // SAFETY: as for `word`.
        unsafe { slice::from_raw_parts(self.mailbox.range(offset_of!(Mailbox, choices), 2 * count), count) }
    }

    /// One row of inputs, four values to a word.
    fn input_row(&self, row: usize, width: usize) -> &[AtomicU64] {
        let bytes = width * size_of::<f16>();
        // SAFETY: as for `word`, since `start` has checked that widths are multiples of 8.
        unsafe { slice::from_raw_parts(self.inputs.range(row * bytes, bytes), bytes / size_of::<u64>()) }
    }

    fn is_running(&self) -> bool {
        !self.is_stopped.load(Ordering::Acquire) && !self.has_panicked.load(Ordering::Acquire)
    }

    fn note_progress(&self, start: Instant) {
        if start.elapsed() > SLOW {
            self.word(offset_of!(Mailbox, progress)).fetch_add(1, Ordering::Relaxed);
        }
    }

    /// One thread's life.
    fn serve(&self, board: &Board<Posted>) {
        let mut seen = 0;
        while self.is_running() {
            let has_news = || self.request().load(Ordering::Relaxed) != seen || !self.is_running();
            let was_awake = self.wakers.load(Ordering::Acquire) > 0;
            if !spin::for_at_most(LINGER, has_news) {
                if !was_awake && self.wakers.load(Ordering::Acquire) == 0 {
                    thread::park();
                }
            } else if let Some((request, posted)) = board.job(self.request(), || self.read_job()).as_deref() {
                seen = *request;
                let &(ref job, ref progress, start) = posted.as_ref().expect("a request names a layer and an expert");
                if progress.help(&Watched { job, shared: self, start }, || self.is_running()) {
                    self.answer().store(*request, Ordering::Release);
                    self.busy_nanoseconds.fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
                }
            }
        }
    }

    /// A thread that is late may read parts of the next request here, so it trusts nothing and reads only atomics.
    fn read_job(&self) -> Posted {
        let field = |offset| self.word(offset).load(Ordering::Relaxed) as usize;
        let (start, index) = (Instant::now(), field(offset_of!(Mailbox, layer)));
        let layer = *self.layers.get(index)?;
        let rows = field(offset_of!(Mailbox, rows)).min(MAX_GENERATED_ROWS as usize);
        let choices: Vec<_> =
            self.choices()[..rows * layer.active].iter().map(|choice| choice.load(Ordering::Relaxed)).collect();
        for expert in choices.iter().filter(|&&expert| expert != NOT_FOR_HOST).map(|&expert| usize::from(expert)) {
            (expert < layer.count).then(|| self.blobs.prefetch(index, expert))?;
        }
        let blob = |expert| {
            self.note_progress(start);
            self.blobs.blob(index, expert)
        };
        let read_row = |row, values: &mut [f16]| {
            for (values, word) in values.as_chunks_mut::<4>().0.iter_mut().zip(self.input_row(row, layer.shape.width)) {
                *values = bytemuck::cast(word.load(Ordering::Relaxed));
            }
        };
        // SAFETY: the outputs outlive the threads. A job writes them only before its answer, and the GPU reads them
        // only between that and its next request.
        let outputs = unsafe { Scatter::from_raw(self.outputs.pointer(), self.outputs.bytes() / size_of::<f16>()) };
        let job = Job::new(InstructionSet::best(), layer, &choices, blob, read_row, outputs, self.thread_count);
        let progress = Takeover::new(job.tasks());
        (job.tasks() > 0).then_some((job, progress, start))
    }
}
