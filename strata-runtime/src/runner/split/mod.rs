//! A model's shards, one for each device, and the way from each to the next.
//!
//! A shard has a run of layers, and only the residual passes between two of them. One device is a split of one shard,
//! which has no crossing.

pub(super) mod crossing;
pub(super) mod halving;
pub(super) mod sizes;

use std::sync::Arc;

use rayon::ThreadPool;
use strata_kernels::host_experts::HostExperts;

use self::crossing::Crossing;
use self::halving::Halving;
use self::sizes::ChunkSizes;
use super::error::{Result, RunnerError};
use super::forward::workspace::{MAX_ROWS, residual_bytes};
use super::info::name_part;
use super::plan::split::{PartPlan, SplitPlan};
use super::sequences::memory::SequenceMemory;
use super::sequences::parking::Parking;
use super::sequences::store::SequenceStore;
use super::shard::{Shard, ShardMemory};
use super::stopwatch::Stopwatch;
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
        let mut stopwatch = Stopwatch::start();
        let allocate = |PartPlan { device, plan, .. }: &PartPlan| {
            let sequences = SequenceMemory::new(device, &plan.program.layout, context, plan.budget.pool_bytes)?;
            Ok((ShardMemory::allocate(plan, (device, threads), &sequences.pool, progress)?, sequences))
        };
        let allocate = |part: &PartPlan| allocate(part).map_err(|error: RunnerError| error.on(part.name()));
        let (memories, sequences): (Vec<_>, Vec<_>) = plan.parts.iter().map(allocate).collect::<Result<_>>()?;
        let boundary = |part: &PartPlan| Boundary::new(part, sizes.batch, residual_bytes(&plan.model));
        let boundaries = plan.parts[..plan.parts.len() - 1].iter().map(boundary).collect::<Result<_>>()?;
        let lane = Parking::lane(plan.parts.iter().map(|part| &part.device));
        stopwatch.lap("allocating");

        let load = |(part, memory): (PartPlan, ShardMemory)| {
            let (name, PartPlan { device, options, plan }) = (part.name(), part);
            Shard::load(plan.program, memory, (device, threads.clone()), &options, progress)
                .map_err(|error| error.on(name))
        };
        let mut shards: Vec<_> = plan.parts.into_iter().zip(memories).map(load).collect::<Result<_>>()?;
        let caches = shards.iter_mut().filter_map(|shard| shard.experts.cache_mut());
        HostExperts::share_threads(&mut caches.map(|cache| &mut cache.host).collect::<Vec<_>>())?;
        let store = SequenceStore::new(sequences, context, lane);
        Ok((Self { shards, boundaries, halving: Halving::default(), sizes }, store))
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

    /// Names the device behind a fault, which CUDA reports again at every later call. Parts on one GPU can all report
    /// it, and are then all named.
    pub fn blame(&self, error: RunnerError) -> RunnerError {
        if !matches!(error, RunnerError::Device(_)) {
            return error;
        }
        let fault =
            |shard: &Shard| Some((name_part(&shard.program.model, &shard.device)?, shard.device.synchronize().err()?));
        let (names, faults): (Vec<_>, Vec<_>) = self.shards.iter().filter_map(fault).unzip();
        faults.into_iter().next().map_or(error, |fault| RunnerError::from(fault).on(Some(names.join(", or "))))
    }
}

impl Boundary {
    fn new(PartPlan { device, options, .. }: &PartPlan, batch_rows: usize, row_bytes: usize) -> Result<Self> {
        let windows = Crossing::new(device.allocate_host(MAX_ROWS * row_bytes)?);
        // A long micro-batch's rows take hundreds of megabytes, so they may have only half of what can be pinned.
        // Copies through other RAM are only slower.
        let bytes = batch_rows * row_bytes;
        let may_pin = options.pinned_memory.is_none_or(|limit| 2 * bytes <= limit);
        let pin = || device.allocate_host(bytes).and_then(|_other_half| device.allocate_host(bytes)).ok();
        let pinned = may_pin.then(pin).flatten();
        let chunks = Crossing::new(pinned.map_or_else(|| device.allocate_ram(bytes), Ok)?);
        Ok(Self { windows, chunks })
    }
}
