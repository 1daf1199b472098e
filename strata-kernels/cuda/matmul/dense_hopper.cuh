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

#if __CUDA_ARCH__ == 900

/// A barrier among the warps that multiply, for epilogues. The copying warpgroup takes no part.
DEVICE void sync_multipliers() { sync_some<DENSE_THREADS>(1); }

template <int ROWS>
class Pipeline {
  public:
    DEVICE Pipeline(const Dense& dense, uint8_t* memory) : dense(dense), stages(align_shared(memory)) {
        if (threadIdx.x < STAGES) {
            full(threadIdx.x).initialise(GROUP_THREADS + 1);
            empty(threadIdx.x).initialise(dense.warps * WARP);
        }
        __syncthreads();  // The phase barriers are initialised before any thread uses them.
    }

    /// Waits for the inputs, and tells whether this warp multiplies. The others have done their work when it returns.
    DEVICE bool take_role(uint32_t warp) {
        if (warp < DENSE_WARPS) {
            take_registers<232>();
            wait_for_inputs();
            return warp < dense.warps;
        }
        give_registers<40>();
        wait_for_inputs();
#pragma unroll 1
        for (uint32_t index = blockIdx.x; index < dense.tasks(); index += gridDim.x) fill(dense.task(index, ROWS));
        while (unannounced) announce<0>();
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

    /// Decoding the next tile while this one is multiplied gains nothing, since the other group fills the wait.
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

    /// Ends a phase when the stage is filled. Each copying thread arrives for its weights, and `copy_box` for the rows.
    DEVICE PhaseBarrier& full(uint32_t stage) const {
        return reinterpret_cast<PhaseBarrier*>(stages + STAGES * stage_bytes(ROWS))[stage];
    }

    /// Ends a phase when every multiplying thread has finished with the stage.
    DEVICE PhaseBarrier& empty(uint32_t stage) const { return full(STAGES + stage); }

    /// How many stages' copies may be in flight before the oldest is announced. With one more, a stage would be
    /// announced only after both groups had freed the one before it, and each would wait for the other.
    static constexpr int LAG = STAGES - 2;

    /// Tells the multipliers that this thread's copies into the oldest unannounced stage have landed. `cp.async` could
    /// arrive at the barrier by itself, but compute-sanitizer's racecheck cannot follow that.
    template <int PENDING>
    DEVICE void announce() {
        wait_for_copies<PENDING>();
        full(oldest.stage).arrive();
        oldest.advance();
        --unannounced;
    }

    /// Copies a task's tiles into the ring. A slot is laid out as a strip of one tile, so the block scales that four
    /// tiles share come after it.
    DEVICE void fill(const Task& task) {
        constexpr uint32_t STRIP_THREADS = GROUP_THREADS / DENSE_WARPS;
        const uint32_t number = threadIdx.x % GROUP_THREADS / STRIP_THREADS, first = threadIdx.x % STRIP_THREADS * 16;
        const Strip strip = dense.strip(task.first_strip + number);
        uint32_t tile_bytes = 0, shared_bytes = 0;
        dispatch_format(strip.format, [&]<Format F>() {
            if (Tile<F>::bytes <= SLOT_BYTES && number < dense.warps)
                tile_bytes = Tile<F>::bytes, shared_bytes = 16 * layout_of(F).block_scale_bytes;
        });
        const uint8_t* const shared_scales = strip.bytes + dense.tiles() * tile_bytes + first;
#pragma unroll 1
        for (uint32_t tile = task.first_tile; tile < task.end_tile; ++tile, cursor.advance()) {
            uint8_t* const stage = stages + cursor.stage * stage_bytes(ROWS);
            uint8_t* const to = stage + ROW_BYTES + number * SLOT_BYTES + first;
            const uint8_t* const from = strip.bytes + tile * tile_bytes + first;
            empty(cursor.stage).wait(cursor.parity ^ 1);  // The previous lap has read what this overwrites.
            if (threadIdx.x == DENSE_THREADS)
                copy_box(stage, dense.map, tile * TILE_WIDTH, task.first_row, ROW_BYTES, full(cursor.stage));
#pragma unroll
            for (uint32_t at = 0; at < SLOT_BYTES; at += 16 * STRIP_THREADS)
                if (first + at < tile_bytes) copy_async(to + at, from + at);
            const uint32_t block = strip.format == FORMAT_NVFP4_SCALED ? 0 : tile / 4;
            if (first < shared_bytes) copy_async(to + tile_bytes, shared_scales + block * shared_bytes);
            commit_copies();
            if (++unannounced > LAG) announce<LAG>();
        }
    }

    const Dense& dense;
    uint8_t* stages;
    /// The next stage to fill or to multiply, and the next to announce.
    StageCursor<STAGES> cursor;
    StageCursor<STAGES> oldest;
    uint32_t unannounced = 0;
};

#endif

}  // namespace hopper
