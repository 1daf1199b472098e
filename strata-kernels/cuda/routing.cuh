// A row's experts and their weights.
#pragma once

#include "math.cuh"
#include "strata.h"

struct Choice {
    uint32_t expert;
    float weight;
};

/// `route` for at most `WARP * PER_LANE` experts.
template <int PER_LANE>
DEVICE Choice route_among(const float* logits, uint32_t count, uint32_t active) {
    const uint32_t lane = threadIdx.x % WARP;
    uint32_t keys[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
        // Zero stands for an expert that is taken or does not exist, so not even a NaN may map to it.
        const uint32_t expert = i * WARP + lane;
        keys[i] = expert < count ? max(ordered_bits(logits[expert] + 0.f), 1u) : 0u;
    }
    uint32_t my_key = 0, my_expert = 0;
    for (uint32_t rank = 0; rank < active; ++rank) {
        uint32_t best = 0, holders = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) best = max(best, keys[i]);
        best = warp_max(best);
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) holders |= uint32_t(keys[i] == best) << i;
        // Ties go to the lowest index.
        const uint32_t expert = ~warp_max(holders ? ~((__ffs(holders) - 1) * WARP + lane) : 0u);
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) keys[i] = i * WARP + lane == expert ? 0u : keys[i];
        if (lane == rank) my_key = best, my_expert = expert;
    }
    const float logit = __uint_as_float(my_key & 0x80000000u ? my_key ^ 0x80000000u : ~my_key);
    const float power = exact_exp(logit - __shfl_sync(~0u, logit, 0));
    float total = 0.f;
#pragma unroll
    for (uint32_t rank = 0; rank < MAX_ACTIVE_EXPERTS; ++rank) {
        const float term = __shfl_sync(~0u, power, rank);
        if (rank < active) total += term;
    }
    return {my_expert, power / total};
}

/// Takes the `active` largest of a row's logits, and their softmax. A whole warp calls it; lane r gets rank r.
DEVICE Choice route(const float* logits, uint32_t count, uint32_t active) {
    return count <= MAX_EXPERTS / 2 ? route_among<MAX_EXPERTS / 2 / WARP>(logits, count, active)
                                    : route_among<MAX_EXPERTS / WARP>(logits, count, active);
}
