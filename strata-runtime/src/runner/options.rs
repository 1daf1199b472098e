//! What a caller may choose when loading a model, and what it is told of the result.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use strata_kernels::ops::CacheFormat;
use strata_kernels::{Device, Error, GpuInfo, HAS_CUDA, gpus};
use strata_model::Yarn;

/// Where a model runs. It is parsed from `auto`, `cpu`, `cuda` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The GPU with the most free memory, or else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// This GPU, or the one with the most free memory.
    Cuda(Option<usize>),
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
    pub(super) fn open(self, threads: usize) -> Result<Device, Error> {
        match self {
            Self::Cpu => Device::cpu(threads),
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
    /// The RAM to plan for, in bytes. By default, what the machine has.
    pub ram: Option<usize>,
    /// The most tokens in a prompt chunk. By default chosen from free memory.
    pub max_chunk: Option<usize>,
    /// The most bytes for all sequences together. By default the rest of the GPU, or a few gibibytes of RAM.
    pub sequence_memory: Option<usize>,
    /// The most experts of each layer that a GPU may hold. By default all, if they fit.
    pub expert_slots: Option<usize>,
    /// A file that an expert cache starts from, if it exists, and is saved to when the runner is dropped.
    pub expert_profile: Option<PathBuf>,
    /// The tokens of a sequence whose keys and values stay on the GPU, if attention is sparse. Later ones go to RAM.
    /// By default all, unless they would crowd out an expert cache.
    pub gpu_context: Option<usize>,
    /// Who computes an expert that the GPU does not hold.
    pub misses: Misses,
    /// The most bytes of experts to pin in RAM. The CPU computes the misses of the layers beyond.
    pub pinned_memory: Option<usize>,
}

/// Who computes an expert that the GPU's cache lacks. The result is the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Misses {
    /// Both at once, in shares that follow the rates measured while loading.
    #[default]
    Shared,
    /// The GPU, after fetching it.
    Fetch,
    /// The CPU, in place.
    Host,
}

/// The GPU's cache of experts, when they do not all fit.
#[derive(Clone, Debug)]
pub struct CacheInfo {
    /// Its size while no sequence or chunk takes any of it.
    pub bytes: usize,
    /// The experts of each layer that this holds.
    pub slots: usize,
    /// The experts in a layer.
    pub experts: usize,
    /// Bytes of experts that the GPU fetches in a second, or zero if it fetches none.
    pub fetch_rate: f64,
    /// Bytes of experts that the CPU computes in a second, or zero if it computes none.
    pub host_rate: f64,
    /// Bytes of experts that the GPU cannot fetch, because they are not pinned.
    pub unpinned_bytes: usize,
}

/// Where a loaded model is and what it can take. It displays as a few lines for the user.
#[derive(Clone, Debug, Default)]
pub struct RunnerInfo {
    /// The processor's name.
    pub device: String,
    /// The GPU, if the model runs on one.
    pub gpu: Option<GpuInfo>,
    /// CPU threads.
    pub threads: usize,
    /// The longest sequence.
    pub context: usize,
    /// The tokens of it whose keys and values are on the device. The rest are in RAM.
    pub device_context: usize,
    /// How the context is stretched, if it is.
    pub yarn: Option<Yarn>,
    /// Logits in a row.
    pub vocabulary: usize,
    /// The most tokens in a prompt chunk.
    pub chunk_tokens: usize,
    /// Whether windows can draft tokens.
    pub has_draft_layer: bool,
    /// Bytes of weights on the device, routed experts apart.
    pub dense_bytes: usize,
    /// Bytes of routed experts: on the device, or in RAM if there is a cache.
    pub expert_bytes: usize,
    /// Bytes of routed experts that RAM has no room for, which stay in a pack file.
    pub mapped_bytes: usize,
    /// The GPU's cache of them, if they do not all fit.
    pub cache: Option<CacheInfo>,
    /// Bytes of the n-gram table, which stays on disk.
    pub disk_bytes: usize,
    /// Bytes that windows work in.
    pub workspace_bytes: usize,
    /// The most bytes that sequences may take.
    pub pool_bytes: usize,
}

impl fmt::Display for RunnerInfo {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "device:  {}", self.device)?;
        write!(f, "weights: {} dense", Size(self.dense_bytes))?;
        let experts = if self.cache.is_some() { "of experts in RAM" } else { "of experts" };
        for (bytes, what) in [(self.expert_bytes, experts), (self.disk_bytes, "of n-grams left on disk")] {
            if bytes > 0 {
                write!(f, ", {} {what}", Size(bytes))?;
            }
        }
        writeln!(f, "{}", if self.has_draft_layer { "; with a draft layer" } else { "" })?;
        if self.mapped_bytes > 0 {
            let size = Size(self.mapped_bytes);
            writeln!(
                f,
                "         {size} of experts stay in the pack for lack of RAM, so some are read from disk as they are needed"
            )?;
        }
        if let Some(cache) = &self.cache {
            let CacheInfo { bytes, slots, experts, fetch_rate, host_rate, unpinned_bytes } = *cache;
            writeln!(
                f,
                "experts: up to {slots} of each layer's {experts} on the GPU, in {} shared with the context",
                Size(bytes)
            )?;
            write!(
                f,
                "misses:  fetched at {:.0} GB/s, computed by the CPU at {:.0} GB/s",
                fetch_rate / 1e9,
                host_rate / 1e9
            )?;
            match unpinned_bytes {
                0 => writeln!(f)?,
                _ => writeln!(
                    f,
                    "; {} are not pinned, which slows prompts and leaves their misses to the CPU",
                    Size(unpinned_bytes)
                )?,
            }
        }
        write!(f, "context: {} tokens, read {} at a time", self.context, self.chunk_tokens)?;
        if self.device_context < self.context {
            write!(f, "; keys and values past {} go to RAM", self.device_context)?;
        }
        match self.yarn {
            Some(yarn) => write!(f, "; YaRN stretches it {} times, which changes short prompts too", yarn.factor),
            None => Ok(()),
        }
    }
}

/// A number of bytes for people to read, rounded up.
pub(super) struct Size(pub usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0.div_ceil(1 << 20) {
            mebibytes @ ..1024 => write!(f, "{mebibytes} MiB"),
            mebibytes => write!(f, "{:.1} GiB", (mebibytes * 10).div_ceil(1024) as f64 / 10.0),
        }
    }
}
