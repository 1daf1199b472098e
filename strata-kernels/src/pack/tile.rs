//! Decodes the tiles of a pack into lanes. `cuda/formats/tile.cuh` does the same on the GPU.
//!
//! `F` is a format's id. Everything that depends on it is constant, so each instance keeps only its own branch.

use super::layout::{Layout, ROWS, WIDTH};
use crate::Format;
use crate::format::Codes;
use crate::format::codebook::Codebook;
use crate::simd::lanes::{Indices, Lanes, ONES, Vector, four};

/// How a format's decoded tiles enter a product: each weight is `scale * (code - zero) + offset`.
#[derive(Clone, Copy)]
pub(crate) struct Coding {
    pub(crate) format: Format,
    pub(crate) layout: Layout,
    /// Scales in a tile.
    pub(crate) groups: usize,
    pub(crate) has_offset: bool,
    /// Whether groups have integer multipliers in place of scales and offsets, and [`Tile::block_factors`] apply.
    pub(crate) has_multipliers: bool,
    pub(crate) zero: u32,
    /// The largest code.
    pub(crate) largest: u32,
    codes: Codes,
    /// The code of each level.
    table: [u8; 16],
}

impl Coding {
    pub(crate) const fn of(id: u32) -> Coding {
        let format = Format::from_pack_id(id).unwrap();
        let facts = format.facts();
        let (mut groups, mut table) = (WIDTH / facts.group, [0; 16]);
        let (zero, largest) = match (format, facts.codes) {
            (Format::Q2_0, _) => (2, 3),
            // The multipliers go into the codes.
            (Format::Q3_K, _) => {
                groups = 1;
                (128, 255)
            }
            (_, Codes::Float) => (0, 0),
            (_, Codes::Linear { bits, zero }) => (zero, (1 << bits) - 1),
            (_, Codes::Levels(levels) | Codes::Vectors(Codebook { levels, .. })) => {
                let (mut magnitude, mut place) = (0, 0);
                while place < 16 {
                    magnitude = if levels[place].abs() > magnitude { levels[place].abs() } else { magnitude };
                    place += 1;
                }
                let zero = if magnitude < 64 { magnitude as u8 } else { 128 };
                while place > 0 {
                    place -= 1;
                    table[place] = zero.wrapping_add_signed(levels[place]);
                }
                (zero as u32, zero as u32 + magnitude as u32)
            }
        };
        let (layout, has_offset, codes) = (Layout::of(format), facts.has_offset, facts.codes);
        let has_multipliers =
            matches!(format, Format::Q2_K | Format::Q4_K | Format::Q5_K | Format::Q6_K | Format::IQ4_XS);
        Coding { format, layout, groups, has_offset, has_multipliers, zero, largest, codes, table }
    }
}

/// One tile of a quantised strip.
#[derive(Clone, Copy)]
pub(crate) struct Tile<'a, const F: u32> {
    pub(crate) bytes: &'a [u8],
    pub(crate) block_scale: &'a [u8],
    quarter: usize,
}

#[inline(always)]
fn unsigned<V: Lanes>(word: V, from: usize, bits: usize) -> V {
    word.shr(from).mask((1 << bits) - 1)
}

#[inline(always)]
fn signed<V: Lanes>(word: V, from: usize, bits: usize) -> V {
    word.shl(32 - from - bits).shr_signed(32 - bits)
}

/// Does so in each 16 bits, as [`Codebook::packed`] does.
#[inline(always)]
fn swap_middle_nibbles<V: Lanes>(word: V) -> V {
    let differences = word.xor(word.shr(4)).mask(0x00f0_00f0);
    word.xor(differences).xor(differences.shl(4))
}

/// The value that `put_planes` spread over planes of `size` bytes, or its low word.
#[inline(always)]
fn planes<V: Lanes>(bytes: &[u8], size: usize) -> V {
    match size {
        0 => V::splat(0),
        1 => V::from_bytes(&bytes.as_chunks().0[0]),
        2 => V::from_halves(&bytes.as_chunks().0[0]),
        3 => V::from_halves(&bytes.as_chunks().0[0]).or(V::from_bytes(&bytes.as_chunks().0[2]).shl(16)),
        _ => V::from_words(&bytes.as_chunks().0[0]),
    }
}

impl<'a, const F: u32> Tile<'a, F> {
    pub(crate) const CODING: Coding = Coding::of(F);
    pub(crate) const BYTES: usize = Self::CODING.layout.tile_bytes();

    #[inline(always)]
    pub(crate) fn new(strip: &'a [u8], tile: usize, tiles: usize) -> Self {
        let size = ROWS * Self::CODING.layout.block_scale_bytes;
        let block_scale = &strip[tiles * Self::BYTES + tile / Self::CODING.layout.block_tiles * size..][..size];
        Tile { bytes: &strip[tile * Self::BYTES..][..Self::BYTES], block_scale, quarter: tile % 4 }
    }

    #[inline(always)]
    fn word<V: Lanes>(self, plane: usize) -> V {
        V::from_words(&self.bytes.as_chunks().0[plane])
    }

    #[inline(always)]
    fn scale_bits<V: Lanes>(self) -> V {
        planes(&self.bytes[4 * ROWS * Self::CODING.layout.code_words..], Self::CODING.layout.scale_bytes)
    }

    /// Byte `b` of `codes[j][t]` is the code of input `16 j + 2 t + (b & 1) + 8 (b >> 1)`.
    #[inline(always)]
    pub(crate) fn codes<V: Lanes>(self) -> [[V; 4]; 4] {
        let table = &const { Self::CODING.table };
        if const { matches!(Self::CODING.codes, Codes::Linear { .. }) } {
            four!(j => four!(t => self.linear_code(j, t)))
        } else if const { matches!(Self::CODING.codes, Codes::Levels(_)) } {
            four!(j => four!(t => self.word::<V>(j / 2 * 4 + t).look_up_nibbles(j % 2 * 2, j % 2 * 2 + 1, table)))
        } else {
            let places = four!(half => self.places::<V>(half); 0 1);
            four!(j => four!(t => places[j / 2][j % 2][t / 2].shr(t % 2 * 4).look_up_bytes(table)))
        }
    }

    /// For a format of two bits: a word whose bits from `2 j` of each byte are `codes[j][t]`.
    #[inline(always)]
    pub(crate) fn two_bit_codes<V: Lanes>(self, t: usize) -> V {
        self.word::<V>(t).xor(V::splat(Self::CODING.zero * 0x5555_5555))
    }

    #[inline(always)]
    fn linear_code<V: Lanes>(self, j: usize, t: usize) -> V {
        let Codes::Linear { bits, .. } = Self::CODING.codes else { unreachable!() };
        // Flipping the top bit turns two's complement into a code from zero.
        let flip = Self::CODING.zero as u8;
        match bits {
            2 => self.word::<V>(t).field(2 * j, 0, 2, flip),
            3 => {
                let (low, high): (V, V) = (self.word(t), self.word(4 + t / 2));
                let code = match j {
                    0 => low.field(0, 0, 2, 0).or(high.field(t % 2 * 4, 2, 1, 0)),
                    3 => high.field(t % 2 * 4 + 1, 0, 3, 0),
                    _ => low.field(3 * j - 1, 0, 3, 0),
                };
                // Each byte ends between 0 and 252, so the borrows between them cancel.
                let multiplier = signed(self.scale_bits(), 6 * j, 6);
                code.add(V::splat((3 * ONES).wrapping_neg())).mul(multiplier).add(V::splat(128 * ONES))
            }
            8 => self.word::<V>(4 * j + t).xor(V::splat(u32::from(flip) * ONES)),
            _ => {
                let low = self.word::<V>(j % 2 * 4 + t).field(j / 2 * 4, 0, 4, flip);
                match bits {
                    5 => low.xor(self.word::<V>(8 + t / 2).field(j / 2 * 4 + t % 2 * 2 + j % 2, 4, 1, 0)),
                    6 => low.xor(self.word::<V>(8 + t).field(2 * j, 4, 2, 0)),
                    _ => low,
                }
            }
        }
    }

    /// The places among the levels of one half of the tile's weights. For each `j` of that half, word `t / 2` has
    /// those of `codes[j][t]` in nibble `t % 2` of its bytes.
    #[inline(always)]
    fn places<V: Lanes>(self, half: usize) -> [[V; 2]; 2] {
        use Format::*;
        let Codes::Vectors(book) = Self::CODING.codes else { unreachable!() };
        let (format, extra) = (Self::CODING.format, self.scale_bits::<V>());
        let signs: V = self.word(if matches!(format, IQ1_M | IQ1_S) { 2 } else { 16 / book.length + half });
        let entries = if book.length == 4 {
            four!(j => {
                let (word, order) = (2 * half + j, [0, 2, 1, 3]);
                let indices = Indices { low: self.word(word), high: extra, starts: four!(b => 4 * word + b), order };
                V::look_up_halves(indices, &book.packed)
            }; 0 1)
        } else {
            let (high, first, step) = match format {
                IQ2_XS => (signs, 28, 1),
                IQ2_S => (extra, 16 + 8 * half, 2),
                IQ1_S => (extra, 12 * half, 3),
                IQ1_M => (signs, 16 * half, 4),
                _ => (V::splat(0), 0, 0),
            };
            let indices =
                Indices { low: self.word(half), high, starts: four!(b => first + step * b), order: [0, 1, 2, 3] };
            let entries = V::look_up_halves(indices, &book.packed);
            four!(j => four!(word => entries[j].shr(2 * word).mask(0x3333_3333); 0 1); 0 1)
        };
        // Nibble `n` has the sign of weight `n` in each of the half's four runs of eight. IQ1 has one for a whole run.
        let signs = match format {
            IQ1_S => signed(extra, 30 + half, 1),
            IQ1_M => {
                let runs = four!(run => signed(signs, 16 * half + 4 * run + 3, 1).mask(0x1111_1111 << run));
                runs[0].or(runs[1]).or(runs[2].or(runs[3]))
            }
            IQ2_S | IQ3_S => swap_middle_nibbles(signs),
            _ => swap_middle_nibbles(signs.mask(0x0fff_ffff).xor(signs.shl(4))),
        };
        let signs = [signs.with_high_half(signs.shl(15)), signs.shr(16).with_high_half(signs.shr(1))];
        let bit = book.sign_bit as usize;
        four!(j => four!(word => entries[j][word].or(signs[word].moved(2 * j, bit).mask(0x1111_1111 << bit)); 0 1); 0 1)
    }

    #[inline(always)]
    fn block_bits<V: Lanes>(self) -> V {
        planes(self.block_scale, Self::CODING.layout.block_scale_bytes)
    }

    /// What the scales and the offsets of 256 weights have in common.
    #[inline(always)]
    pub(crate) fn block_factors<V: Lanes>(self) -> (V, V) {
        (self.block_bits::<V>().half_to_float(), self.block_bits::<V>().shr(16).half_to_float())
    }

    /// The scale of group `g`, and its offset if the format has them; or their multipliers.
    #[inline(always)]
    pub(crate) fn scale_and_offset<V: Lanes>(self, g: usize) -> (V, V) {
        use Format::*;
        let Coding { format, layout, .. } = Self::CODING;
        let (bits, block) = (self.scale_bits::<V>(), self.block_bits::<V>());
        let (d, _) = self.block_factors::<V>();
        let scale = match format {
            Q3_K => d,
            Q2_K => unsigned(bits, 4 * g, 4).int_to_float(),
            Q4_K | Q5_K | Q6_K | IQ4_XS => signed(bits, 8 * g, 8).int_to_float(),
            MXFP4 => {
                // 2^(e - 128) may be subnormal, but is the product of two normal numbers.
                let (e, bias) = (unsigned(bits, 8 * g, 8), V::splat(63));
                e.shr(1).add(bias).shl(23).float_mul(e.add(V::splat(1)).shr(1).add(bias).shl(23))
            }
            NVFP4 | NVFP4_SCALED => {
                let own = unsigned(bits, 8 * g, 8).shl(7).half_to_float().float_mul(V::float(128.0));
                if format == NVFP4 { own } else { own.float_mul(block) }
            }
            Q2_0 | Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 | IQ4_NL => bits.shr(16 * g).half_to_float(),
            _ => {
                let (a, unit) = match format {
                    IQ2_XXS => (self.word::<V>(2 + g).shr(28), 0.125),
                    IQ3_XXS => (self.word::<V>(4 + g).shr(28), 0.25),
                    IQ3_S => (unsigned(bits, 16 + 4 * g, 4), 1.0),
                    IQ1_S => (unsigned(bits, 24 + 3 * g, 3), 0.125),
                    IQ1_M => (unsigned(bits, 2 * g, 2).or(unsigned(block, 16 + 4 * self.quarter + g, 1).shl(2)), 0.125),
                    _ => (unsigned(bits, 4 * g, 4), 0.125),
                };
                d.float_mul(a.int_to_float().float_mul_add(V::float(2.0 * unit), V::float(unit)))
            }
        };
        let offset = match format {
            Q4_1 | Q5_1 => self.word::<V>(layout.code_words + 1).shr(16 * g).half_to_float(),
            Q2_K => unsigned(bits, 16 + 4 * g, 4).int_to_float(),
            Q4_K | Q5_K => unsigned(bits, 16 + 8 * g, 8).int_to_float(),
            _ => V::splat(0),
        };
        (scale, offset)
    }
}

/// The weights of a float tile, input by input. It prefetches those `lead` bytes on.
#[inline(always)]
pub(crate) fn float_tile<V: Lanes>(format: Format, tile: &[u8], lead: usize, weights: &mut [Vector; WIDTH]) {
    let inputs = if format == Format::F32 { 8 } else { 16 };
    for (piece, weights) in tile.as_chunks::<512>().0.iter().zip(weights.chunks_exact_mut(inputs)) {
        V::prefetch_beyond(piece, lead);
        match format {
            Format::F32 => float_piece::<V, { Format::F32 as u32 }>(piece, weights),
            Format::F16 => float_piece::<V, { Format::F16 as u32 }>(piece, weights),
            _ => float_piece::<V, { Format::BF16 as u32 }>(piece, weights),
        }
    }
}

#[inline(always)]
pub(crate) fn float_piece<V: Lanes, const F: u32>(piece: &[u8; 512], weights: &mut [Vector]) {
    four!(t => {
        let words = V::from_float_piece(piece, t);
        four!(second => {
            let (word, at) = (words[second], 8 * second + 2 * t);
            if F == Format::F32 as u32 {
                weights[2 * t + second].0 = word.to_floats();
            } else if F == Format::F16 as u32 {
                weights[at].0 = word.half_to_float().to_floats();
                weights[at + 1].0 = word.shr(16).half_to_float().to_floats();
            } else {
                weights[at].0 = word.shl(16).to_floats();
                weights[at + 1].0 = word.mask(0xffff_0000).to_floats();
            }
        }; 0 1)
    });
}
