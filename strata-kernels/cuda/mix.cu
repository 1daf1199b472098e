#include "launch.cuh"

void strata_mix(const Mix*, Launch* launch) { launch->error = cudaErrorNotSupported; }
