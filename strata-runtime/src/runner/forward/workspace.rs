//! How the *workspace* is laid out, which is the memory that every window uses.

use strata_kernels::ops::{Logprobs, MAX_GENERATED_ROWS, MAX_PLACED_ROWS, ROW_TILE, Row, Sampling, TokenBias};
use strata_model::Model;

use crate::runner::sampling::MAX_LOGIT_BIAS;
use crate::runner::weights::dense::logit_width;

pub(crate) const MAX_ROWS: usize = MAX_GENERATED_ROWS as usize;
/// Every workspace has room for a window of this many rows.
pub(crate) const LEAST_WINDOW_ROWS: usize = MAX_PLACED_ROWS as usize;
/// A generated window's table holds its rows, then their sampling entries, then any masks and biases.
pub(crate) const TABLE_SAMPLING: usize = MAX_ROWS * size_of::<Row>();
pub(crate) const TABLE_EXTRAS: usize = TABLE_SAMPLING + MAX_ROWS * size_of::<Sampling>();

/// What a generated window leaves in host memory.
#[repr(C)]
pub(crate) struct Results {
    pub samples: [u32; MAX_ROWS],
    /// By run, then by the draft's index in its sequence, modulo the length.
    pub drafts: [[u32; ROW_TILE as usize]; MAX_ROWS],
    pub draft_logprobs: [[f32; ROW_TILE as usize]; MAX_ROWS],
    pub logprobs: [Logprobs; MAX_ROWS],
}

/// The offsets at which a window's rows lie while they go through the model.
#[derive(Clone, Copy)]
pub(crate) struct Frame {
    pub streams: usize,
    pub ngrams: usize,
    /// They come last, and only recording tells how far they reach.
    pub temporaries: usize,
}

impl Frame {
    pub fn new(model: &Model, start: usize, rows: usize, activation_bytes: usize) -> Self {
        let ngrams = start + (rows * residual_bytes(model)).next_multiple_of(256);
        let temporaries = ngrams + (rows * ngram_width(model) * activation_bytes).next_multiple_of(256);
        Self { streams: start, ngrams, temporaries }
    }
}

/// Offsets into one buffer.
pub(crate) struct WorkspaceLayout {
    /// The longest chunk whose table fits in `table_bytes`. A chunk has its own, but sends it in the same way.
    pub most_rows: usize,
    /// The most rows in a generated window.
    pub window_rows: usize,
    pub table: usize,
    pub table_bytes: usize,
    pub logits: usize,
    pub samples: usize,
    pub chain_rows: usize,
    pub chain_sampling: usize,
    pub chain_logprobs: usize,
    pub chain_streams: usize,
    /// That of generated windows. A chunk has its own.
    pub frame: Frame,
}

impl WorkspaceLayout {
    pub fn new(model: &Model, most_rows: usize, window_rows: usize, activation_bytes: usize) -> Self {
        let extras = mask_words(model.vocabulary) * size_of::<u32>() + MAX_LOGIT_BIAS * size_of::<TokenBias>();
        let sampled = if model.is_last_part() { window_rows } else { 0 };
        let table_bytes = (most_rows * (size_of::<Row>() + size_of::<u32>())).max(TABLE_EXTRAS + sampled * extras);
        let mut end = 0;
        let mut take = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(256);
            start
        };
        Self {
            most_rows,
            window_rows,
            table: take(table_bytes),
            table_bytes,
            logits: take(sampled * logit_width(model) * size_of::<f32>()),
            samples: take(MAX_ROWS * size_of::<u32>()),
            chain_rows: take(MAX_ROWS * size_of::<Row>()),
            chain_sampling: take(MAX_ROWS * size_of::<Sampling>()),
            chain_logprobs: take(MAX_ROWS * size_of::<Logprobs>()),
            chain_streams: take(sampled * residual_bytes(model)),
            frame: Frame::new(model, take(0), window_rows, activation_bytes),
        }
    }
}

/// The bytes of one row's residual streams.
pub(crate) fn residual_bytes(model: &Model) -> usize {
    model.architecture.streams() * model.width * size_of::<f32>()
}

/// The values in one token's n-gram rows.
pub(crate) fn ngram_width(model: &Model) -> usize {
    model.ple().map_or(0, |ple| ple.key.inputs())
}

/// The words in a mask of one bit a token.
pub(crate) fn mask_words(vocabulary: usize) -> usize {
    vocabulary.div_ceil(u32::BITS as usize)
}
