//! When checkpoints move from the device to RAM.
//!
//! Copying one takes as long as many windows, so another thread does it ahead of need, one checkpoint at a time. One that
//! has such a *spare* copy leaves the device at once.

use std::time::Duration;

use super::backend::{Backend, Result};
use super::cache::{Checkpoint, Place, PrefixCache, RECENT};

/// Idle time parks checkpoints while more than this share of the memory for sequences is taken, so that requests
/// seldom wait for it.
const CROWDED: f64 = 0.75;
/// How long an idle engine waits before it looks at a copy again.
const IDLE_POLL: Duration = Duration::from_millis(1);

/// The copy in RAM of a checkpoint that is on the device.
pub(super) enum Spare<B: Backend> {
    Unmade,
    Making(B::Parking),
    Made(B::Parked),
    /// There was no room for it, so it is not made again until the checkpoint must leave.
    Dropped,
}

impl<B: Backend> PrefixCache<B> {
    /// Starts and ends spare copies, and parks a checkpoint that should leave. Says whether there was anything to do.
    pub(super) fn tend_parking(&mut self, backend: &mut B, is_idle: bool) -> Result<bool> {
        if let Some(checkpoint) = self.checkpoints.iter_mut().find(|old| matches!(old.spare, Spare::Making(_))) {
            if matches!(&checkpoint.spare, Spare::Making(parking) if !B::is_parked(parking)) {
                std::thread::sleep(if is_idle { IDLE_POLL } else { Duration::ZERO });
                return Ok(true);
            }
            checkpoint.spare = checkpoint.take_copy(backend)?.map_or(Spare::Dropped, Spare::Made);
            match self.leaving(backend, is_idle).filter(|&index| self.checkpoints[index].has_spare()) {
                Some(index) => self.park(backend, index)?,
                None => self.trim(backend),
            }
            return Ok(true);
        }
        if let Some(index) = self.leaving(backend, is_idle) {
            let checkpoint = &mut self.checkpoints[index];
            if checkpoint.has_spare()
                || checkpoint.mark.length < self.limits.least_parked
                || !checkpoint.begin_copy(backend)?
            {
                self.park(backend, index)?;
            }
            return Ok(true);
        }
        // Where few checkpoints may stay, each will soon leave, perhaps because a request needs its memory at once.
        let is_scarce = self.limits.resident_checkpoints < usize::MAX;
        let has_room = 2 * self.ram_bytes(backend) < self.limits.cache_bytes;
        let next = self.oldest(|old| is_scarce && has_room && old.is_resident() && matches!(old.spare, Spare::Unmade));
        next.map_or(Ok(false), |index| self.checkpoints[index].begin_copy(backend))
    }

    /// The checkpoint that should leave the device, if that holds too many.
    ///
    /// One that its conversation has gone past is the first, although it was used to get there.
    fn leaving(&self, backend: &B, is_idle: bool) -> Option<usize> {
        if self.resident() > self.limits.resident_checkpoints {
            let resident = || self.checkpoints.iter().filter(|checkpoint| checkpoint.is_resident());
            let is_passed = |old: &Checkpoint<B>| resident().any(|new| old.begins(&new.prompt, new.mark.length - 1));
            return self.oldest(|old| old.is_resident() && is_passed(old)).or(self.oldest(Checkpoint::is_resident));
        }
        let is_crowded = is_idle && self.resident() > RECENT && backend.memory_used() > CROWDED;
        self.oldest(|old| is_crowded && old.is_resident())
    }

    /// Parks a checkpoint now, and says whether the device had one. That is the least recently used, of those that have a
    /// spare copy if any has.
    pub(super) fn evict(&mut self, backend: &mut B) -> Result<bool> {
        let Some(index) = self.oldest(Checkpoint::has_spare).or(self.oldest(Checkpoint::is_resident)) else {
            return Ok(false);
        };
        self.park(backend, index).map(|()| true)
    }

    /// Frees the RAM of the spare copy that will be needed last, and says whether there was one.
    pub(super) fn drop_spare(&mut self) -> bool {
        let latest = self.checkpoints.iter_mut().filter(|old| old.has_spare()).max_by_key(|old| old.used);
        latest.map(|checkpoint| checkpoint.spare = Spare::Dropped).is_some()
    }

    /// Moves a checkpoint from the device to RAM, or drops it if it is not worth that.
    fn park(&mut self, backend: &mut B, index: usize) -> Result<()> {
        let checkpoint = &mut self.checkpoints[index];
        checkpoint.backup.recall();
        match (checkpoint.take_copy(backend)?, &checkpoint.place) {
            (Some(parked), _) => checkpoint.place = Place::Host(parked),
            (None, Place::Device(sequence)) if checkpoint.mark.length >= self.limits.least_parked => {
                checkpoint.place = Place::Host(backend.park(sequence)?);
            }
            _ => drop(self.checkpoints.remove(index)),
        }
        self.trim(backend);
        Ok(())
    }
}

impl<B: Backend> Checkpoint<B> {
    fn has_spare(&self) -> bool {
        matches!(self.spare, Spare::Made(_))
    }

    /// Starts its spare copy, and says whether that was possible.
    fn begin_copy(&mut self, backend: &mut B) -> Result<bool> {
        let Place::Device(sequence) = &self.place else { return Ok(false) };
        self.spare = backend.begin_parking(sequence)?.map_or(Spare::Dropped, Spare::Making);
        Ok(matches!(self.spare, Spare::Making(_)))
    }

    /// Its spare copy, after a wait if that is still being made.
    fn take_copy(&mut self, backend: &mut B) -> Result<Option<B::Parked>> {
        match (std::mem::replace(&mut self.spare, Spare::Dropped), &self.place) {
            (Spare::Making(parking), Place::Device(sequence)) => backend.end_parking(sequence, parking).map(Some),
            (Spare::Made(parked), _) => Ok(Some(parked)),
            _ => Ok(None),
        }
    }
}
