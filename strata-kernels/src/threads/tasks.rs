//! Numbered tasks that any thread may take, each once, and the count of those that are not finished.

use super::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

/// Keeps a value that one thread changes away from the cache lines that others poll.
#[repr(align(128))]
pub(super) struct Apart<T>(pub(super) T);

/// One task in the high half of a queue.
const ONE_TASK: u64 = 1 << 32;

pub(super) struct Tasks {
    /// Each is a range of tasks: the first in the low half, and how many in the high half.
    queues: Vec<Apart<AtomicU64>>,
    unfinished: Apart<AtomicUsize>,
}

impl Tasks {
    pub(super) fn new(queues: usize) -> Self {
        Self { queues: (0..queues).map(|_| Apart(AtomicU64::new(0))).collect(), unfinished: Apart(AtomicUsize::new(0)) }
    }

    pub(super) fn queues(&self) -> usize {
        self.queues.len()
    }

    /// Shares `0..count` among the queues, in order. All earlier tasks must be finished.
    ///
    /// A thread that takes one of them sees all that was written before this call.
    pub(super) fn deal(&self, count: usize) {
        let (tasks, queues) = (u64::from(u32::try_from(count).expect("a loop's length")), self.queues.len() as u64);
        self.unfinished.0.store(count, Ordering::Relaxed);
        for (queue, place) in self.queues.iter().zip(0..) {
            let (first, end) = (tasks * place / queues, tasks * (place + 1) / queues);
            queue.0.store(first + (end - first) * ONE_TASK, Ordering::Release);
        }
    }

    pub(super) fn has_any(&self, queue: usize) -> bool {
        self.queues[queue].0.load(Ordering::Relaxed) >= ONE_TASK
    }

    /// Takes a queue's first task, or else its last.
    pub(super) fn take(&self, queue: usize, from_front: bool) -> Option<usize> {
        let shorten = |range: u64| Some(range.checked_sub(ONE_TASK)? + u64::from(from_front));
        let range = self.queues[queue].0.fetch_update(Ordering::Acquire, Ordering::Relaxed, shorten).ok()?;
        Some((range % ONE_TASK + if from_front { 0 } else { range / ONE_TASK - 1 }) as usize)
    }

    /// Counts some tasks as finished, and says whether they were the last. If so, this thread sees what all wrote.
    pub(super) fn finish(&self, count: usize) -> bool {
        count > 0 && self.unfinished.0.fetch_sub(count, Ordering::AcqRel) == count
    }

    /// If they are, this thread sees what all of them wrote.
    pub(super) fn are_finished(&self) -> bool {
        self.unfinished.0.load(Ordering::Acquire) == 0
    }
}
