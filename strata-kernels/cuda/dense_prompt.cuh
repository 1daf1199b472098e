// The dense product of prompt rows: f16 tensor cores with f32 sums, straight from the packs.
//
// A warp decodes one strip into registers, a tile at a time, and multiplies it by up to 256 rows in shared memory.
// Blocks stay resident and take patches in turn, so the next patch's rows arrive during an epilogue. Every sum runs
// over its tiles in ascending order whatever the patch's height, which therefore may follow the row count.
#pragma once

#include <string.h>

#include "row_pipeline.cuh"
#include "tile.cuh"

/// The same rows times several matrices, whose strips are numbered through.
struct Dense {
    RowSource input;
    Matrix parts[MAX_PARTS];
    uint32_t part_count;
    /// How many separate sums the inputs are cut into. It must depend on the weights' shape alone.
    uint32_t splits;
    uint32_t strip_blocks;
    uint32_t row_blocks;

    __host__ __device__ uint32_t tiles() const { return divide_up(input.width, TILE_WIDTH); }

    __host__ __device__ uint32_t patches() const { return strip_blocks * row_blocks * splits; }

    /// Patches that run together cover a band of rows and a few strips, so both operands are shared through L2.
    DEVICE Patch patch(uint32_t index, uint32_t rows) const {
        constexpr uint32_t BAND = 8;
        const uint32_t columns = strip_blocks * splits, band = index / (BAND * columns);
        const uint32_t height = min(BAND, row_blocks - band * BAND), within = index - band * BAND * columns;
        const uint32_t column = within / height, split = column / strip_blocks;
        return {column % strip_blocks * DENSE_WARPS, (band * BAND + within % height) * rows, split,
                split * tiles() / splits, (split + 1) * tiles() / splits};
    }
};

/// A warp's strip. Past the last part, `first_output` is past that part's outputs.
struct Strip {
    uint32_t part;
    uint32_t first_output;

    DEVICE Strip(const Dense& dense, uint32_t number) : part(0), first_output(number * STRIP_ROWS) {
        for (; part + 1 < dense.part_count && first_output >= dense.parts[part].outputs; ++part)
            first_output -= divide_up(dense.parts[part].outputs, STRIP_ROWS) * STRIP_ROWS;
    }
};

/// Decodes a strip of any format, with the loads one tile ahead. Switching on the format for every tile costs a few
/// cycles, and spares a copy of the main loop for each format.
class WeightStream {
  public:
    DEVICE void open(const Dense& dense, const Strip& strip, const Patch& patch) {
        const Matrix& matrix = dense.parts[strip.part];
        bytes = matrix.data + size_t(min(strip.first_output, matrix.outputs - 1) / STRIP_ROWS) * matrix.strip_bytes;
        format = matrix.format;
        tiles = dense.tiles();
        const uint32_t share = matrix.strip_bytes / dense.splits / 16 * 16;
        prefetch(bytes + patch.split * share, share, threadIdx.x % WARP, WARP);
        dispatch_format(format, [&]<Format F>() { load<F>(patch.first_tile); });
    }

    DEVICE void decode(uint32_t tile, uint32_t (&weights)[4][4]) {
        dispatch_format(format, [&]<Format F>() {
            typename Tile<F>::Raw raw;
            if constexpr (sizeof raw <= sizeof words)
                memcpy(&raw, words, sizeof raw);
            else
                raw = Tile<F>::load(bytes, tile, tiles, threadIdx.x % WARP);
            decode_halves<F>(raw, tile, threadIdx.x % WARP, weights);
            load<F>(min(tile + 1, tiles - 1));
        });
    }

  private:
    template <Format F>
    DEVICE void load(uint32_t tile) {
        if constexpr (sizeof(typename Tile<F>::Raw) <= sizeof words) {
            const auto raw = Tile<F>::load(bytes, tile, tiles, threadIdx.x % WARP);
            memcpy(words, &raw, sizeof raw);
        }
    }

    const uint8_t* bytes;
    Format format;
    uint32_t tiles;
    /// F32, which is rare, does not fit and is not loaded ahead: its registers would be missed by every format.
    uint32_t words[16];
};

/// An `Epilogue` has `SHARED_BYTES` of shared memory, and is given each warp's sums: `sums[n][2 o + r]` belongs to
/// output `2 g + o` of the strip and row `8 n + 2 t + r` of the patch.
template <int ROWS, typename Epilogue>
__global__ void DENSE_BOUNDS multiply_dense(const __grid_constant__ Dense dense,
                                            const __grid_constant__ Epilogue epilogue) {
    if constexpr (ROWS <= MAX_STAGE_ROWS) {
        const uint32_t warp = __shfl_sync(~0u, threadIdx.x / WARP, 0);
        const auto each_patch = [&](auto visit) {
#pragma unroll 1
            for (uint32_t index = blockIdx.x; index < dense.patches(); index += gridDim.x)
                visit(dense.patch(index, ROWS));
        };
        RowPipeline<ROWS> pipeline(dense.input, dynamic_shared() + Epilogue::SHARED_BYTES);
        pipeline.run(each_patch, [&](const Patch& patch) {
            const Strip strip(dense, patch.first_strip + warp);
            WeightStream stream;
            stream.open(dense, strip, patch);
            wait_for_inputs();
            pipeline.begin(patch);
            float sums[ROWS / 8][4] = {};
#pragma unroll 1
            for (uint32_t tile = patch.first_tile; tile < patch.end_tile; ++tile) {
                uint32_t weights[4][4];
                stream.decode(tile, weights);
                pipeline.multiply(sums, weights, patch, tile);
            }
            pipeline.finish(sums);
            epilogue(dense, patch, strip, sums);
        });
    }
}

/// Launches `product`, of which `input`, the parts and `splits` are set, with the patch height that ends soonest.
template <typename Epilogue>
void start_dense(const Dense& product, const Epilogue& epilogue, Launch& launch) {
    Dense dense = product;
    static_assert(pipeline_bytes(128, false) + Epilogue::SHARED_BYTES <= TURING_SHARED_BYTES);
    struct Height {
        uint32_t rows;
        /// Roughly the cycles for a tile. Decoding takes as long for few rows as for many.
        uint32_t cost;
        void (*kernel)(Dense, Epilogue);
    };
    const Height heights[] = {{64, 450, multiply_dense<64, Epilogue>},
                              {128, 620, multiply_dense<128, Epilogue>},
                              {256, 1050, multiply_dense<256, Epilogue>}};
    const bool hopper = launch.architecture == HOPPER;
    const uint32_t resident = launch.multiprocessors * (hopper ? 1 : 2);
    uint32_t strips = 0;
    for (uint32_t part = 0; part < dense.part_count; ++part) strips += divide_up(dense.parts[part].outputs, STRIP_ROWS);
    if (strips == 0 || dense.input.rows == 0) return;
    dense.strip_blocks = divide_up(strips, DENSE_WARPS);
    const auto time = [&](const Height& height) {
        const size_t patches = size_t(dense.strip_blocks) * dense.splits * divide_up(dense.input.rows, height.rows);
        return divide_up(patches, resident) * height.cost;
    };
    const Height* best = heights;
    for (const Height& height : heights)
        if ((hopper || height.rows <= 128) && time(height) < time(*best)) best = &height;
    dense.row_blocks = divide_up(dense.input.rows, best->rows);
    dense.input.describe(best->rows, launch);
    start(launch, best->kernel,
          {min(dense.patches(), resident), uint32_t(hopper ? HOPPER_THREADS : DENSE_THREADS),
           pipeline_bytes(best->rows, hopper) + Epilogue::SHARED_BYTES},
          dense, epilogue);
}

/// A `Project` whose inputs are cut into `splits` separate sums. Each part's output holds one after another.
void project_split(const Project& op, uint32_t splits, Launch& launch);
