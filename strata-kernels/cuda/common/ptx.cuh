// The instructions that differ between GPU generations, each behind one function chosen by the compile target.
//
// In the fragment layouts, g = lane / 4 and t = lane % 4.
#ifndef STRATA_PTX_CUH
#define STRATA_PTX_CUH

#include <cuda_fp16.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__

/// The block's dynamic shared memory, aligned to 128 bytes.
DEVICE uint8_t* dynamic_shared() {
    extern __shared__ __align__(128) uint8_t dynamic_shared_bytes[];
    return dynamic_shared_bytes;
}

DEVICE uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

/// Waits until every earlier launch has ended, as `wait_for_inputs` does, but holds the next one back.
DEVICE void wait_for_launches() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next launch start, up to its own wait.
DEVICE void release_next_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Waits until every earlier launch has ended, and lets the next one start up to its own wait. Every block calls it.
/// Before it, a kernel may read only what the previous launch does not write. Data that earlier launches write must
/// not be read through `__ldg` or `__restrict__`, since the compiler may move such loads above the wait.
DEVICE void wait_for_inputs() {
    wait_for_launches();
    release_next_launch();
}

/// A barrier for the whole block that, unlike `__syncthreads`, its warps may reach in different branches.
DEVICE void sync_roles() { asm volatile("barrier.sync 0;" ::: "memory"); }

/// Starts fetching a range into L2, shared between `threads` callers. It starts and ends on multiples of 16 bytes.
DEVICE void prefetch(const void* start, uint32_t bytes, uint32_t thread, uint32_t threads) {
    const char* from = static_cast<const char*>(start);
#if __CUDA_ARCH__ >= 900
    constexpr uint32_t PIECE = 4096;
#pragma unroll 1
    for (uint32_t at = thread * PIECE; at < bytes; at += threads * PIECE)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from + at), "r"(min(PIECE, bytes - at)));
#else
    constexpr uint32_t PIECE = 128;
#pragma unroll 1
    for (uint32_t at = thread * PIECE; at < bytes; at += threads * PIECE)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(from + at));
#endif
}

/// Starts fetching the 32 bytes around an address into L2. Unlike ranges on Hopper, a warp asks for all at once.
DEVICE void prefetch_sector(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// Loads 16 bytes, and on a miss has L2 fetch the 256 around them, for the blocks that will want those.
DEVICE uint4 load_with_neighbours(const void* from) {
#if __CUDA_ARCH__ >= 800
    uint4 words;
    asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(from));
    return words;
#else
    return *static_cast<const uint4*>(from);
#endif
}

/// A barrier among `THREADS` of the block's threads, which may be in different branches. `barrier` 0 is that of
/// `__syncthreads`.
template <int THREADS>
DEVICE void sync_some(uint32_t barrier) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

/// Starts copying 16 bytes to shared memory, or zeros if not `valid`. `from` must be a global address either way.
DEVICE void copy_async(void* to, const void* from, bool valid = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
#else
    *static_cast<uint4*>(to) = valid ? __ldcg(static_cast<const uint4*>(from)) : uint4{};
#endif
}

/// As `copy_async`, for four bytes.
DEVICE void copy_word_async(void* to, const void* from, bool present = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(present ? 4 : 0)
                 : "memory");
#else
    *static_cast<uint32_t*>(to) = present ? *static_cast<const uint32_t*>(from) : 0;
#endif
}

/// Closes this thread's group of copies.
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits for all of this thread's groups but the newest `PENDING`.
template <int PENDING>
DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

/// Loads four 8 x 8 matrices of 16-bit values from shared memory. Lane `8 i + r` names row `r` of matrix `i`;
/// `out[i]` receives columns `2t` and `2t + 1` of its row `g`.
DEVICE void load_matrices(uint32_t (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/// As `load_matrices`, but `out[i]` receives rows `2t` and `2t + 1` of column `g`.
DEVICE void load_matrices_transposed(uint32_t (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/// c[16 x 8] += a[16 x 16] b[16 x 8] in f16 with f32 sums. `a` holds (g, 2t), (g + 8, 2t), (g, 2t + 8) and
/// (g + 8, 2t + 8), two inputs each; `b0` and `b1` hold inputs 2t and 2t + 8 of column g; `c` holds (g, 2t),
/// (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
DEVICE void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
    for (int half = 0; half < 2; ++half)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}

/// The same with f16 sums, two a word, which GeForce cards make twice as fast.
DEVICE void mma_f16(uint32_t (&c)[2], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
        : "+r"(c[0]), "+r"(c[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
    for (int half = 0; half < 2; ++half)
        asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
            : "+r"(c[0]), "+r"(c[1])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}

/// c[16 x 8] += a[16 x 16] b[16 x 8] in signed bytes. `a` holds rows g and g + 8; each word has the lane's four inputs.
DEVICE void mma_s8(int (&c)[4], const uint32_t (&a)[2], uint32_t b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(b));
#else
#pragma unroll
    for (int half = 0; half < 2; ++half)
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(c[2 * half]), "+r"(c[2 * half + 1])
            : "r"(a[half]), "r"(b));
#endif
}

/// The same for 32 inputs, given as two groups of 16.
DEVICE void mma_s8(int (&c)[4], const uint32_t (&a0)[2], const uint32_t (&a1)[2], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a0[0]), "r"(a0[1]), "r"(a1[0]), "r"(a1[1]), "r"(b0), "r"(b1));
#else
    mma_s8(c, a0, b0);
    mma_s8(c, a1, b1);
#endif
}

/// The same with unsigned bytes in `a0` and `a1`.
DEVICE void mma_u8(int (&c)[4], const uint32_t (&a0)[2], const uint32_t (&a1)[2], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a0[0]), "r"(a0[1]), "r"(a1[0]), "r"(a1[1]), "r"(b0), "r"(b1));
#else
#pragma unroll
    for (int i = 0; i < 4; ++i)
        asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
            : "r"(i < 2 ? a0[i % 2] : a1[i % 2]), "r"(i < 2 ? b0 : b1));
#endif
}

/// A clock that ticks coarsely, for time limits.
DEVICE uint64_t nanoseconds() {
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

/// The sum of a full warp's values.
DEVICE uint32_t warp_total(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(~0u, value);
#else
#pragma unroll
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
#endif
}

/// `__byte_perm` without its masking of `places`: a nibble's top bit fills the byte with the chosen one's sign.
DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t places) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(places));
    return bytes;
}

/// The bits of `chosen` where `mask` is set, and of `other` elsewhere. The compiler would take two instructions for two
/// constants.
DEVICE uint32_t select_bits(uint32_t chosen, uint32_t other, uint32_t mask) {
    uint32_t bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(bits) : "r"(chosen), "r"(other), "r"(mask));
    return bits;
}

/// `bits ^ (flips & mask)`, which the compiler would merge with its neighbours into more instructions.
DEVICE uint32_t flip_bits(uint32_t bits, uint32_t flips, uint32_t mask) {
    asm("lop3.b32 %0, %0, %1, %2, 0x78;" : "+r"(bits) : "r"(flips), "r"(mask));
    return bits;
}

/// The largest of a full warp's values.
DEVICE uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0u, value);
#else
#pragma unroll
    for (int distance = 16; distance; distance /= 2) value = max(value, __shfl_xor_sync(~0u, value, distance));
    return value;
#endif
}

/// The larger magnitude, or NaN if either is one. `fmaxf` would hide a NaN, and damaged weights would give nonsense in
/// place of an error.
DEVICE float larger_magnitude(float a, float b) {
#if __CUDA_ARCH__ >= 800
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(fabsf(a)), "f"(fabsf(b)));
    return larger;
#else
    return __uint_as_float(max(__float_as_uint(a) & 0x7fffffff, __float_as_uint(b) & 0x7fffffff));
#endif
}

/// One instruction each. `__expf` and `__fdividef` add three more for subnormal numbers, which these flush to zero.
DEVICE float approximate_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float approximate_inverse(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/// Two activations in a word, `low` first. They saturate, since one infinity would spoil every later sum.
/// A NaN stays one.
DEVICE uint32_t pack_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32_t packed;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
#else
    constexpr float LARGEST = 65504.f;
    const auto saturate = [=](float value) { return fabsf(value) > LARGEST ? copysignf(LARGEST, value) : value; };
    const __half2 pair = __floats2half2_rn(saturate(low), saturate(high));
    return reinterpret_cast<const uint32_t&>(pair);
#endif
}

#endif
