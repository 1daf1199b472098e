//! Decides how RAM holds the experts that a GPU does not.

use strata_kernels::Device;
use strata_model::layers::{Ffn, Routed};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::runner::error::{Result, RunnerError};
use crate::runner::forward::program::Program;
use crate::runner::options::RunnerOptions;
use crate::runner::weights::experts::Backing;

/// RAM that the experts must leave to the rest of the process.
const MARGIN: usize = 2 << 30;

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

/// Refuses a model that cannot be kept at all.
pub(crate) fn backing(program: &Program, device: &Device, options: &RunnerOptions) -> Result<Backing> {
    let dense = if device.gpu().is_some() { 0 } else { program.weights.bytes() };
    let needed = dense + program.experts.bytes() + MARGIN;
    let is_pack = program.model.is_pack();
    // A pack can make do with what is free. Any other model is refused only if it can never fit, since other programs
    // may yet give way.
    let of_system = || Ram::probe().map_or(usize::MAX, |ram| if is_pack { ram.available } else { ram.total } as usize);
    let available = options.ram.unwrap_or_else(of_system);
    match (needed <= available || program.experts.layers.is_empty(), is_pack) {
        (true, true) if can_pin_pack(program, device) => Ok(Backing::PinnedPack),
        (true, _) => Ok(Backing::Copied),
        (false, true) => Ok(Backing::PagedPack),
        (false, false) => Err(RunnerError::TooLittleRam { needed, available }),
    }
}

/// That depends on the GPU and on the file system, so it is tried on one expert.
fn can_pin_pack(program: &Program, device: &Device) -> bool {
    let Ffn::Moe(moe) = &program.model.layers[0].ffn else { return false };
    let Routed::Packed(blobs) = &moe.experts else { return false };
    let blob = blobs.mapped(0);
    // SAFETY: the mapping is only read, and outlives the pin.
    device.gpu().is_some() && unsafe { device.pin_read_only(blob.as_ptr(), blob.len()) }.is_ok()
}
