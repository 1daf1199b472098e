//! [`Lanes`] in plain Rust.

use std::array::from_fn;

use half::f16;

use super::lanes::{Lanes, nibble_shifts, piece_word};

#[derive(Clone, Copy)]
pub(crate) struct Portable([u32; 16]);

/// Defines operations lane by lane. Inlining sixteen lanes of every format's decoder would take minutes to compile.
macro_rules! each_lane {
    ($lane:ident: $(fn $name:ident($($argument:tt)*) = $value:expr;)*) => {$(
        #[inline(never)]
        fn $name($($argument)*) -> Self {
            Self(from_fn(|$lane| $value))
        }
    )*};
}

impl Portable {
    fn get(&self, lane: usize) -> f32 {
        f32::from_bits(self.0[lane])
    }
}

impl Lanes for Portable {
    const FLOAT_ROWS: usize = 4;

    each_lane! { i:
        fn from_words(bytes: &[u8; 64]) = u32::from_le_bytes(bytes.as_chunks().0[i]);
        fn from_halves(bytes: &[u8; 32]) = u16::from_le_bytes(bytes.as_chunks().0[i]).into();
        fn from_bytes(bytes: &[u8; 16]) = bytes[i].into();
        fn and(self, other: Self) = self.0[i] & other.0[i];
        fn or(self, other: Self) = self.0[i] | other.0[i];
        fn xor(self, other: Self) = self.0[i] ^ other.0[i];
        fn add(self, other: Self) = self.0[i].wrapping_add(other.0[i]);
        fn mul(self, other: Self) = self.0[i].wrapping_mul(other.0[i]);
        fn shl(self, bits: usize) = self.0[i] << bits;
        fn shr(self, bits: usize) = self.0[i] >> bits;
        fn shr_signed(self, bits: usize) = (self.0[i] as i32 >> bits) as u32;
        fn look_up_nibbles(self, low: usize, high: usize, table: &[u8; 16]) =
            u32::from_le_bytes(nibble_shifts(low, high).map(|shift| table[self.0[i] as usize >> shift & 15]));
        fn look_up_bytes(self, table: &[u8; 16]) =
            u32::from_le_bytes(self.0[i].to_le_bytes().map(|byte| table[usize::from(byte & 15)]));
        fn gather(self, table: &[u32]) = table[self.0[i] as usize & (table.len() - 1)];
        fn int_to_float(self) = (self.0[i] as i32 as f32).to_bits();
        fn half_to_float(self) = f16::from_bits(self.0[i] as u16).to_f32().to_bits();
        fn float_mul(self, other: Self) = (self.get(i) * other.get(i)).to_bits();
        fn float_mul_add(self, factor: Self, addend: Self) = self.get(i).mul_add(factor.get(i), addend.get(i)).to_bits();
    }

    fn splat(value: u32) -> Self {
        Self([value; 16])
    }

    #[inline(never)]
    fn from_float_piece(piece: &[u8; 512], t: usize) -> [Self; 2] {
        [0, 1].map(|second| Self(from_fn(|lane| u32::from_le_bytes(piece.as_chunks().0[piece_word(t, second, lane)]))))
    }

    fn to_floats(self) -> [f32; 16] {
        bytemuck::cast(self.0)
    }

    fn to_halves(self) -> [f16; 16] {
        self.to_floats().map(f16::from_f32)
    }

    #[inline(never)]
    fn dot(codes: &[Self; 4], inputs: [u32; 4], _: u32, mut sum: Self) -> Self {
        for (codes, inputs) in codes.iter().zip(inputs) {
            for (b, input) in inputs.to_le_bytes().into_iter().enumerate() {
                for (sum, codes) in sum.0.iter_mut().zip(codes.0) {
                    *sum = sum.wrapping_add_signed((codes >> (8 * b) & 255) as i32 * i32::from(input as i8));
                }
            }
        }
        sum
    }
}
