//! The rows of a chunk that one shard runs at a time. On one device, they are all of it.

use std::ops::Range;

use strata_kernels::ops::Row;
use strata_kernels::{Buffer, Device};

use super::{OnLogits, Picture};
use crate::runner::error::{Result, RunnerError};
use crate::runner::forward::chunk::{Chunk, Span, shorter};
use crate::runner::forward::op_list::OpList;
use crate::runner::forward::workspace::residual_bytes;
use crate::runner::memory::staging::put;
use crate::runner::sequences::pages::PageSwap;
use crate::runner::sequences::sequence::{Cursor, Sequence};
use crate::runner::sequences::store::SequenceStore;
use crate::runner::shard::Shard;
use crate::runner::shard::experts::OpenWindow;
use crate::runner::size::Size;
use crate::runner::weights::ngrams::Trigram;

/// What a chunk reads of one prompt.
pub(super) struct Reading {
    range: Range<usize>,
    /// Those in the range, and the one after it.
    tokens: Vec<u32>,
    pictures: Vec<Picture>,
}

pub(super) struct MicroBatch {
    window: OpenWindow,
    chunk: Chunk,
    swap: Option<PageSwap>,
    /// Those of all rows.
    trigrams: Vec<Trigram>,
    /// The index of its first row in that row's sequence.
    start: usize,
    layers_run: usize,
}

impl MicroBatch {
    /// Takes as many rows from where the cursors stand as `most_rows` and the memory allow, and moves the cursors on.
    ///
    /// `index` is the shard's. The sequences must have room for their readings.
    pub fn begin(
        (shard, index): (&mut Shard, usize),
        store: &mut SequenceStore,
        mut passages: Vec<(&Reading, &mut Sequence, &mut Cursor)>,
        mut most_rows: usize,
        wants_logits: bool,
    ) -> Result<Self> {
        passages.retain(|(reading, _, cursor)| cursor.length < reading.range.end);
        let spans = passages.iter().map_while(|(reading, _, cursor)| {
            let rows = most_rows.min(reading.range.end - cursor.length);
            most_rows -= rows;
            (rows > 0).then_some(Span { rows, end: cursor.length + rows })
        });
        let (mut spans, start) = (spans.collect(), passages[0].2.length);
        let window = begin_window(shard, &mut spans, wants_logits)?;
        let (memory, addresses) = (&window.memory, shard.addresses(Some(&window)));
        let chunk = Chunk::record(&shard.program, &addresses, &shard.device, (&spans, wants_logits), memory.pointer());

        let (mut rows, mut next_tokens, mut trigrams) = (Vec::new(), Vec::new(), Vec::new());
        let (model, mut swap) = (&shard.program.model, None);
        for ((reading, sequence, cursor), span) in passages.into_iter().zip(&spans) {
            let (start, end, first, common) =
                (span.end - span.rows, span.end, rows.len(), store.prepare(sequence, index)?);
            tracing::debug!("reading tokens {start} to {end} in {}", Size(memory.bytes()));
            let tokens = reading.tokens(start..end);
            rows.extend((0..).zip(tokens).map(|(run_offset, &token)| Row {
                token,
                index: start as u32 + run_offset,
                run_offset,
                run_length: span.rows as u32,
                ..common
            }));
            next_tokens.extend_from_slice(reading.tokens(start + 1..end + 1));
            trigrams.extend(Trigram::each(&cursor.recent, tokens));
            let room = memory.slice(chunk.frame.temporaries + first * model.width * size_of::<f32>()..);
            let room = model.is_first_part().then_some((&shard.device, &room, model.width));
            cursor.position = reading.place_rows(&mut rows[first..], cursor.position, room)?;
            cursor.push(tokens);
            if !chunk.page_swap.is_empty() {
                swap = Some(store.swap_in(sequence, index, start..end, &memory.slice(chunk.page_swap.clone()))?);
            }
            sequence.is_spoiled = true;
        }
        shard.workspace.send_table_to(&memory.slice(chunk.table.clone()), |bytes| {
            let rows_end = put(bytes, 0, &rows);
            put(bytes, rows_end, &next_tokens)
        })?;
        Ok(Self { window, chunk, swap, trigrams, start, layers_run: 0 })
    }

    pub fn rows(&self) -> usize {
        self.trigrams.len()
    }

    /// Where its rows' residual is, before the shard's layers and after them.
    pub fn residual(&self, shard: &Shard) -> Buffer {
        self.window.memory.part(self.chunk.frame.streams, self.rows() * residual_bytes(&shard.program.model))
    }

    pub fn awaits_disk(&self, shard: &Shard) -> bool {
        let gatherer = shard.gatherer.as_ref().filter(|_| self.layers_run <= self.chunk.opening_layers);
        gatherer.is_some_and(|gatherer| gatherer.ready(&self.trigrams) < self.rows())
    }

    /// Queues those of the shard's first so many layers that it has not yet.
    pub fn run_up_to(&mut self, shard: &mut Shard, layers: usize) -> Result<()> {
        while self.layers_run < layers {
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

    /// Queues what follows the last layer, and gives `on_logits` any logits that were wanted.
    pub fn finish(mut self, shard: &mut Shard, on_logits: OnLogits) -> Result<()> {
        let [closing, draft_cache] = [&mut self.chunk.closing, &mut self.chunk.draft_cache].map(std::mem::take);
        self.run(shard, &closing)?;
        let (mut logits, mut not_finite, mut lengths) = (Vec::new(), None, self.start + 1..);
        for (rows, head) in std::mem::take(&mut self.chunk.heads) {
            self.run(shard, &head)?;
            logits.clear();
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
        not_finite.map_or(Ok(()), |tokens| Err(RunnerError::NotFinite { tokens }))
    }

    fn run(&mut self, shard: &mut Shard, list: &OpList) -> Result<()> {
        let scratch = self.window.memory.slice(self.chunk.scratch.clone());
        shard.run(list, &scratch, &mut self.window, self.swap.as_ref())
    }
}

impl Reading {
    /// `tokens` and `pictures` are the whole prompt's.
    pub fn new(tokens: &[u32], pictures: &[Picture], range: Range<usize>) -> Self {
        // The draft layer takes the token after a row's own. A text's last has none, and nothing will attend to it.
        let tokens = tokens[range.start..].iter().copied().chain([0]).take(range.len() + 1).collect();
        let pictures = pictures.iter().filter(|picture| picture.overlaps(&range)).cloned().collect();
        Self { range, tokens, pictures }
    }

    fn tokens(&self, indices: Range<usize>) -> &[u32] {
        &self.tokens[indices.start - self.range.start..][..indices.len()]
    }

    /// Gives rows their positions, and returns the position that follows. The shard that embeds the rows gives `room`
    /// on its device and the model's width, and those of pictures are uploaded there.
    ///
    /// All cells of a picture share its first position as their time, so that stands still until the picture ends.
    fn place_rows(&self, rows: &mut [Row], mut position: u32, room: Option<(&Device, &Buffer, usize)>) -> Result<u32> {
        let (start, end) = (rows[0].index as usize, rows[0].index as usize + rows.len());
        let pictures: Vec<_> = self.pictures.iter().filter(|picture| picture.overlaps(&(start..end))).collect();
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
                    if index + 1 == picture.end() {
                        position += picture.rows.max(picture.columns) as u32;
                    }
                }
            }
        }
        let Some((device, room, width)) = room else { return Ok(position) };
        let room = |index: usize| room.slice((index - start) * width * size_of::<f32>()..);
        for picture in pictures {
            let (first, last) = (picture.start.max(start), picture.end().min(end));
            (first..last).for_each(|index| rows[index - start].embedding = room(index).pointer());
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
