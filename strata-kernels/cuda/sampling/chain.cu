// The steps between the draft layer's passes in speculative decoding. They run on the GPU, so that a whole chain of
// drafts needs no round trip to the host.
#include "common/launch.cuh"

namespace {

constexpr int PICK_THREADS = 512;
static_assert(MAX_GENERATED_ROWS <= PICK_THREADS, "a thread reads one row");

/// `blockIdx.x` is the run. Its blocks each find its last kept row, and share the copying of that row's streams.
__global__ __launch_bounds__(PICK_THREADS) void pick(Pick op) {
    // Whether each row starts a run, or is the token that the row before it sampled.
    __shared__ bool starts[MAX_GENERATED_ROWS], agrees[MAX_GENERATED_ROWS];
    wait_for_inputs();
    const uint32_t count = op.window.count;
    if (const uint32_t own = threadIdx.x; own < count) {
        const Row& row = op.window.rows[own];
        starts[own] = row.state && (own == 0 || row.run_offset == 0);
        agrees[own] = row.state && !starts[own] && row.token == op.samples[own - 1];
    }
    __syncthreads();  // Each row's flags are written before every thread walks them all.

    // Find the run's first row, and go on while its drafts were right.
    uint32_t kept = 0;
    for (uint32_t runs = 0; kept < count && (runs += starts[kept]) <= blockIdx.x;) ++kept;
    const bool is_padding = kept == count;
    while (kept + 1 < count && agrees[kept + 1]) ++kept;

    if (threadIdx.x == 0 && blockIdx.y == 0) {
        Row row{};
        Sampling entry{};
        if (!is_padding) {
            row = op.window.rows[kept], entry = op.sampling[kept];
            row.token = entry.token = op.samples[kept];
            row.embedding = nullptr, row.run_offset = 0, row.run_length = 1, row.kept_drafts = 0;
            entry.mask = nullptr, entry.run_offset = 0, entry.logprobs = 1, ++entry.position;
        }
        op.chain_rows[blockIdx.x] = row, op.chain_sampling[blockIdx.x] = entry;
    }
    const float4* from = reinterpret_cast<const float4*>(op.streams + size_t(kept) * op.width);
    float4* to = reinterpret_cast<float4*>(op.chain_streams + size_t(blockIdx.x) * op.width);
    if (const uint32_t at = blockIdx.y * PICK_THREADS + threadIdx.x; at < op.width / 4)
        to[at] = is_padding ? float4{} : from[at];
}

__global__ void advance(Advance op) {
    wait_for_inputs();
    const uint32_t run = blockIdx.x * WARP + threadIdx.x;
    if (run >= op.count) return;
    Row row = op.rows[run];
    const uint32_t token = op.samples[run], position = op.sampling[run].position;
    if (!row.state) return;
    const uint32_t place = run * ROW_TILE + position % ROW_TILE;
    op.drafts[place] = token, op.draft_logprobs[place] = op.logprobs[run].chosen;
    row.token = token, ++row.index;
    for (uint32_t& axis : row.position) ++axis;
    op.rows[run] = row;
    op.sampling[run].token = token, op.sampling[run].position = position + 1;
}

}  // namespace

void strata_pick(const Pick* op, Launch* launch) {
    start(*launch, pick, {dim3(op->count, divide_up(op->width, 4 * PICK_THREADS)), PICK_THREADS}, *op);
}

void strata_advance(const Advance* op, Launch* launch) {
    start(*launch, advance, {divide_up(op->count, WARP), WARP}, *op);
}
