// Strips of weights times an operand of up to eight rows: the core of every product for generated rows.
//
// Weights are the MMA's large operand, so eight rows cost what one does. The format is chosen at run time, for a run
// of tiles at a time, so one kernel serves every mix of formats.
#pragma once

#include "operand.cuh"
#include "product.cuh"

/// A run of a strip's tiles. Tile `first` meets the operand's tile `first - operand_start`.
struct Span {
    const uint8_t* strip;
    Format format;
    uint32_t tiles;
    uint32_t first;
    uint32_t end;
    uint32_t operand_start = 0;
};

template <Format F>
DEVICE void multiply_as(float (&total)[4], const Span& span, const Operand& operand, uint32_t row) {
    using Raw = typename Tile<F>::Raw;
    // A batch's loads are all issued before its first use. Its length is what 64 registers allow.
    constexpr int BATCH = sizeof(Raw) <= 24 ? 5 : sizeof(Raw) <= 40 ? 3 : sizeof(Raw) <= 64 ? 2 : 1;
    const uint32_t lane = threadIdx.x % WARP, t = lane % 4;
#pragma unroll 1
    for (uint32_t start = span.first; start < span.end; start += BATCH) {
        // Left undefined, skipped tiles would stay live through every other format, and spill.
        Raw raw[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
            if (start + i < span.end) raw[i] = Tile<F>::load(span.strip, start + i, span.tiles, lane);
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const uint32_t tile = start + i, at = tile - span.operand_start;
            if (tile >= span.end) break;
            if constexpr (Tile<F>::is_float) {
                const uint32_t* pairs = reinterpret_cast<const uint32_t*>(operand.values(row) + at * TILE_WIDTH) + t;
                uint32_t weights[4][4];
                decode_halves<F>(raw[i], tile, lane, weights);
#pragma unroll
                for (int j = 0; j < 4; ++j) mma_f16(total, weights[j], pairs[8 * j], pairs[8 * j + 4]);
            } else {
                accumulate<F>(total, Tile<F>::decode(raw[i], tile, lane),
                              reinterpret_cast<const uint4*>(operand.codes(at, row))[t],
                              reinterpret_cast<const float2*>(operand.scales(at))[t]);
            }
        }
    }
}

/// One warp's product of a span. The sums of the operand's rows that are in the mask `rows` go to `place(row)`, which
/// has room for `STRIP_ROWS` floats.
template <typename Place>
DEVICE void multiply(const Span& span, const Operand& operand, uint32_t rows, Place place) {
    const uint32_t lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
    // Idle columns repeat a row that is wanted, so they read no further memory.
    const uint32_t row = rows >> g & 1 ? g : __ffs(rows) - 1;
    float total[4] = {};
    dispatch_format(span.format, [&]<Format F>() { multiply_as<F>(total, span, operand, row); });
#pragma unroll
    for (uint32_t i = 0; i < 2; ++i)
        if (rows >> (2 * t + i) & 1) reinterpret_cast<float2*>(place(2 * t + i))[g] = {total[i], total[2 + i]};
}

/// How a block's warps share strips: each takes one segment of one strip at a time. Segments add in order, and their
/// length follows from the matrix's shape alone, so a row's sums never depend on the grid or on other rows.
struct Split {
    uint32_t length;
    uint32_t segments;

    static Split into(uint32_t at_most, uint32_t tiles) {
        const uint32_t length = divide_up(tiles, at_most);
        return {length, divide_up(tiles, length)};
    }

    __host__ __device__ uint32_t partial_bytes(uint32_t strips, uint32_t rows) const {
        return strips * segments * rows * STRIP_ROWS * sizeof(float);
    }

    /// Multiplies `strips` strips, of which `first` gives the first, and waits for the whole block.
    DEVICE void multiply_all(float* partials, const Span& first, uint32_t strips, uint32_t strip_bytes,
                             const Operand& operand) const {
        uint32_t strip = 0;
        for (uint32_t segment = threadIdx.x / WARP;; segment += blockDim.x / WARP) {
            while (segment >= segments) segment -= segments, ++strip;
            if (strip >= strips) break;
            Span span = first;
            span.strip += strip * strip_bytes;
            span.first += segment * length;
            span.end = min(span.first + length, span.end);
            float* sums = partials + (strip * segments + segment) * operand.rows * STRIP_ROWS;
            multiply(span, operand, (1u << operand.rows) - 1, [&](uint32_t row) { return sums + row * STRIP_ROWS; });
        }
        __syncthreads();
    }

    /// The product for one of the outputs that `multiply_all` made.
    DEVICE float sum(const float* partials, uint32_t output, uint32_t row, uint32_t rows) const {
        const float* from = partials + (output / STRIP_ROWS * segments * rows + row) * STRIP_ROWS + output % STRIP_ROWS;
        float total = 0.f;
#pragma unroll 8
        for (uint32_t segment = 0; segment < segments; ++segment) total += from[segment * rows * STRIP_ROWS];
        return total;
    }
};

/// The shared memory that a block may set aside to hold its weights, beside `other_bytes`. Only Hopper has enough for
/// two launches to do so at once, which is what lets the copy overlap the previous launch.
inline uint32_t weight_room(const Launch& launch, uint32_t weight_bytes, uint32_t other_bytes) {
    constexpr uint32_t HOPPER_SHARE = 136 * 1024;
    return launch.architecture == 90 && weight_bytes + other_bytes <= HOPPER_SHARE ? weight_bytes : 0;
}

/// Starts bringing a block's weights near, into `room` if they fit and else into L2, and gives where to read them
/// after `finish_fetching`.
DEVICE const uint8_t* fetch_weights(const uint8_t* from, uint32_t bytes, uint8_t* room, uint32_t room_bytes) {
    if (bytes > room_bytes) {
        prefetch(from, bytes, threadIdx.x, blockDim.x);
        return from;
    }
    for (uint32_t at = 16 * threadIdx.x; at < bytes; at += 16 * blockDim.x) copy_async(room + at, from + at);
    commit_copies();
    return room;
}

/// Makes the fetched weights and a filled operand visible to the whole block.
DEVICE void finish_fetching() {
    wait_for_copies<0>();
    __syncthreads();
}
