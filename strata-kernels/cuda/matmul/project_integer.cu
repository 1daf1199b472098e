// `Project` for prompt rows in 8-bit integers, which GeForce cards multiply four times as fast as f16 with f32 sums.
// One launch quantises the rows, and another multiplies them. Hopper's own instructions make f16 the faster way there.
#include "formats/quantise.cuh"
#include "matmul/dense_integer.cuh"
#include "matmul/dense_outputs.cuh"
#include "matmul/dispatch.cuh"

namespace integer {
namespace {

/// A block takes a strip of `OFFSET_TILES` tiles from eight rows, which fills whole sectors of their scales.
constexpr uint32_t QUANTISED_ROWS = 8, QUANTISED_INPUTS = OFFSET_TILES * TILE_WIDTH;

__global__ void __launch_bounds__(QUANTISED_ROWS* WARP)
    quantise_rows(const Activation* input, uint32_t count, uint32_t width, Rows rows) {
    constexpr uint32_t SWEEP = WARP * SLICE_VALUES, SWEEPS = QUANTISED_INPUTS / SWEEP;
    const uint32_t row = blockIdx.y * QUANTISED_ROWS + threadIdx.x / WARP, own = threadIdx.x % WARP * SLICE_VALUES;
    wait_for_inputs();
    if (row >= count) return;
    Slice slices[SWEEPS];
#pragma unroll
    for (uint32_t i = 0, column = blockIdx.x * QUANTISED_INPUTS + own; i < SWEEPS; ++i, column += SWEEP)
        slices[i] = column < width ? load_slice(input + size_t(row) * width + column) : Slice{};
#pragma unroll
    for (uint32_t i = 0; i < SWEEPS; ++i) {
        const uint32_t within = i * SWEEP + own, tile = blockIdx.x * OFFSET_TILES + within / TILE_WIDTH;
        quantise(slices[i],
                 {rows.codes + size_t(tile * rows.room + row) * TILE_WIDTH,
                  rows.scales + (tile * rows.blocks * rows.room + row), rows.blocks, rows.room},
                 tile * TILE_WIDTH < width);
        if (!rows.means) continue;
        float sum = 0.f;
#pragma unroll
        for (const float value : slices[i].values) sum += value;
        sum = warp_sum<OFFSET_INPUTS / SLICE_VALUES>(sum);
        if (own % OFFSET_INPUTS == 0)
            rows.means[((blockIdx.x * rows.room + row) * QUANTISED_INPUTS + within) / OFFSET_INPUTS] =
                to_activation(sum * (1.f / OFFSET_INPUTS));
    }
}

template <uint32_t ROWS>
__global__ void __launch_bounds__(THREADS, ROWS == MOST_ROWS ? 2 : 3)
    multiply_integers(const __grid_constant__ Dense dense, const __grid_constant__ Rows rows,
                      const __grid_constant__ Outputs outputs) {
    if constexpr (ARCHITECTURE != 90) {
        const auto [task, strips] = Share(dense, ROWS);
        const uint32_t tiles = dense.tiles();
        wait_for_inputs();
        Sums<ROWS> sums = {};
        multiply<1, 1, ROWS>(sums, strips, rows, task.first_row, tiles);
        multiply<2, 1, ROWS>(sums, strips, rows, task.first_row, tiles);
        multiply<4, 1, ROWS>(sums, strips, rows, task.first_row, tiles);
        multiply<2, 2, ROWS>(sums, strips, rows, task.first_row, tiles);
#pragma unroll
        for (uint32_t s = 0; s < STRIPS; ++s) outputs.finish<ROWS>(dense, task, strips[s], sums[s], {});
    }
}

}  // namespace
}  // namespace integer

uint32_t integer_blocks(const Part& part, const Launch& launch) {
    // Floats are logits or a router's scores, whose errors nothing averages away.
    const bool is_taken = launch.architecture != 90 && part.sink != SINK_FLOATS;
    return is_taken && integer::FORMATS & set_of(part.weights.format) ? input_blocks(part.weights.format) : 0;
}

void project_integer(const Project& op, Launch& launch) {
    using namespace integer;
    const Dense dense = product_of(op, 1);
    FormatSet formats = 0;
    for (uint32_t part = 0; part < dense.part_count; ++part) formats |= set_of(dense.parts[part].format);
    const uint32_t room = divide_up(op.rows, MOST_ROWS) * MOST_ROWS, blocks = input_blocks(dense.parts[0].format);
    const uint32_t runs = divide_up(dense.tiles(), OFFSET_TILES);
    const size_t tiles = size_t(room) * dense.tiles(), means = size_t(room) * runs * QUANTISED_INPUTS / OFFSET_INPUTS;
    const Rows rows{take_scratch<uint8_t>(launch, tiles * TILE_WIDTH), take_scratch<float>(launch, tiles * blocks),
                    formats & WITH_OFFSETS ? take_scratch<__half>(launch, means) : nullptr, room, blocks};
    start(launch, quantise_rows, {{runs, divide_up(op.rows, QUANTISED_ROWS)}, QUANTISED_ROWS * WARP}, op.input, op.rows,
          dense.inputs(), rows);
    // Turing has room for two blocks only if they are short.
    cut_into_tasks(dense, launch.architecture >= 80 ? MOST_ROWS : 64, launch, [&]<uint32_t ROWS>(const Dense& cut) {
        start(launch, multiply_integers<ROWS>, {cut.tasks(), THREADS, 2 * sizeof(Stage<ROWS>)}, cut, rows, Outputs(op));
    });
}
