//! The value tables of the IQ and FP4 formats. The vector tables are read from the files that the CUDA code includes.

pub(crate) const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// The E2M1 numbers, doubled.
pub(crate) const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// A table of short vectors. Each nibble of an entry, with a weight's sign bit added, is a place in `levels`.
pub(crate) struct Codebook {
    pub(crate) entries: &'static [u32],
    /// Weights in an entry.
    pub(crate) length: usize,
    /// Where in a nibble the sign goes. IQ1 has no signs, and puts there the bit that shifts a vector down.
    pub(crate) sign_bit: u32,
    pub(crate) levels: [i8; 16],
}

macro_rules! codebook {
    ($name:ident, $file:literal, $entries:literal x $length:literal, $sign_bit:literal, $levels:expr) => {
        pub(crate) const $name: Codebook = Codebook {
            entries: &parse::<$entries>(include_bytes!(concat!("../../cuda/codebooks/", $file))),
            length: $length,
            sign_bit: $sign_bit,
            levels: $levels,
        };
    };
}

/// Eight times -1, 0 and 1, shifted up or down by an eighth.
const IQ1_LEVELS: [i8; 16] = [-7, 1, 9, 0, -9, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const IQ2_LEVELS: [i8; 16] = [8, 25, 43, 0, -8, -25, -43, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const IQ3_XXS_LEVELS: [i8; 16] = [4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62];
const IQ3_S_LEVELS: [i8; 16] = [1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15];

codebook!(IQ1, "iq1.inc", 2048 x 8, 2, IQ1_LEVELS);
codebook!(IQ2_XXS, "iq2_xxs.inc", 256 x 8, 2, IQ2_LEVELS);
codebook!(IQ2_XS, "iq2_xs.inc", 512 x 8, 2, IQ2_LEVELS);
codebook!(IQ2_S, "iq2_s.inc", 1024 x 8, 2, IQ2_LEVELS);
codebook!(IQ3_XXS, "iq3_xxs.inc", 256 x 4, 3, IQ3_XXS_LEVELS);
codebook!(IQ3_S, "iq3_s.inc", 512 x 4, 3, IQ3_S_LEVELS);

/// Reads one line of comment, then hexadecimal numbers without letters, each followed by a comma.
const fn parse<const ENTRIES: usize>(text: &[u8]) -> [u32; ENTRIES] {
    let mut entries = [0; ENTRIES];
    let (mut at, mut count) = (0, 0);
    while text[at] != b'\n' {
        at += 1;
    }
    while at < text.len() {
        match text[at] {
            digit @ b'0'..=b'9' => entries[count] = entries[count] << 4 | (digit - b'0') as u32,
            b',' => count += 1,
            _ => {}
        }
        at += 1;
    }
    assert!(count == ENTRIES);
    entries
}
