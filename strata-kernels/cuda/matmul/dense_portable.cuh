// The dense product's main loop for every GPU but Hopper: plain copies of the activations, weights loaded straight into
// registers, and mma. Two blocks share a multiprocessor, so one multiplies while the other decodes or waits.
#pragma once

#include <string.h>

#include "matmul/dense_task.cuh"

namespace portable {

constexpr int STAGES = 3, MOST_ROWS = 128;

constexpr size_t shared_bytes(int rows) { return STAGES * rows * STAGE_ROW_BYTES; }

/// A barrier among the warps that multiply, for epilogues. Here that is the whole block.
DEVICE void sync_multipliers() { __syncthreads(); }

/// Decodes a strip of any format, with the loads one tile ahead. Switching on the format for every tile costs a few
/// cycles, and spares a copy of the main loop for each format.
class WeightDecoder {
  public:
    DEVICE WeightDecoder(const Dense& dense, const Task& task, const Strip& strip)
        : strip(strip), tiles(dense.tiles()) {
        const uint32_t share = dense.parts[strip.part].strip_bytes / dense.splits / 16 * 16;
        prefetch(strip.bytes + task.split * share, share, threadIdx.x % WARP, WARP);
        dispatch_format(strip.format, [&]<Format F>() { load<F>(task.first_tile); });
    }

    DEVICE void decode(uint32_t tile, uint32_t (&weights)[4][4]) {
        dispatch_format(strip.format, [&]<Format F>() {
            typename Tile<F>::Raw raw;
            if constexpr (sizeof raw <= sizeof words)
                memcpy(&raw, words, sizeof raw);
            else
                raw = Tile<F>::load(strip.bytes, tile, tiles, threadIdx.x % WARP);
            decode_halves<F>(raw, tile, threadIdx.x % WARP, weights);
            load<F>(min(tile + 1, tiles - 1));
        });
    }

  private:
    template <Format F>
    DEVICE void load(uint32_t tile) {
        if constexpr (sizeof(typename Tile<F>::Raw) <= sizeof words) {
            const auto raw = Tile<F>::load(strip.bytes, tile, tiles, threadIdx.x % WARP);
            memcpy(words, &raw, sizeof raw);
        }
    }

    const Strip& strip;
    uint32_t tiles;
    /// The next tile, still packed. F32 is not loaded ahead: it is rare, and room for it would cost every format
    /// registers.
    uint32_t words[16];
};

template <int ROWS>
class Pipeline {
  public:
    DEVICE Pipeline(const Dense& dense, uint8_t* memory) : dense(dense), stages(memory) {}

    /// Waits for the inputs. Every warp multiplies.
    DEVICE bool take_role(uint32_t) {
        if (!dense.starts_early) wait_for_inputs();
        return true;
    }

    DEVICE void multiply(const Task& task, const Strip& strip, TaskSums<ROWS>& sums) {
        const uint32_t lane = threadIdx.x % WARP;
        WeightDecoder decoder(dense, task, strip);
        // No barrier is needed: a slower warp can only be reading the previous task's last stage, which these skip.
#pragma unroll
        for (uint32_t ahead = 0; ahead < LEAD; ++ahead) fill(task, task.first_tile, ahead);
#pragma unroll 1
        for (uint32_t tile = task.first_tile; tile < task.end_tile; ++tile, cursor.advance()) {
            uint32_t weights[4][4];
            decoder.decode(tile, weights);
            wait_for_copies<LEAD - 1>();
            __syncthreads();  // This stage has landed, and no warp still reads the one that is filled next.
            fill(task, tile, LEAD);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const uint8_t* rows = at(cursor.stage, lane / 16 * 8 + lane % 8, 2 * j + lane / 8 % 2);
#pragma unroll
                for (int n = 0; n < ROWS / 8; n += 2) {
                    uint32_t b[4];
                    load_matrices(b, rows + n * SWIZZLE_BYTES);
                    mma_f16(sums[n], weights[j], b[0], b[1]);
                    mma_f16(sums[n + 1], weights[j], b[2], b[3]);
                }
            }
        }
    }

  private:
    static constexpr uint32_t LEAD = STAGES - 1;

    DEVICE uint8_t* at(uint32_t stage, uint32_t row, uint32_t piece) const {
        return stages + (stage * ROWS + row) * STAGE_ROW_BYTES + (piece ^ row % 8) * 16;
    }

    /// Fetches the tile that is `ahead` of the current one. Columns past the input's read as zero.
    DEVICE void fill(const Task& task, uint32_t tile, uint32_t ahead) {
        const uint32_t piece = threadIdx.x % 8, column = (tile + ahead) * TILE_WIDTH + 8 * piece;
        if (tile + ahead < task.end_tile) {
            uint8_t* const to = at((cursor.stage + ahead) % STAGES, threadIdx.x / 8, piece);
            const Activation* const from = dense.input + min(column, dense.inputs() - 8);
#pragma unroll
            for (uint32_t pass = 0; pass < ROWS; pass += DENSE_THREADS / 8) {
                const uint32_t row = min(task.first_row + pass + threadIdx.x / 8, dense.rows - 1);
                copy_async(to + pass * STAGE_ROW_BYTES, from + size_t(row) * dense.inputs(), column < dense.inputs());
            }
        }
        commit_copies();
    }

    const Dense& dense;
    uint8_t* stages;
    StageCursor<STAGES> cursor;
};

}  // namespace portable
