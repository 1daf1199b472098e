//! Decode: runs a window of generated rows. It verifies each sequence's drafts, samples, and drafts again, with one
//! wait for the device.

use std::ptr::{null, null_mut};

use strata_kernels::ops::{self, NOT_FINITE, ROW_TILE, Row, TokenBias};

use super::error::{Result, RunnerError, check_tokens, require};
use super::forward::window::{Segment, padded};
use super::forward::workspace::{MAX_ROWS, Results, TABLE_EXTRAS, TABLE_SAMPLING, mask_words};
use super::memory::staging::put;
use super::sampling::{Logprobs, Sampling};
use super::sequences::sequence::Sequence;
use super::sequences::store::SequenceStore;
use super::shard::Shard;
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
    /// Keeps every row even if a guess is wrong, to read given text.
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
}

/// Runs one window. The outer error is the whole window's, and an inner one is a single run's.
pub(super) fn run_window(
    shard: &mut Shard,
    store: &mut SequenceStore,
    runs: &mut [Run],
    draft_depth: usize,
    logits: Option<&mut Vec<f32>>,
    late_masks: &mut dyn FnMut() -> Vec<Option<Vec<u32>>>,
) -> Result<Vec<Result<Outcome>>> {
    let rows: usize = runs.iter().map(|run| run.tokens.len()).sum();
    require((1..=MAX_ROWS).contains(&rows), "a generated window holds 1 to 128 rows")?;
    let (context, has_draft_layer) = (shard.program.context, shard.program.model.draft.is_some());
    let mut depth = if has_draft_layer { draft_depth.min(MAX_RUN - 1) } else { 0 };
    let mut table = Table::default();
    for run in runs.iter_mut() {
        // Drafts need pages of their own, and go only as far as there is room for them.
        let end = run.sequence.len() + run.tokens.len();
        store.reserve(run.sequence, end + depth)?;
        table.add_run(shard, store, run)?;
        // The last draft comes `depth` after the new token, and must fit in the context to be of use.
        depth = depth.min(run.sequence.capacity().min(context - 1).saturating_sub(end));
    }
    shard.workspace.send_table(|bytes| table.write(bytes))?;

    let window = shard.experts.begin_window(0, 0)?.ok_or(RunnerError::NoSequenceMemory)?;
    let [opening, body, sample, draft_cache, draft] = Segment::all(rows, runs.len(), depth);
    runs.iter_mut().for_each(|run| run.sequence.is_spoiled = true);
    shard.launch(opening)?;
    shard.send_ngrams(&table.trigrams, None)?;
    shard.launch(body)?;
    let masks = late_masks();
    if masks.iter().any(Option::is_some) {
        (0..rows).zip(&masks).for_each(|(row, mask)| table.set_mask(shard, row, mask.as_deref()));
        shard.workspace.send_table(|bytes| table.write(bytes))?;
    }
    shard.launch(sample)?;
    if let Some(logits) = logits {
        shard.download_logits(rows, logits)?;
    }
    if depth > 0 {
        shard.launch(draft_cache)?;
        (0..depth).try_for_each(|_| shard.launch(draft))?;
    }
    shard.experts.end_window(window)?;
    shard.device.synchronize()?;
    if depth == 0 && has_draft_layer {
        // Nothing waits for this, so it runs during the host's next step.
        shard.launch(draft_cache)?;
    }
    // The window may have read the n-gram table or a pack's experts from their files.
    shard.program.model.check_unchanged()?;

    // SAFETY: the segments that write the results have ended, and no other is launched while the shard is borrowed.
    let results = unsafe { shard.workspace.results() };
    let mut first = 0;
    let outcomes = runs.iter_mut().enumerate().map(|(index, run)| {
        first += run.tokens.len();
        settle(run, results, first - run.tokens.len(), &results.drafts[index], depth)
    });
    Ok(outcomes.collect())
}

/// A generated window as the host builds it.
#[derive(Default)]
struct Table {
    rows: Vec<Row>,
    sampling: Vec<ops::Sampling>,
    /// Masks and biases.
    extras: Vec<u32>,
    trigrams: Vec<Trigram>,
}

impl Table {
    fn add_run(&mut self, shard: &Shard, store: &mut SequenceStore, run: &mut Run) -> Result<()> {
        let (Run { sequence, tokens, sampling, masks, .. }, vocabulary) = (run, shard.program.model.vocabulary);
        require((1..=MAX_RUN).contains(&tokens.len()), "a run holds 1 to 8 tokens")?;
        sampling.check(vocabulary)?;
        check_tokens(tokens.iter().copied(), vocabulary)?;
        let common = store.prepare(sequence, sequence.len() + tokens.len())?;
        let cursor = &sequence.cursor;

        let extras = shard.workspace.table.range::<u32>(TABLE_EXTRAS, 0);
        let bias = extras.wrapping_add(self.extras.len()).cast::<TokenBias>();
        self.extras.extend(sampling.logit_bias.iter().flat_map(|&(token, bias)| [token, bias.to_bits()]));
        let history = common.state.wrapping_add(shard.program.layout.state_bytes).cast();
        let answer_start = cursor.answer_start.unwrap_or(cursor.length + 1) as u32;

        for (run_offset, &token) in (0..).zip(tokens.iter()) {
            let index = cursor.length as u32 + run_offset;
            let (run_length, kept_drafts) = (tokens.len() as u32, cursor.kept_drafts);
            let position = [cursor.position + run_offset; 3];
            self.rows.push(Row { token, index, position, run_offset, run_length, kept_drafts, ..common });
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
            self.set_mask(shard, self.rows.len() - 1, masks.get(run_offset as usize).copied().flatten());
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

    /// Pads the table, writes it as the workspace holds it, and gives the bytes that it reaches.
    fn write(&mut self, bytes: &mut [u8]) -> usize {
        let rows = padded(self.rows.len());
        self.rows.resize(rows, Row { run_length: 1, ..Row::default() });
        self.sampling.resize(rows, ops::Sampling::default());
        put(bytes, 0, &self.rows);
        let end = put(bytes, TABLE_SAMPLING, &self.sampling);
        if self.extras.is_empty() { end } else { put(bytes, TABLE_EXTRAS, &self.extras) }
    }
}

/// Keeps a run's rows up to its first wrong guess, and moves its sequence past them.
///
/// A guess whose own logits are not finite counts as wrong, since the reply may end before it. If not, its row starts
/// the next run and fails there.
fn settle(run: &mut Run, results: &Results, first: usize, drafts: &[u32; MAX_RUN], depth: usize) -> Result<Outcome> {
    let samples = &results.samples[first..first + run.tokens.len()];
    let right = run.tokens[1..].iter().zip(samples).take_while(|(guess, sample)| run.keep_all || guess == sample);
    let kept = 1 + right.count();
    let (kept, depth) = match samples[..kept].iter().position(|&sample| sample == NOT_FINITE) {
        None => (kept, depth),
        Some(row) if row == 0 || run.keep_all => {
            return Err(RunnerError::NotFinite { tokens: run.sequence.len() + row + 1 });
        }
        Some(row) => (row, 0),
    };

    run.sequence.is_spoiled = false;
    let cursor = &mut run.sequence.cursor;
    cursor.answer_start.get_or_insert(cursor.length + 1);
    cursor.push(&run.tokens[..kept]);
    cursor.position += kept as u32;
    cursor.kept_drafts = kept as u32 - 1;

    let logprobs = run.sampling.top_logprobs.map(|wanted| {
        let rows = results.logprobs[first..first + kept].iter().map(|row| Logprobs {
            chosen: row.chosen,
            alternatives: row.tokens.into_iter().zip(row.values).take(wanted.min(row.count as usize)).collect(),
        });
        rows.collect()
    });
    Ok(Outcome {
        tokens: samples[..kept].to_vec(),
        logprobs: logprobs.unwrap_or_default(),
        drafts: (1..=depth).map(|step| drafts[(cursor.length + step) % MAX_RUN]).collect(),
    })
}
