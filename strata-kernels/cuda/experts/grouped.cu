// `Experts` for prompts and wide windows: routes the rows, sorts them by expert on the device so that each expert is
// read once, and combines what the experts give.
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
/// moves bytes. `counts` are zero at the start. `other_input` is a second form of the input, if it has tiles.
__global__ void __launch_bounds__(THREADS)
    route_rows(Experts op, ExpertBatches work, PreparedRows other_input, Choices choices, uint32_t* counts) {
    const uint32_t row = blockIdx.x / 2 * WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    // A prompt's shared expert comes between the router and this launch, which can run beside its last product.
    // One more block than the rows need then keeps the launches in order.
    if (op.kind == ROW_KIND_GENERATED || blockIdx.x + 1 == gridDim.x) wait_for_inputs();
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
        if (other_input.tiles == 0) continue;
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; ++i) other_input.put(row, first + i * SWEEP + 8 * lane, slices[i], true);
    }
}

/// The sum of `value` over the block's earlier threads.
DEVICE uint64_t sum_before(uint64_t value, uint64_t& total) {
    __shared__ uint64_t warp_totals[MAX_EXPERTS / WARP];
    const uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    uint64_t sum = running_sum(value);
    if (lane == WARP - 1) warp_totals[warp] = sum;
    __syncthreads();  // Every warp's total is written.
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

DEVICE float4 load_quad(const Activation* from) { return load_activations(from); }

DEVICE float4 load_quad(const float* from) { return *reinterpret_cast<const float4*>(from); }

/// A row's routed experts, by rank, and then its shared one.
template <typename Shared>
struct Combination {
    Experts op;
    Choices choices;
    const Activation* outputs;
    const Shared* shared_output;

    /// The choice whose rank is the lane's.
    struct Prepared {
        float weight;
        const Activation* output;
    };

    DEVICE Prepared prepare(size_t row) const {
        const uint32_t rank = min(threadIdx.x % WARP, op.active - 1);
        const Assignment own = choices.assignments[row * op.active + rank];
        const Activation* output = outputs + size_t(choices.first[own.choice.expert] + own.place) * op.width;
        const Activation* from_host = host_output(op, row, rank, own.choice.expert);
        return {own.choice.weight, from_host ? from_host : output};
    }

    /// `IN_FLIGHT` outputs are loaded at a time.
    template <uint32_t IN_FLIGHT, uint32_t QUADS>
    DEVICE void add_up(size_t row, const Prepared& own, const uint32_t (&columns)[QUADS], float4 (&y)[QUADS]) const {
        const auto add = [&](float weight, const auto* output) {
#pragma unroll
            for (uint32_t quad = 0; quad < QUADS; ++quad)
                y[quad] = add_scaled(y[quad], weight, load_quad(output + columns[quad]));
        };
#pragma unroll
        for (float4& sum : y) sum = {};
#pragma unroll IN_FLIGHT
        for (uint32_t rank = 0; rank < op.active; ++rank)
            add(__shfl_sync(~0u, own.weight, rank),
                reinterpret_cast<const Activation*>(__shfl_sync(~0u, reinterpret_cast<uint64_t>(own.output), rank)));
        add(sigmoid(op.shared_logit[row]), shared_output + row * op.width);
    }

    DEVICE void operator()(size_t row, const uint32_t (&columns)[ROW_QUADS], float4 (&y)[ROW_QUADS]) const {
        add_up<5>(row, prepare(row), columns, y);
    }
};

/// Generated rows need no norm of their whole width, so a thread takes four values and each row has several blocks.
__global__ void __launch_bounds__(THREADS) combine_generated(const __grid_constant__ Combination<float> combination) {
    const Experts& op = combination.op;
    const Residual& residual = op.residual;
    const uint32_t row = blockIdx.y, own = 4 * (blockIdx.x * THREADS + threadIdx.x),
                   columns[] = {min(own, op.width - 4)};
    // The next launch may start at once: the previous one writes only scratch, which it will not read before its wait.
    release_next_launch();
    // All but the experts' outputs was final before the previous launch began.
    const auto prepared = combination.prepare(row);
    const auto place = [&](uint32_t c) {
        return reinterpret_cast<float4*>(residual.streams + (size_t(row) * residual.stream_count + c) * op.width +
                                         columns[0]);
    };
    float4 streams[STREAMS], y[1];
    float gates[STREAMS];
#pragma unroll
    for (uint32_t c = 0; c < STREAMS; ++c)
        if (c < residual.stream_count)
            streams[c] = *place(c), gates[c] = residual.gates ? residual.gates[row * residual.stream_count + c] : 1.f;
    wait_for_inputs();
    combination.add_up<10>(row, prepared, columns, y);
#pragma unroll
    for (uint32_t c = 0; c < STREAMS; ++c)
        if (c < residual.stream_count && own < op.width) *place(c) = add_scaled(streams[c], gates[c], y[0]);
}

/// The shared expert's output for a prompt.
const Activation* run_shared_expert(const Experts& op, Launch& launch) {
    const size_t hidden_values = size_t(op.rows) * op.shared_down.inputs;
    Activation *gate = take_scratch<Activation>(launch, hidden_values),
               *up = take_scratch<Activation>(launch, hidden_values);
    const Swiglu swiglu{gate, up, take_scratch<Activation>(launch, hidden_values), hidden_values};
    Activation* output = take_scratch<Activation>(launch, size_t(op.rows) * op.width);
    project_parts({.kind = op.kind,
                   .rows = op.rows,
                   .input = op.input,
                   .parts = {{op.shared_gate, SINK_ACTIVATIONS, gate}, {op.shared_up, SINK_ACTIVATIONS, up}},
                   .part_count = 2},
                  true, launch);
    strata_swiglu(&swiglu, &launch);
    project_prompt({.kind = op.kind,
                    .rows = op.rows,
                    .input = swiglu.output,
                    .parts = {{op.shared_down, SINK_ACTIVATIONS, output}},
                    .part_count = 1},
                   launch);
    return output;
}

/// Sorts the rows' choices into batches of `batch_rows`, and prepares their input.
struct Grouping {
    ExpertBatches work;
    Choices choices;

    Grouping(const Experts& op, Launch& launch, uint32_t batch_rows, const PreparedRows& other_input = {},
             bool input_for_wgmma = false, bool hidden_for_wgmma = false) {
        const size_t rows = op.rows, choice_count = rows * op.active;
        const uint32_t batch_limit = uint32_t(min(choice_count, size_t(op.count)) + choice_count / batch_rows);
        const uint32_t planners = divide_up(op.count, WARP) * WARP;
        work = {.input = PreparedRows(launch, rows, op.width, op.gate.format, input_for_wgmma),
                .hidden = PreparedRows(launch, choice_count, op.hidden, op.down.format, hidden_for_wgmma),
                .outputs = take_scratch<Activation>(launch, choice_count * op.width),
                .members = take_scratch<uint32_t>(launch, rows * op.count),
                .batches = take_scratch<Batch>(launch, batch_limit),
                .batch_rows = batch_rows,
                .batch_limit = batch_limit};
        choices = {take_scratch<Assignment>(launch, choice_count), take_scratch<uint32_t>(launch, planners)};
        start(launch, route_rows, {2 * divide_up(op.rows, WARPS) + 1, THREADS}, op, work, other_input, choices,
              launch.counters);
        start(launch, plan_batches, {1, planners}, op, work, choices, launch.counters);
    }

    void combine_prompt(const Experts& op, const Activation* shared_output, Launch& launch) const {
        start_residual_pass(op.residual, op.rows, op.width,
                            Combination<Activation>{op, choices, work.outputs, shared_output}, launch);
    }
};

/// Whether the short batches' kernel can take an expert. Float weights would add in another order than in the others.
template <typename Weights>
bool suits_short(const Weights& gate, const Weights& up, const Weights& down) {
    return !is_float(gate.format) && !is_float(down.format) && input_form(gate.format) == input_form(up.format);
}

}  // namespace

void experts_prompt(const Experts& op, Launch& launch) {
    if (op.rows == 0) return;
    if (input_form(op.gate.format) != input_form(op.up.format)) {
        // These would need the input in two forms.
        experts_narrow(op, launch);
        return normalise_streams(op.residual, op.rows, op.width, launch);
    }
    const Activation* shared_output = run_shared_expert(op, launch);
    // While most experts have few rows, reading the weights is what takes the time.
    if (const uint32_t batch_rows = short_batch_rows(op, launch);
        op.rows * op.active <= batch_rows * op.count && suits_short(op.gate, op.up, op.down)) {
        const Grouping grouping(op, launch, batch_rows);
        multiply_short_batches(op, grouping.work, {}, launch);
        return grouping.combine_prompt(op, shared_output, launch);
    }
    // Q2_0 has kernels of its own, for taller batches.
    const bool on_hopper = launch.architecture == 90;
    const auto suits = [&](const ExpertMatrix& matrix, uint32_t inputs, uint32_t outputs) {
        return on_hopper ? suits_hopper(matrix, inputs, outputs, launch) : suits_paired(matrix, outputs);
    };
    const bool own_hidden = suits(op.gate, op.width, op.hidden) && suits(op.up, op.width, op.hidden);
    const bool own_outputs = suits(op.down, op.hidden, op.width);
    const Grouping grouping(op, launch, own_hidden && own_outputs ? Q2_0_BATCH_ROWS : BATCH_ROWS, {},
                            on_hopper && own_hidden, on_hopper && own_outputs);
    (!own_hidden ? make_batch_hidden
     : on_hopper ? make_batch_hidden_on_hopper
                 : make_batch_hidden_paired)(op, grouping.work, launch);
    (!own_outputs ? make_batch_outputs
     : on_hopper  ? make_batch_outputs_on_hopper
                  : make_batch_outputs_paired)(op, grouping.work, launch);
    grouping.combine_prompt(op, shared_output, launch);
}

bool can_widen(const Experts& op, const Launch& launch) {
    return suits_short(op.gate, op.up, op.down) && suits_short(op.shared_gate, op.shared_up, op.shared_down) &&
           !op.tiers.defers_fetches && short_batch_rows(op, launch) != 0;
}

void experts_wide(const Experts& op, Launch& launch) {
    const uint32_t batch_rows = short_batch_rows(op, launch);
    const Format shared_format = op.shared_gate.format;
    const bool shares_input = input_form(shared_format) == input_form(op.gate.format);
    const PreparedRows other_input =
        shares_input ? PreparedRows() : PreparedRows(launch, op.rows, op.width, shared_format);
    const Grouping grouping(op, launch, batch_rows, other_input);
    const SharedExpert shared{divide_up(op.rows, batch_rows), shares_input ? grouping.work.input : other_input,
                              PreparedRows(launch, op.rows, op.shared_down.inputs, op.shared_down.format),
                              take_scratch<float>(launch, size_t(op.rows) * op.width)};
    multiply_short_batches(op, grouping.work, shared, launch);
    start(launch, combine_generated, {{divide_up(op.width, 4 * THREADS), op.rows}, THREADS},
          Combination<float>{op, grouping.choices, grouping.work.outputs, shared.outputs});
}
