// Flash attention from one row to its own list of tokens: a prompt's sparse rows, and all generated ones.
//
// A thread block takes the query heads of one KV head. Its warps divide each tile's tokens between them for the scores,
// and the width of the values for the sums. A generated row's list is split across thread blocks at places that depend
// only on its length, and a second launch merges them.
#include <float.h>

#include <algorithm>

#include "attention/flash.cuh"

namespace {

constexpr uint32_t WARP_OCTETS = 2;
constexpr uint32_t TILE_OCTETS = FLASH_WARPS * WARP_OCTETS;
constexpr uint32_t TILE_TOKENS = TILE_OCTETS * OCTET;
constexpr uint32_t MAX_SPLITS = 128;
constexpr uint32_t MERGE_THREADS = 256;

/// The results of splits, `stride` for each head of each row. Null for prompts.
struct Partials {
    /// Weighted means of values, which f16 holds as well as it does the output.
    uint4* means;
    /// The binary logarithms of their total weights.
    float* weights;
    uint32_t stride;
};

DEVICE uint32_t listed_tokens(const Attention& op, const Row& row) {
    if (!row.state) return 0;
    const bool sparse = row.index >= first_sparse_index(op);
    return sparse ? op.indexer.budget_blocks * BLOCK_TOKENS + (row.index + 1) % BLOCK_TOKENS : row.index + 1;
}

/// The tokens in each split of a list: whole tiles, and as few as `MAX_SPLITS` allows.
DEVICE uint32_t split_tokens(uint32_t tokens) {
    return max(divide_up(tokens, MAX_SPLITS * TILE_TOKENS), 1u) * TILE_TOKENS;
}

/// Where fewer than four blocks fit, each may have more registers.
template <uint32_t WIDTH>
constexpr uint32_t RESIDENT = blocks_that_fit(
    ARCHITECTURE, 4,
    QUERY_TILE * sizeof(QueryRow<WIDTH>) + TILE_OCTETS * (sizeof(SharedOctet<WIDTH>) + WARP * sizeof(float4)));

template <typename Cache>
__global__ void __launch_bounds__(FLASH_THREADS, RESIDENT<Cache::WIDTH>)
    attend_listed(const Attention op, uint32_t first_row, Lists lists, Partials partials) {
    constexpr uint32_t WIDTH = Cache::WIDTH, CHUNKS = Cache::CHUNKS, WARP_CHUNKS = divide_up(CHUNKS, FLASH_WARPS);
    constexpr uint32_t WARP_QUERIES = QUERY_TILE / FLASH_WARPS;
    __shared__ QueryRow<WIDTH> queries[QUERY_TILE];
    __shared__ SharedOctet<WIDTH> values[TILE_OCTETS];
    __shared__ float4 tile_scores[TILE_OCTETS][WARP];
    const uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
    const uint32_t at = first_row + blockIdx.x, group = op.heads / op.kv_heads;
    const uint32_t kv_head = blockIdx.y % op.kv_heads, skipped = blockIdx.y / op.kv_heads * QUERY_TILE;
    const uint32_t first_head = kv_head * group + skipped, heads = min(group - skipped, QUERY_TILE);
    const Row& row = op.window.rows[at];
    const Page* pages = row.pages;
    const uint32_t tokens = listed_tokens(op, row), each = partials.means ? split_tokens(tokens) : tokens;
    const uint32_t begin = blockIdx.z * each, end = min(begin + each, tokens);
    if (begin >= end) return wait_for_inputs();
    const Lists list =
        row.index >= first_sparse_index(op) ? lists + size_t(blockIdx.x) * (op.indexer.budget_blocks + 1) : nullptr;

    // Tokens past the last repeat it, since the KV cache may hold NaN there, which a weight of zero would not hide.
    const auto token_of = [&](uint32_t start, int octet) {
        return min(start + (warp * WARP_OCTETS + octet) * OCTET + g, end - 1);
    };
    const uint4* blocks[WARP_OCTETS];
    const auto look_up = [&](uint32_t start) {
#pragma unroll
        for (int octet = 0; octet < WARP_OCTETS; ++octet) {
            const uint32_t place = token_of(start, octet) / BLOCK_TOKENS;
            blocks[octet] = list ? list[place] : block_address(op, pages, place);
        }
    };

    // Load the queries. With lists, the previous launch is the selection, so the queries are ready before the wait.
    if (!lists) wait_for_inputs();
    copy_queries<WIDTH, WARP_QUERIES>(op, queries + warp * WARP_QUERIES, [&](uint32_t i) {
        return Query{at, first_head + min(warp * WARP_QUERIES + i, heads - 1)};
    });
    if (lists) wait_for_inputs();
    look_up(begin);
    wait_for_copies<0>();
    __syncthreads();  // Each warp copied a quarter of the queries, and reads them all.

    const uint32_t first_chunk = warp * WARP_CHUNKS;
    Softmax<WARP_CHUNKS> softmax(WIDTH);
    for (uint32_t start = begin; start < end; start += TILE_TOKENS) {
        // Score this warp's tokens, and fetch their values. No other warp needs their keys, so those stay in registers.
        Loaded<Cache> keys[WARP_OCTETS];
        OctetCopier<Cache> copiers[WARP_OCTETS];
#pragma unroll
        for (int octet = 0; octet < WARP_OCTETS; ++octet) {
            const Entry key{blocks[octet] + head_offset(kv_head, WIDTH, Cache::FORMAT), token_of(start, octet)};
            keys[octet].load(key);
            copiers[octet].start(values[warp * WARP_OCTETS + octet], key.value<Cache>());
        }

        float own[WARP_OCTETS][4] = {};
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            QueryChunk query;
            query.load<WIDTH>(queries, chunk);
#pragma unroll
            for (int octet = 0; octet < WARP_OCTETS; ++octet) query.multiply(own[octet], keys[octet].slice(chunk));
        }
        look_up(start + TILE_TOKENS);
#pragma unroll
        for (int octet = 0; octet < WARP_OCTETS; ++octet) {
            const uint32_t token = start + (warp * WARP_OCTETS + octet) * OCTET + 2 * t;
            const auto masked = [&](int i) { return token + i % 2 < end ? own[octet][i] : -INFINITY; };
            tile_scores[warp * WARP_OCTETS + octet][lane] = {masked(0), masked(1), masked(2), masked(3)};
            copiers[octet].finish(values[warp * WARP_OCTETS + octet]);
        }
        wait_for_copies<0>();
        __syncthreads();  // Every warp's scores and values are in shared memory before any are read.

        // Sum this warp's chunks of the values, over all the tile's tokens.
        float scores[TILE_OCTETS][4];
#pragma unroll
        for (int octet = 0; octet < TILE_OCTETS; ++octet) {
            const float4 four = tile_scores[octet][lane];
            scores[octet][0] = four.x, scores[octet][1] = four.y, scores[octet][2] = four.z, scores[octet][3] = four.w;
        }
        if (first_chunk < CHUNKS) attend_tile<WIDTH>(&softmax, &scores, values, first_chunk);
        __syncthreads();  // No warp still reads the scores and values that the next tile overwrites.
    }

    // Store the gated result, or this split's share of it.
    softmax.finish();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        if (first_chunk >= CHUNKS || g + 8 * half >= heads) break;
        const Query query{at, first_head + g + 8 * half};
        const size_t split = query.index(op) * partials.stride + blockIdx.z;
#pragma unroll
        for (int chunk = 0; chunk < WARP_CHUNKS; ++chunk) {
            const uint32_t slice = (first_chunk + chunk) * CHUNK_SLICES + t;
            if (partials.means)
                partials.means[split * (WIDTH / SLICE_VALUES) + slice] = pack_slice(softmax.result(half, chunk));
            else
                query.write(op, slice, softmax.result(half, chunk), query.gates(op, slice));
        }
        if (partials.means && warp == 0 && t == 0)
            partials.weights[split] = softmax.largest[half] + __log2f(softmax.totals[half]);
    }
}

/// Joins the splits of one head. A padding row has none, and gets zeros.
///
/// A launch of its own spreads this over many multiprocessors. If the last split to finish did it, one thread block
/// would have to read them all.
__global__ void __launch_bounds__(MERGE_THREADS) merge_splits(const Attention op, Partials partials) {
    // Loads in flight for each thread, which cover a sparse row of Flash-Next in one round.
    constexpr uint32_t BATCH = 5;
    constexpr uint32_t MOST_LANE_GROUPS = MERGE_THREADS * SLICE_VALUES / 64;
    __shared__ __align__(16) Slice sums[MERGE_THREADS];
    __shared__ float2 largest_and_total[MOST_LANE_GROUPS];
    const size_t head = Query{blockIdx.y, blockIdx.x}.index(op);
    const uint32_t width = op.head_width, lanes = width / SLICE_VALUES, lane_groups = MERGE_THREADS / lanes;
    const uint32_t lane_group = threadIdx.x / lanes, tokens = listed_tokens(op, op.window.rows[blockIdx.y]);
    const uint32_t splits = divide_up(tokens, split_tokens(tokens));
    const float* weights = partials.weights + head * partials.stride;
    const uint4* means = partials.means + head * partials.stride * lanes + threadIdx.x % lanes;
    const bool gated = op.gated && threadIdx.x < width;
    const float gate = gated ? fast_sigmoid(__half2float(raw_query(op, head)[width + threadIdx.x])) : 1.f;
    wait_for_inputs();

    // A group of lanes spans the head's width. Each group joins every `lane_groups`th split.
    Slice sum{};
    float largest = -FLT_MAX, total = 0.f;
    for (uint32_t first = lane_group; first < splits; first += BATCH * lane_groups) {
        uint4 batch[BATCH];
        float logs[BATCH], best = largest;
#pragma unroll
        for (uint32_t i = 0; i < BATCH; ++i) {
            const uint32_t split = first + i * lane_groups;
            batch[i] = split < splits ? means[split * lanes] : uint4{};
            logs[i] = split < splits ? weights[split] : -INFINITY;
        }
#pragma unroll
        for (const float log : logs) best = fmaxf(best, log);
        const float shrink = approximate_exp2(largest - best);
        largest = best, total *= shrink;
#pragma unroll
        for (float& value : sum.values) value *= shrink;
#pragma unroll
        for (uint32_t i = 0; i < BATCH; ++i) {
            const float weight = approximate_exp2(logs[i] - largest);
            const Slice mean = unpack_slice(batch[i]);
            total += weight;
#pragma unroll
            for (int j = 0; j < SLICE_VALUES; ++j) sum.values[j] = fmaf(weight, mean.values[j], sum.values[j]);
        }
    }
    sums[threadIdx.x] = sum;
    if (threadIdx.x % lanes == 0) largest_and_total[lane_group] = {largest, total};
    __syncthreads();  // Every group's sums are written before any are read.
    if (threadIdx.x >= width) return;

    // Each thread joins the groups' sums for one value.
    float value = total = 0.f;
#pragma unroll 8
    for (uint32_t other = 0; other < lane_groups; ++other) largest = fmaxf(largest, largest_and_total[other].x);
#pragma unroll 8
    for (uint32_t other = 0; other < lane_groups; ++other) {
        const float weight = approximate_exp2(largest_and_total[other].x - largest);
        total = fmaf(weight, largest_and_total[other].y, total);
        value =
            fmaf(weight, sums[other * lanes + threadIdx.x / SLICE_VALUES].values[threadIdx.x % SLICE_VALUES], value);
    }
    op.output[head * width + threadIdx.x] = to_activation(splits ? value * approximate_inverse(total) * gate : 0.f);
}

}  // namespace

void start_listed(const Attention& op, Launch& launch, Span rows, Lists lists) {
    Partials partials{nullptr, nullptr, 1};
    const bool split = op.window.kind == ROW_KIND_GENERATED;
    if (split) {
        const uint32_t most_tokens = std::min(op.window.depth, first_sparse_index(op));
        const uint32_t splits = std::min(divide_up(most_tokens, TILE_TOKENS), MAX_SPLITS);
        const size_t count = size_t(rows.count) * op.heads * splits;
        partials = {take_scratch<uint4>(launch, count * op.head_width / SLICE_VALUES),
                    take_scratch<float>(launch, count), splits};
    }
    // One KV head's rows run together, so that the cache holds more of what they share. The splits that are
    // short or empty come last.
    const dim3 grid(rows.count, divide_up(op.heads / op.kv_heads, QUERY_TILE) * op.kv_heads, partials.stride);
    with_cache(op, launch, [&](auto cache) {
        start(launch, attend_listed<decltype(cache)>, {grid, FLASH_THREADS}, op, rows.first, lists, partials);
    });
    if (split) start(launch, merge_splits, {dim3(op.heads, rows.count), MERGE_THREADS}, op, partials);
}
