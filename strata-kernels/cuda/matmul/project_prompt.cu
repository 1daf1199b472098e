// `Project` for prompt rows: the dense product, with its sums going straight from registers to the outputs.
//
// A warp's store covers whole sectors of four rows, which L2 merges, so a detour through shared memory would only add
// barriers between the warpgroups.
#include "matmul/dense_prompt.cuh"
#include "matmul/dispatch.cuh"
#include "residual/pass.cuh"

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

struct Outputs {
    static constexpr size_t SHARED_BYTES = 0;
    static constexpr uint32_t COST = 1, LEAST_WARPS = GROUP_WARPS;
    struct Prepared {};

    void* outputs[MAX_PARTS];
    bool floats[MAX_PARTS];

    template <int ROWS>
    DEVICE Prepared prepare(const Dense&, const Task&) const {
        return {};
    }

    template <int ROWS>
    DEVICE void finish(const Dense& dense, const Task& task, const Strip& strip, const TaskSums<ROWS>& sums,
                       Prepared) const {
        const uint32_t lane = threadIdx.x % WARP;
        const Corner at{task.first_row + lane % 4 * 2, strip.first_output + lane / 4 * 2, dense.rows,
                        dense.parts[strip.part].outputs};
        const size_t split_start = size_t(task.split) * at.rows * at.outputs;
        if (at.output < at.outputs) {
            if (floats[strip.part])
                store(static_cast<float*>(outputs[strip.part]) + split_start, at, sums);
            else
                store(static_cast<Activation*>(outputs[strip.part]) + split_start, at, sums);
        }
        __syncwarp();
    }
};

struct StoredProduct {
    const float* values;
    uint32_t width;

    DEVICE void operator()(size_t row, const uint32_t (&columns)[ROW_QUADS], float4 (&y)[ROW_QUADS]) const {
#pragma unroll
        for (uint32_t quad = 0; quad < ROW_QUADS; ++quad)
            y[quad] = *reinterpret_cast<const float4*>(values + row * width + columns[quad]);
    }
};

}  // namespace

void project_split(const Project& op, uint32_t splits, Launch& launch) {
    Dense dense{.input = op.input, .rows = op.rows, .part_count = op.part_count, .splits = splits};
    Outputs outputs{};
    for (uint32_t part = 0; part < op.part_count; ++part) {
        dense.parts[part] = op.parts[part].weights;
        outputs.outputs[part] = op.parts[part].output;
        outputs.floats[part] = op.parts[part].sink != SINK_ACTIVATIONS;
    }
    start_dense(dense, outputs, launch);
}

// A residual sink is a second launch. In the product's epilogue it took as long, with the tensor cores idle, and had no
// whole rows for the norm.
void project_prompt(const Project& op, Launch& launch) {
    Project stored = op;
    for (uint32_t index = 0; index < op.part_count; ++index)
        if (Part& part = stored.parts[index]; part.sink == SINK_RESIDUAL)
            part.output = take_scratch<float>(launch, size_t(op.rows) * part.weights.outputs);
    project_split(stored, 1, launch);
    for (uint32_t index = 0; index < op.part_count; ++index)
        if (const Part& part = stored.parts[index]; part.sink == SINK_RESIDUAL)
            start_residual_pass(op.residual, op.rows, part.weights.outputs,
                                StoredProduct{static_cast<float*>(part.output), part.weights.outputs}, launch);
}
