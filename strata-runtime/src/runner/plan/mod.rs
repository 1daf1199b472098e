//! Decides what goes where, before anything is allocated.

pub(super) mod budget;
mod economy;
pub(super) mod fit;

use strata_kernels::Device;
use strata_kernels::ops::PAGE_TOKENS;
use strata_model::layers::{Ffn, Routed};
use strata_model::{Model, Yarn};

use self::budget::Budget;
use self::economy::economise;
use self::fit::Footprint;
use super::error::{Result, RunnerError, require};
use super::forward::program::Program;
use super::info::RunnerInfo;
use super::options::RunnerOptions;
use super::ram::Ram;
use super::weights::experts::{Backing, ExpertLayout};

/// YaRN is not known to work beyond this.
const MAX_STRETCH: usize = 4;

/// How a model will be loaded onto a device. It holds no memory there.
pub(super) struct Plan {
    pub program: Program,
    pub budget: Budget,
}

impl Plan {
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
        if budget.arena_bytes.is_some() || !device.has_own_memory() {
            let backing = choose_backing(&program, device, options)?;
            tracing::debug!("experts in RAM: {backing:?}");
            if backing != program.experts.backing {
                program.experts = ExpertLayout::plan(&program.model, backing, program.experts.sketches_draft);
            }
        }
        Ok(Self { program, budget })
    }

    /// All but the expert cache, which is not measured yet.
    pub fn describe(&self, device: &Device, threads: usize) -> RunnerInfo {
        let Self { program: Program { model, weights, experts, layout, .. }, budget } = self;
        RunnerInfo {
            device: match device.gpu() {
                Some(gpu) => format!("{} (cuda:{})", gpu.name, gpu.ordinal),
                None => format!("CPU, {threads} threads"),
            },
            gpu: device.gpu().cloned(),
            threads,
            context: budget.context,
            device_context: budget.context.min(layout.resident_pages.saturating_mul(PAGE_TOKENS as usize)),
            yarn: model.rope.yarn,
            vocabulary: model.vocabulary,
            chunk_tokens: budget.chunk,
            has_draft_layer: model.draft.is_some(),
            dense_bytes: weights.bytes(),
            embedding_bytes: weights.ram_bytes(),
            expert_bytes: experts.bytes(),
            mapped_bytes: experts.paged_bytes(),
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

/// Decides how RAM holds the experts, and refuses a model that it cannot hold at all.
fn choose_backing(program: &Program, device: &Device, options: &RunnerOptions) -> Result<Backing> {
    let needed = Footprint::of(program, 0).ram_bytes(device.has_own_memory()) + program.weights.ram_bytes();
    let is_pack = program.model.is_pack();
    // A pack can make do with what is free. Any other model is refused only if it can never fit, since other programs
    // may yet give way.
    let of_system = || Ram::probe().map_or(usize::MAX, |ram| if is_pack { ram.available } else { ram.total } as usize);
    let available = options.ram.unwrap_or_else(of_system);
    match (needed <= available || program.experts.layers.is_empty(), is_pack) {
        (true, true) if can_pin_pack(&program.model, device) => Ok(Backing::PinnedPack),
        (true, _) => Ok(Backing::Copied),
        (false, true) => Ok(Backing::PagedPack),
        (false, false) => Err(RunnerError::TooLittleRam { needed, available }),
    }
}

/// That depends on the GPU and on the file system, so it is tried on one expert.
fn can_pin_pack(model: &Model, device: &Device) -> bool {
    let Ffn::Moe(moe) = &model.layers[0].ffn else { return false };
    let Routed::Packed(blobs) = &moe.experts else { return false };
    device.has_own_memory() && device.pin(&device.view(blobs.clone()).slice(..blobs.mapped(0).len())).is_ok()
}
