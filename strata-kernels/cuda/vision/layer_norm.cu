// Adds the last product's bias to the tower's residual stream, and takes its layer norm. One block a row.
#include "common/block.cuh"
#include "common/launch.cuh"

namespace {

constexpr int THREADS = 128;

__global__ __launch_bounds__(THREADS) void normalise_layer(LayerNorm op) {
    const size_t row = size_t(blockIdx.x) * op.width;
    float4* stream = reinterpret_cast<float4*>(op.stream + row);
    const auto four = [](const float* vector, uint32_t at) { return reinterpret_cast<const float4*>(vector)[at]; };
    wait_for_inputs();
    float sum = 0.f, squares = 0.f;
    for (uint32_t at = threadIdx.x; at < op.width / 4; at += THREADS) {
        const float4 values = stream[at] = stream[at] + four(op.stream_bias, at);
        sum += values.x + values.y + values.z + values.w;
    }
    const float mean = block_sum(sum) / op.width;
    const float4 shift{-mean, -mean, -mean, -mean};
    for (uint32_t at = threadIdx.x; at < op.width / 4; at += THREADS)
        squares = add_dot(squares, stream[at] + shift, stream[at] + shift);
    const float scale = rsqrtf(block_sum(squares) / op.width + op.epsilon);
    for (uint32_t at = threadIdx.x; at < op.width / 4; at += THREADS)
        store_activations(op.output + row + 4 * at,
                          (stream[at] + shift) * scale * four(op.weight, at) + four(op.bias, at));
}

}  // namespace

void strata_layer_norm(const LayerNorm* op, Launch* launch) {
    start(*launch, normalise_layer, {op->rows, THREADS}, *op);
}
