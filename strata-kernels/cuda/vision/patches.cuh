// The order of a picture's patches.
#pragma once

#include "common/launch.cuh"

/// A patch's column and row.
DEVICE uint2 patch_place(PatchGrid grid, uint32_t patch) {
    const uint32_t group = patch / 4, across = grid.columns / 2;
    return {group % across * 2 + patch % 2, group / across * 2 + patch / 2 % 2};
}
