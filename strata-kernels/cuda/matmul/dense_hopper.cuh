// The dense product's main loop on Hopper. Two warpgroups multiply. A third copies activations and packed weights into
// the ring, and runs on into the next task. No barrier in the loop spans the block, so the first two drift apart, and
// one decodes while the other multiplies.
#pragma once

#include <cudaTypedefs.h>

#include "common/wgmma.cuh"
#include "matmul/dense_task.cuh"

namespace hopper {

constexpr size_t MOST_SHARED_BYTES = 227 * 1024;
constexpr int MOST_ROWS = 256, THREADS = DENSE_THREADS + GROUP_THREADS;
/// A *slot* is a stage's room for one strip's tile. Only F32 needs more, and is read from global memory instead.
constexpr int SLOT_BYTES = Tile<FORMAT_F16>::bytes;

__host__ __device__ constexpr int stage_bytes(int rows) { return rows * STAGE_ROW_BYTES + DENSE_WARPS * SLOT_BYTES; }

__host__ __device__ constexpr int stage_count(int rows) { return 192 * 1024 / stage_bytes(rows); }

constexpr size_t shared_bytes(int rows) {
    return stage_count(rows) * (stage_bytes(rows) + 2 * sizeof(uint64_t)) + SWIZZLE_BYTES;
}

/// Readies the tensor map for tasks of `rows` rows. Values outside the input then read as zero.
inline cudaError_t describe_input(Dense& dense, uint32_t rows) {
    static const auto encode = [] {
        void* function = nullptr;
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
        return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
    }();
    if (!encode) return cudaErrorNotSupported;
    const cuuint64_t sizes[] = {dense.inputs(), dense.rows}, row_bytes = dense.inputs() * sizeof(Activation);
    const cuuint32_t box[] = {TILE_WIDTH, rows}, steps[] = {1, 1};
    const auto failure =
        encode(&dense.map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, const_cast<Activation*>(dense.input), sizes, &row_bytes,
               box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return failure ? cudaErrorInvalidValue : cudaSuccess;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// A barrier among the warps that multiply, for epilogues. The copying warpgroup takes no part.
DEVICE void sync_multipliers() { sync_some<DENSE_THREADS>(1); }

template <int ROWS>
class Pipeline {
  public:
    DEVICE Pipeline(const Dense& dense, uint8_t* memory) : dense(dense), stages(align_shared(memory)) {
        if (threadIdx.x < STAGES) {
            full(threadIdx.x).initialise(COPIES);
            empty(threadIdx.x).initialise(dense.warps * WARP);
        }
        __syncthreads();  // The phase barriers are initialised before any thread uses them.
    }

    /// Waits for the inputs, and tells whether this warp multiplies. The others have done their work when it returns.
    DEVICE bool take_role(uint32_t warp) {
        if (warp < DENSE_WARPS) {
            take_registers<232>();
            if (!dense.starts_early) wait_for_inputs();
            return warp < dense.warps;
        }
        give_registers<40>();
        if (!dense.starts_early) wait_for_inputs();
#pragma unroll 1
        for (uint32_t index = blockIdx.x; index < dense.tasks(); index += gridDim.x) fill(dense.task(index, ROWS));
        return false;
    }

    DEVICE void multiply(const Task& task, const Strip& strip, TaskSums<ROWS>& sums) {
        // Fixes the registers of the sums ahead of the switch. Otherwise the assembler serialises every wgmma.
        begin_wgmma();
        wait_for_wgmma(sums);
        // A function call would too, and a lambda for `dispatch_format` is too large to be sure of being inlined.
        switch (strip.format) {
#define MULTIPLY_CASE(name, ...) \
    case FORMAT_##name:          \
        return multiply<FORMAT_##name>(task, strip, sums);
            FOR_EACH_FORMAT(MULTIPLY_CASE)
#undef MULTIPLY_CASE
        }
    }

  private:
    static constexpr int STAGES = stage_count(ROWS), ROW_BYTES = ROWS * STAGE_ROW_BYTES;
    /// What fills a stage: each strip's tile, each strip's block scales, and the rows.
    static constexpr uint32_t COPIES = 2 * DENSE_WARPS + 1;

    /// Decoding the next tile while this one is multiplied gains nothing: with many rows the other group fills the
    /// wait, and with few the copies take longer.
    template <Format F>
    DEVICE void multiply(const Task& task, const Strip& strip, TaskSums<ROWS>& sums) {
        const uint32_t lane = threadIdx.x % WARP, slot = ROW_BYTES + threadIdx.x / WARP * SLOT_BYTES;
        uint32_t tile = task.first_tile;
#pragma unroll 1
        do {
            const uint8_t* const stage = stages + cursor.stage * stage_bytes(ROWS);
            full(cursor.stage).wait(cursor.parity);  // The stage's rows and weights have landed before they are read.
            uint32_t weights[4][4];
            if constexpr (Tile<F>::bytes <= SLOT_BYTES)
                decode_halves<F>(Tile<F>::load(stage + slot, 0, 1, lane), tile, lane, weights);
            else
                decode_halves<F>(Tile<F>::load(strip.bytes, tile, dense.tiles(), lane), tile, lane, weights);
            begin_wgmma();
#pragma unroll
            for (int j = 0; j < 4; ++j) wgmma_f16(sums, weights[j], describe_rows(stage) + 2 * j);
            wait_for_wgmma(sums);
            empty(cursor.stage).arrive();  // This thread's reads, and its wgmma's, are done.
            cursor.advance();
        } while (++tile < task.end_tile);
    }

    /// Ends a phase when the stage is filled. One lane arrives for each of its `COPIES`.
    DEVICE PhaseBarrier& full(uint32_t stage) const {
        return reinterpret_cast<PhaseBarrier*>(stages + STAGES * stage_bytes(ROWS))[stage];
    }

    /// Ends a phase when every multiplying thread has finished with the stage.
    DEVICE PhaseBarrier& empty(uint32_t stage) const { return full(STAGES + stage); }

    /// Copies a task's tiles into the ring. A slot is laid out as a strip of one tile, so the block scales that four
    /// tiles share come after it.
    ///
    /// Starting a stage's copies takes longer than multiplying a few rows by it, so the warps take the tiles in turn.
    DEVICE void fill(const Task& task) {
        static_assert(STAGES >= GROUP_WARPS, "a warp two laps ahead of the multipliers would mistake the phase");
        const uint32_t lane = threadIdx.x % WARP, number = lane % DENSE_WARPS;
        const bool copies_scales = lane >= DENSE_WARPS;
        const Strip strip = dense.strip(task.first_strip + number);
        uint32_t tile_bytes = 0, scale_bytes = 0;
        // This format's factors serve the whole strip.
        const uint32_t scale_step = strip.format != FORMAT_NVFP4_SCALED;
        dispatch_format(strip.format, [&]<Format F>() {
            if (Tile<F>::bytes <= SLOT_BYTES && number < dense.warps)
                tile_bytes = Tile<F>::bytes, scale_bytes = STRIP_ROWS * layout_of(F).block_scale_bytes;
        });
        const uint32_t bytes = copies_scales ? scale_bytes : tile_bytes;
        const uint32_t offset = ROW_BYTES + number * SLOT_BYTES + (copies_scales ? tile_bytes : 0);
        const uint8_t* const first = strip.bytes + (copies_scales ? dense.tiles() * tile_bytes : 0);
#pragma unroll 1
        for (uint32_t tile = task.first_tile; tile < task.end_tile; ++tile, cursor.advance()) {
            if (++filled % GROUP_WARPS != threadIdx.x / WARP % GROUP_WARPS) continue;
            uint8_t* const stage = stages + cursor.stage * stage_bytes(ROWS);
            empty(cursor.stage).wait(cursor.parity ^ 1);  // The previous lap has read what this overwrites.
            if (lane == COPIES - 1)
                copy_box(stage, dense.map, tile * TILE_WIDTH, task.first_row, ROW_BYTES, full(cursor.stage));
            else if (lane < COPIES && bytes != 0)
                copy_bytes(stage + offset, first + (copies_scales ? tile / 4 * scale_step : tile) * bytes, bytes,
                           full(cursor.stage));
            else if (lane < COPIES)
                full(cursor.stage).arrive();
            __syncwarp();  // Lanes that ran ahead would not share the next wait.
        }
    }

    const Dense& dense;
    uint8_t* stages;
    /// The next stage to fill or to multiply, and the next to announce.
    StageCursor<STAGES> cursor;
    uint32_t filled = 0;
};

#endif

}  // namespace hopper
