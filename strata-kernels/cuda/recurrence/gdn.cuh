// The gated delta net's arithmetic, a chunk of 16 rows at a time on tensor cores.
//
// With S a head's matrix before the chunk, and g_i the decay from there to row i:
//     U = T (V - g K S)       T = (1 + L)^-1 diag(beta),   L_ij = beta_i (g_i / g_j) k_i.k_j  for j < i
//     O = g Q S + A U         A_ij = (g_i / g_j) q_i.k_j  for j <= i
//     S = g_15 S + K' ((g_15 / g) U)
// Chunks start at multiples of 16 of the sequence's index, and a row meets later ones only as products with zero. So
// its result is the same wherever windows begin and end.
//
// The stored matrix covers only whole chunks. The inputs of the latest rows are kept in a ring in the sequence's state,
// and each window computes the rows after the matrix again. Undoing a rejected draft therefore copies nothing.
#pragma once

#include "common/launch.cuh"

namespace gdn {

constexpr int WIDTH = GDN_HEAD_WIDTH, TAPS = CONV_TAPS, CHUNK = 16;

/// Activations in a 16-byte access, and how many of those make a head.
constexpr int PIECE = 8, PIECES = WIDTH / PIECE;

// Rows in shared memory are padded by 16 bytes, against bank conflicts.
using HeadRow = __half[WIDTH + PIECE];
using OutputRow = float[WIDTH + 4];
using Triangle = float[CHUNK][CHUNK + 4];

/// How a chunk's rows depend on each other, for one value head. None of it depends on S.
struct alignas(16) Coupling {
    __half solve[CHUNK][CHUNK + PIECE];   // T
    __half attend[CHUNK][CHUNK + PIECE];  // A
    float decay_to[CHUNK];                // g_i
    float decay_from[CHUNK];              // g_15 / g_i
};

/// One sequence's rows `start..end`, which begin at `place` in the window.
struct Run {
    const Gdn& op;
    uint8_t* state;
    uint32_t place;
    int start, end;

    DEVICE Run(const Gdn& op, uint32_t place, const Row& first, uint32_t count)
        : op(op), state(first.state + op.state_offset), place(place), start(first.index), end(first.index + count) {}

    DEVICE uint32_t channels() const { return (2 * op.key_heads + op.value_heads) * WIDTH; }

    /// The first channel of a value head's query, key or value: parts 0, 1 and 2.
    DEVICE int channel(int head, int part) const {
        return (part * op.key_heads + (part < 2 ? head % op.key_heads : head)) * WIDTH;
    }

    DEVICE float4* matrix(int head) const { return reinterpret_cast<float4*>(state) + head * (WIDTH * WIDTH / 4); }

    /// The ring's row for the token at `index`: its `qkv`, `alpha` and `beta`.
    DEVICE __half* remembered(uint32_t index) const {
        const uint32_t ring_width = channels() + divide_up(2 * op.value_heads, PIECE) * PIECE;
        return reinterpret_cast<__half*>(matrix(op.value_heads)) + index % GDN_RING_ROWS * ring_width;
    }

    /// The first of the run's rows that goes into the ring. Earlier ones would be overwritten.
    DEVICE int first_remembered() const { return max(start, end - int(GDN_RING_ROWS)); }

    /// The window's row for the token at `index`.
    DEVICE size_t row(int index) const { return uint32_t(place + index - start); }

    DEVICE const __half* qkv(int index) const {
        return index < start ? remembered(index) : op.qkv + row(index) * channels();
    }
};

/// The convolution weights of a lane's four channels, in the head that starts at `channel`.
struct Taps {
    float4 of[4];

    DEVICE Taps(const Gdn& op, int channel) {
#pragma unroll
        for (int c = 0; c < 4; ++c)
            of[c] = __ldg(reinterpret_cast<const float4*>(op.conv) + channel + threadIdx.x % WARP * 4 + c);
    }
};

/// A warp convolves one head for `GROUP` rows, given each lane's inputs from three rows earlier, and hands each
/// result to `store(row, halves)`. Queries and keys are brought to unit length.
template <int GROUP, typename Store>
DEVICE void convolve(const uint2* packed, const Taps& taps, int part, Store store) {
    constexpr float L2_EPSILON = 1e-6f;
    float inputs[GROUP + TAPS - 1][4], values[GROUP][4];
#pragma unroll
    for (int i = 0; i < GROUP + TAPS - 1; ++i) {
        const float2 low = unpack_halves(packed[i].x), high = unpack_halves(packed[i].y);
        inputs[i][0] = low.x, inputs[i][1] = low.y, inputs[i][2] = high.x, inputs[i][3] = high.y;
    }
#pragma unroll
    for (int i = 0; i < GROUP; ++i)
#pragma unroll
        for (int c = 0; c < 4; ++c) {
            const float4 w = taps.of[c];
            const float older = fmaf(w.y, inputs[i + 1][c], w.x * inputs[i][c]);
            values[i][c] = fast_silu(fmaf(w.w, inputs[i + 3][c], fmaf(w.z, inputs[i + 2][c], older)));
        }
    if (part < 2) {
        float squares[GROUP] = {};
#pragma unroll
        for (int i = 0; i < 4 * GROUP; ++i)
            squares[i / 4] = fmaf(values[i / 4][i % 4], values[i / 4][i % 4], squares[i / 4]);
        // Shuffles stay in program order, so the rows' sums overlap only if they are written side by side.
#pragma unroll
        for (int distance = WARP / 2; distance; distance /= 2)
#pragma unroll
            for (float& sum : squares) sum += __shfl_xor_sync(~0u, sum, distance);
#pragma unroll
        for (int i = 0; i < 4 * GROUP; ++i) values[i / 4][i % 4] *= rsqrtf(squares[i / 4] + L2_EPSILON);
    }
#pragma unroll
    for (int i = 0; i < GROUP; ++i)
        store(i, uint2{pack_halves(values[i][0], values[i][1]), pack_halves(values[i][2], values[i][3])});
}

DEVICE void store_halves(HeadRow& row, uint2 halves) { reinterpret_cast<uint2*>(row)[threadIdx.x % WARP] = halves; }

/// The decay and update gates of one row. Lanes `i` and `16 + i` hold those of a chunk's row `i`.
struct Gates {
    float log_decay;  // log g_i
    float beta;
};

/// The inputs of a lane's `Gates`. They stay zero for rows past the run's end, which affect no earlier row.
struct GateInputs {
    float rate, bias;
    __half alpha{}, beta{};

    DEVICE GateInputs(const Gdn& op, int head) : rate(__ldg(op.decay + head)), bias(__ldg(op.decay_bias + head)) {}

    /// Loads the lane's row of the chunk at `first`, if it lies in `from..to`.
    DEVICE void load(const Run& run, int first, int head, int from, int to) {
        const int index = first + threadIdx.x % CHUNK, heads = run.op.value_heads;
        if (index < from || index >= to) return;
        const __half* old = run.remembered(index) + run.channels();
        alpha = (index < run.start ? old : run.op.alpha + run.row(index) * heads)[head];
        beta = (index < run.start ? old + heads : run.op.beta + run.row(index) * heads)[head];
    }

    /// Stores the lane's row in the ring, if it is one of the run's last.
    DEVICE void remember(const Run& run, int first, int head) const {
        const int index = first + threadIdx.x % WARP;
        if (index < run.first_remembered() || index >= min(run.end, first + CHUNK)) return;
        __half* slot = run.remembered(index) + run.channels();
        slot[head] = alpha, slot[run.op.value_heads + head] = beta;
    }
};

DEVICE Gates gates_of(const GateInputs& inputs) {
    const float alpha = __half2float(inputs.alpha) + inputs.bias;
    const float softplus = fmaxf(alpha, 0.f) + log1pf(fast_exp(-fabsf(alpha)));
    return {running_sum<CHUNK>(inputs.rate * softplus), fast_sigmoid(__half2float(inputs.beta))};
}

/// This lane's address for `load_matrices` of 16 x 16 values, from `column` on. Without a transpose, the first two
/// words loaded are an MMA's second operand for rows 0 to 7, and the other two that for rows 8 to 15.
template <int STRIDE>
DEVICE const __half* square(const __half (*rows)[STRIDE], int column) {
    const int lane = threadIdx.x % WARP;
    return &rows[lane % 8 + lane / 16 * 8][column + (lane & 8)];
}

/// Turns 16 x 16 sums into the first operand of another product.
DEVICE void to_operand(uint32_t (&a)[4], const float (&c)[2][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = pack_halves(c[i / 2][i % 2 * 2], c[i / 2][i % 2 * 2 + 1]);
}

// Where a lane's sum `c[half][e]` lies among 16 x 16.
DEVICE int sum_row(int e) { return threadIdx.x % WARP / 4 + e / 2 * 8; }
DEVICE int sum_column(int half, int e) { return half * 8 + threadIdx.x % 4 * 2 + e % 2; }

/// A warp works out a chunk's `Coupling`. `lower` is the warp's own scratch, for the transpose of L.
DEVICE void find_coupling(const HeadRow* queries, const HeadRow* keys, Gates gates, Triangle& lower,
                          Coupling& coupling) {
    // K K' and Q K'.
    float key_key[2][4] = {}, query_key[2][4] = {};
#pragma unroll
    for (int column = 0; column < WIDTH; column += 16) {
        // Loading the keys a second time, as a first operand, costs less than moving their registers.
        const int row = threadIdx.x % CHUNK, at = column + threadIdx.x % WARP / CHUNK * 8;
        uint32_t k[4], q[4], b[4];
        load_matrices(k, &keys[row][at]);
        load_matrices(q, &queries[row][at]);
        load_matrices(b, square(keys, column));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            mma_f16(key_key[half], k, b[2 * half], b[2 * half + 1]);
            mma_f16(query_key[half], q, b[2 * half], b[2 * half + 1]);
        }
    }

    // L and A.
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int e = 0; e < 4; ++e) {
            const int i = sum_row(e), j = sum_column(half, e);
            const float decay = fast_exp(__shfl_sync(~0u, gates.log_decay, i) - __shfl_sync(~0u, gates.log_decay, j));
            lower[j][i] = __shfl_sync(~0u, gates.beta, i) * decay * key_key[half][e];
            coupling.attend[i][j] = __float2half_rn(j <= i ? decay * query_key[half][e] : 0.f);
        }
    const float last = __shfl_sync(~0u, gates.log_decay, CHUNK - 1);
    __syncwarp();  // All of L is written before other lanes read it.

    // Each lane finds one column of T by forward substitution.
    const int j = threadIdx.x % WARP;
    if (j < CHUNK) {
        float solved[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) solved[i] = i == j ? gates.beta : 0.f;
#pragma unroll
        for (int m = 0; m < CHUNK; ++m)
#pragma unroll
            for (int i = m + 1; i < CHUNK; ++i) solved[i] = fmaf(-lower[m][i], solved[m], solved[i]);
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) coupling.solve[i][j] = __float2half_rn(solved[i]);
        coupling.decay_to[j] = fast_exp(gates.log_decay);
        coupling.decay_from[j] = fast_exp(last - gates.log_decay);
    }
    __syncwarp();  // `coupling` is whole before other lanes read it, and `lower` is free for the next call.
}

/// For each tile, `c += sums B'`, with `sums` rounded to f16. B is the 16 x 16 values of `rows` from `column` on.
template <int TILES, int STRIDE>
DEVICE void multiply(float (&c)[TILES][2][4], const float (&sums)[TILES][2][4], const __half (*rows)[STRIDE],
                     int column) {
    uint32_t a[4], b[4];
    load_matrices(b, square(rows, column));
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
        to_operand(a, sums[tile]);
        mma_f16(c[tile][0], a, b[0], b[1]);
        mma_f16(c[tile][1], a, b[2], b[3]);
    }
}

/// A warp's `16 * TILES` columns of S, transposed and laid out as an MMA's sums. They turn into an operand without
/// leaving the registers, and are stored in that same order. The block's first `THREADS` threads hold all of S.
template <int TILES>
struct Columns {
    static constexpr int GROUPS = WIDTH / 16, THREADS = WIDTH / (16 * TILES) * WARP;
    using Sums = float[TILES][2][4];

    /// By groups of 16 key dimensions.
    Sums sums[GROUPS];

    /// Calls `visit(tile, half, e)` for each of `Sums`.
    template <typename Visit>
    DEVICE static void each(Visit visit) {
#pragma unroll
        for (int i = 0; i < 8 * TILES; ++i) visit(i / 8, i / 4 % 2, i % 4);
    }

    /// Calls `visit` with each four sums and their place in the stored matrix.
    template <typename Visit>
    DEVICE void each_stored(float4* matrix, Visit visit) {
        float4* own = matrix + threadIdx.x / WARP * (TILES * GROUPS * 2 * WARP) + threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < TILES * GROUPS * 2; ++i) visit(sums[i / 2 % GROUPS][i / 2 / GROUPS][i % 2], own + i * WARP);
    }

    /// Loads the matrix before the chunk at index `first`. A sequence starts from zeros.
    DEVICE void load(float4* matrix, int first) {
        each_stored(matrix, [&](float(&to)[4], const float4* from) {
            const float4 loaded = first ? __ldcg(from) : float4{};
            to[0] = loaded.x, to[1] = loaded.y, to[2] = loaded.z, to[3] = loaded.w;
        });
    }

    DEVICE void store(float4* matrix) {
        each_stored(matrix, [](const float(&from)[4], float4* to) { *to = {from[0], from[1], from[2], from[3]}; });
    }

    /// Writes these columns of a chunk's O, and if the chunk `is_whole` moves S on past it. `recalled` is K S and then
    /// V - g K S, and `change` is U.
    DEVICE void step(const HeadRow* queries, const HeadRow* keys, const HeadRow* values, const Coupling& coupling,
                     bool is_whole, OutputRow* outputs) {
        const int own = threadIdx.x / WARP * 16 * TILES;
        Sums recalled = {}, output = {}, change = {};
        uint32_t halves[TILES][4];
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile)
            load_matrices_transposed(halves[tile], square(values, own + 16 * tile));
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            multiply(recalled, sums[group], keys, 16 * group);
            multiply(output, sums[group], queries, 16 * group);
        }
        each([&](int tile, int half, int e) {
            const float2 pair = unpack_halves(halves[tile][2 * half + e / 2]);
            const float decay = coupling.decay_to[sum_column(half, e)];
            recalled[tile][half][e] = fmaf(-decay, recalled[tile][half][e], e % 2 ? pair.y : pair.x);
            output[tile][half][e] *= decay;
        });
        multiply(change, recalled, coupling.solve, 0);
        multiply(output, change, coupling.attend, 0);
        if (is_whole) advance(keys, coupling, change);
        each([&](int tile, int half, int e) {
            outputs[sum_column(half, e)][own + 16 * tile + sum_row(e)] = output[tile][half][e];
        });
    }

    /// The update of S, given U.
    DEVICE void advance(const HeadRow* keys, const Coupling& coupling, Sums& change) {
        each([&](int tile, int half, int e) { change[tile][half][e] *= coupling.decay_from[sum_column(half, e)]; });
        const float decay = coupling.decay_to[CHUNK - 1];
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            uint32_t a[4], b[4];
            load_matrices_transposed(b, square(keys, 16 * group));
            each([&](int tile, int half, int e) { sums[group][tile][half][e] *= decay; });
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) {
                to_operand(a, change[tile]);
                mma_f16(sums[group][tile][0], a, b[0], b[2]);
                mma_f16(sums[group][tile][1], a, b[1], b[3]);
            }
        }
    }
};

/// The RMS norm and output gate of a head. Half a warp takes a row, and each thread a piece of it.
struct GatedNorm {
    float4 norm[2];

    DEVICE explicit GatedNorm(const Gdn& op) {
        const float4* weights = reinterpret_cast<const float4*>(op.norm) + threadIdx.x % PIECES * 2;
        norm[0] = __ldg(weights), norm[1] = __ldg(weights + 1);
    }

    /// Where the thread's piece of a row's head is among gates and outputs.
    DEVICE static size_t piece(const Run& run, int index, uint32_t head) {
        return run.row(index) * (run.op.value_heads * PIECES) + (head * PIECES + threadIdx.x % PIECES);
    }

    DEVICE uint4 apply(const Gdn& op, const OutputRow& row, uint4 gates) const {
        const float4* values = reinterpret_cast<const float4*>(row) + threadIdx.x % PIECES * 2;
        const auto gated = [&](int half, uint32_t low, uint32_t high) {
            const float2 a = unpack_halves(low), b = unpack_halves(high);
            const float4 open{fast_sigmoid(a.x), fast_sigmoid(a.y), fast_sigmoid(b.x), fast_sigmoid(b.y)};
            return values[half] * norm[half] * (op.silu_gate ? open * float4{a.x, a.y, b.x, b.y} : open);
        };
        const float squares = add_dot(0.f, values[0], values[0]) + add_dot(0.f, values[1], values[1]);
        // Queries are not divided by sqrt(WIDTH), which suits f16's range. The norm cancels that factor, once epsilon
        // is scaled to match.
        const float scale = rsqrtf(fmaf(warp_sum<PIECES>(squares), 1.f / WIDTH, op.epsilon * WIDTH));
        const float4 low = gated(0, gates.x, gates.y) * scale, high = gated(1, gates.z, gates.w) * scale;
        return {pack_halves(low.x, low.y), pack_halves(low.z, low.w), pack_halves(high.x, high.y),
                pack_halves(high.z, high.w)};
    }
};

/// The first `THREADS` of a block share out a head's query, key and value in rows `from..to`, and call
/// `visit(index, part, piece, channel)` for each piece.
template <int THREADS, typename Visit>
DEVICE void each_piece(const Run& run, int head, int from, int to, Visit visit) {
    constexpr int ROW_PIECES = 3 * PIECES, ROWS = THREADS / ROW_PIECES;
    const int part = threadIdx.x / PIECES % 3, piece = threadIdx.x % PIECES;
    const int channel = run.channel(head, part) + piece * PIECE;
    if (threadIdx.x >= ROWS * ROW_PIECES) return;
#pragma unroll 1
    for (int index = from + threadIdx.x / ROW_PIECES; index < to; index += ROWS) visit(index, part, piece, channel);
}

/// Stores a head's share of the run's last `qkv` rows in the ring. `source` gives each piece, and is called as
/// `each_piece` calls `visit`.
template <int THREADS, typename Source>
DEVICE void remember(const Run& run, int head, Source source) {
    each_piece<THREADS>(run, head, run.first_remembered(), run.end, [&](int index, int part, int piece, int channel) {
        if (part == 2 || head < run.op.key_heads)
            *reinterpret_cast<uint4*>(run.remembered(index) + channel) = source(index, part, piece, channel);
    });
}

void launch_prompt(const Gdn& op, Launch& launch);

}  // namespace gdn
