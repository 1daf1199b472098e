// Brings a prompt's activations into shared memory, one tile's width of `ROWS` rows a stage, and multiplies each
// warp's weights by them: with tensor copies and wgmma on Hopper, with plain copies and mma elsewhere.
//
// For each patch, the warps call `begin`, `multiply` for each tile, and `finish`. A stage's rows take 128 bytes each,
// and piece `p` of row `r` lies at `p ^ (r % 8)`, in pieces of 16 bytes. Columns past the input's read as zero.
#pragma once

#include <cudaTypedefs.h>

#include "launch.cuh"
#include "wgmma.cuh"

constexpr int DENSE_WARPS = 8;
constexpr int DENSE_THREADS = DENSE_WARPS * WARP;
constexpr int STAGE_ROW_BYTES = TILE_WIDTH * sizeof(Activation);
constexpr uint32_t HOPPER = 90;
/// On Hopper a further warpgroup starts the copies.
constexpr int HOPPER_THREADS = DENSE_THREADS + 4 * WARP;
constexpr int HOPPER_STAGES = 6, PORTABLE_STAGES = 3;
/// The swizzle goes by address, and repeats after this many bytes.
constexpr int SWIZZLE_BYTES = 8 * STAGE_ROW_BYTES;

constexpr size_t pipeline_bytes(int rows, bool hopper) {
    return hopper ? HOPPER_STAGES * rows * STAGE_ROW_BYTES + SWIZZLE_BYTES : PORTABLE_STAGES * rows * STAGE_ROW_BYTES;
}

struct RowSource {
    /// Used on Hopper only.
    CUtensorMap map;
    const Activation* values;
    uint32_t rows;
    uint32_t width;
    /// Always zero, which the compiler must not know.
    uint32_t zero;

    /// Readies the map for stages of `stage_rows` rows.
    void describe(uint32_t stage_rows, Launch& launch) {
        if (launch.architecture != HOPPER || launch.dry_run || launch.error) return;
        static void* const encode = [] {
            void* function = nullptr;
            cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
            return function;
        }();
        const cuuint64_t sizes[] = {width, rows}, row_bytes = width * sizeof(Activation);
        const cuuint32_t box[] = {TILE_WIDTH, stage_rows}, steps[] = {1, 1};
        if (!encode || reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(encode)(
                           &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, const_cast<Activation*>(values), sizes, &row_bytes,
                           box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
            launch.error = cudaErrorInvalidValue;
    }
};

/// A block's piece of work: `DENSE_WARPS` strips by some rows, over a range of tiles.
struct Patch {
    uint32_t first_strip;
    uint32_t first_row;
    uint32_t split;
    uint32_t first_tile;
    uint32_t end_tile;
};

/// Counts round a ring of stages.
template <int STAGES>
struct StageCursor {
    uint32_t stage = 0;
    uint32_t parity = 0;

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

#if __CUDA_ARCH__ == 900

constexpr int MAX_STAGE_ROWS = 256;
#define DENSE_BOUNDS __launch_bounds__(HOPPER_THREADS, 1)

/// A barrier among the warps that multiply.
DEVICE void sync_multipliers() { sync_some<DENSE_THREADS>(); }

/// No barrier spans the block, so its two multiplying warpgroups drift apart and fill each other's gaps.
template <int ROWS>
class RowPipeline {
  public:
    DEVICE RowPipeline(const RowSource& source, uint8_t* memory)
        : source(source), stages(memory + -shared_address(memory) % SWIZZLE_BYTES) {
        if (threadIdx.x < HOPPER_STAGES) {
            full(threadIdx.x).initialise(1);
            empty(threadIdx.x).initialise(DENSE_WARPS);
        }
        __syncthreads();
    }

    /// `each_patch(visit)` walks the block's patches. One thread follows it with copies, and the others run `work`.
    template <typename EachPatch, typename Work>
    DEVICE void run(EachPatch each_patch, Work work) {
        if (__shfl_sync(~0u, threadIdx.x >= DENSE_THREADS, 0)) {
            give_registers<40>();
            wait_for_inputs();
            if (threadIdx.x == DENSE_THREADS) each_patch([&](const Patch& patch) { fill(patch); });
        } else {
            take_registers<232>();
            each_patch(work);
        }
    }

    DEVICE void begin(const Patch&) {
#pragma unroll
        for (int i = 0; i < 16; ++i) held[i / 4][i % 4] = 0;
    }

    /// Starts adding a tile's product to `sums`, and returns so that the next tile is decoded meanwhile.
    DEVICE void multiply(float (&sums)[ROWS / 8][4], const uint32_t (&weights)[4][4], const Patch& patch,
                         uint32_t tile) {
        StageCursor<HOPPER_STAGES> previous = cursor;
        if (tile != patch.first_tile) cursor.advance();
        full(cursor.stage).wait(cursor.parity);
        const uint64_t rows = describe_rows(stages) + cursor.stage * (STAGE_BYTES / 16);
        wait_for_wgmma(sums);
#pragma unroll
        for (int i = 0; i < 16; ++i) overwrite(held[i / 4][i % 4], weights[i / 4][i % 4], source.zero);
        if (tile != patch.first_tile && threadIdx.x % WARP == 0) empty(previous.stage).arrive();
        begin_wgmma();
#pragma unroll
        for (int j = 0; j < 4; ++j) wgmma_f16(sums, held[j], rows + 2 * j);
        commit_wgmma();
    }

    /// Makes `sums` readable.
    DEVICE void finish(float (&sums)[ROWS / 8][4]) {
        wait_for_wgmma(sums);
        if (threadIdx.x % WARP == 0) empty(cursor.stage).arrive();
        cursor.advance();
    }

  private:
    static constexpr int STAGE_BYTES = ROWS * STAGE_ROW_BYTES;

    DEVICE static PhaseBarrier& full(uint32_t stage) {
        __shared__ PhaseBarrier barriers[2 * HOPPER_STAGES];
        return barriers[stage];
    }

    DEVICE static PhaseBarrier& empty(uint32_t stage) { return full(HOPPER_STAGES + stage); }

    DEVICE void fill(const Patch& patch) {
#pragma unroll 1
        for (uint32_t tile = patch.first_tile; tile < patch.end_tile; ++tile, cursor.advance()) {
            empty(cursor.stage).wait(cursor.parity ^ 1);
            copy_box(stages + cursor.stage * STAGE_BYTES, source.map, tile * TILE_WIDTH, patch.first_row, STAGE_BYTES,
                     full(cursor.stage));
        }
    }

    const RowSource& source;
    uint8_t* stages;
    StageCursor<HOPPER_STAGES> cursor;
    /// The weights that are being multiplied.
    uint32_t held[4][4];
};

#else

constexpr int MAX_STAGE_ROWS = 128;
#define DENSE_BOUNDS __launch_bounds__(DENSE_THREADS, 2)

DEVICE void sync_multipliers() { __syncthreads(); }

template <int ROWS>
class RowPipeline {
  public:
    DEVICE RowPipeline(const RowSource& source, uint8_t* memory) : source(source), stages(memory) {}

    template <typename EachPatch, typename Work>
    DEVICE void run(EachPatch each_patch, Work work) {
        each_patch(work);
    }

    /// The stages that this fills are not the one that the previous patch's last tile may still be read from.
    DEVICE void begin(const Patch& patch) {
#pragma unroll
        for (uint32_t ahead = 0; ahead < LEAD; ++ahead) fill(patch, patch.first_tile, ahead);
    }

    DEVICE void multiply(float (&sums)[ROWS / 8][4], const uint32_t (&weights)[4][4], const Patch& patch,
                         uint32_t tile) {
        wait_for_copies<LEAD - 1>();
        // Shows everyone's copies, and frees the stage that is filled next.
        __syncthreads();
        fill(patch, tile, LEAD);
        const uint32_t lane = threadIdx.x % WARP;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const uint8_t* rows = at(cursor.stage, lane / 16 * 8 + lane % 8, 2 * j + lane / 8 % 2);
#pragma unroll
            for (int group = 0; group < ROWS / 8; group += 2) {
                uint32_t b[4];
                load_matrices(b, rows + group * SWIZZLE_BYTES);
                mma_f16(sums[group], weights[j], b[0], b[1]);
                mma_f16(sums[group + 1], weights[j], b[2], b[3]);
            }
        }
        cursor.advance();
    }

    DEVICE void finish(float (&)[ROWS / 8][4]) {}

  private:
    static constexpr uint32_t LEAD = PORTABLE_STAGES - 1;

    DEVICE uint8_t* at(uint32_t stage, uint32_t row, uint32_t piece) const {
        return stages + (stage * ROWS + row) * STAGE_ROW_BYTES + (piece ^ row % 8) * 16;
    }

    /// Fetches the tile that is `ahead` of the current one.
    DEVICE void fill(const Patch& patch, uint32_t tile, uint32_t ahead) {
        const uint32_t piece = threadIdx.x % 8, column = (tile + ahead) * TILE_WIDTH + 8 * piece;
        if (tile + ahead < patch.end_tile) {
            uint8_t* const to = at((cursor.stage + ahead) % PORTABLE_STAGES, threadIdx.x / 8, piece);
            const Activation* const from = source.values + min(column, source.width - 8);
#pragma unroll
            for (uint32_t pass = 0; pass < ROWS; pass += DENSE_THREADS / 8) {
                const uint32_t row = min(patch.first_row + pass + threadIdx.x / 8, source.rows - 1);
                copy_async(to + pass * STAGE_ROW_BYTES, from + size_t(row) * source.width, column < source.width);
            }
        }
        commit_copies();
    }

    const RowSource& source;
    uint8_t* stages;
    StageCursor<PORTABLE_STAGES> cursor;
};

#endif
