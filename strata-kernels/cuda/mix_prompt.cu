// `Mix` for prompt rows: the norm, `down` with `inject` in separate sums, their activations, and `up`, whose epilogue
// gates and averages the streams so that the gates never reach memory.
#include "dense_prompt.cuh"
#include "products.cuh"

namespace {

constexpr int THREADS = 256;
/// `down` has few outputs and long rows, so only cutting its sums fills the GPU.
constexpr uint32_t DOWN_SPLITS = 4;

/// One block of `NORM_THREADS` a stream of a row.
constexpr int NORM_THREADS = 128;

__global__ void __launch_bounds__(NORM_THREADS) normalise_streams(Mix op, Activation* normalised) {
    // Streams up to 2,560 wide stay in registers between the two passes; the rest of a wider one is read twice.
    constexpr uint32_t HELD = 5;
    __shared__ float warp_squares[NORM_THREADS / WARP];
    const uint32_t width = op.down.inputs / STREAMS, quads = width / 4;
    const float4* values = reinterpret_cast<const float4*>(op.streams) + size_t(blockIdx.x) * quads;
    const float4* weights = reinterpret_cast<const float4*>(op.norm) + blockIdx.x % STREAMS * quads;
    uint2* output = reinterpret_cast<uint2*>(normalised) + size_t(blockIdx.x) * quads;
    wait_for_inputs();
    float4 held[HELD];
#pragma unroll
    for (uint32_t i = 0, at = threadIdx.x; i < HELD; ++i, at += NORM_THREADS)
        held[i] = at < quads ? values[at] : float4{};
    const auto each_quad = [&](auto visit) {
        uint32_t at = threadIdx.x;
#pragma unroll
        for (uint32_t i = 0; i < HELD; ++i, at += NORM_THREADS)
            if (at < quads) visit(at, held[i]);
        for (; at < quads; at += NORM_THREADS) visit(at, values[at]);
    };
    float squares = 0.f;
    each_quad(
        [&](uint32_t, float4 v) { squares = fmaf(v.x, v.x, fmaf(v.y, v.y, fmaf(v.z, v.z, fmaf(v.w, v.w, squares)))); });
    squares = warp_sum(squares);
    if (threadIdx.x % WARP == 0) warp_squares[threadIdx.x / WARP] = squares;
    __syncthreads();
    squares = 0.f;
    for (const float part : warp_squares) squares += part;
    const float scale = rsqrtf(squares / float(width) + op.epsilon);
    each_quad([&](uint32_t at, float4 v) {
        const float4 w = weights[at];
        output[at] = {pack_halves(v.x * scale * w.x, v.y * scale * w.y),
                      pack_halves(v.z * scale * w.z, v.w * scale * w.w)};
    });
}

/// The mean over the streams of a product that was made in `splits` sums, `step` apart.
DEVICE float4 mean_product(const float* sums, uint32_t splits, size_t step) {
    float4 total{};
#pragma unroll 4
    for (uint32_t split = 0; split < splits; ++split) {
        const float4 part = *reinterpret_cast<const float4*>(sums + split * step);
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    return {total.x / STREAMS, total.y / STREAMS, total.z / STREAMS, total.w / STREAMS};
}

/// A thread takes four of `down`'s outputs, or a row's four write gates.
__global__ void __launch_bounds__(THREADS)
    activate(Mix op, const float* down, const float* inject, uint32_t splits, Activation* low_rank) {
    const size_t at = 4 * (size_t(blockIdx.x) * THREADS + threadIdx.x);
    const size_t values = size_t(op.rows) * op.down.outputs, gates = size_t(op.rows) * op.inject.outputs;
    wait_for_inputs();
    if (at < values) {
        const float4 v = mean_product(down + at, splits, values);
        *reinterpret_cast<uint2*>(low_rank + at) = {pack_halves(fast_silu(v.x), fast_silu(v.y)),
                                                    pack_halves(fast_silu(v.z), fast_silu(v.w))};
    } else if (at - values < gates) {
        const float4 v = mean_product(inject + (at - values), splits, gates);
        *reinterpret_cast<float4*>(op.gates + (at - values)) = {2.f * fast_sigmoid(v.x), 2.f * fast_sigmoid(v.y),
                                                                2.f * fast_sigmoid(v.z), 2.f * fast_sigmoid(v.w)};
    }
}

/// The gates of 64 rows at a time pass through shared memory, to threads that each take eight values of a row.
struct GatedAverage {
    static constexpr uint32_t PASS_ROWS = DENSE_THREADS / 4;
    /// Pieces of 16 bytes in a row of gates: two a strip.
    static constexpr uint32_t PIECES = 2 * DENSE_WARPS;
    static constexpr size_t SHARED_BYTES = PASS_ROWS * PIECES * sizeof(uint4);

    const Activation* normalised;
    Activation* output;

    /// Swizzled so that neither the writes, to every second row, nor the reads, of every fourth piece, share banks.
    DEVICE static uint4* gates_at(uint32_t row, uint32_t piece) {
        return reinterpret_cast<uint4*>(dynamic_shared()) + row * PIECES + (piece ^ row % 8 ^ piece / 8 * 2);
    }

    template <int GROUPS>
    DEVICE void operator()(const Dense& dense, const Patch& patch, const Strip&, const float (&sums)[GROUPS][4]) const {
        constexpr uint32_t PASSES = 8 * GROUPS / PASS_ROWS;
        const uint32_t warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
        const uint32_t width = dense.parts[0].outputs / STREAMS;
        const uint32_t column = patch.first_strip * STRIP_ROWS / STREAMS + 8 * t,
                       first_row = patch.first_row + threadIdx.x / 4;
        alignas(16) uint32_t values[PASSES][STREAMS][4];
#pragma unroll
        for (uint32_t pass = 0; pass < PASSES; ++pass) {
            const size_t row = min(first_row + pass * PASS_ROWS, dense.input.rows - 1);
#pragma unroll
            for (uint32_t stream = 0; stream < STREAMS; ++stream)
                *reinterpret_cast<uint4*>(values[pass][stream]) = *reinterpret_cast<const uint4*>(
                    normalised + (row * STREAMS + stream) * width + min(column, width - 8));
        }
#pragma unroll
        for (uint32_t pass = 0; pass < PASSES; ++pass) {
            // The previous pass must have read its gates.
            sync_multipliers();
#pragma unroll
            for (uint32_t i = 0; i < PASS_ROWS / 4; ++i) {
                const float(&sum)[4] = sums[pass * PASS_ROWS / 8 + i / 2];
                reinterpret_cast<uint32_t*>(gates_at(i / 2 * 8 + 2 * t + i % 2, 2 * warp + g / 4))[g % 4] =
                    pack_halves(fast_sigmoid(sum[i % 2]), fast_sigmoid(sum[i % 2 + 2]));
            }
            sync_multipliers();
            alignas(16) uint32_t averages[4];
#pragma unroll
            for (uint32_t pair = 0; pair < 4; ++pair) {
                const uint4 gates = *gates_at(threadIdx.x / 4, 4 * t + pair);
                const float2 even[] = {unpack_halves(gates.x), unpack_halves(gates.y)};
                const float2 odd[] = {unpack_halves(gates.z), unpack_halves(gates.w)};
                float2 total{};
#pragma unroll
                for (uint32_t stream = 0; stream < STREAMS; ++stream) {
                    const float2 value = unpack_halves(values[pass][stream][pair]);
                    total.x = fmaf(stream % 2 ? even[stream / 2].y : even[stream / 2].x, value.x, total.x);
                    total.y = fmaf(stream % 2 ? odd[stream / 2].y : odd[stream / 2].x, value.y, total.y);
                }
                averages[pair] = pack_halves(total.x / STREAMS, total.y / STREAMS);
            }
            const size_t row = first_row + pass * PASS_ROWS;
            if (row < dense.input.rows && column < width)
                *reinterpret_cast<uint4*>(output + row * width + column) = *reinterpret_cast<const uint4*>(averages);
        }
    }
};

}  // namespace

void mix_prompt(const Mix& op, Launch& launch) {
    const size_t rows = op.rows, rank = op.down.outputs;
    const uint32_t splits = min(DOWN_SPLITS, divide_up(op.down.inputs, TILE_WIDTH));
    Activation* normalised = take_scratch<Activation>(launch, rows * op.down.inputs);
    float* down = take_scratch<float>(launch, splits * rows * rank);
    float* inject = take_scratch<float>(launch, splits * rows * op.inject.outputs);
    Activation* low_rank = take_scratch<Activation>(launch, rows * rank);
    start(launch, normalise_streams, {op.rows * STREAMS, NORM_THREADS}, op, normalised);
    project_split({.kind = op.kind,
                   .rows = op.rows,
                   .input = normalised,
                   .parts = {{op.down, SINK_FLOATS, down}, {op.inject, SINK_FLOATS, inject}},
                   .part_count = op.inject.outputs ? 2u : 1u},
                  splits, launch);
    start(launch, activate, {uint32_t(divide_up(rows * (rank + op.inject.outputs), 4 * THREADS)), THREADS}, op, down,
          inject, splits, low_rank);
    start_dense({.input = {.values = low_rank, .rows = op.rows, .width = op.up.inputs},
                 .parts = {op.up},
                 .part_count = 1,
                 .splits = 1},
                GatedAverage{normalised, op.output}, launch);
}
