// The tables of the formats whose indices choose several weights at once.
//
// A warp's 32 scattered reads take a turn of the first-level cache for each line that they touch, but only about four
// turns of shared memory. So kernels that use each decoded tile for few rows read from a copy there.
#pragma once

#include "common/math.cuh"
#include "formats/tile_layout.cuh"

static __device__ __align__(16) const uint32_t IQ1_VECTORS[2048] = {
#include "formats/codebooks/iq1.inc"
};
static __device__ __align__(16) const uint32_t IQ2_XXS_VECTORS[256] = {
#include "formats/codebooks/iq2_xxs.inc"
};
static __device__ __align__(16) const uint32_t IQ2_XS_VECTORS[512] = {
#include "formats/codebooks/iq2_xs.inc"
};
static __device__ __align__(16) const uint32_t IQ2_S_VECTORS[1024] = {
#include "formats/codebooks/iq2_s.inc"
};

/// Vectors of four, each as its four levels in bytes.
template <size_t COUNT>
struct alignas(16) LevelVectors {
    uint32_t words[COUNT] = {};

    /// `places` has a nibble for each weight.
    constexpr LevelVectors(Levels levels, const uint16_t (&places)[COUNT]) {
        const uint64_t all = level_word(levels, 0) | uint64_t(level_word(levels, 1)) << 32;
        for (size_t i = 0; i < 4 * COUNT; ++i)
            words[i / 4] |= uint32_t(all >> 8 * (places[i / 4] >> i % 4 * 4 & 7) & 255) << i % 4 * 8;
    }
};

constexpr uint16_t IQ3_XXS_PLACES[256] = {
#include "formats/codebooks/iq3_xxs.inc"
};
constexpr uint16_t IQ3_S_PLACES[512] = {
#include "formats/codebooks/iq3_s.inc"
};
static __device__ const LevelVectors<256> IQ3_XXS_VECTORS(Levels::IQ3_XXS, IQ3_XXS_PLACES);
static __device__ const LevelVectors<512> IQ3_S_VECTORS(Levels::IQ3_S, IQ3_S_PLACES);

#define FOR_EACH_CODEBOOK(X)    \
    X(IQ1_S, IQ1_VECTORS)       \
    X(IQ1_M, IQ1_VECTORS)       \
    X(IQ2_XXS, IQ2_XXS_VECTORS) \
    X(IQ2_XS, IQ2_XS_VECTORS)   \
    X(IQ2_S, IQ2_S_VECTORS)     \
    X(IQ3_XXS, IQ3_XXS_VECTORS) \
    X(IQ3_S, IQ3_S_VECTORS)

/// Where a format's table is read from. Formats without one ignore it.
struct Codebook {
    const uint8_t* memory;
    /// Where the table starts in `memory`. Decoders add it to their offsets for free.
    uint32_t origin;
    /// From one entry to the next.
    uint32_t stride = sizeof(uint32_t);

    /// The room for a table that is `spread`.
    static constexpr uint32_t SPREAD_BYTES = 64 * 1024;

    /// The entry whose index has byte `low_byte` of `lows` as its low bits. Its other bits are byte `high_byte` of
    /// `highs`, from bit `shift` on, and that byte has no others set.
    DEVICE uint32_t entry(uint32_t lows, uint32_t low_byte, uint32_t highs = 0, int high_byte = -1,
                          int shift = 0) const {
        const uint32_t unit = 256 * stride >> shift << (high_byte & 1) * 16;
        const uint32_t start = high_byte < 0   ? origin
                               : high_byte < 2 ? __dp2a_lo(unit, highs, origin)
                                               : __dp2a_hi(unit, highs, origin);
        return *reinterpret_cast<const uint32_t*>(memory + __dp4a(lows, stride << 8 * low_byte, start));
    }

    /// Zero for a format that is not in `SET`.
    template <FormatSet SET = ALL_FORMATS>
    static __host__ __device__ constexpr uint32_t bytes(Format format) {
#define BYTES_CASE(name, table) \
    if (SET & set_of(FORMAT_##name) && format == FORMAT_##name) return sizeof table;
        FOR_EACH_CODEBOOK(BYTES_CASE)
#undef BYTES_CASE
        return 0;
    }

    static DEVICE Codebook global(Format format) {
#define GLOBAL_CASE(name, table) \
    if (format == FORMAT_##name) return {reinterpret_cast<const uint8_t*>(&table)};
        FOR_EACH_CODEBOOK(GLOBAL_CASE)
#undef GLOBAL_CASE
        return {};
    }

    /// Copies the table to `origin` in the dynamic shared memory. The whole block calls it, and a barrier follows.
    template <FormatSet SET = ALL_FORMATS>
    static DEVICE Codebook copy(Format format, uint32_t origin) {
#pragma unroll 1
        for (uint32_t at = 16 * threadIdx.x; at < bytes<SET>(format); at += 16 * blockDim.x)
            *reinterpret_cast<uint4*>(dynamic_shared() + origin + at) =
                *reinterpret_cast<const uint4*>(global(format).memory + at);
        return {dynamic_shared(), origin};
    }

    /// Whether there is room for enough copies of a table that lanes seldom meet in a bank.
    static __host__ __device__ constexpr bool can_spread(Format format) {
        return has_codebook(format) && bytes(format) * (WARP / 2) <= SPREAD_BYTES;
    }

    /// As `copy`, but with each entry repeated across the banks, where each lane or two have a copy of their own.
    template <FormatSet SET>
    static DEVICE Codebook spread(Format format, uint32_t origin) {
        const uint32_t entries = bytes<SET>(format) / sizeof(uint32_t), shift = entries > 512 ? 2 : 3,
                       stride = 16 << shift;
        const uint32_t* table = reinterpret_cast<const uint32_t*>(global(format).memory);
        constexpr uint32_t IN_FLIGHT = 8;
#pragma unroll 1
        for (uint32_t first = threadIdx.x; first < entries << shift; first += IN_FLIGHT * blockDim.x) {
            uint32_t words[IN_FLIGHT];
#pragma unroll
            for (uint32_t i = 0; i < IN_FLIGHT; ++i) words[i] = table[(first + i * blockDim.x) >> shift & entries - 1];
#pragma unroll
            for (uint32_t i = 0, at = first; i < IN_FLIGHT; ++i, at += blockDim.x)
                if (at < entries << shift)
                    reinterpret_cast<uint4*>(dynamic_shared() + origin)[at] = {words[i], words[i], words[i], words[i]};
        }
        return {dynamic_shared(), origin + (4 * threadIdx.x & stride - 1), stride};
    }

    /// Whether two formats read one table. A second copy of IQ1's can be too much for Turing.
    template <FormatSet SET = ALL_FORMATS>
    static __host__ __device__ constexpr bool share_table(Format first, Format second) {
        constexpr FormatSet IQ1 = set_of(FORMAT_IQ1_S, FORMAT_IQ1_M);
        return first == second || ((SET & IQ1) == IQ1 && set_of(first, second) == IQ1);
    }

    /// The room for an expert's gate and up, which share a copy if they can.
    static __host__ __device__ constexpr uint32_t pair_bytes(Format gate, Format up) {
        return bytes(gate) + (share_table(gate, up) ? 0 : bytes(up));
    }

    /// From the first of a pair, the second.
    template <FormatSet SET>
    DEVICE Codebook second(Format first, Format second) const {
        return {memory, origin + (share_table<SET>(first, second) ? 0 : bytes<SET>(first))};
    }

    /// As `copy` for both, and gives one of them.
    template <FormatSet SET = ALL_FORMATS>
    static DEVICE Codebook copy_pair(Format gate, Format up, bool wants_up, uint32_t origin) {
        copy<SET>(gate, origin);
        const uint32_t up_offset = share_table<SET>(gate, up) ? 0 : bytes<SET>(gate);
        if (!share_table<SET>(gate, up)) copy<SET>(up, origin + up_offset);
        return {dynamic_shared(), origin + (wants_up ? up_offset : 0)};
    }
};
