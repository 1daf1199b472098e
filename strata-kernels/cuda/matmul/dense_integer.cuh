// The integer product of prompt rows on its way through a block: 8-bit rows and packed weights pass through shared
// memory a tile at a time, and each warp decodes two strips into registers.
//
// Scaling an MMA's sums takes more instructions than the MMA does. So this is not the contract of generated rows, whose
// bits the CPU must match, but the shortest sequence: one FMA for each group of weights, and one for each block of
// activations. Offsets are left to a small product of their own. With one group and no offsets the two agree, which
// `experts/batch_paired.cu` relies on.
#pragma once

#include "matmul/dense_paired.cuh"
#include "matmul/product.cuh"

namespace integer {

using namespace paired;

/// Activations that share an offset, and tiles whose offsets one MMA takes.
constexpr uint32_t OFFSET_INPUTS = 32, OFFSET_TILES = 8;

/// The formats with so many `groups` of weights in a tile, which meet so many `blocks` of activations.
__host__ __device__ constexpr FormatSet formats_with(int groups, uint32_t blocks) {
    FormatSet set = 0;
#define ADD_FORMAT(name, ...)                                                               \
    if (layout_of(FORMAT_##name).groups == groups && input_blocks(FORMAT_##name) == blocks) \
        set |= set_of(FORMAT_##name);
    FOR_EACH_FORMAT(ADD_FORMAT)
#undef ADD_FORMAT
    // Its offsets are for 16 inputs each.
    return set & ~set_of(FORMAT_Q2_K);
}

constexpr FormatSet FORMATS = formats_with(1, 1) | formats_with(2, 1) | formats_with(4, 1) | formats_with(2, 2);
constexpr FormatSet WITH_OFFSETS = set_of(FORMAT_Q4_1, FORMAT_Q5_1, FORMAT_Q4_K, FORMAT_Q5_K);

/// The input, tile by tile so that a task's share of a tile is contiguous. Rows past the last hold anything.
struct Rows {
    /// [tile][row][TILE_WIDTH] and [tile][block][row].
    uint8_t* codes;
    float* scales;
    /// The mean of each `OFFSET_INPUTS` values, as [tile / OFFSET_TILES][row][16]. Null if no weights have offsets.
    __half* means;
    /// A multiple of `MOST_ROWS`.
    uint32_t room;
    uint32_t blocks;
};

/// One tile of a task. While one is multiplied, the next arrives in a second.
template <uint32_t ROWS>
struct Stage {
    uint4 codes[ROWS * TILE_WIDTH / sizeof(uint4)];
    float scales[MAX_INPUT_BLOCKS][ROWS];
    /// A smaller tile than Q8_0's has its block scales at `SCALES_AT`.
    uint8_t weights[WARPS * STRIPS][Tile<FORMAT_Q8_0>::bytes];

    static constexpr uint32_t SCALES_AT = 1024;

    DEVICE static Stage& of(uint32_t tile) { return reinterpret_cast<Stage*>(dynamic_shared())[tile % 2]; }
};

/// A thread's share of the copies into the stages, for weights of the formats in `SET`. Half a warp copies each strip.
template <FormatSet SET, uint32_t BLOCKS, uint32_t ROWS>
class Copier {
  public:
    DEVICE Copier(const Strip (&strips)[STRIPS], const Rows& rows, uint32_t first_row, uint32_t tiles)
        : room(rows.room),
          codes(reinterpret_cast<const uint4*>(rows.codes) + 4 * first_row + threadIdx.x),
          scales(rows.scales + (threadIdx.x / (ROWS / 4) * room + first_row + threadIdx.x % (ROWS / 4) * 4)),
          weights((threadIdx.x / LANES % STRIPS ? strips[1].bytes : strips[0].bytes) + threadIdx.x % LANES * 16) {
        dispatch_format<SET>(strips[0].format, [&]<Format F>() {
            static_assert(!Tile<F>::has_block_scales || Tile<F>::bytes <= Stage<ROWS>::SCALES_AT);
            tile_bytes = Tile<F>::bytes, scale_bytes = STRIP_ROWS * layout_of(F).block_scale_bytes;
        });
        block_scales = weights + tiles * tile_bytes;
    }

    /// Tiles come in ascending order.
    DEVICE void start(uint32_t tile) {
        Stage<ROWS>& stage = Stage<ROWS>::of(tile);
#pragma unroll
        for (uint32_t at = 0; at < 4 * ROWS; at += THREADS) copy_async(stage.codes + threadIdx.x + at, codes + at);
        if (threadIdx.x < BLOCKS * ROWS / 4) copy_async(stage.scales[0] + 4 * threadIdx.x, scales);
        const uint32_t own = threadIdx.x % LANES * 16;
        uint8_t* const to = stage.weights[threadIdx.x / LANES] + own;
#pragma unroll
        for (uint32_t at = 0; at < LARGEST; at += 16 * LANES)
            if (own + at < tile_bytes) copy_async(to + at, weights + at);
        if (BLOCKS == 1 && own < scale_bytes)
            copy_async(to + Stage<ROWS>::SCALES_AT, block_scales + tile / 4 * scale_bytes);
        commit_copies();
        codes += 4 * room, scales += BLOCKS * room, weights += tile_bytes;
    }

  private:
    static constexpr uint32_t LANES = WARP / STRIPS, LARGEST = [] {
        uint32_t largest = 0;
#define TRY_FORMAT(name, ...) \
    if (SET & set_of(FORMAT_##name) && Tile<FORMAT_##name>::bytes > largest) largest = Tile<FORMAT_##name>::bytes;
        FOR_EACH_FORMAT(TRY_FORMAT)
#undef TRY_FORMAT
        return largest;
    }();

    uint32_t room;
    const uint4* codes;
    const float* scales;
    const uint8_t *weights, *block_scales;
    uint32_t tile_bytes = 0, scale_bytes = 0;
};

/// A lane's share of a tile as signed bytes that are spread over their whole range, and what one of them is worth.
template <int GROUPS>
struct Weights {
    uint32_t codes[4][2];
    float scale[GROUPS][2];

    template <Format F>
    DEVICE void decode(const typename Tile<F>::Raw& raw, uint32_t tile) {
        const Codes decoded = Tile<F>::decode_in_pairs(raw, tile, threadIdx.x % WARP);
        constexpr int SHIFT = Tile<F>::has_offset ? 8 - layout_of(F).bits : Tile<F>::code_shift;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const uint32_t own = decoded.codes[i / 2][i % 2];
            codes[i / 2][i % 2] = Tile<F>::has_offset ? own << SHIFT ^ 0x80808080 : own;
            if (i / 2 < GROUPS) scale[i / 2][i % 2] = decoded.scale[i / 2][i % 2] * (1.f / (1 << SHIFT));
        }
    }
};

template <uint32_t ROWS>
using Sums = TaskSums<ROWS>[STRIPS];

/// Adds the products with the offsets that remain once codes are centred. They are small, so f16 holds them well
/// enough.
template <uint32_t ROWS>
DEVICE void add_offsets(Sums<ROWS>& sums, const Strip (&strips)[STRIPS], const Rows& rows, uint32_t first_row,
                        uint32_t tiles) {
    const uint32_t lane = threadIdx.x % WARP;
#pragma unroll 1
    for (uint32_t first = 0; first < tiles; first += OFFSET_TILES) {
        const uint2* from =
            reinterpret_cast<const uint2*>(rows.means) + (first / OFFSET_TILES * rows.room + first_row) * 4;
        uint2 means[ROWS / 8];
#pragma unroll
        for (uint32_t n = 0; n < ROWS / 8; ++n) means[n] = from[n * WARP + lane];
        uint32_t offsets[STRIPS][4] = {};
        dispatch_format<WITH_OFFSETS>(strips[0].format, [&]<Format F>() {
            constexpr float CENTRE = 1 << (layout_of(F).bits - 1);
#pragma unroll
            for (uint32_t i = 0; i < 2 * STRIPS; ++i) {
                // Past the last tile the means are zero.
                const uint32_t tile = min(first + lane % 4 * 2 + i % 2, tiles - 1);
                const Codes own = Tile<F>::decode(Tile<F>::load(strips[i / 2].bytes, tile, tiles, lane), tile, lane);
                const auto offset = [&](int group, int row) {
                    return fmaf(own.scale[group][row], CENTRE, own.offset[group][row]) * OFFSET_INPUTS;
                };
#pragma unroll
                for (int row = 0; row < 2; ++row)
                    offsets[i / 2][i % 2 * 2 + row] = pack_halves(offset(0, row), offset(1, row));
            }
        });
#pragma unroll
        for (uint32_t i = 0; i < ROWS / 8 * STRIPS; ++i)
            mma_f16(sums[i % STRIPS][i / STRIPS], offsets[i % STRIPS], means[i / STRIPS].x, means[i / STRIPS].y);
    }
}

/// Adds one tile's products. Each MMA starts a few turns before its sums are scaled, which the compiler would not
/// arrange with so few registers to spare.
template <int GROUPS, int BLOCKS, uint32_t ROWS, typename AllSums, typename Inputs>
DEVICE void add_tile(AllSums& sums, const Weights<GROUPS> (&weights)[STRIPS], const Inputs& stage) {
    constexpr int BLOCK_GROUPS = GROUPS / BLOCKS, TURNS = ROWS / 8 * STRIPS, LEAD = GROUPS == 4 ? 1 : 2;
    const uint32_t lane = threadIdx.x % WARP;
    // Sums read as floats are offset by the rounder. One constant takes that off for all of a block's groups.
    float starts[STRIPS][BLOCKS][2];
#pragma unroll
    for (uint32_t i = 0; i < STRIPS * GROUPS * 2; ++i) {
        const uint32_t s = i / 2 / GROUPS, group = i / 2 % GROUPS;
        float& start = starts[s][group / BLOCK_GROUPS][i % 2];
        const float scale = weights[s].scale[group][i % 2];
        start = group % BLOCK_GROUPS ? fmaf(scale, -ROUNDER, start) : scale * -ROUNDER;
    }
    // nvcc 13.0 gives only the first element of such an array its initial values, so none is summed in place.
    FloatSums<0> products[TURNS][GROUPS];
#pragma unroll
    for (int turn = -LEAD; turn < TURNS; ++turn) {
        if (const int next = turn + LEAD; next < TURNS) {
            const uint4 bytes = stage.codes[next / STRIPS * WARP + lane];
#pragma unroll
            for (int group = 0; group < GROUPS; ++group) {
                FloatSums<0> product;
                add_group<GROUPS>(product.bits, weights[next % STRIPS].codes, {bytes.x, bytes.y, bytes.z, bytes.w},
                                  group);
                products[next][group] = product;
            }
        }
        if (turn < 0) continue;
        const uint32_t n = turn / STRIPS, s = turn % STRIPS;
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block) {
            const float2 pair = *reinterpret_cast<const float2*>(stage.scales[block] + 8 * n + lane % 4 * 2);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                float term = starts[s][block][i / 2];
#pragma unroll
                for (int group = block * BLOCK_GROUPS; group < (block + 1) * BLOCK_GROUPS; ++group)
                    term = fmaf(__int_as_float(products[turn][group].bits[i]), weights[s].scale[group][i / 2], term);
                sums[s][n][i] = fmaf(term, i % 2 ? pair.y : pair.x, sums[s][n][i]);
            }
        }
    }
}

/// Makes a task's sums, if its strips have such a format. Switching on the format for every tile spares a copy of the
/// loop for each. A block's warps may be in different copies, and meet at the same barriers.
template <int GROUPS, int BLOCKS, uint32_t ROWS>
DEVICE void multiply(Sums<ROWS>& sums, const Strip (&strips)[STRIPS], const Rows& rows, uint32_t first_row,
                     uint32_t tiles) {
    constexpr FormatSet SET = formats_with(GROUPS, BLOCKS);
    const uint32_t lane = threadIdx.x % WARP;
    const Format format = strips[0].format;
    if (!(SET & set_of(format))) return;
    Copier<SET, BLOCKS, ROWS> copier(strips, rows, first_row, tiles);
    copier.start(0);
    if (SET & WITH_OFFSETS && WITH_OFFSETS & set_of(format)) add_offsets<ROWS>(sums, strips, rows, first_row, tiles);
#pragma unroll 1
    for (uint32_t tile = 0; tile < tiles; ++tile) {
        const Stage<ROWS>& stage = Stage<ROWS>::of(tile);
        wait_for_copies<0>();
        sync_roles();  // Shows everyone's copies, and frees the other stage.
        if (tile + 1 < tiles) copier.start(tile + 1);
        Weights<GROUPS> weights[STRIPS];
        dispatch_format<SET>(format, [&]<Format F>() {
#pragma unroll
            for (uint32_t s = 0; s < STRIPS; ++s) {
                const uint8_t* const packed = stage.weights[threadIdx.x / WARP * STRIPS + s];
                weights[s].template decode<F>(Tile<F>::load(packed, packed + Stage<ROWS>::SCALES_AT, lane), tile);
            }
        });
        add_tile<GROUPS, BLOCKS, ROWS>(sums, weights, stage);
    }
}

}  // namespace integer
