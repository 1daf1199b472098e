//! Products of packed matrices on the CPU. The work is shared within the current rayon pool.
//!
//! Quantised weights meet 8-bit activations in exact integer sums, and float weights are multiplied in f32. A row's
//! result depends on neither its companions, the threads nor the instruction set.
//!
//! ```
//! use strata_kernels::Format;
//! use strata_kernels::matmul::{InstructionSet, PackedMatrix};
//!
//! let blocks = Format::Q4_K.random(256 * 10, 0.1, 1);
//! let matrix = PackedMatrix::new(Format::Q4_K, 256, &blocks);
//! assert_eq!(matrix.multiply(InstructionSet::best(), &[1.0; 3 * 256]).len(), 3 * 10);
//! ```

mod crew;
mod expert;
pub(crate) mod floats;
mod input;
mod integers;
mod job;
pub(crate) mod lanes;
mod scatter;
mod sheaf;
mod tile;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::Index;

use rayon::prelude::*;

pub use crew::{Awake, Crew, HostLayer};
pub use expert::ExpertShape;
pub use input::Block;
pub(crate) use input::Input;
pub(crate) use integers::unpack_row;
pub use lanes::InstructionSet;
pub(crate) use scatter::Scatter;

use super::team;
use crate::Format;
use crate::ops::Matrix;
use crate::pack::{self, ROWS, WIDTH};
use floats::{FloatProduct, Vector};
use input::PANEL_ROWS;
use sheaf::{SHEAF_STRIPS, Sheaf};

/// Short sheaves are taken several at once, up to this size.
const TASK_BYTES: usize = 32 << 10;
/// Sheaves are made thinner until each thread has this many.
const SHEAVES_A_THREAD: usize = 4;

thread_local! {
    /// A task's sums, which it leaves at zero. Allocating aligned memory takes a lock, and longer than a small task.
    static SUMS: Cell<Vec<Vector>> = const { Cell::new(Vec::new()) };
}

/// A matrix that owns its pack.
pub struct PackedMatrix {
    format: Format,
    inputs: usize,
    outputs: usize,
    bytes: Vec<u8>,
}

impl PackedMatrix {
    /// Packs GGUF `blocks`, which are one row of `inputs` weights for each output.
    ///
    /// # Panics
    /// If `inputs` is zero, or `blocks` is not a whole number of such rows.
    pub fn new(format: Format, inputs: usize, blocks: &[u8]) -> Self {
        let (row_bytes, strip_bytes) = (format.row_bytes(inputs), pack::strip_bytes(format, inputs));
        assert!(inputs > 0 && blocks.len().is_multiple_of(row_bytes), "not rows of {inputs} weights of {format}");
        let outputs = blocks.len() / row_bytes;
        let mut bytes = vec![0; pack::packed_bytes(format, inputs, outputs)];
        bytes.par_chunks_mut(strip_bytes).zip(blocks.par_chunks(ROWS * row_bytes)).for_each(|(strip, rows)| {
            pack::pack(format, inputs, 0..rows.len() / row_bytes, |row| &rows[row * row_bytes..][..row_bytes], strip);
        });
        Self { format, inputs, outputs, bytes }
    }

    /// The pack, as either device reads it.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Gives a row of outputs for each row of inputs.
    ///
    /// # Panics
    /// If `rows` is not a whole number of rows.
    pub fn multiply(&self, set: InstructionSet, rows: &[f32]) -> Vec<f32> {
        assert!(rows.len().is_multiple_of(self.inputs), "not rows of {} values", self.inputs);
        let Self { format, inputs, outputs, ref bytes } = *self;
        let weights = Weights::whole(format, inputs, outputs, pack::strip_bytes(format, inputs), bytes);
        multiply_each(set, &[(weights, &Input::new([format], rows, inputs))]).values
    }
}

/// A borrowed pack.
#[derive(Clone, Copy)]
pub(crate) struct Weights<'a> {
    pub(crate) format: Format,
    pub(crate) outputs: usize,
    strip_bytes: usize,
    bytes: &'a [u8],
    /// The first of each strip's tiles that a product takes, and the end of them.
    segment: (usize, usize),
}

impl<'a> Weights<'a> {
    fn whole(format: Format, inputs: usize, outputs: usize, strip_bytes: usize, bytes: &'a [u8]) -> Self {
        Self { format, outputs, strip_bytes, bytes, segment: (0, inputs.div_ceil(WIDTH)) }
    }

    /// # Safety
    /// The matrix must be in host memory, and stay there for the lifetime chosen.
    pub(crate) unsafe fn new(matrix: &Matrix) -> Self {
        let (outputs, strip_bytes) = (matrix.outputs as usize, matrix.strip_bytes as usize);
        let size = outputs.div_ceil(ROWS) * strip_bytes;
        // SAFETY: passed on from the caller. A matrix without outputs may have no address.
        let bytes = if size == 0 { &[] } else { unsafe { std::slice::from_raw_parts(matrix.data, size) } };
        Self::whole(matrix.format, matrix.inputs as usize, outputs, strip_bytes, bytes)
    }

    fn strips(self) -> usize {
        self.outputs.div_ceil(ROWS)
    }

    /// Cuts the inputs into at most `count` runs, whose products add up to the whole one.
    pub(crate) fn segments(self, count: usize) -> impl Iterator<Item = Self> {
        let (start, end) = self.segment;
        let tiles = (end - start).div_ceil(count).max(1);
        (start..end).step_by(tiles).map(move |first| Self { segment: (first, end.min(first + tiles)), ..self })
    }

    /// Adds to `sums`, strip after strip, the sheaf's products with one panel of `input`.
    fn add_products(self, set: InstructionSet, sheaf: &Sheaf, input: &Input, panel: usize, sums: &mut [Vector]) {
        let (format, tiles) = (self.format, self.segment.0..self.segment.1);
        match format.is_float() {
            true => set.run(FloatProduct { format, sheaf, tiles, panel: &input.floats[input.panel(panel)], sums }),
            false => integers::multiply_blocks(set, format, sheaf, tiles, &input.blocks[input.panel(panel)], sums),
        }
    }
}

/// How a matrix's work for one panel of rows is cut up.
#[derive(Clone, Copy)]
struct Cut {
    sheaves: usize,
    task_sheaves: usize,
    tasks: usize,
}

impl Cut {
    fn new(weights: Weights, input: &Input, sheaf_strips: usize) -> Self {
        let sheaf_bytes = sheaf_strips * weights.strip_bytes * (weights.segment.1 - weights.segment.0) / input.tiles;
        let (sheaves, task_sheaves) =
            (weights.strips().div_ceil(sheaf_strips), (TASK_BYTES / sheaf_bytes.max(1)).max(1));
        Self { sheaves, task_sheaves, tasks: sheaves.div_ceil(task_sheaves) }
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
    for_each_piece(
        set,
        factors,
        #[inline(always)]
        |piece| {
            let at = starts[piece.matrix] + piece.row * factors[piece.matrix].0.outputs + piece.output;
            // SAFETY: pieces do not overlap.
            piece.copy_to(unsafe { output.range(at, piece.values.len()) });
        },
    );
    // SAFETY: the pieces cover every product.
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
pub(crate) struct Piece<'a> {
    pub(crate) matrix: usize,
    pub(crate) row: usize,
    /// The output of the first value.
    pub(crate) output: usize,
    pub(crate) values: &'a [f32],
}

impl Piece<'_> {
    #[inline(always)]
    pub(crate) fn copy_to(self, output: &mut [MaybeUninit<f32>]) {
        // A whole strip has a constant size, which needs no call.
        match self.values.first_chunk::<ROWS>() {
            Some(whole) => output.write_copy_of_slice(whole),
            None => output.write_copy_of_slice(self.values),
        };
    }
}

/// Multiplies each matrix by its rows, and hands every piece to `take` once. Mark that `#[inline(always)]`, so that it
/// is vectorised.
pub(crate) fn for_each_piece(set: InstructionSet, factors: &[(Weights, &Input)], take: impl Fn(Piece) + Sync) {
    let strips: usize = factors.iter().map(|(weights, input)| weights.strips() * input.panel_count()).sum();
    let sheaf_strips = (strips / (SHEAVES_A_THREAD * rayon::current_num_threads())).clamp(1, SHEAF_STRIPS);
    let cuts: Vec<_> = factors.iter().map(|&(weights, input)| Cut::new(weights, input, sheaf_strips)).collect();
    let first_tasks = starts(factors.iter().zip(&cuts).map(|((_, input), cut)| input.panel_count() * cut.tasks));
    team::for_each(first_tasks[factors.len()], |task| {
        let matrix = first_tasks.partition_point(|&first| first <= task) - 1;
        let ((weights, input), cut, task) = (factors[matrix], cuts[matrix], task - first_tasks[matrix]);
        let (panel, first) = (task / cut.tasks, task % cut.tasks * cut.task_sheaves);
        let (rows, mut sums) = (input.panel_rows(panel), SUMS.take());
        sums.resize(SHEAF_STRIPS * PANEL_ROWS, Vector::default());
        for place in first..cut.sheaves.min(first + cut.task_sheaves) {
            let sheaf = Sheaf::new(weights, 0..weights.strips(), place, cut.sheaves);
            weights.add_products(set, &sheaf, input, panel, &mut sums[..sheaf.strips().len() * rows]);
            super::vector::vectorised(
                #[inline(always)]
                || {
                    for (strip, sums) in sheaf.places().zip(sums.chunks_mut(rows)) {
                        let output = strip * ROWS;
                        for (row, sums) in (panel * PANEL_ROWS..).zip(sums) {
                            take(Piece { matrix, row, output, values: &sums.0[..ROWS.min(weights.outputs - output)] });
                            sums.0 = [0.0; ROWS];
                        }
                    }
                },
            );
        }
        SUMS.set(sums);
    });
}
