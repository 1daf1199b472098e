// The gated delta net for generated rows, in one launch.
#include "recurrence/gdn.cuh"

namespace gdn {
namespace {

constexpr int THREADS = Columns<1>::THREADS;

/// The stored matrix ends at the last chunk boundary that no rejected draft could undo. The *open* rows follow it: up
/// to 15 older rows, the 7 drafts kept from the previous run, and this run of 8.
constexpr int OPEN_CHUNKS = 2;
constexpr int OPEN_ROWS = CHUNK - 1 + 2 * ROW_TILE - 1, INPUT_ROWS = OPEN_ROWS + TAPS - 1;
static_assert(OPEN_ROWS <= OPEN_CHUNKS * CHUNK, "a run must end within the chunks held in shared memory");
static_assert(INPUT_ROWS <= GDN_RING_ROWS, "a run must not overwrite ring rows that other blocks read");

struct Memory {
    // The inputs are used up before the first output is written.
    union {
        uint4 inputs[3][INPUT_ROWS][PIECES];
        OutputRow outputs[OPEN_CHUNKS * CHUNK];
    };
    /// Queries, keys and values, after the convolution.
    HeadRow parts[3][OPEN_CHUNKS * CHUNK];
    Triangle lower[OPEN_CHUNKS];
    Coupling couplings[OPEN_CHUNKS];
};
static_assert(sizeof(Memory) <= TURING_SHARED_BYTES, "a block must fit every supported GPU");

/// One block for each value head of each run. Work on the rows of earlier windows is done before `wait_for_inputs`.
///
/// A lone warp starts an instruction about every third cycle, so the time goes by the longest chain of instructions.
/// Persistent blocks that take several runs in turn are slower, since finding their runs lengthens that chain.
__global__ __launch_bounds__(THREADS, 2) void generate(const __grid_constant__ Gdn op) {
    // Two warps convolve each of query, key and value. The last two take a chunk's coupling each.
    constexpr int CONVOLVERS = 6, GROUP = 2;
    Memory& shared = *reinterpret_cast<Memory*>(dynamic_shared());
    const int head = blockIdx.x, warp = threadIdx.x / WARP, own_part = warp / 2, own_chunk = warp - CONVOLVERS;
    const Row row = op.window.rows[blockIdx.y];
    if (!row.state | row.run_offset) {
        // Only a run's first row has work. A block that waited would keep a working one off the GPU, and one waiting
        // block is enough to keep the launches in order.
        if (blockIdx.x + blockIdx.y == 0) wait_for_inputs();
        return;
    }
    const Run run(op, blockIdx.y, row, row.run_length);
    const int first = (run.start - row.kept_drafts) / CHUNK * CHUNK,
              chunks = divide_up(uint32_t(run.end - first), CHUNK);
    const int oldest = first - (TAPS - 1), own_row = threadIdx.x / PIECES;

    // Fetch the old rows from the ring.
    each_piece<THREADS>(run, head, oldest, run.start, [&](int index, int part, int piece, int channel) {
        if (part > 0 || index >= run.start - (TAPS - 1))
            copy_async(&shared.inputs[part][index - oldest][piece], run.remembered(index) + channel, index >= 0);
    });
    commit_copies();
    // Rows beyond the run need only be finite. Old rows' queries are left unset, since they reach only those rows'
    // results, which are not used.
    if (const int spare = run.end - first + own_row; spare < chunks * CHUNK)
        for (auto& part : shared.parts) reinterpret_cast<uint4*>(part[spare])[threadIdx.x % PIECES] = uint4{};
    const auto fetch_run = [&] {
        wait_for_inputs();
        each_piece<THREADS>(run, head, run.start, run.end, [&](int index, int part, int piece, int channel) {
            copy_async(&shared.inputs[part][index - oldest][piece], op.qkv + run.row(index) * run.channels() + channel);
        });
        commit_copies();
    };
    // Every thread's copies have landed before any warp reads `inputs`.
    const auto receive = [] { wait_for_copies<0>(), sync_roles(); };

    // Convolve, and find the couplings. Both roles pass three barriers: for the old rows' inputs, the run's inputs and
    // the convolved rows. Each loads its columns of the matrix while the other is busy.
    Columns<1> columns;
    if (own_chunk < 0) {
        const Taps taps(op, run.channel(head, own_part));
        if (warp == 0) prefetch(run.matrix(head), CONVOLVERS * 16 * WIDTH * sizeof(float), threadIdx.x, WARP);
        // The old rows and then the run's, in one loop, so that the second pass finds its code in the cache.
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
        sync_roles();  // Hands the convolved queries and keys to the other role.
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
        sync_roles();  // The convolved queries and keys are written before `find_coupling` reads them.
        if (own_chunk < chunks)
            find_coupling(shared.parts[0] + at, shared.parts[1] + at, gates, shared.lower[own_chunk],
                          shared.couplings[own_chunk]);
    }
    const GatedNorm gated_norm(op);
    const int finished = min(run.start + own_row, run.end - 1);
    const size_t piece = GatedNorm::piece(run, finished, head);
    const uint4 output_gates = __ldcg(reinterpret_cast<const uint4*>(op.gate) + piece);
    __syncthreads();  // The couplings are written, and `remember` has read the inputs that the outputs overwrite.

    // Run the recurrence. The matrix is stored only after a chunk that holds none of this run's drafts.
#pragma unroll 1
    for (int chunk = 0, at = 0; chunk < chunks; ++chunk, at += CHUNK) {
        const bool is_certain = first + at + CHUNK <= run.start + 1;
        columns.step(shared.parts[0] + at, shared.parts[1] + at, shared.parts[2] + at, shared.couplings[chunk],
                     is_certain || chunk + 1 < chunks, shared.outputs + at);
        if (is_certain) columns.store(run.matrix(head));
    }
    __syncthreads();  // Each warp wrote some columns of every row, and now reads whole rows.

    // Normalise, gate and store the run's rows.
    if (2 * warp >= run.end - run.start) return;
    const uint4 result = gated_norm.apply(op, shared.outputs[finished - first], output_gates);
    if (run.start + own_row < run.end) reinterpret_cast<uint4*>(op.output)[piece] = result;
}

}  // namespace
}  // namespace gdn

void strata_gdn(const Gdn* op, Launch* launch) {
    using namespace gdn;
    if (op->window.kind == ROW_KIND_PROMPT) return launch_prompt(*op, *launch);
    start(*launch, generate, {dim3(op->value_heads, op->window.count), THREADS, sizeof(Memory)}, *op);
}
