//! Turns each request into one job for all threads. The first to see a request reads it, and if that thread is paused,
//! another does.

use std::sync::{Arc, PoisonError};

use super::spin;
use super::sync::RwLock;
use super::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use super::takeover::PATIENCE;

/// A job, and the number of the request that it answers.
type Posting<J> = Arc<(u32, J)>;

/// Request 0 counts as answered at the start. Each later one differs from the last, and comes only after its answer.
pub(crate) struct Board<J> {
    /// The latest request that some thread has begun to read.
    claimed: AtomicU32,
    /// How many jobs have been posted in the high half, and the latest one's request in the low half.
    posted: AtomicU64,
    latest: RwLock<Option<Posting<J>>>,
}

impl<J> Board<J> {
    pub(crate) fn new() -> Self {
        Self { claimed: AtomicU32::new(0), posted: AtomicU64::new(0), latest: RwLock::new(None) }
    }

    /// The latest job, which `read` makes if the one for `request` is missing.
    ///
    /// A slow `read` may overlap the writing of the next request. It must withstand that, and its result is dropped.
    pub(crate) fn job(&self, request: &AtomicU32, read: impl FnOnce() -> J) -> Option<Posting<J>> {
        // A request that is not posted has no answer. So it stays as it is until `posted` changes.
        let before = self.posted.load(Ordering::Acquire);
        let request = request.load(Ordering::Acquire);
        let has_changed = || self.posted.load(Ordering::Acquire) != before;
        let is_first = || self.claimed.swap(request, Ordering::Relaxed) != request;
        if before as u32 != request && (is_first() || !spin::for_at_most(PATIENCE, has_changed)) {
            let mut posting = Some(Arc::new((request, read())));
            let mut latest = self.latest.write().unwrap_or_else(PoisonError::into_inner);
            if !has_changed() {
                // The last job is freed after the lock is.
                std::mem::swap(&mut *latest, &mut posting);
                self.posted.store(((before >> 32) + 1) << 32 | u64::from(request), Ordering::Release);
            }
        }
        self.latest.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
