// Loads and decodes one tile of a pack, 16 outputs by 64 inputs, as the A operand of an MMA.
//
// Lane (g = lane / 4, t = lane % 4) holds outputs 2g and 2g + 1, called its *rows*, and for each j in 0..4 the inputs
// 16 j + {2t, 2t + 1, 2t + 8, 2t + 9}. The codes of codebook formats are in `Order::VECTORS` instead.
//
// Shifts, masks and permutations share one pipe, which limits the decoders. Multiplications and dot products have
// another, so they stand in where they can.
#pragma once

#include <type_traits>

#include "formats/codebook.cuh"

/// A lane's share of a quantised tile. Each weight is `scale * (code >> code_shift) + offset`.
///
/// It holds the tile in several forms, and the compiler keeps only the work for those that are used.
struct Codes {
    /// [j][row], four signed bytes.
    uint32_t codes[4][2];
    /// With `has_summands`, two bytes that add up to each code. Q3_K's first is unsigned.
    uint32_t summands[2][4][2];
    /// [group][row]. Only the format's `groups` are set.
    float scale[4][2];
    float offset[4][2];
    /// With `has_multipliers`, the factors of each scale and offset. An offset's multiplier is in all four bytes.
    float block_scale[2];
    int multiplier[4][2];
    float block_offset[2];
    uint32_t offset_multiplier[4][2];
};

template <Format F>
struct Tile {
  private:
    static constexpr Coding CODING = layout_of(F).coding;
    static constexpr Levels LEVELS = layout_of(F).levels;
    static constexpr int BITS = layout_of(F).bits, CODE_WORDS = layout_of(F).code_words;
    static constexpr int SCALE_BYTES = layout_of(F).scale_bytes, BLOCK_SCALE_BYTES = layout_of(F).block_scale_bytes;
    static constexpr uint32_t ONES = 0x01010101;
    /// These keep each multiplier in a word of signs.
    static constexpr bool SCALES_IN_SIGNS = F == FORMAT_IQ2_XXS || F == FORMAT_IQ3_XXS;
    /// These store the running parities of their signs, the last of which is zero and left out.
    static constexpr bool HAS_PARITIES = SCALES_IN_SIGNS || F == FORMAT_IQ2_XS;

    // `Raw` holds, two words a plane: the planes of low bits or indices, those of high bits or signs, then the scales.
    static constexpr int LOW_PLANES = CODING == Coding::VECTORS ? 2 : BITS < 4 ? 1 : BITS == 8 ? 4 : 2;
    static constexpr int HIGH_PLANES = CODING == Coding::VECTORS ? CODE_WORDS - BITS : CODE_WORDS > 4 * LOW_PLANES;
    static constexpr int HIGH = 2 * LOW_PLANES, SCALES = HIGH + 2 * HIGH_PLANES;
    static constexpr int BLOCK_SCALE = SCALES + (SCALE_BYTES + 1) / 2;

  public:
    static constexpr bool is_float = CODING == Coding::FLOAT, has_offset = CODING == Coding::UNSIGNED;
    static constexpr int groups = layout_of(F).groups;
    /// From one tile of a strip to the next.
    static constexpr int bytes = 16 * (4 * CODE_WORDS + SCALE_BYTES);
    /// Centred codes go to the top of their bytes, which extends their sign for free.
    static constexpr int code_shift = CODING == Coding::CENTRED && F != FORMAT_Q3_K ? 8 - BITS : 0;

    /// Whether scales are a block's scale times one byte for each group, which products apply as integers.
    static constexpr bool has_multipliers =
        F == FORMAT_Q2_K || F == FORMAT_Q4_K || F == FORMAT_Q5_K || F == FORMAT_Q6_K || F == FORMAT_IQ4_XS;
    static constexpr bool has_summands = F == FORMAT_Q3_K || F == FORMAT_IQ4_NL || F == FORMAT_IQ4_XS;

    struct Raw {
        uint32_t words[is_float ? BITS : BLOCK_SCALE + BLOCK_SCALE_BYTES / 2];
    };

    /// Whether four tiles share scales at the strip's end.
    static constexpr bool has_block_scales = BLOCK_SCALE_BYTES != 0 && F != FORMAT_NVFP4_SCALED;

    static DEVICE const uint8_t* block_scales(const uint8_t* strip, uint32_t tile, uint32_t tiles) {
        return strip + (tiles * bytes + (has_block_scales ? tile / 4 * (16 * BLOCK_SCALE_BYTES) : 0));
    }

    /// Only issues loads, from any kind of memory. The strip has `tiles` tiles.
    static DEVICE Raw load(const uint8_t* strip, uint32_t tile, uint32_t tiles, uint32_t lane) {
        return load(strip + tile * bytes, block_scales(strip, tile, tiles), lane);
    }

    static DEVICE Raw load(const uint8_t* start, const uint8_t* block_scales, uint32_t lane) {
        const uint32_t g = lane / 4, t = lane % 4;
        Raw raw;
        if constexpr (is_float) {
#pragma unroll
            for (int piece = 0; piece < BITS / 4; ++piece) {
                const uint4 words = reinterpret_cast<const uint4*>(start)[32 * piece + g / 2 * 8 + t * 2 + g % 2];
                uint32_t* to = raw.words + 4 * piece;
                to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
            }
        } else {
            constexpr bool VECTORS = CODING == Coding::VECTORS;
            constexpr int FIRST_HIGH = VECTORS ? BITS : 4 * LOW_PLANES, HIGH_COUNT = CODE_WORDS - FIRST_HIGH;
#pragma unroll
            for (int plane = 0; plane < LOW_PLANES; ++plane)
                load_planes<4>(raw.words + 2 * plane, start + (VECTORS ? 32 * BITS : 256) * plane,
                               g + 8 * (VECTORS ? t * BITS / 8 : t));
            if constexpr (HIGH_PLANES > 0)
                load_planes<4 * HIGH_PLANES>(raw.words + HIGH, start + 64 * FIRST_HIGH,
                                             g + 8 * (VECTORS ? 0 : t * HIGH_COUNT / 4));
            load_planes<SCALE_BYTES>(raw.words + SCALES, start + 64 * CODE_WORDS, g);
            load_planes<BLOCK_SCALE_BYTES>(raw.words + BLOCK_SCALE, block_scales, g);
        }
        return raw;
    }

    /// `raw` with the block scales of `other`, which are the same. Its own then need no registers.
    static DEVICE Raw share_block_scales(Raw raw, const Raw& other) {
#pragma unroll
        for (int i = BLOCK_SCALE; i < BLOCK_SCALE + BLOCK_SCALE_BYTES / 2; ++i) raw.words[i] = other.words[i];
        return raw;
    }

    static DEVICE Codes decode(const Raw& raw, uint32_t tile, uint32_t lane, Codebook codebook = Codebook::global(F)) {
        static_assert(!is_float, "floats have no codes");
        Codes weights;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            uint2 vector{};
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                Quad quad;
                if constexpr (CODING == Coding::VECTORS) {
                    if (j % 2 == 0) vector = eight_codes(raw, row, j / 2, lane, codebook);
                    quad = {j % 2 ? vector.y : vector.x};
                } else if constexpr (CODING == Coding::LEVELS)
                    quad = look_up(raw.words[j / 2 * 2 + row], j % 2, lane);
                else if constexpr (F == FORMAT_Q3_K)
                    quad = multiplied_codes(raw, row, j, lane % 4);
                else
                    quad = {linear_codes(raw, row, j, lane % 4)};
                weights.codes[j][row] = quad.codes;
                weights.summands[0][j][row] = quad.first, weights.summands[1][j][row] = quad.second;
            }
#pragma unroll
            for (int group = 0; group < groups; ++group) {
                weights.scale[group][row] = scale(raw, row, group, tile % 4);
                if constexpr (has_offset) weights.offset[group][row] = offset(raw, row, group);
                if constexpr (has_multipliers) {
                    weights.multiplier[group][row] = __dp4a(int(multipliers(raw, row, false)), 1 << 8 * group, 0);
                    weights.offset_multiplier[group][row] =
                        __byte_perm(multipliers(raw, row, true), 0, 0x1111 * (4 - groups + group));
                }
            }
            weights.block_scale[row] = low_half(block_bits(raw, row));
            weights.block_offset[row] = low_half(block_bits(raw, row) >> 16);
        }
        return weights;
    }

    /// As `decode`, but in the order of pairs for every format. A whole warp calls it.
    static DEVICE Codes decode_in_pairs(const Raw& raw, uint32_t tile, uint32_t lane) {
        Codes weights = decode(raw, tile, lane);
        if constexpr (CODING == Coding::VECTORS)
#pragma unroll
            for (int i = 0; i < 4; ++i)
                exchange(weights.codes[i & 2][i % 2], weights.codes[(i & 2) + 1][i % 2], lane % 4);
        return weights;
    }

  private:
    /// Four codes, and their summands.
    struct Quad {
        uint32_t codes, first, second;
    };

    /// Both rows' part of planes of 4, 2 and 1 bytes that add up to `SIZE`. Eight more in `g` skip a plane of words.
    template <int SIZE>
    static DEVICE void load_planes(uint32_t* words, const uint8_t* planes, uint32_t g) {
        if constexpr (SIZE >= 4) {
            const uint2 pair = reinterpret_cast<const uint2*>(planes)[g];
            words[0] = pair.x, words[1] = pair.y;
            load_planes<SIZE - 4>(words + 2, planes + 64, g);
        } else if constexpr (SIZE >= 2) {
            words[0] = reinterpret_cast<const uint32_t*>(planes)[g];
            load_planes<SIZE - 2>(words + 1, planes + 32, g);
        } else if constexpr (SIZE == 1) {
            words[0] = reinterpret_cast<const uint16_t*>(planes)[g];
        }
    }

    /// One row's value in planes of `SIZE` bytes, or its low word. The bits above it are not cleared.
    template <int SIZE>
    static DEVICE uint32_t row_bits(const uint32_t* words, int row) {
        if constexpr (SIZE == 0) return 0;
        if constexpr (SIZE == 1 || SIZE == 2) return words[0] >> 8 * SIZE * row;
        if constexpr (SIZE == 3) return __byte_perm(words[0], words[1], row ? 0x532 : 0x410);
        if constexpr (SIZE >= 4) return words[row];
    }

    static DEVICE uint32_t scale_bits(const Raw& raw, int row) {
        return row_bits<SCALE_BYTES>(raw.words + SCALES, row);
    }

    static DEVICE uint32_t block_bits(const Raw& raw, int row) {
        return row_bits<BLOCK_SCALE_BYTES>(raw.words + BLOCK_SCALE, row);
    }

    /// A word that starts with the bytes which multiply a row's scales, or one that ends with those of its `offsets`.
    static DEVICE uint32_t multipliers(const Raw& raw, int row, bool offsets) {
        const uint32_t bits = scale_bits(raw, row);
        if constexpr (F != FORMAT_Q2_K) return bits;
        return __byte_perm(bits, bits >> 4, offsets ? 0x7362 : 0x5140) & 15 * ONES;
    }

    static DEVICE uint32_t move(uint32_t word, int from, int to) {
        return from < to ? word << (to - from) : word >> (from - to);
    }

    /// Moves the `bits` at `from` in each byte to `to`, and clears the rest.
    static DEVICE uint32_t field(uint32_t word, int from, int to, int bits) {
        return move(word, from, to) & ONES * ((1 << bits) - 1) << to;
    }

    static DEVICE uint32_t linear_codes(const Raw& raw, int row, int j, uint32_t t) {
        if constexpr (BITS == 8) {
            return raw.words[2 * j + row];
        } else if constexpr (BITS == 2) {
            return field(raw.words[row], 2 * j, code_shift, 2);
        } else {
            uint32_t codes = field(raw.words[j % 2 * 2 + row], j / 2 * 4, code_shift, 4);
            if constexpr (BITS == 5)
                codes |= field(raw.words[HIGH + row] >> t % 2 * 2, j / 2 * 4 + j % 2, code_shift + 4, 1);
            if constexpr (BITS == 6) codes |= field(raw.words[HIGH + row], 2 * j, code_shift + 4, 2);
            return codes;
        }
    }

    /// Q3_K's multipliers go into its codes, so that a tile has one scale.
    static DEVICE Quad multiplied_codes(const Raw& raw, int row, int j, uint32_t t) {
        const uint32_t low = raw.words[row],
                       high = __funnelshift_r(raw.words[HIGH + row], raw.words[HIGH + row], t % 2 * 4 - 2);
        // Masked first and then rotated, a code's shift merges with the subtraction below.
        const int from = j == 3 ? 3 : j == 0 ? 0 : 3 * j - 1;
        const uint32_t masked =
            j == 0 ? (low & 3 * ONES) | (high & 4 * ONES) : (j == 3 ? high : low) & 7 * ONES << from;
        const uint32_t codes = __funnelshift_r(masked, masked, from);
        // With the 24 bits at the top of a word, the last multiplier takes one shift.
        const uint32_t bits = permute_bytes(raw.words[SCALES], raw.words[SCALES + 1], row ? 0x5320 : 0x4100);
        const uint32_t multiplier = int32_t(bits << (18 - 6 * j)) >> 26;
        // Each byte ends between 0 and 252, so the borrows between them cancel.
        const uint32_t biased = (codes - 3 * ONES) * multiplier + 128 * ONES;
        return {biased ^ 128 * ONES, biased, 128 * ONES};
    }

    /// Looks four nibbles up in one `PART` of the levels, changed as `level_word` does. A nibble over 7 gives the sign
    /// of an entry in its place: 0 or -1.
    template <int PART, int FACTOR, int ADDEND>
    static DEVICE uint32_t look_up_part(uint32_t nibbles, uint32_t lane) {
        constexpr uint32_t FIRST = level_word(LEVELS, 2 * PART, FACTOR, ADDEND),
                           SECOND = level_word(LEVELS, 2 * PART + 1, FACTOR, ADDEND);
        // A permutation takes one constant, and the compiler would reload the other each time. Made to look as if it
        // depended on the lane, it stays in a register.
        return permute_bytes(permute_bytes(FIRST, 0, 0x3210 | lane << 16), SECOND, nibbles);
    }

    /// The levels that the four nibbles in one `half` of a word choose.
    static DEVICE Quad look_up(uint32_t word, int half, uint32_t lane) {
        const auto take_half = [&](uint32_t bits) { return half ? __dp2a_lo(bits, 0x100u, 0u) : bits; };
        const uint32_t low = take_half(word), high = take_half(word ^ 0x88888888);
        if constexpr (level_word(LEVELS, 2) == 0) return {look_up_part<0, 1, 0>(low, lane)};
        // Of sixteen levels, one part is positive and the other negative. Magnitudes give zero for the other part's
        // nibbles; negative levels give -1, which the positive ones make up for.
        constexpr int SIGN = LEVELS == Levels::IQ4 ? -1 : 1;
        const uint32_t difference = look_up_part<0, SIGN, 0>(low, lane) - look_up_part<1, -SIGN, 0>(high, lane);
        return {(128 * ONES + uint32_t(SIGN) * difference) ^ 128 * ONES, look_up_part<0, 1, (SIGN > 0)>(low, lane),
                look_up_part<1, 1, (SIGN < 0)>(high, lane)};
    }

    static DEVICE uint32_t rotate(uint32_t word, uint32_t right) { return __funnelshift_r(word, word, right); }

    /// A row's codes for the eight inputs from `32 half + 8 t` on.
    static DEVICE uint2 eight_codes(const Raw& raw, int row, int half, uint32_t lane, Codebook codebook) {
        const uint32_t t = lane % 4, indices = raw.words[2 * half + row];
        uint32_t signs = 0;
        if constexpr (HIGH_PLANES > 0) signs = raw.words[HIGH + (HIGH_PLANES - 1) * 2 * half + row];
        if constexpr (BITS == 4) {
            // Two vectors of magnitudes. Their signs go to the tops of bytes, which a permutation spreads into masks.
            if constexpr (HAS_PARITIES) signs = signs & 0x0fffffff ^ signs * 16;
            const uint32_t odd = signs * (0x01020408 >> 8 * t & 255), even = odd * 16;
            const auto four = [&](int i) {
                const uint32_t negative = permute_bytes(even, odd, i ? 0xfbea : 0xd9c8);
                if constexpr (F == FORMAT_IQ3_S) {
                    // Negating an odd number flips all its bits but the lowest.
                    const uint32_t highs = raw.words[SCALES] >> 2 * t & ONES << i;
                    return codebook.entry(indices, t % 2 * 2 + i, highs, 2 * row + half, i) ^ (negative & ~ONES);
                }
                // No magnitude is zero, so every byte borrows from the next.
                const uint32_t magnitudes = codebook.entry(indices, t % 2 * 2 + i);
                return select_bits((ONES << 8) - magnitudes, magnitudes, negative);
            };
            return {four(0), four(1)};
        } else {
            // One vector of places among the levels, a nibble each, whose bit 2 is the sign or the shift.
            constexpr uint32_t SIGN_BITS = 0x44444444;
            const uint32_t extra = scale_bits(raw, row);
            uint32_t places;
            if constexpr (F == FORMAT_IQ1_S) {
                places = codebook.entry(indices, t, extra >> 3 * t & 0x7007, half, 4 * half);
                places |= int32_t(extra << (1 - half)) >> 31 & SIGN_BITS;
            } else if constexpr (F == FORMAT_IQ1_M) {
                signs = rotate(signs, 4 * t - 4);
                places = codebook.entry(indices, t, signs & 0x700070, 2 * half, 4);
                places |= permute_bytes(signs, 0, half ? 0xaaaa : 0x8888) & SIGN_BITS;
            } else {
                signs = rotate(signs, t - 2);
                places = F == FORMAT_IQ2_S    ? codebook.entry(indices, t, extra >> (16 + 2 * t) & 0x303, half)
                         : F == FORMAT_IQ2_XS ? codebook.entry(indices, t, signs & 1 << 30, 3, 6)
                                              : codebook.entry(indices, t);
                places = flip_bits(places, signs, HAS_PARITIES ? SIGN_BITS >> 4 : SIGN_BITS);
                if constexpr (HAS_PARITIES) places = flip_bits(places, signs * 16, SIGN_BITS);
            }
            return {look_up(places, 0, lane).codes, look_up(places, 1, lane).codes};
        }
    }

    /// Transposes a quad's pairs of codes: lane `t` gives its vector, and gets pair `t` of each.
    static DEVICE void exchange(uint32_t& first, uint32_t& second, uint32_t t) {
        const uint32_t pairs = t % 2 ? 0x7632 : 0x5410, halves = (t < 2 ? 0x5410 : 0x7632) ^ (t % 2 ? 0x4444 : 0);
        const uint32_t near = permute_bytes(first, second, pairs);
        const uint32_t far = __shfl_xor_sync(~0u, permute_bytes(first, second, pairs ^ 0x2222), 1);
        const uint32_t kept = permute_bytes(near, far, halves);
        const uint32_t given = __shfl_xor_sync(~0u, permute_bytes(near, far, halves ^ 0x2222), 2);
        first = t < 2 ? kept : given, second = t < 2 ? given : kept;
    }

    static DEVICE float low_half(uint32_t bits) { return __half2float(__ushort_as_half(uint16_t(bits))); }

    /// `unit * (2 a + 1)`, exactly, for the `a` that `mask` finds at bit `from`. With a one below them and an exponent
    /// above, those bits are the float `2 a + 1` plus a power of two.
    static DEVICE float odd_multiple(float unit, uint32_t bits, int from, uint32_t mask) {
        if (from == 0) bits *= 16, from = 4;
        const float power = float(1 << (24 - from));
        const float raised = __uint_as_float(select_bits(bits, __float_as_uint(power + 1.f), mask << from));
        return fmaf(raised, unit, -power * unit);
    }

    static DEVICE float scale(const Raw& raw, int row, int group, uint32_t quarter) {
        const uint32_t bits = scale_bits(raw, row), block = block_bits(raw, row);
        const float d = low_half(block);
        if constexpr (F == FORMAT_Q3_K) {
            return d;
        } else if constexpr (F == FORMAT_MXFP4) {
            // 2^(e - 128) may be subnormal, but is the product of two normal numbers.
            const uint32_t e = bits >> 8 * group & 255;
            return __uint_as_float((e / 2 + 63) << 23) * __uint_as_float(((e + 1) / 2 + 63) << 23);
        } else if constexpr (F == FORMAT_NVFP4 || F == FORMAT_NVFP4_SCALED) {
            // Four significant bits times a factor's eighteen are exact, and few enough for `FloatSums::times`.
            const float own = low_half((bits >> 8 * group & 255) << 7) * 128.f;
            return F == FORMAT_NVFP4 ? own : own * __uint_as_float(block);
        } else if constexpr (BLOCK_SCALE_BYTES == 0) {
            return low_half(bits >> 16 * group);
        } else if constexpr (F == FORMAT_Q2_K) {
            return d * float(bits >> 4 * group & 15);
        } else if constexpr (CODING != Coding::VECTORS) {
            return d * float(int8_t(bits >> 8 * group));
        } else if constexpr (SCALES_IN_SIGNS) {
            return odd_multiple(d * (F == FORMAT_IQ2_XXS ? 0.125f : 0.25f), raw.words[HIGH + 2 * group + row] >> 16, 12,
                                15);
        } else if constexpr (F == FORMAT_IQ3_S) {
            return odd_multiple(d, raw.words[SCALES + 1], 8 * row + 4 * group, 15);
        } else if constexpr (F == FORMAT_IQ1_S) {
            return odd_multiple(d * 0.125f, bits >> 16, 8 + 3 * group, 7);
        } else if constexpr (F == FORMAT_IQ1_M) {
            return odd_multiple(
                d * 0.125f, select_bits(move(bits, 2 * group, 8), block >> (6 + 4 * quarter + group), 3 << 8), 8, 7);
        } else {
            return odd_multiple(d * 0.125f, bits, 4 * group, 15);
        }
    }

    static DEVICE float offset(const Raw& raw, int row, int group) {
        if constexpr (BLOCK_SCALE_BYTES == 0) {
            return low_half(raw.words[SCALES + 2 + row] >> 16 * group);
        } else {
            const uint32_t bits = scale_bits(raw, row) >> 16;
            const float multiplier =
                F == FORMAT_Q2_K ? float(bits >> 4 * group & 15) : float(int8_t(bits >> 8 * group));
            return low_half(block_bits(raw, row) >> 16) * multiplier;
        }
    }
};

/// A lane's weights in f32, as [j][row][b].
template <Format F>
DEVICE void decode_floats(const typename Tile<F>::Raw& raw, uint32_t tile, uint32_t lane, float (&weights)[4][2][4]) {
    Codes quantised;
    if constexpr (!Tile<F>::is_float) quantised = Tile<F>::decode_in_pairs(raw, tile, lane);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
        const int j = i / 8, row = i / 4 % 2, b = i % 4, group = j * Tile<F>::groups / 4;
        float& weight = weights[j][row][b];
        if constexpr (F == FORMAT_F32) {
            weight = __uint_as_float(raw.words[8 * j + 2 * b + row]);
        } else if constexpr (Tile<F>::is_float) {
            const uint32_t bits = raw.words[4 * j + b / 2 * 2 + row] >> b % 2 * 16;
            weight = F == FORMAT_BF16 ? __uint_as_float(bits << 16) : __half2float(__ushort_as_half(uint16_t(bits)));
        } else {
            const int code = int8_t(quantised.codes[j][row] >> 8 * b) >> Tile<F>::code_shift;
            weight = quantised.scale[group][row] * float(code);
            if constexpr (Tile<F>::has_offset) weight += quantised.offset[group][row];
        }
    }
}

/// A lane's weights as f16 A fragments, one for each j.
template <Format F>
DEVICE void decode_halves(const typename Tile<F>::Raw& raw, uint32_t tile, uint32_t lane, uint32_t (&fragments)[4][4]) {
    if constexpr (F == FORMAT_F16) {
#pragma unroll
        for (int i = 0; i < 16; ++i) fragments[i / 4][i % 4] = raw.words[i];
    } else if constexpr (Tile<F>::is_float) {
        float weights[4][2][4];
        decode_floats<F>(raw, tile, lane, weights);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            const float* pair = weights[i / 4][i % 2] + (i & 2);
            fragments[i / 4][i % 4] = pack_halves(pair[0], pair[1]);
        }
    } else {
        // An unsigned byte under 0x64 is the f16 1024 + byte. Removing the 1024 is exact, so only scaling rounds.
        constexpr bool UNSIGNED = Tile<F>::has_offset;
        constexpr float UNIT = 1.f / (1 << Tile<F>::code_shift), BIAS = UNSIGNED ? 1024.f : 1152.f;
        const Codes weights = Tile<F>::decode_in_pairs(raw, tile, lane);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            const int j = i / 4, row = i % 2, group = j * Tile<F>::groups / 4;
            const uint32_t bytes = weights.codes[j][row] ^ (UNSIGNED ? 0 : 0x80808080);
            const uint32_t biased = __byte_perm(bytes, 0x64, i & 2 ? 0x4342 : 0x4140);
            const __half2 codes = __hfma2(reinterpret_cast<const __half2&>(biased), __float2half2_rn(UNIT),
                                          __float2half2_rn(-BIAS * UNIT));
            const __half2 scale = __float2half2_rn(weights.scale[group][row]);
            const __half2 pair =
                UNSIGNED ? __hfma2(codes, scale, __float2half2_rn(weights.offset[group][row])) : __hmul2(codes, scale);
            fragments[j][i % 4] = reinterpret_cast<const uint32_t&>(pair);
        }
    }
}
