//! Runs a generated window: verifies each sequence's drafts, samples, and drafts again, with one wait for the device.

use std::collections::hash_map::Entry;
use std::ptr::{null, null_mut};

use strata_kernels::Recording;
use strata_kernels::ops::{self, ROW_TILE, Row, TokenBias};

use super::measure;
use crate::runner::error::{Result, check_tokens, require};
use crate::runner::forward::workspace::{MAX_ROWS, Results, Segment, TABLE_EXTRAS, TABLE_SAMPLING, mask_words, padded};
use crate::runner::memory::staging::put;
use crate::runner::sampling::{Logprobs, MAX_LOGIT_BIAS, Sampling};
use crate::runner::weights::ngrams::Trigram;
use crate::runner::{Runner, Sequence};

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

/// A generated window as the host builds it.
#[derive(Default)]
struct Table {
    rows: Vec<Row>,
    sampling: Vec<ops::Sampling>,
    /// Masks and biases.
    extras: Vec<u32>,
    trigrams: Vec<Trigram>,
}

impl Runner {
    /// Runs one window of up to 128 rows. With a draft layer, each outcome has up to `draft_depth` drafts.
    ///
    /// `logits`, if given, is replaced by those of every row, after any penalties, bias and masks.
    pub fn generate(
        &mut self,
        runs: &mut [Run],
        draft_depth: usize,
        logits: Option<&mut Vec<f32>>,
    ) -> Result<Vec<Outcome>> {
        let count: usize = runs.iter().map(|run| run.tokens.len()).sum();
        require((1..=MAX_ROWS).contains(&count), "a generated window holds 1 to 128 rows")?;
        let mut depth = if self.info.has_draft_layer { draft_depth.min(MAX_RUN - 1) } else { 0 };
        let mut table = Table::default();
        for run in runs.iter_mut() {
            // Drafts need cache of their own, and go only as far as there is room for it.
            let end = run.sequence.len() + run.tokens.len();
            self.reserve(run.sequence, end + depth)?;
            self.add_run(run, &mut table)?;
            // The last draft comes `depth` after the new token, and must fit in the context to be of use.
            depth = depth.min(run.sequence.capacity().min(self.info.context - 1).saturating_sub(end));
        }
        self.send_table(&mut table)?;
        let sequence_bytes = self.fit_cache()?;
        let _awake = match &mut self.program.experts.cache {
            Some(cache) => cache.leave_free(sequence_bytes).and_then(|()| cache.begin_window())?,
            None => None,
        };

        let [opening, body, draft_cache, draft] = self.segments(count, runs.len(), depth);
        runs.iter_mut().for_each(|run| run.sequence.is_spoiled = true);
        self.launch(opening)?;
        self.send_ngrams(&table.trigrams, self.workspace.frame(&self.program))?;
        self.launch(body)?;
        if let Some(logits) = logits {
            self.download_logits(count, logits)?;
        }
        if depth > 0 {
            self.launch(draft_cache)?;
            (0..depth).try_for_each(|_| self.launch(draft))?;
        }
        self.synchronize()?;
        self.program.experts.cache.iter_mut().try_for_each(|cache| cache.end_window())?;
        if depth == 0 && self.info.has_draft_layer {
            // Nothing waits for this, so it runs during the host's next step.
            self.launch(draft_cache)?;
        }
        // The window may have read the n-gram table or a pack's experts from their files.
        self.program.model.check_unchanged()?;

        // SAFETY: the results are in host memory, and the work that writes them has ended.
        let results = unsafe { &*self.workspace.results() };
        let mut first = 0;
        let outcomes = runs.iter_mut().enumerate().map(|(index, run)| {
            first += run.tokens.len();
            settle(run, results, first - run.tokens.len(), &results.drafts[index], depth)
        });
        Ok(outcomes.collect())
    }

    /// The segments of a window, in order.
    pub(crate) fn segments(&self, rows: usize, runs: usize, draft_depth: usize) -> [Segment; 4] {
        let (rows, runs) = (padded(rows), padded(runs));
        let draft_cache = Segment::DraftCache { rows, runs: if draft_depth > 0 { runs } else { 0 } };
        [Segment::Opening { rows }, Segment::Body { rows }, draft_cache, Segment::Draft { runs }]
    }

    fn add_run(&mut self, run: &mut Run, table: &mut Table) -> Result<()> {
        let Run { sequence, tokens, sampling, masks, .. } = run;
        require((1..=MAX_RUN).contains(&tokens.len()), "a run holds 1 to 8 tokens")?;
        require(sampling.logit_bias.len() <= MAX_LOGIT_BIAS, "a logit bias holds at most 1,024 tokens")?;
        let biased = sampling.logit_bias.iter().map(|&(token, _)| token);
        check_tokens(tokens.iter().copied().chain(biased), self.info.vocabulary)?;
        let common = self.prepare(sequence, sequence.len() + tokens.len())?;
        let cursor = &sequence.cursor;

        let extras = self.workspace.at::<u32>(self.workspace.table + TABLE_EXTRAS);
        let bias = extras.wrapping_add(table.extras.len()).cast::<TokenBias>();
        table.extras.extend(sampling.logit_bias.iter().flat_map(|&(token, bias)| [token, bias.to_bits()]));
        let penalised =
            (sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty) != (0.0, 0.0, 1.0);
        let history = common.state.wrapping_add(self.program.layout.state_bytes).cast();
        let answer_start = cursor.answer_start.unwrap_or(cursor.length + 1) as u32;

        for (run_offset, &token) in (0..).zip(tokens.iter()) {
            let index = cursor.length as u32 + run_offset;
            let (run_length, kept_drafts) = (tokens.len() as u32, cursor.kept_drafts);
            let position = [cursor.position + run_offset; 3];
            table.rows.push(Row { token, index, position, run_offset, run_length, kept_drafts, ..common });
            let mask = masks.get(run_offset as usize).copied().flatten().map_or(null(), |mask| {
                let start = table.extras.len();
                table.extras.extend(mask);
                table.extras.resize(start + mask_words(self.info.vocabulary), 0);
                extras.wrapping_add(start).cast_const()
            });
            table.sampling.push(ops::Sampling {
                history: if penalised { history } else { null_mut() },
                bias,
                mask,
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
        }
        table.trigrams.extend(Trigram::each(&cursor.recent, tokens));
        Ok(())
    }

    /// Pads the table and queues its upload.
    fn send_table(&mut self, table: &mut Table) -> Result<()> {
        let rows = padded(table.rows.len());
        table.rows.resize(rows, Row { run_length: 1, ..Row::default() });
        table.sampling.resize(rows, ops::Sampling::default());
        let bytes = self.stagings.table.open()?;
        put(bytes, &table.rows);
        put(&mut bytes[TABLE_SAMPLING..], &table.sampling);
        put(&mut bytes[TABLE_EXTRAS..], &table.extras);
        let used = match table.extras.len() {
            0 => TABLE_SAMPLING + size_of_val(&table.sampling[..]),
            words => TABLE_EXTRAS + words * size_of::<u32>(),
        };
        // SAFETY: the workspace's table is as large as the staging.
        unsafe { self.stagings.table.send(self.workspace.at(self.workspace.table), used) }
    }

    pub(crate) fn recording(&mut self, segment: Segment) -> Result<&Recording> {
        Ok(match self.recordings.entry(segment) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry
                .insert(self.device.record(&self.workspace.listing(&self.program, segment).ops, &self.window_scratch)?),
        })
    }

    fn launch(&mut self, segment: Segment) -> Result<()> {
        // SAFETY: a segment names only this runner's weights and workspace, and the table that was last sent names
        // sequences of this runner, with pages up to their last draft. The pool outlives the queued work.
        unsafe {
            match &mut self.profile {
                Some(profile) => {
                    let listing = self.workspace.listing(&self.program, segment);
                    measure::profile(&self.device, &listing.ops, &listing.labels, &self.window_scratch, profile)
                }
                None => Ok(self.recording(segment)?.launch()?),
            }
        }
    }
}

/// Keeps a run's rows up to its first wrong guess, and moves its sequence past them.
fn settle(run: &mut Run, results: &Results, first: usize, drafts: &[u32; MAX_RUN], depth: usize) -> Outcome {
    let samples = &results.samples[first..first + run.tokens.len()];
    let right = run.tokens[1..].iter().zip(samples).take_while(|(guess, sample)| run.keep_all || guess == sample);
    let kept = 1 + right.count();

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
    Outcome {
        tokens: samples[..kept].to_vec(),
        logprobs: logprobs.unwrap_or_default(),
        drafts: (1..=depth).map(|step| drafts[(cursor.length + step) % MAX_RUN]).collect(),
    }
}
