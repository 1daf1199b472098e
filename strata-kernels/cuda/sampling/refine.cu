// Turns rough estimates of the LM head's logits into exact values for the most promising strips, and minus infinity for
// the rest. One block for each group of strips of each row.
#include "common/block.cuh"
#include "common/launch.cuh"
#include "formats/tile.cuh"

namespace {

constexpr uint32_t WARPS = 8, THREADS = WARPS * WARP;

__global__ __launch_bounds__(THREADS, 2) void refine(Refine op) {
    __shared__ float by_warp[WARPS][STRIP_ROWS];
    const Matrix weights = op.weights;
    const uint32_t tiles = divide_up(weights.inputs, TILE_WIDTH);
    const uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, place = threadIdx.x % STRIP_ROWS;
    float* logits = op.logits + size_t(blockIdx.y) * weights.outputs;
    const __half* input = op.input + size_t(blockIdx.y) * weights.inputs;
    wait_for_inputs();

    // Choose the strip with the group's highest estimate, and erase the estimates.
    unsigned long long best = 0;
    const auto each_estimate = [&](auto visit) {
        const uint32_t first = (blockIdx.x + threadIdx.x / STRIP_ROWS * op.groups) * STRIP_ROWS + place;
#pragma unroll 4
        for (uint32_t output = first; output < weights.outputs; output += THREADS * op.groups) visit(output);
    };
    each_estimate([&](uint32_t output) {
        const unsigned long long key =
            (unsigned long long)ordered_bits(logits[output] + 0.f) << 32 | ~(output / STRIP_ROWS);
        best = key > best ? key : best;
    });
    each_estimate([&](uint32_t output) { logits[output] = -INFINITY; });
    const uint32_t chosen = ~uint32_t(block_max(best));

    // Multiply that strip by the input. The warps take its tiles in turn.
    float sums[2] = {};
    const uint8_t* strip = weights.data + size_t(chosen) * weights.strip_bytes;
    // Otherwise each of a warp's tiles would wait for memory in turn.
    prefetch(strip, weights.strip_bytes, threadIdx.x, THREADS);
    for (uint32_t tile = warp; tile < tiles; tile += WARPS) {
        // Weights past the last input are zero, so any input will do for them.
        uint32_t pairs[8];
#pragma unroll
        for (uint32_t i = 0; i < 8; ++i)
            pairs[i] = *reinterpret_cast<const uint32_t*>(
                input + min(tile * TILE_WIDTH + 8 * i + lane % 4 * 2, weights.inputs - 2));
        float decoded[4][2][4];
        dispatch_format(weights.format, [&]<Format F>() {
            decode_floats<F>(Tile<F>::load(strip, tile, tiles, lane), tile, lane, decoded);
        });
#pragma unroll
        for (uint32_t i = 0; i < 8; ++i) {
            const float2 x = unpack_halves(pairs[i]);
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                const float* pair = decoded[i / 2][row] + i % 2 * 2;
                sums[row] = fmaf(pair[1], x.y, fmaf(pair[0], x.x, sums[row]));
            }
        }
    }

    // Add up the warps' sums.
#pragma unroll
    for (int row = 0; row < 2; ++row) {
        if (const float sum = warp_sum<4>(sums[row]); lane % 4 == 0) by_warp[warp][lane / 4 * 2 + row] = sum;
    }
    __syncthreads();  // Every warp's sums are written before the first warp reads them.
    if (const uint32_t output = chosen * STRIP_ROWS + place; threadIdx.x < STRIP_ROWS && output < weights.outputs) {
        float total = 0.f;
        for (uint32_t other = 0; other < WARPS; ++other) total += by_warp[other][place];
        logits[output] = total;
    }
}

}  // namespace

void strata_refine(const Refine* op, Launch* launch) {
    start(*launch, refine, {dim3(op->groups, op->rows), THREADS}, *op);
}
