// The pieces of flash attention that the dense and the listed kernel share.
//
// A warp works on 16 queries, which are the rows of its matrix products. Each row's arithmetic is its own, and a tile
// of tokens that is wholly masked changes none of its bits.
#pragma once

#include <type_traits>

#include "attention.cuh"

constexpr uint32_t FLASH_WARPS = 4;
constexpr uint32_t FLASH_THREADS = FLASH_WARPS * WARP;
constexpr uint32_t QUERY_TILE = 16;
/// Tokens in the columns of one matrix product. Lane `4 g + t` moves slice `t` of each chunk of token `g`.
constexpr uint32_t OCTET = 8;

/// Calls `visit` with the head width as a constant.
template <typename Visit>
void with_head_width(const Attention& op, Launch& launch, Visit visit) {
    switch (op.head_width) {
        case 64:
            return visit(std::integral_constant<uint32_t, 64>());
        case 128:
            return visit(std::integral_constant<uint32_t, 128>());
        case 256:
            return visit(std::integral_constant<uint32_t, 256>());
        default:
            launch.error = cudaErrorInvalidValue;
    }
}

/// One head of one row of the window.
struct Query {
    uint32_t row, head;

    /// Its raw values, which its gates follow.
    DEVICE const uint4* input(const Attention& op) const {
        return slices_of(op.query, size_t(row) * op.heads + head, op.head_width * (op.gated ? 2 : 1));
    }

    DEVICE uint4 gates(const Attention& op, uint32_t slice) const {
        return op.gated ? input(op)[op.head_width / SLICE_VALUES + slice] : uint4{};
    }

    DEVICE void write(const Attention& op, uint32_t slice, Slice values, uint4 gates) const {
        const Slice gate = unpack_slice(gates);
#pragma unroll
        for (int i = 0; i < SLICE_VALUES; ++i) values.values[i] *= op.gated ? fast_sigmoid(gate.values[i]) : 1.f;
        reinterpret_cast<uint4*>(op.output + (size_t(row) * op.heads + head) * op.head_width)[slice] =
            pack_slice(values);
    }
};

/// A prepared query in shared memory, padded so that eight of them lie in different banks.
template <uint32_t WIDTH>
using QueryRow = uint4[WIDTH / SLICE_VALUES + 1];

/// One warp normalises and rotates `count` queries, of which `locate` names each. They come from before the launch
/// that appends, so this need not wait for the inputs.
template <uint32_t WIDTH, typename Locate>
DEVICE void prepare_queries(const Attention& op, QueryRow<WIDTH>* queries, uint32_t count, Locate locate) {
    constexpr uint32_t LANES = WIDTH / SLICE_VALUES, STEP = WARP / LANES;
    const uint32_t slice = threadIdx.x % LANES, first = threadIdx.x % WARP / LANES;
    for (uint32_t i = first; i < count; i += STEP) copy_async(&queries[i][slice], locate(i).input(op) + slice);
    commit_copies();
    Preparation prepare;
    uint32_t prepared = ~0u;
#pragma unroll 1
    for (uint32_t i = first; i < count; i += STEP) {
        const uint32_t row = locate(i).row;
        if (row != prepared) prepare = Preparation(op.rope, op.window.rows[row].position, op.query_norm, LANES);
        prepared = row;
        wait_for_copies<0>();
        queries[i][slice] = prepare(unpack_slice(queries[i][slice]), op.epsilon);
    }
}

/// The A fragments of a tile of queries, for the two steps of one chunk.
struct QueryChunk {
    uint32_t steps[2][4];

    template <uint32_t WIDTH>
    DEVICE void load(const QueryRow<WIDTH>* queries, uint32_t chunk) {
        const uint32_t lane = threadIdx.x % WARP;
        const uint4* row = queries[lane % QUERY_TILE] + chunk * CHUNK_SLICES + lane / QUERY_TILE;
        load_matrices(steps[0], row);
        load_matrices(steps[1], row + 2);
    }

    DEVICE void multiply(float (&scores)[4], uint4 keys) const {
        mma_f16(scores, steps[0], keys.x, keys.y);
        mma_f16(scores, steps[1], keys.z, keys.w);
    }
};

/// An octet of keys or values in shared memory, by chunk and `staged_slot`.
template <uint32_t WIDTH>
using StagedOctet = uint4[WIDTH / SLICE_VALUES / CHUNK_SLICES][WARP];

/// Swizzled, so that one slice of all eight tokens lies in different banks.
DEVICE uint32_t staged_slot(uint32_t token, uint32_t slice) { return token * CHUNK_SLICES + (slice ^ token / 2); }

/// Starts copying an octet. `from` is the lane's slice of its token's first chunk.
template <uint32_t WIDTH>
DEVICE void stage_octet(StagedOctet<WIDTH>& octet, const uint4* from) {
    const uint32_t slot = staged_slot(threadIdx.x % WARP / 4, threadIdx.x % 4);
#pragma unroll
    for (uint32_t chunk = 0; chunk < WIDTH / SLICE_VALUES / CHUNK_SLICES; ++chunk)
        copy_async(&octet[chunk][slot], from + chunk * CHUNK_STRIDE);
}

/// The lane's first slice of a token's key, given the token's block.
DEVICE const uint4* lane_slice(const uint4* block, uint32_t token) {
    return block + token % BLOCK_TOKENS * CHUNK_SLICES + threadIdx.x % CHUNK_SLICES;
}

/// A warp's running softmax and its weighted sums over `CHUNKS` chunks of the values. Lane `4 g + t` serves queries
/// `g` and `g + 8`, its two halves.
template <uint32_t WIDTH, uint32_t CHUNKS>
struct Softmax {
    /// From a score to the binary logarithm of its weight.
    float scale;
    float largest[2] = {-INFINITY, -INFINITY}, totals[2] = {};
    float sums[CHUNKS * CHUNK_SLICES][4] = {};

    DEVICE explicit Softmax(uint32_t head_width) : scale(1.44269504f / sqrtf(float(head_width))) {}

    /// Takes in a tile of tokens. Masked scores are minus infinity, and the first tile has some that are not.
    template <uint32_t OCTETS>
    DEVICE void add(const float (&scores)[OCTETS][4], const StagedOctet<WIDTH>* values, uint32_t first_chunk) {
        uint32_t weights[OCTETS / 2][4];
        float shrink[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float best = scores[0][2 * half];
#pragma unroll
            for (const auto& octet : scores) best = fmaxf(best, fmaxf(octet[2 * half], octet[2 * half + 1]));
            best = fmaxf(best, __shfl_xor_sync(~0u, best, 1));
            best = fmaxf(fmaxf(best, __shfl_xor_sync(~0u, best, 2)) * scale, largest[half]);
            shrink[half] = approximate_exp2(largest[half] - best);
            largest[half] = best;
            totals[half] *= shrink[half];
#pragma unroll
            for (int octet = 0; octet < OCTETS; ++octet) {
                const float even = approximate_exp2(fmaf(scores[octet][2 * half], scale, -best));
                const float odd = approximate_exp2(fmaf(scores[octet][2 * half + 1], scale, -best));
                totals[half] += even + odd;
                weights[octet / 2][octet % 2 * 2 + half] = pack_halves(even, odd);
            }
        }
        if (__any_sync(~0u, shrink[0] != 1.f || shrink[1] != 1.f)) {
#pragma unroll
            for (auto& sum : sums) sum[0] *= shrink[0], sum[1] *= shrink[0], sum[2] *= shrink[1], sum[3] *= shrink[1];
        }
        const uint32_t lane = threadIdx.x % WARP;
#pragma unroll
        for (int step = 0; step < OCTETS / 2; ++step) {
#pragma unroll
            for (int slice = 0; slice < CHUNKS * CHUNK_SLICES; slice += 2) {
                const uint4* chunk = values[2 * step + lane / OCTET % 2][first_chunk + slice / CHUNK_SLICES];
                uint32_t columns[4];
                load_matrices_transposed(columns, chunk + staged_slot(lane % OCTET, slice % CHUNK_SLICES + lane / 16));
                mma_f16(sums[slice], weights[step], columns[0], columns[1]);
                mma_f16(sums[slice + 1], weights[step], columns[2], columns[3]);
            }
        }
    }

    /// Completes `totals`, of which each lane had a part.
    DEVICE void finish() { totals[0] = warp_sum<4>(totals[0]), totals[1] = warp_sum<4>(totals[1]); }

    /// Slice `t` of a chunk of the finished result.
    DEVICE Slice result(int half, int chunk) const {
        const float inverse = approximate_inverse(totals[half]);
        Slice slice;
#pragma unroll
        for (int i = 0; i < SLICE_VALUES; ++i)
            slice.values[i] = sums[chunk * CHUNK_SLICES + i / 2][2 * half + i % 2] * inverse;
        return slice;
    }
};
