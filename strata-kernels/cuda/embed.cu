#include "launch.cuh"

void strata_embed(const Embed*, Launch* launch) { launch->error = cudaErrorNotSupported; }
