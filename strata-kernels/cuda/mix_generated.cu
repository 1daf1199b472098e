// The hyper-connection read for generated rows, in two launches: down with the norm folded in, then up and the mix.
// The normalised streams are never written to memory.
#include "strip.cuh"

namespace {

constexpr uint32_t THREADS = 512, WARPS = THREADS / WARP;

struct Plan {
    /// Each stream's share of the down and inject products, [row][stream][columns].
    float* shares;
    /// One over each stream's root mean square, [row][stream].
    float* norms;
    uint32_t columns;
    uint32_t rows_a_block;
    uint32_t strips_a_block;
    Split split;
    uint32_t operand_bytes;
    uint32_t partial_bytes;
    uint32_t room_bytes;
};

/// The tiles that a stream touches at most. It starts inside one unless the width is a multiple of a tile.
__host__ __device__ uint32_t stream_tiles(uint32_t width) {
    return divide_up(width, TILE_WIDTH) + (width % TILE_WIDTH != 0);
}

/// A block multiplies one strip by one stream, so it can find that stream's norm alone and apply it to the sums.
__global__ __launch_bounds__(THREADS, 2) void mix_down(const __grid_constant__ Mix op,
                                                       const __grid_constant__ Plan plan) {
    // Streams enter the product before their norm is known. This keeps values from 1e-3 to 1e6 well inside f16.
    constexpr float SHRINK = 1.f / 32;
    const uint32_t stream = blockIdx.x % STREAMS, strip = blockIdx.x / STREAMS;
    const uint32_t down_strips = divide_up(op.down.outputs, STRIP_ROWS), width = op.down.inputs / STREAMS;
    const Matrix& matrix = strip < down_strips ? op.down : op.inject;
    const uint32_t start = stream * width, first_tile = start / TILE_WIDTH;
    Span span{matrix.data + (strip < down_strips ? strip * matrix.strip_bytes : 0),
              matrix.format,
              divide_up(matrix.inputs, TILE_WIDTH),
              first_tile,
              divide_up(start + width, TILE_WIDTH),
              first_tile};

    const uint32_t first_row = blockIdx.y * plan.rows_a_block, rows = min(plan.rows_a_block, op.rows - first_row);
    const Operand operand{dynamic_shared(), rows, span.end - span.first, is_float(matrix.format)};
    float* partials = reinterpret_cast<float*>(operand.data + plan.operand_bytes);
    float* squares = partials + plan.split.partial_bytes(1, rows) / sizeof(float);
    if (operand.halves) {
        const uint32_t tile_bytes = matrix.strip_bytes / span.tiles, skipped = first_tile * tile_bytes;
        uint8_t* room = operand.data + plan.operand_bytes + plan.partial_bytes;
        span.strip = fetch_weights(span.strip + skipped, operand.tiles * tile_bytes, room, plan.room_bytes) - skipped;
    } else if (stream == 0) {
        // A quantised strip may keep scales at its end, so it is fetched whole.
        prefetch(span.strip, matrix.strip_bytes, threadIdx.x, THREADS);
    }
    if (strip == 0) prefetch(op.norm + start, width * sizeof(float), threadIdx.x, THREADS);
    wait_for_inputs();

    struct Fetched {
        Octet values, weights;
    };
    operand.fill<2>(
        [&](uint32_t row, uint32_t index) {
            const uint32_t at = first_tile * TILE_WIDTH + 8 * index;
            if (at - start >= width) return Fetched{};
            return Fetched{load_octet(op.streams + size_t(first_row + row) * matrix.inputs + at),
                           load_octet(op.norm + at)};
        },
        [&](uint32_t row, uint32_t index, Fetched& fetched) {
            float square = 0.f;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                float& value = fetched.values.values[i];
                square = fmaf(value, value, square);
                value *= SHRINK * fetched.weights.values[i];
            }
            square = warp_sum(square);
            if (index % WARP == 0) squares[row * operand.pieces() + index / WARP] = square;
            return fetched.values;
        });
    finish_fetching();
    plan.split.multiply_all(partials, span, 1, 0, operand);

    const uint32_t row = threadIdx.x / STRIP_ROWS, output = threadIdx.x % STRIP_ROWS;
    if (row >= rows) return;
    float square = 0.f;
#pragma unroll 5
    for (uint32_t piece = 0; piece < operand.pieces(); ++piece) square += squares[row * operand.pieces() + piece];
    const float norm = rsqrtf(__fdividef(square, float(width)) + op.epsilon);
    const size_t at = size_t(first_row + row) * STREAMS + stream;
    plan.shares[at * plan.columns + strip * STRIP_ROWS + output] =
        plan.split.sum(partials, output, row, rows) * (norm / SHRINK);
    if (strip == 0 && output == 0) plan.norms[at] = norm;
}

/// A strip of `up` gates all four streams of four values, so each block finishes its own part of the output.
__global__ __launch_bounds__(THREADS, 2) void mix_up(const __grid_constant__ Mix op,
                                                     const __grid_constant__ Plan plan) {
    const Matrix& up = op.up;
    const uint32_t first_row = blockIdx.y * plan.rows_a_block, rows = min(plan.rows_a_block, op.rows - first_row);
    const uint32_t first_strip = blockIdx.x * plan.strips_a_block, width = up.outputs / STREAMS;
    const uint32_t strips = min(plan.strips_a_block, up.outputs / STRIP_ROWS - first_strip);
    const Operand operand = operand_for(up.format, rows, up.inputs, dynamic_shared());
    float* partials = reinterpret_cast<float*>(operand.data + plan.operand_bytes);
    float* weighted = partials + plan.split.partial_bytes(strips, rows) / sizeof(float);
    float* norms = weighted + rows * strips * STRIP_ROWS;
    const uint8_t* weights = fetch_weights(up.data + size_t(first_strip) * up.strip_bytes, strips * up.strip_bytes,
                                           operand.data + plan.operand_bytes + plan.partial_bytes, plan.room_bytes);

    // The streams were final before the previous launch began.
    const uint32_t outputs = strips * STRIP_ROWS, stream = threadIdx.x % STREAMS;
    const uint32_t first_value = first_strip * STRIP_ROWS / STREAMS;
    for (uint32_t item = threadIdx.x; item < rows * outputs; item += THREADS) {
        const uint32_t at = stream * width + first_value + item % outputs / STREAMS;
        weighted[item] = op.streams[size_t(first_row + item / outputs) * up.outputs + at] * op.norm[at];
    }
    wait_for_inputs();

    const float* shares = plan.shares + size_t(first_row) * STREAMS * plan.columns;
    // The last warp seldom has a piece of the operand to fill.
    if (const uint32_t item = threadIdx.x - (THREADS - WARP); item < rows * STREAMS) {
        norms[item] = plan.norms[first_row * STREAMS + item];
        if (blockIdx.x == 0 && op.inject.outputs) {
            const float* inject = shares + (item - stream + 1) * plan.columns - STRIP_ROWS + stream;
            float total = 0.f;
#pragma unroll
            for (uint32_t c = 0; c < STREAMS; ++c) total += inject[c * plan.columns];
            op.gates[first_row * STREAMS + item] = 2.f * fast_sigmoid(total / STREAMS);
        }
    }
    operand.fill<1>(
        [&](uint32_t row, uint32_t index) {
            Octet total{};
            if (8 * index >= up.inputs) return total;
#pragma unroll
            for (uint32_t c = 0; c < STREAMS; ++c) {
                const Octet share = load_octet(shares + (row * STREAMS + c) * plan.columns + 8 * index);
#pragma unroll
                for (int i = 0; i < 8; ++i) total.values[i] += share.values[i];
            }
            return total;
        },
        [](uint32_t, uint32_t, Octet& total) {
#pragma unroll
            for (float& value : total.values) value = fast_silu(value / STREAMS);
            return total;
        });
    finish_fetching();
    plan.split.multiply_all(partials, {weights, up.format, operand.tiles, 0, operand.tiles}, strips, up.strip_bytes,
                            operand);

    for (uint32_t item = threadIdx.x; item / WARP * WARP < rows * outputs; item += THREADS) {
        const uint32_t row = item / outputs, output = item - row * outputs;
        float gated = 0.f;
        if (row < rows)
            gated = fast_sigmoid(plan.split.sum(partials, output, row, rows)) * weighted[item] *
                    norms[row * STREAMS + stream];
        gated = warp_sum<STREAMS>(gated);
        if (row < rows && stream == 0)
            op.output[size_t(first_row + row) * width + first_value + output / STREAMS] =
                to_activation(gated / STREAMS);
    }
}

/// Settles how many rows a block takes and where things lie in its shared memory, and starts the kernel.
template <typename OperandBytes, typename PartialBytes>
void start_step(Launch& launch, void (*kernel)(Mix, Plan), const Mix& op, Plan plan, uint32_t blocks,
                uint32_t weight_bytes, OperandBytes operand_bytes, PartialBytes partial_bytes) {
    const auto padded_partial_bytes = [&](uint32_t rows) { return divide_up(uint32_t(partial_bytes(rows)), 16) * 16; };
    const uint32_t rows = plan.rows_a_block =
        rows_that_fit(op.rows, [&](uint32_t rows) { return operand_bytes(rows) + padded_partial_bytes(rows); });
    plan.operand_bytes = operand_bytes(rows);
    plan.partial_bytes = padded_partial_bytes(rows);
    const uint32_t other_bytes = plan.operand_bytes + plan.partial_bytes;
    plan.room_bytes = op.rows <= rows ? weight_room(launch, weight_bytes, other_bytes) : 0;
    start(launch, kernel, {dim3(blocks, divide_up(op.rows, rows)), THREADS, other_bytes + plan.room_bytes}, op, plan);
}

}  // namespace

void mix_generated(const Mix& op, Launch& launch) {
    if (op.rows == 0) return;
    const uint32_t down_strips = divide_up(op.down.outputs, STRIP_ROWS) + (op.inject.outputs != 0);
    Plan plan{};
    plan.columns = down_strips * STRIP_ROWS;
    plan.shares = take_scratch<float>(launch, size_t(op.rows) * STREAMS * plan.columns);
    plan.norms = take_scratch<float>(launch, size_t(op.rows) * STREAMS);

    const uint32_t tiles = stream_tiles(op.down.inputs / STREAMS);
    const Format inject = op.inject.outputs ? op.inject.format : op.down.format;
    const auto stream_operand = [&](uint32_t rows, Format format) {
        return Operand{nullptr, rows, tiles, is_float(format)};
    };
    plan.split = Split::into(WARPS, tiles);
    start_step(
        launch, mix_down, op, plan, down_strips * STREAMS,
        is_float(op.down.format) ? op.down.strip_bytes / divide_up(op.down.inputs, TILE_WIDTH) * tiles : 0,
        [&](uint32_t rows) {
            return max(stream_operand(rows, op.down.format).bytes(), stream_operand(rows, inject).bytes());
        },
        [&](uint32_t rows) {
            return plan.split.partial_bytes(1, rows) + rows * stream_operand(rows, inject).pieces() * sizeof(float);
        });

    const uint32_t up_strips = op.up.outputs / STRIP_ROWS;
    const uint32_t strips = plan.strips_a_block = min(divide_up(up_strips, launch.multiprocessors), WARPS);
    plan.split = Split::into(3, divide_up(op.up.inputs, TILE_WIDTH));
    start_step(
        launch, mix_up, op, plan, divide_up(up_strips, strips), strips * op.up.strip_bytes,
        [&](uint32_t rows) { return operand_for(op.up.format, rows, op.up.inputs).bytes(); },
        [&](uint32_t rows) {
            return plan.split.partial_bytes(strips, rows) + rows * (strips * STRIP_ROWS + STREAMS) * sizeof(float);
        });
}
