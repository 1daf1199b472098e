// Which experts a tile of rows needs. Every block of the first launch works this out for itself, which is quicker than
// a launch that does it once and a round trip to read the result.
#pragma once

#include "experts/routing.cuh"

struct TilePlan {
    static constexpr uint32_t MAX_ENTRIES = ROW_TILE * MAX_ACTIVE_EXPERTS, NO_ENTRY = MAX_ENTRIES;

    /// Each expert that any row chose and the GPU computes has an *entry*, in order of index. Tiles of rows then
    /// reach an expert at about the same time, and share it through L2.
    uint32_t count;
    const uint8_t* blobs[MAX_ENTRIES];
    /// A bit for each row that chose it.
    uint8_t rows[MAX_ENTRIES];

    /// A bit for each expert with an entry.
    uint32_t has_entry[MAX_EXPERTS / WARP];
    /// A byte an expert, as `rows`.
    uint32_t rows_of[MAX_EXPERTS / 4];

    /// Comes before `make`, with a barrier between. The block has `ROW_TILE` warps or more.
    DEVICE void clear() {
        static_assert(MAX_EXPERTS / 4 == ROW_TILE * WARP && MAX_EXPERTS / WARP == WARP);
        if (threadIdx.x < WARP) has_entry[threadIdx.x] = 0;
        if (threadIdx.x < MAX_EXPERTS / 4) rows_of[threadIdx.x] = 0;
    }

    /// The whole block calls it. Lane `r` of warp `w` stands for the expert of rank `r` in row `w`, and gets its entry,
    /// or `NO_ENTRY` if there is no such choice or the GPU does not compute it.
    DEVICE uint32_t make(const Experts& op, uint32_t first_row, uint32_t row_count) {
        const uint32_t row = warp_index(), lane = threadIdx.x % WARP;
        const bool chose = row < row_count && lane < op.active;
        uint32_t expert = 0;
        if (row < row_count)
            expert = choose_expert<ROW_TILE>(op.logits + size_t(first_row + row) * op.count, op.count, op.active);
        if (!chose) expert = 0;
        const uint8_t* blob = chose ? op.blobs[expert] : nullptr;
        if (chose) atomicOr(&rows_of[expert / 4], 1u << (expert % 4 * 8 + row));
        if (blob) atomicOr(&has_entry[expert / WARP], 1u << expert % WARP);
        __syncthreads();  // Every row's bits are set before they are counted.

        // An entry's number is the count of lower experts that have one. The first row that chose it fills it in.
        uint32_t entry = NO_ENTRY;
        if (row < row_count) {
            const uint32_t own = __popc(has_entry[lane]), through = running_sum(own);
            const uint32_t before = __shfl_sync(~0u, through - own, expert / WARP);
            if (blob) entry = before + __popc(has_entry[expert / WARP] & ((1u << expert % WARP) - 1));
            const uint32_t choosers = rows_of[expert / 4] >> expert % 4 * 8 & 255;
            if (blob && (choosers & ((1u << row) - 1)) == 0) blobs[entry] = blob, rows[entry] = choosers;
            if (threadIdx.x == WARP - 1) count = through;
        }
        __syncthreads();  // The entries and `count` are written before the caller reads them.
        return entry;
    }
};
