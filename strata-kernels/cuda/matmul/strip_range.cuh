// A block's share of a dense matrix, times an operand of generated rows.
#pragma once

#include "matmul/project.cuh"

/// Adds `count` values that are `step` apart, with their loads in flight together.
DEVICE float sum_in_order(const float* from, uint32_t count, uint32_t step) {
    float total = 0.f;
#pragma unroll 1
    for (; count >= 5; count -= 5, from += 5 * step)
        total = total + from[0] + from[step] + from[2 * step] + from[3 * step] + from[4 * step];
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) total += i < count ? from[i * step] : 0.f;
    return total;
}

/// Consecutive strips, which a block's warps share a segment at a time.
struct StripRange {
    const uint8_t* data;
    Format format;
    Codebook codebook;
    uint32_t strip_bytes;
    uint32_t strips;
    Preloaded preloaded;

    static __host__ __device__ uint32_t partial_bytes(uint32_t strips, uint32_t tiles, uint32_t rows) {
        return strips * divide_up(tiles, SEGMENT) * rows * STRIP_ROWS * sizeof(float);
    }

    /// Writes every segment's sums, and waits for the whole block.
    template <FormatSet SET, uint32_t WARPS>
    DEVICE void multiply(const Operand& operand, float* partials) const {
        const uint32_t warp = warp_index(), span = divide_up(operand.tiles, SEGMENT) * SEGMENT;
        dispatch_format<SET>(format, [&]<Format F>() {
            using Product = StripProduct<F>;
            Product product(operand, codebook, (1u << operand.rows) - 1);
            float* sums = partials + warp * operand.rows * STRIP_ROWS;
            // Quantised segments are loaded a turn ahead. Floats have no registers for that, and little to decode.
            constexpr bool AHEAD = !Tile<F>::is_float;
            constexpr int LENGTH = F == FORMAT_F32 ? 2 : SEGMENT;
            uint32_t strip = 0, at = warp * SEGMENT;
            const uint8_t* weights = nullptr;
            using Run = typename Product::template Run<LENGTH>;
            const auto is_whole = [&](uint32_t first) {
                return Tile<F>::has_block_scales || first + SEGMENT <= operand.tiles;
            };
            const auto seek = [&]() -> Run {
                while (at >= span) at -= span, ++strip;
                if (strip >= strips) return {};
                weights = preloaded.get(strip, data + strip * strip_bytes);
                if (!AHEAD || !is_whole(at)) return {};
                return Product::template load<LENGTH>(weights, at, operand.tiles);
            };
#pragma unroll 1
            for (Run run = seek(); strip < strips;) {
                const uint8_t* from = weights;
                const uint32_t first = at;
                at += WARPS * SEGMENT;
                const Run next = seek();
                if (!is_whole(first)) {
                    product.add_singly(from, first, operand.tiles);
                } else if constexpr (AHEAD) {
                    product.add(run, first);
                } else {
#pragma unroll 1
                    for (uint32_t tile = first; tile < first + SEGMENT; tile += LENGTH)
                        product.add(Product::template load<LENGTH>(from, tile, operand.tiles), tile);
                }
                product.store([&](uint32_t row, uint32_t pair, float2 values) {
                    reinterpret_cast<float2*>(sums + row * STRIP_ROWS)[pair] = values;
                });
                run = next;
                sums += WARPS * operand.rows * STRIP_ROWS;
            }
        });
        __syncthreads();  // Any thread may add up any of the sums.
    }

    /// The product for one of the outputs that `multiply` made.
    static DEVICE float sum(const Operand& operand, const float* partials, uint32_t output, uint32_t row) {
        const uint32_t segments = divide_up(operand.tiles, SEGMENT), step = operand.rows * STRIP_ROWS;
        const float* from = partials + output / STRIP_ROWS * segments * step + row * STRIP_ROWS + output % STRIP_ROWS;
        return sum_in_order(from, segments, step);
    }
};
