// One or two tiles of eight rows of a product's input, in the form that the weights' format multiplies: 8-bit blocks
// for quantised weights and f16 for floats. It may lie in shared or global memory.
#pragma once

#include "formats/quantise.cuh"
#include "matmul/dispatch.cuh"

/// Divides a block's threads between rows, a whole number of warps each, so that a thread works on one row only.
struct RowTeam {
    uint32_t row;
    uint32_t member;
    uint32_t size;

    template <uint32_t THREADS>
    static DEVICE RowTeam of(uint32_t rows) {
        static_assert(THREADS >= ROW_TILE * WARP && (THREADS & (THREADS - 1)) == 0);
        const uint32_t shift = __clz(rows - 1) - __clz(THREADS - 1);
        return {warp_index() * WARP >> shift, threadIdx.x & ((1u << shift) - 1), 1u << shift};
    }

    /// The first of the places that this thread's warp takes together with `place`.
    static DEVICE uint32_t warp_start(uint32_t place) { return place / WARP * WARP; }
};

struct Operand {
    /// Blocks: scales [tile][row_room], then codes [row][tile][TILE_WIDTH]. Halves: [row][input].
    uint8_t* data;
    uint32_t rows;
    uint32_t tiles;
    bool halves;
    uint32_t row_room = ROW_TILE;

    /// Padded, to spread rows over the banks of shared memory.
    __host__ __device__ uint32_t row_bytes() const {
        return halves ? (tiles * TILE_WIDTH + 8) * sizeof(__half) : (tiles | 1) * TILE_WIDTH;
    }

    __host__ __device__ uint32_t scale_bytes() const { return halves ? 0 : tiles * row_room * sizeof(float); }

    __host__ __device__ uint32_t bytes() const { return scale_bytes() + rows * row_bytes(); }

    DEVICE float* scales() const { return reinterpret_cast<float*>(data); }

    DEVICE uint8_t* row(uint32_t row) const { return data + (scale_bytes() + row * row_bytes()); }

    /// Writes slice `index` of a row. A whole warp calls it, with the slices of each block in neighbouring lanes.
    DEVICE void put(uint32_t to_row, uint32_t index, const Slice& slice, bool active) const {
        if (halves) {
            if (active) store_slice(reinterpret_cast<__half*>(row(to_row)) + 8 * index, slice);
        } else {
            const uint32_t tile = index / BLOCK_LANES;
            quantise(slice, row(to_row) + tile * TILE_WIDTH, scales() + tile * row_room + to_row, active);
        }
    }

    /// Writes one tile of a row. A whole warp calls it, each lane with two values.
    DEVICE void put_block(uint32_t to_row, uint32_t tile, float2 values) const {
        if (halves) {
            reinterpret_cast<uint32_t*>(row(to_row))[tile * WARP + threadIdx.x % WARP] =
                pack_halves(values.x, values.y);
        } else {
            quantise(values, row(to_row) + tile * TILE_WIDTH, scales() + tile * row_room + to_row);
        }
    }

    /// Fills a team's row with `make(index)`, which is also called for indices a little past the last.
    template <typename Make>
    DEVICE void fill(const RowTeam& team, Make make) const {
        const uint32_t slices = team.row < rows ? tiles * BLOCK_LANES : 0;
#pragma unroll 1
        for (uint32_t index = team.member; team.warp_start(index) < slices; index += team.size)
            put(team.row, index, make(index), index < slices);
    }

    /// Fills the operand from rows of `width` activations.
    DEVICE void copy_from(const RowTeam& team, const __half* input, uint32_t width) const {
        const uint4* slices = reinterpret_cast<const uint4*>(input + team.row * width);
        const uint32_t count = team.row < rows ? tiles * BLOCK_LANES : 0;
        constexpr uint32_t IN_FLIGHT = 6;
#pragma unroll 1
        for (uint32_t first = team.member; team.warp_start(first) < count; first += IN_FLIGHT * team.size) {
            uint4 loaded[IN_FLIGHT] = {};
#pragma unroll
            for (uint32_t i = 0, index = first; i < IN_FLIGHT; ++i, index += team.size)
                if (8 * index < width) loaded[i] = slices[index];
#pragma unroll
            for (uint32_t i = 0, index = first; i < IN_FLIGHT && team.warp_start(index) < count;
                 ++i, index += team.size)
                put(team.row, index, unpack_slice(loaded[i]), index < count);
        }
    }
};

/// The shape of an operand for `format`, with no memory yet.
__host__ __device__ inline Operand operand_for(Format format, uint32_t rows, uint32_t inputs, uint8_t* data = nullptr,
                                               uint32_t row_room = ROW_TILE) {
    return {data, rows, divide_up(inputs, TILE_WIDTH), is_float(format), row_room};
}

/// How many of `rows` a block can take at a time, given the shared memory that a count of them needs. No result
/// depends on it.
template <typename Bytes>
uint32_t rows_that_fit(const Launch& launch, uint32_t rows, Bytes shared_bytes) {
    uint32_t fitting = rows < ROW_TILE ? rows : ROW_TILE;
    while (fitting > 1 && shared_bytes(fitting) > portable_shared_bytes(launch)) fitting = divide_up(fitting, 2);
    return fitting;
}
