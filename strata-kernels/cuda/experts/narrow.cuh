// A mixture of experts for a few generated rows takes two steps: the experts' hidden values, and their outputs. This is
// what passes between them. Rows go in tiles of eight, and an expert that several rows of a tile chose is read once.
#pragma once

#include "common/launch.cuh"
#include "matmul/operand.cuh"

namespace narrow {

/// What the second step needs of a `TilePlan`'s entry.
struct __align__(16) Entry {
    const uint8_t* blob;
    /// A bit for each row that chose it. Zero past the last entry.
    uint32_t rows;
    /// Four bits for each row: the expert's rank there.
    uint32_t ranks;
};

/// One of a row's experts.
struct __align__(16) Term {
    float weight;
    /// Its output, if the host computes that.
    const __half* from_host;
};

struct Work {
    uint32_t rows_a_tile;
    uint32_t entries_a_tile;
    /// The second step starts only when these two are written, so it may read them before its wait.
    Entry* entries;
    Term* terms;
    /// An operand for each entry of each tile, and one for each tile's shared expert.
    uint8_t* hidden;
    uint8_t* shared_hidden;
    uint32_t hidden_bytes;
    uint32_t shared_hidden_bytes;
};

/// A tile of rows, and its part of the `Work`.
struct RowTile {
    const Experts& op;
    const Work& work;
    uint32_t index;

    DEVICE uint32_t first_row() const { return index * work.rows_a_tile; }

    DEVICE uint32_t rows() const { return min(work.rows_a_tile, op.rows - first_row()); }

    DEVICE Entry& entry(uint32_t entry) const { return work.entries[index * work.entries_a_tile + entry]; }

    /// By row and rank.
    DEVICE Term* terms() const { return work.terms + size_t(first_row()) * op.active; }

    DEVICE Operand hidden(uint32_t entry) const {
        uint8_t* data = work.hidden + size_t(index * work.entries_a_tile + entry) * work.hidden_bytes;
        return operand_for(op.down.format, rows(), op.hidden, data);
    }

    DEVICE Operand shared_hidden() const {
        uint8_t* data = work.shared_hidden + size_t(index) * work.shared_hidden_bytes;
        return operand_for(op.shared_down.format, rows(), op.shared_down.inputs, data);
    }
};

/// The second step, which adds the outputs to the residual.
void add_outputs(const Experts& op, const Work& work, Launch& launch);

}  // namespace narrow
