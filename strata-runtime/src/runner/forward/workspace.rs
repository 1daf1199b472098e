//! The memory that every window uses, and the segments of a generated window, whose addresses all point into it.

use strata_kernels::ops::{
    Activation, Advance, Logprobs, MAX_GENERATED_ROWS, Pick, ROW_TILE, Row, RowKind, Sample, Sampling, TokenBias,
    Window,
};
use strata_kernels::{Buffer, Device};

use super::program::Program;
use super::recorder::{OpList, Recorder};
use crate::runner::error::Result;
use crate::runner::sampling::MAX_LOGIT_BIAS;
use crate::runner::weights::dense::logit_width;

pub(crate) const MAX_ROWS: usize = MAX_GENERATED_ROWS as usize;
/// A generated window's table holds its rows, then their sampling entries, then any masks and biases.
pub(crate) const TABLE_SAMPLING: usize = MAX_ROWS * size_of::<Row>();
pub(crate) const TABLE_EXTRAS: usize = TABLE_SAMPLING + MAX_ROWS * size_of::<Sampling>();

/// What a generated window leaves in host memory.
#[repr(C)]
pub(crate) struct Results {
    pub samples: [u32; MAX_ROWS],
    /// By run, then by the draft's index in its sequence, modulo the length.
    pub drafts: [[u32; ROW_TILE as usize]; MAX_ROWS],
    pub logprobs: [Logprobs; MAX_ROWS],
}

/// A part of a generated window that is recorded once and replayed. Its counts are [`padded`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Segment {
    /// Up to the first use of n-gram rows.
    Opening { rows: usize },
    /// The rest of the model, and sampling.
    Body { rows: usize },
    /// Fills the draft layer's cache, and starts a chain for each of `runs`.
    DraftCache { rows: usize, runs: usize },
    /// Drafts one more token for each run.
    Draft { runs: usize },
}

/// Beyond one tile, kernels work on whole tiles of rows, so one recording serves all counts that fill the same tiles.
pub(crate) fn padded(rows: usize) -> usize {
    if rows <= ROW_TILE as usize { rows } else { rows.next_multiple_of(ROW_TILE as usize) }
}

/// Where a window's rows are while they go through the model.
#[derive(Clone, Copy)]
pub(crate) struct Frame {
    streams: *mut f32,
    pub ngrams: *mut Activation,
    /// They come last, and only recording tells how far they reach.
    pub temporaries: *mut u8,
}

impl Frame {
    pub fn new(program: &Program, memory: *mut u8, rows: usize) -> Self {
        let ngrams = memory.wrapping_add((rows * stream_bytes(program)).next_multiple_of(256));
        let temporaries = ngrams.wrapping_add((rows * ngram_bytes(program)).next_multiple_of(256));
        Self { streams: memory.cast(), ngrams: ngrams.cast(), temporaries }
    }
}

fn stream_bytes(program: &Program) -> usize {
    program.model.architecture.streams() * program.model.width * size_of::<f32>()
}

/// The bytes of one token's n-gram rows.
pub(crate) fn ngram_bytes(program: &Program) -> usize {
    program.model.ple().map_or(0, |ple| ple.key.inputs() * program.activation_bytes)
}

/// Offsets into one buffer. Until that is allocated, the workspace can only measure recordings.
#[derive(Default)]
pub(crate) struct Workspace {
    pub context: usize,
    pub table: usize,
    pub table_bytes: usize,
    pub logits: usize,
    samples: usize,
    chain_rows: usize,
    chain_sampling: usize,
    chain_streams: usize,
    /// That of generated windows. A chunk has its own.
    frame: usize,
    end: usize,
    pub window_scratch_bytes: usize,
    buffer: Option<Buffer>,
    results: Option<Buffer>,
}

impl Workspace {
    pub fn plan(program: &Program, device: &Device, chunk: usize, context: usize) -> Self {
        let model = &program.model;
        let extras = mask_words(model.vocabulary) * size_of::<u32>() + MAX_LOGIT_BIAS * size_of::<TokenBias>();
        let table_bytes = (chunk * (size_of::<Row>() + size_of::<u32>())).max(TABLE_EXTRAS + MAX_ROWS * extras);
        let mut end = 0;
        let mut take = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(256);
            start
        };
        let mut workspace = Self {
            context,
            table: take(table_bytes),
            table_bytes,
            logits: take(MAX_ROWS * logit_width(model) * size_of::<f32>()),
            samples: take(MAX_ROWS * size_of::<u32>()),
            chain_rows: take(MAX_ROWS * size_of::<Row>()),
            chain_sampling: take(MAX_ROWS * size_of::<Sampling>()),
            chain_streams: take(MAX_ROWS * stream_bytes(program)),
            frame: take(0),
            ..Self::default()
        };

        let frame = workspace.frame(program);
        let mut recorder = workspace.recorder(program, frame, RowKind::Generated, MAX_ROWS, context);
        recorder.opening();
        recorder.body(frame.ngrams);
        recorder.head_input();
        if let Some(draft) = &model.draft {
            recorder.draft(draft);
        }
        workspace.end = frame.temporaries.addr() - workspace.at::<u8>(0).addr() + recorder.peak;

        let segments = (1..=MAX_ROWS).filter(|&rows| padded(rows) == rows).flat_map(|rows| {
            let runs = rows;
            [
                Segment::Opening { rows },
                Segment::Body { rows },
                Segment::DraftCache { rows, runs },
                Segment::Draft { runs },
            ]
        });
        let scratch = segments.map(|segment| device.scratch_bytes(&workspace.listing(program, segment).ops));
        workspace.window_scratch_bytes = scratch.max().unwrap_or(0);
        workspace
    }

    /// The device memory that it takes, scratch included.
    pub fn bytes(&self) -> usize {
        self.end + self.window_scratch_bytes
    }

    pub fn allocate(&mut self, device: &Device) -> Result<()> {
        self.buffer = Some(device.allocate(self.end)?);
        self.results = Some(device.allocate_host(size_of::<Results>())?);
        Ok(())
    }

    pub fn at<T>(&self, offset: usize) -> *mut T {
        crate::runner::base_of(&self.buffer).wrapping_add(offset).cast()
    }

    pub fn results(&self) -> *mut Results {
        crate::runner::base_of(&self.results).cast()
    }

    pub fn frame(&self, program: &Program) -> Frame {
        Frame::new(program, self.at(self.frame), MAX_ROWS)
    }

    /// A recorder for the rows at the start of the table.
    pub fn recorder<'a>(
        &self,
        program: &'a Program,
        frame: Frame,
        kind: RowKind,
        rows: usize,
        depth: usize,
    ) -> Recorder<'a> {
        let window = Window { rows: self.at(self.table), count: rows as u32, kind, depth: depth as u32 };
        Recorder::new(program, window, frame.streams, frame.temporaries)
    }

    pub fn listing(&self, program: &Program, segment: Segment) -> OpList {
        let (Segment::Opening { rows }
        | Segment::Body { rows }
        | Segment::DraftCache { rows, .. }
        | Segment::Draft { runs: rows }) = segment;
        let (model, frame) = (&program.model, self.frame(program));
        let mut recorder = self.recorder(program, frame, RowKind::Generated, rows, self.context);
        let result = |offset| self.results().wrapping_byte_add(offset);
        let sample = Sample {
            logits: self.at(self.logits),
            sampling: self.at(self.table + TABLE_SAMPLING),
            rows: rows as u32,
            width: logit_width(model) as u32,
            vocabulary: model.sampled_vocabulary as u32,
            tokens: self.at(self.samples),
            ..Sample::default()
        };
        match (segment, &model.draft) {
            (Segment::Opening { .. }, _) => recorder.opening(),
            (Segment::Body { .. }, _) => {
                recorder.body(frame.ngrams);
                let input = recorder.head_input();
                recorder.head(input, 0..rows, sample.logits);
                let host_tokens = result(std::mem::offset_of!(Results, samples)).cast();
                let logprobs = result(std::mem::offset_of!(Results, logprobs)).cast();
                recorder.push("sample", Sample { host_tokens, logprobs, ..sample });
            }
            (Segment::DraftCache { runs, .. }, Some(_)) => {
                // Before the cache is filled, which overwrites the streams.
                let pick = Pick {
                    window: recorder.window,
                    sampling: sample.sampling,
                    samples: sample.tokens,
                    streams: recorder.streams,
                    width: (model.architecture.streams() * model.width) as u32,
                    count: runs as u32,
                    chain_rows: self.at(self.chain_rows),
                    chain_sampling: self.at(self.chain_sampling),
                    chain_streams: self.at(self.chain_streams),
                };
                if runs > 0 {
                    recorder.push("pick", pick);
                }
                recorder.draft_cache(sample.tokens);
            }
            (Segment::Draft { .. }, Some(draft)) => {
                let (chain_rows, sampling) = (self.at::<Row>(self.chain_rows), self.at(self.chain_sampling));
                (recorder.window.rows, recorder.streams) = (chain_rows, self.at(self.chain_streams));
                let input = recorder.draft(draft);
                recorder.draft_head(input, sample.logits);
                recorder.push("sample", Sample { sampling, ..sample });
                let (samples, drafts) = (sample.tokens, result(std::mem::offset_of!(Results, drafts)).cast());
                recorder.push("advance", Advance { rows: chain_rows, sampling, samples, count: rows as u32, drafts });
            }
            (Segment::DraftCache { .. } | Segment::Draft { .. }, None) => {}
        }
        recorder.take()
    }
}

/// The words in a mask of one bit a token.
pub(crate) fn mask_words(vocabulary: usize) -> usize {
    vocabulary.div_ceil(u32::BITS as usize)
}
