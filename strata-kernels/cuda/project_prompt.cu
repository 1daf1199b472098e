#include "products.cuh"

void project_prompt(const Project& op, Launch& launch) { project_generated(op, launch); }
