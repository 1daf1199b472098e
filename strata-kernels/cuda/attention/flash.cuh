// The pieces of flash attention that the dense, listed and vision kernels share.
//
// A warp works on 16 queries, which are the rows of its matrix products. Each row's arithmetic is its own, and a tile
// of tokens that is wholly masked changes none of its bits.
#pragma once

#include "attention/attention.cuh"

constexpr uint32_t FLASH_WARPS = 4;
constexpr uint32_t FLASH_THREADS = FLASH_WARPS * WARP;
constexpr uint32_t QUERY_TILE = 16;
/// The tokens in the columns of one MMA. Lane `4 g + t` moves slice `t` of each chunk of token `g`.
constexpr uint32_t OCTET = 8;

/// What a kernel must know of the KV cache when it is compiled.
template <uint32_t HEAD_WIDTH, CacheFormat CACHE_FORMAT>
struct CacheOf {
    static constexpr uint32_t WIDTH = HEAD_WIDTH, CHUNKS = WIDTH / SLICE_VALUES / CHUNK_SLICES;
    static constexpr CacheFormat FORMAT = CACHE_FORMAT;
};

/// Calls `visit` with the operation's `CacheOf`.
template <typename Visit>
void with_cache(const Attention& op, Launch& launch, Visit visit) {
    const auto with_format = [&]<CacheFormat FORMAT>() {
        if (op.head_width == 64) return visit(CacheOf<64, FORMAT>());
        if (op.head_width == 128) return visit(CacheOf<128, FORMAT>());
        if (op.head_width == 256) return visit(CacheOf<256, FORMAT>());
        launch.error = cudaErrorInvalidValue;
    };
    if (op.cache == CACHE_FORMAT_INT8) return with_format.template operator()<CACHE_FORMAT_INT8>();
    with_format.template operator()<CACHE_FORMAT_F16>();
}

/// One head of one row of the window.
struct Query {
    uint32_t row, head;

    DEVICE size_t index(const Attention& op) const { return size_t(row) * op.heads + head; }

    /// Holds the prepared query, and in the end the result.
    DEVICE uint4* output(const Attention& op) const {
        return reinterpret_cast<uint4*>(op.output + index(op) * op.head_width);
    }

    DEVICE uint4 gates(const Attention& op, uint32_t slice) const {
        return op.gated ? reinterpret_cast<const uint4*>(raw_query(op, index(op)) + op.head_width)[slice] : uint4{};
    }

    DEVICE void write(const Attention& op, uint32_t slice, Slice values, uint4 gates) const {
        const Slice gate = unpack_slice(gates);
#pragma unroll
        for (int i = 0; i < SLICE_VALUES; ++i) values.values[i] *= op.gated ? fast_sigmoid(gate.values[i]) : 1.f;
        output(op)[slice] = pack_slice(values);
    }
};

/// A prepared query in shared memory, padded so that eight of them lie in different banks.
template <uint32_t WIDTH>
using QueryRow = uint4[WIDTH / SLICE_VALUES + 1];

/// One warp starts copying `COUNT` prepared queries, of which `locate` names each.
template <uint32_t WIDTH, uint32_t COUNT, typename Locate>
DEVICE void copy_queries(const Attention& op, QueryRow<WIDTH>* queries, Locate locate) {
    constexpr uint32_t LANES = WIDTH / SLICE_VALUES;
#pragma unroll
    for (uint32_t first = 0; first < COUNT; first += WARP / LANES) {
        const uint32_t i = first + threadIdx.x % WARP / LANES, slice = threadIdx.x % LANES;
        copy_async(&queries[i][slice], locate(i).output(op) + slice);
    }
    commit_copies();
}

/// The A fragments of a tile of queries, for the two MMAs that cover one chunk.
struct QueryChunk {
    uint32_t steps[2][4];

    template <uint32_t WIDTH>
    DEVICE void load(const QueryRow<WIDTH>* queries, uint32_t chunk) {
        const uint32_t lane = threadIdx.x % WARP;
        const uint4* row = queries[lane % QUERY_TILE] + chunk * CHUNK_SLICES + lane / QUERY_TILE;
        load_matrices(steps[0], row);
        load_matrices(steps[1], row + 2);
    }

    DEVICE void multiply(float (&scores)[4], uint4 keys) const {
        mma_f16(scores, steps[0], keys.x, keys.y);
        mma_f16(scores, steps[1], keys.z, keys.w);
    }
};

/// An octet of keys or values in shared memory, by chunk and `swizzled_place`.
template <uint32_t WIDTH>
using SharedOctet = uint4[WIDTH / SLICE_VALUES / CHUNK_SLICES][WARP];

/// Swizzled, so that one slice of all eight tokens lies in different banks.
DEVICE uint32_t swizzled_place(uint32_t token, uint32_t slice) { return token * CHUNK_SLICES + (slice ^ token / 2); }

/// One token's key or value.
struct Entry {
    /// Its block's keys or values.
    const uint4* block;
    uint32_t token;

    DEVICE const uint4* lane_slice() const {
        return block + token % BLOCK_TOKENS * CHUNK_SLICES + threadIdx.x % CHUNK_SLICES;
    }

    template <typename Cache>
    DEVICE Entry value() const {
        return {block + half_block(Cache::WIDTH, Cache::FORMAT), token};
    }
};

/// A lane's slices of an entry, in registers as they are stored.
template <typename Cache>
struct Loaded {
    static constexpr bool CODES = Cache::FORMAT == CACHE_FORMAT_INT8;
    uint4 words[Cache::CHUNKS / (CODES ? 2 : 1)];
    uint2 scales;

    DEVICE void load(Entry entry) {
#pragma unroll
        for (int i = 0; i < sizeof(words) / sizeof(uint4); ++i)
            words[i] = __ldcg(entry.lane_slice() + i * CHUNK_STRIDE);
        const uint8_t* bytes = reinterpret_cast<const uint8_t*>(entry.block);
        if (CODES) scales = __ldcg(reinterpret_cast<const uint2*>(bytes + scales_offset(Cache::WIDTH, entry.token)));
    }

    DEVICE uint4 slice(int chunk) const {
        if (!CODES) return words[chunk];
        const uint4 codes = words[chunk / 2];
        const uint32_t scale = __byte_perm(chunk < 4 ? scales.x : scales.y, 0, chunk / 2 % 2 ? 0x3232 : 0x1010);
        // As an f16, 0x6400 plus a byte is 1024 plus that byte. Codes are stored with 128 added.
        const auto widen = [&](uint32_t four, uint32_t selector) {
            const uint32_t raised = __byte_perm(four, 0x64, selector);
            const __half2 pair = __hsub2(reinterpret_cast<const __half2&>(raised), __float2half2_rn(1024.f + 128.f));
            const __half2 scaled = __hmul2(pair, reinterpret_cast<const __half2&>(scale));
            return reinterpret_cast<const uint32_t&>(scaled);
        };
        const uint32_t low = chunk % 2 ? codes.z : codes.x, high = chunk % 2 ? codes.w : codes.y;
        return {widen(low, 0x4140), widen(low, 0x4342), widen(high, 0x4140), widen(high, 0x4342)};
    }
};

/// Brings an octet to shared memory as f16. It has arrived after `finish` and `wait_for_copies`. An f16 cache is copied
/// asynchronously, and an 8-bit one passes through registers, where it is widened.
template <typename Cache>
struct OctetCopier {
    Loaded<Cache> loaded;

    DEVICE static uint32_t slot() { return swizzled_place(threadIdx.x % WARP / 4, threadIdx.x % 4); }

    DEVICE void start(SharedOctet<Cache::WIDTH>& octet, Entry entry) {
        if constexpr (Loaded<Cache>::CODES) {
            loaded.load(entry);
        } else {
#pragma unroll
            for (int chunk = 0; chunk < Cache::CHUNKS; ++chunk)
                copy_async(&octet[chunk][slot()], entry.lane_slice() + chunk * CHUNK_STRIDE);
            commit_copies();
        }
    }

    DEVICE void finish(SharedOctet<Cache::WIDTH>& octet) const {
        if constexpr (Loaded<Cache>::CODES) {
#pragma unroll
            for (int chunk = 0; chunk < Cache::CHUNKS; ++chunk) octet[chunk][slot()] = loaded.slice(chunk);
        }
    }
};

/// A warp's online softmax and its weighted sums over `CHUNKS` chunks of the values. Lane `4 g + t` serves queries `g`
/// and `g + 8`, which are its *halves* 0 and 1.
template <uint32_t CHUNKS>
struct Softmax {
    /// From a score to the binary logarithm of its weight.
    float scale;
    float largest[2] = {-INFINITY, -INFINITY}, totals[2] = {};
    float sums[CHUNKS * CHUNK_SLICES][4] = {};

    DEVICE explicit Softmax(uint32_t head_width) : scale(1.44269504f / sqrtf(float(head_width))) {}

    /// Takes in a tile's scores, and gives its tokens' weights as A fragments. Masked scores are minus infinity. Each
    /// query needs an unmasked score in its first tile, or `largest - best` would be NaN.
    template <uint32_t OCTETS>
    DEVICE void weigh(const float (&scores)[OCTETS][4], uint32_t (&weights)[OCTETS / 2][4]) {
        float shrink[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float best = scores[0][2 * half];
#pragma unroll
            for (const auto& octet : scores) best = fmaxf(best, fmaxf(octet[2 * half], octet[2 * half + 1]));
            best = fmaxf(best, __shfl_xor_sync(~0u, best, 1));
            best = fmaxf(fmaxf(best, __shfl_xor_sync(~0u, best, 2)) * scale, largest[half]);
            shrink[half] = approximate_exp2(largest[half] - best);
            largest[half] = best;
            totals[half] *= shrink[half];
#pragma unroll
            for (int octet = 0; octet < OCTETS; ++octet) {
                const float even = approximate_exp2(fmaf(scores[octet][2 * half], scale, -best));
                const float odd = approximate_exp2(fmaf(scores[octet][2 * half + 1], scale, -best));
                totals[half] += even + odd;
                weights[octet / 2][octet % 2 * 2 + half] = pack_halves(even, odd);
            }
        }
        if (__any_sync(~0u, shrink[0] != 1.f || shrink[1] != 1.f)) {
#pragma unroll
            for (auto& sum : sums) sum[0] *= shrink[0], sum[1] *= shrink[0], sum[2] *= shrink[1], sum[3] *= shrink[1];
        }
    }

    /// Completes `totals`, of which each lane had a part.
    DEVICE void finish() { totals[0] = warp_sum<4>(totals[0]), totals[1] = warp_sum<4>(totals[1]); }

    /// Slice `t` of a chunk of the finished result.
    DEVICE Slice result(int half, int chunk) const {
        const float inverse = approximate_inverse(totals[half]);
        Slice slice;
#pragma unroll
        for (int i = 0; i < SLICE_VALUES; ++i)
            slice.values[i] = sums[chunk * CHUNK_SLICES + i / 2][2 * half + i % 2] * inverse;
        return slice;
    }
};

/// Adds a tile of tokens to the softmax of each of a warp's `TILES` tiles of queries, which share its values' loads.
template <uint32_t WIDTH, uint32_t TILES = 1, uint32_t CHUNKS, uint32_t OCTETS>
DEVICE void attend_tile(Softmax<CHUNKS>* softmax, const float (*scores)[OCTETS][4], const SharedOctet<WIDTH>* values,
                        uint32_t first_chunk) {
    uint32_t weights[TILES][OCTETS / 2][4];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) softmax[tile].weigh(scores[tile], weights[tile]);
    const uint32_t lane = threadIdx.x % WARP;
#pragma unroll
    for (int step = 0; step < OCTETS / 2; ++step) {
#pragma unroll
        for (int slice = 0; slice < CHUNKS * CHUNK_SLICES; slice += 2) {
            const uint4* chunk = values[2 * step + lane / OCTET % 2][first_chunk + slice / CHUNK_SLICES];
            uint32_t columns[4];
            load_matrices_transposed(columns, chunk + swizzled_place(lane % OCTET, slice % CHUNK_SLICES + lane / 16));
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) {
                mma_f16(softmax[tile].sums[slice], weights[tile][step], columns[0], columns[1]);
                mma_f16(softmax[tile].sums[slice + 1], weights[tile][step], columns[2], columns[3]);
            }
        }
    }
}
