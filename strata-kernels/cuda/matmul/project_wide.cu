// Several matrices times many generated rows. A first launch quantises the rows, once.
//
// A warp decodes a segment of a strip into registers and multiplies it by all of its block's rows, which pass through
// shared memory a *round* of segments at a time. If a block has fewer strips than warps, several warps take
// neighbouring segments of one strip, and their sums are added in order after the round.
#include "matmul/prepared_rows.cuh"
#include "matmul/project.cuh"
#include "matmul/store.cuh"
#include "residual/add.cuh"

namespace {

constexpr uint32_t WARPS = 16, THREADS = WARPS * WARP, PREPARE_THREADS = 128;
constexpr FormatSet FORMATS = LARGE | PLAIN;

struct Share : StripShare {
    /// A block takes its strips in passes of this many.
    uint32_t strips_a_pass;
    uint32_t segments_a_round;
};

struct Plan {
    Share shares[MAX_PARTS];
    /// The tiles of rows that a block takes.
    uint32_t row_tiles;
    uint32_t shared_bytes;
    /// The input, by `input_form`. A form that no part needs has no tiles.
    PreparedRows inputs[INPUT_FORMS];
};

__global__ __launch_bounds__(PREPARE_THREADS) void prepare_rows(const Activation* input, uint32_t width,
                                                                const __grid_constant__ Plan plan) {
    const uint32_t row = blockIdx.y, column = (blockIdx.x * PREPARE_THREADS + threadIdx.x) * SLICE_VALUES;
    // The product reads only weights before its wait.
    release_next_launch();
    wait_for_inputs();
    if (column >= width) return;
    const Slice slice = load_slice(input + size_t(row) * width + column);
#pragma unroll
    for (const PreparedRows& form : plan.inputs)
        if (form.tiles) form.put(row, column, slice, true);
}

/// One segment of eight rows in shared memory. A tile of f16 takes two places.
template <uint32_t BLOCKS>
struct SegmentInputs {
    static constexpr uint32_t PLACES = BLOCKS == 0 ? 2 * SEGMENT : SEGMENT;

    uint4 codes[PLACES][WARP];
    float scales[SEGMENT][MAX_INPUT_BLOCKS][ROW_TILE];

    /// A warp starts copying it. Rows past `last_row` repeat that.
    DEVICE void fetch(const PreparedRows& from, uint32_t first_row, uint32_t last_row, uint32_t segment) {
        const uint32_t lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
        const uint32_t first = min(first_row + g, last_row) * from.tiles + segment * PLACES;
        const uint4* source = reinterpret_cast<const uint4*>(from.codes) + first * 4 + t;
#pragma unroll
        for (uint32_t place = 0; place < PLACES; ++place) copy_async(&codes[place][lane], source + 4 * place);
#pragma unroll
        for (int block = 0; block < int(BLOCKS); ++block)
            copy_word_async(&scales[t][block][g], from.scales + (first + t) * BLOCKS + block);
    }
};

/// A lane's share of a segment of weights, decoded.
template <Format F>
struct SegmentWeights {
    using Product = StripProduct<F>;
    using Raw = typename Product::template Run<SEGMENT>;
    static constexpr bool HALVES = Tile<F>::is_float;

    std::conditional_t<HALVES, uint32_t[4][4], Codes> tiles[SEGMENT];

    DEVICE SegmentWeights(const Raw& run, Codebook codebook) {
#pragma unroll
        for (uint32_t i = 0; i < SEGMENT; ++i) {
            if constexpr (HALVES)
                decode_halves<F>(run[i], i, threadIdx.x % WARP, tiles[i]);
            else
                tiles[i] = Tile<F>::decode(run[i], i, threadIdx.x % WARP, codebook);
        }
    }

    /// Takes the steps of `StripProduct::add`.
    DEVICE float4 times(const SegmentInputs<input_blocks(F)>& inputs) const {
        const uint32_t lane = threadIdx.x % WARP;
        float sums[4] = {}, others[4] = {};
#pragma unroll
        for (uint32_t place = 0; place < inputs.PLACES; ++place) {
            const uint4 values = inputs.codes[place][lane];
            if constexpr (HALVES) {
                mma_f16(sums, tiles[place / 2][place % 2 * 2], values.x, values.y);
                mma_f16(others, tiles[place / 2][place % 2 * 2 + 1], values.z, values.w);
            } else {
                accumulate<F, false, ROW_TILE>(sums, tiles[place], values, inputs.scales[place][0] + lane % 4 * 2);
            }
        }
        const float4 first{sums[0], sums[1], sums[2], sums[3]};
        return HALVES ? first + float4{others[0], others[1], others[2], others[3]} : first;
    }
};

/// Divides small numbers by one that is the same throughout a block, in two instructions.
struct Divisor {
    uint32_t value, inverse;

    DEVICE explicit Divisor(uint32_t value) : value(value), inverse(divide_up(1u << 16, value)) {}

    DEVICE uint32_t quotient(uint32_t of) const { return of * inverse >> 16; }

    DEVICE uint32_t remainder(uint32_t of) const { return of - quotient(of) * value; }
};

/// A warp's sums for a strip and eight rows.
using TileSums = float4[WARP];

/// Where things lie in a block's shared memory: two stages of inputs, the totals, each segment's sums if a round has
/// several, and the codebook.
struct Memory {
    uint32_t stage_bytes, totals, sums, codebook;

    __host__ __device__ Memory(Format format, const Share& share, uint32_t row_tiles) {
        const uint32_t segments = share.segments_a_round;
        const uint32_t totals_bytes = share.strips_a_pass * row_tiles * sizeof(TileSums);
        stage_bytes = segments * row_tiles * (is_float(format) ? sizeof(SegmentInputs<0>) : sizeof(SegmentInputs<1>));
        totals = 2 * stage_bytes;
        sums = totals + totals_bytes;
        codebook = sums + (segments > 1 ? segments * totals_bytes : 0);
    }
};

/// Hands a warp's finished sums to the part's sink.
DEVICE void deliver(const Project& op, const Part& part, uint32_t first_row, uint32_t strip, float4 total) {
    const uint32_t lane = threadIdx.x % WARP;
    const Corner at{first_row + lane % 4 * 2, strip * STRIP_ROWS + lane / 4 * 2, op.rows, part.weights.outputs};
    const float sums[1][4] = {{total.x, total.y, total.z, total.w}};
    if (at.output >= at.outputs) return;
    if (part.sink == SINK_ACTIVATIONS) return store(static_cast<Activation*>(part.output), at, sums);
    if (part.sink == SINK_FLOATS) return store(static_cast<float*>(part.output), at, sums);
    StreamValues streams[4];
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i)
        streams[i] = StreamValues::load(op.residual, min(at.row + i % 2, op.rows - 1), at.output + i / 2, at.outputs);
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i)
        if (at.row + i % 2 < op.rows) streams[i].add(op.residual, at.outputs, sums[0][i]);
}

/// Leaves the products of `strips` strips in the totals, as [strip][row tile].
template <Format F>
DEVICE void multiply_pass(const Project& op, const Plan& plan, uint32_t part, const uint8_t* weights, uint32_t strips,
                          uint32_t first_row, Divisor by_tiles, Codebook codebook) {
    const uint32_t row_tiles = by_tiles.value;
    using Weights = SegmentWeights<F>;
    using Inputs = SegmentInputs<input_blocks(F)>;
    const Matrix& matrix = op.parts[part].weights;
    const Memory memory(F, plan.shares[part], plan.row_tiles);
    const uint32_t warp = warp_index(), lane = threadIdx.x % WARP, together = plan.shares[part].segments_a_round;
    const uint32_t tiles = matrix.inputs / TILE_WIDTH, segments = tiles / SEGMENT;
    const uint32_t own_strip = warp % strips, own_segment = warp / strips;
    const auto sums_at = [&](uint32_t offset) { return reinterpret_cast<TileSums*>(dynamic_shared() + offset); };
    const auto fetch = [&](uint32_t first, uint32_t stage) {
        Inputs* inputs = reinterpret_cast<Inputs*>(dynamic_shared() + stage);
#pragma unroll 1
        for (uint32_t i = warp; i < min(together, segments - first) * row_tiles; i += WARPS)
            inputs[i].fetch(plan.inputs[input_form(F)], first_row + by_tiles.remainder(i) * ROW_TILE, op.rows - 1,
                            first + by_tiles.quotient(i));
        commit_copies();
    };
    const auto has_work = [&](uint32_t first) { return own_segment < together && first + own_segment < segments; };
    const uint8_t* const own_weights = weights + own_strip * matrix.strip_bytes;
    typename Weights::Raw raw;
    const auto load = [&](uint32_t first) {
        raw = {};
        if (has_work(first))
            raw = Weights::Product::template load<SEGMENT>(own_weights, (first + own_segment) * SEGMENT, tiles);
    };
    load(0);
    wait_for_inputs();
    fetch(0, 0);

#pragma unroll 1
    for (uint32_t first = 0, stage = 0; first < segments; first += together, stage = memory.stage_bytes - stage) {
        wait_for_copies<0>();
        __syncthreads();  // Shows everyone's copies, and frees the other stage and the last round's sums.
        if (first + together < segments) fetch(first + together, memory.stage_bytes - stage);
        if (has_work(first)) {
            const Weights decoded(raw, codebook);
            // The heavier formats leave no registers for the next segment, which waits in L2 instead.
            constexpr bool LOADS_LATE = Weights::HALVES || Tile<F>::has_offset || F == FORMAT_Q6_K || F == FORMAT_Q8_0;
            if constexpr (!LOADS_LATE) load(first + together);
            if (constexpr uint32_t BYTES = SEGMENT * Tile<F>::bytes; LOADS_LATE && has_work(first + together))
#pragma unroll
                for (uint32_t at = 0; at < BYTES; at += 64 * WARP)
                    prefetch_sector(own_weights + (first + together + own_segment) * BYTES +
                                    min(at + 64 * lane, BYTES - 1));
            const Inputs* inputs = reinterpret_cast<const Inputs*>(dynamic_shared() + stage) + own_segment * row_tiles;
            TileSums* sums = sums_at(together > 1 ? memory.sums : memory.totals) + warp * row_tiles;
            const bool continues = together == 1 && first > 0;
#pragma unroll 1
            for (uint32_t tile = 0; tile < row_tiles; ++tile)
                sums[tile][lane] = (continues ? sums[tile][lane] : float4{}) + decoded.times(inputs[tile]);
            if constexpr (LOADS_LATE) load(first + together);
        }
        if (together == 1) continue;
        __syncthreads();  // Every segment's sums are written.
#pragma unroll 1
        for (uint32_t i = warp; i < strips * row_tiles; i += WARPS) {
            float4 total = first > 0 ? sums_at(memory.totals)[i][lane] : float4{};
#pragma unroll 1
            for (uint32_t segment = 0; segment < min(together, segments - first); ++segment)
                total = total + sums_at(memory.sums)[segment * strips * row_tiles + i][lane];
            sums_at(memory.totals)[i][lane] = total;
        }
    }
}

template <FormatSet SET>
__global__ __launch_bounds__(THREADS, 1) void project(const __grid_constant__ Project op,
                                                      const __grid_constant__ Plan plan) {
    const OwnStrips own(op, plan.shares);
    const Part& part = op.parts[own.part];
    const Matrix& matrix = part.weights;
    const Share& share = plan.shares[own.part];
    const Memory memory(matrix.format, share, plan.row_tiles);
    const Codebook codebook = Codebook::copy<SET>(matrix.format, memory.codebook);
    const uint32_t first_row = blockIdx.y * plan.row_tiles * ROW_TILE;
    const Divisor row_tiles(min(plan.row_tiles, divide_up(op.rows - first_row, ROW_TILE)));
#pragma unroll 1
    for (uint32_t done = 0; done < own.count; done += share.strips_a_pass) {
        const uint32_t first = own.first + done, strips = min(share.strips_a_pass, own.count - done);
        dispatch_format<SET>(matrix.format, [&]<Format F>() {
            multiply_pass<F>(op, plan, own.part, matrix.data + size_t(first) * matrix.strip_bytes, strips, first_row,
                             row_tiles, codebook);
        });
        __syncthreads();  // The totals are whole, and the next pass may fill the stages.
        const TileSums* totals = reinterpret_cast<const TileSums*>(dynamic_shared() + memory.totals);
#pragma unroll 1
        for (uint32_t i = warp_index(); i < strips * row_tiles.value; i += WARPS)
            deliver(op, part, first_row + row_tiles.remainder(i) * ROW_TILE, first + row_tiles.quotient(i),
                    totals[i][threadIdx.x % WARP]);
    }
}

/// Roughly the instructions that a warp takes for a segment and so many tiles of rows.
double segment_cost(Format format, uint32_t row_tiles) {
    const auto cost = [&](uint32_t decoding, uint32_t multiplying) { return decoding + multiplying * row_tiles; };
    if (is_float(format)) return cost(400, 100);
    if (format == FORMAT_Q2_0) return cost(150, 80);
    if (format == FORMAT_Q3_K) return cost(350, 80);
    if (format == FORMAT_IQ3_S) return cost(600, 100);
    return layout_of(format).coding == Coding::UNSIGNED ? cost(300, 140) : cost(380, 115);
}

uint32_t shared_bytes(Format format, const Share& share, uint32_t row_tiles) {
    return Memory(format, share, row_tiles).codebook + Codebook::bytes(format);
}

/// Cuts a block's strips into passes and rounds, and gives roughly its cycles. Infinite if it has no room.
double arrange(Share& share, const Matrix& matrix, uint32_t row_tiles, const Launch& launch) {
    const uint32_t limit = launch.architecture == 90 ? 200 * 1024 : portable_shared_bytes(launch);
    const uint32_t passes = divide_up(share.strips_a_block, WARPS), segments = matrix.inputs / TILE_WIDTH / SEGMENT;
    const uint32_t strips = share.strips_a_pass = divide_up(share.strips_a_block, passes);
    uint32_t& together = share.segments_a_round = min(WARPS / strips, segments);
    while (together > 1 && shared_bytes(matrix.format, share, row_tiles) > limit) --together;
    if (shared_bytes(matrix.format, share, row_tiles) > limit) return INFINITY;
    const uint32_t rounds = divide_up(segments, together);
    together = divide_up(segments, rounds);
    // A multiprocessor has four schedulers, and a lone warp starts an instruction about every third cycle.
    const double turns = max(1.25 * divide_up(strips * together, 4), 3.);
    const double fetching = 100 * divide_up(together * row_tiles, WARPS);
    const double joining = together == 1 ? 0 : 200 + (80 + 40 * together) * divide_up(strips * row_tiles, WARPS);
    return passes * (rounds * (turns * segment_cost(matrix.format, row_tiles) + fetching + joining + 400) + 2000);
}

/// Fills in the plan for blocks of `plan.row_tiles`, and gives roughly its cycles.
double complete(Plan& plan, const Project& op, const Launch& launch) {
    const uint32_t row_blocks = divide_up(op.rows, plan.row_tiles * ROW_TILE);
    const double cycles =
        share_out(plan.shares, op, launch.multiprocessors / row_blocks, [&](uint32_t part, uint32_t strips) {
            Share share{{0, strips}};
            return arrange(share, op.parts[part].weights, plan.row_tiles, launch);
        });
    for (uint32_t i = 0; i < op.part_count; ++i) {
        arrange(plan.shares[i], op.parts[i].weights, plan.row_tiles, launch);
        plan.shared_bytes =
            max(plan.shared_bytes, shared_bytes(op.parts[i].weights.format, plan.shares[i], plan.row_tiles));
    }
    return cycles * divide_up(plan.shares[op.part_count - 1].end_block * row_blocks, launch.multiprocessors);
}

}  // namespace

bool can_widen(const Project& op, const Launch&) {
    uint32_t strips = 0;
    for (uint32_t i = 0; i < op.part_count; ++i) strips += strips_of(op.parts[i].weights);
    // A router is too small to repay the launch that prepares its rows.
    return !(formats_of(op) & ~FORMATS) && op.parts[0].weights.inputs % (SEGMENT * TILE_WIDTH) == 0 && strips >= 64;
}

void project_wide(const Project& op, Launch& launch) {
    Plan plan{};
    double least = INFINITY;
    for (uint32_t blocks = 1, all = divide_up(op.rows, ROW_TILE); blocks < 2 * all; blocks += divide_up(blocks, 4)) {
        Plan other{.row_tiles = divide_up(all, blocks)};
        if (const double cycles = complete(other, op, launch); cycles < least) plan = other, least = cycles;
    }
    const uint32_t width = op.parts[0].weights.inputs;
    for (uint32_t i = 0; i < op.part_count; ++i)
        if (const Format format = op.parts[i].weights.format; plan.inputs[input_form(format)].tiles == 0)
            plan.inputs[input_form(format)] = PreparedRows(launch, op.rows, width, format);
    start(launch, prepare_rows, {{divide_up(width, PREPARE_THREADS * SLICE_VALUES), op.rows}, PREPARE_THREADS},
          op.input, width, plan);
    const dim3 grid(plan.shares[op.part_count - 1].end_block, divide_up(op.rows, plan.row_tiles * ROW_TILE));
    start(launch, project<FORMATS>, {grid, THREADS, plan.shared_bytes}, op, plan);
}
