//! Cuts the products of several matrices into tasks, and hands their results on.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::Index;

use super::floats::FloatProduct;
use super::input::{Input, PANEL_ROWS};
use super::integers::multiply_blocks;
use super::strip_group::{GROUP_STRIPS, StripGroup};
use super::weights::Weights;
use crate::pack::ROWS;
use crate::simd::InstructionSet;
use crate::simd::lanes::Vector;
use crate::simd::loops::vectorised;
use crate::threads::{Scatter, parallel};

/// Short strip groups are taken several at once, up to this size.
const TASK_BYTES: usize = 32 << 10;
/// Strip groups are made thinner until each thread has this many.
const GROUPS_A_THREAD: usize = 4;

thread_local! {
    /// A task's sums, which it leaves at zero. Allocating aligned memory takes a lock, and longer than a small task.
    static SUMS: Cell<Vec<Vector>> = const { Cell::new(Vec::new()) };
}

impl Weights<'_> {
    /// Adds to `sums`, strip after strip, the group's products with one panel of `input`.
    fn add_products(self, set: InstructionSet, group: &StripGroup, input: &Input, panel: usize, sums: &mut [Vector]) {
        let (format, tiles) = (self.format, self.segment.0..self.segment.1);
        if format.is_float() {
            return set.run(FloatProduct { format, group, tiles, panel: &input.floats[input.panel(panel)], sums });
        }
        let blocks = &input.blocks[usize::from(format.has_half_blocks())];
        multiply_blocks(set, format, group, tiles.clone(), &blocks[input.panel(panel)], sums);
        if format.has_half_blocks() && !input.remainders.is_empty() {
            multiply_blocks(set, format, group, tiles, &input.remainders[input.panel(panel)], sums);
        }
    }
}

/// How a matrix's work for one panel of rows is cut up.
#[derive(Clone, Copy)]
struct Cut {
    groups: usize,
    task_groups: usize,
    tasks: usize,
}

impl Cut {
    fn new(weights: Weights, input: &Input, group_strips: usize) -> Self {
        let group_bytes = group_strips * weights.strip_bytes * (weights.segment.1 - weights.segment.0) / input.tiles;
        let (groups, task_groups) = (weights.strips().div_ceil(group_strips), (TASK_BYTES / group_bytes.max(1)).max(1));
        Self { groups, task_groups, tasks: groups.div_ceil(task_groups) }
    }
}

/// The products of several matrices, one after another, each row by row.
pub(crate) struct Products {
    pub(crate) values: Vec<f32>,
    /// Where each starts, and the last ends.
    starts: Vec<usize>,
}

impl Index<usize> for Products {
    type Output = [f32];

    fn index(&self, matrix: usize) -> &[f32] {
        &self.values[self.starts[matrix]..self.starts[matrix + 1]]
    }
}

/// The product of each matrix with its rows.
pub(crate) fn multiply_each(set: InstructionSet, factors: &[(Weights, &Input)]) -> Products {
    let starts = starts(factors.iter().map(|(matrix, input)| input.rows * matrix.outputs));
    // Clearing the memory would pull it out of the caches of the threads that are about to write it.
    let mut values = Vec::with_capacity(starts[factors.len()]);
    let output = Scatter::new(values.spare_capacity_mut());
    for_each_strip_output(
        set,
        factors,
        #[inline(always)]
        |product| {
            let at = starts[product.matrix] + product.row * factors[product.matrix].0.outputs + product.output;
            // SAFETY: the strips' outputs do not overlap.
            product.copy_to(unsafe { output.range(at, product.values.len()) });
        },
    );
    // SAFETY: the strips' outputs cover every product.
    unsafe { values.set_len(starts[factors.len()]) };
    Products { values, starts }
}

/// Where things of these sizes start when laid end to end, and where the last ends.
fn starts(sizes: impl ExactSizeIterator<Item = usize>) -> Vec<usize> {
    let mut starts = Vec::with_capacity(sizes.len() + 1);
    starts.push(0);
    sizes.for_each(|size| starts.push(starts[starts.len() - 1] + size));
    starts
}

/// One row's products with one strip.
#[derive(Clone, Copy)]
pub(crate) struct StripOutput<'a> {
    pub(crate) matrix: usize,
    pub(crate) row: usize,
    /// The output of the first value.
    pub(crate) output: usize,
    pub(crate) values: &'a [f32],
}

impl StripOutput<'_> {
    #[inline(always)]
    pub(crate) fn copy_to(self, output: &mut [MaybeUninit<f32>]) {
        // A whole strip has a constant size, which needs no call.
        match self.values.first_chunk::<ROWS>() {
            Some(whole) => output.write_copy_of_slice(whole),
            None => output.write_copy_of_slice(self.values),
        };
    }
}

/// Multiplies each matrix by its rows, and hands every [`StripOutput`] to `take` once. Mark that `#[inline(always)]`, so that it
/// is vectorised.
pub(crate) fn for_each_strip_output(
    set: InstructionSet,
    factors: &[(Weights, &Input)],
    take: impl Fn(StripOutput) + Sync,
) {
    let strips: usize = factors.iter().map(|(weights, input)| weights.strips() * input.panel_count()).sum();
    let group_strips = (strips / (GROUPS_A_THREAD * rayon::current_num_threads())).clamp(1, GROUP_STRIPS);
    let cuts: Vec<_> = factors.iter().map(|&(weights, input)| Cut::new(weights, input, group_strips)).collect();
    let first_tasks = starts(factors.iter().zip(&cuts).map(|((_, input), cut)| input.panel_count() * cut.tasks));
    parallel::for_each(first_tasks[factors.len()], |task| {
        let matrix = first_tasks.partition_point(|&first| first <= task) - 1;
        let ((weights, input), cut, task) = (factors[matrix], cuts[matrix], task - first_tasks[matrix]);
        let (panel, first) = (task / cut.tasks, task % cut.tasks * cut.task_groups);
        let (rows, mut sums) = (input.panel_rows(panel), SUMS.take());
        sums.resize(GROUP_STRIPS * PANEL_ROWS, Vector::default());
        for place in first..cut.groups.min(first + cut.task_groups) {
            let group = StripGroup::new(weights, 0..weights.strips(), place, cut.groups);
            weights.add_products(set, &group, input, panel, &mut sums[..group.strips().len() * rows]);
            vectorised(
                #[inline(always)]
                || {
                    for (strip, sums) in group.places().zip(sums.chunks_mut(rows)) {
                        let output = strip * ROWS;
                        for (row, sums) in (panel * PANEL_ROWS..).zip(sums) {
                            take(StripOutput {
                                matrix,
                                row,
                                output,
                                values: &sums.0[..ROWS.min(weights.outputs - output)],
                            });
                            sums.0 = [0.0; ROWS];
                        }
                    }
                },
            );
        }
        SUMS.set(sums);
    });
}
