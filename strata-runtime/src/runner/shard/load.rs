//! Loads a model: opens the device, divides its memory, fills that, and records the common windows.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use rayon::{ThreadPool, ThreadPoolBuilder};
use strata_kernels::Device;
use strata_kernels::ops::{PAGE_TOKENS, Page, ROW_TILE};
use strata_model::{Model, Yarn};

use crate::runner::error::{Result, RunnerError, require};
use crate::runner::expert_cache::ExpertCache;
use crate::runner::forward::program::Program;
use crate::runner::forward::workspace::{MAX_ROWS, ngram_bytes};
use crate::runner::memory::pool::Pool;
use crate::runner::memory::staging::Staging;
use crate::runner::options::{RunnerInfo, RunnerOptions};
use crate::runner::plan::budget::Budget;
use crate::runner::plan::ram;
use crate::runner::sequences::layout::pages_for;
use crate::runner::sequences::pages::OffloadedPages;
use crate::runner::weights::experts::Experts;
use crate::runner::weights::ngrams::Gatherer;
use crate::runner::{Runner, Stagings};

/// YaRN is not known to work beyond this.
const MAX_STRETCH: usize = 4;

impl Runner {
    /// Packs a model's weights onto a device. `progress` is told the bytes done and the bytes in all.
    pub fn load(model: &Model, options: &RunnerOptions, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<Self> {
        let mut stopwatch = Stopwatch(Instant::now());
        model.check_unchanged()?;
        let (model, wanted) = with_context(model, options.max_context)?;
        let threads = ThreadPoolBuilder::new()
            .num_threads(options.threads)
            .thread_name(|index| format!("strata-io-{index}"))
            .build()
            .map(Arc::new)
            .map_err(|error| strata_kernels::Error::Threads(error.to_string()))?;
        let (device, soundness) = threads.join(|| options.device.open(options.threads), || model.check_pack());
        let (device, ()) = (device?, soundness?);
        stopwatch.lap("opening the device");

        let mut program = Program::plan(model, &device, options, wanted)?;
        let budget = Budget::new(&program, &device, device.free_memory()?, options, wanted)?;
        program.layout = budget.layout.clone();
        if budget.arena_bytes.is_some() || device.gpu().is_none() {
            let backing = ram::backing(&program, &device, options)?;
            tracing::debug!("experts in RAM: {backing:?}");
            if backing != program.experts.backing {
                program.experts = Experts::plan(&program.model, backing);
            }
        }
        let mut info = describe(&program, &device, &threads, &budget);
        let Budget { context, chunk, chunk_bytes, arena_bytes, mut workspace, .. } = budget;
        stopwatch.lap("planning memory");

        let (done, total) = (AtomicUsize::new(0), info.dense_bytes + info.expert_bytes + info.mapped_bytes);
        let advance = |bytes| progress((done.fetch_add(bytes, Ordering::Relaxed) + bytes) as u64, total as u64);
        program.weights.load(&device, &threads, &advance)?;
        stopwatch.lap("loading the dense weights");

        let page_bytes = program.layout.page_bytes();
        let pool = Pool::new(&device, page_bytes, info.pool_bytes / page_bytes, program.layout.header_pages(context))?;
        if let Some(arena_bytes) = arena_bytes {
            let layers = program.model.layers.len();
            let cache =
                ExpertCache::load(&mut program.experts, layers, arena_bytes, (&device, &threads), options, &advance)?;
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
            offloaded_pages: OffloadedPages::new(&device, &program.layout, context)?,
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
            runner.segments(rows, 1, 1).into_iter().try_for_each(|segment| runner.recording(segment).map(drop))?;
        }
        stopwatch.lap("recording windows");
        runner.program.model.check_unchanged()?;
        Ok(runner)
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
        model = model.with_yarn(Yarn { factor: context.div_ceil(original_context) as f32, original_context });
    }
    Ok((model, context))
}

/// All but the expert cache, which is not measured yet.
fn describe(program: &Program, device: &Device, threads: &ThreadPool, budget: &Budget) -> RunnerInfo {
    let Program { model, weights, experts, layout, .. } = program;
    let threads = threads.current_num_threads();
    RunnerInfo {
        device: match device.gpu() {
            Some(gpu) => format!("{} (cuda:{})", gpu.name, gpu.ordinal),
            None => format!("CPU, {threads} threads"),
        },
        gpu: device.gpu().cloned(),
        threads,
        context: budget.context,
        device_context: budget.context.min(layout.resident_pages.saturating_mul(PAGE_TOKENS as usize)),
        yarn: model.rope.yarn,
        vocabulary: model.vocabulary,
        chunk_tokens: budget.chunk,
        has_draft_layer: model.draft.is_some(),
        dense_bytes: weights.bytes(),
        expert_bytes: experts.bytes(),
        mapped_bytes: experts.paged_bytes(),
        cache: None,
        disk_bytes: model.ple().map_or(0, |ple| ple.table.bytes()),
        workspace_bytes: budget.workspace.bytes() + budget.chunk_bytes,
        pool_bytes: budget.pool_bytes / layout.page_bytes() * layout.page_bytes(),
    }
}

/// Logs where the time of loading goes.
struct Stopwatch(Instant);

impl Stopwatch {
    fn lap(&mut self, phase: &str) {
        tracing::debug!("{phase} took {:.2?}", std::mem::replace(&mut self.0, Instant::now()).elapsed());
    }
}
