// Lists each sparse row's best blocks, exactly, with ties going to the lower block. One thread block serves a row.
//
// A deep row takes two rounds. The best `budget` blocks lie in the `budget` groups with the best maxima, since each
// group ranked above a block's own holds a block that beats it. So the first round picks groups, and the second reads
// only those.
#include "attention.cuh"

namespace {

constexpr uint32_t THREADS = 512;
/// A thread holds up to this many loads of four scores in registers.
constexpr uint32_t QUADS = 8;
constexpr uint32_t CAPACITY = THREADS * QUADS * 4;
constexpr uint32_t DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
static_assert(BINS == 4 * THREADS && MAX_BUDGET_BLOCKS * GROUP_BLOCKS <= CAPACITY);
static_assert(MAX_SPARSE_DEPTH <= CAPACITY * GROUP_BLOCKS * BLOCK_TOKENS);

/// All scores from `low + span` up are kept, and the first `wanted` of those from `low`, which number `held`.
struct Threshold {
    uint32_t low, span, wanted, held;
};

struct Workspace {
    /// Highest digit first, and zero between passes.
    uint4 histogram[THREADS];
    uint32_t warp_totals[THREADS / WARP];
    Threshold threshold;
    /// The groups, and then the blocks.
    uint32_t chosen[2][MAX_BUDGET_BLOCKS];
};

/// The sum over all lower threads. A barrier must pass between calls.
DEVICE uint32_t sum_before(uint32_t value, Workspace& shared) {
    const uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    uint32_t sum = value;
#pragma unroll
    for (uint32_t distance = 1; distance < WARP; distance *= 2) {
        const uint32_t lower = __shfl_up_sync(~0u, sum, distance);
        if (lane >= distance) sum += lower;
    }
    if (lane == WARP - 1) shared.warp_totals[warp] = sum;
    __syncthreads();
    return sum - value + warp_total(lane < warp ? shared.warp_totals[lane] : 0);
}

/// A thread's run of consecutive scores. Padding is zero and comes last, so it loses every tie.
struct Candidates {
    uint32_t scores[QUADS][4];
    uint32_t first_quad, quads;

    /// With `groups`, the `count` scores are those of the listed groups.
    DEVICE Candidates(const float* from, uint32_t count, const uint32_t* groups) {
        constexpr uint32_t GROUP_QUADS = GROUP_BLOCKS / 4;
        const uint32_t all = divide_up(count, 4), each = divide_up(all, THREADS);
        first_quad = min(threadIdx.x * each, all), quads = min(each, all - first_quad);
#pragma unroll
        for (uint32_t i = 0; i < QUADS; ++i) {
            if (i >= quads) break;
            const uint32_t quad = first_quad + i;
            const uint32_t at = groups ? groups[quad / GROUP_QUADS] * GROUP_QUADS + quad % GROUP_QUADS : quad;
            const uint4 four = reinterpret_cast<const uint4*>(from)[at];
            scores[i][0] = four.x, scores[i][1] = four.y, scores[i][2] = four.z, scores[i][3] = four.w;
        }
        if (quads == 0 || 4 * (first_quad + quads) <= count) return;
#pragma unroll
        for (uint32_t i = 0; i < 4 * QUADS; ++i)
            if (4 * first_quad + i >= count) scores[i / 4][i % 4] = 0;
    }

    template <typename Visit>
    DEVICE void for_each(Visit visit) const {
#pragma unroll
        for (uint32_t i = 0; i < QUADS; ++i) {
            if (i >= quads) break;
#pragma unroll
            for (uint32_t j = 0; j < 4; ++j) visit(scores[i][j], 4 * (first_quad + i) + j);
        }
    }
};

/// Narrows the range that holds the last score to keep, a digit at a time, until all or only equal ones are in it.
DEVICE Threshold find_threshold(const Candidates& candidates, uint32_t budget, Workspace& shared) {
    Threshold range{0, 1u << 31, budget, 0};
    for (int shift = 31 - DIGIT_BITS; range.span > 1 && range.held != range.wanted;
         shift = max(shift - int(DIGIT_BITS), 0)) {
        uint32_t* bins = reinterpret_cast<uint32_t*>(shared.histogram);
        candidates.for_each([&](uint32_t score, uint32_t) {
            if (score - range.low < range.span) atomicAdd(&bins[BINS - 1 - ((score - range.low) >> shift)], 1u);
        });
        __syncthreads();
        const uint4 own = shared.histogram[threadIdx.x];
        shared.histogram[threadIdx.x] = {};
        const uint32_t counts[] = {own.x, own.y, own.z, own.w};
        uint32_t above = sum_before(own.x + own.y + own.z + own.w, shared);
#pragma unroll
        for (uint32_t i = 0; i < 4; ++i) {
            const uint32_t digit = BINS - 1 - 4 * threadIdx.x - i;
            if (above < range.wanted && range.wanted <= above + counts[i])
                shared.threshold = {range.low + (digit << shift), 1u << shift, range.wanted - above, counts[i]};
            above += counts[i];
        }
        __syncthreads();
        range = shared.threshold;
    }
    return range;
}

/// Writes the places of the best `budget` candidates, ascending.
DEVICE void keep_best(const Candidates& candidates, uint32_t budget, uint32_t* places, Workspace& shared) {
    const Threshold range = find_threshold(candidates, budget, shared);
    // The counts of scores above the range and in it share a word, and so a scan.
    uint32_t counts = 0;
    candidates.for_each([&](uint32_t score, uint32_t) {
        if (score >= range.low) counts += score - range.low < range.span ? 1 << 16 : 1;
    });
    const uint32_t before = sum_before(counts, shared);
    uint32_t room = range.wanted - min(before >> 16, range.wanted);
    places += (before & 0xFFFF) + range.wanted - room;
    candidates.for_each([&](uint32_t score, uint32_t place) {
        const bool fits = score - range.low < range.span && room;
        if (fits || score >= range.low + range.span) *places++ = place;
        room -= fits;
    });
    __syncthreads();
}

__global__ void __launch_bounds__(THREADS, 2)
    select_blocks(const Attention op, uint32_t first_row, Scores scores, Lists lists) {
    __shared__ Workspace shared;
    const Row row = op.window.rows[first_row + blockIdx.x];
    const uint32_t budget = op.indexer.budget_blocks, visible = visible_blocks(row.index);
    const size_t start = size_t(blockIdx.x) * scores.stride;
    shared.histogram[threadIdx.x] = {};
    __syncthreads();
    wait_for_inputs();
    if (!row.state || visible <= budget) return;

    const bool deep = visible > max(budget * GROUP_BLOCKS, CAPACITY / 2);
    const uint32_t* groups = nullptr;
#pragma unroll 1
    for (uint32_t round = deep ? 0 : 1; round < 2; ++round) {
        const float* from = round ? scores.blocks + start : scores.groups + start / GROUP_BLOCKS;
        const uint32_t count = groups ? budget * GROUP_BLOCKS : round ? visible : divide_up(visible, GROUP_BLOCKS);
        keep_best(Candidates(from, count, groups), budget, shared.chosen[round], shared);
        if (round == 0) groups = shared.chosen[0];
    }
    const Lists list = lists + size_t(blockIdx.x) * (budget + 1);
    const uint4* open = block_address(op, row.pages, row.index / BLOCK_TOKENS);
    for (uint32_t i = threadIdx.x; i < budget; i += THREADS) {
        const uint32_t place = shared.chosen[1][i];
        const uint32_t block = groups ? groups[place / GROUP_BLOCKS] * GROUP_BLOCKS + place % GROUP_BLOCKS : place;
        list[i] = block_address(op, row.pages, block);
    }
    if (threadIdx.x == 0) list[budget] = open;
}

}  // namespace

void start_selection(const Attention& op, Launch& launch, Span rows, Scores scores, Lists lists) {
    if (op.window.depth > MAX_SPARSE_DEPTH || op.indexer.budget_blocks > MAX_BUDGET_BLOCKS)
        launch.error = cudaErrorInvalidValue;
    start(launch, select_blocks, {rows.count, THREADS}, op, rows.first, scores, lists);
}
