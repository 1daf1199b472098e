// What the narrow and the wide kernel of `Project` share: the order of a sum, and the division of strips among blocks.
#pragma once

#include <algorithm>

#include "matmul/strip.cuh"

/// The tiles in a segment. Each segment is summed from zero and segments add in order, so a row's sums never depend on
/// which warp took which.
constexpr uint32_t SEGMENT = 4;

inline FormatSet formats_of(const Project& op) {
    FormatSet formats = 0;
    for (uint32_t i = 0; i < op.part_count; ++i) formats |= set_of(op.parts[i].weights.format);
    return formats;
}

__host__ __device__ inline uint32_t strips_of(const Matrix& matrix) { return divide_up(matrix.outputs, STRIP_ROWS); }

/// A part's blocks, which follow those of the part before.
struct StripShare {
    uint32_t end_block;
    uint32_t strips_a_block;
};

/// Gives each part its blocks, so that the slowest ends as soon as `blocks` allow, and returns that block's time.
/// `time(part, strips)` estimates a block's.
template <typename Share, typename Time>
double share_out(Share (&shares)[MAX_PARTS], const Project& op, uint32_t blocks, Time time) {
    uint32_t counts[MAX_PARTS], used = op.part_count;
    double times[MAX_PARTS];
    const auto strips = [&](uint32_t part, uint32_t count) {
        return divide_up(strips_of(op.parts[part].weights), count);
    };
    for (uint32_t part = 0; part < op.part_count; ++part) counts[part] = 1, times[part] = time(part, strips(part, 1));
    uint32_t slowest;
    for (bool improved = true; improved;) {
        slowest = std::max_element(times, times + op.part_count) - times;
        improved = false;
        for (uint32_t count = counts[slowest] + 1; !improved && used + count - counts[slowest] <= blocks; ++count) {
            if (strips(slowest, count) == strips(slowest, count - 1)) continue;
            const double shorter = time(slowest, strips(slowest, count));
            if ((improved = shorter < times[slowest]))
                used += count - counts[slowest], counts[slowest] = count, times[slowest] = shorter;
        }
    }
    for (uint32_t part = 0, end = 0; part < op.part_count; ++part)
        shares[part].end_block = end += counts[part], shares[part].strips_a_block = strips(part, counts[part]);
    return times[slowest];
}

/// The part that this block works on, and its strips there.
struct OwnStrips {
    uint32_t part = 0, first, count;

    template <typename Share>
    DEVICE OwnStrips(const Project& op, const Share (&shares)[MAX_PARTS]) {
        uint32_t block = blockIdx.x;
        while (blockIdx.x >= shares[part].end_block) block = blockIdx.x - shares[part++].end_block;
        first = block * shares[part].strips_a_block;
        count = min(shares[part].strips_a_block, strips_of(op.parts[part].weights) - first);
    }
};
