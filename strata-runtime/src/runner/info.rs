//! What a caller is told of a loaded model.

use std::fmt;
use std::ops::Range;

use itertools::Itertools;
use strata_kernels::{Device, GpuInfo};
use strata_model::{Model, Yarn};

use super::size::Size;

/// The GPU's cache of experts, when they do not all fit.
#[derive(Clone, Debug)]
pub struct CacheInfo {
    /// Its size while no sequence or chunk takes any of it.
    pub bytes: usize,
    /// The experts that this holds for each layer, on average.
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

/// How often an expert that a generated window needed was found in each tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TierCounts {
    /// On the GPU.
    pub cached: u64,
    /// It was brought to the GPU.
    pub fetched: u64,
    /// The CPU computed it.
    pub on_host: u64,
}

/// Where a loaded model is and what it can take. It displays as a few lines for the user.
///
/// For a split, its sizes are the sums over [`Self::parts`].
#[derive(Clone, Debug, Default)]
pub struct RunnerInfo {
    /// The processor's name.
    pub device: String,
    /// The GPU, if the model runs on one. Of several, it is the last.
    pub gpu: Option<GpuInfo>,
    /// The compute capability that its kernels were compiled for.
    pub code_architecture: Option<u32>,
    /// The layers that this describes.
    pub layers: Range<usize>,
    /// The same for each device of a split. It is empty if there is only one.
    pub parts: Vec<RunnerInfo>,
    /// The GPUs that [`DeviceChoice::All`](crate::DeviceChoice::All) would take, if one was taken and those are more.
    pub faster_gpus: Vec<usize>,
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
    /// The most rows in a generated window: 256, or 128 if the device is short of memory.
    pub window_rows: usize,
    /// Whether windows can draft tokens.
    pub has_draft_layer: bool,
    /// Bytes of weights on the device, routed experts apart.
    pub dense_bytes: usize,
    /// Bytes of the embedding if it is in RAM, to leave the GPU's memory to experts. Otherwise it counts as dense.
    pub embedding_bytes: usize,
    /// Bytes of routed experts: on the device, or in RAM if there is a cache.
    pub expert_bytes: usize,
    /// Bytes of routed experts that RAM has no room for, which are read from their file when they are needed.
    pub mapped_bytes: usize,
    /// Bytes of RAM that the experts left for other uses, if they are in RAM.
    pub spare_ram: Option<usize>,
    /// The GPU's cache of them, if they do not all fit. Of a split, it is the first such cache.
    pub cache: Option<CacheInfo>,
    /// Bytes of the n-gram table, which stays on disk.
    pub disk_bytes: usize,
    /// Bytes that windows work in.
    pub workspace_bytes: usize,
    /// The most bytes that sequences may take.
    pub pool_bytes: usize,
}

pub(super) fn name_gpu(gpu: &GpuInfo) -> String {
    format!("{} (cuda:{})", gpu.name, gpu.ordinal)
}

/// Names a device and its layers for an error, unless it has the whole model.
pub(super) fn name_part(model: &Model, device: &Device) -> Option<String> {
    let name = device.gpu().map_or_else(|| "the CPU".to_owned(), name_gpu);
    let layers = model.layers_before..model.layers_before + model.layers.len();
    (!model.is_first_part() || !model.is_last_part()).then(|| with_layers(&name, &layers))
}

fn with_layers(device: &str, layers: &Range<usize>) -> String {
    match layers.len() {
        1 => format!("{device}, with layer {}", layers.start),
        _ => format!("{device}, with layers {} to {}", layers.start, layers.end - 1),
    }
}

impl RunnerInfo {
    /// That of each device: the parts of a split, or else this one alone.
    pub fn devices(&self) -> &[Self] {
        if self.parts.is_empty() { std::slice::from_ref(self) } else { &self.parts }
    }

    /// That of a whole model, from those of its one or more parts.
    pub(super) fn join(parts: Vec<Self>) -> Self {
        let (last, sum) = (parts[parts.len() - 1].clone(), |bytes: fn(&Self) -> usize| parts.iter().map(bytes).sum());
        Self {
            device: parts.iter().map(|part| &part.device).join(" and "),
            layers: 0..last.layers.end,
            device_context: parts.iter().map(|part| part.device_context).fold(last.context, usize::min),
            window_rows: parts.iter().map(|part| part.window_rows).fold(last.window_rows, usize::min),
            dense_bytes: sum(|part| part.dense_bytes),
            embedding_bytes: sum(|part| part.embedding_bytes),
            expert_bytes: sum(|part| part.expert_bytes),
            mapped_bytes: sum(|part| part.mapped_bytes),
            spare_ram: parts.iter().filter_map(|part| part.spare_ram).sum1(),
            cache: parts.iter().find_map(|part| part.cache.clone()),
            disk_bytes: sum(|part| part.disk_bytes),
            workspace_bytes: sum(|part| part.workspace_bytes),
            pool_bytes: sum(|part| part.pool_bytes),
            parts: if parts.len() > 1 { parts } else { Vec::new() },
            ..last
        }
    }

    /// The lines on where one device's weights are.
    fn describe_weights(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "weights: {} dense", Size(self.dense_bytes))?;
        let experts = if self.cache.is_some() { "of experts in RAM" } else { "of experts" };
        for (bytes, what) in [
            (self.embedding_bytes, "of embedding in RAM"),
            (self.expert_bytes, experts),
            (self.disk_bytes, "of n-grams left on disk"),
        ] {
            if bytes > 0 {
                write!(f, ", {} {what}", Size(bytes))?;
            }
        }
        writeln!(f, "{}", if self.has_draft_layer { "; with a draft layer" } else { "" })?;
        if self.mapped_bytes > 0 {
            let size = Size(self.mapped_bytes);
            writeln!(
                f,
                "         RAM has no room for {size} more experts, which are on the GPU or are read from disk when needed"
            )?;
        }
        if let Some(cache) = &self.cache {
            let CacheInfo { bytes, slots, experts, fetch_rate, host_rate, unpinned_bytes } = *cache;
            writeln!(
                f,
                "experts: about {slots} of each layer's {experts} on the GPU, in {} shared with the context",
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
                _ => writeln!(f, "; {} are not pinned, so the CPU has more to do", Size(unpinned_bytes))?,
            }
        }
        Ok(())
    }
}

impl fmt::Display for RunnerInfo {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for part in self.devices() {
            match self.parts.is_empty() {
                true => writeln!(f, "device:  {}", part.device)?,
                false => writeln!(f, "device:  {}", with_layers(&part.device, &part.layers))?,
            }
            part.describe_weights(f)?;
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
