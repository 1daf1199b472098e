//! What a miss costs on this machine. The rates are measured while loading, and revised by every window.

use std::hint::black_box;
use std::time::Instant;

use half::f16;
use rayon::ThreadPool;
use rayon::prelude::*;
use strata_kernels::Buffer;
use strata_kernels::host_experts::{Blob, HostExperts};
use strata_kernels::matmul::InstructionSet;
use strata_kernels::ops::MissTimes;

use super::link::Link;
use super::planner::Prices;
use super::store::Store;
use crate::runner::error::Result;
use crate::runner::options::Misses;
use crate::runner::weights::experts::LayerExperts;

/// The median of this many tries counts. Each takes other experts, so that none is found in a processor's cache.
const TRIES: usize = 5;
/// The rows of the longer measurement, in a window and in a chunk.
const WINDOW_ROWS: usize = 4;
const CHUNK_ROWS: usize = 8;
/// The link copies this much beside each measurement of the CPU, since the two share RAM's rate.
const BESIDE_BYTES: usize = 64 << 20;
/// The seconds that stand for [`Rates::queueing`] until a chunk has been timed.
const USUAL_QUEUEING: f64 = 300e-6;
/// The share of an estimate that an observation replaces, once there have been a few.
const LEARNING: f64 = 0.1;
/// The share by which a rate that goes unused returns to the one that was measured, so that it is tried again.
const FORGETTING: f64 = 0.01;

/// A time that follows what is observed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    pub value: f64,
    measured: f64,
    observations: f64,
}

impl Estimate {
    pub fn new(value: f64) -> Self {
        Self { value, measured: value, observations: 0.0 }
    }

    /// The first observations replace what was measured, perhaps on a link that had gone idle. A pause can make one any
    /// size, so it counts as double at most.
    pub fn observe(&mut self, value: Option<f64>) {
        self.observations += f64::from(value.is_some());
        self.value += match value {
            Some(value) => LEARNING.max(1.0 / self.observations) * (value.min(2.0 * self.value) - self.value),
            None => FORGETTING * (self.measured - self.value),
        };
    }
}

/// The CPU's seconds for one of a layer's experts: for one row, and for each further row.
#[derive(Clone, Copy, Default)]
struct HostTimes {
    window: [f64; 2],
    chunk: [f64; 2],
}

pub(super) struct Rates {
    misses: Misses,
    /// With each layer's blob size. They are zero for floats, which the CPU cannot stand in for.
    layers: Vec<(f64, HostTimes)>,
    /// The seconds for a byte that a window fetches, and for one that the copy engine copies.
    pub fetch: Estimate,
    pub copy: Estimate,
    relay: f64,
    /// What the CPU's times have since been, as multiples of the measured ones.
    pub window_host: Estimate,
    pub chunk_host: Estimate,
    /// The GPU's seconds for a row of a long chunk in one layer, once there has been one.
    pub row: Option<Estimate>,
    /// The host's seconds to queue a layer of a chunk.
    pub queueing: Estimate,
}

impl Rates {
    /// The link is kept busy meanwhile with copies from `pinned` to `room`.
    ///
    /// # Safety
    /// No window may have been queued.
    pub unsafe fn measure(
        store: &Store,
        (host, threads): (&mut HostExperts, &ThreadPool),
        (link, pinned, room): (&mut Link, &Buffer, &Buffer),
        misses: Misses,
    ) -> Result<Self> {
        let bytes = pinned.bytes().min(room.bytes());
        let repeats = (BESIDE_BYTES / bytes.max(1)).clamp(1, 8);
        let mut copy_times = Vec::new();
        let mut beside_link = |work: &mut dyn FnMut() -> Result<()>| {
            let mut times = Vec::new();
            for _ in 0..TRIES {
                let (queued, start) = (Instant::now(), link.queue.timed_fence()?);
                (0..repeats).try_for_each(|_| link.queue.copy(&room.slice(..bytes), &pinned.slice(..bytes)))?;
                link.timer.add(start, &link.queue, repeats * bytes)?;
                let (queueing, start) = (queued.elapsed(), Instant::now());
                work()?;
                times.push(start.elapsed().as_secs_f64());
                link.queue.synchronize()?;
                // The CPU device has copied by the time that the call returns.
                copy_times.push(link.timer.take()?.unwrap_or(queueing.as_secs_f64() / (repeats * bytes).max(1) as f64));
            }
            Result::<_>::Ok(median(&mut times))
        };

        let (mut layers, mut next) = (Vec::<(f64, HostTimes)>::new(), 0);
        let mut others = |layer: &LayerExperts, count: usize| -> Vec<usize> {
            let in_ram = (0..layer.count).filter(|expert| store.is_in_ram(layer.first + expert));
            let (in_ram, first) = (in_ram.collect::<Vec<_>>(), next);
            next += count;
            (first..next).map(|place| in_ram.get(place % in_ram.len().max(1)).copied().unwrap_or(0)).collect()
        };
        if let Some((index, layer)) = store.layers.iter().enumerate().find(|(_, layer)| layer.shape.is_quantised()) {
            let experts: Vec<_> = others(layer, layer.count).into_iter().map(|one| one as u16).collect();
            // SAFETY: passed on from the caller.
            unsafe { host.choose_threads(index, &experts) }?;
            tracing::debug!("{} threads compute the experts that the GPU lacks", host.threads());
        }
        let batch = 2 * threads.current_num_threads();
        for (index, layer) in store.layers.iter().enumerate() {
            let formats =
                |layer: &LayerExperts| [layer.shape.gate, layer.shape.up, layer.shape.down].map(|one| one.format);
            let alike = store.layers[..index].iter().position(|other| formats(other) == formats(layer));
            let times = match alike {
                Some(alike) => layers[alike].1,
                None if !layer.shape.is_quantised() => HostTimes::default(),
                None => {
                    let (_awake, count) = (host.wake(), layer.active.min(3));
                    let window = time_rows(WINDOW_ROWS, count, |rows| {
                        beside_link(&mut || {
                            let experts: Vec<_> = others(layer, count).into_iter().map(|one| one as u16).collect();
                            // SAFETY: passed on from the caller.
                            Ok(unsafe { host.time(index, rows, &experts) }.map(drop)?)
                        })
                    })?;
                    HostTimes { window, chunk: [0.0; 2] }
                }
            };
            layers.push((layer.blob_bytes as f64, times));
        }
        // Apart from the others, so that the threads which answer windows have stopped spinning.
        for (index, layer) in store.layers.iter().enumerate().filter(|(_, layer)| layer.shape.is_quantised()) {
            let alike = layers[..index].iter().find(|other| other.1.window == layers[index].1.window);
            layers[index].1.chunk = match alike {
                Some(alike) => alike.1.chunk,
                None => time_rows(CHUNK_ROWS, batch, |rows| {
                    let input = vec![f16::ONE; rows * layer.shape.width];
                    let run = |expert| {
                        let blob = store.get(layer.first + expert);
                        black_box(layer.shape.run(InstructionSet::best(), (*blob).as_ref(), &input));
                    };
                    beside_link(&mut || {
                        let experts = others(layer, batch);
                        threads.install(|| experts.into_par_iter().with_max_len(1).for_each(run));
                        Ok(())
                    })
                })?,
            };
        }
        let layer = &store.layers[0];
        let relay = beside_link(&mut || {
            let transfers = others(layer, batch).into_iter().map(|expert| store.get(layer.first + expert));
            let copy = |to: &mut Vec<u8>, blob: Blob| (*blob).as_ref().clone_into(black_box(to));
            let blobs: Vec<_> = transfers.collect();
            threads.install(|| blobs.into_par_iter().for_each_init(Vec::new, copy));
            Ok(())
        })?;

        let (copy, unchanged) = (Estimate::new(median(&mut copy_times)), Estimate::new(1.0));
        let relay = relay / (batch * layer.blob_bytes) as f64;
        let (window_host, chunk_host, queueing) = (unchanged, unchanged, Estimate::new(USUAL_QUEUEING));
        Ok(Self { misses, layers, fetch: copy, copy, relay, window_host, chunk_host, row: None, queueing })
    }

    /// For each layer, in a generated window.
    pub fn miss_times(&self) -> Vec<MissTimes> {
        let nanoseconds = |seconds: f64| (seconds * 1e9).ceil() as u32;
        let times = self.layers.iter().map(|&(bytes, HostTimes { window, .. })| {
            let [host, host_row] = window.map(|seconds| nanoseconds(seconds * self.window_host.value));
            let fetch = nanoseconds(bytes * self.fetch.value).max(1);
            match self.misses {
                Misses::Fetch => MissTimes { fetch, host: 0, host_row: 0 },
                Misses::Host if host > 0 => MissTimes { fetch: 0, host, host_row },
                _ => MissTimes { fetch, host, host_row },
            }
        });
        times.collect()
    }

    /// For a layer, in a chunk.
    pub fn prices(&self, layer: usize) -> Prices {
        let (bytes, HostTimes { chunk, .. }) = self.layers[layer];
        let [host, host_row, relay] = [chunk[0], chunk[1], bytes * self.relay].map(|time| time * self.chunk_host.value);
        // A second is so long that the CPU takes all that it can.
        let copy = if self.misses == Misses::Host { 1.0 } else { bytes * self.copy.value };
        Prices { copy, relay, host, host_row }
    }

    pub fn uses_link(&self) -> bool {
        self.misses != Misses::Host
    }

    pub fn uses_host(&self) -> bool {
        self.misses != Misses::Fetch
    }
}

/// The time of one of `count` experts for one row, and for each further row, from that of all for one and for `rows`.
fn time_rows(rows: usize, count: usize, mut time: impl FnMut(usize) -> Result<f64>) -> Result<[f64; 2]> {
    let (one, many) = (time(1)?, time(rows)?);
    Ok([one, (many - one).max(0.0) / (rows - 1) as f64].map(|seconds| seconds / count as f64))
}

fn median(values: &mut [f64]) -> f64 {
    *values.select_nth_unstable_by(values.len() / 2, f64::total_cmp).1
}
