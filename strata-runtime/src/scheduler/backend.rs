//! What the scheduler needs of a device. [`Runner`] provides it, and the tests put a small model in its place.

use std::sync::Arc;
use std::time::Instant;

use strata_model::Pixels;

use crate::constraint::Mask;
use crate::runner::{
    OnLogits, OpenChunk, Outcome, Parked, Parking, Passage, Run, Runner, RunnerError, Sequence, TierCounts,
};

pub(crate) type Result<T> = std::result::Result<T, RunnerError>;

/// The methods are those of [`Runner`]. `None` and `false` mean that memory is short; an error other than
/// [`RunnerError::Interrupted`] is a fault.
pub(crate) trait Backend {
    type Sequence;
    type Parked;
    type Parking;
    type Chunk;

    fn open(&mut self) -> Result<Option<Self::Sequence>>;
    fn reserve(&mut self, sequence: &mut Self::Sequence, tokens: usize) -> Result<bool>;
    fn fork(&mut self, sequence: &Self::Sequence) -> Result<Option<Self::Sequence>>;
    fn park(&mut self, sequence: &Self::Sequence) -> Result<Self::Parked>;
    /// The RAM that that would add.
    fn bytes_to_park(&self, sequence: &Self::Sequence) -> Result<usize>;
    /// Starts to park a sequence on another thread, if it can.
    fn begin_parking(&mut self, sequence: &Self::Sequence) -> Result<Option<Self::Parking>>;
    fn is_parked(parking: &Self::Parking) -> bool;
    fn end_parking(&mut self, sequence: &Self::Sequence, parking: Self::Parking) -> Result<Self::Parked>;
    fn restore(&mut self, parked: &Self::Parked) -> Result<Option<Self::Sequence>>;
    fn encode(&mut self, pixels: &Pixels) -> Result<Arc<[f32]>>;
    fn begin_chunk(&mut self, passages: Vec<Passage<Self::Sequence>>, wants_logits: bool) -> Result<Self::Chunk>;
    fn layers_left(chunk: &Self::Chunk) -> usize;
    /// Whether its next layers would first wait for the disk.
    fn awaits_disk(&self, _chunk: &Self::Chunk) -> bool {
        false
    }
    /// Runs so many layers, and waits for them. Unless a window `may_follow`, it may run more and leave them running.
    fn run_layers(&mut self, chunk: &mut Self::Chunk, count: usize, may_follow: bool) -> Result<()>;
    /// Gives each sequence back with its length. It may return while the device is still at work.
    fn finish_chunk(&mut self, chunk: Self::Chunk, on_logits: OnLogits) -> Result<Vec<(Self::Sequence, usize)>>;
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
    /// The clock by which steps are timed.
    fn now(&self) -> Instant {
        Instant::now()
    }
}

impl Backend for Runner {
    type Sequence = Sequence;
    type Parked = Parked;
    type Parking = Parking;
    type Chunk = OpenChunk<Sequence>;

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

    fn bytes_to_park(&self, sequence: &Sequence) -> Result<usize> {
        Runner::bytes_to_park(self, sequence)
    }

    fn begin_parking(&mut self, sequence: &Sequence) -> Result<Option<Parking>> {
        Runner::begin_parking(self, sequence)
    }

    fn is_parked(parking: &Parking) -> bool {
        parking.is_done()
    }

    fn end_parking(&mut self, sequence: &Sequence, parking: Parking) -> Result<Parked> {
        Runner::end_parking(self, sequence, parking)
    }

    fn restore(&mut self, parked: &Parked) -> Result<Option<Sequence>> {
        Runner::restore(self, parked)
    }

    fn encode(&mut self, pixels: &Pixels) -> Result<Arc<[f32]>> {
        Runner::encode(self, pixels)
    }

    fn begin_chunk(&mut self, passages: Vec<Passage<Sequence>>, wants_logits: bool) -> Result<Self::Chunk> {
        Runner::begin_chunk(self, passages, wants_logits)
    }

    fn layers_left(chunk: &Self::Chunk) -> usize {
        chunk.layers_left()
    }

    fn awaits_disk(&self, chunk: &Self::Chunk) -> bool {
        Runner::awaits_disk(self, chunk)
    }

    fn run_layers(&mut self, chunk: &mut Self::Chunk, count: usize, may_follow: bool) -> Result<()> {
        // A wait would idle every device of a pipeline while any one of them, or the host, is late.
        if let Some(beat) = chunk.beat_left().filter(|_| !may_follow) {
            return Runner::run_layers(self, chunk, beat);
        }
        Runner::run_layers(self, chunk, count)?;
        self.synchronize()
    }

    fn finish_chunk(&mut self, chunk: Self::Chunk, on_logits: OnLogits) -> Result<Vec<(Sequence, usize)>> {
        let sequences = Runner::finish_chunk(self, chunk, on_logits)?;
        let lengths: Vec<_> = sequences.iter().map(Sequence::len).collect();
        Ok(sequences.into_iter().zip(lengths).collect())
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
