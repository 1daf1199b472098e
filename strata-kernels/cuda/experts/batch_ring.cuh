// A batch's activations on their way through a ring in shared memory, for the experts' products with mma. Short rows
// are *held* whole instead, so that they can meet many strips with no further copy or barrier.
#pragma once

#include "experts/batch.cuh"

constexpr uint32_t BATCH_WARPS = 8, BATCH_THREADS = BATCH_WARPS * WARP;
/// Tiles between two barriers.
constexpr uint32_t STEP_TILES = 2;

/// Four threads copy each row, and a step's scales, one each.
class BatchRing {
  public:
    /// One tile of every row.
    struct Place {
        uint4 codes[BATCH_THREADS];
        float scales[MAX_INPUT_BLOCKS][BATCH_ROWS];

        /// What the lane brings to an MMA with rows `8 n` to `8 n + 7`.
        DEVICE uint4 lane_codes(uint32_t n) const { return codes[n * WARP + threadIdx.x % WARP]; }

        DEVICE const float* lane_scales(uint32_t n) const { return scales[0] + 8 * n + threadIdx.x % 4 * 2; }
    };

    static constexpr uint32_t STAGES = 4, BYTES = STAGES * STEP_TILES * sizeof(Place);
    /// The longest rows that can be held, with which two blocks still fit on a gaming card's multiprocessor.
    static constexpr uint32_t HELD_TILES = 10, HELD_BYTES = HELD_TILES * sizeof(Place);

    /// `source_row` gives the row of `source` for a row of the batch.
    template <typename SourceRow>
    DEVICE BatchRing(const PreparedRows& source, uint32_t rows, bool is_held, SourceRow source_row)
        : tiles(source.tiles), rows(rows), is_held(is_held), source(source) {
        static_assert(BATCH_THREADS == 4 * BATCH_ROWS);
        row_start = source_row(min(threadIdx.x / 4, rows - 1)) * tiles;
#pragma unroll 1
        for (uint32_t step = 0; step < (is_held ? HELD_TILES / STEP_TILES : STAGES - 1); ++step)
            fetch(step * STEP_TILES);
    }

    /// The whole block calls it once. It also shows what else the block has put in shared memory.
    DEVICE void begin() const {
        if (is_held) wait_for_copies<0>();
        __syncthreads();  // Shows everyone's copies.
    }

    /// The whole block calls it before reading each step, in ascending order.
    DEVICE void reach(uint32_t first_tile) const {
        if (is_held) return;
        wait_for_copies<STAGES - 2>();
        // Shows everyone's copies, and frees the stage that is fetched next.
        sync_roles();
        fetch(first_tile + (STAGES - 1) * STEP_TILES);
    }

    /// A step's second tile follows its first.
    DEVICE Place* place_of(uint32_t tile) const {
        return reinterpret_cast<Place*>(dynamic_shared()) + (is_held ? tile : tile % (STAGES * STEP_TILES));
    }

    const uint32_t tiles;
    const uint32_t rows;
    const bool is_held;

  private:
    /// Past a row's last tile, a step reads into the next row or the scales, and gives those codes a scale of zero.
    DEVICE void fetch(uint32_t first_tile) const {
        if (const uint32_t row = threadIdx.x / 4, t = threadIdx.x % 4; first_tile < tiles && row < rows) {
            Place* const place = place_of(first_tile);
            const uint4* const from =
                reinterpret_cast<const uint4*>(source.codes) + size_t(row_start + first_tile) * 4 + t;
#pragma unroll
            for (uint32_t i = 0; i < STEP_TILES; ++i) copy_async(place[i].codes + threadIdx.x, from + 4 * i);
            if (const uint32_t tile = t % STEP_TILES, block = t / STEP_TILES; block < source.blocks)
                copy_word_async(place[tile].scales[block] + row,
                                source.scales + ((row_start + first_tile + tile) * source.blocks + block),
                                first_tile + tile < tiles);
        }
        commit_copies();
    }

    const PreparedRows& source;
    uint32_t row_start;
};
