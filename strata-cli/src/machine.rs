//! What this machine has, and which published file that suits.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use indicatif::DecimalBytes;
use strata_kernels::GpuInfo;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::hub::names::FLASH_NEXT;

/// Of Flash-Next's weights, those that are not experts. They always live on the GPU.
const DENSE_BYTES: u64 = 3_600_000_000;
const DRAFT_BYTES: u64 = 2_800_000_000;
/// Sequence state, scratch and a desktop.
const GPU_RESERVE: u64 = 3_000_000_000;
/// The engine's own buffers and the operating system.
const RAM_RESERVE: u64 = 6_000_000_000;

pub struct Machine {
    pub cpu: String,
    /// Bytes of RAM, within any container's limit.
    pub ram: u64,
    pub available_ram: u64,
    pub is_wsl: bool,
    pub gpus: strata_kernels::Result<Vec<GpuInfo>>,
}

/// Where a file's experts would live.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fit {
    Gpu,
    GpuAndRam,
    Ram,
    /// With this much RAM it would fit.
    Needs(u64),
}

impl Machine {
    pub fn probe() -> Result<Self> {
        let wanted = RefreshKind::nothing().with_memory(MemoryRefreshKind::everything());
        let system = System::new_with_specifics(wanted.with_cpu(CpuRefreshKind::nothing()))?;
        let ram = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory());
        Ok(Self {
            cpu: system.cpus().first().map_or("unknown", |cpu| cpu.brand().trim()).to_owned(),
            ram,
            available_ram: system.available_memory().min(ram),
            is_wsl: System::kernel_version().is_ok_and(|version| version.to_lowercase().contains("microsoft")),
            gpus: strata_kernels::gpus(),
        })
    }

    /// How a Flash-Next file with this many bytes of weights would be held.
    pub fn fit(&self, weights: u64) -> Fit {
        let usable = self.gpus.iter().flatten().filter(|_| strata_kernels::HAS_CUDA);
        let gpu = usable.map(|gpu| gpu.memory as u64).max().unwrap_or(0);
        let weights = weights + DRAFT_BYTES;
        if gpu >= weights + GPU_RESERVE {
            return Fit::Gpu;
        }
        // Unless all are on the GPU, RAM keeps every expert.
        let (fit, in_ram) = if gpu >= DENSE_BYTES + GPU_RESERVE {
            (Fit::GpuAndRam, weights - DENSE_BYTES)
        } else {
            (Fit::Ram, weights)
        };
        if self.ram >= in_ram + RAM_RESERVE { fit } else { Fit::Needs(in_ram + RAM_RESERVE) }
    }

    /// The most precise file that the GPU holds whole, or else the fastest if it fits at all.
    pub fn suitable_quant(&self) -> Option<&'static str> {
        let resident = FLASH_NEXT.iter().rfind(|(_, weights)| self.fit(*weights) == Fit::Gpu);
        let fastest = FLASH_NEXT.first().filter(|(_, weights)| !matches!(self.fit(*weights), Fit::Needs(_)));
        resident.or(fastest).map(|(quant, _)| *quant)
    }
}

/// The nearest folder that exists, at or above `path`.
pub fn existing_folder(path: &Path) -> &Path {
    path.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new("."))
}

pub fn free_disk(path: &Path) -> Result<u64> {
    let folder = existing_folder(path);
    fs4::available_space(folder).with_context(|| format!("cannot measure {}", folder.display()))
}

/// The free bytes at `path`, if they are at least `bytes`.
pub fn require_room(path: &Path, bytes: u64) -> Result<u64> {
    let free = free_disk(path)?;
    ensure!(
        bytes <= free,
        "{} is needed at {}, and {} is free",
        DecimalBytes(bytes),
        path.display(),
        DecimalBytes(free)
    );
    Ok(free)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(ram_gib: u64, gpu_gib: usize) -> Machine {
        let (name, memory) = (String::new(), gpu_gib << 30);
        let gpu = GpuInfo {
            ordinal: 0,
            name,
            architecture: 86,
            multiprocessors: 1,
            clock_hertz: 1.0,
            memory,
            bandwidth: 1.0,
        };
        Machine { cpu: String::new(), ram: ram_gib << 30, available_ram: 0, is_wsl: false, gpus: Ok(vec![gpu]) }
    }

    #[test]
    fn the_choice_follows_the_memory() {
        assert_eq!(machine(64, 12).suitable_quant(), Some("q2_0"));
        assert_eq!(machine(64, 0).fit(FLASH_NEXT[0].1), Fit::Ram);
        assert_eq!(machine(32, 24).suitable_quant(), None);
        // A build without CUDA cannot count on the card.
        assert_eq!(machine(16, 80).suitable_quant(), strata_kernels::HAS_CUDA.then_some("iq3_s"));
    }
}
