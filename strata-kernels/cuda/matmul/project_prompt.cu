// `Project` for prompt rows: the dense product, with its sums going straight from registers to the outputs.
#include "matmul/dense_outputs.cuh"
#include "matmul/dense_prompt.cuh"
#include "matmul/dispatch.cuh"
#include "residual/pass.cuh"

namespace {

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
    Dense dense = product_of(op, splits);
    dense.starts_early = starts_early;
    start_dense(dense, Outputs(op), launch);
}

void project_parts(const Project& op, bool starts_early, Launch& launch) {
    for (uint32_t blocks = 0; blocks <= MAX_INPUT_BLOCKS; ++blocks) {
        Project alike = op;
        alike.part_count = 0;
        for (uint32_t index = 0; index < op.part_count; ++index)
            if (integer_blocks(op.parts[index], launch) == blocks) alike.parts[alike.part_count++] = op.parts[index];
        if (alike.part_count == 0) continue;
        blocks == 0 ? project_split(alike, 1, starts_early, launch) : project_integer(alike, launch);
    }
}

// A residual sink is a second launch. In the product's epilogue it took as long, with the tensor cores idle, and had no
// whole rows for the norm.
void project_prompt(const Project& op, Launch& launch) {
    Project stored = op;
    for (uint32_t index = 0; index < op.part_count; ++index)
        if (Part& part = stored.parts[index]; part.sink == SINK_RESIDUAL)
            part.output = take_scratch<float>(launch, size_t(op.rows) * part.weights.outputs);
    project_parts(stored, false, launch);
    for (uint32_t index = 0; index < op.part_count; ++index)
        if (const Part& part = stored.parts[index]; part.sink == SINK_RESIDUAL)
            start_residual_pass(op.residual, op.rows, part.weights.outputs,
                                StoredProduct{static_cast<float*>(part.output), part.weights.outputs}, launch);
}
