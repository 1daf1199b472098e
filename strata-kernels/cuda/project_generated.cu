// Several matrices times the same generated rows, in one launch.
//
// There is about one block for each multiprocessor. It takes a range of one matrix's strips, sized so that all blocks
// end together, and quantises the input for itself while its weights arrive.
#include "strip.cuh"

namespace {

constexpr uint32_t THREADS = 512, WARPS = THREADS / WARP;

struct Share {
    uint32_t end_block;
    uint32_t strips_a_block;
    /// Strips between barriers, which is also how far the prefetch runs ahead.
    uint32_t strips_a_round;
    Split split;
};

struct Plan {
    Share shares[MAX_PARTS];
    uint32_t rows_a_block;
    uint32_t operand_bytes;
    uint32_t partial_bytes;
    uint32_t room_bytes;
};

DEVICE void sink(const Part& part, const Residual& residual, size_t row, uint32_t output, float value) {
    const uint32_t outputs = part.weights.outputs;
    if (part.sink == SINK_ACTIVATIONS) {
        static_cast<__half*>(part.output)[row * outputs + output] = to_activation(value);
    } else if (part.sink == SINK_FLOATS) {
        static_cast<float*>(part.output)[row * outputs + output] = value;
    } else {
        add_to_residual(residual, row, output, outputs, value);
    }
}

__global__ __launch_bounds__(THREADS, 2) void project(const __grid_constant__ Project op,
                                                      const __grid_constant__ Plan plan) {
    uint32_t index = 0, block = blockIdx.x;
    while (blockIdx.x >= plan.shares[index].end_block) block = blockIdx.x - plan.shares[index++].end_block;
    const Part& part = op.parts[index];
    const Matrix& matrix = part.weights;
    const Share& share = plan.shares[index];

    const uint32_t first_row = blockIdx.y * plan.rows_a_block, rows = min(plan.rows_a_block, op.rows - first_row);
    const Operand operand = operand_for(matrix.format, rows, matrix.inputs, dynamic_shared());
    float* partials = reinterpret_cast<float*>(operand.data + plan.operand_bytes);
    uint8_t* room = operand.data + plan.operand_bytes + plan.partial_bytes;

    uint32_t strip = block * share.strips_a_block;
    const uint32_t end = min(strip + share.strips_a_block, divide_up(matrix.outputs, STRIP_ROWS));
    const auto fetch_round = [&](uint32_t from, uint32_t room_bytes) {
        const uint32_t bytes = from < end ? min(share.strips_a_round, end - from) * matrix.strip_bytes : 0;
        return fetch_weights(matrix.data + size_t(from) * matrix.strip_bytes, bytes, room, room_bytes);
    };
    const uint8_t* weights = fetch_round(strip, plan.room_bytes);
    wait_for_inputs();
    operand.fill(op.input + size_t(first_row) * matrix.inputs, matrix.inputs);

    for (; strip < end; strip += share.strips_a_round) {
        finish_fetching();
        const uint8_t* next = fetch_round(strip + share.strips_a_round, 0);
        const uint32_t strips = min(share.strips_a_round, end - strip);
        share.split.multiply_all(partials, {weights, matrix.format, operand.tiles, 0, operand.tiles}, strips,
                                 matrix.strip_bytes, operand);
        // Each row has its own two warps.
        const uint32_t row = threadIdx.x / (THREADS / ROW_TILE), first_output = strip * STRIP_ROWS;
        const uint32_t outputs = row < rows ? min(strips * STRIP_ROWS, matrix.outputs - first_output) : 0;
        for (uint32_t output = threadIdx.x % (THREADS / ROW_TILE); output < outputs; output += THREADS / ROW_TILE)
            sink(part, op.residual, first_row + row, first_output + output,
                 share.split.sum(partials, output, row, rows));
        weights = next;
    }
}

/// A matrix with few strips needs all of a block's warps on each; a tall one is quicker with longer segments.
Split split_of(const Matrix& matrix) {
    const uint32_t tiles = divide_up(matrix.inputs, TILE_WIDTH);
    return Split::into(matrix.outputs <= 4096 ? WARPS : min(divide_up(tiles, 5), WARPS), tiles);
}

/// Gives each part its blocks, so that the busiest has as little to do as `blocks` allow.
void share_out(Plan& plan, const Project& op, uint32_t blocks) {
    // Decoding a tile takes about as long as reading this many bytes.
    constexpr double TILE_COST = 600;
    const auto cost = [](const Matrix& m) { return m.strip_bytes + TILE_COST * divide_up(m.inputs, TILE_WIDTH); };
    double total = 0;
    for (uint32_t i = 0; i < op.part_count; ++i)
        total += cost(op.parts[i].weights) * divide_up(op.parts[i].weights.outputs, STRIP_ROWS);
    for (double budget = total / blocks;; budget *= 1.01) {
        uint32_t used = 0;
        for (uint32_t i = 0; i < op.part_count; ++i) {
            const Matrix& matrix = op.parts[i].weights;
            const uint32_t strips = max(uint32_t(budget / cost(matrix)), 1u);
            used += divide_up(divide_up(matrix.outputs, STRIP_ROWS), strips);
            plan.shares[i] = {used, strips, 0, split_of(matrix)};
        }
        if (used <= blocks) return;
    }
}

}  // namespace

void project_generated(const Project& op, Launch& launch) {
    if (op.rows == 0) return;
    Plan plan{};
    share_out(plan, op, max(launch.multiprocessors, op.part_count));
    const auto largest = [&](auto measure) {
        uint32_t most = 0;
        for (uint32_t i = 0; i < op.part_count; ++i) most = max(most, measure(op.parts[i].weights, plan.shares[i]));
        return most;
    };
    const auto operand_bytes = [&](uint32_t rows) {
        return largest([&](const Matrix& m, Share&) { return operand_for(m.format, rows, m.inputs).bytes(); });
    };
    const uint32_t rows = plan.rows_a_block = rows_that_fit(
        op.rows, [&](uint32_t rows) { return operand_bytes(rows) + Split{1, WARPS}.partial_bytes(1, rows); });
    plan.operand_bytes = operand_bytes(rows);

    // What all blocks prefetch for two rounds has to stay in L2, which is 4 MB on the smallest cards.
    const uint32_t round_bytes = launch.architecture == 90 ? 176 * 1024 : 48 * 1024;
    const uint32_t spare = (launch.architecture >= 80 ? AMPERE_SHARED_BYTES : TURING_SHARED_BYTES) - plan.operand_bytes;
    plan.partial_bytes = largest([&](const Matrix& matrix, Share& share) {
        const bool long_range = share.strips_a_block * matrix.strip_bytes > 2 * round_bytes;
        const uint32_t strips = min((long_range ? round_bytes / 2 : round_bytes) / matrix.strip_bytes,
                                    spare / share.split.partial_bytes(1, rows));
        // Whole turns of the warps, so that none idles at the barrier.
        const uint32_t turn = max(WARPS / share.split.segments, 1u);
        share.strips_a_round = strips >= share.strips_a_block ? share.strips_a_block : max(strips / turn * turn, turn);
        if (share.split.partial_bytes(share.strips_a_round, rows) > spare) share.strips_a_round = 1;
        return share.split.partial_bytes(share.strips_a_round, rows);
    });
    const uint32_t other_bytes = plan.operand_bytes + plan.partial_bytes;
    if (op.rows <= rows)
        plan.room_bytes = largest([&](const Matrix& matrix, Share& share) {
            return weight_room(launch, share.strips_a_round * matrix.strip_bytes, other_bytes);
        });
    const dim3 grid(plan.shares[op.part_count - 1].end_block, divide_up(op.rows, rows));
    start(launch, project, {grid, THREADS, other_bytes + plan.room_bytes}, op, plan);
}
