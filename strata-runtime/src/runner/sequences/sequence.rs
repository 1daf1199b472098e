//! What the model remembers of one text, and copies of it on the device and in RAM.
//!
//! A page that a sequence has filled is never written again, so copies share it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use strata_kernels::ops::PAGE_TOKENS;

use super::pages::PageMemory;
use crate::runner::memory::pool::Lease;

/// Each shard's layers of one page.
pub(super) type WholePage = Vec<PageMemory>;

/// A sequence on the device. Dropping it frees its memory.
pub struct Sequence {
    pub(crate) cursor: Cursor,
    /// One for each shard.
    pub(super) headers: Vec<Header>,
    pub(super) pages: Vec<Arc<Paired<WholePage, HostBytes>>>,
    /// Set while a window changes its state, and so for good if that window fails.
    pub(crate) is_spoiled: bool,
}

/// One shard's state of a sequence, and its table of pages.
pub(super) struct Header {
    pub lease: Lease,
    /// How many of the pages the table lists.
    pub listed: usize,
}

/// A copy of a sequence in RAM. Copies of one conversation share their full pages.
pub struct Parked {
    pub(super) cursor: Cursor,
    pub(super) header: Arc<HostBytes>,
    pub(super) pages: Vec<Arc<Paired<HostBytes, WholePage>>>,
}

/// How far a sequence has come.
#[derive(Clone, Default)]
pub(crate) struct Cursor {
    pub length: usize,
    /// The next token's position, which falls behind its index after a picture.
    pub position: u32,
    /// The last two tokens.
    pub recent: Vec<u32>,
    /// The index of the first sampled token, once there has been a generated window.
    pub answer_start: Option<usize>,
    pub kept_drafts: u32,
}

/// A page in one kind of memory, which knows its copy in the other kind while that lives.
pub(super) struct Paired<Here, There> {
    pub memory: Here,
    copy: Mutex<Weak<Paired<There, Here>>>,
}

/// Bytes that count toward the `total` of all parked sequences.
pub(super) struct HostBytes {
    pub bytes: Vec<u8>,
    pub total: Arc<AtomicUsize>,
}

impl Drop for HostBytes {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes.len(), Ordering::Relaxed);
    }
}

impl<Here, There> Paired<Here, There> {
    pub fn new(memory: Here) -> Arc<Self> {
        Arc::new(Self { memory, copy: Mutex::default() })
    }

    pub fn copy(&self) -> Option<Arc<Paired<There, Here>>> {
        self.copy.lock().unwrap_or_else(PoisonError::into_inner).upgrade()
    }

    pub fn pair(self: &Arc<Self>, copy: &Arc<Paired<There, Here>>) {
        *self.copy.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(copy);
        *copy.copy.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(self);
    }
}

impl Cursor {
    /// Moves past `tokens`, leaving the position to the caller.
    pub fn push(&mut self, tokens: &[u32]) {
        self.length += tokens.len();
        self.recent.extend(&tokens[tokens.len().saturating_sub(2)..]);
        self.recent.drain(..self.recent.len().saturating_sub(2));
    }

    pub fn full_pages(&self) -> usize {
        self.length / PAGE_TOKENS as usize
    }
}

impl Sequence {
    /// The tokens that it has read.
    pub fn len(&self) -> usize {
        self.cursor.length
    }

    /// Whether it has read nothing.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Records that its memory has been filled with the state after this prompt, of which it held the start.
    pub(crate) fn advance_to(&mut self, prompt: &[u32], position: u32) {
        self.cursor.push(&prompt[self.len()..]);
        self.cursor.position = position;
    }

    /// The tokens that its pages have room for.
    pub(crate) fn capacity(&self) -> usize {
        self.pages.len() * PAGE_TOKENS as usize
    }
}

impl Parked {
    /// The tokens that the sequence had read.
    pub fn len(&self) -> usize {
        self.cursor.length
    }

    /// Whether it had read nothing.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The recurrent state and then each page, as one device holds them, however many share the model.
    pub fn contents(&self) -> impl Iterator<Item = &[u8]> {
        [&*self.header].into_iter().chain(self.pages.iter().map(|page| &page.memory)).map(|host| &host.bytes[..])
    }
}
