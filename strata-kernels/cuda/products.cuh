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

/// Adds `value` to place `index` of each of a row's streams. The loads come first, so they share one round trip.
DEVICE void add_to_residual(const Residual& residual, size_t row, uint32_t index, uint32_t width, float value) {
    float* streams = residual.streams + row * residual.stream_count * width + index;
    float gates[STREAMS], old[STREAMS];
#pragma unroll
    for (uint32_t c = 0; c < STREAMS; ++c) {
        if (c >= residual.stream_count) break;
        gates[c] = residual.gates ? residual.gates[row * residual.stream_count + c] : 1.f;
        old[c] = streams[c * width];
    }
#pragma unroll
    for (uint32_t c = 0; c < STREAMS; ++c)
        if (c < residual.stream_count) streams[c * width] = fmaf(gates[c], value, old[c]);
}
