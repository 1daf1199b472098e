// Appends rows to the KV cache and to the indexer's keys, and prepares their queries. A warp does one part of one row.
//
// The indexer keeps one *pooled* key for each complete block: the mean of its tokens' keys, normalised and rotated.
// Until a block is complete, those keys wait in a ring in the sequence's state.
#pragma once

#include "attention/attention.cuh"

constexpr uint32_t INDEXER_SLICES = INDEXER_WIDTH / SLICE_VALUES;
/// The blocks that one warp scores at a time.
constexpr uint32_t STRIP_BLOCKS = 32;
/// An *octet* is eight indexer heads, its *members*, ordered by chunk, member and slice. Lane `i` then finds its MMA
/// fragment at place `i` of each chunk.
constexpr uint32_t OCTET_SLICES = 8 * INDEXER_SLICES;

DEVICE uint32_t octet_offset(uint32_t member, uint32_t slice) {
    return slice / CHUNK_SLICES * WARP + member * CHUNK_SLICES + slice % CHUNK_SLICES;
}

/// A strip of pooled keys is four octets, and block `4 g + i` is member `g` of octet `i`.
DEVICE uint4* strip_address(const Attention& op, const Page* pages, uint32_t block) {
    uint4* page = reinterpret_cast<uint4*>(pages[block / PAGE_BLOCKS].pooled_keys + op.indexer.page_offset);
    return page + block % PAGE_BLOCKS / STRIP_BLOCKS * STRIP_BLOCKS * INDEXER_SLICES;
}

DEVICE RecentKey& ring_entry(const Attention& op, const Row& row, uint32_t index) {
    return reinterpret_cast<RecentKey*>(row.state + op.indexer.state_offset)[index % RECENT_KEYS];
}

/// Half a warp pools a block that ends in row `at`'s run. The block's tokens before that row come from the ring.
struct Pooling {
    const uint4* keys[BLOCK_TOKENS];
    Preparation prepare;

    DEVICE Pooling(const Attention& op, uint32_t at, uint32_t block) {
        const Row& row = op.window.rows[at];
        const uint32_t start = block * BLOCK_TOKENS;
#pragma unroll
        for (uint32_t token = 0; token < BLOCK_TOKENS; ++token) {
            const uint32_t index = start + token;
            keys[token] = index < row.index ? reinterpret_cast<const uint4*>(ring_entry(op, row, index).key)
                                            : slices_of(op.indexer.key, at + index - row.index, INDEXER_WIDTH);
        }
        const uint32_t* position =
            start < row.index ? ring_entry(op, row, start).position : (&row)[start - row.index].position;
        prepare = Preparation(op.rope, position, op.indexer.key_norm, INDEXER_SLICES);
    }

    DEVICE uint4 operator()(float epsilon) const {
        Slice mean{};
#pragma unroll
        for (const uint4* key : keys) {
            const Slice slice = unpack_slice(key[threadIdx.x % INDEXER_SLICES]);
#pragma unroll
            for (int i = 0; i < SLICE_VALUES; ++i)
                mean.values[i] = fmaf(slice.values[i], 1.f / BLOCK_TOKENS, mean.values[i]);
        }
        return prepare(mean, epsilon);
    }
};

/// Waits for the inputs, and writes a row's indexer queries as member `member` of one octet for each head.
DEVICE void prepare_indexer_queries(const Attention& op, uint32_t at, uint4* tile, uint32_t member) {
    constexpr uint32_t PASSES = MAX_INDEXER_HEADS / 2;
    const uint32_t heads = op.indexer.heads, slice = threadIdx.x % INDEXER_SLICES;
    const uint32_t half = threadIdx.x % WARP / INDEXER_SLICES;
    const Preparation prepare(op.rope, op.window.rows[at].position, op.indexer.query_norm, INDEXER_SLICES);
    const uint4* inputs = slices_of(op.indexer.query, size_t(at) * heads, INDEXER_WIDTH);
    wait_for_inputs();
    uint4 raw[PASSES] = {};
#pragma unroll
    for (uint32_t pass = 0; pass < PASSES; ++pass)
        if (2 * pass + half < heads) raw[pass] = inputs[(2 * pass + half) * INDEXER_SLICES + slice];
#pragma unroll
    for (uint32_t pass = 0; pass < PASSES; ++pass) {
        if (2 * pass >= heads) break;
        const uint4 query = prepare(unpack_slice(raw[pass]), op.epsilon);
        if (2 * pass + half < heads) tile[(2 * pass + half) * OCTET_SLICES + octet_offset(member, slice)] = query;
    }
}

/// Stores a lane's slice of a key or value in its block. Chunks are stored transposed, so one of the lane's four pairs
/// goes to each of the chunk's slices. The whole warp calls it.
DEVICE void cache_slice(const Attention& op, uint4* block, uint32_t token, uint32_t slice, uint4 pairs) {
    const uint32_t chunk = slice / CHUNK_SLICES;
    uint4* start = block + token % BLOCK_TOKENS * CHUNK_SLICES;
    if (op.cache == CACHE_FORMAT_F16) {
        uint32_t* first = reinterpret_cast<uint32_t*>(start + chunk * CHUNK_STRIDE) + slice % CHUNK_SLICES;
        first[0] = pairs.x, first[4] = pairs.y, first[8] = pairs.z, first[12] = pairs.w;
        return;
    }
    constexpr uint32_t GROUP_SLICES = CACHE_GROUP / SLICE_VALUES;
    static_assert(GROUP_SLICES == 2 * CHUNK_SLICES);
    const Slice own = unpack_slice(pairs);
    float largest = 0.f;
#pragma unroll
    for (const float value : own.values) largest = fmaxf(largest, fabsf(value));
#pragma unroll
    for (int distance = GROUP_SLICES / 2; distance; distance /= 2)
        largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
    const __half scale = to_activation(fminf(largest * (1.f / 127.f), MAX_CACHE_SCALE));
    const float inverse = __half2float(scale) > 0.f ? approximate_inverse(__half2float(scale)) : 0.f;
    // Codes are stored with 128 added, which makes them quick to widen.
    const auto code = [&](int i) { return min(max(__float2int_rn(own.values[i] * inverse), -127), 127) + 128; };
    uint16_t* first = reinterpret_cast<uint16_t*>(start + chunk / 2 * CHUNK_STRIDE) + slice % GROUP_SLICES;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) first[8 * pair] = uint16_t(code(2 * pair) | code(2 * pair + 1) << 8);
    uint8_t* scales = reinterpret_cast<uint8_t*>(block) + scales_offset(op.head_width, token);
    if (slice % GROUP_SLICES == 0) reinterpret_cast<__half*>(scales)[slice / GROUP_SLICES] = scale;
}

/// Appends the `part`th warp's worth of a row's keys and values.
DEVICE void append_heads(const Attention& op, uint32_t at, uint32_t part) {
    const Row& row = op.window.rows[at];
    const uint32_t width = op.head_width, lanes = width / SLICE_VALUES;
    const uint32_t place = part * WARP + threadIdx.x % WARP, slice = place % lanes;
    // Spare lanes repeat the last head.
    const uint32_t kv_head = min(place / lanes, op.kv_heads - 1);
    const Preparation prepare(op.rope, row.position, op.key_norm, lanes);
    const uint32_t token = row.index;
    uint4* block = block_address(op, row.pages, token / BLOCK_TOKENS) + head_offset(kv_head, width, op.cache);
    wait_for_inputs();
    const size_t head = size_t(at) * op.kv_heads + kv_head;
    const uint4 value = slices_of(op.value, head, width)[slice];
    const uint4 key = prepare(unpack_slice(slices_of(op.key, head, width)[slice]), op.epsilon);
    cache_slice(op, block, token, slice, key);
    cache_slice(op, block + half_block(width, op.cache), token, slice, value);
}

/// Pools the block that row `at` is in, if the run completes it and this is the run's first row in it. Only a run's
/// first row can need keys from the ring, so it also stores the run's last keys there, and no two warps race.
DEVICE void append_to_indexer(const Attention& op, uint32_t at) {
    constexpr uint32_t PASSES = RECENT_KEYS / 2;
    const Row row = op.window.rows[at];
    const uint32_t slice = threadIdx.x % INDEXER_SLICES, half = threadIdx.x % WARP / INDEXER_SLICES;
    const uint32_t remaining = row.run_length - row.run_offset, earlier = row.index % BLOCK_TOKENS;
    const uint32_t block = row.index / BLOCK_TOKENS;
    const bool pools = (earlier == 0 || row.run_offset == 0) && earlier + remaining >= BLOCK_TOKENS;
    const uint32_t kept_from = row.run_offset ? remaining : remaining - min(remaining, RECENT_KEYS);
    // The keys for the ring are loaded together, since a load that follows a store waits for it.
    uint4 kept[PASSES];
    const auto load_kept = [&] {
        wait_for_inputs();
#pragma unroll
        for (uint32_t pass = 0; pass < PASSES; ++pass) {
            const uint32_t later = kept_from + 2 * pass + half;
            if (later < remaining) kept[pass] = slices_of(op.indexer.key, at + later, INDEXER_WIDTH)[slice];
        }
    };
    const uint32_t own = kept_from + threadIdx.x % WARP;
    const uint32_t* from = op.window.rows[at + min(own, remaining - 1)].position;
    const uint4 position{from[0], from[1], from[2], 0};
    if (pools) {
        const Pooling pool(op, at, block);
        uint4* octet = strip_address(op, row.pages, block) + block % 4 * OCTET_SLICES;
        load_kept();
        const uint4 key = pool(op.epsilon);
        if (half == 0) octet[octet_offset(block % STRIP_BLOCKS / 4, slice)] = key;
    } else {
        load_kept();
    }
    __syncwarp();  // Every lane has pooled from the ring before any overwrites it.
    if (own < remaining) *reinterpret_cast<uint4*>(ring_entry(op, row, row.index + own).position) = position;
#pragma unroll
    for (uint32_t pass = 0; pass < PASSES; ++pass) {
        const uint32_t later = kept_from + 2 * pass + half;
        if (later < remaining) reinterpret_cast<uint4*>(ring_entry(op, row, row.index + later).key)[slice] = kept[pass];
    }
}

/// A warp prepares this many loads of query heads, which share their sines and cosines.
constexpr uint32_t QUERY_PASSES = 4;

/// Normalises and rotates the `part`th warp's worth of a row's query heads, into the output.
DEVICE void prepare_queries(const Attention& op, uint32_t at, uint32_t part) {
    const uint32_t lanes = op.head_width / SLICE_VALUES, slice = threadIdx.x % lanes, step = WARP / lanes;
    const uint32_t first = part * QUERY_PASSES * step + threadIdx.x % WARP / lanes;
    const Preparation prepare(op.rope, op.window.rows[at].position, op.query_norm, lanes);
    // Spare lanes repeat the last head.
    const auto head = [&](uint32_t pass) { return size_t(at) * op.heads + min(first + pass * step, op.heads - 1); };
    wait_for_inputs();
    uint4 raw[QUERY_PASSES];
#pragma unroll
    for (uint32_t pass = 0; pass < QUERY_PASSES; ++pass)
        raw[pass] = reinterpret_cast<const uint4*>(raw_query(op, head(pass)))[slice];
#pragma unroll
    for (uint32_t pass = 0; pass < QUERY_PASSES; ++pass)
        reinterpret_cast<uint4*>(op.output)[head(pass) * lanes + slice] = prepare(unpack_slice(raw[pass]), op.epsilon);
}

/// The warps that each kind of work takes for one row.
struct Parts {
    uint32_t heads, queries, all;

    __host__ __device__ explicit Parts(const Attention& op)
        : heads(divide_up(op.kv_heads * op.head_width, WARP * SLICE_VALUES)),
          queries(op.output ? divide_up(op.heads * op.head_width, QUERY_PASSES * WARP * SLICE_VALUES) : 0),
          all(heads + queries + (op.indexer.heads ? 1 : 0)) {}
};

/// The work of the `warp`th of the warps that append a window. Spare warps, and those of padding rows, only wait.
DEVICE void append(const Attention& op, uint32_t warp) {
    const Parts parts(op);
    const uint32_t at = warp / parts.all, part = warp % parts.all;
    if (at >= op.window.count || !op.window.rows[at].state)
        wait_for_inputs();
    else if (part >= parts.heads + parts.queries)
        append_to_indexer(op, at);
    else if (part >= parts.heads)
        prepare_queries(op, at, part - parts.heads);
    else
        append_heads(op, at, part);
}
