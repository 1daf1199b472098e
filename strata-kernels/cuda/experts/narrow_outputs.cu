// The second step of the experts for a few generated rows. A block makes one strip of every expert's output, so it can
// add them up too. If the host has still to answer, that takes a further launch.
#include "experts/from_host.cuh"
#include "experts/narrow.cuh"
#include "experts/tile_plan.cuh"
#include "matmul/strip.cuh"
#include "residual/add.cuh"

namespace narrow {
namespace {

/// A thread adds up one value of one row.
constexpr uint32_t VALUES = ROW_TILE * STRIP_ROWS, LEAST_WARPS = VALUES / WARP, MOST_WARPS = 16;
static_assert(TilePlan::MAX_ENTRIES <= VALUES, "a thread copies one entry and one term");

/// One value of a row: its routed experts' by rank, and then its shared expert's.
template <typename Output>
DEVICE float combine(const Experts& op, const Term* terms, Output output, float shared_weight, float shared) {
    float2 factors[MAX_ACTIVE_EXPERTS];
#pragma unroll
    for (uint32_t rank = 0; rank < MAX_ACTIVE_EXPERTS; ++rank)
        factors[rank] = {terms[min(rank, op.active - 1)].weight, __half2float(output(min(rank, op.active - 1)))};
    float total = 0.f;
#pragma unroll
    for (uint32_t rank = 0; rank < MAX_ACTIVE_EXPERTS; ++rank)
        if (rank < op.active) total = fmaf(factors[rank].x, factors[rank].y, total);
    return fmaf(shared_weight, shared, total);
}

/// Each warp has a *buffer* in shared memory, for a strip and then its operand. The first warp's also suits the shared
/// expert. If the sizes are zero, both are read in place.
struct Buffers {
    uint32_t start;
    uint32_t first_bytes;
    uint32_t other_bytes;

    __host__ __device__ uint32_t offset(uint32_t warp) const {
        return start + (warp ? first_bytes + (warp - 1) * other_bytes : 0);
    }
};

struct Memory {
    /// The shared expert's comes first.
    Entry entries[1 + TilePlan::MAX_ENTRIES];
    Term terms[ROW_TILE * MAX_ACTIVE_EXPERTS];
    __half outputs[ROW_TILE][MAX_ACTIVE_EXPERTS][STRIP_ROWS];
    float shared_outputs[ROW_TILE][STRIP_ROWS];
    /// The products leave no registers for these.
    StreamValues streams[VALUES];
    float shared_weights[VALUES];
};

/// A warp takes one entry at a *turn*. If the host has still to answer, the first block collects its outputs, and the
/// others store theirs among those and in `shared_outputs`.
template <FormatSet SET>
__global__ __launch_bounds__(MOST_WARPS* WARP, 2) void expert_output(const __grid_constant__ Experts op,
                                                                     const __grid_constant__ Work work,
                                                                     const Buffers buffers, float* shared_outputs) {
    __shared__ Memory memory;
    const bool awaits_host = op.tiers.mailbox;
    if (awaits_host && blockIdx.x == 0) return collect_from_host(op, blockIdx.y == 0);
    const RowTile tile{op, work, blockIdx.y};
    const uint32_t strip = blockIdx.x - awaits_host, rows = tile.rows(), warp = warp_index(), warps = blockDim.x / WARP;

    // Read what the previous launch has published, and what was final before it began.
    if (threadIdx.x == 0) memory.entries[0] = {op.shared_down.data, (1u << rows) - 1};
    if (threadIdx.x < work.entries_a_tile) copy_async(memory.entries + 1 + threadIdx.x, &tile.entry(threadIdx.x));
    if (threadIdx.x < rows * op.active) copy_async(memory.terms + threadIdx.x, tile.terms() + threadIdx.x);
    commit_copies();
    const Codebook codebook = Codebook::copy_pair<SET>(op.down.format, op.shared_down.format, false, 0);
    const uint32_t own_row = threadIdx.x / STRIP_ROWS, within = threadIdx.x % STRIP_ROWS;
    const uint32_t window_row = tile.first_row() + own_row, column = strip * STRIP_ROWS + within;
    const bool has_value = own_row < rows && column < op.width;
    float shared_logit = 0.f;
    StreamValues streams{};
    if (has_value)
        shared_logit = op.shared_logit[window_row],
        streams = StreamValues::load(op.residual, window_row, column, op.width);
    wait_for_copies<0>();
    __syncthreads();  // Shows the entries, the terms and the codebooks.

    // Call for the weights.
    const bool is_buffered = buffers.other_bytes;
    uint8_t* const buffer = dynamic_shared() + buffers.offset(warp);
    const auto has_turn = [&](uint32_t turn) { return turn <= work.entries_a_tile && memory.entries[turn].rows; };
    const auto strip_bytes = [&](uint32_t turn) { return turn ? op.down.strip_bytes : op.shared_down.strip_bytes; };
    const auto strip_of = [&](uint32_t turn) {
        return memory.entries[turn].blob + ((turn ? op.down.offset : 0) + strip * strip_bytes(turn));
    };
    // The previous launch may still be fetching an expert.
    if (op.tiers.defers_fetches && op.tiers.plan->fetch_count) wait_for_launches();
    if (is_buffered && has_turn(warp)) start_strip_copy(buffer, strip_of(warp), strip_bytes(warp));
#pragma unroll 1
    for (uint32_t turn = is_buffered ? warp + warps : warp; has_turn(turn); turn += warps)
        prefetch(strip_of(turn), strip_bytes(turn), threadIdx.x % WARP, WARP);
    if (has_value) memory.shared_weights[threadIdx.x] = sigmoid(shared_logit), memory.streams[threadIdx.x] = streams;
    wait_for_inputs();

    // Multiply.
#pragma unroll 1
    for (uint32_t turn = warp; has_turn(turn); turn += warps) {
        const Entry entry = memory.entries[turn];
        Operand operand = turn ? tile.hidden(turn - 1) : tile.shared_hidden();
        if (is_buffered) {
            __syncwarp();  // Every lane has read the previous turn's buffer.
            if (turn != warp) start_strip_copy(buffer, strip_of(turn), strip_bytes(turn));
            operand.start_copy(buffer + strip_bytes(turn), entry.rows);
            operand.data = buffer + strip_bytes(turn);
            commit_copies();
            wait_for_copies<0>();
            __syncwarp();  // Shows the other lanes' copies.
        }
        // The real hidden width is ten tiles.
        multiply_strip<SET, 10>(
            is_buffered ? buffer : strip_of(turn), turn ? op.down.format : op.shared_down.format,
            turn ? codebook : codebook.second<SET>(op.down.format, op.shared_down.format), operand, entry.rows,
            [&](uint32_t row, uint32_t pair, float2 sums) {
                if (turn)
                    reinterpret_cast<uint32_t*>(memory.outputs[row][entry.ranks >> 4 * row & 15])[pair] =
                        pack_halves(sums.x, sums.y);
                else
                    reinterpret_cast<float2*>(memory.shared_outputs[row])[pair] = sums;
            });
    }
    __syncthreads();  // Every expert's outputs are written.
    if (!has_value) return;

    // Add up. A prompt has the host's outputs already.
    const Term* terms = memory.terms + own_row * op.active;
    const auto output = [&](uint32_t rank) -> __half& { return memory.outputs[own_row][rank][within]; };
    const float shared = memory.shared_outputs[own_row][within];
    if (op.tiers.host_outputs)
#pragma unroll 1
        for (uint32_t rank = 0; rank < op.active; ++rank) {
            const __half* from_host = terms[rank].from_host;
            if (from_host && !awaits_host) output(rank) = from_host[column];
            if (!from_host && awaits_host)
                op.tiers.collected[(size_t(window_row) * op.active + rank) * op.width + column] = output(rank);
        }
    if (awaits_host)
        shared_outputs[size_t(window_row) * op.width + column] = shared;
    else
        StreamValues(memory.streams[threadIdx.x])
            .add(op.residual, op.width, combine(op, terms, output, memory.shared_weights[threadIdx.x], shared));
}

constexpr uint32_t COMBINE_THREADS = 256;

__global__ __launch_bounds__(COMBINE_THREADS) void combine_with_host(const __grid_constant__ Experts op,
                                                                     const Term* terms, const float* shared_outputs) {
    // The next launch may start at once: the previous one writes only scratch, which it will not read before its wait.
    release_next_launch();
    const uint32_t row = blockIdx.x, own = blockIdx.y * COMBINE_THREADS + threadIdx.x, column = min(own, op.width - 1);
    const StreamValues streams = StreamValues::load(op.residual, row, column, op.width);
    const float shared_weight = sigmoid(op.shared_logit[row]);
    const __half* outputs = op.tiers.collected + size_t(row) * op.active * op.width + column;
    wait_for_inputs();
    const float total = combine(
        op, terms + row * op.active, [&](uint32_t rank) { return outputs[rank * op.width]; }, shared_weight,
        shared_outputs[size_t(row) * op.width + column]);
    if (own < op.width) streams.add(op.residual, op.width, total);
}

}  // namespace

void add_outputs(const Experts& op, const Work& work, Launch& launch) {
    constexpr uint32_t STATIC_BYTES = sizeof(Memory) + FEW_STATIC_BYTES;
    const uint32_t codebook_bytes = Codebook::pair_bytes(op.down.format, op.shared_down.format);
    Buffers buffers{codebook_bytes, 0, op.down.strip_bytes + work.hidden_bytes};
    buffers.first_bytes = max(buffers.other_bytes, op.shared_down.strip_bytes + work.shared_hidden_bytes);
    // Only Hopper has the room for two blocks with enough buffers.
    const auto fits = [&](uint32_t warps) {
        return blocks_that_fit(launch.architecture, 2, buffers.offset(warps) + STATIC_BYTES) == 2;
    };
    uint32_t warps = std::clamp(work.entries_a_tile + 1, LEAST_WARPS, MOST_WARPS);
    if (launch.architecture != 90 || !fits(min(warps, MOST_WARPS / 2))) buffers = {codebook_bytes};
    while (buffers.other_bytes && !fits(warps)) --warps;

    const bool awaits_host = op.tiers.mailbox;
    float* shared_outputs = take_scratch<float>(launch, size_t(min(op.rows, MAX_PLACED_ROWS)) * op.width);
    const auto kernel = smallest_kernel<COMMON_DOWN>(set_of(op.down.format, op.shared_down.format),
                                                     [&]<FormatSet SET>() { return expert_output<SET>; });
    const dim3 grid(divide_up(op.width, STRIP_ROWS) + awaits_host, divide_up(op.rows, work.rows_a_tile));
    start(launch, kernel, {grid, warps * WARP, buffers.offset(warps), STATIC_BYTES}, op, work, buffers, shared_outputs);
    if (awaits_host)
        start(launch, combine_with_host, {dim3(op.rows, divide_up(op.width, COMBINE_THREADS)), COMBINE_THREADS}, op,
              work.terms, shared_outputs);
}

}  // namespace narrow
