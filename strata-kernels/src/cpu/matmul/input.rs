//! Rows of activations in the form that the kernels read: 8-bit blocks for quantised weights, floats for the others.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::Format;
use crate::pack::WIDTH;
use crate::simd::lanes::four;
use crate::simd::loops::vectorised;
use crate::simd::math::ROUNDER;
use crate::threads::parallel;

/// Rows that share one decoding of each tile. Their sums and one tile of their blocks stay in the first-level cache.
pub(crate) const PANEL_ROWS: usize = 48;

/// The fewest blocks that are worth handing to another thread, and about the most tasks that are made of many.
const TASK_BLOCKS: usize = 16;
const MOST_TASKS: usize = 256;

/// One tile's worth of a row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct FloatBlock(pub(crate) [f32; WIDTH]);

/// One tile's 64 activations as 8-bit codes: the same bits that the GPU makes of them.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    codes: [i8; WIDTH],
    scales: [f32; 2],
    /// The sums of the codes: of all, of each half, and of each quarter.
    sums: [f32; 7],
}

impl Block {
    /// Rounds each value to the nearest 127th of the largest magnitude, ties to even. With `by_halves`, which is for
    /// formats that [have half blocks](Format::has_half_blocks), each half has its own largest.
    #[inline(always)]
    pub fn quantise(values: &[f32; WIDTH], by_halves: bool) -> Block {
        let (codes, scales) = round(values, by_halves);
        let pairs: [[i8; 2]; 32] = bytemuck::cast(codes);
        let interleaved: [[i8; 2]; 32] = std::array::from_fn(|at| pairs[at % 8 * 4 + at / 8]);
        let codes: [i8; WIDTH] = bytemuck::cast(interleaved);
        let columns: [i16; 16] = std::array::from_fn(|at| (0..4).map(|t| i16::from(codes[16 * t + at])).sum());
        let [a, b, c, d] = std::array::from_fn(|j| f32::from(columns[4 * j..][..4].iter().sum::<i16>()));
        Block { codes, scales, sums: [a + b + c + d, a + b, c + d, a, b, c, d] }
    }

    /// The codes, of which `16 t + 4 j + b` is for input `16 j + 2 t + (b & 1) + 8 (b >> 1)`.
    pub fn codes(&self) -> &[i8; WIDTH] {
        &self.codes
    }

    /// What a code of one stands for in each half.
    #[inline(always)]
    pub fn scales(&self) -> [f32; 2] {
        self.scales
    }

    #[inline(always)]
    pub(super) fn word(&self, j: usize, t: usize) -> u32 {
        u32::from_le_bytes(bytemuck::cast(self.codes.as_chunks::<4>().0[4 * t + j]))
    }

    /// The sum of the codes in group `g` of 1, 2 or 4.
    #[inline(always)]
    pub(super) fn sum(&self, groups: usize, g: usize) -> f32 {
        self.sums[groups - 1 + g]
    }
}

/// The codes of a [`Block`] in the order of its inputs, and its scales.
#[inline(always)]
fn round(values: &[f32; WIDTH], by_halves: bool) -> ([i8; WIDTH], [f32; 2]) {
    let halves: &[[f32; WIDTH / 2]; 2] = bytemuck::cast_ref(values);
    // Magnitudes sort as their bits do, and an integer maximum vectorises.
    let own = four!(half => halves[half].iter().fold(0, |largest, value| largest.max(value.abs().to_bits())); 0 1);
    let largest = four!(half => f32::from_bits(if by_halves { own[half] } else { own[0].max(own[1]) }); 0 1);
    let codes = four!(half => {
        let inverse = if largest[half] < 1e-30 { 0.0 } else { 127.0 / largest[half] };
        halves[half].map(|value| (value * inverse + ROUNDER).to_bits() as i8)
    }; 0 1);
    (bytemuck::cast(codes), [largest[0] / 127.0, largest[1] / 127.0])
}

/// Panels of up to [`PANEL_ROWS`] rows, one after another. Each holds, tile by tile, a block for each of its rows.
pub(crate) struct Input {
    pub(super) rows: usize,
    pub(super) tiles: usize,
    /// Quantised whole, and by halves.
    pub(super) blocks: [Vec<Block>; 2],
    /// What rounding by halves took from each value, quantised in turn. Empty but for logits.
    pub(super) remainders: Vec<Block>,
    pub(super) floats: Vec<FloatBlock>,
}

impl Input {
    /// Prepares rows of `width` values for matrices of these formats.
    pub(crate) fn new(formats: impl IntoIterator<Item = Format>, rows: &[f32], width: usize) -> Input {
        Input::gather(formats, rows.len() / width, width, |row| &rows[row * width..])
    }

    /// The same for a product that gives logits, where half blocks come with their remainders.
    ///
    /// The LM head's input has a few very large values, and no later layer averages its errors away. In 8 bits it costs
    /// about as much accuracy as the inputs of all other products together.
    pub(crate) fn for_logits(formats: impl IntoIterator<Item = Format>, rows: &[f32], width: usize) -> Input {
        let mut input = Input::new(formats, rows, width);
        if !input.blocks[1].is_empty() {
            input.remainders = input.panels(
                width,
                #[inline(always)]
                |row, first, values| values.copy_from_slice(&rows[row * width + first..][..values.len()]),
                #[inline(always)]
                |values| {
                    let (codes, scales) = round(values, true);
                    let remainder = |at: usize| scales[at / (WIDTH / 2)].mul_add(-f32::from(codes[at]), values[at]);
                    Block::quantise(&std::array::from_fn(remainder), true)
                },
            );
        }
        input
    }

    /// The same for rows that lie apart.
    pub(crate) fn gather<'a>(
        formats: impl IntoIterator<Item = Format>,
        rows: usize,
        width: usize,
        row: impl Fn(usize) -> &'a [f32] + Sync,
    ) -> Input {
        Input::from_fn(
            formats,
            rows,
            width,
            #[inline(always)]
            |place, first, values| values.copy_from_slice(&row(place)[first..][..values.len()]),
        )
    }

    /// The same for values that are made on the way. `fill` is given a row, an input, and room for some from it on.
    pub(crate) fn from_fn(
        formats: impl IntoIterator<Item = Format>,
        rows: usize,
        width: usize,
        fill: impl Fn(usize, usize, &mut [f32]) + Sync,
    ) -> Input {
        let mut input = Input {
            rows,
            tiles: width.div_ceil(WIDTH),
            blocks: Default::default(),
            remainders: Vec::new(),
            floats: Vec::new(),
        };
        for format in formats {
            let by_halves = format.has_half_blocks();
            if format.is_float() && input.floats.is_empty() {
                input.floats = input.panels(
                    width,
                    &fill,
                    #[inline(always)]
                    |values| FloatBlock(*values),
                );
            } else if !format.is_float() && input.blocks[usize::from(by_halves)].is_empty() {
                input.blocks[usize::from(by_halves)] = input.panels(
                    width,
                    &fill,
                    #[inline(always)]
                    |values| Block::quantise(values, by_halves),
                );
            }
        }
        input
    }

    pub(super) fn panel_count(&self) -> usize {
        self.rows.div_ceil(PANEL_ROWS)
    }

    pub(super) fn panel_rows(&self, panel: usize) -> usize {
        PANEL_ROWS.min(self.rows - panel * PANEL_ROWS)
    }

    /// Where a panel's blocks are.
    pub(super) fn panel(&self, panel: usize) -> Range<usize> {
        let first = panel * PANEL_ROWS * self.tiles;
        first..first + self.panel_rows(panel) * self.tiles
    }

    fn panels<B: Copy + Send>(
        &self,
        width: usize,
        fill: impl Fn(usize, usize, &mut [f32]) + Sync,
        block: impl Fn(&[f32; WIDTH]) -> B + Sync,
    ) -> Vec<B> {
        let (count, tiles) = (self.rows * self.tiles, self.tiles);
        // Starting a loop takes as long as two tasks.
        let step = if count < 3 * TASK_BLOCKS { 3 * TASK_BLOCKS } else { TASK_BLOCKS.max(count / MOST_TASKS) };
        let mut blocks = Vec::with_capacity(count);
        parallel::for_each_of(blocks.spare_capacity_mut()[..count].chunks_mut(step).enumerate(), |(task, blocks)| {
            vectorised(
                #[inline(always)]
                || {
                    for (slot, place) in blocks.iter_mut().zip(task * step..) {
                        let (panel, place) = (place / (PANEL_ROWS * tiles), place % (PANEL_ROWS * tiles));
                        let (rows, mut values) = (self.panel_rows(panel), [0.0; WIDTH]);
                        let (row, first) = (panel * PANEL_ROWS + place % rows, place / rows * WIDTH);
                        // A whole tile has a constant size, which needs no call.
                        match width - first {
                            WIDTH.. => fill(row, first, &mut values),
                            rest => fill(row, first, &mut values[..rest]),
                        }
                        slot.write(block(&values));
                    }
                },
            );
        });
        // SAFETY: the tasks have written that many.
        unsafe { blocks.set_len(count) };
        blocks
    }
}
