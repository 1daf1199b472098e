//! What a caller may choose when loading a model.

use std::path::PathBuf;
use std::str::FromStr;

use strata_kernels::matmul::InstructionSet;
use strata_kernels::ops::CacheFormat;

use super::devices::DeviceChoice;

/// Is told, from any thread, the bytes that have been loaded so far and the bytes in all.
pub type LoadProgress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// How to load a model. The defaults suit the machine.
#[derive(Clone, Debug, Default)]
pub struct RunnerOptions {
    /// Where the model runs.
    pub device: DeviceChoice,
    /// How many layers each device of a [split](DeviceChoice::Split) takes. By default that follows from their free
    /// memory, bandwidth and links.
    pub layers_each: Vec<usize>,
    /// CPU threads. Zero asks for as many as the process may use, of which decode beside a GPU takes those that add
    /// speed and that other programs leave free.
    pub threads: usize,
    /// The longest sequence. By default the model's native length, or the most that fits. Beyond the native length,
    /// YaRN comes on.
    pub max_context: Option<usize>,
    /// The most memory that the process may hold on each GPU, in bytes. By default, what is free.
    pub vram: Option<usize>,
    /// The same with a size for each device of a [split](DeviceChoice::Split).
    pub vram_each: Vec<usize>,
    /// How keys and values are stored. Eight bits take about half the memory, and change the logits slightly.
    pub cache: CacheFormat,
    /// How the hyper-connections' matrices are held. Eight bits make decode faster, and change the logits slightly.
    pub hyper: HyperFormat,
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
    /// A file to which an expert cache adds the experts that rows choose, as a [`Trace`](super::Trace). Each part of a
    /// split has its own, whose name ends with its layers, as in `.0-23`. A model or a part without a cache is refused.
    pub routing_trace: Option<PathBuf>,
    /// The tokens of a sequence whose keys and values stay on the GPU, if attention is sparse. Later ones go to RAM.
    /// By default all, unless they would crowd out an expert cache.
    pub gpu_context: Option<usize>,
    /// Who computes an expert that the GPU does not hold.
    pub misses: Misses,
    /// The most bytes of RAM to pin for the GPU. By default, what the system allows.
    ///
    /// The CPU computes or passes on the experts that do not fit in it. A long context's keys and values may
    /// take a quarter of it. A few buffers are pinned whatever it says.
    pub pinned_memory: Option<usize>,
    /// Holds the model to so many of the GPU's multiprocessors, to imitate a smaller card. A GPU that a split names
    /// several times gives each part so many of its own.
    pub multiprocessors: Option<u32>,
    /// Holds the whole process to this instruction set from loading on, to imitate an older CPU.
    pub instruction_set: Option<InstructionSet>,
}

/// How the hyper-connections' matrices are held. It is parsed from `stored` or `int8`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HyperFormat {
    /// As precisely as the file stores them.
    #[default]
    Stored,
    /// Floats are rounded to Q8_0 while they load.
    Int8,
}

impl FromStr for HyperFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "stored" => Ok(Self::Stored),
            "int8" => Ok(Self::Int8),
            _ => Err("expected stored or int8".into()),
        }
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
