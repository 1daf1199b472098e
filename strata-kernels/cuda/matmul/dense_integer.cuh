// The integer product of prompt rows on its way through a block: the rows as 8-bit blocks in a ring in shared memory,
// and two strips a warp, decoded into registers.
//
// Scaling an MMA's sums takes more instructions than the MMA does. So this is not the contract of generated rows, whose
// bits the CPU must match, but the shortest sequence: one FMA for each group of weights, and one for each block of
// activations. Offsets are left to a small product of their own.
#pragma once

#include <string.h>

#include "matmul/dense_task.cuh"
#include "matmul/product.cuh"

namespace integer {

constexpr uint32_t WARPS = 4, THREADS = WARPS * WARP, STRIPS = 2, MOST_ROWS = 128;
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

template <uint32_t ROWS>
class Ring {
  public:
    struct Stage {
        uint4 codes[ROWS * TILE_WIDTH / sizeof(uint4)];
        float scales[MAX_INPUT_BLOCKS][ROWS];
    };

    static constexpr uint32_t STAGES = 3, BYTES = STAGES * sizeof(Stage);

    DEVICE Ring(const Rows& rows, uint32_t first_row, uint32_t tiles) : rows(rows), first_row(first_row), tiles(tiles) {
#pragma unroll
        for (uint32_t tile = 0; tile < STAGES - 1; ++tile) fetch(tile);
    }

    /// The whole block calls it for each tile in turn, perhaps in different branches.
    DEVICE const Stage& reach(uint32_t tile) const {
        wait_for_copies<STAGES - 2>();
        sync_roles();  // Shows everyone's copies, and frees the stage that is fetched next.
        fetch(tile + STAGES - 1);
        return stage(tile);
    }

  private:
    DEVICE static Stage& stage(uint32_t tile) { return reinterpret_cast<Stage*>(dynamic_shared())[tile % STAGES]; }

    DEVICE void fetch(uint32_t tile) const {
        if (tile < tiles) {
            Stage& to = stage(tile);
            const uint4* codes = reinterpret_cast<const uint4*>(rows.codes) + (tile * rows.room + first_row) * 4;
#pragma unroll
            for (uint32_t at = 0; at < 4 * ROWS; at += THREADS)
                copy_async(to.codes + threadIdx.x + at, codes + threadIdx.x + at);
            if (const uint32_t block = threadIdx.x / (ROWS / 4), row = threadIdx.x % (ROWS / 4) * 4;
                block < rows.blocks)
                copy_async(to.scales[block] + row,
                           rows.scales + ((tile * rows.blocks + block) * rows.room + first_row + row));
        }
        commit_copies();
    }

    const Rows& rows;
    uint32_t first_row, tiles;
};

/// A lane's share of a tile as signed bytes that are spread over their whole range, and what one of them is worth.
template <int GROUPS>
struct Weights {
    uint32_t codes[4][2];
    float scale[GROUPS][2];

    template <Format F>
    DEVICE void decode(const typename Tile<F>::Raw& raw, uint32_t tile) {
        const Codes decoded = Tile<F>::decode(raw, tile, threadIdx.x % WARP);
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

/// Adds the products with the codes. Switching on the format for every tile spares a copy of the loop for each.
template <int GROUPS, int BLOCKS, uint32_t ROWS>
DEVICE void add_codes(Sums<ROWS>& sums, const Strip (&strips)[STRIPS], const Ring<ROWS>& ring, uint32_t tiles) {
    constexpr FormatSet SET = formats_with(GROUPS, BLOCKS);
    constexpr int BLOCK_GROUPS = GROUPS / BLOCKS;
    const uint32_t lane = threadIdx.x % WARP;
    const Format format = strips[0].format;
    if (!(SET & set_of(format))) return;
    // The next tile, still packed.
    uint32_t words[STRIPS][sizeof(Tile<FORMAT_Q8_0>::Raw) / 4];
    const auto load = [&]<Format F>(uint32_t s, uint32_t tile) {
        const auto raw = Tile<F>::load(strips[s].bytes, tile, tiles, lane);
        static_assert(sizeof raw <= sizeof words[0]);
        memcpy(words[s], &raw, sizeof raw);
    };
    dispatch_format<SET>(format,
                         [&]<Format F>() { load.template operator()<F>(0, 0), load.template operator()<F>(1, 0); });
#pragma unroll 1
    for (uint32_t tile = 0; tile < tiles; ++tile) {
        Weights<GROUPS> weights[STRIPS] = {};
        __builtin_assume(SET & set_of(format));
        dispatch_format<SET>(format, [&]<Format F>() {
#pragma unroll
            for (uint32_t s = 0; s < STRIPS; ++s) {
                typename Tile<F>::Raw raw;
                memcpy(&raw, words[s], sizeof raw);
                weights[s].template decode<F>(raw, tile);
                load.template operator()<F>(s, min(tile + 1, tiles - 1));
            }
        });
        // Sums read as floats are offset by the rounder. One constant takes that off for all of a block's groups.
        float starts[STRIPS][BLOCKS][2];
#pragma unroll
        for (uint32_t i = 0; i < STRIPS * GROUPS * 2; ++i) {
            const uint32_t s = i / 2 / GROUPS, group = i / 2 % GROUPS;
            float& start = starts[s][group / BLOCK_GROUPS][i % 2];
            const float scale = weights[s].scale[group][i % 2];
            start = group % BLOCK_GROUPS ? fmaf(scale, -ROUNDER, start) : scale * -ROUNDER;
        }
        const auto& stage = ring.reach(tile);
#pragma unroll
        for (uint32_t n = 0; n < ROWS / 8; ++n) {
            const uint4 bytes = stage.codes[n * WARP + lane];
            const uint32_t inputs[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
            for (uint32_t s = 0; s < STRIPS; ++s)
#pragma unroll
                for (int block = 0; block < BLOCKS; ++block) {
                    const float2 pair = *reinterpret_cast<const float2*>(stage.scales[block] + 8 * n + lane % 4 * 2);
                    const float* start = starts[s][block];
                    float terms[4] = {start[0], start[0], start[1], start[1]};
#pragma unroll
                    for (int group = block * BLOCK_GROUPS; group < (block + 1) * BLOCK_GROUPS; ++group) {
                        FloatSums<0> own;
                        add_group<GROUPS>(own.bits, weights[s].codes, inputs, group);
#pragma unroll
                        for (int i = 0; i < 4; ++i)
                            terms[i] = fmaf(__int_as_float(own.bits[i]), weights[s].scale[group][i / 2], terms[i]);
                    }
#pragma unroll
                    for (int i = 0; i < 4; ++i) sums[s][n][i] = fmaf(terms[i], i % 2 ? pair.y : pair.x, sums[s][n][i]);
                }
        }
    }
}

}  // namespace integer
