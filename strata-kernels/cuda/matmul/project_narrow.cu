// Several matrices times the same few generated rows, in one launch. More rows go as a stack of tiles.
//
// There is about one block for each multiprocessor. It takes a range of one matrix's strips, sized so that all blocks
// end together, and quantises the input for itself while its weights arrive.
#include <span>

#include "matmul/project.cuh"
#include "matmul/strip_range.cuh"
#include "residual/add.cuh"

namespace {

constexpr uint32_t THREADS = 512, WARPS = THREADS / WARP;

struct Share : StripShare {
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
template <FormatSet SET>
__global__ __launch_bounds__(THREADS, 1) void project(const __grid_constant__ Project op,
                                                      const __grid_constant__ Plan plan) {
    const OwnStrips own(op, plan.shares);
    const Part& part = op.parts[own.part];
    const Matrix& matrix = part.weights;
    const Share& share = plan.shares[own.part];

    const uint32_t first_row = blockIdx.y * plan.rows_a_block, rows = min(plan.rows_a_block, op.rows - first_row);
    const Operand operand = operand_for<SET>(matrix.format, rows, matrix.inputs, dynamic_shared());
    float* partials = reinterpret_cast<float*>(operand.data + operand.bytes() + Codebook::bytes<SET>(matrix.format));

    const uint32_t first_strip = own.first, strips = own.count;
    const Codebook codebook = Codebook::copy<SET>(matrix.format, operand.bytes());
    StripRange range{matrix.data + size_t(first_strip) * matrix.strip_bytes,
                     matrix.format,
                     codebook,
                     matrix.strip_bytes,
                     0,
                     share.preloaded};
    if (const uint32_t strip = WARPS - 1 - warp_index(); strip < strips && threadIdx.x % WARP == 0)
        share.preloaded.start_copy(strip, range.data + strip * matrix.strip_bytes);
    const RowTeam team = RowTeam::of(rows, 0, THREADS);
    wait_for_inputs();
    operand.copy_from(team, op.input + size_t(first_row) * matrix.inputs, matrix.inputs);

    for (uint32_t done = 0; done < strips; done += share.strips_a_round) {
        __syncthreads();  // The operand is whole, and the last round's sums have been read.
        range.strips = min(share.strips_a_round, strips - done);
        range.multiply<SET, WARPS>(operand, partials);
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

/// The shared memory for a matrix's operand and codebook, and for the partial sums of so many strips.
uint32_t working_bytes(const Matrix& matrix, uint32_t rows, uint32_t strips) {
    const Operand operand = operand_for(matrix.format, rows, matrix.inputs);
    return operand.bytes() + Codebook::bytes(matrix.format) + StripRange::partial_bytes(strips, operand.tiles, rows);
}

/// Cuts the work into blocks of `rows` rows, within `limit` bytes of shared memory. Those blocks run side by side, so
/// that each quantises once and they share weights through L2.
Plan make_plan(const Project& op, const Launch& launch, uint32_t rows, uint32_t limit) {
    Plan plan{.rows_a_block = rows};
    // A wide window's router leaves some room, in which the launch that routes its rows can start early.
    const uint32_t tiles = divide_up(op.rows, ROW_TILE),
                   room = launch.multiprocessors - (tiles > 2 ? launch.multiprocessors / 16 : 0);
    share_out(plan.shares, op, room / tiles,
              [&](uint32_t part, uint32_t strips) { return strips * tile_cost(op.parts[part].weights.format); });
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

}  // namespace

void project_narrow(const Project& op, Launch& launch) {
    if (op.rows == 0) return;
    const std::span parts(op.parts, op.part_count);
    const uint32_t rows = rows_that_fit(launch, op.rows, [&](uint32_t rows) {
        uint32_t most = 0;
        for (const Part& part : parts) most = max(most, working_bytes(part.weights, rows, 1));
        return most;
    });
    const Plan plan = make_plan(op, launch, rows, portable_shared_bytes(launch));
    const auto kernel =
        smallest_kernel<PLAIN, SMALL, MEDIUM, LARGE>(formats_of(op), [&]<FormatSet SET>() { return project<SET>; });
    const dim3 grid(plan.shares[op.part_count - 1].end_block, divide_up(op.rows, rows));
    start(launch, kernel, {grid, THREADS, plan.shared_bytes}, op, plan);
}
