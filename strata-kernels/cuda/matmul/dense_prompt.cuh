// The dense product for prefill: f16 tensor cores with f32 sums, straight from the packs.
//
// A warp decodes one strip into registers, a tile at a time, and multiplies it by up to 256 rows in shared memory.
// Blocks stay resident and take tasks in turn. Every sum runs over its tiles in ascending order, however many rows a
// task has. So the tasks' size can be chosen by the row count without changing any bit.
#pragma once

#include "matmul/dense_hopper.cuh"
#include "matmul/dense_portable.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
namespace target = hopper;
#define DENSE_BOUNDS __launch_bounds__(hopper::THREADS, 1)
#else
namespace target = portable;
#define DENSE_BOUNDS __launch_bounds__(DENSE_THREADS, 2)
#endif

/// The `Epilogue` stores a task's results. Its `prepare` runs before the product, to start loads, and its `finish` is
/// given the sums and what `prepare` returned. It owns the first `SHARED_BYTES` of shared memory, needs tasks of at
/// least `LEAST_WARPS` strips, and takes about `COST` nanoseconds for each row of a strip.
template <int ROWS, typename Epilogue>
__global__ void DENSE_BOUNDS multiply_dense(const __grid_constant__ Dense dense,
                                            const __grid_constant__ Epilogue epilogue) {
    if constexpr (ROWS <= target::MOST_ROWS && (Epilogue::IS_PORTABLE || ARCHITECTURE == 90)) {
        const uint32_t warp = __shfl_sync(~0u, threadIdx.x / WARP, 0);
        target::Pipeline<ROWS> pipeline(dense, dynamic_shared() + Epilogue::SHARED_BYTES);
        if (!pipeline.take_role(warp)) return;
#pragma unroll 1
        for (uint32_t index = blockIdx.x; index < dense.tasks(); index += gridDim.x) {
            const Task task = dense.task(index, ROWS);
            const Strip strip = dense.strip(task.first_strip + warp);
            auto prepared = epilogue.template prepare<ROWS>(dense, task);
            TaskSums<ROWS> sums = {};
            pipeline.multiply(task, strip, sums);
            if (dense.starts_early) wait_for_inputs();
            epilogue.template finish<ROWS>(dense, task, strip, sums, prepared);
        }
    }
}

/// Launches `product`, with the size of task that is estimated to finish it soonest.
template <typename Epilogue>
void start_dense(const Dense& product, const Epilogue& epilogue, Launch& launch) {
    static_assert(portable::shared_bytes(portable::MOST_ROWS) + Epilogue::SHARED_BYTES <= TURING_SHARED_BYTES);
    static_assert(hopper::shared_bytes(hopper::MOST_ROWS) + Epilogue::SHARED_BYTES <= hopper::MOST_SHARED_BYTES);
    struct Cut {
        uint32_t rows;
        uint32_t warps;
        /// Roughly the nanoseconds for a tile on an H100. Decoding takes as long for few rows as for many.
        uint32_t cost;
        void (*kernel)(Dense, Epilogue);
    };
    const Cut cuts[] = {
        {64, DENSE_WARPS, 350, multiply_dense<64, Epilogue>},   {128, DENSE_WARPS, 440, multiply_dense<128, Epilogue>},
        {256, DENSE_WARPS, 720, multiply_dense<256, Epilogue>}, {64, GROUP_WARPS, 265, multiply_dense<64, Epilogue>},
        {128, GROUP_WARPS, 335, multiply_dense<128, Epilogue>}, {256, GROUP_WARPS, 500, multiply_dense<256, Epilogue>}};
    const bool on_hopper = launch.architecture == 90;
    const auto shared_bytes = [&](const Cut& cut) {
        return Epilogue::SHARED_BYTES + (on_hopper ? hopper::shared_bytes(cut.rows) : portable::shared_bytes(cut.rows));
    };
    const auto resident = [&](const Cut& cut) {
        return on_hopper ? 1 : blocks_that_fit(launch.architecture, 2, shared_bytes(cut));
    };
    Dense dense = product;
    const uint32_t strips = dense.strips();
    if (strips == 0 || dense.rows == 0) return;
    const auto time = [&](const Cut& cut) {
        const size_t tasks = size_t(divide_up(strips, cut.warps)) * dense.splits * divide_up(dense.rows, cut.rows);
        const uint32_t epilogue_cost = 1000 + cut.rows * cut.warps * Epilogue::COST;
        return divide_up(tasks, resident(cut) * launch.multiprocessors) *
               (dense.tiles() / dense.splits * cut.cost + epilogue_cost);
    };
    const Cut* best = cuts;
    for (const Cut& cut : cuts) {
        const bool portable = cut.rows <= portable::MOST_ROWS && cut.warps == DENSE_WARPS;
        if ((on_hopper || portable) && cut.warps >= Epilogue::LEAST_WARPS && time(cut) < time(*best)) best = &cut;
    }
    dense.warps = best->warps;
    dense.strip_blocks = divide_up(strips, best->warps);
    dense.row_blocks = divide_up(dense.rows, best->rows);
    if (on_hopper && !launch.dry_run && !launch.error) launch.error = hopper::describe_input(dense, best->rows);
    const uint32_t threads = on_hopper ? hopper::THREADS : DENSE_THREADS;
    const uint32_t blocks = min(dense.tasks(), resident(*best) * launch.multiprocessors);
    start(launch, best->kernel, {blocks, threads, shared_bytes(*best), 0, resident(*best)}, dense, epilogue);
}
