// A tile's 64 activations as signed bytes, interleaved as the integer MMA reads them. They form one block with one
// scale, or two of 32.
#pragma once

#include "common/slice.cuh"

/// Neighbouring lanes that share a tile. Each brings a slice.
constexpr int TILE_LANES = 8;

/// Which input byte `16 t + 4 j + b` of a tile holds. Lane `t` of a quad reads its 16 bytes at once.
enum class Order : uint8_t {
    /// `16 j + 2 t + b % 2 + 8 (b / 2)`, as a pack's codes are.
    PAIRS,
    /// The same with `t` and `j` swapped, since wgmma reads its inputs in order.
    WGMMA,
    /// `32 (j / 2) + 8 t + 4 (j % 2) + b`, so that a lane multiplies the vectors that it has looked up in a codebook.
    VECTORS,
};

/// Where a tile goes.
struct QuantisedTile {
    uint8_t* codes;
    float* scale;
    uint32_t blocks;
    /// From the first block's scale to the second's.
    uint32_t scale_step;
    Order order;
};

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

/// Quantises one tile with a whole warp, two values a lane, which is the shorter chain of instructions. Not for wgmma.
DEVICE void quantise(float2 values, QuantisedTile to) {
    const uint32_t lane = threadIdx.x % WARP, own = __float_as_uint(larger_magnitude(values.x, values.y));
    const bool is_second = to.blocks == 2 && lane >= WARP / 2;
    const uint32_t first = warp_max(is_second ? 0 : own), second = warp_max(is_second ? own : 0);
    const Quantiser quantiser(__uint_as_float(is_second ? second : first));
    const uint32_t place =
        to.order == Order::VECTORS ? lane / 4 % 4 * 8 + lane / 16 * 4 + lane % 4 : lane % 4 * 8 + lane / 4;
    reinterpret_cast<uint16_t*>(to.codes)[place] = uint16_t(quantiser.pair(values.x, values.y));
    if (lane == is_second * (WARP / 2)) to.scale[is_second * to.scale_step] = quantiser.scale;
}

/// Quantises four tiles a warp, and all lanes call it. Those that are `active` write their tile.
DEVICE void quantise(const Slice& slice, QuantisedTile to, bool active) {
    float largest = 0.f;
#pragma unroll
    for (const float value : slice.values) largest = larger_magnitude(largest, value);
#pragma unroll
    for (int distance = 1; distance < TILE_LANES; distance *= 2) {
        const float other = __shfl_xor_sync(~0u, largest, distance);
        if (2 * distance < TILE_LANES || to.blocks == 1) largest = larger_magnitude(largest, other);
    }
    const Quantiser quantiser(largest);
    const float* v = slice.values;
    const uint32_t low = __byte_perm(quantiser.pair(v[0], v[1]), quantiser.pair(v[2], v[3]), 0x5410);
    const uint32_t high = __byte_perm(quantiser.pair(v[4], v[5]), quantiser.pair(v[6], v[7]), 0x5410);

    // In pairs, two lanes hold a group of 16. The even one writes its words for t = 0 and 1, the odd one for 2 and 3.
    const uint32_t place = threadIdx.x % TILE_LANES, odd = place % 2;
    const uint32_t other = __shfl_xor_sync(~0u, odd ? low : high, 1);
    const uint32_t first = odd ? other : low, second = odd ? high : other;
    if (!active) return;
    if (to.order == Order::VECTORS) {
        reinterpret_cast<uint2*>(to.codes)[place % 4 * 2 + place / 4] = {low, high};
    } else {
        const bool for_wgmma = to.order == Order::WGMMA;
        uint32_t* words = reinterpret_cast<uint32_t*>(to.codes) + (for_wgmma ? 2 * place : 8 * odd + place / 2);
        words[0] = __byte_perm(first, second, 0x5410);
        words[for_wgmma ? 1 : 4] = __byte_perm(first, second, 0x7632);
    }
    if (place == 0) to.scale[0] = quantiser.scale;
    if (place == TILE_LANES / 2 && to.blocks == 2) to.scale[to.scale_step] = quantiser.scale;
}
