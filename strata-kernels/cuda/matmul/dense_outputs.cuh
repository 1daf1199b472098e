// The plain epilogue of a dense product of prompt rows: its sums go straight from registers to the outputs.
#pragma once

#include "matmul/dense_task.cuh"
#include "matmul/store.cuh"

struct Outputs {
    static constexpr size_t SHARED_BYTES = 0;
    static constexpr uint32_t COST = 1, LEAST_WARPS = GROUP_WARPS;
    static constexpr bool IS_PORTABLE = true;
    struct Prepared {};

    void* outputs[MAX_PARTS];
    bool floats[MAX_PARTS];

    explicit Outputs(const Project& op) : outputs{}, floats{} {
        for (uint32_t part = 0; part < op.part_count; ++part)
            outputs[part] = op.parts[part].output, floats[part] = op.parts[part].sink != SINK_ACTIVATIONS;
    }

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

inline Dense product_of(const Project& op, uint32_t splits) {
    Dense dense{.input = op.input, .rows = op.rows, .part_count = op.part_count, .splits = splits};
    for (uint32_t part = 0; part < op.part_count; ++part) dense.parts[part] = op.parts[part].weights;
    return dense;
}
