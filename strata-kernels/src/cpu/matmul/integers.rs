//! The integer product of quantised strips with a panel of rows. Each tile is decoded once for all of them.
//!
//! A row's sums take the same steps whatever its companions and the instruction set.

use std::ops::Range;

use super::input::Block;
use super::strip_group::StripGroup;
use crate::Format;
use crate::format::with_id;
use crate::pack::tile::Tile;
use crate::simd::InstructionSet;
use crate::simd::lanes::{Kernel, Lanes, Vector, four, unindexed};

/// Adds to `sums`, strip after strip, the products of some `tiles`. `panel` holds, tile by tile, a block for each row.
pub(crate) fn multiply_blocks(
    set: InstructionSet,
    format: Format,
    group: &StripGroup,
    tiles: Range<usize>,
    panel: &[Block],
    sums: &mut [Vector],
) {
    with_id!(format, F => set.run(IntegerProduct::<F> { group, tiles, panel, sums }))
}

struct IntegerProduct<'a, const F: u32> {
    group: &'a StripGroup<'a>,
    tiles: Range<usize>,
    panel: &'a [Block],
    sums: &'a mut [Vector],
}

impl<const F: u32> Kernel for IntegerProduct<'_, F> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let (rows, lead) = (self.sums.len() / self.group.strips().len(), self.group.lead(Tile::<F>::BYTES));
        let (strip_tiles, strips) = (self.panel.len() / rows, self.group.strips());
        let strip_bytes = strips[0].len();
        for place in self.tiles {
            let (blocks, mut rest) = (&self.panel[place * rows..][..rows], &mut *self.sums);
            for strip in strips {
                // Scalar steps take the vector units' ports. With one length, the tile's bounds are checked once.
                let (strip, sums) = (&strip[..strip_bytes], rest.split_off_mut(..rows).expect("sums for each strip"));
                let tile = Tile::<F>::new(strip, place, strip_tiles);
                V::prefetch_beyond(tile.bytes, lead);
                V::prefetch_beyond(tile.block_scale, strip.len());
                if const { V::DECODES_AGAIN && F == Format::Q2_0 as u32 } {
                    add_q2_0_tile::<V, F>(tile, blocks, sums);
                } else {
                    add_tile::<V, F>(tile, blocks, sums);
                }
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
    let by_halves = const { Tile::<F>::CODING.format.has_half_blocks() };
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
                let per_total = if by_halves { groups / 2 } else if coding.has_multipliers { 2 } else { groups };
                let (half, place) = (g / per_total, g % per_total);
                let scale = scales[g].0;
                totals[half] = if place == 0 { scale.float_mul(sum) } else { scale.float_mul_add(sum, totals[half]) };
                exact = V::splat(0);
            }
        });
        if by_halves {
            let mut sum = V::from_floats(&sums.0);
            four!(half => {
                let mut total = totals[half];
                if coding.has_offset {
                    total = scales[half].1.float_mul_add(V::float(block.sum(2, half)), total);
                }
                sum = total.float_mul_add(V::float(block.scales()[half]), sum);
            }; 0 1);
            sums.0 = sum.to_floats();
            continue;
        }
        let mut total = if coding.has_multipliers { V::splat(0) } else { totals[0] };
        for (g, (_, offset)) in scales[..if coding.has_offset { groups } else { 0 }].iter().enumerate() {
            total = offset.float_mul_add(V::float(block.sum(groups, g)), total);
        }
        if coding.has_multipliers {
            let whole = if groups == 4 { totals[1].float_mul_add(V::float(1.0), totals[0]) } else { totals[0] };
            total = if coding.has_offset { d.float_mul_add(whole, m.float_mul(total)) } else { d.float_mul(whole) };
        }
        sums.0 = total.float_mul_add(V::float(block.scales()[0]), V::from_floats(&sums.0)).to_floats();
    }
}

/// Gives the bits of [`add_tile`], for the format of most experts. A decoded tile takes twice the registers that AVX2
/// has, and loading it for each row costs more than cutting the codes from their words again for each four.
#[inline(always)]
fn add_q2_0_tile<V: Lanes, const F: u32>(tile: Tile<F>, mut blocks: &[Block], mut sums: &mut [Vector]) {
    let scale = tile.scale_and_offset(0).0;
    while !sums.is_empty() {
        let rows = match sums.len() {
            1 => add_q2_0_rows::<V, F, 1>(tile, scale, blocks, sums),
            2 => add_q2_0_rows::<V, F, 2>(tile, scale, blocks, sums),
            3 => add_q2_0_rows::<V, F, 3>(tile, scale, blocks, sums),
            _ => add_q2_0_rows::<V, F, 4>(tile, scale, blocks, sums),
        };
        (blocks, sums) = (&blocks[rows..], &mut sums[rows..]);
    }
}

/// The same for the first `N` rows, whose sums stay in registers. Gives `N`.
#[inline(always)]
fn add_q2_0_rows<V: Lanes, const F: u32, const N: usize>(
    tile: Tile<F>,
    scale: V,
    blocks: &[Block],
    sums: &mut [Vector],
) -> usize {
    let (coding, blocks, mut partials) = (Tile::<F>::CODING, unindexed(&blocks[..N]), [V::splat(0); N]);
    four!(t => {
        let word = tile.two_bit_codes::<V>(t);
        four!(j => {
            let codes = word.field(2 * j, 0, 2, 0);
            // The compiler leaves a loop over one row rolled, with its sums in memory.
            four!(row => if row < N {
                partials[row] = codes.dot_step(blocks[row].word(j, t), coding.largest, partials[row]);
            })
        })
    });
    for ((sums, block), partial) in sums.iter_mut().zip(blocks).zip(partials) {
        let raised = partial.finish_dot(coding.largest).int_to_float();
        let sum = V::float(block.sum(1, 0)).float_mul_add(V::float(-(coding.zero as f32)), raised);
        sums.0 = scale.float_mul(sum).float_mul_add(V::float(block.scales()[0]), V::from_floats(&sums.0)).to_floats();
    }
    N
}
