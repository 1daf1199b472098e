// The integer contract on tensor cores: one tile of weights times one tile each of eight rows.
//
// A lane's sums are for (output 2g, row 2t), (2g, 2t + 1), (2g + 1, 2t) and (2g + 1, 2t + 1).
#pragma once

#include "common/math.cuh"
#include "formats/tile.cuh"

/// Adds the products of one group of `codes` to `sums`.
template <int GROUPS, bool UNSIGNED = false>
DEVICE void add_group(int (&sums)[4], const uint32_t (&codes)[4][2], const uint32_t (&inputs)[4], int group) {
    if constexpr (GROUPS == 4) {
        mma_s8(sums, codes[group], inputs[group]);
    } else {
#pragma unroll
        for (int j = group * 4 / GROUPS; j < (group + 1) * 4 / GROUPS; j += 2) {
            if constexpr (UNSIGNED) mma_u8(sums, codes[j], codes[j + 1], inputs[j], inputs[j + 1]);
            if constexpr (!UNSIGNED) mma_s8(sums, codes[j], codes[j + 1], inputs[j], inputs[j + 1]);
        }
    }
}

/// As `add_group` for a tile's codes. `ONCE` says that they meet no other rows, so more MMAs cost less than decoding.
template <Format F, bool ONCE>
DEVICE void add_codes(int (&sums)[4], const Codes& weights, const uint32_t (&inputs)[4], int group) {
    constexpr int GROUPS = Tile<F>::groups;
    if constexpr (ONCE && Tile<F>::has_summands) {
        add_group<GROUPS, F == FORMAT_Q3_K>(sums, weights.summands[0], inputs, group);
        add_group<GROUPS>(sums, weights.summands[1], inputs, group);
    } else {
        add_group<GROUPS>(sums, weights.codes, inputs, group);
    }
}

/// Sums that start from a rounder's bits read as floats, offset by it, which spares a conversion. This one also
/// divides them by `1 << SHIFT`.
template <int SHIFT>
struct FloatSums {
    static constexpr float OFFSET = ROUNDER / (1 << SHIFT);
    static constexpr int START = ROUNDER_BITS - (SHIFT << 23);
    int bits[4] = {START, START, START, START};

    DEVICE float operator[](int i) const { return __int_as_float(bits[i]) - OFFSET; }

    /// A factor has at most 22 significant bits, so its product with the offset is exact.
    DEVICE float times(int i, float factor) const { return fmaf(__int_as_float(bits[i]), factor, -OFFSET * factor); }
};

/// The products of `COUNT` groups from `first` on, for formats with a float scale for each group.
template <Format F, bool ONCE, int COUNT>
DEVICE void scaled_terms(float (&terms)[4], const Codes& weights, const uint32_t (&inputs)[4], int first) {
    constexpr int GROUPS = Tile<F>::groups;
#pragma unroll
    for (int group = first; group < first + COUNT; ++group) {
        FloatSums<Tile<F>::code_shift> sums;
        add_codes<F, ONCE>(sums.bits, weights, inputs, group);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float scale = weights.scale[group][i / 2];
            terms[i] = group == first ? sums.times(i, scale) : fmaf(scale, sums[i], terms[i]);
        }
    }
    if constexpr (Tile<F>::has_offset) {
        // Tensor cores have time to spare, so they add up the activations too.
        constexpr uint32_t ONES = 0x01010101;
        const uint32_t ones[4][2] = {{ONES, ONES}, {ONES, ONES}, {ONES, ONES}, {ONES, ONES}};
#pragma unroll
        for (int group = first; group < first + COUNT; ++group) {
            FloatSums<0> sums;
            add_group<GROUPS>(sums.bits, ones, inputs, group);
#pragma unroll
            for (int i = 0; i < 4; ++i) terms[i] = fmaf(weights.offset[group][i / 2], sums[i % 2], terms[i]);
        }
    }
}

/// A whole tile's products, for codebook formats with four groups. In each half of a tile, two lanes of a quad hold the
/// first group and two the second. So one MMA leaves out the second, and another adds up both.
DEVICE void halved_terms(float (&terms)[4], const Codes& weights, const uint32_t (&inputs)[4]) {
    const uint32_t is_first = ~threadIdx.x / 2 % 2;
    const uint32_t firsts[4] = {inputs[0] * is_first, inputs[1] * is_first, inputs[2] * is_first, inputs[3] * is_first};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        FloatSums<0> first, both;
        add_group<2>(first.bits, weights.codes, firsts, half);
        add_group<2>(both.bits, weights.codes, inputs, half);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float scale = weights.scale[2 * half][i / 2];
            const float second = __int_as_float(both.bits[i]) - __int_as_float(first.bits[i]);
            terms[i] = half ? fmaf(scale, first[i], terms[i]) : first.times(i, scale);
            terms[i] = fmaf(weights.scale[2 * half + 1][i / 2], second, terms[i]);
        }
    }
}

/// A whole tile's products, for formats whose groups have integer multipliers of one scale.
template <Format F, bool ONCE>
DEVICE void multiplied_terms(float (&terms)[4], const Codes& weights, const uint32_t (&inputs)[4]) {
    constexpr int GROUPS = Tile<F>::groups;
    int totals[4] = {};
    if constexpr (F == FORMAT_Q2_K) {
        // Its codes have room for their multipliers, which leaves one group.
        uint32_t codes[4][2];
#pragma unroll
        for (int i = 0; i < 8; ++i)
            codes[i / 2][i % 2] = weights.codes[i / 2][i % 2] * weights.multiplier[i / 2][i % 2];
        add_group<1>(totals, codes, inputs, 0);
    } else {
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            int sums[4] = {};
            add_codes<F, ONCE>(sums, weights, inputs, group);
#pragma unroll
            for (int i = 0; i < 4; ++i) totals[i] += weights.multiplier[group][i / 2] * sums[i];
        }
    }
    FloatSums<0> offsets;
    if constexpr (Tile<F>::has_offset) {
#pragma unroll
        for (int j = 0; j < 4; ++j) mma_s8(offsets.bits, weights.offset_multiplier[j * GROUPS / 4], inputs[j]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const float scale = weights.block_scale[i / 2] * (1.f / (1 << Tile<F>::code_shift));
        if constexpr (Tile<F>::has_offset)
            terms[i] = fmaf(scale, float(totals[i]), offsets.times(i, weights.block_offset[i / 2]));
        else
            terms[i] = scale * float(totals[i]);
    }
}

/// Adds a decoded tile's products. `bytes` is the lane's share of row g's tile. `scales` points to those of rows 2t and
/// 2t + 1, and a second block's are `SCALE_STEP` floats further on. Unless `ONCE`, the weights meet other rows too.
template <Format F, bool ONCE, uint32_t SCALE_STEP>
DEVICE void accumulate(float (&total)[4], const Codes& weights, uint4 bytes, const float* scales) {
    constexpr int BLOCKS = input_blocks(F), GROUPS = Tile<F>::groups / BLOCKS;
    const uint32_t words[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
        const float2 pair = *reinterpret_cast<const float2*>(scales + block * SCALE_STEP);
        float terms[4];
        if constexpr (Tile<F>::has_multipliers)
            multiplied_terms<F, ONCE>(terms, weights, words);
        else if constexpr (has_codebook(F) && GROUPS == 4)
            halved_terms(terms, weights, words);
        else
            scaled_terms<F, ONCE, GROUPS>(terms, weights, words, block * GROUPS);
#pragma unroll
        for (int i = 0; i < 4; ++i) total[i] = fmaf(terms[i], i % 2 ? pair.y : pair.x, total[i]);
    }
}
