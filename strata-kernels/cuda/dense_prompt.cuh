// The dense product of prompt rows: f16 tensor cores with f32 sums, straight from the packs.
//
// A warp decodes one strip into registers, a tile at a time, and multiplies it by up to 256 rows in shared memory.
// Blocks stay resident and take patches in turn. Every sum runs over its tiles in ascending order whatever the patch's
// height, which therefore may follow the row count.
#pragma once

#include "dense_hopper.cuh"
#include "dense_portable.cuh"

#if __CUDA_ARCH__ == 900
namespace target = hopper;
constexpr int MOST_PATCH_ROWS = 256;
#define DENSE_BOUNDS __launch_bounds__(hopper::THREADS, 1)
#else
namespace target = portable;
constexpr int MOST_PATCH_ROWS = portable::MOST_ROWS;
#define DENSE_BOUNDS __launch_bounds__(DENSE_THREADS, 2)
#endif

/// An `Epilogue` has the first `SHARED_BYTES` of shared memory. It may `prepare` for a patch, and `finish`es it.
template <int ROWS, typename Epilogue>
__global__ void DENSE_BOUNDS multiply_dense(const __grid_constant__ Dense dense,
                                            const __grid_constant__ Epilogue epilogue) {
    if constexpr (ROWS <= MOST_PATCH_ROWS) {
        const uint32_t warp = __shfl_sync(~0u, threadIdx.x / WARP, 0);
        target::Pipeline<ROWS> pipeline(dense, dynamic_shared() + Epilogue::SHARED_BYTES);
        pipeline.run([&](const Patch& patch) {
            const Strip strip = dense.strip(patch.first_strip + warp);
            epilogue.template prepare<ROWS>(dense, patch);
            PatchSums<ROWS> sums = {};
            pipeline.multiply(patch, strip, sums);
            epilogue.template finish<ROWS>(dense, patch, strip, sums);
        });
    }
}

/// Launches `product` with the patch height that ends soonest.
template <typename Epilogue>
void start_dense(const Dense& product, const Epilogue& epilogue, Launch& launch) {
    static_assert(portable::shared_bytes(portable::MOST_ROWS) + Epilogue::SHARED_BYTES <= TURING_SHARED_BYTES);
    struct Height {
        uint32_t rows;
        /// Roughly the nanoseconds for a tile on an H100. Decoding takes as long for few rows as for many.
        uint32_t cost;
        void (*kernel)(Dense, Epilogue);
    };
    const Height heights[] = {{64, 450, multiply_dense<64, Epilogue>},
                              {128, 540, multiply_dense<128, Epilogue>},
                              {256, 800, multiply_dense<256, Epilogue>}};
    const bool on_hopper = launch.architecture == 90;
    const uint32_t resident = launch.multiprocessors * (on_hopper ? 1 : 2);
    Dense dense = product;
    uint32_t strips = 0;
    for (uint32_t part = 0; part < dense.part_count; ++part) strips += divide_up(dense.parts[part].outputs, STRIP_ROWS);
    if (strips == 0 || dense.rows == 0) return;
    dense.strip_blocks = divide_up(strips, DENSE_WARPS);
    const auto time = [&](const Height& height) {
        const size_t patches = size_t(dense.strip_blocks) * dense.splits * divide_up(dense.rows, height.rows);
        return divide_up(patches, resident) * height.cost;
    };
    const Height* best = heights;
    for (const Height& height : heights)
        if ((on_hopper || height.rows <= portable::MOST_ROWS) && time(height) < time(*best)) best = &height;
    dense.row_blocks = divide_up(dense.rows, best->rows);
    if (on_hopper && !launch.dry_run && !launch.error) launch.error = hopper::describe_input(dense, best->rows);
    const uint32_t threads = on_hopper ? hopper::THREADS : DENSE_THREADS;
    const size_t ring_bytes = on_hopper ? hopper::shared_bytes(best->rows) : portable::shared_bytes(best->rows);
    start(launch, best->kernel, {min(dense.patches(), resident), threads, Epilogue::SHARED_BYTES + ring_bytes}, dense,
          epilogue);
}

/// A `Project` whose inputs are cut into `splits` separate sums. Each part's output holds one after another.
void project_split(const Project& op, uint32_t splits, Launch& launch);
