//! The memory of pages. A sequence's first pages are *resident*, wholly on the device. In later, *offloaded* ones only the pooled
//! keys are, and the keys and values lie in pinned RAM, since sparse attention reads few of them for a token.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use strata_kernels::Device;
use strata_kernels::ops::{self, PAGE_TOKENS, Page};

use super::layout::{Layout, pages_for};
use crate::runner::error::Result;
use crate::runner::memory::pool::{Lease, Pool};

/// A chunk swaps in offloaded pages if it has a row for every so many tokens. Shorter ones read less by reading in place.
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

    pub fn is_offloaded(&self) -> bool {
        self.pooled.is_some()
    }

    pub fn entry(&self, layout: &Layout) -> Page {
        let pooled_keys = match &self.pooled {
            Some((block, place)) => block.lease.at(place * layout.pooled_bytes),
            None => self.lease.at(layout.keys_values_bytes),
        };
        Page { keys_values: self.lease.at(0), pooled_keys }
    }

    /// The address and size of its keys and values, and of its pooled keys.
    pub fn parts(&self, layout: &Layout) -> [(*mut u8, usize); 2] {
        let Page { keys_values, pooled_keys } = self.entry(layout);
        [(keys_values, layout.keys_values_bytes), (pooled_keys, layout.pooled_bytes)]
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
    room: *mut u8,
    stride: usize,
    /// Each offloaded page up to the chunk's end, and the first that the chunk writes.
    pages: Vec<Page>,
    first_written: usize,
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

    /// `pages` has the sequence's true entries.
    pub fn new(device: &Device, layout: &Layout, tokens: Range<usize>, pages: &[Page], room: *mut u8) -> Self {
        let first_written = (tokens.start / PAGE_TOKENS as usize).saturating_sub(layout.resident_pages);
        let pages = pages[layout.resident_pages..pages_for(tokens.end)].to_vec();
        Self { device: device.clone(), room, stride: layout.layer_page_bytes, pages, first_written }
    }

    /// The entries that stand for the offloaded pages during the chunk.
    pub fn entries(&self) -> Vec<Page> {
        let swapped =
            |(index, page): (usize, &Page)| Page { keys_values: self.room.wrapping_add(index * self.stride), ..*page };
        self.pages.iter().enumerate().map(swapped).collect()
    }

    /// Calls `run` to queue an operation, between the copies of its layer in and out.
    pub fn supply(&self, op: &ops::Attention, run: impl FnOnce() -> Result<()>) -> Result<()> {
        let bytes = ops::Attention::page_bytes(op.kv_heads, op.head_width, op.cache);
        let places = |first: usize| {
            let place = |page: &Page| page.keys_values.wrapping_add(op.page_offset);
            self.pages.iter().zip(self.entries()).skip(first).map(move |(page, swapped)| (place(page), place(&swapped)))
        };
        let first_needed = if op.output.is_null() { self.first_written } else { 0 };
        // SAFETY: each is one layer's part of a page of the chunk's sequence and of its copy, used by this queue alone.
        places(first_needed).try_for_each(|(in_ram, swapped)| unsafe { self.device.copy(swapped, in_ram, bytes) })?;
        run()?;
        // SAFETY: as above. The pages that the chunk writes are shared with no other sequence.
        Ok(places(self.first_written)
            .try_for_each(|(in_ram, swapped)| unsafe { self.device.copy(in_ram, swapped, bytes) })?)
    }
}
