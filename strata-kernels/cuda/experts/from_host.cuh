// How the kernels of `Experts` take in the experts that the host computes. One extra block of a launch, the
// *collector*, waits for them while the others work, and copies them to the device for a later launch to combine.
#pragma once

#include "common/math.cuh"
#include "strata.h"

/// The output of a row's expert, if the host has computed it. Otherwise null.
DEVICE const __half* host_output(const Experts& op, size_t row, uint32_t rank, uint32_t expert) {
    if (!op.tiers.host_outputs || op.blobs[expert]) return nullptr;
    const size_t pair = row * op.active + rank;
    return op.tiers.host_places ? op.tiers.host_outputs + size_t(op.tiers.host_places[pair]) * op.width
                                : op.tiers.collected + pair * op.width;
}

/// Pairs with the host's releasing store, so that its outputs are visible once its answer is. The CPU lies outside the
/// device's scope, which is all that `__threadfence` covers.
DEVICE uint32_t acquire_answer(const Mailbox& mailbox) {
    uint32_t answer;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(answer) : "l"(&mailbox.answer) : "memory");
    return answer;
}

/// The whole work of a launch's extra blocks. Only the first of them collects, since each poll crosses PCIe.
DEVICE void collect_from_host(const Experts& op, bool is_first) {
    __shared__ uint32_t pair_count;
    __shared__ uint16_t pairs[ROW_TILE * MAX_ACTIVE_EXPERTS];
    wait_for_inputs();
    TierPlan& plan = *op.tiers.plan;
    if (!is_first || !plan.is_waiting) return;

    // Wait for the host's answer.
    if (threadIdx.x == 0 && !plan.gave_up) {
        volatile Mailbox& mailbox = *op.tiers.mailbox;
        const uint32_t request = plan.request;
        uint32_t progress = 0;
        for (uint64_t since = nanoseconds(); acquire_answer(*op.tiers.mailbox) != request;) {
            if (nanoseconds() - since < HOST_WAIT_NANOSECONDS) continue;
            const uint32_t before = progress;
            since = nanoseconds();
            if ((progress = mailbox.progress) != before) continue;
            mailbox.timed_out = plan.gave_up = 1;
            break;
        }
    }

    // Copy its outputs, a tile of rows at a time. A *pair* is a row and one of its ranks.
    const uint32_t words = op.width / 8;
    const uint4* from = reinterpret_cast<const uint4*>(op.tiers.host_outputs);
    uint4* to = reinterpret_cast<uint4*>(op.tiers.collected);
    for (uint32_t first_row = 0; first_row < op.rows; first_row += ROW_TILE) {
        __syncthreads();  // The answer has come, and no thread still reads the previous tile's list.
        if (threadIdx.x == 0) pair_count = 0;
        __syncthreads();  // The count is zero before any thread adds to it.
        if (const uint32_t row = first_row + threadIdx.x; threadIdx.x < ROW_TILE && row < op.rows)
            for (uint32_t ranks = plan.host_ranks[row]; ranks; ranks &= ranks - 1)
                pairs[atomicAdd(&pair_count, 1u)] = row * op.active + __ffs(ranks) - 1;
        __syncthreads();  // The list is whole before it is read.
        // Each load takes a round trip over PCIe, so several go together.
        constexpr uint32_t IN_FLIGHT = 4;
        const uint32_t total = pair_count * words;
        const auto place = [&](uint32_t word) { return pairs[word / words] * words + word % words; };
        for (uint32_t first = threadIdx.x; first < total; first += IN_FLIGHT * blockDim.x) {
            uint4 loaded[IN_FLIGHT];
#pragma unroll
            for (uint32_t i = 0, word = first; i < IN_FLIGHT; ++i, word += blockDim.x)
                if (word < total) loaded[i] = __ldcv(from + place(word));
#pragma unroll
            for (uint32_t i = 0, word = first; i < IN_FLIGHT; ++i, word += blockDim.x)
                if (word < total) to[place(word)] = loaded[i];
        }
    }
}
