// How launchers take scratch memory and start kernels. A dry run goes through the same code, so the scratch size and
// the launch count that it reports cannot drift from the real ones.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <mutex>

#include "common/math.cuh"
#include "strata.h"

/// What a block may have on Turing, the smallest of the supported cards, and on later gaming cards.
constexpr size_t TURING_SHARED_BYTES = 64 * 1024;
constexpr size_t AMPERE_SHARED_BYTES = 99 * 1024;

/// The static shared memory of a kernel that states none.
constexpr uint32_t FEW_STATIC_BYTES = 512;

/// What a block may have on every card that runs the current code, less a little for static variables.
inline uint32_t portable_shared_bytes(const Launch& launch) {
    return (launch.architecture >= 80 ? AMPERE_SHARED_BYTES : TURING_SHARED_BYTES) - FEW_STATIC_BYTES;
}

/// The shared memory in a multiprocessor of the cards that `architecture` is compiled for. Launchers go by this even on
/// a card that has more, so that a large card runs a small one's code as that would.
__host__ __device__ constexpr uint32_t multiprocessor_shared_bytes(uint32_t architecture) {
    return 1024 * (architecture < 80                          ? 64
                   : architecture == 80                       ? 164
                   : architecture < 90 || architecture >= 120 ? 100
                                                              : 228);
}

/// What a block with so many bytes takes of that. From Ampere on the system keeps a kilobyte for each.
__host__ __device__ constexpr uint32_t taken_shared_bytes(uint32_t architecture, uint32_t bytes) {
    return bytes + (architecture >= 80 ? 1024 : 0);
}

/// How many of `wanted` blocks with so many bytes of shared memory a multiprocessor holds at once, and at least one.
__host__ __device__ constexpr uint32_t blocks_that_fit(uint32_t architecture, uint32_t wanted, uint32_t bytes) {
    while (wanted > 1 && wanted * taken_shared_bytes(architecture, bytes) > multiprocessor_shared_bytes(architecture))
        --wanted;
    return wanted;
}

/// Takes `count` values from the operation's scratch memory.
template <typename T>
T* take_scratch(Launch& launch, size_t count) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(launch.scratch) + launch.scratch_bytes;
    launch.scratch_bytes += divide_up(count * sizeof(T), 256) * 256;
    return reinterpret_cast<T*>(address);
}

struct Shape {
    dim3 grid;
    dim3 block;
    /// Dynamic shared memory.
    size_t shared_bytes = 0;
    /// The kernel's static shared memory, which a dry run cannot ask the driver for. A kernel that has no dynamic
    /// memory and counts on one block fits anywhere, and need not state it.
    size_t static_bytes = FEW_STATIC_BYTES;
    /// The blocks a multiprocessor that the grid's size counts on.
    uint32_t resident = 1;
};

/// Queues a kernel. From Hopper on it starts while its predecessor runs, up to its `wait_for_inputs`.
template <typename... Parameters, typename... Arguments>
void start(Launch& launch, void (*kernel)(Parameters...), Shape shape, const Arguments&... arguments) {
    if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
    ++launch.launches;
    const uint32_t taken = taken_shared_bytes(launch.architecture, shape.shared_bytes + shape.static_bytes);
    launch.shared_bytes = std::max(launch.shared_bytes, shape.resident * taken);
    if (launch.dry_run || launch.error || launch.launches <= launch.queued) return;
    // Static shared memory counts toward the 48 KB that a kernel gets without asking.
    if (shape.shared_bytes > 16 * 1024) {
        // Launchers on several threads share the attribute, so it must never go down.
        static std::mutex raising;
        const std::lock_guard lock(raising);
        cudaFuncAttributes attributes{};
        launch.error = cudaFuncGetAttributes(&attributes, kernel);
        // A larger card would take a block that the code's own cannot, and so hide the fault from tests.
        const uint32_t bytes = taken_shared_bytes(launch.architecture, shape.shared_bytes + attributes.sharedSizeBytes);
        if (!launch.error && bytes > multiprocessor_shared_bytes(launch.architecture))
            launch.error = cudaErrorLaunchOutOfResources;
        if (!launch.error && size_t(attributes.maxDynamicSharedSizeBytes) < shape.shared_bytes)
            launch.error =
                cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(shape.shared_bytes));
        if (launch.error) return;
    }
    cudaLaunchAttribute dependent{};
    dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    dependent.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{shape.grid,         shape.block,
                                    shape.shared_bytes, static_cast<cudaStream_t>(launch.queue),
                                    &dependent,         launch.architecture >= 90};
    launch.error = cudaLaunchKernelEx(&config, kernel, Parameters(arguments)...);
    if (!launch.error) ++launch.queued;
}
