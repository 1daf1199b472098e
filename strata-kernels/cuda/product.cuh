// The integer contract on tensor cores: one tile of weights times one block each of eight rows.
//
// A lane's sums are for (output 2g, row 2t), (2g, 2t + 1), (2g + 1, 2t) and (2g + 1, 2t + 1).
#pragma once

#include "math.cuh"
#include "tile.cuh"

/// The exact sums of one group of weights, as floats offset by `ROUNDER`, which spares a conversion.
template <int GROUPS>
DEVICE void group_sums(float (&sums)[4], const uint32_t (&codes)[4][2], const uint32_t (&block)[4], int group) {
    int integers[4] = {ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS};
    if constexpr (GROUPS == 4) {
        mma_s8(integers, codes[group], block[group]);
    } else {
#pragma unroll
        for (int j = group * 4 / GROUPS; j < (group + 1) * 4 / GROUPS; j += 2)
            mma_s8(integers, codes[j], codes[j + 1], block[j], block[j + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = __int_as_float(integers[i]);
}

/// Adds a decoded tile's products. `bytes` is the lane's share of row g's block, and `scales` are those of rows 2t and
/// 2t + 1. What depends on the weights alone is computed once when calls for several row tiles are unrolled.
template <Format F>
DEVICE void accumulate(float (&total)[4], const Codes& weights, uint4 bytes, float2 scales) {
    constexpr int GROUPS = Tile<F>::groups;
    const uint32_t block[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
    float term[4], sums[4];
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
        group_sums<GROUPS>(sums, weights.codes, block, group);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            // A scale has at most 22 significant bits, so its product with ROUNDER is exact and this is scale * sum.
            const float scale = weights.scale[group][i / 2];
            term[i] = group == 0 ? fmaf(sums[i], scale, -ROUNDER * scale) : fmaf(scale, sums[i] - ROUNDER, term[i]);
        }
    }
    if constexpr (Tile<F>::has_offset) {
        // Tensor cores have time to spare, so they add up the activations too.
        constexpr uint32_t ONES = 0x01010101;
        const uint32_t ones[4][2] = {{ONES, ONES}, {ONES, ONES}, {ONES, ONES}, {ONES, ONES}};
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            group_sums<GROUPS>(sums, ones, block, group);
#pragma unroll
            for (int i = 0; i < 4; ++i) term[i] = fmaf(weights.offset[group][i / 2], sums[i % 2] - ROUNDER, term[i]);
        }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) total[i] = fmaf(term[i], i % 2 ? scales.y : scales.x, total[i]);
}
