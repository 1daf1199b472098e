#include "launch.cuh"

void strata_project(const Project*, Launch* launch) { launch->error = cudaErrorNotSupported; }
