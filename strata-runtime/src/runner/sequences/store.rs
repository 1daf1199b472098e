//! Gives sequences their memory, and copies them on the device and to and from RAM.
//!
//! Each shard holds its own layers of a sequence. A copy in RAM or on disk joins them in the order in which one device
//! would hold them, so it does not depend on how the model is split.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use strata_kernels::ops::{PAGE_TOKENS, Row};
use strata_kernels::{Buffer, Fence};

use super::image::{Image, Lane, Part};
use super::layout::pages_for;
use super::memory::SequenceMemory;
use super::pages::{PageMemory, PageSwap};
use super::parking::{KnownPages, Parking};
use super::sequence::{Cursor, Header, HostBytes, Paired, Parked, Sequence, WholePage};
use crate::runner::error::{Result, RunnerError, require};

/// Memory, and the index of the shard that it belongs to.
pub(super) type ShardBuffer = (usize, Buffer);

/// In its results, `None` and `false` mean that memory is short for now.
pub(crate) struct SequenceStore {
    shards: Vec<SequenceMemory>,
    context: usize,
    parked_bytes: Arc<AtomicUsize>,
    /// For the next [`Parking`].
    lane: Option<Lane>,
}

impl SequenceStore {
    pub fn new(shards: Vec<SequenceMemory>, context: usize, lane: Option<Lane>) -> Self {
        Self { shards, context, parked_bytes: Arc::default(), lane }
    }

    pub fn available_bytes(&self) -> usize {
        self.shards.iter().map(|shard| shard.pool.available_bytes()).sum()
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
            self.parts(&page).iter().try_for_each(|(shard, part)| self.shards[*shard].device.clear(part))?;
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
        self.copy(&self.used_headers(&fork, fork.len()), &self.used_headers(sequence, fork.len()))?;
        Ok(Some(fork))
    }

    pub fn park(&mut self, sequence: &Sequence) -> Result<Parked> {
        let (known, missing) = self.pieces_to_park(sequence)?;
        let pieces = missing.iter().map(|parts| self.download(parts)).collect::<Result<_>>()?;
        Ok(self.assemble(sequence, known, pieces))
    }

    /// The RAM that parking it would add. Pages that are there already count for nothing.
    pub fn bytes_to_park(&self, sequence: &Sequence) -> Result<usize> {
        Ok(self.pieces_to_park(sequence)?.1.iter().flatten().map(|(_, part)| part.bytes()).sum())
    }

    /// Starts the same copy on another thread, unless no RAM can be pinned for that.
    pub fn begin_parking(&mut self, sequence: &Sequence) -> Result<Option<Parking>> {
        let (known, missing) = self.pieces_to_park(sequence)?;
        let Some(lane) = self.lane.take().or_else(|| Parking::lane(self.shards.iter().map(|shard| &shard.device)))
        else {
            return Ok(None);
        };
        let pieces = missing.into_iter().map(|parts| parts.into_iter().map(Part::Device).collect()).collect();
        Parking::start(known, Image::of_pieces(pieces, sequence.cursor.position, self.fences()?), lane).map(Some)
    }

    /// Waits for a copy of this sequence to end.
    pub fn end_parking(&mut self, sequence: &Sequence, mut parking: Parking) -> Result<Parked> {
        let (pieces, lane) = parking.join();
        self.lane = Some(lane);
        Ok(self.assemble(sequence, std::mem::take(&mut parking.known), pieces?))
    }

    /// The copies that a sequence's pages have in RAM; and the memory of those that have none, and then of its header.
    fn pieces_to_park(&self, sequence: &Sequence) -> Result<(KnownPages, Vec<Vec<ShardBuffer>>)> {
        self.check(sequence)?;
        let pages = &sequence.pages[..pages_for(sequence.len())];
        let known: KnownPages = pages.iter().map(|page| page.copy()).collect();
        let missing = pages.iter().zip(&known).filter(|(_, copy)| copy.is_none());
        let missing = missing.map(|(page, _)| self.parts(&page.memory));
        let missing = missing.chain([self.used_headers(sequence, sequence.len())]).collect();
        Ok((known, missing))
    }

    /// Makes a parked sequence of what [`Self::pieces_to_park`] gave, once the missing pieces are in RAM.
    fn assemble(&self, sequence: &Sequence, known: KnownPages, pieces: Vec<Vec<u8>>) -> Parked {
        let mut pieces = pieces.into_iter();
        let mut next = || {
            let bytes = pieces.next().expect("a piece for each that was missing");
            self.parked_bytes.fetch_add(bytes.len(), Ordering::Relaxed);
            HostBytes { bytes, total: self.parked_bytes.clone() }
        };
        let pages: Vec<_> = known.into_iter().map(|copy| copy.unwrap_or_else(|| Paired::new(next()))).collect();
        sequence.pages[..sequence.cursor.full_pages()].iter().zip(&pages).for_each(|(page, copy)| page.pair(copy));
        Parked { cursor: sequence.cursor.clone(), header: next().into(), pages }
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
            self.upload(&self.parts(&sequence.pages[index].memory), &parked.pages[index].memory)?;
            if index < parked.cursor.full_pages() {
                parked.pages[index].pair(&sequence.pages[index]);
            }
        }
        self.upload(&self.used_headers(&sequence, sequence.len()), &parked.header)?;
        Ok(Some(sequence))
    }

    /// The memory that a sequence uses at this length, which is its own or one that it has reserved room for.
    pub fn image(&self, sequence: &Sequence, length: usize) -> Result<Image> {
        self.check(sequence)?;
        let on_devices = |parts: Vec<ShardBuffer>| parts.into_iter().map(Part::Device).collect();
        let header = on_devices(self.used_headers(sequence, length));
        let pages = sequence.pages[..pages_for(length)].iter().map(|page| on_devices(self.parts(&page.memory)));
        let ready = self.fences()?;
        Ok(Image::new(header, pages.collect(), length / PAGE_TOKENS as usize, sequence.cursor.position, ready))
    }

    /// Lengthens a sequence without running anything. Its new pages are copies of its full ones, in turn.
    pub fn skip(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<()> {
        require(sequence.cursor.answer_start.is_none(), "a skip cannot follow generated tokens in a sequence")?;
        let end = sequence.len().saturating_add(tokens);
        self.make_room(sequence, end)?;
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

    /// Readies a sequence that [`Self::make_room`] has passed for a window in one shard, and gives what its rows there
    /// have in common.
    pub fn prepare(&mut self, sequence: &mut Sequence, shard: usize) -> Result<Row> {
        let (memory, header) = (&mut self.shards[shard], &mut sequence.headers[shard]);
        if header.listed < sequence.pages.len() {
            let entries: Vec<_> =
                sequence.pages[header.listed..].iter().map(|page| page.memory[shard].entry(&memory.layout)).collect();
            memory.list_pages(header, header.listed, &entries)?;
            header.listed = sequence.pages.len();
        }
        Ok(Row {
            state: header.lease.memory.pointer(),
            pages: memory.page_table_of(header).pointer(),
            ..Row::default()
        })
    }

    /// Points a prepared sequence's offloaded pages at `room` for a chunk of these tokens, until it is next prepared.
    pub fn swap_in(
        &mut self,
        sequence: &mut Sequence,
        shard: usize,
        tokens: Range<usize>,
        room: &Buffer,
    ) -> Result<PageSwap> {
        let (memory, pages) = (&mut self.shards[shard], sequence.pages.iter().map(|page| &page.memory[shard]));
        let swap = PageSwap::new(&memory.device, &memory.layout, tokens, pages, room);
        memory.list_pages(&mut sequence.headers[shard], memory.layout.resident_pages, &swap.entries())?;
        Ok(swap)
    }

    /// Checks a sequence and reserves its pages up to `end`, or fails.
    pub fn make_room(&mut self, sequence: &mut Sequence, end: usize) -> Result<()> {
        if end > self.context {
            return Err(RunnerError::ContextOverflow { tokens: end, context: self.context });
        }
        if self.reserve(sequence, end)? { Ok(()) } else { Err(RunnerError::NoSequenceMemory) }
    }

    /// The end of each shard's queued work.
    fn fences(&self) -> Result<Vec<Fence>> {
        Ok(self.shards.iter().map(|shard| shard.device.fence()).collect::<Result<_, _>>()?)
    }

    /// The state after so many tokens, and those tokens.
    fn used_headers(&self, sequence: &Sequence, tokens: usize) -> Vec<ShardBuffer> {
        let used = |(shard, header): (&SequenceMemory, &Header)| {
            header.lease.memory.slice(..shard.layout.used_header_bytes(tokens))
        };
        self.shards.iter().zip(&sequence.headers).map(used).enumerate().collect()
    }

    /// Every layer's keys and values, and then every layer's pooled keys.
    fn parts(&self, page: &[PageMemory]) -> Vec<ShardBuffer> {
        let parts = self.shards.iter().zip(page).map(|(shard, page)| page.parts(&shard.layout)).enumerate();
        let (keys_values, pooled): (Vec<_>, Vec<_>) =
            parts.map(|(shard, [keys_values, pooled])| ((shard, keys_values), (shard, pooled))).unzip();
        [keys_values, pooled].concat()
    }

    /// The targets must be memory that no other sequence has.
    fn copy(&self, targets: &[ShardBuffer], sources: &[ShardBuffer]) -> Result<()> {
        let mut pairs = targets.iter().zip(sources);
        Ok(pairs.try_for_each(|((shard, target), (_, source))| self.shards[*shard].device.copy(target, source))?)
    }

    fn copy_page(&self, target: &[PageMemory], source: &[PageMemory]) -> Result<()> {
        self.copy(&self.parts(target), &self.parts(source))
    }

    fn check(&self, sequence: &Sequence) -> Result<()> {
        require(self.shards[0].pool.owns(&sequence.headers[0].lease), "the sequence belongs to another runner")?;
        require(!sequence.is_spoiled, "the sequence was in a window that failed: drop it")
    }

    fn lease_page(&mut self, index: usize, tokens: usize) -> Result<Option<WholePage>> {
        self.shards.iter_mut().map(|shard| shard.lease_page(index, tokens)).collect()
    }

    /// A sequence without pages, whose headers are zero but for the part that `cursor` has used, which the caller fills.
    fn empty_sequence(&self, cursor: Cursor) -> Result<Option<Sequence>> {
        let headers: Option<_> =
            self.shards.iter().map(|shard| shard.lease_header(cursor.length)).collect::<Result<_>>()?;
        Ok(headers.map(|headers| Sequence { cursor, headers, pages: Vec::new(), is_spoiled: false }))
    }

    /// Joins parts of a sequence's memory in RAM.
    fn download(&self, parts: &[ShardBuffer]) -> Result<Vec<u8>> {
        let (mut bytes, mut start) = (vec![0_u8; parts.iter().map(|(_, part)| part.bytes()).sum()], 0);
        for (shard, part) in parts {
            self.shards[*shard].device.read(part, &mut bytes[start..][..part.bytes()])?;
            start += part.bytes();
        }
        Ok(bytes)
    }

    fn upload(&self, parts: &[ShardBuffer], host: &HostBytes) -> Result<()> {
        let mut start = 0;
        for (shard, part) in parts {
            self.shards[*shard].device.write(part, &host.bytes[start..][..part.bytes()])?;
            start += part.bytes();
        }
        Ok(())
    }
}
