//! How much RAM the machine has.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

/// The machine's RAM in bytes, within the limit of any container or service that the process is in.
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
        let mut system = System::new_with_specifics(memory).ok()?;
        let (total, available) = (system.total_memory(), system.available_memory());
        // A limit that systemd or a job scheduler sets is on the process's own cgroup, which the system's figures ignore.
        let own = sysinfo::get_current_pid().ok()?;
        system.refresh_processes_specifics(
            ProcessesToUpdate::Some(&[own]),
            false,
            ProcessRefreshKind::nothing().without_tasks(),
        );
        let limits = system.process(own).and_then(|process| process.cgroup_limits());
        // A cgroup's free memory leaves out its page cache, which it can take back.
        let (limit, taken) = limits.map_or((total, 0), |limits| (limits.total_memory, limits.rss));
        Some(Self { total: total.min(limit), available: available.min(limit.saturating_sub(taken)) })
    }
}
