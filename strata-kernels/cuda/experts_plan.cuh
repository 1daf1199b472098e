// Which experts a tile of rows needs. Every block of the first launch works this out for itself, which is quicker than
// a launch that does it once and a round trip to read the result.
#pragma once

#include "routing.cuh"

struct TilePlan {
    static constexpr uint32_t MAX_ENTRIES = ROW_TILE * MAX_ACTIVE_EXPERTS, NO_ENTRY = MAX_ENTRIES;

    /// Each expert that any row chose and the GPU computes has an *entry*, in the order of first choice.
    uint32_t count;
    const uint8_t* blobs[MAX_ENTRIES];
    /// A bit for each row that chose it.
    uint8_t rows[MAX_ENTRIES];
    uint8_t entry_of[MAX_EXPERTS];

    uint32_t new_entries[ROW_TILE];
    /// A byte an expert, as `rows`.
    uint32_t rows_of[MAX_EXPERTS / 4];

    /// Comes before `make`, with a barrier between. The block has `ROW_TILE` warps or more.
    DEVICE void clear() {
        static_assert(MAX_EXPERTS / 4 == ROW_TILE * WARP);
        if (threadIdx.x < MAX_EXPERTS / 4) rows_of[threadIdx.x] = 0;
    }

    /// The whole block calls it. A thread stands for its warp's row and its lane's rank, and gets that choice's entry
    /// or `NO_ENTRY`.
    DEVICE uint32_t make(const Experts& op, uint32_t first_row, uint32_t row_count) {
        const uint32_t row = warp_index(), rank = threadIdx.x % WARP;
        const bool chose = row < row_count && rank < op.active;
        uint32_t expert = 0;
        if (row < row_count)
            expert = choose_expert<ROW_TILE>(op.logits + size_t(first_row + row) * op.count, op.count, op.active);
        if (!chose) expert = 0;
        const uint8_t* blob = chose ? op.blobs[expert] : nullptr;
        if (chose) atomicOr(&rows_of[expert / 4], 1u << (expert % 4 * 8 + row));
        __syncthreads();
        const uint32_t choosers = rows_of[expert / 4] >> expert % 4 * 8 & 255;
        const bool is_new = blob && (choosers & ((1u << row) - 1)) == 0;
        const uint32_t new_ranks = __ballot_sync(~0u, is_new);
        if (rank == 0 && row < ROW_TILE) new_entries[row] = __popc(new_ranks);
        __syncthreads();
        uint32_t entry = __popc(new_ranks & ((1u << rank) - 1)), total = 0;
#pragma unroll
        for (uint32_t other = 0; other < ROW_TILE; ++other)
            total += new_entries[other], entry += other < row ? new_entries[other] : 0;
        if (is_new) blobs[entry] = blob, rows[entry] = choosers, entry_of[expert] = entry;
        if (threadIdx.x == 0) count = total;
        __syncthreads();
        return blob ? entry_of[expert] : NO_ENTRY;
    }
};
