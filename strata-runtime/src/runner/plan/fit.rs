//! The margins and rules by which a model fits a machine. Loading follows them, and so does a choice among downloads.

use itertools::Itertools;

use crate::runner::devices::MAX_DEVICES;
use crate::runner::forward::program::Program;

/// GPU memory that is left free for kernels' code and CUDA graphs.
pub(super) const MARGIN: usize = 256 << 20;
/// The part of it that the process holds until then, so that no other program can take it.
pub(in crate::runner) const RESERVE: usize = 96 << 20;
/// What is left free in its place on a card that a desktop uses too.
const DESKTOP_MARGIN: usize = 1 << 30;
/// What a CUDA context holds before anything is allocated, which a cap on the whole process must allow for.
pub(super) const CUDA_CONTEXT: usize = 384 << 20;
/// RAM that the weights must leave, and the part of it that a process needs even without a prefix cache.
pub(super) const RAM_MARGIN: usize = 3 << 30;
pub(super) const PROCESS_RAM: usize = 1536 << 20;
/// A GPU's model is at home if no more than one of this many experts is left on the disk alone.
const DISK_SHARE: usize = 10;
/// About what Flash-Next needs for its workspace, a short chunk and a sequence of 32,768 tokens.
const USUAL_WORKING_BYTES: usize = 1280 << 20;
/// The same while it decodes a short conversation.
const LEAST_WORKING_BYTES: usize = 384 << 20;

/// The GPU memory that a runner may plan with.
#[derive(Clone, Copy)]
pub(super) struct GpuMemory {
    pub available: usize,
    /// The part of it that the runner does not allocate.
    pub overhead: usize,
}

impl GpuMemory {
    /// From what is free once the device has been opened, and any cap on the whole process.
    pub fn new(free: usize, cap: Option<usize>, has_desktop: bool) -> Self {
        let uncapped = Self { available: free, overhead: if has_desktop { DESKTOP_MARGIN } else { MARGIN } };
        // A cap is on what the process holds, so the desktop's share does not count toward it.
        let capped = cap.map(|cap| Self { available: cap, overhead: MARGIN + CUDA_CONTEXT });
        let is_tighter = |capped: &Self| {
            capped.available.saturating_add(uncapped.overhead) < uncapped.available.saturating_add(capped.overhead)
        };
        capped.filter(is_tighter).unwrap_or(uncapped)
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
    /// The dense weights on the GPU, and nearly every routed expert there or in RAM.
    GpuAndRam,
    /// The same, but slowed by reading many experts from the disk. This many bytes of RAM would spare it that.
    GpuAndDisk(u64),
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

    /// The size of one GPU that would hold as much as a split among the largest of these, for [`Self::fit`].
    pub fn joint_memory(gpu_bytes: impl IntoIterator<Item = u64>) -> u64 {
        let mut largest = gpu_bytes.into_iter().sorted().rev().take(MAX_DEVICES);
        let further = |bytes: u64| bytes.saturating_sub((CUDA_CONTEXT + MARGIN + USUAL_WORKING_BYTES) as u64);
        largest.next().unwrap_or(0) + largest.map(further).sum::<u64>()
    }

    /// How it fits a GPU of so many bytes, which are zero if there is none, and so much RAM. It allows for a desktop.
    pub fn fit(&self, gpu_bytes: u64, ram_bytes: u64) -> Fit {
        let gpu = GpuMemory::new((gpu_bytes as usize).saturating_sub(CUDA_CONTEXT), None, true);
        let has_dense = gpu.holds(self.dense.saturating_add(self.working));
        let on_gpu = gpu.available.saturating_sub(gpu.overhead + self.dense + self.working);
        let spared = if has_dense { on_gpu + self.experts / DISK_SHARE } else { 0 };
        match self.ram_bytes(has_dense).saturating_sub(spared) as u64 {
            _ if self.is_resident(gpu) => Fit::Gpu,
            needed if needed > ram_bytes && has_dense => Fit::GpuAndDisk(needed),
            needed if needed > ram_bytes => Fit::NeedsRam(needed),
            _ if has_dense => Fit::GpuAndRam,
            _ => Fit::Ram,
        }
    }

    /// About the bytes of experts that such a GPU has room for in a short conversation, and that the RAM has.
    pub fn room_for_experts(&self, gpu_bytes: u64, has_desktop: bool, ram_bytes: u64) -> (u64, u64) {
        let gpu = GpuMemory::new((gpu_bytes as usize).saturating_sub(CUDA_CONTEXT), None, has_desktop);
        let on_gpu = gpu.available.saturating_sub(gpu.overhead + self.dense + LEAST_WORKING_BYTES);
        (on_gpu as u64, ram_bytes.saturating_sub(RAM_MARGIN as u64))
    }

    /// Whether the GPU holds every expert too.
    pub(super) fn is_resident(&self, gpu: GpuMemory) -> bool {
        gpu.holds(self.dense.saturating_add(self.experts).saturating_add(self.working))
    }

    /// The RAM that it needs otherwise, if RAM is to keep every expert.
    pub(super) fn ram_bytes(&self, gpu_has_dense: bool) -> usize {
        self.experts.saturating_add(if gpu_has_dense { 0 } else { self.dense }).saturating_add(RAM_MARGIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_desktop_keeps_a_gibibyte_whatever_the_cap() {
        let usable = |cap: Option<usize>, has_desktop| {
            let memory = GpuMemory::new(10_000 * MIB, cap.map(|cap| cap * MIB), has_desktop);
            (memory.available - memory.overhead) / MIB
        };
        assert_eq!([usable(None, false), usable(None, true)], [9744, 8976]);
        assert_eq!([usable(Some(10_016), false), usable(Some(10_016), true)], [9376, 8976]);
        assert_eq!([usable(Some(8000), false), usable(Some(8000), true)], [7360, 7360]);
    }

    #[test]
    fn a_model_moves_to_ram_as_the_card_shrinks() {
        let (model, gib) = (Footprint::estimate(4 << 30, 30 << 30), |count: u64| count << 30);
        assert_eq!(
            [48, 12, 6, 0].map(|gpu| model.fit(gib(gpu), gib(37))),
            [Fit::Gpu, Fit::GpuAndRam, Fit::Ram, Fit::Ram]
        );
        assert_eq!(
            [48, 12, 0].map(|gpu| model.fit(gib(gpu), gib(25))),
            [Fit::Gpu, Fit::GpuAndRam, Fit::NeedsRam(gib(37))]
        );
        assert_eq!(model.fit(gib(12), gib(16)), Fit::GpuAndDisk(gib(25) - (384 << 20)));
    }
}
