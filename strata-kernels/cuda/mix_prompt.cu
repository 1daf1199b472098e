#include "products.cuh"

void mix_prompt(const Mix& op, Launch& launch) { mix_generated(op, launch); }
