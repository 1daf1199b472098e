// What the routing of a prompt's rows hands to the experts' products.
//
// Each of a row's choices gets a *slot*, and an expert's slots are adjacent. Their order is left to atomics, which is
// harmless: no result depends on its slot.
#pragma once

#include "launch.cuh"
#include "quantise.cuh"

constexpr uint32_t BATCH_ROWS = 64;

/// Up to `BATCH_ROWS` slots of one expert.
struct Batch {
    const uint8_t* blob;
    uint32_t first_member;
    uint32_t first_slot;
    /// Zero past the last batch.
    uint32_t rows;
};

/// Rows of 8-bit blocks.
struct Blocks {
    uint8_t* codes;
    float* scales;
    uint32_t tiles;

    Blocks(Launch& launch, size_t rows, uint32_t width) : tiles(divide_up(width, TILE_WIDTH)) {
        codes = take_scratch<uint8_t>(launch, rows * tiles * TILE_WIDTH);
        scales = take_scratch<float>(launch, rows * tiles);
    }

    /// Quantises the octet that starts at `column`, if `active`. The whole warp calls it.
    DEVICE void put(size_t row, uint32_t column, const Octet& octet, bool active) const {
        const size_t block = row * tiles + column / TILE_WIDTH;
        quantise(octet, codes + block * TILE_WIDTH, scales + block, active && column / TILE_WIDTH < tiles);
    }
};

struct ExpertBatches {
    /// By row.
    Blocks input;
    /// By slot.
    Blocks hidden;
    Activation* outputs;
    /// The rows that chose each expert, with room for all.
    uint32_t* members;
    Batch* batches;
    uint32_t batch_limit;
};

/// Takes `work.input` through both stages of the experts to `work.outputs`.
void multiply_experts(const Experts& op, const ExpertBatches& work, Launch& launch);
