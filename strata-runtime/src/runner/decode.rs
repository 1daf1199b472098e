//! Decode: runs a window of generated rows. It verifies each sequence's drafts, samples, and drafts again, with one
//! wait for the device. A split may take a wide window in two halves, and then waits once for each.

use std::collections::VecDeque;
use std::ptr::{null, null_mut};
use std::time::Instant;

use strata_kernels::ops::{self, NOT_FINITE, ROW_TILE, Row, TokenBias};

use super::error::{Result, RunnerError, check_tokens, require};
use super::forward::program::Program;
use super::forward::window::{Segment, padded};
use super::forward::workspace::{Results, TABLE_EXTRAS, TABLE_SAMPLING, mask_words};
use super::memory::staging::put;
use super::sampling::{Logprobs, Sampling};
use super::sequences::sequence::Sequence;
use super::sequences::store::SequenceStore;
use super::shard::Shard;
use super::shard::experts::OpenWindow;
use super::split::Split;
use super::weights::ngrams::Trigram;

const MAX_RUN: usize = ROW_TILE as usize;

/// One sequence's rows in a generated window.
pub struct Run<'a, S = Sequence> {
    /// The sequence, which moves on by as many tokens as its [`Outcome`] has.
    pub sequence: &'a mut S,
    /// Its next token, then up to seven guesses at those that follow.
    pub tokens: &'a [u32],
    /// How its tokens are chosen.
    pub sampling: &'a Sampling,
    /// For each row, the tokens that it may sample: bit `t % 32` of word `t / 32`. A row without a mask may take any.
    pub masks: &'a [Option<&'a [u32]>],
    /// Keeps every row even if a guess is wrong, to read given text. Such a run then has no drafts.
    pub keep_all: bool,
}

/// What came of a [`Run`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    /// The sample of each kept row: the right guesses and one token more, which starts the next run.
    pub tokens: Vec<u32>,
    /// One for each token, if they were asked for.
    pub logprobs: Vec<Logprobs>,
    /// The draft layer's guesses at what follows.
    pub drafts: Vec<u32>,
    /// The log probability that the draft layer gives each of those.
    pub draft_logprobs: Vec<f32>,
}

/// Runs one window. The outer error is the whole window's, and an inner one is a single run's.
pub(super) fn run_window(
    split: &mut Split,
    store: &mut SequenceStore,
    runs: &mut [Run],
    draft_depth: usize,
    mut logits: Option<&mut Vec<f32>>,
    late_masks: &mut dyn FnMut() -> Vec<Option<Vec<u32>>>,
) -> Result<Vec<Result<Outcome>>> {
    let (started, rows) = (Instant::now(), runs.iter().map(|run| run.tokens.len()).sum());
    let fits = |shard: &Shard| (1..=shard.program.workspace.window_rows).contains(&rows);
    require(split.shards.iter().all(fits), "a generated window holds from one row to the runner's `window_rows`")?;
    let Program { model, context, .. } = &split.last().program;
    let mut depth = if model.draft.is_some() { draft_depth.min(MAX_RUN - 1) } else { 0 };
    for run in runs.iter_mut() {
        // Drafts need pages of their own, and go only as far as there is room for them.
        let end = run.sequence.len() + run.tokens.len();
        store.reserve(run.sequence, end + depth)?;
        // The last draft comes `depth` after the new token, and must fit in the context to be of use.
        depth = depth.min(run.sequence.capacity().min(context - 1).saturating_sub(end));
    }
    let shape = (split.shards.len() > 1 && runs.len() > 1).then_some((padded(rows), depth));
    let halves = if shape.is_some_and(|shape| split.halving.should_halve(shape)) { 2 } else { 1 };
    let table = |runs| Table::new(split, store, runs);
    let mut tables = runs.chunks_mut(runs.len().div_ceil(halves)).map(table).collect::<Result<Vec<_>>>()?;
    runs.iter_mut().for_each(|run| run.sequence.is_spoiled = true);
    logits.iter_mut().for_each(|logits| logits.clear());

    // The first half is queued on all shards at once. Each is given the second as soon as it has ended the first.
    let (mut windows, mut masks, mut outcomes) = (VecDeque::new(), None, Vec::new());
    for half in 0..=tables.len() {
        let first_row: usize = tables[..half].iter().map(|table| table.trigrams.len()).sum();
        for index in 0..split.shards.len() {
            let (shard, is_last) = (&mut split.shards[index], index == split.boundaries.len());
            if let Some(table) = tables[..half].last() {
                windows.pop_front().map_or(Ok(()), |window| shard.experts.end_window(window))?;
                shard.device.synchronize()?;
                if is_last {
                    outcomes.extend(table.outcomes(shard, &runs[outcomes.len()..][..table.runs], depth)?);
                }
            }
            let Some(table) = tables.get_mut(half) else { continue };
            windows.push_back(table.queue_layers(split, index)?);
            if is_last {
                let masks = masks.get_or_insert_with(&mut *late_masks).get(first_row..).unwrap_or_default();
                table.queue_sampling(&mut split.shards[index], masks, depth, logits.as_deref_mut())?;
            }
        }
    }
    // The window may have read the n-gram table or a pack's experts from their files.
    split.last().program.model.check_unchanged()?;
    shape.into_iter().for_each(|shape| split.halving.observe(shape, started.elapsed()));

    for (run, outcome) in runs.iter_mut().zip(&outcomes) {
        outcome.iter().for_each(|outcome| keep(run, outcome.tokens.len()));
    }
    let kept = outcomes.iter().flatten().map(|outcome| outcome.tokens.len()).sum();
    split.shards.iter_mut().filter_map(|shard| shard.experts.cache_mut()).for_each(|cache| cache.trace.kept(kept));
    Ok(outcomes)
}

/// A generated window, or one half of it, as the host builds it.
#[derive(Default)]
struct Table {
    runs: usize,
    /// For each shard, since a row names that shard's state and pages.
    rows: Vec<Vec<Row>>,
    sampling: Vec<ops::Sampling>,
    /// Masks and biases.
    extras: Vec<u32>,
    /// One for each row that is not padding.
    trigrams: Vec<Trigram>,
}

impl Table {
    fn new(split: &Split, store: &mut SequenceStore, runs: &mut [Run]) -> Result<Self> {
        let mut table = Self { runs: runs.len(), rows: vec![Vec::new(); split.shards.len()], ..Self::default() };
        runs.iter_mut().try_for_each(|run| table.add_run(split.last(), store, run))?;
        let rows = padded(table.trigrams.len());
        table.rows.iter_mut().for_each(|each| each.resize(rows, Row { run_length: 1, ..Row::default() }));
        table.sampling.resize(rows, ops::Sampling::default());
        Ok(table)
    }

    /// Opens a shard's window, and queues the rows' way through its layers, from the shard before it and on to the next.
    fn queue_layers(&self, split: &mut Split, index: usize) -> Result<OpenWindow> {
        let (shard, rows) = (&mut split.shards[index], self.rows[index].len());
        let [opening, body, ..] = Segment::all(rows, self.runs, 0);
        shard.workspace.send_table(|bytes| self.write(index, bytes))?;
        let window = shard.experts.begin_window(0, 0)?.ok_or(RunnerError::NoSequenceMemory)?;
        if let Some(boundary) = split.boundaries[..index].last_mut() {
            boundary.windows.receive(&shard.device, 0, &shard.residual(rows))?;
        }
        shard.launch(opening)?;
        shard.send_ngrams(&self.trigrams, None)?;
        shard.launch(body)?;
        if let Some(boundary) = split.boundaries.get_mut(index) {
            boundary.windows.send(&shard.device, &shard.residual(rows))?;
        }
        Ok(window)
    }

    /// Has the last shard sample the rows and draft what follows. It appends to `logits`.
    fn queue_sampling(
        &mut self,
        shard: &mut Shard,
        masks: &[Option<Vec<u32>>],
        depth: usize,
        logits: Option<&mut Vec<f32>>,
    ) -> Result<()> {
        let rows = self.trigrams.len();
        let [.., sample, draft_cache, draft] = Segment::all(rows, self.runs, depth);
        if masks.iter().take(rows).any(Option::is_some) {
            (0..rows).zip(masks).for_each(|(row, mask)| self.set_mask(shard, row, mask.as_deref()));
            shard.workspace.send_table(|bytes| self.write(self.rows.len() - 1, bytes))?;
        }
        shard.launch(sample)?;
        if let Some(logits) = logits {
            shard.download_logits(rows, logits)?;
        }
        if depth > 0 {
            shard.launch(draft_cache)?;
            (0..depth).try_for_each(|_| shard.launch(draft))?;
        }
        Ok(())
    }

    /// What came of its runs, once the last shard has ended them.
    fn outcomes(&self, shard: &mut Shard, runs: &[Run], depth: usize) -> Result<Vec<Result<Outcome>>> {
        if depth == 0 && shard.program.model.draft.is_some() {
            // Nothing waits for this, so it runs during the host's next step.
            let [.., draft_cache, _] = Segment::all(self.trigrams.len(), self.runs, depth);
            shard.launch(draft_cache)?;
        }
        // SAFETY: the segments that write the results have ended, and no other is launched while the shard is borrowed.
        let results = unsafe { shard.workspace.results() };
        let mut first = 0;
        let outcomes = runs.iter().enumerate().map(|(index, run)| {
            first += run.tokens.len();
            outcome(run, results, first - run.tokens.len(), index, depth)
        });
        Ok(outcomes.collect())
    }

    /// `shard` is the last.
    fn add_run(&mut self, shard: &Shard, store: &mut SequenceStore, run: &mut Run) -> Result<()> {
        let (Run { sequence, tokens, sampling, masks, .. }, vocabulary) = (run, shard.program.model.vocabulary);
        require((1..=MAX_RUN).contains(&tokens.len()), "a run holds 1 to 8 tokens")?;
        sampling.check(vocabulary)?;
        check_tokens(tokens.iter().copied(), vocabulary)?;
        store.make_room(sequence, sequence.len() + tokens.len())?;
        let common = (0..self.rows.len()).map(|index| store.prepare(sequence, index)).collect::<Result<Vec<_>>>()?;
        let cursor = &sequence.cursor;

        let extras = shard.workspace.table.range::<u32>(TABLE_EXTRAS, 0);
        let bias = extras.wrapping_add(self.extras.len()).cast::<TokenBias>();
        self.extras.extend(sampling.logit_bias.iter().flat_map(|&(token, bias)| [token, bias.to_bits()]));
        let history = common[common.len() - 1].state.wrapping_add(shard.program.layout.state_bytes).cast();
        let answer_start = cursor.answer_start.unwrap_or(cursor.length + 1) as u32;

        for (run_offset, &token) in (0..).zip(tokens.iter()) {
            let index = cursor.length as u32 + run_offset;
            let (run_length, kept_drafts) = (tokens.len() as u32, cursor.kept_drafts);
            let position = [cursor.position + run_offset; 3];
            for (rows, &common) in self.rows.iter_mut().zip(&common) {
                rows.push(Row { token, index, position, run_offset, run_length, kept_drafts, ..common });
            }
            self.sampling.push(ops::Sampling {
                history: if sampling.has_penalties() { history } else { null_mut() },
                bias,
                mask: null(),
                seed: sampling.seed,
                position: index + 1,
                token,
                run_offset,
                repetition_start: answer_start,
                answer_start,
                bias_count: sampling.logit_bias.len() as u32,
                temperature: sampling.temperature,
                top_k: sampling.top_k,
                top_p: sampling.top_p,
                min_p: sampling.min_p,
                presence_penalty: sampling.presence_penalty,
                frequency_penalty: sampling.frequency_penalty,
                repetition_penalty: sampling.repetition_penalty,
                logprobs: sampling.top_logprobs.is_some().into(),
            });
            self.set_mask(shard, self.sampling.len() - 1, masks.get(run_offset as usize).copied().flatten());
        }
        self.trigrams.extend(Trigram::each(&cursor.recent, tokens));
        Ok(())
    }

    fn set_mask(&mut self, shard: &Shard, row: usize, mask: Option<&[u32]>) {
        let (Some(mask), start) = (mask, self.extras.len()) else { return };
        self.extras.extend(mask);
        self.extras.resize(start + mask_words(shard.program.model.vocabulary), 0);
        self.sampling[row].mask = shard.workspace.table.range::<u32>(TABLE_EXTRAS, 0).wrapping_add(start);
    }

    /// Writes the table as a shard's workspace holds it, and gives the bytes that it reaches. Only the last one samples.
    fn write(&self, shard: usize, bytes: &mut [u8]) -> usize {
        let end = put(bytes, 0, &self.rows[shard]);
        if shard + 1 < self.rows.len() {
            return end;
        }
        let end = put(bytes, TABLE_SAMPLING, &self.sampling);
        if self.extras.is_empty() { end } else { put(bytes, TABLE_EXTRAS, &self.extras) }
    }
}

/// The samples of a run's rows up to its first wrong guess.
///
/// A guess whose own logits are not finite counts as wrong, since the reply may end before it. If not, its row starts
/// the next run and fails there.
fn outcome(run: &Run, results: &Results, first: usize, index: usize, depth: usize) -> Result<Outcome> {
    let samples = &results.samples[first..first + run.tokens.len()];
    let right = run.tokens[1..].iter().zip(samples).take_while(|(guess, sample)| guess == sample).count();
    let kept = if run.keep_all { samples.len() } else { 1 + right };
    // The device has drafted from the row before the first wrong guess.
    let depth = if kept == 1 + right { depth } else { 0 };
    let (kept, depth) = match samples[..kept].iter().position(|&sample| sample == NOT_FINITE) {
        None => (kept, depth),
        Some(row) if row == 0 || run.keep_all => {
            return Err(RunnerError::NotFinite { tokens: run.sequence.len() + row + 1 });
        }
        Some(row) => (row, 0),
    };

    let logprobs = run.sampling.top_logprobs.map(|wanted| {
        let rows = results.logprobs[first..first + kept].iter().map(|row| Logprobs {
            chosen: row.chosen,
            alternatives: row.tokens.into_iter().zip(row.values).take(wanted.min(row.count as usize)).collect(),
        });
        rows.collect()
    });
    let places = (1..=depth).map(|step| (run.sequence.len() + kept + step) % MAX_RUN);
    Ok(Outcome {
        tokens: samples[..kept].to_vec(),
        logprobs: logprobs.unwrap_or_default(),
        drafts: places.clone().map(|place| results.drafts[index][place]).collect(),
        draft_logprobs: places.map(|place| results.draft_logprobs[index][place]).collect(),
    })
}

/// Moves a run's sequence past so many of its rows.
fn keep(run: &mut Run, rows: usize) {
    run.sequence.is_spoiled = false;
    let cursor = &mut run.sequence.cursor;
    cursor.answer_start.get_or_insert(cursor.length + 1);
    cursor.push(&run.tokens[..rows]);
    cursor.position += rows as u32;
    cursor.kept_drafts = rows as u32 - 1;
}
