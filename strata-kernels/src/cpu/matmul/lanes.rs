//! Sixteen 32-bit lanes, one for each output of a strip, and the choice of instructions for them.
//!
//! The kernels are written once against [`Lanes`]. They are inlined whole into a function that enables one
//! instruction set, which a closure would escape: so they use none.

use std::array::from_fn;
use std::fmt;

use half::f16;

/// Repeats a block for the constants 0 to 3, where the compiler might keep a loop.
macro_rules! four {
    ($index:ident => $body:expr) => {
        four!($index => $body; 0 1 2 3)
    };
    ($index:ident => $body:expr; $($value:literal)*) => {
        [$({
            let $index: usize = $value;
            $body
        }),*]
    };
}
pub(super) use four;

/// One in each byte of a lane.
pub(super) const ONES: u32 = 0x0101_0101;

/// A lane holds an integer, four bytes or a float, as each operation says.
pub(crate) trait Lanes: Copy {
    /// How many rows' float sums fit in registers.
    const FLOAT_ROWS: usize;
    /// Whether [`Lanes::dot`] takes 128 from codes whose `largest` is over 127.
    const CENTRES_BYTES: bool = false;

    fn splat(value: u32) -> Self;
    fn from_words(bytes: &[u8; 64]) -> Self;
    fn from_halves(bytes: &[u8; 32]) -> Self;
    fn from_bytes(bytes: &[u8; 16]) -> Self;
    /// The two words that each output has at place `t` of a float tile's piece.
    fn from_float_piece(piece: &[u8; 512], t: usize) -> [Self; 2];
    fn to_floats(self) -> [f32; 16];
    /// Rounds to the nearest.
    fn to_halves(self) -> [f16; 16];

    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn shl(self, bits: usize) -> Self;
    fn shr(self, bits: usize) -> Self;
    fn shr_signed(self, bits: usize) -> Self;
    /// Moves the `bits` at `from` in each byte to `to`, clears the rest, and inverts the bits of `flip`.
    #[inline(always)]
    fn field(self, from: usize, to: usize, bits: usize, flip: u8) -> Self {
        shifted_field(self, from, to, bits, flip)
    }
    /// The four entries that the nibbles of bytes `low` and `high` choose.
    fn look_up_nibbles(self, low: usize, high: usize, table: &[u8; 16]) -> Self;
    /// The entries at these indices, modulo the table's length, which is a power of two.
    fn gather(self, table: &[u32]) -> Self;

    fn int_to_float(self) -> Self;
    /// Converts the low 16 bits.
    fn half_to_float(self) -> Self;
    fn float_mul(self, other: Self) -> Self;
    fn float_mul_add(self, factor: Self, addend: Self) -> Self;

    /// Sums the unsigned bytes of `codes`, none above `largest`, times the signed bytes of `inputs`.
    fn dot(codes: &[Self; 4], inputs: [u32; 4], largest: u32, sum: Self) -> Self;
    /// Turns what calls of [`Lanes::dot`] have added up into an integer.
    #[inline(always)]
    fn finish_dot(self, _largest: u32) -> Self {
        self
    }
    /// How many calls of [`Lanes::dot`] may add to one sum.
    #[inline(always)]
    fn dot_chain(_largest: u32) -> usize {
        2
    }
    /// Hints that this address, which need not be valid, will soon be read.
    #[inline(always)]
    fn prefetch(_address: *const u8) {}

    /// Prefetches the weights `lead` bytes after these. The processor's own prefetcher stops at each page's end.
    #[inline(always)]
    fn prefetch_beyond(bytes: &[u8], lead: usize) {
        for line in 0..bytes.len().div_ceil(64) {
            Self::prefetch(bytes.as_ptr().wrapping_add(lead + 64 * line));
        }
    }

    #[inline(always)]
    fn float(value: f32) -> Self {
        Self::splat(value.to_bits())
    }

    #[inline(always)]
    fn from_floats(values: &[f32; 16]) -> Self {
        Self::from_words(bytemuck::cast_ref(values))
    }

    #[inline(always)]
    fn mask(self, bits: u32) -> Self {
        self.and(Self::splat(bits))
    }
}

/// [`Lanes::field`] by a shift and a mask.
#[inline(always)]
pub(super) fn shifted_field<V: Lanes>(word: V, from: usize, to: usize, bits: usize, flip: u8) -> V {
    let moved = if from < to { word.shl(to - from) } else { word.shr(from - to) };
    moved.mask((ONES * ((1 << bits) - 1)) << to).xor(V::splat(ONES * u32::from(flip)))
}

/// Where the nibbles of [`Lanes::look_up_nibbles`] start.
#[inline(always)]
pub(super) fn nibble_shifts(low: usize, high: usize) -> [u8; 4] {
    [8 * low as u8, 8 * low as u8 + 4, 8 * high as u8, 8 * high as u8 + 4]
}

/// The same values, at an address that the compiler must hold in one register. Intel's cores multiply more slowly by
/// an operand whose address has an index.
#[inline(always)]
pub(crate) fn unindexed<T>(values: &[T]) -> &[T] {
    let mut address = values.as_ptr().addr();
    // SAFETY: the instruction is a comment, so the address and the length are still those of `values`.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags));
        std::slice::from_raw_parts(values.as_ptr().with_addr(address), values.len())
    }
}

/// Work that is generic over the instruction set.
pub(crate) trait Kernel {
    fn run<V: Lanes>(self);
}

/// One of the instruction sets that this processor has. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionSet(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Portable,
    #[cfg(target_arch = "x86_64")]
    X86(super::x86::Extension),
}

impl InstructionSet {
    /// Plain Rust, which runs anywhere.
    pub const PORTABLE: Self = Self(Kind::Portable);

    /// Those that this processor has, from the slowest to the fastest.
    pub fn available() -> impl Iterator<Item = Self> {
        let sets = std::iter::once(Kind::Portable);
        #[cfg(target_arch = "x86_64")]
        let sets = sets.chain(super::x86::Extension::detect().map(Kind::X86));
        sets.map(Self)
    }

    /// The fastest that this processor has.
    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self::PORTABLE)
    }

    pub(crate) fn run(self, kernel: impl Kernel) {
        match self.0 {
            Kind::Portable => kernel.run::<Portable>(),
            // SAFETY: only `available` makes this variant, from what it detected.
            #[cfg(target_arch = "x86_64")]
            Kind::X86(extension) => unsafe { extension.run(kernel) },
        }
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(match self.0 {
            Kind::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Kind::X86(extension) => extension.name(),
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Portable([u32; 16]);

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
        let word = |word, row| piece.as_chunks().0[crate::pack::float_word(crate::Format::F32, word, row)];
        [2 * t, 2 * t + 1].map(|place| Self(from_fn(|row| u32::from_le_bytes(word(place, row)))))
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
