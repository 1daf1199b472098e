//! A model on its devices: its weights, its sequences, and the windows that move them on.
//!
//! A *window* is some rows that go through the model together. [`Runner::read`] is prefill, which runs chunks of a
//! prompt. [`Runner::generate`] is decode, which runs a few rows of several sequences, samples them and drafts what
//! follows. A row's result depends on which of the two ran it, and never on the other rows or on how the text was cut.

// Each part uses only those above it:
//
//   devices          which devices there are, and how they are opened
//   memory           the arena, pools and staging buffers
//   weights          where weights lie in a buffer, and how they get there
//   sequences        recurrent state and the KV cache, and the store that holds them
//   forward          the forward pass, as lists of operations
//   expert_cache     the experts that a small GPU holds, and the ways to serve a miss
//   plan             what goes where, before anything is allocated
//   shard            all that one device holds of a loaded model
//   split            the shards of one to four devices, and the way from each to the next
//   prefill, decode  one window, from a store's sequences through the shards

mod decode;
mod devices;
mod error;
mod expert_cache;
mod forward;
mod info;
mod memory;
mod options;
mod plan;
mod prefill;
mod ram;
mod sampling;
mod sequences;
mod shard;
mod size;
mod split;
mod stopwatch;
#[cfg(test)]
mod tests;
mod weights;
mod work;

use std::borrow::BorrowMut;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::ThreadPoolBuilder;
use strata_kernels::Op;
pub use strata_kernels::Peaks;
pub use strata_kernels::matmul::InstructionSet;
pub use strata_kernels::ops::CacheFormat;
use strata_model::{Model, Pixels};

pub use self::decode::{Outcome, Run};
pub use self::devices::{DeviceChoice, DeviceList, MAX_DEVICES};
use self::error::Result;
pub use self::error::RunnerError;
pub(crate) use self::error::check_tokens;
pub use self::expert_cache::trace::{Replay, Trace, TraceError};
use self::forward::window::Segment;
pub use self::info::{CacheInfo, RunnerInfo, TierCounts};
pub use self::options::{HyperFormat, LoadProgress, Misses, RunnerOptions};
pub use self::plan::fit::{Fit, Footprint};
use self::plan::split::{PartPlan, SplitPlan};
pub use self::prefill::Picture;
pub(crate) use self::prefill::{OnLogits, OpenChunk, Passage};
pub use self::ram::Ram;
pub use self::sampling::{Logprobs, MAX_LOGIT_BIAS, Sampling};
pub(crate) use self::sequences::image::{Image, Lane};
pub(crate) use self::sequences::parking::Parking;
pub use self::sequences::sequence::{Parked, Sequence};
use self::sequences::store::SequenceStore;
use self::shard::Shard;
pub use self::shard::profiler::OpTime;
use self::shard::profiler::Profiler;
pub use self::shard::tower::Tower;
use self::split::Split;
use self::stopwatch::Stopwatch;
use self::work::Census;
pub use self::work::Work;

/// A loaded model. It runs one window at a time, for any of its [`Sequence`]s.
pub struct Runner {
    info: RunnerInfo,
    model: Model,
    split: Split,
    store: SequenceStore,
}

impl Runner {
    /// Packs a model's weights onto the devices that the options name.
    pub fn new(model: &Model, options: &RunnerOptions) -> Result<Self> {
        Self::load(model, options, &|_, _| {})
    }

    /// Like [`Self::new`], and reports how far it has come.
    pub fn load(model: &Model, options: &RunnerOptions, progress: LoadProgress) -> Result<Self> {
        let mut stopwatch = Stopwatch::start();
        model.check_unchanged()?;
        let threads = ThreadPoolBuilder::new()
            .num_threads(options.threads)
            .thread_name(|index| format!("strata-io-{index}"))
            .build()
            .map_err(|error| strata_kernels::Error::Threads(error.to_string()))?;
        let (devices, soundness) = threads.join(|| devices::open(options), || model.check_pack());
        let (devices, ()) = (devices?, soundness?);
        stopwatch.lap("opening the device");
        let plan = SplitPlan::new(model, devices, options)?;
        let describe = |part: &PartPlan| part.plan.describe(&part.device, threads.current_num_threads());
        let mut parts: Vec<_> = plan.parts.iter().map(describe).collect();
        let (model, faster_gpus) = (plan.model.clone(), plan.faster_gpus.clone());
        stopwatch.lap("planning memory");

        let bytes = |part: &RunnerInfo| part.dense_bytes + part.embedding_bytes + part.expert_bytes + part.mapped_bytes;
        let (done, total) = (AtomicUsize::new(0), parts.iter().map(bytes).sum::<usize>());
        let advance = |bytes| progress((done.fetch_add(bytes, Ordering::Relaxed) + bytes) as u64, total as u64);
        let (split, store) = Split::load(plan, &Arc::new(threads), &advance)?;
        progress(total as u64, total as u64);
        model.check_unchanged()?;
        for (part, shard) in parts.iter_mut().zip(&split.shards) {
            part.cache = shard.experts.cache().map(|cache| cache.info());
        }
        let info = RunnerInfo { chunk_tokens: split.sizes.chunk, faster_gpus, ..RunnerInfo::join(parts) };
        Ok(Self { info, model, split, store })
    }

    /// Where the model is and what it can take.
    pub fn info(&self) -> &RunnerInfo {
        &self.info
    }

    /// The model, with YaRN if the context called for it.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Starts a sequence, unless memory is short for now.
    pub fn open(&mut self) -> Result<Option<Sequence>> {
        self.store.open()
    }

    /// Makes room for `tokens` in all, or for the whole context if that is less. False if memory is short for now.
    pub fn reserve(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<bool> {
        self.store.reserve(sequence, tokens)
    }

    /// Copies a sequence on the device, unless memory is short for now.
    pub fn fork(&mut self, sequence: &Sequence) -> Result<Option<Sequence>> {
        self.store.fork(sequence)
    }

    /// Copies a sequence to RAM.
    pub fn park(&mut self, sequence: &Sequence) -> Result<Parked> {
        self.store.park(sequence)
    }

    /// Copies a parked sequence to the device, unless memory is short for now.
    pub fn restore(&mut self, parked: &Parked) -> Result<Option<Sequence>> {
        self.store.restore(parked)
    }

    /// The bytes that sequences can still take.
    pub fn available_bytes(&self) -> usize {
        self.store.available_bytes()
    }

    /// The bytes of RAM that parked sequences hold.
    pub fn parked_bytes(&self) -> usize {
        self.store.parked_bytes()
    }

    /// Turns a picture into the embeddings of a [`Picture`], with the model's vision tower.
    pub fn encode(&mut self, pixels: &Pixels) -> Result<Arc<[f32]>> {
        self.split.strongest().encode(pixels)
    }

    /// Prefills a prompt from where `sequence` stands up to `end`. `tokens` and `pictures` are the whole prompt's.
    ///
    /// This samples nothing: to go on from a prompt, give its last token to [`Self::generate`] instead. It may return
    /// while the last chunk is still running, so a caller can go chunk by chunk without idling the device.
    #[doc(alias = "prefill")]
    pub fn read(&mut self, sequence: &mut Sequence, tokens: &[u32], end: usize, pictures: &[Picture]) -> Result<()> {
        self.read_passage(Passage { sequence, tokens, end, pictures }, None)
    }

    /// Like [`Self::read`], and gives `each` the logits that follow each token. Those that are not finite are an error.
    pub fn read_logits(
        &mut self,
        sequence: &mut Sequence,
        tokens: &[u32],
        end: usize,
        pictures: &[Picture],
        mut each: impl FnMut(&[f32]),
    ) -> Result<()> {
        self.read_passage(Passage { sequence, tokens, end, pictures }, Some(&mut each))?;
        Ok(self.model().check_unchanged()?)
    }

    fn read_passage(&mut self, passage: Passage<&mut Sequence>, on_logits: Option<OnLogits>) -> Result<()> {
        passage.check(&self.split.last().program)?;
        let (wants_logits, ignore) = (on_logits.is_some(), &mut |_: &[f32]| {});
        let on_logits = on_logits.map_or(ignore as OnLogits, |each| each);
        while passage.sequence.len() < passage.end {
            let chunk =
                self.begin_chunk(vec![Passage { sequence: &mut *passage.sequence, ..passage }], wants_logits)?;
            self.finish_chunk(chunk, on_logits)?;
        }
        Ok(())
    }

    /// Runs one window of up to [`RunnerInfo::window_rows`] rows. With a draft layer,
    /// each outcome has up to `draft_depth` drafts.
    ///
    /// `logits`, if given, is replaced by those of every row, after any penalties, bias and masks.
    #[doc(alias = "decode")]
    pub fn generate(
        &mut self,
        runs: &mut [Run],
        draft_depth: usize,
        logits: Option<&mut Vec<f32>>,
    ) -> Result<Vec<Outcome>> {
        decode::run_window(&mut self.split, &mut self.store, runs, draft_depth, logits, &mut Vec::new)?
            .into_iter()
            .collect()
    }

    /// Like [`Self::generate`], but a run that meets [`RunnerError::NotFinite`] fails alone, and the others go on.
    pub fn generate_each(&mut self, runs: &mut [Run], draft_depth: usize) -> Result<Vec<Result<Outcome>>> {
        self.generate_masked(runs, draft_depth, &mut Vec::new)
    }

    /// Like [`Self::generate_each`], with a mask for each of the window's rows that is made while the device runs.
    pub(crate) fn generate_masked(
        &mut self,
        runs: &mut [Run],
        draft_depth: usize,
        masks: &mut dyn FnMut() -> Vec<Option<Vec<u32>>>,
    ) -> Result<Vec<Result<Outcome>>> {
        decode::run_window(&mut self.split, &mut self.store, runs, draft_depth, None, masks)
    }

    /// Waits for the work that [`Self::read`] has left running.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.split.shards.iter().try_for_each(|shard| shard.device.synchronize())?)
    }

    /// Where the experts that generated windows chose were found so far, if they are cached.
    pub fn expert_counts(&self) -> Option<TierCounts> {
        let counts = self.split.shards.iter().filter_map(|shard| Some(shard.experts.cache()?.counts));
        counts.reduce(|sum, more| TierCounts {
            cached: sum.cached + more.cached,
            fetched: sum.fetched + more.fetched,
            on_host: sum.on_host + more.on_host,
        })
    }

    /// Says which device of a split has faulted, if that is the cause of an error.
    pub(crate) fn blame(&self, error: RunnerError) -> RunnerError {
        self.split.blame(error)
    }
}

/// What the scheduler needs to run generated windows between a chunk's layers. [`OpenChunk`] has the rules.
impl Runner {
    pub(crate) fn begin_chunk<S: BorrowMut<Sequence>>(
        &mut self,
        passages: Vec<Passage<S>>,
        wants_logits: bool,
    ) -> Result<OpenChunk<S>> {
        OpenChunk::begin(&mut self.split, &mut self.store, passages, wants_logits)
    }

    pub(crate) fn awaits_disk<S: BorrowMut<Sequence>>(&self, chunk: &OpenChunk<S>) -> bool {
        chunk.awaits_disk(&self.split)
    }

    pub(crate) fn run_layers<S: BorrowMut<Sequence>>(&mut self, chunk: &mut OpenChunk<S>, count: usize) -> Result<()> {
        chunk.run_layers(&mut self.split, &mut self.store, count)
    }

    pub(crate) fn finish_chunk<S: BorrowMut<Sequence>>(
        &mut self,
        chunk: OpenChunk<S>,
        on_logits: OnLogits,
    ) -> Result<Vec<S>> {
        chunk.finish(&mut self.split, &mut self.store, on_logits)
    }
}

/// What the prefix cache needs to copy sequences on other threads.
impl Runner {
    pub(crate) fn bytes_to_park(&self, sequence: &Sequence) -> Result<usize> {
        self.store.bytes_to_park(sequence)
    }

    pub(crate) fn begin_parking(&mut self, sequence: &Sequence) -> Result<Option<Parking>> {
        self.store.begin_parking(sequence)
    }

    pub(crate) fn end_parking(&mut self, sequence: &Sequence, parking: Parking) -> Result<Parked> {
        self.store.end_parking(sequence, parking)
    }

    pub(crate) fn image(&self, sequence: &Sequence, length: usize) -> Result<Image> {
        self.store.image(sequence, length)
    }

    pub(crate) fn lanes(&self, count: usize, bytes: usize) -> Result<Vec<Lane>> {
        Lane::several(self.split.shards.iter().map(|shard| &shard.device), count, bytes)
    }
}

/// What benchmarks need.
impl Runner {
    /// Turns the timing of each operation on or off. It slows windows down.
    pub fn set_profiling(&mut self, on: bool) {
        self.split.shards.iter_mut().for_each(|shard| shard.profiler = on.then(Default::default));
    }

    /// The times since profiling began or was last taken, in the order that the steps first ran.
    pub fn take_profile(&mut self) -> Vec<OpTime> {
        let (each, mut all) = (self.split.shards.iter_mut().flat_map(|shard| &mut shard.profiler), Profiler::default());
        each.flat_map(|profiler| std::mem::take(&mut profiler.times)).for_each(|time| all.add(time));
        all.times
    }

    /// Starts to count the least work in the windows that follow, which slows them down.
    pub fn start_counting(&mut self) {
        for shard in &mut self.split.shards {
            shard.profiler = Some(Profiler { census: Some(Census::default()), ..Profiler::default() });
        }
    }

    /// Stops that, and gives the work.
    pub fn stop_counting(&mut self) -> Work {
        self.split.shards.iter_mut().filter_map(|shard| Some(shard.profiler.take()?.census?.work)).sum()
    }

    /// Lengthens a sequence without reading anything, to time windows at a depth. Its later output means nothing.
    ///
    /// Pages are copied from the sequence's own, so that attention finds keys like real ones.
    pub fn skip(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<()> {
        self.store.skip(sequence, tokens)
    }

    /// The named operations of a generated window, from the embedding to sampling. Panics unless it has from one
    /// row to [`RunnerInfo::window_rows`].
    pub fn window_ops(&self, rows: usize) -> Vec<(&'static str, Op)> {
        let most = self.info.window_rows;
        assert!((1..=most).contains(&rows), "a generated window holds 1 to {most} rows");
        let lists = itertools::iproduct!(&self.split.shards, Segment::all(rows, 1, 0).into_iter().take(3));
        lists
            .map(|(shard, segment)| shard.record(segment))
            .flat_map(|list| list.labels.into_iter().zip(list.ops))
            .collect()
    }

    /// The rates of the runner's device. The CPU's are measured, which takes a moment.
    ///
    /// A split's GPUs take turns to read a window's weights, and compute a prompt side by side.
    pub fn peaks(&self) -> Result<Peaks> {
        if self.info.gpu.is_none() {
            return Ok(self.split.last().device.peaks()?);
        }
        let (mut peaks, mut seconds_a_byte) =
            (Peaks { bytes: 0.0, float_operations: 0.0, integer_operations: 0.0 }, 0.0);
        for Shard { device, program, .. } in &self.split.shards {
            let own = device.peaks()?;
            seconds_a_byte += program.model.layers.len() as f64 / self.model.layers.len() as f64 / own.bytes;
            peaks.float_operations += own.float_operations;
            peaks.integer_operations += own.integer_operations;
        }
        Ok(Peaks { bytes: 1.0 / seconds_a_byte, ..peaks })
    }

    /// The least work in generating one token at `depth`.
    pub fn token_work(&self, depth: usize) -> Work {
        Work::estimate(self.window_ops(1), depth..depth + 1, false, self.info.gpu.is_some())
    }

    /// The least work from a prompt's ids to its first token, if its experts are chosen evenly.
    pub fn prompt_work(&self, tokens: usize) -> Work {
        Work::estimate(self.window_ops(1), 0..tokens, true, self.info.gpu.is_some())
    }
}
