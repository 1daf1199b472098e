// `Project` for prompt rows: the dense product, with its sums going straight from registers to the outputs.
#include "matmul/dense_prompt.cuh"
#include "matmul/dispatch.cuh"
#include "matmul/store.cuh"
#include "residual/pass.cuh"

namespace {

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

void project_split(const Project& op, uint32_t splits, bool starts_early, Launch& launch) {
    Dense dense{.input = op.input,
                .rows = op.rows,
                .part_count = op.part_count,
                .splits = splits,
                .starts_early = starts_early};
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
    project_split(stored, 1, false, launch);
    for (uint32_t index = 0; index < op.part_count; ++index)
        if (const Part& part = stored.parts[index]; part.sink == SINK_RESIDUAL)
            start_residual_pass(op.residual, op.rows, part.weights.outputs,
                                StoredProduct{static_cast<float*>(part.output), part.weights.outputs}, launch);
}
