//! One shard's memory for sequences: the headers and pages of its own layers.

use strata_kernels::ops::Page;
use strata_kernels::{Buffer, Device};

use super::layout::{Layout, pages_for};
use super::pages::{OffloadedPages, PageMemory};
use super::sequence::Header;
use crate::runner::error::Result;
use crate::runner::memory::pool::Pool;
use crate::runner::memory::staging::Staging;

/// In its results, `None` means that memory is short for now.
pub(crate) struct SequenceMemory {
    pub(super) device: Device,
    pub(super) layout: Layout,
    context: usize,
    pub pool: Pool,
    offloaded: OffloadedPages,
    page_table: Staging,
}

impl SequenceMemory {
    /// Its sequences take up to `bytes` of the device's memory, as they need it.
    pub fn new(device: &Device, layout: &Layout, context: usize, bytes: usize) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            layout: layout.clone(),
            context,
            pool: Pool::new(device, layout.page_bytes(), bytes / layout.page_bytes(), layout.header_pages(context))?,
            offloaded: OffloadedPages::new(device, layout, context)?,
            page_table: Staging::new(device, pages_for(context) * size_of::<Page>())?,
        })
    }

    /// A header that is zero but for the part that so many tokens have used, which the caller fills.
    pub(super) fn lease_header(&self, tokens: usize) -> Result<Option<Header>> {
        let (layout, context) = (&self.layout, self.context);
        let Some(lease) = self.pool.lease(layout.header_pages(context), self.entitlement(tokens))? else {
            return Ok(None);
        };
        let used = if tokens == 0 { 0 } else { layout.used_header_bytes(tokens) };
        self.device.clear(&lease.memory.slice(used..layout.page_table_offset(context)))?;
        Ok(Some(Header { lease, listed: 0 }))
    }

    /// The page of this index, for a sequence that will have so many tokens.
    pub(super) fn lease_page(&mut self, index: usize, tokens: usize) -> Result<Option<PageMemory>> {
        let entitlement = self.entitlement(tokens);
        let lease_block = || self.pool.lease(1, entitlement);
        if index < self.layout.resident_pages {
            return Ok(lease_block()?.map(PageMemory::resident));
        }
        self.offloaded.lease(&self.layout, lease_block)
    }

    /// Writes entries of a header's page table, and forgets those from `first` on.
    pub(super) fn list_pages(&mut self, header: &mut Header, first: usize, entries: &[Page]) -> Result<()> {
        header.listed = first;
        self.page_table.send(&self.page_table_of(header).slice(first * size_of::<Page>()..), entries)
    }

    pub(super) fn page_table_of(&self, header: &Header) -> Buffer {
        header.lease.memory.slice(self.layout.page_table_offset(self.context)..)
    }

    /// The blocks that a sequence of `tokens` is entitled to: its own, and those of two forks.
    fn entitlement(&self, tokens: usize) -> usize {
        self.layout.device_pages(tokens) + 3 * (self.layout.header_pages(self.context) + 1)
    }
}
