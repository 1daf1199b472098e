// What attention's kernels share: the KV cache's layout, the norm and rotation of a head, and the steps' launchers.
//
// A head is cut into *slices* of eight values, one for each lane, and four slices make a *chunk*. The KV cache and the
// indexer's keys are laid out so that a warp's 16-byte loads are contiguous, and are tensor-core fragments as they
// stand. A *block* is `BLOCK_TOKENS` tokens here, and CUDA's is called a thread block.
#pragma once

#include "common/launch.cuh"
#include "common/slice.cuh"

constexpr uint32_t CHUNK_SLICES = 4;
constexpr uint32_t PAGE_BLOCKS = PAGE_TOKENS / BLOCK_TOKENS;
/// Blocks in a *group*. At long contexts, selection first picks groups by their best scores (see `select.cu`).
constexpr uint32_t GROUP_BLOCKS = 16;

/// The indexer's scores, for some consecutive rows. They are never negative, so their bits sort as they do.
struct Scores {
    /// `stride` for each row. Those from the row's last block to the end of its page are zero.
    float* blocks;
    /// The best of each group, `stride / GROUP_BLOCKS` for each row.
    float* groups;
    uint32_t stride;
};

/// For each row from the first that may be sparse, `budget_blocks + 1` addresses in the KV cache: its chosen blocks,
/// ascending, and then its *open* block, which is still being filled. Null if no row is sparse.
using Lists = const uint4**;

/// Some consecutive rows of the window.
struct Span {
    uint32_t first;
    uint32_t count;
};

/// Appends every row to the KV cache. Its queries are *prepared* (normalised and rotated) and left in the output until
/// attention replaces them. The indexer's queries for `scored` are prepared into `queries`, in tiles of `ROW_TILE`
/// rows.
void start_append(const Attention& op, Launch& launch, Span scored, uint4* queries);
/// Scores a prompt's rows from their prepared queries.
void start_scoring(const Attention& op, Launch& launch, Span rows, const uint4* queries, Scores scores);
/// Appends and scores generated rows in one launch.
void start_append_and_scoring(const Attention& op, Launch& launch, Scores scores);
/// Lists each sparse row's best blocks.
void start_selection(const Attention& op, Launch& launch, Span rows, Scores scores, Lists lists);
/// Attends from a prompt's first rows to all the tokens before them.
void start_dense_prompt(const Attention& op, Launch& launch, uint32_t rows);
/// Attends from each row to its own list of blocks, or to every token if it is not sparse.
void start_listed(const Attention& op, Launch& launch, Span rows, Lists lists);

/// The first index at which a row has more blocks than it may attend to.
__host__ __device__ inline uint32_t first_sparse_index(const Attention& op) {
    return op.indexer.heads ? (op.indexer.budget_blocks + 1) * BLOCK_TOKENS - 1 : ~0u;
}

/// The complete blocks that the token at `index` can see.
__host__ __device__ inline uint32_t visible_blocks(uint32_t index) { return (index + 1) / BLOCK_TOKENS; }

// A layer's page is ordered by KV head, block, key or value, chunk, token and slice. Offsets count 16 bytes.
//
// A token's chunk is 4 x 4 pairs of values, and is stored transposed. A lane's 16 bytes of a key are then its B
// fragments for two MMAs, and its sums over a chunk of values are eight neighbouring outputs.
//
// An 8-bit cache has two chunks in the place of one, and a block's keys and values are each followed by their scales.

/// From one chunk of a token to the next.
constexpr uint32_t CHUNK_STRIDE = BLOCK_TOKENS * CHUNK_SLICES;

/// From a block's keys to its values, and from those to the next block.
DEVICE uint32_t half_block(uint32_t width, CacheFormat format) {
    return BLOCK_TOKENS * (format == CACHE_FORMAT_INT8 ? width + CACHE_SCALE_BYTES : 2 * width) / sizeof(uint4);
}

DEVICE uint32_t head_offset(uint32_t kv_head, uint32_t width, CacheFormat format) {
    return kv_head * PAGE_BLOCKS * 2 * half_block(width, format);
}

/// Bytes from a block's 8-bit keys or values to one token's scales.
DEVICE uint32_t scales_offset(uint32_t width, uint32_t token) {
    return BLOCK_TOKENS * width + token % BLOCK_TOKENS * CACHE_SCALE_BYTES;
}

/// A block of the first KV head.
DEVICE uint4* block_address(const Attention& op, const Page* pages, uint32_t block) {
    uint4* page = reinterpret_cast<uint4*>(pages[block / PAGE_BLOCKS].keys_values + op.page_offset);
    return page + block % PAGE_BLOCKS * 2 * half_block(op.head_width, op.cache);
}

/// The `index`th head of `width` values.
DEVICE const uint4* slices_of(const Activation* heads, size_t index, uint32_t width) {
    return reinterpret_cast<const uint4*>(heads + index * width);
}

/// The window's `index`th query head, before its norm and rotation. Its output gates, if any, follow it.
DEVICE const Activation* raw_query(const Attention& op, size_t index) {
    return op.query + index * op.head_width * (op.gated ? 2 : 1);
}

/// A lane's share of the RMS norm and RoPE of heads at one position. Each aligned group of `lanes` holds a head, and a
/// lane's *partner* holds the values that RoPE pairs with its own.
struct Preparation {
    /// What the lane's own values and its partner's are multiplied by, with the norm's weights folded in.
    float own[SLICE_VALUES], other[SLICE_VALUES];
    uint32_t lanes, partner;
    bool normalised;

    Preparation() = default;

    DEVICE Preparation(const Rope& rope, const uint32_t* position, const float* norm, uint32_t lanes)
        : lanes(lanes), normalised(norm != nullptr) {
        constexpr float TURN_HIGH = 6.2831855f, TURN_LOW = -1.7484555e-7f;
        const uint32_t slice = threadIdx.x & (lanes - 1), half = rope.pairs / SLICE_VALUES;
        const bool low = slice < half, turns = slice < 2 * half;
        partner = low ? slice + half : turns ? slice - half : slice;
        const uint32_t first = turns ? min(slice, partner) * SLICE_VALUES : 0;
        float axes[3];
#pragma unroll
        for (int i = 0; i < 3; ++i) axes[i] = float(position[(first + i) % 3]);
#pragma unroll
        for (int i = 0; i < SLICE_VALUES; ++i) {
            // The fast sine is accurate only within a turn of zero.
            const float angle = turns ? axes[i % 3] * rope.frequencies[first + i] : 0.f;
            const float whole = rintf(angle * (1.f / TURN_HIGH));
            const float rest = fmaf(whole, -TURN_LOW, fmaf(whole, -TURN_HIGH, angle));
            own[i] = turns ? rope.gain * __cosf(rest) : 1.f;
            other[i] = (low ? -rope.gain : rope.gain) * __sinf(rest);
            if (norm) own[i] *= norm[slice * SLICE_VALUES + i], other[i] *= norm[partner * SLICE_VALUES + i];
        }
    }

    /// The whole warp calls it.
    DEVICE uint4 operator()(Slice slice, float epsilon) const {
        float squares = 0.f;
#pragma unroll
        for (const float value : slice.values) squares = fmaf(value, value, squares);
        for (uint32_t distance = lanes / 2; distance; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
        const float scale =
            normalised ? rsqrtf(fmaf(squares, approximate_inverse(float(lanes * SLICE_VALUES)), epsilon)) : 1.f;
#pragma unroll
        for (int i = 0; i < SLICE_VALUES; ++i) {
            const float partners = __shfl_sync(~0u, slice.values[i], partner, lanes);
            slice.values[i] = scale * fmaf(partners, other[i], slice.values[i] * own[i]);
        }
        return pack_slice(slice);
    }
};
