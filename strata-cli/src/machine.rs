//! What this machine has: its processors, memory and free disk.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::DecimalBytes;
use strata_kernels::GpuInfo;
use strata_runtime::runner::Ram;
use sysinfo::{CpuRefreshKind, RefreshKind, System};

pub struct Machine {
    pub cpu: String,
    /// Bytes of RAM, within any container's limit.
    pub ram: u64,
    pub available_ram: u64,
    pub is_wsl: bool,
    pub gpus: strata_kernels::Result<Vec<GpuInfo>>,
}

impl Machine {
    pub fn probe() -> Result<Self> {
        let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()))?;
        let ram = Ram::probe().context("the system does not tell how much RAM it has")?;
        Ok(Self {
            cpu: system.cpus().first().map_or("unknown", |cpu| cpu.brand().trim()).to_owned(),
            ram: ram.total,
            available_ram: ram.available,
            is_wsl: System::kernel_version().is_ok_and(|version| version.to_lowercase().contains("microsoft")),
            gpus: strata_kernels::gpus(),
        })
    }

    /// This program's version, and what it runs with.
    pub fn build(&self) -> String {
        let cuda = if strata_kernels::HAS_CUDA { "with CUDA" } else { "built without CUDA" };
        format!("{}, {cuda}{}", env!("CARGO_PKG_VERSION"), if self.is_wsl { ", on WSL2" } else { "" })
    }

    /// The bytes of the largest GPU, or zero if this build cannot use one.
    pub fn usable_gpu_memory(&self) -> u64 {
        self.usable_gpus().max().unwrap_or(0)
    }

    /// The bytes of each GPU that this build can use.
    pub fn usable_gpus(&self) -> impl Iterator<Item = u64> {
        self.gpus.iter().flatten().filter(|_| strata_kernels::HAS_CUDA).map(|gpu| gpu.memory as u64)
    }
}

/// The folder in which this user's programs keep what they can make again.
pub fn user_cache() -> Option<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
    named.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")))
}

/// Puts the home folder for a leading `~`, where no shell has done so.
pub fn expand_home(path: PathBuf) -> Result<PathBuf> {
    let Ok(rest) = path.strip_prefix("~") else { return Ok(path) };
    Ok(env::home_dir().context("there is no home folder for ~ to stand for")?.join(rest))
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
