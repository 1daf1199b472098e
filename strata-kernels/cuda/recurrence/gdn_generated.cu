// The gated delta net for generated rows, in one launch.
#include "recurrence/gdn.cuh"

namespace gdn {
namespace {

constexpr int THREADS = Columns<1>::THREADS;

/// The stored matrix ends at the last chunk boundary that the previous window was sure of. Up to 15 rows, 7 kept
/// drafts and a run of 8 follow it.
constexpr int OPEN_CHUNKS = 2;
constexpr int OPEN_ROWS = CHUNK - 1 + 2 * ROW_TILE - 1, INPUT_ROWS = OPEN_ROWS + TAPS - 1;
static_assert(OPEN_ROWS <= OPEN_CHUNKS * CHUNK, "a run must end within the chunks held in shared memory");
static_assert(INPUT_ROWS <= GDN_RING_ROWS, "a run must not overwrite ring rows that other blocks read");

struct Memory {
    union {
        uint4 inputs[3][INPUT_ROWS][PIECES];
        OutputRow outputs[OPEN_CHUNKS * CHUNK];
    };
    HeadRow parts[3][OPEN_CHUNKS * CHUNK];
    Triangle lower[OPEN_CHUNKS];
    Mixing mixings[OPEN_CHUNKS];
};
static_assert(sizeof(Memory) <= TURING_SHARED_BYTES, "a block must fit every supported GPU");

/// One block for each value head of each run. What earlier windows decide is done before the wait.
///
/// A lone warp starts an instruction about every third cycle, so the time goes by the longest chain of instructions.
/// Blocks that stay and take several runs in turn lose: finding their runs lengthens that chain.
__global__ __launch_bounds__(THREADS, 2) void generate(const __grid_constant__ Gdn op) {
    // Two warps convolve each of query, key and value. The last two take a chunk's mixing each.
    constexpr int CONVOLVERS = 6, GROUP = 2;
    Memory& shared = *reinterpret_cast<Memory*>(dynamic_shared());
    const int head = blockIdx.x, warp = threadIdx.x / WARP, own_part = warp / 2, own_chunk = warp - CONVOLVERS;
    const Row row = op.window.rows[blockIdx.y];
    if (!row.state | row.run_offset) {
        // A waiting block would hold up the others, and one is enough to keep the launches in order.
        if (blockIdx.x + blockIdx.y == 0) wait_for_inputs();
        return;
    }
    const Run run(op, blockIdx.y, row, row.run_length);
    const int first = (run.start - row.kept_drafts) / CHUNK * CHUNK,
              chunks = divide_up(uint32_t(run.end - first), CHUNK);
    const int oldest = first - (TAPS - 1), own_row = threadIdx.x / PIECES;

    each_piece<THREADS>(run, head, oldest, run.start, [&](int index, int part, int piece, int channel) {
        if (part > 0 || index >= run.start - (TAPS - 1))
            copy_async(&shared.inputs[part][index - oldest][piece], run.remembered(index) + channel, index >= 0);
    });
    commit_copies();
    // Rows beyond the run need only be finite. Old queries reach only their own rows' results, which are not used.
    if (const int spare = run.end - first + own_row; spare < chunks * CHUNK)
        for (auto& part : shared.parts) reinterpret_cast<uint4*>(part[spare])[threadIdx.x % PIECES] = uint4{};
    const auto fetch_run = [&] {
        wait_for_inputs();
        each_piece<THREADS>(run, head, run.start, run.end, [&](int index, int part, int piece, int channel) {
            copy_async(&shared.inputs[part][index - oldest][piece], op.qkv + run.row(index) * run.channels() + channel);
        });
        commit_copies();
    };
    const auto receive = [] { wait_for_copies<0>(), sync_roles(); };

    // Both roles pass three barriers here, and each loads its part of the matrix while the other is busy.
    Columns<1> columns;
    if (own_chunk < 0) {
        const Taps taps(op, run.channel(head, own_part));
        if (warp == 0) prefetch(run.matrix(head), CONVOLVERS * 16 * WIDTH * sizeof(float), threadIdx.x, WARP);
        // Old rows and then new ones, through the same instructions, which are then in the cache.
#pragma unroll 1
        for (int from = own_part ? first : run.start, to = run.start;; from = to, to = run.end) {
            receive();
#pragma unroll 1
            for (int at = from + warp % 2 * GROUP; at < to; at += 2 * GROUP) {
                const uint2* inputs =
                    reinterpret_cast<const uint2*>(shared.inputs[own_part][at - first]) + threadIdx.x % WARP;
                uint2 packed[GROUP + TAPS - 1];
#pragma unroll
                for (int i = 0; i < GROUP + TAPS - 1; ++i)
                    packed[i] = i < TAPS || at + i - (TAPS - 1) < to ? inputs[i * WARP] : uint2{};
                convolve<GROUP>(packed, taps, own_part, [&](int i, uint2 halves) {
                    if (at + i < to) store_halves(shared.parts[own_part][at + i - first], halves);
                });
            }
            if (to == run.end) break;
            fetch_run();
        }
        sync_roles();
        columns.load(run.matrix(head), first);
        remember<CONVOLVERS * WARP>(
            run, head, [&](int index, int part, int piece, int) { return shared.inputs[part][index - oldest][piece]; });
    } else {
        const int at = own_chunk * CHUNK;
        GateInputs inputs(op, head);
        inputs.load(run, first + at, head, first, run.start);
        receive();
        columns.load(run.matrix(head), first);
        fetch_run();
        inputs.load(run, first + at, head, run.start, run.end);
        receive();
        const Gates gates = gates_of(inputs);
        inputs.remember(run, first + at, head);
        sync_roles();
        if (own_chunk < chunks)
            relate(shared.parts[0] + at, shared.parts[1] + at, gates, shared.lower[own_chunk],
                   shared.mixings[own_chunk]);
    }
    const Finisher finisher(op);
    const int finished = min(run.start + own_row, run.end - 1);
    const size_t piece = Finisher::piece(run, finished, head);
    const uint4 output_gates = __ldcg(reinterpret_cast<const uint4*>(op.gate) + piece);
    __syncthreads();

#pragma unroll 1
    for (int chunk = 0, at = 0; chunk < chunks; ++chunk, at += CHUNK) {
        const bool is_certain = first + at + CHUNK <= run.start + 1;
        columns.step(shared.parts[0] + at, shared.parts[1] + at, shared.parts[2] + at, shared.mixings[chunk],
                     is_certain || chunk + 1 < chunks, shared.outputs + at);
        if (is_certain) columns.store(run.matrix(head));
    }
    __syncthreads();
    if (2 * warp >= run.end - run.start) return;
    const uint4 result = finisher.finish(op, shared.outputs[finished - first], output_gates);
    if (run.start + own_row < run.end) reinterpret_cast<uint4*>(op.output)[piece] = result;
}

}  // namespace
}  // namespace gdn

void strata_gdn(const Gdn* op, Launch* launch) {
    using namespace gdn;
    if (op->window.kind == ROW_KIND_PROMPT) return launch_prompt(*op, *launch);
    start(*launch, generate, {dim3(op->value_heads, op->window.count), THREADS, sizeof(Memory)}, *op);
}
