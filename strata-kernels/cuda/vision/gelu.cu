// GELU after a bias, in both of its forms, one block a row.
#include "common/launch.cuh"

namespace {

constexpr int THREADS = 256;

DEVICE float gelu(float x, bool exact) {
    return x *
           (exact ? fmaf(0.5f, erff(x * 0.70710678f), 0.5f) : fast_sigmoid(x * fmaf(0.07135482f * x, x, 1.5957691f)));
}

__global__ __launch_bounds__(THREADS) void activate(Gelu op) {
    Activation* row = op.values + size_t(blockIdx.x) * op.width;
    wait_for_inputs();
    for (uint32_t at = 4 * threadIdx.x; at < op.width; at += 4 * THREADS) {
        const float4 x = load_activations(row + at) + *reinterpret_cast<const float4*>(op.bias + at);
        store_activations(row + at,
                          {gelu(x.x, op.exact), gelu(x.y, op.exact), gelu(x.z, op.exact), gelu(x.w, op.exact)});
    }
}

}  // namespace

void strata_gelu(const Gelu* op, Launch* launch) { start(*launch, activate, {op->rows, THREADS}, *op); }
