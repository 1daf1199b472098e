// Flash attention between all patches of a picture.
//
// A first launch adds the bias, rotates, pads each head to a whole number of chunks and lays it out as the warps will
// hold it, so that the second copies whole tiles as they lie.
#include "attention_flash.cuh"
#include "patches.cuh"

namespace {

constexpr uint32_t WIDTH = MAX_PATCH_HEAD_WIDTH;
constexpr uint32_t CHUNKS = WIDTH / SLICE_VALUES / CHUNK_SLICES;
constexpr uint32_t WARPS = 8, BLOCK_QUERIES = WARPS * QUERY_TILE;
constexpr uint32_t TILE_OCTETS = 8, TILE_TOKENS = TILE_OCTETS * OCTET;
using Octet = StagedOctet<WIDTH>;
constexpr uint32_t OCTET_PAIRS = sizeof(Octet) / sizeof(uint32_t);

/// Queries, keys and values, each ordered by head and octet of patches. Padding is zero.
struct Heads {
    Octet* octets;
    uint32_t heads, stride;

    DEVICE Octet* of(uint32_t part, uint32_t head) const { return octets + size_t(part * heads + head) * stride; }
};

/// A block lays out an octet of one head, and a thread one pair of values in each part.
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
    uint32_t results[3] = {};
#pragma unroll
    for (uint32_t part = 0; part < 3; ++part) {
        if (!real) break;
        const auto read = [&](uint32_t value) {
            const uint32_t at = (part * op.heads + blockIdx.y) * op.head_width + value;
            const Activation* from = op.qkv + size_t(patch) * 3 * op.heads * op.head_width + at;
            const float2 values = unpack_halves(*reinterpret_cast<const uint32_t*>(from));
            return float2{values.x + op.bias[at], values.y + op.bias[at + 1]};
        };
        float2 own = read(2 * pair);
        if (part < 2) {
            const float2 other = read(low ? 2 * pair + half : 2 * pair - half);
            own = {fmaf(other.x, sines[0], own.x * cosines[0]), fmaf(other.y, sines[1], own.y * cosines[1])};
        }
        results[part] = pack_halves(own.x, own.y);
    }
    // Pairs are transposed within a chunk, as in the text model's cache.
#pragma unroll
    for (uint32_t part = 0; part < 3; ++part) {
        uint4& slice = heads.of(part, blockIdx.y)[blockIdx.x][pair / 16][staged_slot(token, pair % 4)];
        reinterpret_cast<uint32_t*>(&slice)[pair / 4 % 4] = results[part];
    }
}

__global__ __launch_bounds__(WARPS* WARP, 2) void attend_patches(PatchAttention op, Heads heads) {
    __shared__ Octet keys[2][TILE_OCTETS], values[2][TILE_OCTETS];
    const uint32_t g = threadIdx.x % WARP / 4, t = threadIdx.x % 4, slot = staged_slot(g, t);
    const uint32_t count = op.grid.rows * op.grid.columns, head = blockIdx.y;
    const uint32_t first = blockIdx.x * BLOCK_QUERIES + threadIdx.x / WARP * QUERY_TILE;
    const auto stage = [&](uint32_t tile) {
#pragma unroll
        for (uint32_t pass = 0; pass < CHUNKS; ++pass) {
            const uint32_t octet = threadIdx.x / WARP, from = tile * TILE_OCTETS + octet, lane = threadIdx.x % WARP;
            copy_async(&keys[tile % 2][octet][pass][lane], &heads.of(1, head)[from][pass][lane]);
            copy_async(&values[tile % 2][octet][pass][lane], &heads.of(2, head)[from][pass][lane]);
        }
        commit_copies();
    };
    static_assert(WARPS == TILE_OCTETS && BLOCK_QUERIES % TILE_TOKENS == 0);
    wait_for_inputs();
    stage(0);
    QueryChunk queries[CHUNKS];
#pragma unroll
    for (uint32_t chunk = 0; chunk < CHUNKS; ++chunk) {
        const Octet* octets = heads.of(0, head) + first / OCTET;
        const uint4 upper = octets[0][chunk][slot], lower = octets[1][chunk][slot];
        queries[chunk] = {{{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}}};
    }

    Softmax<WIDTH, CHUNKS> softmax(op.head_width);
    for (uint32_t tile = 0, start = 0; start < count; ++tile, start += TILE_TOKENS) {
        // Past the barrier this tile has arrived, and no warp still reads the one before it.
        wait_for_copies<0>();
        __syncthreads();
        if (start + TILE_TOKENS < count) stage(tile + 1);
        float scores[TILE_OCTETS][4] = {};
#pragma unroll
        for (int i = 0; i < CHUNKS * TILE_OCTETS; ++i) {
            const int chunk = i / TILE_OCTETS, octet = i % TILE_OCTETS;
            queries[chunk].multiply(scores[octet], keys[tile % 2][octet][chunk][slot]);
        }
        if (start + TILE_TOKENS > count) {
#pragma unroll
            for (int i = 0; i < TILE_OCTETS * 4; ++i)
                if (start + i / 4 * OCTET + 2 * t + i % 2 >= count) scores[i / 4][i % 4] = -INFINITY;
        }
        softmax.add(scores, values[tile % 2], 0);
    }

    softmax.finish();
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i) {
        const uint32_t patch = first + g + i % 2 * 8, value = (i / 2 * CHUNK_SLICES + t) * SLICE_VALUES;
        Activation* to = op.output + (size_t(patch) * op.heads + head) * op.head_width + value;
        if (patch < count && value < op.head_width)
            *reinterpret_cast<uint4*>(to) = pack_slice(softmax.result(i % 2, i / 2));
    }
}

}  // namespace

void strata_patch_attention(const PatchAttention* op, Launch* launch) {
    const uint32_t blocks = divide_up(op->grid.rows * op->grid.columns, BLOCK_QUERIES);
    const uint32_t octets = blocks * BLOCK_QUERIES / OCTET;
    const Heads heads{take_scratch<Octet>(*launch, size_t(3) * op->heads * octets), op->heads, octets};
    start(*launch, lay_out, {dim3(octets, op->heads), OCTET_PAIRS}, *op, heads);
    start(*launch, attend_patches, {dim3(blocks, op->heads), WARPS * WARP}, *op, heads);
}
