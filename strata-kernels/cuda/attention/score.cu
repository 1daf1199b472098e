// Appends rows, and scores every earlier block for them on tensor cores. A block's score is the sum, over the indexer's
// heads, of ReLU(query . pooled key).
//
// A warp keeps a strip of pooled keys in registers as the MMA's large operand, and multiplies it by eight rows'
// queries, a head at a time. So a run of generated rows costs what one row does.
#include <algorithm>

#include "attention/append.cuh"

namespace {

constexpr uint32_t WARPS = 8;
constexpr uint32_t CHUNKS = INDEXER_SLICES / CHUNK_SLICES;
/// The blocks that the warps of a thread block score together.
constexpr uint32_t SWATH_BLOCKS = WARPS * STRIP_BLOCKS;
/// The most rows of a prompt that share one load of a strip.
constexpr uint32_t MAX_SHARING_ROWS = 128;
/// The most blocks that a run of generated rows completes.
constexpr uint32_t FRESH_BLOCKS = 2;
/// The shared memory for a tile of rows' queries.
constexpr uint32_t TILE_BYTES = MAX_INDEXER_HEADS * OCTET_SLICES * sizeof(uint4);
static_assert(ROW_TILE == 8 && FRESH_BLOCKS * BLOCK_TOKENS == ROW_TILE && WARPS == ROW_TILE);

/// Whole pages are scored, so that the selection may read a little past a row's last block and group.
DEVICE uint32_t scored_blocks(uint32_t index) { return divide_up(visible_blocks(index), PAGE_BLOCKS) * PAGE_BLOCKS; }

/// Lane `4 g + t` holds slice `t` of each chunk of blocks `4 g` to `4 g + 3`.
struct Strip {
    /// A fragments, by pair of blocks and step.
    uint32_t keys[2][2 * CHUNKS][4];

    DEVICE void set(int block, int chunk, uint4 slice) {
        uint32_t(&even)[4] = keys[block / 2][2 * chunk], (&odd)[4] = keys[block / 2][2 * chunk + 1];
        even[block % 2] = slice.x, even[block % 2 + 2] = slice.y;
        odd[block % 2] = slice.z, odd[block % 2 + 2] = slice.w;
    }

    DEVICE void load(const uint4* strip) {
#pragma unroll
        for (int i = 0; i < 4 * CHUNKS; ++i) set(i / CHUNKS, i % CHUNKS, __ldcg(strip + i * WARP + threadIdx.x % WARP));
    }

    /// Scores the strip that starts at block `start` for a tile of `rows`, the first of which has `index`.
    DEVICE void score(const uint4* queries, uint32_t heads, uint32_t start, uint32_t index, Span rows,
                      const Scores& scores) const {
        const uint32_t lane = threadIdx.x % WARP;
        float totals[2][4] = {};
#pragma unroll 4
        for (uint32_t head = 0; head < heads; ++head) {
            float products[2][4] = {};
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; ++chunk) {
                const uint4 query = queries[head * OCTET_SLICES + chunk * WARP + lane];
#pragma unroll
                for (int pair = 0; pair < 2; ++pair) {
                    mma_f16(products[pair], keys[pair][2 * chunk], query.x, query.y);
                    mma_f16(products[pair], keys[pair][2 * chunk + 1], query.z, query.w);
                }
            }
#pragma unroll
            for (int i = 0; i < 8; ++i) totals[i / 4][i % 4] += fmaxf(products[i / 4][i % 4], 0.f);
        }
        const uint32_t first = start + lane / 4 * 4;
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
            const uint32_t row = lane % 4 * 2 + odd, visible = visible_blocks(index + row);
            float kept[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) kept[i] = first + i < visible ? totals[i / 2][i % 2 * 2 + odd] : 0.f;
            float best = fmaxf(fmaxf(kept[0], kept[1]), fmaxf(kept[2], kept[3]));
            best = fmaxf(best, __shfl_xor_sync(~0u, best, 4));
            best = fmaxf(best, __shfl_xor_sync(~0u, best, 8));
            if (row >= rows.count) continue;
            const size_t at = size_t(rows.first + row) * scores.stride + first;
            *reinterpret_cast<float4*>(scores.blocks + at) = {kept[0], kept[1], kept[2], kept[3]};
            if (first % GROUP_BLOCKS == 0) scores.groups[at / GROUP_BLOCKS] = best;
        }
    }
};

/// The first warps prepare the indexer's queries, and the rest append.
__global__ void __launch_bounds__(WARPS* WARP) append_rows(const Attention op, Span scored, uint4* queries) {
    const uint32_t warp = blockIdx.x * WARPS + threadIdx.x / WARP;
    if (warp >= scored.count) return append(op, warp - scored.count);
    uint4* tile = queries + size_t(warp / ROW_TILE) * op.indexer.heads * OCTET_SLICES;
    prepare_indexer_queries(op, scored.first + warp, tile, warp % ROW_TILE);
}

/// A thread block scores one swath for `sharing` rows, whose queries pass through two buffers a tile at a time.
__global__ void __launch_bounds__(WARPS* WARP, 2)
    score_prompt(const Attention op, Span rows, uint32_t sharing, const uint4* queries, Scores scores) {
    __shared__ uint4 tiles[2][MAX_INDEXER_HEADS * OCTET_SLICES];
    const uint32_t first = blockIdx.y * sharing, end = min(rows.count, first + sharing);
    const Row& row = op.window.rows[rows.first];
    const uint32_t index = row.index, extent = scored_blocks(index + end - 1);
    const uint32_t start = blockIdx.x * SWATH_BLOCKS + threadIdx.x / WARP * STRIP_BLOCKS;
    const uint32_t tile_slices = op.indexer.heads * OCTET_SLICES;
    const uint4* keys = strip_address(op, row.pages, min(start, extent - 1));
    wait_for_inputs();
    if (blockIdx.x * SWATH_BLOCKS >= extent) return;

    const auto fetch_queries = [&](uint32_t tile) {
#pragma unroll 1
        for (uint32_t i = threadIdx.x; i < tile_slices; i += WARPS * WARP)
            copy_async(&tiles[tile % 2][i], queries + size_t(tile) * tile_slices + i);
        commit_copies();
    };
    fetch_queries(first / ROW_TILE);
    Strip strip;
    strip.load(keys);
    for (uint32_t at = first; at < end; at += ROW_TILE) {
        wait_for_copies<0>();
        __syncthreads();  // This tile has landed, and no warp still reads the buffer that is filled next.
        if (at + ROW_TILE < end) fetch_queries(at / ROW_TILE + 1);
        if (start < extent)
            strip.score(tiles[at / ROW_TILE % 2], op.indexer.heads, start, index + at, {at, end - at}, scores);
    }
}

/// One of the thread blocks that score a run.
struct Share {
    /// The run's first row.
    uint32_t row;
    /// Which of the run's thread blocks this is.
    uint32_t part;
    /// How many the run has. Zero if there is nothing to score.
    uint32_t parts;
};

/// Deals the scoring thread blocks out among the runs that have sparse rows, which only the device knows.
DEVICE Share find_share(const Attention& op, uint32_t scorer, uint32_t scorers) {
    static_assert(MAX_GENERATED_ROWS == WARPS * WARP, "a thread reads one row");
    __shared__ uint32_t ballots[WARPS], found;
    const Row& row = op.window.rows[min(threadIdx.x, op.window.count - 1)];
    const bool leads = (threadIdx.x < op.window.count) & (row.state != nullptr) & (row.run_offset == 0) &
                       (row.index + row.run_length > first_sparse_index(op));
    const uint32_t ballot = __ballot_sync(~0u, leads), warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (lane == 0) ballots[warp] = ballot;
    __syncthreads();  // Every warp's ballot is written before the runs are counted.
    uint32_t runs = 0, rank = __popc(ballot & ((1u << lane) - 1));
#pragma unroll
    for (uint32_t i = 0; i < WARPS; ++i) {
        runs += __popc(ballots[i]);
        if (i < warp) rank += __popc(ballots[i]);
    }
    if (runs == 0) return {};
    if (leads && rank == scorer % runs) found = threadIdx.x;
    __syncthreads();  // One thread writes `found`, and all read it.
    return {found, scorer / runs, divide_up(scorers - scorer % runs, runs)};
}

/// The first `appenders` thread blocks append, and the rest score. Those cannot wait for the keys that this launch
/// pools, so the last warp of each pools them again, into `fresh`. Older keys start loading before the inputs are
/// ready.
__global__ void __launch_bounds__(WARPS* WARP, 2)
    append_and_score(const Attention op, uint32_t appenders, Scores scores) {
    __shared__ uint4 queries[MAX_INDEXER_HEADS * OCTET_SLICES], fresh[FRESH_BLOCKS][INDEXER_SLICES];
    const uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (blockIdx.x < appenders) return append(op, blockIdx.x * WARPS + warp);
    const Share share = find_share(op, blockIdx.x - appenders, gridDim.x - appenders);
    const Row& row = op.window.rows[share.row];
    const Page* pages = row.pages;
    const uint32_t index = row.index, length = row.run_length;
    const uint32_t old = index / BLOCK_TOKENS, visible = visible_blocks(index + length - 1);
    const uint32_t extent = scored_blocks(index + length - 1);
    if (share.parts == 0 || share.part * STRIP_BLOCKS >= extent) return wait_for_inputs();

    // Load the warp's first strip.
    Strip strip;
    const uint32_t step = share.parts * SWATH_BLOCKS;
    // Neighbouring strips go to different thread blocks, so that a short context does not queue on a few tensor cores.
    uint32_t start = (warp * share.parts + share.part) * STRIP_BLOCKS;
    const auto fetch = [&] {
        if (start < extent) strip.load(strip_address(op, pages, start));
        if (start + step < extent)
            prefetch(strip_address(op, pages, start + step), STRIP_BLOCKS * INDEXER_SLICES * sizeof(uint4), lane, WARP);
    };
    fetch();

    // Pool the blocks that the run completes, and prepare its queries, a row for each warp.
    if (warp == WARPS - 1 && old < visible) {
        const Pooling pool(op, share.row, min(old + lane / INDEXER_SLICES, visible - 1));
        wait_for_inputs();
        fresh[lane / INDEXER_SLICES][lane % INDEXER_SLICES] = pool(op.epsilon);
    }
    if (warp < length)
        prepare_indexer_queries(op, share.row + warp, queries, warp);
    else
        wait_for_inputs();
    __syncthreads();  // `fresh` and `queries` are written before any warp reads them.

    // Score each strip, with the fresh keys in place of what was loaded for their blocks.
    for (; start < extent; start += step, fetch()) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const uint32_t past_old = start + lane / 4 * 4 + i - old;
            if (past_old >= visible - old) continue;
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; ++chunk)
                strip.set(i, chunk, fresh[past_old][chunk * CHUNK_SLICES + lane % 4]);
        }
        strip.score(queries, op.indexer.heads, start, index, {share.row, length}, scores);
    }
}

}  // namespace

void start_append(const Attention& op, Launch& launch, Span scored, uint4* queries) {
    const uint32_t warps = scored.count + op.window.count * Parts(op).all;
    start(launch, append_rows, {divide_up(warps, WARPS), WARPS * WARP}, op, scored, queries);
}

void start_scoring(const Attention& op, Launch& launch, Span rows, const uint4* queries, Scores scores) {
    const uint32_t last = op.window.depth - op.window.count + rows.first + rows.count - 1;
    const uint32_t swaths = divide_up(visible_blocks(last), SWATH_BLOCKS);
    const uint32_t tiles = divide_up(swaths * divide_up(rows.count, ROW_TILE), 2 * launch.multiprocessors);
    const uint32_t sharing = std::min(tiles * ROW_TILE, MAX_SHARING_ROWS);
    const dim3 grid(swaths, divide_up(rows.count, sharing));
    start(launch, score_prompt, {grid, WARPS * WARP, 0, 2 * TILE_BYTES, 2}, op, rows, sharing, queries, scores);
}

void start_append_and_scoring(const Attention& op, Launch& launch, Scores scores) {
    const uint32_t rows = op.window.count, appenders = divide_up(rows * Parts(op).all, WARPS);
    const uint32_t resident = std::max(2 * launch.multiprocessors, appenders + rows) - appenders;
    const uint32_t scorers = std::min(resident, rows * scores.stride / STRIP_BLOCKS);
    start(launch, append_and_score, {appenders + scorers, WARPS * WARP, 0, TILE_BYTES + 1024, 2}, op, appenders,
          scores);
}
