// The routed experts' products for prompt rows, by the integer contract. A block multiplies a batch by 16 strips.
#include "expert_batches.cuh"
#include "host_experts.cuh"
#include "product.cuh"
#include "products.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
/// Strips that a warp multiplies, so that each activation it reads serves twice.
constexpr uint32_t WARP_STRIPS = 2;
constexpr uint32_t WARP_OUTPUTS = WARP_STRIPS * STRIP_ROWS, BLOCK_OUTPUTS = WARPS * WARP_OUTPUTS;
/// Tiles between two barriers, and how many such steps shared memory holds.
constexpr uint32_t STEP_TILES = 2, STAGES = 4;
constexpr uint32_t TILE_BYTES = BATCH_ROWS * TILE_WIDTH, RING_BYTES = STAGES * STEP_TILES * TILE_BYTES;

// Gates and ups may differ in format, so a block's warps can reach a barrier in different copies of the code.

/// A batch's activations on their way through shared memory. Four threads copy each row. The scales are few, and are
/// all fetched at the start.
class BatchRows {
  public:
    static __host__ __device__ uint32_t shared_bytes(uint32_t tiles) {
        return RING_BYTES + tiles * BATCH_ROWS * sizeof(float);
    }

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
        sync_roles();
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
DEVICE void multiply_strips(Sums& sums, const uint8_t* matrix, Codebook codebook, uint32_t strip_bytes,
                            uint32_t first_strip, uint32_t last_strip, BatchRows& activations) {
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
                weights[s] = Tile<F>::decode(raw[s], tile, lane, codebook);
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
                for (uint32_t s = 0; s < WARP_STRIPS; ++s)
                    accumulate<F, false>(sums[2 * pair][s], weights[s], low, {scales.x, scales.y});
                if (16 * pair + 8 >= activations.rows) break;
#pragma unroll
                for (uint32_t s = 0; s < WARP_STRIPS; ++s)
                    accumulate<F, false>(sums[2 * pair + 1][s], weights[s], high, {scales.z, scales.w});
            }
        }
    }
}

/// Half the warps hold gates and half hold ups. They meet in shared memory, half a batch at a time.
constexpr uint32_t MEETING_ROWS = 32, MEETING_PITCH = BLOCK_OUTPUTS + 8;

DEVICE void write_hidden(const Sums& sums, const Experts& op, const Blocks& hidden, const Batch& batch) {
    constexpr uint32_t SLICES = BLOCK_OUTPUTS / 2 / 8;
    float(*meeting)[MEETING_PITCH] = reinterpret_cast<float(*)[MEETING_PITCH]>(dynamic_shared());
    const uint32_t warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const uint32_t within = threadIdx.x % SLICES * 8, column = blockIdx.x * (BLOCK_OUTPUTS / 2) + within;
#pragma unroll
    for (uint32_t first = 0; first < BATCH_ROWS; first += MEETING_ROWS) {
        if (first >= batch.rows) break;
        // Whatever this memory held must have been read.
        sync_roles();
#pragma unroll
        for (uint32_t i = 0; i < MEETING_ROWS / 4; ++i)
#pragma unroll
            for (uint32_t s = 0; s < WARP_STRIPS; ++s) {
                const float(&sum)[4] = sums[first / 8 + i / 2][s];
                *reinterpret_cast<float2*>(
                    &meeting[i / 2 * 8 + 2 * t + i % 2][warp * WARP_OUTPUTS + s * STRIP_ROWS + 2 * g]) = {
                    sum[i % 2], sum[i % 2 + 2]};
            }
        sync_roles();
#pragma unroll 1
        for (uint32_t row = threadIdx.x / SLICES; row < MEETING_ROWS && first + (row & ~3) < batch.rows;
             row += THREADS / SLICES) {
            const Slice product = column < op.hidden
                                      ? activate(&meeting[row][within], &meeting[row][BLOCK_OUTPUTS / 2 + within])
                                      : Slice{};
            hidden.put(batch.first_slot + first + row, column, product, first + row < batch.rows);
        }
    }
}

DEVICE void write_outputs(const Sums& sums, const Experts& op, Activation* outputs, const Batch& batch) {
    const uint32_t g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const uint32_t column = blockIdx.x * BLOCK_OUTPUTS + threadIdx.x / WARP * WARP_OUTPUTS + 2 * g;
    Activation* const first = outputs + size_t(batch.first_slot + 2 * t) * op.width + column;
#pragma unroll
    for (uint32_t i = 0; i < BATCH_ROWS / 4; ++i) {
        const uint32_t row = i / 2 * 8 + i % 2;
        if (i % 4 == 0 && row >= batch.rows) break;
#pragma unroll
        for (uint32_t s = 0; s < WARP_STRIPS; ++s)
            if (row + 2 * t < batch.rows && column + s * STRIP_ROWS < op.width)
                *reinterpret_cast<uint32_t*>(first + row * op.width + s * STRIP_ROWS) =
                    pack_halves(sums[i / 2][s][i % 2], sums[i / 2][s][i % 2 + 2]);
    }
}

/// Either stage of the experts: one kernel for both halves the code, which has a copy for each format.
__global__ void __launch_bounds__(THREADS, 2)
    multiply_batches(const __grid_constant__ Experts op, const __grid_constant__ ExpertBatches work, bool down) {
    if (down && is_collector(op)) return collect_from_host(op, blockIdx.x == 0);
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
    const uint32_t room = BatchRows::shared_bytes(activations.tiles);
    const Codebook codebook = down ? Codebook::copy(op.down.format, room)
                                   : Codebook::copy_pair(op.gate.format, op.up.format, warp >= WARPS / 2, room);
    __syncthreads();
    // The sums live within a format's copy, so that a format that runs out of registers slows no other.
    dispatch_format(matrix.format, [&]<Format F>() {
        if constexpr (!is_float(F)) {
            Sums sums = {};
            multiply_strips<F>(sums, batch.blob + matrix.offset, codebook, matrix.strip_bytes, first_strip, last_strip,
                               activations);
            if (down)
                write_outputs(sums, op, work.outputs, batch);
            else
                write_hidden(sums, op, work.hidden, batch);
        }
    });
}

}  // namespace

void make_batch_hidden(const Experts& op, const ExpertBatches& work, Launch& launch) {
    constexpr uint32_t MEETING_BYTES = MEETING_ROWS * MEETING_PITCH * sizeof(float);
    // The other half holds the scales of rows up to about 8,000 wide.
    static_assert(MEETING_BYTES <= TURING_SHARED_BYTES && RING_BYTES <= TURING_SHARED_BYTES / 2);
    start(launch, multiply_batches,
          {{divide_up(op.hidden, BLOCK_OUTPUTS / 2), work.batch_limit},
           THREADS,
           max(BatchRows::shared_bytes(work.input.tiles) + Codebook::pair_bytes(op.gate.format, op.up.format),
               MEETING_BYTES)},
          op, work, false);
}

void make_batch_outputs(const Experts& op, const ExpertBatches& work, Launch& launch) {
    start(launch, multiply_batches,
          {with_collector(op, {divide_up(op.width, BLOCK_OUTPUTS), work.batch_limit}), THREADS,
           BatchRows::shared_bytes(work.hidden.tiles) + Codebook::bytes(op.down.format)},
          op, work, true);
}
