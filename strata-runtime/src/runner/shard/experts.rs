//! A shard's routed experts, and the memory that a window borrows beside them.
//!
//! Every window, of a prompt or generated, lies between [`Experts::begin_window`] and [`Experts::end_window`].

use std::sync::Arc;

use rayon::ThreadPool;
use strata_kernels::{Buffer, Device, ops};

use crate::runner::error::Result;
use crate::runner::expert_cache::ExpertCache;
use crate::runner::expert_cache::chunk::Supply;
use crate::runner::expert_cache::trace::TraceError;
use crate::runner::forward::program::{ExpertSource, PLANNED, Program};
use crate::runner::memory::arena::Arena;
use crate::runner::memory::pool::Pool;
use crate::runner::options::RunnerOptions;
use crate::runner::plan::Plan;
use crate::runner::weights::blueprint::Advance;

/// The device memory for experts and chunks, before it is filled. It is taken first, while it is known to be free.
pub(super) enum ExpertMemory {
    Resident { blobs: Buffer, chunk: Buffer },
    Arena(Arena),
}

pub(crate) enum Experts {
    /// All are where the device can use them, if the model has any.
    Resident {
        device: Device,
        _layers: Vec<Buffer>,
        /// The address of each.
        table: Buffer,
        chunk: Buffer,
    },
    Cached(Box<ExpertCache>),
}

/// What a window holds until it ends.
pub(crate) struct OpenWindow {
    /// The bytes that it asked for.
    pub memory: Buffer,
    /// Present if it is a chunk and the experts are cached.
    supply: Option<Supply>,
}

impl OpenWindow {
    /// Whether its `Experts` operations must go through [`Experts::supply`].
    pub fn needs_supply(&self) -> bool {
        self.supply.is_some()
    }
}

impl ExpertMemory {
    /// If the plan has an arena, `sequences` is confined to it.
    pub fn allocate(Plan { program, budget, .. }: &Plan, device: &Device, sequences: &Pool) -> Result<Self> {
        Ok(match budget.arena_bytes {
            Some(bytes) => Self::Arena(Arena::new(device, bytes, sequences)?),
            None => Self::Resident {
                blobs: device.allocate(program.experts.blueprint.bytes())?,
                chunk: device.allocate(budget.chunk_bytes)?,
            },
        })
    }

    pub fn load(
        self,
        program: &Program,
        (device, threads): (&Device, &Arc<ThreadPool>),
        options: &RunnerOptions,
        progress: Advance,
    ) -> Result<Experts> {
        let layout = &program.experts;
        match self {
            Self::Arena(arena) => {
                Ok(Experts::Cached(Box::new(ExpertCache::load(program, arena, (device, threads), options, progress)?)))
            }
            Self::Resident { .. } if options.routing_trace.is_some() => Err(TraceError::NotCached.into()),
            Self::Resident { blobs, chunk } => {
                layout.check_mapped(threads, progress)?;
                layout.blueprint.load(device, &blobs, threads, progress)?;
                let layers: Vec<_> = layout.layers.iter().map(|layer| layer.blobs(device, &blobs)).collect();
                let addresses = layout.layers.iter().zip(&layers).flat_map(|(layer, blobs)| {
                    (0..layer.count).map(|expert| blobs.range::<u8>(expert * layer.blob_bytes, layer.blob_bytes))
                });
                let table = device.upload(&addresses.map(<*mut u8>::expose_provenance).collect::<Vec<_>>())?;
                Ok(Experts::Resident { device: device.clone(), _layers: layers, table, chunk })
            }
        }
    }
}

impl Experts {
    pub fn cache(&self) -> Option<&ExpertCache> {
        if let Self::Cached(cache) = self { Some(cache) } else { None }
    }

    pub fn cache_mut(&mut self) -> Option<&mut ExpertCache> {
        if let Self::Cached(cache) = self { Some(cache) } else { None }
    }

    /// How an open window finds its experts. Without one, how every generated window does.
    pub fn source(&self, window: Option<&OpenWindow>) -> ExpertSource {
        match self {
            Self::Resident { table, .. } => ExpertSource::Table(table.pointer()),
            // Each layer's table is made when its turn comes.
            Self::Cached(_) if window.is_some_and(OpenWindow::needs_supply) => ExpertSource::Table(PLANNED.cast()),
            Self::Cached(cache) => ExpertSource::Cache(cache.places()),
        }
    }

    /// Opens a window of so many prompt rows that needs `bytes` of its own. `None` if it must be shorter.
    ///
    /// A generated window has no prompt rows, and needs only the workspace.
    pub fn begin_window(&mut self, prompt_rows: usize, bytes: usize) -> Result<Option<OpenWindow>> {
        Ok(match self {
            Self::Resident { device, chunk, .. } => {
                if bytes > chunk.bytes() {
                    // It was measured on the largest chunk, and a smaller one may split its sums more ways.
                    *chunk = device.allocate(bytes)?;
                }
                Some(OpenWindow { memory: chunk.slice(..bytes), supply: None })
            }
            Self::Cached(cache) if prompt_rows == 0 => Some(OpenWindow { memory: cache.begin_window()?, supply: None }),
            Self::Cached(cache) => {
                let supply = cache.begin_chunk(prompt_rows, bytes)?;
                supply.map(|supply| OpenWindow { memory: supply.memory.clone(), supply: Some(supply) })
            }
        })
    }

    /// Call it once a chunk's router has been queued. It gives the operation to queue next, and may wait for the device.
    pub fn supply(&mut self, window: &mut OpenWindow, op: ops::Experts) -> Result<ops::Experts> {
        match (self, &mut window.supply) {
            (Self::Cached(cache), Some(supply)) => cache.supply(supply, op),
            _ => Ok(op),
        }
    }

    /// Call it once that operation has been queued. Generated windows may then run before the chunk's next layer.
    pub fn end_layer(&mut self, window: &mut OpenWindow) -> Result<()> {
        match (self, &mut window.supply) {
            (Self::Cached(cache), Some(supply)) => cache.end_layer(supply),
            _ => Ok(()),
        }
    }

    /// Call it as soon as the window has been queued, since a cache tends itself while a generated one runs. An error
    /// means that its results are wrong.
    pub fn end_window(&mut self, window: OpenWindow) -> Result<()> {
        match (self, window.supply) {
            (Self::Cached(cache), Some(supply)) => cache.end_chunk(supply),
            (Self::Cached(cache), None) => cache.end_window(),
            _ => Ok(()),
        }
    }

    /// The length of the next chunk, of the rows that are `left`.
    pub fn chunk_rows(&self, left: usize, most: usize) -> usize {
        self.cache().map_or(most, |cache| cache.chunk_rows(left, most))
    }

    /// Device memory that is free until the next window or the next growth of a sequence, if there is so much.
    pub fn borrow(&mut self, bytes: usize) -> Result<Option<Buffer>> {
        match self {
            Self::Resident { chunk, .. } => Ok((bytes <= chunk.bytes()).then(|| chunk.slice(..bytes))),
            Self::Cached(cache) => Ok(cache.lend(bytes)?.map(|loan| loan.memory.clone())),
        }
    }
}
