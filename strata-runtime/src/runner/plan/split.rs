//! Gives each device its part of a model, its share of the options and so its plan. One device is a split of one part.

use strata_kernels::Device;
use strata_model::Model;
use strata_model::layers::Ffn;

use super::cuts::{Card, Layers, Load, runs};
use super::fit::{CUDA_CONTEXT, GpuMemory, PROCESS_RAM, RAM_MARGIN};
use super::ram::usable_ram;
use super::{Plan, with_context};
use crate::runner::devices::DeviceChoice;
use crate::runner::error::{Result, RunnerError, require};
use crate::runner::forward::chunk::{Chunk, ChunkShape};
use crate::runner::forward::program::{Program, expert_counts};
use crate::runner::forward::window::WorkspaceSize;
use crate::runner::info::name_part;
use crate::runner::options::RunnerOptions;
use crate::runner::sequences::layout::{Layout, pages_for};
use crate::runner::weights::dense::DenseLayout;

/// The cuts leave each card room for a chunk of this many rows, and by default for a sequence of this many tokens.
const USEFUL_CHUNK: usize = 2048;
const USEFUL_CONTEXT: usize = 32_768;
/// Only the ratios of its rates matter, since a split is never of the CPU and a GPU.
const CPU: Card = Card { bytes: f64::MAX, bandwidth: 50e9, operations: 1e12, link: 25e9 };

/// How a model will be loaded onto its devices.
pub(crate) struct SplitPlan {
    /// The whole of it, with YaRN if the context calls for it.
    pub model: Model,
    pub parts: Vec<PartPlan>,
    /// The fewest rows of a chunk that keep the cards busy while their links bring its experts.
    pub link_rows: usize,
    /// The GPUs that would be faster together, if only one was taken because none was named.
    pub faster_gpus: Vec<usize>,
}

pub(crate) struct PartPlan {
    pub device: Device,
    pub options: RunnerOptions,
    pub plan: Plan,
}

impl SplitPlan {
    /// `devices` are those that were opened for the options.
    pub fn new(model: &Model, mut devices: Vec<Device>, options: &RunnerOptions) -> Result<Self> {
        require(model.is_first_part() && model.is_last_part(), "a part of a model cannot run alone")?;
        let (model, context) = with_context(model, options.max_context)?;
        let is_named = matches!(options.device, DeviceChoice::Split(_));
        check_lists(&model, if is_named { devices.len() } else { 0 }, options)?;
        let mut caps = caps(&devices, options)?;
        let (mut counts, mut link_rows, mut faster_gpus) = (vec![model.layers.len()], 0, Vec::new());
        if devices.len() > 1 {
            let layers = measure_layers(&model, &devices[0], options, context)?;
            let card = |(device, &cap)| measure_card(&model, device, cap, options, context);
            let mut cards = devices.iter().zip(&caps).map(card).collect::<Result<Vec<_>>>()?;
            if !is_named {
                let mut chosen = layers.choose(&cards);
                if options.device != DeviceChoice::All {
                    let gpus = chosen.iter().map(|&index| devices[index].gpu().map_or(index, |gpu| gpu.ordinal));
                    faster_gpus = gpus.filter(|_| chosen.len() > 1).collect();
                    chosen = vec![0];
                }
                (devices, cards, caps) = chosen.iter().map(|&at| (devices[at].clone(), cards[at], caps[at])).collect();
            }
            counts = if options.layers_each.is_empty() { layers.cut(&cards) } else { options.layers_each.clone() };
            link_rows = layers.link_rows(&cards, &counts);
        }
        let models: Vec<_> = runs(&counts).map(|run| model.part(run)).collect();
        let mut parts = Vec::new();
        for ((device, part), vram) in devices.into_iter().zip(&models).zip(caps) {
            let options = RunnerOptions { vram, ..options_of_part(&models, part, options, context)? };
            parts.push(PartPlan::new(part, device, options)?);
        }
        let mut parts = share_ram(parts, options)?;
        // Each has planned for the longest context that it can hold.
        let context = parts.iter().map(|part| part.plan.budget.context).fold(context, usize::min);
        for PartPlan { plan: Plan { program, budget, .. }, .. } in &mut parts {
            program.all_experts = expert_counts(&model);
            (program.context, budget.context, budget.chunk) = (context, context, budget.chunk.min(context));
        }
        Ok(Self { model, parts, link_rows, faster_gpus })
    }
}

impl PartPlan {
    fn new(model: &Model, device: Device, options: RunnerOptions) -> Result<Self> {
        let plan = Plan::new(model, &device, &options).map_err(|error| error.on(name_part(model, &device)))?;
        Ok(Self { device, options, plan })
    }

    /// What to call it in an error, unless it is the only one.
    pub fn name(&self) -> Option<String> {
        name_part(&self.plan.program.model, &self.device)
    }

    /// The bytes of the weights that RAM should hold for it: none, its experts, or on the CPU all.
    fn weights_in_ram(&self) -> usize {
        let Plan { program, budget, .. } = &self.plan;
        let experts = program.experts.bytes().max(program.experts.layers.iter().map(|layer| layer.bytes()).sum());
        match (self.device.has_own_memory(), budget.arena_bytes) {
            (true, None) => 0,
            (true, Some(_)) => experts,
            (false, _) => experts + program.weights.bytes(),
        }
    }
}

/// `devices` counts those that a split names.
fn check_lists(model: &Model, devices: usize, options: &RunnerOptions) -> Result<()> {
    let (layers, counts) = (model.layers.len(), &options.layers_each);
    let sum = counts.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
    let misfit = [(options.vram_each.len(), "sizes of memory"), (counts.len(), "numbers of layers")]
        .into_iter()
        .find(|&(given, _)| given != 0 && given != devices);
    let reason = match misfit {
        Some((_, what)) if devices == 0 => {
            format!("a list of {what} needs a list of devices, with one for each device")
        }
        Some((given, what)) => format!("{devices} devices need {devices} {what}, one for each device, and not {given}"),
        None if devices > layers => format!("its {layers} layers are too few for {devices} devices"),
        None if !counts.is_empty() && (sum != layers || counts.contains(&0)) => {
            format!("each device needs a layer, and together they must have all {layers}")
        }
        None => return Ok(()),
    };
    Err(RunnerError::BadSplit(reason))
}

/// The most memory that each device may hold. A GPU that is named several times shares out what it has free.
fn caps(devices: &[Device], options: &RunnerOptions) -> Result<Vec<Option<usize>>> {
    let ordinal = |device: &Device| device.gpu().map(|gpu| gpu.ordinal);
    let cap = |(index, device): (usize, &Device)| {
        let given = options.vram_each.get(index).copied().into_iter().chain(options.vram).min();
        let namings = devices.iter().filter_map(ordinal).filter(|&other| Some(other) == ordinal(device)).count();
        let free = if namings > 1 { device.free_memory()? } else { None };
        Ok(given.or(free.map(|free| free / namings + CUDA_CONTEXT)))
    };
    devices.iter().enumerate().map(cap).collect()
}

fn measure_layers(model: &Model, device: &Device, options: &RunnerOptions, context: usize) -> Result<Layers> {
    let pages = pages_for(if options.max_context.is_some() { context } else { context.min(USEFUL_CONTEXT) });
    let measure = |index: usize| {
        let part = model.part(index..index + 1);
        let (weights, layout) =
            (DenseLayout::plan(&part, device, options.hyper, true), Layout::new(&part, context, options.cache)?);
        let page_bytes = layout.keys_values_bytes + layout.pooled_bytes;
        let mut load = Load {
            dense: weights.bytes() as f64,
            embedding: weights.ram_bytes() as f64,
            sequence: (layout.state_bytes + pages * page_bytes) as f64,
            further: ((pages_for(context) - pages) * page_bytes) as f64,
            ..Load::default()
        };
        for layer in part.all_layers() {
            if let Ffn::Moe(moe) = &layer.ffn {
                load.experts += (moe.count * moe.blob_layout().1) as f64;
                load.active += (moe.active * moe.blob_layout().1) as f64;
            }
        }
        Ok(load)
    };
    Ok(Layers::new(&(0..model.layers.len()).map(measure).collect::<Result<Vec<_>>>()?))
}

fn measure_card(
    model: &Model,
    device: &Device,
    cap: Option<usize>,
    options: &RunnerOptions,
    context: usize,
) -> Result<Card> {
    let Some(free) = device.free_memory()? else { return Ok(CPU) };
    let memory = GpuMemory::new(free, cap, device.gpu().is_some_and(|gpu| gpu.has_desktop));
    let last = Program::plan(model.part(model.layers.len() - 1..model.layers.len()), device, options, context)?;
    let chunk = ChunkShape { rows: last.workspace.most_rows.min(USEFUL_CHUNK), end: context, wants_logits: true };
    let working = WorkspaceSize::measure(&last, device).bytes() + Chunk::bytes(&last, device, chunk);
    let bytes = memory.available as f64 - (memory.overhead + working) as f64;
    let Some(gpu) = device.gpu().filter(|_| bytes > 0.0) else { return Ok(Card { bytes, ..CPU }) };
    // Links differ by factors of two. Rounding to that keeps noise from moving the cuts between two runs.
    let link = CPU.link * (device.link_rate()? / CPU.link).log2().round().exp2();
    Ok(Card { bytes, bandwidth: gpu.bandwidth, operations: gpu.tensor_flops(), link })
}

/// The options for one of `parts`, with its share of the memory for sequences.
fn options_of_part(parts: &[Model], part: &Model, options: &RunnerOptions, context: usize) -> Result<RunnerOptions> {
    let mut options = options.clone();
    if parts.len() > 1 {
        let bytes = |part: &Model| Ok(Layout::new(part, context, options.cache)?.sequence_bytes(context));
        let (own, all) = (bytes(part)?, parts.iter().map(bytes).sum::<Result<usize>>()?);
        options.sequence_memory = options.sequence_memory.map(|memory| share(memory, own, all));
        let layers = format!("{}-{}", part.layers_before, part.layers_before + part.layers.len() - 1);
        options.routing_trace = options.routing_trace.map(|path| path.with_added_extension(layers));
    }
    Ok(options)
}

/// Each part has been planned with all the RAM. If several keep weights there, they are planned again with their shares.
fn share_ram(parts: Vec<PartPlan>, options: &RunnerOptions) -> Result<Vec<PartPlan>> {
    let all: usize = parts.iter().map(PartPlan::weights_in_ram).sum();
    let replan = |part: PartPlan| {
        let (own, model) = (part.weights_in_ram(), &part.plan.program.model);
        if own == 0 || own == all {
            return Ok(part);
        }
        let whole = usable_ram(&part.plan.program, &part.device, options);
        // Each leaves the margin free, and the process needs it only once.
        let ram = whole.map(|ram| ram.min(RAM_MARGIN) + share(ram.saturating_sub(RAM_MARGIN), own, all));
        let pinned_memory = options.pinned_memory.map(|bytes| share(bytes, own, all));
        PartPlan::new(model, part.device, RunnerOptions { ram, pinned_memory, ..part.options }).map_err(|error| {
            // One part's share means nothing to the user.
            let is_short = |cause: &RunnerError| matches!(cause, RunnerError::TooLittleRam { .. });
            match (&error, whole) {
                (RunnerError::OnDevice { cause, .. }, Some(available)) if is_short(cause) => {
                    RunnerError::TooLittleRam { needed: all + RAM_MARGIN, available }
                }
                _ => error,
            }
        })
    };
    let mut parts = parts.into_iter().map(replan).collect::<Result<Vec<_>>>()?;
    // So only one of them may count what the process leaves of the margin.
    let spares = parts.iter_mut().filter_map(|part| part.plan.spare_ram.as_mut());
    spares.skip(1).for_each(|spare| *spare = spare.saturating_sub(RAM_MARGIN - PROCESS_RAM));
    Ok(parts)
}

fn share(bytes: usize, own: usize, all: usize) -> usize {
    (bytes as u128 * own as u128 / all as u128) as usize
}

#[cfg(test)]
mod tests {
    use strata_kernels::Format;
    use strata_model::Architecture;
    use strata_tests::{QWEN4EXP, fixture};
    use strata_twin::Shape;

    use super::*;

    #[test]
    fn a_split_is_refused_only_if_all_its_parts_lack_ram_together() {
        let (model, device) = (Model::open(fixture(QWEN4EXP)).unwrap(), "cpu,cpu,cpu".parse().unwrap());
        let plan = |ram| {
            let options = RunnerOptions { device, ram: Some(ram), ..Default::default() };
            SplitPlan::new(&model, (0..3).map(|_| Device::cpu(1).unwrap()).collect(), &options)
        };
        let least = RAM_MARGIN + plan(1 << 40).unwrap().parts.iter().map(PartPlan::weights_in_ram).sum::<usize>();
        assert!(plan(least + 64).is_ok());
        let Err(RunnerError::TooLittleRam { needed, available }) = plan(least - 64) else {
            panic!("it should not fit")
        };
        assert_eq!((needed, available), (least, least - 64));
    }

    #[test]
    fn further_devices_are_taken_only_if_asked_for_and_of_use() {
        // The fixtures' layers are too quick for a pipeline to make up for the crossing.
        let (file, architecture) = (tempfile::NamedTempFile::new().unwrap().into_temp_path(), Architecture::Llama);
        let shape = Shape { architecture, layers: 2, vocabulary: 1024, heads: (10, 2), ..Shape::FLASH_NEXT };
        shape.write_random(&file, |_, _| Format::Q8_0).unwrap();
        let (model, ample, useless) = (Model::open(&file).unwrap(), 2 << 30, 1 << 20);
        let choose = |device, memory: &[usize]| {
            let options = RunnerOptions { device, max_context: Some(256), max_chunk: Some(128), ..Default::default() };
            let devices = memory.iter().map(|&bytes| Device::limited_cpu(1, bytes).unwrap()).collect();
            SplitPlan::new(&model, devices, &options).map(|plan| (plan.parts.len(), plan.faster_gpus))
        };
        assert_eq!(choose(DeviceChoice::All, &[ample, useless, ample]).unwrap(), (2, vec![]));
        assert_eq!(choose(DeviceChoice::Auto, &[ample, useless, ample]).unwrap(), (1, vec![0, 2]));
        for device in [DeviceChoice::All, DeviceChoice::Auto] {
            assert_eq!(choose(device, &[ample, useless]).unwrap(), (1, vec![]));
            assert!(matches!(choose(device, &[useless; 2]), Err(RunnerError::TooLittleMemory { .. })));
        }
    }
}
