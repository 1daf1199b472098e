// Up to eight rows of a product's input, in the form that the weights' format multiplies: 8-bit blocks for quantised
// weights and f16 for floats. It may lie in shared or global memory.
#pragma once

#include "products.cuh"
#include "quantise.cuh"

struct Operand {
    /// Blocks: scales [tile][ROW_TILE], then codes [tile][row][TILE_WIDTH]. Halves: [row][stride].
    uint8_t* data;
    uint32_t rows;
    uint32_t tiles;
    bool halves;

    /// The padding spreads rows over the banks of shared memory.
    __host__ __device__ uint32_t stride() const { return tiles * TILE_WIDTH + 8; }

    __host__ __device__ uint32_t bytes() const {
        return halves ? rows * stride() * sizeof(__half) : tiles * (ROW_TILE * sizeof(float) + rows * TILE_WIDTH);
    }

    DEVICE float* scales(uint32_t tile) const { return reinterpret_cast<float*>(data) + tile * ROW_TILE; }

    DEVICE uint8_t* codes(uint32_t tile, uint32_t row) const {
        return reinterpret_cast<uint8_t*>(scales(tiles)) + (tile * rows + row) * TILE_WIDTH;
    }

    DEVICE __half* values(uint32_t row) const { return reinterpret_cast<__half*>(data) + row * stride(); }

    /// Writes octet `index` of a row. A whole warp calls it, with the octets of each block in neighbouring lanes.
    DEVICE void put(uint32_t row, uint32_t index, const Octet& octet, bool active) const {
        if (halves) {
            if (active) store_octet(values(row) + 8 * index, octet);
        } else {
            const uint32_t tile = index / BLOCK_LANES;
            quantise(octet, codes(tile, row), scales(tile) + row, active);
        }
    }

    /// The octets of a row that one warp takes at a time make a *piece*.
    __host__ __device__ uint32_t pieces() const { return divide_up(tiles * BLOCK_LANES, WARP); }

    /// Fills the operand, with all of a block's warps. `fetch(row, index)` only loads, so that several pieces' loads
    /// are in flight at once; `finish(row, index, fetched)` makes the octet. Whole warps call both, for indices up to
    /// the end of the last piece.
    template <int IN_FLIGHT, typename Fetch, typename Finish>
    DEVICE void fill(Fetch fetch, Finish finish) const {
        const uint32_t warps = blockDim.x / WARP, lane = threadIdx.x % WARP, count = pieces();
        uint32_t row = 0, piece = threadIdx.x / WARP;
        const auto wrap = [&] {
            while (piece >= count) piece -= count, ++row;
        };
        for (wrap(); row < rows;) {
            uint32_t its_row[IN_FLIGHT], its_index[IN_FLIGHT];
            decltype(fetch(0u, 0u)) fetched[IN_FLIGHT] = {};
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i, piece += warps, wrap()) {
                its_row[i] = row, its_index[i] = piece * WARP + lane;
                if (row < rows) fetched[i] = fetch(row, its_index[i]);
            }
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i)
                if (its_row[i] < rows)
                    put(its_row[i], its_index[i], finish(its_row[i], its_index[i], fetched[i]),
                        its_index[i] < tiles * BLOCK_LANES);
        }
    }

    /// Fills the operand from rows of `width` activations.
    DEVICE void fill(const __half* input, uint32_t width) const {
        fill<4>(
            [&](uint32_t row, uint32_t index) {
                return 8 * index < width ? reinterpret_cast<const uint4*>(input + row * width)[index] : uint4{};
            },
            [](uint32_t, uint32_t, const uint4& words) { return load_octet(reinterpret_cast<const __half*>(&words)); });
    }
};

/// The shape of an operand for `format`, with no memory yet.
__host__ __device__ inline Operand operand_for(Format format, uint32_t rows, uint32_t inputs, uint8_t* data = nullptr) {
    return {data, rows, divide_up(inputs, TILE_WIDTH), is_float(format)};
}

/// How many of `rows` a block can take at a time, given the shared memory that a count of them needs. No result
/// depends on it.
template <typename Bytes>
uint32_t rows_that_fit(uint32_t rows, Bytes shared_bytes) {
    uint32_t fitting = rows < ROW_TILE ? rows : ROW_TILE;
    while (fitting > 1 && shared_bytes(fitting) > TURING_SHARED_BYTES) fitting = divide_up(fitting, 2);
    return fitting;
}
