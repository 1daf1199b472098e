//! A model's shards, one for each device, and the way from each to the next.
//!
//! A shard has a run of layers, and only the residual passes between two of them. One device is a split of one shard,
//! which has no crossing.

pub(super) mod crossing;
pub(super) mod halving;
pub(super) mod sizes;

use std::sync::Arc;

use rayon::ThreadPool;

use self::crossing::Crossing;
use self::halving::Halving;
use self::sizes::ChunkSizes;
use super::error::{Result, RunnerError};
use super::forward::workspace::{MAX_ROWS, residual_bytes};
use super::info::name_part;
use super::plan::split::{PartPlan, SplitPlan};
use super::sequences::memory::SequenceMemory;
use super::sequences::store::SequenceStore;
use super::shard::Shard;
use super::weights::blueprint::Advance;

pub(super) struct Split {
    pub shards: Vec<Shard>,
    /// The one at each index leads from the shard at that index to the next.
    pub boundaries: Vec<Boundary>,
    pub halving: Halving,
    pub sizes: ChunkSizes,
}

/// Generated windows may run while a chunk waits between two shards, so each has its own crossing.
pub(super) struct Boundary {
    pub windows: Crossing,
    pub chunks: Crossing,
}

impl Split {
    /// Carries out a plan.
    pub fn load(plan: SplitPlan, threads: &Arc<ThreadPool>, progress: Advance) -> Result<(Self, SequenceStore)> {
        let (sizes, context) = (ChunkSizes::new(&plan), plan.parts[0].plan.program.context);
        // These are pinned before the experts, which may take all that a system allows.
        let boundary = |part: &PartPlan| Boundary::new(part, sizes.batch, residual_bytes(&plan.model));
        let boundaries = plan.parts[..plan.parts.len() - 1].iter().map(boundary).collect::<Result<_>>()?;
        let (mut shards, mut memories) = (Vec::new(), Vec::new());
        for PartPlan { device, options, plan } in plan.parts {
            let name = name_part(&plan.program.model, &device);
            let load = || {
                let memory = SequenceMemory::new(&device, &plan.program.layout, context, plan.budget.pool_bytes)?;
                shards.push(Shard::load(plan, (device, threads.clone()), &memory.pool, &options, progress)?);
                memories.push(memory);
                Result::<()>::Ok(())
            };
            load().map_err(|error| error.on(name))?;
        }
        Ok((Self { shards, boundaries, halving: Halving::default(), sizes }, SequenceStore::new(memories, context)))
    }

    /// The shard that has the head and any draft layer.
    pub fn last(&self) -> &Shard {
        &self.shards[self.boundaries.len()]
    }

    /// The shard that runs the vision tower: the first of those with the fastest tensor cores.
    pub fn strongest(&mut self) -> &mut Shard {
        let rate = |shard: &&mut Shard| shard.device.gpu().map_or(0, |gpu| gpu.tensor_flops() as u64);
        self.shards.iter_mut().rev().max_by_key(rate).expect("a split has a shard")
    }

    /// Names the device behind a fault. CUDA reports a fault again at every later call, but only in its own context.
    pub fn blame(&self, error: RunnerError) -> RunnerError {
        let fault = |shard: &Shard| {
            let name = name_part(&shard.program.model, &shard.device)?;
            Some(RunnerError::from(shard.device.synchronize().err()?).on(Some(name)))
        };
        if matches!(error, RunnerError::Device(_)) {
            self.shards.iter().find_map(fault).unwrap_or(error)
        } else {
            error
        }
    }
}

impl Boundary {
    fn new(PartPlan { device, options, .. }: &PartPlan, batch_rows: usize, row_bytes: usize) -> Result<Self> {
        let windows = Crossing::new(device.allocate_host(MAX_ROWS * row_bytes)?);
        // A long micro-batch's rows take hundreds of megabytes. Copies through other RAM are only slower.
        let bytes = batch_rows * row_bytes;
        let may_pin = options.pinned_memory.is_none_or(|limit| 2 * bytes <= limit);
        let pinned = may_pin.then(|| device.allocate_host(bytes).ok()).flatten();
        let chunks = Crossing::new(pinned.map_or_else(|| device.allocate_ram(bytes), Ok)?);
        Ok(Self { windows, chunks })
    }
}
