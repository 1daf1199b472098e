//! A cache of experts on a GPU that cannot hold them all. RAM keeps every expert, so eviction copies nothing.
//!
//! A window gets the experts that the cache lacks in one of two ways, its [`Supply`]. Which expert is in which slot is
//! decided on the device, by [`Place`], unless RAM is not pinned.

mod admit;
mod backing;
mod link;
pub(super) mod prefetch;
mod profile;
mod rates;
pub(super) mod sizes;
mod slots;

use std::path::PathBuf;
use std::sync::Arc;

use rayon::ThreadPool;
use strata_kernels::host_experts::{Awake, HostExperts};
use strata_kernels::ops::{MAX_HOST_ROWS, Place, TierCounts, Tiers};
use strata_kernels::{Buffer, Device};

use self::backing::{BackedLayer, BackingStore, PinLimit};
use self::link::Link;
use self::prefetch::Prefetch;
use self::rates::MissTimes;
use self::sizes::CacheSizes;
use self::slots::Slots;
use super::error::{Result, RunnerError};
use super::forward::program::{ExpertSource, Program};
use super::info::CacheInfo;
use super::memory::arena::Arena;
use super::memory::staging::Staging;
use super::options::RunnerOptions;
use super::weights::blueprint::Advance;

/// With nothing pinned, the CPU computes the misses of this many rows in about the time that it takes to copy all.
const UNPINNED_HOST_ROWS: usize = 128;

pub(super) struct ExpertCache {
    /// Dropped first, since it reads the backing store.
    pub host: HostExperts,
    backing: BackingStore,
    device: Device,
    link: Arc<Link>,
    sizes: CacheSizes,
    slots: Slots,
    /// For each layer.
    times: Vec<MissTimes>,
    /// The layers that a chunk runs the experts of, which leaves out the draft layer.
    main_layers: usize,
    /// Room for the outputs that the host computes for one layer.
    collected: Buffer,
    /// Where each expert is during a chunk that prefetches.
    table: Buffer,
    table_staging: Staging,
    windows: usize,
    /// Where to save the expert profile in the end.
    profile: Option<PathBuf>,
    /// As of the last window.
    pub counts: TierCounts,
}

/// How the experts that the cache lacks reach one window.
pub(super) enum Supply {
    /// They are fetched or given to the host once each layer has routed. Any that no slot can take go to `overflow`.
    OnDemand { overflow: Buffer, _awake: Option<Awake> },
    /// All of them are copied ahead of each layer.
    Prefetched(Prefetch),
}

impl ExpertCache {
    /// Puts the experts in RAM, makes a cache of them in an unused arena, and measures the ways to serve a miss.
    pub fn load(
        program: &Program,
        arena: &mut Arena,
        (device, threads): (&Device, &Arc<ThreadPool>),
        options: &RunnerOptions,
        progress: Advance,
    ) -> Result<Self> {
        let (layout, main_layers) = (&program.experts, program.model.layers.len());
        let (sizes, whole) = (CacheSizes::new(&layout.layers, main_layers, options), arena.divide(0));
        let backing = BackingStore::new(layout, device)?;
        let host_layers = backing.layers.iter().map(BackedLayer::for_host).collect();
        // One core is left to the thread that waits for the GPU.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // All else that must be pinned is allocated first, since the experts may take all that a system allows.
        let mut cache = Self {
            // SAFETY: the threads are asked for nothing until the blobs are loaded, and are dropped before those.
            host: unsafe { HostExperts::start(device, host_layers, threads.current_num_threads().min(cores - 1)) }?,
            link: Arc::new(Link::new(device, threads)?),
            slots: Slots::new(device, layout, sizes, &whole.cache)?,
            collected: device.allocate(sizes.collected_bytes)?,
            table: device.allocate(layout.count() * size_of::<usize>())?,
            table_staging: Staging::new(device, layout.count() * size_of::<usize>())?,
            backing,
            device: device.clone(),
            sizes,
            times: Vec::new(),
            main_layers,
            windows: 0,
            profile: None,
            counts: TierCounts::default(),
        };
        let limit = PinLimit {
            bytes: options.pinned_memory.unwrap_or(usize::MAX).saturating_sub(device.pinned_bytes()),
            page_bytes: program.layout.offloaded_pages(program.context) * program.layout.keys_values_bytes,
        };
        cache.backing.load(layout, (device, threads), limit, progress)?;
        // SAFETY: there has been no window yet.
        let times = unsafe { rates::measure(device, &cache.slots, &cache.backing, &mut cache.host, &whole.cache) }?;
        cache.times = times.into_iter().map(|times| times.restricted(options.misses)).collect::<Result<_>>()?;
        cache.slots.resize(&whole)?;

        let Some(path) = &options.expert_profile else { return Ok(cache) };
        let counts: Vec<_> = layout.layers.iter().map(|layer| layer.count).collect();
        match profile::load(path, &counts, cache.slots.count) {
            Some(admissions) => {
                cache.slots.fill(&admissions, &cache.backing, &cache.link)?;
                cache.profile = Some(path.clone());
            }
            None => {
                tracing::warn!(
                    "ignoring {}, which is damaged or no expert profile of this model: delete it",
                    path.display()
                );
            }
        }
        Ok(cache)
    }

    /// The cache as it is now, which is at its largest just after loading.
    pub fn info(&self) -> CacheInfo {
        let (experts, times) = (&self.backing.layers[0].experts, self.times[0]);
        let rate = |time: u32| if time == 0 { 0.0 } else { 1e9 * experts.blob_bytes as f64 / f64::from(time) };
        CacheInfo {
            bytes: self.slots.count * self.sizes.slot_stride,
            slots: self.slots.count,
            experts: experts.count,
            fetch_rate: rate(times.fetch),
            host_rate: rate(times.host),
            unpinned_bytes: self.backing.unpinned_bytes(),
        }
    }

    /// How a window with this supply finds its experts. Without one, how every generated window does.
    pub fn source(&self, supply: Option<&Supply>) -> ExpertSource {
        let (overflow, overflow_bytes) = match supply {
            Some(Supply::Prefetched(_)) => return ExpertSource::Table(self.table.pointer()),
            Some(Supply::OnDemand { overflow, .. }) => (overflow.pointer(), overflow.bytes()),
            None => (std::ptr::null_mut(), 0),
        };
        // The CPU device has nobody to ask, and computes the host's share itself.
        let host = if self.device.gpu().is_some() { self.host.tiers() } else { Tiers::default() };
        let place = |(index, (layer, times)): (usize, (&BackedLayer, &MissTimes))| {
            let place = self.slots.place(index, layer);
            Place {
                overflow,
                overflow_count: (overflow_bytes / layer.experts.blob_bytes) as u32,
                fetch_time: times.fetch,
                host_time: times.host,
                tiers: Tiers { plan: place.tiers.plan, collected: self.collected.pointer(), ..host },
                ..place
            }
        };
        ExpertSource::Cache(self.backing.layers.iter().zip(&self.times).enumerate().map(place).collect())
    }

    /// Gives up `bytes` of the arena, if it has so many to spare, until the next window.
    pub fn borrow(&mut self, arena: &mut Arena, bytes: usize) -> Result<Option<Buffer>> {
        if bytes > arena.spare_bytes() {
            return Ok(None);
        }
        let division = arena.divide(bytes);
        self.slots.resize(&division)?;
        Ok(Some(division.borrowed))
    }

    /// Chooses the supply of a window with so many prompt rows, and lends it `bytes`. `None` if it must be shorter.
    pub fn begin_window(&mut self, arena: &mut Arena, rows: usize, bytes: usize) -> Result<Option<(Buffer, Supply)>> {
        let Some(spare) = arena.spare_bytes().checked_sub(bytes) else { return Ok(None) };
        let prefetches = self.should_prefetch(rows);
        let (least, most) =
            if prefetches { self.sizes.landing_room() } else { (0, self.overflow_bytes(rows).min(spare / 2)) };
        if spare < least {
            return Ok(None);
        }
        let room_bytes = most.next_multiple_of(256).min(spare);
        let Some(borrowed) = self.borrow(arena, room_bytes + bytes)? else { return Ok(None) };
        let (room, memory) = (borrowed.slice(..room_bytes), borrowed.slice(room_bytes..));
        Ok(Some((memory, if prefetches { self.prefetch(&room)? } else { self.on_demand(room)? })))
    }

    /// Waits for a window that was supplied on demand. An error means that its results are wrong.
    pub fn end_window(&mut self, supply: Supply) -> Result<()> {
        let Supply::OnDemand { .. } = supply else { return Ok(()) };
        self.counts = self.slots.read_counts()?;
        self.host.check().map_err(|failure| RunnerError::Interrupted(failure.to_string()))?;
        self.windows += 1;
        if self.windows.is_multiple_of(admit::INTERVAL) && self.backing.unpinned_bytes() > 0 {
            let unpinned = (0..self.backing.layers.len()).filter(|&layer| !self.backing.layers[layer].is_pinned);
            let admissions = admit::choose(&self.slots, unpinned)?;
            self.slots.fill(&admissions, &self.backing, &self.link)?;
        }
        Ok(())
    }

    fn should_prefetch(&self, rows: usize) -> bool {
        // On demand, only the host can serve a layer that is not pinned.
        let host_rows = if self.backing.layers[0].is_pinned { MAX_HOST_ROWS as usize } else { UNPINNED_HOST_ROWS };
        rows >= self.sizes.prefetch_rows || rows > host_rows && self.times.iter().any(|times| times.fetch == 0)
    }

    /// Room for the experts that a layer of a chunk may fetch beyond half of its slots.
    fn overflow_bytes(&self, rows: usize) -> usize {
        let bytes = |BackedLayer { experts, .. }: &BackedLayer| {
            experts.count.min(rows * experts.active).saturating_sub(self.slots.count / 2) * experts.blob_bytes
        };
        self.backing.layers[..self.main_layers].iter().map(bytes).max().unwrap_or(0)
    }

    fn prefetch(&mut self, room: &Buffer) -> Result<Supply> {
        self.slots.learn_owners()?;
        let (copies, table) = prefetch::plan(&self.backing.layers[..self.main_layers], &self.slots, room);
        self.table_staging.send(&self.table, &table)?;
        Ok(Supply::Prefetched(Prefetch::new(&self.device, &self.link, copies)?))
    }

    fn on_demand(&mut self, overflow: Buffer) -> Result<Supply> {
        if self.host.check().is_err() {
            self.slots.trust_host()?;
            // SAFETY: that has waited for the device, so no work is running.
            unsafe { self.host.restart() }?;
        }
        self.slots.forget_owners();
        let asks_host = self.device.gpu().is_some() && self.times.iter().any(|times| times.host > 0);
        Ok(Supply::OnDemand { overflow, _awake: asks_host.then(|| self.host.wake()) })
    }
}

impl Drop for ExpertCache {
    fn drop(&mut self) {
        let Some(path) = &self.profile else { return };
        let save = || Result::<_, Box<dyn std::error::Error>>::Ok(profile::save(path, &self.slots.read_owners()?)?);
        if let Err(error) = save() {
            tracing::warn!("could not save the expert profile {}: {error}", path.display());
        }
    }
}
