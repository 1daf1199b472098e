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
            let Some(index) = self.keep_or_drop(backend, index)? else { return Ok(true) };
            let checkpoint = &mut self.checkpoints[index];
            if checkpoint.has_spare() || !checkpoint.begin_copy(backend)? {
                self.park(backend, index)?;
            }
            return Ok(true);
        }
        // Where few checkpoints may stay, each will soon leave, perhaps because a request needs its memory at once.
        let is_scarce = self.limits.resident_checkpoints < usize::MAX;
        let has_room = 2 * self.ram_bytes(backend) < self.limits.cache_bytes;
        let next = self.oldest(|old| is_scarce && has_room && old.is_resident() && matches!(old.spare, Spare::Unmade));
        let Some(index) = next else { return Ok(false) };
        if self.ram_bytes(backend) + self.checkpoints[index].bytes_to_park(backend)? > self.limits.cache_bytes {
            self.checkpoints[index].spare = Spare::Dropped;
            return Ok(true);
        }
        self.checkpoints[index].begin_copy(backend)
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
        let Some(index) = self.keep_or_drop(backend, index)? else { return Ok(()) };
        let checkpoint = &mut self.checkpoints[index];
        checkpoint.backup.recall();
        if let Some(parked) = checkpoint.take_copy(backend)? {
            checkpoint.place = Place::Host(parked);
        } else if let Place::Device(sequence) = &checkpoint.place {
            checkpoint.place = Place::Host(backend.park(sequence)?);
        }
        self.trim(backend);
        Ok(())
    }

    /// Finds RAM for a checkpoint that must leave the device, and gives its new index. If that fails or would not be worth
    /// the copying, it is dropped.
    fn keep_or_drop(&mut self, backend: &B, index: usize) -> Result<Option<usize>> {
        let Checkpoint { used, mark, ref spare, .. } = self.checkpoints[index];
        let find =
            |cache: &Self| cache.checkpoints.iter().position(|one| one.used == used).expect("only older ones go");
        let bytes = |cache: &Self| cache.checkpoints[find(cache)].bytes_to_park(backend);
        let is_kept = matches!(spare, Spare::Making(_) | Spare::Made(_))
            || mark.length >= self.limits.least_parked && self.make_room(backend, used, bytes)?;
        let index = find(self);
        if !is_kept {
            self.checkpoints.remove(index);
            self.trim(backend);
        }
        Ok(is_kept.then_some(index))
    }

    /// Frees the RAM for a copy, at the cost of spare copies and of parked checkpoints that were last `used` earlier. Says
    /// whether that was possible. The copy's `bytes` grow as others that share its pages go.
    pub(super) fn make_room(&mut self, backend: &B, used: u64, bytes: impl Fn(&Self) -> Result<usize>) -> Result<bool> {
        loop {
            let Some(room) = self.limits.cache_bytes.checked_sub(bytes(self)?) else { return Ok(false) };
            if self.ram_bytes(backend) <= room {
                return Ok(true);
            }
            if !self.drop_spare() {
                let Some(index) = self.oldest(|old| !old.is_resident() && old.used < used) else { return Ok(false) };
                self.checkpoints.remove(index);
                self.count_ids();
            }
        }
    }
}

impl<B: Backend> Checkpoint<B> {
    fn has_spare(&self) -> bool {
        matches!(self.spare, Spare::Made(_))
    }

    fn bytes_to_park(&self, backend: &B) -> Result<usize> {
        if let Place::Device(sequence) = &self.place { backend.bytes_to_park(sequence) } else { Ok(0) }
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
