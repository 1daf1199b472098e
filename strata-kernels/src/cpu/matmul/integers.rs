//! The integer product of quantised strips with a panel of rows. Each tile is decoded once for all of them.
//!
//! A row's sums take the same steps whatever its companions and the instruction set.

use std::ops::Range;

use super::floats::Vector;
use super::input::Block;
use super::lanes::{InstructionSet, Kernel, Lanes, Portable, four, unindexed};
use super::sheaf::Sheaf;
use super::tile::{Tile, float_tile};
use crate::Format;
use crate::format::with_id;
use crate::pack::{Layout, WIDTH};

/// Adds to `sums`, strip after strip, the products of some `tiles`. `panel` holds, tile by tile, a block for each row.
pub(super) fn multiply_blocks(
    set: InstructionSet,
    format: Format,
    sheaf: &Sheaf,
    tiles: Range<usize>,
    panel: &[Block],
    sums: &mut [Vector],
) {
    with_id!(format, F => set.run(IntegerProduct::<F> { sheaf, tiles, panel, sums }))
}

struct IntegerProduct<'a, const F: u32> {
    sheaf: &'a Sheaf<'a>,
    tiles: Range<usize>,
    panel: &'a [Block],
    sums: &'a mut [Vector],
}

impl<const F: u32> Kernel for IntegerProduct<'_, F> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let (rows, lead) = (self.sums.len() / self.sheaf.strips().len(), self.sheaf.lead(Tile::<F>::BYTES));
        let (strip_tiles, strips) = (self.panel.len() / rows, self.sheaf.strips());
        let strip_bytes = strips[0].len();
        for place in self.tiles {
            let (blocks, mut rest) = (&self.panel[place * rows..][..rows], &mut *self.sums);
            for strip in strips {
                // Scalar steps take the vector units' ports. With one length, the tile's bounds are checked once.
                let (strip, sums) = (&strip[..strip_bytes], rest.split_off_mut(..rows).expect("sums for each strip"));
                let tile = Tile::<F>::new(strip, place, strip_tiles);
                V::prefetch_beyond(tile.bytes, lead);
                V::prefetch_beyond(tile.block_scale, strip.len());
                add_tile::<V, F>(tile, blocks, sums);
            }
        }
    }
}

#[allow(unused_assignments, reason = "the last of four steps clears sums like the others")]
#[inline(always)]
fn add_tile<V: Lanes, const F: u32>(tile: Tile<F>, mut blocks: &[Block], sums: &mut [Vector]) {
    let coding = Tile::<F>::CODING;
    let (groups, zero) = (coding.groups, if V::CENTRES_BYTES && coding.largest > 127 { 0 } else { coding.zero });
    // Each dot takes 16 inputs.
    let (group_dots, chain) = (4 / groups, V::dot_chain(coding.largest).min(4 / groups));
    let codes = tile.codes::<V>();
    let mut scales = [(V::splat(0), V::splat(0)); 4];
    for (g, scale) in scales[..groups].iter_mut().enumerate() {
        *scale = tile.scale_and_offset(g);
    }
    let (d, m) = tile.block_factors::<V>();
    for sums in sums {
        let Some((block, later)) = unindexed(blocks).split_first() else { break };
        blocks = later;
        let (mut partial, mut exact, mut totals) = (V::splat(0), V::splat(0), [V::splat(0); 2]);
        four!(j => {
            partial = V::dot(&codes[j], four!(t => block.word(j, t)), coding.largest, partial);
            if (j + 1).is_multiple_of(chain) {
                (exact, partial) = (exact.add(partial.finish_dot(coding.largest)), V::splat(0));
            }
            if (j + 1).is_multiple_of(group_dots) {
                let (g, mut sum) = (j / group_dots, exact.int_to_float());
                if zero != 0 {
                    // Exact, since every term is an integer under 2^24.
                    sum = V::float(block.sum(groups, g)).float_mul_add(V::float(-(zero as f32)), sum);
                }
                // With multipliers, only the last addition may round: like converting the exact total.
                let (half, place) = if coding.has_multipliers { (g / 2, g % 2) } else { (0, g) };
                let scale = scales[g].0;
                totals[half] = if place == 0 { scale.float_mul(sum) } else { scale.float_mul_add(sum, totals[half]) };
                exact = V::splat(0);
            }
        });
        let mut total = if coding.has_multipliers { V::splat(0) } else { totals[0] };
        for (g, (_, offset)) in scales[..if coding.has_offset { groups } else { 0 }].iter().enumerate() {
            total = offset.float_mul_add(V::float(block.sum(groups, g)), total);
        }
        if coding.has_multipliers {
            let whole = if groups == 4 { totals[1].float_mul_add(V::float(1.0), totals[0]) } else { totals[0] };
            total = if coding.has_offset { d.float_mul_add(whole, m.float_mul(total)) } else { d.float_mul(whole) };
        }
        sums.0 = total.float_mul_add(V::float(block.scale()), V::from_floats(&sums.0)).to_floats();
    }
}

/// Decodes output `row` of a strip with `weights.len()` inputs.
pub(crate) fn unpack_row(format: Format, strip: &[u8], row: usize, weights: &mut [f32]) {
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
