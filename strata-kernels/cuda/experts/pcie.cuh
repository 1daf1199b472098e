// Copies experts from host memory to their places on the GPU, as a plan asks.
#pragma once

#include "common/math.cuh"
#include "strata.h"

/// Each load takes a round trip over PCIe, so several go together. A warp then moves a *piece* at a time.
constexpr uint32_t PCIE_LOADS = 4, PCIE_PIECE = PCIE_LOADS * WARP * sizeof(uint4);

/// A warp copies `bytes` of a blob, from `offset` on. Both are multiples of 16.
DEVICE void copy_over_pcie(Fetch fetch, uint32_t offset, uint32_t bytes) {
    const uint4* from = reinterpret_cast<const uint4*>(fetch.from + offset);
    uint4* to = reinterpret_cast<uint4*>(fetch.to + offset);
    // Whole lines cross PCIe faster, so the lanes line up with them.
    const int words = bytes / sizeof(uint4), lead = reinterpret_cast<uintptr_t>(from) % 128 / sizeof(uint4);
#pragma unroll 1
    for (int first = int(threadIdx.x % WARP) - lead; first < words; first += PCIE_LOADS * WARP) {
        uint4 loaded[PCIE_LOADS];
#pragma unroll
        for (int i = 0, word = first; i < PCIE_LOADS; ++i, word += WARP)
            if (word >= 0 && word < words) loaded[i] = __ldcs(from + word);
#pragma unroll
        for (int i = 0, word = first; i < PCIE_LOADS; ++i, word += WARP)
            if (word >= 0 && word < words) to[word] = loaded[i];
    }
}

/// One of `warps` that copy the bytes from `start` to `end` of every fetch's blob.
DEVICE void fetch_part(const TierPlan& plan, uint32_t start, uint32_t end, uint32_t warp, uint32_t warps) {
    const uint32_t pieces = divide_up(end - start, PCIE_PIECE), total = plan.fetch_count * pieces;
    for (uint32_t piece = warp; piece < total; piece += warps) {
        const uint32_t offset = start + piece % pieces * PCIE_PIECE;
        copy_over_pcie(plan.fetches[piece / pieces], offset, min(PCIE_PIECE, end - offset));
    }
}

/// One of `warps` that carry out a plan's fetches. The first `front_bytes` of all blobs come first, so that they can be
/// used while the rest is on its way.
DEVICE void fetch_all(TierPlan& plan, uint32_t front_bytes, uint32_t warp, uint32_t warps) {
    if (!plan.fetch_count) return;
#pragma unroll 1
    for (uint32_t is_rest = 0; is_rest < 2; ++is_rest) {
        fetch_part(plan, is_rest ? front_bytes : 0, is_rest ? plan.blob_bytes : front_bytes, warp, warps);
        if (!is_rest) __threadfence();
        __syncwarp();  // Every lane's stores come before the count.
        if (threadIdx.x % WARP) continue;
        if (is_rest)
            atomicMax(reinterpret_cast<unsigned long long*>(&plan.fetch_end), nanoseconds());
        else
            atomicAdd(&plan.warps_arrived, 1u);
    }
}

/// Waits until `warps` of `fetch_all` have brought the fronts. Their blocks must have started before the caller's.
DEVICE void wait_for_fronts(const TierPlan& plan, uint32_t warps) {
    for (uint32_t arrived = 0;; __nanosleep(200)) {
        asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(arrived) : "l"(&plan.warps_arrived) : "memory");
        if (arrived == warps) return;
    }
}

/// Whether one of a plan's first `count` fetches brings `blob`. The whole warp calls it.
DEVICE bool is_fetched(const TierPlan* plan, uint32_t count, const uint8_t* blob) {
    bool is_own = false;
#pragma unroll 1
    for (uint32_t own = threadIdx.x % WARP; own < count; own += WARP) is_own |= plan->fetches[own].to == blob;
    return __any_sync(~0u, is_own);
}
