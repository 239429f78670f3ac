// One thread's share of the copies that fill the portable GEMM kernel's ring.
#pragma once

#include "ops/gemm/kernels/mma_tile.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/registers.cuh"

namespace samebits::grouped {

// Rows that do not exist are not copied. They multiply whatever is in shared memory, and are never stored.
template <class Tile>
class MmaLoader {
 public:
  __device__ __forceinline__ MmaLoader(const Matrix& a, const Matrix& a_scale, const Projection& projection,
                                       const MmaPlace& place)
      : depth_bytes_(static_cast<int>(a.columns * sizeof(typename Tile::Input))),
        weights_(own_rows(projection.weight[place.block.group], place.column, place.columns)),
        rows_(own_rows(a, place.block.first_row, place.block.rows)) {
    if constexpr (Tile::kScaled) {
      static_assert((Tile::kRows + 1) * Tile::kNumKBlocks <= Tile::kThreads,
                    "a thread for each scale of a stage");
      if (scale_line() < place.block.rows) {
        scales_ = a_scale.row<const float>(place.block.first_row + scale_line());
      } else if (scale_line() == Tile::Scales::kOfWeights) {
        scales_ = projection.scale[place.block.group].row<const float>(place.column / kFp8Block);
      }
    }
  }

  // Past the end of K, values are zero and scales are left as they were.
  __device__ __forceinline__ void load(int first_k_block, typename Tile::Stage& stage,
                                       typename Tile::Scales& scales) const {
    const int start = first_k_block * kKBlockBytes;
    if (start + Tile::kNumKBlocks * kKBlockBytes <= depth_bytes_) {
      // A constant size and constant distances take far fewer instructions.
      const OwnRows weights = weights_.after(start + chunk() * kChunkBytes);
      const OwnRows rows = rows_.after(start + chunk() * kChunkBytes);
#pragma unroll
      for (int k_block = 0; k_block < Tile::kNumKBlocks; ++k_block) {
        copy<Tile::kColumns>(stage.k_blocks[k_block].weights, weights.after(k_block * kKBlockBytes),
                             kChunkBytes);
        copy<Tile::kRows>(stage.k_blocks[k_block].rows, rows.after(k_block * kKBlockBytes), kChunkBytes);
      }
    } else {
#pragma unroll 1
      for (int k_block = 0; k_block < Tile::kNumKBlocks; ++k_block) {
        const int own = start + k_block * kKBlockBytes + chunk() * kChunkBytes;
        const int bytes = min(max(depth_bytes_ - own, 0), kChunkBytes);
        const int offset = bytes > 0 ? own : 0;
        copy<Tile::kColumns>(stage.k_blocks[k_block].weights, weights_.after(offset), bytes);
        copy<Tile::kRows>(stage.k_blocks[k_block].rows, rows_.after(offset), bytes);
      }
    }
    if constexpr (Tile::kScaled) {
      const int k_block = static_cast<int>(threadIdx.x % Tile::kNumKBlocks);
      if (scales_ != nullptr && (first_k_block + k_block) * kKBlockBytes < depth_bytes_)
        ptx::copy_word_async(&scales.k_blocks[k_block][scale_line()], scales_ + first_k_block + k_block);
    }
  }

 private:
  // The rows that the block's threads copy at once.
  static constexpr int kPassRows = Tile::kThreads / kKBlockChunks;

  struct OwnRows {
    const std::byte* first;
    std::int64_t row_bytes;
    int count;  // From the first to the end of the tile.

    [[nodiscard]] __device__ __forceinline__ OwnRows after(int bytes) const {
      return {first + bytes, row_bytes, count};
    }
  };

  static __device__ __forceinline__ int row() { return static_cast<int>(threadIdx.x / kKBlockChunks); }
  static __device__ __forceinline__ int chunk() { return static_cast<int>(threadIdx.x % kKBlockChunks); }
  static __device__ __forceinline__ int scale_line() {
    return static_cast<int>(threadIdx.x / Tile::kNumKBlocks);
  }

  static __device__ __forceinline__ OwnRows own_rows(const Matrix& matrix, int first, int count) {
    return {ptx::computed_once_global(matrix.row(first + row())), matrix.row_bytes, count - row()};
  }

  template <int Rows>
  static __device__ __forceinline__ void copy(std::byte* k_block, const OwnRows& source, int bytes) {
    static_assert(Rows % kPassRows == 0 && kPassRows % kKBlockChunks == 0,
                  "whole passes, all swizzled alike");
    std::byte* target = k_block + swizzled(row(), chunk());
#pragma unroll
    for (int below = 0; below < Rows; below += kPassRows) {
      if (below < source.count)
        ptx::copy_16_async(target + below * kKBlockBytes, source.first + below * source.row_bytes, bytes);
    }
  }

  int depth_bytes_;
  OwnRows weights_;
  OwnRows rows_;
  const float* scales_ = nullptr;
};

}  // namespace samebits::grouped
