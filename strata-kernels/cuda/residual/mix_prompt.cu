// `Mix` for prefill, in four launches: the norm of the streams, unless the previous block took it; the products with
// `down` and `inject`; their activation functions; and the product with `up`. That gives a gate for each value of each
// stream, and its epilogue gates and averages the streams, so that those gates never reach global memory.
#include "matmul/dense_prompt.cuh"
#include "matmul/dispatch.cuh"
#include "residual/pass.cuh"

namespace {

constexpr int THREADS = 256;
/// `down` has few outputs and many inputs, so it fills the GPU only if its inputs are split into separate sums.
constexpr uint32_t DOWN_SPLITS = 4;

/// Adds up a product that was made in `splits` sums, `step` apart, and divides it by the number of streams.
DEVICE float4 mean_product(const float* sums, uint32_t splits, size_t step) {
    float4 total{};
#pragma unroll 4
    for (uint32_t split = 0; split < splits; ++split) {
        const float4 part = *reinterpret_cast<const float4*>(sums + split * step);
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    return {total.x / STREAMS, total.y / STREAMS, total.z / STREAMS, total.w / STREAMS};
}

/// A thread takes four of `down`'s outputs, or four of `inject`'s, which become a row's `Residual::gates`.
__global__ void __launch_bounds__(THREADS)
    activate(Mix op, const float* down, const float* inject, uint32_t splits, Activation* bottleneck_values) {
    const size_t at = 4 * (size_t(blockIdx.x) * THREADS + threadIdx.x);
    const size_t values = size_t(op.rows) * op.down.outputs, gates = size_t(op.rows) * op.inject.outputs;
    wait_for_inputs();
    if (at < values) {
        const float4 v = mean_product(down + at, splits, values);
        *reinterpret_cast<uint2*>(bottleneck_values + at) = {pack_halves(fast_silu(v.x), fast_silu(v.y)),
                                                             pack_halves(fast_silu(v.z), fast_silu(v.w))};
    } else if (at - values < gates) {
        const float4 v = mean_product(inject + (at - values), splits, gates);
        *reinterpret_cast<float4*>(op.gates + (at - values)) = {2.f * fast_sigmoid(v.x), 2.f * fast_sigmoid(v.y),
                                                                2.f * fast_sigmoid(v.z), 2.f * fast_sigmoid(v.w)};
    }
}

/// The epilogue of `up` on Hopper (see `multiply_dense`). The gates pass through shared memory, 64 rows at a time, to
/// threads that each take eight values of a row. If each group of warps did this alone it would need no common barrier,
/// but would read the streams in pieces of 32 bytes, which is a quarter slower.
struct GatedAverage {
    static constexpr uint32_t PASS_ROWS = DENSE_THREADS / 4;
    /// Pieces of 16 bytes in a row of gates: two a strip.
    static constexpr uint32_t PIECES = 2 * DENSE_WARPS;
    static constexpr size_t SHARED_BYTES = PASS_ROWS * PIECES * sizeof(uint4);
    static constexpr uint32_t COST = 2, LEAST_WARPS = DENSE_WARPS;
    /// Passes whose values are loaded ahead of the product.
    static constexpr int EARLY_PASSES = 2;
    static constexpr bool IS_PORTABLE = false;

    const Activation* normalised;
    Activation* output;
    uint32_t width;

    /// Swizzled so that neither the writes, to every second row, nor the reads, of every fourth piece, share banks.
    DEVICE static uint4* gates_at(uint32_t row, uint32_t piece) {
        return reinterpret_cast<uint4*>(dynamic_shared()) + row * PIECES + (piece ^ row % 8 ^ piece / 8 * 2);
    }

    /// The first of the thread's eight values.
    DEVICE static uint32_t column(const Task& task) {
        return task.first_strip * (STRIP_ROWS / STREAMS) + threadIdx.x % 4 * 8;
    }

    DEVICE static uint32_t row(const Task& task, uint32_t pass) {
        return task.first_row + pass * PASS_ROWS + threadIdx.x / 4;
    }

    template <int ROWS>
    struct Values {
        alignas(16) uint32_t pairs[ROWS / PASS_ROWS][STREAMS][4];
    };

    template <int ROWS>
    DEVICE void load(Values<ROWS>& values, const Dense& dense, const Task& task, bool early) const {
#pragma unroll
        for (int pass = 0; pass < ROWS / PASS_ROWS; ++pass) {
            if ((pass < EARLY_PASSES) != early) continue;
            const Activation* from = normalised + size_t(min(row(task, pass), dense.rows - 1)) * STREAMS * width +
                                     min(column(task), width - 8);
#pragma unroll
            for (uint32_t stream = 0; stream < STREAMS; ++stream)
                *reinterpret_cast<uint4*>(values.pairs[pass][stream]) = load_with_neighbours(from + stream * width);
        }
    }

    template <int ROWS>
    DEVICE Values<ROWS> prepare(const Dense& dense, const Task& task) const {
        Values<ROWS> values;
        load(values, dense, task, true);
        return values;
    }

    template <int ROWS>
    DEVICE void finish(const Dense& dense, const Task& task, const Strip&, const TaskSums<ROWS>& sums,
                       Values<ROWS>& values) const {
        const uint32_t warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
        load(values, dense, task, false);
#pragma unroll
        for (uint32_t pass = 0; pass < ROWS / PASS_ROWS; ++pass) {
            target::sync_multipliers();  // The previous pass has read the gates that this one overwrites.
#pragma unroll
            for (uint32_t i = 0; i < PASS_ROWS / 4; ++i) {
                const float(&sum)[4] = sums[pass * PASS_ROWS / 8 + i / 2];
                reinterpret_cast<uint32_t*>(gates_at(i / 2 * 8 + 2 * t + i % 2, 2 * warp + g / 4))[g % 4] =
                    pack_halves(quick_sigmoid(sum[i % 2]), quick_sigmoid(sum[i % 2 + 2]));
            }
            target::sync_multipliers();  // Each warp wrote one strip's gates, and now reads those of all.
            alignas(16) uint32_t averages[4];
#pragma unroll
            for (uint32_t pair = 0; pair < 4; ++pair) {
                const uint4 gates = *gates_at(threadIdx.x / 4, 4 * t + pair);
                const float2 even[] = {unpack_halves(gates.x), unpack_halves(gates.y)};
                const float2 odd[] = {unpack_halves(gates.z), unpack_halves(gates.w)};
                float2 total{};
#pragma unroll
                for (uint32_t stream = 0; stream < STREAMS; ++stream) {
                    const float2 value = unpack_halves(values.pairs[pass][stream][pair]);
                    total.x = fmaf(stream % 2 ? even[stream / 2].y : even[stream / 2].x, value.x, total.x);
                    total.y = fmaf(stream % 2 ? odd[stream / 2].y : odd[stream / 2].x, value.y, total.y);
                }
                averages[pair] = pack_halves(total.x / STREAMS, total.y / STREAMS);
            }
            if (row(task, pass) < dense.rows && column(task) < width)
                *reinterpret_cast<uint4*>(output + size_t(row(task, pass)) * width + column(task)) =
                    *reinterpret_cast<const uint4*>(averages);
        }
    }
};

}  // namespace

void normalise_streams(const Residual& residual, uint32_t rows, uint32_t width, Launch& launch) {
    if (residual.next_norm.output) start_residual_pass(residual, rows, width, NoAddend{}, launch);
}

void mix_prompt(const Mix& op, Launch& launch) {
    const size_t rows = op.rows, bottleneck = op.down.outputs;
    const uint32_t splits = min(DOWN_SPLITS, divide_up(op.down.inputs, TILE_WIDTH));
    const uint32_t width = op.down.inputs / STREAMS;
    const Activation* normalised = op.normalised;
    if (!normalised) {
        const StreamNorm norm{op.norm, take_scratch<Activation>(launch, rows * op.down.inputs), op.epsilon};
        start_residual_pass({const_cast<float*>(op.streams), nullptr, STREAMS, norm}, op.rows, width, NoAddend{},
                            launch);
        normalised = norm.output;
    }
    float* down = take_scratch<float>(launch, splits * rows * bottleneck);
    float* inject = take_scratch<float>(launch, splits * rows * op.inject.outputs);
    Activation* bottleneck_values = take_scratch<Activation>(launch, rows * bottleneck);
    const Project both{.kind = op.kind,
                       .rows = op.rows,
                       .input = normalised,
                       .parts = {{op.down, SINK_FLOATS, down}, {op.inject, SINK_FLOATS, inject}},
                       .part_count = op.inject.outputs ? 2u : 1u};
    const bool on_hopper = launch.architecture == 90;
    on_hopper ? project_split(both, splits, false, launch) : mix_down_portable(both, splits, launch);
    start(launch, activate, {uint32_t(divide_up(rows * (bottleneck + op.inject.outputs), 4 * THREADS)), THREADS}, op,
          down, inject, splits, bottleneck_values);
    if (!on_hopper) return mix_up_portable(op, bottleneck_values, normalised, launch);
    start_dense({.input = bottleneck_values, .rows = op.rows, .parts = {op.up}, .part_count = 1, .splits = 1},
                GatedAverage{normalised, op.output, width}, launch);
}
