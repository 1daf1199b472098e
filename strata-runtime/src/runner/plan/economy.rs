//! What a model gives up on a GPU that cannot hold all of it. None of that changes an output.

use strata_kernels::Device;

use crate::runner::forward::program::Program;
use crate::runner::forward::workspace::{LEAST_WINDOW_ROWS, WorkspaceLayout};
use crate::runner::options::RunnerOptions;
use crate::runner::weights::dense::DenseLayout;
use crate::runner::weights::experts::ExpertLayout;

/// The lowest limit on pinned memory that any system is known to have.
const ALWAYS_PINNABLE: usize = 1 << 30;

/// Holds the draft layer's experts in two bits, keeps less room for wide windows, and moves the embedding to RAM unless
/// it is the head too.
pub(super) fn economise(program: &mut Program, device: &Device, options: &RunnerOptions) {
    let Program { model, weights, experts, workspace, activation_bytes, .. } = program;
    *workspace = WorkspaceLayout::new(model, workspace.most_rows, LEAST_WINDOW_ROWS, *activation_bytes);
    *experts = ExpertLayout::plan(model, experts.backing, true);
    // It may take half of what can be pinned, since the buffers that copies go through must be pinned too.
    let is_head_too = model.is_last_part() && model.embedding == model.head;
    if !is_head_too && can_pin(2 * model.embedding.bytes(), device, options) {
        *weights = DenseLayout::plan(model, device, options.hyper, true);
    }
}

fn can_pin(bytes: usize, device: &Device, options: &RunnerOptions) -> bool {
    let is_granted = || device.allocate_ram(bytes).and_then(|memory| device.pin(&memory)).is_ok();
    bytes <= options.pinned_memory.unwrap_or(usize::MAX) && (bytes <= ALWAYS_PINNABLE || is_granted())
}
