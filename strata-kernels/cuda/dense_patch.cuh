// How a dense product of prompt rows is cut into patches, and what both of its main loops share.
//
// A patch's activations pass through a ring of stages in shared memory, one tile's width of all its rows a stage. A row
// takes 128 bytes there, and piece `p` of row `r` lies at `p ^ (r % 8)`, in pieces of 16 bytes.
#pragma once

#include <cuda.h>

#include "launch.cuh"
#include "tile.cuh"

/// The warps that multiply. They form two *groups*, which are warpgroups on Hopper.
constexpr int DENSE_WARPS = 8, DENSE_THREADS = DENSE_WARPS * WARP, GROUP_THREADS = DENSE_THREADS / 2;
constexpr int STAGE_ROW_BYTES = TILE_WIDTH * sizeof(Activation);
/// The swizzle goes by address, and repeats after this many bytes.
constexpr int SWIZZLE_BYTES = 8 * STAGE_ROW_BYTES;

/// A block's piece of work: a strip for each warp by some rows, over a range of tiles.
struct Patch {
    uint32_t first_strip;
    uint32_t first_row;
    uint32_t split;
    uint32_t first_tile;
    uint32_t end_tile;
};

/// Past the last part, `first_output` is past that part's outputs, and `bytes` are those of its last strip.
struct Strip {
    const uint8_t* bytes;
    Format format;
    uint32_t part;
    uint32_t first_output;
};

/// The same rows times several matrices, whose strips are numbered through.
struct Dense {
    const Activation* input;
    uint32_t rows;
    Matrix parts[MAX_PARTS];
    uint32_t part_count;
    /// How many separate sums the inputs are cut into. It must depend on the weights' shape alone.
    uint32_t splits;
    // `start_dense` fills in the rest.
    uint32_t strip_blocks;
    uint32_t row_blocks;
    /// Always zero, which the compiler must not know.
    uint32_t zero;
    /// Describes `input` to Hopper's copy engine.
    CUtensorMap map;

    __host__ __device__ uint32_t inputs() const { return parts[0].inputs; }

    __host__ __device__ uint32_t tiles() const { return divide_up(inputs(), TILE_WIDTH); }

    __host__ __device__ uint32_t patches() const { return strip_blocks * row_blocks * splits; }

    /// Visits this block's patches. Those that run together cover a band of rows and a few strips, so that both
    /// operands are shared through L2.
    template <int ROWS, typename Visit>
    DEVICE void each_patch(Visit visit) const {
        constexpr uint32_t BAND = 8;
#pragma unroll 1
        for (uint32_t index = blockIdx.x; index < patches(); index += gridDim.x) {
            const uint32_t columns = strip_blocks * splits, band = index / (BAND * columns);
            const uint32_t height = min(BAND, row_blocks - band * BAND), within = index - band * BAND * columns;
            const uint32_t column = within / height, split = column / strip_blocks;
            visit(Patch{column % strip_blocks * DENSE_WARPS, (band * BAND + within % height) * ROWS, split,
                        split * tiles() / splits, (split + 1) * tiles() / splits});
        }
    }

    DEVICE Strip strip(uint32_t number) const {
        uint32_t part = 0;
#pragma unroll 1
        for (; part + 1 < part_count && number * STRIP_ROWS >= parts[part].outputs; ++part)
            number -= divide_up(parts[part].outputs, STRIP_ROWS);
        const Matrix& matrix = parts[part];
        return {matrix.data + size_t(min(number, (matrix.outputs - 1) / STRIP_ROWS)) * matrix.strip_bytes,
                matrix.format, part, number * STRIP_ROWS};
    }
};

/// A warp's results: `sums[n][2 o + r]` is for output `2 g + o` of the strip and row `8 n + 2 t + r` of the patch.
template <int ROWS>
using PatchSums = float[ROWS / 8][4];

/// Counts round a ring of stages.
template <int STAGES>
struct StageCursor {
    uint32_t stage = 0;
    uint32_t parity = 0;

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};
