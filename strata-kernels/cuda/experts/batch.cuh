// What the routing of a prompt's rows hands to the experts' products.
//
// The rows' choices are sorted by expert. Their order within one expert is left to atomics, which is harmless: no
// result depends on its place.
#pragma once

#include "common/launch.cuh"
#include "formats/quantise.cuh"

constexpr uint32_t BATCH_ROWS = 64, HOPPER_BATCH_ROWS = 128;

/// Choices of one expert that are multiplied together.
struct Batch {
    const uint8_t* blob;
    uint32_t first_member;
    uint32_t first_choice;
    /// Zero past the last batch.
    uint32_t rows;
};

/// What activations are stored for. Float weights take f16, and a tile of those counts as two.
enum class Layout { MMA, WGMMA, HALVES };

/// Rows of 8-bit blocks, or of halves.
struct Blocks {
    uint8_t* codes;
    float* scales;
    uint32_t tiles;
    Layout layout;

    Blocks(Launch& launch, size_t rows, uint32_t width, Layout layout)
        : tiles(divide_up(width, TILE_WIDTH) * (layout == Layout::HALVES ? 2 : 1)), layout(layout) {
        codes = take_scratch<uint8_t>(launch, rows * tiles * TILE_WIDTH);
        scales = take_scratch<float>(launch, rows * tiles);
    }

    /// Stores the slice that starts at `column`, if `active`. The whole warp calls it.
    DEVICE void put(size_t row, uint32_t column, const Slice& slice, bool active) const {
        const uint32_t tile = column / (layout == Layout::HALVES ? TILE_WIDTH / 2 : TILE_WIDTH);
        const size_t block = row * tiles + tile;
        if (layout != Layout::HALVES)
            return quantise(slice, codes + block * TILE_WIDTH, scales + block, active && tile < tiles,
                            layout == Layout::WGMMA);
        if (!active || tile >= tiles) return;
        // Lane t reads 16 bytes: pair t of each of four slices.
        uint32_t* const words = reinterpret_cast<uint32_t*>(codes + block * TILE_WIDTH) + column / SLICE_VALUES % 4;
        const uint4 pairs = pack_slice(slice);
        words[0] = pairs.x, words[4] = pairs.y, words[8] = pairs.z, words[12] = pairs.w;
    }
};

struct ExpertBatches {
    /// By row.
    Blocks input;
    /// By sorted choice.
    Blocks hidden;
    Activation* outputs;
    /// The rows that chose each expert, with room for all.
    uint32_t* members;
    Batch* batches;
    uint32_t batch_rows;
    uint32_t batch_limit;
};

/// Adds a row of blocks to a grid, if the host may have experts.
inline dim3 with_collector(const Experts& op, dim3 grid) { return {grid.x, grid.y + (op.tiers.mailbox != nullptr)}; }

DEVICE bool is_collector(const Experts& op) { return op.tiers.mailbox && blockIdx.y + 1 == gridDim.y; }

/// An expert's hidden values from eight gates and ups.
DEVICE Slice activate(const float* gates, const float* ups) {
    Slice hidden = load_slice(ups);
    const Slice gate = load_slice(gates);
#pragma unroll
    for (int i = 0; i < 8; ++i) hidden.values[i] *= silu(gate.values[i]);
    return hidden;
}

/// The experts' two steps: from `work.input` to `work.hidden`, and from there to `work.outputs`.
void make_batch_hidden(const Experts& op, const ExpertBatches& work, Launch& launch);
void make_batch_outputs(const Experts& op, const ExpertBatches& work, Launch& launch);

/// The same with wgmma, for batches of up to `HOPPER_BATCH_ROWS` and blocks laid out for it.
void make_batch_hidden_on_hopper(const Experts& op, const ExpertBatches& work, Launch& launch);
void make_batch_outputs_on_hopper(const Experts& op, const ExpertBatches& work, Launch& launch);

/// Whether those can take a matrix with so many inputs and outputs.
bool suits_hopper(const ExpertMatrix& matrix, uint32_t inputs, uint32_t outputs, const Launch& launch);
