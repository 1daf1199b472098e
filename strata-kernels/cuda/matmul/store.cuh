// Writes a warp's sums for a strip straight from its registers to a product's output.
//
// A warp's store covers whole sectors of four rows, which L2 merges, so a detour through shared memory would only add
// barriers.
#pragma once

#include "common/math.cuh"
#include "strata.h"

/// A lane's first row and output, and where its sums end.
struct Corner {
    uint32_t row;
    uint32_t output;
    uint32_t rows;
    uint32_t outputs;
};

DEVICE void store_pair(Activation* to, float a, float b) { *reinterpret_cast<uint32_t*>(to) = pack_halves(a, b); }

DEVICE void store_pair(float* to, float a, float b) { *reinterpret_cast<float2*>(to) = {a, b}; }

DEVICE void store_one(Activation* to, float value) { *to = to_activation(value); }

DEVICE void store_one(float* to, float value) { *to = value; }

template <typename T, int GROUPS>
DEVICE void store(T* output, Corner at, const float (&sums)[GROUPS][4]) {
    T* const first = output + size_t(at.row) * at.outputs + at.output;
    const auto each_row = [&](auto write) {
#pragma unroll
        for (uint32_t i = 0; i < 2 * GROUPS; ++i) {
            const uint32_t row = i / 2 * 8 + i % 2;
            if (at.row + row < at.rows)
                write(first + size_t(row) * at.outputs, sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]);
        }
    };
    // Rows of an odd length leave pairs unaligned.
    if (at.outputs % 2 == 0)
        each_row([](T* to, float a, float b) { store_pair(to, a, b); });
    else
        each_row([&](T* to, float a, float b) {
            store_one(to, a);
            if (at.output + 1 < at.outputs) store_one(to + 1, b);
        });
}
