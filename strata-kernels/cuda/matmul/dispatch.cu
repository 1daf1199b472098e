// Chooses the kernels for a window's kind of row.
#include "matmul/dispatch.cuh"

void strata_project(const Project* op, Launch* launch) {
    (op->kind == ROW_KIND_PROMPT ? project_prompt : project_generated)(*op, *launch);
}

void strata_mix(const Mix* op, Launch* launch) {
    (op->kind == ROW_KIND_PROMPT ? mix_prompt : mix_generated)(*op, *launch);
}

void strata_experts(const Experts* op, Launch* launch) {
    (op->kind == ROW_KIND_PROMPT ? experts_prompt : experts_generated)(*op, *launch);
}
