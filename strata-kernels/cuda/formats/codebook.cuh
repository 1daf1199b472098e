// The tables of the formats whose indices choose several weights at once.
//
// A warp's 32 scattered reads take a turn of the first-level cache for each line that they touch, but only about four
// turns of shared memory. So kernels that use each decoded tile for few rows read from a copy there.
#pragma once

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
static __device__ __align__(16) const uint16_t IQ3_XXS_VECTORS[256] = {
#include "formats/codebooks/iq3_xxs.inc"
};
static __device__ __align__(16) const uint16_t IQ3_S_VECTORS[512] = {
#include "formats/codebooks/iq3_s.inc"
};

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
    if (format == FORMAT_##name) return {reinterpret_cast<const uint8_t*>(table)};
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

    /// The room for an expert's gate and up, which share a copy if they can.
    static __host__ __device__ constexpr uint32_t pair_bytes(Format gate, Format up) {
        return bytes(gate) + (gate == up ? 0 : bytes(up));
    }

    /// As `copy` for both, and gives one of them.
    template <FormatSet SET = ALL_FORMATS>
    static DEVICE Codebook copy_pair(Format gate, Format up, bool wants_up, uint32_t origin) {
        copy<SET>(gate, origin);
        const uint32_t up_offset = gate == up ? 0 : bytes<SET>(gate);
        if (gate != up) copy<SET>(up, origin + up_offset);
        return {dynamic_shared(), origin + (wants_up ? up_offset : 0)};
    }
};
