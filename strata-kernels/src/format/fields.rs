//! Reads the fields of quantised GGUF blocks. Decoding and packing both start here, so no other code but the fast
//! paths for Q2_0 and Q8_0 knows how a block is laid out.

use half::{bf16, f16};

use super::facts::Codes;
use crate::Format;
use crate::simd::loops::vectorised;

/// The fields of one block, or of two where a block has only 32 weights.
pub(crate) struct Fields {
    format: Format,
    /// Each block's f16 scale, and its f16 offset or scale of offsets.
    pub(crate) d: [u16; 2],
    pub(crate) m: [u16; 2],
    /// Each group's small multipliers of `d` and `m`, as stored, but with Q3_K's and IQ4_XS's bias removed.
    pub(crate) a: [u8; 16],
    pub(crate) b: [u8; 16],
    /// One a weight. In codebook formats, the low byte of each index.
    pub(crate) codes: [u8; 256],
    /// The rest of each index.
    pub(crate) high: [u8; 64],
    /// One bit a weight, set where it is negated or, in IQ1, shifted down.
    pub(crate) signs: [u8; 32],
}

/// Cuts bytes into pieces of `BITS`. Each `RUN` bytes hold their first `RUN` pieces in their lowest bits, and so on.
#[inline(always)]
fn pieces<const BITS: usize, const RUN: usize>(bytes: &[u8], out: &mut [u8], put: impl Fn(&mut u8, u8)) {
    let runs = bytes.as_chunks::<RUN>().0;
    for (place, out) in out.as_chunks_mut::<RUN>().0[..runs.len() * 8 / BITS].iter_mut().enumerate() {
        let (run, shift) = (runs[place * BITS / 8], place * BITS % 8);
        out.iter_mut().zip(run).for_each(|(out, byte)| put(out, (byte >> shift) & ((1 << BITS) - 1)));
    }
}

#[inline(always)]
fn low<const BITS: usize, const RUN: usize>(bytes: &[u8], out: &mut [u8]) {
    pieces::<BITS, RUN>(bytes, out, |out, piece| *out = piece);
}

/// Puts pieces above the `shift` bits that `out` already holds.
#[inline(always)]
fn above<const BITS: usize, const RUN: usize>(shift: u32, bytes: &[u8], out: &mut [u8]) {
    pieces::<BITS, RUN>(bytes, out, |out, piece| *out |= piece << shift);
}

fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

/// Completes seven sign bits with the one that makes their count even.
fn even_signs(bits: u32) -> u8 {
    let seven = bits as u8 & 127;
    seven | (seven.count_ones() as u8) << 7
}

impl Fields {
    pub(crate) fn new(format: Format) -> Fields {
        let format = format.unscaled();
        Fields { format, d: [0; 2], m: [0; 2], a: [0; 16], b: [0; 16], codes: [0; 256], high: [0; 64], signs: [0; 32] }
    }

    pub(crate) fn weights(&self) -> usize {
        self.format.block_weights().max(64)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.format.row_bytes(self.weights())
    }

    /// Reads one or two blocks. Those that are missing read as zero weights.
    #[inline(always)]
    pub(crate) fn read(&mut self, bytes: &[u8]) {
        let size = self.format.block_bytes();
        let block = |place: usize| bytes.get(place * size..(place + 1) * size).unwrap_or(&[0; 256][..size]);
        match self.format.facts().codes {
            Codes::Vectors(_) => self.read_indices(block(0)),
            _ if self.format.block_weights() == 32 => {
                self.read_short(0, block(0));
                self.read_short(1, block(1));
            }
            _ => self.read_long(block(0)),
        }
    }

    /// A block of 32 weights.
    #[inline(always)]
    fn read_short(&mut self, place: usize, block: &[u8]) {
        let codes = &mut self.codes[32 * place..][..32];
        (self.d[place], self.m[place], self.a[place]) = (u16_at(block, 0), u16_at(block, 2), block[0]);
        if self.format == Format::Q8_0 {
            return codes.iter_mut().zip(&block[2..]).for_each(|(code, byte)| *code = byte ^ 128);
        }
        let (header, nibbles) = block.split_at(block.len() - 16);
        low::<4, 16>(nibbles, codes);
        if matches!(self.format, Format::Q5_0 | Format::Q5_1) {
            above::<1, 1>(4, &header[header.len() - 4..], codes);
        }
    }

    /// A block of 64 or 256 weights with a code for each.
    #[inline(always)]
    fn read_long(&mut self, block: &[u8]) {
        let Fields { format, d: [d, _], m: [m, _], a, b, codes, .. } = self;
        match format {
            Format::Q2_0 => {
                *d = u16_at(block, 0);
                low::<2, 1>(&block[2..], codes);
            }
            Format::NVFP4 => {
                // A scale of 127 stands for zero, and the sign bit is unused.
                (0..4).for_each(|g| a[g] = if block[g] == 127 { 0 } else { block[g] & 127 });
                low::<4, 8>(&block[4..], codes);
            }
            Format::Q2_K => {
                (*d, *m) = (u16_at(block, 80), u16_at(block, 82));
                (0..16).for_each(|g| (a[g], b[g]) = (block[g] & 15, block[g] >> 4));
                low::<2, 32>(&block[16..80], codes);
            }
            Format::Q3_K => {
                *d = u16_at(block, 108);
                low::<4, 8>(&block[96..104], a);
                above::<2, 4>(4, &block[104..108], a);
                *a = a.map(|a| a.wrapping_sub(32));
                low::<2, 32>(&block[32..96], codes);
                above::<1, 32>(2, &block[..32], codes);
            }
            Format::Q4_K | Format::Q5_K => {
                (*d, *m) = (u16_at(block, 0), u16_at(block, 2));
                for g in 0..4 {
                    let [first, second, third] = [block[4 + g], block[8 + g], block[12 + g]];
                    (a[g], a[g + 4]) = (first & 63, third & 15 | first >> 6 << 4);
                    (b[g], b[g + 4]) = (second & 63, third >> 4 | second >> 6 << 4);
                }
                let (fifth_bits, nibbles) = block[16..].split_at(block.len() - 144);
                low::<4, 32>(nibbles, codes);
                above::<1, 32>(4, fifth_bits, codes);
            }
            Format::Q6_K => {
                *d = u16_at(block, 208);
                a.copy_from_slice(&block[192..208]);
                low::<4, 64>(&block[..128], codes);
                above::<2, 32>(4, &block[128..192], codes);
            }
            Format::IQ4_XS => {
                *d = u16_at(block, 0);
                low::<4, 1>(&block[4..8], a);
                above::<2, 1>(4, &block[2..4], a);
                *a = a.map(|a| a.wrapping_sub(32));
                low::<4, 16>(&block[8..], codes);
            }
            _ => unreachable!("{format} has no long blocks of codes"),
        }
    }

    /// A block of 256 weights in a codebook format.
    #[inline(always)]
    fn read_indices(&mut self, block: &[u8]) {
        let Fields { format, d: [d, _], a, codes, high, signs, .. } = self;
        *d = u16_at(block, 0);
        let mut read_signs_and_multiplier = |g: usize, bytes: &[u8]| {
            let word = u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
            (0..4).for_each(|u| signs[4 * g + u] = even_signs(word >> (7 * u)));
            a[g] = (word >> 28) as u8;
        };
        match format {
            Format::IQ2_XXS => {
                for (g, group) in block[2..].chunks(8).enumerate() {
                    codes[4 * g..][..4].copy_from_slice(&group[..4]);
                    read_signs_and_multiplier(g, &group[4..]);
                }
            }
            Format::IQ3_XXS => {
                codes[..64].copy_from_slice(&block[2..66]);
                block[66..].chunks(4).enumerate().for_each(|(g, word)| read_signs_and_multiplier(g, word));
            }
            Format::IQ2_XS => {
                for (v, &[first, second]) in block[2..66].as_chunks().0.iter().enumerate() {
                    (codes[v], high[v], signs[v]) = (first, second & 1, even_signs(u32::from(second >> 1)));
                }
                low::<4, 1>(&block[66..], a);
            }
            Format::IQ2_S => {
                codes[..32].copy_from_slice(&block[2..34]);
                signs.copy_from_slice(&block[34..66]);
                low::<2, 1>(&block[66..74], high);
                low::<4, 1>(&block[74..], a);
            }
            Format::IQ3_S => {
                codes[..64].copy_from_slice(&block[2..66]);
                low::<1, 1>(&block[66..74], high);
                signs.copy_from_slice(&block[74..106]);
                low::<4, 1>(&block[106..], a);
            }
            Format::IQ1_S => {
                codes[..32].copy_from_slice(&block[2..34]);
                for v in 0..32 {
                    let word = u16_at(block, 34 + v / 4 * 2);
                    (high[v], signs[v]) = ((word >> (v % 4 * 3)) as u8 & 7, (word >> 15) as u8 * 255);
                    a[v / 4] = (word >> 12) as u8 & 7;
                }
            }
            Format::IQ1_M => {
                let words = [48, 50, 52, 54].map(|at| u16_at(block, at));
                *d = (0..4).map(|place| words[place] >> 12 << (4 * place)).sum();
                (0..16).for_each(|g| a[g] = (words[g / 4] >> (g % 4 * 3)) as u8 & 7);
                codes[..32].copy_from_slice(&block[..32]);
                low::<4, 1>(&block[32..48], high);
                (0..32).for_each(|v| (high[v], signs[v]) = (high[v] & 7, (high[v] >> 3) * 255));
            }
            _ => unreachable!("{format} has no codebook"),
        }
    }

    /// Group `g`'s weights are `scale * level + offset`.
    fn scale_and_offset(&self, g: usize) -> (f32, f32) {
        use Format::*;
        let float = |bits: u16| f16::from_bits(bits).to_f32();
        let block = if self.format.block_weights() == 32 { g } else { 0 };
        let (d, m, a) = (float(self.d[block]), float(self.m[block]), self.a[g]);
        // Adding negative zero changes no bit.
        let none = -0.0;
        match self.format {
            Q4_1 | Q5_1 => (d, m),
            Q2_K | Q4_K | Q5_K => (d * f32::from(a), -(m * f32::from(self.b[g]))),
            Q3_K | Q6_K | IQ4_XS => (d * f32::from(a as i8), none),
            IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S => (d * f32::from(2 * a + 1) / 8.0, none),
            IQ3_XXS => (d * f32::from(2 * a + 1) / 4.0, none),
            IQ3_S => (d * f32::from(2 * a + 1), none),
            MXFP4 => (2f64.powi(i32::from(a) - 128) as f32, none),
            NVFP4 => (float(u16::from(a) << 7) * 128.0, none),
            _ => (d, none),
        }
    }

    /// Gives the first `weights.len()` weights.
    pub(crate) fn decode(&self, weights: &mut [f32]) {
        let facts = self.format.facts();
        let codes = weights.iter_mut().zip(self.codes);
        match facts.codes {
            Codes::Float => unreachable!("floats have no fields"),
            Codes::Linear { zero, .. } => codes.for_each(|(weight, code)| *weight = f32::from(code) - zero as f32),
            Codes::Levels(levels) => codes.for_each(|(weight, code)| *weight = levels[usize::from(code & 15)].into()),
            Codes::Vectors(book) => {
                for (v, vector) in weights.chunks_mut(book.length).enumerate() {
                    let entry = book.entries[usize::from(self.codes[v]) | usize::from(self.high[v]) << 8];
                    let signs = u32::from(self.signs[v * book.length / 8] >> (v * book.length % 8));
                    for (e, weight) in vector.iter_mut().enumerate() {
                        let nibble = entry >> (4 * e) & 15 | (signs >> e & 1) << book.sign_bit;
                        *weight = book.levels[nibble as usize].into();
                    }
                }
            }
        }
        for (g, group) in weights.chunks_mut(facts.group).enumerate() {
            let (scale, offset) = self.scale_and_offset(g);
            group.iter_mut().for_each(|weight| *weight = scale * *weight + offset);
        }
    }
}

impl Format {
    /// Decodes GGUF blocks to the values that ggml gives them.
    ///
    /// # Panics
    /// If `blocks` does not hold exactly `weights.len()` values.
    pub fn decode(self, blocks: &[u8], weights: &mut [f32]) {
        assert_eq!(blocks.len(), self.row_bytes(weights.len()), "{} weights of {self}", weights.len());
        fn convert<const N: usize>(bytes: &[u8], weights: &mut [f32], value: impl Fn([u8; N]) -> f32) {
            weights.iter_mut().zip(bytes.as_chunks().0).for_each(|(weight, &bytes)| *weight = value(bytes));
        }
        match self {
            Format::F32 => convert(blocks, weights, f32::from_le_bytes),
            Format::F16 => convert(blocks, weights, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Format::BF16 => convert(blocks, weights, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            // Gigabytes of it are recoded while a draft layer is loaded.
            Format::Q8_0 => vectorised(
                #[inline(always)]
                || {
                    for (weights, block) in weights.chunks_mut(32).zip(blocks.chunks(34)) {
                        let scale = f16::from_bits(u16_at(block, 0)).to_f32();
                        weights
                            .iter_mut()
                            .zip(&block[2..])
                            .for_each(|(weight, &code)| *weight = scale * f32::from(code as i8));
                    }
                },
            ),
            _ => {
                let mut fields = Fields::new(self);
                for (bytes, weights) in blocks.chunks(fields.bytes()).zip(weights.chunks_mut(fields.weights())) {
                    fields.read(bytes);
                    fields.decode(weights);
                }
            }
        }
    }
}
