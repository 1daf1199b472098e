// Gates the n-gram embedding for each stream, convolves it over time, and adds both to the streams.
//
// A stream's gated and normalised embedding is the row's value times one scale and the norm's weights. So the ring of
// earlier rows in the sequence's state keeps only four scales and one value a row, and the convolution's input, which
// is four times as wide, is never written.
#include "common/block.cuh"
#include "common/launch.cuh"

namespace {

constexpr int THREADS = 128, WEIGH_THREADS = 320;

/// What a row's value is multiplied by for each stream: to add it, and to convolve it.
struct alignas(16) Factors {
    float gates[STREAMS];
    float scales[STREAMS];
};

/// Long enough that a run's rows overwrite none that its first row's taps read.
__host__ __device__ uint32_t ring_rows(const Ple& op) { return (CONV_TAPS - 1) * op.dilation + ROW_TILE; }

/// A row of the ring: its scales, then its value.
DEVICE float* remembered(const Ple& op, const Row& row, uint32_t index) {
    return reinterpret_cast<float*>(row.state + op.state_offset) + index % ring_rows(op) * (STREAMS + op.width);
}

DEVICE float4 load(const float* from) { return *reinterpret_cast<const float4*>(from); }

/// Finds the `Factors`, from how well the key matches the stream. One block for each stream of each row.
__global__ __launch_bounds__(WEIGH_THREADS) void weigh(Ple op, Factors* factors) {
    const size_t row = blockIdx.x / STREAMS, stream = blockIdx.x % STREAMS, wide = size_t(blockIdx.x) * op.width;
    const float *key_norm = op.key_norm + stream * op.width, *query_norm = op.query_norm + stream * op.width;
    if (row == 0) {
        const uint32_t bytes = op.width * sizeof(float);
        prefetch(key_norm, bytes, threadIdx.x, WEIGH_THREADS);
        prefetch(query_norm, bytes, threadIdx.x, WEIGH_THREADS);
        prefetch(op.conv_norm + stream * op.width, bytes, threadIdx.x, WEIGH_THREADS);
        prefetch(op.conv + stream * op.width * CONV_TAPS, bytes * CONV_TAPS, threadIdx.x, WEIGH_THREADS);
    }
    wait_for_inputs();
    float product = 0.f, keys = 0.f, queries = 0.f, values = 0.f;
#pragma unroll 2
    for (uint32_t at = 4 * threadIdx.x; at < op.width; at += 4 * WEIGH_THREADS) {
        const float4 key = load_activations(op.key + wide + at), query = load(op.streams + wide + at);
        const float4 value = load_activations(op.value + row * op.width + at);
        product = add_dot(product, key * load(key_norm + at), query * load(query_norm + at));
        keys = add_dot(keys, key, key), queries = add_dot(queries, query, query),
        values = add_dot(values, value, value);
    }
    const float width = op.width;
    const float scale = rsqrtf(block_sum(keys) / width + op.epsilon) * rsqrtf(block_sum(queries) / width + op.epsilon);
    const float score = block_sum(product) * scale * rsqrtf(width), mean_square = block_sum(values) / width;
    if (threadIdx.x == 0) {
        const float gate = fast_sigmoid(score == 0.f ? 0.f : copysignf(sqrtf(fmaxf(fabsf(score), 1e-6f)), score));
        factors[row].gates[stream] = gate;
        factors[row].scales[stream] = gate * rsqrtf(fmaf(gate * gate, mean_square, op.epsilon));
    }
}

/// Copies four of a row's values, and with the first four its scales, to the ring.
DEVICE void remember(const Ple& op, const Factors* factors, size_t place, uint32_t at) {
    const Row& row = op.window.rows[place];
    float* slot = remembered(op, row, row.index);
    if (at == 0) *reinterpret_cast<float4*>(slot) = load(factors[place].scales);
    *reinterpret_cast<float4*>(slot + STREAMS + at) = load_activations(op.value + place * op.width + at);
}

/// A thread takes four channels of one stream, for `rows` rows, so that it reads their weights once.
__global__ __launch_bounds__(THREADS) void add(Ple op, const Factors* factors, uint32_t rows) {
    const uint32_t channel = 4 * (blockIdx.x * THREADS + threadIdx.x), stream = channel / op.width,
                   at = channel % op.width;
    float4 weights[4] = {}, norm{};
    if (stream < STREAMS) {
        for (int c = 0; c < 4; ++c) weights[c] = load(op.conv + (channel + c) * CONV_TAPS);
        norm = load(op.conv_norm + channel);
    }
    wait_for_inputs();
    if (stream >= STREAMS) return;
    const bool is_prompt = op.window.kind == ROW_KIND_PROMPT;
    for (size_t place = blockIdx.y * rows; place < min((blockIdx.y + 1) * rows, op.window.count); ++place) {
        const Row& row = op.window.rows[place];
        if (!row.state) continue;
        float4* target = reinterpret_cast<float4*>(op.streams + place * STREAMS * op.width + channel);
        const float4 before = *target, own = load_activations(op.value + place * op.width + at);

        // Gather the taps, from this window or from the ring.
        float4 taps[CONV_TAPS] = {};
#pragma unroll
        for (int tap = 0; tap < CONV_TAPS; ++tap) {
            const uint32_t back = (CONV_TAPS - 1 - tap) * op.dilation;
            if (back <= (is_prompt ? place : row.run_offset)) {
                const float4 value = load_activations(op.value + (place - back) * op.width + at);
                taps[tap] = value * factors[place - back].scales[stream];
            } else if (back <= row.index) {
                const float* slot = remembered(op, row, row.index - back);
                taps[tap] = load(slot + STREAMS + at) * slot[stream];
            }
        }

        // Convolve, and add that and the gated value to the stream.
        const float4 sums = float4{add_dot(0.f, weights[0], {taps[0].x, taps[1].x, taps[2].x, taps[3].x}),
                                   add_dot(0.f, weights[1], {taps[0].y, taps[1].y, taps[2].y, taps[3].y}),
                                   add_dot(0.f, weights[2], {taps[0].z, taps[1].z, taps[2].z, taps[3].z}),
                                   add_dot(0.f, weights[3], {taps[0].w, taps[1].w, taps[2].w, taps[3].w})} *
                            norm;
        const float gate = factors[place].gates[stream];
        *target = {before.x + fmaf(gate, own.x, fast_silu(sums.x)), before.y + fmaf(gate, own.y, fast_silu(sums.y)),
                   before.z + fmaf(gate, own.z, fast_silu(sums.z)), before.w + fmaf(gate, own.w, fast_silu(sums.w))};
        if (!is_prompt && stream == 0) remember(op, factors, place, at);
    }
}

/// A prompt's last rows may overwrite ring rows that its first ones read, so a launch of their own stores them.
__global__ __launch_bounds__(THREADS) void remember_last(Ple op, const Factors* factors) {
    wait_for_inputs();
    for (uint32_t at = 4 * threadIdx.x; at < op.width; at += 4 * THREADS)
        remember(op, factors, op.window.count - 1 - blockIdx.x, at);
}

}  // namespace

void strata_ple(const Ple* op, Launch* launch) {
    const bool is_prompt = op->window.kind == ROW_KIND_PROMPT;
    const uint32_t count = op->window.count, rows = is_prompt ? 8 : 1;
    Factors* factors = take_scratch<Factors>(*launch, count);
    start(*launch, weigh, {count * STREAMS, WEIGH_THREADS}, *op, factors);
    const dim3 grid(divide_up(STREAMS * op->width, 4 * THREADS), divide_up(count, rows));
    start(*launch, add, {grid, THREADS}, *op, factors, rows);
    if (is_prompt)
        start(*launch, remember_last, {count < ring_rows(*op) ? count : ring_rows(*op), THREADS}, *op, factors);
}
