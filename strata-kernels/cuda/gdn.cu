#include "launch.cuh"

void strata_gdn(const Gdn*, Launch* launch) { launch->error = cudaErrorNotSupported; }
