//! Decides what goes where, before anything is allocated.

pub(super) mod budget;
mod cuts;
mod economy;
pub(super) mod fit;
mod ram;
pub(super) mod split;

use strata_kernels::Device;
use strata_kernels::ops::PAGE_TOKENS;
use strata_model::{Model, Yarn};

use self::budget::Budget;
use self::economy::economise;
use self::ram::place_in_ram;
use super::error::{Result, RunnerError, require};
use super::forward::program::Program;
use super::info::{RunnerInfo, name_gpu};
use super::options::RunnerOptions;

/// YaRN is not known to work beyond this.
const MAX_STRETCH: usize = 4;

/// How a model will be loaded onto a device. It holds no memory there.
pub(super) struct Plan {
    pub program: Program,
    pub budget: Budget,
    /// What the experts leave of the RAM, if they are there.
    spare_ram: Option<usize>,
}

impl Plan {
    /// `model` may be a part of one.
    pub fn new(model: &Model, device: &Device, options: &RunnerOptions) -> Result<Self> {
        let (model, wanted) = with_context(model, options.max_context)?;
        let mut program = Program::plan(model, device, options, wanted)?;
        let budget = match Budget::new(&program, device, options) {
            Ok(budget) if budget.arena_bytes.is_none() => budget,
            _ => {
                economise(&mut program, device, options);
                Budget::new(&program, device, options)?
            }
        };
        (program.layout, program.context) = (budget.layout.clone(), budget.context);
        let mut spare_ram = None;
        if (budget.arena_bytes.is_some() || !device.has_own_memory()) && !program.experts.layers.is_empty() {
            spare_ram = place_in_ram(&mut program, device, options)?;
        }
        Ok(Self { program, budget, spare_ram })
    }

    /// All but the expert cache, which is not measured yet.
    pub fn describe(&self, device: &Device, threads: usize) -> RunnerInfo {
        let Self { program: Program { model, weights, experts, layout, .. }, budget, spare_ram } = self;
        RunnerInfo {
            device: device.gpu().map_or_else(|| format!("CPU, {threads} threads"), name_gpu),
            gpu: device.gpu().cloned(),
            code_architecture: device.code_architecture(),
            layers: model.layers_before..model.layers_before + model.layers.len(),
            parts: Vec::new(),
            faster_gpus: Vec::new(),
            threads,
            context: budget.context,
            device_context: budget.context.min(layout.resident_pages.saturating_mul(PAGE_TOKENS as usize)),
            yarn: model.rope.yarn,
            vocabulary: model.vocabulary,
            chunk_tokens: budget.chunk,
            window_rows: self.program.workspace.window_rows,
            has_draft_layer: model.draft.is_some(),
            dense_bytes: weights.bytes(),
            embedding_bytes: weights.ram_bytes(),
            expert_bytes: experts.bytes(),
            mapped_bytes: experts.paged_bytes(),
            spare_ram: *spare_ram,
            cache: None,
            disk_bytes: model.ple().map_or(0, |ple| ple.table.bytes()),
            workspace_bytes: budget.workspace.bytes() + budget.chunk_bytes,
            pool_bytes: budget.pool_bytes / layout.page_bytes() * layout.page_bytes(),
        }
    }
}

/// The model as it must be run for a context, and the context to aim for.
fn with_context(model: &Model, context: Option<usize>) -> Result<(Model, usize)> {
    let (mut model, context) = (model.clone(), context.unwrap_or(model.context_length));
    require(context > 0, "the context must hold at least one token")?;
    if context > model.context_length {
        let original_context = model.rope.yarn.map_or(model.context_length, |yarn| yarn.original_context);
        let most = model.context_length.max(MAX_STRETCH * original_context);
        if context > most {
            return Err(RunnerError::ContextTooLong { context, most, limit: "the model" });
        }
        model = model.with_yarn(Yarn { factor: context.div_ceil(original_context) as f32, original_context });
    }
    Ok((model, context))
}
