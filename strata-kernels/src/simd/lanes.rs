//! Sixteen 32-bit lanes, one for each output of a strip.
//!
//! The kernels are written once against [`Lanes`]. They are inlined whole into a function that enables one
//! instruction set, which a closure would escape: so they use none.

use bytemuck::{Pod, Zeroable};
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
pub(crate) use four;

/// One in each byte of a lane.
pub(crate) const ONES: u32 = 0x0101_0101;

/// One value for each lane.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Vector(pub(crate) [f32; 16]);

/// Entries of 16 bits. Their count is a power of two, and at least 256.
pub(crate) struct HalfTable {
    /// Each stands in both halves of its word.
    pub(crate) entries: &'static [u32],
    /// Their low bytes, and their high bytes.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub(crate) planes: [&'static [u8]; 2],
}

/// Four indices in each lane. Index `b` is byte `b` of `low`, below as many bits of `high` as its table needs.
#[derive(Clone, Copy)]
pub(crate) struct Indices<V> {
    pub(crate) low: V,
    pub(crate) high: V,
    /// Where the bits of each index start in `high`.
    pub(crate) starts: [usize; 4],
    /// The order in which their entries are wanted.
    pub(crate) order: [usize; 4],
}

/// A lane holds an integer, four bytes or a float, as each operation says.
pub(crate) trait Lanes: Copy {
    /// How many rows' float sums fit in registers.
    const FLOAT_ROWS: usize;
    /// Whether [`Lanes::dot`] takes 128 from codes whose `largest` is over 127.
    const CENTRES_BYTES: bool = false;
    /// Whether two-bit codes are better decoded again for each few rows than once, into memory.
    const DECODES_AGAIN: bool = false;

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
    /// The entry that the low nibble of each byte chooses.
    fn look_up_bytes(self, table: &[u8; 16]) -> Self;
    /// The entries at these indices, modulo the table's length, which is a power of two.
    fn gather(self, table: &[u32]) -> Self;
    /// The entries at each lane's four indices, two to a word.
    #[inline(always)]
    fn look_up_halves(indices: Indices<Self>, table: &HalfTable) -> [Self; 2] {
        gathered_halves(indices, table)
    }
    /// The low 16 bits of each lane, and the high 16 of `other`'s.
    #[inline(always)]
    fn with_high_half(self, other: Self) -> Self {
        self.mask(0xffff).or(other.mask(0xffff_0000))
    }

    fn int_to_float(self) -> Self;
    /// Converts the low 16 bits.
    fn half_to_float(self) -> Self;
    fn float_mul(self, other: Self) -> Self;
    fn float_mul_add(self, factor: Self, addend: Self) -> Self;

    /// Sums the unsigned bytes of `codes`, none above `largest`, times the signed bytes of `inputs`.
    fn dot(codes: &[Self; 4], inputs: [u32; 4], largest: u32, sum: Self) -> Self;
    /// One of the four steps of [`Lanes::dot`], which the compiler keeps in its place.
    #[inline(always)]
    fn dot_step(self, inputs: u32, largest: u32, sum: Self) -> Self {
        Self::dot(&[self; 4], [inputs, 0, 0, 0], largest, sum)
    }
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

    /// Shifts bit `from` to `to`.
    #[inline(always)]
    fn moved(self, from: usize, to: usize) -> Self {
        if from < to { self.shl(to - from) } else { self.shr(from - to) }
    }

    #[inline(always)]
    fn mask(self, bits: u32) -> Self {
        self.and(Self::splat(bits))
    }
}

/// [`Lanes::field`] by a shift and a mask.
#[inline(always)]
pub(super) fn shifted_field<V: Lanes>(word: V, from: usize, to: usize, bits: usize, flip: u8) -> V {
    word.moved(from, to).mask((ONES * ((1 << bits) - 1)) << to).xor(V::splat(ONES * u32::from(flip)))
}

/// [`Lanes::look_up_halves`] by gathers.
#[inline(always)]
pub(super) fn gathered_halves<V: Lanes>(Indices { low, high, starts, order }: Indices<V>, table: &HalfTable) -> [V; 2] {
    let [a, b, c, d] = four!(place => {
        let index = low.shr(8 * order[place]).mask(255).or(high.moved(starts[order[place]], 8).mask(!255));
        index.gather(table.entries)
    });
    [a.with_high_half(b), c.with_high_half(d)]
}

/// Where the nibbles of [`Lanes::look_up_nibbles`] start.
#[inline(always)]
pub(super) fn nibble_shifts(low: usize, high: usize) -> [usize; 4] {
    [8 * low, 8 * low + 4, 8 * high, 8 * high + 4]
}

/// Where a float tile's piece has the first or `second` of a lane's words at place `t`, counted in words. The piece is
/// one 16-byte load for each GPU lane, ordered so that eight neighbouring lanes read 128 neighbouring bytes.
pub(crate) const fn piece_word(t: usize, second: usize, lane: usize) -> usize {
    lane / 4 * 32 + t * 8 + lane / 2 % 2 * 4 + second * 2 + lane % 2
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
