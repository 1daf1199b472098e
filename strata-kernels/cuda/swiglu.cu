#include "launch.cuh"

void strata_swiglu(const Swiglu*, Launch* launch) { launch->error = cudaErrorNotSupported; }
