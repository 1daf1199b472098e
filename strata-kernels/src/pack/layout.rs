//! The sizes of each format's tiles and strips.

use crate::Format;
use crate::ops::{STRIP_ROWS, TILE_WIDTH};

pub(crate) const ROWS: usize = STRIP_ROWS as usize;
pub(crate) const WIDTH: usize = TILE_WIDTH as usize;

/// What one output takes of a strip.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// In each tile, 32-bit words of codes, indices and signs.
    pub(crate) code_words: usize,
    /// In each tile, bytes of scales, multipliers and the indices' high bits.
    pub(crate) scale_bytes: usize,
    /// For each `block_tiles` tiles, bytes at the strip's end.
    pub(crate) block_scale_bytes: usize,
    /// Four, or all if those bytes are the output's factor.
    pub(crate) block_tiles: usize,
}

impl Layout {
    pub(crate) const fn of(format: Format) -> Layout {
        use Format::*;
        let (code_words, scale_bytes, block_scale_bytes) = match format {
            F32 => (64, 0, 0),
            F16 | BF16 => (32, 0, 0),
            Q2_0 => (4, 2, 0),
            Q4_0 | IQ4_NL | NVFP4 => (8, 4, 0),
            NVFP4_SCALED => (8, 4, 4),
            Q4_1 => (8, 8, 0),
            Q5_0 => (10, 4, 0),
            Q5_1 => (10, 8, 0),
            Q8_0 => (16, 4, 0),
            Q2_K => (4, 4, 4),
            Q3_K => (6, 3, 2),
            Q4_K => (8, 4, 4),
            Q5_K => (10, 4, 4),
            Q6_K => (12, 4, 2),
            IQ4_XS => (8, 2, 2),
            MXFP4 => (8, 2, 0),
            IQ2_XXS => (4, 0, 2),
            IQ2_XS => (4, 2, 2),
            IQ2_S => (4, 4, 2),
            IQ3_XXS => (6, 0, 2),
            IQ3_S => (6, 3, 2),
            IQ1_S => (2, 4, 2),
            IQ1_M => (3, 1, 4),
        };
        let block_tiles = if matches!(format, NVFP4_SCALED) { usize::MAX } else { 4 };
        Layout { code_words, scale_bytes, block_scale_bytes, block_tiles }
    }

    pub(crate) const fn tile_bytes(self) -> usize {
        ROWS * (4 * self.code_words + self.scale_bytes)
    }
}

/// The bytes of one strip of a matrix with this many inputs. Always a multiple of 16.
pub const fn strip_bytes(format: Format, inputs: usize) -> usize {
    let (layout, tiles) = (Layout::of(format), inputs.div_ceil(WIDTH));
    tiles * layout.tile_bytes() + tiles.div_ceil(layout.block_tiles) * ROWS * layout.block_scale_bytes
}

/// The bytes of a packed matrix.
pub const fn packed_bytes(format: Format, inputs: usize, outputs: usize) -> usize {
    outputs.div_ceil(ROWS) * strip_bytes(format, inputs)
}
