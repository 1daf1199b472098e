// Tells the host which experts a prompt's rows choose, so that it can bring those that the GPU lacks.
#include "common/launch.cuh"
#include "experts/routing.cuh"

namespace {

constexpr uint32_t WARPS = 4;

/// A warp for each row.
__global__ __launch_bounds__(WARPS* WARP) void list_choices(const Route op) {
    const uint32_t row = blockIdx.x * WARPS + warp_index(), rank = threadIdx.x % WARP;
    wait_for_inputs();
    if (row >= op.rows) return;
    const uint32_t expert = choose_expert<WARPS>(op.logits + size_t(row) * op.count, op.count, op.active);
    if (rank < op.active) op.choices[size_t(row) * op.active + rank] = expert;
    if (!op.host_inputs) return;
    const size_t words = op.width / 8;
    for (size_t word = row * words + rank; word < (row + 1) * words; word += WARP)
        reinterpret_cast<uint4*>(op.host_inputs)[word] = reinterpret_cast<const uint4*>(op.input)[word];
}

}  // namespace

void strata_route(const Route* op, Launch* launch) {
    start(*launch, list_choices, {divide_up(op->rows, WARPS), WARPS * WARP}, *op);
}
