//! Divides a device's memory, which decides where the experts are, the context and the chunk size.

use strata_kernels::Device;
use strata_kernels::ops::PAGE_TOKENS;

use super::fit::{Footprint, GpuMemory, RAM_MARGIN};
use crate::runner::error::{Result, RunnerError};
use crate::runner::expert_cache::sizes::{CacheSizes, PINNED_PAGES_SHARE};
use crate::runner::forward::chunk::{Chunk, ChunkShape, shorter};
use crate::runner::forward::program::Program;
use crate::runner::forward::window::WorkspaceSize;
use crate::runner::forward::workspace::LEAST_WINDOW_ROWS;
use crate::runner::options::RunnerOptions;
use crate::runner::ram::Ram;
use crate::runner::sequences::layout::{Layout, pages_for};
use crate::runner::size::Size;

/// A default context is never cut below this.
const LEAST_CONTEXT: usize = 4096;
/// Backing every expert on the GPU is worth cutting a default context to this.
const RESIDENT_CONTEXT: usize = 32_768;
/// Room for sequences where memory is plentiful, unless two of the whole context need more.
const AMPLE_POOL: usize = 4 << 30;

/// A sequence's keys and values may take one part in this many of the arena. Beyond about that, the experts that they
/// displace cost more to fetch than the few keys and values that a token reads.
const RESIDENT_SHARE: usize = 3;

pub(crate) struct Budget {
    pub context: usize,
    pub chunk: usize,
    /// Set aside for chunks, unless they borrow from the arena.
    pub chunk_bytes: usize,
    pub pool_bytes: usize,
    /// What the expert cache shares with chunks and sequences, if the experts do not all fit.
    pub arena_bytes: Option<usize>,
    pub workspace: WorkspaceSize,
    /// The program's, but for which pages are resident.
    pub layout: Layout,
}

/// One way to divide the memory that the dense weights and the workspace leave.
struct Division {
    chunk: usize,
    chunk_bytes: usize,
    pool_bytes: usize,
    arena_bytes: Option<usize>,
    /// What it takes besides sequences, at the least.
    least_bytes: usize,
}

struct Planner<'a> {
    program: &'a Program,
    device: &'a Device,
    largest_chunk: usize,
    wanted: usize,
}

impl Budget {
    /// Fits the program's context or, unless the options insist on it, as much of it as possible.
    pub fn new(program: &Program, device: &Device, options: &RunnerOptions) -> Result<Self> {
        let (mut layout, wanted) = (program.layout.clone(), program.context);
        let at_least = |default: usize| if options.max_context.is_some() { wanted } else { wanted.min(default) };
        let workspace = WorkspaceSize::measure(program, device);
        let planner = Planner { program, device, largest_chunk: program.workspace.most_rows, wanted };

        // Such a GPU's memory is the system's, of which the driver counts the page cache as taken.
        let shared = device
            .gpu()
            .filter(|gpu| gpu.shares_ram)
            .and_then(|_| options.ram.or(Some(Ram::probe()?.available as usize)));
        let division = match shared.map(|ram| ram.saturating_sub(RAM_MARGIN)).or(device.free_memory()?) {
            None => Division { pool_bytes: planner.ample_pool(), ..planner.resident(usize::MAX, 0) },
            Some(free) => {
                let memory = GpuMemory::new(free, options.vram, device.gpu().is_some_and(|gpu| gpu.has_desktop));
                let (available, fixed) =
                    (memory.available, memory.overhead + program.weights.bytes() + workspace.bytes());
                let (spare, comfortable) =
                    (available.saturating_sub(fixed), layout.sequence_bytes(at_least(RESIDENT_CONTEXT)));
                let working = workspace.bytes() + planner.chunk_bytes(planner.shortest_chunk()) + comfortable;
                let mut division = planner.resident(spare, comfortable);
                let is_forced = options.expert_slots.is_some();
                let is_resident = Footprint::of(program, working).is_resident(memory);
                if (is_forced || !is_resident) && !program.experts.layers.is_empty() {
                    let cached = planner.cached(spare, options);
                    if is_forced || cached.least_bytes < division.least_bytes {
                        division = cached;
                    }
                }
                if let (Some(arena_bytes), None) = (division.arena_bytes, options.gpu_context) {
                    let pinnable = options.pinned_memory.unwrap_or(usize::MAX) / PINNED_PAGES_SHARE;
                    let least = pages_for(wanted).saturating_sub(pinnable / layout.keys_values_bytes.max(1));
                    layout.offload_after(resident_pages(&layout, arena_bytes, division.pool_bytes, wanted).max(least));
                }
                if division.pool_bytes < layout.sequence_bytes(wanted.min(LEAST_CONTEXT)) {
                    let needed = fixed + division.least_bytes + layout.sequence_bytes(at_least(LEAST_CONTEXT));
                    return Err(RunnerError::TooLittleMemory { needed, available });
                }
                division
            }
        };

        let Division { chunk, chunk_bytes, pool_bytes, arena_bytes, .. } = division;
        tracing::debug!(
            "memory: {} of dense weights, {} of workspace, {} of scratch, {} of arena",
            Size(program.weights.bytes()),
            Size(workspace.memory),
            Size(workspace.scratch),
            Size(arena_bytes.unwrap_or(0))
        );
        let pool_bytes = pool_bytes.min(options.sequence_memory.unwrap_or(usize::MAX));
        let context = longest_context(&layout, pool_bytes, wanted);
        if context < at_least(LEAST_CONTEXT) {
            return Err(RunnerError::ContextTooLong {
                context: at_least(LEAST_CONTEXT),
                most: context,
                limit: "the memory",
            });
        }
        Ok(Self { context, chunk: chunk.min(context), chunk_bytes, pool_bytes, arena_bytes, workspace, layout })
    }
}

impl Planner<'_> {
    /// Every expert on the device, with room for a sequence of `sequence_bytes` if at all possible.
    fn resident(&self, spare: usize, sequence_bytes: usize) -> Division {
        let experts = self.program.experts.bytes();
        let spare = spare.saturating_sub(experts);
        let room = (spare / 3).min(spare.saturating_sub(sequence_bytes));
        let chunk = self.largest_chunk(|rows| self.chunk_bytes(rows) <= room);
        let chunk_bytes = self.chunk_bytes(chunk);
        let (pool_bytes, least_bytes) = (spare.saturating_sub(chunk_bytes), experts + chunk_bytes);
        Division { chunk, chunk_bytes, pool_bytes, arena_bytes: None, least_bytes }
    }

    /// An arena that an expert cache shares with chunks and sequences.
    fn cached(&self, spare: usize, options: &RunnerOptions) -> Division {
        let sizes = CacheSizes::new(&self.program.experts.layers, self.program.model.layers.len(), options);
        let borrowed = |rows: usize| self.chunk_bytes(rows) + sizes.landing_room(rows).0;
        let useful = sizes.most_slots * sizes.slot_stride + borrowed(self.largest_chunk) + self.ample_pool();
        let arena_bytes = spare.saturating_sub(sizes.state_bytes).min(useful) / 256 * 256;
        let first_chunk = |rows: usize| borrowed(rows) + self.program.layout.sequence_bytes(rows);
        let kept = (sizes.least_slots * sizes.slot_stride).max(borrowed(self.shortest_chunk())).next_multiple_of(256);
        Division {
            chunk: self.largest_chunk(|rows| first_chunk(rows) <= arena_bytes),
            chunk_bytes: 0,
            pool_bytes: arena_bytes.saturating_sub(kept),
            arena_bytes: Some(arena_bytes),
            least_bytes: sizes.state_bytes + kept,
        }
    }

    fn shortest_chunk(&self) -> usize {
        self.largest_chunk.min(LEAST_WINDOW_ROWS)
    }

    /// Shortens the chunk until it fits or is as small as it gets.
    fn largest_chunk(&self, fits: impl Fn(usize) -> bool) -> usize {
        let mut rows = self.largest_chunk;
        while rows > LEAST_WINDOW_ROWS && !fits(rows) {
            rows = shorter(rows).max(LEAST_WINDOW_ROWS);
        }
        rows
    }

    fn chunk_bytes(&self, rows: usize) -> usize {
        let shape = ChunkShape { rows, end: self.wanted, wants_logits: true };
        Chunk::bytes(self.program, self.device, shape)
    }

    fn ample_pool(&self) -> usize {
        AMPLE_POOL.max(2 * self.program.layout.sequence_bytes(self.wanted))
    }
}

/// The pages that a sequence keeps in an arena: its share, or fewer if the rest of the context needs their room.
fn resident_pages(layout: &Layout, arena_bytes: usize, pool_bytes: usize, context: usize) -> usize {
    let mut layout = layout.clone();
    let (least, share) = (pages_for(LEAST_CONTEXT), arena_bytes / RESIDENT_SHARE / layout.page_bytes());
    let fits = |&pages: &usize| {
        layout.offload_after(pages);
        layout.sequence_bytes(context) <= pool_bytes
    };
    (least..=share).rev().find(fits).unwrap_or(least)
}

/// The longest context up to `wanted` whose sequence fits in `bytes`.
fn longest_context(layout: &Layout, bytes: usize, wanted: usize) -> usize {
    let whole_pages = (0..=wanted / PAGE_TOKENS as usize).rev().map(|pages| pages * PAGE_TOKENS as usize);
    [wanted].into_iter().chain(whole_pages).find(|&context| layout.sequence_bytes(context) <= bytes).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use strata_model::Model;
    use strata_tests::{MINI_NEXT, fixture};

    use super::*;
    use crate::runner::plan::fit::{CUDA_CONTEXT, MARGIN};

    const MIB: usize = 1 << 20;
    const CONTEXT: usize = 8192;
    /// Experts this small are cached only if slots are asked for.
    const SLOTS: [Option<usize>; 2] = [None, Some(16)];

    fn divide(free: usize, vram: Option<usize>, expert_slots: Option<usize>) -> (Program, Result<Budget>) {
        let (max_context, max_chunk) = (Some(CONTEXT), Some(4096));
        let options = RunnerOptions { max_context, max_chunk, vram, expert_slots, ..RunnerOptions::default() };
        let (model, device) = (Model::open(fixture(MINI_NEXT)).unwrap(), Device::limited_cpu(1, free).unwrap());
        let program = Program::plan(model, &device, &options, CONTEXT).unwrap();
        let budget = Budget::new(&program, &device, &options);
        (program, budget)
    }

    fn least_memory(vram: Option<usize>, slots: Option<usize>) -> usize {
        match divide(MIB, vram, slots).1 {
            Err(RunnerError::TooLittleMemory { needed, .. }) => needed,
            _ => panic!("a mebibyte should not do"),
        }
    }

    #[test]
    fn a_refusal_names_the_least_that_works() {
        for slots in SLOTS {
            let (free, cap) = (least_memory(None, slots), least_memory(Some(0), slots));
            assert_eq!(cap, free + CUDA_CONTEXT);
            let works = |free, vram| divide(free, vram, slots).1.is_ok();
            assert!(works(free, None) && works(80 << 30, Some(cap)), "{slots:?}");
            assert!(!works(free - MIB, None) && !works(80 << 30, Some(cap - MIB)), "{slots:?}");
        }
    }

    #[test]
    fn every_division_fits_and_holds_the_context() {
        for slots in SLOTS {
            let (least, mut chunks) = (least_memory(None, slots), Vec::new());
            for free in [0, 3, 10, 30, 100, 1000].map(|more| least + more * MIB) {
                let (program, budget) = divide(free, None, slots);
                let Budget { chunk, chunk_bytes, pool_bytes, arena_bytes, workspace, layout, .. } = budget.unwrap();
                assert_eq!(arena_bytes.is_some(), slots.is_some());
                let divided = arena_bytes.unwrap_or(program.experts.bytes() + chunk_bytes + pool_bytes);
                assert!(MARGIN + program.weights.bytes() + workspace.bytes() + divided <= free, "{free}");
                assert!(layout.sequence_bytes(CONTEXT) <= pool_bytes.min(divided), "{free}");
                chunks.push(chunk);
            }
            assert!(chunks.is_sorted() && chunks.ends_with(&[4096]), "{chunks:?}");
            assert!(chunks.iter().any(|chunk| !chunk.is_power_of_two()), "{chunks:?}");
        }
    }
}
