// Rows of activations in scratch memory, as 8-bit blocks or as f16, for products that many thread blocks take part in.
// Each row is then quantised once, and not once by each of them.
#pragma once

#include "common/launch.cuh"
#include "formats/quantise.cuh"
#include "formats/tile_layout.cuh"

struct PreparedRows {
    /// [row][tile][TILE_WIDTH] and [row][tile][block]. A tile of f16 counts as two, and has no scales.
    uint8_t* codes = nullptr;
    float* scales = nullptr;
    uint32_t tiles = 0;
    /// As `input_blocks` gives them.
    uint32_t blocks = 0;
    Order order = Order::PAIRS;

    PreparedRows() = default;

    /// For weights of `format`.
    PreparedRows(Launch& launch, size_t rows, uint32_t width, Format format, bool for_wgmma = false)
        : tiles(divide_up(width, TILE_WIDTH) * (is_float(format) ? 2 : 1)),
          blocks(input_blocks(format)),
          order(has_codebook(format) ? Order::VECTORS
                : for_wgmma          ? Order::WGMMA
                                     : Order::PAIRS) {
        codes = take_scratch<uint8_t>(launch, rows * tiles * TILE_WIDTH);
        scales = take_scratch<float>(launch, rows * tiles * blocks);
    }

    /// Stores the slice that starts at `column`, if `active`. The whole warp calls it.
    DEVICE void put(size_t row, uint32_t column, const Slice& slice, bool active) const {
        const uint32_t tile = column / (blocks == 0 ? TILE_WIDTH / 2 : TILE_WIDTH);
        const size_t place = row * tiles + tile;
        if (blocks != 0)
            return quantise(slice, {codes + place * TILE_WIDTH, scales + place * blocks, blocks, 1, order},
                            active && tile < tiles);
        if (!active || tile >= tiles) return;
        // Lane t reads 16 bytes: pair t of each of four slices.
        uint32_t* const words = reinterpret_cast<uint32_t*>(codes + place * TILE_WIDTH) + column / SLICE_VALUES % 4;
        const uint4 pairs = pack_slice(slice);
        words[0] = pairs.x, words[4] = pairs.y, words[8] = pairs.z, words[12] = pairs.w;
    }
};
