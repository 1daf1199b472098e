// A picture's patches and the embeddings of their positions, one block a patch.
#include "vision/patches.cuh"

namespace {

constexpr int THREADS = 256;

/// The two embeddings on either side of a patch along one axis.
struct Neighbours {
    uint32_t low, high;
    /// How far the patch lies from `low` towards `high`, from 0 to 1.
    float past;

    DEVICE Neighbours(uint32_t at, uint32_t count, uint32_t side) {
        const uint32_t scaled = at * (side - 1), steps = count - 1;
        low = scaled / steps, high = divide_up(scaled, steps), past = float(scaled % steps) / float(steps);
    }

    DEVICE float blend(float at_low, float at_high) const { return fmaf(past, at_high - at_low, at_low); }
};

__global__ __launch_bounds__(THREADS) void cut_patches(const __grid_constant__ Patches op) {
    const uint2 place = patch_place(op.grid, blockIdx.x);
    const uint32_t area = op.side * op.side;
    wait_for_inputs();
    for (uint32_t at = threadIdx.x; at < 3 * area; at += THREADS) {
        const uint32_t colour = at / area;
        const size_t y = place.y * op.side + at % area / op.side, x = place.x * op.side + at % op.side;
        const float byte = op.pixels[3 * (y * op.grid.columns * op.side + x) + colour];
        op.output[size_t(blockIdx.x) * 3 * area + at] = to_activation(fmaf(op.scale[colour], byte, op.offset[colour]));
    }
    const Neighbours down(place.y, op.grid.rows, op.position_side), across(place.x, op.grid.columns, op.position_side);
    for (uint32_t at = threadIdx.x; at < op.width; at += THREADS) {
        const auto along = [&](size_t y) {
            const float* row = op.positions + y * op.position_side * op.width + at;
            return across.blend(row[across.low * op.width], row[across.high * op.width]);
        };
        op.stream[size_t(blockIdx.x) * op.width + at] = down.blend(along(down.low), along(down.high));
    }
}

}  // namespace

void strata_patches(const Patches* op, Launch* launch) {
    start(*launch, cut_patches, {op->grid.rows * op->grid.columns, THREADS}, *op);
}
