//! Prefill: runs prompts, a chunk at a time. A chunk goes layer by layer, and generated windows may run in between.
//!
//! Nothing here waits for the device unless it must, so the host can prepare one chunk while the one before it runs.
//!
//! In a split, a chunk goes through the shards as a pipeline of *micro-batches*. In each *beat*, every shard runs its
//! layers on one micro-batch and passes it on. On one device, a chunk is one micro-batch and one beat.

mod micro_batch;
#[cfg(test)]
mod tests;

use std::borrow::BorrowMut;
use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;

use self::micro_batch::{MicroBatch, Reading};
use super::error::{Result, RunnerError, check_tokens, require};
use super::forward::chunk::Span;
use super::forward::program::Program;
use super::forward::workspace::residual_bytes;
use super::sequences::sequence::{Cursor, Sequence};
use super::sequences::store::SequenceStore;
use super::shard::Shard;
use super::split::Split;
use super::weights::ngrams::{AHEAD_TOKENS, Trigram};

/// A chunk that the disk holds back still has this many rows, at which a GPU is near its full rate.
const LEAST_ROWS: usize = 2048;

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

    fn overlaps(&self, tokens: &Range<usize>) -> bool {
        self.start < tokens.end && tokens.start < self.end()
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
    sequences: Vec<S>,
    /// For the sequences that have rows, which are the first ones.
    readings: Vec<Reading>,
    /// One for each shard.
    stages: Vec<Stage>,
    rows: usize,
    batch_rows: usize,
    wants_logits: bool,
    /// A *step* is a layer of the shard that has most, and a beat has this many.
    beat_steps: usize,
    steps_run: usize,
    /// Those that were planned. A shard that is short of memory takes more, which [`Self::finish`] runs.
    steps: usize,
}

/// How far one shard has come with a chunk.
struct Stage {
    /// Where each sequence stands after the rows that it has taken.
    cursors: Vec<Cursor>,
    /// The chunk's rows that it took last, and those that it last passed on.
    taken: Range<usize>,
    passed: Range<usize>,
    batch: Option<MicroBatch>,
}

impl<S: BorrowMut<Sequence>> OpenChunk<S> {
    /// Takes as much of the passages, in their order, as a chunk and the memory allow. None may be empty.
    pub(super) fn begin(
        split: &mut Split,
        store: &mut SequenceStore,
        mut passages: Vec<Passage<S>>,
        wants_logits: bool,
    ) -> Result<Self> {
        // Only `finish` can give logits, so a chunk that wants them is planned as one micro-batch.
        let (sizes, shards) = (split.sizes, split.shards.len());
        let left = passages.iter().map(|passage| passage.end.saturating_sub(passage.sequence.borrow().len())).sum();
        let most_rows = match &split.shards[..] {
            [only] => only.experts.chunk_rows(left, sizes.chunk),
            _ if wants_logits => sizes.batch,
            _ => sizes.chunk,
        };
        let spans = Passage::spans(&passages, &split.shards, most_rows)?;
        let most_rows = Passage::read_ngrams(&passages, &spans, &mut split.shards);
        let spans = Passage::spans(&passages, &split.shards, most_rows)?;
        let (mut readings, mut cursors) = (Vec::new(), Vec::new());
        for (passage, span) in passages.iter_mut().zip(&spans) {
            store.make_room(passage.sequence.borrow_mut(), span.end)?;
            readings.push(Reading::new(passage.tokens, passage.pictures, span.end - span.rows..span.end));
            cursors.push(passage.sequence.borrow().cursor.clone());
        }
        let rows = spans.iter().map(|span| span.rows).sum();
        let batch_rows = if wants_logits { rows } else { sizes.batch_rows(rows, shards) };
        let beat_steps = split.shards.iter().map(|shard| shard.program.model.layers.len()).max().unwrap_or(1);
        let stage = |_| Stage { cursors: cursors.clone(), taken: 0..0, passed: 0..0, batch: None };
        let mut chunk = Self {
            sequences: passages.into_iter().map(|passage| passage.sequence).collect(),
            readings,
            stages: (0..shards).map(stage).collect(),
            rows,
            batch_rows,
            wants_logits,
            beat_steps,
            steps_run: 0,
            steps: 0,
        };
        chunk.take_rows(split, store, 0)?;
        // Memory may have been short of what was asked for. That shortens the chunk, and adds no beat to it.
        let (batches, taken) = (rows.div_ceil(batch_rows), chunk.stages[0].taken.len());
        (chunk.rows, chunk.batch_rows) = (rows.min(batches * taken), taken);
        chunk.steps = (batches + shards - 1) * beat_steps;
        Ok(chunk)
    }

    /// The layers that remain to be queued one after another. Those that shards run side by side count once.
    pub fn layers_left(&self) -> usize {
        self.steps - self.steps_run
    }

    /// Those of them up to the end of a beat, if the chunk has several.
    pub fn beat_left(&self) -> Option<usize> {
        (self.steps > self.beat_steps).then(|| self.beat_steps - self.steps_run % self.beat_steps)
    }

    /// Whether running it on would wait for rows of the n-gram table that the disk has yet to give.
    pub(super) fn awaits_disk(&self, split: &Split) -> bool {
        let mut batches = self.stages.iter().map(|stage| stage.batch.as_ref()).zip(&split.shards);
        batches.any(|(batch, shard)| batch.is_some_and(|batch| batch.awaits_disk(shard)))
    }

    /// Queues up to so many further layers. After an error the chunk can only be dropped.
    pub(super) fn run_layers(&mut self, split: &mut Split, store: &mut SequenceStore, count: usize) -> Result<()> {
        let end = self.steps_run + count.min(self.layers_left());
        while self.steps_run < end {
            let beat_start = self.steps_run / self.beat_steps * self.beat_steps;
            if self.steps_run == beat_start && beat_start > 0 {
                self.pass_on(split, store, &mut |_| {})?;
            }
            self.steps_run = end.min(beat_start + self.beat_steps);
            self.run_beat(&mut split.shards, self.steps_run - beat_start)?;
        }
        Ok(())
    }

    /// Queues all that is left, and gives the sequences back, each moved past its rows.
    ///
    /// A chunk that wants logits has one sequence, and gives `on_logits` those that follow each of its rows.
    pub(super) fn finish(
        mut self,
        split: &mut Split,
        store: &mut SequenceStore,
        on_logits: OnLogits,
    ) -> Result<Vec<S>> {
        self.run_layers(split, store, usize::MAX)?;
        while self.stages.iter().any(|stage| stage.batch.is_some()) {
            self.pass_on(split, store, on_logits)?;
            self.run_beat(&mut split.shards, self.beat_steps)?;
        }
        for (sequence, cursor) in self.sequences.iter_mut().zip(self.stages.swap_remove(0).cursors) {
            let sequence = sequence.borrow_mut();
            (sequence.cursor, sequence.is_spoiled) = (cursor, false);
        }
        Ok(self.sequences)
    }

    /// Has each shard queue its layers up to this step of the beat.
    ///
    /// Each has a thread of its own for that, since a full queue or an expert cache can make the host wait.
    fn run_beat(&mut self, shards: &mut [Shard], step: usize) -> Result<()> {
        let busy = self.stages.iter_mut().zip(shards).filter_map(|(stage, shard)| Some((stage.batch.as_mut()?, shard)));
        let beat_steps = self.beat_steps;
        let mut jobs = busy.map(|(batch, shard)| {
            let layers = (step * shard.program.model.layers.len()).div_ceil(beat_steps);
            move || batch.run_up_to(shard, layers)
        });
        thread::scope(|scope| {
            let Some(mut own) = jobs.next() else { return Ok(()) };
            let others: Vec<_> = jobs.map(|job| scope.spawn(job)).collect();
            own()?;
            others.into_iter().try_for_each(|other| other.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })
    }

    /// Between two beats, ends each micro-batch whose rows can go on, and gives each idle shard its next.
    fn pass_on(&mut self, split: &mut Split, store: &mut SequenceStore, on_logits: OnLogits) -> Result<()> {
        for (index, shard) in split.shards.iter_mut().enumerate() {
            // A crossing holds one micro-batch, which the next shard may have memory to take only bit by bit.
            let is_clear =
                self.stages.get(index + 1).is_none_or(|next| next.taken.end == self.stages[index].passed.end);
            let stage = &mut self.stages[index];
            let Some(batch) = stage.batch.take_if(|_| is_clear) else { continue };
            if let Some(boundary) = split.boundaries.get_mut(index) {
                boundary.chunks.send(&shard.device, &batch.residual(shard))?;
            }
            batch.finish(shard, on_logits)?;
            stage.passed = stage.taken.clone();
        }
        (0..self.stages.len()).try_for_each(|index| self.take_rows(split, store, index))
    }

    /// Begins a shard's next micro-batch, if it has none and rows are waiting for it.
    fn take_rows(&mut self, split: &mut Split, store: &mut SequenceStore, index: usize) -> Result<()> {
        let offered = self.stages[..index].last().map_or(0..self.rows, |earlier| earlier.passed.clone());
        let (stage, shard) = (&mut self.stages[index], &mut split.shards[index]);
        let (first, most_rows) = (stage.taken.end, self.batch_rows.min(offered.end - stage.taken.end));
        if stage.batch.is_some() || most_rows == 0 {
            return Ok(());
        }
        let sequences = self.sequences.iter_mut().map(S::borrow_mut);
        let passages = itertools::multizip((&self.readings, sequences, &mut stage.cursors)).collect();
        let batch = MicroBatch::begin((shard, index), store, passages, most_rows, self.wants_logits)?;
        if let Some(boundary) = split.boundaries[..index].last_mut() {
            let offset = (first - offered.start) * residual_bytes(&shard.program.model);
            boundary.chunks.receive(&shard.device, offset, &batch.residual(shard))?;
        }
        (stage.taken, stage.batch) = (first..first + batch.rows(), Some(batch));
        Ok(())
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

    /// Starts reading the n-gram rows of these spans and of what follows them, and gives the rows that the chunk should
    /// have. Where a chunk has no experts to fetch, it is better short than waiting long for the disk.
    fn read_ngrams(passages: &[Self], spans: &[Span], shards: &mut [Shard]) -> usize {
        let is_resident = shards.iter().all(|shard| shard.experts.cache().is_none());
        let rows: usize = spans.iter().map(|span| span.rows).sum();
        let Some(gatherer) = shards.iter_mut().find_map(|shard| shard.gatherer.as_mut()) else { return rows };
        let unread = |place: usize| {
            let Self { sequence, tokens, .. } = &passages[place];
            let cursor = &sequence.borrow().cursor;
            Trigram::each(&cursor.recent, &tokens[cursor.length..])
        };
        let own: Vec<_> = spans.iter().enumerate().flat_map(|(place, span)| unread(place).take(span.rows)).collect();
        gatherer.read_ahead(&own);
        let ready = gatherer.ready(&own);
        if is_resident && rows - ready > 2 * LEAST_ROWS {
            return ready.max(LEAST_ROWS);
        }
        let later = spans.iter().enumerate().flat_map(|(place, span)| unread(place).skip(span.rows));
        gatherer.read_ahead(&later.take(AHEAD_TOKENS).collect::<Vec<_>>());
        rows
    }

    /// The spans of the leading passages, within `most_rows`. One that swaps its pages in has a chunk to itself.
    fn spans(passages: &[Self], shards: &[Shard], mut most_rows: usize) -> Result<Vec<Span>> {
        let swaps = |span: &Span| shards.iter().any(|shard| span.swap_bytes(&shard.program) > 0);
        let mut spans: Vec<Span> = Vec::new();
        for passage in passages {
            passage.check(&shards[0].program)?;
            let start = passage.sequence.borrow().len();
            let rows = most_rows.min(passage.end - start);
            let span = Span { rows, end: start + rows };
            if rows == 0 || spans.first().is_some_and(|first| swaps(first) || swaps(&span)) {
                break;
            }
            most_rows -= rows;
            spans.push(span);
        }
        require(!spans.is_empty(), "a chunk needs a row")?;
        Ok(spans)
    }
}
