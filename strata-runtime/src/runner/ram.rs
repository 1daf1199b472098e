//! How much RAM the machine has.

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// The machine's RAM in bytes, within any container's limit.
#[derive(Clone, Copy, Debug)]
pub struct Ram {
    /// All of it.
    pub total: u64,
    /// What other programs leave.
    pub available: u64,
}

impl Ram {
    /// `None` if the system does not tell.
    pub fn probe() -> Option<Self> {
        let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(memory).ok()?;
        let total = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory());
        Some(Self { total, available: system.available_memory().min(total) })
    }
}
