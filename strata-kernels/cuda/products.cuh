// The operations that multiply by weights have one set of kernels for each kind of row.
#pragma once

#include "launch.cuh"

void project_generated(const Project& op, Launch& launch);
void project_prompt(const Project& op, Launch& launch);

void mix_generated(const Mix& op, Launch& launch);
void mix_prompt(const Mix& op, Launch& launch);

/// Takes any number of rows.
void experts_generated(const Experts& op, Launch& launch);
void experts_prompt(const Experts& op, Launch& launch);

__host__ __device__ constexpr bool is_float(Format format) {
    return format == FORMAT_F32 || format == FORMAT_F16 || format == FORMAT_BF16;
}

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
