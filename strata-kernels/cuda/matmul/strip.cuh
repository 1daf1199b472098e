// Strips of weights times an operand of a few rows: the core of every product for generated rows.
//
// Weights are the MMA's large operand, so eight rows cost what one does. The format is chosen at run time, so one
// kernel serves every mix of formats. These loops are bound by instructions as much as by memory, so tiles go in runs
// of a fixed length, whose addresses are constants and whose work interleaves.
#pragma once

#include "formats/sets.cuh"
#include "matmul/operand.cuh"
#include "matmul/preload.cuh"
#include "matmul/product.cuh"

/// One lane's sums for a strip of format `F`, and its places in an operand with room for `SETS` tiles of rows.
template <Format F, uint32_t SETS = 1>
struct StripProduct {
    using Raw = typename Tile<F>::Raw;
    static constexpr uint32_t ROW_ROOM = SETS * ROW_TILE;

    const uint8_t* inputs[SETS];
    const float* scales;
    Codebook codebook;
    uint32_t rows;
    float totals[SETS][4];

    /// `rows` has a bit for each row that is wanted. Idle columns repeat one, so they read no further memory.
    DEVICE StripProduct(const Operand& operand, Codebook codebook, uint32_t rows)
        : codebook(codebook), rows(rows), totals{} {
        const uint32_t g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
        const Operand known{operand.data, operand.rows, operand.tiles, input_blocks(F), ROW_ROOM};
#pragma unroll
        for (uint32_t set = 0, row = g; set < SETS; ++set, row += ROW_TILE)
            inputs[set] = known.row(rows >> row & 1 ? row : __ffs(rows) - 1) + t * (Tile<F>::is_float ? 4 : 16);
        scales = known.scales() + 2 * t;
    }

    template <int LENGTH>
    struct Run {
        Raw raw[LENGTH];

        DEVICE Raw operator[](int i) const { return Tile<F>::share_block_scales(raw[i], raw[0]); }
    };

    template <int LENGTH>
    static DEVICE Run<LENGTH> load(const uint8_t* start, const uint8_t* block_scales) {
        Run<LENGTH> run;
#pragma unroll
        for (int i = 0; i < LENGTH; ++i)
            run.raw[i] = Tile<F>::load(start + i * Tile<F>::bytes, block_scales, threadIdx.x % WARP);
        return run;
    }

    /// A run longer than one starts on a multiple of four if the format has block scales.
    template <int LENGTH>
    static DEVICE Run<LENGTH> load(const uint8_t* strip, uint32_t first, uint32_t tiles) {
        return load<LENGTH>(strip + first * Tile<F>::bytes, Tile<F>::block_scales(strip, first, tiles));
    }

    /// Adds a run that starts at tile `first`.
    template <int LENGTH>
    DEVICE void add(const Run<LENGTH>& run, uint32_t first) {
        const uint32_t lane = threadIdx.x % WARP;
        constexpr uint32_t TILE_SCALES = input_blocks(F) * ROW_ROOM;
        const float* own_scales = scales + first * TILE_SCALES;
        // A second chain of MMAs halves the wait for their results.
        float others[SETS][4] = {};
#pragma unroll
        for (int i = 0; i < LENGTH; ++i) {
            if constexpr (Tile<F>::is_float) {
                uint32_t weights[4][4];
                decode_halves<F>(run[i], i, lane, weights);
#pragma unroll
                for (uint32_t set = 0; set < SETS; ++set) {
                    const uint32_t* halves = reinterpret_cast<const uint32_t*>(inputs[set]) + first * (TILE_WIDTH / 2) +
                                             i * (TILE_WIDTH / 2);
#pragma unroll
                    for (int j = 0; j < 4; ++j)
                        mma_f16(j % 2 ? others[set] : totals[set], weights[j], halves[8 * j], halves[8 * j + 4]);
                }
            } else {
                const Codes weights = Tile<F>::decode(run[i], i, lane, codebook);
#pragma unroll
                for (uint32_t set = 0; set < SETS; ++set)
                    accumulate<F, SETS == 1, ROW_ROOM>(
                        totals[set], weights,
                        *reinterpret_cast<const uint4*>(inputs[set] + first * TILE_WIDTH + i * TILE_WIDTH),
                        own_scales + (i * TILE_SCALES + set * ROW_TILE));
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < 4 * SETS; ++i)
            if (Tile<F>::is_float) totals[i / 4][i % 4] += others[i / 4][i % 4];
    }

    /// Adds tiles one by one, for what is left of a row after its runs.
    DEVICE void add_singly(const uint8_t* strip, uint32_t first, uint32_t tiles) {
        // Formats with block scales have whole runs.
        if constexpr (!Tile<F>::has_block_scales)
#pragma unroll 1
            for (; first < tiles; ++first) add(load<1>(strip, first, tiles), first);
    }

    /// Gives `place(row, pair, sums)` each wanted row's sums for a pair of the strip's outputs, and starts again.
    template <typename Place>
    DEVICE void store(Place place) {
        const uint32_t g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
#pragma unroll
        for (uint32_t i = 0; i < 2 * SETS; ++i) {
            float(&total)[4] = totals[i / 2];
            if (const uint32_t row = i / 2 * ROW_TILE + 2 * t + i % 2; rows >> row & 1)
                place(row, g, float2{total[i % 2], total[2 + i % 2]});
            total[i % 2] = total[2 + i % 2] = 0.f;
        }
    }
};

/// One warp's product of a whole strip, as a single segment, in runs of `PREFERRED` tiles, or fewer if the
/// format needs more registers.
template <FormatSet SET, int PREFERRED, uint32_t SETS = 1, typename Place>
DEVICE void multiply_strip(const uint8_t* strip, Format format, Codebook codebook, const Operand& operand,
                           uint32_t rows, Place place) {
    dispatch_format<SET>(format, [&]<Format F>() __attribute__((always_inline)) {
        constexpr int LENGTH = Tile<F>::is_float                     ? 2
                               : Tile<F>::has_block_scales           ? 4
                               : sizeof(typename Tile<F>::Raw) <= 12 ? PREFERRED
                                                                     : PREFERRED / 2;
        StripProduct<F, SETS> product(operand, codebook, rows);
        const uint32_t tiles = operand.tiles;
        uint32_t first = 0;
#pragma unroll 1
        for (; first + LENGTH <= tiles; first += LENGTH)
            product.add(product.template load<LENGTH>(strip, first, tiles), first);
        product.add_singly(strip, first, tiles);
        product.store(place);
    });
}

/// As `multiply_strip`, for a long strip that nothing could fetch early. A few warps must keep the memory busy, so each
/// has a ring of runs on their way. If no run fits, as on Turing, it reads longer runs in place instead.
template <FormatSet SET, uint32_t RING_BYTES, typename Place>
DEVICE void multiply_strip_through_ring(const uint8_t* strip, Format format, Codebook codebook, uint8_t* ring,
                                        const Operand& operand, uint32_t rows, Place place) {
    dispatch_format<SET>(format, [&]<Format F>() __attribute__((always_inline)) {
        constexpr uint32_t TILE_BYTES = Tile<F>::bytes, SCALE_BYTES = STRIP_ROWS * layout_of(F).block_scale_bytes;
        constexpr uint32_t LENGTH = Tile<F>::has_block_scales       ? 4
                                    : TILE_BYTES * 24 <= RING_BYTES ? 8
                                    : TILE_BYTES < 600              ? 4
                                    : TILE_BYTES < 1200             ? 2
                                                                    : 1;
        constexpr uint32_t RUN_BYTES = LENGTH * TILE_BYTES, STAGE_BYTES = RUN_BYTES + SCALE_BYTES;
        constexpr uint32_t STAGES = RING_BYTES / STAGE_BYTES;
        if constexpr (STAGES == 0) {
            multiply_strip<set_of(F), 8>(strip, F, codebook, operand, rows, place);
        } else {
            const uint32_t tiles = operand.tiles, runs = tiles / LENGTH, own = threadIdx.x % WARP * 16;
            const auto start_copy = [&](uint32_t run, uint8_t* stage) {
                const uint8_t* from = strip + (run * RUN_BYTES + own);
                if (run < runs) {
#pragma unroll
                    for (uint32_t at = 0; at < RUN_BYTES; at += 16 * WARP)
                        if (at + 16 * WARP <= RUN_BYTES || own < RUN_BYTES - at)
                            copy_async(stage + own + at, from + at);
                    if constexpr (SCALE_BYTES != 0)
                        if (own < SCALE_BYTES)
                            copy_async(stage + RUN_BYTES + own,
                                       Tile<F>::block_scales(strip, run * LENGTH, tiles) + own);
                }
                commit_copies();
            };
#pragma unroll 1
            for (uint32_t run = 0; run < STAGES; ++run) start_copy(run, ring + run * STAGE_BYTES);
            StripProduct<F> product(operand, codebook, rows);
            uint8_t* stage = ring;
#pragma unroll 1
            for (uint32_t run = 0; run < runs; ++run) {
                wait_for_copies<STAGES - 1>();
                __syncwarp();  // Shows the other lanes' copies.
                const auto loaded = product.template load<LENGTH>(stage, stage + RUN_BYTES);
                // Codebook formats have no registers for a whole run, and take long enough over the others.
                constexpr bool REFILLS_LATE = has_codebook(F) && STAGES > 1;
                if constexpr (REFILLS_LATE) product.add(loaded, run * LENGTH);
                __syncwarp();  // Every lane has read the stage that is filled next.
                start_copy(run + STAGES, stage);
                if constexpr (!REFILLS_LATE) product.add(loaded, run * LENGTH);
                stage = stage + STAGE_BYTES == ring + STAGES * STAGE_BYTES ? ring : stage + STAGE_BYTES;
            }
            if constexpr (LENGTH > 1) product.add_singly(strip, runs * LENGTH, tiles);
            product.store(place);
        }
    });
}

/// A warp starts copying a short strip whole, for a `multiply_strip` that would wait for its tiles a few at a time.
DEVICE void start_strip_copy(uint8_t* to, const uint8_t* strip, uint32_t bytes) {
#pragma unroll 2
    for (uint32_t at = threadIdx.x % WARP * 16; at < bytes; at += 16 * WARP) copy_async(to + at, strip + at);
}
