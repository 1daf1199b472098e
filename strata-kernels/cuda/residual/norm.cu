// RMS norm, one block a row.
#include "common/block.cuh"
#include "common/launch.cuh"

namespace {

constexpr int THREADS = 256;

__global__ __launch_bounds__(THREADS) void normalise(Norm op) {
    const size_t row = size_t(blockIdx.x) * op.width;
    const float4* input = reinterpret_cast<const float4*>(op.input + row);
    if (blockIdx.x == 0) prefetch(op.weight, op.width * sizeof(float), threadIdx.x, THREADS);
    wait_for_inputs();
    float squares = 0.f;
#pragma unroll 4
    for (uint32_t at = threadIdx.x; at < op.width / 4; at += THREADS) squares = add_dot(squares, input[at], input[at]);
    const float scale = rsqrtf(block_sum(squares) / op.width + op.epsilon);
#pragma unroll 4
    for (uint32_t at = threadIdx.x; at < op.width / 4; at += THREADS) {
        const float4 result = input[at] * scale * __ldg(reinterpret_cast<const float4*>(op.weight) + at);
        store_activations(op.output + row + 4 * at, result);
        if (op.floats) reinterpret_cast<float4*>(op.floats + row)[at] = result;
    }
}

}  // namespace

void strata_norm(const Norm* op, Launch* launch) { start(*launch, normalise, {op->rows, THREADS}, *op); }
