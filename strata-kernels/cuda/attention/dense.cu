// Causal flash attention for a prompt's rows that attend to every earlier token.
//
// The queries that share a KV head are numbered row by row, and cut into tiles of 16 regardless of where rows end. So
// no MMA is padded, and the warps of a thread block share each load of keys and values.
#include "attention/flash.cuh"

namespace {

constexpr uint32_t BLOCK_QUERIES = FLASH_WARPS * QUERY_TILE;
/// Each warp loads one octet of a tile.
constexpr uint32_t TILE_TOKENS = FLASH_WARPS * OCTET;

template <typename Cache>
__global__ void __launch_bounds__(FLASH_THREADS, 2) attend_dense(const Attention op, uint32_t rows) {
    constexpr uint32_t WIDTH = Cache::WIDTH, CHUNKS = Cache::CHUNKS;
    __shared__ union {
        QueryRow<WIDTH> queries[FLASH_WARPS][QUERY_TILE];
        SharedOctet<WIDTH> tiles[2][FLASH_WARPS];
    } shared;
    SharedOctet<WIDTH>*keys = shared.tiles[0], *values = shared.tiles[1];
    const uint32_t warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const uint32_t group = op.heads / op.kv_heads, kv_head = blockIdx.x % op.kv_heads, count = rows * group;
    // The last queries take longest, so they start first.
    const uint32_t block_first = (gridDim.x - 1 - blockIdx.x) / op.kv_heads * BLOCK_QUERIES;
    const uint32_t first = block_first + warp * QUERY_TILE;
    const auto locate = [&](uint32_t i) {
        const uint32_t place = min(first + i, count - 1);
        return Query{place / group, kv_head * group + place % group};
    };
    const Page* pages = op.window.rows[0].pages;
    const uint32_t index = op.window.rows[0].index;
    const uint32_t last = index + (min(block_first + BLOCK_QUERIES, count) - 1) / group;
    const uint32_t limits[2] = {index + locate(g).row, index + locate(g + 8).row};

    // Tokens past the last repeat it, since the KV cache may hold NaN there, which a weight of zero would not hide.
    const auto source = [&](uint32_t start) {
        const uint32_t token = min(start + warp * OCTET + g, last);
        return Entry{block_address(op, pages, token / BLOCK_TOKENS) + head_offset(kv_head, WIDTH, Cache::FORMAT),
                     token};
    };
    Entry key = source(0);

    // Load the queries into registers.
    wait_for_inputs();
    copy_queries<WIDTH, QUERY_TILE>(op, shared.queries[warp], locate);
    wait_for_copies<0>();
    __syncwarp();  // Every lane's copies have landed before the warp reads them.
    QueryChunk queries[CHUNKS];
#pragma unroll
    for (uint32_t chunk = 0; chunk < CHUNKS; ++chunk) queries[chunk].template load<WIDTH>(shared.queries[warp], chunk);
    __syncthreads();  // Every warp has read its queries before the tiles take their memory.

    OctetCopier<Cache> copier;
    copier.start(keys[warp], key);
    Softmax<CHUNKS> softmax(WIDTH);
    // Attend to a tile at a time. Values load while the scores are made, and the next keys while the values are summed.
    for (uint32_t start = 0; start <= last; start += TILE_TOKENS) {
        copier.finish(keys[warp]);
        wait_for_copies<0>();
        __syncthreads();  // All keys have landed, and no warp still reads the previous values.
        copier.start(values[warp], key.value<Cache>());
        key = source(start + TILE_TOKENS);
        float scores[FLASH_WARPS][4] = {};
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
#pragma unroll
            for (int octet = 0; octet < FLASH_WARPS; ++octet)
                queries[chunk].multiply(scores[octet], keys[octet][chunk][swizzled_place(g, t)]);
        }
        if (start + TILE_TOKENS > limits[0]) {
#pragma unroll
            for (int i = 0; i < FLASH_WARPS * 4; ++i)
                if (start + i / 4 * OCTET + 2 * t + i % 2 > limits[i % 4 / 2]) scores[i / 4][i % 4] = -INFINITY;
        }

        copier.finish(values[warp]);
        wait_for_copies<0>();
        __syncthreads();  // All values have landed, and no warp still reads the keys.
        if (start + TILE_TOKENS <= last) copier.start(keys[warp], key);
        attend_tile<WIDTH>(&softmax, &scores, values, 0);
    }

    // Normalise, gate and store the results.
    softmax.finish();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        if (first + g + 8 * half >= count) break;
        const Query query = locate(g + 8 * half);
        uint4 gates[CHUNKS];
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) gates[chunk] = query.gates(op, chunk * CHUNK_SLICES + t);
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk)
            query.write(op, chunk * CHUNK_SLICES + t, softmax.result(half, chunk), gates[chunk]);
    }
}

}  // namespace

void start_dense_prompt(const Attention& op, Launch& launch, uint32_t rows) {
    const uint32_t blocks = divide_up(rows * (op.heads / op.kv_heads), BLOCK_QUERIES) * op.kv_heads;
    with_cache(op, launch,
               [&](auto cache) { start(launch, attend_dense<decltype(cache)>, {blocks, FLASH_THREADS}, op, rows); });
}
