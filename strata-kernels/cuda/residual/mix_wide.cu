// The hyper-connection mix for many generated rows, in three launches: `down` by segments, their sums, and `up`.
//
// Each warp holds its weights in registers from before its wait, and all rows pass by them.
#include "residual/mix.cuh"

namespace mix {
namespace {

/// What passes between the launches.
struct Work {
    /// [row][stream][segment][columns], and the same without the columns.
    float* sums;
    float* squares;
    uint32_t columns;
    /// The segments of the stream that has most.
    uint32_t segments;
    /// [row][UP_INPUTS] and [row][stream].
    __half* up_inputs;
    float* norms;
};

constexpr uint32_t DOWN_WARPS = 8, WARP_ROWS = 4, TURN_ROWS = DOWN_WARPS * WARP_ROWS;

/// A block takes one segment of one stream, and has a warp for each of up to eight strips.
template <Format F>
__global__ __launch_bounds__(DOWN_WARPS* WARP, 1) void down_by_segments(const __grid_constant__ Mix op,
                                                                        const Work work) {
    __shared__ __align__(16) __half inputs[2][TURN_ROWS][SEGMENT + PADDING];
    const uint32_t warp = warp_index(), lane = threadIdx.x % WARP;
    const uint32_t stream = blockIdx.x % STREAMS, segment = blockIdx.x / STREAMS;
    const uint32_t strips = down_strips(op), strip = warp * gridDim.y + blockIdx.y;
    const StreamInputs own(op, stream);
    const uint32_t tile = own.first_tile() + segment * SEGMENT_TILES;
    const Slice norm = own.load(op.norm, tile);
    const auto place_of = [&](uint32_t row) { return (row * STREAMS + stream) * SEGMENTS + segment; };
    Slice values[WARP_ROWS];
    const auto load = [&](uint32_t first) {
#pragma unroll
        for (uint32_t i = 0, row = first + warp; i < WARP_ROWS; ++i, row += DOWN_WARPS)
            values[i] = row < op.rows ? own.load(op.streams + size_t(row) * op.down.inputs, tile) : Slice{};
    };
    Halves weights[SEGMENT_TILES];
    with_down_strip<F>(op, min(strip, strips - 1), [&]<Format OWN>(const uint8_t* bytes) {
        typename Tile<OWN>::Raw raw[SEGMENT_TILES] = {};
#pragma unroll
        for (uint32_t i = 0; i < SEGMENT_TILES; ++i)
            if (strip < strips) raw[i] = load_tile<OWN>(bytes, min(tile + i, own.end_tile() - 1));
        wait_for_inputs();
        load(0);
#pragma unroll
        for (uint32_t i = 0; i < SEGMENT_TILES; ++i) weights[i] = Halves::decode<OWN>(raw[i]);
    });

#pragma unroll 1
    for (uint32_t first = 0; first < op.rows; first += TURN_ROWS) {
        auto& turn = inputs[first / TURN_ROWS % 2];
        float squares[WARP_ROWS] = {};
#pragma unroll
        for (uint32_t i = 0; i < WARP_ROWS; ++i)
            store_input(turn[i * DOWN_WARPS + warp] + SLICE_VALUES * lane, values[i], norm, squares[i]);
        load(first + TURN_ROWS);
        __syncthreads();  // Shows this turn's inputs, and frees the last turn's for the next.
        if (strip < strips) {
#pragma unroll
            for (uint32_t at = 0; at < TURN_ROWS; at += ROW_TILE) {
                Sums sums;
#pragma unroll
                for (uint32_t i = 0; i < SEGMENT_TILES; ++i)
                    sums.add(weights[i], turn[at + lane % ROW_TILE] + i * TILE_WIDTH);
#pragma unroll
                for (uint32_t i = 0, row = first + at + lane % 4 * 2; i < 2; ++i, ++row)
                    if (row < op.rows)
                        reinterpret_cast<float2*>(work.sums + place_of(row) * work.columns +
                                                  strip * STRIP_ROWS)[lane / 4] = {sums.at(0, i), sums.at(1, i)};
            }
        }
        if (blockIdx.y + 1 != gridDim.y) continue;
#pragma unroll
        for (float& square : squares) square = warp_sum(square);
#pragma unroll
        for (uint32_t i = 0, row = first + warp; i < WARP_ROWS; ++i, row += DOWN_WARPS)
            if (lane == 0 && row < op.rows) work.squares[place_of(row)] = squares[i];
    }
}

constexpr uint32_t JOIN_COLUMNS = UP_INPUTS + STRIP_ROWS, JOIN_THREADS = 128;

/// A thread adds up one stream of one column of a row, and four neighbouring lanes then make an input of `up` or a
/// write gate.
__global__ __launch_bounds__(JOIN_THREADS) void join_segments(const __grid_constant__ Mix op, const Work work) {
    const uint32_t row = blockIdx.y, stream = threadIdx.x % STREAMS;
    const uint32_t own = (blockIdx.x * JOIN_THREADS + threadIdx.x) / STREAMS,
                   first = (row * STREAMS + stream) * SEGMENTS;
    const bool is_gate = own >= UP_INPUTS;
    const uint32_t column = is_gate ? work.columns - STRIP_ROWS + own % STREAMS : min(own, op.up.inputs - 1);
    // The last launch may load its weights meanwhile.
    release_next_launch();
    wait_for_inputs();
    float sum = 0.f, square = 0.f;
#pragma unroll
    for (uint32_t segment = 0; segment < SEGMENTS; ++segment) {
        const uint32_t at = first + min(segment, work.segments - 1);
        const float own_sum = work.sums[at * work.columns + column], own_square = work.squares[at];
        if (segment < work.segments) sum += own_sum, square += own_square;
    }
    const float norm = inverse_rms(op, square), share = share_of(sum, norm);
    float shares = __shfl_sync(~0u, share, 0, STREAMS);
#pragma unroll
    for (uint32_t other = 1; other < STREAMS; ++other) shares += __shfl_sync(~0u, share, other, STREAMS);
    if (own == 0) work.norms[row * STREAMS + stream] = norm;
    if (stream != 0) return;
    if (!is_gate) work.up_inputs[row * UP_INPUTS + own] = to_activation(own < op.up.inputs ? up_input(shares) : 0.f);
    if (own - UP_INPUTS < op.inject.outputs) op.gates[row * STREAMS + own - UP_INPUTS] = write_gate(shares);
}

template <uint32_t ROW_TILES, Format F>
__global__ __launch_bounds__(UP_WARPS* WARP, 2) void up_and_mix(const __grid_constant__ Mix op, const Work work) {
    constexpr uint32_t ROWS = ROW_TILES * ROW_TILE, ROW_SLICES = UP_INPUTS / SLICE_VALUES;
    __shared__ __align__(16) __half inputs[ROWS][UP_INPUTS + PADDING];
    __shared__ __align__(16) float norms[ROWS][STREAMS];
    const uint32_t lane = threadIdx.x % WARP, first_row = blockIdx.y * ROWS;
    const auto own_row = [&](uint32_t i) { return i / 2 * ROW_TILE + lane % 4 * 2 + i % 2; };
    UpStrip<F> strip(op);
    strip.load_weights(0);
    // The streams were final before the first of the three launches began.
    float2 streams[2 * ROW_TILES];
#pragma unroll
    for (uint32_t i = 0; i < 2 * ROW_TILES; ++i) streams[i] = strip.load_streams(first_row + own_row(i));
    wait_for_inputs();

    constexpr uint32_t ROWS_AT_ONCE = UP_WARPS * WARP / ROW_SLICES;
    static_assert(UP_WARPS * WARP % ROW_SLICES == 0 && ROWS % ROWS_AT_ONCE == 0);
#pragma unroll
    for (uint32_t at = 0; at < ROWS; at += ROWS_AT_ONCE) {
        const uint32_t row = at + threadIdx.x / ROW_SLICES, column = threadIdx.x % ROW_SLICES * SLICE_VALUES;
        copy_async(inputs[row] + column, work.up_inputs + min(first_row + row, op.rows - 1) * UP_INPUTS + column);
    }
    if (threadIdx.x < ROWS)
        copy_async(norms[threadIdx.x], work.norms + min(first_row + threadIdx.x, op.rows - 1) * STREAMS);
    commit_copies();
    const auto weights = strip.decode();
    wait_for_copies<0>();
    __syncthreads();  // Shows everyone's copies.

#pragma unroll
    for (uint32_t tile = 0; tile < ROW_TILES; ++tile) {
        Sums sums;
        weights.multiply(sums, inputs[tile * ROW_TILE + lane % ROW_TILE]);
#pragma unroll
        for (uint32_t i = 2 * tile; i < 2 * tile + 2; ++i)
            strip.finish(sums, i % 2, first_row + own_row(i), streams[i], strip.load_norms(norms[0], own_row(i)));
    }
}

uint32_t most_segments(const Mix& op) {
    uint32_t most = 0;
    for (uint32_t stream = 0; stream < STREAMS; ++stream) {
        const StreamInputs inputs(op, stream);
        most = max(most, divide_up(inputs.end_tile() - inputs.first_tile(), SEGMENT_TILES));
    }
    return most;
}

}  // namespace
}  // namespace mix

bool can_widen(const Mix& op, const Launch&) {
    return mix::most_segments(op) <= mix::SEGMENTS && op.up.inputs <= mix::UP_INPUTS;
}

void mix_wide(const Mix& op, Launch& launch) {
    using namespace mix;
    const uint32_t strips = down_strips(op), columns = strips * STRIP_ROWS, places = op.rows * STREAMS * SEGMENTS;
    const Work work{.sums = take_scratch<float>(launch, places * columns),
                    .squares = take_scratch<float>(launch, places),
                    .columns = columns,
                    .segments = most_segments(op),
                    .up_inputs = take_scratch<__half>(launch, op.rows * UP_INPUTS),
                    .norms = take_scratch<float>(launch, op.rows * STREAMS)};
    dispatch_format<MIX_FORMATS>(op.down.format, [&]<Format F>() {
        start(launch, down_by_segments<F>,
              {{work.segments * STREAMS, divide_up(strips, DOWN_WARPS)}, DOWN_WARPS * WARP}, op, work);
    });
    start(launch, join_segments, {{divide_up(JOIN_COLUMNS * STREAMS, JOIN_THREADS), op.rows}, JOIN_THREADS}, op, work);
    // Two blocks a multiprocessor share the rows.
    const uint32_t row_tiles = op.rows <= 32 ? 2 : op.rows <= 64 ? 4 : 8;
    const dim3 grid(divide_up(op.up.outputs / STRIP_ROWS, UP_WARPS), divide_up(op.rows, row_tiles * ROW_TILE));
    dispatch_format<MIX_FORMATS>(op.up.format, [&]<Format F>() {
        start(launch,
              row_tiles == 2   ? up_and_mix<2, F>
              : row_tiles == 4 ? up_and_mix<4, F>
                               : up_and_mix<8, F>,
              {grid, UP_WARPS * WARP}, op, work);
    });
}
