// The hyper-connection mix for generated rows, in two launches: down with the norm folded in, then up and the mix.
// The normalised streams are never written to memory.
//
// A layer runs four of these kernels, and each is almost all latency: about a thousand cycles after its wait. So they
// take f16 weights only, and the row count is a constant. A jump to code that has not run yet costs 300 cycles.
#include "common/slice.cuh"
#include "formats/tile.cuh"
#include "matmul/dispatch.cuh"
#include "matmul/preload.cuh"

namespace {

using Halves = Tile<FORMAT_F16>;

struct DownProducts {
    /// Each stream's share of the down and inject products, [row][stream][columns].
    float* shares;
    /// One over each stream's root mean square, [row][stream].
    float* norms;
    uint32_t columns;
};

/// Two chains of MMAs, which halves the wait for their results.
struct Sums {
    float chains[2][4] = {};

    /// `inputs` is the tile's start in the row that this lane names to `load_matrices`.
    DEVICE void add(const Halves::Raw& raw, const __half* inputs) {
        const uint32_t lane = threadIdx.x % WARP;
        uint32_t weights[4][4], values[4];
        decode_halves<FORMAT_F16>(raw, 0, lane, weights);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            load_matrices(values, inputs + 32 * half + lane / 8 * 8);
            mma_f16(chains[0], weights[2 * half], values[0], values[1]);
            mma_f16(chains[1], weights[2 * half + 1], values[2], values[3]);
        }
    }

    /// For output `2g + output` and row `2t + row`.
    DEVICE float at(int output, int row) const { return chains[0][2 * output + row] + chains[1][2 * output + row]; }
};

DEVICE Halves::Raw load_tile(const uint8_t* tiles, uint32_t tile) {
    return Halves::load(tiles + tile * Halves::bytes, nullptr, threadIdx.x % WARP);
}

/// At the real width each warp has one segment.
constexpr uint32_t DOWN_WARPS = 10, SEGMENT_TILES = 4, SEGMENT = SEGMENT_TILES * TILE_WIDTH;
/// Spreads rows of halves over the banks of shared memory.
constexpr uint32_t PADDING = 8;

/// A block multiplies one strip by one stream, so it can find that stream's norm alone and apply it to the sums.
template <uint32_t ROWS>
__global__ __launch_bounds__(DOWN_WARPS* WARP, 2) void mix_down(const __grid_constant__ Mix op, const DownProducts down,
                                                                const Preloaded preloaded) {
    // Streams enter the product before their norm is known. This keeps values from 1e-3 to 1e6 well inside f16.
    constexpr float SHRINK = 1.f / 32;
    __shared__ __align__(16) float partials[DOWN_WARPS][ROWS][STRIP_ROWS];
    __shared__ __align__(16) float squares[ROWS][DOWN_WARPS + 2];
    const uint32_t warp = warp_index(), lane = threadIdx.x % WARP;
    __half* inputs = reinterpret_cast<__half*>(dynamic_shared()) + warp * ROWS * (SEGMENT + PADDING);

    // A stream starts inside a tile unless the width is a multiple of one. The rest of that tile counts as zero.
    const uint32_t stream = blockIdx.x % STREAMS, strip = blockIdx.x / STREAMS, width = op.down.inputs / STREAMS;
    const uint32_t start = stream * width, end_tile = divide_up(start + width, TILE_WIDTH);
    const uint8_t* weights =
        strip * STRIP_ROWS < op.down.outputs ? op.down.data + strip * op.down.strip_bytes : op.inject.data;
    uint32_t tile = start / TILE_WIDTH + warp * SEGMENT_TILES;
    if (lane == 0) preloaded.start_copy(warp, weights + tile * Halves::bytes);
    __syncwarp();
    const auto load = [&](const float* row) {
        const uint32_t at = tile * TILE_WIDTH + 8 * lane;
        return at - start < width ? load_slice(row + at) : Slice{};
    };
    Slice norm = load(op.norm);
    const uint32_t first_row = blockIdx.y * ROW_TILE;
    wait_for_inputs();

    Sums sums;
    float square[ROWS] = {};
#pragma unroll 1
    for (uint32_t segment = warp; tile < end_tile; segment += DOWN_WARPS) {
        Slice values[ROWS];
#pragma unroll
        for (uint32_t row = 0; row < ROWS; ++row)
            values[row] = load(op.streams + size_t(min(first_row + row, op.rows - 1)) * op.down.inputs);
        // With few rows there are registers for weights too, which can come while the rows do.
        constexpr uint32_t EARLY = ROWS <= 2 ? 3 : ROWS == 4 ? 1 : 0;
        const uint8_t* tiles = preloaded.get(segment, weights + tile * Halves::bytes);
        const uint32_t last = end_tile - 1 - tile;
        Halves::Raw raw[SEGMENT_TILES];
#pragma unroll
        for (int i = 0; i < int(EARLY); ++i) raw[i] = load_tile(tiles, min(uint32_t(i), last));
#pragma unroll
        for (uint32_t row = 0; row < ROWS; ++row) {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                float& value = values[row].values[i];
                square[row] = fmaf(value, value, square[row]);
                value *= SHRINK * norm.values[i];
            }
            store_slice(inputs + row * (SEGMENT + PADDING) + 8 * lane, values[row]);
        }
        __syncwarp();
#pragma unroll
        for (uint32_t i = EARLY; i < SEGMENT_TILES; ++i) raw[i] = load_tile(tiles, min(i, last));
#pragma unroll
        for (uint32_t i = 0; i < SEGMENT_TILES; ++i)
            sums.add(raw[i], inputs + lane % ROWS * (SEGMENT + PADDING) + i * TILE_WIDTH);
        __syncwarp();
        tile += DOWN_WARPS * SEGMENT_TILES;
        norm = load(op.norm);
    }
#pragma unroll
    for (uint32_t row = 0; row < ROWS; ++row) {
        const float total = warp_sum(square[row]);
        if (lane == 0) squares[row][warp] = total;
    }
#pragma unroll
    for (uint32_t i = 0; i < 2; ++i)
        if (const uint32_t row = lane % 4 * 2 + i; row < ROWS)
            reinterpret_cast<float2*>(partials[warp][row])[lane / 4] = {sums.at(0, i), sums.at(1, i)};
    __syncthreads();

    const uint32_t row = threadIdx.x / STRIP_ROWS, output = threadIdx.x % STRIP_ROWS;
    if (row >= ROWS || first_row + row >= op.rows) return;
    float total = 0.f, total_square = 0.f;
#pragma unroll
    for (uint32_t other = 0; other < DOWN_WARPS; ++other)
        total += partials[other][row][output], total_square += squares[row][other];
    const float inverse_rms = rsqrtf(fmaf(total_square, approximate_inverse(float(width)), op.epsilon));
    const uint32_t at = (first_row + row) * STREAMS + stream;
    down.shares[size_t(at) * down.columns + strip * STRIP_ROWS + output] = total * (inverse_rms * (1 / SHRINK));
    if (strip == 0 && output == 0) down.norms[at] = inverse_rms;
}

/// The real bottleneck is five tiles, which a warp holds in registers.
constexpr uint32_t UP_WARPS = 5, UP_TILES = 5, UP_INPUTS = UP_TILES * TILE_WIDTH;

/// A strip of `up` gates all four streams of four values, so each warp finishes its own part of the output.
template <uint32_t ROWS>
__global__ __launch_bounds__(UP_WARPS* WARP, 2) void mix_up(const __grid_constant__ Mix op, const DownProducts down) {
    __shared__ __align__(16) __half inputs[ROWS][UP_INPUTS + PADDING];
    const Matrix& up = op.up;
    const uint32_t lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4, first_row = blockIdx.y * ROW_TILE;
    const uint32_t strips = up.outputs / STRIP_ROWS, strip = blockIdx.x * UP_WARPS + threadIdx.x / WARP;
    const uint8_t* weights = up.data + size_t(min(strip, strips - 1)) * up.strip_bytes;
    Halves::Raw raw[UP_TILES];
    const auto load_weights = [&](uint32_t first) {
#pragma unroll
        for (uint32_t i = 0; i < UP_TILES; ++i)
            raw[i] = load_tile(weights, min(first / TILE_WIDTH + i, (up.inputs - 1) / TILE_WIDTH));
    };

    // A lane's two outputs gate two streams of one value. The streams were final before the previous launch began.
    const uint32_t width = up.outputs / STREAMS, stream = 2 * g % STREAMS;
    const uint32_t value = (min(strip, strips - 1) * STRIP_ROWS + 2 * g) / STREAMS;
    const auto place_of = [&](uint32_t row) { return size_t(min(first_row + row, op.rows - 1)) * STREAMS; };
    constexpr uint32_t OWN_ROWS = ROWS == 1 ? 1 : 2;
    float streams[OWN_ROWS][2];
    const float norm[2] = {op.norm[stream * width + value], op.norm[(stream + 1) * width + value]};
#pragma unroll
    for (uint32_t i = 0; i < 2 * OWN_ROWS; ++i)
        streams[i / 2][i % 2] = op.streams[(place_of(2 * t + i / 2) + stream + i % 2) * width + value];
    load_weights(0);
    wait_for_inputs();

    float2 norms[OWN_ROWS];
#pragma unroll
    for (uint32_t i = 0; i < OWN_ROWS; ++i)
        norms[i] = *reinterpret_cast<const float2*>(down.norms + place_of(2 * t + i) + stream);
    // One more block than the strips need makes the write gates.
    if (blockIdx.x * UP_WARPS >= strips) {
        if (const uint32_t row = threadIdx.x / STREAMS; row < ROWS && first_row + row < op.rows) {
            const float* shares = down.shares + (place_of(row) + 1) * down.columns - STRIP_ROWS + threadIdx.x % STREAMS;
            float total = 0.f;
#pragma unroll
            for (uint32_t c = 0; c < STREAMS; ++c) total += shares[c * down.columns];
            op.gates[place_of(row) + threadIdx.x % STREAMS] = 2.f * fast_sigmoid(total * (1.f / STREAMS));
        }
        return;
    }

    // A thread makes four inputs of every other row.
    const uint32_t column = threadIdx.x % (UP_INPUTS / 4) * 4, own_row = threadIdx.x / (UP_INPUTS / 4);
    static_assert(UP_WARPS * WARP == 2 * UP_INPUTS / 4);
    Sums sums;
#pragma unroll 1
    for (uint32_t first = 0;;) {
        constexpr uint32_t TURNS = divide_up(ROWS, 2);
        const bool inside = first + column < up.inputs && own_row < ROWS;
        float4 shares[TURNS][STREAMS] = {};
#pragma unroll
        for (uint32_t i = 0; i < TURNS * STREAMS; ++i) {
            const float* from = down.shares + (place_of(own_row + i / STREAMS * 2) + i % STREAMS) * down.columns;
            if (inside) shares[i / STREAMS][i % STREAMS] = *reinterpret_cast<const float4*>(from + first + column);
        }
#pragma unroll
        for (uint32_t turn = 0; turn < TURNS; ++turn) {
            const float4* of = shares[turn];
            const auto low = [&](float float4::* part) {
                return fast_silu((of[0].*part + of[1].*part + of[2].*part + of[3].*part) * (1.f / STREAMS));
            };
            const uint2 four{pack_halves(low(&float4::x), low(&float4::y)),
                             pack_halves(low(&float4::z), low(&float4::w))};
            if (own_row < ROWS) *reinterpret_cast<uint2*>(inputs[own_row + 2 * turn] + column) = four;
        }
        __syncthreads();
#pragma unroll
        for (uint32_t i = 0; i < UP_TILES; ++i) sums.add(raw[i], inputs[lane % ROWS] + i * TILE_WIDTH);
        if ((first += UP_INPUTS) >= up.inputs) break;
        load_weights(first);
        __syncthreads();
    }

#pragma unroll
    for (uint32_t i = 0; i < OWN_ROWS; ++i) {
        float mixed = fast_sigmoid(sums.at(0, i)) * (streams[i][0] * norm[0] * norms[i].x) +
                      fast_sigmoid(sums.at(1, i)) * (streams[i][1] * norm[1] * norms[i].y);
        mixed += __shfl_xor_sync(~0u, mixed, 4);
        if (const uint32_t row = 2 * t + i; stream == 0 && strip < strips && row < ROWS && first_row + row < op.rows)
            op.output[size_t(first_row + row) * width + value] = to_activation(mixed * (1.f / STREAMS));
    }
}

template <uint32_t ROWS>
void start_both(const Mix& op, Launch& launch) {
    const uint32_t injects = op.inject.outputs != 0, down_strips = divide_up(op.down.outputs, STRIP_ROWS) + injects;
    const uint32_t columns = down_strips * STRIP_ROWS, tiles = divide_up(op.rows, ROW_TILE);
    const DownProducts down{take_scratch<float>(launch, size_t(op.rows) * STREAMS * columns),
                            take_scratch<float>(launch, size_t(op.rows) * STREAMS), columns};

    constexpr uint32_t INPUT_BYTES = DOWN_WARPS * ROWS * (SEGMENT + PADDING) * sizeof(__half);
    static_assert(INPUT_BYTES + 6 * 1024 <= TURING_SHARED_BYTES);
    const uint32_t whole_segments = op.down.inputs / STREAMS / SEGMENT;
    const Preloaded preloaded = Preloaded::within(launch, INPUT_BYTES, tiles == 1 ? ~0u : 0,
                                                  SEGMENT_TILES * Halves::bytes, min(whole_segments, DOWN_WARPS));
    start(launch, mix_down<ROWS>, {dim3(down_strips * STREAMS, tiles), DOWN_WARPS * WARP, preloaded.end()}, op, down,
          preloaded);
    const uint32_t up_blocks = divide_up(op.up.outputs / STRIP_ROWS, UP_WARPS) + injects;
    start(launch, mix_up<ROWS>, {dim3(up_blocks, tiles), UP_WARPS * WARP}, op, down);
}

}  // namespace

void mix_generated(const Mix& op, Launch& launch) {
    const auto is_taken = [](const Matrix& matrix) { return matrix.format == FORMAT_F16 || matrix.outputs == 0; };
    if (!launch.dry_run && !(is_taken(op.down) && is_taken(op.inject) && is_taken(op.up)))
        launch.error = cudaErrorInvalidValue;
    (op.rows == 1   ? start_both<1>
     : op.rows == 2 ? start_both<2>
     : op.rows <= 4 ? start_both<4>
                    : start_both<8>)(op, launch);
}
