// How a dense product of prompt rows is cut into tasks, and what both of its main loops share.
//
// A task's activations pass through a ring buffer in shared memory. Each *stage* of it holds one tile's width of all
// the task's rows. A row takes 128 bytes there, in pieces of 16, and piece `p` of row `r` lies at `p ^ (r % 8)`. This
// swizzle avoids bank conflicts.
#pragma once

#include <cuda.h>

#include "common/launch.cuh"
#include "formats/tile.cuh"

/// The warps that multiply. They form two *groups*, which are warpgroups on Hopper.
constexpr int GROUP_WARPS = 4, DENSE_WARPS = 2 * GROUP_WARPS;
constexpr int GROUP_THREADS = GROUP_WARPS * WARP, DENSE_THREADS = DENSE_WARPS * WARP;
constexpr int STAGE_ROW_BYTES = TILE_WIDTH * sizeof(Activation);
/// The swizzle goes by address, and repeats after this many bytes.
constexpr int SWIZZLE_BYTES = 8 * STAGE_ROW_BYTES;

/// A block's piece of work: one or two strips for each warp, times some rows, over a range of tiles.
struct Task {
    uint32_t first_strip;
    uint32_t first_row;
    uint32_t split;
    uint32_t first_tile;
    uint32_t end_tile;
};

/// A warp's strip of weights. If it only pads a part, `first_output` is past the part's outputs, and `bytes` are those
/// of the part's last strip.
struct Strip {
    const uint8_t* bytes;
    Format format;
    uint32_t part;
    uint32_t first_output;
};

/// The same rows times several matrices, its *parts*, whose strips are numbered in one sequence.
struct Dense {
    static constexpr uint32_t BAND = 8;

    const Activation* input;
    uint32_t rows;
    Matrix parts[MAX_PARTS];
    uint32_t part_count;
    /// How many separate sums the inputs are cut into. It must depend on the weights' shape alone, or a row's bits
    /// would depend on its companions.
    uint32_t splits;
    /// Whether the input was final before the previous launch began. The product then runs beside that launch, and
    /// waits for it only before it stores.
    bool starts_early;
    // `start_dense` or `cut_into_tasks` fills in the rest.
    /// The strips in a task. Where a warp takes one, they are all the warps, or on Hopper perhaps one group.
    uint32_t warps;
    /// How many tasks it takes to cover the strips, and the rows.
    uint32_t strip_blocks;
    uint32_t row_blocks;
    /// Describes `input` to Hopper's tensor memory accelerator (TMA).
    CUtensorMap map;

    __host__ __device__ uint32_t inputs() const { return parts[0].inputs; }

    __host__ __device__ uint32_t tiles() const { return divide_up(inputs(), TILE_WIDTH); }

    __host__ __device__ uint32_t tasks() const { return strip_blocks * row_blocks * splits; }

    /// Tasks that run together cover a band of rows and a few strips, so that both operands are shared through L2.
    DEVICE Task task(uint32_t index, uint32_t task_rows) const {
        const uint32_t columns = strip_blocks * splits, band = index / (BAND * columns);
        const uint32_t height = min(BAND, row_blocks - band * BAND);
        const uint32_t within = index - band * BAND * columns, column = within / height, split = column / strip_blocks;
        return {column % strip_blocks * warps, (band * BAND + within % height) * task_rows, split,
                split * tiles() / splits, (split + 1) * tiles() / splits};
    }

    /// A group's warps must run the same code, so each part is padded to whole groups.
    __host__ __device__ uint32_t strips(uint32_t part) const {
        return divide_up(parts[part].outputs, GROUP_WARPS * STRIP_ROWS) * GROUP_WARPS;
    }

    uint32_t strips() const {
        uint32_t all = 0;
        for (uint32_t part = 0; part < part_count; ++part) all += strips(part);
        return all;
    }

    DEVICE Strip strip(uint32_t number) const {
        uint32_t part = 0;
#pragma unroll 1
        for (; part + 1 < part_count && number >= strips(part); ++part) number -= strips(part);
        const Matrix& matrix = parts[part];
        return {matrix.data + size_t(min(number, (matrix.outputs - 1) / STRIP_ROWS)) * matrix.strip_bytes,
                matrix.format, part, number * STRIP_ROWS};
    }
};

/// A warp's results: `sums[n][2 o + r]` is for output `2 g + o` of the strip and row `8 n + 2 t + r` of the task.
template <int ROWS>
using TaskSums = float[ROWS / 8][4];

/// Counts round a ring of stages. `parity` flips on each lap, as the phases of a stage's barriers do.
template <int STAGES>
struct StageCursor {
    uint32_t stage = 0;
    uint32_t parity = 0;

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};
