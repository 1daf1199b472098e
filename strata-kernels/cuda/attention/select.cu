// Lists each sparse row's best blocks, exactly, with ties going to the lower block. One thread block serves a row.
//
// This is a radix select. A histogram of the scores finds the bin in which the budget runs out. Better bins are kept
// whole, and only that bin's scores are looked at again.
//
// A row with more than `CAPACITY` blocks takes two rounds. The best `budget` blocks lie in the `budget` groups with the
// best maxima, since each group ranked above a block's own holds a block that beats it. So the first round picks
// groups, and the second reads only those.
#include "attention/attention.cuh"

namespace {

constexpr uint32_t THREADS = 512;
/// A *quad* is four scores, loaded together. A thread takes up to this many.
constexpr uint32_t QUADS = 8;
/// A *place* is a score's index among those of its round.
constexpr uint32_t PLACE_BITS = 14, CAPACITY = 1 << PLACE_BITS;
constexpr uint32_t DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
/// Once this few scores are undecided, they are ranked by comparing all pairs, with four threads for each.
constexpr uint32_t FINALISTS = THREADS / 4;
static_assert(BINS == 4 * THREADS && CAPACITY == THREADS * QUADS * 4);
static_assert(MAX_BUDGET_BLOCKS * GROUP_BLOCKS <= CAPACITY &&
              MAX_SPARSE_DEPTH <= CAPACITY * GROUP_BLOCKS * BLOCK_TOKENS);

/// Where the budget runs out. Lower bins, which have the better scores, are kept whole. Bin `bin` holds `held` scores,
/// of which the best `wanted` are kept.
struct Cut {
    uint32_t bin, wanted, held;
};

struct Workspace {
    /// Zero between passes, as is `finalist_count` between rounds.
    uint4 histogram[THREADS];
    uint64_t finalists[FINALISTS];
    uint32_t finalist_count;
    uint32_t warp_totals[THREADS / WARP];
    Cut cut;
    /// A byte for each quad, with a bit for each of its scores.
    uint32_t kept[CAPACITY / 16];
    /// The places chosen in each round: groups, and then blocks.
    uint16_t chosen[2][MAX_BUDGET_BLOCKS];

    DEVICE uint32_t* bins() { return reinterpret_cast<uint32_t*>(histogram); }
    DEVICE uint8_t* kept_quads() { return reinterpret_cast<uint8_t*>(kept); }
    DEVICE void keep(uint32_t place) { atomicOr(&kept[place / 16], 1u << (place / 4 % 4 * 8 + place % 4)); }
};

/// The scores of one round. Those that pad the last quad are zero and come last, so they lose every tie.
struct Candidates {
    const uint32_t* scores;
    /// If not null, only the scores of these groups.
    const uint16_t* groups;
    uint32_t quads;

    /// Where a candidate is in `scores`.
    DEVICE uint32_t source(uint32_t place) const {
        return groups ? groups[place / GROUP_BLOCKS] * GROUP_BLOCKS + place % GROUP_BLOCKS : place;
    }

    /// Lower for a better candidate, and different for each.
    DEVICE uint64_t sort_key(uint32_t place) const {
        return uint64_t(0x7FFFFFFF - scores[source(place)]) << PLACE_BITS | place;
    }
};

/// Visits the places of those of this thread's candidates whose bits are set.
template <typename Visit>
DEVICE void for_each_place(uint32_t bits, Visit visit) {
    for (; bits; bits &= bits - 1) {
        const uint32_t bit = __ffs(bits) - 1;
        visit(4 * (bit / 4 * THREADS + threadIdx.x) + bit % 4, 1u << bit);
    }
}

/// The sum over all lower warps. A barrier must pass between calls, since each overwrites `warp_totals`.
DEVICE uint32_t sum_of_lower_warps(uint32_t total, Workspace& shared) {
    const uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    if (lane == 0) shared.warp_totals[warp] = total;
    __syncthreads();  // Every warp's total is written before any is read.
    return warp_total(lane < warp ? shared.warp_totals[lane] : 0);
}

DEVICE uint32_t sum_of_lower_lanes(uint32_t value) { return running_sum(value) - value; }

/// Finds the bin that holds the `wanted`th entry of the histogram, and clears the histogram.
DEVICE Cut cut_histogram(uint32_t wanted, Workspace& shared) {
    __syncthreads();  // Every thread has added its scores before the bins are read.
    const uint4 own = shared.histogram[threadIdx.x];
    shared.histogram[threadIdx.x] = {};
    const uint32_t sum = own.x + own.y + own.z + own.w, total = warp_total(sum);
    uint32_t left = wanted - sum_of_lower_warps(total, shared);
    // Only in the warp that holds the cut: in later ones `left - 1` wraps round.
    if (left - 1 < total) {
        left -= sum_of_lower_lanes(sum);
        const uint32_t counts[] = {own.x, own.y, own.z, own.w};
#pragma unroll
        for (uint32_t i = 0; i < 4; ++i) {
            if (left - 1 < counts[i]) shared.cut = {4 * threadIdx.x + i, left, counts[i]};
            left -= counts[i];
        }
    }
    __syncthreads();  // One thread writes `cut`, and all read it.
    return shared.cut;
}

/// A score's bin in the first pass. It falls as the score rises, by 128 for each doubling from 1/16 to 4,096.
/// Normalised heads score well within that range, so one pass leaves few undecided.
DEVICE uint32_t first_bin(uint32_t score) {
    constexpr int TOP = ((127 + 12) << 7) - 1;
    return min(uint32_t(max(TOP - int(score >> 16), 0)), BINS - 1);
}

/// The only pass over all candidates. Marks those that are surely kept, and sets a bit in `undecided` for each of this
/// thread's that fall in the cut's bin.
DEVICE Cut sift(const Candidates& candidates, uint32_t budget, uint32_t& undecided, Workspace& shared) {
    const auto each_quad = [&](auto visit) {
#pragma unroll
        for (uint32_t i = 0; i < QUADS; ++i) {
            if (i * THREADS + threadIdx.x >= candidates.quads) break;
            visit(i, i * THREADS + threadIdx.x);
        }
    };
    uint32_t values[QUADS][4];
    each_quad([&](uint32_t i, uint32_t quad) {
        const uint4 four = *reinterpret_cast<const uint4*>(candidates.scores + candidates.source(4 * quad));
        values[i][0] = four.x, values[i][1] = four.y, values[i][2] = four.z, values[i][3] = four.w;
    });
    each_quad([&](uint32_t i, uint32_t) {
#pragma unroll
        for (uint32_t& value : values[i]) atomicAdd(&shared.bins()[value = first_bin(value)], 1u);
    });
    const Cut cut = cut_histogram(budget, shared);
    each_quad([&](uint32_t i, uint32_t quad) {
        uint32_t kept = 0;
#pragma unroll
        for (uint32_t j = 0; j < 4; ++j) {
            if (values[i][j] < cut.bin) kept |= 1u << j;
            if (values[i][j] == cut.bin) undecided |= 1u << (4 * i + j);
        }
        shared.kept_quads()[quad] = kept;
    });
    return cut;
}

/// Marks the best `budget` candidates.
DEVICE void mark_best(const Candidates& candidates, uint32_t budget, Workspace& shared) {
    uint32_t undecided = 0;
    Cut cut = sift(candidates, budget, undecided, shared);

    // If many scores are nearly equal, cut again by the next bits of their keys. The scores in a bin of the first pass
    // share their upper 16 bits, except in the two outer bins, which take all that is out of range.
    const bool outer = cut.bin == 0 || cut.bin == BINS - 1;
    uint32_t shift = (outer ? 31 : 16) + PLACE_BITS;
    while (cut.held > FINALISTS) {
        shift -= min(shift, DIGIT_BITS);
        const auto bin = [&](uint32_t place) { return uint32_t(candidates.sort_key(place) >> shift) % BINS; };
        for_each_place(undecided, [&](uint32_t place, uint32_t) { atomicAdd(&shared.bins()[bin(place)], 1u); });
        cut = cut_histogram(cut.wanted, shared);
        for_each_place(undecided, [&](uint32_t place, uint32_t bit) {
            if (bin(place) < cut.bin) shared.keep(place);
            if (bin(place) != cut.bin) undecided ^= bit;
        });
    }

    // Rank the few that are left.
    for_each_place(undecided, [&](uint32_t place, uint32_t) {
        shared.finalists[atomicAdd(&shared.finalist_count, 1u)] = candidates.sort_key(place);
    });
    __syncthreads();  // All finalists are listed, and `sift`'s plain stores to `kept` are done, before any is marked.
    if (threadIdx.x == 0) shared.finalist_count = 0;
    if (threadIdx.x / WARP * WARP < 4 * cut.held) {
        const uint64_t own = shared.finalists[min(threadIdx.x / 4, cut.held - 1)];
        uint32_t better = 0;
        for (uint32_t other = threadIdx.x % 4; other < cut.held; other += 4) better += shared.finalists[other] < own;
        better += __shfl_xor_sync(~0u, better, 1);
        better += __shfl_xor_sync(~0u, better, 2);
        if (better < cut.wanted && threadIdx.x % 4 == 0) shared.keep(own % CAPACITY);
    }
    __syncthreads();  // All marks are set before `list_marked` reads them.
}

/// Writes the places of the marked candidates, ascending.
DEVICE void list_marked(uint32_t quads, uint16_t* places, Workspace& shared) {
    const uint32_t each = divide_up(quads, THREADS), first = threadIdx.x * each;
    uint32_t bits = 0;
#pragma unroll
    for (uint32_t i = 0; i < QUADS; ++i)
        if (first + i < min(first + each, quads)) bits |= shared.kept_quads()[first + i] << 4 * i;
    const uint32_t count = __popc(bits);
    places += sum_of_lower_lanes(count) + sum_of_lower_warps(warp_total(count), shared);
    for (; bits; bits &= bits - 1) *places++ = 4 * first + __ffs(bits) - 1;
    __syncthreads();  // The list is whole before other threads read it, and `warp_totals` is free again.
}

__global__ void __launch_bounds__(THREADS, 2)
    select_blocks(const Attention op, uint32_t first_row, Scores scores, Lists lists) {
    __shared__ Workspace shared;
    const Row row = op.window.rows[first_row + blockIdx.x];
    const uint32_t budget = op.indexer.budget_blocks, visible = visible_blocks(row.index);
    const size_t start = size_t(blockIdx.x) * scores.stride;
    const uint4* open = row.state ? block_address(op, row.pages, row.index / BLOCK_TOKENS) : nullptr;
    shared.histogram[threadIdx.x] = {};
    if (threadIdx.x == 0) shared.finalist_count = 0;
    __syncthreads();  // The histogram is zero before any thread adds to it.
    wait_for_inputs();
    if (!row.state || visible <= budget) return;

    const bool deep = visible > CAPACITY;
    Candidates candidates;
#pragma unroll 1
    for (uint32_t round = deep ? 0 : 1; round < 2; ++round) {
        const float* from = round ? scores.blocks + start : scores.groups + start / GROUP_BLOCKS;
        const uint32_t count = !deep ? visible : round ? budget * GROUP_BLOCKS : divide_up(visible, GROUP_BLOCKS);
        candidates = {reinterpret_cast<const uint32_t*>(from), deep && round ? shared.chosen[0] : nullptr,
                      divide_up(count, 4)};
        mark_best(candidates, budget, shared);
        list_marked(candidates.quads, shared.chosen[round], shared);
    }
    const Lists list = lists + size_t(blockIdx.x) * (budget + 1);
    for (uint32_t i = threadIdx.x; i < budget; i += THREADS)
        list[i] = block_address(op, row.pages, candidates.source(shared.chosen[1][i]));
    if (threadIdx.x == 0) list[budget] = open;
}

}  // namespace

void start_selection(const Attention& op, Launch& launch, Span rows, Scores scores, Lists lists) {
    if (op.window.depth > MAX_SPARSE_DEPTH || op.indexer.budget_blocks > MAX_BUDGET_BLOCKS)
        launch.error = cudaErrorInvalidValue;
    start(launch, select_blocks, {rows.count, THREADS}, op, rows.first, scores, lists);
}
