//! A cache of experts on a GPU that cannot hold them all, over RAM and the model's files.
//!
//! The host decides what is kept where. In a generated window the GPU shares out each layer's misses itself, within
//! what the host has offered. In a prompt chunk the host does that too.

// These touch no device:                                These do:
//
//   demand     what each expert is worth                  store, pinning  the experts in RAM
//   directory  which expert is in which slot              link, timer     copies over PCIe
//   policy     what generated windows evict and admit     rates           what a miss costs
//   planner    who serves a chunk's misses                tables, window  a generated window
//   spill      what RAM keeps, if it is short             chunk           a prompt chunk
//   dry        windows with no device
//   trace      routing, recorded and replayed

pub(super) mod chunk;
mod demand;
mod directory;
mod dry;
mod link;
mod pinning;
mod planner;
mod policy;
mod profile;
mod rates;
#[cfg(test)]
mod simulation;
pub(super) mod sizes;
mod spill;
mod store;
mod tables;
#[cfg(test)]
mod tests;
mod timer;
pub(super) mod trace;
mod window;

use std::sync::Arc;

use rayon::ThreadPool;
use strata_kernels::host_experts::{HostExperts, HostLayer};
use strata_kernels::{Buffer, Device};

use self::chunk::Chunks;
use self::demand::Demand;
use self::directory::Directory;
use self::link::Link;
use self::pinning::PinLimit;
use self::policy::Policy;
use self::profile::Profile;
use self::rates::Rates;
use self::sizes::CacheSizes;
use self::store::Store;
use self::tables::Tables;
use self::trace::TraceRecorder;
use self::window::Windows;
use super::error::{Result, RunnerError};
use super::forward::program::Program;
use super::info::{CacheInfo, TierCounts};
use super::memory::arena::{Arena, Loan};
use super::options::RunnerOptions;
use super::weights::blueprint::Advance;
use super::weights::experts::LayerExperts;

/// Added to the worth of an expert that RAM lacks, when slots are lent, so that it is the last to go.
const SOLE_COPY_WORTH: f32 = 1e3;

pub(super) struct ExpertCache {
    pub host: HostExperts,
    device: Device,
    threads: Arc<ThreadPool>,
    arena: Arena,
    sizes: CacheSizes,
    policy: Policy,
    store: Arc<Store>,
    link: Link,
    rates: Rates,
    tables: Tables,
    windows: Windows,
    chunks: Chunks,
    /// Where to save the expert profile in the end.
    profile: Option<Profile>,
    /// As of the last window.
    pub counts: TierCounts,
    pub trace: TraceRecorder,
}

impl ExpertCache {
    /// Puts the experts in RAM, makes a cache of them in an unused arena, and measures the ways to serve a miss.
    pub fn load(
        program: &Program,
        arena: Arena,
        (device, threads): (&Device, &Arc<ThreadPool>),
        options: &RunnerOptions,
        progress: Advance,
    ) -> Result<Self> {
        let (layout, main_layers) = (&program.experts, program.model.layers.len());
        let sizes = CacheSizes::new(&layout.layers, main_layers, options);
        let rows = sizes.most_slots.min(arena.spare_bytes().div_ceil(sizes.slot_stride));
        let mut directory = Directory::new(layout.layers.iter().map(LayerExperts::size).collect(), rows);
        directory.resize(0..arena.spare_bytes(), 0, Demand::worth);
        let profile = options.expert_profile.as_ref().and_then(|path| Profile::load(path, program, &mut directory));
        let trace = options.routing_trace.as_ref().map(|path| TraceRecorder::open(path, &directory.layers));
        let trace = trace.transpose()?.unwrap_or_default();

        // All else that must be pinned is allocated first, since the experts may take all that a system allows.
        let store = Arc::new(Store::new(layout, &directory));
        let for_host = |&LayerExperts { shape, count, active, .. }: &LayerExperts| HostLayer { shape, count, active };
        // One core is left to the thread that waits for the GPU.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let host_threads = options.threads.min((cores - 1).max(1));
        let mut host =
            HostExperts::start(device, layout.layers.iter().map(for_host).collect(), store.clone(), host_threads)?;
        let mut link = Link::new(device, threads, &store)?;
        let tables = Tables::new(device, &directory, rows * layout.layers.len())?;
        let chunks = Chunks::new((device, &link.queue), &layout.layers[..main_layers], program.workspace.most_rows)?;
        let page_bytes = program.layout.offloaded_pages(program.context) * program.layout.keys_values_bytes;
        let bytes = options.pinned_memory.unwrap_or(usize::MAX).saturating_sub(device.pinned_bytes() + page_bytes);
        let limit = PinLimit { bytes, page_bytes };
        store.load(layout, |expert| directory.slot_of(expert).is_some(), (device, threads), limit, progress)?;
        let is_served = |layer: usize| {
            layout.layers[layer].shape.is_quantised()
                || directory.experts_of(layer).all(|expert| store.is_pinned(expert))
        };
        if !(0..layout.layers.len()).all(is_served) {
            return Err(RunnerError::Unsupported("its experts are floats, and RAM cannot be pinned".into()));
        }
        let copies = (&mut link, chunks.pinned(), arena.memory());
        // SAFETY: there has been no window yet.
        let rates = unsafe { Rates::measure(&store, (&mut host, threads), copies, options.misses) }?;

        let spills = !layout.is_whole() && layout.layers.iter().all(|layer| layer.kept > 0);
        let mut cache = Self {
            windows: Windows::new(device.allocate(sizes.collected_bytes)?, &host, spills),
            host,
            device: device.clone(),
            threads: threads.clone(),
            arena,
            sizes,
            policy: Policy::new(directory),
            store,
            link,
            rates,
            tables,
            chunks,
            profile: None,
            counts: TierCounts::default(),
            trace,
        };
        cache.fill(progress)?;
        cache.profile = profile;
        Ok(cache)
    }

    /// Copies the profile's experts to their slots, and as many as fit of those that RAM has no room for.
    fn fill(&mut self, progress: Advance) -> Result<()> {
        let (directory, store) = (self.policy.disturb(), &self.store);
        for pool in 0..directory.pools.len() {
            let is_homeless = |&expert: &usize| !store.is_in_ram(expert) && directory.slot_of(expert).is_none();
            let homeless: Vec<_> = directory.experts_in(pool).filter(is_homeless).collect();
            let places = directory.rank(pool, homeless.len(), |owner| store.is_in_ram(owner).then_some(0.0));
            homeless.into_iter().zip(places).for_each(|(expert, place)| directory.put(expert, place.slot));
        }
        for layer in 0..self.store.layers.len() {
            let directory = &self.policy.directory;
            let transfer = |expert| Some((expert, self.slot(directory.slot_of(expert)?)));
            self.link.send(directory.experts_of(layer).filter_map(transfer).collect(), &self.threads)?;
            let layer = &self.store.layers[layer];
            progress((layer.count - layer.kept) * layer.blob_bytes);
        }
        self.link.queue.synchronize()?;
        self.store.check()
    }

    /// The cache as it is now, which is at its largest just after loading.
    pub fn info(&self) -> CacheInfo {
        let (directory, times) = (&self.policy.directory, self.rates.miss_times()[0]);
        let (layer, slots) = (directory.layers[0], directory.usable().len() / directory.layers.len());
        let rate = |time: u32| if time == 0 { 0.0 } else { 1e9 * layer.blob_bytes as f64 / f64::from(time) };
        CacheInfo {
            bytes: slots * self.sizes.slot_stride,
            slots,
            experts: layer.count,
            fetch_rate: rate(times.fetch),
            host_rate: rate(times.host),
            unpinned_bytes: self.store.unpinned_bytes(),
        }
    }

    /// Lends `bytes` of the arena, if it has so many to spare, at the cost of the experts that are worth least.
    pub fn lend(&mut self, bytes: usize) -> Result<Option<Loan>> {
        self.forget_open_window()?;
        let loan = self.arena.lend(bytes);
        self.follow_arena()?;
        Ok(loan)
    }

    /// Takes the part of the arena that loans and sequences now leave.
    fn follow_arena(&mut self) -> Result<()> {
        let (division, directory, store) = (self.arena.divide(), &self.policy.directory, &self.store);
        let is_intact = directory.slots_in(0..division.intact_end).end >= directory.usable().end;
        if is_intact && directory.slots_in(division.cache.clone()) == directory.usable() {
            return Ok(());
        }
        let worth =
            |demand: &Demand, expert| demand.worth(expert) + SOLE_COPY_WORTH * f32::from(!store.is_in_ram(expert));
        let moves = self.policy.disturb().resize(division.cache, division.intact_end, worth);
        Ok(moves.into_iter().try_for_each(|(from, to)| self.device.copy(&self.slot(to), &self.slot(from)))?)
    }

    fn slot(&self, slot: usize) -> Buffer {
        self.arena.memory().slice(self.policy.directory.bytes_of(slot))
    }
}

impl Drop for ExpertCache {
    fn drop(&mut self) {
        self.profile.iter().for_each(|profile| profile.save(&self.policy.directory));
    }
}
