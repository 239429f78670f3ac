#pragma once

#include "ops/attention/kernels/block.cuh"

namespace samebits::attention {

// Queries or keys, as ptx::SwizzledRows of 64 columns each.
template <int Size, int Rows = kTileKeys>
struct alignas(1024) Panels {
  static constexpr int kChunks = 8;
  static constexpr int kCount = Size * 2 / (kChunks * kChunkBytes);
  static constexpr int kBytes = Rows * kChunks * kChunkBytes;

  // As SwizzledHeads::at().
  [[nodiscard]] __device__ uint4* at(int base, int row, int chunk) {
    return &chunks[static_cast<unsigned>(chunk) / kChunks][base + row][(chunk ^ row) & 7];
  }

  uint4 chunks[kCount][Rows][kChunks];
};

}  // namespace samebits::attention
