// The routed experts' products for Q2_0 on every GPU but Hopper. With one scale a tile, the dense product's loop
// follows the integer contract, and it has the registers for batches twice as tall as `batch_tall.cu` takes.
#include "experts/batch.cuh"
#include "matmul/dense_integer.cuh"
#include "matmul/store.cuh"

namespace integer {
namespace {

using Packed = Tile<FORMAT_Q2_0>;

static_assert(Q2_0_BATCH_ROWS == MOST_ROWS && MOST_ROWS == THREADS);
/// Every instruction shows, so each height of batch has its own code, in multiples of this many rows.
constexpr uint32_t GRAIN = 16;
constexpr uint32_t BLOCK_STRIPS = WARPS * STRIPS, BLOCK_OUTPUTS = BLOCK_STRIPS * STRIP_ROWS;
/// `down` has short rows, so a block takes this many sets of strips in turn, and keeps its ring full between them.
constexpr uint32_t DOWN_PASSES = 5;

struct BatchStage {
    uint4 codes[MOST_ROWS * TILE_WIDTH / sizeof(uint4)];
    float scales[1][MOST_ROWS];
    uint8_t weights[BLOCK_STRIPS][Packed::bytes];
};

/// Turing cannot copy in the background, so more stages would only cost it a block.
__host__ __device__ constexpr uint32_t stage_count(uint32_t architecture) { return architecture >= 80 ? 4 : 2; }

/// Brings a batch's rows and a block's strips through shared memory. Half a warp copies each strip.
class Ring {
  public:
    static constexpr uint32_t LANES = WARP / STRIPS;

    /// `strip` is the first that this thread copies, and each further pass takes the one `BLOCK_STRIPS` on.
    template <typename SourceRow>
    DEVICE Ring(const PreparedRows& source, uint32_t rows, SourceRow source_row, const uint8_t* strip, uint32_t passes)
        : rows(rows),
          tiles(source.tiles),
          unfetched(passes * tiles),
          source(source),
          weights(strip + threadIdx.x % LANES * 16) {
        for (uint32_t pass = 0; pass < passes; ++pass)
            prefetch(strip + pass * BLOCK_STRIPS * strip_bytes(), strip_bytes(), threadIdx.x % LANES, LANES);
#pragma unroll
        for (uint32_t i = 0; i < 4; ++i)
            codes[i] = source_row(min(threadIdx.x / 4 + i * THREADS / 4, rows - 1)) * tiles * 4 + threadIdx.x % 4;
        scale = source_row(min(threadIdx.x, rows - 1)) * tiles;
#pragma unroll 1
        for (uint32_t stage = 0; stage < STAGES - 1; ++stage) fetch(stage);
    }

    /// Adds a pass's products. The whole block calls it.
    DEVICE void multiply(Sums<MOST_ROWS>& sums) {
#pragma unroll 1
        for (uint32_t tile = 0; tile < tiles; ++tile, ++step) {
            wait_for_copies<STAGES - 2>();
            __syncthreads();  // Shows everyone's copies, and frees the stage that is fetched next.
            fetch(step + STAGES - 1);
            const BatchStage& stage = stage_of(step);
            Weights<1> decoded[STRIPS];
#pragma unroll
            for (uint32_t s = 0; s < STRIPS; ++s)
                decoded[s].decode<FORMAT_Q2_0>(
                    Packed::load(stage.weights[threadIdx.x / WARP * STRIPS + s], nullptr, threadIdx.x % WARP), 0);
            add_rows<MOST_ROWS>(sums, decoded, stage);
        }
    }

  private:
    static constexpr uint32_t STAGES = stage_count(ARCHITECTURE);

    template <uint32_t ROWS>
    DEVICE void add_rows(Sums<MOST_ROWS>& sums, const Weights<1> (&decoded)[STRIPS], const BatchStage& stage) const {
        if (ROWS == GRAIN || rows > ROWS - GRAIN) return add_tile<1, 1, ROWS>(sums, decoded, stage);
        if constexpr (ROWS > GRAIN) add_rows<ROWS - GRAIN>(sums, decoded, stage);
    }

    DEVICE uint32_t strip_bytes() const { return tiles * Packed::bytes; }

    DEVICE static BatchStage& stage_of(uint32_t step) {
        return reinterpret_cast<BatchStage*>(dynamic_shared())[step % STAGES];
    }

    DEVICE void fetch(uint32_t step) {
        if (step < unfetched) {
            BatchStage& stage = stage_of(step);
            const uint4* const from = reinterpret_cast<const uint4*>(source.codes) + 4 * next_tile;
#pragma unroll
            for (uint32_t i = 0; i < 4; ++i)
                if (i * THREADS / 4 < rows) copy_async(stage.codes + threadIdx.x + i * THREADS, from + codes[i]);
            copy_word_async(stage.scales[0] + threadIdx.x, source.scales + (scale + next_tile));
            const uint32_t own = threadIdx.x % LANES * 16;
            uint8_t* const to = stage.weights[threadIdx.x / LANES] + own;
            copy_async(to, weights);
            if (own + 16 * LANES < Packed::bytes) copy_async(to + 16 * LANES, weights + 16 * LANES);
            weights += Packed::bytes;
            if (++next_tile == tiles) next_tile = 0, weights += (BLOCK_STRIPS - 1) * strip_bytes();
        }
        commit_copies();
    }

    const uint32_t rows, tiles, unfetched;
    const PreparedRows& source;
    const uint8_t* weights;
    /// Where this thread's pieces of the rows start in `source`.
    uint32_t codes[4], scale;
    uint32_t step = 0, next_tile = 0;
};

/// Each warp has a strip of gates and one of ups. A block makes one tile of hidden values.
__global__ void __launch_bounds__(THREADS, 2)
    make_hidden(const __grid_constant__ Experts op, const __grid_constant__ ExpertBatches work) {
    if constexpr (ARCHITECTURE != 90) {
        wait_for_inputs();
        const Batch batch = work.batches[blockIdx.y];
        if (batch.rows == 0) return;
        const uint32_t warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
        const uint32_t offset = threadIdx.x / Ring::LANES % STRIPS ? op.up.offset : op.gate.offset;
        Ring ring(
            work.input, __shfl_sync(~0u, batch.rows, 0),
            [&](uint32_t row) { return work.members[batch.first_member + row]; },
            batch.blob + offset + (blockIdx.x * WARPS + warp) * op.gate.strip_bytes, 1);
        Sums<MOST_ROWS> sums = {};
        ring.multiply(sums);

        // The sums pass through the ring's memory to threads that each take a slice.
        constexpr uint32_t TURN_ROWS = 32;
        auto& exchange = *reinterpret_cast<float(*)[TURN_ROWS][STRIPS * TILE_WIDTH + 8]>(dynamic_shared());
        static_assert(sizeof exchange <= 2 * sizeof(BatchStage));
#pragma unroll
        for (uint32_t first = 0; first < MOST_ROWS; first += TURN_ROWS) {
            if (first >= batch.rows) break;
            __syncthreads();  // Whatever this memory held has been read.
#pragma unroll
            for (uint32_t i = 0; i < TURN_ROWS / 4 * STRIPS; ++i) {
                const uint32_t s = i % STRIPS, r = i / STRIPS % 2, n = i / STRIPS / 2;
                const float(&sum)[4] = sums[s][first / 8 + n];
                *reinterpret_cast<float2*>(&exchange[8 * n + 2 * t + r][s * TILE_WIDTH + warp * STRIP_ROWS + 2 * g]) = {
                    sum[r], sum[2 + r]};
            }
            __syncthreads();  // Gates and ups are written.
            const uint32_t within = threadIdx.x % TILE_LANES * SLICE_VALUES;
#pragma unroll 1
            for (uint32_t row = threadIdx.x / TILE_LANES; row < TURN_ROWS && first + (row & ~3) < batch.rows;
                 row += THREADS / TILE_LANES)
                work.hidden.put(batch.first_choice + first + row, blockIdx.x * TILE_WIDTH + within,
                                activate(&exchange[row][within], &exchange[row][TILE_WIDTH + within]),
                                first + row < batch.rows);
        }
    }
}

__global__ void __launch_bounds__(THREADS, 2)
    make_outputs(const __grid_constant__ Experts op, const __grid_constant__ ExpertBatches work) {
    if constexpr (ARCHITECTURE != 90) {
        wait_for_inputs();
        const Batch batch = work.batches[blockIdx.y];
        if (batch.rows == 0) return;
        const uint32_t first = blockIdx.x * DOWN_PASSES, passes = min(DOWN_PASSES, op.width / BLOCK_OUTPUTS - first);
        const uint32_t rows = __shfl_sync(~0u, batch.rows, 0), g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
        Ring ring(
            work.hidden, rows, [&](uint32_t row) { return batch.first_choice + row; },
            batch.blob + op.down.offset + (first * BLOCK_STRIPS + threadIdx.x / Ring::LANES) * op.down.strip_bytes,
            passes);
        Activation* corner = work.outputs + size_t(batch.first_choice + 2 * t) * op.width + first * BLOCK_OUTPUTS +
                             threadIdx.x / WARP * STRIPS * STRIP_ROWS + 2 * g;
#pragma unroll 1
        for (uint32_t pass = 0; pass < passes; ++pass, corner += BLOCK_OUTPUTS) {
            Sums<MOST_ROWS> sums = {};
            ring.multiply(sums);
#pragma unroll
            for (uint32_t i = 0; i < MOST_ROWS / 4; ++i) {
                const uint32_t n = i / 2, r = i % 2, row = 8 * n + r;
                if (row % (2 * GRAIN) == 0 && row >= rows) break;
                Activation* const to = corner + row * op.width;
#pragma unroll
                for (uint32_t s = 0; s < STRIPS; ++s)
                    if (row + 2 * t < rows) store_pair(to + s * STRIP_ROWS, sums[s][n][r], sums[s][n][2 + r]);
            }
        }
    }
}

}  // namespace
}  // namespace integer

bool suits_paired(const ExpertMatrix& matrix, uint32_t outputs) {
    return matrix.format == FORMAT_Q2_0 && outputs % integer::BLOCK_OUTPUTS == 0;
}

void make_batch_hidden_paired(const Experts& op, const ExpertBatches& work, Launch& launch) {
    using namespace integer;
    const size_t bytes = stage_count(launch.architecture) * sizeof(BatchStage);
    start(launch, make_hidden, {{op.hidden / TILE_WIDTH, work.batch_limit}, THREADS, bytes}, op, work);
}

void make_batch_outputs_paired(const Experts& op, const ExpertBatches& work, Launch& launch) {
    using namespace integer;
    const size_t bytes = stage_count(launch.architecture) * sizeof(BatchStage);
    start(launch, make_outputs, {{divide_up(op.width, DOWN_PASSES * BLOCK_OUTPUTS), work.batch_limit}, THREADS, bytes},
          op, work);
}
