// The experts' products for batches of few rows, whose time goes into reading the weights.
//
// A block holds its batch's rows whole in shared memory, so its warps meet no barrier while they multiply. Each keeps a
// run of tiles on its way to its registers, and many blocks share a multiprocessor.
#include "experts/batch.cuh"
#include "experts/from_host.cuh"
#include "matmul/strip.cuh"

namespace {

constexpr uint32_t TILE_STRIPS = TILE_WIDTH / STRIP_ROWS, WARPS = 2 * TILE_STRIPS, THREADS = WARPS * WARP;
/// `down` has short rows, so a warp takes several strips in turn.
constexpr uint32_t DOWN_STRIPS = 4;
/// The bytes of its weights that a warp calls into L2 while it waits for its rows.
constexpr uint32_t EARLY_BYTES = 3072;
constexpr FormatSet QUANTISED = ALL_FORMATS & ~FLOATS;

/// One of an expert's matrices.
DEVICE Matrix matrix_of(const Batch& batch, const ExpertMatrix& matrix, uint32_t inputs, uint32_t outputs) {
    return {batch.blob + matrix.offset, matrix.format, inputs, outputs, matrix.strip_bytes};
}

/// The shared expert's batches come first in the grid. They take the rows in order, and have no blob.
DEVICE Batch own_batch(const Experts& op, const ExpertBatches& work, const SharedExpert& shared) {
    if (blockIdx.y >= shared.batches) return work.batches[blockIdx.y - shared.batches];
    const uint32_t first = blockIdx.y * work.batch_rows;
    return {nullptr, first, first, min(work.batch_rows, op.rows - first)};
}

__host__ __device__ Operand operand_of(uint32_t rows, uint32_t tiles, uint32_t blocks = MAX_INPUT_BLOCKS,
                                       uint8_t* data = nullptr) {
    return {data, rows, tiles, blocks, divide_up(rows, ROW_TILE) * ROW_TILE};
}

/// Copies a batch's rows to shared memory. `members` names them, or if it is null they follow each other from `first`.
DEVICE Operand gather(const PreparedRows& source, const uint32_t* members, uint32_t first, uint32_t rows) {
    const Operand operand = operand_of(rows, source.tiles, source.blocks, dynamic_shared());
    const uint32_t lane = threadIdx.x % WARP;
#pragma unroll 1
    for (uint32_t row = warp_index(); row < rows; row += WARPS) {
        const size_t start = size_t(members ? members[first + row] : first + row) * source.tiles;
#pragma unroll 1
        for (uint32_t at = 16 * lane; at < source.tiles * TILE_WIDTH; at += 16 * WARP)
            copy_async(operand.row(row) + at, source.codes + start * TILE_WIDTH + at);
#pragma unroll 1
        for (uint32_t block = lane; block < source.tiles * source.blocks; block += WARP)
            copy_word_async(operand.scales() + block * operand.row_room + row,
                            source.scales + start * source.blocks + block);
    }
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();  // Shows everyone's copies, and any codebook.
    return operand;
}

DEVICE const uint8_t* strip_of(const Matrix& matrix, uint32_t strip) {
    const uint8_t* bytes = matrix.data + strip * matrix.strip_bytes;
    __builtin_assume(__isGlobal(bytes));
    return bytes;
}

DEVICE void prefetch_start(const Matrix& matrix, uint32_t strip) {
    if (strip * STRIP_ROWS < matrix.outputs)
        prefetch(strip_of(matrix, strip), min(matrix.strip_bytes, EARLY_BYTES), threadIdx.x % WARP, WARP);
}

template <FormatSet SET, typename Place>
DEVICE void multiply(const Matrix& matrix, uint32_t strip, Codebook codebook, const Operand& operand, Place place) {
    const uint32_t rows = (1u << operand.rows) - 1;
    if (operand.rows <= ROW_TILE)
        multiply_strip<SET, 10, 1>(strip_of(matrix, strip), matrix.format, codebook, operand, rows, place);
    else
        multiply_strip<SET, 10, 2>(strip_of(matrix, strip), matrix.format, codebook, operand, rows, place);
}

/// A block makes 64 hidden values of a batch, with a strip of gate or up for each warp.
template <FormatSet SET>
__global__ __launch_bounds__(THREADS, 3) void short_hidden(const __grid_constant__ Experts op,
                                                           const __grid_constant__ ExpertBatches work,
                                                           const __grid_constant__ SharedExpert shared,
                                                           uint32_t codebooks) {
    __shared__ __align__(16) float sums[2][SHORT_BATCH_ROWS][TILE_WIDTH];
    wait_for_inputs();
    const Batch batch = own_batch(op, work, shared);
    const bool is_shared = blockIdx.y < shared.batches;
    const PreparedRows& hidden = is_shared ? shared.hidden : work.hidden;
    if (batch.rows == 0 || blockIdx.x >= hidden.tiles) return;
    const uint32_t warp = warp_index(), is_up = warp / TILE_STRIPS,
                   strip = blockIdx.x * TILE_STRIPS + warp % TILE_STRIPS;
    const Matrix matrix = !is_shared ? matrix_of(batch, is_up ? op.up : op.gate, op.width, op.hidden)
                          : is_up    ? op.shared_up
                                     : op.shared_gate;
    prefetch_start(matrix, strip);
    const Codebook codebook =
        Codebook::copy_pair<SET>(is_shared ? op.shared_gate.format : op.gate.format,
                                 is_shared ? op.shared_up.format : op.up.format, is_up, codebooks);
    const Operand operand = gather(is_shared ? shared.input : work.input, is_shared ? nullptr : work.members,
                                   batch.first_member, batch.rows);

    if (strip * STRIP_ROWS < matrix.outputs)
        multiply<SET>(matrix, strip, codebook, operand, [&](uint32_t row, uint32_t pair, float2 values) {
            reinterpret_cast<float2*>(sums[is_up][row] + warp % TILE_STRIPS * STRIP_ROWS)[pair] = values;
        });
    __syncthreads();  // Gates and ups are written.

    const uint32_t row = threadIdx.x / TILE_LANES, within = threadIdx.x % TILE_LANES * SLICE_VALUES;
    if (warp * (WARP / TILE_LANES) >= batch.rows) return;
    const uint32_t column = blockIdx.x * TILE_WIDTH + within;
    const bool exists = row < batch.rows && column < matrix.outputs;
    hidden.put(batch.first_choice + row, column,
               exists ? activate(sums[0][row] + within, sums[1][row] + within) : Slice{}, row < batch.rows);
}

template <FormatSet SET>
__global__ __launch_bounds__(THREADS, 3) void short_outputs(const __grid_constant__ Experts op,
                                                            const __grid_constant__ ExpertBatches work,
                                                            const __grid_constant__ SharedExpert shared,
                                                            uint32_t codebooks) {
    if (is_collector(op)) return collect_from_host(op, blockIdx.x == 0);
    // The batches were final before the previous launch began.
    const Batch batch = own_batch(op, work, shared);
    if (batch.rows == 0) return wait_for_inputs();
    const bool is_shared = blockIdx.y < shared.batches;
    const Matrix matrix = is_shared ? op.shared_down : matrix_of(batch, op.down, op.hidden, op.width);
    const uint32_t first = blockIdx.x * WARPS * DOWN_STRIPS + warp_index();
    const uint32_t end = min(first + WARPS * DOWN_STRIPS, divide_up(op.width, STRIP_ROWS));
    prefetch_start(matrix, first);
    const Codebook codebook = Codebook::copy<SET>(matrix.format, codebooks);
    wait_for_inputs();
    const Operand operand = gather(is_shared ? shared.hidden : work.hidden, nullptr, batch.first_choice, batch.rows);

#pragma unroll 1
    for (uint32_t strip = first; strip < end; strip += WARPS)
        multiply<SET>(matrix, strip, codebook, operand, [&](uint32_t row, uint32_t pair, float2 sums) {
            const uint32_t column = strip * STRIP_ROWS + 2 * pair;
            const size_t at = size_t(batch.first_choice + row) * op.width + column;
            if (column >= op.width) return;
            if (is_shared)
                *reinterpret_cast<float2*>(shared.outputs + at) = sums;
            else
                *reinterpret_cast<uint32_t*>(work.outputs + at) = pack_halves(sums.x, sums.y);
        });
}

uint32_t codebook_bytes(const Experts& op) {
    return max(
        max(Codebook::pair_bytes(op.gate.format, op.up.format), Codebook::bytes(op.down.format)),
        max(Codebook::pair_bytes(op.shared_gate.format, op.shared_up.format), Codebook::bytes(op.shared_down.format)));
}

}  // namespace

uint32_t short_batch_rows(const Experts& op, const Launch& launch) {
    const uint32_t tiles = divide_up(max(max(op.width, op.hidden), op.shared_down.inputs), TILE_WIDTH);
    const auto bytes = [&](uint32_t rows) {
        return operand_of(rows, tiles).bytes() + codebook_bytes(op) + 2 * SHORT_BATCH_ROWS * TILE_WIDTH * sizeof(float);
    };
    // A gaming card would have room for only one block of the taller batches.
    const uint32_t rows = launch.architecture == 90 ? SHORT_BATCH_ROWS : ROW_TILE;
    return bytes(rows) <= portable_shared_bytes(launch) ? rows : 0;
}

void multiply_short_batches(const Experts& op, const ExpertBatches& work, const SharedExpert& shared, Launch& launch) {
    const auto run = [&](auto kernel, dim3 grid, uint32_t tiles) {
        const uint32_t codebooks = operand_of(work.batch_rows, tiles).bytes();
        start(launch, kernel, {grid, THREADS, codebooks + codebook_bytes(op)}, op, work, shared, codebooks);
    };
    const uint32_t batches = shared.batches + work.batch_limit,
                   hidden_tiles = max(work.hidden.tiles, shared.hidden.tiles);
    const FormatSet first = set_of(op.gate.format, op.up.format) |
                            (shared.batches ? set_of(op.shared_gate.format, op.shared_up.format) : 0);
    const FormatSet last = set_of(op.down.format) | (shared.batches ? set_of(op.shared_down.format) : 0);
    run(first & ~COMMON ? short_hidden<QUANTISED> : short_hidden<COMMON>, {hidden_tiles, batches}, work.input.tiles);
    run(last & ~COMMON_DOWN ? short_outputs<QUANTISED> : short_outputs<COMMON_DOWN>,
        with_collector(op, {divide_up(op.width, WARPS * DOWN_STRIPS * STRIP_ROWS), batches}), hidden_tiles);
}
