//! What a caller may choose when loading a model.

use std::path::PathBuf;
use std::str::FromStr;

use strata_kernels::matmul::InstructionSet;
use strata_kernels::ops::CacheFormat;
use strata_kernels::{Device, Error, HAS_CUDA, gpus};

/// Is told, from any thread, the bytes that have been loaded so far and the bytes in all.
pub type LoadProgress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// Where a model runs. It is parsed from `auto`, `cpu`, `cuda` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The GPU with the most free memory, or else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// This GPU, or the one with the most free memory.
    Cuda(Option<usize>),
    /// The CPU, with so many bytes that are managed as a GPU's memory is. It lets tests run the expert cache anywhere.
    LimitedCpu(usize),
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(None)),
            (_, Some(Ok(ordinal))) => Ok(Self::Cuda(Some(ordinal))),
            _ => Err("expected auto, cpu, cuda or cuda:N".into()),
        }
    }
}

impl DeviceChoice {
    fn open(self, threads: usize) -> Result<Device, Error> {
        match self {
            Self::Cpu => Device::cpu(threads),
            Self::LimitedCpu(memory) => Device::limited_cpu(threads, memory),
            Self::Cuda(Some(ordinal)) => Device::cuda(ordinal),
            Self::Cuda(None) => emptiest_gpu(),
            Self::Auto => match emptiest_gpu() {
                Err(Error::NoDriver | Error::NoSuchGpu { .. }) => Device::cpu(threads),
                Err(reason @ (Error::OldDriver(_) | Error::BuiltWithoutCuda | Error::UnsupportedGpu { .. })) => {
                    tracing::warn!("running on the CPU: {reason}");
                    Device::cpu(threads)
                }
                gpu => gpu,
            },
        }
    }
}

fn emptiest_gpu() -> Result<Device, Error> {
    let count = gpus()?.len();
    if count <= 1 || !HAS_CUDA {
        return Device::cuda(0);
    }
    let free = |ordinal: &usize| Device::cuda(*ordinal).and_then(|gpu| gpu.free_memory()).ok();
    Device::cuda((0..count).rev().max_by_key(free).unwrap_or(0))
}

/// How to load a model. The defaults suit the machine.
#[derive(Clone, Debug, Default)]
pub struct RunnerOptions {
    /// Where the model runs.
    pub device: DeviceChoice,
    /// CPU threads. Zero asks for as many as the process may use.
    pub threads: usize,
    /// The longest sequence. By default the model's native length, or the most that fits. Beyond the native length,
    /// YaRN comes on.
    pub max_context: Option<usize>,
    /// The most GPU memory that the process may hold, in bytes. By default, what is free.
    pub vram: Option<usize>,
    /// How keys and values are stored. Eight bits take about half the memory, and change the logits slightly.
    pub cache: CacheFormat,
    /// The RAM to plan for, in bytes. By default, what is available. Experts beyond it stay on the GPU or on the disk.
    pub ram: Option<usize>,
    /// The most tokens in a prompt chunk. By default chosen from free memory.
    pub max_chunk: Option<usize>,
    /// The most bytes for all sequences together. By default the rest of the GPU, or a few gibibytes of RAM.
    pub sequence_memory: Option<usize>,
    /// The most experts that a GPU may hold for each layer, on average. By default all, if they fit.
    pub expert_slots: Option<usize>,
    /// A file that an expert cache starts from, if it exists, and is saved to when the runner is dropped.
    pub expert_profile: Option<PathBuf>,
    /// The tokens of a sequence whose keys and values stay on the GPU, if attention is sparse. Later ones go to RAM.
    /// By default all, unless they would crowd out an expert cache.
    pub gpu_context: Option<usize>,
    /// Who computes an expert that the GPU does not hold.
    pub misses: Misses,
    /// The most bytes of RAM to pin for the GPU. By default, what the system allows.
    ///
    /// The CPU computes or passes on the experts that do not fit in it. A few buffers, and any keys and values
    /// in RAM, are pinned whatever it says.
    pub pinned_memory: Option<usize>,
    /// Holds the model to so many of the GPU's multiprocessors, to imitate a smaller card.
    pub multiprocessors: Option<u32>,
    /// Holds the whole process to this instruction set from loading on, to imitate an older CPU.
    pub instruction_set: Option<InstructionSet>,
}

impl RunnerOptions {
    pub(super) fn open_device(&self) -> Result<Device, Error> {
        if let Some(set) = self.instruction_set {
            set.hold_process();
        }
        let device = self.device.open(self.threads)?;
        let Some(multiprocessors) = self.multiprocessors else { return Ok(device) };
        Ok(device.partitions(1, multiprocessors)?.remove(0))
    }
}

/// Who computes an expert that the GPU's cache lacks. The result is the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Misses {
    /// Both at once, in shares that follow their measured rates.
    #[default]
    Shared,
    /// The GPU, after fetching it.
    Fetch,
    /// The CPU, in place.
    Host,
}
