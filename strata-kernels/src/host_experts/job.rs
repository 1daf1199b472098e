//! One layer's experts for the host, cut into tasks that any thread may take.
//!
//! All tasks that make hidden values come before any that uses them, so a thread waits only for tasks under way.

use std::ops::{Deref, Range};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use bytemuck::{cast_slice, cast_slice_mut};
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
use crate::threads::{Repeatable, Scatter};

/// Tasks for each thread in each half, which evens out threads of unequal speed.
const TASKS_A_THREAD: usize = 3;

/// A `B` holds an expert's weights.
pub(super) struct Job<'a, B> {
    layer: HostLayer,
    /// One for each item.
    blobs: Vec<B>,
    items: Vec<Item>,
    /// Strips in a task of each half: first those of `gate` and `up`, then those of `down`.
    steps: [usize; 2],
    set: InstructionSet,
    outputs: Scatter<'a, f16>,
}

/// An expert and up to a panel of its rows.
struct Item {
    /// `row * active + rank`, which is also the row of the output.
    pairs: Vec<usize>,
    /// Quantised whole, and by halves, as far as `gate` and `up` need them.
    inputs: [Vec<Block>; 2],
    /// The bits of floats, padded to whole tiles.
    hidden: Vec<AtomicU32>,
    strips_left: AtomicUsize,
    hidden_blocks: OnceLock<Vec<Block>>,
}

/// Part of one item's work.
struct Task<'a> {
    item: &'a Item,
    /// The item's place in the job.
    index: usize,
    is_down: bool,
    strips: Range<usize>,
}

/// What a task has made, for each of the strips at `places` and then each of the item's rows.
pub(super) enum Made {
    Hidden { places: Vec<usize>, values: Vec<Vector> },
    Outputs { places: Vec<usize>, values: Vec<[f16; ROWS]> },
}

impl<'a, B: Deref<Target: AsRef<[u8]>>> Job<'a, B> {
    /// `choices` has `layer.active` entries for each row, and `read_row` gives a row's inputs. The `outputs` have a row
    /// for each choice.
    pub fn new(
        set: InstructionSet,
        layer: HostLayer,
        choices: &[u16],
        blob: impl Fn(usize) -> B,
        read_row: impl Fn(usize, &mut [f16]),
        outputs: Scatter<'a, f16>,
        threads: usize,
    ) -> Self {
        let (width, hidden) = (layer.shape.width, layer.shape.hidden);
        let (mut halves, mut floats) = (vec![f16::ZERO; width], vec![0.0; width.next_multiple_of(WIDTH)]);
        let needed = [layer.shape.gate, layer.shape.up].map(|matrix| matrix.format.has_half_blocks());
        let forms = [false, true].map(|by_halves| needed.contains(&by_halves).then_some(by_halves));
        let rows = choices.chunks(layer.active).enumerate().map(|(row, choices)| {
            let is_wanted = choices.iter().any(|&expert| expert != NOT_FOR_HOST);
            is_wanted.then(|| {
                read_row(row, &mut halves);
                halves.convert_to_f32_slice(&mut floats[..width]);
                forms.map(|form| form.map_or(Vec::new(), |by_halves| quantise(&floats, by_halves)))
            })
        });
        let rows: Vec<_> = rows.map(Option::unwrap_or_default).collect();

        let mut pairs: Vec<_> = (0..choices.len()).filter(|&pair| choices[pair] != NOT_FOR_HOST).collect();
        pairs.sort_by_key(|&pair| choices[pair]);
        let groups = pairs.chunk_by(|&a, &b| choices[a] == choices[b]).flat_map(|pairs| pairs.chunks(PANEL_ROWS));
        let items = groups.map(|pairs| Item {
            inputs: [0, 1].map(|form| panel(pairs.iter().map(|pair| &rows[pair / layer.active][form][..]))),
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
        let blobs = items.iter().map(|item| blob(choices[item.pairs[0]].into())).collect();
        Self { layer, blobs, items, steps, set, outputs }
    }

    pub fn tasks(&self) -> usize {
        self.items.len() * (self.item_tasks(false) + self.item_tasks(true))
    }

    fn strips(&self, is_down: bool) -> usize {
        if is_down { self.layer.shape.width } else { self.layer.shape.hidden }.div_ceil(ROWS)
    }

    fn item_tasks(&self, is_down: bool) -> usize {
        self.strips(is_down).div_ceil(self.steps[usize::from(is_down)])
    }

    fn task(&self, number: usize) -> Task<'_> {
        let later = number.checked_sub(self.items.len() * self.item_tasks(false));
        let (is_down, number) = (later.is_some(), later.unwrap_or(number));
        let (each, step) = (self.item_tasks(is_down), self.steps[usize::from(is_down)]);
        let (index, first) = (number / each, number % each * step);
        Task { item: &self.items[index], index, is_down, strips: first..self.strips(is_down).min(first + step) }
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

    fn store_hidden(&self, item: &Item, places: &[usize], values: &[Vector]) {
        let pitch = item.hidden.len() / item.pairs.len();
        for (strip, values) in places.iter().zip(values.chunks(item.pairs.len())) {
            for (row, values) in item.hidden.chunks(pitch).zip(values) {
                for (target, value) in row[strip * ROWS..][..ROWS].iter().zip(values.0) {
                    target.store(value.to_bits(), Ordering::Relaxed);
                }
            }
        }
        if item.strips_left.fetch_sub(places.len(), Ordering::AcqRel) == places.len() {
            let values: Vec<_> = item.hidden.iter().map(|bits| f32::from_bits(bits.load(Ordering::Relaxed))).collect();
            let blocks = quantise(&values, self.layer.shape.down.format.has_half_blocks());
            item.hidden_blocks.get_or_init(|| panel(blocks.chunks(pitch / WIDTH)));
        }
    }

    fn store_outputs(&self, item: &Item, places: &[usize], values: &[[f16; ROWS]]) {
        let width = self.layer.shape.width;
        for (strip, values) in places.iter().zip(values.chunks(item.pairs.len())) {
            let count = ROWS.min(width - strip * ROWS);
            for (pair, values) in item.pairs.iter().zip(values) {
                // SAFETY: each pair belongs to one item, and each of its strips to one task, which is stored once.
                unsafe { self.outputs.range(pair * width + strip * ROWS, count) }.copy_from_slice(&values[..count]);
            }
        }
    }
}

impl<B: Deref<Target: AsRef<[u8]>>> Repeatable for Job<'_, B> {
    type Output = Made;

    fn needs(&self, task: usize) -> Range<usize> {
        let (Task { index, is_down, .. }, each) = (self.task(task), self.item_tasks(false));
        if is_down { index * each..(index + 1) * each } else { 0..0 }
    }

    fn compute(&self, task: usize) -> Made {
        let Task { item, index, is_down, strips } = self.task(task);
        let [gate, up, down] = self.layer.shape.weights((*self.blobs[index]).as_ref());
        if is_down {
            let hidden = item.hidden_blocks.get().expect("the tasks that this one needs are stored");
            let (places, sums) = self.multiply(item, down, hidden, strips);
            let mut values = vec![[f16::ZERO; ROWS]; sums.len()];
            self.set.run(Rounding { sums: &sums, halves: &mut values });
            return Made::Outputs { places, values };
        }
        let [(places, gate), (_, up)] = [gate, up].map(|weights| {
            self.multiply(item, weights, &item.inputs[usize::from(weights.format.has_half_blocks())], strips.clone())
        });
        let mut values = vec![Vector::default(); gate.len()];
        gate_values(cast_slice(&gate), cast_slice(&up), cast_slice_mut(&mut values));
        Made::Hidden { places, values }
    }

    fn store(&self, task: usize, made: Made) {
        let item = self.task(task).item;
        match made {
            Made::Hidden { places, values } => self.store_hidden(item, &places, &values),
            Made::Outputs { places, values } => self.store_outputs(item, &places, &values),
        }
    }
}

impl ExpertShape {
    /// Runs the expert in `blob` on this thread, as [`HostExperts`](super::HostExperts) would, reading each weight once for up to
    /// 48 rows. Rows in and out have `width` values, with the bits that the GPU's kernels would give.
    ///
    /// # Panics
    /// If the shape fails [`Self::check`], a matrix has a float format, the blob is too short, or `rows` is not a whole
    /// number of rows.
    pub fn run(&self, set: InstructionSet, blob: &[u8], rows: &[f16]) -> Vec<f16> {
        self.check().unwrap_or_else(|reason| panic!("{reason}"));
        assert!(self.is_quantised(), "the expert must be quantised");
        assert!(rows.len().is_multiple_of(self.width), "not rows of {} values", self.width);
        let layer = HostLayer { shape: *self, count: 1, active: 1 };
        let mut outputs = vec![f16::ZERO; rows.len()];
        let read_row = |row: usize, to: &mut [f16]| to.copy_from_slice(&rows[row * self.width..][..self.width]);
        let job =
            Job::new(set, layer, &vec![0; rows.len() / self.width], |_| blob, read_row, Scatter::new(&mut outputs), 1);
        (0..job.tasks()).for_each(|task| job.store(task, job.compute(task)));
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

fn quantise(values: &[f32], by_halves: bool) -> Vec<Block> {
    let mut blocks = Vec::with_capacity(values.len() / WIDTH);
    vectorised(
        #[inline(always)]
        || {
            for values in values.as_chunks().0 {
                blocks.push(Block::quantise(values, by_halves));
            }
        },
    );
    blocks
}

/// Rows of blocks, tile by tile.
fn panel<'a>(rows: impl ExactSizeIterator<Item = &'a [Block]> + Clone) -> Vec<Block> {
    let tiles = rows.clone().next().map_or(0, <[Block]>::len);
    let mut blocks = Vec::with_capacity(rows.len() * tiles);
    (0..tiles).for_each(|tile| blocks.extend(rows.clone().map(|row| row[tile])));
    blocks
}
