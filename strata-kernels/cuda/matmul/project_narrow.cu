// Several matrices times the same generated rows, in one launch.
//
// There is about one block for each multiprocessor. It takes a range of one matrix's strips, sized so that all blocks
// end together, and quantises the input for itself while its weights arrive.
#include <span>

#include "matmul/strip_range.cuh"
#include "residual/add.cuh"

namespace {

constexpr uint32_t THREADS = 512, WARPS = THREADS / WARP;

struct Share {
    uint32_t end_block;
    uint32_t strips_a_block;
    /// Strips between barriers.
    uint32_t strips_a_round;
    Preloaded preloaded;
};

struct Plan {
    Share shares[MAX_PARTS];
    uint32_t rows_a_block;
    uint32_t shared_bytes;
};

/// Shared memory holds the operand, its codebook, the partial sums and then any preloaded strips.
template <FormatSet SET, uint32_t SETS = 1>
__global__ __launch_bounds__(THREADS, 1) void project(const __grid_constant__ Project op,
                                                      const __grid_constant__ Plan plan) {
    uint32_t index = 0, block = blockIdx.x;
    while (blockIdx.x >= plan.shares[index].end_block) block = blockIdx.x - plan.shares[index++].end_block;
    const Part& part = op.parts[index];
    const Matrix& matrix = part.weights;
    const Share& share = plan.shares[index];

    const uint32_t first_row = blockIdx.y * plan.rows_a_block, rows = min(plan.rows_a_block, op.rows - first_row);
    const Operand operand = operand_for(matrix.format, rows, matrix.inputs, dynamic_shared(), SETS * ROW_TILE);
    float* partials = reinterpret_cast<float*>(operand.data + operand.bytes() + Codebook::bytes<SET>(matrix.format));

    const uint32_t first_strip = block * share.strips_a_block;
    const uint32_t strips = min(share.strips_a_block, divide_up(matrix.outputs, STRIP_ROWS) - first_strip);
    const Codebook codebook = Codebook::copy<SET>(matrix.format, operand.bytes());
    StripRange range{matrix.data + size_t(first_strip) * matrix.strip_bytes,
                     matrix.format,
                     codebook,
                     matrix.strip_bytes,
                     0,
                     share.preloaded};
    if (const uint32_t strip = WARPS - 1 - warp_index(); strip < strips && threadIdx.x % WARP == 0)
        share.preloaded.start_copy(strip, range.data + strip * matrix.strip_bytes);
    const RowTeam team = RowTeam::of<THREADS>(rows);
    wait_for_inputs();
    operand.copy_from(team, op.input + size_t(first_row) * matrix.inputs, matrix.inputs);

    for (uint32_t done = 0; done < strips; done += share.strips_a_round) {
        __syncthreads();
        range.strips = min(share.strips_a_round, strips - done);
        range.multiply<SET, WARPS, SETS>(operand, partials);
        range.data += range.strips * matrix.strip_bytes;

        const uint32_t first_output = (first_strip + done) * STRIP_ROWS;
        const uint32_t outputs = team.row < rows ? min(range.strips * STRIP_ROWS, matrix.outputs - first_output) : 0;
        const size_t row = first_row + team.row, start = row * matrix.outputs + first_output;
#pragma unroll 1
        for (uint32_t output = team.member; output < outputs; output += team.size) {
            StreamValues streams{};
            if (part.sink == SINK_RESIDUAL)
                streams = StreamValues::load(op.residual, row, first_output + output, matrix.outputs);
            const float value = StripRange::sum(operand, partials, output, team.row);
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

/// The shared memory for a matrix's operand and codebook, and for the partial sums of so many strips.
uint32_t working_bytes(const Matrix& matrix, uint32_t rows, uint32_t strips) {
    const Operand operand =
        operand_for(matrix.format, rows, matrix.inputs, nullptr, divide_up(rows, ROW_TILE) * ROW_TILE);
    return operand.bytes() + Codebook::bytes(matrix.format) + StripRange::partial_bytes(strips, operand.tiles, rows);
}

/// Cuts the work into blocks of `rows` rows, within `limit` bytes of shared memory. Those blocks run side by side, so
/// that each quantises once and they share weights through L2.
Plan make_plan(const Project& op, const Launch& launch, uint32_t rows, uint32_t limit) {
    Plan plan{.rows_a_block = rows};
    share_out(plan, op, max(launch.multiprocessors / divide_up(op.rows, max(rows, ROW_TILE)), op.part_count));
    for (uint32_t i = 0; i < op.part_count; ++i) {
        const Matrix& matrix = op.parts[i].weights;
        Share& share = plan.shares[i];
        uint32_t fitting = min(share.strips_a_block, 32u);
        while (fitting > 1 && working_bytes(matrix, rows, fitting) > limit) --fitting;
        // Eight strips of the usual width are whole turns of the warps, so none idles at the barrier.
        const bool is_one_round = fitting == share.strips_a_block;
        share.strips_a_round = is_one_round || fitting < 8 ? fitting : fitting / 8 * 8;
        // Only the first strips are preloaded: the input would queue behind any that had not come by the end of the
        // wait.
        constexpr uint32_t PRELOADED_STRIPS = 2, PRELOADED_LIMIT = 168 * 1024;
        share.preloaded =
            Preloaded::within(launch, divide_up(working_bytes(matrix, rows, share.strips_a_round), 128) * 128,
                              is_one_round && op.rows <= rows ? PRELOADED_LIMIT : 0, matrix.strip_bytes,
                              min(share.strips_a_block, PRELOADED_STRIPS));
        plan.shared_bytes = max(plan.shared_bytes, share.preloaded.end());
    }
    return plan;
}

/// Two tiles of rows in a block decode each weight half as often. That repays quantising twice as much only if the
/// block has many strips, and room to take several at a time.
bool repays_two_tiles(const Plan& plan, uint32_t parts) {
    bool repays = false;
    for (const Share& share : std::span(plan.shares, parts)) {
        if (share.strips_a_round < min(share.strips_a_block, 4u)) return false;
        repays |= share.strips_a_block >= 6;
    }
    return repays;
}

}  // namespace

void project_generated(const Project& op, Launch& launch) {
    if (op.rows == 0) return;
    const std::span parts(op.parts, op.part_count);
    const auto run = [&](auto kernel, const Plan& plan) {
        const dim3 grid(plan.shares[op.part_count - 1].end_block, divide_up(op.rows, plan.rows_a_block));
        start(launch, kernel, {grid, THREADS, plan.shared_bytes}, op, plan);
    };
    FormatSet formats = 0;
    for (const Part& part : parts) formats |= set_of(part.weights.format);
    constexpr FormatSet PLAIN = set_of(FORMAT_F16, FORMAT_Q8_0), SMALL = set_of(FORMAT_F16) | COMMONEST;
    constexpr FormatSet MEDIUM = SMALL | COMMON, LARGE = MEDIUM | set_of(FORMAT_IQ3_S);
    if (op.rows > ROW_TILE && !(formats & ~(LARGE | PLAIN))) {
        constexpr uint32_t HOPPER_LIMIT = 200 * 1024;
        const uint32_t limit = launch.architecture == 90 ? HOPPER_LIMIT : portable_shared_bytes(launch);
        if (const Plan plan = make_plan(op, launch, min(op.rows, 2 * ROW_TILE), limit);
            plan.shared_bytes <= limit && repays_two_tiles(plan, op.part_count))
            return run(project < LARGE | PLAIN, 2 >, plan);
    }
    const uint32_t rows = rows_that_fit(launch, op.rows, [&](uint32_t rows) {
        uint32_t most = 0;
        for (const Part& part : parts) most = max(most, working_bytes(part.weights, rows, 1));
        return most;
    });
    const Plan plan = make_plan(op, launch, rows, portable_shared_bytes(launch));
    run(smallest_kernel<PLAIN, SMALL, MEDIUM, LARGE>(formats, [&]<FormatSet SET>() { return project<SET>; }), plan);
}
