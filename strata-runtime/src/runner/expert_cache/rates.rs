//! Measures what a miss costs on this machine, over the link and on the CPU.

use strata_kernels::host_experts::HostExperts;
use strata_kernels::ops::Place;
use strata_kernels::{Buffer, Device};

use super::backing::BackingStore;
use super::slots::Slots;
use crate::runner::error::{Result, RunnerError};
use crate::runner::options::Misses;

/// The best of this many tries counts. Each takes other experts, so that none is found in a processor's cache.
const TRIES: usize = 3;

/// Nanoseconds for one of a layer's experts, or zero if it cannot go that way.
#[derive(Clone, Copy, Default)]
pub(super) struct MissTimes {
    pub fetch: u32,
    pub host: u32,
}

impl MissTimes {
    /// Closes the way that `misses` rules out, unless it is the only one.
    pub fn restricted(self, misses: Misses) -> Result<Self> {
        match misses {
            Misses::Fetch if self.fetch > 0 => Ok(Self { host: 0, ..self }),
            Misses::Host if self.host > 0 => Ok(Self { fetch: 0, ..self }),
            _ if self.fetch > 0 || self.host > 0 => Ok(self),
            _ => Err(RunnerError::Unsupported("its experts are floats, and RAM cannot be pinned".into())),
        }
    }
}

/// Times each layer of a cache that has no slots yet. Experts are fetched to `room`.
///
/// # Safety
/// No window may have been queued.
pub(super) unsafe fn measure(
    device: &Device,
    slots: &Slots,
    backing: &BackingStore,
    host: &mut HostExperts,
    room: &Buffer,
) -> Result<Vec<MissTimes>> {
    let link_seconds_a_byte = time_link(device, slots, backing, room)?;
    let nanoseconds = |seconds: f64| ((seconds * 1e9) as u32).max(1);
    let mut times = vec![MissTimes::default(); backing.layers.len()];
    for (index, (layer, times)) in backing.layers.iter().zip(&mut times).enumerate() {
        let experts = &layer.experts;
        if layer.is_pinned {
            times.fetch = nanoseconds(link_seconds_a_byte * experts.blob_bytes as f64);
        }
        if experts.is_quantised() {
            let (batch, mut best) = (experts.active.min(4), f64::MAX);
            for attempt in 0..TRIES {
                let chosen: Vec<_> = (0..batch).map(|rank| ((attempt * batch + rank) % experts.count) as u16).collect();
                // SAFETY: passed on from the caller.
                best = best.min(unsafe { host.time(index, &chosen) }?.as_secs_f64());
            }
            times.host = nanoseconds(best / batch as f64);
        }
    }
    Ok(times)
}

/// Fetches one row's experts, as a window would.
fn time_link(device: &Device, slots: &Slots, backing: &BackingStore, room: &Buffer) -> Result<f64> {
    let (mut best, scratch) = (f64::MAX, device.allocate(0)?);
    for (index, layer) in backing.layers.iter().enumerate().filter(|(_, layer)| layer.is_pinned).take(TRIES) {
        let place = slots.place(index, layer);
        let logits = device.allocate(place.count as usize * size_of::<f32>())?;
        let overflow_count = place.active.min((room.bytes() / place.blob_bytes as usize) as u32);
        let (logits, overflow) = (logits.pointer(), room.pointer());
        let op = Place { rows: 1, logits, overflow, overflow_count, fetch_time: 1, ..place };
        // SAFETY: the operation names a pinned layer, the cache's counters, the room and the logits, and it is awaited.
        let seconds = unsafe { device.profile(&[op.into()], &scratch) }?[0];
        best = best.min(seconds / (f64::from(overflow_count.max(1)) * f64::from(op.blob_bytes)));
    }
    slots.reset()?;
    Ok(best)
}
