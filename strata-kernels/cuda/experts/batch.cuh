// What the routing of a whole window's rows hands to the experts' products.
//
// The rows' choices are sorted by expert. Their order within one expert is left to atomics, which is harmless: no
// result depends on its place.
#pragma once

#include "matmul/prepared_rows.cuh"

/// The most rows in a batch, for each kind of kernel.
constexpr uint32_t SHORT_BATCH_ROWS = 2 * ROW_TILE, BATCH_ROWS = 64, Q2_0_BATCH_ROWS = 128;

/// Choices of one expert that are multiplied together.
struct Batch {
    const uint8_t* blob;
    uint32_t first_member;
    uint32_t first_choice;
    /// Zero past the last batch.
    uint32_t rows;
};

struct ExpertBatches {
    /// By row.
    PreparedRows input;
    /// By sorted choice.
    PreparedRows hidden;
    Activation* outputs;
    /// The rows that chose each expert, with room for all.
    uint32_t* members;
    Batch* batches;
    uint32_t batch_rows;
    uint32_t batch_limit;
};

/// The shared expert of generated rows, which meets them by the same contract as a routed one.
struct SharedExpert {
    /// Zero for a prompt, whose shared expert is three dense products.
    uint32_t batches;
    /// The routed experts' own, if they take the same form.
    PreparedRows input;
    PreparedRows hidden;
    float* outputs;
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

/// Both steps for batches of up to `SHORT_BATCH_ROWS` and quantised weights, the shared expert's among them.
void multiply_short_batches(const Experts& op, const ExpertBatches& work, const SharedExpert& shared, Launch& launch);

/// The rows in such a batch for which a block has room. Zero if it has none.
uint32_t short_batch_rows(const Experts& op, const Launch& launch);

/// The two steps with wgmma, for batches of up to `Q2_0_BATCH_ROWS` and blocks laid out for it.
void make_batch_hidden_on_hopper(const Experts& op, const ExpertBatches& work, Launch& launch);
void make_batch_outputs_on_hopper(const Experts& op, const ExpertBatches& work, Launch& launch);

/// Whether those can take a matrix with so many inputs and outputs.
bool suits_hopper(const ExpertMatrix& matrix, uint32_t inputs, uint32_t outputs, const Launch& launch);

/// The two steps for Q2_0 on other GPUs, for batches of up to `Q2_0_BATCH_ROWS`, and whether they can take a matrix.
void make_batch_hidden_paired(const Experts& op, const ExpertBatches& work, Launch& launch);
void make_batch_outputs_paired(const Experts& op, const ExpertBatches& work, Launch& launch);
bool suits_paired(const ExpertMatrix& matrix, uint32_t outputs);
