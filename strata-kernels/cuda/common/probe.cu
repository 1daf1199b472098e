// Finds out which of the build's targets the current GPU runs.
#include "common/launch.cuh"

static __device__ uint32_t architecture = ARCHITECTURE;

void strata_probe(Launch* launch) {
    launch->error = cudaMemcpyFromSymbol(&launch->architecture, architecture, sizeof(uint32_t));
}
