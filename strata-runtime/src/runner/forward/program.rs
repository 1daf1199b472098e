//! All that recording a window needs: a [`Program`], which is planned, and the [`Addresses`] that it is loaded at.

use strata_kernels::Device;
use strata_kernels::ops::Place;
use strata_model::Model;
use strata_model::layers::Ffn;

use super::workspace::{MAX_ROWS, Results, WorkspaceLayout};
use crate::runner::error::Result;
use crate::runner::options::RunnerOptions;
use crate::runner::sequences::layout::{Layout, pages_for};
use crate::runner::weights::dense::DenseLayout;
use crate::runner::weights::experts::{Backing, ExpertLayout};

const GPU_CHUNK: usize = 16_384;
/// Larger chunks gain the CPU nothing, and fall out of its caches.
const CPU_CHUNK: usize = 512;

/// Stands for the address of memory that is only planned. It is not null, which operations take for absent.
pub(crate) const PLANNED: *mut u8 = std::ptr::without_provenance_mut(4096);

/// A model, and the offsets of its parts in buffers that need not exist yet.
pub(crate) struct Program {
    pub model: Model,
    pub context: usize,
    pub weights: DenseLayout,
    pub experts: ExpertLayout,
    /// The [`expert_counts`] of the whole model, of which `model` may be a part.
    pub all_experts: Vec<usize>,
    pub layout: Layout,
    pub workspace: WorkspaceLayout,
    pub activation_bytes: usize,
}

/// Where a program's buffers are.
pub(crate) struct Addresses {
    pub weights: *const u8,
    /// Null unless it is in RAM, apart from the other weights.
    pub embedding: *const u8,
    pub workspace: *mut u8,
    pub results: *mut Results,
    pub experts: ExpertSource,
}

/// How a window finds its routed experts.
pub(crate) enum ExpertSource {
    /// Through a table with the address of every layer's every expert.
    Table(*const *const u8),
    /// For generated rows only: through the expert cache, whose operation for each layer this holds, without rows.
    Cache(Vec<Place>),
}

impl Program {
    /// Lays the parts out for a device, and loads nothing.
    pub fn plan(model: Model, device: &Device, options: &RunnerOptions, context: usize) -> Result<Self> {
        let mut layout = Layout::new(&model, context, options.cache)?;
        if let Some(tokens) = options.gpu_context {
            layout.offload_after(pages_for(tokens));
        }
        let usual_chunk = if device.gpu().is_some() { GPU_CHUNK } else { CPU_CHUNK };
        let largest_chunk = options.max_chunk.unwrap_or(usual_chunk).clamp(1, GPU_CHUNK).min(context);
        Ok(Self {
            context,
            weights: DenseLayout::plan(&model, device, options.hyper, false),
            experts: ExpertLayout::plan(&model, Backing::Copied, false),
            all_experts: expert_counts(&model),
            layout,
            workspace: WorkspaceLayout::new(&model, largest_chunk, MAX_ROWS, device.activation_bytes()),
            activation_bytes: device.activation_bytes(),
            model,
        })
    }
}

/// The routed experts in each layer, the draft layer's last.
pub(crate) fn expert_counts(model: &Model) -> Vec<usize> {
    model.all_layers().map(|layer| if let Ffn::Moe(moe) = &layer.ffn { moe.count } else { 0 }).collect()
}

impl Addresses {
    /// Addresses that serve to measure operations, but not to run them.
    pub fn planned() -> Self {
        let experts = ExpertSource::Table(PLANNED.cast());
        Self { weights: PLANNED, embedding: PLANNED, workspace: PLANNED, results: PLANNED.cast(), experts }
    }

    pub fn in_workspace<T>(&self, offset: usize) -> *mut T {
        self.workspace.wrapping_add(offset).cast()
    }
}
