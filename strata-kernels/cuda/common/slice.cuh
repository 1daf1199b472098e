// Eight consecutive values: the activations that a lane moves at once.
#pragma once

#include "common/math.cuh"

constexpr uint32_t SLICE_VALUES = 8;

struct Slice {
    float values[SLICE_VALUES];
};

DEVICE Slice unpack_slice(uint4 halves) {
    const float2 a = unpack_halves(halves.x), b = unpack_halves(halves.y);
    const float2 c = unpack_halves(halves.z), d = unpack_halves(halves.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

DEVICE uint4 pack_slice(const Slice& slice) {
    const float* v = slice.values;
    return {pack_halves(v[0], v[1]), pack_halves(v[2], v[3]), pack_halves(v[4], v[5]), pack_halves(v[6], v[7])};
}

DEVICE Slice load_slice(const __half* from) { return unpack_slice(*reinterpret_cast<const uint4*>(from)); }

DEVICE Slice load_slice(const float* from) {
    const float4 a = reinterpret_cast<const float4*>(from)[0], b = reinterpret_cast<const float4*>(from)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE void store_slice(__half* to, const Slice& slice) { *reinterpret_cast<uint4*>(to) = pack_slice(slice); }
