// Brings a block's weights into shared memory while earlier launches run: a step of a window is too short to wait for
// its own. Only Hopper has the room, and the copy engine that does this in one instruction. Prefetching into L2 is no
// substitute, since about half of a burst of prefetches is dropped.
#pragma once

#include "common/launch.cuh"
#include "common/wgmma.cuh"

/// Equal pieces of weights, of which the first `count` have a place in shared memory and the rest are read where they
/// are.
struct Preloaded {
    static constexpr uint32_t MOST = WARP;

    /// From the start of the dynamic shared memory.
    uint32_t offset;
    uint32_t piece_bytes;
    uint32_t count;

    /// Holds what fits of `pieces` between `offset` and `limit`.
    static Preloaded within(const Launch& launch, uint32_t offset, uint32_t limit, uint32_t piece_bytes,
                            uint32_t pieces) {
        const uint32_t fitting = launch.architecture == 90 && limit > offset ? (limit - offset) / piece_bytes : 0;
        return {offset, piece_bytes, min(min(fitting, pieces), MOST)};
    }

    uint32_t end() const { return offset + count * piece_bytes; }

    /// One thread calls it for each piece, and a barrier follows before any `get`. A piece that is held must be got.
    DEVICE void start_copy(uint32_t piece, const uint8_t* from) const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
        if (piece >= count) return;
        arrival(piece).initialise(1);
        copy_bytes(place(piece), from, piece_bytes, arrival(piece));
#endif
    }

    DEVICE const uint8_t* get(uint32_t piece, const uint8_t* from) const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
        if (piece < count) {
            arrival(piece).wait(0);
            return place(piece);
        }
#endif
        return from;
    }

  private:
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    DEVICE uint8_t* place(uint32_t piece) const { return dynamic_shared() + offset + piece * piece_bytes; }

    static DEVICE PhaseBarrier& arrival(uint32_t piece) {
        __shared__ PhaseBarrier arrivals[MOST];
        return arrivals[piece];
    }
#endif
};

/// A launch that starts early may be given two blocks on one multiprocessor and none on another, and then takes twice
/// as long. Asking for over half of Hopper's shared memory prevents that.
inline uint32_t one_block_each(const Launch& launch, uint32_t shared_bytes, uint32_t static_bytes = 0) {
    constexpr uint32_t OVER_HALF = 114 * 1024;
    return launch.architecture == 90 ? max(shared_bytes, OVER_HALF - static_bytes) : shared_bytes;
}
