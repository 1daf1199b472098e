// `Experts` for prompt rows. Rows are routed and sorted by expert into *slots*, and a block multiplies one *batch* of
// an expert's slots by 16 strips, on integer tensor cores.
//
// The order of an expert's slots is left to atomics, which is harmless: no result depends on its slot.
#include "host_experts.cuh"
#include "product.cuh"
#include "products.cuh"
#include "quantise.cuh"
#include "routing.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr uint32_t BATCH_ROWS = 64;
/// Strips that a warp multiplies, so that each activation it reads serves twice.
constexpr uint32_t WARP_STRIPS = 2;
constexpr uint32_t WARP_OUTPUTS = WARP_STRIPS * STRIP_ROWS, BLOCK_OUTPUTS = WARPS * WARP_OUTPUTS;
/// Tiles between two barriers, and how many such steps shared memory holds.
constexpr uint32_t STEP_TILES = 2, STAGES = 4;
constexpr uint32_t TILE_BYTES = BATCH_ROWS * TILE_WIDTH, RING_BYTES = STAGES * STEP_TILES * TILE_BYTES;

constexpr uint32_t SPAN = 2 * STRIP_ROWS;

struct Batch {
    const uint8_t* blob;
    uint32_t first_member;
    uint32_t first_slot;
    /// Zero past the last batch.
    uint32_t rows;
};

/// One of a row's experts, and the row's place among that expert's members.
struct Assignment {
    Choice choice;
    uint32_t place;
};

/// Rows of 8-bit blocks.
struct Blocks {
    uint8_t* codes;
    float* scales;
    uint32_t tiles;

    Blocks(Launch& launch, size_t rows, uint32_t width) : tiles(divide_up(width, TILE_WIDTH)) {
        codes = take_scratch<uint8_t>(launch, rows * tiles * TILE_WIDTH);
        scales = take_scratch<float>(launch, rows * tiles);
    }

    /// Quantises the octet that starts at `column`, if `active`. The whole warp calls it.
    DEVICE void put(size_t row, uint32_t column, const Octet& octet, bool active) const {
        const size_t block = row * tiles + column / TILE_WIDTH;
        quantise(octet, codes + block * TILE_WIDTH, scales + block, active && column / TILE_WIDTH < tiles);
    }
};

struct Workspace {
    Blocks input;
    Blocks hidden;
    Assignment* assignments;
    /// For each expert, room for every row's number.
    uint32_t* members;
    uint32_t* first_slots;
    Batch* batches;
    uint32_t batch_limit;
    /// By slot, with rows padded to `WARP_OUTPUTS`. Within such a span, place `4 g + 2 s + o` holds output `2 g + o`
    /// of strip `s`, so that a lane stores its four at once.
    Activation* outputs;
    float* shared_output;
};

/// A warp a row. `counts` are zero at the start.
__global__ void __launch_bounds__(THREADS) route_rows(Experts op, Workspace work, uint32_t* counts) {
    const uint32_t row = blockIdx.x * WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    wait_for_inputs();
    if (row >= op.rows) return;
    if (blockIdx.y == 0) {
        const Choice choice = route(op.logits + size_t(row) * op.count, op.count, op.active);
        if (lane >= op.active) return;
        const uint32_t place = atomicAdd(counts + choice.expert, 1u);
        work.members[size_t(choice.expert) * op.rows + place] = row;
        work.assignments[size_t(row) * op.active + lane] = {choice, place};
        return;
    }
    constexpr uint32_t AT_ONCE = 5, SWEEP = 8 * WARP;
    for (uint32_t first = 0; first < op.width; first += AT_ONCE * SWEEP) {
        Octet octets[AT_ONCE];
#pragma unroll
        for (uint32_t i = 0, column = first + 8 * lane; i < AT_ONCE; ++i, column += SWEEP)
            octets[i] = column < op.width ? load_octet(op.input + size_t(row) * op.width + column) : Octet{};
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; ++i) work.input.put(row, first + i * SWEEP + 8 * lane, octets[i], true);
    }
}

/// The sum of `value` over the block's earlier threads.
DEVICE uint64_t sum_before(uint64_t value, uint64_t& total) {
    __shared__ uint64_t warp_totals[MAX_EXPERTS / WARP];
    const uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    uint64_t sum = value;
    for (uint32_t distance = 1; distance < WARP; distance *= 2) {
        const uint64_t earlier = __shfl_up_sync(~0u, sum, distance);
        if (lane >= distance) sum += earlier;
    }
    if (lane == WARP - 1) warp_totals[warp] = sum;
    __syncthreads();
    total = 0;
    for (uint32_t other = 0; other < blockDim.x / WARP; ++other) {
        if (other == warp) sum += total;
        total += warp_totals[other];
    }
    return sum - value;
}

/// One block, a thread an expert. Leaves `counts` zero again.
__global__ void __launch_bounds__(MAX_EXPERTS) plan_batches(Experts op, Workspace work, uint32_t* counts) {
    const uint32_t expert = threadIdx.x;
    wait_for_inputs();
    const uint8_t* blob = expert < op.count ? op.blobs[expert] : nullptr;
    // An expert without a blob is the host's.
    const uint32_t count = blob ? counts[expert] : 0;
    counts[expert] = 0;
    // Slots are counted in the low half and batches in the high one.
    uint64_t total;
    const uint64_t before = sum_before(uint64_t(divide_up(count, BATCH_ROWS)) << 32 | count, total);
    work.first_slots[expert] = uint32_t(before);
    Batch* batch = work.batches + (before >> 32);
    for (uint32_t done = 0; done < count; done += BATCH_ROWS)
        *batch++ = {blob, expert * op.rows + done, uint32_t(before) + done, min(count - done, BATCH_ROWS)};
    for (uint32_t index = uint32_t(total >> 32) + threadIdx.x; index < work.batch_limit; index += blockDim.x)
        work.batches[index].rows = 0;
}

/// A batch's activations on their way through shared memory. Four threads copy each row. The scales are few, and are
/// all fetched at the start.
class BatchRows {
  public:
    static size_t shared_bytes(uint32_t tiles) { return RING_BYTES + tiles * BATCH_ROWS * sizeof(float); }

    /// `source_row` gives the row of `blocks` for a row of the batch.
    template <typename SourceRow>
    DEVICE BatchRows(const Blocks& blocks, uint32_t rows, SourceRow source_row) : tiles(blocks.tiles), rows(rows) {
        size_t first_blocks[PASSES];
#pragma unroll
        for (uint32_t pass = 0; pass < PASSES; ++pass) {
            first_blocks[pass] = size_t(source_row(min(my_row(pass), rows - 1))) * tiles;
            sources[pass] = blocks.codes + first_blocks[pass] * TILE_WIDTH + threadIdx.x % 4 * 16;
        }
#pragma unroll 1
        for (uint32_t step = 0; step < STAGES - 1; ++step) fetch(step * STEP_TILES);
#pragma unroll
        for (uint32_t pass = 0; pass < PASSES; ++pass) {
            // Of every 16 rows, a lane's four lie side by side.
            const uint32_t row = my_row(pass), place = (row & ~15) + (row & 6) * 2 + (row & 8) / 4 + row % 2;
#pragma unroll 5
            for (uint32_t tile = threadIdx.x % 4; tile < tiles && row < rows; tile += 4)
                all_scales()[tile * BATCH_ROWS + place] = blocks.scales[first_blocks[pass] + tile];
        }
    }

    /// The whole block calls it before reading each step, in ascending order.
    DEVICE void reach(uint32_t first_tile) {
        wait_for_copies<STAGES - 2>();
        // Shows everyone's copies, and frees the stage that is fetched next.
        __syncthreads();
        fetch(first_tile + (STAGES - 1) * STEP_TILES);
    }

    /// The lane's share of a tile's first eight rows. Each further eight follow `WARP` places on.
    DEVICE static const uint4* codes(uint32_t tile) { return place_of(tile) + threadIdx.x % WARP; }

    /// The lane's scales in a tile's first 16 rows. Each further 16 follow four places on.
    DEVICE static const float4* scales(uint32_t tile) {
        return reinterpret_cast<const float4*>(all_scales() + tile * BATCH_ROWS) + threadIdx.x % 4;
    }

    const uint32_t tiles;
    const uint32_t rows;

  private:
    static constexpr uint32_t PASSES = divide_up(4 * BATCH_ROWS, THREADS);

    DEVICE static uint32_t my_row(uint32_t pass) { return (pass * THREADS + threadIdx.x) / 4; }

    DEVICE static float* all_scales() { return reinterpret_cast<float*>(dynamic_shared() + RING_BYTES); }

    DEVICE static uint4* place_of(uint32_t tile) {
        return reinterpret_cast<uint4*>(dynamic_shared() + tile % (STAGES * STEP_TILES) * TILE_BYTES);
    }

    /// Past a row's last tile, a step reads into the next row or the scales, and nothing uses what it got.
    DEVICE void fetch(uint32_t first_tile) {
        uint4* const to = place_of(first_tile) + threadIdx.x;
#pragma unroll
        for (uint32_t pass = 0; pass < PASSES; ++pass) {
            if (first_tile < tiles && my_row(pass) < rows)
#pragma unroll
                for (uint32_t i = 0; i < STEP_TILES; ++i)
                    copy_async(to + i * 4 * BATCH_ROWS + pass * THREADS, sources[pass] + i * TILE_WIDTH);
            sources[pass] += STEP_TILES * TILE_WIDTH;
        }
        commit_copies();
    }

    const uint8_t* sources[PASSES];
};

/// `sums[n][s]` is the fragment of strip `s` and rows `8 n` to `8 n + 7`.
using Sums = float[BATCH_ROWS / 8][WARP_STRIPS][4];

/// Weights are called into L2 this many tiles at a time, one such stretch ahead.
constexpr uint32_t STRETCH_TILES = 10;

/// Lane `s` prefetches for strip `s`.
DEVICE void prefetch_stretch(const uint8_t* my_strip, uint32_t from, uint32_t to, uint32_t strip_bytes) {
    if (threadIdx.x % WARP < WARP_STRIPS && from < strip_bytes)
        prefetch(my_strip + from, min(to, strip_bytes) - from, 0, 1);
}

template <Format F>
DEVICE void multiply_strips(Sums& sums, const uint8_t* matrix, uint32_t strip_bytes, uint32_t first_strip,
                            uint32_t last_strip, BatchRows& activations) {
    constexpr uint32_t STRETCH_BYTES = STRETCH_TILES * Tile<F>::bytes;
    const uint32_t lane = threadIdx.x % WARP, tiles = activations.tiles;
    const auto strip = [&](uint32_t s) { return matrix + min(first_strip + s, last_strip) * strip_bytes; };
    __builtin_assume(__isGlobal(matrix));
    // Scales that several tiles share lie at the end.
    prefetch_stretch(strip(lane), tiles * Tile<F>::bytes, strip_bytes, strip_bytes);
    prefetch_stretch(strip(lane), 0, STRETCH_BYTES, strip_bytes);
    typename Tile<F>::Raw raw[WARP_STRIPS];
#pragma unroll
    for (uint32_t s = 0; s < WARP_STRIPS; ++s) raw[s] = Tile<F>::load(strip(s), 0, tiles, lane);
#pragma unroll 1
    for (uint32_t first = 0; first < tiles; first += STRETCH_TILES) {
        const uint32_t next = first * Tile<F>::bytes + STRETCH_BYTES;
        prefetch_stretch(strip(lane), next, next + STRETCH_BYTES, strip_bytes);
#pragma unroll 1
        for (uint32_t tile = first; tile < min(first + STRETCH_TILES, tiles); ++tile) {
            Codes weights[WARP_STRIPS];
#pragma unroll
            for (uint32_t s = 0; s < WARP_STRIPS; ++s) {
                weights[s] = Tile<F>::decode(raw[s], tile, lane);
                raw[s] = Tile<F>::load(strip(s), min(tile + 1, tiles - 1), tiles, lane);
            }
            if (tile % STEP_TILES == 0) activations.reach(tile);
            const uint4* const codes = activations.codes(tile);
            const float4* const all_scales = activations.scales(tile);
#pragma unroll
            for (uint32_t pair = 0; pair < BATCH_ROWS / 16; ++pair) {
                if (pair && 16 * pair >= activations.rows) break;
                const uint4 low = codes[2 * pair * WARP], high = codes[(2 * pair + 1) * WARP];
                const float4 scales = all_scales[4 * pair];
#pragma unroll
                for (uint32_t s = 0; s < WARP_STRIPS; ++s) {
                    accumulate<F>(sums[2 * pair][s], weights[s], low, {scales.x, scales.y});
                    accumulate<F>(sums[2 * pair + 1][s], weights[s], high, {scales.z, scales.w});
                }
            }
        }
    }
}

/// Half the warps hold gates and half hold ups. They meet in shared memory, half a batch at a time.
constexpr uint32_t MEETING_ROWS = 32, MEETING_PITCH = BLOCK_OUTPUTS + 8;

DEVICE void write_hidden(const Sums& sums, const Experts& op, const Blocks& hidden, const Batch& batch) {
    constexpr uint32_t OCTETS = BLOCK_OUTPUTS / 2 / 8;
    float(*meeting)[MEETING_PITCH] = reinterpret_cast<float(*)[MEETING_PITCH]>(dynamic_shared());
    const uint32_t warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const uint32_t within = threadIdx.x % OCTETS * 8, column = blockIdx.x * (BLOCK_OUTPUTS / 2) + within;
#pragma unroll
    for (uint32_t first = 0; first < BATCH_ROWS; first += MEETING_ROWS) {
        if (first >= batch.rows) break;
        // Whatever this memory held must have been read.
        __syncthreads();
#pragma unroll
        for (uint32_t i = 0; i < MEETING_ROWS / 4; ++i)
#pragma unroll
            for (uint32_t s = 0; s < WARP_STRIPS; ++s) {
                const float(&sum)[4] = sums[first / 8 + i / 2][s];
                *reinterpret_cast<float2*>(
                    &meeting[i / 2 * 8 + 2 * t + i % 2][warp * WARP_OUTPUTS + s * STRIP_ROWS + 2 * g]) = {
                    sum[i % 2], sum[i % 2 + 2]};
            }
        __syncthreads();
#pragma unroll 1
        for (uint32_t row = threadIdx.x / OCTETS; row < MEETING_ROWS && first + (row & ~3) < batch.rows;
             row += THREADS / OCTETS) {
            const Octet gate = load_octet(&meeting[row][within]),
                        up = load_octet(&meeting[row][BLOCK_OUTPUTS / 2 + within]);
            Octet product;
#pragma unroll
            for (int i = 0; i < 8; ++i)
                product.values[i] = column < op.hidden ? silu(gate.values[i]) * up.values[i] : 0.f;
            hidden.put(batch.first_slot + first + row, column, product, first + row < batch.rows);
        }
    }
}

DEVICE void write_outputs(const Sums& sums, const Experts& op, Activation* outputs, const Batch& batch) {
    const uint32_t pitch = divide_up(op.width, SPAN) * SPAN, t = threadIdx.x % 4;
#pragma unroll
    for (uint32_t s = 0; s < WARP_STRIPS; s += 2) {
        const uint32_t column =
            blockIdx.x * BLOCK_OUTPUTS + threadIdx.x / WARP * WARP_OUTPUTS + s * STRIP_ROWS + (threadIdx.x & 28);
        if (column >= pitch) return;
        Activation* const first = outputs + size_t(batch.first_slot + 2 * t) * pitch + column;
#pragma unroll
        for (uint32_t i = 0; i < BATCH_ROWS / 4; ++i) {
            const uint32_t row = i / 2 * 8 + i % 2;
            if (i % 4 == 0 && row >= batch.rows) break;
            const float(&low)[4] = sums[i / 2][s], (&high)[4] = sums[i / 2][s + 1];
            if (row + 2 * t < batch.rows)
                *reinterpret_cast<uint2*>(first + row * pitch) = {pack_halves(low[i % 2], low[i % 2 + 2]),
                                                                  pack_halves(high[i % 2], high[i % 2 + 2])};
        }
    }
}

/// Either stage of the experts: one kernel for both halves the code, which has a copy for each format.
__global__ void __launch_bounds__(THREADS, 2)
    multiply_batches(const __grid_constant__ Experts op, const __grid_constant__ Workspace work, bool down) {
    if (down && is_collector(op)) return collect_from_host(op);
    wait_for_inputs();
    const Batch batch = work.batches[blockIdx.y];
    if (batch.rows == 0) return;
    const uint32_t warp = __shfl_sync(~0u, threadIdx.x / WARP, 0);
    const ExpertMatrix& matrix = down ? op.down : warp < WARPS / 2 ? op.gate : op.up;
    const uint32_t first_strip =
        WARP_STRIPS * (down ? blockIdx.x * WARPS + warp : blockIdx.x * (WARPS / 2) + warp % (WARPS / 2));
    const uint32_t last_strip = ((down ? op.width : op.hidden) - 1) / STRIP_ROWS;
    BatchRows activations(down ? work.hidden : work.input, batch.rows, [&](uint32_t row) {
        return down ? batch.first_slot + row : work.members[batch.first_member + row];
    });
    // The sums live within a format's copy, so that a format that runs out of registers slows no other.
    dispatch_format(matrix.format, [&]<Format F>() {
        if constexpr (!is_float(F)) {
            Sums sums = {};
            multiply_strips<F>(sums, batch.blob + matrix.offset, matrix.strip_bytes, first_strip, last_strip,
                               activations);
            if (down)
                write_outputs(sums, op, work.outputs, batch);
            else
                write_hidden(sums, op, work.hidden, batch);
        }
    });
}

/// Eight places of a row that is in natural order.
DEVICE Octet load_places(const __half* row, uint32_t place, uint32_t width) {
    const uint32_t column = place / SPAN * SPAN + place % SPAN / 2;
    const float4 a = load_activations(row + min(column, width - 4));
    const float4 b = load_activations(row + min(column + STRIP_ROWS, width - 4));
    return {a.x, a.y, b.x, b.y, a.z, a.w, b.z, b.w};
}

/// A thread takes eight neighbouring places of a row's outputs, which are two runs of four values.
__global__ void __launch_bounds__(WARP * 2) combine_rows(Experts op, Workspace work) {
    const uint32_t row = blockIdx.x, lane = threadIdx.x % WARP, place = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
    const uint32_t pitch = divide_up(op.width, SPAN) * SPAN;
    wait_for_inputs();
    const Assignment mine = work.assignments[size_t(row) * op.active + min(lane, op.active - 1)];
    const uint32_t my_slot = work.first_slots[mine.choice.expert] + mine.place;
    const uint32_t from_host = host_ranks(op, row);
    Octet total{};
#pragma unroll 5
    for (uint32_t rank = 0; rank < op.active; ++rank) {
        const size_t slot = __shfl_sync(~0u, my_slot, rank);
        const float weight = __shfl_sync(~0u, mine.choice.weight, rank);
        const Octet output = from_host >> rank & 1 ? load_places(collected(op, row, rank), place, op.width)
                                                   : load_octet(work.outputs + slot * pitch + min(place, pitch - 8));
#pragma unroll
        for (int i = 0; i < 8; ++i) total.values[i] = fmaf(weight, output.values[i], total.values[i]);
    }
    const float shared_weight = sigmoid(op.shared_logit[row]);
    const Residual& residual = op.residual;
#pragma unroll
    for (uint32_t s = 0; s < 2; ++s) {
        const uint32_t column = place / SPAN * SPAN + s * STRIP_ROWS + place % SPAN / 2;
        if (column >= op.width) break;
        const float* routed = total.values + 2 * s;
        const float4 shared = *reinterpret_cast<const float4*>(work.shared_output + size_t(row) * op.width + column);
        const float4 y{fmaf(shared_weight, shared.x, routed[0]), fmaf(shared_weight, shared.y, routed[1]),
                       fmaf(shared_weight, shared.z, routed[4]), fmaf(shared_weight, shared.w, routed[5])};
        float4* const streams =
            reinterpret_cast<float4*>(residual.streams + size_t(row) * residual.stream_count * op.width + column);
        float4 before[STREAMS];
        float gates[STREAMS];
#pragma unroll
        for (uint32_t c = 0; c < STREAMS; ++c) {
            if (c >= residual.stream_count) break;
            before[c] = streams[c * op.width / 4];
            gates[c] = residual.gates ? residual.gates[row * residual.stream_count + c] : 1.f;
        }
#pragma unroll
        for (uint32_t c = 0; c < STREAMS; ++c)
            if (c < residual.stream_count)
                streams[c * op.width / 4] = {fmaf(gates[c], y.x, before[c].x), fmaf(gates[c], y.y, before[c].y),
                                             fmaf(gates[c], y.z, before[c].z), fmaf(gates[c], y.w, before[c].w)};
    }
}

}  // namespace

void experts_prompt(const Experts& op, Launch& launch) {
    if (is_float(op.gate.format) || is_float(op.up.format) || is_float(op.down.format))
        return experts_generated(op, launch);
    if (op.rows == 0) return;
    const size_t rows = op.rows, slots = rows * op.active, shared_values = rows * op.shared_down.inputs;
    const uint32_t batch_limit = uint32_t(min(slots, size_t(op.count)) + slots / BATCH_ROWS);
    const uint32_t pitch = divide_up(op.width, SPAN) * SPAN, planners = divide_up(op.count, WARP) * WARP;
    Activation* shared_hidden = take_scratch<Activation>(launch, shared_values);
    const Workspace work{.input = Blocks(launch, rows, op.width),
                         .hidden = Blocks(launch, slots, op.hidden),
                         .assignments = take_scratch<Assignment>(launch, slots),
                         .members = take_scratch<uint32_t>(launch, rows * op.count),
                         .first_slots = take_scratch<uint32_t>(launch, planners),
                         .batches = take_scratch<Batch>(launch, batch_limit),
                         .batch_limit = batch_limit,
                         .outputs = take_scratch<Activation>(launch, slots * pitch),
                         .shared_output = take_scratch<float>(launch, rows * op.width)};
    const Swiglu swiglu{op.shared_gate, op.shared_up, shared_hidden, shared_values};
    strata_swiglu(&swiglu, &launch);
    project_prompt({.kind = op.kind,
                    .rows = op.rows,
                    .input = shared_hidden,
                    .parts = {{op.shared_down, SINK_FLOATS, work.shared_output}},
                    .part_count = 1},
                   launch);
    start(launch, route_rows, {{divide_up(op.rows, WARPS), 2}, THREADS}, op, work, launch.counters);
    start(launch, plan_batches, {1, planners}, op, work, launch.counters);
    const size_t meeting_bytes = MEETING_ROWS * MEETING_PITCH * sizeof(float);
    start(launch, multiply_batches,
          {{divide_up(op.hidden, BLOCK_OUTPUTS / 2), batch_limit},
           THREADS,
           max(BatchRows::shared_bytes(work.input.tiles), meeting_bytes)},
          op, work, false);
    start(launch, multiply_batches,
          {with_collector(op, {divide_up(op.width, BLOCK_OUTPUTS), batch_limit}), THREADS,
           BatchRows::shared_bytes(work.hidden.tiles)},
          op, work, true);
    start(launch, combine_rows, {{op.rows, divide_up(pitch, 16 * WARP)}, 2 * WARP}, op, work);
}
