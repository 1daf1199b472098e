// What the routing of a prompt's rows hands to the experts' products.
//
// Each of a row's choices gets a *slot*, and an expert's slots are adjacent. Their order is left to atomics, which is
// harmless: no result depends on its slot.
#pragma once

#include "launch.cuh"
#include "quantise.cuh"

constexpr uint32_t BATCH_ROWS = 64, HOPPER_BATCH_ROWS = 128;

/// Slots of one expert that are multiplied together.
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
    bool for_wgmma;

    Blocks(Launch& launch, size_t rows, uint32_t width, bool for_wgmma)
        : tiles(divide_up(width, TILE_WIDTH)), for_wgmma(for_wgmma) {
        codes = take_scratch<uint8_t>(launch, rows * tiles * TILE_WIDTH);
        scales = take_scratch<float>(launch, rows * tiles);
    }

    /// Quantises the octet that starts at `column`, if `active`. The whole warp calls it.
    DEVICE void put(size_t row, uint32_t column, const Octet& octet, bool active) const {
        const size_t block = row * tiles + column / TILE_WIDTH;
        quantise(octet, codes + block * TILE_WIDTH, scales + block, active && column / TILE_WIDTH < tiles, for_wgmma);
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
    uint32_t batch_rows;
    uint32_t batch_limit;
};

/// An expert's hidden values from eight gates and ups.
DEVICE Octet activate(const float* gates, const float* ups) {
    Octet hidden = load_octet(ups);
    const Octet gate = load_octet(gates);
#pragma unroll
    for (int i = 0; i < 8; ++i) hidden.values[i] *= silu(gate.values[i]);
    return hidden;
}

/// Takes `work.input` through both stages of the experts to `work.outputs`.
void multiply_experts(const Experts& op, const ExpertBatches& work, Launch& launch);

/// The same with wgmma, for batches of `HOPPER_BATCH_ROWS` and blocks laid out for it, if the layer `suits_hopper`.
void multiply_experts_on_hopper(const Experts& op, const ExpertBatches& work, Launch& launch);
bool suits_hopper(const Experts& op, const Launch& launch);
