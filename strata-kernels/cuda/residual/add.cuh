// How the last kernel of a block adds a generated row's output to the residual.
#pragma once

#include "common/math.cuh"
#include "strata.h"

/// One place in each of a row's streams. Loading it early keeps a round trip out of the write.
struct StreamValues {
    float* place;
    float gates[STREAMS];
    float old[STREAMS];

    static DEVICE StreamValues load(const Residual& residual, size_t row, uint32_t index, uint32_t width) {
        StreamValues values{residual.streams + row * residual.stream_count * width + index};
#pragma unroll
        for (uint32_t c = 0; c < STREAMS; ++c) {
            if (c >= residual.stream_count) break;
            values.gates[c] = residual.gates ? residual.gates[row * residual.stream_count + c] : 1.f;
            values.old[c] = values.place[c * width];
        }
        return values;
    }

    DEVICE void add(const Residual& residual, uint32_t width, float value) const {
#pragma unroll
        for (uint32_t c = 0; c < STREAMS; ++c)
            if (c < residual.stream_count) place[c * width] = fmaf(gates[c], value, old[c]);
    }
};
