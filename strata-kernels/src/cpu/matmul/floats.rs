//! Products in f32: of float strips with a panel of rows, and the register-tiled step that attention shares.

use std::ops::Range;

use super::input::FloatBlock;
use super::strip_group::{GROUP_STRIPS, StripGroup};
use crate::Format;
use crate::pack::tile::{float_piece, float_tile};
use crate::pack::{Layout, WIDTH};
use crate::simd::lanes::{Kernel, Lanes, Vector, unindexed};

/// Up to this many rows, weights go from their decoding straight into the sums, and not through memory.
const FEW_ROWS: usize = 4;

/// Adds to `sums`, strip after strip, the products of some `tiles`. `panel` holds, tile by tile, a block for each row.
pub(super) struct FloatProduct<'a> {
    pub(super) format: Format,
    pub(super) group: &'a StripGroup<'a>,
    pub(super) tiles: Range<usize>,
    pub(super) panel: &'a [FloatBlock],
    pub(super) sums: &'a mut [Vector],
}

impl Kernel for FloatProduct<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let tile_bytes = Layout::of(self.format).tile_bytes();
        let (rows, lead) = (self.sums.len() / self.group.strips().len(), self.group.lead(tile_bytes));
        match self.format {
            _ if rows > FEW_ROWS => {}
            Format::F32 => return self.run_few::<V, { Format::F32 as u32 }, 8>(rows, lead),
            Format::F16 => return self.run_few::<V, { Format::F16 as u32 }, 16>(rows, lead),
            _ => return self.run_few::<V, { Format::BF16 as u32 }, 16>(rows, lead),
        }
        let mut weights = [Vector::default(); WIDTH];
        for place in self.tiles {
            for (strip, sums) in self.group.strips().iter().zip(self.sums.chunks_mut(rows)) {
                float_tile::<V>(self.format, &strip[place * tile_bytes..][..tile_bytes], lead, &mut weights);
                add_products::<V, false>(&weights, &self.panel[place * rows..][..rows], sums);
            }
        }
    }
}

impl FloatProduct<'_> {
    /// Gives the bits of [`add_products`], piece by piece of `INPUTS` inputs. Each sum is a chain of dependent steps,
    /// so the strips take turns.
    #[inline(always)]
    fn run_few<V: Lanes, const F: u32, const INPUTS: usize>(self, rows: usize, lead: usize) {
        let mut totals = [[V::splat(0); FEW_ROWS]; GROUP_STRIPS];
        for tile in self.tiles {
            let blocks = &self.panel[tile * rows..][..rows];
            for place in 0..WIDTH / INPUTS {
                for (strip, totals) in self.group.strips().iter().zip(&mut totals) {
                    let piece = &strip.as_chunks().0[tile * (WIDTH / INPUTS) + place];
                    let mut weights = [Vector::default(); INPUTS];
                    V::prefetch_beyond(piece, lead);
                    float_piece::<V, F>(piece, &mut weights);
                    for (block, total) in blocks.iter().zip(totals) {
                        for (weight, &value) in weights.iter().zip(&block.0.as_chunks::<INPUTS>().0[place]) {
                            *total = V::from_floats(&weight.0).float_mul_add(V::float(value), *total);
                        }
                    }
                }
            }
            for (sums, totals) in self.sums.chunks_mut(rows).zip(&mut totals) {
                for (sum, total) in sums.iter_mut().zip(totals) {
                    sum.0 = total.float_mul_add(V::float(1.0), V::from_floats(&sum.0)).to_floats();
                    *total = V::splat(0);
                }
            }
        }
    }
}

/// `sums[n] += Σ vectors[k] * blocks[n][k]`, or `blocks[k][n]` if `TRANSPOSED`. The terms add in order from zero, so
/// the processor can work on several calls at once.
#[inline(always)]
pub(crate) fn add_products<V: Lanes, const TRANSPOSED: bool>(
    vectors: &[Vector],
    blocks: &[FloatBlock],
    sums: &mut [Vector],
) {
    let mut n = 0;
    while n < sums.len() {
        n += match (sums.len() - n).min(V::FLOAT_ROWS) {
            12 => add_some::<V, TRANSPOSED, 12>(vectors, blocks, sums, n),
            8.. => add_some::<V, TRANSPOSED, 8>(vectors, blocks, sums, n),
            6.. => add_some::<V, TRANSPOSED, 6>(vectors, blocks, sums, n),
            4.. => add_some::<V, TRANSPOSED, 4>(vectors, blocks, sums, n),
            2.. => add_some::<V, TRANSPOSED, 2>(vectors, blocks, sums, n),
            _ => add_some::<V, TRANSPOSED, 1>(vectors, blocks, sums, n),
        };
    }
}

/// The same for `N` sums, held in registers, from `first` on. Gives `N`.
#[inline(always)]
fn add_some<V: Lanes, const TRANSPOSED: bool, const N: usize>(
    vectors: &[Vector],
    blocks: &[FloatBlock],
    sums: &mut [Vector],
    first: usize,
) -> usize {
    // From one term's factor to the next, and from one sum's to the next.
    let (term_step, sum_step) = if TRANSPOSED { (WIDTH, 1) } else { (1, WIDTH) };
    let values: &[f32] = &bytemuck::cast_slice(blocks)[first * sum_step..];
    let mut totals = [V::splat(0); N];
    for (vector, factors) in vectors.iter().zip(values.windows((N - 1) * sum_step + 1).step_by(term_step)) {
        let factors = unindexed(factors);
        for (n, total) in totals.iter_mut().enumerate() {
            let factor = factors[n * sum_step];
            *total = V::from_floats(&vector.0).float_mul_add(V::float(factor), *total);
        }
    }
    for (sum, total) in sums[first..][..N].iter_mut().zip(totals) {
        sum.0 = total.float_mul_add(V::float(1.0), V::from_floats(&sum.0)).to_floats();
    }
    N
}
