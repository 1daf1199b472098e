// The shape of the portable products in which a warp takes two strips, so that each activation that it reads from
// shared memory serves twice. With one strip, that memory is slower than the tensor cores. A block makes one task.
#pragma once

#include "matmul/dense_task.cuh"

namespace paired {

constexpr uint32_t WARPS = 4, THREADS = WARPS * WARP, STRIPS = 2, MOST_ROWS = 128;

/// A block's task, and the warp's strips in it, which belong to one part.
struct Share {
    Task task;
    Strip strips[STRIPS];

    DEVICE Share(const Dense& dense, uint32_t rows) : task(dense.task(blockIdx.x, rows)) {
        const uint32_t first = task.first_strip + warp_index() * STRIPS;
#pragma unroll
        for (uint32_t s = 0; s < STRIPS; ++s) {
            strips[s] = dense.strip(first + s);
            // The first task of each band brings the weights from memory, for the others too.
            const uint32_t bytes = dense.parts[strips[s].part].strip_bytes / dense.splits / 16 * 16;
            if (task.first_row % (Dense::BAND * rows) == 0)
                prefetch(strips[s].bytes + task.split * bytes, bytes, threadIdx.x % WARP, WARP);
        }
    }
};

/// Cuts a product into tasks, and calls `start.operator()<ROWS>(dense)` with their height. Taller ones decode less
/// often, and shorter ones spread over more multiprocessors. No bit depends on the choice.
template <typename Start>
void cut_into_tasks(Dense dense, uint32_t tallest, const Launch& launch, Start start) {
    dense.warps = WARPS * STRIPS, dense.strip_blocks = divide_up(dense.strips(), dense.warps);
    const auto suits = [&](uint32_t rows, uint32_t each) {
        dense.row_blocks = divide_up(dense.rows, rows);
        return rows <= tallest && dense.rows > rows / 2 && dense.tasks() >= each * launch.multiprocessors;
    };
    if (suits(MOST_ROWS, 4)) return start.template operator()<MOST_ROWS>(dense);
    if (suits(64, 2)) return start.template operator()<64>(dense);
    dense.row_blocks = divide_up(dense.rows, 32);
    start.template operator()<32>(dense);
}

}  // namespace paired
