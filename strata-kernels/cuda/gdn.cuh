// The gated delta net's arithmetic, a chunk of 16 rows at a time on tensor cores.
//
// With S a head's matrix before the chunk, and g_i the decay from there to row i:
//     U = T (V - g K S)       T = (1 + L)^-1 diag(beta),   L_ij = beta_i (g_i / g_j) k_i.k_j  for j < i
//     O = g Q S + A U         A_ij = (g_i / g_j) q_i.k_j  for j <= i
//     S = g_15 S + K' ((g_15 / g) U)
// Chunks start at multiples of 16 of the sequence's index, and a row meets later ones only as products with zero. So
// its result is the same wherever windows begin and end. The stored matrix covers whole chunks; the rows after those
// are read again from a ring of inputs.
#pragma once

#include "launch.cuh"

namespace gdn {

constexpr int WIDTH = GDN_HEAD_WIDTH, TAPS = CONV_TAPS, CHUNK = 16;

/// A block that scans gives each warp 16 of a head's value columns.
constexpr int SCAN_THREADS = WIDTH / 16 * WARP;

/// Activations in a 16-byte access, and how many of those make a head.
constexpr int PIECE = 8, PIECES = WIDTH / PIECE;

// Rows in shared memory are padded by 16 bytes, against bank conflicts.
using HeadRow = __half[WIDTH + PIECE];
using OutputRow = float[WIDTH + 4];
using Triangle = float[CHUNK][CHUNK + 4];

/// What a chunk's rows owe to each other, for one value head.
struct alignas(16) Mixing {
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

    /// A row of the ring: `qkv`, `alpha`, `beta`.
    DEVICE __half* remembered(uint32_t index) const {
        const uint32_t ring_width = channels() + divide_up(2 * op.value_heads, PIECE) * PIECE;
        return reinterpret_cast<__half*>(matrix(op.value_heads)) + index % GDN_RING_ROWS * ring_width;
    }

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

/// A warp convolves one head for `ROWS` rows from `first`, and hands each to `store(row, halves)`. Inputs from `limit`
/// on count as zero. Queries and keys are brought to unit length.
template <int ROWS, typename Store>
DEVICE void convolve(const Run& run, int first, int limit, int channel, const Taps& taps, Store store) {
    constexpr float L2_EPSILON = 1e-6f;
    // A lane works out the address of one row, which costs less than each working out all.
    const int own = first - (TAPS - 1) + threadIdx.x % WARP;
    const uint64_t address = uint32_t(own) < uint32_t(limit) ? reinterpret_cast<uint64_t>(run.qkv(own) + channel) : 0;
    uint2 packed[ROWS + TAPS - 1];
#pragma unroll
    for (int i = 0; i < ROWS + TAPS - 1; ++i) {
        const uint2* from = reinterpret_cast<const uint2*>(__shfl_sync(~0u, address, i));
        packed[i] = from ? __ldcg(from + threadIdx.x % WARP) : uint2{};
    }
    float inputs[ROWS + TAPS - 1][4], values[ROWS][4];
#pragma unroll
    for (int i = 0; i < ROWS + TAPS - 1; ++i) {
        const float2 low = unpack_halves(packed[i].x), high = unpack_halves(packed[i].y);
        inputs[i][0] = low.x, inputs[i][1] = low.y, inputs[i][2] = high.x, inputs[i][3] = high.y;
    }
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
#pragma unroll
        for (int c = 0; c < 4; ++c) {
            const float4 w = taps.of[c];
            const float older = fmaf(w.y, inputs[i + 1][c], w.x * inputs[i][c]);
            values[i][c] = fast_silu(fmaf(w.w, inputs[i + 3][c], fmaf(w.z, inputs[i + 2][c], older)));
        }
    if (channel < 2 * WIDTH * run.op.key_heads) {
#pragma unroll
        for (auto& v : values) {
            const float squares = fmaf(v[3], v[3], fmaf(v[2], v[2], fmaf(v[1], v[1], v[0] * v[0])));
            const float scale = rsqrtf(warp_sum(squares) + L2_EPSILON);
#pragma unroll
            for (float& value : v) value *= scale;
        }
    }
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
        store(i, uint2{pack_halves(values[i][0], values[i][1]), pack_halves(values[i][2], values[i][3])});
}

DEVICE void store_halves(HeadRow& row, uint2 halves) { reinterpret_cast<uint2*>(row)[threadIdx.x % WARP] = halves; }

/// Lanes `i` and `16 + i` hold those of a chunk's row `i`.
struct Gates {
    float log_decay;  // log g_i
    float beta;
};

DEVICE Gates load_gates(const Run& run, int first, int head, float rate, float bias) {
    const int i = threadIdx.x % CHUNK, index = first + i, heads = run.op.value_heads;
    Gates gates{};
    if (index < run.end) {
        const bool is_old = index < run.start;
        const __half* old = run.remembered(index) + run.channels();
        const float alpha = __half2float((is_old ? old : run.op.alpha + run.row(index) * heads)[head]) + bias;
        const float beta = __half2float((is_old ? old + heads : run.op.beta + run.row(index) * heads)[head]);
        gates = {rate * (fmaxf(alpha, 0.f) + log1pf(fast_exp(-fabsf(alpha)))), fast_sigmoid(beta)};
    }
#pragma unroll
    for (int distance = 1; distance < CHUNK; distance *= 2) {
        const float earlier = __shfl_up_sync(~0u, gates.log_decay, distance);
        if (i >= distance) gates.log_decay += earlier;
    }
    return gates;
}

/// This lane's address for loading 16 x 16 values from `column` on. Plain, the first two words are the second operand
/// for rows 0 to 7 and the others that for rows 8 to 15.
template <int STRIDE>
DEVICE const __half* square(const __half (*rows)[STRIDE], int column) {
    const int lane = threadIdx.x % WARP;
    return &rows[lane % 8 + lane / 16 * 8][column + (lane & 8)];
}

/// `c += a B'`, where B is 16 rows of 16 values from `column` on.
template <int STRIDE>
DEVICE void multiply(float (&c)[2][4], const uint32_t (&a)[4], const __half (*rows)[STRIDE], int column) {
    uint32_t b[4];
    load_matrices(b, square(rows, column));
    mma_f16(c[0], a, b[0], b[1]);
    mma_f16(c[1], a, b[2], b[3]);
}

/// Turns 16 x 16 sums into the first operand of another product.
DEVICE void to_operand(uint32_t (&a)[4], const float (&c)[2][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = pack_halves(c[i / 2][i % 2 * 2], c[i / 2][i % 2 * 2 + 1]);
}

// Where a lane's sum `c[half][e]` lies among 16 x 16.
DEVICE int sum_row(int e) { return threadIdx.x % WARP / 4 + e / 2 * 8; }
DEVICE int sum_column(int half, int e) { return half * 8 + threadIdx.x % 4 * 2 + e % 2; }

/// A warp works out a chunk's mixing. `lower` is its own, for L.
DEVICE void relate(const HeadRow* queries, const HeadRow* keys, Gates gates, Triangle& lower, Mixing& mixing) {
    float key_key[2][4] = {}, query_key[2][4] = {};
#pragma unroll
    for (int column = 0; column < WIDTH; column += 16) {
        uint32_t k[4], q[4];
        load_matrices(k, square(keys, column));
        load_matrices(q, square(queries, column));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            mma_f16(key_key[half], {k[0], k[2], k[1], k[3]}, k[2 * half], k[2 * half + 1]);
            mma_f16(query_key[half], {q[0], q[2], q[1], q[3]}, k[2 * half], k[2 * half + 1]);
        }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int e = 0; e < 4; ++e) {
            const int i = sum_row(e), j = sum_column(half, e);
            const float decay = fast_exp(__shfl_sync(~0u, gates.log_decay, i) - __shfl_sync(~0u, gates.log_decay, j));
            lower[i][j] = __shfl_sync(~0u, gates.beta, i) * decay * key_key[half][e];
            mixing.attend[i][j] = __float2half_rn(j <= i ? decay * query_key[half][e] : 0.f);
        }
    const float last = __shfl_sync(~0u, gates.log_decay, CHUNK - 1);
    __syncwarp();

    // Each lane finds one column of T by forward substitution.
    const int j = threadIdx.x % WARP;
    if (j < CHUNK) {
        float solved[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) {
            solved[i] = i == j ? gates.beta : 0.f;
#pragma unroll
            for (int m = 0; m < i; ++m) solved[i] = fmaf(-lower[i][m], solved[m], solved[i]);
        }
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) mixing.solve[i][j] = __float2half_rn(solved[i]);
        mixing.decay_to[j] = fast_exp(gates.log_decay);
        mixing.decay_from[j] = fast_exp(last - gates.log_decay);
    }
    __syncwarp();
}

/// A warp's 16 columns of a head's matrix, transposed and laid out as sums. They turn into an operand without leaving
/// the registers, and are stored in that same order.
struct Columns {
    float sums[WIDTH / 16][2][4];

    DEVICE static int place(int tile) { return (threadIdx.x / WARP * (WIDTH / 8) + tile) * WARP + threadIdx.x % WARP; }

    /// The matrix before the chunk at index `first`.
    DEVICE Columns(const Run& run, int head, int first) {
#pragma unroll
        for (int tile = 0; tile < WIDTH / 8; ++tile) {
            const float4 loaded = first ? __ldcg(run.matrix(head) + place(tile)) : float4{};
            float(&to)[4] = sums[tile / 2][tile % 2];
            to[0] = loaded.x, to[1] = loaded.y, to[2] = loaded.z, to[3] = loaded.w;
        }
    }

    DEVICE void store(const Run& run, int head) const {
#pragma unroll
        for (int tile = 0; tile < WIDTH / 8; ++tile) {
            const float(&from)[4] = sums[tile / 2][tile % 2];
            run.matrix(head)[place(tile)] = float4{from[0], from[1], from[2], from[3]};
        }
    }

    /// Writes these columns of a chunk's O, and if the chunk `is_whole` moves on past it.
    DEVICE void step(const HeadRow* queries, const HeadRow* keys, const HeadRow* values, const Mixing& mixing,
                     bool is_whole, OutputRow* outputs) {
        const int own = threadIdx.x / WARP * 16;
        float recalled[2][4] = {}, output[2][4] = {}, change[2][4] = {};
        uint32_t a[4], b[4];
#pragma unroll
        for (int group = 0; group < WIDTH / 16; ++group) {
            to_operand(a, sums[group]);
            multiply(recalled, a, keys, 16 * group);
            multiply(output, a, queries, 16 * group);
        }
        load_matrices_transposed(b, square(values, own));
#pragma unroll
        for (int half = 0; half < 2; ++half)
#pragma unroll
            for (int e = 0; e < 4; ++e) {
                const float2 pair = unpack_halves(b[2 * half + e / 2]);
                const float decay = mixing.decay_to[sum_column(half, e)];
                recalled[half][e] = fmaf(-decay, recalled[half][e], e % 2 ? pair.y : pair.x);
                output[half][e] *= decay;
            }
        to_operand(a, recalled);
        multiply(change, a, mixing.solve, 0);
        to_operand(a, change);
        multiply(output, a, mixing.attend, 0);
        if (is_whole) advance(keys, mixing, change);
#pragma unroll
        for (int half = 0; half < 2; ++half)
#pragma unroll
            for (int e = 0; e < 4; ++e) outputs[sum_column(half, e)][own + sum_row(e)] = output[half][e];
    }

    DEVICE void advance(const HeadRow* keys, const Mixing& mixing, float (&change)[2][4]) {
        uint32_t a[4], b[4];
#pragma unroll
        for (int half = 0; half < 2; ++half)
#pragma unroll
            for (int e = 0; e < 4; ++e) change[half][e] *= mixing.decay_from[sum_column(half, e)];
        to_operand(a, change);
        const float decay = mixing.decay_to[CHUNK - 1];
#pragma unroll
        for (int group = 0; group < WIDTH / 16; ++group) {
            load_matrices_transposed(b, square(keys, 16 * group));
#pragma unroll
            for (int half = 0; half < 2; ++half) {
#pragma unroll
                for (float& sum : sums[group][half]) sum *= decay;
                mma_f16(sums[group][half], a, b[half], b[2 + half]);
            }
        }
    }
};

/// The gated norm. Half a warp takes a row, and each thread a piece of it.
struct Finisher {
    float4 norm[2];
    uint4 gates;
    /// Where the loaded row's piece is among gates and outputs, if the row belongs to the run.
    size_t piece;
    bool is_wanted;

    DEVICE explicit Finisher(const Gdn& op) {
        const float4* weights = reinterpret_cast<const float4*>(op.norm) + threadIdx.x % PIECES * 2;
        norm[0] = __ldg(weights), norm[1] = __ldg(weights + 1);
    }

    DEVICE void load(const Run& run, int index, uint32_t head) {
        piece = run.row(index) * (run.op.value_heads * PIECES) + (head * PIECES + threadIdx.x % PIECES);
        is_wanted = index >= run.start && index < run.end;
        gates = is_wanted ? __ldcg(reinterpret_cast<const uint4*>(run.op.gate) + piece) : uint4{};
    }

    DEVICE void store(const Gdn& op, const OutputRow& row) const {
        const float4* from = reinterpret_cast<const float4*>(row) + threadIdx.x % PIECES * 2;
        const float4 low = from[0], high = from[1];
        const float values[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        const float weights[] = {norm[0].x, norm[0].y, norm[0].z, norm[0].w,
                                 norm[1].x, norm[1].y, norm[1].z, norm[1].w};
        float squares = 0.f;
#pragma unroll
        for (const float value : values) squares = fmaf(value, value, squares);
        // Queries were left sqrt(WIDTH) times too long, which suits f16 and changes only the weight of epsilon.
        const float scale = rsqrtf(fmaf(warp_sum<PIECES>(squares), 1.f / WIDTH, op.epsilon * WIDTH));
        const auto gated = [&](int at, float gate) {
            return values[at] * scale * weights[at] * fast_sigmoid(gate) * (op.silu_gate ? gate : 1.f);
        };
        const auto pair = [&](int at, uint32_t packed) {
            const float2 gate = unpack_halves(packed);
            return pack_halves(gated(at, gate.x), gated(at + 1, gate.y));
        };
        const uint4 result{pair(0, gates.x), pair(2, gates.y), pair(4, gates.z), pair(6, gates.w)};
        if (is_wanted) reinterpret_cast<uint4*>(op.output)[piece] = result;
    }
};

/// The first `threads` of a block copy their head's share of the run's last rows to the ring.
DEVICE void remember(const Run& run, int head, int threads) {
    const int first = max(run.start, run.end - int(GDN_RING_ROWS)), heads = run.op.value_heads;
    for (int at = threadIdx.x; at < (run.end - first) * 3 * PIECES; at += threads) {
        const int index = first + at / (3 * PIECES), part = at / PIECES % 3, piece = at % PIECES;
        __half* slot = run.remembered(index);
        if (part == 2 && piece < 2)
            slot[run.channels() + piece * heads + head] =
                (piece ? run.op.beta : run.op.alpha)[run.row(index) * heads + head];
        if (part < 2 && head >= run.op.key_heads) continue;
        const int channel = run.channel(head, part) + piece * PIECE;
        *reinterpret_cast<uint4*>(slot + channel) = __ldcg(reinterpret_cast<const uint4*>(run.qkv(index) + channel));
    }
}

}  // namespace gdn
