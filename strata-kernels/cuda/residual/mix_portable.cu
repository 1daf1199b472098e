// The two products of a prompt's `Mix` on every GPU but Hopper, with sums in f16, which GeForce cards make twice as
// fast as sums in f32. `down` follows a norm, so its sums stay far from f16's limit. Those of `up` go into a sigmoid,
// which is right even if they overflow.
//
// The rows are the MMA's large operand here, so that a lane's sums are for neighbouring outputs of one row.
#include "formats/sets.cuh"
#include "matmul/dense_outputs.cuh"
#include "matmul/dense_paired.cuh"
#include "matmul/dispatch.cuh"

namespace paired {
namespace {

/// The rows of an MMA, and the sets of eight outputs in a warp's strips.
constexpr uint32_t GROUP_ROWS = 16, COLUMNS = 2 * STRIPS;

/// Two stages of 128 bytes a row, swizzled as in `dense_task.cuh`. While one is read, the next arrives.
template <uint32_t ROWS>
struct Stages {
    static constexpr uint32_t BYTES = 2 * ROWS * STAGE_ROW_BYTES;

    DEVICE static uint8_t* at(uint32_t step, uint32_t row, uint32_t piece) {
        return dynamic_shared() + (step % 2 * ROWS + row) * STAGE_ROW_BYTES + (piece ^ row % 8) * 16;
    }

    /// Copies the thread's piece of some of `rows` rows, which are `width` apart. A piece that does not exist is zeros.
    DEVICE static void fetch(uint32_t step, const Activation* first, uint32_t rows, uint32_t width, uint32_t column,
                             bool exists) {
        const uint32_t own = threadIdx.x / 8;
        uint8_t* const to = at(step, own, threadIdx.x % 8);
        const Activation* from = first + (own * width + (exists ? column : 0));
#pragma unroll
        for (uint32_t row = 0; row < ROWS; row += THREADS / 8, from += THREADS / 8 * width)
            if (own + row < rows) copy_async(to + row * STAGE_ROW_BYTES, from, exists);
        commit_copies();
    }

    DEVICE static void fetch_tile(const Dense& dense, const Task& task, uint32_t tile) {
        const uint32_t width = dense.inputs(), column = tile * TILE_WIDTH + threadIdx.x % 8 * 8;
        fetch(tile, dense.input + size_t(task.first_row) * width, dense.rows - task.first_row, width, column,
              column < width);
    }

    DEVICE static void reach() {
        wait_for_copies<0>();
        sync_roles();  // Shows everyone's copies, and frees the other stage.
    }

    /// Rows g and g + 8 of a group, in pieces `first` and `second`.
    DEVICE static void read(uint32_t (&values)[4], uint32_t step, uint32_t group, uint32_t first, uint32_t second) {
        const uint32_t lane = threadIdx.x % WARP;
        load_matrices(values, at(step, lane % 16, lane < 16 ? first : second) + group * GROUP_ROWS * STAGE_ROW_BYTES);
    }
};

/// A lane's weights for one tile after another. It takes the place of `lanes[s]` in `strips[s]`.
template <Format F>
struct Weights {
    const uint8_t* strips[STRIPS];
    uint32_t lanes[STRIPS];
    typename Tile<F>::Raw raw[STRIPS];
    uint32_t halves[STRIPS][4][4];

    DEVICE void load(uint32_t tile) {
#pragma unroll
        for (uint32_t s = 0; s < STRIPS; ++s)
            raw[s] = Tile<F>::load(strips[s] + tile * Tile<F>::bytes, nullptr, lanes[s]);
    }

    DEVICE void decode() {
#pragma unroll
        for (uint32_t s = 0; s < STRIPS; ++s) decode_halves<F>(raw[s], 0, lanes[s], halves[s]);
    }

    /// Adds a tile's products for a group of rows. `sums[2 s + o][h]` is for row `g + 8 h`, and for the `o`th output of
    /// `strips[s]` in quads `2 t` and `2 t + 1`.
    template <uint32_t ROWS>
    DEVICE void multiply(uint32_t (&sums)[COLUMNS][2], uint32_t tile, uint32_t group) const {
#pragma unroll
        for (uint32_t j = 0; j < 4; ++j) {
            uint32_t inputs[4];
            Stages<ROWS>::read(inputs, tile, group, 2 * j, 2 * j + 1);
#pragma unroll
            for (uint32_t c = 0; c < COLUMNS; ++c)
                mma_f16(sums[c], inputs, halves[c / 2][j][c % 2], halves[c / 2][j][2 + c % 2]);
        }
    }
};

/// `down` and `inject` have thousands of inputs, so each tile's sums are added up in f32.
template <uint32_t ROWS>
__global__ void __launch_bounds__(THREADS, ROWS == MOST_ROWS ? 2 : 3)
    multiply_down(const __grid_constant__ Dense dense, const __grid_constant__ Outputs outputs) {
    if constexpr (ARCHITECTURE != 90) {
        const Share share(dense, ROWS);
        const Task& task = share.task;
        const uint32_t lane = threadIdx.x % WARP, part = share.strips[0].part, width = dense.parts[part].outputs;
        // [group][strip][row g or g + 8], for outputs 4 t to 4 t + 3.
        float4 totals[ROWS / GROUP_ROWS][STRIPS][2] = {};
        dispatch_format<MIX_FORMATS>(share.strips[0].format, [&]<Format F>() {
            Weights<F> weights{{share.strips[0].bytes, share.strips[1].bytes}, {lane, lane}};
            weights.load(task.first_tile);
            wait_for_inputs();
            Stages<ROWS>::fetch_tile(dense, task, task.first_tile);
#pragma unroll 1
            for (uint32_t tile = task.first_tile; tile < task.end_tile; ++tile) {
                weights.decode();
                weights.load(min(tile + 1, task.end_tile - 1));
                Stages<ROWS>::reach();
                if (tile + 1 < task.end_tile) Stages<ROWS>::fetch_tile(dense, task, tile + 1);
                if (share.strips[0].first_output >= width) continue;
#pragma unroll
                for (uint32_t group = 0; group < ROWS / GROUP_ROWS; ++group) {
                    uint32_t sums[COLUMNS][2] = {};
                    weights.template multiply<ROWS>(sums, tile, group);
#pragma unroll
                    for (uint32_t i = 0; i < 2 * STRIPS; ++i) {
                        const float2 even = unpack_halves(sums[i / 2 * 2][i % 2]),
                                     odd = unpack_halves(sums[i / 2 * 2 + 1][i % 2]);
                        float4& total = totals[group][i / 2][i % 2];
                        total = total + float4{even.x, odd.x, even.y, odd.y};
                    }
                }
            }
        });
        float* const sums = static_cast<float*>(outputs.outputs[part]) + size_t(task.split) * dense.rows * width;
#pragma unroll
        for (uint32_t i = 0; i < ROWS / 8 * STRIPS; ++i) {
            const uint32_t s = i % STRIPS, eighth = i / STRIPS, row = task.first_row + 8 * eighth + lane / 4;
            if (const uint32_t output = share.strips[s].first_output + lane % 4 * 4; row < dense.rows && output < width)
                *reinterpret_cast<float4*>(sums + size_t(row) * width + output) = totals[eighth / 2][s][eighth % 2];
        }
    }
}

/// A warp's two strips gate the four streams of eight values. Its quad `g` takes the four outputs of value `g`, so that
/// `sums[..][c]` holds stream `c`'s gates in the layout in which its values are read. Those follow the last tile
/// through the stages, two streams at a time.
template <uint32_t ROWS, Format F>
__global__ void __launch_bounds__(THREADS, 3)
    multiply_up(const __grid_constant__ Dense dense, const Activation* normalised, Activation* output) {
    if constexpr (ARCHITECTURE != 90) {
        constexpr uint32_t GROUPS = ROWS / GROUP_ROWS;
        const Share share(dense, ROWS);
        const Task& task = share.task;
        const uint32_t warp = warp_index(), g = threadIdx.x % WARP / 4, t = threadIdx.x % 4, tiles = dense.tiles();
        const uint32_t width = dense.parts[0].outputs / STREAMS,
                       first_value = task.first_strip * (STRIP_ROWS / STREAMS);
        const auto fetch_streams = [&](uint32_t pair) {
            const uint32_t value = first_value + t * 8, stream = 2 * pair + g % 2;
            Stages<ROWS>::fetch(tiles + pair, normalised + size_t(task.first_row) * STREAMS * width,
                                dense.rows - task.first_row, STREAMS * width, stream * width + value, value < width);
        };
        const uint8_t* const strip = g < 4 ? share.strips[0].bytes : share.strips[1].bytes;
        Weights<F> weights{{strip, strip}, {g % 4 * 8 + t, g % 4 * 8 + 4 + t}};
        weights.load(0);
        // The streams come from memory, and the stages would not wait long enough for that.
#pragma unroll
        for (uint32_t at = threadIdx.x; at < ROWS * STREAMS; at += THREADS)
            if (const size_t row = task.first_row + at / STREAMS; row < dense.rows)
                prefetch_sector(normalised + (row * STREAMS + at % STREAMS) * width + first_value);
        wait_for_inputs();
        Stages<ROWS>::fetch_tile(dense, task, 0);

        uint32_t sums[GROUPS][COLUMNS][2] = {};
#pragma unroll 1
        for (uint32_t tile = 0; tile < tiles; ++tile) {
            weights.decode();
            if (tile + 1 < tiles) weights.load(tile + 1);
            Stages<ROWS>::reach();
            tile + 1 < tiles ? Stages<ROWS>::fetch_tile(dense, task, tile + 1) : fetch_streams(0);
#pragma unroll
            for (uint32_t group = 0; group < GROUPS; ++group) weights.template multiply<ROWS>(sums[group], tile, group);
        }

        float2 averages[GROUPS][2] = {};
#pragma unroll
        for (uint32_t pair = 0; pair < STREAMS / 2; ++pair) {
            Stages<ROWS>::reach();
            if (pair == 0) fetch_streams(1);
#pragma unroll
            for (uint32_t group = 0; group < GROUPS; ++group) {
                uint32_t values[4];
                Stages<ROWS>::read(values, tiles + pair, group, warp, WARPS + warp);
#pragma unroll
                for (uint32_t i = 0; i < 4; ++i) {
                    const float2 logits = unpack_halves(sums[group][2 * pair + i / 2][i % 2]),
                                 own = unpack_halves(values[i]);
                    float2& average = averages[group][i % 2];
                    average = {fmaf(quick_sigmoid(logits.x), own.x, average.x),
                               fmaf(quick_sigmoid(logits.y), own.y, average.y)};
                }
            }
        }
        const uint32_t value = first_value + 8 * warp + 2 * t;
#pragma unroll
        for (uint32_t eighth = 0; eighth < ROWS / 8; ++eighth)
            if (const size_t row = task.first_row + 8 * eighth + g; row < dense.rows && value < width) {
                const float2 sum = averages[eighth / 2][eighth % 2];
                store_pair(output + row * width + value, sum.x * (1.f / STREAMS), sum.y * (1.f / STREAMS));
            }
    }
}

}  // namespace
}  // namespace paired

void mix_down_portable(const Project& op, uint32_t splits, Launch& launch) {
    using namespace paired;
    cut_into_tasks(product_of(op, splits), MOST_ROWS, launch, [&]<uint32_t ROWS>(const Dense& cut) {
        start(launch, multiply_down<ROWS>, {cut.tasks(), THREADS, Stages<ROWS>::BYTES}, cut, Outputs(op));
    });
}

void mix_up_portable(const Mix& op, const Activation* bottleneck, const Activation* normalised, Launch& launch) {
    using namespace paired;
    const Dense dense{.input = bottleneck, .rows = op.rows, .parts = {op.up}, .part_count = 1, .splits = 1};
    cut_into_tasks(dense, MOST_ROWS, launch, [&]<uint32_t ROWS>(const Dense& cut) {
        start(launch, op.up.format == FORMAT_F16 ? multiply_up<ROWS, FORMAT_F16> : multiply_up<ROWS, FORMAT_Q8_0>,
              {cut.tasks(), THREADS, Stages<ROWS>::BYTES}, cut, normalised, op.output);
    });
}
