// One or two tiles of eight rows of a product's input, in the form that the weights' format multiplies: 8-bit blocks
// for quantised weights and f16 for floats. It may lie in shared or global memory.
#pragma once

#include "formats/quantise.cuh"
#include "formats/tile_layout.cuh"
#include "matmul/dispatch.cuh"

/// Divides a block's threads between rows, a whole number of warps each, so that a thread works on one row only.
struct RowTeam {
    uint32_t row;
    uint32_t member;
    uint32_t size;

    /// Of the `threads` from `first` on, which are a power of two and at least a warp for each row.
    static DEVICE RowTeam of(uint32_t rows, uint32_t first, uint32_t threads) {
        const uint32_t shift = __clz(rows - 1) - __clz(threads - 1);
        return {(warp_index() * WARP - first) >> shift, (threadIdx.x - first) & ((1u << shift) - 1), 1u << shift};
    }

    /// The first of the places that this thread's warp takes together with `place`.
    static DEVICE uint32_t warp_start(uint32_t place) { return place / WARP * WARP; }
};

struct Operand {
    /// Blocks: scales [tile][block][row_room], then codes [row][tile][TILE_WIDTH]. Halves: [row][input].
    uint8_t* data;
    uint32_t rows;
    uint32_t tiles;
    /// As `input_tiles` gives them: zero for halves.
    uint32_t blocks;
    uint32_t row_room = ROW_TILE;
    Order order = Order::PAIRS;

    /// Padded, to spread rows over the banks of shared memory.
    __host__ __device__ uint32_t row_bytes() const {
        return blocks == 0 ? (tiles * TILE_WIDTH + 8) * sizeof(__half) : (tiles | 1) * TILE_WIDTH;
    }

    __host__ __device__ uint32_t scale_bytes() const { return tiles * blocks * row_room * sizeof(float); }

    __host__ __device__ uint32_t bytes() const { return scale_bytes() + rows * row_bytes(); }

    DEVICE float* scales() const { return reinterpret_cast<float*>(data); }

    DEVICE uint8_t* row(uint32_t row) const { return data + (scale_bytes() + row * row_bytes()); }

    DEVICE QuantisedTile tile_of(uint32_t in_row, uint32_t tile) const {
        return {row(in_row) + tile * TILE_WIDTH, scales() + tile * blocks * row_room + in_row, blocks, row_room, order};
    }

    /// Writes slice `index` of a row. A whole warp calls it, with the slices of each tile in neighbouring lanes.
    DEVICE void put(uint32_t to_row, uint32_t index, const Slice& slice, bool active) const {
        if (blocks == 0) {
            if (active) store_slice(reinterpret_cast<__half*>(row(to_row)) + 8 * index, slice);
        } else {
            quantise(slice, tile_of(to_row, index / TILE_LANES), active);
        }
    }

    /// Writes one tile of a row. A whole warp calls it, each lane with two values.
    DEVICE void put_tile(uint32_t to_row, uint32_t tile, float2 values) const {
        if (blocks == 0) {
            reinterpret_cast<uint32_t*>(row(to_row))[tile * WARP + threadIdx.x % WARP] =
                pack_halves(values.x, values.y);
        } else {
            quantise(values, tile_of(to_row, tile));
        }
    }

    /// A warp starts copying the scales and the `wanted` rows to the same places in shared memory at `to`.
    DEVICE void start_copy(uint8_t* to, uint32_t wanted) const {
        uint32_t at = 0, end = scale_bytes();
#pragma unroll 1
        for (;; wanted &= wanted - 1) {
#pragma unroll 1
            for (at += threadIdx.x % WARP * 16; at < end; at += 16 * WARP) copy_async(to + at, data + at);
            if (!wanted) break;
            at = scale_bytes() + (__ffs(wanted) - 1) * row_bytes(), end = at + row_bytes();
        }
    }

    /// Fills the operand from rows of `width` activations.
    DEVICE void copy_from(const RowTeam& team, const __half* input, uint32_t width) const {
        const uint4* slices = reinterpret_cast<const uint4*>(input + team.row * width);
        const uint32_t count = team.row < rows ? tiles * TILE_LANES : 0;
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
template <FormatSet SET = ALL_FORMATS>
__host__ __device__ Operand operand_for(Format format, uint32_t rows, uint32_t inputs, uint8_t* data = nullptr) {
    return {data,
            rows,
            divide_up(inputs, TILE_WIDTH),
            input_blocks<SET>(format),
            ROW_TILE,
            has_codebook<SET>(format) ? Order::VECTORS : Order::PAIRS};
}

/// How many of `rows` a block can take at a time, given the shared memory that a count of them needs. No result
/// depends on it.
template <typename Bytes>
uint32_t rows_that_fit(const Launch& launch, uint32_t rows, Bytes shared_bytes) {
    uint32_t fitting = rows < ROW_TILE ? rows : ROW_TILE;
    while (fitting > 1 && shared_bytes(fitting) > portable_shared_bytes(launch)) fitting = divide_up(fitting, 2);
    return fitting;
}
