//! A model on a device: its weights, its sequences, and the windows that move them on.
//!
//! A *window* is some rows that go through the model together. [`Runner::read`] runs chunks of a prompt, and
//! [`Runner::generate`] runs short runs of several sequences, samples them and drafts what follows. A row's result
//! depends on which of the two ran it, and never on the other rows or on how the text was cut.

mod budget;
mod chunk;
mod error;
mod experts;
mod generate;
mod image;
mod layout;
mod measure;
mod ngrams;
mod options;
mod pages;
mod pool;
mod prompt;
mod recorder;
mod sequence;
mod staging;
mod tiers;
mod tower;
mod weights;
mod workspace;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use rayon::{ThreadPool, ThreadPoolBuilder};
pub use strata_kernels::Peaks;
pub use strata_kernels::ops::CacheFormat;
pub use strata_kernels::ops::TierCounts;
use strata_kernels::ops::{PAGE_TOKENS, Page, ROW_TILE};
use strata_kernels::{Buffer, Device, Recording};
use strata_model::{Model, Pixels, Yarn};

use self::budget::Budget;
pub use self::error::RunnerError;
use self::error::{Result, require};
use self::experts::Experts;
pub use self::generate::{Logprobs, MAX_LOGIT_BIAS, Outcome, Run, Sampling};
use self::layout::{Layout, pages_for};
pub use self::measure::{OpTime, Work};
use self::ngrams::{Gatherer, Trigram};
pub use self::options::{CacheInfo, DeviceChoice, Misses, RunnerInfo, RunnerOptions};
use self::pages::FarPages;
use self::pool::Pool;
pub use self::prompt::Picture;
use self::recorder::Program;
pub use self::sequence::{Parked, Sequence};
use self::staging::Staging;
use self::tiers::Cache;
pub use self::tower::Tower;
use self::weights::Weights;
use self::workspace::{Frame, MAX_ROWS, Stage, Workspace, ngram_bytes};

/// YaRN is not known to work beyond this.
const MAX_STRETCH: usize = 4;

/// A loaded model. It runs one window at a time, for any of its [`Sequence`]s.
pub struct Runner {
    info: RunnerInfo,
    device: Device,
    threads: Arc<ThreadPool>,
    recordings: HashMap<Stage, Recording>,
    program: Program,
    workspace: Workspace,
    /// Empty if chunks borrow from the expert cache.
    chunk_memory: Buffer,
    window_scratch: Buffer,
    stagings: Stagings,
    gatherer: Gatherer,
    pool: Pool,
    far_pages: FarPages,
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

/// Logs where the time of loading goes.
struct Stopwatch(Instant);

impl Stopwatch {
    fn lap(&mut self, phase: &str) {
        tracing::debug!("{phase} took {:.2?}", std::mem::replace(&mut self.0, Instant::now()).elapsed());
    }
}

impl Runner {
    /// Packs a model's weights onto a device. `progress` is told the bytes done and the bytes in all.
    pub fn load(model: &Model, options: &RunnerOptions, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<Self> {
        let (model, wanted) = with_context(model, options.max_context)?;
        let mut stopwatch = Stopwatch(Instant::now());
        let threads = ThreadPoolBuilder::new()
            .num_threads(options.threads)
            .thread_name(|index| format!("strata-io-{index}"))
            .build()
            .map(Arc::new)
            .map_err(|error| strata_kernels::Error::Threads(error.to_string()))?;
        let (device, soundness) = threads.join(|| options.device.open(options.threads), || model.check_pack());
        let (device, ()) = (device?, soundness?);
        stopwatch.lap("opening the device");
        let mut program = Program {
            layout: Layout::new(&model, wanted, options.cache)?,
            weights: Weights::plan(&model, &device),
            experts: Experts::plan(&model, false),
            activation_bytes: device.activation_bytes(),
            model,
        };
        device.gpu().map_or(Ok(()), |gpu| program.experts.check_width(gpu.architecture))?;
        if let Some(tokens) = options.gpu_context {
            program.layout.keep_near(pages_for(tokens));
        }
        let Budget { layout, context, chunk, chunk_bytes, pool_bytes, arena_bytes, mut workspace } =
            Budget::new(&program, &device, options, wanted)?;
        program.layout = layout;
        if (arena_bytes.is_some() || device.gpu().is_none()) && budget::must_map(&program, &device, options)? {
            program.experts = Experts::plan(&program.model, true);
        }
        let page_bytes = program.layout.page_bytes();
        let mut info = RunnerInfo {
            device: match device.gpu() {
                Some(gpu) => format!("{} (cuda:{})", gpu.name, gpu.ordinal),
                None => format!("CPU, {} threads", threads.current_num_threads()),
            },
            gpu: device.gpu().cloned(),
            threads: threads.current_num_threads(),
            context,
            device_context: context.min(program.layout.near_pages.saturating_mul(PAGE_TOKENS as usize)),
            yarn: program.model.rope.yarn,
            vocabulary: program.model.vocabulary,
            chunk_tokens: chunk,
            has_draft_layer: program.model.draft.is_some(),
            dense_bytes: program.weights.bytes(),
            expert_bytes: program.experts.bytes(),
            mapped_bytes: program.experts.mapped_bytes(),
            cache: None,
            disk_bytes: program.model.ple().map_or(0, |ple| ple.table.bytes()),
            workspace_bytes: workspace.bytes() + chunk_bytes,
            pool_bytes: pool_bytes / page_bytes * page_bytes,
        };

        let (done, total) = (AtomicUsize::new(0), info.dense_bytes + info.expert_bytes + info.mapped_bytes);
        let advance = |bytes| progress((done.fetch_add(bytes, Ordering::Relaxed) + bytes) as u64, total as u64);
        stopwatch.lap("planning memory");
        program.weights.load(&device, &threads, &advance)?;
        stopwatch.lap("loading the dense weights");
        program.experts.check_mapped(&threads, &advance)?;
        let pool = Pool::new(&device, page_bytes, pool_bytes / page_bytes, program.layout.head_pages(context))?;
        if let Some(arena_bytes) = arena_bytes {
            let layers = program.model.layers.len();
            let cache = Cache::load(&mut program.experts, layers, arena_bytes, (&device, &threads), options, &advance)?;
            // SAFETY: only this runner uses the pool's memory, and it keeps the cache out of what sequences hold.
            pool.adopt(unsafe { cache.arena.part(0, arena_bytes) });
            (info.cache, program.experts.cache) = (Some(cache.info()), Some(cache));
        } else {
            program.experts.load(&device, &threads, &advance)?;
        }
        progress(total as u64, total as u64);
        stopwatch.lap("loading the experts");
        workspace.context = context;
        workspace.allocate(&device)?;

        let mut runner = Self {
            chunk_memory: device.allocate(chunk_bytes)?,
            window_scratch: device.allocate(workspace.window_scratch_bytes)?,
            stagings: Stagings {
                table: Staging::new(&device, workspace.table_bytes)?,
                ngrams: Staging::new(&device, chunk.max(MAX_ROWS) * ngram_bytes(&program))?,
                page_table: Staging::new(&device, pages_for(context) * size_of::<Page>())?,
            },
            pool,
            far_pages: FarPages::new(&device, &program.layout, context)?,
            recordings: HashMap::new(),
            gatherer: Gatherer::default(),
            parked_bytes: Arc::default(),
            tower: None,
            profile: None,
            info,
            device,
            threads,
            program,
            workspace,
        };
        // Recording takes a few windows' time, which would otherwise show in the first answer and mislead drafting.
        for rows in 1..=ROW_TILE as usize {
            runner.stages(rows, 1, 1).into_iter().try_for_each(|stage| runner.recording(stage).map(drop))?;
        }
        stopwatch.lap("recording windows");
        Ok(runner)
    }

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

    fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let vocabulary = self.info.vocabulary;
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(&token) => Err(RunnerError::TokenOutOfRange { token, vocabulary }),
            None => Ok(()),
        }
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
        let (vocabulary, width) = (self.info.vocabulary, weights::logit_width(&self.program.model));
        output.resize(rows * vocabulary, 0.0);
        for (row, target) in output.chunks_mut(vocabulary).enumerate() {
            let source = self.workspace.at(self.workspace.logits + row * width * size_of::<f32>());
            // SAFETY: no window has more rows of logits than the workspace holds, and the copy ends before the borrow.
            unsafe { self.device.copy(target.as_mut_ptr().cast(), source, size_of_val(target)) }?;
        }
        self.synchronize()
    }
}

/// The model as it must be run for a context, and the context to aim for.
fn with_context(model: &Model, context: Option<usize>) -> Result<(Model, usize)> {
    let (mut model, context) = (model.clone(), context.unwrap_or(model.context_length));
    require(context > 0, "the context must hold at least one token: raise --max-context")?;
    if context > model.context_length {
        let original_context = model.rope.yarn.map_or(model.context_length, |yarn| yarn.original_context);
        let most = model.context_length.max(MAX_STRETCH * original_context);
        if context > most {
            return Err(RunnerError::ContextTooLong { context, most, limit: "the model" });
        }
        model.rope.yarn = Some(Yarn { factor: context.div_ceil(original_context) as f32, original_context });
    }
    Ok((model, context))
}

/// Where a buffer starts. One that is only planned is somewhere other than null, which operations take for absent.
fn base_of(buffer: &Option<Buffer>) -> *mut u8 {
    buffer.as_ref().map_or(std::ptr::without_provenance_mut(4096), Buffer::pointer)
}
