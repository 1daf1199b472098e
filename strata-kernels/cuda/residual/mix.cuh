// The arithmetic of the hyper-connection mix for generated rows. The kernels for narrow and for wide windows cut the
// work differently, and take each row through these same steps.
//
// `down` is summed for each segment of each stream. A stream's segments add in order, and only then meet its norm.
// Weights are F16, or Q8_0 that is decoded to f16 in registers. Their inputs are f16 either way.
#pragma once

#include "common/slice.cuh"
#include "formats/sets.cuh"
#include "formats/tile.cuh"
#include "matmul/dispatch.cuh"

namespace mix {

template <Format F>
DEVICE typename Tile<F>::Raw load_tile(const uint8_t* tiles, uint32_t tile) {
    return Tile<F>::load(tiles + tile * Tile<F>::bytes, nullptr, threadIdx.x % WARP);
}

/// A lane's share of a tile, as the MMAs take it.
struct Halves {
    uint32_t fragments[4][4];

    template <Format F>
    static DEVICE Halves decode(const typename Tile<F>::Raw& raw) {
        Halves halves;
        decode_halves<F>(raw, 0, threadIdx.x % WARP, halves.fragments);
        return halves;
    }
};

/// Two chains of MMAs, which halves the wait for their results.
struct Sums {
    float chains[2][4] = {};

    /// `inputs` is the tile's start in the row that this lane names to `load_matrices`.
    DEVICE void add(const Halves& weights, const __half* inputs) {
        const uint32_t lane = threadIdx.x % WARP;
        uint32_t values[4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            load_matrices(values, inputs + 32 * half + lane / 8 * 8);
            mma_f16(chains[0], weights.fragments[2 * half], values[0], values[1]);
            mma_f16(chains[1], weights.fragments[2 * half + 1], values[2], values[3]);
        }
    }

    /// For output `2g + output` and row `2t + row`.
    DEVICE float at(int output, int row) const { return chains[0][2 * output + row] + chains[1][2 * output + row]; }
};

/// The segments in a stream of the real width. Further ones continue these sums in turn.
constexpr uint32_t SEGMENTS = 10, SEGMENT_TILES = 4, SEGMENT = SEGMENT_TILES * TILE_WIDTH;
/// Spreads rows of halves over the banks of shared memory.
constexpr uint32_t PADDING = 8;

/// The real bottleneck is five tiles, which a warp holds in registers.
constexpr uint32_t UP_WARPS = 5, UP_TILES = 5, UP_INPUTS = UP_TILES * TILE_WIDTH;
/// Streams enter the product before their norm is known. This keeps values from 1e-3 to 1e6 well inside f16.
constexpr float SHRINK = 1.f / 32;

/// The strips of `down`, and then that of `inject` if there is one.
__host__ __device__ inline uint32_t down_strips(const Mix& op) {
    return divide_up(op.down.outputs, STRIP_ROWS) + (op.inject.outputs != 0);
}

/// Calls `body.operator()<FORMAT>(bytes)` for one of those strips, where `down` has the format `F`.
template <Format F, typename Body>
DEVICE void with_down_strip(const Mix& op, uint32_t strip, Body body) {
    const bool is_down = strip * STRIP_ROWS < op.down.outputs;
    const uint8_t* bytes = is_down ? op.down.data + strip * op.down.strip_bytes : op.inject.data;
    if (F == FORMAT_F16 || is_down)
        body.template operator()<F>(bytes);
    else
        body.template operator()<FORMAT_F16>(bytes);
}

/// A stream's place among `down`'s inputs. It starts inside a tile unless the width is a multiple of one.
struct StreamInputs {
    uint32_t width, start;

    __host__ __device__ StreamInputs(const Mix& op, uint32_t stream)
        : width(op.down.inputs / STREAMS), start(stream * width) {}

    __host__ __device__ uint32_t first_tile() const { return start / TILE_WIDTH; }

    __host__ __device__ uint32_t end_tile() const { return divide_up(start + width, TILE_WIDTH); }

    /// The lane's slice of the segment at `tile` in a row. What lies outside the stream counts as zero.
    DEVICE Slice load(const float* row, uint32_t tile) const {
        const uint32_t at = tile * TILE_WIDTH + SLICE_VALUES * (threadIdx.x % WARP);
        return at - start < width ? load_slice(row + at) : Slice{};
    }
};

/// Adds a slice's squares to `square`, and stores it as `down`'s input.
DEVICE void store_input(__half* to, Slice values, const Slice& norm, float& square) {
#pragma unroll
    for (int i = 0; i < SLICE_VALUES; ++i) {
        float& value = values.values[i];
        square = fmaf(value, value, square);
        value *= SHRINK * norm.values[i];
    }
    store_slice(to, values);
}

DEVICE float inverse_rms(const Mix& op, float squares) {
    return rsqrtf(fmaf(squares, approximate_inverse(float(op.down.inputs / STREAMS)), op.epsilon));
}

/// A stream's share of a product with `down` or `inject`.
DEVICE float share_of(float sum, float inverse_rms) { return sum * (inverse_rms * (1 / SHRINK)); }

/// From the sum of the streams' shares, an input of `up` or a write gate.
DEVICE float up_input(float shares) { return fast_silu(shares * (1.f / STREAMS)); }

DEVICE float write_gate(float shares) { return 2.f * fast_sigmoid(shares * (1.f / STREAMS)); }

/// A strip of `up` gates all four streams of four values, so each warp finishes its own part of the output. A lane's
/// two outputs gate two streams of one value.
template <Format F>
struct UpStrip {
    const Mix& op;
    bool exists;
    const uint8_t* weights;
    uint32_t width, stream, value;
    float norm[2];
    typename Tile<F>::Raw raw[UP_TILES];

    DEVICE explicit UpStrip(const Mix& op) : op(op), width(op.up.outputs / STREAMS) {
        const uint32_t g = threadIdx.x % WARP / 4, strips = op.up.outputs / STRIP_ROWS;
        const uint32_t own = blockIdx.x * UP_WARPS + threadIdx.x / WARP, strip = min(own, strips - 1);
        exists = own < strips;
        weights = op.up.data + size_t(strip) * op.up.strip_bytes;
        stream = 2 * g % STREAMS, value = (strip * STRIP_ROWS + 2 * g) / STREAMS;
        norm[0] = op.norm[stream * width + value], norm[1] = op.norm[(stream + 1) * width + value];
    }

    /// The lane's two values of a row.
    DEVICE float2 load_streams(uint32_t row) const {
        const float* first = op.streams + (size_t(min(row, op.rows - 1)) * STREAMS + stream) * width + value;
        return {first[0], first[width]};
    }

    /// Their two among `norms`, which are [row][stream].
    DEVICE float2 load_norms(const float* norms, uint32_t row) const {
        return *reinterpret_cast<const float2*>(norms + min(row, op.rows - 1) * STREAMS + stream);
    }

    /// Loads the tiles from input `first` on. Those past the end repeat the last, and must meet zeros.
    DEVICE void load_weights(uint32_t first) {
#pragma unroll
        for (uint32_t i = 0; i < UP_TILES; ++i)
            raw[i] = load_tile<F>(weights, min(first / TILE_WIDTH + i, (op.up.inputs - 1) / TILE_WIDTH));
    }

    struct Decoded {
        Halves tiles[UP_TILES];

        DEVICE void multiply(Sums& sums, const __half* inputs) const {
#pragma unroll
            for (uint32_t i = 0; i < UP_TILES; ++i) sums.add(tiles[i], inputs + i * TILE_WIDTH);
        }
    };

    /// Call it once the inputs are on their way, since it waits for the weights.
    DEVICE Decoded decode() const {
        Decoded decoded;
#pragma unroll
        for (uint32_t i = 0; i < UP_TILES; ++i) decoded.tiles[i] = Halves::decode<F>(raw[i]);
        return decoded;
    }

    /// Gates and averages the streams of `row`, which is the lane's `i`th. The whole warp calls it.
    DEVICE void finish(const Sums& sums, uint32_t i, uint32_t row, float2 streams, float2 norms) const {
        float mixed = fast_sigmoid(sums.at(0, i)) * (streams.x * norm[0] * norms.x) +
                      fast_sigmoid(sums.at(1, i)) * (streams.y * norm[1] * norms.y);
        mixed += __shfl_xor_sync(~0u, mixed, 4);
        if (stream == 0 && exists && row < op.rows)
            op.output[size_t(row) * width + value] = to_activation(mixed * (1.f / STREAMS));
    }
};

}  // namespace mix
