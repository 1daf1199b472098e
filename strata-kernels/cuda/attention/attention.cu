// The steps of attention for each kind of row: append to the KV cache, score its blocks, select the best, and attend.
#include <algorithm>

#include "attention/attention.cuh"

namespace {

/// A prompt is scored in batches of rows, so that its scratch memory does not grow with the context squared.
constexpr size_t BATCH_SCORES = 16 << 20;
/// Fewer rows than this would not repay reading the keys.
constexpr uint32_t BATCH_UNIT = 128;

uint32_t score_stride(const Attention& op) { return divide_up(op.window.depth, PAGE_TOKENS) * PAGE_BLOCKS; }

Scores take_scores(const Attention& op, Launch& launch, size_t count) {
    return {take_scratch<float>(launch, count), take_scratch<float>(launch, count / GROUP_BLOCKS), score_stride(op)};
}

size_t list_offset(const Attention& op, uint32_t rows) { return size_t(rows) * (op.indexer.budget_blocks + 1); }

void attend_generated(const Attention& op, Launch& launch) {
    const Span rows{0, op.window.count};
    Lists lists = nullptr;
    if (op.window.depth > first_sparse_index(op)) {
        const Scores scores = take_scores(op, launch, size_t(rows.count) * score_stride(op));
        lists = take_scratch<const uint4*>(launch, list_offset(op, rows.count));
        start_append_and_scoring(op, launch, scores);
        start_selection(op, launch, rows, scores, lists);
    } else {
        start_append(op, launch, {}, nullptr);
    }
    start_listed(op, launch, rows, lists);
}

/// Dense and sparse rows take kernels that round differently. A row's index alone decides which it is, so its bits do
/// not depend on how the prompt is cut.
void attend_prompt(const Attention& op, Launch& launch) {
    const uint32_t count = op.window.count, depth = op.window.depth;
    const uint32_t sparse_rows = std::min(count, depth - std::min(depth, first_sparse_index(op)));
    const Span sparse{count - sparse_rows, sparse_rows};
    const size_t row_slices = op.indexer.heads * INDEXER_WIDTH / SLICE_VALUES;
    uint4* queries = take_scratch<uint4>(launch, divide_up(sparse.count, ROW_TILE) * ROW_TILE * row_slices);
    start_append(op, launch, sparse, queries);
    start_dense_prompt(op, launch, sparse.first);
    if (sparse.count == 0) return;

    const size_t stride = score_stride(op), room = std::max(BATCH_SCORES, BATCH_UNIT * stride);
    const Scores scores = take_scores(op, launch, std::min(room, sparse.count * stride));
    const Lists lists = take_scratch<const uint4*>(launch, list_offset(op, sparse.count));
    const uint32_t batch = uint32_t(room / stride) / BATCH_UNIT * BATCH_UNIT;
    for (uint32_t done = 0; done < sparse.count; done += batch) {
        const Span rows{sparse.first + done, std::min(batch, sparse.count - done)};
        start_scoring(op, launch, rows, queries + done * row_slices, scores);
        start_selection(op, launch, rows, scores, lists + list_offset(op, done));
    }
    start_listed(op, launch, sparse, lists);
}

}  // namespace

void strata_attention(const Attention* op, Launch* launch) {
    if (!op->output)
        start_append(*op, *launch, {}, nullptr);
    else if (op->window.kind == ROW_KIND_GENERATED)
        attend_generated(*op, *launch);
    else
        attend_prompt(*op, *launch);
}
