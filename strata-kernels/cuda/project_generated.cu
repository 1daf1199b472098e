// Several matrices times the same generated rows, in one launch.
//
// There is about one block for each multiprocessor. It takes a range of one matrix's strips, sized so that all blocks
// end together, and quantises the input for itself while its weights arrive.
#include "panel.cuh"
#include "residual_generated.cuh"

namespace {

constexpr uint32_t THREADS = 512, WARPS = THREADS / WARP;

struct Share {
    uint32_t end_block;
    uint32_t strips_a_block;
    Held held;
};

struct Plan {
    Share shares[MAX_PARTS];
    uint32_t rows_a_block;
    /// Strips between barriers.
    uint32_t strips_a_round;
    /// With the codebook that follows it.
    uint32_t operand_bytes;
};

template <FormatSet SET>
__global__ __launch_bounds__(THREADS, 1) void project(const __grid_constant__ Project op,
                                                      const __grid_constant__ Plan plan) {
    uint32_t index = 0, block = blockIdx.x;
    while (blockIdx.x >= plan.shares[index].end_block) block = blockIdx.x - plan.shares[index++].end_block;
    const Part& part = op.parts[index];
    const Matrix& matrix = part.weights;
    const Share& share = plan.shares[index];

    const uint32_t first_row = blockIdx.y * plan.rows_a_block, rows = min(plan.rows_a_block, op.rows - first_row);
    const Operand operand = operand_for(matrix.format, rows, matrix.inputs, dynamic_shared());
    float* partials = reinterpret_cast<float*>(operand.data + plan.operand_bytes);

    const uint32_t first_strip = block * share.strips_a_block;
    const uint32_t strips = min(share.strips_a_block, divide_up(matrix.outputs, STRIP_ROWS) - first_strip);
    const Codebook codebook = Codebook::copy<SET>(matrix.format, operand.bytes());
    Panel panel{matrix.data + size_t(first_strip) * matrix.strip_bytes,
                matrix.format,
                codebook,
                matrix.strip_bytes,
                0,
                share.held};
    if (const uint32_t strip = WARPS - 1 - warp_index(); strip < strips && threadIdx.x % WARP == 0)
        share.held.send_for(strip, panel.data + strip * matrix.strip_bytes);
    const RowTeam team = RowTeam::of<THREADS>(rows);
    wait_for_inputs();
    operand.copy_from(team, op.input + size_t(first_row) * matrix.inputs, matrix.inputs);

    for (uint32_t done = 0; done < strips; done += plan.strips_a_round) {
        __syncthreads();
        panel.strips = min(plan.strips_a_round, strips - done);
        panel.multiply<SET, WARPS>(operand, partials);
        panel.data += panel.strips * matrix.strip_bytes;

        const uint32_t first_output = (first_strip + done) * STRIP_ROWS;
        const uint32_t outputs = team.row < rows ? min(panel.strips * STRIP_ROWS, matrix.outputs - first_output) : 0;
        const size_t row = first_row + team.row, start = row * matrix.outputs + first_output;
#pragma unroll 1
        for (uint32_t output = team.member; output < outputs; output += team.size) {
            StreamValues streams{};
            if (part.sink == SINK_RESIDUAL)
                streams = StreamValues::load(op.residual, row, first_output + output, matrix.outputs);
            const float value = Panel::sum(operand, partials, output, team.row);
            if (part.sink == SINK_ACTIVATIONS) static_cast<__half*>(part.output)[start + output] = to_activation(value);
            if (part.sink == SINK_FLOATS) static_cast<float*>(part.output)[start + output] = value;
            if (part.sink == SINK_RESIDUAL) streams.add(op.residual, matrix.outputs, value);
        }
    }
}

/// Roughly the cycles that a tile keeps a scheduler busy, or waiting for its bytes when the memory is.
double tile_cost(Format format) {
    const TileLayout layout = layout_of(format);
    const double reading = 0.3 * STRIP_ROWS * (4 * layout.code_words + layout.scale_bytes);
    if (layout.coding == Coding::VECTORS) return 300;
    return layout.coding == Coding::LEVELS || format == FORMAT_Q3_K ? max(reading, 150.) : reading;
}

/// Gives each part its blocks, so that the busiest has as little to do as `blocks` allow.
void share_out(Plan& plan, const Project& op, uint32_t blocks) {
    double total = 0;
    for (uint32_t i = 0; i < op.part_count; ++i)
        total += tile_cost(op.parts[i].weights.format) * divide_up(op.parts[i].weights.outputs, STRIP_ROWS);
    for (double budget = total / blocks;; budget *= 1.01) {
        uint32_t used = 0;
        for (uint32_t i = 0; i < op.part_count; ++i) {
            const Matrix& matrix = op.parts[i].weights;
            const uint32_t all = divide_up(matrix.outputs, STRIP_ROWS);
            const uint32_t count = divide_up(all, max(uint32_t(budget / tile_cost(matrix.format)), 1u));
            plan.shares[i] = {used += count, divide_up(all, count)};
        }
        if (used <= blocks) return;
    }
}

}  // namespace

void project_generated(const Project& op, Launch& launch) {
    if (op.rows == 0) return;
    Plan plan{};
    // Tiles of rows run side by side, so that a block quantises once and the tiles share weights through L2.
    share_out(plan, op, max(launch.multiprocessors / divide_up(op.rows, ROW_TILE), op.part_count));
    const auto largest = [&](auto measure) {
        uint32_t most = 0;
        for (uint32_t i = 0; i < op.part_count; ++i) most = max(most, measure(op.parts[i].weights, plan.shares[i]));
        return most;
    };
    const auto operand_bytes = [&](uint32_t rows) {
        return largest([&](const Matrix& m, Share&) {
            return operand_for(m.format, rows, m.inputs).bytes() + Codebook::bytes(m.format);
        });
    };
    const uint32_t tiles = divide_up(op.parts[0].weights.inputs, TILE_WIDTH);
    const uint32_t rows = plan.rows_a_block = rows_that_fit(
        launch, op.rows, [&](uint32_t rows) { return operand_bytes(rows) + Panel::partial_bytes(1, tiles, rows); });
    plan.operand_bytes = operand_bytes(rows);

    const uint32_t spare = portable_shared_bytes(launch) - plan.operand_bytes;
    const uint32_t fitting = min(spare / Panel::partial_bytes(1, tiles, rows), 32u);
    const uint32_t strips = largest([](const Matrix&, Share& share) { return share.strips_a_block; });
    // Eight strips of the usual width are whole turns of the warps, so none idles at the barrier.
    plan.strips_a_round = strips <= fitting ? strips : fitting >= 8 ? fitting / 8 * 8 : fitting;
    const uint32_t own_bytes =
        divide_up(plan.operand_bytes + Panel::partial_bytes(plan.strips_a_round, tiles, rows), 128) * 128;

    // Only the first strips are held: the input would queue behind any that had not come by the end of the wait.
    constexpr uint32_t HELD_STRIPS = 2, HELD_LIMIT = 168 * 1024;
    const bool holds = strips <= plan.strips_a_round && op.rows <= rows;
    const uint32_t shared_bytes = largest([&](const Matrix& matrix, Share& share) {
        share.held = Held::within(launch, own_bytes, holds ? HELD_LIMIT : 0, matrix.strip_bytes,
                                  min(share.strips_a_block, HELD_STRIPS));
        return share.held.end();
    });
    const dim3 grid(plan.shares[op.part_count - 1].end_block, divide_up(op.rows, rows));
    FormatSet formats = 0;
    for (uint32_t i = 0; i < op.part_count; ++i) formats |= set_of(op.parts[i].weights.format);
    constexpr FormatSet PLAIN = set_of(FORMAT_F16, FORMAT_Q8_0), SMALL = set_of(FORMAT_F16) | COMMONEST;
    constexpr FormatSet MEDIUM = SMALL | COMMON, LARGE = MEDIUM | set_of(FORMAT_IQ3_S);
    const auto kernel =
        smallest_kernel<PLAIN, SMALL, MEDIUM, LARGE>(formats, [&]<FormatSet SET>() { return project<SET>; });
    start(launch, kernel, {grid, THREADS, shared_bytes}, op, plan);
}
