//! Reads prompts, a chunk at a time. The host prepares one chunk while the device runs the one before it.

use std::sync::Arc;

use strata_kernels::ops::Row;
use strata_kernels::{Buffer, Op};

use super::measure;
use crate::runner::error::{Result, RunnerError, check_tokens, require};
use crate::runner::expert_cache::{ChunkMemory, ExpertCache, Prefetch, Supply};
use crate::runner::forward::chunk::{Chunk, ChunkShape, shorter};
use crate::runner::forward::recorder::OpList;
use crate::runner::memory::staging::put;
use crate::runner::options::Size;
use crate::runner::sequences::pages::PageSwap;
use crate::runner::weights::ngrams::Trigram;
use crate::runner::{Runner, Sequence};

/// A picture's rows, which replace the embeddings of as many placeholder tokens in a prompt.
#[derive(Clone, Debug)]
pub struct Picture {
    /// The index of its first token.
    pub start: usize,
    /// Cells down.
    pub rows: usize,
    /// Cells across.
    pub columns: usize,
    /// One row of the model's width for each cell, in reading order.
    pub embeddings: Arc<[f32]>,
}

impl Picture {
    pub(crate) fn end(&self) -> usize {
        self.start + self.rows * self.columns
    }
}

/// What must be copied around some of a chunk's operations.
struct Feeds {
    experts: Option<Prefetch>,
    pages: Option<PageSwap>,
}

type OnLogits<'a> = Option<&'a mut dyn FnMut(&[f32])>;

impl Runner {
    /// Reads a prompt from where `sequence` stands up to `end`. `tokens` and `pictures` are those of the whole prompt.
    ///
    /// This samples nothing: to go on from a prompt, give its last token to [`Self::generate`] instead. It returns
    /// while the last chunk is still running, so a caller can read chunk by chunk without idling the device.
    pub fn read(&mut self, sequence: &mut Sequence, tokens: &[u32], end: usize, pictures: &[Picture]) -> Result<()> {
        self.check_prefill(sequence, tokens, end, pictures)?;
        while sequence.len() < end {
            self.run_chunk(sequence, tokens, end, pictures, None)?;
        }
        Ok(())
    }

    /// Like [`Self::read`], but stops after one chunk, which is as long as there is memory for.
    pub(crate) fn prefill_chunk(
        &mut self,
        sequence: &mut Sequence,
        tokens: &[u32],
        end: usize,
        pictures: &[Picture],
    ) -> Result<()> {
        self.check_prefill(sequence, tokens, end, pictures)?;
        if sequence.len() < end { self.run_chunk(sequence, tokens, end, pictures, None) } else { Ok(()) }
    }

    /// Like [`Self::read`], and gives `each` the logits that follow each token read.
    pub fn read_logits(
        &mut self,
        sequence: &mut Sequence,
        tokens: &[u32],
        end: usize,
        pictures: &[Picture],
        mut each: impl FnMut(&[f32]),
    ) -> Result<()> {
        self.check_prefill(sequence, tokens, end, pictures)?;
        while sequence.len() < end {
            self.run_chunk(sequence, tokens, end, pictures, Some(&mut each))?;
        }
        Ok(self.program.model.check_unchanged()?)
    }

    fn check_prefill(&self, sequence: &Sequence, tokens: &[u32], end: usize, pictures: &[Picture]) -> Result<()> {
        require(sequence.cursor.answer_start.is_none(), "a prompt cannot follow generated tokens in a sequence")?;
        require((sequence.len()..=tokens.len()).contains(&end), "a read must end within the unread tokens")?;
        let width = self.program.model.width;
        let whole = |picture: &Picture| {
            picture.rows.checked_mul(picture.columns).and_then(|cells| cells.checked_mul(width))
                == Some(picture.embeddings.len())
        };
        require(pictures.iter().all(whole), "a picture needs one row of the model's width for each cell")?;
        check_tokens(tokens[sequence.len()..tokens.len().min(end + 1)].iter().copied(), self.info.vocabulary)?;
        if end > self.info.context {
            return Err(RunnerError::ContextOverflow { tokens: end, context: self.info.context });
        }
        Ok(())
    }

    /// Reads up to `end`, or as far toward it as there is memory for.
    fn run_chunk(
        &mut self,
        sequence: &mut Sequence,
        tokens: &[u32],
        end: usize,
        pictures: &[Picture],
        mut on_logits: OnLogits,
    ) -> Result<()> {
        let end = end.min(sequence.len() + self.info.chunk_tokens);
        let (start, common) = (sequence.len(), self.prepare(sequence, end)?);
        let mut shape = ChunkShape { rows: end - start, end, wants_logits: on_logits.is_some() };
        let ChunkMemory { memory, supply, prefetch } = self.chunk_memory(&mut shape)?;
        let chunk = Chunk::record(&self.program, &self.workspace, &self.device, shape, memory.pointer(), supply);
        // SAFETY: the scratch is dropped before the loan, and nothing else uses that part of it.
        let scratch = unsafe { memory.part(chunk.scratch.start, chunk.scratch.len()) };

        tracing::debug!("reading tokens {start} to {} in {}", shape.end, Size(memory.bytes()));
        let (end, run_length) = (shape.end, shape.rows as u32);
        let row = |index: usize| Row {
            token: tokens[index],
            index: index as u32,
            run_offset: (index - start) as u32,
            run_length,
            ..common
        };
        let mut rows: Vec<_> = (start..end).map(row).collect();
        let next_position =
            self.place_rows(&mut rows, sequence.cursor.position, pictures, chunk.frame.temporaries.cast())?;
        // A draft cell takes the token after its own. A text's last has none, and nothing will attend to it.
        let next_tokens: Vec<_> = (start..end).map(|index| tokens.get(index + 1).copied().unwrap_or(0)).collect();
        let (row_bytes, table) = (size_of_val(&rows[..]), self.stagings.table.open()?);
        put(table, &rows);
        put(&mut table[row_bytes..], &next_tokens);
        let bytes = row_bytes + size_of_val(&next_tokens[..]);
        // SAFETY: the workspace's table is as large as the staging.
        unsafe { self.stagings.table.send(self.workspace.at(self.workspace.table), bytes) }?;

        let mut feeds = Feeds { experts: prefetch, pages: None };
        if !chunk.page_swap.is_empty() {
            let (layout, stage) = (&self.program.layout, memory.range(chunk.page_swap.start, chunk.page_swap.len()));
            let pages = PageSwap::new(&self.device, layout, start..end, &self.page_entries(sequence), stage);
            self.list_pages(sequence, layout.resident_pages, &pages.entries())?;
            feeds.pages = Some(pages);
        }
        let cache = self.program.experts.cache.as_mut().filter(|_| feeds.experts.is_none());
        let awake = cache.map_or(Ok(None), ExpertCache::begin_window)?;
        sequence.is_spoiled = true;
        self.run(&chunk.opening, &scratch, &mut feeds)?;
        let trigrams: Vec<_> = Trigram::each(&sequence.cursor.recent, &tokens[start..end]).collect();
        self.send_ngrams(&trigrams, chunk.frame)?;
        self.run(&chunk.body, &scratch, &mut feeds)?;
        let mut logits = Vec::new();
        for (rows, head) in &chunk.heads {
            self.run(head, &scratch, &mut feeds)?;
            self.download_logits(*rows, &mut logits)?;
            on_logits.iter_mut().for_each(|each| logits.chunks(self.info.vocabulary).for_each(each));
        }
        self.run(&chunk.draft_cache, &scratch, &mut feeds)?;
        if let (Some(_), Some(cache)) = (awake, &mut self.program.experts.cache) {
            cache.end_window()?;
        }
        sequence.is_spoiled = false;
        sequence.cursor.push(&tokens[start..end]);
        sequence.cursor.position = next_position;
        Ok(())
    }

    /// Finds memory for a chunk, shortening it if the expert cache has too little to lend.
    fn chunk_memory(&mut self, shape: &mut ChunkShape) -> Result<ChunkMemory> {
        let sequence_bytes = self.fit_cache()?;
        loop {
            let bytes = Chunk::bytes(&self.program, &self.workspace, &self.device, *shape);
            let Some(cache) = &mut self.program.experts.cache else {
                if bytes > self.chunk_memory.bytes() {
                    // It was measured on the largest chunk, and a smaller one may split its sums more ways.
                    self.chunk_memory = self.device.allocate(bytes)?;
                }
                // SAFETY: only the chunk uses it, and the runner keeps the whole until that has been queued.
                let memory = unsafe { self.chunk_memory.part(0, bytes) };
                return Ok(ChunkMemory { memory, supply: Supply::default(), prefetch: None });
            };
            if let Some(loan) = cache.chunk_memory(shape.rows, bytes, sequence_bytes)? {
                return Ok(loan);
            }
            if shape.rows == 1 {
                return Err(RunnerError::NoSequenceMemory);
            }
            let dropped = shape.rows - shorter(shape.rows);
            (shape.rows, shape.end) = (shape.rows - dropped, shape.end - dropped);
        }
    }

    /// Gives rows their positions and uploads those of pictures to `room`. Returns the position that follows.
    ///
    /// All cells of a picture share its first position as their time, so that stands still until the picture ends.
    fn place_rows(&self, rows: &mut [Row], mut position: u32, pictures: &[Picture], room: *mut f32) -> Result<u32> {
        let (width, start) = (self.program.model.width, rows[0].index as usize);
        let end = start + rows.len();
        let room = |index: usize| room.wrapping_add((index - start) * width);
        let pictures: Vec<_> = pictures.iter().filter(|picture| picture.start < end && start < picture.end()).collect();
        for (row, index) in rows.iter_mut().zip(start..) {
            match pictures.iter().find(|picture| (picture.start..picture.end()).contains(&index)) {
                None => {
                    row.position = [position; 3];
                    position += 1;
                }
                Some(picture) => {
                    let cell = index - picture.start;
                    row.position =
                        [0, cell / picture.columns, cell % picture.columns].map(|step| position + step as u32);
                    row.embedding = room(index);
                    if index + 1 == picture.end() {
                        position += picture.rows.max(picture.columns) as u32;
                    }
                }
            }
        }
        for picture in pictures {
            let (first, last) = (picture.start.max(start), picture.end().min(end));
            let values = &picture.embeddings[(first - picture.start) * width..(last - picture.start) * width];
            // SAFETY: the temporaries have room for a row of floats for each row, and the copy ends before the borrow.
            unsafe { self.device.copy(room(first).cast(), values.as_ptr().cast(), size_of_val(values)) }?;
            self.synchronize()?;
        }
        Ok(position)
    }

    /// Queues a part of a chunk.
    fn run(&mut self, listing: &OpList, scratch: &Buffer, feeds: &mut Feeds) -> Result<()> {
        let mut queue = |range: std::ops::Range<usize>| {
            let (ops, labels) = (&listing.ops[range.clone()], &listing.labels[range]);
            // SAFETY: the recorder names only this runner's weights, workspace and loan, and the table that has just
            // been sent names a sequence of this runner with pages up to its last row. All outlive the queued work.
            unsafe {
                match &mut self.profile {
                    Some(profile) => measure::profile(&self.device, ops, labels, scratch, profile),
                    None => Ok(self.device.run(ops, scratch)?),
                }
            }
        };
        let mut next = 0;
        for (index, op) in listing.ops.iter().enumerate() {
            match (op, &mut *feeds) {
                (Op::Experts(_), Feeds { experts: Some(prefetch), .. }) => {
                    queue(next..index)?;
                    prefetch.supply(|| queue(index..index + 1))?;
                }
                (Op::Attention(op), Feeds { pages: Some(stage), .. }) => {
                    queue(next..index)?;
                    stage.supply(op, || queue(index..index + 1))?;
                }
                _ => continue,
            }
            next = index + 1;
        }
        queue(next..listing.ops.len())
    }
}
