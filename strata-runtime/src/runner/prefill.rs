//! Prefill: runs prompts, a chunk at a time. A chunk goes layer by layer, and generated windows may run in between.
//!
//! Nothing here waits for the device unless it must, so the host can prepare one chunk while the one before it runs.

#[cfg(test)]
mod tests;

use std::borrow::BorrowMut;
use std::sync::Arc;

use strata_kernels::ops::Row;
use strata_kernels::{Buffer, Device};

use super::error::{Result, RunnerError, check_tokens, require};
use super::forward::chunk::{Chunk, Span, shorter};
use super::forward::op_list::OpList;
use super::forward::program::Program;
use super::memory::staging::put;
use super::sequences::pages::PageSwap;
use super::sequences::sequence::{Cursor, Sequence};
use super::sequences::store::SequenceStore;
use super::shard::Shard;
use super::shard::experts::OpenWindow;
use super::size::Size;
use super::weights::ngrams::Trigram;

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

/// Is given the logits that follow each token.
pub(crate) type OnLogits<'a> = &'a mut dyn FnMut(&[f32]);

/// The part of a prompt from where a sequence stands up to `end`. `tokens` and `pictures` are the whole prompt's.
pub(crate) struct Passage<'a, S> {
    pub sequence: S,
    pub tokens: &'a [u32],
    pub end: usize,
    pub pictures: &'a [Picture],
}

/// A chunk that has begun. It holds its sequences until it is finished, and dropping it sooner spoils them.
///
/// Meanwhile generated windows may run, but neither another chunk nor the vision tower, which would take its memory.
pub(crate) struct OpenChunk<S> {
    window: OpenWindow,
    chunk: Chunk,
    swap: Option<PageSwap>,
    /// Those of all rows.
    trigrams: Vec<Trigram>,
    layers_run: usize,
    sequences: Vec<S>,
    /// Where the sequences that have rows, which are the first ones, will stand.
    cursors: Vec<Cursor>,
}

impl<S: BorrowMut<Sequence>> OpenChunk<S> {
    /// Takes as much of the passages, in their order, as `most_rows` and the memory allow. None may be empty.
    pub(super) fn begin(
        shard: &mut Shard,
        store: &mut SequenceStore,
        mut passages: Vec<Passage<S>>,
        most_rows: usize,
        wants_logits: bool,
    ) -> Result<Self> {
        let left = passages.iter().map(|passage| passage.end.saturating_sub(passage.sequence.borrow().len())).sum();
        let mut spans = Passage::spans(&passages, &shard.program, shard.experts.chunk_rows(left, most_rows))?;
        let prepare =
            |(passage, span): (&mut Passage<S>, &Span)| store.prepare(passage.sequence.borrow_mut(), span.end);
        let common: Vec<_> = passages.iter_mut().zip(&spans).map(prepare).collect::<Result<_>>()?;
        let window = begin_window(shard, &mut spans, wants_logits)?;
        let (memory, addresses) = (&window.memory, shard.addresses(Some(&window)));
        let chunk = Chunk::record(&shard.program, &addresses, &shard.device, (&spans, wants_logits), memory.pointer());

        let (mut rows, mut next_tokens, mut trigrams, mut cursors) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let (width, mut swap) = (shard.program.model.width, None);
        for ((passage, span), common) in passages.iter_mut().zip(&spans).zip(common) {
            let (tokens, start, end, first) = (passage.tokens, span.end - span.rows, span.end, rows.len());
            tracing::debug!("reading tokens {start} to {end} in {}", Size(memory.bytes()));
            rows.extend((start..end).map(|index| Row {
                token: tokens[index],
                index: index as u32,
                run_offset: (index - start) as u32,
                run_length: span.rows as u32,
                ..common
            }));
            // The draft layer takes the token after a row's own. A text's last has none, and nothing will attend to it.
            next_tokens.extend((start..end).map(|index| tokens.get(index + 1).copied().unwrap_or(0)));
            let mut cursor = passage.sequence.borrow().cursor.clone();
            trigrams.extend(Trigram::each(&cursor.recent, &tokens[start..end]));
            let room = memory.slice(chunk.frame.temporaries + first * width * size_of::<f32>()..);
            cursor.position = passage.place_rows(&mut rows[first..], cursor.position, &shard.device, &room, width)?;
            cursor.push(&tokens[start..end]);
            cursors.push(cursor);

            let sequence = passage.sequence.borrow_mut();
            if !chunk.page_swap.is_empty() {
                swap = Some(store.swap_in(sequence, start..end, &memory.slice(chunk.page_swap.clone()))?);
            }
            sequence.is_spoiled = true;
        }
        shard.workspace.send_table_to(&memory.slice(chunk.table.clone()), |bytes| {
            let rows_end = put(bytes, 0, &rows);
            put(bytes, rows_end, &next_tokens)
        })?;
        let sequences = passages.into_iter().map(|passage| passage.sequence).collect();
        Ok(Self { window, chunk, swap, trigrams, layers_run: 0, sequences, cursors })
    }

    pub fn layers_left(&self) -> usize {
        self.chunk.layers.len() - self.layers_run
    }

    /// Queues up to so many further layers. After an error the chunk can only be dropped.
    pub(super) fn run_layers(&mut self, shard: &mut Shard, count: usize) -> Result<()> {
        for _ in 0..count.min(self.layers_left()) {
            if self.layers_run == self.chunk.opening_layers {
                let frame = self.chunk.frame;
                shard.send_ngrams(&self.trigrams, Some(self.window.memory.slice(frame.ngrams..frame.temporaries)))?;
            }
            let layer = std::mem::take(&mut self.chunk.layers[self.layers_run]);
            self.run(shard, &layer)?;
            self.layers_run += 1;
        }
        Ok(())
    }

    /// Queues all that is left, and gives the sequences back, each moved past its rows.
    ///
    /// A chunk that wants logits has one sequence, and gives `on_logits` those that follow each of its rows.
    pub(super) fn finish(mut self, shard: &mut Shard, on_logits: OnLogits) -> Result<Vec<S>> {
        self.run_layers(shard, usize::MAX)?;
        let [closing, draft_cache] = [&mut self.chunk.closing, &mut self.chunk.draft_cache].map(std::mem::take);
        self.run(shard, &closing)?;
        let (mut logits, mut not_finite, mut lengths) = (Vec::new(), None, self.sequences[0].borrow().len() + 1..);
        for (rows, head) in std::mem::take(&mut self.chunk.heads) {
            self.run(shard, &head)?;
            shard.download_logits(rows, &mut logits)?;
            for (logits, length) in logits.chunks(shard.program.model.vocabulary).zip(&mut lengths) {
                not_finite = not_finite.or(logits.iter().any(|logit| !logit.is_finite()).then_some(length));
                if not_finite.is_none() {
                    on_logits(logits);
                }
            }
        }
        self.run(shard, &draft_cache)?;
        // An expert that could not be read also leaves numbers that mean nothing, and is the cause to report.
        shard.experts.end_window(self.window)?;
        if let Some(tokens) = not_finite {
            return Err(RunnerError::NotFinite { tokens });
        }
        for (sequence, cursor) in self.sequences.iter_mut().zip(self.cursors) {
            let sequence = sequence.borrow_mut();
            (sequence.cursor, sequence.is_spoiled) = (cursor, false);
        }
        Ok(self.sequences)
    }

    fn run(&mut self, shard: &mut Shard, list: &OpList) -> Result<()> {
        let scratch = self.window.memory.slice(self.chunk.scratch.clone());
        shard.run(list, &scratch, &mut self.window, self.swap.as_ref())
    }
}

impl<S: BorrowMut<Sequence>> Passage<'_, S> {
    pub(super) fn check(&self, program: &Program) -> Result<()> {
        let (sequence, &Self { tokens, end, pictures, .. }) = (self.sequence.borrow(), self);
        require(sequence.cursor.answer_start.is_none(), "a prompt cannot follow generated tokens in a sequence")?;
        require((sequence.len()..=tokens.len()).contains(&end), "a read must end within the unread tokens")?;
        let whole = |picture: &Picture| {
            picture.rows.checked_mul(picture.columns).and_then(|cells| cells.checked_mul(program.model.width))
                == Some(picture.embeddings.len())
        };
        require(pictures.iter().all(whole), "a picture needs one row of the model's width for each cell")?;
        check_tokens(tokens[sequence.len()..tokens.len().min(end + 1)].iter().copied(), program.model.vocabulary)?;
        if end > program.context {
            return Err(RunnerError::ContextOverflow { tokens: end, context: program.context });
        }
        Ok(())
    }

    /// The spans of the leading passages, within `most_rows`. One that swaps its pages in has a chunk to itself.
    fn spans(passages: &[Self], program: &Program, mut most_rows: usize) -> Result<Vec<Span>> {
        let mut spans: Vec<Span> = Vec::new();
        for passage in passages {
            passage.check(program)?;
            let start = passage.sequence.borrow().len();
            let rows = most_rows.min(passage.end - start);
            let span = Span { rows, end: start + rows };
            if rows == 0 || spans.first().is_some_and(|first| first.swap_bytes(program) + span.swap_bytes(program) > 0)
            {
                break;
            }
            most_rows -= rows;
            spans.push(span);
        }
        require(!spans.is_empty(), "a chunk needs a row")?;
        Ok(spans)
    }

    /// Gives rows their positions and uploads those of pictures to `room`. Returns the position that follows.
    ///
    /// All cells of a picture share its first position as their time, so that stands still until the picture ends.
    fn place_rows(
        &self,
        rows: &mut [Row],
        mut position: u32,
        device: &Device,
        room: &Buffer,
        width: usize,
    ) -> Result<u32> {
        let (start, end) = (rows[0].index as usize, rows[0].index as usize + rows.len());
        let room = |index: usize| room.slice((index - start) * width * size_of::<f32>()..);
        let pictures: Vec<_> =
            self.pictures.iter().filter(|picture| picture.start < end && start < picture.end()).collect();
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
                    row.embedding = room(index).pointer();
                    if index + 1 == picture.end() {
                        position += picture.rows.max(picture.columns) as u32;
                    }
                }
            }
        }
        for picture in pictures {
            let (first, last) = (picture.start.max(start), picture.end().min(end));
            let values = &picture.embeddings[(first - picture.start) * width..(last - picture.start) * width];
            device.write(&room(first), values)?;
        }
        Ok(position)
    }
}

/// Opens a chunk's window, and shortens the chunk from its end until there is memory for it.
fn begin_window(shard: &mut Shard, spans: &mut Vec<Span>, wants_logits: bool) -> Result<OpenWindow> {
    loop {
        let rows = spans.iter().map(|span| span.rows).sum();
        let bytes = Chunk::bytes_of_spans(&shard.program, &shard.device, (spans, wants_logits));
        if let Some(window) = shard.experts.begin_window(rows, bytes)? {
            return Ok(window);
        }
        match &mut spans[..] {
            [] | [Span { rows: 1, .. }] => return Err(RunnerError::NoSequenceMemory),
            [span] => *span = Span { rows: shorter(rows), end: span.end - rows + shorter(rows) },
            // The rest of a passage would cost another chunk just as the whole of it does.
            _ => spans.truncate(spans.len() - 1),
        }
    }
}
