//! The memory of the KV cache's pages.
//!
//! A sequence's first pages are *resident*, which is wholly on the device. Later ones are *offloaded*: their keys and
//! values lie in pinned RAM, since sparse attention reads few of them for a token, and only their pooled keys stay.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use strata_kernels::ops::{self, PAGE_TOKENS, Page};
use strata_kernels::{Buffer, Device};

use super::layout::{Layout, pages_for};
use crate::runner::error::Result;
use crate::runner::memory::pool::{Lease, Pool};

/// A chunk swaps in offloaded pages if it has a row for every so many tokens. Shorter ones read less in place.
const TOKENS_A_SWAPPING_ROW: usize = 4096;

pub(crate) struct PageMemory {
    /// The whole of a resident page, or the keys and values of an offloaded one.
    lease: Lease,
    /// An offloaded page's place in a block of pooled keys.
    pooled: Option<(Arc<PooledBlock>, usize)>,
}

/// A block of the device's pool that holds the pooled keys of several offloaded pages.
struct PooledBlock {
    lease: Lease,
    /// A bit for each place in use.
    used: AtomicU64,
}

impl PageMemory {
    pub fn resident(lease: Lease) -> Self {
        Self { lease, pooled: None }
    }

    pub fn entry(&self, layout: &Layout) -> Page {
        let [keys_values, pooled_keys] = self.parts(layout).map(|part| part.pointer());
        Page { keys_values, pooled_keys }
    }

    /// Its keys and values, and its pooled keys.
    pub fn parts(&self, layout: &Layout) -> [Buffer; 2] {
        let pooled_keys = match &self.pooled {
            Some((block, place)) => block.lease.memory.part(place * layout.pooled_bytes, layout.pooled_bytes),
            None => self.lease.memory.part(layout.keys_values_bytes, layout.pooled_bytes),
        };
        [self.lease.memory.slice(..layout.keys_values_bytes), pooled_keys]
    }
}

impl Drop for PageMemory {
    fn drop(&mut self) {
        if let Some((block, place)) = &self.pooled {
            block.used.fetch_and(!(1 << place), Ordering::Relaxed);
        }
    }
}

/// Where offloaded pages come from.
pub(crate) struct OffloadedPages {
    host: Pool,
    blocks: Vec<Weak<PooledBlock>>,
}

impl OffloadedPages {
    /// RAM is pinned as it is needed, for up to two sequences of the whole context.
    pub fn new(device: &Device, layout: &Layout, context: usize) -> Result<Self> {
        let pages = 2 * (layout.offloaded_pages(context) + 1);
        Ok(Self { host: Pool::in_host_memory(device, layout.keys_values_bytes, pages)?, blocks: Vec::new() })
    }

    /// `lease_block` is asked for a block of the device's pool if no earlier one has a place left.
    pub fn lease(
        &mut self,
        layout: &Layout,
        lease_block: impl FnOnce() -> Result<Option<Lease>>,
    ) -> Result<Option<PageMemory>> {
        let Some(lease) = self.host.lease(1, 0)? else { return Ok(None) };
        self.blocks.retain(|block| block.strong_count() > 0);
        let free_place = |block: &PooledBlock| block.used.load(Ordering::Relaxed).trailing_ones() as usize;
        let roomy = self
            .blocks
            .iter()
            .filter_map(Weak::upgrade)
            .find(|block| free_place(block) < layout.offloaded_pages_a_block());
        let block = match roomy {
            Some(block) => block,
            None => {
                let Some(lease) = lease_block()? else { return Ok(None) };
                let block = Arc::new(PooledBlock { lease, used: 0.into() });
                self.blocks.push(Arc::downgrade(&block));
                block
            }
        };
        let place = free_place(&block);
        block.used.fetch_or(1 << place, Ordering::Relaxed);
        Ok(Some(PageMemory { lease, pooled: Some((block, place)) }))
    }
}

/// Brings a long chunk its sequence's offloaded pages, one layer at a time.
///
/// The swapped pages start one layer's bytes apart, so they overlap, but never within the one layer that is there.
pub(crate) struct PageSwap {
    device: Device,
    /// Each offloaded page up to the chunk's end.
    pages: Vec<SwappedPage>,
    /// The first of them that the chunk writes.
    first_written: usize,
}

struct SwappedPage {
    in_ram: Buffer,
    on_device: Buffer,
    pooled_keys: Buffer,
}

impl PageSwap {
    /// The memory that a chunk of these tokens needs, which is none if it should not swap.
    pub fn bytes(layout: &Layout, tokens: Range<usize>) -> usize {
        match layout.offloaded_pages(tokens.end) {
            pages @ 1.. if tokens.len() * TOKENS_A_SWAPPING_ROW >= tokens.end => {
                pages * layout.layer_page_bytes + layout.keys_values_bytes
            }
            _ => 0,
        }
    }

    /// `pages` are all of the sequence's, and `room` has the size that [`Self::bytes`] gives.
    pub fn new<'a>(
        device: &Device,
        layout: &Layout,
        tokens: Range<usize>,
        pages: impl Iterator<Item = &'a PageMemory>,
        room: &Buffer,
    ) -> Self {
        let first_written = (tokens.start / PAGE_TOKENS as usize).saturating_sub(layout.resident_pages);
        let pages = pages.take(pages_for(tokens.end)).skip(layout.resident_pages).enumerate().map(|(index, page)| {
            let [in_ram, pooled_keys] = page.parts(layout);
            SwappedPage { on_device: room.part(index * layout.layer_page_bytes, in_ram.bytes()), in_ram, pooled_keys }
        });
        Self { device: device.clone(), pages: pages.collect(), first_written }
    }

    /// The entries that stand for the offloaded pages during the chunk.
    pub fn entries(&self) -> Vec<Page> {
        let entry = |page: &SwappedPage| Page {
            keys_values: page.on_device.pointer(),
            pooled_keys: page.pooled_keys.pointer(),
        };
        self.pages.iter().map(entry).collect()
    }

    /// Calls `run` to queue an operation, between the copies of its layer in and out.
    pub fn around(&self, op: &ops::Attention, run: impl FnOnce() -> Result<()>) -> Result<()> {
        let bytes = ops::Attention::page_bytes(op.kv_heads, op.head_width, op.cache);
        let layer = |page: &Buffer| page.part(op.page_offset, bytes);
        let first_needed = if op.output.is_null() { self.first_written } else { 0 };
        for page in &self.pages[first_needed..] {
            self.device.copy(&layer(&page.on_device), &layer(&page.in_ram))?;
        }
        run()?;
        // The pages that the chunk writes are shared with no other sequence.
        for page in &self.pages[self.first_written..] {
            self.device.copy(&layer(&page.in_ram), &layer(&page.on_device))?;
        }
        Ok(())
    }
}
