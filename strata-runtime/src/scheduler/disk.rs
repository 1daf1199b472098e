//! When checkpoints go to the disk, and how a request starts from one that is there.
//!
//! One checkpoint is written at a time, from wherever it lies, and one request is fetched at a time, straight into its
//! own sequence. Other threads do both between the scheduler's steps, which only start them and notice their ends.

use std::time::{Duration, Instant, SystemTime};

use flume::{Receiver, RecvTimeoutError};

use super::Scheduler;
use super::backend::{Backend, Result};
use super::cache::{Mark, Place};
use super::task::{Job, State};
use crate::disk::{DiskCache, Entry, Label, Prefix, TransferGuard};
use crate::runner::{Image, Runner};

/// How long a checkpoint waits before it is written. Many are superseded sooner, which spares the disk.
const SETTLING: Duration = Duration::from_secs(2);
/// How often an idle engine looks at the checkpoints that are still to be written.
const IDLE_POLL: Duration = Duration::from_millis(10);
/// How long a step waits for a fetch when nothing else runs.
const FETCH_POLL: Duration = Duration::from_millis(1);
/// A disk that takes longer than this over a fetch, or over the last writes, is not waited for.
const PATIENCE: Duration = Duration::from_secs(60);

/// The prefix cache's dealings with the disk.
pub(super) struct DiskTier {
    files: DiskCache,
    /// The write in progress.
    writing: Option<Receiver<u64>>,
    /// The checkpoints that have been thinned out since the last write began.
    pub superseded: Vec<Prefix>,
}

/// Where a checkpoint stands with the disk.
#[derive(Default)]
pub(super) struct Backup {
    /// When it is to be written, or to be marked as used if it is there already.
    due: Option<Instant>,
    used: Option<SystemTime>,
    /// Held while it is written.
    guard: Option<TransferGuard>,
}

/// A request's sequence while it is filled from the disk.
pub(super) struct Fetch<B: Backend> {
    /// It must end before the sequence's memory is freed.
    guard: TransferGuard,
    sequence: B::Sequence,
    length: usize,
    result: Receiver<Option<(Label, u64)>>,
    started: Instant,
}

impl DiskTier {
    pub fn ram_bytes(&self) -> usize {
        self.files.ram_bytes
    }
}

impl Backup {
    pub fn touch(&mut self) {
        self.used = Some(SystemTime::now());
        self.due.get_or_insert_with(|| Instant::now() + SETTLING);
    }

    /// Takes the checkpoint's memory back before it moves. A write that this cuts short starts again.
    pub fn recall(&mut self) {
        if self.guard.take().is_some() {
            self.due = Some(Instant::now());
        }
    }
}

impl<B: Backend> Scheduler<'_, B> {
    /// A checkpoint on the disk that saves the job enough more than any in memory.
    pub(super) fn find_on_disk(&self, job: &Job) -> Option<Entry> {
        let disk = self.cache.disk.as_ref().filter(|_| job.prefix_cache && job.prompt_logprobs.is_none())?;
        let least = self.cache.cached_length(&job.prompt) + self.limits.least_parked.max(1);
        disk.files.find(&job.prompt, least..job.prompt.tokens.len())
    }

    /// Gives up the fetch in progress, so that an older request can have its memory.
    pub(super) fn requeue_fetch(&mut self) {
        if let Some(index) = self.fetching() {
            self.tasks[index].state = State::Queued;
            self.tasks[index].on_disk = self.find_on_disk(&self.tasks[index].job);
            self.short_of_memory = true;
        }
    }

    fn fetching(&self) -> Option<usize> {
        self.tasks.iter().position(|task| matches!(task.state, State::Fetching(_)))
    }
}

impl Scheduler<'_, Runner> {
    pub(crate) fn use_disk(&mut self, files: Option<DiskCache>) {
        self.cache.disk = files.map(|files| DiskTier { files, writing: None, superseded: Vec::new() });
    }

    /// Starts and ends transfers, and says how long an idle engine may sleep before this is called again.
    pub(crate) fn tend_disk(&mut self) -> Result<Option<Duration>> {
        if self.cache.disk.is_none() {
            return Ok(None);
        }
        if self.chunk.is_none() {
            self.end_fetch()?;
            self.start_fetch()?;
        }
        // In a cache that is small for its load, checkpoints would be dropped while they wait.
        let is_pressed = 2 * self.totals.unsaved_checkpoints > self.cache.len()
            && 2 * self.cache.ram_bytes(self.backend) > self.limits.cache_bytes;
        self.write_next(Instant::now() + if is_pressed { SETTLING } else { Duration::ZERO }, Duration::ZERO)?;
        self.publish();
        Ok((self.totals.unsaved_checkpoints > 0).then_some(IDLE_POLL))
    }

    /// Writes all that is left to write, before the engine stops.
    pub(crate) fn flush(&mut self) -> Result<()> {
        self.tasks.clear();
        self.chunk = None;
        let started = Instant::now();
        while self.write_next(started + SETTLING, IDLE_POLL)? && started.elapsed() < PATIENCE {}
        Ok(())
    }

    /// Waits a while for the write in progress, and then starts on the latest checkpoint that is due by `time`. Says
    /// whether anything is being written.
    fn write_next(&mut self, time: Instant, wait: Duration) -> Result<bool> {
        let (Some(disk), checkpoints) = (&mut self.cache.disk, &mut self.cache.checkpoints) else { return Ok(false) };
        if let Some(result) = disk.writing.as_ref().map(|writing| writing.recv_timeout(wait))
            && result != Err(RecvTimeoutError::Timeout)
        {
            self.totals.disk_written_bytes += result.unwrap_or(0);
            checkpoints.iter_mut().for_each(|checkpoint| checkpoint.backup.guard = None);
            disk.writing = None;
        }
        // A checkpoint that is not worth parking is not worth a file.
        let mut unsaved: Vec<_> = (checkpoints.iter_mut())
            .filter(|checkpoint| checkpoint.backup.due.is_some() && checkpoint.mark.length >= self.limits.least_parked)
            .collect();
        self.totals.unsaved_checkpoints = unsaved.len() + usize::from(disk.writing.is_some());
        unsaved.retain(|checkpoint| disk.writing.is_none() && checkpoint.backup.due <= Some(time));
        if let Some(checkpoint) = unsaved.into_iter().max_by_key(|checkpoint| checkpoint.used) {
            let Mark { length, shared } = checkpoint.mark;
            let image = match &checkpoint.place {
                Place::Device(sequence) => self.backend.image(sequence, length)?,
                Place::Host(parked) => Image::of_parked(parked),
            };
            let used = checkpoint.backup.used.unwrap_or_else(SystemTime::now);
            let (prefix, superseded) = ((checkpoint.prompt.clone(), length), std::mem::take(&mut disk.superseded));
            let (guard, writing) = disk.files.write(prefix, image, shared, used, superseded);
            (checkpoint.backup.due, checkpoint.backup.guard, disk.writing) = (None, Some(guard), Some(writing));
        }
        Ok(disk.writing.is_some())
    }

    fn next_to_fetch(&self) -> Option<usize> {
        self.tasks.iter().position(|task| matches!(task.state, State::Queued) && task.on_disk.is_some())
    }

    /// Gives the oldest request that waits for the disk a sequence, and has the rest of its checkpoint read into that.
    fn start_fetch(&mut self) -> Result<()> {
        if self.fetching().is_some() || self.next_to_fetch().is_none() {
            return Ok(());
        }
        // The next step would give any memory that has come free to a younger request.
        self.retire()?;
        self.unpark()?;
        let has_place = !self.short_of_memory && self.running() < self.limits.parallel;
        let Some(index) = self.next_to_fetch().filter(|_| has_place) else { return Ok(()) };
        // Another request may have brought the checkpoint into memory meanwhile.
        self.tasks[index].on_disk = self.find_on_disk(&self.tasks[index].job);
        if self.tasks[index].on_disk.is_none() {
            return Ok(());
        }
        let started = Instant::now();
        let (sequence, cached) = self.cache.resume(self.backend, &self.tasks[index].job.prompt)?.unzip();
        if self.place(index, sequence)?
            && let task = &mut self.tasks[index]
            && let (Some(sequence), Some(entry), Some(disk)) =
                (task.take_sequence(), task.on_disk.take(), &self.cache.disk)
        {
            let (length, image) = (entry.length, self.backend.image(&sequence, entry.length)?);
            let (guard, result) = disk.files.read(entry, cached.unwrap_or(0), image);
            task.state = State::Fetching(Fetch { guard, sequence, length, result, started });
        }
        Ok(())
    }

    /// Starts the request whose fetch has ended. After a miss it is queued again, for its next best checkpoint.
    fn end_fetch(&mut self) -> Result<()> {
        let Some(index) = self.fetching() else { return Ok(()) };
        let wait = if self.running() == 1 { FETCH_POLL } else { Duration::ZERO };
        let task = &mut self.tasks[index];
        let State::Fetching(fetch) = std::mem::replace(&mut task.state, State::Queued) else { return Ok(()) };
        match fetch.result.recv_timeout(wait) {
            Err(RecvTimeoutError::Timeout) if fetch.started.elapsed() < PATIENCE => task.state = State::Fetching(fetch),
            Ok(Some((label, bytes))) => {
                let (Fetch { guard, mut sequence, length, started, .. }, prompt) = (fetch, task.job.prompt.clone());
                drop(guard);
                self.totals.disk_read_bytes += bytes;
                self.totals.disk_read_time += started.elapsed();
                sequence.advance_to(&prompt.tokens[..length], label.position);
                self.cache.save(self.backend, &sequence, &prompt, Mark { length, shared: label.shared })?;
                self.start(index, Some(sequence), length)?;
            }
            missed => {
                self.short_of_memory = false;
                self.tasks[index].on_disk = missed.ok().and_then(|_| self.find_on_disk(&self.tasks[index].job));
            }
        }
        Ok(())
    }
}
