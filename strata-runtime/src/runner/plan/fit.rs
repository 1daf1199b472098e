//! The margins and rules by which a model fits a machine. Loading follows them, and so does a choice among downloads.

use crate::runner::forward::program::Program;

/// GPU memory that is left free for kernels' code and CUDA graphs.
pub(super) const MARGIN: usize = 384 << 20;
/// What a CUDA context holds before anything is allocated, which a cap on the whole process must allow for.
pub(super) const CUDA_CONTEXT: usize = 640 << 20;
/// RAM that the weights must leave to the rest of the process.
const RAM_MARGIN: usize = 2 << 30;
/// About what Flash-Next needs for its workspace, a short chunk and a sequence of 32,768 tokens.
const USUAL_WORKING_BYTES: usize = 1280 << 20;

/// The GPU memory that a runner may plan with.
#[derive(Clone, Copy)]
pub(super) struct GpuMemory {
    pub available: usize,
    /// The part of it that the runner does not allocate.
    pub overhead: usize,
}

impl GpuMemory {
    /// From what is free once the device has been opened, and any cap on the whole process.
    pub fn new(free: usize, cap: Option<usize>) -> Self {
        match cap {
            Some(cap) if cap < free.saturating_add(CUDA_CONTEXT) => {
                Self { available: cap, overhead: MARGIN + CUDA_CONTEXT }
            }
            _ => Self { available: free, overhead: MARGIN },
        }
    }

    fn holds(self, bytes: usize) -> bool {
        bytes.saturating_add(self.overhead) <= self.available
    }
}

/// The memory that a model needs.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    dense: usize,
    experts: usize,
    /// What windows and one sequence of a useful length need.
    working: usize,
}

/// Where a model's weights would be on some machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// All on the GPU.
    Gpu,
    /// The routed experts in RAM, with the rest and a cache of them on the GPU.
    GpuAndRam,
    /// All in RAM, for the CPU.
    Ram,
    /// It would fit with this many bytes of RAM.
    NeedsRam(u64),
}

impl Footprint {
    /// That of a model whose files are not at hand, from the bytes of its routed experts and of its other weights. An
    /// n-gram table stays on disk, and counts as neither.
    pub fn estimate(dense_bytes: u64, expert_bytes: u64) -> Self {
        Self { dense: dense_bytes as usize, experts: expert_bytes as usize, working: USUAL_WORKING_BYTES }
    }

    pub(super) fn of(program: &Program, working: usize) -> Self {
        Self { dense: program.weights.bytes(), experts: program.experts.bytes(), working }
    }

    /// How it fits an idle GPU of so many bytes, which are zero if there is none, and so much RAM.
    pub fn fit(&self, gpu_bytes: u64, ram_bytes: u64) -> Fit {
        let gpu = GpuMemory::new(gpu_bytes as usize, Some(gpu_bytes as usize));
        let has_dense = gpu.holds(self.dense.saturating_add(self.working));
        match self.ram_bytes(has_dense) as u64 {
            _ if self.is_resident(gpu) => Fit::Gpu,
            needed if needed > ram_bytes => Fit::NeedsRam(needed),
            _ if has_dense => Fit::GpuAndRam,
            _ => Fit::Ram,
        }
    }

    /// Whether the GPU holds every expert too.
    pub(super) fn is_resident(&self, gpu: GpuMemory) -> bool {
        gpu.holds(self.dense.saturating_add(self.experts).saturating_add(self.working))
    }

    /// The RAM that it needs otherwise, since RAM then keeps every expert.
    pub(super) fn ram_bytes(&self, gpu_has_dense: bool) -> usize {
        self.experts.saturating_add(if gpu_has_dense { 0 } else { self.dense }).saturating_add(RAM_MARGIN)
    }
}
