// A mixture of experts for a few generated rows, in three launches: the experts' hidden values, their outputs, and the
// combine. Rows go in tiles of eight, and an expert that several rows of a tile chose is read once.
#include "experts/from_host.cuh"
#include "experts/pcie.cuh"
#include "experts/tile_plan.cuh"
#include "matmul/strip.cuh"
#include "residual/add.cuh"

#ifndef FDIV
#define FDIV 6
#define FMAX 16u
#endif
namespace {

/// What the second launch needs of a `TilePlan`'s entry.
struct __align__(16) Entry {
    const uint8_t* blob;
    /// A bit for each row that chose it. Zero past the last entry.
    uint32_t rows;
    /// Four bits for each row: the expert's rank there.
    uint32_t ranks;
};

/// What passes between the launches.
struct Work {
    uint32_t rows_a_tile;
    uint32_t entries_a_tile;
    Entry* entries;
    /// An operand for each entry of each tile, and one for each tile's shared expert.
    uint8_t* hidden;
    uint8_t* shared_hidden;
    uint32_t hidden_bytes;
    uint32_t shared_hidden_bytes;
    /// [row][rank][width] and [row][width].
    __half* outputs;
    float* shared_outputs;
};

/// A tile of rows, and its part of the `Work`.
struct RowTile {
    const Experts& op;
    const Work& work;
    uint32_t index;

    DEVICE uint32_t first_row() const { return index * work.rows_a_tile; }

    DEVICE uint32_t rows() const { return min(work.rows_a_tile, op.rows - first_row()); }

    DEVICE Entry& entry(uint32_t entry) const { return work.entries[index * work.entries_a_tile + entry]; }

    DEVICE Operand hidden(uint32_t entry) const {
        uint8_t* data = work.hidden + size_t(index * work.entries_a_tile + entry) * work.hidden_bytes;
        return operand_for(op.down.format, rows(), op.hidden, data);
    }

    DEVICE Operand shared_hidden() const {
        uint8_t* data = work.shared_hidden + size_t(index) * work.shared_hidden_bytes;
        return operand_for(op.shared_down.format, rows(), op.shared_down.inputs, data);
    }
};

constexpr uint32_t TILE_STRIPS = TILE_WIDTH / STRIP_ROWS, WARPS = 2 * TILE_STRIPS, THREADS = WARPS * WARP;
static_assert(WARPS == ROW_TILE, "each row has a warp to route it and to finish its block");

/// Writes the plan's entries, for the next launch.
DEVICE void publish(const RowTile& tile, const TilePlan& plan, uint32_t own_entry) {
    __shared__ uint32_t ranks[TilePlan::MAX_ENTRIES];
    if (threadIdx.x < TilePlan::MAX_ENTRIES) ranks[threadIdx.x] = 0;
    __syncthreads();  // The ranks are cleared before any is set.
    if (own_entry != TilePlan::NO_ENTRY) atomicOr(&ranks[own_entry], threadIdx.x % WARP << threadIdx.x / WARP * 4);
    __syncthreads();  // Every row's ranks are set.
    if (const uint32_t entry = threadIdx.x; entry < tile.work.entries_a_tile)
        tile.entry(entry) = entry < plan.count ? Entry{plan.blobs[entry], plan.rows[entry], ranks[entry]} : Entry{};
}

/// The shared memory through which a block's warps bring their strips.
constexpr uint32_t rings_bytes(uint32_t architecture) {
    return architecture == 90 ? 72 * 1024 : architecture >= 80 ? 56 * 1024 : 0;
}
constexpr uint32_t RINGS_BYTES = rings_bytes(ARCHITECTURE);

struct HiddenShape {
    /// Where things lie in shared memory, after gate's operand.
    uint32_t up_operand;
    uint32_t codebooks;
    uint32_t rings;
    /// The first thread blocks, which carry out the fetches that were deferred.
    uint32_t fetchers;
    /// Blocks of 64 in a routed and in the shared expert's hidden values.
    uint32_t blocks;
    uint32_t shared_blocks;
    /// The entries that the blocks' first subblocks take at a time.
    uint32_t entries_at_once;
    /// Whether all the chosen experts' last matrices can wait in L2.
    bool prefetches;
};

/// A *subblock* makes 64 hidden values of one entry at a time, which is one tile of `down`'s input: a strip of gate or
/// up for each warp. An entry takes about as long however many are in progress, so two subblocks to a block let Hopper
/// start all of a tile's at once. The first blocks after the fetchers take the shared expert, and the last one publishes.
template <FormatSet SET, uint32_t SUBBLOCKS>
DEVICE void make_hidden(const Experts& op, const Work& work, const HiddenShape& shape) {
    constexpr uint32_t RING_BYTES = RINGS_BYTES / (SUBBLOCKS * WARPS);
    __shared__ __align__(16) float sums_of[SUBBLOCKS][2][ROW_TILE][TILE_WIDTH];
    __shared__ TilePlan plan;
    const uint32_t fetching_warps = shape.fetchers * SUBBLOCKS * WARPS, own_block = blockIdx.x - shape.fetchers;
    if (blockIdx.x < shape.fetchers) {
        wait_for_inputs();
        const bool is_down_last = op.down.offset > max(op.gate.offset, op.up.offset);
        if (blockIdx.y == 0)
            fetch_all(*op.tiers.plan, is_down_last ? op.down.offset : op.tiers.plan->blob_bytes,
                      blockIdx.x * SUBBLOCKS * WARPS + warp_index(), fetching_warps);
        return;
    }
    const RowTile tile{op, work, blockIdx.y};
    const uint32_t subblock = SUBBLOCKS == 1 ? 0 : warp_index() / WARPS;
    auto& sums = sums_of[subblock];
    const uint32_t warp = warp_index() % WARPS, lane = threadIdx.x % WARP, is_up = warp / TILE_STRIPS,
                   rows = tile.rows();
    const bool is_shared = own_block < shape.shared_blocks;
    const Format gate_format = is_shared ? op.shared_gate.format : op.gate.format;
    const Format up_format = is_shared ? op.shared_up.format : op.up.format, format = is_up ? up_format : gate_format;

    // Quantise the rows. The input was final before the router began. Gate and up share an operand if they take the
    // same form of input.
    if (const uint32_t expert = (own_block * THREADS + threadIdx.x) * 4; expert < op.count)
        prefetch_sector(op.blobs + expert);
    const uint32_t up_operand = input_blocks<SET>(gate_format) == input_blocks<SET>(up_format) ? 0 : shape.up_operand;
#pragma unroll 1
    for (uint32_t second = 0; second <= (up_operand != 0); ++second)
        operand_for<SET>(second ? up_format : gate_format, rows, op.width, dynamic_shared() + second * up_operand)
            .copy_from(RowTeam::of<SUBBLOCKS * THREADS>(rows), op.input + size_t(tile.first_row()) * op.width,
                       op.width);
    const Operand operand = operand_for<SET>(format, rows, op.width, dynamic_shared() + is_up * up_operand);
    const Codebook codebook = Codebook::copy_pair<SET>(gate_format, up_format, is_up, shape.codebooks);

    // Find this warp's strip, and its share of `down`.
    const uint32_t routed = own_block - shape.shared_blocks, first_entry = is_shared ? 0 : routed / shape.blocks;
    const uint32_t block = is_shared ? own_block : routed % shape.blocks,
                   strip = block * TILE_STRIPS + warp % TILE_STRIPS;
    const uint32_t width = is_shared ? op.shared_gate.outputs : op.hidden;
    const Matrix& shared = is_up ? op.shared_up : op.shared_gate;
    const ExpertMatrix& matrix = is_up ? op.up : op.gate;
    const uint32_t offset = is_shared ? strip * shared.strip_bytes : matrix.offset + strip * matrix.strip_bytes;
    const uint32_t down_strips = divide_up(op.width, STRIP_ROWS),
                   down_share = divide_up(down_strips, shape.blocks * WARPS);
    const uint32_t first_down = min((block * WARPS + warp) * down_share, down_strips);
    const uint32_t down_offset = op.down.offset + first_down * op.down.strip_bytes,
                   down_bytes = min(down_share, down_strips - first_down) * op.down.strip_bytes;
    plan.clear();
    __syncthreads();  // Shows the operands, the codebooks and the cleared plan.

    // Route the rows. The shared expert needs no routing, so it waits only before it writes.
    uint32_t count = 1, fetches = 0, own_entry = TilePlan::NO_ENTRY;
    if (!is_shared) {
        wait_for_inputs();
        if (op.tiers.defers_fetches) fetches = op.tiers.plan->fetch_count;
        own_entry = plan.make(op, tile.first_row(), rows);
        count = first_entry < shape.entries_at_once ? plan.count : 0;
    }

    // Multiply, and gate. The entries that are being fetched wait for a second pass.
    const uint32_t own_first = first_entry + subblock * shape.entries_at_once, step = SUBBLOCKS * shape.entries_at_once;
    bool is_second_pass = false, has_waiting = false;
    for (uint32_t entry = own_first;; entry += step) {
        if (entry >= count) {
            if (is_second_pass || !has_waiting) break;
            wait_for_fronts(*op.tiers.plan, fetching_warps);
            entry = own_first, is_second_pass = true;
        }
        const uint8_t* blob = is_shared ? shared.data : plan.blobs[entry];
        const uint32_t choosers = is_shared ? (1u << rows) - 1 : plan.rows[entry];
        if (fetches && is_fetched(op.tiers.plan, fetches, blob) != is_second_pass) {
            has_waiting = true;
            continue;
        }
        if (strip * STRIP_ROWS < width)
            multiply_strip_through_ring<SET, RING_BYTES>(
                blob + offset, format, codebook,
                dynamic_shared() + shape.rings + (subblock * WARPS + warp) * RING_BYTES, operand, choosers,
                // The memory would otherwise idle until the next launch has read its entry.
                [&] {
                    if (shape.prefetches && !is_shared && !is_second_pass) prefetch(blob + down_offset, down_bytes, lane, WARP);
                },
                [&](uint32_t row, uint32_t pair, float2 values) {
                    reinterpret_cast<float2*>(sums[is_up][row] + warp % TILE_STRIPS * STRIP_ROWS)[pair] = values;
                });
        if (is_shared) wait_for_inputs();
        sync_some<THREADS>(1 + subblock);  // Gates and ups are written.
        const float2 gate = reinterpret_cast<const float2*>(sums[0][warp])[lane];
        const float2 up = reinterpret_cast<const float2*>(sums[1][warp])[lane];
        sync_some<THREADS>(1 + subblock);  // The next entry overwrites them.
        if (choosers >> warp & 1) {
            const float2 hidden{silu(gate.x) * up.x, silu(gate.y) * up.y};
            (is_shared ? tile.shared_hidden() : tile.hidden(entry))
                .put_tile(warp, block, block * TILE_WIDTH + 2 * lane < width ? hidden : float2{});
        }
    }
    if (first_entry == shape.entries_at_once) publish(tile, plan, own_entry);
}

template <FormatSet SET, uint32_t SUBBLOCKS>
__global__ __launch_bounds__(SUBBLOCKS* THREADS, 2) void expert_hidden(const __grid_constant__ Experts op,
                                                                       const __grid_constant__ Work work,
                                                                       const HiddenShape shape) {
    if constexpr (SUBBLOCKS == 1 || ARCHITECTURE == 90) make_hidden<SET, SUBBLOCKS>(op, work, shape);
}

/// A warp makes one strip of one entry's output. Turn 0 is the shared expert. If the host may have experts, a turn
/// after the entries' collects them.
template <FormatSet SET>
__global__ __launch_bounds__(THREADS, 4) void expert_output(const __grid_constant__ Experts op,
                                                            const __grid_constant__ Work work) {
    if (blockIdx.z > work.entries_a_tile) return collect_from_host(op, blockIdx.x + blockIdx.y == 0);
    const RowTile tile{op, work, blockIdx.y};
    const uint32_t strip = blockIdx.x * WARPS + warp_index(), turn = blockIdx.z, first_row = tile.first_row();
    const Operand operand = turn ? tile.hidden(turn - 1) : tile.shared_hidden();
    const uint8_t* weights = op.shared_down.data + size_t(strip) * op.shared_down.strip_bytes;
    const bool inside = strip * STRIP_ROWS < op.width;
    if (!turn && inside) prefetch(weights, op.shared_down.strip_bytes, threadIdx.x % WARP, WARP);
    const Format format = turn ? op.down.format : op.shared_down.format;
    const Codebook codebook = Codebook::copy<SET>(format, 0);
    if (Codebook::bytes<SET>(format)) __syncthreads();  // Shows the codebook.
    wait_for_inputs();

    Entry entry{nullptr, (1u << operand.rows) - 1, 0};
    if (turn) {
        entry = tile.entry(turn - 1);
        weights = entry.blob + op.down.offset + strip * op.down.strip_bytes;
    }
    if (!inside || !entry.rows) return;
    // The real hidden width is ten tiles.
    multiply_strip<SET, 10>(
        weights, format, codebook, operand, entry.rows, [&](uint32_t row, uint32_t pair, float2 sums) {
            const uint32_t column = strip * STRIP_ROWS + 2 * pair;
            const size_t place =
                turn ? size_t(first_row + row) * op.active + (entry.ranks >> 4 * row & 15) : first_row + row;
            if (column >= op.width) return;
            if (turn)
                *reinterpret_cast<uint32_t*>(work.outputs + place * op.width + column) = pack_halves(sums.x, sums.y);
            else
                *reinterpret_cast<float2*>(work.shared_outputs + place * op.width + column) = sums;
        });
}

/// A thread adds up one value of one row. All but the experts' outputs was final before the previous launch began.
__global__ __launch_bounds__(THREADS) void combine_experts(const __grid_constant__ Experts op,
                                                           const __grid_constant__ Work work) {
    __shared__ float weights[MAX_ACTIVE_EXPERTS];
    // The next launch may start at once: the previous one writes only scratch, which it will not read before its wait.
    release_next_launch();
    const uint32_t row = blockIdx.x, own = blockIdx.y * THREADS + threadIdx.x, column = min(own, op.width - 1);
    const StreamValues streams = StreamValues::load(op.residual, row, column, op.width);
    const float shared_logit = op.shared_logit[row];
    if (warp_index() == 0) {
        const float weight = route<1>(op.logits + size_t(row) * op.count, op.count, op.active).weight;
        if (threadIdx.x < op.active) weights[threadIdx.x] = weight;
    }
    const float shared_weight = sigmoid(shared_logit);
    const __half* outputs = work.outputs + size_t(row) * op.active * op.width + column;
    __syncthreads();  // Shows the weights.
    wait_for_inputs();

    __half routed[MAX_ACTIVE_EXPERTS];
#pragma unroll
    for (uint32_t rank = 0; rank < MAX_ACTIVE_EXPERTS; ++rank)
        routed[rank] = outputs[min(rank, op.active - 1) * op.width];
    const float shared = work.shared_outputs[size_t(row) * op.width + column];
    float total = 0.f;
#pragma unroll
    for (uint32_t rank = 0; rank < MAX_ACTIVE_EXPERTS; ++rank)
        if (rank < op.active) total = fmaf(weights[rank], __half2float(routed[rank]), total);
    if (own < op.width) streams.add(op.residual, op.width, fmaf(shared_weight, shared, total));
}

}  // namespace

void experts_narrow(const Experts& op, Launch& launch) {
    if (op.rows == 0) return;
    const auto shape_for = [&](uint32_t rows) {
        const auto bytes = [&](Format format) { return operand_for(format, rows, op.width).bytes(); };
        const uint32_t up_operand = max(bytes(op.gate.format), bytes(op.shared_gate.format));
        const auto end = [&](Format gate, Format up) {
            return (input_blocks(gate) == input_blocks(up) ? 0 : up_operand) + bytes(up);
        };
        const uint32_t codebooks =
            max(end(op.gate.format, op.up.format), end(op.shared_gate.format, op.shared_up.format));
        return HiddenShape{up_operand, codebooks,
                           codebooks + max(Codebook::pair_bytes(op.gate.format, op.up.format),
                                           Codebook::pair_bytes(op.shared_gate.format, op.shared_up.format))};
    };
    constexpr uint32_t STATIC_BYTES = 11 * 1024;
    const uint32_t ring_bytes = rings_bytes(launch.architecture);
    // Hopper's larger rings have no call on what other cards offer.
    const uint32_t fixed_bytes = STATIC_BYTES + (launch.architecture == 90 ? 0 : ring_bytes);
    const uint32_t rows =
        rows_that_fit(launch, op.rows, [&](uint32_t rows) { return shape_for(rows).rings + fixed_bytes; });
    const uint32_t tiles = divide_up(op.rows, rows);

    Work work{rows, min(rows * op.active, op.count)};
    work.hidden_bytes = operand_for(op.down.format, rows, op.hidden).bytes();
    work.shared_hidden_bytes = operand_for(op.shared_down.format, rows, op.shared_down.inputs).bytes();
    work.entries = take_scratch<Entry>(launch, size_t(tiles) * work.entries_a_tile);
    work.hidden = take_scratch<uint8_t>(launch, size_t(tiles) * work.entries_a_tile * work.hidden_bytes);
    work.shared_hidden = take_scratch<uint8_t>(launch, size_t(tiles) * work.shared_hidden_bytes);
    work.shared_outputs = take_scratch<float>(launch, size_t(op.rows) * op.width);
    // The host's outputs are collected into their places among the others.
    work.outputs =
        op.tiers.mailbox ? op.tiers.collected : take_scratch<__half>(launch, size_t(op.rows) * op.active * op.width);

    HiddenShape shape = shape_for(rows);
    shape.blocks = divide_up(op.hidden, TILE_WIDTH);
    shape.shared_blocks = divide_up(op.shared_gate.outputs, TILE_WIDTH);
    // With several tiles the routed blocks run for so long that they need leave no room for the others.
    shape.fetchers = op.tiers.defers_fetches ? min(max(launch.multiprocessors / FDIV, 6u), FMAX) : 0;
    const uint32_t others = shape.fetchers + shape.shared_blocks + 1, kept = tiles == 1 ? others : 0;
    const uint32_t room = max(2 * launch.multiprocessors / tiles, kept) - kept;
    shape.entries_at_once = min(work.entries_a_tile, max(room / shape.blocks, 1u));
    shape.prefetches = op.rows <= 4;
    const bool two_subblocks = launch.architecture == 90 && shape.entries_at_once < work.entries_a_tile;
    const dim3 grid(shape.entries_at_once * shape.blocks + others, tiles);
    uint32_t shared_bytes = shape.rings + ring_bytes;
    if (grid.x * tiles <= launch.multiprocessors) shared_bytes = one_block_each(launch, shared_bytes, STATIC_BYTES / 2);
    const auto hidden_kernel = smallest_kernel<set_of(FORMAT_Q8_0), COMMONEST, COMMON>(
        set_of(op.gate.format, op.up.format, op.shared_gate.format, op.shared_up.format),
        [&]<FormatSet SET>() { return two_subblocks ? expert_hidden<SET, 2> : expert_hidden<SET, 1>; });
    const auto output_kernel = smallest_kernel<COMMON_DOWN>(set_of(op.down.format, op.shared_down.format),
                                                            [&]<FormatSet SET>() { return expert_output<SET>; });
    start(launch, hidden_kernel, {grid, two_subblocks ? 2 * THREADS : THREADS, shared_bytes}, op, work, shape);
    start(launch, output_kernel,
          {dim3(divide_up(op.width, WARPS * STRIP_ROWS), tiles, work.entries_a_tile + (op.tiers.mailbox ? 2 : 1)),
           THREADS, max(Codebook::bytes(op.down.format), Codebook::bytes(op.shared_down.format))},
          op, work);
    start(launch, combine_experts, {dim3(op.rows, divide_up(op.width, THREADS)), THREADS}, op, work);
}
