//! [`Lanes`] in AVX2, AVX-VNNI and AVX-512 VNNI. The last two come with GFNI, which decodes a code in one step.
//!
//! The vector types are private, and named only by the functions that enable their instructions. That is what makes
//! their methods safe.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned as load};
use half::f16;

use super::lanes::{HalfTable, Indices, Kernel, Lanes, ONES, four, gathered_halves, nibble_shifts, shifted_field};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Extension {
    Avx2,
    AvxVnni,
    Avx512Vnni,
}

impl Extension {
    pub(super) fn detect() -> impl Iterator<Item = Extension> {
        use std::arch::is_x86_feature_detected as has;
        let avx2 = has!("avx2") && has!("fma") && has!("f16c");
        let avx512 = has!("avx512bw") && has!("avx512vnni") && has!("avx512vbmi") && has!("gfni");
        let found =
            [(Self::Avx2, avx2), (Self::AvxVnni, avx2 && has!("avxvnni") && has!("gfni")), (Self::Avx512Vnni, avx512)];
        found.into_iter().filter_map(|(extension, present)| present.then_some(extension))
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Avx2 => "AVX2",
            Self::AvxVnni => "AVX-VNNI",
            Self::Avx512Vnni => "AVX-512 VNNI",
        }
    }

    /// # Safety
    /// The extension must have been detected.
    pub(super) unsafe fn run(self, kernel: impl Kernel) {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2(kernel: impl Kernel) {
            kernel.run::<Avx2<false>>();
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni,gfni")]
        fn avx_vnni(kernel: impl Kernel) {
            kernel.run::<Avx2<true>>();
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni,avx512vbmi,gfni")]
        fn avx512_vnni(kernel: impl Kernel) {
            kernel.run::<Avx512>();
        }
        // SAFETY: passed on from the caller.
        unsafe {
            match self {
                Self::Avx2 => avx2(kernel),
                Self::AvxVnni => avx_vnni(kernel),
                Self::Avx512Vnni => avx512_vnni(kernel),
            }
        }
    }
}

/// Defines methods whose bodies use the type's instructions.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:tt)*) -> $result:ty = $value:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name($($argument)*) -> $result {
            // SAFETY: the instructions are present, as the module's comment says, and look-ups mask their indices.
            unsafe { $value }
        }
    )*};
}

/// Makes an [`Avx2`] from one expression for each of its halves.
macro_rules! halves {
    ($half:ident => $value:expr) => {
        Self(four!($half => cast($value); 0 1))
    };
}

/// [`Lanes::field`] as an affine map of each byte. The flip must be a literal, and each format has a power of two.
macro_rules! affine_field {
    ($affine:ident($word:expr, $matrix:expr), $flip:expr) => {
        affine_field!($affine($word, $matrix), $flip; 0 2 8 16 32)
    };
    ($affine:ident($word:expr, $matrix:expr), $flip:expr; $($value:literal)*) => {
        match $flip {
            $($value => $affine::<$value>($word, $matrix),)*
            _ => unreachable!("no format flips these bits"),
        }
    };
}

/// The bit matrix of that map: byte `7 - i` says which bit becomes bit `i`.
#[inline(always)]
fn field_matrix(from: usize, to: usize, bits: usize) -> i64 {
    const IDENTITY: u64 = 0x0102_0408_1020_4080;
    ((IDENTITY & !(u64::MAX >> (8 * bits))) << from >> (8 * to)) as i64
}

/// Of a float tile's piece, both words at place `t` of outputs `4 quad` and the three after it.
#[inline(always)]
fn quad(piece: &[u8; 512], t: usize, quad: usize) -> __m256i {
    load(&piece[128 * quad + 32 * t..][..32])
}

#[derive(Clone, Copy)]
struct Avx512(__m512i);

impl Avx512 {
    intrinsics! {
        // Each byte of a lane becomes the eight bits at its place in `starts`. Bits beyond the lane are undefined.
        fn bytes_from(self, starts: [usize; 4]) -> Self = {
            let starts = i64::from(u32::from_le_bytes(four!(b => starts[b] as u8)));
            Self(_mm512_multishift_epi64_epi8(_mm512_set1_epi64(starts | (starts + i64::from(32 * ONES)) << 32), self.0))
        };
        // Keeps these bits of each lane, and takes the rest from `other`.
        fn choose(self, bits: u32, other: Self) -> Self =
            Self(_mm512_ternarylogic_epi32::<0xe4>(self.0, other.0, Self::splat(bits).0));
        fn has_bit(self, bit: usize) -> __mmask64 = _mm512_test_epi8_mask(self.0, Self::splat(ONES << bit).0);
        // A permutation reads six bits of each index, and `bits` says which indices have each of the next four.
        fn look_up_in_256(self, bits: &[__mmask64; 4], entries: &[u8; 256]) -> __m512i = {
            let parts: &[[u8; 64]; 4] = bytemuck::cast_ref(entries);
            let first = _mm512_permutexvar_epi8(self.0, cast(parts[0]));
            let second = _mm512_mask_permutexvar_epi8(first, bits[0], self.0, cast(parts[1]));
            let third = _mm512_mask_permutexvar_epi8(second, bits[1], self.0, cast(parts[2]));
            _mm512_mask_permutexvar_epi8(third, bits[0] & bits[1], self.0, cast(parts[3]))
        };
        fn look_up_in_plane(self, bits: &[__mmask64; 4], plane: &[u8]) -> Self = {
            // A short table stands several times, and the compiler drops the choices between equal values.
            let parts = plane.as_chunks().0;
            let found = four!(part => self.look_up_in_256(bits, &parts[part % parts.len()]));
            let found = four!(pair => _mm512_mask_blend_epi8(bits[2], found[2 * pair], found[2 * pair + 1]); 0 1);
            Self(_mm512_mask_blend_epi8(bits[3], found[0], found[1]))
        };
    }
}

impl Lanes for Avx512 {
    const FLOAT_ROWS: usize = 12;

    intrinsics! {
        fn splat(value: u32) -> Self = Self(_mm512_set1_epi32(value as i32));
        fn from_words(bytes: &[u8; 64]) -> Self = Self(cast(*bytes));
        fn from_halves(bytes: &[u8; 32]) -> Self = Self(_mm512_cvtepu16_epi32(cast(*bytes)));
        fn from_bytes(bytes: &[u8; 16]) -> Self = Self(_mm512_cvtepu8_epi32(cast(*bytes)));
        fn from_float_piece(piece: &[u8; 512], t: usize) -> [Self; 2] = {
            let low = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(quad(piece, t, 0)), quad(piece, t, 1));
            let high = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(quad(piece, t, 2)), quad(piece, t, 3));
            let (even, odd) = (cast([0i64, 2, 4, 6, 8, 10, 12, 14]), cast([1i64, 3, 5, 7, 9, 11, 13, 15]));
            [Self(_mm512_permutex2var_epi64(low, even, high)), Self(_mm512_permutex2var_epi64(low, odd, high))]
        };
        fn to_floats(self) -> [f32; 16] = cast(self.0);
        fn to_halves(self) -> [f16; 16] = cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(self.0)));

        fn and(self, other: Self) -> Self = Self(_mm512_and_si512(self.0, other.0));
        fn or(self, other: Self) -> Self = Self(_mm512_or_si512(self.0, other.0));
        fn xor(self, other: Self) -> Self = Self(_mm512_xor_si512(self.0, other.0));
        fn add(self, other: Self) -> Self = Self(_mm512_add_epi32(self.0, other.0));
        fn mul(self, other: Self) -> Self = Self(_mm512_mullo_epi32(self.0, other.0));
        fn shl(self, bits: usize) -> Self = Self(_mm512_sll_epi32(self.0, _mm_cvtsi32_si128(bits as i32)));
        fn shr(self, bits: usize) -> Self = Self(_mm512_srl_epi32(self.0, _mm_cvtsi32_si128(bits as i32)));
        fn shr_signed(self, bits: usize) -> Self = Self(_mm512_sra_epi32(self.0, _mm_cvtsi32_si128(bits as i32)));
        fn field(self, from: usize, to: usize, bits: usize, flip: u8) -> Self = {
            let matrix = _mm512_set1_epi64(field_matrix(from, to, bits));
            Self(affine_field!(_mm512_gf2p8affine_epi64_epi8(self.0, matrix), flip))
        };
        fn look_up_nibbles(self, low: usize, high: usize, table: &[u8; 16]) -> Self =
            self.bytes_from(nibble_shifts(low, high)).look_up_bytes(table);
        // The permutation reads six bits, so the table stands four times.
        fn look_up_bytes(self, table: &[u8; 16]) -> Self =
            Self(_mm512_permutexvar_epi8(self.0, _mm512_broadcast_i32x4(cast(*table))));
        fn gather(self, table: &[u32]) -> Self =
            Self(_mm512_i32gather_epi32::<4>(self.mask(table.len() as u32 - 1).0, table.as_ptr().cast()));
        // Permutations look up 64 bytes at a time, and beat gathers unless the table takes very many of them.
        fn look_up_halves(indices: Indices<Self>, table: &HalfTable) -> [Self; 2] = if table.entries.len() > 1024 {
            gathered_halves(indices, table)
        } else {
            // Even bytes make the first word, and odd ones the second.
            let Indices { low, high, starts, order: [a, b, c, d] } = indices;
            let low = if a == 0 && c == 1 && b == 2 { low } else { low.bytes_from([8 * a, 8 * c, 8 * b, 8 * d]) };
            let high = high.bytes_from([starts[a], starts[c], starts[b], starts[d]]);
            let bits = [low.has_bit(6), low.has_bit(7), high.has_bit(0), high.has_bit(1)];
            let [first, second] = four!(plane => low.look_up_in_plane(&bits, table.planes[plane]); 0 1);
            [first.choose(0x00ff_00ff, second.shl(8)), first.shr(8).choose(0x00ff_00ff, second)]
        };
        fn with_high_half(self, other: Self) -> Self = self.choose(0xffff, other);

        fn int_to_float(self) -> Self = Self(cast(_mm512_cvtepi32_ps(self.0)));
        fn half_to_float(self) -> Self = Self(cast(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(self.0))));
        fn float_mul(self, other: Self) -> Self = Self(cast(_mm512_mul_ps(cast(self.0), cast(other.0))));
        fn float_mul_add(self, factor: Self, addend: Self) -> Self =
            Self(cast(_mm512_fmadd_ps(cast(self.0), cast(factor.0), cast(addend.0))));

        fn dot(codes: &[Self; 4], inputs: [u32; 4], _largest: u32, sum: Self) -> Self = {
            let mut sum = sum.0;
            four!(t => sum = _mm512_dpbusd_epi32(sum, codes[t].0, Self::splat(inputs[t]).0));
            Self(sum)
        };
        fn prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
}

#[derive(Clone, Copy)]
struct Avx2<const VNNI: bool>([__m256i; 2]);

impl<const VNNI: bool> Avx2<VNNI> {
    intrinsics! {
        // Bytes `low` and `high` of each lane become its two halves.
        fn widen_bytes(self, low: usize, high: usize) -> Self = {
            let widen = cast(four!(lane => [(4 * lane + low) as u8, 128, (4 * lane + high) as u8, 128]));
            halves!(h => _mm256_shuffle_epi8(self.0[h], _mm256_broadcastsi128_si256(widen)))
        };
        // Without VNNI, products are added in pairs into 16 bits, and kept there for as long as they cannot overflow.
        fn add_products(self, inputs: u32, largest: u32, sum: Self) -> Self = {
            let (codes, inputs) = (self, Self::splat(inputs).0[0]);
            if VNNI {
                halves!(h => _mm256_dpbusd_avx_epi32(sum.0[h], codes.0[h], inputs))
            } else if largest <= NARROW {
                halves!(h => _mm256_add_epi16(sum.0[h], _mm256_maddubs_epi16(codes.0[h], inputs)))
            } else if largest <= 127 {
                sum.add(halves!(h => _mm256_maddubs_epi16(codes.0[h], inputs)).finish_dot(0))
            } else {
                let signed = codes.xor(Self::splat(0x8080_8080)).0;
                let pairs = halves!(h => _mm256_maddubs_epi16(_mm256_abs_epi8(signed[h]), _mm256_sign_epi8(inputs, signed[h])));
                sum.add(pairs.finish_dot(0))
            }
        };
    }
}

/// Left alone, the compiler cuts the places out of a register, or loads them all first and spills them.
///
/// # Safety
/// Every place must be within `entries`.
#[target_feature(enable = "avx")]
#[inline]
unsafe fn entries_at(places: &[u16; 8], entries: &[u32]) -> __m128i {
    macro_rules! insert_each {
        ($found:ident; $($even:literal $odd:literal),*) => {
            std::arch::asm!(
                "vpxor {found}, {found}, {found}",
                // Loads are what limits this, so the places come two at a time.
                $(concat!("mov {odd:e}, dword ptr [{places} + 2 * ", $even, "]"),
                  "movzx {even:e}, {odd:x}",
                  "shr {odd:e}, 16",
                  concat!("vpinsrw {found}, {found}, word ptr [{entries} + 4 * {even}], ", $even),
                  concat!("vpinsrw {found}, {found}, word ptr [{entries} + 4 * {odd}], ", $odd),)*
                found = out(xmm_reg) $found,
                even = out(reg) _,
                odd = out(reg) _,
                places = in(reg) places.as_ptr(),
                entries = in(reg) entries.as_ptr(),
                options(pure, readonly, nostack),
            )
        };
    }
    let found;
    // SAFETY: the instructions read only the places and, as the caller vouches, entries.
    unsafe { insert_each!(found; 0 1, 2 3, 4 5, 6 7) };
    found
}

/// The same value, in a register at this point. Left alone, the compiler regroups integer sums into trees whose terms
/// outnumber the registers.
#[target_feature(enable = "avx")]
#[inline]
fn held(mut value: __m256i) -> __m256i {
    // SAFETY: the instruction is a comment.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

impl<const VNNI: bool> Lanes for Avx2<VNNI> {
    const FLOAT_ROWS: usize = 6;
    const CENTRES_BYTES: bool = !VNNI;
    const DECODES_AGAIN: bool = !VNNI;

    intrinsics! {
        fn splat(value: u32) -> Self = Self([_mm256_set1_epi32(value as i32); 2]);
        fn from_words(bytes: &[u8; 64]) -> Self = Self(cast(*bytes));
        fn from_halves(bytes: &[u8; 32]) -> Self = halves!(h => _mm256_cvtepu16_epi32(load(&bytes[16 * h..][..16])));
        fn from_bytes(bytes: &[u8; 16]) -> Self =
            halves!(h => _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load(&bytes[8 * h..][..8]))));
        fn from_float_piece(piece: &[u8; 512], t: usize) -> [Self; 2] = {
            const ORDER: i32 = 0b11_01_10_00;
            let quads = four!(place => quad(piece, t, place));
            [
                halves!(h => _mm256_permute4x64_epi64::<ORDER>(_mm256_unpacklo_epi64(quads[2 * h], quads[2 * h + 1]))),
                halves!(h => _mm256_permute4x64_epi64::<ORDER>(_mm256_unpackhi_epi64(quads[2 * h], quads[2 * h + 1]))),
            ]
        };
        fn to_floats(self) -> [f32; 16] = cast(self.0);
        fn to_halves(self) -> [f16; 16] = cast(four!(h => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(self.0[h])); 0 1));

        fn and(self, other: Self) -> Self = halves!(h => _mm256_and_si256(self.0[h], other.0[h]));
        fn or(self, other: Self) -> Self = halves!(h => _mm256_or_si256(self.0[h], other.0[h]));
        fn xor(self, other: Self) -> Self = halves!(h => _mm256_xor_si256(self.0[h], other.0[h]));
        fn add(self, other: Self) -> Self = halves!(h => _mm256_add_epi32(self.0[h], other.0[h]));
        fn mul(self, other: Self) -> Self = halves!(h => _mm256_mullo_epi32(self.0[h], other.0[h]));
        fn shl(self, bits: usize) -> Self = halves!(h => _mm256_sll_epi32(self.0[h], _mm_cvtsi32_si128(bits as i32)));
        fn shr(self, bits: usize) -> Self = halves!(h => _mm256_srl_epi32(self.0[h], _mm_cvtsi32_si128(bits as i32)));
        fn shr_signed(self, bits: usize) -> Self = halves!(h => _mm256_sra_epi32(self.0[h], _mm_cvtsi32_si128(bits as i32)));
        fn field(self, from: usize, to: usize, bits: usize, flip: u8) -> Self = if VNNI {
            let matrix = _mm256_set1_epi64x(field_matrix(from, to, bits));
            halves!(h => affine_field!(_mm256_gf2p8affine_epi64_epi8(self.0[h], matrix), flip))
        } else {
            shifted_field(self, from, to, bits, flip)
        };
        fn look_up_nibbles(self, low: usize, high: usize, table: &[u8; 16]) -> Self = {
            let bytes = self.widen_bytes(low, high);
            bytes.or(bytes.shl(4)).look_up_bytes(table)
        };
        fn look_up_bytes(self, table: &[u8; 16]) -> Self =
            halves!(h => _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*table)), self.mask(15 * ONES).0[h]));
        fn gather(self, table: &[u32]) -> Self = {
            let indices = self.mask(table.len() as u32 - 1);
            halves!(h => _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), indices.0[h]))
        };
        // Gathers are fast on the cores that have AVX-VNNI. On AMD's before them, and on Intel's with the microcode
        // against Downfall, they are slower than loading each entry.
        fn look_up_halves(indices: Indices<Self>, table: &HalfTable) -> [Self; 2] = if VNNI {
            gathered_halves(indices, table)
        } else {
            let Indices { low, high, starts, order } = indices;
            let places = four!(word => {
                let (a, b) = (order[2 * word], order[2 * word + 1]);
                let high = high.moved(starts[a], 8).with_high_half(high.moved(starts[b], 24));
                low.widen_bytes(a, b).or(high.mask((table.entries.len() as u32 - 256) * 0x1_0001))
            }; 0 1);
            let places: [[u16; 8]; 8] = cast([places[0].0, places[1].0]);
            four!(word => halves!(h => {
                let [low, high] = four!(part => entries_at(&places[4 * word + 2 * h + part], table.entries); 0 1);
                _mm256_set_m128i(high, low)
            }); 0 1)
        };
        fn with_high_half(self, other: Self) -> Self = halves!(h => _mm256_blend_epi16::<0xaa>(self.0[h], other.0[h]));

        fn int_to_float(self) -> Self = halves!(h => _mm256_cvtepi32_ps(self.0[h]));
        fn half_to_float(self) -> Self = {
            let low = self.mask(0xffff).0;
            let packed = four!(h => _mm_packus_epi32(_mm256_castsi256_si128(low[h]), _mm256_extracti128_si256::<1>(low[h])); 0 1);
            halves!(h => _mm256_cvtph_ps(packed[h]))
        };
        fn float_mul(self, other: Self) -> Self = halves!(h => _mm256_mul_ps(cast(self.0[h]), cast(other.0[h])));
        fn float_mul_add(self, factor: Self, addend: Self) -> Self =
            halves!(h => _mm256_fmadd_ps(cast(self.0[h]), cast(factor.0[h]), cast(addend.0[h])));

        fn dot(codes: &[Self; 4], inputs: [u32; 4], largest: u32, sum: Self) -> Self = {
            let mut sum = sum;
            four!(t => sum = codes[t].add_products(inputs[t], largest, sum));
            sum
        };
        fn dot_step(self, inputs: u32, largest: u32, sum: Self) -> Self = {
            let sum = self.add_products(inputs, largest, sum);
            halves!(h => held(sum.0[h]))
        };
        fn finish_dot(self, largest: u32) -> Self =
            if VNNI || largest > NARROW { self } else { halves!(h => _mm256_madd_epi16(self.0[h], _mm256_set1_epi16(1))) };
        fn dot_chain(largest: u32) -> usize = if VNNI { 2 } else if largest > NARROW { 4 } else { (NARROW / largest) as usize };
        fn prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
}

/// Eight products of a code up to this and an activation fit 16 bits.
const NARROW: u32 = 32;
