// The sets of formats that have kernels of their own, which are smaller and quicker than those for all formats.
#pragma once

#include "formats/tile_layout.cuh"

/// What the dense matrices of published files are mostly in, and what nearly all of them are in.
constexpr FormatSet COMMONEST = set_of(FORMAT_Q2_0, FORMAT_Q3_K, FORMAT_Q4_K, FORMAT_IQ4_XS);
constexpr FormatSet COMMON = COMMONEST | set_of(FORMAT_Q5_K, FORMAT_Q6_K);

/// What the last matrices of experts are mostly in, whose inputs blocks of 256 do not divide.
constexpr FormatSet COMMON_DOWN = set_of(FORMAT_Q2_0, FORMAT_Q4_0, FORMAT_Q5_0, FORMAT_Q8_0, FORMAT_IQ4_NL);

/// For projections, which also have the floats of routers and gates, in rising order of size.
constexpr FormatSet PLAIN = set_of(FORMAT_F16, FORMAT_Q8_0), SMALL = set_of(FORMAT_F16) | COMMONEST;
constexpr FormatSet MEDIUM = SMALL | COMMON, LARGE = MEDIUM | set_of(FORMAT_IQ3_S);

/// What the `down` and `up` of a mix may be. Its `inject` is F16.
constexpr FormatSet MIX_FORMATS = set_of(FORMAT_F16, FORMAT_Q8_0);

/// Gives `kernel_for.operator()<SET>()` for the first of `SETS` that has all of `formats`, or else for all formats.
/// Each step of a window starts with its code cold, and a kernel for all formats then takes up to 3 microseconds
/// longer than a small one, even to run the same instructions.
template <FormatSet... SETS, typename KernelFor>
auto smallest_kernel(FormatSet formats, KernelFor kernel_for) {
    auto kernel = kernel_for.template operator()<ALL_FORMATS>();
    (void)(... || (!(formats & ~SETS) && (kernel = kernel_for.template operator()<SETS>(), true)));
    return kernel;
}
