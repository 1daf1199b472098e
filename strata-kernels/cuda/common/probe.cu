// Finds out which of the build's targets the current GPU runs.
#include "common/launch.cuh"

static __global__ void probe() {}

void strata_probe(Launch* launch) {
    cudaFuncAttributes attributes{};
    launch->error = cudaFuncGetAttributes(&attributes, probe);
    launch->architecture = attributes.ptxVersion;
}
