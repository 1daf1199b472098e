//! A stand-in for the device, with a pool of memory and a "model" whose next token is a hash of all before it.
//!
//! Prompt rows and generated rows hash differently, as their arithmetic differs on a real device. So a reply is right
//! only if every token was read once, in order, and as the right kind.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use strata_model::Pixels;

use crate::runner::{OnLogits, Outcome, Passage, Run, RunnerError, TierCounts};
use crate::scheduler::backend::{Backend, Result};

pub(super) const PAGE: usize = 16;
pub(super) const LAYERS: usize = 48;
pub(super) const VOCABULARY: u32 = 1000;

fn mix(state: u64, token: u32, generated: bool) -> u64 {
    (state ^ u64::from(token) ^ (u64::from(generated) << 40))
        .wrapping_add(1)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(29)
}

fn sample(state: u64) -> u32 {
    (state % u64::from(VOCABULARY)) as u32
}

fn continuation(mut state: u64, mut token: u32) -> impl Iterator<Item = u32> {
    std::iter::repeat_with(move || {
        state = mix(state, token, true);
        token = sample(state);
        token
    })
}

/// The right reply to a prompt.
pub(super) fn reply(prompt: &[u32], count: usize) -> Vec<u32> {
    let (&last, read) = prompt.split_last().unwrap();
    continuation(read.iter().fold(0, |state, &token| mix(state, token, false)), last).take(count).collect()
}

/// One unit of memory: a sequence's state, or a page.
struct Unit(Rc<Cell<usize>>);

impl Unit {
    fn new(count: &Rc<Cell<usize>>) -> Rc<Self> {
        count.set(count.get() + 1);
        Rc::new(Self(count.clone()))
    }
}

impl Drop for Unit {
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}

pub(super) struct Sequence {
    state: u64,
    length: usize,
    /// The state's unit, and then the pages.
    units: Vec<Rc<Unit>>,
}

pub(super) struct Chunk {
    /// Each with its state and length after the chunk.
    sequences: Vec<(Sequence, u64, usize)>,
    rows: usize,
    layers_left: usize,
    _open: Rc<Unit>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    Encode,
    /// A copy to RAM that the device waited for.
    Park,
    Read(usize),
    Window {
        runs: usize,
    },
}

#[derive(Default)]
pub(super) struct Mock {
    pub capacity: usize,
    pub steps: Vec<Step>,
    pub broken: bool,
    /// Interrupts the next chunk or window.
    pub stalls: bool,
    /// The most tokens in a chunk, if memory is short.
    pub longest_chunk: Option<usize>,
    /// What a layer takes for each token, and what a window takes.
    pub token_time: Duration,
    pub window_time: Duration,
    pub clock: Duration,
    /// When each window ended.
    pub window_ends: Vec<Duration>,
    /// Whether an open chunk holds all spare memory.
    pub lends_memory: bool,
    pub cannot_pin: bool,
    pub most_on_host: usize,
    open_chunks: Rc<Cell<usize>>,
    on_device: Rc<Cell<usize>>,
    on_host: Rc<Cell<usize>>,
}

impl Mock {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    fn grow(&self, units: &mut Vec<Rc<Unit>>, tokens: usize) -> bool {
        let more = (1 + tokens.div_ceil(PAGE)).saturating_sub(units.len());
        let is_lent = self.lends_memory && self.open_chunks.get() > 0;
        let fits = more == 0 || !is_lent && self.on_device.get() + more <= self.capacity;
        units.extend((0..if fits { more } else { 0 }).map(|_| Unit::new(&self.on_device)));
        fits
    }

    fn check_stall<'a>(&mut self, sequences: impl IntoIterator<Item = &'a mut Sequence>) -> Result<()> {
        if std::mem::take(&mut self.stalls) {
            sequences.into_iter().for_each(|sequence| sequence.state ^= 1);
            return Err(RunnerError::Interrupted("a stall".into()));
        }
        Ok(())
    }

    fn copy(&self, from: &Sequence, shared_pages: usize) -> Option<Sequence> {
        let mut units = Vec::new();
        self.grow(&mut units, 0).then(|| units.extend_from_slice(&from.units[1..1 + shared_pages]))?;
        self.grow(&mut units, from.length).then_some(Sequence { units, ..*from })
    }
}

impl Backend for Mock {
    type Sequence = Sequence;
    type Parked = Sequence;
    /// The number of times that it is yet to be found unfinished.
    type Parking = Cell<u8>;
    type Chunk = Chunk;

    fn open(&mut self) -> Result<Option<Sequence>> {
        let mut units = Vec::new();
        Ok(self.grow(&mut units, 0).then_some(Sequence { state: 0, length: 0, units }))
    }

    fn reserve(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<bool> {
        Ok(self.grow(&mut sequence.units, tokens))
    }

    fn fork(&mut self, sequence: &Sequence) -> Result<Option<Sequence>> {
        Ok(self.copy(sequence, sequence.length / PAGE))
    }

    fn park(&mut self, sequence: &Sequence) -> Result<Sequence> {
        self.steps.push(Step::Park);
        self.end_parking(sequence, Cell::new(0))
    }

    fn bytes_to_park(&self, sequence: &Sequence) -> Result<usize> {
        Ok(1 + sequence.length.div_ceil(PAGE))
    }

    fn begin_parking(&mut self, _: &Sequence) -> Result<Option<Cell<u8>>> {
        Ok((!self.cannot_pin).then_some(Cell::new(2)))
    }

    fn is_parked(parking: &Cell<u8>) -> bool {
        parking.replace(parking.get().saturating_sub(1)) == 0
    }

    fn end_parking(&mut self, sequence: &Sequence, _: Cell<u8>) -> Result<Sequence> {
        let units = (0..self.bytes_to_park(sequence)?).map(|_| Unit::new(&self.on_host)).collect();
        self.most_on_host = self.most_on_host.max(self.on_host.get());
        Ok(Sequence { units, ..*sequence })
    }

    fn restore(&mut self, parked: &Sequence) -> Result<Option<Sequence>> {
        Ok(self.copy(parked, 0))
    }

    fn encode(&mut self, _: &Pixels) -> Result<Arc<[f32]>> {
        assert_eq!(self.open_chunks.get(), 0);
        self.steps.push(Step::Encode);
        if self.broken { Err(RunnerError::NoSequenceMemory) } else { Ok(Arc::default()) }
    }

    fn begin_chunk(&mut self, passages: Vec<Passage<Sequence>>, _: bool) -> Result<Chunk> {
        assert_eq!(self.open_chunks.get(), 0);
        let mut rows = 0;
        let sequences = passages.into_iter().map(|Passage { sequence, tokens, end, .. }| {
            assert!(sequence.length < end && end < tokens.len() && end <= (sequence.units.len() - 1) * PAGE);
            let end = self.longest_chunk.map_or(end, |most| end.min(sequence.length + most - rows));
            rows += end - sequence.length;
            let state =
                tokens[sequence.length..end].iter().fold(sequence.state, |state, &token| mix(state, token, false));
            (Sequence { state: !sequence.state, ..sequence }, state, end)
        });
        Ok(Chunk { sequences: sequences.collect(), rows, layers_left: LAYERS, _open: Unit::new(&self.open_chunks) })
    }

    fn layers_left(chunk: &Chunk) -> usize {
        chunk.layers_left
    }

    fn run_layers(&mut self, chunk: &mut Chunk, count: usize, _: bool) -> Result<()> {
        chunk.layers_left -= count;
        self.clock += self.token_time * (count * chunk.rows) as u32;
        Ok(())
    }

    fn finish_chunk(&mut self, mut chunk: Chunk, _: OnLogits) -> Result<Vec<(Sequence, usize)>> {
        let rest = chunk.layers_left;
        self.run_layers(&mut chunk, rest, false)?;
        self.check_stall([])?;
        self.steps.push(Step::Read(chunk.rows));
        let moved = |(sequence, state, length)| (Sequence { state, length, ..sequence }, length);
        Ok(chunk.sequences.into_iter().map(moved).collect())
    }

    fn generate(
        &mut self,
        runs: &mut [Run<'_, Sequence>],
        draft_steps: usize,
        _: &mut dyn FnMut() -> Vec<crate::constraint::Mask>,
    ) -> Result<Vec<Result<Outcome>>> {
        if self.broken {
            return Err(RunnerError::Misuse("the device is gone"));
        }
        self.check_stall(runs.iter_mut().map(|run| &mut *run.sequence))?;
        assert!(runs.iter().map(|run| run.tokens.len()).sum::<usize>() <= 128);
        self.steps.push(Step::Window { runs: runs.len() });
        self.clock += self.window_time;
        self.window_ends.push(self.clock);
        let outcomes = runs.iter_mut().map(|Run { sequence, tokens: rows, .. }| {
            assert!(rows.len() <= 8 && sequence.length + rows.len() + draft_steps <= (sequence.units.len() - 1) * PAGE);
            let mut tokens = Vec::new();
            for &row in *rows {
                if tokens.last().is_some_and(|&sampled| sampled != row) {
                    break;
                }
                sequence.state = mix(sequence.state, row, true);
                tokens.push(sample(sequence.state));
            }
            sequence.length += tokens.len();
            // One guess in five is wrong.
            let guesses = continuation(sequence.state, tokens[tokens.len() - 1]).take(draft_steps);
            let drafts = guesses.map(|token| token + u32::from(token % 5 == 0)).collect();
            Outcome { tokens, logprobs: Vec::new(), drafts, draft_logprobs: vec![-0.2; draft_steps] }
        });
        Ok(outcomes.map(Ok).collect())
    }

    fn parked_bytes(&self) -> usize {
        self.on_host.get()
    }

    fn expert_counts(&self) -> Option<TierCounts> {
        None
    }

    fn now(&self) -> Instant {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        *START + self.clock
    }

    fn memory_used(&self) -> f64 {
        self.on_device.get() as f64 / self.capacity as f64
    }
}
