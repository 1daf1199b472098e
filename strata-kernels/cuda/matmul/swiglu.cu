// The gated activation of a dense feed-forward block, four values a thread.
#include "common/launch.cuh"

namespace {

constexpr int THREADS = 256;

__global__ __launch_bounds__(THREADS) void swiglu(Swiglu op) {
    wait_for_inputs();
    const size_t at = 4 * (size_t(blockIdx.x) * THREADS + threadIdx.x);
    if (at >= op.count) return;
    const float4 gate = load_activations(op.gate + at);
    const float4 opened{fast_silu(gate.x), fast_silu(gate.y), fast_silu(gate.z), fast_silu(gate.w)};
    store_activations(op.output + at, opened * load_activations(op.up + at));
}

}  // namespace

void strata_swiglu(const Swiglu* op, Launch* launch) {
    start(*launch, swiglu, {uint32_t(divide_up(op->count, 4 * THREADS)), THREADS}, *op);
}
