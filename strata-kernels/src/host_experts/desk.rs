//! The host's end of one GPU's [`Mailbox`]. Any thread may see a request first and do any of its work, so one that the
//! system pauses does not hold up the GPU.

use std::mem::offset_of;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use half::f16;

use super::job::{Job, Made};
use super::layer::{Blob, BlobSource, HostLayer};
use crate::ops::{MAX_ACTIVE_EXPERTS, MAX_PLACED_ROWS, Mailbox, NOT_FOR_HOST, Tiers};
use crate::simd::InstructionSet;
use crate::threads::{Board, Repeatable, Scatter, Takeover};
use crate::{Buffer, Device, Error, Result};

/// A request that has taken this long tells of each step, so that the GPUs go on waiting.
const SLOW: Duration = Duration::from_millis(10);

pub(super) struct Desk {
    /// Threads hold it while they work on a request. It comes first, since its job refers to the buffers.
    board: RwLock<Board<Posted>>,
    layers: Vec<HostLayer>,
    blobs: Arc<dyn BlobSource>,
    mailbox: Buffer,
    inputs: Buffer,
    outputs: Buffer,
    busy_nanoseconds: AtomicU64,
    has_panicked: AtomicBool,
    is_closed: AtomicBool,
}

/// A request's job, its progress and its start, or `None` if the request names no layer or no expert.
type Posted = Option<(Job<'static, Blob>, Takeover, Instant)>;

/// A job that tells of its progress.
struct Watched<'a> {
    job: &'a Job<'static, Blob>,
    desks: &'a [Arc<Desk>],
    start: Instant,
}

impl Repeatable for Watched<'_> {
    type Output = Made;

    fn needs(&self, task: usize) -> Range<usize> {
        self.job.needs(task)
    }

    fn prepare(&self, task: usize, step: usize) {
        self.job.prepare(task, step);
    }

    fn compute(&self, task: usize) -> Made {
        self.job.compute(task)
    }

    fn store(&self, task: usize, made: Made) {
        self.job.store(task, made);
        note_progress(self.desks, self.start);
    }
}

/// Tells all desks that share the threads, since their requests wait behind this one.
fn note_progress(desks: &[Arc<Desk>], start: Instant) {
    if start.elapsed() > SLOW {
        for desk in desks {
            desk.word(offset_of!(Mailbox, progress)).fetch_add(1, Ordering::Relaxed);
        }
    }
}

impl Desk {
    pub fn new(device: &Device, layers: Vec<HostLayer>, blobs: Arc<dyn BlobSource>) -> Result<Self> {
        layers.iter().try_for_each(HostLayer::check)?;
        let most = |size: fn(&HostLayer) -> usize| layers.iter().map(size).max().unwrap_or(0);
        let row_bytes = MAX_PLACED_ROWS as usize * most(|layer| layer.shape.width) * size_of::<f16>();
        Ok(Self {
            board: RwLock::new(Board::new()),
            mailbox: device.allocate_host(size_of::<Mailbox>())?,
            inputs: device.allocate_host(row_bytes)?,
            outputs: device.allocate_host(row_bytes * most(|layer| layer.active))?,
            layers,
            blobs,
            busy_nanoseconds: 0.into(),
            has_panicked: false.into(),
            is_closed: false.into(),
        })
    }

    pub fn tiers(&self) -> Tiers {
        Tiers {
            mailbox: self.mailbox.pointer(),
            host_inputs: self.inputs.pointer(),
            host_outputs: self.outputs.pointer(),
            ..Tiers::default()
        }
    }

    pub fn layer(&self, index: usize) -> HostLayer {
        self.layers[index]
    }

    pub fn busy_time(&self) -> Duration {
        Duration::from_nanos(self.busy_nanoseconds.load(Ordering::Relaxed))
    }

    pub fn check(&self) -> Result<()> {
        if self.has_panicked.load(Ordering::Acquire) {
            return Err(Error::HostExpertsPanicked);
        }
        match self.timed_out().load(Ordering::Acquire) {
            0 => Ok(()),
            _ => Err(Error::HostExpertsTimedOut),
        }
    }

    /// Waits until no thread is at work here, and none will be.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Release);
        *self.board.write().unwrap_or_else(PoisonError::into_inner) = Board::new();
    }

    /// Forgets a failure and any request that was left. Nothing may be asking.
    pub fn reopen(&self) {
        self.close();
        for word in [self.request(), self.answer(), self.timed_out()] {
            word.store(0, Ordering::Release);
        }
        self.has_panicked.store(false, Ordering::Release);
        self.is_closed.store(false, Ordering::Release);
    }

    /// Asks as the GPU would for so many rows that all choose these experts. Nothing else may be asking.
    pub fn ask(&self, layer: usize, rows: usize, experts: &[u16]) {
        self.word(offset_of!(Mailbox, layer)).store(layer as u32, Ordering::Relaxed);
        self.word(offset_of!(Mailbox, rows)).store(rows as u32, Ordering::Relaxed);
        let active = self.layers[layer].active;
        for (place, choice) in self.choices()[..rows * active].iter().enumerate() {
            choice.store(experts.get(place % active).copied().unwrap_or(NOT_FOR_HOST), Ordering::Relaxed);
        }
        // The GPU counts its requests upwards, so going down from its last cannot be taken for its next.
        self.request().fetch_sub(1, Ordering::Release);
    }

    pub fn is_answered(&self) -> bool {
        self.request().load(Ordering::Relaxed) == self.answer().load(Ordering::Acquire)
    }

    /// Whether [`Self::serve`] has work to do.
    pub fn is_asked(&self) -> bool {
        !self.is_answered() && self.is_open()
    }

    /// Helps with the request until it is done. So many `threads` are expected to, which also serve all of `desks`.
    pub fn serve(&self, desks: &[Arc<Self>], threads: usize) {
        let board = self.board.read().unwrap_or_else(PoisonError::into_inner);
        let serve = || {
            let posting = board.job(self.request(), || self.read_job(desks, threads));
            let Some((request, posted)) = posting.as_deref() else { return };
            let &(ref job, ref progress, start) = posted.as_ref().expect("a request names a layer and an expert");
            if progress.help(&Watched { job, desks, start }, || self.is_open()) {
                self.answer().store(*request, Ordering::Release);
                self.busy_nanoseconds.fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
            }
        };
        if self.is_open() && catch_unwind(AssertUnwindSafe(serve)).is_err() {
            self.has_panicked.store(true, Ordering::Release);
        }
    }

    fn is_open(&self) -> bool {
        !self.is_closed.load(Ordering::Acquire) && !self.has_panicked.load(Ordering::Acquire)
    }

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
        let count = (MAX_PLACED_ROWS * MAX_ACTIVE_EXPERTS) as usize;
        // SAFETY: as for `word`.
        unsafe { slice::from_raw_parts(self.mailbox.range(offset_of!(Mailbox, choices), 2 * count), count) }
    }

    /// A thread that is late may read parts of the next request, here or in the job. So it trusts nothing and reads only
    /// atomics.
    fn read_job(&self, desks: &[Arc<Self>], threads: usize) -> Posted {
        let field = |offset| self.word(offset).load(Ordering::Relaxed) as usize;
        let (start, index) = (Instant::now(), field(offset_of!(Mailbox, layer)));
        let layer = *self.layers.get(index)?;
        let rows = field(offset_of!(Mailbox, rows)).min(MAX_PLACED_ROWS as usize);
        let choices: Vec<_> =
            self.choices()[..rows * layer.active].iter().map(|choice| choice.load(Ordering::Relaxed)).collect();
        for expert in choices.iter().filter(|&&expert| expert != NOT_FOR_HOST).map(|&expert| usize::from(expert)) {
            (expert < layer.count).then(|| self.blobs.prefetch(index, expert))?;
        }
        let blob = |expert| {
            note_progress(desks, start);
            self.blobs.blob(index, expert)
        };
        let bytes = rows * layer.shape.width * size_of::<f16>();
        // SAFETY: as for `word`, since the buffer outlives the job and `new` has checked that widths are multiples of 8.
        let inputs: &[AtomicU64] = unsafe { slice::from_raw_parts(self.inputs.range(0, bytes), bytes / 8) };
        let read_row = move |row: usize, values: &mut [f16]| {
            let words = &inputs[row * values.len() / 4..];
            for (values, word) in values.as_chunks_mut::<4>().0.iter_mut().zip(words) {
                *values = bytemuck::cast(word.load(Ordering::Relaxed));
            }
        };
        // SAFETY: the outputs outlive the job. It writes them only before its answer, and the GPU reads them
        // only between that and its next request.
        let outputs = unsafe { Scatter::from_raw(self.outputs.pointer(), self.outputs.bytes() / size_of::<f16>()) };
        let job = Job::new(InstructionSet::best(), layer, &choices, blob, read_row, outputs, threads);
        let progress = Takeover::new(job.tasks());
        (job.tasks() > 0).then_some((job, progress, start))
    }
}
