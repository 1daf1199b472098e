// A row's experts and their weights.
#pragma once

#include "common/math.cuh"
#include "strata.h"

struct Choice {
    uint32_t expert;
    float weight;
};

/// Orders experts by logit, then by the lower index. Zero is below them all.
DEVICE uint64_t rank_key(uint32_t ordered_logit, uint32_t expert) { return uint64_t(ordered_logit) << 32 | ~expert; }

/// Finds the best experts one after another, which is slow but works for any logits. Lane r gets the key of rank r.
static __device__ __attribute__((noinline)) uint64_t rank_one_by_one(const float* logits, uint32_t count,
                                                                     uint32_t active) {
    const uint32_t lane = threadIdx.x % WARP;
    uint64_t own = 0, previous = ~0ull;
    for (uint32_t rank = 0; rank < active; ++rank) {
        uint64_t best = 0;
        for (uint32_t expert = lane; expert < count; expert += WARP)
            if (const uint64_t key = rank_key(ordered_bits(logits[expert] + 0.f), expert); key < previous && key > best)
                best = key;
        const uint32_t high = warp_max(uint32_t(best >> 32));
        previous = uint64_t(high) << 32 | warp_max(uint32_t(best >> 32) == high ? uint32_t(best) : 0u);
        if (lane == rank) own = previous;
    }
    return own;
}

/// The same in a short chain of instructions. Each lane finds the best of its own experts. The `active`th best of those
/// is a floor that leaves about a dozen candidates, and a candidate's rank is the count of those above it.
template <int WARPS>
DEVICE uint64_t rank_experts(const float* logits, uint32_t count, uint32_t active) {
    constexpr uint32_t PER_LANE = 16, CANDIDATES = 24;
    __shared__ __align__(16) uint32_t bests_of[WARPS][WARP];
    __shared__ __align__(16) uint64_t candidates_of[WARPS][CANDIDATES];
    __shared__ uint32_t found_of[WARPS];
    const uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    uint64_t* candidates = candidates_of[warp];
    if (count > PER_LANE * WARP || count % 4) return rank_one_by_one(logits, count, active);

    // Find the floor.
    const auto expert_at = [&](uint32_t i) { return i / 4 * 4 * WARP + 4 * lane + i % 4; };
    float4 loaded[PER_LANE / 4];
#pragma unroll
    for (uint32_t i = 0; i < PER_LANE; i += 4)
        loaded[i / 4] = *reinterpret_cast<const float4*>(logits + min(expert_at(i), count - 4));
    __syncwarp();  // Every lane has read the previous call's result before it is cleared.
    if (lane < CANDIDATES) candidates[lane] = 0;
    if (lane == 0) found_of[warp] = 0;
    uint32_t keys[PER_LANE], best = 0;
#pragma unroll
    for (uint32_t i = 0; i < PER_LANE; ++i) {
        const float4& four = loaded[i / 4];
        const float logit = i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
        best = max(best, keys[i] = expert_at(i / 4 * 4) < count ? ordered_bits(logit + 0.f) : 0u);
    }
    bests_of[warp][lane] = best;
    __syncwarp();  // The bests are written and the list is clear before other lanes use them.
    uint32_t above[4] = {};
#pragma unroll
    for (uint32_t other = 0; other < WARP; ++other) above[other % 4] += bests_of[warp][other] > best;
    const uint32_t floor = max(~warp_max(above[0] + above[1] + above[2] + above[3] < active ? ~best : 0u), 1u);

    // List the candidates.
    uint32_t own_count = 0;
#pragma unroll
    for (const uint32_t key : keys) own_count += key >= floor;
    uint32_t place = atomicAdd(&found_of[warp], own_count);
    const uint32_t found = warp_total(own_count);
    if (found > CANDIDATES || found < active) return rank_one_by_one(logits, count, active);
#pragma unroll
    for (uint32_t i = 0; i < PER_LANE; ++i)
        if (keys[i] >= floor) candidates[place++] = rank_key(keys[i], expert_at(i));
    __syncwarp();  // The list is whole before it is read.

    // Sort them in place.
    const uint64_t own = candidates[min(lane, CANDIDATES - 1)];
    uint32_t higher[4] = {};
#pragma unroll
    for (uint32_t other = 0; other < CANDIDATES; ++other) higher[other % 4] += candidates[other] > own;
    __syncwarp();  // Every lane has read the list before any reorders it.
    if (lane < found) candidates[higher[0] + higher[1] + higher[2] + higher[3]] = own;
    __syncwarp();  // The list is in order before it is read.
    return candidates[min(lane, active - 1)];
}

/// Takes the `active` largest of a row's logits, and their softmax. A whole warp calls it, and lane r gets rank r.
/// Only the block's first `WARPS` warps may.
template <int WARPS>
DEVICE Choice route(const float* logits, uint32_t count, uint32_t active) {
    const uint64_t key = rank_experts<WARPS>(logits, count, active);
    const uint32_t bits = uint32_t(key >> 32);
    const float logit = __uint_as_float(bits & 0x80000000u ? bits ^ 0x80000000u : ~bits);
    const float power = exact_exp(logit - __shfl_sync(~0u, logit, 0));
    float total = 0.f;
#pragma unroll
    for (uint32_t rank = 0; rank < MAX_ACTIVE_EXPERTS; ++rank) {
        const float term = __shfl_sync(~0u, power, rank);
        if (rank < active) total += term;
    }
    return {~uint32_t(key), power / total};
}

/// Only the expert of each rank.
template <int WARPS>
DEVICE uint32_t choose_expert(const float* logits, uint32_t count, uint32_t active) {
    return ~uint32_t(rank_experts<WARPS>(logits, count, active));
}
