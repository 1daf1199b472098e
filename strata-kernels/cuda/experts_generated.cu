// A mixture of experts for generated rows, in three launches: the plan, the experts' hidden values, and their outputs
// with the combine. Rows go in tiles of eight, and an expert that several rows of a tile chose is read once.
#include "host_experts.cuh"
#include "routing.cuh"
#include "strip.cuh"

namespace {

constexpr uint32_t MAX_ENTRIES = ROW_TILE * MAX_ACTIVE_EXPERTS;

/// An expert that a tile of rows needs.
struct __align__(16) Entry {
    const uint8_t* blob;
    /// A bit for each row that chose it. Zero past the last entry.
    uint32_t rows;
    /// Four bits for each row: the expert's rank there.
    uint32_t ranks;
};

struct TilePlan {
    Entry entries[MAX_ENTRIES];
    float weights[ROW_TILE][MAX_ACTIVE_EXPERTS];
};

struct Work {
    TilePlan* plans;
    /// An operand for each entry of each tile.
    uint8_t* hidden;
    uint32_t hidden_bytes;
    uint32_t rows_a_tile;
    uint32_t entries_a_tile;
};

/// What every kernel knows of its block's tile of rows.
struct RowTile {
    uint32_t first_row;
    uint32_t rows;
    TilePlan& plan;

    DEVICE RowTile(const Experts& op, const Work& work)
        : first_row(blockIdx.y * work.rows_a_tile),
          rows(min(work.rows_a_tile, op.rows - first_row)),
          plan(work.plans[blockIdx.y]) {}

    DEVICE Operand hidden(const Experts& op, const Work& work, uint32_t entry) const {
        uint8_t* data = work.hidden + (size_t(blockIdx.y) * work.entries_a_tile + entry) * work.hidden_bytes;
        return operand_for(op.down.format, rows, op.hidden, data);
    }
};

/// A warp routes each row; then each choice that no earlier row shares becomes an entry.
__global__ __launch_bounds__(ROW_TILE* WARP) void plan_experts(const __grid_constant__ Experts op, const Work work) {
    __shared__ const uint8_t* blobs[MAX_EXPERTS];
    __shared__ uint32_t rows_of[MAX_EXPERTS], ranks_of[MAX_EXPERTS], new_entries[ROW_TILE];
    const RowTile tile(op, work);
    const uint32_t row = threadIdx.x / WARP, rank = threadIdx.x % WARP;
    for (uint32_t expert = threadIdx.x; expert < op.count; expert += blockDim.x)
        blobs[expert] = op.blobs[expert], rows_of[expert] = ranks_of[expert] = 0;
    __syncthreads();
    // After a `Place` the logits are long final, so this runs while its experts are fetched.
    if (!op.tiers.plan) wait_for_inputs();

    const bool chose = row < tile.rows && rank < op.active;
    Choice choice{};
    if (row < tile.rows) choice = route(op.logits + size_t(tile.first_row + row) * op.count, op.count, op.active);
    if (chose) {
        atomicOr(&rows_of[choice.expert], 1u << row);
        atomicOr(&ranks_of[choice.expert], rank << 4 * row);
        tile.plan.weights[row][rank] = choice.weight;
    }
    __syncthreads();
    const bool is_new = chose && blobs[choice.expert] && uint32_t(__ffs(rows_of[choice.expert])) == row + 1;
    const uint32_t new_ranks = __ballot_sync(~0u, is_new);
    if (rank == 0) new_entries[row] = __popc(new_ranks);
    __syncthreads();
    uint32_t entry = __popc(new_ranks & ((1u << rank) - 1)), count = 0;
#pragma unroll
    for (uint32_t other = 0; other < ROW_TILE; ++other)
        count += new_entries[other], entry += other < row ? new_entries[other] : 0;
    if (is_new) tile.plan.entries[entry] = {blobs[choice.expert], rows_of[choice.expert], ranks_of[choice.expert]};
    if (count + threadIdx.x < work.entries_a_tile) tile.plan.entries[count + threadIdx.x] = {};
    if (op.tiers.plan) wait_for_inputs();
}

constexpr uint32_t TILE_STRIPS = TILE_WIDTH / STRIP_ROWS, HIDDEN_THREADS = 2 * TILE_STRIPS * WARP;

/// A block makes 64 hidden values of one entry at a time, which is one 8-bit block a row: a strip of gate or up for
/// each warp.
__global__ __launch_bounds__(HIDDEN_THREADS, 3) void expert_hidden(const __grid_constant__ Experts op, const Work work,
                                                                   const uint32_t up_operand_offset) {
    __shared__ __align__(16) float sums[2][ROW_TILE][TILE_WIDTH];
    if (is_collector(op)) return collect_from_host(op);
    const RowTile tile(op, work);
    const uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, is_up = warp / TILE_STRIPS;
    const ExpertMatrix& matrix = is_up ? op.up : op.gate;

    // The input was final before the plan began.
    const __half* input = op.input + size_t(tile.first_row) * op.width;
    for (uint32_t second = 0; second <= (up_operand_offset != 0); ++second)
        operand_for((second ? op.up : op.gate).format, tile.rows, op.width,
                    dynamic_shared() + second * up_operand_offset)
            .fill(input, op.width);
    const Operand operand =
        operand_for(matrix.format, tile.rows, op.width, dynamic_shared() + is_up * up_operand_offset);
    wait_for_inputs();

    const uint32_t blocks = divide_up(op.hidden, TILE_WIDTH), items = work.entries_a_tile * blocks;
    const auto entry_of = [&](uint32_t item) { return item < items ? tile.plan.entries[item / blocks] : Entry{}; };
    // Null if the warp has no strip of that item.
    const auto fetch = [&](const Entry& entry, uint32_t item) -> const uint8_t* {
        const uint32_t strip = item % blocks * TILE_STRIPS + warp % TILE_STRIPS;
        if (!entry.rows || strip * STRIP_ROWS >= op.hidden) return nullptr;
        const uint8_t* weights = entry.blob + matrix.offset + strip * matrix.strip_bytes;
        prefetch(weights, matrix.strip_bytes, lane, WARP);
        return weights;
    };
    Entry entry = entry_of(blockIdx.x), next = entry_of(blockIdx.x + gridDim.x);
    const uint8_t* weights = fetch(entry, blockIdx.x);
    for (uint32_t item = blockIdx.x; entry.rows; item += gridDim.x) {
        // Orders the operand before its first use, and the last item's sums before they are overwritten.
        __syncthreads();
        if (weights)
            multiply({weights, matrix.format, operand.tiles, 0, operand.tiles}, operand, entry.rows,
                     [&](uint32_t row) { return sums[is_up][row] + warp % TILE_STRIPS * STRIP_ROWS; });
        weights = fetch(next, item + gridDim.x);
        __syncthreads();
        if (threadIdx.x < ROW_TILE * BLOCK_LANES) {
            const uint32_t row = threadIdx.x / BLOCK_LANES, at = 8 * (threadIdx.x % BLOCK_LANES);
            const uint32_t column = item % blocks * TILE_WIDTH + at;
            const bool chose = entry.rows >> row & 1;
            Octet hidden{};
            if (chose && column < op.hidden) {
                const Octet gate = load_octet(sums[0][row] + at), up = load_octet(sums[1][row] + at);
#pragma unroll
                for (int i = 0; i < 8; ++i) hidden.values[i] = silu(gate.values[i]) * up.values[i];
            }
            tile.hidden(op, work, item / blocks).put(row, column / 8, hidden, chose);
        }
        entry = next, next = entry_of(item + 2 * gridDim.x);
    }
}

constexpr uint32_t OUTPUT_THREADS = 384, OUTPUT_WARPS = OUTPUT_THREADS / WARP;

/// A block makes one strip of every entry's output, a warp for each, and combines them.
__global__ __launch_bounds__(OUTPUT_THREADS, 2) void expert_output(const __grid_constant__ Experts op,
                                                                   const Work work) {
    __shared__ __align__(16) float outputs[ROW_TILE][MAX_ACTIVE_EXPERTS + 1][STRIP_ROWS];
    __shared__ Entry entries[MAX_ENTRIES + 1];
    __shared__ float weights[ROW_TILE][MAX_ACTIVE_EXPERTS];
    const RowTile tile(op, work);
    const uint32_t strip = blockIdx.x, warp = threadIdx.x / WARP;
    const Matrix& shared = op.shared_down;

    // Everything but the routed experts' hidden values was final before the previous launch began.
    const size_t offset = op.down.offset + size_t(strip) * op.down.strip_bytes;
    if (threadIdx.x < work.entries_a_tile) {
        const Entry entry = entries[threadIdx.x] = tile.plan.entries[threadIdx.x];
        if (entry.rows) prefetch(entry.blob + offset, op.down.strip_bytes, 0, 1);
    }
    if (const uint32_t row = threadIdx.x / MAX_ACTIVE_EXPERTS, rank = threadIdx.x % MAX_ACTIVE_EXPERTS;
        row < tile.rows && rank < op.active)
        weights[row][rank] = tile.plan.weights[row][rank];
    const uint8_t* shared_strip = shared.data + size_t(strip) * shared.strip_bytes;
    prefetch(shared_strip, shared.strip_bytes, threadIdx.x, OUTPUT_THREADS);
    const Operand shared_hidden = operand_for(shared.format, tile.rows, shared.inputs, dynamic_shared());
    shared_hidden.fill<1>(
        [&](uint32_t row, uint32_t index) {
            if (8 * index >= shared.inputs) return Octet{};
            const size_t at = size_t(tile.first_row + row) * shared.inputs + 8 * index;
            Octet hidden = load_octet(op.shared_gate + at);
            const Octet up = load_octet(op.shared_up + at);
#pragma unroll
            for (int i = 0; i < 8; ++i) hidden.values[i] = fast_silu(hidden.values[i]) * up.values[i];
            return hidden;
        },
        [](uint32_t, uint32_t, const Octet& hidden) { return hidden; });
    const uint32_t row = threadIdx.x / STRIP_ROWS, output = threadIdx.x % STRIP_ROWS;
    const float shared_weight = row < tile.rows ? sigmoid(op.shared_logit[tile.first_row + row]) : 0.f;
    const uint32_t from_host = row < tile.rows ? host_ranks(op, tile.first_row + row) : 0;
    __syncthreads();

    // Turn 0 is the shared expert, whose warp need not wait. One call of `multiply` serves all, for the code's size.
    for (uint32_t turn = warp; turn <= work.entries_a_tile; turn += OUTPUT_WARPS) {
        Span span{shared_strip, shared.format, shared_hidden.tiles, 0, shared_hidden.tiles};
        Operand operand = shared_hidden;
        Entry entry{nullptr, (1u << tile.rows) - 1, 0};
        if (turn) {
            entry = entries[turn - 1];
            if (!entry.rows) break;
            operand = tile.hidden(op, work, turn - 1);
            span = {entry.blob + offset, op.down.format, operand.tiles, 0, operand.tiles};
            wait_for_inputs();
        }
        multiply(span, operand, entry.rows,
                 [&](uint32_t row) { return outputs[row][turn ? entry.ranks >> 4 * row & 15 : MAX_ACTIVE_EXPERTS]; });
    }
    wait_for_inputs();
    __syncthreads();

    if (row >= tile.rows || strip * STRIP_ROWS + output >= op.width) return;
    float total = 0.f;
    for (uint32_t rank = 0; rank < op.active; ++rank) {
        const __half routed = from_host >> rank & 1
                                  ? collected(op, tile.first_row + row, rank)[strip * STRIP_ROWS + output]
                                  : to_activation(outputs[row][rank][output]);
        total = fmaf(weights[row][rank], __half2float(routed), total);
    }
    total = fmaf(shared_weight, outputs[row][MAX_ACTIVE_EXPERTS][output], total);
    add_to_residual(op.residual, tile.first_row + row, strip * STRIP_ROWS + output, op.width, total);
}

}  // namespace

void experts_generated(const Experts& op, Launch& launch) {
    if (op.rows == 0) return;
    // Gate and up share an operand unless only one of them is quantised.
    const auto up_offset = [&](uint32_t rows) {
        return is_float(op.gate.format) == is_float(op.up.format) ? 0
                                                                  : operand_for(op.gate.format, rows, op.width).bytes();
    };
    const auto input_bytes = [&](uint32_t rows) {
        return up_offset(rows) + operand_for(op.up.format, rows, op.width).bytes();
    };
    const auto shared_bytes = [&](uint32_t rows) {
        return operand_for(op.shared_down.format, rows, op.shared_down.inputs).bytes();
    };
    constexpr uint32_t STATIC_BYTES = 12 * 1024;
    const uint32_t rows = rows_that_fit(
        op.rows, [&](uint32_t rows) { return max(input_bytes(rows), shared_bytes(rows)) + STATIC_BYTES; });
    const uint32_t tiles = divide_up(op.rows, rows);

    Work work{};
    work.rows_a_tile = rows;
    work.entries_a_tile = min(rows * op.active, op.count);
    work.hidden_bytes = operand_for(op.down.format, rows, op.hidden).bytes();
    work.plans = take_scratch<TilePlan>(launch, tiles);
    work.hidden = take_scratch<uint8_t>(launch, size_t(tiles) * work.entries_a_tile * work.hidden_bytes);

    const uint32_t items = work.entries_a_tile * divide_up(op.hidden, TILE_WIDTH);
    const uint32_t hidden_blocks = min(items, divide_up(2 * launch.multiprocessors, tiles));
    start(launch, plan_experts, {dim3(1, tiles), ROW_TILE * WARP}, op, work);
    start(launch, expert_hidden, {with_collector(op, dim3(hidden_blocks, tiles)), HIDDEN_THREADS, input_bytes(rows)},
          op, work, up_offset(rows));
    start(launch, expert_output, {dim3(divide_up(op.width, STRIP_ROWS), tiles), OUTPUT_THREADS, shared_bytes(rows)}, op,
          work);
}
