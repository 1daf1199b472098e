//! The prefix cache: checkpoints of prompts, on the device or parked in RAM.
//!
//! Recurrent state cannot be rewound, so a request resumes only where a checkpoint was left. A checkpoint holds only
//! state made by prompt chunks, whose bits do not depend on the cuts, so a hit changes no reply. Checkpoints give way
//! to requests: the least recently used is parked, and dropped when RAM's budget is spent.

use std::collections::HashMap;
use std::sync::Arc;

use super::Limits;
use super::backend::{Backend, Result};
use super::disk::{Backup, DiskTier};
use super::parking::Spare;
use crate::prompt::Prompt;

/// The most checkpoints in all, which bounds a search.
const MAX_CHECKPOINTS: usize = 256;
/// A conversation keeps this many of its latest checkpoints however close they are, for retries and edits.
pub(super) const RECENT: usize = 3;

/// A place in a prompt at which to leave a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mark {
    pub length: usize,
    /// Whether other conversations are likely to start from it.
    pub shared: bool,
}

pub(super) enum Place<B: Backend> {
    Device(B::Sequence),
    Host(B::Parked),
}

pub(super) struct Checkpoint<B: Backend> {
    pub prompt: Arc<Prompt>,
    pub mark: Mark,
    /// These come before the place, so that other threads' copies end before its memory is freed.
    pub backup: Backup,
    pub spare: Spare<B>,
    pub place: Place<B>,
    pub used: u64,
}

impl<B: Backend> Checkpoint<B> {
    pub(super) fn begins(&self, prompt: &Prompt, limit: usize) -> bool {
        let length = self.mark.length;
        length <= limit && self.prompt.common_length(prompt, length) == length
    }

    pub(super) fn is_resident(&self) -> bool {
        matches!(self.place, Place::Device(_))
    }
}

pub(super) struct PrefixCache<B: Backend> {
    /// Shortest first.
    pub checkpoints: Vec<Checkpoint<B>>,
    /// After the checkpoints, whose writes must be cut short before it waits for its threads.
    pub disk: Option<DiskTier>,
    pub limits: Limits,
    clock: u64,
    /// The size of the checkpoints' prompts, as of the last count.
    id_bytes: usize,
}

impl<B: Backend> PrefixCache<B> {
    pub(super) fn new(limits: Limits) -> Self {
        Self { checkpoints: Vec::new(), disk: None, limits, clock: 0, id_bytes: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.checkpoints.len()
    }

    /// The best checkpoint to resume from. A prompt's last token is never read as prompt, so it is left out.
    fn best(&self, prompt: &Prompt) -> Option<usize> {
        self.checkpoints.iter().rposition(|checkpoint| checkpoint.begins(prompt, prompt.tokens.len() - 1))
    }

    /// How many of the prompt's tokens need no reading.
    pub(super) fn cached_length(&self, prompt: &Prompt) -> usize {
        self.best(prompt).map_or(0, |index| self.checkpoints[index].mark.length)
    }

    /// Opens a sequence at the prompt's best checkpoint, or at its start, and returns it with its length.
    pub(super) fn resume(&mut self, backend: &mut B, prompt: &Prompt) -> Result<Option<(B::Sequence, usize)>> {
        loop {
            let (sequence, length) = match self.best(prompt) {
                None => (backend.open()?, 0),
                Some(index) => {
                    self.touch(index);
                    let checkpoint = &self.checkpoints[index];
                    let sequence = match &checkpoint.place {
                        Place::Device(sequence) => backend.fork(sequence)?,
                        Place::Host(parked) => backend.restore(parked)?,
                    };
                    (sequence, checkpoint.mark.length)
                }
            };
            if sequence.is_some() || !self.evict(backend)? {
                return Ok(sequence.map(|sequence| (sequence, length)));
            }
        }
    }

    /// Repeats an allocation, making room for it, until it succeeds or no checkpoint is left on the device.
    pub(super) fn allocate<T>(
        &mut self,
        backend: &mut B,
        mut attempt: impl FnMut(&mut B) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        loop {
            let value = attempt(backend)?;
            if value.is_some() || !self.evict(backend)? {
                return Ok(value);
            }
        }
    }

    /// Gives a sequence room for this many tokens, at the checkpoints' expense.
    pub(super) fn reserve(&mut self, backend: &mut B, sequence: &mut B::Sequence, tokens: usize) -> Result<bool> {
        Ok(self.allocate(backend, |backend| Ok(backend.reserve(sequence, tokens)?.then_some(())))?.is_some())
    }

    /// Keeps a copy of a sequence that has read `mark.length` tokens of the prompt.
    pub(super) fn save(
        &mut self,
        backend: &mut B,
        sequence: &B::Sequence,
        prompt: &Arc<Prompt>,
        mark: Mark,
    ) -> Result<()> {
        if self.limits.cache_bytes == 0 || mark.length == 0 {
            return Ok(());
        }
        let same = |old: &Checkpoint<B>| old.mark.length == mark.length && old.begins(prompt, mark.length);
        if let Some(index) = self.checkpoints.iter().position(same) {
            self.checkpoints[index].mark.shared |= mark.shared;
            self.touch(index);
            return Ok(());
        }
        self.thin(prompt, mark.length);
        let copy = match self.limits.resident_checkpoints {
            0 => None,
            _ => self.allocate(backend, |backend| backend.fork(sequence))?,
        };
        let place = match copy {
            Some(copy) => Place::Device(copy),
            None if mark.length < self.limits.least_parked => return Ok(()),
            None if self.make_room(backend, u64::MAX, |_| backend.bytes_to_park(sequence))? => {
                Place::Host(backend.park(sequence)?)
            }
            None => return Ok(()),
        };
        let index = self.checkpoints.partition_point(|old| old.mark.length <= mark.length);
        let (prompt, backup) = (prompt.without_files(), Backup::default());
        self.checkpoints.insert(index, Checkpoint { prompt, mark, backup, spare: Spare::Unmade, place, used: 0 });
        self.touch(index);
        self.trim(backend);
        Ok(())
    }

    /// Where to leave checkpoints when reading the prompt from `start`, ascending. The last is the end of the reading.
    ///
    /// Each mark ends a chunk, and a chunk costs a pass over the weights however short it is. So a mark must save
    /// more than that, and the routine ones along a long prompt fall about where a chunk ends anyway.
    pub(super) fn marks(&self, prompt: &Prompt, start: usize) -> Vec<Mark> {
        let worth = self.limits.chunk_cost;
        let spacing = (2 * self.limits.shared_chunk()).next_multiple_of(self.limits.chunk);
        let end = Mark { length: prompt.tokens.len() - 1, shared: false };
        if self.limits.cache_bytes == 0 {
            return vec![end];
        }
        let turns = &prompt.boundaries;
        let from_end = |back: usize| turns.iter().rev().nth(back).copied();
        let branch = self.checkpoints.iter().map(|old| old.prompt.common_length(prompt, old.mark.length)).max();
        let mut wanted = [
            // The system prompt's end, and the place where this prompt parts from an earlier one.
            (turns.first().copied().filter(|_| turns.len() > 1), true, worth),
            (branch, true, worth),
            // The last message, which may be edited, and the reply, which some templates spell anew as history.
            (from_end(1), false, 2 * worth),
            (from_end(0), false, 8 * worth),
        ];
        wanted.sort_by_key(|&(length, shared, _)| (length, !shared));

        let mut marks = Vec::new();
        let mut last = start;
        let wanted =
            wanted.into_iter().filter_map(|(length, shared, gap)| Some((Mark { length: length?, shared }, gap)));
        for (mark, gap) in wanted.filter(|(mark, _)| mark.length < end.length).chain([(end, 0)]) {
            while mark.length > last + spacing + worth {
                let near = last + spacing - spacing / 4..=last + spacing;
                last = turns.iter().copied().rfind(|turn| near.contains(turn)).unwrap_or(last + spacing);
                marks.push(Mark { length: last, shared: false });
            }
            if mark.length >= last + gap {
                marks.push(mark);
                last = mark.length;
            }
        }
        marks
    }

    pub(super) fn resident(&self) -> usize {
        self.checkpoints.iter().filter(|checkpoint| checkpoint.is_resident()).count()
    }

    fn touch(&mut self, index: usize) {
        self.clock += 1;
        self.checkpoints[index].used = self.clock;
        self.checkpoints[index].backup.touch();
    }

    pub(super) fn oldest(&self, eligible: impl Fn(&Checkpoint<B>) -> bool) -> Option<usize> {
        let indices = (0..self.len()).filter(|&index| eligible(&self.checkpoints[index]));
        indices.min_by_key(|&index| self.checkpoints[index].used)
    }

    /// The RAM that counts toward the budget: what is parked, the checkpoints' token ids, and the disk's buffers.
    pub(super) fn ram_bytes(&self, backend: &B) -> usize {
        backend.parked_bytes() + self.id_bytes + self.disk.as_ref().map_or(0, DiskTier::ram_bytes)
    }

    pub(super) fn count_ids(&mut self) {
        let prompts = self.checkpoints.iter().map(|old| (Arc::as_ptr(&old.prompt), old.prompt.tokens.len()));
        self.id_bytes = self.limits.token_bytes * prompts.collect::<HashMap<_, _>>().values().sum::<usize>();
    }

    /// Drops the least recently used checkpoints until the cache is within its limits.
    pub(super) fn trim(&mut self, backend: &B) {
        loop {
            self.count_ids();
            if self.ram_bytes(backend) > self.limits.cache_bytes && self.drop_spare() {
                continue;
            }
            let oldest = if self.len() > MAX_CHECKPOINTS || self.id_bytes > self.limits.cache_bytes {
                self.oldest(|_| true)
            } else if self.ram_bytes(backend) > self.limits.cache_bytes {
                self.oldest(|checkpoint| !checkpoint.is_resident())
            } else {
                None
            };
            let Some(index) = oldest else { return };
            self.checkpoints.remove(index);
        }
    }

    /// Spaces a conversation's earlier checkpoints in proportion to their distance from its new one, so that a long
    /// conversation does not push out all others. Shared ones stay, and count as used.
    fn thin(&mut self, prompt: &Prompt, length: usize) {
        let earlier: Vec<usize> =
            (0..self.len()).filter(|&index| self.checkpoints[index].begins(prompt, length)).collect();
        let mut above = length;
        for (rank, &index) in earlier.iter().enumerate().rev() {
            let below = rank.checked_sub(1).map_or(0, |rank| self.checkpoints[earlier[rank]].mark.length);
            let mark = self.checkpoints[index].mark;
            if mark.shared {
                self.touch(index);
            } else if rank + RECENT < earlier.len() && above - below <= length - above {
                let old = self.checkpoints.remove(index);
                if let Some(disk) = self.disk.as_mut().filter(|_| mark.length >= self.limits.least_parked) {
                    disk.superseded.push((old.prompt, mark.length));
                }
                continue;
            }
            above = mark.length;
        }
    }
}
