// Reductions over a whole block, in an order that depends only on the block's size.
#pragma once

#include "common/math.cuh"

/// Combines every thread's `value`, and gives all of them the result. The block is made of whole warps.
template <typename T, typename Combine>
DEVICE T block_reduce(T value, T neutral, Combine combine) {
    __shared__ T by_warp[WARP];
    const auto across_warp = [&](T own) {
#pragma unroll
        for (int distance = WARP / 2; distance; distance /= 2) own = combine(own, __shfl_xor_sync(~0u, own, distance));
        return own;
    };
    value = across_warp(value);
    __syncthreads();  // The previous call's readers may not be done.
    if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = value;
    __syncthreads();  // Every warp's result is written before any is read.
    return across_warp(threadIdx.x % WARP < blockDim.x / WARP ? by_warp[threadIdx.x % WARP] : neutral);
}

template <typename T>
DEVICE T block_sum(T value) {
    return block_reduce(value, T(0), [](T a, T b) { return a + b; });
}

/// For unsigned integers.
template <typename T>
DEVICE T block_max(T value) {
    return block_reduce(value, T(0), [](T a, T b) { return a > b ? a : b; });
}
