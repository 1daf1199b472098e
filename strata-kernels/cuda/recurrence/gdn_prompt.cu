// The gated delta net for prefill: all chunks are prepared in parallel, and then each head scans through them.
#include <algorithm>

#include "recurrence/gdn.cuh"

namespace gdn {
namespace {

/// A chunk's share of one key head, and of one value head, as they lie in scratch and in shared memory.
struct alignas(16) Keys {
    HeadRow parts[2][CHUNK];
};
struct alignas(16) Values {
    HeadRow rows[CHUNK];
    Coupling coupling;
};

/// Some chunks of a prompt, with the scratch that `prepare` fills for them by chunk and head.
struct Span {
    /// The index at which the first chunk starts.
    int first;
    int chunks;
    Keys* keys;
    Values* values;
};

/// Enough for a query, a key and the three values that share them in the largest model.
constexpr int PREPARE_WARPS = 5, PREPARE_THREADS = PREPARE_WARPS * WARP;

/// All of a prompt's work that does not depend on the matrix. One block for each key head of each chunk. `opens` is set
/// for a window's first span.
__global__ __launch_bounds__(PREPARE_THREADS, 4) void prepare(const __grid_constant__ Gdn op, Span span, bool opens) {
    constexpr int GROUP = 4;
    __shared__ Keys keys;
    __shared__ Coupling couplings[PREPARE_WARPS];
    alignas(16) __shared__ Triangle lower[PREPARE_WARPS];
    // A scan leaves most of a large GPU idle, so a later span is prepared during the scan before it, into the other
    // half of the scratch. Only the last block waits for that scan, to keep the launches in order.
    if (opens) wait_for_inputs();
    const Run run(op, 0, op.window.rows[0], op.window.count);
    const int key_head = blockIdx.x, chunk = blockIdx.y, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int first = span.first + chunk * CHUNK, sharers = op.value_heads / op.key_heads;
    if (warp < sharers && lane < CHUNK && first + lane >= run.start && first + lane < run.end) {
        const size_t gate = run.row(first + lane) * op.value_heads + key_head + warp * op.key_heads;
        prefetch_sector(op.alpha + gate), prefetch_sector(op.beta + gate);
    }

    // Convolve: a warp takes the query, the key, or one of the value heads that share them.
    for (int task = warp; task < 2 + sharers; task += PREPARE_WARPS) {
        const int part = min(task, 2), head = key_head + (task - part) * op.key_heads;
        const int channel = run.channel(head, part), index = first - (TAPS - 1) + lane;
        // Lane `i` works out row `i`'s address for all, which costs less than each lane working out every one. Rows
        // outside the sequence are clamped, since loads under a condition would wait for each other.
        const uint64_t address = reinterpret_cast<uint64_t>(run.qkv(min(max(index, 0), run.end - 1)) + channel);
        uint2 packed[CHUNK + TAPS - 1];
#pragma unroll
        for (int i = 0; i < CHUNK + TAPS - 1; ++i)
            packed[i] = __ldcg(reinterpret_cast<const uint2*>(__shfl_sync(~0u, address, i)) + lane);
        HeadRow* rows = part < 2 ? span.keys[chunk * op.key_heads + key_head].parts[part]
                                 : span.values[chunk * op.value_heads + head].rows;
        const Taps taps(op, channel);
        if (first == 0) packed[0] = packed[1] = packed[2] = uint2{};
#pragma unroll
        for (int at = 0; at < CHUNK; at += GROUP)
            convolve<GROUP>(packed + at, taps, part, [&](int i, uint2 halves) {
                store_halves(rows[at + i], halves);
                if (part < 2) store_halves(keys.parts[part][at + i], halves);
            });
    }
    __syncthreads();  // Two warps wrote the queries and keys, and all read them.

    // Find each value head's coupling.
    for (int head = key_head + warp * op.key_heads; head < op.value_heads; head += PREPARE_WARPS * op.key_heads) {
        GateInputs inputs(op, head);
        inputs.load(run, first, head, 0, run.end);
        find_coupling(keys.parts[0], keys.parts[1], gates_of(inputs), lower[warp], couplings[warp]);
        // It goes to scratch in 16-byte pieces, which L2 need not merge with what was there before.
        uint4* to = reinterpret_cast<uint4*>(&span.values[chunk * op.value_heads + head].coupling);
        for (int at = lane; at < sizeof(Coupling) / sizeof(uint4); at += WARP)
            to[at] = reinterpret_cast<const uint4*>(&couplings[warp])[at];
        __syncwarp();  // Every lane has copied its pieces before the next head overwrites them.
    }
    if (!opens && blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y) wait_for_inputs();
}

/// The first warps of a scan *carry* the matrix from chunk to chunk.
using Carried = Columns<1>;
/// The others are *helpers*. They fetch the chunks ahead, and normalise and store the rows of the chunk behind.
constexpr int HELPERS = CHUNK * PIECES, SCAN_THREADS = Carried::THREADS + HELPERS;

/// One step of the scan's ring buffer.
struct Stage {
    Keys keys;
    Values values;
    /// The output gates of the chunk before, a piece for each helper.
    uint4 gates[HELPERS];
};

template <int STAGES>
struct ScanMemory {
    Stage stages[STAGES];
    OutputRow outputs[2][CHUNK];
};
static_assert(sizeof(ScanMemory<2>) <= TURING_SHARED_BYTES && sizeof(ScanMemory<4>) <= AMPERE_SHARED_BYTES);

/// Starts a helper's share of copying `from` to shared memory.
template <typename T>
DEVICE void copy_share(T& to, const T& from, uint32_t helper) {
#pragma unroll
    for (uint32_t at = 0; at < sizeof(T) / sizeof(uint4); at += HELPERS)
        if (at + HELPERS <= sizeof(T) / sizeof(uint4) || at + helper < sizeof(T) / sizeof(uint4))
            copy_async(reinterpret_cast<uint4*>(&to) + helper + at,
                       reinterpret_cast<const uint4*>(&from) + helper + at);
}

/// The helpers' side of `scan`, with the same barriers: one before each chunk and one after the last.
template <int STAGES>
DEVICE void help(const Run& run, const Span& span, ScanMemory<STAGES>& shared) {
    const Gdn& op = run.op;
    const uint32_t head = blockIdx.x, helper = threadIdx.x - Carried::THREADS, own_row = helper / PIECES;
    const Keys* keys = span.keys + head % op.key_heads;
    const Values* values = span.values + head;
    const GatedNorm gated_norm(op);
    const auto index_in = [&](int chunk) { return span.first + chunk * CHUNK + int(own_row); };
    const auto is_wanted = [&](int index) { return uint32_t(index - run.start) < op.window.count; };
    wait_for_inputs();
#pragma unroll 1
    for (int chunk = 1 - STAGES; chunk <= span.chunks; ++chunk) {
        // Hands this chunk's stage over. In return the previous chunk's outputs are written, and its stage is free.
        if (chunk >= 0) wait_for_copies<STAGES - 2>(), sync_roles();
        const int ahead = chunk + STAGES - 1;
        Stage& next = shared.stages[ahead & (STAGES - 1)];
        if (ahead < span.chunks) copy_share(next.keys, *keys, helper), copy_share(next.values, *values, helper);
        if (const int index = index_in(ahead - 1); ahead <= span.chunks && is_wanted(index))
            copy_async(&next.gates[helper],
                       reinterpret_cast<const uint4*>(op.gate) + GatedNorm::piece(run, index, head));
        commit_copies();
        keys += op.key_heads, values += op.value_heads;
        if (chunk <= 0) continue;
        const uint4 gates = shared.stages[chunk & (STAGES - 1)].gates[helper];
        const uint4 result = gated_norm.apply(op, shared.outputs[(chunk - 1) & 1][own_row], gates);
        if (const int index = index_in(chunk - 1); is_wanted(index))
            reinterpret_cast<uint4*>(op.output)[GatedNorm::piece(run, index, head)] = result;
    }
}

/// Carries one value head's matrix through the prepared chunks.
template <int STAGES>
__global__ __launch_bounds__(SCAN_THREADS, 1) void scan(const __grid_constant__ Gdn op, Span span) {
    auto& shared = *reinterpret_cast<ScanMemory<STAGES>*>(dynamic_shared());
    const Run run(op, 0, op.window.rows[0], op.window.count);
    if (threadIdx.x >= Carried::THREADS) return help(run, span, shared);
    wait_for_inputs();
    Carried columns;
    float4* matrix = run.matrix(blockIdx.x);
    const int whole_chunks = min((run.end - span.first) / CHUNK, span.chunks);
    columns.load(matrix, span.first);
    const auto step = [&](int chunk, bool is_whole) {
        sync_roles();  // This chunk's stage has landed, and the helpers have read the outputs that it overwrites.
        const Stage& stage = shared.stages[chunk & (STAGES - 1)];
        columns.step(stage.keys.parts[0], stage.keys.parts[1], stage.values.rows, stage.values.coupling, is_whole,
                     shared.outputs[chunk & 1]);
    };
    for (int chunk = 0; chunk < whole_chunks; ++chunk) step(chunk, true);
    if (whole_chunks < span.chunks) step(whole_chunks, false);
    sync_roles();  // Hands the last chunk's outputs to the helpers.
    if (whole_chunks) columns.store(matrix);
}

constexpr int REMEMBER_THREADS = 1024;

/// Stores the prompt's last inputs in the ring. It runs beside the last scan, as `prepare` does beside the others. Only
/// `prepare` reads the ring, and every launch of it has ended by then.
__global__ __launch_bounds__(REMEMBER_THREADS) void remember_last(const __grid_constant__ Gdn op) {
    const Run run(op, 0, op.window.rows[0], op.window.count);
    const int head = blockIdx.x, first = run.first_remembered() + threadIdx.x / WARP * CHUNK;
    GateInputs inputs(op, head);
    inputs.load(run, first, head, run.start, run.end);
    remember<REMEMBER_THREADS>(run, head, [&](int index, int, int, int channel) {
        return __ldcg(reinterpret_cast<const uint4*>(run.qkv(index) + channel));
    });
    inputs.remember(run, first, head);
    if (blockIdx.x == 0) wait_for_inputs();
}

/// Longer spans need more scratch, and lengthen the first `prepare`, which no scan overlaps. Shorter ones need more
/// launches.
constexpr int SPAN_CHUNKS = 64;

}  // namespace

void launch_prompt(const Gdn& op, Launch& launch) {
    const int begin = (op.window.depth - op.window.count) / CHUNK, end = divide_up(op.window.depth, CHUNK);
    // The most that this many rows can touch, so that the scratch does not depend on the depth.
    const int most = std::min(int(divide_up(op.window.count + CHUNK - 1, CHUNK)), 2 * SPAN_CHUNKS);
    Keys* keys = take_scratch<Keys>(launch, most * op.key_heads);
    Values* values = take_scratch<Values>(launch, most * op.value_heads);
    for (int chunk = begin; chunk < end; chunk += SPAN_CHUNKS) {
        const int slot = (chunk - begin) % (2 * SPAN_CHUNKS), chunks = std::min(SPAN_CHUNKS, end - chunk);
        const Span span{chunk * CHUNK, chunks, keys + slot * op.key_heads, values + slot * op.value_heads};
        start(launch, prepare, {dim3(op.key_heads, chunks), PREPARE_THREADS}, op, span, chunk == begin);
        if (launch.architecture >= 80)
            start(launch, scan<4>, {op.value_heads, SCAN_THREADS, sizeof(ScanMemory<4>)}, op, span);
        else
            start(launch, scan<2>, {op.value_heads, SCAN_THREADS, sizeof(ScanMemory<2>)}, op, span);
    }
    start(launch, remember_last, {op.value_heads, REMEMBER_THREADS}, op);
}

}  // namespace gdn
