#include "launch.cuh"

void strata_experts(const Experts*, Launch* launch) { launch->error = cudaErrorNotSupported; }
