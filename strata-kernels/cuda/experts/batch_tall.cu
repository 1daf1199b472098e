// The routed experts' products for prompt rows, by the integer contract. A block multiplies a batch by some strips.
//
// Gates and ups may differ in format, so a block's warps can reach a barrier in different copies of the code.
#include "experts/batch_ring.cuh"
#include "matmul/dispatch.cuh"
#include "matmul/product.cuh"

namespace {

constexpr uint32_t WARPS = BATCH_WARPS, THREADS = BATCH_THREADS;

/// A warp decodes two tiles at a time. With Q2_0 they are of two strips, so that each activation it reads serves twice.
/// Other decoders leave no registers for that many sums, and take two tiles of one strip.
constexpr FormatSet LIGHT = set_of(FORMAT_Q2_0);

/// `sums[n][s]` is the fragment of strip `s` and rows `8 n` to `8 n + 7`.
template <uint32_t STRIPS>
using Sums = float[BATCH_ROWS / 8][STRIPS][4];

/// Weights are called into L2 this many tiles at a time, one such stretch ahead.
constexpr uint32_t STRETCH_TILES = 10;

/// A warp's strips. Those past the matrix's end repeat its last.
template <uint32_t STRIPS>
struct Strips {
    const uint8_t* matrix;
    uint32_t bytes, first, last;

    DEVICE const uint8_t* operator[](uint32_t s) const {
        __builtin_assume(__isGlobal(matrix));
        return matrix + min(first + s, last) * bytes;
    }

    DEVICE void prefetch_range(uint32_t from, uint32_t length) const {
        if (const uint32_t s = threadIdx.x % WARP; s < STRIPS && from < bytes)
            prefetch((*this)[s] + from, min(length, bytes - from), 0, 1);
    }
};

template <Format F, uint32_t STRIPS>
DEVICE void multiply_codes(Sums<STRIPS>& sums, const Strips<STRIPS>& strips, Codebook codebook,
                           BatchRing& activations) {
    constexpr uint32_t STRETCH_BYTES = STRETCH_TILES * Tile<F>::bytes, AT_ONCE = STEP_TILES / STRIPS;
    const uint32_t lane = threadIdx.x % WARP, tiles = activations.tiles;
    // Scales that several tiles share lie at the end.
    strips.prefetch_range(tiles * Tile<F>::bytes, strips.bytes);
    strips.prefetch_range(0, STRETCH_BYTES);
    typename Tile<F>::Raw raw[2];
    const auto load = [&](uint32_t i, uint32_t tile) {
        const uint8_t* const strip = strips[i % STRIPS];
        if constexpr (Tile<F>::has_block_scales) {
            // These have whole steps, whose tiles share their addresses and block scales.
            tile = min(tile, tiles - AT_ONCE);
            raw[i] = Tile<F>::load(strip + tile * Tile<F>::bytes + i / STRIPS * Tile<F>::bytes,
                                   Tile<F>::block_scales(strip, tile, tiles), lane);
        } else {
            raw[i] = Tile<F>::load(strip, min(tile + i / STRIPS, tiles - 1), tiles, lane);
        }
    };
    load(0, 0), load(1, 0);
#pragma unroll 1
    for (uint32_t first = 0; first < tiles; first += STRETCH_TILES) {
        strips.prefetch_range(first * Tile<F>::bytes + STRETCH_BYTES, STRETCH_BYTES);
#pragma unroll 1
        for (uint32_t tile = first; tile < min(first + STRETCH_TILES, tiles); tile += AT_ONCE) {
            Codes weights[2];
#pragma unroll
            for (uint32_t i = 0; i < 2; ++i) weights[i] = Tile<F>::decode(raw[i], tile + i / STRIPS, lane, codebook);
            load(0, tile + AT_ONCE), load(1, tile + AT_ONCE);
            if (AT_ONCE == STEP_TILES || tile % STEP_TILES == 0) activations.reach(tile);
            const BatchRing::Place* const place = activations.place_of(tile);
#pragma unroll
            for (uint32_t n = 0; n < BATCH_ROWS / 8; ++n) {
                if (n && 8 * n >= activations.rows) break;
#pragma unroll
                for (uint32_t i = 0; i < 2; ++i)
                    accumulate<F, false, BATCH_ROWS>(sums[n][i % STRIPS], weights[i], place[i / STRIPS].lane_codes(n),
                                                     place[i / STRIPS].lane_scales(n));
            }
        }
    }
}

/// A step of halves is one tile of weights.
template <Format F>
DEVICE void multiply_floats(Sums<1>& sums, const Strips<1>& strips, BatchRing& activations) {
    const uint32_t lane = threadIdx.x % WARP, tiles = activations.tiles / STEP_TILES;
    typename Tile<F>::Raw raw = Tile<F>::load(strips[0], 0, tiles, lane);
#pragma unroll 1
    for (uint32_t tile = 0; tile < tiles; ++tile) {
        uint32_t weights[4][4];
        decode_halves<F>(raw, tile, lane, weights);
        raw = Tile<F>::load(strips[0], min(tile + 1, tiles - 1), tiles, lane);
        activations.reach(tile * STEP_TILES);
#pragma unroll
        for (uint32_t n = 0; n < BATCH_ROWS / 8; ++n) {
            if (n && 8 * n >= activations.rows) break;
#pragma unroll
            for (uint32_t half = 0; half < 2; ++half) {
                const uint4 inputs = activations.place_of(tile * STEP_TILES)[half].lane_codes(n);
                mma_f16(sums[n][0], weights[2 * half], inputs.x, inputs.y);
                mma_f16(sums[n][0], weights[2 * half + 1], inputs.z, inputs.w);
            }
        }
    }
}

/// Half the warps hold gates and half hold ups. They meet in the ring's memory, half a batch at a time.
constexpr uint32_t EXCHANGE_ROWS = 32;

template <uint32_t STRIPS>
constexpr uint32_t BLOCK_OUTPUTS = WARPS * STRIPS * STRIP_ROWS;

template <uint32_t STRIPS>
using Exchange = float[EXCHANGE_ROWS][BLOCK_OUTPUTS<STRIPS> + 8];
static_assert(sizeof(Exchange<2>) <= BatchRing::BYTES);
static_assert(BatchRing::BYTES + 2 * Codebook::bytes(FORMAT_IQ1_M) < TURING_SHARED_BYTES);

template <uint32_t STRIPS>
DEVICE void write_hidden(const Sums<STRIPS>& sums, const Experts& op, const PreparedRows& hidden, const Batch& batch) {
    constexpr uint32_t SLICES = BLOCK_OUTPUTS<STRIPS> / 2 / 8;
    auto& exchange = *reinterpret_cast<Exchange<STRIPS>*>(dynamic_shared());
    const uint32_t warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const uint32_t within = threadIdx.x % SLICES * 8, column = blockIdx.x * (BLOCK_OUTPUTS<STRIPS> / 2) + within;
#pragma unroll
    for (uint32_t first = 0; first < BATCH_ROWS; first += EXCHANGE_ROWS) {
        if (first >= batch.rows) break;
        // Whatever this memory held must have been read.
        sync_roles();
#pragma unroll
        for (uint32_t i = 0; i < EXCHANGE_ROWS / 4; ++i)
#pragma unroll
            for (uint32_t s = 0; s < STRIPS; ++s) {
                const float(&sum)[4] = sums[first / 8 + i / 2][s];
                *reinterpret_cast<float2*>(
                    &exchange[i / 2 * 8 + 2 * t + i % 2][warp * STRIPS * STRIP_ROWS + s * STRIP_ROWS + 2 * g]) = {
                    sum[i % 2], sum[i % 2 + 2]};
            }
        sync_roles();  // Gates and ups are written.
#pragma unroll 1
        for (uint32_t row = threadIdx.x / SLICES; row < EXCHANGE_ROWS && first + (row & ~3) < batch.rows;
             row += THREADS / SLICES) {
            const Slice product = column < op.hidden ? activate(&exchange[row][within],
                                                                &exchange[row][BLOCK_OUTPUTS<STRIPS> / 2 + within])
                                                     : Slice{};
            hidden.put(batch.first_choice + first + row, column, product, first + row < batch.rows);
        }
    }
}

template <uint32_t STRIPS>
DEVICE void write_outputs(const Sums<STRIPS>& sums, const Experts& op, Activation* outputs, const Batch& batch) {
    const uint32_t g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const uint32_t column = blockIdx.x * BLOCK_OUTPUTS<STRIPS> + threadIdx.x / WARP * STRIPS * STRIP_ROWS + 2 * g;
    Activation* const first = outputs + size_t(batch.first_choice + 2 * t) * op.width + column;
#pragma unroll
    for (uint32_t i = 0; i < BATCH_ROWS / 4; ++i) {
        const uint32_t row = i / 2 * 8 + i % 2;
        if (i % 4 == 0 && row >= batch.rows) break;
#pragma unroll
        for (uint32_t s = 0; s < STRIPS; ++s)
            if (row + 2 * t < batch.rows && column + s * STRIP_ROWS < op.width)
                *reinterpret_cast<uint32_t*>(first + row * op.width + s * STRIP_ROWS) =
                    pack_halves(sums[i / 2][s][i % 2], sums[i / 2][s][i % 2 + 2]);
    }
}

/// Either step of the experts: one kernel for both halves the code, which has a copy for each format.
template <uint32_t STRIPS>
__global__ void __launch_bounds__(THREADS, 2)
    multiply_batches(const __grid_constant__ Experts op, const __grid_constant__ ExpertBatches work, bool down) {
    constexpr FormatSet SET = STRIPS == 2 ? LIGHT : ALL_FORMATS;
    wait_for_inputs();
    const Batch batch = work.batches[blockIdx.y];
    if (batch.rows == 0) return;
    const uint32_t warp = warp_index();
    const ExpertMatrix& matrix = down ? op.down : warp < WARPS / 2 ? op.gate : op.up;
    const Strips<STRIPS> strips{
        batch.blob + matrix.offset, matrix.strip_bytes,
        STRIPS * (down ? blockIdx.x * WARPS + warp : blockIdx.x * (WARPS / 2) + warp % (WARPS / 2)),
        ((down ? op.width : op.hidden) - 1) / STRIP_ROWS};
    BatchRing activations(down ? work.hidden : work.input, batch.rows, [&](uint32_t row) {
        return down ? batch.first_choice + row : work.members[batch.first_member + row];
    });
    const Codebook codebook =
        down ? Codebook::copy<SET>(op.down.format, BatchRing::BYTES)
             : Codebook::copy_pair<SET>(op.gate.format, op.up.format, warp >= WARPS / 2, BatchRing::BYTES);
    __syncthreads();  // Shows the codebook.
    Sums<STRIPS> sums = {};
    dispatch_format<SET>(matrix.format, [&]<Format F>() {
        if constexpr (is_float(F))
            multiply_floats<F>(sums, strips, activations);
        else
            multiply_codes<F>(sums, strips, codebook, activations);
    });
    if (down)
        write_outputs(sums, op, work.outputs, batch);
    else
        write_hidden(sums, op, work.hidden, batch);
}

template <uint32_t STRIPS>
void start_hidden(const Experts& op, const ExpertBatches& work, Launch& launch) {
    const uint32_t bytes = BatchRing::BYTES + Codebook::pair_bytes(op.gate.format, op.up.format);
    const dim3 grid{divide_up(op.hidden, BLOCK_OUTPUTS<STRIPS> / 2), work.batch_limit};
    start(launch, multiply_batches<STRIPS>, {grid, THREADS, bytes}, op, work, false);
}

template <uint32_t STRIPS>
void start_outputs(const Experts& op, const ExpertBatches& work, Launch& launch) {
    const uint32_t bytes = BatchRing::BYTES + Codebook::bytes(op.down.format);
    const dim3 grid{divide_up(op.width, BLOCK_OUTPUTS<STRIPS>), work.batch_limit};
    start(launch, multiply_batches<STRIPS>, {grid, THREADS, bytes}, op, work, true);
}

}  // namespace

void make_batch_hidden(const Experts& op, const ExpertBatches& work, Launch& launch) {
    (set_of(op.gate.format, op.up.format) & ~LIGHT ? start_hidden<1> : start_hidden<2>)(op, work, launch);
}

void make_batch_outputs(const Experts& op, const ExpertBatches& work, Launch& launch) {
    (set_of(op.down.format) & ~LIGHT ? start_outputs<1> : start_outputs<2>)(op, work, launch);
}
