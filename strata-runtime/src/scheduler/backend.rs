//! What the scheduler needs of a device. [`Runner`] provides it, and the tests put a small model in its place.

use std::sync::Arc;

use strata_model::Pixels;

use crate::constraint::Mask;
use crate::runner::{Outcome, Parked, Passage, Picture, Run, Runner, RunnerError, Sequence, TierCounts};

pub(crate) type Result<T> = std::result::Result<T, RunnerError>;

/// The methods are those of [`Runner`]. `None` and `false` mean that memory is short; an error other than
/// [`RunnerError::Interrupted`] is a fault.
pub(crate) trait Backend {
    type Sequence;
    type Parked;

    fn open(&mut self) -> Result<Option<Self::Sequence>>;
    fn reserve(&mut self, sequence: &mut Self::Sequence, tokens: usize) -> Result<bool>;
    fn fork(&mut self, sequence: &Self::Sequence) -> Result<Option<Self::Sequence>>;
    fn park(&mut self, sequence: &Self::Sequence) -> Result<Self::Parked>;
    fn restore(&mut self, parked: &Self::Parked) -> Result<Option<Self::Sequence>>;
    fn encode(&mut self, pixels: &Pixels) -> Result<Arc<[f32]>>;
    /// Prefills toward `end`, and says how far it came.
    fn prefill(
        &mut self,
        sequence: &mut Self::Sequence,
        tokens: &[u32],
        end: usize,
        pictures: &[Picture],
    ) -> Result<usize>;
    /// Reads up to `end`, and gives `each` the logits that follow each token.
    fn prefill_logits(
        &mut self,
        sequence: &mut Self::Sequence,
        tokens: &[u32],
        end: usize,
        pictures: &[Picture],
        each: &mut dyn FnMut(&[f32]),
    ) -> Result<()>;
    /// `masks` is called once, while the device is busy, for the mask of each row of the window. An inner
    /// error fails only its own run.
    fn generate(
        &mut self,
        runs: &mut [Run<'_, Self::Sequence>],
        draft_steps: usize,
        masks: &mut dyn FnMut() -> Vec<Mask>,
    ) -> Result<Vec<Result<Outcome>>>;
    fn parked_bytes(&self) -> usize;
    fn expert_counts(&self) -> Option<TierCounts>;
    /// The share of the memory for sequences that is taken.
    fn memory_used(&self) -> f64;
}

impl Backend for Runner {
    type Sequence = Sequence;
    type Parked = Parked;

    fn open(&mut self) -> Result<Option<Sequence>> {
        Runner::open(self)
    }

    fn reserve(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<bool> {
        Runner::reserve(self, sequence, tokens)
    }

    fn fork(&mut self, sequence: &Sequence) -> Result<Option<Sequence>> {
        Runner::fork(self, sequence)
    }

    fn park(&mut self, sequence: &Sequence) -> Result<Parked> {
        Runner::park(self, sequence)
    }

    fn restore(&mut self, parked: &Parked) -> Result<Option<Sequence>> {
        Runner::restore(self, parked)
    }

    fn encode(&mut self, pixels: &Pixels) -> Result<Arc<[f32]>> {
        Runner::encode(self, pixels)
    }

    fn prefill(&mut self, sequence: &mut Sequence, tokens: &[u32], end: usize, pictures: &[Picture]) -> Result<usize> {
        let mut chunk = self.begin_chunk(vec![Passage { sequence, tokens, end, pictures }], false)?;
        self.run_layers(&mut chunk, usize::MAX)?;
        Ok(self.finish_chunk(chunk, &mut |_| {})?[0].len())
    }

    fn prefill_logits(
        &mut self,
        sequence: &mut Sequence,
        tokens: &[u32],
        end: usize,
        pictures: &[Picture],
        each: &mut dyn FnMut(&[f32]),
    ) -> Result<()> {
        self.read_logits(sequence, tokens, end, pictures, each)
    }

    fn generate(
        &mut self,
        runs: &mut [Run<'_>],
        draft_steps: usize,
        masks: &mut dyn FnMut() -> Vec<Mask>,
    ) -> Result<Vec<Result<Outcome>>> {
        self.generate_masked(runs, draft_steps, masks)
    }

    fn parked_bytes(&self) -> usize {
        Runner::parked_bytes(self)
    }

    fn expert_counts(&self) -> Option<TierCounts> {
        Runner::expert_counts(self)
    }

    fn memory_used(&self) -> f64 {
        1.0 - self.available_bytes() as f64 / self.info().pool_bytes as f64
    }
}
