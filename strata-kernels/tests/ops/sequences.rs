//! Feeds sequences through a recurrent operation in windows, and checks that how they are cut changes nothing.

use std::ops::Range;

use strata_kernels::ops::{ROW_TILE, Row, RowKind, Window};

use crate::kit::{Rig, assert_same};

/// Where tests put the layer within a sequence's state.
pub const STATE_OFFSET: usize = 48;

/// One layer with recurrent state.
pub trait Layer {
    fn state_bytes(&self) -> usize;

    /// One token's inputs, one after another.
    fn random_token(&self, rig: &Rig) -> Vec<f32>;

    /// Runs a window of these tokens, and gives each one's output.
    fn run(&self, rig: &Rig, window: Window, tokens: &[Vec<f32>]) -> Vec<Vec<f32>>;
}

/// The same range of every token's inputs.
pub fn gather(tokens: &[Vec<f32>], range: Range<usize>) -> Vec<f32> {
    tokens.iter().flat_map(|token| &token[range.clone()]).copied().collect()
}

/// The rows of a run of text.
pub fn run_rows(state: *mut u8, start: usize, length: usize, kept_drafts: usize) -> impl Iterator<Item = Row> {
    let (start, run_length, kept_drafts) = (start as u32, length as u32, kept_drafts as u32);
    (0..run_length).map(move |run_offset| {
        let index = start + run_offset;
        Row { state, index, position: [index; 3], run_offset, run_length, kept_drafts, ..Row::default() }
    })
}

pub fn window(rig: &Rig, kind: RowKind, rows: &[Row]) -> Window {
    let depth = rows.iter().map(|row| row.index + 1).max().unwrap_or(0);
    Window { rows: rig.upload(rows), count: rows.len() as u32, kind, depth }
}

pub fn random_tokens(rig: &Rig, layer: &impl Layer, count: usize) -> Vec<Vec<f32>> {
    (0..count).map(|_| layer.random_token(rig)).collect()
}

/// A sequence part of the way through its tokens. Its state starts as NaN.
pub struct Sequence<'a> {
    tokens: &'a [Vec<f32>],
    state: *mut u8,
    kept_drafts: usize,
    outputs: Vec<Vec<f32>>,
}

impl<'a> Sequence<'a> {
    pub fn new(rig: &Rig, layer: &impl Layer, tokens: &'a [Vec<f32>]) -> Self {
        Self { tokens, state: rig.poisoned(STATE_OFFSET + layer.state_bytes()), kept_drafts: 0, outputs: Vec::new() }
    }

    /// Reads up to `end` as a prompt, in chunks of `chunk`.
    pub fn read(mut self, rig: &Rig, layer: &impl Layer, end: usize, chunk: usize) -> Self {
        for tokens in self.tokens[self.outputs.len()..end].chunks(chunk) {
            let rows: Vec<_> = run_rows(self.state, self.outputs.len(), tokens.len(), 0).collect();
            self.outputs.extend(layer.run(rig, window(rig, RowKind::Prompt, &rows), tokens));
        }
        self
    }

    /// Generates the remaining tokens one at a time.
    pub fn finish(mut self, rig: &Rig, layer: &impl Layer) -> Self {
        while self.remaining() > 0 {
            generate(rig, layer, vec![(&mut self, 1, 1)], 0);
        }
        self
    }

    pub fn outputs(&self) -> Vec<f32> {
        self.outputs.concat()
    }

    fn remaining(&self) -> usize {
        self.tokens.len() - self.outputs.len()
    }

    #[track_caller]
    fn assert_matches(&self, rig: &Rig, layer: &impl Layer, other: &Self, what: &str) {
        assert_same(&self.outputs(), &other.outputs(), what);
        let state = |sequence: &Self| rig.read(sequence.state, STATE_OFFSET + layer.state_bytes());
        assert!(state(self) == state(other), "{what}: the states differ");
    }
}

/// One window of generated rows. Each run has a length and a number of right tokens; the rest are wrong drafts.
fn generate(rig: &Rig, layer: &impl Layer, runs: Vec<(&mut Sequence, usize, usize)>, padding: usize) {
    let (mut rows, mut tokens) = (Vec::new(), Vec::new());
    for (sequence, length, right) in &runs {
        rows.extend(run_rows(sequence.state, sequence.outputs.len(), *length, sequence.kept_drafts));
        tokens.extend_from_slice(&sequence.tokens[sequence.outputs.len()..][..*right]);
        tokens.extend(random_tokens(rig, layer, length - right));
    }
    rows.resize(rows.len() + padding, Row::default());
    tokens.resize(rows.len(), vec![f32::NAN; tokens[0].len()]);
    let mut outputs = layer.run(rig, window(rig, RowKind::Generated, &rows), &tokens);
    for (sequence, length, right) in runs {
        sequence.outputs.extend(outputs.drain(..length).take(right));
        sequence.kept_drafts = right - 1;
    }
}

pub fn check_prompt_cuts(rig: &Rig, layer: &impl Layer, length: usize, chunks: &[usize]) {
    let tokens = random_tokens(rig, layer, length);
    let read = |chunk| Sequence::new(rig, layer, &tokens).read(rig, layer, length, chunk);
    let whole = read(length);
    for &chunk in chunks {
        read(chunk).assert_matches(rig, layer, &whole, &format!("{length} tokens in chunks of {chunk}"));
    }
}

/// Sequences that share windows, with every run length and every depth of rejection, against each one alone.
pub fn check_generated_windows(rig: &Rig, layer: &impl Layer) {
    const LONGEST: usize = ROW_TILE as usize;
    // The longest reach back: full runs that start with 15 rows of a chunk behind them.
    let (prompts, mut shapes) = ([0, 14, 21], vec![(LONGEST, LONGEST); 6]);
    let mut others: Vec<_> = (1..=LONGEST).flat_map(|length| (1..=length).map(move |right| (length, right))).collect();
    fastrand::Rng::with_seed(rig.seed()).shuffle(&mut others);
    shapes.extend(others);

    // The single rows at the end overwrite what rejected drafts left in the rings.
    let length = |own: usize| {
        prompts[own] + shapes.iter().skip(own).step_by(prompts.len()).map(|shape| shape.1).sum::<usize>() + LONGEST
    };
    let tokens = [0, 1, 2].map(|own| random_tokens(rig, layer, length(own)));
    let open = |own: usize| Sequence::new(rig, layer, &tokens[own]).read(rig, layer, prompts[own], usize::MAX);
    let mut together = [0, 1, 2].map(open);
    for (step, shapes) in shapes.chunks(prompts.len()).enumerate() {
        let mut runs: Vec<_> = together.iter_mut().zip(shapes).map(|(own, shape)| (own, shape.0, shape.1)).collect();
        runs.rotate_left(step % prompts.len());
        generate(rig, layer, runs, step % 4);
    }
    for (own, sequence) in together.into_iter().enumerate() {
        let alone = open(own).finish(rig, layer);
        sequence.finish(rig, layer).assert_matches(rig, layer, &alone, &format!("sequence {own}"));
    }
}
