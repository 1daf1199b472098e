// How launchers take scratch memory and start kernels. A dry run goes through the same code, so the scratch size and
// the launch count that it reports cannot drift from the real ones.
#pragma once

#include <cuda_runtime.h>

#include <mutex>

#include "common/math.cuh"
#include "strata.h"

/// What a block may have on Turing, the smallest of the supported cards, and on later gaming cards.
constexpr size_t TURING_SHARED_BYTES = 64 * 1024;
constexpr size_t AMPERE_SHARED_BYTES = 99 * 1024;

/// What a block may have on every card that runs the current code, less a little for static variables.
inline uint32_t portable_shared_bytes(const Launch& launch) {
    return (launch.architecture >= 80 ? AMPERE_SHARED_BYTES : TURING_SHARED_BYTES) - 512;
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
    size_t shared_bytes = 0;
};

/// Queues a kernel. From Hopper on it starts while its predecessor runs, up to its `wait_for_inputs`.
template <typename... Parameters, typename... Arguments>
void start(Launch& launch, void (*kernel)(Parameters...), Shape shape, const Arguments&... arguments) {
    if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
    ++launch.launches;
    if (launch.dry_run || launch.error) return;
    // Static shared memory counts toward the 48 KB that a kernel gets without asking.
    if (shape.shared_bytes > 16 * 1024) {
        // Launchers on several threads share the attribute, so it must never go down.
        static std::mutex raising;
        const std::lock_guard lock(raising);
        cudaFuncAttributes attributes;
        launch.error = cudaFuncGetAttributes(&attributes, kernel);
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
}
