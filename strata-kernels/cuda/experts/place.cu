// Decides where a layer's experts are computed, in one block, and then fetches the chosen ones over PCIe.
// `src/cpu/experts/place.rs` states the same rules plainly.
#include "common/launch.cuh"
#include "experts/pcie.cuh"
#include "experts/routing.cuh"

namespace {

constexpr uint32_t THREADS = PLACE_VACANCIES, WARPS = THREADS / WARP;

using Key = unsigned long long;

/// The layer's part of the cache, and this window's demands on it.
struct Layer {
    /// By expert. `rows_of` counts the rows that chose it.
    const uint8_t* sources[MAX_EXPERTS];
    uint32_t entries[MAX_EXPERTS];
    uint32_t rows_of[MAX_EXPERTS];
    uint8_t on_host[MAX_EXPERTS];
    /// *Misses* are the chosen experts that have no slot: those that can be fetched first, and the most worth first.
    Key keys[MAX_EXPERTS];
    uint16_t misses[MAX_EXPERTS];
    /// The queue's next ones, and the indices of those among them that the misses take.
    Vacancy vacancies[THREADS];
    uint16_t taken[THREADS];
    uint16_t choices[MAX_PLACED_ROWS * MAX_ACTIVE_EXPERTS];
    uint32_t hit_count, miss_count, fetchable_count, fetched_count, taken_count;
};
static_assert(sizeof(Layer) <= 40 * 1024, "static shared memory, beside the router's");

template <typename Visit>
DEVICE void each(uint32_t count, Visit visit) {
    for (uint32_t index = threadIdx.x; index < count; index += THREADS) visit(index);
}

/// How many of the sorted misses the GPU takes. The host takes them from the end: those that cannot be fetched, and
/// then more while it would still finish before the fetches do.
DEVICE uint32_t gpu_share(MissTimes times, const Layer& layer) {
    if (!times.fetch) return 0;
    uint32_t share = layer.miss_count;
    for (Key host_time = 0; share > 0; --share) {
        host_time += times.host + Key(times.host_row) * (layer.rows_of[layer.misses[share - 1]] - 1);
        if (share <= layer.fetchable_count && (!times.host || host_time >= Key(times.fetch) * share)) break;
    }
    return share;
}

/// Lists the first `wanted` of `offered` vacancies whose owners this layer does not need. One whole warp calls it.
DEVICE void take_vacancies(const Place& op, Layer& layer, uint32_t offered, uint32_t wanted) {
    const uint32_t lane = threadIdx.x;
    uint32_t found = 0;
    for (uint32_t index = lane; index - lane < offered && found < wanted; index += WARP) {
        const uint32_t owner = layer.vacancies[index].owner - op.first;
        const bool is_free = index < offered && (owner >= op.count || !layer.rows_of[owner]);
        const uint32_t free = __ballot_sync(~0u, is_free);
        if (is_free) layer.taken[found + __popc(free & ((1u << lane) - 1))] = index;
        found += __popc(free);
    }
    if (lane == 0) layer.fetched_count = wanted, layer.taken_count = min(found, wanted);
}

/// Sends the host its choices. It has the rows already. The whole block calls it.
DEVICE void ask_host(const Place& op, const Layer& layer, uint32_t request) {
    Mailbox& mailbox = *op.tiers.mailbox;
    const uint32_t lane = threadIdx.x % WARP;
    for (uint32_t row = threadIdx.x / WARP; row < op.rows; row += WARPS) {
        const uint16_t expert = lane < op.active ? layer.choices[row * op.active + lane] : 0;
        const uint32_t ranks = __ballot_sync(~0u, lane < op.active && layer.on_host[expert]);
        if (lane < op.active) mailbox.choices[row * op.active + lane] = ranks >> lane & 1 ? expert : NOT_FOR_HOST;
        if (lane == 0) op.tiers.plan->host_ranks[row] = ranks;
    }
    if (threadIdx.x == 0) mailbox.layer = op.layer, mailbox.rows = op.rows, mailbox.progress = 0;
    __syncthreads();  // Every thread's writes come before the one fence, and so before the request.
    if (threadIdx.x != 0) return;
    op.tiers.plan->request = request;
    __threadfence_system();
    static_cast<volatile Mailbox&>(mailbox).request = request;
}

__global__ __launch_bounds__(THREADS) void place_experts(const __grid_constant__ Place op) {
    __shared__ Layer layer;
    TierPlan& plan = *op.tiers.plan;

    // Load the cache's state and send the host the rows, since the router writes neither.
    const VacancyQueue queue = *op.queue;
    const MissTimes times = *op.times;
    const uint32_t offered = min(queue.end - queue.next, THREADS), request = plan.request + 1;
    Totals totals = *op.totals;
    if (plan.fetch_count && plan.fetch_end > plan.fetch_start) {
        totals.fetched_bytes += uint64_t(plan.fetch_count) * plan.blob_bytes;
        totals.fetch_nanoseconds += plan.fetch_end - plan.fetch_start;
    }
    each(op.count, [&](uint32_t expert) {
        layer.rows_of[expert] = layer.on_host[expert] = 0;
        layer.entries[expert] = __ldcg(op.entries + op.first + expert);
        layer.sources[expert] = op.sources[op.first + expert];
    });
    layer.vacancies[threadIdx.x] = threadIdx.x < offered ? op.vacancies[queue.next + threadIdx.x] : Vacancy{};
    if (op.tiers.mailbox)
        each(op.rows * op.width / 8, [&](uint32_t word) {
            reinterpret_cast<uint4*>(op.tiers.host_inputs)[word] = reinterpret_cast<const uint4*>(op.input)[word];
        });
    if (threadIdx.x == 0) layer.hit_count = layer.miss_count = layer.fetchable_count = 0;
    __syncthreads();  // The counts are reset before other threads add to them.
    wait_for_inputs();

    // Route the rows, a warp for each.
    for (uint32_t row = threadIdx.x / WARP, rank = threadIdx.x % WARP; row < op.rows; row += WARPS) {
        const uint32_t expert = choose_expert<WARPS>(op.logits + size_t(row) * op.count, op.count, op.active);
        if (rank < op.active) atomicAdd(&layer.rows_of[expert], 1u), layer.choices[row * op.active + rank] = expert;
    }
    __syncthreads();  // `rows_of` is complete before it is read.

    // Serve the hits, and list the misses.
    Served* const journal = op.journal + totals.served;
    const auto slot_of = [&](uint32_t entry) { return op.slots + size_t(entry - CACHED) * SLOT_UNIT; };
    each(op.count, [&](uint32_t expert) {
        const uint32_t rows = layer.rows_of[expert], entry = layer.entries[expert];
        plan.blobs[expert] = rows && entry >= CACHED ? slot_of(entry) : nullptr;
        if (!rows) return;
        if (entry >= CACHED) {
            journal[atomicAdd(&layer.hit_count, 1u)] = {op.first + expert, uint16_t(rows), WAY_CACHED};
            return;
        }
        const bool is_fetchable = layer.sources[expert];
        layer.keys[atomicAdd(&layer.miss_count, 1u)] =
            Key(!is_fetchable) << 48 | Key(~(entry + rows * ONE_USE)) << 16 | expert;
        if (is_fetchable) atomicAdd(&layer.fetchable_count, 1u);
    });
    __syncthreads();  // All misses are listed before they are counted and sorted.

    // Share the misses between the GPU and the host, and find slots for the GPU's.
    const uint32_t misses = layer.miss_count;
    each(misses, [&](uint32_t index) {
        const Key own = layer.keys[index];
        uint32_t lower = 0;
        for (uint32_t other = 0; other < misses; ++other) lower += layer.keys[other] < own;
        layer.misses[lower] = uint16_t(own);
    });
    __syncthreads();  // The misses are in order before they are shared.
    if (threadIdx.x < WARP) take_vacancies(op, layer, offered, gpu_share(times, layer));
    __syncthreads();  // The share and its vacancies are written before they are read.

    // A miss of the GPU's that has no slot is read over PCIe in place.
    const uint32_t fetched = layer.fetched_count, kept = layer.taken_count;
    each(misses, [&](uint32_t index) {
        const uint32_t expert = layer.misses[index];
        const uint16_t way = index < kept ? queue.next + layer.taken[index] : index < fetched ? WAY_IN_PLACE : WAY_HOST;
        journal[layer.hit_count + index] = {op.first + expert, uint16_t(layer.rows_of[expert]), way};
        layer.on_host[expert] = way == WAY_HOST;
        if (way == WAY_IN_PLACE) plan.blobs[expert] = layer.sources[expert];
        if (index >= kept) return;
        const Vacancy vacancy = layer.vacancies[layer.taken[index]];
        if (vacancy.owner != NO_OWNER) op.entries[vacancy.owner] = 0;
        op.entries[op.first + expert] = vacancy.entry;
        plan.fetches[index] = {layer.sources[expert], slot_of(vacancy.entry)};
        plan.blobs[expert] = slot_of(vacancy.entry);
    });
    if (threadIdx.x == THREADS - 1) {
        if (kept) op.queue->next = queue.next + layer.taken[kept - 1] + 1;
        totals.served += layer.hit_count + misses;
        *op.totals = *op.host_totals = totals;
        plan.fetch_count = kept, plan.blob_bytes = op.blob_bytes, plan.warps_arrived = 0;
        plan.fetch_start = nanoseconds();
        plan.is_waiting = fetched < misses;
    }
    if (fetched == misses) return;
    __syncthreads();  // `on_host` is complete before `ask_host` reads it.
    ask_host(op, layer, request);
}

/// Enough warps to saturate PCIe, on few enough blocks to leave room for the launches that follow.
constexpr uint32_t FETCH_BLOCKS = 32, FETCH_WARPS = 8;

__global__ __launch_bounds__(FETCH_WARPS* WARP) void fetch_experts(TierPlan* plan) {
    wait_for_inputs();
    fetch_all(*plan, 0, blockIdx.x * FETCH_WARPS + warp_index(), FETCH_BLOCKS * FETCH_WARPS);
}

}  // namespace

void strata_place(const Place* op, Launch* launch) {
    start(*launch, place_experts, {1, THREADS}, *op);
    if (!op->tiers.defers_fetches) start(*launch, fetch_experts, {FETCH_BLOCKS, FETCH_WARPS * WARP}, op->tiers.plan);
}
