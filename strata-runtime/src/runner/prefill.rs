//! Prefill: runs a prompt, a chunk at a time. The host prepares one chunk while the device runs the one before it.

use std::sync::Arc;

use strata_kernels::ops::Row;
use strata_kernels::{Buffer, Device};

use super::error::{Result, RunnerError, check_tokens, require};
use super::forward::chunk::{Chunk, ChunkShape, shorter};
use super::forward::program::Program;
use super::memory::staging::put;
use super::sequences::sequence::Sequence;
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
pub(super) type OnLogits<'a> = &'a mut dyn FnMut(&[f32]);

/// A whole prompt, of which the part from where a sequence stands up to `end` has been checked.
#[derive(Clone, Copy)]
pub(super) struct Prefill<'a> {
    tokens: &'a [u32],
    end: usize,
    pictures: &'a [Picture],
}

impl<'a> Prefill<'a> {
    pub fn new(
        program: &Program,
        sequence: &Sequence,
        tokens: &'a [u32],
        end: usize,
        pictures: &'a [Picture],
    ) -> Result<Self> {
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
        Ok(Self { tokens, end, pictures })
    }

    /// Runs the next chunk, which has `most_rows` or as many as there is memory for.
    pub fn run_chunk(
        self,
        shard: &mut Shard,
        store: &mut SequenceStore,
        sequence: &mut Sequence,
        most_rows: usize,
        on_logits: &mut Option<OnLogits>,
    ) -> Result<()> {
        let (tokens, start, end) = (self.tokens, sequence.len(), self.end.min(sequence.len() + most_rows));
        let common = store.prepare(sequence, end)?;
        let mut shape = ChunkShape { rows: end - start, end, wants_logits: on_logits.is_some() };
        let mut window = begin_window(shard, &mut shape)?;
        let (memory, end) = (window.memory.clone(), shape.end);
        let chunk =
            Chunk::record(&shard.program, &shard.addresses(Some(&window)), &shard.device, shape, memory.pointer());
        tracing::debug!("reading tokens {start} to {end} in {}", Size(memory.bytes()));

        let row = |index: usize| Row {
            token: tokens[index],
            index: index as u32,
            run_offset: (index - start) as u32,
            run_length: shape.rows as u32,
            ..common
        };
        let mut rows: Vec<_> = (start..end).map(row).collect();
        let (room, width) = (memory.slice(chunk.frame.temporaries..), shard.program.model.width);
        let next_position = self.place_rows(&mut rows, sequence.cursor.position, &shard.device, &room, width)?;
        // The draft layer takes the token after a row's own. A text's last has none, and nothing will attend to it.
        let next_tokens: Vec<_> = (start..end).map(|index| tokens.get(index + 1).copied().unwrap_or(0)).collect();
        shard.workspace.send_table(|bytes| {
            let rows_end = put(bytes, 0, &rows);
            put(bytes, rows_end, &next_tokens)
        })?;
        let swap = match chunk.page_swap.clone() {
            room if room.is_empty() => None,
            room => Some(store.swap_in(sequence, start..end, &memory.slice(room))?),
        };

        let scratch = memory.slice(chunk.scratch.clone());
        let mut run = |shard: &mut Shard, list| shard.run(list, &scratch, &mut window, swap.as_ref());
        sequence.is_spoiled = true;
        run(shard, &chunk.opening)?;
        let trigrams: Vec<_> = Trigram::each(&sequence.cursor.recent, &tokens[start..end]).collect();
        shard.send_ngrams(&trigrams, Some(memory.slice(chunk.frame.ngrams..chunk.frame.temporaries)))?;
        run(shard, &chunk.body)?;
        let (mut logits, mut not_finite, mut lengths) = (Vec::new(), None, start + 1..);
        for (rows, head) in &chunk.heads {
            run(shard, head)?;
            shard.download_logits(*rows, &mut logits)?;
            for (logits, length) in logits.chunks(shard.program.model.vocabulary).zip(&mut lengths) {
                not_finite = not_finite.or(logits.iter().any(|logit| !logit.is_finite()).then_some(length));
                on_logits.iter_mut().filter(|_| not_finite.is_none()).for_each(|each| each(logits));
            }
        }
        run(shard, &chunk.draft_cache)?;
        // A host that has stalled also leaves numbers that mean nothing, and is the cause to report.
        shard.experts.end_window(window)?;
        if let Some(tokens) = not_finite {
            return Err(RunnerError::NotFinite { tokens });
        }
        sequence.is_spoiled = false;
        sequence.cursor.push(&tokens[start..end]);
        sequence.cursor.position = next_position;
        Ok(())
    }

    /// Gives rows their positions and uploads those of pictures to `room`. Returns the position that follows.
    ///
    /// All cells of a picture share its first position as their time, so that stands still until the picture ends.
    fn place_rows(
        self,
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

/// Opens a chunk's window, and shortens the chunk until there is memory for it.
fn begin_window(shard: &mut Shard, shape: &mut ChunkShape) -> Result<OpenWindow> {
    loop {
        let bytes = Chunk::bytes(&shard.program, &shard.device, *shape);
        if let Some(window) = shard.experts.begin_window(shape.rows, bytes)? {
            return Ok(window);
        }
        if shape.rows == 1 {
            return Err(RunnerError::NoSequenceMemory);
        }
        let dropped = shape.rows - shorter(shape.rows);
        (shape.rows, shape.end) = (shape.rows - dropped, shape.end - dropped);
    }
}
