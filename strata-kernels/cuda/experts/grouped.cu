// `Experts` for prompt rows: routes them, sorts them by expert on the device, and combines what the experts give.
#include "experts/batch.cuh"
#include "experts/from_host.cuh"
#include "experts/routing.cuh"
#include "matmul/dispatch.cuh"
#include "residual/pass.cuh"

namespace {

constexpr int WARPS = 4, THREADS = WARPS * WARP;

/// One of a row's experts, and the row's place among that expert's members.
struct Assignment {
    Choice choice;
    uint32_t place;
};

/// The way from a row to its choices.
struct Choices {
    Assignment* assignments;
    /// Each expert's first.
    uint32_t* first;
};

/// One warp routes a row and another quantises it. Their blocks alternate, as the first mostly waits and the second
/// moves bytes. `counts` are zero at the start.
__global__ void __launch_bounds__(THREADS)
    route_rows(Experts op, ExpertBatches work, Choices choices, uint32_t* counts) {
    const uint32_t row = blockIdx.x / 2 * WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    wait_for_inputs();
    if (row >= op.rows) return;
    if (blockIdx.x % 2 == 0) {
        const Choice choice = route<WARPS>(op.logits + size_t(row) * op.count, op.count, op.active);
        if (lane >= op.active) return;
        const uint32_t place = atomicAdd(counts + choice.expert, 1u);
        work.members[size_t(choice.expert) * op.rows + place] = row;
        choices.assignments[size_t(row) * op.active + lane] = {choice, place};
        return;
    }
    constexpr uint32_t AT_ONCE = 5, SWEEP = 8 * WARP;
    for (uint32_t first = 0; first < op.width; first += AT_ONCE * SWEEP) {
        Slice slices[AT_ONCE];
#pragma unroll
        for (uint32_t i = 0, column = first + 8 * lane; i < AT_ONCE; ++i, column += SWEEP)
            slices[i] = column < op.width ? load_slice(op.input + size_t(row) * op.width + column) : Slice{};
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; ++i) work.input.put(row, first + i * SWEEP + 8 * lane, slices[i], true);
    }
}

/// The sum of `value` over the block's earlier threads.
DEVICE uint64_t sum_before(uint64_t value, uint64_t& total) {
    __shared__ uint64_t warp_totals[MAX_EXPERTS / WARP];
    const uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    uint64_t sum = running_sum(value);
    if (lane == WARP - 1) warp_totals[warp] = sum;
    __syncthreads();
    total = 0;
    for (uint32_t other = 0; other < blockDim.x / WARP; ++other) {
        if (other == warp) sum += total;
        total += warp_totals[other];
    }
    return sum - value;
}

/// One block, a thread an expert. Leaves `counts` zero again.
__global__ void __launch_bounds__(MAX_EXPERTS)
    plan_batches(Experts op, ExpertBatches work, Choices choices, uint32_t* counts) {
    const uint32_t expert = threadIdx.x;
    wait_for_inputs();
    const uint8_t* blob = expert < op.count ? op.blobs[expert] : nullptr;
    // An expert without a blob is the host's.
    const uint32_t count = blob ? counts[expert] : 0;
    counts[expert] = 0;
    // Choices are counted in the low half and batches in the high one.
    uint64_t total;
    const uint64_t before = sum_before(uint64_t(divide_up(count, work.batch_rows)) << 32 | count, total);
    choices.first[expert] = uint32_t(before);
    Batch* batch = work.batches + (before >> 32);
    for (uint32_t done = 0; done < count; done += work.batch_rows)
        *batch++ = {blob, expert * op.rows + done, uint32_t(before) + done, min(count - done, work.batch_rows)};
    for (uint32_t index = uint32_t(total >> 32) + threadIdx.x; index < work.batch_limit; index += blockDim.x)
        work.batches[index].rows = 0;
}

/// A row's routed experts, by rank, and then its shared one.
struct Combination {
    Experts op;
    Choices choices;
    const Activation* outputs;
    const Activation* shared_output;

    DEVICE void operator()(size_t row, const uint32_t (&columns)[ROW_QUADS], float4 (&y)[ROW_QUADS]) const {
        const uint32_t my_rank = min(threadIdx.x % WARP, op.active - 1);
        const Assignment mine = choices.assignments[row * op.active + my_rank];
        const Activation* my_output = outputs + size_t(choices.first[mine.choice.expert] + mine.place) * op.width;
        if (host_ranks(op, row) >> my_rank & 1) my_output = collected(op, row, my_rank);
        const auto add = [&](float weight, const Activation* output) {
#pragma unroll
            for (uint32_t quad = 0; quad < ROW_QUADS; ++quad)
                y[quad] = add_scaled(y[quad], weight, load_activations(output + columns[quad]));
        };
#pragma unroll
        for (float4& sum : y) sum = {};
#pragma unroll 5
        for (uint32_t rank = 0; rank < op.active; ++rank)
            add(__shfl_sync(~0u, mine.choice.weight, rank),
                reinterpret_cast<const Activation*>(__shfl_sync(~0u, reinterpret_cast<uint64_t>(my_output), rank)));
        add(sigmoid(op.shared_logit[row]), shared_output + row * op.width);
    }
};

/// The shared expert's output.
const Activation* run_shared_expert(const Experts& op, Launch& launch) {
    const size_t hidden_values = size_t(op.rows) * op.shared_down.inputs;
    Activation *gate = take_scratch<Activation>(launch, hidden_values),
               *up = take_scratch<Activation>(launch, hidden_values);
    const Swiglu swiglu{gate, up, take_scratch<Activation>(launch, hidden_values), hidden_values};
    Activation* output = take_scratch<Activation>(launch, size_t(op.rows) * op.width);
    project_prompt({.kind = op.kind,
                    .rows = op.rows,
                    .input = op.input,
                    .parts = {{op.shared_gate, SINK_ACTIVATIONS, gate}, {op.shared_up, SINK_ACTIVATIONS, up}},
                    .part_count = 2},
                   launch);
    strata_swiglu(&swiglu, &launch);
    project_prompt({.kind = op.kind,
                    .rows = op.rows,
                    .input = swiglu.output,
                    .parts = {{op.shared_down, SINK_ACTIVATIONS, output}},
                    .part_count = 1},
                   launch);
    return output;
}

}  // namespace

void experts_prompt(const Experts& op, Launch& launch) {
    if (op.rows == 0) return;
    if (is_float(op.gate.format) != is_float(op.up.format)) {
        // These would need the input in two forms.
        experts_generated(op, launch);
        return normalise_streams(op.residual, op.rows, op.width, launch);
    }
    const size_t rows = op.rows, choice_count = rows * op.active;
    const bool hopper_hidden =
        suits_hopper(op.gate, op.width, op.hidden, launch) && suits_hopper(op.up, op.width, op.hidden, launch);
    const bool hopper_outputs = suits_hopper(op.down, op.hidden, op.width, launch);
    const auto layout = [](const ExpertMatrix& matrix, bool on_hopper) {
        return is_float(matrix.format) ? Layout::HALVES : on_hopper ? Layout::WGMMA : Layout::MMA;
    };
    const uint32_t batch_rows = hopper_hidden && hopper_outputs ? HOPPER_BATCH_ROWS : BATCH_ROWS;
    const uint32_t batch_limit = uint32_t(min(choice_count, size_t(op.count)) + choice_count / batch_rows);
    const uint32_t planners = divide_up(op.count, WARP) * WARP;
    const ExpertBatches work{.input = Blocks(launch, rows, op.width, layout(op.gate, hopper_hidden)),
                             .hidden = Blocks(launch, choice_count, op.hidden, layout(op.down, hopper_outputs)),
                             .outputs = take_scratch<Activation>(launch, choice_count * op.width),
                             .members = take_scratch<uint32_t>(launch, rows * op.count),
                             .batches = take_scratch<Batch>(launch, batch_limit),
                             .batch_rows = batch_rows,
                             .batch_limit = batch_limit};
    const Choices choices{take_scratch<Assignment>(launch, choice_count), take_scratch<uint32_t>(launch, planners)};
    const Activation* shared_output = run_shared_expert(op, launch);
    start(launch, route_rows, {2 * divide_up(op.rows, WARPS), THREADS}, op, work, choices, launch.counters);
    start(launch, plan_batches, {1, planners}, op, work, choices, launch.counters);
    (hopper_hidden ? make_batch_hidden_on_hopper : make_batch_hidden)(op, work, launch);
    (hopper_outputs ? make_batch_outputs_on_hopper : make_batch_outputs)(op, work, launch);
    start_residual_pass(op.residual, op.rows, op.width, Combination{op, choices, work.outputs, shared_output}, launch);
}
