// `Project` for prompt rows: the dense product, with its sums going straight from registers to the sinks.
//
// A warp's store covers whole sectors of four rows, which L2 merges, so a detour through shared memory would only add
// barriers between the warpgroups.
#include "dense_prompt.cuh"
#include "products.cuh"

namespace {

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

template <int GROUPS>
DEVICE void add(const Residual& residual, Corner at, const float (&sums)[GROUPS][4]) {
    // Loads are issued in batches, as the compiler must assume that each store changes what the next one reads.
    constexpr uint32_t BATCH = 4;
    const uint32_t count = residual.stream_count;
#pragma unroll
    for (uint32_t batch = 0; batch < 2 * GROUPS; batch += BATCH) {
        if (at.row + 4 * batch >= at.rows) break;
        const auto each_place = [&](auto visit) {
#pragma unroll
            for (uint32_t i = 0; i < BATCH; ++i) {
                const uint32_t row = at.row + (batch + i) / 2 * 8 + i % 2;
#pragma unroll
                for (uint32_t c = 0; c < STREAMS; ++c)
                    if (row < at.rows && c < count)
                        visit(i, c, row * count + c,
                              residual.streams + at.output + size_t(row * count + c) * at.outputs);
            }
        };
        float2 before[BATCH][STREAMS];
        float gates[BATCH][STREAMS];
        each_place([&](uint32_t i, uint32_t c, uint32_t gate, const float* place) {
            before[i][c] = *reinterpret_cast<const float2*>(place);
            gates[i][c] = residual.gates ? residual.gates[gate] : 1.f;
        });
        each_place([&](uint32_t i, uint32_t c, uint32_t, float* place) {
            const float(&sum)[4] = sums[(batch + i) / 2];
            store_pair(place, fmaf(gates[i][c], sum[i % 2], before[i][c].x),
                       fmaf(gates[i][c], sum[i % 2 + 2], before[i][c].y));
        });
    }
}

struct Sinks {
    static constexpr size_t SHARED_BYTES = 0;

    Sink sinks[MAX_PARTS];
    void* outputs[MAX_PARTS];
    Residual residual;

    template <int GROUPS>
    DEVICE void operator()(const Dense& dense, const Patch& patch, const Strip& strip,
                           const float (&sums)[GROUPS][4]) const {
        const uint32_t lane = threadIdx.x % WARP;
        const Corner at{patch.first_row + lane % 4 * 2, strip.first_output + lane / 4 * 2, dense.input.rows,
                        dense.parts[strip.part].outputs};
        const size_t split_start = size_t(patch.split) * at.rows * at.outputs;
        if (at.output < at.outputs) {
            if (sinks[strip.part] == SINK_ACTIVATIONS)
                store(static_cast<Activation*>(outputs[strip.part]) + split_start, at, sums);
            else if (sinks[strip.part] == SINK_FLOATS)
                store(static_cast<float*>(outputs[strip.part]) + split_start, at, sums);
            else
                add(residual, at, sums);
        }
        __syncwarp();
    }
};

}  // namespace

void project_split(const Project& op, uint32_t splits, Launch& launch) {
    Dense dense{.input = {.values = op.input, .rows = op.rows, .width = op.parts[0].weights.inputs},
                .part_count = op.part_count,
                .splits = splits};
    Sinks sinks{.residual = op.residual};
    for (uint32_t part = 0; part < op.part_count; ++part) {
        dense.parts[part] = op.parts[part].weights;
        sinks.sinks[part] = op.parts[part].sink;
        sinks.outputs[part] = op.parts[part].output;
    }
    start_dense(dense, sinks, launch);
}

void project_prompt(const Project& op, Launch& launch) { project_split(op, 1, launch); }
