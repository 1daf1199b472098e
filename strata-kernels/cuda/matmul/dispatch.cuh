// The operations that multiply by weights have three sets of kernels: for prompts, for narrow windows of generated
// rows and for wide ones.
//
// The narrow kernels are built for latency, and take any number of rows as a stack of tiles. The wide ones take more
// launches, and read and decode each weight once for many rows. Both give a row the same bits.
#pragma once

#include "common/launch.cuh"

void project_narrow(const Project& op, Launch& launch);
void project_wide(const Project& op, Launch& launch);
void project_prompt(const Project& op, Launch& launch);

/// A prompt's `Project` without residual sinks, whose inputs are cut into `splits` separate sums. Each part's output
/// holds one after another. If it `starts_early`, the previous launch must not write its input.
void project_split(const Project& op, uint32_t splits, bool starts_early, Launch& launch);

/// The same in one sum, with each part in the arithmetic that suits it.
void project_parts(const Project& op, bool starts_early, Launch& launch);

/// The blocks of 8-bit activations that a tile of a prompt's part meets. Zero if it meets f16.
uint32_t integer_blocks(const Part& part, const Launch& launch);

/// Takes parts that all meet the same number of those blocks.
void project_integer(const Project& op, Launch& launch);

void mix_narrow(const Mix& op, Launch& launch);
void mix_wide(const Mix& op, Launch& launch);
void mix_prompt(const Mix& op, Launch& launch);

/// Its two products on other GPUs than Hopper. The first is as `project_split`, and the second gates and averages.
void mix_down_portable(const Project& op, uint32_t splits, Launch& launch);
void mix_up_portable(const Mix& op, const Activation* bottleneck, const Activation* normalised, Launch& launch);

void experts_narrow(const Experts& op, Launch& launch);
void experts_wide(const Experts& op, Launch& launch);
void experts_prompt(const Experts& op, Launch& launch);

/// Whether the wide kernels can take an operation's shapes and formats.
bool can_widen(const Project& op, const Launch& launch);
bool can_widen(const Mix& op, const Launch& launch);
bool can_widen(const Experts& op, const Launch& launch);
