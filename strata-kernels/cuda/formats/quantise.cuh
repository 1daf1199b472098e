// Activations as blocks of 64 signed bytes and a scale, interleaved as the integer MMA reads them.
//
// Byte 16 t + 4 j + b of a block holds input 16 j + 2 t + b % 2 + 8 (b / 2), so a lane reads its 16 bytes at once.
#pragma once

#include "common/slice.cuh"

/// Neighbouring lanes that share a block. Each brings a slice.
constexpr int BLOCK_LANES = 8;

/// How a block's values become codes, given the largest magnitude among them.
struct Quantiser {
    float factor;
    float scale;

    DEVICE Quantiser(float largest)
        : factor(largest < 1e-30f ? 0.f : divide_normal(127.f, largest)), scale(divide_normal(largest, 127.f)) {}

    /// Two codes in the low half of a word.
    DEVICE uint32_t pair(float first, float second) const {
        return __byte_perm(__float_as_uint(first * factor + ROUNDER), __float_as_uint(second * factor + ROUNDER), 0x40);
    }
};

/// Quantises one block with a whole warp, two values a lane, which is the shorter chain of instructions.
DEVICE void quantise(float2 values, uint8_t* codes, float* scale) {
    const uint32_t lane = threadIdx.x % WARP;
    const Quantiser quantiser(__uint_as_float(warp_max(__float_as_uint(fmaxf(fabsf(values.x), fabsf(values.y))))));
    reinterpret_cast<uint16_t*>(codes)[lane % 4 * 8 + lane / 4] = uint16_t(quantiser.pair(values.x, values.y));
    if (lane == 0) *scale = quantiser.scale;
}

/// Quantises four blocks a warp, and all lanes call it. Those that are `active` write their block.
/// `for_wgmma` swaps t and j in the layout, as that instruction reads its inputs in order.
DEVICE void quantise(const Slice& slice, uint8_t* codes, float* scale, bool active = true, bool for_wgmma = false) {
    float largest = 0.f;
#pragma unroll
    for (const float value : slice.values) largest = fmaxf(largest, fabsf(value));
#pragma unroll
    for (int distance = 1; distance < BLOCK_LANES; distance *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
    const Quantiser quantiser(largest);
    const float* v = slice.values;
    const uint32_t low = __byte_perm(quantiser.pair(v[0], v[1]), quantiser.pair(v[2], v[3]), 0x5410);
    const uint32_t high = __byte_perm(quantiser.pair(v[4], v[5]), quantiser.pair(v[6], v[7]), 0x5410);

    // Two lanes hold a group of 16. The even one writes its words for t = 0 and 1, the odd one for t = 2 and 3.
    const uint32_t place = threadIdx.x % BLOCK_LANES, odd = place % 2;
    const uint32_t other = __shfl_xor_sync(~0u, odd ? low : high, 1);
    const uint32_t first = odd ? other : low, second = odd ? high : other;
    if (!active) return;
    uint32_t* words = reinterpret_cast<uint32_t*>(codes) + (for_wgmma ? 2 * place : 8 * odd + place / 2);
    words[0] = __byte_perm(first, second, 0x5410);
    words[for_wgmma ? 1 : 4] = __byte_perm(first, second, 0x7632);
    if (place == 0) *scale = quantiser.scale;
}
