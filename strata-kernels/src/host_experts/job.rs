//! One layer's experts for the host, cut into tasks that any thread may take.
//!
//! All tasks that make hidden values come before any that uses them, so a thread waits only for tasks under way.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use bytemuck::cast_slice;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::layer::HostLayer;
use crate::cpu::matmul::swiglu::gate_values;
use crate::matmul::{Block, ExpertShape, GROUP_STRIPS, PANEL_ROWS, StripGroup, Weights, multiply_blocks};
use crate::ops::NOT_FOR_HOST;
use crate::pack::{ROWS, WIDTH};
use crate::simd::InstructionSet;
use crate::simd::lanes::{Kernel, Lanes, Vector};
use crate::simd::loops::vectorised;
use crate::simd::math::saturate;
use crate::threads::Scatter;

/// Tasks for each thread in each half, which evens out threads of unequal speed.
const TASKS_A_THREAD: usize = 3;

pub(super) struct Job {
    layer: HostLayer,
    items: Vec<Item>,
    /// Strips in a task of each half.
    steps: [usize; 2],
    next: AtomicUsize,
    unfinished: AtomicUsize,
    set: InstructionSet,
}

/// An expert and up to a panel of its rows.
struct Item {
    expert: usize,
    /// `row * active + rank`, which is also the row of the output.
    pairs: Vec<usize>,
    input: Vec<Block>,
    /// The bits of floats, padded to whole tiles.
    hidden: Vec<AtomicU32>,
    strips_left: AtomicUsize,
    hidden_blocks: OnceLock<Vec<Block>>,
}

impl Job {
    /// `choices` has `layer.active` entries for each row of `inputs`.
    pub fn new(set: InstructionSet, layer: HostLayer, choices: &[u16], inputs: &[f16], threads: usize) -> Self {
        let (width, hidden) = (layer.shape.width, layer.shape.hidden);
        let mut floats = vec![0.0; width.next_multiple_of(WIDTH)];
        let rows = choices.chunks(layer.active).zip(inputs.chunks(width)).map(|(choices, input)| {
            let is_wanted = choices.iter().any(|&expert| expert != NOT_FOR_HOST);
            is_wanted.then(|| {
                input.convert_to_f32_slice(&mut floats[..width]);
                quantise(&floats)
            })
        });
        let rows: Vec<_> = rows.map(Option::unwrap_or_default).collect();

        let mut pairs: Vec<_> = (0..choices.len()).filter(|&pair| choices[pair] != NOT_FOR_HOST).collect();
        pairs.sort_by_key(|&pair| choices[pair]);
        let groups = pairs.chunk_by(|&a, &b| choices[a] == choices[b]).flat_map(|pairs| pairs.chunks(PANEL_ROWS));
        let items = groups.map(|pairs| Item {
            expert: choices[pairs[0]].into(),
            input: panel(&pairs.iter().map(|pair| &rows[pair / layer.active][..]).collect::<Vec<_>>()),
            hidden: (0..pairs.len() * hidden.next_multiple_of(WIDTH)).map(|_| AtomicU32::new(0)).collect(),
            strips_left: hidden.div_ceil(ROWS).into(),
            hidden_blocks: OnceLock::new(),
            pairs: pairs.to_vec(),
        });
        let items: Vec<_> = items.collect();
        let step = |outputs: usize| {
            let strips = outputs.div_ceil(ROWS);
            (items.len() * strips / (TASKS_A_THREAD * threads)).clamp(1, strips)
        };
        let steps = [hidden, width].map(step);
        let job = Self { layer, items, steps, next: 0.into(), unfinished: 0.into(), set };
        job.unfinished.store(job.tasks(0) + job.tasks(1), Ordering::Relaxed);
        job
    }

    fn strips(&self, half: usize) -> usize {
        [self.layer.shape.hidden, self.layer.shape.width][half].div_ceil(ROWS)
    }

    fn tasks(&self, half: usize) -> usize {
        self.items.len() * self.strips(half).div_ceil(self.steps[half])
    }

    /// Takes tasks until none is left, and says whether this thread finished the last.
    ///
    /// `pause` is called while waiting for another thread, and says whether to go on.
    pub fn work(&self, outputs: Scatter<f16>, mut pause: impl FnMut() -> bool) -> bool {
        loop {
            let task = self.next.fetch_add(1, Ordering::Relaxed);
            let (half, task) = task.checked_sub(self.tasks(0)).map_or((0, task), |task| (1, task));
            let each = self.strips(half).div_ceil(self.steps[half]);
            let Some(item) = self.items.get(task / each) else { return false };
            let first = task % each * self.steps[half];
            let strips = first..self.strips(half).min(first + self.steps[half]);
            if half == 0 {
                self.make_hidden(item, strips);
            } else {
                let hidden = loop {
                    match item.hidden_blocks.get() {
                        Some(hidden) => break hidden,
                        None if pause() => {}
                        None => return false,
                    }
                };
                self.make_outputs(item, hidden, strips, outputs);
            }
            if self.unfinished.fetch_sub(1, Ordering::AcqRel) == 1 {
                return true;
            }
        }
    }

    /// The places of the `strips` in the order in which they were taken, and each one's sums for the item's rows.
    fn multiply(
        &self,
        item: &Item,
        weights: Weights,
        panel: &[Block],
        strips: Range<usize>,
    ) -> (Vec<usize>, Vec<Vector>) {
        let (rows, groups) = (item.pairs.len(), strips.len().div_ceil(GROUP_STRIPS));
        let (mut places, mut sums) = (Vec::with_capacity(strips.len()), vec![Vector::default(); strips.len() * rows]);
        for place in 0..groups {
            let group = StripGroup::new(weights, strips.clone(), place, groups);
            let sums = &mut sums[places.len() * rows..][..group.strips().len() * rows];
            multiply_blocks(self.set, weights.format, &group, 0..panel.len() / rows, panel, sums);
            places.extend(group.places());
        }
        (places, sums)
    }

    fn make_hidden(&self, item: &Item, strips: Range<usize>) {
        let [gate, up, _] = self.layer.shape.weights(self.layer.blob(item.expert));
        let [(places, gate), (_, up)] =
            [gate, up].map(|weights| self.multiply(item, weights, &item.input, strips.clone()));
        let mut values = vec![0.0; gate.len() * ROWS];
        gate_values(cast_slice(&gate), cast_slice(&up), &mut values);
        let pitch = item.hidden.len() / item.pairs.len();
        for (strip, values) in places.iter().zip(values.as_chunks::<ROWS>().0.chunks(item.pairs.len())) {
            for (row, values) in item.hidden.chunks(pitch).zip(values) {
                for (target, value) in row[strip * ROWS..][..ROWS].iter().zip(values) {
                    target.store(value.to_bits(), Ordering::Relaxed);
                }
            }
        }
        if item.strips_left.fetch_sub(strips.len(), Ordering::AcqRel) == strips.len() {
            let values: Vec<_> = item.hidden.iter().map(|bits| f32::from_bits(bits.load(Ordering::Relaxed))).collect();
            let blocks = quantise(&values);
            item.hidden_blocks.get_or_init(|| panel(&blocks.chunks(pitch / WIDTH).collect::<Vec<_>>()));
        }
    }

    fn make_outputs(&self, item: &Item, hidden: &[Block], strips: Range<usize>, outputs: Scatter<f16>) {
        let (width, [.., down]) = (self.layer.shape.width, self.layer.shape.weights(self.layer.blob(item.expert)));
        let (places, sums) = self.multiply(item, down, hidden, strips);
        let mut halves = vec![[f16::ZERO; ROWS]; sums.len()];
        self.set.run(Rounding { sums: &sums, halves: &mut halves });
        for (strip, halves) in places.iter().zip(halves.chunks(item.pairs.len())) {
            let count = ROWS.min(width - strip * ROWS);
            for (pair, halves) in item.pairs.iter().zip(halves) {
                // SAFETY: each pair belongs to one item, and each of its strips to one task.
                unsafe { outputs.range(pair * width + strip * ROWS, count) }.copy_from_slice(&halves[..count]);
            }
        }
    }
}

impl ExpertShape {
    /// Runs the expert in `blob` on this thread, as [`HostExperts`](super::HostExperts) would, reading each weight once for up to
    /// 48 rows. Rows in and out have `width` values, with the bits that the GPU's kernels would give.
    ///
    /// # Panics
    /// If a matrix has a float format, the blob is too short, or `rows` is not a whole number of rows.
    pub fn run(&self, set: InstructionSet, blob: &[u8], rows: &[f16]) -> Vec<f16> {
        assert!(self.matrices().iter().all(|(matrix, ..)| !matrix.format.is_float()), "the expert must be quantised");
        assert!(rows.len().is_multiple_of(self.width), "not rows of {} values", self.width);
        let layer = HostLayer { shape: *self, count: 1, active: 1, blobs: blob.as_ptr(), blob_bytes: blob.len() };
        let mut outputs = vec![f16::ZERO; rows.len()];
        Job::new(set, layer, &vec![0; rows.len() / self.width], rows, 1).work(Scatter::new(&mut outputs), || false);
        outputs
    }
}

/// Rounds sums to f16, saturating.
struct Rounding<'a> {
    sums: &'a [Vector],
    halves: &'a mut [[f16; ROWS]],
}

impl Kernel for Rounding<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        for (&(mut sums), halves) in self.sums.iter().zip(self.halves) {
            for sum in &mut sums.0 {
                *sum = saturate(*sum);
            }
            *halves = V::from_floats(&sums.0).to_halves();
        }
    }
}

fn quantise(values: &[f32]) -> Vec<Block> {
    let mut blocks = Vec::with_capacity(values.len() / WIDTH);
    vectorised(
        #[inline(always)]
        || {
            for values in values.as_chunks().0 {
                blocks.push(Block::quantise(values));
            }
        },
    );
    blocks
}

/// Rows of blocks, tile by tile.
fn panel(rows: &[&[Block]]) -> Vec<Block> {
    let mut blocks = Vec::with_capacity(rows.len() * rows[0].len());
    (0..rows[0].len()).for_each(|tile| blocks.extend(rows.iter().map(|row| row[tile])));
    blocks
}
