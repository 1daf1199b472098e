// Small arithmetic that many kernels share. The build turns contraction off, so every FMA is written as `fmaf`.
#pragma once

#include <math.h>

#include "common/ptx.cuh"

constexpr int WARP = 32;

/// The compute capability that device code is being compiled for. Host code asks its `Launch`.
///
/// 90 stands for sm_90a, with Hopper's own instructions. Plain sm_90 lacks them, and gets the kernels of sm_120: the
/// portable ones, with dependent launch. So an H100 can test those.
#if __CUDA_ARCH__ == 900 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr uint32_t ARCHITECTURE = 120;
#elif defined(__CUDA_ARCH__)
constexpr uint32_t ARCHITECTURE = __CUDA_ARCH__ / 10;
#else
constexpr uint32_t ARCHITECTURE = 0;
#endif

template <typename T, typename U>
__host__ __device__ constexpr T divide_up(T value, U unit) {
    return (value + T(unit) - 1) / T(unit);
}

/// Adding this rounds a float of magnitude under 2^22 to an integer, which the low bits of the sum then hold.
constexpr float ROUNDER = 12582912.f;
constexpr int ROUNDER_BITS = 0x4B400000;

/// e to the `x`, with the same bits as the CPU's `exp`. So have `sigmoid` and `silu`.
DEVICE float exact_exp(float x) {
    constexpr float LOG2_E = 1.44269504f, LN_2_HIGH = 355.f / 512.f, LN_2_LOW = -2.1219444e-4f;
    x = fminf(fmaxf(x, -86.f), 88.f);
    const float rounded = fmaf(x, LOG2_E, ROUNDER), power = rounded - ROUNDER;
    const float rest = fmaf(power, -LN_2_LOW, fmaf(power, -LN_2_HIGH, x));
    const float taylor[] = {1.f / 720.f, 1.f / 120.f, 1.f / 24.f, 1.f / 6.f, 0.5f, 1.f, 1.f};
    float sum = 1.f / 5040.f;
#pragma unroll
    for (const float coefficient : taylor) sum = fmaf(sum, rest, coefficient);
    return sum * __uint_as_float((__float_as_uint(rounded) << 23) + __float_as_uint(1.f));
}

DEVICE float sigmoid(float x) { return 1.f / (1.f + exact_exp(-x)); }

DEVICE float silu(float x) { return x / (1.f + exact_exp(-x)); }

/// A quarter of the instructions, for where the CPU need not give the same bits.
DEVICE float fast_exp(float x) { return approximate_exp2(x * 1.44269504f); }

DEVICE float fast_sigmoid(float x) { return approximate_inverse(1.f + fast_exp(-x)); }

/// Less precise again: one special-function instruction, where `fast_sigmoid` takes two.
DEVICE float quick_sigmoid(float x) { return fmaf(__tanhf(0.5f * x), 0.5f, 0.5f); }

DEVICE float fast_silu(float x) { return x * fast_sigmoid(x); }

/// The IEEE quotient, where it and `divisor` are normal numbers or it is zero. The compiler's own takes the same steps
/// and then branches to far code for the other cases, zero among them.
DEVICE float divide_normal(float dividend, float divisor) {
    float inverse = approximate_inverse(divisor);
    inverse = fmaf(inverse, fmaf(-divisor, inverse, 1.f), inverse);
    const float quotient = dividend * inverse;
    return fmaf(inverse, fmaf(-divisor, quotient, dividend), quotient);
}

/// The compiler can tell that this is the same in all lanes, and spares the branches on it their divergence checks.
DEVICE uint32_t warp_index() { return __shfl_sync(~0u, threadIdx.x / WARP, 0); }

/// The sum over each aligned group of `LANES` lanes, in all of them. The whole warp calls it.
template <int LANES = WARP>
DEVICE float warp_sum(float value) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

/// The sum over this lane and those below it, in its aligned group of `LANES`. The whole warp calls it.
template <int LANES = WARP, typename T>
DEVICE T running_sum(T value) {
#pragma unroll
    for (uint32_t distance = 1; distance < LANES; distance *= 2)
        if (const T lower = __shfl_up_sync(~0u, value, distance); threadIdx.x % LANES >= distance) value += lower;
    return value;
}

/// Integers that sort as the floats do.
DEVICE uint32_t ordered_bits(float value) {
    const uint32_t bits = __float_as_uint(value);
    return bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000u);
}

DEVICE float2 unpack_halves(uint32_t pair) { return __half22float2(reinterpret_cast<const __half2&>(pair)); }

DEVICE __half to_activation(float value) { return __ushort_as_half(uint16_t(pack_halves(value, 0.f))); }

/// Four activations, at a multiple of 8 bytes.
DEVICE float4 load_activations(const __half* from) {
    const uint2 packed = *reinterpret_cast<const uint2*>(from);
    const float2 low = unpack_halves(packed.x), high = unpack_halves(packed.y);
    return {low.x, low.y, high.x, high.y};
}

DEVICE void store_activations(__half* to, float4 values) {
    *reinterpret_cast<uint2*>(to) = {pack_halves(values.x, values.y), pack_halves(values.z, values.w)};
}

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }

DEVICE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

/// `sum` plus the inner product.
DEVICE float add_dot(float sum, float4 a, float4 b) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}
