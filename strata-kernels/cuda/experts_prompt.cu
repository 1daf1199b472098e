#include "products.cuh"

void experts_prompt(const Experts& op, Launch& launch) { experts_generated(op, launch); }
