// Chooses the kernels for a window's kind of row, and among those of equal bits, for its row count.
#include "formats/sets.cuh"
#include "matmul/dispatch.cuh"

namespace {

template <typename Op>
using Launcher = void(const Op&, Launch&);

/// From two tiles of rows on, the wide kernels repay their further launches.
template <typename Op>
void dispatch(const Op& op, Launch& launch, Launcher<Op> prompt, Launcher<Op> narrow, Launcher<Op> wide) {
    if (op.kind == ROW_KIND_PROMPT) return prompt(op, launch);
    (op.rows > ROW_TILE && can_widen(op, launch) ? wide : narrow)(op, launch);
}

}  // namespace

void strata_project(const Project* op, Launch* launch) {
    dispatch(*op, *launch, project_prompt, project_narrow, project_wide);
}

void strata_mix(const Mix* op, Launch* launch) {
    const bool is_taken = !(set_of(op->down.format, op->up.format) & ~MIX_FORMATS) &&
                          (op->inject.format == FORMAT_F16 || op->inject.outputs == 0);
    if (!launch->dry_run && !is_taken) launch->error = cudaErrorInvalidValue;
    dispatch(*op, *launch, mix_prompt, mix_narrow, mix_wide);
}

void strata_experts(const Experts* op, Launch* launch) {
    dispatch(*op, *launch, experts_prompt, experts_narrow, experts_wide);
}
