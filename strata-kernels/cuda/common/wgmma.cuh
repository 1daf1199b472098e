// Hopper's asynchronous matrix instructions, and the tensor copies and barriers that feed them.
#pragma once

#include <cuda.h>

#include <type_traits>

#include "common/ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// A barrier in shared memory, which flips its phase when its arrivals and expected bytes are all in.
struct PhaseBarrier {
    uint64_t state;

    DEVICE void initialise(uint32_t arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /// Waits for the end of the latest phase with this parity. A new barrier counts as having ended an odd one.
    DEVICE void wait(uint32_t parity) {
        asm volatile(
            "{ .reg .pred ended;\n"
            "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
            "@!ended bra again; }" ::"r"(shared_address(this)),
            "r"(parity)
            : "memory");
    }
};

/// Arrives at `barrier` and starts copying a multiple of 16 bytes, which the barrier then waits for too.
DEVICE void copy_bytes(void* to, const void* from, uint32_t bytes, PhaseBarrier& barrier) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(&barrier))
        : "memory");
}

/// Arrives at `barrier` and starts copying a box of `bytes` bytes, which the barrier then waits for too.
DEVICE void copy_box(void* to, const CUtensorMap& map, uint32_t column, uint32_t row, uint32_t bytes,
                     PhaseBarrier& barrier) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%4], %5;\n"
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            shared_address(to)),
        "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "r"(bytes)
        : "memory");
}

/// A warpgroup gives up registers down to `COUNT` a thread, or takes them from those that others gave up.
template <int COUNT>
DEVICE void give_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

/// The next address in shared memory at which the swizzle starts over. It passes through a shuffle, or the compiler
/// would work it out again, from a slow special register, wherever it is used.
DEVICE uint8_t* align_shared(const void* memory) {
    return static_cast<uint8_t*>(
        __cvta_shared_to_generic(__shfl_sync(~0u, (shared_address(memory) + 1023) & ~1023u, 0)));
}

/// The same place, which the compiler now keeps in a register rather than working it out again inside a loop.
template <typename T>
DEVICE T* keep_shared(T* place) {
    return static_cast<T*>(__cvta_shared_to_generic(__shfl_xor_sync(~0u, shared_address(place), 0)));
}

/// Comes between a thread's own writes to shared memory and the barrier after which wgmma reads them.
DEVICE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Describes rows of 128 bytes under the 128-byte swizzle. Adding `n` to it moves `16 n` bytes on.
DEVICE uint64_t describe_rows(const void* rows) {
    constexpr uint64_t SWIZZLE = 1ull << 62, EIGHT_ROWS = 1024 / 16;
    return SWIZZLE | EIGHT_ROWS << 32 | 1 << 16 | (shared_address(rows) & 0x3FFFF) / 16;
}

/// Comes between a thread's own use of registers and the matrix instructions that take them over.
DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Waits for the instructions started so far, and keeps the compiler from touching their sums any earlier. Until then
/// their other operands' registers must not change either, and the assembler does not see to that across a loop.
template <typename T, int GROUPS>
DEVICE void wait_for_wgmma(T (&sums)[GROUPS][4]) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 4 * GROUPS; ++i) {
        if constexpr (std::is_same_v<T, float>)
            asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
        else
            asm volatile("" : "+r"(sums[i / 4][i % 4])::"memory");
    }
}

#define SUMS_8(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define SUMS_32(n) SUMS_8(n), SUMS_8(n + 1), SUMS_8(n + 2), SUMS_8(n + 3)
#define SUMS_64(n) SUMS_32(n), SUMS_32(n + 4)
#define TEN(tens)                                                                                              \
    ",%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens "7,%" #tens \
    "8,%" #tens "9"
#define FIRST_10 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define FIRST_30 FIRST_10 TEN(1) TEN(2)
#define WGMMA(rows, sums, factors, ...)                                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32.f16.f16 {" sums "}, " factors ", 1, 1, 1, 0;" \
                 : __VA_ARGS__                                                                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

/// Starts `mma_f16` for each group of eight rows of `b`, in all four warps of a warpgroup.
template <int GROUPS>
DEVICE void wgmma_f16(float (&c)[GROUPS][4], const uint32_t (&a)[4], uint64_t b) {
    static_assert(GROUPS == 8 || GROUPS == 16 || GROUPS == 32);
    if constexpr (GROUPS == 8)
        WGMMA(64, FIRST_30 ",%30,%31", "{%32,%33,%34,%35}, %36", SUMS_64(0));
    else if constexpr (GROUPS == 16)
        WGMMA(128, FIRST_30 TEN(3) TEN(4) TEN(5) ",%60,%61,%62,%63", "{%64,%65,%66,%67}, %68", SUMS_64(0), SUMS_64(8));
    else
        WGMMA(256,
              FIRST_30 TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10)
                  TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127",
              "{%128,%129,%130,%131}, %132", SUMS_64(0), SUMS_64(8), SUMS_64(16), SUMS_64(24));
}

#undef SUMS_8
#define SUMS_8(n) "+r"(c[n][0]), "+r"(c[n][1]), "+r"(c[n][2]), "+r"(c[n][3])

#undef WGMMA
#define WGMMA(rows, sums, factors, ...)                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k32.s32.s8.s8 {" sums "}, " factors ";" \
                 : __VA_ARGS__                                                                      \
                 : "r"(a0[0]), "r"(a0[1]), "r"(a1[0]), "r"(a1[1]), "l"(b), "n"(int(ADD)))

/// The same for `mma_s8` over 32 inputs. Unless `ADD`, the sums start from zero.
template <bool ADD, int GROUPS>
DEVICE void wgmma_s8(int (&c)[GROUPS][4], const uint32_t (&a0)[2], const uint32_t (&a1)[2], uint64_t b) {
    static_assert(GROUPS == 2 || GROUPS == 4 || GROUPS == 6);
    if constexpr (GROUPS == 2)
        WGMMA(16, "%0,%1,%2,%3,%4,%5,%6,%7", "{%8,%9,%10,%11}, %12, %13", SUMS_8(0), SUMS_8(1));
    else if constexpr (GROUPS == 4)
        WGMMA(32, FIRST_10 ",%10,%11,%12,%13,%14,%15", "{%16,%17,%18,%19}, %20, %21", SUMS_32(0));
    else
        WGMMA(48, FIRST_10 TEN(1) ",%20,%21,%22,%23", "{%24,%25,%26,%27}, %28, %29", SUMS_32(0), SUMS_8(4), SUMS_8(5));
}

#undef WGMMA
#undef FIRST_30
#undef FIRST_10
#undef TEN
#undef SUMS_64
#undef SUMS_32
#undef SUMS_8
#endif
