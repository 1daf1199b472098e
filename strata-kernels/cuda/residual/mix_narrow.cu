// The hyper-connection mix for a few generated rows, in two launches: down with the norm folded in, then up and the
// mix. The normalised streams are never written to memory.
//
// A layer runs four of these kernels, and each is almost all latency: about a thousand cycles after its wait. So the
// weights' format and the row count are constants. A jump to code that has not run yet costs 300 cycles.
#include "matmul/preload.cuh"
#include "residual/mix.cuh"

namespace mix {
namespace {

/// At the real width each warp has one segment.
constexpr uint32_t DOWN_WARPS = SEGMENTS;

struct DownProducts {
    /// Each stream's share of the down and inject products, [row][stream][columns].
    float* shares;
    /// One over each stream's root mean square, [row][stream].
    float* norms;
    uint32_t columns;
};

/// A block multiplies one strip by one stream, so it can find that stream's norm alone and apply it to the sums.
template <uint32_t ROWS, Format F>
__global__ __launch_bounds__(DOWN_WARPS* WARP, 2) void mix_down(const __grid_constant__ Mix op, const DownProducts down,
                                                                const Preloaded room) {
    __shared__ __align__(16) float partials[DOWN_WARPS][ROWS][STRIP_ROWS];
    __shared__ __align__(16) float squares[ROWS][DOWN_WARPS + 2];
    const uint32_t warp = warp_index(), lane = threadIdx.x % WARP;
    __half* inputs = reinterpret_cast<__half*>(dynamic_shared()) + warp * ROWS * (SEGMENT + PADDING);

    const uint32_t stream = blockIdx.x % STREAMS, strip = blockIdx.x / STREAMS;
    const StreamInputs own(op, stream);
    const uint32_t first_row = blockIdx.y * ROW_TILE;

    // Multiply this warp's segments.
    Sums sums;
    float square[ROWS] = {};
    with_down_strip<F>(op, strip, [&]<Format OWN>(const uint8_t* weights) {
        const Preloaded preloaded{room.offset, SEGMENT_TILES * Tile<OWN>::bytes, room.count};
        const uint32_t end_tile = own.end_tile();
        uint32_t tile = own.first_tile() + warp * SEGMENT_TILES;
        if (lane == 0) preloaded.start_copy(warp, weights + tile * Tile<OWN>::bytes);
        __syncwarp();  // The other lanes wait on the barrier that lane 0 has just set up.
        Slice norm = own.load(op.norm, tile);
        wait_for_inputs();

#pragma unroll 1
        for (uint32_t segment = warp; tile < end_tile; segment += DOWN_WARPS) {
            Slice values[ROWS];
#pragma unroll
            for (uint32_t row = 0; row < ROWS; ++row)
                values[row] = own.load(op.streams + size_t(min(first_row + row, op.rows - 1)) * op.down.inputs, tile);
            // With few rows there are registers for weights too, which can come while the rows do.
            constexpr uint32_t EARLY = ROWS <= 2 ? 3 : ROWS == 4 ? 1 : 0;
            const uint8_t* tiles = preloaded.get(segment, weights + tile * Tile<OWN>::bytes);
            const uint32_t last = end_tile - 1 - tile;
            typename Tile<OWN>::Raw raw[SEGMENT_TILES];
#pragma unroll
            for (int i = 0; i < int(EARLY); ++i) raw[i] = load_tile<OWN>(tiles, min(uint32_t(i), last));
#pragma unroll
            for (uint32_t row = 0; row < ROWS; ++row)
                store_input(inputs + row * (SEGMENT + PADDING) + 8 * lane, values[row], norm, square[row]);
            __syncwarp();  // Each lane reads the others' inputs.
#pragma unroll
            for (uint32_t i = EARLY; i < SEGMENT_TILES; ++i) raw[i] = load_tile<OWN>(tiles, min(i, last));
#pragma unroll
            for (uint32_t i = 0; i < SEGMENT_TILES; ++i)
                sums.add(Halves::decode<OWN>(raw[i]), inputs + lane % ROWS * (SEGMENT + PADDING) + i * TILE_WIDTH);
            __syncwarp();  // The next segment overwrites the inputs.
            tile += DOWN_WARPS * SEGMENT_TILES;
            norm = own.load(op.norm, tile);
        }
    });
#pragma unroll
    for (uint32_t row = 0; row < ROWS; ++row) {
        const float total = warp_sum(square[row]);
        if (lane == 0) squares[row][warp] = total;
    }
#pragma unroll
    for (uint32_t i = 0; i < 2; ++i)
        if (const uint32_t row = lane % 4 * 2 + i; row < ROWS)
            reinterpret_cast<float2*>(partials[warp][row])[lane / 4] = {sums.at(0, i), sums.at(1, i)};
    __syncthreads();  // Every warp's sums are written.

    // Add the warps' sums, and apply the norm.
    const uint32_t row = threadIdx.x / STRIP_ROWS, output = threadIdx.x % STRIP_ROWS;
    if (row >= ROWS || first_row + row >= op.rows) return;
    float total = 0.f, total_square = 0.f;
#pragma unroll
    for (uint32_t other = 0; other < DOWN_WARPS; ++other)
        total += partials[other][row][output], total_square += squares[row][other];
    const float norm_factor = inverse_rms(op, total_square);
    const uint32_t at = (first_row + row) * STREAMS + stream;
    down.shares[size_t(at) * down.columns + strip * STRIP_ROWS + output] = share_of(total, norm_factor);
    if (strip == 0 && output == 0) down.norms[at] = norm_factor;
}

/// Each block makes `up`'s inputs for itself, which is quicker than a launch between the two.
template <uint32_t ROWS, Format F>
__global__ __launch_bounds__(UP_WARPS* WARP, 2) void mix_up(const __grid_constant__ Mix op, const DownProducts down) {
    __shared__ __align__(16) __half inputs[ROWS][UP_INPUTS + PADDING];
    const uint32_t lane = threadIdx.x % WARP, t = lane % 4, first_row = blockIdx.y * ROW_TILE;
    const auto place_of = [&](uint32_t row) { return size_t(min(first_row + row, op.rows - 1)) * STREAMS; };
    constexpr uint32_t OWN_ROWS = ROWS == 1 ? 1 : 2;
    UpStrip<F> strip(op);
    // The streams were final before the previous launch began.
    float2 streams[OWN_ROWS], norms[OWN_ROWS];
#pragma unroll
    for (uint32_t i = 0; i < OWN_ROWS; ++i) streams[i] = strip.load_streams(first_row + 2 * t + i);
    strip.load_weights(0);
    wait_for_inputs();

#pragma unroll
    for (uint32_t i = 0; i < OWN_ROWS; ++i) norms[i] = strip.load_norms(down.norms, first_row + 2 * t + i);
    // One more block than the strips need makes the write gates.
    if (blockIdx.x * UP_WARPS >= op.up.outputs / STRIP_ROWS) {
        if (const uint32_t row = threadIdx.x / STREAMS; row < ROWS && first_row + row < op.rows) {
            const float* shares = down.shares + (place_of(row) + 1) * down.columns - STRIP_ROWS + threadIdx.x % STREAMS;
            float total = 0.f;
#pragma unroll
            for (uint32_t c = 0; c < STREAMS; ++c) total += shares[c * down.columns];
            op.gates[place_of(row) + threadIdx.x % STREAMS] = write_gate(total);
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
        const bool inside = first + column < op.up.inputs && own_row < ROWS;
        float4 shares[TURNS][STREAMS] = {};
#pragma unroll
        for (uint32_t i = 0; i < TURNS * STREAMS; ++i) {
            const float* from = down.shares + (place_of(own_row + i / STREAMS * 2) + i % STREAMS) * down.columns;
            if (inside) shares[i / STREAMS][i % STREAMS] = *reinterpret_cast<const float4*>(from + first + column);
        }
        const auto weights = strip.decode();
#pragma unroll
        for (uint32_t turn = 0; turn < TURNS; ++turn) {
            const float4* of = shares[turn];
            const auto low = [&](float float4::* part) {
                return up_input(of[0].*part + of[1].*part + of[2].*part + of[3].*part);
            };
            const uint2 four{pack_halves(low(&float4::x), low(&float4::y)),
                             pack_halves(low(&float4::z), low(&float4::w))};
            if (own_row < ROWS) *reinterpret_cast<uint2*>(inputs[own_row + 2 * turn] + column) = four;
        }
        __syncthreads();  // All inputs are written.
        weights.multiply(sums, inputs[lane % ROWS]);
        if ((first += UP_INPUTS) >= op.up.inputs) break;
        strip.load_weights(first);
        __syncthreads();  // The next turn overwrites the inputs.
    }

#pragma unroll
    for (uint32_t i = 0; i < OWN_ROWS; ++i) strip.finish(sums, i, first_row + 2 * t + i, streams[i], norms[i]);
}

template <uint32_t ROWS>
void start_both(const Mix& op, Launch& launch) {
    const uint32_t injects = op.inject.outputs != 0, strips = down_strips(op);
    const uint32_t columns = strips * STRIP_ROWS, tiles = divide_up(op.rows, ROW_TILE);
    const DownProducts down{take_scratch<float>(launch, size_t(op.rows) * STREAMS * columns),
                            take_scratch<float>(launch, size_t(op.rows) * STREAMS), columns};

    constexpr uint32_t INPUT_BYTES = DOWN_WARPS * ROWS * (SEGMENT + PADDING) * sizeof(__half);
    constexpr uint32_t STATIC_BYTES = 6 * 1024;
    static_assert(INPUT_BYTES + STATIC_BYTES <= TURING_SHARED_BYTES);
    const uint32_t whole_segments = op.down.inputs / STREAMS / SEGMENT;
    const Preloaded preloaded =
        Preloaded::within(launch, INPUT_BYTES, tiles == 1 ? ~0u : 0, SEGMENT_TILES * Tile<FORMAT_F16>::bytes,
                          min(whole_segments, DOWN_WARPS));
    dispatch_format<MIX_FORMATS>(op.down.format, [&]<Format F>() {
        start(launch, mix_down<ROWS, F>,
              {dim3(strips * STREAMS, tiles), DOWN_WARPS * WARP, preloaded.end(), STATIC_BYTES}, op, down, preloaded);
    });
    const uint32_t up_blocks = divide_up(op.up.outputs / STRIP_ROWS, UP_WARPS) + injects;
    dispatch_format<MIX_FORMATS>(op.up.format, [&]<Format F>() {
        start(launch, mix_up<ROWS, F>, {dim3(up_blocks, tiles), UP_WARPS * WARP}, op, down);
    });
}

}  // namespace
}  // namespace mix

void mix_narrow(const Mix& op, Launch& launch) {
    using mix::start_both;
    (op.rows == 1   ? start_both<1>
     : op.rows == 2 ? start_both<2>
     : op.rows <= 4 ? start_both<4>
                    : start_both<8>)(op, launch);
}
