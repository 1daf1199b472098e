// The routed experts' products for prompt rows, by the integer contract. A block multiplies a batch by some strips.
//
// Gates and ups may differ in format, so a block's warps can reach a barrier in different copies of the code.
#include "experts/batch_ring.cuh"
#include "matmul/dispatch.cuh"
#include "matmul/product.cuh"

namespace {

constexpr uint32_t WARPS = BATCH_WARPS, THREADS = BATCH_THREADS;

/// `sums[n]` is the fragment of rows `8 n` to `8 n + 7`.
using Sums = float[BATCH_ROWS / 8][4];

/// Weights are called into L2 this many tiles at a time, one such stretch ahead.
constexpr uint32_t STRETCH_TILES = 10;
/// A short batch is multiplied up to a multiple of this many rows, whose MMAs overlap.
constexpr uint32_t GRAIN = 16;

/// A warp's strip. One past the matrix's end repeats its last.
struct Strip {
    const uint8_t* matrix;
    uint32_t bytes, index, last;

    DEVICE const uint8_t* start() const {
        __builtin_assume(__isGlobal(matrix));
        return matrix + min(index, last) * bytes;
    }

    DEVICE void prefetch_range(uint32_t from, uint32_t length) const {
        if (from < bytes) prefetch(start() + from, min(length, bytes - from), threadIdx.x % WARP, WARP);
    }
};

/// A warp decodes a step's two tiles at a time.
template <Format F>
DEVICE void multiply_codes(Sums& sums, const Strip& strip, Codebook codebook, BatchRing& activations) {
    constexpr uint32_t STRETCH_BYTES = STRETCH_TILES * Tile<F>::bytes;
    const uint32_t lane = threadIdx.x % WARP, tiles = activations.tiles;
    if (!activations.is_held) {
        // Scales that several tiles share lie at the end.
        strip.prefetch_range(tiles * Tile<F>::bytes, strip.bytes);
        strip.prefetch_range(0, STRETCH_BYTES);
    }
    typename Tile<F>::Raw raw[STEP_TILES];
    const auto load = [&](uint32_t i, uint32_t tile) {
        if constexpr (Tile<F>::has_block_scales) {
            // These have whole steps, whose tiles share their addresses and block scales.
            tile = min(tile, tiles - STEP_TILES);
            raw[i] = Tile<F>::load(strip.start() + tile * Tile<F>::bytes + i * Tile<F>::bytes,
                                   Tile<F>::block_scales(strip.start(), tile, tiles), lane);
        } else {
            raw[i] = Tile<F>::load(strip.start(), min(tile + i, tiles - 1), tiles, lane);
        }
    };
    load(0, 0), load(1, 0);
#pragma unroll 1
    for (uint32_t first = 0; first < tiles; first += STRETCH_TILES) {
        strip.prefetch_range(first * Tile<F>::bytes + STRETCH_BYTES, STRETCH_BYTES);
#pragma unroll 1
        for (uint32_t tile = first; tile < min(first + STRETCH_TILES, tiles); tile += STEP_TILES) {
            Codes weights[STEP_TILES];
#pragma unroll
            for (uint32_t i = 0; i < STEP_TILES; ++i) weights[i] = Tile<F>::decode(raw[i], tile + i, lane, codebook);
            load(0, tile + STEP_TILES), load(1, tile + STEP_TILES);
            activations.reach(tile);
            const BatchRing::Place* const place = activations.place_of(tile);
#pragma unroll
            for (uint32_t n = 0; n < BATCH_ROWS / 8; ++n) {
                if (n && 8 * n % GRAIN == 0 && 8 * n >= activations.rows) break;
#pragma unroll
                for (uint32_t i = 0; i < STEP_TILES; ++i)
                    accumulate<F, false, BATCH_ROWS>(sums[n], weights[i], place[i].lane_codes(n),
                                                     place[i].lane_scales(n));
            }
        }
    }
}

/// A step of halves is one tile of weights.
template <Format F>
DEVICE void multiply_floats(Sums& sums, const Strip& strip, BatchRing& activations) {
    const uint32_t lane = threadIdx.x % WARP, tiles = activations.tiles / STEP_TILES;
    typename Tile<F>::Raw raw = Tile<F>::load(strip.start(), 0, tiles, lane);
#pragma unroll 1
    for (uint32_t tile = 0; tile < tiles; ++tile) {
        uint32_t weights[4][4];
        decode_halves<F>(raw, tile, lane, weights);
        raw = Tile<F>::load(strip.start(), min(tile + 1, tiles - 1), tiles, lane);
        activations.reach(tile * STEP_TILES);
#pragma unroll
        for (uint32_t n = 0; n < BATCH_ROWS / 8; ++n) {
            if (n && 8 * n >= activations.rows) break;
#pragma unroll
            for (uint32_t half = 0; half < 2; ++half) {
                const uint4 inputs = activations.place_of(tile * STEP_TILES)[half].lane_codes(n);
                mma_f16(sums[n], weights[2 * half], inputs.x, inputs.y);
                mma_f16(sums[n], weights[2 * half + 1], inputs.z, inputs.w);
            }
        }
    }
}

/// Half the warps hold gates and half hold ups. They meet in the ring's memory, half a batch at a time.
constexpr uint32_t EXCHANGE_ROWS = 32;

constexpr uint32_t BLOCK_OUTPUTS = WARPS * STRIP_ROWS;

using Exchange = float[EXCHANGE_ROWS][BLOCK_OUTPUTS + 8];
static_assert(sizeof(Exchange) <= BatchRing::BYTES);
static_assert(BatchRing::BYTES + 2 * Codebook::bytes(FORMAT_IQ1_M) < TURING_SHARED_BYTES);

DEVICE void write_hidden(const Sums& sums, const Experts& op, const PreparedRows& hidden, const Batch& batch) {
    constexpr uint32_t SLICES = BLOCK_OUTPUTS / 2 / 8;
    auto& exchange = *reinterpret_cast<Exchange*>(dynamic_shared());
    const uint32_t warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const uint32_t within = threadIdx.x % SLICES * 8, column = blockIdx.x * (BLOCK_OUTPUTS / 2) + within;
#pragma unroll
    for (uint32_t first = 0; first < BATCH_ROWS; first += EXCHANGE_ROWS) {
        if (first >= batch.rows) break;
        // Whatever this memory held must have been read.
        sync_roles();
#pragma unroll
        for (uint32_t i = 0; i < EXCHANGE_ROWS / 4; ++i) {
            const float(&sum)[4] = sums[first / 8 + i / 2];
            *reinterpret_cast<float2*>(&exchange[i / 2 * 8 + 2 * t + i % 2][warp * STRIP_ROWS + 2 * g]) = {
                sum[i % 2], sum[i % 2 + 2]};
        }
        sync_roles();  // Gates and ups are written.
#pragma unroll 1
        for (uint32_t row = threadIdx.x / SLICES; row < EXCHANGE_ROWS && first + (row & ~3) < batch.rows;
             row += THREADS / SLICES) {
            const Slice product = column < op.hidden
                                      ? activate(&exchange[row][within], &exchange[row][BLOCK_OUTPUTS / 2 + within])
                                      : Slice{};
            hidden.put(batch.first_choice + first + row, column, product, first + row < batch.rows);
        }
    }
}

DEVICE void write_outputs(const Sums& sums, const Experts& op, Activation* outputs, const Batch& batch, uint32_t pass) {
    const uint32_t g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const uint32_t column = pass * BLOCK_OUTPUTS + threadIdx.x / WARP * STRIP_ROWS + 2 * g;
    Activation* const first = outputs + size_t(batch.first_choice + 2 * t) * op.width + column;
#pragma unroll
    for (uint32_t i = 0; i < BATCH_ROWS / 4; ++i) {
        const uint32_t row = i / 2 * 8 + i % 2;
        if (i % 4 == 0 && row >= batch.rows) break;
        if (row + 2 * t < batch.rows && column < op.width)
            *reinterpret_cast<uint32_t*>(first + row * op.width) =
                pack_halves(sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]);
    }
}

__host__ __device__ bool holds_hidden(const ExpertBatches& work) { return work.hidden.tiles <= BatchRing::HELD_TILES; }

/// Either step of the experts: one kernel for both halves the code, which has a copy for each format. A block
/// that holds its rows makes several *passes*, each with further strips.
__global__ void __launch_bounds__(THREADS, 2)
    multiply_batches(const __grid_constant__ Experts op, const __grid_constant__ ExpertBatches work, bool down) {
    wait_for_inputs();
    const Batch batch = work.batches[blockIdx.y];
    if (batch.rows == 0) return;
    const uint32_t warp = warp_index();
    const ExpertMatrix& matrix = down ? op.down : warp < WARPS / 2 ? op.gate : op.up;
    Strip strip{batch.blob + matrix.offset, matrix.strip_bytes,
                down ? blockIdx.x * WARPS + warp : blockIdx.x * (WARPS / 2) + warp % (WARPS / 2),
                ((down ? op.width : op.hidden) - 1) / STRIP_ROWS};
    const bool is_held = down && holds_hidden(work);
    if (is_held) strip.prefetch_range(0, strip.bytes);
    BatchRing activations(down ? work.hidden : work.input, batch.rows, is_held, [&](uint32_t row) {
        return down ? batch.first_choice + row : work.members[batch.first_member + row];
    });
    const Codebook codebook =
        down ? Codebook::copy(op.down.format, BatchRing::HELD_BYTES)
             : Codebook::copy_pair(op.gate.format, op.up.format, warp >= WARPS / 2, BatchRing::BYTES);
    activations.begin();
#pragma unroll 1
    for (uint32_t pass = blockIdx.x;;) {
        Strip next = strip;
        next.index += gridDim.x * WARPS;
        if (is_held && next.index <= next.last) next.prefetch_range(0, next.bytes);
        Sums sums = {};
        dispatch_format(matrix.format, [&]<Format F>() {
            if constexpr (is_float(F))
                multiply_floats<F>(sums, strip, activations);
            else
                multiply_codes<F>(sums, strip, codebook, activations);
        });
        if (!down) return write_hidden(sums, op, work.hidden, batch);
        write_outputs(sums, op, work.outputs, batch, pass);
        if (next.index > next.last) return;
        strip = next, pass += gridDim.x;
    }
}

}  // namespace

void make_batch_hidden(const Experts& op, const ExpertBatches& work, Launch& launch) {
    const uint32_t bytes = BatchRing::BYTES + Codebook::pair_bytes(op.gate.format, op.up.format);
    const dim3 grid{divide_up(op.hidden, BLOCK_OUTPUTS / 2), work.batch_limit};
    start(launch, multiply_batches, {grid, THREADS, bytes}, op, work, false);
}

void make_batch_outputs(const Experts& op, const ExpertBatches& work, Launch& launch) {
    const uint32_t bytes = BatchRing::HELD_BYTES + Codebook::bytes(op.down.format);
    const uint32_t passes = divide_up(op.width, BLOCK_OUTPUTS);
    const dim3 grid{holds_hidden(work) ? min(passes, 2u) : passes, work.batch_limit};
    start(launch, multiply_batches, {grid, THREADS, bytes}, op, work, true);
}
