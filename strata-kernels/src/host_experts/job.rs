//! One layer's experts for the host, cut into tasks that any thread may take.
//!
//! The tasks that quantise the rows come first, then those that make hidden values, and last those that use them. So a
//! thread waits only for tasks under way, and meanwhile it prefetches the weights of its own.

use std::borrow::Cow;
use std::ops::{Deref, Range};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::layer::HostLayer;
use super::tasks::{self, Strips};
use crate::cpu::matmul::swiglu::gate_values;
use crate::matmul::{Block, ExpertShape, GROUP_STRIPS, PANEL_ROWS, StripGroup, Weights, multiply_blocks};
use crate::ops::NOT_FOR_HOST;
use crate::pack::{ROWS, WIDTH};
use crate::simd::InstructionSet;
use crate::simd::lanes::{Kernel, Lanes, Vector};
use crate::simd::loops::vectorised;
use crate::simd::math::saturate;
use crate::threads::{Repeatable, Scatter};

/// The cache lines of each run of weights that are asked for before a product starts, and in each step of a wait.
const FIRST_LINES: usize = 8;
const WAITING_LINES: usize = 2;

/// Gives a row's inputs.
type ReadRow<'a> = Box<dyn Fn(usize, &mut [f16]) + Send + Sync + 'a>;
/// A row quantised whole, and by halves, as far as `gate` and `up` need it.
type Quantised = [Vec<Block>; 2];

/// A `B` holds an expert's weights.
pub(super) struct Job<'a, B> {
    layer: HostLayer,
    read_row: ReadRow<'a>,
    /// The rows that choose any expert, in order. Each is the task of the same number.
    rows: Vec<(usize, OnceLock<Quantised>)>,
    items: Vec<Item<B>>,
    /// The tasks that follow.
    products: Vec<Strips>,
    set: InstructionSet,
    outputs: Scatter<'a, f16>,
}

/// An expert and up to a panel of its rows.
struct Item<B> {
    blob: B,
    /// `row * active + rank`, which is also the row of the output.
    pairs: Vec<usize>,
    /// The tasks that make its hidden values.
    first_half: Range<usize>,
    /// The bits of floats, padded to whole tiles.
    hidden: Vec<AtomicU32>,
    strips_left: AtomicUsize,
    hidden_blocks: OnceLock<Vec<Block>>,
}

/// What a task has made: a row, or something for each of the strips at `places` and then each of the item's rows.
pub(super) enum Made {
    Row(Quantised),
    Hidden { item: usize, places: Vec<usize>, values: Vec<Vector> },
    Outputs { item: usize, places: Vec<usize>, values: Vec<[f16; ROWS]> },
}

impl<'a, B: Deref<Target: AsRef<[u8]>>> Job<'a, B> {
    /// `choices` has `layer.active` entries for each row, and `read_row` gives a row's inputs. The `outputs` have a row
    /// for each choice.
    pub fn new(
        set: InstructionSet,
        layer: HostLayer,
        choices: &[u16],
        blob: impl Fn(usize) -> B,
        read_row: impl Fn(usize, &mut [f16]) + Send + Sync + 'a,
        outputs: Scatter<'a, f16>,
        threads: usize,
    ) -> Self {
        let mut pairs: Vec<_> = (0..choices.len()).filter(|&pair| choices[pair] != NOT_FOR_HOST).collect();
        let rows = pairs.chunk_by(|a, b| a / layer.active == b / layer.active);
        let rows: Vec<_> = rows.map(|pairs| (pairs[0] / layer.active, OnceLock::new())).collect();
        pairs.sort_by_key(|&pair| choices[pair]);
        let groups = pairs.chunk_by(|&a, &b| choices[a] == choices[b]).flat_map(|pairs| pairs.chunks(PANEL_ROWS));
        let products = tasks::cut(&layer.shape, groups.clone().count(), threads);
        let first_task = |item| rows.len() + products.partition_point(|task| !task.is_down && task.item < item);
        let items = groups.enumerate().map(|(index, pairs)| Item {
            blob: blob(choices[pairs[0]].into()),
            pairs: pairs.to_vec(),
            first_half: first_task(index)..first_task(index + 1),
            hidden: (0..pairs.len() * layer.shape.hidden.next_multiple_of(WIDTH)).map(|_| AtomicU32::new(0)).collect(),
            strips_left: layer.shape.hidden.div_ceil(ROWS).into(),
            hidden_blocks: OnceLock::new(),
        });
        Self { layer, read_row: Box::new(read_row), items: items.collect(), rows, products, set, outputs }
    }

    pub fn tasks(&self) -> usize {
        self.rows.len() + self.products.len()
    }

    /// `None` for the task of a row.
    fn product(&self, task: usize) -> Option<&Strips> {
        task.checked_sub(self.rows.len()).map(|place| &self.products[place])
    }

    fn weights(&self, item: usize) -> [Weights<'_>; 3] {
        self.layer.shape.weights((*self.items[item].blob).as_ref())
    }

    fn quantise_row(&self, row: usize) -> Quantised {
        let ExpertShape { width, gate, up, .. } = self.layer.shape;
        let (mut halves, mut floats) = (vec![f16::ZERO; width], vec![0.0; width.next_multiple_of(WIDTH)]);
        (self.read_row)(row, &mut halves);
        halves.convert_to_f32_slice(&mut floats[..width]);
        let needed = [gate, up].map(|matrix| matrix.format.has_half_blocks());
        [false, true]
            .map(|by_halves| if needed.contains(&by_halves) { quantise(&floats, by_halves) } else { Vec::new() })
    }

    /// The item's rows in one of their two forms.
    fn inputs(&self, item: &Item<B>, form: usize) -> Cow<'_, [Block]> {
        let row = |pair: &usize| {
            let (_, row) = &self.rows[self.rows.partition_point(|(row, _)| *row < pair / self.layer.active)];
            &row.get().expect("the rows are stored")[form][..]
        };
        match &item.pairs[..] {
            [pair] => row(pair).into(),
            pairs => panel(pairs.iter().map(row).collect::<Vec<_>>().into_iter()).into(),
        }
    }

    /// The places of the `strips` in the order in which they were taken, and each one's sums for the item's rows.
    fn multiply(
        &self,
        item: &Item<B>,
        weights: Weights,
        panel: &[Block],
        strips: Range<usize>,
    ) -> (Vec<usize>, Vec<Vector>) {
        weights.prefetch(strips.clone(), 0..FIRST_LINES);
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

    fn store_hidden(&self, item: &Item<B>, places: &[usize], values: &[Vector]) {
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

    fn store_outputs(&self, item: &Item<B>, places: &[usize], values: &[[f16; ROWS]]) {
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
        match self.product(task) {
            None => 0..0,
            Some(Strips { is_down: false, .. }) => 0..self.rows.len(),
            Some(Strips { item, .. }) => self.items[*item].first_half.clone(),
        }
    }

    fn prepare(&self, task: usize, step: usize) {
        if let Some(Strips { item, is_down, strips }) = self.product(task) {
            let [gate, _, down] = self.weights(*item);
            if *is_down { down } else { gate }
                .prefetch(strips.clone(), step * WAITING_LINES..(step + 1) * WAITING_LINES);
        }
    }

    fn compute(&self, task: usize) -> Made {
        let Some(Strips { item: index, is_down, strips }) = self.product(task).cloned() else {
            return Made::Row(self.quantise_row(self.rows[task].0));
        };
        let (item, [gate, up, down]) = (&self.items[index], self.weights(index));
        if is_down {
            let hidden = item.hidden_blocks.get().expect("the tasks that this one needs are stored");
            let (places, sums) = self.multiply(item, down, hidden, strips);
            let mut values = vec![[f16::ZERO; ROWS]; sums.len()];
            self.set.run(Rounding { sums: &sums, halves: &mut values });
            return Made::Outputs { item: index, places, values };
        }
        let inputs = [0, 1].map(|form| self.inputs(item, form));
        let [(places, gate), (_, up)] = [gate, up].map(|weights| {
            self.multiply(item, weights, &inputs[usize::from(weights.format.has_half_blocks())], strips.clone())
        });
        let mut values = vec![Vector::default(); gate.len()];
        gate_values(cast_slice(&gate), cast_slice(&up), cast_slice_mut(&mut values));
        Made::Hidden { item: index, places, values }
    }

    fn store(&self, task: usize, made: Made) {
        match made {
            Made::Row(row) => drop(self.rows[task].1.set(row)),
            Made::Hidden { item, places, values } => self.store_hidden(&self.items[item], &places, &values),
            Made::Outputs { item, places, values } => self.store_outputs(&self.items[item], &places, &values),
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
        drop(job);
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
