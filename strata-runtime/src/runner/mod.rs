//! A model on a device: its weights, its sequences, and the windows that move them on.
//!
//! A *window* is some rows that go through the model together. [`Runner::read`] runs chunks of a prompt, and
//! [`Runner::generate`] runs short runs of several sequences, samples them and drafts what follows. A row's result
//! depends on which of the two ran it, and never on the other rows or on how the text was cut.

mod error;
mod expert_cache;
mod forward;
mod memory;
mod options;
mod plan;
mod sampling;
mod sequences;
mod shard;
mod tower;
mod weights;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use rayon::ThreadPool;
pub use strata_kernels::Peaks;
pub use strata_kernels::ops::{CacheFormat, TierCounts};
use strata_kernels::{Buffer, Device, Recording};
use strata_model::{Model, Pixels};

use self::error::Result;
pub use self::error::RunnerError;
pub(crate) use self::error::check_tokens;
use self::forward::program::Program;
use self::forward::workspace::{Frame, Segment, Workspace};
use self::memory::pool::Pool;
use self::memory::staging::Staging;
pub use self::options::{CacheInfo, DeviceChoice, Misses, RunnerInfo, RunnerOptions};
pub use self::plan::ram::Ram;
pub use self::sampling::{Logprobs, MAX_LOGIT_BIAS, Sampling};
use self::sequences::pages::OffloadedPages;
pub use self::sequences::sequence::{Parked, Sequence};
pub use self::shard::decode::{Outcome, Run};
pub use self::shard::measure::{OpTime, Work};
pub use self::shard::prefill::Picture;
pub use self::tower::Tower;
use self::weights::ngrams::{Gatherer, Trigram};

/// A loaded model. It runs one window at a time, for any of its [`Sequence`]s.
pub struct Runner {
    info: RunnerInfo,
    device: Device,
    threads: Arc<ThreadPool>,
    recordings: HashMap<Segment, Recording>,
    program: Program,
    workspace: Workspace,
    /// Empty if chunks borrow from the expert cache.
    chunk_memory: Buffer,
    window_scratch: Buffer,
    stagings: Stagings,
    gatherer: Gatherer,
    pool: Pool,
    offloaded_pages: OffloadedPages,
    parked_bytes: Arc<AtomicUsize>,
    /// Loaded for the first picture.
    tower: Option<Tower>,
    /// Present while profiling.
    profile: Option<Vec<OpTime>>,
}

/// What the host sends before a window.
struct Stagings {
    table: Staging,
    ngrams: Staging,
    page_table: Staging,
}

impl Runner {
    /// Where the model is and what it can take.
    pub fn info(&self) -> &RunnerInfo {
        &self.info
    }

    /// The model, with YaRN if the context called for it.
    pub fn model(&self) -> &Model {
        &self.program.model
    }

    /// Turns a picture into the embeddings of a [`Picture`], with the model's vision tower.
    pub fn encode(&mut self, pixels: &Pixels) -> Result<Arc<[f32]>> {
        let tower = match (&mut self.tower, &self.program.model.vision) {
            (Some(tower), _) => tower,
            (tower, Some(vision)) => tower.insert(self.threads.install(|| Tower::load(vision, &self.device))?),
            (_, None) => {
                return Err(RunnerError::Misuse("this model has no vision tower: give its file with --mmproj"));
            }
        };
        tower.encode(pixels)
    }

    /// Waits for the work that [`Self::read`] has left running.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.device.synchronize()?)
    }

    /// Gathers a window's n-gram rows and queues their upload.
    fn send_ngrams(&mut self, trigrams: &[Trigram], frame: Frame) -> Result<()> {
        let Some(ple) = self.program.model.ple() else { return Ok(()) };
        let staging = &mut self.stagings.ngrams;
        let bytes = self.gatherer.gather(ple, trigrams, &self.device, &self.threads, staging.open()?)?;
        // SAFETY: the frame has room for the n-gram rows of its window.
        unsafe { staging.send(frame.ngrams.cast(), bytes) }
    }

    /// Replaces `output` by the first `rows` rows of logits, once the queued work has made them.
    fn download_logits(&self, rows: usize, output: &mut Vec<f32>) -> Result<()> {
        let (vocabulary, width) = (self.info.vocabulary, weights::dense::logit_width(&self.program.model));
        output.resize(rows * vocabulary, 0.0);
        for (row, target) in output.chunks_mut(vocabulary).enumerate() {
            let source = self.workspace.at(self.workspace.logits + row * width * size_of::<f32>());
            // SAFETY: no window has more rows of logits than the workspace holds, and the copy ends before the borrow.
            unsafe { self.device.copy(target.as_mut_ptr().cast(), source, size_of_val(target)) }?;
        }
        self.synchronize()
    }
}

/// Where a buffer starts. One that is only planned is somewhere other than null, which operations take for absent.
fn base_of(buffer: &Option<Buffer>) -> *mut u8 {
    buffer.as_ref().map_or(std::ptr::without_provenance_mut(4096), Buffer::pointer)
}
