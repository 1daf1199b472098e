//! Reads one output's weights back from a pack.

use super::layout::{Layout, ROWS, WIDTH, strip_bytes};
use super::tile::{Tile, float_tile};
use crate::Format;
use crate::format::with_id;
use crate::simd::Portable;
use crate::simd::lanes::{Lanes, Vector};

/// Decodes output `row` of a packed matrix with `weights.len()` inputs.
///
/// # Panics
/// If `packed` ends before that output's strip does.
pub fn unpack_row(format: Format, packed: &[u8], row: usize, weights: &mut [f32]) {
    let size = strip_bytes(format, weights.len());
    let (strip, row) = (&packed[row / ROWS * size..][..size], row % ROWS);
    if !format.is_float() {
        return with_id!(format, F => unpack_codes::<F>(strip, row, weights));
    }
    let mut all = [Vector::default(); WIDTH];
    for (tile, weights) in strip.chunks(Layout::of(format).tile_bytes()).zip(weights.chunks_mut(WIDTH)) {
        float_tile::<Portable>(format, tile, 0, &mut all);
        weights.iter_mut().zip(all).for_each(|(weight, all)| *weight = all.0[row]);
    }
}

fn unpack_codes<const F: u32>(strip: &[u8], row: usize, weights: &mut [f32]) {
    let (coding, tiles) = (Tile::<F>::CODING, weights.len().div_ceil(WIDTH));
    for (place, weights) in weights.chunks_mut(WIDTH).enumerate() {
        let tile = Tile::<F>::new(strip, place, tiles);
        let codes = tile.codes::<Portable>();
        for (j, weights) in weights.chunks_mut(16).enumerate() {
            let (mut scale, mut offset) = tile.scale_and_offset::<Portable>(j * coding.groups / 4);
            if coding.has_multipliers {
                let (d, m) = tile.block_factors();
                (scale, offset) = (scale.float_mul(d), if coding.has_offset { offset.float_mul(m) } else { offset });
            }
            for (i, weight) in weights.iter_mut().enumerate() {
                let code = codes[j][i / 2 % 4].to_floats()[row].to_le_bytes()[i / 8 * 2 + i % 2];
                *weight = scale.to_floats()[row] * (f32::from(code) - coding.zero as f32) + offset.to_floats()[row];
            }
        }
    }
}
