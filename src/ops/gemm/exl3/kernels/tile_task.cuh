// How a product on wgmma is cut into tasks: a tile of rows by 128 columns, over one segment or all.
#pragma once

#include "core/divisor.hpp"
#include "core/tensor_map.cuh"
#include "ops/gemm/exl3/kernels/problem.hpp"
#include "ptx/wgmma.cuh"

namespace samebits::exl3 {

inline constexpr int kMathThreads = 2 * ptx::kWarpgroupThreads;
inline constexpr int kMathWarps = kMathThreads / 32;  // One for each tile column.
inline constexpr int kKBlockRowBytes = kKBlockSize * sizeof(F16);

struct TileParams {
  CUtensorMap input;
  CUtensorMap trellis;  // For a mainloop that stages the weights.
  Weights weights;
  Segments segments;
  Side out;
  float* partials;
  // Tasks count through the row tiles, then the blocks of columns, then the segments if they are split.
  Divisor row_tiles;
  Divisor column_blocks;
  int tasks;
  int blocks;
  int first_block = 0;
};

struct TileTask {
  int first_row;
  int column_block;
  int first_k_block;
  int end_k_block;
  int segment;

  __device__ __forceinline__ TileTask(const TileParams& p, int task, int rows) {
    const int rest = p.row_tiles.divide(task);
    first_row = (task - rest * p.row_tiles.value) * rows;
    segment = p.column_blocks.divide(rest);
    column_block = rest - segment * p.column_blocks.value;
    first_k_block = segment * p.segments.k_blocks;
    end_k_block = p.partials != nullptr ? min(p.weights.k_blocks, first_k_block + p.segments.k_blocks)
                                        : p.weights.k_blocks;
  }
};

}  // namespace samebits::exl3
