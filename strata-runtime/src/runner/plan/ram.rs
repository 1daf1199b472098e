//! Decides how RAM holds the routed experts, if the device does not hold them all in memory of its own.

use strata_kernels::Device;
use strata_model::Model;
use strata_model::layers::{Ffn, Routed};

use super::fit::{Footprint, PROCESS_RAM, RAM_MARGIN};
use crate::runner::error::{Result, RunnerError};
use crate::runner::forward::program::Program;
use crate::runner::options::RunnerOptions;
use crate::runner::ram::Ram;
use crate::runner::weights::experts::{Backing, ExpertLayout};

/// On a GPU that shares the system's memory, experts only pass through this much on their way from the disk.
const PASSING_BYTES: usize = 256 << 20;

/// Gives the RAM that is then left for other uses, if that is known.
pub(super) fn place_in_ram(program: &mut Program, device: &Device, options: &RunnerOptions) -> Result<Option<usize>> {
    let has_cache = device.has_own_memory();
    // A context that was asked for will be used, and then its keys and values may need RAM.
    let pages = options.max_context.map_or(0, |context| program.layout.offloaded_pages(context));
    let beside = program.weights.ram_bytes() + pages * program.layout.keys_values_bytes;
    let needed = Footprint::of(program, 0).ram_bytes(has_cache) + beside;
    let can_shrink = can_shrink(program, device);
    let (available, shares_ram) =
        (usable_ram(program, device, options), device.gpu().is_some_and(|gpu| gpu.shares_ram));
    let room = available.unwrap_or(usize::MAX);
    let is_short = needed > room || shares_ram && can_shrink;
    let backing = match (is_short, has_cache) {
        (true, _) if !can_shrink => return Err(RunnerError::TooLittleRam { needed, available: room }),
        (true, false) => Backing::PagedPack,
        (false, true) if can_pin_pack(&program.model, device) => Backing::PinnedPack,
        _ => Backing::Copied,
    };
    if backing != program.experts.backing {
        program.experts = ExpertLayout::plan(&program.model, backing, program.experts.sketches_draft);
    }
    if is_short && has_cache {
        let bytes = room.saturating_sub(RAM_MARGIN + beside);
        program.experts.keep_within(if shares_ram { bytes.min(PASSING_BYTES) } else { bytes });
    }
    Ok(available.map(|available| available.saturating_sub(needed) + RAM_MARGIN - PROCESS_RAM))
}

/// The RAM to plan with. A model that can make do with what is free does so. Any other is refused only if it can never
/// fit, since other programs may yet give way.
pub(super) fn usable_ram(program: &Program, device: &Device, options: &RunnerOptions) -> Option<usize> {
    let usable = |ram: Ram| if can_shrink(program, device) { ram.available } else { ram.total } as usize;
    options.ram.or_else(|| Ram::probe().map(usable))
}

fn can_shrink(program: &Program, device: &Device) -> bool {
    let is_quantised = program.experts.layers.iter().all(|layer| layer.shape.is_quantised());
    if device.has_own_memory() { is_quantised } else { program.model.is_pack() }
}

/// That depends on the GPU and on the file system, so it is tried on one expert.
fn can_pin_pack(model: &Model, device: &Device) -> bool {
    let Ffn::Moe(moe) = &model.layers[0].ffn else { return false };
    let Routed::Packed(blobs) = &moe.experts else { return false };
    device.pin(&device.view(blobs.clone()).slice(..blobs.mapped(0).len())).is_ok()
}
