// The gated delta net's kernels: one for generated rows, and two for prompts.
#include <algorithm>

#include "gdn.cuh"

namespace gdn {
namespace {

/// The stored matrix ends at the last chunk boundary that the previous window was sure of. Up to 15 rows, 7 kept
/// drafts and a run of 8 follow it.
constexpr int OPEN_CHUNKS = 2;
constexpr int OPEN_ROWS = CHUNK - 1 + 2 * ROW_TILE - 1;
static_assert(OPEN_ROWS <= OPEN_CHUNKS * CHUNK, "a run must end within the chunks held in shared memory");
static_assert(OPEN_ROWS + TAPS - 1 <= GDN_RING_ROWS, "a run must not overwrite ring rows that other blocks read");

/// One block for each value head of each run. Everything that earlier windows decide is done before the wait.
__global__ __launch_bounds__(SCAN_THREADS, 2) void generate(const __grid_constant__ Gdn op) {
    // Two warps convolve each of query, key and value. The last two take a chunk's mixing each.
    constexpr int CONVOLVERS = 6, GROUP = ROW_TILE / 2;
    alignas(16) __shared__ HeadRow parts[3][OPEN_CHUNKS * CHUNK];
    alignas(16) __shared__ OutputRow outputs[OPEN_CHUNKS * CHUNK];
    alignas(16) __shared__ Triangle lower[OPEN_CHUNKS];
    __shared__ Mixing mixings[OPEN_CHUNKS];

    const int head = blockIdx.x, warp = threadIdx.x / WARP, own_row = threadIdx.x / PIECES;
    const Row& row = op.window.rows[blockIdx.y];
    if (!row.state || row.run_offset) {
        // A waiting block would hold up the others, and one is enough to keep the launches in order.
        if (blockIdx.x + blockIdx.y == 0) wait_for_inputs();
        return;
    }
    const Run run(op, blockIdx.y, row, row.run_length);
    const int first = (run.start - row.kept_drafts) / CHUNK * CHUNK, chunks = divide_up(run.end - first, CHUNK);
    Columns columns(run, head, first);

    // Rows beyond the run need only be finite.
    if (const int spare = run.end - first + own_row; spare < chunks * CHUNK)
        for (auto& part : parts) reinterpret_cast<uint4*>(part[spare])[threadIdx.x % PIECES] = uint4{};

    const int own_chunk = warp - CONVOLVERS;
    Gates gates{};
    if (warp < CONVOLVERS) {
        const int channel = run.channel(head, warp / 2), skip = warp % 2 * GROUP;
        const Taps taps(op, channel);
        const auto convolve_group = [&](int from, int limit) {
            convolve<GROUP>(run, from, limit, channel, taps, [&](int i, uint2 halves) {
                if (from + i < limit) store_halves(parts[warp / 2][from + i - first], halves);
            });
        };
        for (int from = first + skip; from < run.start; from += 2 * GROUP) convolve_group(from, run.start);
        wait_for_inputs();
        if (run.start + skip < run.end) convolve_group(run.start + skip, run.end);
    } else {
        const float rate = __ldg(op.decay + head), bias = __ldg(op.decay_bias + head);
        wait_for_inputs();
        gates = load_gates(run, first + own_chunk * CHUNK, head, rate, bias);
    }
    Finisher finisher(op);
    finisher.load(run, run.start + own_row, head);
    __syncthreads();

    if (warp < CONVOLVERS)
        remember(run, head, CONVOLVERS * WARP);
    else if (own_chunk < chunks)
        relate(parts[0] + own_chunk * CHUNK, parts[1] + own_chunk * CHUNK, gates, lower[own_chunk], mixings[own_chunk]);
    __syncthreads();

    for (int chunk = 0, at = 0; chunk < chunks; ++chunk, at += CHUNK) {
        const bool is_certain = first + at + CHUNK <= run.start + 1;
        columns.step(parts[0] + at, parts[1] + at, parts[2] + at, mixings[chunk], is_certain || chunk + 1 < chunks,
                     outputs + at);
        if (is_certain) columns.store(run, head);
    }
    __syncthreads();
    if (2 * warp < run.end - run.start) finisher.store(op, outputs[min(run.start + own_row, run.end - 1) - first]);
}

/// A chunk's share of one key head, and of one value head, as they lie in scratch and in shared memory.
struct alignas(16) Keys {
    HeadRow parts[2][CHUNK];
};
struct alignas(16) Values {
    HeadRow rows[CHUNK];
    Mixing mixing;
};

/// Some chunks of a prompt, with the scratch that `prepare` fills for them by chunk and head.
struct Span {
    /// The index at which the first chunk starts.
    int first;
    int chunks;
    Keys* keys;
    Values* values;
};

constexpr int PREPARE_WARPS = 5;

/// All of a prompt's work that does not depend on the matrix. One block for each key head of each chunk.
__global__ __launch_bounds__(PREPARE_WARPS* WARP, 4) void prepare(const __grid_constant__ Gdn op, Span span,
                                                                  bool opens) {
    constexpr int GROUP = CHUNK / 2;
    __shared__ Keys keys;
    alignas(16) __shared__ Triangle lower[PREPARE_WARPS];
    // A scan leaves most of a large GPU idle, so a later span is prepared during the scan before it, into the other
    // half of the scratch. Only the last block waits for that scan, to keep the launches in order.
    if (opens) wait_for_inputs();
    const Run run(op, 0, op.window.rows[0], op.window.count);
    const int key_head = blockIdx.x, chunk = blockIdx.y, warp = threadIdx.x / WARP;
    const int first = span.first + chunk * CHUNK, sharers = op.value_heads / op.key_heads;

    for (int task = warp; task < 2 + sharers; task += PREPARE_WARPS) {
        const int part = min(task, 2), head = key_head + (task - part) * op.key_heads,
                  channel = run.channel(head, part);
        HeadRow* rows = part < 2 ? span.keys[chunk * op.key_heads + key_head].parts[part]
                                 : span.values[chunk * op.value_heads + head].rows;
        const Taps taps(op, channel);
        for (int at = 0; at < CHUNK; at += GROUP)
            convolve<GROUP>(run, first + at, run.end, channel, taps, [&](int i, uint2 halves) {
                store_halves(rows[at + i], halves);
                if (part < 2) store_halves(keys.parts[part][at + i], halves);
            });
    }
    __syncthreads();
    for (int head = key_head + warp * op.key_heads; head < op.value_heads; head += PREPARE_WARPS * op.key_heads) {
        const Gates gates = load_gates(run, first, head, __ldg(op.decay + head), __ldg(op.decay_bias + head));
        relate(keys.parts[0], keys.parts[1], gates, lower[warp], span.values[chunk * op.value_heads + head].mixing);
    }
    if (!opens && blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y) wait_for_inputs();
}

constexpr int STAGES = 3;

struct ScanMemory {
    Keys keys[STAGES];
    Values values[STAGES];
    OutputRow outputs[2][CHUNK];
};
static_assert(sizeof(ScanMemory) <= TURING_SHARED_BYTES, "the scan must fit every supported GPU");

template <typename T>
DEVICE void stage(T& to, const T& from) {
#pragma unroll
    for (int at = 0; at < sizeof(T) / 16; at += SCAN_THREADS)
        if (const int piece = at + threadIdx.x; piece < sizeof(T) / 16)
            copy_async(reinterpret_cast<uint4*>(&to) + piece, reinterpret_cast<const uint4*>(&from) + piece);
}

/// Carries one value head's matrix through the prepared chunks. The norm follows a chunk behind, so that one barrier
/// a chunk serves both.
__global__ __launch_bounds__(SCAN_THREADS, 1) void scan(const __grid_constant__ Gdn op, Span span) {
    ScanMemory& shared = *reinterpret_cast<ScanMemory*>(dynamic_shared());
    const Run run(op, 0, op.window.rows[0], op.window.count);
    const int head = blockIdx.x, own_row = threadIdx.x / PIECES;
    const Keys* next_keys = span.keys + head % op.key_heads;
    const Values* next_values = span.values + head;
    const auto fetch = [&](int chunk, int slot) {
        if (chunk < span.chunks) stage(shared.keys[slot], *next_keys), stage(shared.values[slot], *next_values);
        next_keys += op.key_heads, next_values += op.value_heads;
        commit_copies();
    };
    Finisher finisher(op);
    wait_for_inputs();
    for (int chunk = 0; chunk < STAGES - 1; ++chunk) fetch(chunk, chunk);
    Columns columns(run, head, span.first);
    if (span.first + span.chunks * CHUNK >= run.end) remember(run, head, SCAN_THREADS);

    for (int chunk = 0, slot = 0, spent = STAGES - 1; chunk < span.chunks; ++chunk) {
        const int first = span.first + chunk * CHUNK;
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        fetch(chunk + STAGES - 1, spent);
        if (chunk) finisher.store(op, shared.outputs[(chunk + 1) % 2][own_row]);
        finisher.load(run, first + own_row, head);
        const Keys& keys = shared.keys[slot];
        const Values& values = shared.values[slot];
        columns.step(keys.parts[0], keys.parts[1], values.rows, values.mixing, first + CHUNK <= run.end,
                     shared.outputs[chunk % 2]);
        spent = slot, slot = slot + 1 == STAGES ? 0 : slot + 1;
    }
    if (span.first + CHUNK <= run.end) columns.store(run, head);
    __syncthreads();
    finisher.store(op, shared.outputs[(span.chunks - 1) % 2][own_row]);
}

/// Longer spans need more scratch and leave the first `prepare` longer alone; shorter ones start more scans.
constexpr int SPAN_CHUNKS = 64;

void launch_prompt(const Gdn& op, Launch& launch) {
    const int begin = (op.window.depth - op.window.count) / CHUNK, end = divide_up(op.window.depth, CHUNK);
    // The most that this many rows can touch, so that the scratch does not depend on the depth.
    const int most = std::min(int(divide_up(op.window.count + CHUNK - 1, CHUNK)), 2 * SPAN_CHUNKS);
    Keys* keys = take_scratch<Keys>(launch, most * op.key_heads);
    Values* values = take_scratch<Values>(launch, most * op.value_heads);
    for (int chunk = begin; chunk < end; chunk += SPAN_CHUNKS) {
        const int slot = (chunk - begin) % (2 * SPAN_CHUNKS), chunks = std::min(SPAN_CHUNKS, end - chunk);
        const Span span{chunk * CHUNK, chunks, keys + slot * op.key_heads, values + slot * op.value_heads};
        start(launch, prepare, {dim3(op.key_heads, chunks), PREPARE_WARPS * WARP}, op, span, chunk == begin);
        start(launch, scan, {op.value_heads, SCAN_THREADS, sizeof(ScanMemory)}, op, span);
    }
}

}  // namespace
}  // namespace gdn

void strata_gdn(const Gdn* op, Launch* launch) {
    if (op->window.kind == ROW_KIND_PROMPT)
        gdn::launch_prompt(*op, *launch);
    else
        start(*launch, gdn::generate, {dim3(op->value_heads, op->window.count), gdn::SCAN_THREADS}, *op);
}
