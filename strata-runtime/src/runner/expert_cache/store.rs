//! The experts in RAM. If there is no room for all, the others are read from the model's files when they are needed.
//!
//! An expert's place in RAM is its *home*. Homes change hands only if RAM is short, and then within a pool.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc};
use std::thread;

use rayon::ThreadPool;
use rayon::prelude::*;
use strata_kernels::host_experts::{Blob, BlobSource};
use strata_kernels::{Buffer, Device};

use super::directory::Directory;
use super::pinning::{PinLimit, pin_layers};
use crate::runner::error::{Result, RunnerError};
use crate::runner::weights::blueprint::{Advance, Blueprint, RAM_BATCH_BYTES};
use crate::runner::weights::experts::{ExpertLayout, LayerExperts};

/// An expert's state if it has no home, and if that is not pinned. Any other is its address for the GPU.
const ON_DISK: usize = 0;
const UNPINNED: usize = 1;

pub(super) struct Store {
    pub layers: Vec<LayerExperts>,
    /// Empty if every expert has a home.
    blueprint: Blueprint,
    pool_of: Vec<usize>,
    homes: Vec<Mutex<Option<Arc<Home>>>>,
    /// The blobs that were read when no home was vacant, for as long as some thread uses them.
    passing: Mutex<HashMap<usize, Weak<Vec<u8>>>>,
    /// What `homes` say, for those who cannot wait while an expert is read.
    states: Vec<AtomicUsize>,
    /// For each pool, the homes that no expert has. A late thread may still be reading one.
    vacant: Vec<Mutex<Vec<Arc<Home>>>>,
    /// How often a state has changed, and how many experts have been read on demand.
    changes: AtomicUsize,
    reads: AtomicUsize,
    failure: Mutex<Option<RunnerError>>,
}

/// It is written only by the holder of its one reference.
pub(super) struct Home {
    pub blob: Buffer,
    pub is_pinned: bool,
}

impl AsRef<[u8]> for Home {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: no other holder writes it while this one exists.
        unsafe { self.blob.host_bytes() }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Store {
    /// No expert has a home until [`Self::load`].
    pub fn new(layout: &ExpertLayout, directory: &Directory) -> Self {
        Self {
            layers: layout.layers.clone(),
            blueprint: if layout.is_whole() { Blueprint::default() } else { layout.blueprint.clone() },
            pool_of: (0..layout.layers.len()).map(|layer| directory.pool_of(layer)).collect(),
            homes: (0..layout.count()).map(|_| Mutex::default()).collect(),
            passing: Mutex::default(),
            states: (0..layout.count()).map(|_| ON_DISK.into()).collect(),
            vacant: directory.pools.iter().map(|_| Mutex::default()).collect(),
            changes: 0.into(),
            reads: 0.into(),
            failure: Mutex::default(),
        }
    }

    /// Reads the experts that there is room for, and pins them. Those that will be `on_gpu` are left out first.
    pub fn load(
        &self,
        layout: &ExpertLayout,
        on_gpu: impl Fn(usize) -> bool,
        (device, threads): (&Device, &ThreadPool),
        limit: PinLimit,
        progress: Advance,
    ) -> Result<()> {
        let memory = |layer: &LayerExperts| match &layer.mapped {
            Some(blobs) => Ok(device.view(blobs.clone())),
            None => device.allocate_ram(layer.kept * layer.blob_bytes),
        };
        let memories = self.layers.iter().map(memory).collect::<Result<Vec<_>, _>>()?;
        let kept = |layer: &LayerExperts| {
            let mut experts: Vec<_> = (0..layer.count).collect();
            experts.sort_by_key(|&expert| layer.kept < layer.count && on_gpu(layer.first + expert));
            experts.truncate(layer.kept);
            experts
        };
        let kept: Vec<_> = self.layers.iter().map(kept).collect();

        // The driver pins one range at a time, so a thread of its own does that close behind the reading.
        let pinned = thread::scope(|scope| {
            let (sender, loaded) = mpsc::channel();
            let pinner = scope.spawn(|| pin_layers(&memories, limit, loaded, |blobs| device.pin(blobs).ok()));
            let advance = |bytes| {
                progress(bytes);
                sender.send(bytes).ok();
            };
            layout.check_mapped(threads, &advance)?;
            threads.install(|| fill(layout, &kept, &memories, &advance))?;
            sender.send(usize::MAX).ok();
            Result::<_>::Ok(pinner.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;

        for (((layer, kept), memory), pinned) in self.layers.iter().zip(kept).zip(memories).zip(pinned) {
            for (start, expert) in (0..).step_by(layer.blob_bytes).zip(kept) {
                let pinned = pinned.as_ref().filter(|pinned| start + layer.blob_bytes <= pinned.bytes());
                let blob = pinned.unwrap_or(&memory).part(start, layer.blob_bytes);
                self.settle(layer.first + expert, Arc::new(Home { blob, is_pinned: pinned.is_some() }));
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn is_in_ram(&self, expert: usize) -> bool {
        self.states[expert].load(Ordering::Relaxed) != ON_DISK
    }

    #[inline(always)]
    pub fn is_pinned(&self, expert: usize) -> bool {
        self.states[expert].load(Ordering::Relaxed) > UNPINNED
    }

    /// Each expert's address for the GPU, or zero.
    pub fn sources(&self) -> Vec<usize> {
        let states = self.states.iter().map(|state| state.load(Ordering::Acquire));
        states.map(|state| if state == UNPINNED { 0 } else { state }).collect()
    }

    pub fn unpinned_bytes(&self) -> usize {
        let is_unpinned = |&expert: &usize| self.is_in_ram(expert) && !self.is_pinned(expert);
        let count = |layer: &LayerExperts| (layer.first..layer.first + layer.count).filter(is_unpinned).count();
        self.layers.iter().map(|layer| count(layer) * layer.blob_bytes).sum()
    }

    pub fn changes(&self) -> usize {
        self.changes.load(Ordering::Acquire)
    }

    pub fn reads(&self) -> usize {
        self.reads.load(Ordering::Relaxed)
    }

    pub fn vacant_count(&self, pool: usize) -> usize {
        lock(&self.vacant[pool]).len()
    }

    pub fn home(&self, expert: usize) -> Option<Arc<Home>> {
        lock(&self.homes[expert]).clone()
    }

    /// Takes an expert's home away. The GPU must not have its address any more when the home is next filled.
    pub fn vacate(&self, expert: usize) {
        let mut home = lock(&self.homes[expert]);
        self.note(expert, None);
        lock(&self.vacant[self.pool_of[self.layer_of(expert)]]).extend(home.take());
    }

    /// A vacant home that nobody else holds.
    pub fn take_vacant(&self, pool: usize) -> Option<Arc<Home>> {
        let mut vacant = lock(&self.vacant[pool]);
        let place = vacant.iter_mut().rposition(|home| Arc::get_mut(home).is_some())?;
        Some(vacant.swap_remove(place))
    }

    /// Gives an expert a home that has been filled with it, unless it has got another meanwhile.
    pub fn settle(&self, expert: usize, filled: Arc<Home>) {
        let mut home = lock(&self.homes[expert]);
        if home.is_some() {
            return lock(&self.vacant[self.pool_of[self.layer_of(expert)]]).push(filled);
        }
        self.note(expert, Some(home.insert(filled)));
    }

    /// Starts reading an expert's part of its file, if it has no home.
    pub fn read_ahead(&self, expert: usize) {
        if !self.is_in_ram(expert) {
            let layer = &self.layers[self.layer_of(expert)];
            self.blueprint.prefetch(layer.range_of(expert - layer.first));
        }
    }

    /// An expert's blob, which is read if it has no home, and then takes a vacant one. If reading fails, the blob is
    /// zeros, and [`Self::check`] has the error.
    pub fn get(&self, expert: usize) -> Blob {
        let mut home = lock(&self.homes[expert]);
        if let Some(home) = &*home {
            return home.clone();
        }
        if let Some(blob) = lock(&self.passing).get(&expert).and_then(Weak::upgrade) {
            return blob;
        }
        self.reads.fetch_add(1, Ordering::Relaxed);
        let (index, layer) = (self.layer_of(expert), &self.layers[self.layer_of(expert)]);
        let read = |bytes: &mut [u8]| {
            let result = self.blueprint.fill_range(layer.range_of(expert - layer.first), bytes);
            result.map_err(|error| (bytes.fill(0), *lock(&self.failure) = Some(error))).is_ok()
        };
        let Some(vacant) = self.take_vacant(self.pool_of[index]) else {
            let mut blob = vec![0; layer.blob_bytes];
            let (is_read, blob) = (read(&mut blob), Arc::new(blob));
            if is_read {
                lock(&self.passing).insert(expert, Arc::downgrade(&blob));
            }
            return blob;
        };
        let mut blob = vacant.blob.clone();
        // SAFETY: this is the home's one reference, and the GPU has no address of it.
        if read(unsafe { blob.host_bytes_mut() }) {
            self.note(expert, Some(home.insert(vacant.clone())));
        } else {
            lock(&self.vacant[self.pool_of[index]]).push(vacant.clone());
        }
        vacant
    }

    /// Whether every expert could be read since the last call.
    pub fn check(&self) -> Result<()> {
        lock(&self.failure).take().map_or(Ok(()), Err)
    }

    fn layer_of(&self, expert: usize) -> usize {
        self.layers.partition_point(|layer| layer.first <= expert) - 1
    }

    fn note(&self, expert: usize, home: Option<&Arc<Home>>) {
        let address = |home: &Arc<Home>| home.is_pinned.then(|| home.blob.pointer::<u8>().expose_provenance());
        self.states[expert].store(home.map_or(ON_DISK, |home| address(home).unwrap_or(UNPINNED)), Ordering::Release);
        self.changes.fetch_add(1, Ordering::Release);
    }
}

impl BlobSource for Store {
    fn prefetch(&self, layer: usize, expert: usize) {
        self.read_ahead(self.layers[layer].first + expert);
    }

    fn blob(&self, layer: usize, expert: usize) -> Blob {
        self.get(self.layers[layer].first + expert)
    }
}

/// Reads each layer's `kept` experts into its new memory, from front to back, on the current thread pool.
fn fill(layout: &ExpertLayout, kept: &[Vec<usize>], memories: &[Buffer], progress: Advance) -> Result<()> {
    let layers = layout.layers.iter().zip(kept).zip(memories).filter(|((layer, _), _)| layer.mapped.is_none());
    let batches = layers.flat_map(|((layer, kept), memory)| {
        let step = RAM_BATCH_BYTES.div_ceil(layer.blob_bytes);
        let starts = (0..).step_by(step * layer.blob_bytes);
        kept.chunks(step)
            .zip(starts)
            .map(move |(kept, start)| (layer, kept, memory.part(start, kept.len() * layer.blob_bytes)))
    });
    batches.par_bridge().try_for_each(|(layer, kept, mut memory)| {
        // SAFETY: nothing reads the memory before it is full, and each batch has its own range and one thread.
        for (&expert, blob) in kept.iter().zip(unsafe { memory.host_bytes_mut() }.chunks_mut(layer.blob_bytes)) {
            layout.blueprint.fill_range(layer.range_of(expert), blob)?;
        }
        progress(memory.bytes());
        Ok(())
    })
}
