//! Divides a device's memory between weights, workspace and sequences, which decides the context and the chunk size.

use strata_kernels::Device;
use strata_kernels::ops::PAGE_TOKENS;

use super::error::{Result, RunnerError};
use super::layout::Layout;
use super::options::RunnerOptions;
use super::recorder::Program;
use super::workspace::{MAX_ROWS, Workspace};

const GPU_CHUNK: usize = 16_384;
/// Larger chunks gain the CPU nothing, and fall out of its caches.
const CPU_CHUNK: usize = 512;
/// A default context is never cut below this.
const LEAST_CONTEXT: usize = 4096;
/// Left free for kernels' code, recordings and a desktop.
const MARGIN: usize = 384 << 20;
/// What a CUDA context holds before anything is allocated, which a cap on the whole process must allow for.
const CUDA_CONTEXT: usize = 640 << 20;
/// RAM for sequences, unless two of the whole context need more. It is taken only as it is used.
const CPU_POOL: usize = 4 << 30;

pub(super) struct Budget {
    pub context: usize,
    pub chunk: usize,
    pub workspace: Workspace,
    pub pool_bytes: usize,
}

impl Budget {
    /// Fits a context of `wanted` tokens or, unless the options insist on it, as much of it as possible.
    pub fn new(program: &Program, device: &Device, options: &RunnerOptions, wanted: usize) -> Result<Self> {
        let layout = &program.layout;
        let least = if options.max_context.is_some() { wanted } else { wanted.min(LEAST_CONTEXT) };
        let largest = if device.gpu().is_some() { GPU_CHUNK } else { CPU_CHUNK };
        let mut chunk = options.max_chunk.unwrap_or(largest).clamp(1, GPU_CHUNK).min(wanted);
        let mut workspace = Workspace::plan(program, device, chunk, wanted);
        let mut pool_bytes = CPU_POOL.max(2 * layout.sequence_bytes(wanted));

        if let Some(free) = device.free_memory()? {
            let (available, overhead) = match options.vram {
                Some(cap) if cap < free + CUDA_CONTEXT => (cap, MARGIN + CUDA_CONTEXT),
                _ => (free, MARGIN),
            };
            let fixed = overhead + program.weights.bytes() + program.experts.bytes();
            let spare = available.saturating_sub(fixed);
            let room = (spare / 3).min(spare.saturating_sub(layout.sequence_bytes(least)));
            while workspace.bytes() > room && chunk > MAX_ROWS {
                chunk = chunk.next_power_of_two() / 2;
                workspace = Workspace::plan(program, device, chunk, wanted);
            }
            pool_bytes = spare.saturating_sub(workspace.bytes());
            if pool_bytes < layout.sequence_bytes(wanted.min(LEAST_CONTEXT)) {
                let needed = fixed + workspace.bytes() + layout.sequence_bytes(least);
                return Err(RunnerError::TooLittleMemory { needed, available });
            }
        }

        pool_bytes = pool_bytes.min(options.sequence_memory.unwrap_or(usize::MAX));
        let context = longest_context(layout, pool_bytes, wanted);
        if context < least {
            return Err(RunnerError::ContextTooLong { context: least, most: context, limit: "the memory" });
        }
        Ok(Self { context, chunk: chunk.min(context), workspace, pool_bytes })
    }
}

/// The longest context up to `wanted` whose sequence fits in `bytes`.
fn longest_context(layout: &Layout, bytes: usize, wanted: usize) -> usize {
    let whole_pages = (0..=wanted / PAGE_TOKENS as usize).rev().map(|pages| pages * PAGE_TOKENS as usize);
    [wanted].into_iter().chain(whole_pages).find(|&context| layout.sequence_bytes(context) <= bytes).unwrap_or(0)
}
