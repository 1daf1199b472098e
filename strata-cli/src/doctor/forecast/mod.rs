//! A forecast of a model's speed on a PC, from the bytes, products and cache misses in a window.
//!
//! Decode is of one request at a short depth, with drafts on a GPU.

mod fitted;
#[cfg(test)]
mod tests;

use strata_kernels::matmul::InstructionSet;
use strata_kernels::{GpuInfo, Peaks};
use strata_runtime::runner::{Fit, Footprint};

use self::fitted::*;
use crate::hub::catalog::Entry;

/// The length of the prompt for which forecasts are shown.
pub const PROMPT_TOKENS: f64 = 8192.0;

/// What a speed depends on. Rates are in bytes a second.
pub struct Pc {
    pub card: Option<Card>,
    pub cpu: Peaks,
    pub cores: usize,
    pub has_avx512: bool,
    pub ram_bytes: u64,
    pub disk_rate: f64,
}

pub struct Card {
    pub gpu: GpuInfo,
    /// The compute capability of the code that it runs.
    pub code: u32,
    pub link_rate: f64,
}

/// Tokens a second.
#[derive(Clone, Copy, Debug)]
pub struct Forecast {
    pub decode: f64,
    pub prefill: f64,
}

/// The shares of a model's experts that the GPU holds, and that it or RAM does.
struct Held {
    on_gpu: f64,
    in_memory: f64,
}

pub fn has_avx512() -> bool {
    "avx512-vnni".parse::<InstructionSet>().is_ok()
}

impl Pc {
    /// None if the model cannot run here.
    pub fn forecast(&self, entry: &Entry, prompt_tokens: f64) -> Option<Forecast> {
        let footprint = Footprint::estimate(entry.dense_bytes, entry.expert_bytes);
        let fit = footprint.fit(self.card.as_ref().map_or(0, |card| card.gpu.memory as u64), self.ram_bytes);
        let card = match fit {
            Fit::NeedsRam(_) => return None,
            Fit::Ram => return Some(self.on_cpu(entry)),
            Fit::Gpu | Fit::GpuAndRam | Fit::GpuAndDisk(_) => self.card.as_ref()?,
        };
        let (on_gpu, in_ram) = footprint.room_for_experts(card.gpu.memory as u64, card.gpu.has_desktop, self.ram_bytes);
        let share =
            |bytes: u64| if fit == Fit::Gpu { 1.0 } else { (bytes as f64 / entry.main_expert_bytes()).min(1.0) };
        let held = Held { on_gpu: share(on_gpu), in_memory: share(on_gpu + in_ram) };
        let window = card.window_seconds(entry) + self.miss_seconds(card, entry, &held);
        // A prompt's experts cross the link while the GPU computes.
        let streamed = |share: f64, rate: f64| (1.0 - share) * entry.main_expert_bytes() / rate;
        let copying = streamed(held.on_gpu, card.link_rate).max(streamed(held.in_memory, self.disk_rate));
        Some(Forecast {
            decode: KEPT_TOKENS / window,
            prefill: 1.0 / card.prompt_token_seconds(entry).max(copying / prompt_tokens),
        })
    }

    fn on_cpu(&self, entry: &Entry) -> Forecast {
        let bytes = entry.dense_bytes as f64 + entry.token_expert_bytes() * codebook_cost(entry, CORE_CODEBOOK_COST);
        let operations = 2.0 * (entry.shape.dense_weights + entry.shape.routed_weights);
        Forecast {
            decode: CPU_DECODE_SHARE * self.cpu.bytes / bytes,
            prefill: CPU_PREFILL_SHARE * self.cpu.integer_operations / operations,
        }
    }

    /// What a window waits for the experts that the GPU lacks. The link and the cores share the RAM's rate.
    fn miss_seconds(&self, card: &Card, entry: &Entry, held: &Held) -> f64 {
        let bytes = |share| missed_share(share) * EXPERT_SPREAD * entry.token_expert_bytes();
        let core = CORE_RATES[usize::from(self.has_avx512)] / codebook_cost(entry, CORE_CODEBOOK_COST);
        let rate = (card.link_rate + self.cores as f64 * core).min(self.cpu.bytes);
        bytes(held.on_gpu) / (MISS_SHARE * rate) + bytes(held.in_memory) / self.disk_rate
    }
}

impl Card {
    /// With every expert on the GPU.
    fn window_seconds(&self, entry: &Entry) -> f64 {
        let (dense, experts) =
            ((1.0 + DRAFT_BYTES) * entry.dense_bytes as f64, EXPERT_SPREAD * entry.token_expert_bytes());
        let waiting = entry.shape.layers * LAYER_CYCLES[usize::from(self.code >= 90)] / self.gpu.clock_hertz;
        let reading = (dense + experts) / (BANDWIDTH_SHARE * self.gpu.bandwidth);
        let cycles = WINDOW_CYCLES * (dense + experts * codebook_cost(entry, GPU_CODEBOOK_COST));
        waiting + overlapped(reading, cycles / self.cycles_a_second())
    }

    fn prompt_token_seconds(&self, entry: &Entry) -> f64 {
        let (dense, routed, peaks) = (entry.shape.dense_weights, entry.shape.routed_weights, self.gpu.peaks());
        let multiplying = 2.0 * (dense / peaks.float_operations + routed / peaks.integer_operations) / TENSOR_SHARE;
        let weights = dense + routed * codebook_cost(entry, GPU_CODEBOOK_COST);
        let cycles = PROMPT_CYCLES[usize::from(self.code == 90)] * weights;
        overlapped(multiplying, cycles / self.cycles_a_second())
    }

    /// Of all multiprocessors together.
    fn cycles_a_second(&self) -> f64 {
        f64::from(self.gpu.multiprocessors) * self.gpu.clock_hertz
    }
}

/// Two kinds of work overlap, but not in every kernel. So they take more than the longer one, and less than their sum.
fn overlapped(seconds: f64, other_seconds: f64) -> f64 {
    seconds.hypot(other_seconds)
}

fn codebook_cost(entry: &Entry, cost: f64) -> f64 {
    if entry.quant.starts_with("iq") { cost } else { 1.0 }
}

fn missed_share(held: f64) -> f64 {
    let after = MISSES.partition_point(|&(share, _)| share < held).clamp(1, MISSES.len() - 1);
    let [(start, high), (end, low)] = [MISSES[after - 1], MISSES[after]];
    high + (low - high) * (held - start) / (end - start)
}

/// To the two digits that a forecast deserves.
pub fn rounded(rate: f64) -> f64 {
    let unit = 10f64.powf((rate.log10().floor() - 1.0).max(0.0));
    (rate / unit).round() * unit
}
