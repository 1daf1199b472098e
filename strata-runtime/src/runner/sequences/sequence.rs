//! What the model remembers of one text, and copies of it on the device and in RAM.
//!
//! A page that a sequence has filled is never written again, so copies share it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use strata_kernels::ops::{PAGE_TOKENS, Page, Row};

use super::layout::pages_for;
use super::pages::PageMemory;
use crate::runner::Runner;
use crate::runner::error::{Result, RunnerError, require};
use crate::runner::memory::pool::Lease;
use crate::runner::memory::staging::put;

/// A sequence on the device. Dropping it frees its memory.
pub struct Sequence {
    pub(crate) cursor: Cursor,
    header: Lease,
    pages: Vec<Arc<Paired<PageMemory, HostBytes>>>,
    /// How many of the pages the device's table lists.
    listed: usize,
    /// Set while a window changes its state, and so for good if that window fails.
    pub(crate) is_spoiled: bool,
}

/// A copy of a sequence in RAM. Copies of one conversation share their full pages.
pub struct Parked {
    cursor: Cursor,
    header: HostBytes,
    pages: Vec<Arc<Paired<HostBytes, PageMemory>>>,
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
struct Paired<Here, There> {
    memory: Here,
    copy: Mutex<Weak<Paired<There, Here>>>,
}

/// Bytes that are counted in [`Runner::parked_bytes`].
struct HostBytes {
    bytes: Vec<u8>,
    total: Arc<AtomicUsize>,
}

impl Drop for HostBytes {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes.len(), Ordering::Relaxed);
    }
}

impl<Here, There> Paired<Here, There> {
    fn new(memory: Here) -> Arc<Self> {
        Arc::new(Self { memory, copy: Mutex::default() })
    }

    fn copy(&self) -> Option<Arc<Paired<There, Here>>> {
        self.copy.lock().unwrap_or_else(PoisonError::into_inner).upgrade()
    }

    fn pair(self: &Arc<Self>, copy: &Arc<Paired<There, Here>>) {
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

    fn full_pages(&self) -> usize {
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

    /// The recurrent state and then each page, as the device holds them.
    pub fn contents(&self) -> impl Iterator<Item = &[u8]> {
        [&self.header].into_iter().chain(self.pages.iter().map(|page| &page.memory)).map(|host| &host.bytes[..])
    }
}

impl Runner {
    /// Starts a sequence, unless memory is short for now.
    pub fn open(&mut self) -> Result<Option<Sequence>> {
        self.empty_sequence(Cursor::default())
    }

    /// Makes room for `tokens` in all, or for the whole context if that is less. False if memory is short for now.
    pub fn reserve(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<bool> {
        self.check_sequence(sequence)?;
        let tokens = tokens.min(self.info.context);
        let pages = (sequence.pages.len()..pages_for(tokens)).map(|index| self.lease_page(index, tokens).transpose());
        let Some(pages) = pages.collect::<Option<Result<Vec<_>>>>().transpose()? else { return Ok(false) };
        for page in pages {
            // Kernels may read past a sequence's end and weigh that by zero, so it must hold numbers.
            for (part, bytes) in page.parts(&self.program.layout) {
                // SAFETY: the page is this sequence's alone.
                unsafe { self.device.clear(part, bytes) }?;
            }
            sequence.pages.push(Paired::new(page));
        }
        Ok(true)
    }

    /// Copies a sequence on the device, unless memory is short for now.
    pub fn fork(&mut self, sequence: &Sequence) -> Result<Option<Sequence>> {
        self.check_sequence(sequence)?;
        let Some(mut fork) = self.empty_sequence(sequence.cursor.clone())? else { return Ok(None) };
        fork.pages.extend_from_slice(&sequence.pages[..sequence.cursor.full_pages()]);
        if fork.capacity() < sequence.len() {
            let Some(page) = self.lease_page(fork.pages.len(), sequence.len())? else { return Ok(None) };
            self.copy_page(&page, &sequence.pages[fork.pages.len()].memory)?;
            fork.pages.push(Paired::new(page));
        }
        let bytes = self.program.layout.used_header_bytes(sequence.len());
        // SAFETY: both are headers of this pool, and the target is new.
        unsafe { self.device.copy(fork.header.at(0), sequence.header.at(0), bytes) }?;
        Ok(Some(fork))
    }

    /// Copies a sequence to RAM.
    pub fn park(&mut self, sequence: &Sequence) -> Result<Parked> {
        self.check_sequence(sequence)?;
        let layout = &self.program.layout;
        let mut pages = Vec::new();
        for (index, page) in sequence.pages[..pages_for(sequence.len())].iter().enumerate() {
            let copy = match page.copy() {
                Some(copy) => copy,
                None => Paired::new(self.download(&page.memory.parts(layout))?),
            };
            if index < sequence.cursor.full_pages() {
                page.pair(&copy);
            }
            pages.push(copy);
        }
        let header = self.download(&[(sequence.header.at(0), layout.used_header_bytes(sequence.len()))])?;
        Ok(Parked { cursor: sequence.cursor.clone(), header, pages })
    }

    /// Copies a parked sequence to the device, unless memory is short for now.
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
            self.upload(&sequence.pages[index].memory.parts(&self.program.layout), &parked.pages[index].memory)?;
            if index < parked.cursor.full_pages() {
                parked.pages[index].pair(&sequence.pages[index]);
            }
        }
        self.upload(&[(sequence.header.at(0), parked.header.bytes.len())], &parked.header)?;
        Ok(Some(sequence))
    }

    /// The bytes that sequences can still take.
    pub fn available_bytes(&self) -> usize {
        self.pool.available_bytes()
    }

    /// The bytes of RAM that parked sequences hold.
    pub fn parked_bytes(&self) -> usize {
        self.parked_bytes.load(Ordering::Relaxed)
    }

    /// Readies a sequence for a window that takes it to `end`, and gives what its rows have in common.
    pub(crate) fn prepare(&mut self, sequence: &mut Sequence, end: usize) -> Result<Row> {
        let context = self.info.context;
        if end > context {
            return Err(RunnerError::ContextOverflow { tokens: end, context });
        }
        if !self.reserve(sequence, end)? {
            return Err(RunnerError::NoSequenceMemory);
        }
        if sequence.listed < sequence.pages.len() {
            self.list_pages(sequence, sequence.listed, &self.page_entries(sequence)[sequence.listed..])?;
            sequence.listed = sequence.pages.len();
        }
        Ok(Row { state: sequence.header.at(0), pages: self.page_table(sequence), ..Row::default() })
    }

    pub(crate) fn page_entries(&self, sequence: &Sequence) -> Vec<Page> {
        sequence.pages.iter().map(|page| page.memory.entry(&self.program.layout)).collect()
    }

    /// Writes entries of a sequence's page table, which hold only until it is next prepared.
    pub(crate) fn list_pages(&mut self, sequence: &mut Sequence, first: usize, entries: &[Page]) -> Result<()> {
        sequence.listed = first;
        let (target, staging) = (self.page_table(sequence).wrapping_add(first), &mut self.stagings.page_table);
        put(staging.open()?, entries);
        // SAFETY: the table has an entry for each page of the context, and is this sequence's alone.
        unsafe { staging.send(target.cast(), size_of_val(entries)) }
    }

    fn page_table(&self, sequence: &Sequence) -> *mut Page {
        sequence.header.at(self.program.layout.page_table_offset(self.info.context))
    }

    /// Fills the unread pages up to `end` with copies of the full ones, in turn.
    pub(crate) fn repeat_pages(&self, sequence: &Sequence, end: usize) -> Result<()> {
        let sources = sequence.pages[..sequence.cursor.full_pages()].iter().cycle();
        let targets = sequence.pages[pages_for(sequence.len())..pages_for(end)].iter();
        targets.zip(sources).try_for_each(|(target, source)| self.copy_page(&target.memory, &source.memory))
    }

    /// The target must be one that no other sequence has.
    fn copy_page(&self, target: &PageMemory, source: &PageMemory) -> Result<()> {
        if source.is_offloaded() {
            // A copy within RAM is made by the host, which must not overtake the queue.
            self.device.synchronize()?;
        }
        for ((target, bytes), (source, _)) in
            target.parts(&self.program.layout).into_iter().zip(source.parts(&self.program.layout))
        {
            // SAFETY: both are the same part of different pages.
            unsafe { self.device.copy(target, source, bytes) }?;
        }
        Ok(())
    }

    fn check_sequence(&self, sequence: &Sequence) -> Result<()> {
        require(self.pool.owns(&sequence.header), "the sequence belongs to another runner")?;
        require(!sequence.is_spoiled, "the sequence was in a window that failed: drop it")
    }

    /// The blocks that a sequence of `tokens` is entitled to: its own, and those of two forks.
    fn entitlement(&self, tokens: usize) -> usize {
        self.program.layout.device_pages(tokens) + 3 * (self.program.layout.header_pages(self.info.context) + 1)
    }

    fn lease_page(&mut self, index: usize, tokens: usize) -> Result<Option<PageMemory>> {
        let entitlement = self.entitlement(tokens);
        let lease_block = || self.pool.lease(1, entitlement);
        if index < self.program.layout.resident_pages {
            return Ok(lease_block()?.map(PageMemory::resident));
        }
        self.offloaded_pages.lease(&self.program.layout, lease_block)
    }

    /// Takes from the expert cache whatever sequences have written over, and gives the bytes that they hold now.
    pub(crate) fn fit_cache(&mut self) -> Result<usize> {
        let Some(cache) = &mut self.program.experts.cache else { return Ok(0) };
        let [touched, held] = self.pool.take_reach();
        if touched > held {
            cache.leave_free(touched)?;
        }
        Ok(held)
    }

    /// A sequence without pages, whose header is zero but for the part that `cursor` has used, which the caller fills.
    fn empty_sequence(&self, cursor: Cursor) -> Result<Option<Sequence>> {
        let (layout, context) = (&self.program.layout, self.info.context);
        let Some(header) = self.pool.lease(layout.header_pages(context), self.entitlement(cursor.length))? else {
            return Ok(None);
        };
        let used = if cursor.length == 0 { 0 } else { layout.used_header_bytes(cursor.length) };
        // SAFETY: the range lies in the header, which is this sequence's alone.
        unsafe { self.device.clear(header.at(used), layout.page_table_offset(context) - used) }?;
        Ok(Some(Sequence { cursor, header, pages: Vec::new(), listed: 0, is_spoiled: false }))
    }

    /// Joins parts of a sequence's memory, given by address and size.
    fn download(&self, parts: &[(*mut u8, usize)]) -> Result<HostBytes> {
        let (mut bytes, mut start) = (vec![0; parts.iter().map(|(_, length)| length).sum()], 0);
        self.device.synchronize()?;
        for &(part, length) in parts {
            // SAFETY: the caller holds the part, the target is checked, and the copy ends before the vector is used.
            unsafe { self.device.copy(bytes[start..][..length].as_mut_ptr(), part, length) }?;
            start += length;
        }
        self.device.synchronize()?;
        self.parked_bytes.fetch_add(bytes.len(), Ordering::Relaxed);
        Ok(HostBytes { bytes, total: self.parked_bytes.clone() })
    }

    fn upload(&self, parts: &[(*mut u8, usize)], host: &HostBytes) -> Result<()> {
        let mut start = 0;
        self.device.synchronize()?;
        for &(part, length) in parts {
            // SAFETY: the caller holds the part, the source is checked, and the copy ends before the borrow does.
            unsafe { self.device.copy(part, host.bytes[start..][..length].as_ptr(), length) }?;
            start += length;
        }
        Ok(self.device.synchronize()?)
    }
}
