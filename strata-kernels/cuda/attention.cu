#include "launch.cuh"

void strata_attention(const Attention*, Launch* launch) { launch->error = cudaErrorNotSupported; }
