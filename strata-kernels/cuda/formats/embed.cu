// Decodes each row's embedding into all of its streams, a warp for each tile of a row.
#include "common/launch.cuh"
#include "formats/tile.cuh"

namespace {

constexpr uint32_t WARPS = 8;

__global__ __launch_bounds__(WARPS* WARP) void embed(Embed op) {
    wait_for_inputs();
    const uint32_t width = op.table.inputs, tiles = divide_up(width, TILE_WIDTH);
    const uint32_t tile = blockIdx.y * WARPS + threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    if (tile >= tiles) return;
    const Row& row = op.window.rows[blockIdx.x];
    const uint32_t token = op.tokens ? op.tokens[blockIdx.x] : row.token;
    const float* picture = op.tokens ? nullptr : row.embedding;

    // Every quad decodes the token's part of the tile, and then stores an eighth of that.
    const uint32_t at = tile * TILE_WIDTH + 8 * g + 2 * t;
    float2 pair{};
    if (!picture) {
        const uint8_t* strip = op.table.data + size_t(token / STRIP_ROWS) * op.table.strip_bytes;
        const uint32_t lane = token % STRIP_ROWS / 2 * 4 + t;
        float weights[4][2][4];
        dispatch_format(op.table.format, [&]<Format F>() {
            decode_floats<F>(Tile<F>::load(strip, tile, tiles, lane), tile, lane, weights);
        });
#pragma unroll
        for (uint32_t i = 0; i < 16; ++i) {
            const float* candidate = weights[i / 4][i % 2] + (i & 2);
            if (i == 2 * g + token % 2) pair = {candidate[0], candidate[1]};
        }
    }
    if (at >= width) return;
    if (picture) pair = {picture[at], picture[at + 1]};
    for (uint32_t stream = 0; stream < op.stream_count; ++stream)
        *reinterpret_cast<float2*>(op.streams + (size_t(blockIdx.x) * op.stream_count + stream) * width + at) = pair;
}

}  // namespace

void strata_embed(const Embed* op, Launch* launch) {
    const dim3 grid(op->window.count, divide_up(op->table.inputs, WARPS * TILE_WIDTH));
    start(*launch, embed, {grid, WARPS * WARP}, *op);
}
