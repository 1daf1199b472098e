//! Rows of activations in the form that the kernels read: 8-bit blocks for quantised weights, floats for the others.

use bytemuck::{Pod, Zeroable};

use super::floats::FloatBlock;
use crate::Format;
use crate::cpu::team;
use crate::cpu::vector::vectorised;
use crate::pack::WIDTH;

/// Rows that share one decoding of each tile. Their sums and one tile of their blocks stay in the first-level cache.
pub(super) const PANEL_ROWS: usize = 48;

/// 64 activations as 8-bit codes with one scale: the same bits that the GPU makes of them.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, align(32))]
pub struct Block {
    codes: [i8; WIDTH],
    scale: f32,
    /// The sums of the codes: of all, of each half, and of each quarter.
    sums: [f32; 7],
}

impl Block {
    #[inline(always)]
    fn new(codes: [i8; WIDTH], scale: f32) -> Block {
        let columns: [i16; 16] = std::array::from_fn(|at| (0..4).map(|t| i16::from(codes[16 * t + at])).sum());
        let [a, b, c, d] = std::array::from_fn(|j| f32::from(columns[4 * j..][..4].iter().sum::<i16>()));
        Block { codes, scale, sums: [a + b + c + d, a + b, c + d, a, b, c, d] }
    }

    /// Rounds each value to the nearest 127th of the largest magnitude, ties to even.
    #[inline(always)]
    pub fn quantise(values: &[f32; WIDTH]) -> Block {
        // Magnitudes sort as their bits do, and an integer maximum vectorises.
        let largest = f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
        let inverse = if largest < 1e-30 { 0.0 } else { 127.0 / largest };
        let codes = values.map(|value| (value * inverse + crate::cpu::math::ROUNDER).to_bits() as i8);
        let pairs: [[i8; 2]; 32] = bytemuck::cast(codes);
        let interleaved: [[i8; 2]; 32] = std::array::from_fn(|at| pairs[at % 8 * 4 + at / 8]);
        Block::new(bytemuck::cast(interleaved), largest / 127.0)
    }

    /// The codes, of which `16 t + 4 j + b` is for input `16 j + 2 t + (b & 1) + 8 (b >> 1)`.
    pub fn codes(&self) -> &[i8; WIDTH] {
        &self.codes
    }

    /// What a code of one stands for.
    #[inline(always)]
    pub fn scale(&self) -> f32 {
        self.scale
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

/// Panels of up to [`PANEL_ROWS`] rows. Each holds, tile by tile, a block for each of its rows.
pub(crate) struct Input {
    pub(super) rows: usize,
    pub(super) tiles: usize,
    pub(super) blocks: Vec<Vec<Block>>,
    pub(super) floats: Vec<Vec<FloatBlock>>,
}

impl Input {
    /// Prepares rows of `width` values for matrices of these formats.
    pub(crate) fn new(formats: impl IntoIterator<Item = Format>, rows: &[f32], width: usize) -> Input {
        Input::gather(formats, rows.len() / width, width, |row| &rows[row * width..])
    }

    /// The same for rows that lie apart.
    pub(crate) fn gather<'a>(
        formats: impl IntoIterator<Item = Format>,
        rows: usize,
        width: usize,
        row: impl Fn(usize) -> &'a [f32] + Sync,
    ) -> Input {
        let mut input = Input { rows, tiles: width.div_ceil(WIDTH), blocks: Vec::new(), floats: Vec::new() };
        let padded = |place: usize, tile: usize| {
            let rest = &row(place)[tile * WIDTH..width];
            rest.first_chunk()
                .copied()
                .unwrap_or_else(|| std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0.0)))
        };
        for format in formats {
            if format.is_float() && input.floats.is_empty() {
                input.floats = input.panels(|row, tile| FloatBlock(padded(row, tile)));
            } else if !format.is_float() && input.blocks.is_empty() {
                input.blocks = input.panels(|row, tile| quantise(&padded(row, tile)));
            }
        }
        input
    }

    pub(super) fn panel_count(&self) -> usize {
        self.rows.div_ceil(PANEL_ROWS)
    }

    fn panels<B: Send + Sync>(&self, block: impl Fn(usize, usize) -> B + Sync) -> Vec<Vec<B>> {
        team::map(self.panel_count(), |panel| {
            let rows = panel * PANEL_ROWS..self.rows.min((panel + 1) * PANEL_ROWS);
            let mut blocks = Vec::with_capacity(self.tiles * rows.len());
            (0..self.tiles).for_each(|tile| blocks.extend(rows.clone().map(|row| block(row, tile))));
            blocks
        })
    }
}

fn quantise(values: &[f32; WIDTH]) -> Block {
    vectorised(
        #[inline(always)]
        || Block::quantise(values),
    )
}
