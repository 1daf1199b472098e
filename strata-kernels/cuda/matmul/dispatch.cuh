// The operations that multiply by weights have one set of kernels for each kind of row.
#pragma once

#include "common/launch.cuh"

void project_generated(const Project& op, Launch& launch);
void project_prompt(const Project& op, Launch& launch);

void mix_generated(const Mix& op, Launch& launch);
void mix_prompt(const Mix& op, Launch& launch);

/// Takes any number of rows.
void experts_generated(const Experts& op, Launch& launch);
void experts_prompt(const Experts& op, Launch& launch);

__host__ __device__ constexpr bool is_float(Format format) {
    return format == FORMAT_F32 || format == FORMAT_F16 || format == FORMAT_BF16;
}
