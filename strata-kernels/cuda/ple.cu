#include "launch.cuh"

void strata_ple(const Ple*, Launch* launch) { launch->error = cudaErrorNotSupported; }
