// Decides where a layer's experts are computed, in one block, and then fetches the chosen ones over PCIe.
// `src/cpu/experts/place.rs` states the same policy plainly, and explains its constants.
#include "common/launch.cuh"
#include "experts/pcie.cuh"
#include "experts/routing.cuh"

namespace {

constexpr uint32_t THREADS = 512, WARPS = THREADS / WARP;
constexpr uint32_t ROWS_AT_MEMORY_SPEED = 4, FORGET_AFTER = 64, ONE_USE = 1024, HALF_LIFE = 32;
constexpr uint16_t NO_SLOT = 0xFFFF;

using Key = unsigned long long;

/// The layer's cache and this window's demands on it.
struct CacheState {
    /// By expert. `rows_of` counts the rows that chose it, and `uses` has its demand as faded by now.
    uint32_t rows_of[MAX_EXPERTS];
    ExpertUse uses[MAX_EXPERTS];
    uint16_t slot_of[MAX_EXPERTS];
    uint8_t on_host[MAX_EXPERTS];
    /// By slot: one more than its expert, or zero.
    uint16_t owners[MAX_EXPERTS];
    /// *Misses* are the chosen experts that have no slot, in most demand first. *Victims* are the slots that this
    /// window does not use: empty ones first, and then those in least demand.
    uint16_t misses[MAX_EXPERTS], victims[MAX_EXPERTS];
    Key keys[MAX_EXPERTS];
    uint16_t choices[MAX_HOST_ROWS * MAX_ACTIVE_EXPERTS];
    /// A miss is *overdue* once the host has spent the time of two fetches on it.
    uint32_t miss_count, victim_count, overdue_count, cached_count, fetched_count;
};
static_assert(sizeof(CacheState) <= 48 * 1024, "static shared memory");

DEVICE uint32_t faded(uint32_t demand, uint32_t age) {
    const uint32_t halved = demand >> min(age / HALF_LIFE, 31u);
    return halved - halved * (age % HALF_LIFE) / (2 * HALF_LIFE);
}

/// Writes the low 16 bits of distinct keys to `sorted`, lowest key first. The whole block calls it.
DEVICE void sort_keys(const Key* keys, uint32_t count, uint16_t* sorted) {
    for (uint32_t index = threadIdx.x; index < count; index += THREADS) {
        const Key own = keys[index];
        uint32_t lower = 0;
#pragma unroll 8
        for (uint32_t other = 0; other < count; ++other) lower += keys[other] < own;
        sorted[lower] = uint16_t(own);
    }
    __syncthreads();  // `sorted` is whole before it is read, and `keys` is free to be filled again.
}

/// How many of the sorted misses the GPU takes. The host takes them from the end, while it would still finish before
/// the fetches do. The GPU takes at least as many as are overdue, or over slow PCIe the cache would never fill.
DEVICE uint32_t gpu_share(const Place& op, const CacheState& cache) {
    if (!op.fetch_time || !op.host_time) return op.fetch_time ? cache.miss_count : 0;
    uint32_t share = cache.miss_count;
    for (Key host_time = 0; share > cache.overdue_count; --share) {
        host_time += Key(op.host_time) * divide_up(cache.rows_of[cache.misses[share - 1]], ROWS_AT_MEMORY_SPEED);
        if (host_time >= Key(op.fetch_time) * share) break;
    }
    return share;
}

/// Sends the host its rows and choices. The whole block calls it.
DEVICE void ask_host(const Place& op, const CacheState& cache) {
    Mailbox& mailbox = *op.tiers.mailbox;
    TierPlan& plan = *op.tiers.plan;
    const uint32_t lane = threadIdx.x % WARP, words = op.width / 8;
    for (uint32_t row = threadIdx.x / WARP; row < op.rows; row += WARPS) {
        const uint16_t expert = lane < op.active ? cache.choices[row * op.active + lane] : 0;
        const uint32_t ranks = __ballot_sync(~0u, lane < op.active && cache.on_host[expert]);
        if (lane < op.active) mailbox.choices[row * op.active + lane] = ranks >> lane & 1 ? expert : NOT_FOR_HOST;
        if (lane == 0) plan.host_ranks[row] = ranks;
    }
    for (uint32_t word = threadIdx.x; word < op.rows * words; word += THREADS)
        reinterpret_cast<uint4*>(op.tiers.host_inputs)[word] = reinterpret_cast<const uint4*>(op.input)[word];
    if (threadIdx.x == 0) mailbox.layer = op.layer, mailbox.rows = op.rows;
    __syncthreads();  // Every thread's writes come before the one fence, and so before the request.
    if (threadIdx.x != 0) return;
    const uint32_t request = ++plan.request;
    __threadfence_system();
    static_cast<volatile Mailbox&>(mailbox).request = request;
}

__global__ __launch_bounds__(THREADS) void place_experts(const __grid_constant__ Place op) {
    __shared__ CacheState cache;
    TierPlan& plan = *op.tiers.plan;
    const auto each = [](uint32_t count, auto visit) {
        for (uint32_t index = threadIdx.x; index < count; index += THREADS) visit(index);
    };

    // Load the cache's state. Only an earlier window writes it, so this need not wait for the inputs.
    const uint32_t slots = min(plan.slot_count, op.count), now = op.uses[op.count].last + 1;
    each(op.count, [&](uint32_t expert) {
        cache.rows_of[expert] = cache.on_host[expert] = 0;
        cache.slot_of[expert] = NO_SLOT;
        const ExpertUse use = op.uses[expert];
        const uint32_t age = now - use.last;
        cache.uses[expert] = {now, age > FORGET_AFTER ? 0 : use.host_runs, faded(use.demand, age)};
    });
    if (threadIdx.x == 0) cache.miss_count = cache.victim_count = cache.overdue_count = cache.cached_count = 0;
    __syncthreads();  // `slot_of` and the counts are reset before other threads write them.
    each(slots, [&](uint32_t slot) {
        if (const uint32_t owner = cache.owners[slot] = op.owners[slot * op.owner_stride])
            cache.slot_of[owner - 1] = slot;
    });
    TierCounts counts = plan.counts;
    wait_for_inputs();

    // Route the rows, a warp for each.
    for (uint32_t row = threadIdx.x / WARP, rank = threadIdx.x % WARP; row < op.rows; row += WARPS) {
        const uint32_t expert = choose_expert<WARPS>(op.logits + size_t(row) * op.count, op.count, op.active);
        if (rank < op.active) atomicAdd(&cache.rows_of[expert], 1u);
        if (rank < op.active && op.host_time) cache.choices[row * op.active + rank] = expert;
    }
    __syncthreads();  // `rows_of` and `slot_of` are complete before they are read.

    // Serve the hits, and list the misses.
    each(op.count, [&](uint32_t expert) {
        const ExpertUse use = cache.uses[expert];
        const uint32_t rows = cache.rows_of[expert], slot = cache.slot_of[expert];
        plan.blobs[expert] = rows && slot != NO_SLOT ? op.slots + slot * op.slot_stride : nullptr;
        if (!rows) return;
        if (slot != NO_SLOT) {
            op.uses[expert] = {now, 0, use.demand + ONE_USE};
            atomicAdd(&cache.cached_count, 1u);
            return;
        }
        cache.keys[atomicAdd(&cache.miss_count, 1u)] = Key(~(use.demand + rows * ONE_USE)) << 16 | expert;
        if (Key(use.host_runs) * op.host_time >= 2 * Key(op.fetch_time)) atomicAdd(&cache.overdue_count, 1u);
    });
    __syncthreads();  // All misses are listed before they are counted and sorted.

    // Share the misses between the GPU and the host, and order the slots that they may take.
    const uint32_t misses = cache.miss_count;
    uint32_t fetched = 0;
    if (misses) {
        sort_keys(cache.keys, misses, cache.misses);
        if (threadIdx.x == 0) cache.fetched_count = gpu_share(op, cache);
        each(slots, [&](uint32_t slot) {
            const uint32_t owner = cache.owners[slot];
            if (owner && cache.rows_of[owner - 1]) return;
            const Key worth = owner ? cache.uses[owner - 1].demand + 1 : 0;
            cache.keys[atomicAdd(&cache.victim_count, 1u)] = worth << 16 | slot;
        });
        __syncthreads();  // The share and the victims' keys are written before they are read.
        fetched = cache.fetched_count;
        if (fetched) sort_keys(cache.keys, cache.victim_count, cache.victims);
    }

    // Give each of the GPU's misses a slot, or else overflow room, or else leave it to be read over PCIe in place.
    const uint32_t victims = cache.victim_count, copied = min(fetched, victims + op.overflow_count);
    each(misses, [&](uint32_t index) {
        const uint32_t expert = cache.misses[index];
        const ExpertUse use = cache.uses[expert];
        op.uses[expert] = {now, index < fetched ? 0 : use.host_runs + 1, use.demand + ONE_USE};
        cache.on_host[expert] = index >= fetched;
        const uint8_t* source = op.host_blobs + size_t(expert) * op.blob_bytes;
        if (index >= copied) {
            if (index < fetched) plan.blobs[expert] = source;
            return;
        }
        if (index < victims) op.owners[cache.victims[index] * op.owner_stride] = expert + 1;
        uint8_t* const target = index < victims ? op.slots + cache.victims[index] * op.slot_stride
                                                : op.overflow + size_t(index - victims) * op.blob_bytes;
        plan.fetches[index] = {source, target};
        plan.blobs[expert] = target;
    });
    if (threadIdx.x == 0) {
        counts.cached += cache.cached_count, counts.fetched += fetched, counts.on_host += misses - fetched;
        plan.counts = counts;
        plan.fetch_count = copied;
        plan.is_waiting = fetched < misses;
        op.uses[op.count].last = now;
    }
    if (fetched == misses) return;
    __syncthreads();  // `on_host` is complete before `ask_host` reads it.
    ask_host(op, cache);
}

/// Enough warps to saturate PCIe, on few enough blocks to leave room for the launches that follow.
constexpr uint32_t FETCH_BLOCKS = 32, FETCH_WARPS = 8;

__global__ __launch_bounds__(FETCH_WARPS* WARP) void fetch_experts(const TierPlan* plan, uint32_t blob_bytes) {
    wait_for_inputs();
    const uint32_t pieces = divide_up(blob_bytes, PCIE_PIECE), total = plan->fetch_count * pieces;
    for (uint32_t piece = blockIdx.x * FETCH_WARPS + warp_index(); piece < total; piece += FETCH_BLOCKS * FETCH_WARPS) {
        const uint32_t offset = piece % pieces * PCIE_PIECE;
        copy_over_pcie(plan->fetches[piece / pieces], offset, min(PCIE_PIECE, blob_bytes - offset));
    }
}

}  // namespace

void strata_place(const Place* op, Launch* launch) {
    start(*launch, place_experts, {1, THREADS}, *op);
    if (!op->tiers.defers_fetches)
        start(*launch, fetch_experts, {FETCH_BLOCKS, FETCH_WARPS * WARP}, op->tiers.plan, op->blob_bytes);
}
