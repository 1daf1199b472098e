//! Gives sequences their memory, and copies them on the device and to and from RAM.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use strata_kernels::ops::{PAGE_TOKENS, Page, Row};
use strata_kernels::{Buffer, Device};

use super::image::{Image, Part};
use super::layout::{Layout, pages_for};
use super::pages::{OffloadedPages, PageMemory, PageSwap};
use super::sequence::{Cursor, HostBytes, Paired, Parked, Sequence};
use crate::runner::error::{Result, RunnerError, require};
use crate::runner::memory::pool::Pool;
use crate::runner::memory::staging::Staging;

/// In its results, `None` and `false` mean that memory is short for now.
pub(crate) struct SequenceStore {
    device: Device,
    layout: Layout,
    context: usize,
    pub pool: Pool,
    offloaded: OffloadedPages,
    page_table: Staging,
    parked_bytes: Arc<AtomicUsize>,
}

impl SequenceStore {
    /// A store whose sequences take up to `bytes` of the device's memory, as they need it.
    pub fn new(device: &Device, layout: &Layout, context: usize, bytes: usize) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            layout: layout.clone(),
            context,
            pool: Pool::new(device, layout.page_bytes(), bytes / layout.page_bytes(), layout.header_pages(context))?,
            offloaded: OffloadedPages::new(device, layout, context)?,
            page_table: Staging::new(device, pages_for(context) * size_of::<Page>())?,
            parked_bytes: Arc::default(),
        })
    }

    pub fn open(&mut self) -> Result<Option<Sequence>> {
        self.empty_sequence(Cursor::default())
    }

    pub fn reserve(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<bool> {
        self.check(sequence)?;
        let tokens = tokens.min(self.context);
        let pages = (sequence.pages.len()..pages_for(tokens)).map(|index| self.lease_page(index, tokens).transpose());
        let Some(pages) = pages.collect::<Option<Result<Vec<_>>>>().transpose()? else { return Ok(false) };
        for page in pages {
            // Kernels may read past a sequence's end and weigh that by zero, so it must hold numbers.
            page.parts(&self.layout).iter().try_for_each(|part| self.device.clear(part))?;
            sequence.pages.push(Paired::new(page));
        }
        Ok(true)
    }

    pub fn fork(&mut self, sequence: &Sequence) -> Result<Option<Sequence>> {
        self.check(sequence)?;
        let Some(mut fork) = self.empty_sequence(sequence.cursor.clone())? else { return Ok(None) };
        fork.pages.extend_from_slice(&sequence.pages[..sequence.cursor.full_pages()]);
        if fork.capacity() < sequence.len() {
            let Some(page) = self.lease_page(fork.pages.len(), sequence.len())? else { return Ok(None) };
            self.copy_page(&page, &sequence.pages[fork.pages.len()].memory)?;
            fork.pages.push(Paired::new(page));
        }
        self.device.copy(&self.used_header(&fork), &self.used_header(sequence))?;
        Ok(Some(fork))
    }

    pub fn park(&mut self, sequence: &Sequence) -> Result<Parked> {
        self.check(sequence)?;
        let mut pages = Vec::new();
        for (index, page) in sequence.pages[..pages_for(sequence.len())].iter().enumerate() {
            let copy = match page.copy() {
                Some(copy) => copy,
                None => Paired::new(self.download(&page.memory.parts(&self.layout))?),
            };
            if index < sequence.cursor.full_pages() {
                page.pair(&copy);
            }
            pages.push(copy);
        }
        let header = self.download(&[self.used_header(sequence)])?.into();
        Ok(Parked { cursor: sequence.cursor.clone(), header, pages })
    }

    pub fn restore(&mut self, parked: &Parked) -> Result<Option<Sequence>> {
        require(Arc::ptr_eq(&parked.header.total, &self.parked_bytes), "the sequence was parked by another runner")?;
        let Some(mut sequence) = self.empty_sequence(parked.cursor.clone())? else { return Ok(None) };
        let mut missing = Vec::new();
        for (index, page) in parked.pages.iter().enumerate() {
            sequence.pages.push(match page.copy() {
                Some(copy) => copy,
                None => {
                    let Some(page) = self.lease_page(index, parked.len())? else { return Ok(None) };
                    missing.push(index);
                    Paired::new(page)
                }
            });
        }
        for index in missing {
            self.upload(&sequence.pages[index].memory.parts(&self.layout), &parked.pages[index].memory)?;
            if index < parked.cursor.full_pages() {
                parked.pages[index].pair(&sequence.pages[index]);
            }
        }
        self.upload(&[self.used_header(&sequence)], &parked.header)?;
        Ok(Some(sequence))
    }

    /// The memory that a sequence uses at this length, which is its own or one that it has reserved room for.
    pub fn image(&self, sequence: &Sequence, length: usize) -> Result<Image> {
        self.check(sequence)?;
        let header = Part::Device(sequence.header.memory.slice(..self.layout.used_header_bytes(length)));
        let pages = sequence.pages[..pages_for(length)].iter();
        let pages = pages.map(|page| page.memory.parts(&self.layout).map(Part::Device).into()).collect();
        let (position, ready) = (sequence.cursor.position, Some(self.device.fence()?));
        Ok(Image::new(header, pages, length / PAGE_TOKENS as usize, position, ready))
    }

    /// Lengthens a sequence without running anything. Its new pages are copies of its full ones, in turn.
    pub fn skip(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<()> {
        require(sequence.cursor.answer_start.is_none(), "a skip cannot follow generated tokens in a sequence")?;
        let end = sequence.len().saturating_add(tokens);
        self.prepare(sequence, end)?;
        let sources = sequence.pages[..sequence.cursor.full_pages()].iter().cycle();
        let targets = sequence.pages[pages_for(sequence.len())..pages_for(end)].iter();
        targets.zip(sources).try_for_each(|(target, source)| self.copy_page(&target.memory, &source.memory))?;
        sequence.cursor.length = end;
        sequence.cursor.position += tokens as u32;
        Ok(())
    }

    pub fn parked_bytes(&self) -> usize {
        self.parked_bytes.load(Ordering::Relaxed)
    }

    /// Readies a sequence for a window that takes it to `end`, and gives what its rows have in common.
    pub fn prepare(&mut self, sequence: &mut Sequence, end: usize) -> Result<Row> {
        if end > self.context {
            return Err(RunnerError::ContextOverflow { tokens: end, context: self.context });
        }
        if !self.reserve(sequence, end)? {
            return Err(RunnerError::NoSequenceMemory);
        }
        if sequence.listed < sequence.pages.len() {
            let entries: Vec<_> =
                sequence.pages[sequence.listed..].iter().map(|page| page.memory.entry(&self.layout)).collect();
            self.list_pages(sequence, sequence.listed, &entries)?;
            sequence.listed = sequence.pages.len();
        }
        let (state, pages) = (sequence.header.memory.pointer(), self.page_table_of(sequence).pointer());
        Ok(Row { state, pages, ..Row::default() })
    }

    /// Points a prepared sequence's offloaded pages at `room` for a chunk of these tokens, until it is next prepared.
    pub fn swap_in(&mut self, sequence: &mut Sequence, tokens: Range<usize>, room: &Buffer) -> Result<PageSwap> {
        let pages = sequence.pages.iter().map(|page| &page.memory);
        let swap = PageSwap::new(&self.device, &self.layout, tokens, pages, room);
        self.list_pages(sequence, self.layout.resident_pages, &swap.entries())?;
        Ok(swap)
    }

    /// Writes entries of a sequence's page table, which hold only until it is next prepared.
    fn list_pages(&mut self, sequence: &mut Sequence, first: usize, entries: &[Page]) -> Result<()> {
        sequence.listed = first;
        self.page_table.send(&self.page_table_of(sequence).slice(first * size_of::<Page>()..), entries)
    }

    fn page_table_of(&self, sequence: &Sequence) -> Buffer {
        sequence.header.memory.slice(self.layout.page_table_offset(self.context)..)
    }

    fn used_header(&self, sequence: &Sequence) -> Buffer {
        sequence.header.memory.slice(..self.layout.used_header_bytes(sequence.len()))
    }

    /// The target must be one that no other sequence has.
    fn copy_page(&self, target: &PageMemory, source: &PageMemory) -> Result<()> {
        let mut parts = target.parts(&self.layout).into_iter().zip(source.parts(&self.layout));
        Ok(parts.try_for_each(|(target, source)| self.device.copy(&target, &source))?)
    }

    fn check(&self, sequence: &Sequence) -> Result<()> {
        require(self.pool.owns(&sequence.header), "the sequence belongs to another runner")?;
        require(!sequence.is_spoiled, "the sequence was in a window that failed: drop it")
    }

    /// The blocks that a sequence of `tokens` is entitled to: its own, and those of two forks.
    fn entitlement(&self, tokens: usize) -> usize {
        self.layout.device_pages(tokens) + 3 * (self.layout.header_pages(self.context) + 1)
    }

    fn lease_page(&mut self, index: usize, tokens: usize) -> Result<Option<PageMemory>> {
        let entitlement = self.entitlement(tokens);
        let lease_block = || self.pool.lease(1, entitlement);
        if index < self.layout.resident_pages {
            return Ok(lease_block()?.map(PageMemory::resident));
        }
        self.offloaded.lease(&self.layout, lease_block)
    }

    /// A sequence without pages, whose header is zero but for the part that `cursor` has used, which the caller fills.
    fn empty_sequence(&self, cursor: Cursor) -> Result<Option<Sequence>> {
        let (layout, context) = (&self.layout, self.context);
        let Some(header) = self.pool.lease(layout.header_pages(context), self.entitlement(cursor.length))? else {
            return Ok(None);
        };
        let used = if cursor.length == 0 { 0 } else { layout.used_header_bytes(cursor.length) };
        self.device.clear(&header.memory.slice(used..layout.page_table_offset(context)))?;
        Ok(Some(Sequence { cursor, header, pages: Vec::new(), listed: 0, is_spoiled: false }))
    }

    /// Joins parts of a sequence's memory in RAM.
    fn download(&self, parts: &[Buffer]) -> Result<HostBytes> {
        let (mut bytes, mut start) = (vec![0_u8; parts.iter().map(Buffer::bytes).sum()], 0);
        for part in parts {
            self.device.read(part, &mut bytes[start..][..part.bytes()])?;
            start += part.bytes();
        }
        self.parked_bytes.fetch_add(bytes.len(), Ordering::Relaxed);
        Ok(HostBytes { bytes, total: self.parked_bytes.clone() })
    }

    fn upload(&self, parts: &[Buffer], host: &HostBytes) -> Result<()> {
        let mut start = 0;
        for part in parts {
            self.device.write(part, &host.bytes[start..][..part.bytes()])?;
            start += part.bytes();
        }
        Ok(())
    }
}
