//! A stand-in for the device, with a pool of memory and a "model" whose next token is a hash of all before it.
//!
//! Prompt rows and generated rows hash differently, as their arithmetic differs on a real device. So a reply is right
//! only if every token was read once, in order, and as the right kind.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use strata_model::Pixels;

use crate::runner::{Outcome, Picture, Run, RunnerError, TierCounts};
use crate::scheduler::backend::{Backend, Result};

pub(super) const PAGE: usize = 16;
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    Encode,
    Read(usize),
    Window { runs: usize },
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
    on_device: Rc<Cell<usize>>,
    on_host: Rc<Cell<usize>>,
}

impl Mock {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    fn grow(&self, units: &mut Vec<Rc<Unit>>, tokens: usize) -> bool {
        let more = (1 + tokens.div_ceil(PAGE)).saturating_sub(units.len());
        let fits = self.on_device.get() + more <= self.capacity;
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
        let units = (0..1 + sequence.length.div_ceil(PAGE)).map(|_| Unit::new(&self.on_host)).collect();
        Ok(Sequence { units, ..*sequence })
    }

    fn restore(&mut self, parked: &Sequence) -> Result<Option<Sequence>> {
        Ok(self.copy(parked, 0))
    }

    fn encode(&mut self, _: &Pixels) -> Result<Arc<[f32]>> {
        self.steps.push(Step::Encode);
        if self.broken { Err(RunnerError::NoSequenceMemory) } else { Ok(Arc::default()) }
    }

    fn prefill(&mut self, sequence: &mut Sequence, tokens: &[u32], end: usize, _: &[Picture]) -> Result<usize> {
        assert!(sequence.length < end && end < tokens.len() && end <= (sequence.units.len() - 1) * PAGE);
        self.check_stall([&mut *sequence])?;
        let end = self.longest_chunk.map_or(end, |tokens| end.min(sequence.length + tokens));
        self.steps.push(Step::Read(end - sequence.length));
        let tokens = &tokens[sequence.length..end];
        sequence.state = tokens.iter().fold(sequence.state, |state, &token| mix(state, token, false));
        sequence.length = end;
        Ok(end)
    }

    fn prefill_logits(
        &mut self,
        _: &mut Sequence,
        _: &[u32],
        _: usize,
        _: &[Picture],
        _: &mut dyn FnMut(&[f32]),
    ) -> Result<()> {
        Err(RunnerError::Misuse("the mock has no logits"))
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
            Outcome { tokens, logprobs: Vec::new(), drafts }
        });
        Ok(outcomes.map(Ok).collect())
    }

    fn parked_bytes(&self) -> usize {
        self.on_host.get()
    }

    fn expert_counts(&self) -> Option<TierCounts> {
        None
    }

    fn memory_used(&self) -> f64 {
        self.on_device.get() as f64 / self.capacity as f64
    }
}
