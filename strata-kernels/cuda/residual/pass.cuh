// One pass over the residual in prefill, which adds a block's output to the streams, takes the norm that the next mix
// needs, or both. The residual is the largest thing that a layer touches, so doing both at once spares reading it
// again.
#pragma once

#include <type_traits>

#include "common/launch.cuh"

/// A *quad* is four neighbouring values. In one *sweep* along a row, a thread takes this many from each stream.
constexpr uint32_t ROW_QUADS = 2;
constexpr uint32_t MOST_ROW_THREADS = 512;

DEVICE float4 add_scaled(float4 sum, float factor, float4 v) {
    return {fmaf(factor, v.x, sum.x), fmaf(factor, v.y, sum.y), fmaf(factor, v.z, sum.z), fmaf(factor, v.w, sum.w)};
}

/// The addend of a pass that only takes the norm.
struct NoAddend {};

/// One block a row. All its threads call `addend(row, columns, y)`, which sets each `y[i]` to the quad to add at
/// `columns[i]`.
template <typename Addend>
__global__ void __launch_bounds__(MOST_ROW_THREADS, 2)
    pass_over_rows(const __grid_constant__ Residual residual, uint32_t width, const __grid_constant__ Addend addend) {
    __shared__ float warp_squares[MOST_ROW_THREADS / WARP][STREAMS];
    const uint32_t row = blockIdx.x, count = residual.stream_count, sweep = 4 * ROW_QUADS * blockDim.x;
    float* const streams = residual.streams + size_t(row) * count * width;
    float4 values[ROW_QUADS][STREAMS];
    uint32_t first = 0;
    const auto column = [&](uint32_t quad) { return first + 4 * (quad * blockDim.x + threadIdx.x); };
    const auto each_quad = [&](auto visit) {
#pragma unroll
        for (uint32_t quad = 0; quad < ROW_QUADS; ++quad)
#pragma unroll
            for (uint32_t c = 0; c < STREAMS; ++c)
                if (column(quad) < width && c < count) visit(values[quad][c], quad, c, c * width + column(quad));
    };
    const auto load = [&] {
        each_quad(
            [&](float4& value, uint32_t, uint32_t, uint32_t at) { value = *reinterpret_cast<float4*>(streams + at); });
    };
    wait_for_inputs();

    // Update the streams, and sum their squares.
    float squares[STREAMS] = {};
    for (;; first += sweep) {
        if constexpr (std::is_same_v<Addend, NoAddend>) {
            load();
        } else {
            uint32_t columns[ROW_QUADS];
#pragma unroll
            for (uint32_t quad = 0; quad < ROW_QUADS; ++quad) columns[quad] = min(column(quad), width - 4);
            float4 y[ROW_QUADS];
            addend(row, columns, y);
            float gates[STREAMS];
#pragma unroll
            for (uint32_t c = 0; c < STREAMS; ++c)
                gates[c] = residual.gates && c < count ? residual.gates[row * count + c] : 1.f;
            load();
            each_quad([&](float4& value, uint32_t quad, uint32_t c, uint32_t at) {
                *reinterpret_cast<float4*>(streams + at) = value = add_scaled(value, gates[c], y[quad]);
            });
        }
        each_quad([&](const float4& v, uint32_t, uint32_t c, uint32_t) {
            squares[c] = fmaf(v.x, v.x, fmaf(v.y, v.y, fmaf(v.z, v.z, fmaf(v.w, v.w, squares[c]))));
        });
        if (first + sweep >= width) break;
    }

    // Find each stream's scale.
    const StreamNorm& norm = residual.next_norm;
    if (!norm.output) return;
    const uint32_t lane = threadIdx.x % WARP;
#pragma unroll
    for (uint32_t c = 0; c < STREAMS; ++c)
        if (const float sum = warp_sum(squares[c]); lane == 0) warp_squares[threadIdx.x / WARP][c] = sum;
    __syncthreads();  // Every warp's sums are written before any are read.
    float total = 0.f, scales[STREAMS];
    for (uint32_t warp = 0; warp < blockDim.x / WARP; ++warp) total += warp_squares[warp][lane % STREAMS];
#pragma unroll
    for (uint32_t c = 0; c < STREAMS; ++c) scales[c] = __shfl_sync(~0u, rsqrtf(total / float(width) + norm.epsilon), c);

    // Store the norm, going backwards: the last sweep is still in registers, and for most models it is the only one.
    for (;; first -= sweep, load()) {
        each_quad([&](const float4& v, uint32_t, uint32_t c, uint32_t at) {
            const float4 w = *reinterpret_cast<const float4*>(norm.weight + at);
            const float scale = scales[c];
            store_activations(norm.output + size_t(row) * STREAMS * width + at,
                              {v.x * scale * w.x, v.y * scale * w.y, v.z * scale * w.z, v.w * scale * w.w});
        });
        if (first == 0) break;
    }
}

template <typename Addend>
void start_residual_pass(const Residual& residual, uint32_t rows, uint32_t width, const Addend& addend,
                         Launch& launch) {
    const uint32_t threads = min(divide_up(width, 4 * ROW_QUADS * WARP) * WARP, MOST_ROW_THREADS);
    start(launch, pass_over_rows<Addend>, {rows, threads}, residual, width, addend);
}

/// Takes `residual.next_norm` of the streams as they are.
void normalise_streams(const Residual& residual, uint32_t rows, uint32_t width, Launch& launch);
