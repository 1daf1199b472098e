// Flash attention between all patches of a picture.
//
// A first launch adds the bias, applies RoPE, pads each head to a whole number of chunks and lays it out as it will lie
// in shared memory. The second can then copy whole tiles as they are.
#include "attention/flash.cuh"
#include "vision/patches.cuh"

namespace {

constexpr uint32_t WIDTH = MAX_PATCH_HEAD_WIDTH;
constexpr uint32_t CHUNKS = WIDTH / SLICE_VALUES / CHUNK_SLICES;
/// Tiles of queries for each warp. With one, reading keys and values from shared memory outlasts the products.
constexpr uint32_t TILES = 2;
constexpr uint32_t BLOCK_QUERIES = FLASH_WARPS * TILES * QUERY_TILE;
constexpr uint32_t TILE_OCTETS = 8, TILE_TOKENS = TILE_OCTETS * OCTET;
using Octet = SharedOctet<WIDTH>;
constexpr uint32_t OCTET_PAIRS = sizeof(Octet) / sizeof(uint32_t);

/// Queries, keys and values, each ordered by head and octet of patches. Padding is zero.
struct Heads {
    Octet* octets;
    uint32_t heads, stride;

    DEVICE Octet* of(uint32_t part, uint32_t head) const { return octets + size_t(part * heads + head) * stride; }
};

/// A block lays out an octet of patches, and a thread one pair of values in each part of every head.
__global__ __launch_bounds__(OCTET_PAIRS) void lay_out(PatchAttention op, Heads heads) {
    const uint32_t token = threadIdx.x / (WIDTH / 2), pair = threadIdx.x % (WIDTH / 2);
    const uint32_t patch = blockIdx.x * OCTET + token, half = op.head_width / 2, quarter = half / 2;
    const bool real = patch < op.grid.rows * op.grid.columns && pair < half, low = 2 * pair < half;
    const uint2 place = patch_place(op.grid, patch);
    float sines[2], cosines[2];
#pragma unroll
    for (uint32_t i = 0; i < 2; ++i) {
        const uint32_t turn = (2 * pair + i) % half;
        const float frequency = exp2f(-log2f(op.rope_base) * float(turn % quarter) / float(quarter));
        sincospif(float(turn < quarter ? place.y : place.x) * frequency * 0.31830989f, &sines[i], &cosines[i]);
        if (low) sines[i] = -sines[i];
    }
    wait_for_inputs();
#pragma unroll 4
    for (uint32_t index = 0; index < 3 * op.heads; ++index) {
        const auto read = [&](uint32_t value) {
            const uint32_t at = index * op.head_width + value;
            const Activation* from = op.qkv + size_t(patch) * 3 * op.heads * op.head_width + at;
            const float2 values = real ? unpack_halves(*reinterpret_cast<const uint32_t*>(from)) : float2{};
            const float2 bias = real ? *reinterpret_cast<const float2*>(op.bias + at) : float2{};
            return float2{values.x + bias.x, values.y + bias.y};
        };
        float2 own = read(2 * pair);
        const float2 other = read(low ? 2 * pair + half : 2 * pair - half);
        if (index < 2 * op.heads)
            own = {fmaf(other.x, sines[0], own.x * cosines[0]), fmaf(other.y, sines[1], own.y * cosines[1])};
        // Pairs are transposed within a chunk, as in the KV cache (see `attention/attention.cuh`).
        uint4& slice = heads.of(0, index)[blockIdx.x][pair / 16][swizzled_place(token, pair % 4)];
        reinterpret_cast<uint32_t*>(&slice)[pair / 4 % 4] = pack_halves(own.x, own.y);
    }
}

/// A block takes `BLOCK_QUERIES` patches of one head. Keys and values pass through two buffers, a tile at a time.
__global__ __launch_bounds__(FLASH_THREADS, 2) void attend_patches(PatchAttention op, Heads heads) {
    __shared__ Octet keys[2][TILE_OCTETS], values[2][TILE_OCTETS];
    const uint32_t g = threadIdx.x % WARP / 4, t = threadIdx.x % 4, slot = swizzled_place(g, t);
    const uint32_t count = op.grid.rows * op.grid.columns, head = blockIdx.y;
    const uint32_t first = blockIdx.x * BLOCK_QUERIES + threadIdx.x / WARP * TILES * QUERY_TILE;
    const auto fetch_tile = [&](uint32_t tile) {
        const auto copy = [&](Octet* to, const Octet* from) {
#pragma unroll
            for (uint32_t i = 0; i < TILE_OCTETS * CHUNKS * WARP; i += FLASH_THREADS)
                copy_async(reinterpret_cast<uint4*>(to) + i + threadIdx.x,
                           reinterpret_cast<const uint4*>(from) + i + threadIdx.x);
        };
        copy(keys[tile % 2], heads.of(1, head) + tile * TILE_OCTETS);
        copy(values[tile % 2], heads.of(2, head) + tile * TILE_OCTETS);
        commit_copies();
    };
    static_assert(TILE_OCTETS % FLASH_WARPS == 0 && BLOCK_QUERIES % TILE_TOKENS == 0);

    // Load the queries into registers.
    wait_for_inputs();
    fetch_tile(0);
    QueryChunk queries[TILES][CHUNKS];
#pragma unroll
    for (uint32_t i = 0; i < TILES * CHUNKS; ++i) {
        const Octet* octets = heads.of(0, head) + (first + i / CHUNKS * QUERY_TILE) / OCTET;
        const uint4 upper = octets[0][i % CHUNKS][slot], lower = octets[1][i % CHUNKS][slot];
        queries[i / CHUNKS][i % CHUNKS] = {
            {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}}};
    }

    // Attend to a tile at a time.
    Softmax<CHUNKS> softmax[TILES]{Softmax<CHUNKS>(op.head_width), Softmax<CHUNKS>(op.head_width)};
    for (uint32_t tile = 0, start = 0; start < count; ++tile, start += TILE_TOKENS) {
        wait_for_copies<0>();
        __syncthreads();  // This tile has landed, and no warp still reads the buffer that is filled next.
        if (start + TILE_TOKENS < count) fetch_tile(tile + 1);
        float scores[TILES][TILE_OCTETS][4] = {};
#pragma unroll
        for (int i = 0; i < CHUNKS * TILE_OCTETS; ++i) {
            const int chunk = i / TILE_OCTETS, octet = i % TILE_OCTETS;
            const uint4 key = keys[tile % 2][octet][chunk][slot];
#pragma unroll
            for (int own = 0; own < TILES; ++own) queries[own][chunk].multiply(scores[own][octet], key);
        }
        if (start + TILE_TOKENS > count) {
#pragma unroll
            for (auto& own : scores) {
#pragma unroll
                for (int i = 0; i < TILE_OCTETS * 4; ++i)
                    if (start + i / 4 * OCTET + 2 * t + i % 2 >= count) own[i / 4][i % 4] = -INFINITY;
            }
        }
        attend_tile<WIDTH, TILES>(softmax, scores, values[tile % 2], 0);
    }

    // Normalise and store the results, without the padding.
#pragma unroll
    for (int own = 0; own < TILES; ++own) {
        softmax[own].finish();
#pragma unroll
        for (int i = 0; i < 2 * CHUNKS; ++i) {
            const uint32_t patch = first + own * QUERY_TILE + g + i % 2 * 8,
                           value = (i / 2 * CHUNK_SLICES + t) * SLICE_VALUES;
            Activation* to = op.output + (size_t(patch) * op.heads + head) * op.head_width + value;
            if (patch < count && value < op.head_width)
                *reinterpret_cast<uint4*>(to) = pack_slice(softmax[own].result(i % 2, i / 2));
        }
    }
}

}  // namespace

void strata_patch_attention(const PatchAttention* op, Launch* launch) {
    const uint32_t blocks = divide_up(op->grid.rows * op->grid.columns, BLOCK_QUERIES);
    const uint32_t octets = blocks * BLOCK_QUERIES / OCTET;
    const Heads heads{take_scratch<Octet>(*launch, size_t(3) * op->heads * octets), op->heads, octets};
    start(*launch, lay_out, {octets, OCTET_PAIRS}, *op, heads);
    start(*launch, attend_patches, {dim3(blocks, op->heads), FLASH_THREADS}, *op, heads);
}
