//! A cache of experts on a GPU that cannot hold them all. RAM keeps every expert, so eviction copies nothing.
//!
//! The GPU memory that is left after the dense weights forms one *arena*:
//!
//! ```text
//! | rank 0 | rank 1 | ...  →      | a prompt chunk's loan |      ←  sequences |
//! ```
//!
//! A *rank* is one slot for each layer. Sequences grow down from the top, a chunk borrows below them, and the cache
//! has the whole ranks that remain. Which expert is in which slot is decided on the device, by [`Place`].

mod admit;
mod backing;
mod link;
mod prefetch;
mod profile;
mod rates;
mod sizes;
mod supply;

use std::mem::offset_of;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use rayon::ThreadPool;
use strata_kernels::host_experts::{Awake, HostExperts};
use strata_kernels::ops::{self, ExpertUse, MAX_HOST_ROWS, Place, TierCounts, TierPlan, Tiers};
use strata_kernels::{Buffer, Device};

use self::backing::BackingStore;
use self::link::{Link, Transfer};
pub(super) use self::prefetch::Prefetch;
pub(super) use self::sizes::CacheSizes;
pub(super) use self::supply::{ChunkMemory, Supply};
use crate::runner::error::{Result, RunnerError};
use crate::runner::memory::staging::{Staging, put};
use crate::runner::options::{CacheInfo, Misses, RunnerOptions};
use crate::runner::weights::experts::{Experts, LayerExperts};

pub(super) struct ExpertCache {
    /// Dropped first, since it reads the blobs.
    crew: HostExperts,
    backing: BackingStore,
    device: Device,
    link: Arc<Link>,
    sizes: CacheSizes,
    layers: Vec<Layer>,
    main_layers: usize,
    pub arena: Buffer,
    plan: Buffer,
    collected: Buffer,
    /// Rank after rank.
    owners: Buffer,
    uses: Buffer,
    /// Where each expert is during a streamed chunk.
    prefetch_table: Buffer,
    table_staging: Staging,
    count_staging: Staging,
    slot_count: usize,
    windows: usize,
    /// Where to save the owners in the end.
    profile: Option<PathBuf>,
    /// As of the last window.
    pub counts: TierCounts,
    /// The host's copy of `owners`, until a window changes them.
    known_owners: Option<Vec<u32>>,
}

struct Layer {
    experts: LayerExperts,
    /// From the start of a rank.
    slot_offset: usize,
    /// Nanoseconds an expert, or zero if it cannot go that way.
    fetch_time: u32,
    host_time: u32,
}

impl ExpertCache {
    /// Puts the experts in RAM, makes an empty cache of them, and measures the ways to serve a miss.
    pub fn load(
        experts: &mut Experts,
        main_layers: usize,
        arena_bytes: usize,
        (device, threads): (&Device, &Arc<ThreadPool>),
        options: &RunnerOptions,
        progress: &(dyn Fn(usize) + Sync),
    ) -> Result<Self> {
        let sizes = CacheSizes::new(&experts.layers, main_layers, options);
        let backing = BackingStore::load(experts, device, threads, options, progress)?;
        let host_layers = (0..experts.layers.len()).map(|index| backing.layer(index));
        // One core is left to the thread that waits for the GPU.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // SAFETY: the cache drops its crew before its backing.
        let crew =
            unsafe { HostExperts::start(device, host_layers.collect(), threads.current_num_threads().min(cores - 1)) }?;
        let layers = experts.layers.iter().scan(0, |offset, experts| {
            let slot_offset = std::mem::replace(offset, *offset + experts.blob_bytes);
            Some(Layer { experts: experts.clone(), slot_offset, fetch_time: 0, host_time: 0 })
        });
        let (layer_count, count) =
            (experts.layers.len(), experts.layers.iter().map(|layer| layer.count).sum::<usize>());
        let mut cache = Self {
            link: Arc::new(Link::new(device, threads, backing.unpinned_bytes() == 0)?),
            crew,
            backing,
            device: device.clone(),
            layers: layers.collect(),
            main_layers,
            arena: device.allocate(arena_bytes)?,
            plan: device.allocate(size_of::<TierPlan>())?,
            collected: device.allocate(sizes.collected_bytes)?,
            owners: device.allocate(sizes.most_slots * layer_count * size_of::<u32>())?,
            uses: device.allocate((count + layer_count) * size_of::<ExpertUse>())?,
            prefetch_table: device.allocate(count * size_of::<usize>())?,
            table_staging: Staging::new(device, count * size_of::<usize>())?,
            count_staging: Staging::new(device, size_of::<u32>())?,
            slot_count: 0,
            windows: 0,
            profile: None,
            counts: TierCounts::default(),
            known_owners: None,
            sizes,
        };
        cache.measure_rates()?;
        for layer in &mut cache.layers {
            match options.misses {
                Misses::Fetch if layer.fetch_time > 0 => layer.host_time = 0,
                Misses::Host if layer.host_time > 0 => layer.fetch_time = 0,
                _ if layer.fetch_time > 0 || layer.host_time > 0 => {}
                _ => return Err(RunnerError::Unsupported("its experts are floats, and RAM cannot be pinned".into())),
            }
        }
        if let Some(path) = &options.expert_profile {
            cache.profile = Some(path.clone());
            cache.load_profile(path)?;
        }
        Ok(cache)
    }

    pub fn info(&self) -> CacheInfo {
        let (first, slots) =
            (&self.layers[0], (self.arena.bytes() / self.sizes.slot_stride).min(self.sizes.most_slots));
        let rate = |time: u32| if time == 0 { 0.0 } else { 1e9 * first.experts.blob_bytes as f64 / f64::from(time) };
        CacheInfo {
            bytes: slots * self.sizes.slot_stride,
            slots,
            experts: first.experts.count,
            fetch_rate: rate(first.fetch_time),
            host_rate: rate(first.host_time),
            unpinned_bytes: self.backing.unpinned_bytes(),
        }
    }

    /// See [`Experts::supply`].
    pub fn supply(&self, index: usize, op: &mut ops::Experts, supply: Supply) -> Option<Place> {
        let Supply::OnDemand { overflow, overflow_bytes } = supply else {
            op.blobs = self.prefetch_table.pointer::<*const u8>().wrapping_add(self.layers[index].experts.first);
            return None;
        };
        let mut place = self.place(index);
        if op.rows > MAX_HOST_ROWS || place.host_time == 0 {
            (place.host_time, place.tiers) = (0, Tiers { plan: place.tiers.plan, ..Tiers::default() });
        }
        place.tiers.defers_fetches = (op.kind == ops::RowKind::Generated && op.rows <= ops::ROW_TILE).into();
        (op.blobs, op.tiers) = (self.plan.range(offset_of!(TierPlan, blobs), 0), place.tiers);
        let overflow_count = (overflow_bytes / place.blob_bytes as usize) as u32;
        Some(Place { rows: op.rows, input: op.input, logits: op.logits, overflow, overflow_count, ..place })
    }

    /// A layer's operation, without rows.
    fn place(&self, index: usize) -> Place {
        let Layer { experts, slot_offset, fetch_time, host_time } = &self.layers[index];
        Place {
            count: experts.count as u32,
            active: experts.active as u32,
            width: experts.shape.width as u32,
            layer: index as u32,
            host_blobs: self.backing.blobs(index),
            blob_bytes: experts.blob_bytes as u32,
            slots: self.arena.pointer::<u8>().wrapping_add(*slot_offset),
            slot_stride: self.sizes.slot_stride,
            owners: self.owners.pointer::<u32>().wrapping_add(index),
            owner_stride: self.layers.len() as u32,
            uses: self.uses.pointer::<ExpertUse>().wrapping_add(experts.first + index),
            fetch_time: *fetch_time,
            host_time: *host_time,
            tiers: Tiers { plan: self.plan.pointer(), collected: self.collected.pointer(), ..self.crew.tiers() },
            ..Place::default()
        }
    }

    /// Where in the arena a layer has its slot of one of the cache's slot_count.
    fn slot(&self, index: usize, rank: usize) -> usize {
        assert!(rank < self.slot_count);
        rank * self.sizes.slot_stride + self.layers[index].slot_offset
    }

    /// The copy of some of a layer's experts to a place in the arena.
    fn transfer(&self, index: usize, place: usize, experts: Range<usize>) -> Transfer {
        let LayerExperts { count, blob_bytes, .. } = self.layers[index].experts;
        assert!(experts.end <= count);
        let (source, bytes) =
            (self.backing.blobs(index).wrapping_add(experts.start * blob_bytes), experts.len() * blob_bytes);
        Transfer { target: self.arena.range(place, bytes), source, bytes, is_pinned: self.backing.is_pinned(index) }
    }

    /// Copies experts to slots between windows, and records who owns each slot then.
    fn fill_slots(&mut self, transfers: &[Transfer], owners: &[u32]) -> Result<()> {
        self.device.synchronize()?;
        // SAFETY: no window is running, and none is queued before the copies have ended.
        unsafe { self.link.send(transfers) }?;
        self.link.queue.synchronize()?;
        Ok(self.owners.write(0, owners)?)
    }

    /// Gives the cache all of the arena but `bytes` at its top, and forgets what it had there.
    pub fn leave_free(&mut self, bytes: usize) -> Result<()> {
        let slot_count = ((self.arena.bytes() - bytes) / self.sizes.slot_stride).min(self.sizes.most_slots);
        if slot_count < self.slot_count {
            let kept = slot_count * self.layers.len();
            let lost = self.owners.bytes() - kept * size_of::<u32>();
            // SAFETY: the range is checked, and only this queue uses it.
            unsafe { self.device.clear(self.owners.range(kept * size_of::<u32>(), lost), lost) }?;
            self.known_owners.iter_mut().for_each(|owners| owners[kept..].fill(0));
        }
        if std::mem::replace(&mut self.slot_count, slot_count) != slot_count {
            put(self.count_staging.open()?, &[slot_count as u32]);
            let count = self.plan.range(offset_of!(TierPlan, slot_count), size_of::<u32>());
            // SAFETY: as above.
            unsafe { self.count_staging.send(count, size_of::<u32>()) }?;
        }
        Ok(())
    }

    /// Call it before queueing a window that is supplied on demand, and keep the result until that has ended.
    pub fn begin_window(&mut self) -> Result<Option<Awake>> {
        if self.crew.check().is_err() {
            // Waits for the device, too.
            self.plan.write(offset_of!(TierPlan, gave_up), &[0_u32])?;
            // SAFETY: no work is running.
            unsafe { self.crew.restart() }?;
        }
        self.known_owners = None;
        Ok(self.layers.iter().any(|layer| layer.host_time > 0).then(|| self.crew.wake()))
    }

    /// Waits for a window that was supplied on demand. An error means that its results are wrong.
    pub fn end_window(&mut self) -> Result<()> {
        let counts: Vec<u64> = self.plan.read(offset_of!(TierPlan, counts), 3)?;
        self.counts = TierCounts { cached: counts[0], fetched: counts[1], on_host: counts[2] };
        self.crew.check().map_err(|failure| RunnerError::Interrupted(failure.to_string()))?;
        self.admit_unpinned()
    }
}

#[cfg(test)]
mod tests;
