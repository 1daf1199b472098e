// Copies experts from host memory to their places on the GPU, as a plan asks.
#pragma once

#include "common/math.cuh"
#include "strata.h"

/// Each load takes a round trip over PCIe, so several go together. A warp then moves a *piece* at a time.
constexpr uint32_t PCIE_LOADS = 4, PCIE_PIECE = PCIE_LOADS * WARP * sizeof(uint4);

/// A warp copies `bytes` of a blob, from `offset` on. Both are multiples of 16.
DEVICE void copy_over_pcie(Fetch& fetch, uint32_t offset, uint32_t bytes) {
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
    if (threadIdx.x % WARP == 0) atomicMax(reinterpret_cast<unsigned long long*>(&fetch.arrived), nanoseconds());
    __syncwarp();  // The lanes go on to read what the others stored.
}

/// Which of a plan's first `count` fetches brings `blob`, or null. The whole warp calls it.
DEVICE Fetch* find_fetch(TierPlan* plan, uint32_t count, const uint8_t* blob) {
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += WARP) {
        const uint32_t own = first + threadIdx.x % WARP;
        if (const uint32_t found = __ballot_sync(~0u, own < count && plan->fetches[own].to == blob))
            return plan->fetches + first + __ffs(found) - 1;
    }
    return nullptr;
}
