//! Rearranges GGUF blocks into a pack.

use std::ops::Range;

use super::layout::{Layout, ROWS, WIDTH, packed_bytes, strip_bytes};
use crate::Format;
use crate::format::{Codes, Fields, with_id};
use crate::simd::lanes::piece_word;

/// The sign bit of an f16.
const NEGATIVE: u16 = 1 << 15;

/// Packs some outputs of a matrix into `packed`, given each one's GGUF bytes by `row`.
///
/// Strips are independent, so threads can share a matrix by ranges of outputs that start on multiples of 16.
///
/// # Panics
/// If `packed` is not [`packed_bytes`] long for these outputs, or a row not [`Format::row_bytes`].
pub fn pack<'a>(
    format: Format,
    inputs: usize,
    outputs: Range<usize>,
    row: impl Fn(usize) -> &'a [u8],
    packed: &mut [u8],
) {
    assert_eq!(packed.len(), packed_bytes(format, inputs, outputs.len()), "the size of a pack of {format}");
    let mut outputs = outputs.map(row);
    for strip in packed.chunks_mut(strip_bytes(format, inputs).max(1)) {
        let rows = std::array::from_fn(|_| outputs.next());
        pack_strip(format, inputs, rows, strip);
    }
}

/// Gives each output of a pack of a [scaled](Format::scaled) format the `factor` that its weights are multiplied by, in
/// place of one. The pack has this many `outputs`.
///
/// A factor is rounded to 18 significant bits, so that its product with a group's scale is exact on both devices.
///
/// # Panics
/// If the format has no factors, or `packed` is not [`packed_bytes`] long.
pub fn set_factors(format: Format, inputs: usize, outputs: usize, packed: &mut [u8], factor: impl Fn(usize) -> f32) {
    const DROPPED_BITS: u32 = f32::MANTISSA_DIGITS - 18;
    let size = strip_bytes(format, inputs);
    assert!(format != format.unscaled() && packed.len() == outputs.div_ceil(ROWS) * size, "no pack with factors");
    for (strip, first) in packed.chunks_mut(size).zip((0..).step_by(ROWS)) {
        for (bytes, output) in strip[size - ROWS * size_of::<f32>()..].as_chunks_mut().0.iter_mut().zip(first..outputs)
        {
            let rounded = factor(output).to_bits().saturating_add(1 << (DROPPED_BITS - 1)) >> DROPPED_BITS;
            *bytes = (rounded << DROPPED_BITS).to_le_bytes();
        }
    }
}

/// Missing rows, and the inputs that pad a tile, get the weights of GGUF blocks of zero bytes: zeros.
fn pack_strip(format: Format, inputs: usize, rows: [Option<&[u8]>; ROWS], strip: &mut [u8]) {
    let row_bytes = format.row_bytes(inputs);
    assert!(rows.iter().flatten().all(|row| row.len() == row_bytes), "{inputs} weights of {format} take {row_bytes}");
    let rows = rows.map(Option::unwrap_or_default);
    match format {
        Format::Q2_0 => pack_q2_0(rows, strip),
        _ if format.is_float() => pack_floats(format, rows, strip),
        _ => with_id!(format, F => pack_blocks::<F>(inputs.div_ceil(WIDTH), rows, strip)),
    }
}

/// The place, among the 32-bit words of a float tile, of word `word` of output `row`.
const fn float_word(format: Format, word: usize, row: usize) -> usize {
    let (t, second) = if matches!(format, Format::F32) { (word / 2 % 4, word % 2) } else { (word % 4, word / 4 % 2) };
    word / 8 * 128 + piece_word(t, second, row)
}

fn pack_floats(format: Format, rows: [&[u8]; ROWS], strip: &mut [u8]) {
    let places: [usize; 8] = std::array::from_fn(|word| float_word(format, word, 0));
    for (place, out) in strip.as_chunks_mut::<512>().0.iter_mut().enumerate() {
        for (r, row) in rows.iter().enumerate() {
            let rest = row.get(32 * place..).unwrap_or_default();
            let bytes: [u8; 32] = match rest.first_chunk() {
                Some(whole) => *whole,
                None => std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0)),
            };
            let out = &mut out.as_chunks_mut::<4>().0[float_word(format, 0, r)..];
            places.iter().zip(bytes.as_chunks().0).for_each(|(&place, word)| out[place] = *word);
        }
    }
}

/// Nine tenths of the main model are Q2_0, so its codes are moved 16 at a time, by exchanging bits of their addresses.
fn pack_q2_0(rows: [&[u8]; ROWS], strip: &mut [u8]) {
    /// Exchanges the bits of `low` that `mask` leaves out with those of `high` that it selects.
    fn exchange(low: &mut [u32; ROWS], high: &mut [u32; ROWS], shift: u32, mask: u32) {
        for (low, high) in low.iter_mut().zip(high) {
            let difference = (*low >> shift ^ *high) & mask;
            *low ^= difference << shift;
            *high ^= difference;
        }
    }
    for (tile, out) in strip.as_chunks_mut::<288>().0.iter_mut().enumerate() {
        let (mut words, mut scales) = ([[0u32; ROWS]; 4], [[0u8; 2]; ROWS]);
        for (r, row) in rows.iter().enumerate() {
            let block = row.as_chunks::<18>().0.get(tile).unwrap_or(&[0; 18]);
            scales[r] = (u16::from_le_bytes([block[0], block[1]]) ^ NEGATIVE).to_le_bytes();
            words.iter_mut().zip(block[2..].as_chunks().0).for_each(|(word, q)| word[r] = u32::from_le_bytes(*q));
        }
        // A code's address goes from (j1 j0 | b1 t1 t0 b0) to (t0 t1 | b1 b0 j1 j0), word first.
        let [first, second, third, fourth] = &mut words;
        exchange(first, third, 4, 0x0f0f_0f0f);
        exchange(second, fourth, 4, 0x0f0f_0f0f);
        for (shift, mask) in [(2, 0x3333_3333), (8, 0x00ff_00ff)] {
            exchange(first, second, shift, mask);
            exchange(third, fourth, shift, mask);
        }
        for (plane, words) in out.as_chunks_mut::<64>().0.iter_mut().zip([first, third, second, fourth]) {
            // Stores 1 - q, which two bits hold in two's complement. So the scale is negated too.
            plane.copy_from_slice(words.map(|word| (word ^ 0x5555_5555).to_le_bytes()).as_flattened());
        }
        out[256..].copy_from_slice(scales.as_flattened());
    }
}

/// Compiled for each format, since its shifts and sizes are most of the work unless they are constants.
fn pack_blocks<const F: u32>(tiles: usize, rows: [&[u8]; ROWS], strip: &mut [u8]) {
    let format = const { Format::from_pack_id(F).unwrap() };
    let layout = Layout::of(format);
    let mut fields = Fields::new(format);
    let (block_bytes, block_tiles) = (fields.bytes(), fields.weights() / WIDTH);
    let (tiles, block_scales) = strip.split_at_mut(tiles * layout.tile_bytes());
    for (place, tiles) in tiles.chunks_mut(block_tiles * layout.tile_bytes()).enumerate() {
        for (r, row) in rows.iter().enumerate() {
            fields.read(row.get(place * block_bytes..).unwrap_or_default());
            for (quarter, tile) in tiles.chunks_mut(layout.tile_bytes()).enumerate() {
                let (codes, scales) = tile.split_at_mut(layout.code_words * 4 * ROWS);
                for (plane, word) in codes.as_chunks_mut::<64>().0.iter_mut().zip(code_words(format, &fields, quarter))
                {
                    plane.as_chunks_mut().0[r] = word.to_le_bytes();
                }
                put_planes(scales, r, scale_bits(format, &fields, quarter));
            }
            let (size, block) = (ROWS * layout.block_scale_bytes, place * block_tiles / layout.block_tiles);
            put_planes(&mut block_scales[block * size..][..size], r, block_scale_bits(format, &fields));
        }
    }
}

/// Spreads the bytes of `value`, lowest first, over output `row` of planes of 4, 2 and 1 bytes that fill `planes`.
#[inline(always)]
fn put_planes(mut planes: &mut [u8], row: usize, mut value: u64) {
    for size in [4, 4, 2, 1] {
        if planes.len() >= size * ROWS {
            planes[size * row..][..size].copy_from_slice(&value.to_le_bytes()[..size]);
            (planes, value) = (&mut planes[size * ROWS..], value >> (8 * size));
        }
    }
}

/// The low `bits` of each value, one after another.
fn join(values: &[u8], bits: usize) -> u64 {
    values.iter().rev().fold(0, |joined, &value| joined << bits | u64::from(value) & ((1 << bits) - 1))
}

/// One output's code words for tile `quarter` of its block.
#[inline(always)]
fn code_words(format: Format, fields: &Fields, quarter: usize) -> [u32; 16] {
    const ONES: u32 = 0x0101_0101;
    // Byte `b` of `quads[j][t]` is the code of input `16 j + 2 t + (b & 1) + 8 (b >> 1)`.
    let pairs = &fields.codes.as_chunks::<2>().0[32 * quarter..][..32];
    let pair = |place: usize| u32::from(u16::from_le_bytes(pairs[place]));
    let mut quads = [[0; 4]; 4];
    for (j, quads) in quads.iter_mut().enumerate() {
        quads.iter_mut().enumerate().for_each(|(t, quad)| *quad = pair(8 * j + t) | pair(8 * j + 4 + t) << 16);
    }
    let mut words = [0; 16];
    match format.facts().codes {
        Codes::Float => unreachable!("floats have no codes"),
        Codes::Linear { bits, zero } => {
            // Centred codes become two's complement. Q3_K's are negated, so that times their multiplier they fit a byte.
            let flip = ONES * if format == Format::Q3_K { 7 } else { zero };
            quads.as_flattened_mut().iter_mut().for_each(|quad| *quad ^= flip);
            let field = |j: usize, t: usize, from: u32, bits: u32| quads[j][t] >> from & (ONES * ((1 << bits) - 1));
            let two_bits = |t, from| (0..4).map(|j| field(j, t, from, 2) << (2 * j)).sum();
            let fifth_bits = |t| [0, 1, 4, 5].iter().zip(0..).map(|(to, j)| field(j, t, 4, 1) << to).sum::<u32>();
            match bits {
                2 => (0..4).for_each(|t| words[t] = two_bits(t, 0)),
                // Keeping three of a byte's four codes whole saves the GPU instructions.
                3 => (0..4).for_each(|t| {
                    words[t] = field(0, t, 0, 2) | field(1, t, 0, 3) << 2 | field(2, t, 0, 3) << 5;
                    words[4 + t / 2] |= (field(0, t, 2, 1) | field(3, t, 0, 3) << 1) << (t % 2 * 4);
                }),
                8 => words.copy_from_slice(quads.as_flattened()),
                _ => (0..8).for_each(|w| words[w] = field(w / 4, w % 4, 0, 4) | field(w / 4 + 2, w % 4, 0, 4) << 4),
            }
            match bits {
                5 => (0..2).for_each(|h| words[8 + h] = fifth_bits(2 * h) | fifth_bits(2 * h + 1) << 2),
                6 => (0..4).for_each(|t| words[8 + t] = two_bits(t, 4)),
                _ => {}
            }
        }
        Codes::Levels(_) => {
            let nibbles = |quad: u32| (quad | quad >> 4) & 0xff | (quad >> 8 | quad >> 12) & 0xff00;
            for t in 0..4 {
                words[t] = nibbles(quads[0][t]) | nibbles(quads[1][t]) << 16;
                words[4 + t] = nibbles(quads[2][t]) | nibbles(quads[3][t]) << 16;
            }
        }
        Codes::Vectors(book) => {
            let count = WIDTH / book.length;
            let (indices, rest) = words.split_at_mut(count / 4);
            let low_bytes = fields.codes[count * quarter..].as_chunks().0;
            indices.iter_mut().zip(low_bytes).for_each(|(word, bytes)| *word = u32::from_le_bytes(*bytes));
            rest[..2].copy_from_slice(&sign_words(format, fields, quarter));
        }
    }
    words
}

/// For each 32 weights, a word whose bit `4 e + v` is the sign of weight `8 v + e`. Where signs come in even
/// numbers, the bit says instead whether they are odd up to there. That frees the top nibble for something else.
#[inline(always)]
fn sign_words(format: Format, fields: &Fields, quarter: usize) -> [u32; 2] {
    fn to_nibbles(byte: u8) -> u32 {
        let steps = [(12, 0x000f_000f), (6, 0x0303_0303), (3, 0x1111_1111)];
        steps.into_iter().fold(u32::from(byte), |bits, (shift, mask)| (bits | bits << shift) & mask)
    }
    if format == Format::IQ1_M {
        // One word, with a nibble a vector: the top of its index, then its shift.
        let nibbles: [u8; 8] =
            std::array::from_fn(|v| fields.high[8 * quarter + v] | fields.signs[8 * quarter + v] & 8);
        return [join(&nibbles, 4) as u32, 0];
    }
    let mut words = [0; 2];
    for (word, g) in words.iter_mut().zip(2 * quarter..) {
        let signs = (0..4).map(|v| to_nibbles(fields.signs[4 * g + v]) << v).sum::<u32>();
        let parities = [4, 8, 16].into_iter().fold(signs, |bits, distance| bits ^ bits << distance) & 0x0fff_ffff;
        *word = match format {
            Format::IQ2_XXS | Format::IQ3_XXS => parities | u32::from(fields.a[g]) << 28,
            Format::IQ2_XS => parities | (join(&fields.high[4 * g..][..4], 1) as u32) << 28,
            _ => signs,
        };
    }
    words
}

/// One output's scale bytes for tile `quarter` of its block.
#[inline(always)]
fn scale_bits(format: Format, fields: &Fields, quarter: usize) -> u64 {
    use Format::*;
    let groups = WIDTH / format.facts().group;
    let (a, b) = (&fields.a[groups * quarter..][..groups], &fields.b[groups * quarter..][..groups]);
    match format {
        Q2_K => join(a, 4) | join(b, 4) << 16,
        Q3_K => join(a, 6),
        Q4_K | Q5_K => join(a, 8) | join(b, 8) << 16,
        Q6_K | IQ4_XS | MXFP4 | NVFP4 | NVFP4_SCALED => join(a, 8),
        IQ2_XS | IQ2_S => join(a, 4) | join(&fields.high[8 * quarter..][..8], 2) << 16,
        IQ3_S => join(&fields.high[16 * quarter..][..16], 1) | join(a, 4) << 16,
        IQ1_S => {
            let shifts = [fields.signs[8 * quarter], fields.signs[8 * quarter + 4]];
            join(&fields.high[8 * quarter..][..8], 3) | join(a, 3) << 24 | join(&shifts, 1) << 30
        }
        IQ1_M => join(a, 2),
        _ => [fields.d, fields.m].as_flattened().iter().rev().fold(0, |joined, &half| joined << 16 | u64::from(half)),
    }
}

/// One output's block scale: `d`, negated if the codes are; then `-m`, or in IQ1_M the top bit of each multiplier.
/// A scaled format has a factor of one there.
#[inline(always)]
fn block_scale_bits(format: Format, fields: &Fields) -> u64 {
    if format == Format::NVFP4_SCALED {
        return 1f32.to_bits().into();
    }
    let d = if format == Format::Q3_K { fields.d[0] ^ NEGATIVE } else { fields.d[0] };
    let second =
        if format == Format::IQ1_M { join(&fields.a.map(|a| a >> 2), 1) } else { (fields.m[0] ^ NEGATIVE).into() };
    u64::from(d) | second << 16
}
