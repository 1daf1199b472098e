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
        let (total, available) = (system.total_memory(), system.available_memory());
        // A container's free memory leaves out its page cache, which it can take back.
        let (limit, taken) = system.cgroup_limits().map_or((total, 0), |limits| (limits.total_memory, limits.rss));
        Some(Self { total: total.min(limit), available: available.min(limit.saturating_sub(taken)) })
    }
}
