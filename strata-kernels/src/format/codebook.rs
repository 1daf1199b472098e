//! The value tables of the IQ and FP4 formats, read from the files that the CUDA code includes.

use crate::simd::lanes::HalfTable;

macro_rules! numbers {
    ($file:literal, $count:expr) => {
        parse::<{ $count }>(include_bytes!(concat!("../../cuda/formats/codebooks/", $file)))
    };
}

macro_rules! book {
    ($file:literal, $count:literal, $length:literal, $levels:expr) => {{
        const ENTRIES: [u32; $count] = numbers!($file, $count);
        const PACKED: [u32; $count] = pack(&ENTRIES);
        let packed =
            HalfTable { entries: &PACKED, planes: [&const { plane(&PACKED, 0) }, &const { plane(&PACKED, 1) }] };
        Codebook {
            entries: &ENTRIES,
            packed,
            length: $length,
            sign_bit: if $length == 8 { 2 } else { 3 },
            levels: $levels,
        }
    }};
}

pub(crate) const IQ4_LEVELS: [i8; 16] = levels(0);
pub(crate) const FP4_LEVELS: [i8; 16] = levels(1);

/// A table of short vectors. Each nibble of an entry, with a weight's sign bit added, is a place in `levels`.
pub(crate) struct Codebook {
    pub(crate) entries: &'static [u32],
    /// The same as the products read them. The nibbles are those of weights 0, 2, 1 and 3, and where an entry has
    /// eight weights, the second four are in the upper two bits of those nibbles.
    pub(crate) packed: HalfTable,
    /// Weights in an entry.
    pub(crate) length: usize,
    /// Where in a nibble the sign goes. IQ1 has no signs, and puts there the bit that shifts a vector down.
    pub(crate) sign_bit: u32,
    pub(crate) levels: [i8; 16],
}

pub(crate) const IQ1: Codebook = book!("iq1.inc", 2048, 8, levels(2));
pub(crate) const IQ2_XXS: Codebook = book!("iq2_xxs.inc", 256, 8, levels(3));
pub(crate) const IQ2_XS: Codebook = book!("iq2_xs.inc", 512, 8, levels(3));
pub(crate) const IQ2_S: Codebook = book!("iq2_s.inc", 1024, 8, levels(3));
pub(crate) const IQ3_XXS: Codebook = book!("iq3_xxs.inc", 256, 4, levels(4));
pub(crate) const IQ3_S: Codebook = book!("iq3_s.inc", 512, 4, levels(5));

const fn pack<const COUNT: usize>(entries: &[u32; COUNT]) -> [u32; COUNT] {
    let (mut packed, mut place) = ([0; COUNT], 0);
    while place < COUNT {
        let joined = entries[place] & 0xffff | entries[place] >> 16 << 2;
        packed[place] = (joined & 0xf00f | joined >> 4 & 0x00f0 | joined << 4 & 0x0f00) * 0x1_0001;
        place += 1;
    }
    packed
}

const fn plane<const COUNT: usize>(entries: &[u32; COUNT], byte: usize) -> [u8; COUNT] {
    let (mut bytes, mut place) = ([0; COUNT], 0);
    while place < COUNT {
        bytes[place] = entries[place].to_le_bytes()[byte];
        place += 1;
    }
    bytes
}

const fn levels(line: usize) -> [i8; 16] {
    let (numbers, mut levels, mut place) = (numbers!("levels.inc", 6 * 16), [0; 16], 0);
    while place < 16 {
        levels[place] = numbers[16 * line + place] as i8;
        place += 1;
    }
    levels
}

/// Reads C integers that use no digit above 9, each followed by a comma.
const fn parse<const COUNT: usize>(text: &[u8]) -> [u32; COUNT] {
    let mut numbers = [0; COUNT];
    let (mut at, mut count, mut base, mut sign, mut in_comment) = (0, 0, 10, 1, false);
    while at < text.len() {
        match text[at] {
            b'\n' => in_comment = false,
            _ if in_comment => {}
            b'/' => in_comment = true,
            b'x' => base = 16,
            b'-' => sign = -1,
            digit @ b'0'..=b'9' => {
                numbers[count] = (numbers[count] as i32 * base + sign * (digit - b'0') as i32) as u32
            }
            b',' => (count, base, sign) = (count + 1, 10, 1),
            _ => {}
        }
        at += 1;
    }
    assert!(count == COUNT);
    numbers
}
