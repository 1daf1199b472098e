//! Measures what a miss costs on this machine, over the link and on the CPU.

use strata_kernels::ops::Place;

use super::ExpertCache;
use crate::runner::error::Result;

/// The best of this many tries counts. Each takes other experts, so that none is found in a processor's cache.
const TRIES: usize = 3;

impl ExpertCache {
    /// Sets each layer's times, and leaves the cache empty.
    pub(super) fn measure_rates(&mut self) -> Result<()> {
        let link_seconds_a_byte = self.time_link()?;
        for index in 0..self.layers.len() {
            let experts = self.layers[index].experts.clone();
            let nanoseconds = |seconds: f64| ((seconds * 1e9) as u32).max(1);
            if self.backing.is_pinned(index) {
                self.layers[index].fetch_time = nanoseconds(link_seconds_a_byte * experts.blob_bytes as f64);
            }
            if experts.is_quantised() {
                let (batch, mut best) = (experts.active.min(4), f64::MAX);
                for attempt in 0..TRIES {
                    let chosen: Vec<_> =
                        (0..batch).map(|rank| ((attempt * batch + rank) % experts.count) as u16).collect();
                    // SAFETY: no window has been queued yet.
                    best = best.min(unsafe { self.crew.time(index, &chosen) }?.as_secs_f64());
                }
                self.layers[index].host_time = nanoseconds(best / batch as f64);
            }
        }
        Ok(())
    }

    /// Fetches one row's experts into the arena, as a window would.
    fn time_link(&self) -> Result<f64> {
        let (mut best, scratch) = (f64::MAX, self.device.allocate(0)?);
        for index in (0..self.layers.len()).filter(|&index| self.backing.is_pinned(index)).take(TRIES) {
            let place = self.place(index);
            let logits = self.device.allocate(place.count as usize * size_of::<f32>())?;
            let overflow_count = place.active.min((self.arena.bytes() / place.blob_bytes as usize) as u32);
            let (logits, overflow) = (logits.pointer(), self.arena.pointer());
            let op = Place { rows: 1, logits, overflow, overflow_count, fetch_time: 1, host_time: 0, ..place };
            // SAFETY: the operation names this cache's memory, which has no slots or sequences yet, and the logits.
            let seconds = unsafe { self.device.profile(&[op.into()], &scratch) }?[0];
            best = best.min(seconds / (f64::from(overflow_count.max(1)) * f64::from(op.blob_bytes)));
        }
        for counters in [&self.plan, &self.uses] {
            // SAFETY: the range is the whole buffer.
            unsafe { self.device.clear(counters.pointer(), counters.bytes()) }?;
        }
        Ok(best)
    }
}
