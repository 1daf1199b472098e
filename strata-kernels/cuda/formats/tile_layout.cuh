// What each format's tiles hold. `src/pack/write.rs` writes this layout.
#pragma once

#include "common/ptx.cuh"
#include "strata.h"

enum class Coding {
    FLOAT,
    /// Integers from zero, with an offset for each group.
    UNSIGNED,
    /// Integers in two's complement.
    CENTRED,
    /// Nibbles that choose among 16 levels.
    LEVELS,
    /// Indices that choose several weights at once.
    VECTORS,
};

/// The lines of `codebooks/levels.inc`.
enum class Levels { IQ4, FP4, IQ1, IQ2, IQ3_XXS, IQ3_S };

struct TileLayout {
    Coding coding;
    /// Of a float or a code; for vectors, the 32-bit planes that hold indices.
    int bits;
    int groups;
    /// What one output has in each tile, and for each four tiles at the strip's end. NVFP4_SCALED has those last
    /// bytes once, for the whole strip.
    int code_words;
    int scale_bytes;
    int block_scale_bytes;
    Levels levels = Levels::IQ4;
};

// clang-format off
#define FOR_EACH_FORMAT(X)                              \
    X(F32,     FLOAT,   32, 1, 64, 0, 0)                  \
    X(F16,     FLOAT,   16, 1, 32, 0, 0)                  \
    X(BF16,    FLOAT,   16, 1, 32, 0, 0)                  \
    X(Q2_0,    CENTRED,  2, 1,  4, 2, 0)                  \
    X(Q4_0,    CENTRED,  4, 2,  8, 4, 0)                  \
    X(Q4_1,    UNSIGNED, 4, 2,  8, 8, 0)                  \
    X(Q5_0,    CENTRED,  5, 2, 10, 4, 0)                  \
    X(Q5_1,    UNSIGNED, 5, 2, 10, 8, 0)                  \
    X(Q8_0,    CENTRED,  8, 2, 16, 4, 0)                  \
    X(Q2_K,    UNSIGNED, 2, 4,  4, 4, 4)                  \
    X(Q3_K,    CENTRED,  3, 1,  6, 3, 2)                  \
    X(Q4_K,    UNSIGNED, 4, 2,  8, 4, 4)                  \
    X(Q5_K,    UNSIGNED, 5, 2, 10, 4, 4)                  \
    X(Q6_K,    CENTRED,  6, 4, 12, 4, 2)                  \
    X(IQ4_NL,  LEVELS,   4, 2,  8, 4, 0, Levels::IQ4)     \
    X(IQ4_XS,  LEVELS,   4, 2,  8, 2, 2, Levels::IQ4)     \
    X(MXFP4,   LEVELS,   4, 2,  8, 2, 0, Levels::FP4)     \
    X(NVFP4,   LEVELS,   4, 4,  8, 4, 0, Levels::FP4)     \
    X(NVFP4_SCALED, LEVELS, 4, 4, 8, 4, 4, Levels::FP4)   \
    X(IQ1_S,   VECTORS,  2, 2,  2, 4, 2, Levels::IQ1)     \
    X(IQ1_M,   VECTORS,  2, 4,  3, 1, 4, Levels::IQ1)     \
    X(IQ2_XXS, VECTORS,  2, 2,  4, 0, 2, Levels::IQ2)     \
    X(IQ2_XS,  VECTORS,  2, 4,  4, 2, 2, Levels::IQ2)     \
    X(IQ2_S,   VECTORS,  2, 4,  4, 4, 2, Levels::IQ2)     \
    X(IQ3_XXS, VECTORS,  4, 2,  6, 0, 2, Levels::IQ3_XXS) \
    X(IQ3_S,   VECTORS,  4, 2,  6, 3, 2, Levels::IQ3_S)
// clang-format on

__host__ __device__ constexpr TileLayout layout_of(Format format) {
#define LAYOUT_CASE(name, coding, ...) \
    if (format == FORMAT_##name) return {Coding::coding, __VA_ARGS__};
    FOR_EACH_FORMAT(LAYOUT_CASE)
#undef LAYOUT_CASE
    return {};
}

/// A bit for each format.
using FormatSet = uint64_t;
constexpr FormatSet ALL_FORMATS = ~FormatSet(0);

template <typename... Formats>
__host__ __device__ constexpr FormatSet set_of(Formats... formats) {
    return (FormatSet(0) | ... | (FormatSet(1) << formats));
}

constexpr FormatSet FLOATS = set_of(FORMAT_F32, FORMAT_F16, FORMAT_BF16);
/// The formats whose own blocks have 32 weights or fewer.
constexpr FormatSet SHORT_BLOCKS = set_of(FORMAT_Q4_0, FORMAT_Q4_1, FORMAT_Q5_0, FORMAT_Q5_1, FORMAT_Q8_0,
                                          FORMAT_IQ4_NL, FORMAT_MXFP4, FORMAT_NVFP4, FORMAT_NVFP4_SCALED);
/// The formats whose indices choose several weights at once.
constexpr FormatSet CODEBOOK_FORMATS =
    set_of(FORMAT_IQ1_S, FORMAT_IQ1_M, FORMAT_IQ2_XXS, FORMAT_IQ2_XS, FORMAT_IQ2_S, FORMAT_IQ3_XXS, FORMAT_IQ3_S);
constexpr uint32_t MAX_INPUT_BLOCKS = 2, INPUT_FORMS = 4;

__host__ __device__ constexpr bool is_float(Format format) { return FLOATS & set_of(format); }

/// How many blocks of 8-bit activations one tile of a format meets. Floats meet none, but f16. Naming a `SET` that
/// holds the format spares a kernel the cases that it cannot have.
template <FormatSet SET = ALL_FORMATS>
__host__ __device__ constexpr uint32_t input_blocks(Format format) {
    return SET & FLOATS && is_float(format) ? 0 : SET & SHORT_BLOCKS && SHORT_BLOCKS & set_of(format) ? 2 : 1;
}

template <FormatSet SET = ALL_FORMATS>
__host__ __device__ constexpr bool has_codebook(Format format) {
    return SET & CODEBOOK_FORMATS && CODEBOOK_FORMATS & set_of(format);
}

/// Formats with the same number here can multiply the same prepared input. Codebooks have an order of their own.
template <FormatSet SET = ALL_FORMATS>
__host__ __device__ constexpr uint32_t input_form(Format format) {
    return has_codebook<SET>(format) ? INPUT_FORMS - 1 : input_blocks<SET>(format);
}

/// Calls `body.operator()<F>()` with `format`, which is in `SET`, as the constant `F`, on the host or the device.
#pragma nv_exec_check_disable
template <FormatSet SET = ALL_FORMATS, typename Body>
__host__ __device__ __forceinline__ void dispatch_format(Format format, Body&& body) {
    switch (format) {
#define DISPATCH_CASE(name, ...)                                                              \
    case FORMAT_##name:                                                                       \
        if constexpr (SET & set_of(FORMAT_##name)) body.template operator()<FORMAT_##name>(); \
        return;
        FOR_EACH_FORMAT(DISPATCH_CASE)
#undef DISPATCH_CASE
    }
}

/// Levels `4 word` to `4 word + 3`, each times `factor` plus `addend`, as signed bytes.
__host__ __device__ constexpr uint32_t level_word(Levels levels, int word, int factor = 1, int addend = 0) {
    constexpr int all[] = {
#include "formats/codebooks/levels.inc"
    };
    uint32_t bytes = 0;
    for (int b = 0; b < 4; ++b)
        bytes |= uint32_t((all[16 * int(levels) + 4 * word + b] * factor + addend) & 255) << 8 * b;
    return bytes;
}
