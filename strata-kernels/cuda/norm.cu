#include "launch.cuh"

void strata_norm(const Norm*, Launch* launch) { launch->error = cudaErrorNotSupported; }
