// The routed experts' products for Q2_0 on Hopper, by the integer contract. A block multiplies a batch by eight strips.
//
// The tensor cores' time and that of the instructions which apply the scales add up, so wgmma, which is the faster,
// takes a fifth less time than mma. Q2_0 suits it, as one scale covers a whole tile.
#include "common/wgmma.cuh"
#include "experts/batch.cuh"
#include "formats/tile.cuh"

namespace {

using Weights = Tile<FORMAT_Q2_0>;

constexpr uint32_t WARPS = 8, THREADS = WARPS * WARP, BLOCK_OUTPUTS = WARPS * STRIP_ROWS;
/// A step is two tiles, which make the 128 bytes of a swizzled row.
constexpr uint32_t STEP_WIDTH = 2 * TILE_WIDTH, STEP_BYTES = 2 * Weights::bytes;
/// Every instruction shows, so each batch height has its own loop, in multiples of this many rows.
constexpr uint32_t GRAIN = 16;
/// `down` has short rows, so a block takes this many sets of strips in turn, and keeps its ring full between them.
constexpr uint32_t DOWN_PASSES = 4;
/// Two blocks fit on a multiprocessor, each with room to align its ring.
constexpr uint32_t RING_BYTES = 110 * 1024, SHARED_BYTES = RING_BYTES + 1024;

template <uint32_t ROWS>
struct alignas(1024) Stage {
    uint8_t codes[ROWS * STEP_WIDTH];
    uint8_t weights[WARPS][STEP_BYTES];
    /// Of every 16 rows, a lane's four lie side by side.
    float scales[ROWS / GRAIN][2][GRAIN];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// The most rows of one wgmma, for which registers are left.
constexpr uint32_t CHUNK_ROWS = 48;

template <uint32_t ROWS>
using Sums = float[ROWS / 8][4];

/// What a warp multiplies: `strip`, and then every `WARPS`-th, by `rows` rows of `source`.
struct Task {
    const PreparedRows& source;
    /// The batch's rows in `source`. If null, they follow each other from `first_row` on.
    const uint32_t* members;
    uint32_t first_row;
    uint32_t rows;
    const uint8_t* strip;
    uint32_t passes;
};

/// Brings a task through a ring of stages, to which every thread copies a share. Unless `PASSES`, it has one pass.
template <uint32_t ROWS, bool PASSES>
class Multiplier {
  public:
    DEVICE Multiplier(const Task& task, uint8_t* ring)
        : rows(__shfl_sync(~0u, task.rows, 0)),
          steps(task.source.tiles / 2),
          unfetched(steps * task.passes),
          ring(ring) {
        const uint32_t lane = threadIdx.x % WARP, row = threadIdx.x / 8, scale_row = threadIdx.x / 2 % ROWS;
        const auto source_row = [&](uint32_t row) {
            row = min(row, task.rows - 1);
            return task.members ? task.members[row] : task.first_row + row;
        };
#pragma unroll
        for (uint32_t i = 0; i < COPIES; ++i) code_rows[i] = source_row(row + i * THREADS / 8);
        codes_from = task.source.codes + threadIdx.x % 8 * 16;
        scale_from = task.source.scales + size_t(source_row(scale_row)) * task.source.tiles + threadIdx.x % 2;
        weights_from = task.strip + lane * 16;
        Stage<ROWS>& first = *reinterpret_cast<Stage<ROWS>*>(ring);
        codes_to = keep_shared(first.codes + row * STEP_WIDTH + (threadIdx.x ^ row) % 8 * 16);
        scale_to = keep_shared(&first.scales[scale_row / GRAIN][threadIdx.x % 2]
                                            [(scale_row & 6) * 2 + (scale_row & 8) / 4 + scale_row % 2]);
        weights_to = keep_shared(first.weights[threadIdx.x / WARP] + lane * 16);
#pragma unroll 1
        for (uint32_t stage = 0; stage < STAGES - 1; ++stage) fetch(stage * sizeof first);
    }

    /// Adds the products of the next strip.
    DEVICE void multiply(Sums<ROWS>& sums, uint32_t warp) {
        const uint32_t lane = threadIdx.x % WARP;
#pragma unroll 1
        for (uint32_t step = 0; step < steps; ++step) {
            wait_for_copies<STAGES - 2>();
            publish_to_wgmma();
            // Shows everyone's copies, and frees the stage that is filled next.
            __syncthreads();
            fetch(previous);
            const Stage<ROWS>& stage = *reinterpret_cast<const Stage<ROWS>*>(ring + current);
            const uint64_t codes = describe_rows(ring) + current / 16;
#pragma unroll
            for (uint32_t tile = 0; tile < 2; ++tile)
                multiply_chunks<0>(sums, Weights::decode(Weights::load(stage.weights[warp], tile, 2, lane), tile, lane),
                                   codes + tile * TILE_WIDTH / 16, stage.scales[0][tile] + lane % 4 * 4);
            previous = current;
            current = current == (STAGES - 1) * sizeof stage ? 0 : current + sizeof stage;
        }
    }

  private:
    static constexpr uint32_t STAGES = RING_BYTES / sizeof(Stage<ROWS>) < 6 ? RING_BYTES / sizeof(Stage<ROWS>) : 6,
                              COPIES = divide_up(ROWS * 8, THREADS);

    /// Starts filling the stage at `offset` in the ring.
    DEVICE void fetch(uint32_t offset) {
        if (unfetched) {
#pragma unroll
            for (uint32_t i = 0; i < COPIES; ++i)
                // A copy by all threads takes 32 rows, so the last may need only half of them.
                if ((i + 1) * THREADS <= ROWS * 8 || threadIdx.x < THREADS / 2)
                    copy_async(codes_to + offset + i * THREADS * 16,
                               codes_from + size_t(code_rows[i]) * (steps * STEP_WIDTH));
            if (threadIdx.x < 2 * ROWS) copy_word_async(reinterpret_cast<uint8_t*>(scale_to) + offset, scale_from);
            copy_async(weights_to + offset, weights_from);
            if (threadIdx.x % WARP < STEP_BYTES / 16 - WARP)
                copy_async(weights_to + offset + WARP * 16, weights_from + WARP * 16);
            codes_from += STEP_WIDTH, scale_from += 2, weights_from += STEP_BYTES;
            --unfetched;
            if (PASSES && ++fetched_step == steps) {
                codes_from -= steps * STEP_WIDTH, scale_from -= 2 * steps;
                weights_from += (WARPS - 1) * steps * STEP_BYTES;
                fetched_step = 0;
            }
        }
        commit_copies();
    }

    template <uint32_t FIRST>
    DEVICE void multiply_chunks(Sums<ROWS>& sums, const Codes& weights, uint64_t codes, const float* scales) {
        constexpr uint32_t COUNT = ROWS - FIRST < CHUNK_ROWS ? ROWS - FIRST : CHUNK_ROWS;
        int integers[COUNT / 8][4];
        begin_wgmma();
        wgmma_s8<false>(integers, weights.codes[0], weights.codes[1], codes + FIRST * STEP_WIDTH / 16);
        wgmma_s8<true>(integers, weights.codes[2], weights.codes[3], codes + FIRST * STEP_WIDTH / 16 + 2);
        wait_for_wgmma(integers);
#pragma unroll
        for (uint32_t row = 0; row < COUNT; row += GRAIN) {
            const float4 four = *reinterpret_cast<const float4*>(scales + 2 * (FIRST + row));
            const float row_scales[2][2] = {{four.x, four.y}, {four.z, four.w}};
#pragma unroll
            for (uint32_t i = 0; i < 8; ++i) {
                float& sum = sums[(FIRST + row) / 8 + i / 4][i % 4];
                sum = fmaf(weights.scale[0][i / 2 % 2] * (1.f / (1 << Weights::code_shift)) *
                               float(integers[row / 8 + i / 4][i % 4]),
                           row_scales[i / 4][i % 2], sum);
            }
        }
        // Always taken. Without a branch the assembler overlaps the chunks, and runs out of registers.
        if constexpr (FIRST + COUNT < ROWS)
            if (FIRST + COUNT < rows) multiply_chunks<FIRST + COUNT>(sums, weights, codes, scales);
    }

    const uint32_t rows;
    const uint32_t steps;
    uint32_t unfetched;
    uint32_t fetched_step = 0;
    uint8_t* const ring;
    uint32_t current = 0, previous = (STAGES - 1) * sizeof(Stage<ROWS>);
    uint32_t code_rows[COPIES];
    const uint8_t *codes_from, *weights_from;
    const float* scale_from;
    uint8_t *codes_to, *weights_to;
    float* scale_to;
};

/// One warpgroup holds gates and the other ups. They meet in the ring's memory.
using Exchange = float[Q2_0_BATCH_ROWS][BLOCK_OUTPUTS + 8];
static_assert(sizeof(Exchange) <= RING_BYTES);

template <uint32_t ROWS>
DEVICE void write_exchange(const Sums<ROWS>& sums, Exchange& exchange) {
    const uint32_t output = threadIdx.x / 4 * 2, t = threadIdx.x % 4;
    // The ring's last stage must have been read.
    __syncthreads();
#pragma unroll
    for (uint32_t i = 0; i < ROWS / 4; ++i)
        *reinterpret_cast<float2*>(&exchange[i / 2 * 8 + 2 * t + i % 2][output]) = {sums[i / 2][i % 2],
                                                                                    sums[i / 2][i % 2 + 2]};
}

DEVICE void write_hidden(const Exchange& exchange, const PreparedRows& hidden, const Batch& batch) {
    const uint32_t within = threadIdx.x % TILE_LANES * 8;
    __syncthreads();  // Gates and ups are written.
#pragma unroll 1
    for (uint32_t row = threadIdx.x / TILE_LANES; (row & ~3) < batch.rows; row += THREADS / TILE_LANES)
        hidden.put(batch.first_choice + row, blockIdx.x * TILE_WIDTH + within,
                   activate(&exchange[row][within], &exchange[row][TILE_WIDTH + within]), row < batch.rows);
}

template <uint32_t ROWS>
DEVICE void write_outputs(const Sums<ROWS>& sums, Activation* strip_outputs, uint32_t width, uint32_t rows) {
    const uint32_t g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    Activation* const first = strip_outputs + 2 * t * width + 2 * g;
#pragma unroll
    for (uint32_t i = 0; i < ROWS / 4; ++i) {
        const uint32_t row = i / 2 * 8 + i % 2;
        if (row + GRAIN < ROWS || row + 2 * t < rows)
            *reinterpret_cast<uint32_t*>(first + size_t(width) * row) =
                pack_halves(sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]);
    }
}

/// Calls `body.operator()<ROWS>()` with the least height that holds `rows`.
template <uint32_t ROWS = GRAIN, typename Body>
DEVICE void dispatch_height(uint32_t rows, Body body) {
    if constexpr (ROWS < Q2_0_BATCH_ROWS)
        if (rows > ROWS) return dispatch_height<ROWS + GRAIN>(rows, body);
    body.template operator()<ROWS>();
}

#endif

template <bool DOWN>
__global__ void __launch_bounds__(THREADS, 2)
    multiply_q2_0(const __grid_constant__ Experts op, const __grid_constant__ ExpertBatches work) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    wait_for_inputs();
    const Batch batch = work.batches[blockIdx.y];
    // The shuffles tell the compiler that these are the same throughout the warp.
    const uint32_t rows = __shfl_sync(~0u, batch.rows, 0), warp = __shfl_sync(~0u, threadIdx.x / WARP, 0);
    if (rows == 0) return;
    uint8_t* const ring = align_shared(dynamic_shared());
    const ExpertMatrix& matrix = DOWN ? op.down : warp < WARPS / 2 ? op.gate : op.up;
    const uint32_t strip =
        DOWN ? blockIdx.x * DOWN_PASSES * WARPS + warp : blockIdx.x * (WARPS / 2) + warp % (WARPS / 2);
    const Task task{DOWN ? work.hidden : work.input,
                    DOWN ? nullptr : work.members + batch.first_member,
                    batch.first_choice,
                    rows,
                    batch.blob + matrix.offset + strip * matrix.strip_bytes,
                    DOWN ? min(DOWN_PASSES, op.width / BLOCK_OUTPUTS - blockIdx.x * DOWN_PASSES) : 1};
    dispatch_height(rows, [&]<uint32_t ROWS>() {
        Multiplier<ROWS, DOWN> multiplier(task, ring);
#pragma unroll 1
        for (uint32_t pass = 0; pass < task.passes; ++pass) {
            Sums<ROWS> sums = {};
            multiplier.multiply(sums, warp);
            if constexpr (DOWN)
                write_outputs<ROWS>(
                    sums, work.outputs + size_t(batch.first_choice) * op.width + (strip + pass * WARPS) * STRIP_ROWS,
                    op.width, rows);
            else
                write_exchange<ROWS>(sums, *reinterpret_cast<Exchange*>(ring));
        }
    });
    if (!DOWN) write_hidden(*reinterpret_cast<Exchange*>(ring), work.hidden, batch);
#endif
}

}  // namespace

bool suits_hopper(const ExpertMatrix& matrix, uint32_t inputs, uint32_t outputs, const Launch& launch) {
    return launch.architecture == 90 && matrix.format == FORMAT_Q2_0 && inputs % STEP_WIDTH == 0 &&
           outputs % BLOCK_OUTPUTS == 0 && matrix.strip_bytes == inputs / TILE_WIDTH * Weights::bytes;
}

void make_batch_hidden_on_hopper(const Experts& op, const ExpertBatches& work, Launch& launch) {
    start(launch, multiply_q2_0<false>, {{op.hidden / TILE_WIDTH, work.batch_limit}, THREADS, SHARED_BYTES}, op, work);
}

void make_batch_outputs_on_hopper(const Experts& op, const ExpertBatches& work, Launch& launch) {
    const dim3 grid{divide_up(op.width, DOWN_PASSES * BLOCK_OUTPUTS), work.batch_limit};
    start(launch, multiply_q2_0<true>, {grid, THREADS, SHARED_BYTES}, op, work);
}
