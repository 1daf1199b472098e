// The first step of the experts for a few generated rows: it routes them, and makes the experts' hidden values.
#include "experts/from_host.cuh"
#include "experts/narrow.cuh"
#include "experts/pcie.cuh"
#include "experts/tile_plan.cuh"
#include "matmul/strip.cuh"

namespace narrow {
namespace {

/// A *piece* is 64 hidden values of one expert, which are one tile of `down`'s input. A *subblock* makes one at a time,
/// with a strip of gate or up for each warp.
constexpr uint32_t TILE_STRIPS = TILE_WIDTH / STRIP_ROWS, WARPS = 2 * TILE_STRIPS, THREADS = WARPS * WARP;
static_assert(WARPS == ROW_TILE, "each row has a warp to route it and to finish its piece");

/// A multiprocessor has one block, so that its subblocks share the operand, the codebook and the routing.
constexpr uint32_t most_subblocks(uint32_t architecture) { return architecture == 90 ? 3 : 2; }
constexpr uint32_t SUBBLOCKS = most_subblocks(ARCHITECTURE);

/// The shared memory through which a warp brings its strips. Hopper keeps some back to spread a codebook. A draft
/// layer's long strips come a few at a time, so they get longer rings at the price of a subblock.
__host__ __device__ constexpr uint32_t ring_bytes(uint32_t architecture, FormatSet formats) {
    if (architecture != 90) return architecture >= 80 ? 3584 : 0;
    return formats == set_of(FORMAT_Q8_0) ? 10880 : formats & CODEBOOK_FORMATS ? 5280 : 6912;
}

struct HiddenShape {
    /// Where things lie in shared memory, after gate's operand.
    uint32_t up_operand;
    uint32_t codebooks;
    uint32_t rings;
    /// The pieces of a routed and of the shared expert.
    uint32_t pieces;
    uint32_t shared_pieces;
    /// The first blocks carry out any deferred fetches, and the next publishes. Then come those of the shared expert,
    /// and those of the routed ones.
    uint32_t fetchers;
    uint32_t shared_blocks;
    uint32_t routed_blocks;
    /// The strips of `down` that each warp calls into L2.
    uint32_t down_share;
    /// Whether all the chosen experts' last matrices can wait in L2.
    bool prefetches;
    /// Whether the routed experts' codebook is spread over the banks.
    bool spreads;
};

/// Writes the plan's entries and the rows' terms.
DEVICE void publish(const RowTile& tile, const TilePlan& plan, uint32_t own_entry) {
    __shared__ uint32_t ranks[TilePlan::MAX_ENTRIES];
    const Experts& op = tile.op;
    const uint32_t row = warp_index(), rank = threadIdx.x % WARP;
    if (threadIdx.x < TilePlan::MAX_ENTRIES) ranks[threadIdx.x] = 0;
    __syncthreads();  // The ranks are cleared before any is set.
    if (own_entry != TilePlan::NO_ENTRY) atomicOr(&ranks[own_entry], rank << row * 4);
    __syncthreads();  // Every row's ranks are set.
    if (const uint32_t entry = threadIdx.x; entry < tile.work.entries_a_tile)
        tile.entry(entry) = entry < plan.count ? Entry{plan.blobs[entry], plan.rows[entry], ranks[entry]} : Entry{};
    if (row < tile.rows()) {
        const size_t window_row = tile.first_row() + row;
        const Choice choice = route<ROW_TILE>(op.logits + window_row * op.count, op.count, op.active);
        if (rank < op.active)
            tile.terms()[row * op.active + rank] = {choice.weight, host_output(op, window_row, rank, choice.expert)};
    }
    __threadfence();
    __syncthreads();  // Every thread's writes have reached L2 before the next launch may start.
    release_next_launch();
}

template <FormatSet SET>
__global__ __launch_bounds__(SUBBLOCKS* THREADS, 1) void expert_hidden(const __grid_constant__ Experts op,
                                                                       const __grid_constant__ Work work,
                                                                       const HiddenShape shape) {
    constexpr uint32_t RING_BYTES = ring_bytes(ARCHITECTURE, SET);
    __shared__ __align__(16) float sums_of[SUBBLOCKS][2][ROW_TILE][TILE_WIDTH];
    __shared__ TilePlan plan;
    const uint32_t warps = blockDim.x / WARP, own_block = blockIdx.x - shape.fetchers;
    if (blockIdx.x < shape.fetchers) {
        wait_for_inputs();
        const bool is_down_last = op.down.offset > max(op.gate.offset, op.up.offset);
        if (blockIdx.y == 0)
            fetch_all(*op.tiers.plan, is_down_last ? op.down.offset : op.tiers.plan->blob_bytes,
                      blockIdx.x * warps + warp_index(), shape.fetchers * warps);
        return;
    }
    const RowTile tile{op, work, blockIdx.y};
    const uint32_t subblock = warp_index() / WARPS, subblocks = warps / WARPS, rows = tile.rows();
    const uint32_t warp = warp_index() % WARPS, lane = threadIdx.x % WARP, is_up = warp / TILE_STRIPS;
    const bool publishes = own_block == 0, is_shared = own_block - 1 < shape.shared_blocks;
    const Format gate_format = is_shared ? op.shared_gate.format : op.gate.format;
    const Format up_format = is_shared ? op.shared_up.format : op.up.format, format = is_up ? up_format : gate_format;
    if (const uint32_t expert = (own_block * blockDim.x + threadIdx.x) * 4; expert < op.count)
        prefetch_sector(op.blobs + expert);
    plan.clear();
    __syncthreads();  // Shows the cleared plan.

    // Quantise the rows, whose input was final before the router began. The first subblock will route them, so it
    // leaves this to any others. Gate and up share an operand if they take the same form of input.
    const uint32_t up_operand = input_form<SET>(gate_format) == input_form<SET>(up_format) ? 0 : shape.up_operand;
    if (const uint32_t first = subblocks > 1; subblock >= first) {
        const RowTeam team = RowTeam::of(rows, first * THREADS, (subblocks - first) * THREADS);
#pragma unroll 1
        for (uint32_t second = 0; second <= (up_operand != 0); ++second)
            operand_for<SET>(second ? up_format : gate_format, rows, op.width, dynamic_shared() + second * up_operand)
                .copy_from(team, op.input + size_t(tile.first_row()) * op.width, op.width);
    }
    const Operand operand = operand_for<SET>(format, rows, op.width, dynamic_shared() + is_up * up_operand);
    Codebook codebook = SET & CODEBOOK_FORMATS && shape.spreads && !is_shared
                            ? Codebook::spread<SET>(format, shape.codebooks)
                            : Codebook::copy_pair<SET>(gate_format, up_format, is_up, shape.codebooks);
    // After that choice the compiler no longer knows that the table is in shared memory.
    codebook.memory = dynamic_shared();

    // Route them. The shared expert needs no routing, so it waits only before it writes.
    uint32_t count = 1, fetches = 0;
    if (!publishes) release_next_launch();
    if (is_shared) {
        __syncthreads();  // Shows the operands and the codebooks, as the plan's barriers do.
    } else {
        wait_for_launches();
        if (op.tiers.defers_fetches) fetches = op.tiers.plan->fetch_count;
        const uint32_t own_entry = plan.make(op, tile.first_row(), rows);
        if (publishes) return publish(tile, plan, own_entry);
        count = plan.count;
    }

    // Multiply, and gate. Experts that are being fetched wait for a second pass.
    auto& sums = sums_of[subblock];
    const uint32_t blocks = is_shared ? shape.shared_blocks : shape.routed_blocks;
    const uint32_t block = own_block - 1 - (is_shared ? 0 : shape.shared_blocks);
    const uint32_t pieces = is_shared ? shape.shared_pieces : shape.pieces;
    const uint32_t width = is_shared ? op.shared_gate.outputs : op.hidden;
    const Matrix& shared = is_up ? op.shared_up : op.shared_gate;
    const ExpertMatrix& matrix = is_up ? op.up : op.gate;
    bool is_second_pass = false, has_waiting = false;
    for (uint32_t index = block + subblock * blocks;; index += subblocks * blocks) {
        if (index >= count * pieces) {
            if (is_second_pass || !has_waiting) break;
            wait_for_fronts(*op.tiers.plan, shape.fetchers * warps);
            index = block + subblock * blocks, is_second_pass = true;
        }
        const uint32_t entry = index / pieces, piece = index % pieces, strip = piece * TILE_STRIPS + warp % TILE_STRIPS;
        const uint32_t offset = is_shared ? strip * shared.strip_bytes : matrix.offset + strip * matrix.strip_bytes;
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
                [&](uint32_t row, uint32_t pair, float2 values) {
                    reinterpret_cast<float2*>(sums[is_up][row] + warp % TILE_STRIPS * STRIP_ROWS)[pair] = values;
                });
        // The memory would otherwise idle until the next launch has a place.
        if (shape.prefetches && !is_shared && !is_second_pass) {
            const uint32_t strips = divide_up(op.width, STRIP_ROWS), bytes = op.down.strip_bytes;
            const uint32_t first = min((piece * WARPS + warp) * shape.down_share, strips);
            prefetch(blob + op.down.offset + first * bytes, min(shape.down_share, strips - first) * bytes, lane, WARP);
        }
        if (is_shared) wait_for_launches();
        sync_some<THREADS>(1 + subblock);  // Gates and ups are written.
        const float2 gate = reinterpret_cast<const float2*>(sums[0][warp])[lane];
        const float2 up = reinterpret_cast<const float2*>(sums[1][warp])[lane];
        sync_some<THREADS>(1 + subblock);  // The next piece overwrites them.
        if (choosers >> warp & 1) {
            const float2 hidden{silu(gate.x) * up.x, silu(gate.y) * up.y};
            (is_shared ? tile.shared_hidden() : tile.hidden(entry))
                .put_tile(warp, piece, piece * TILE_WIDTH + 2 * lane < width ? hidden : float2{});
        }
    }
}

/// Places the operands of so many rows, and then the codebooks.
HiddenShape lay_out(const Experts& op, uint32_t rows) {
    const auto bytes = [&](Format format) { return operand_for(format, rows, op.width).bytes(); };
    const uint32_t up_operand = max(bytes(op.gate.format), bytes(op.shared_gate.format));
    const auto end = [&](Format gate, Format up) {
        return (input_form(gate) == input_form(up) ? 0 : up_operand) + bytes(up);
    };
    const uint32_t codebooks = max(end(op.gate.format, op.up.format), end(op.shared_gate.format, op.shared_up.format));
    return {up_operand, codebooks,
            codebooks + max(Codebook::pair_bytes(op.gate.format, op.up.format),
                            Codebook::pair_bytes(op.shared_gate.format, op.shared_up.format))};
}

Work take_work(const Experts& op, uint32_t rows, Launch& launch) {
    const size_t tiles = divide_up(op.rows, rows);
    Work work{rows, min(rows * op.active, op.count)};
    work.hidden_bytes = operand_for(op.down.format, rows, op.hidden).bytes();
    work.shared_hidden_bytes = operand_for(op.shared_down.format, rows, op.shared_down.inputs).bytes();
    work.entries = take_scratch<Entry>(launch, tiles * work.entries_a_tile);
    work.terms = take_scratch<Term>(launch, size_t(op.rows) * op.active);
    work.hidden = take_scratch<uint8_t>(launch, tiles * work.entries_a_tile * work.hidden_bytes);
    work.shared_hidden = take_scratch<uint8_t>(launch, tiles * work.shared_hidden_bytes);
    return work;
}

}  // namespace
}  // namespace narrow

void experts_narrow(const Experts& op, Launch& launch) {
    using namespace narrow;
    if (op.rows == 0) return;
    const uint32_t architecture = launch.architecture;
    const bool on_hopper = architecture == 90;
    const auto [kernel, rings_bytes] = smallest_kernel < set_of(FORMAT_Q8_0), COMMONEST, COMMON,
                        COMMON | CODEBOOK_FORMATS >
                                     (set_of(op.gate.format, op.up.format, op.shared_gate.format, op.shared_up.format),
                                      [&]<FormatSet SET>() {
                                          return std::pair(&expert_hidden<SET>, WARPS * ring_bytes(architecture, SET));
                                      });
    const uint32_t static_bytes = 5504 + most_subblocks(architecture) * 2 * ROW_TILE * TILE_WIDTH * sizeof(float);
    // Hopper's larger rings have no call on what other cards offer.
    const uint32_t fixed_bytes = static_bytes + (on_hopper ? 0 : rings_bytes);
    const uint32_t rows =
        rows_that_fit(launch, op.rows, [&](uint32_t rows) { return lay_out(op, rows).rings + fixed_bytes; });
    const uint32_t tiles = divide_up(op.rows, rows);
    const Work work = take_work(op, rows, launch);

    HiddenShape shape = lay_out(op, rows);
    shape.pieces = divide_up(op.hidden, TILE_WIDTH);
    shape.shared_pieces = divide_up(op.shared_gate.outputs, TILE_WIDTH);
    // The block that publishes soon makes way for another, but only a small card gains by waiting for that.
    const uint32_t most_pieces = work.entries_a_tile * shape.pieces;
    shape.fetchers = op.tiers.defers_fetches ? std::clamp(launch.multiprocessors / 8, 2u, 12u) : 0;
    const uint32_t others = shape.fetchers + on_hopper, room = max(launch.multiprocessors / tiles, others + 2) - others;
    shape.shared_blocks = min(shape.shared_pieces, divide_up(room, op.active + 2));
    shape.routed_blocks = min(most_pieces, room - shape.shared_blocks);
    shape.down_share = divide_up(divide_up(op.width, STRIP_ROWS), shape.pieces * WARPS);
    shape.prefetches = op.rows <= 4;

    uint32_t subblocks = min(most_subblocks(architecture), divide_up(most_pieces, shape.routed_blocks));
    const auto fits = [&](uint32_t rings) {
        const uint32_t bytes = rings + subblocks * rings_bytes + static_bytes;
        return taken_shared_bytes(architecture, bytes) <= multiprocessor_shared_bytes(architecture);
    };
    while (subblocks > 1 && !fits(shape.rings)) --subblocks;
    shape.spreads = on_hopper && op.gate.format == op.up.format && Codebook::can_spread(op.gate.format) &&
                    fits(shape.codebooks + Codebook::SPREAD_BYTES);
    if (shape.spreads) shape.rings = shape.codebooks + Codebook::SPREAD_BYTES;
    start(launch, kernel,
          {dim3(shape.fetchers + 1 + shape.shared_blocks + shape.routed_blocks, tiles), subblocks * THREADS,
           one_block_each(launch, shape.rings + subblocks * rings_bytes, static_bytes), static_bytes},
          op, work, shape);
    add_outputs(op, work, launch);
}
