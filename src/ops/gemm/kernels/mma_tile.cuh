// The portable GEMM kernel's tiles: how warps share one, and what it keeps in shared memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "core/kernel_set.hpp"
#include "numerics/formats.hpp"
#include "ops/gemm/kernels/grouped_product.hpp"

namespace samebits::grouped {

using gemm::kKBlockBytes;

inline constexpr int kMmaStages = 3;
inline constexpr int kDeepMmaStages = 6;

// A k-block's rows are cut into chunks of 16 bytes, which each row permutes so that ldmatrix reads eight rows
// from different banks.
inline constexpr int kChunkBytes = 16;
inline constexpr int kKBlockChunks = kKBlockBytes / kChunkBytes;

__device__ __forceinline__ int swizzled(int row, int chunk) {
  return row * kKBlockBytes + (chunk ^ row % kKBlockChunks) * kChunkBytes;
}

// Weights are the 16-row operand of mma.sync, so that a few rows of `a` waste little of it.
template <class InputType, int Rows, int Columns, int KBlocks>
struct MmaTile {
  using Input = InputType;
  static constexpr bool kScaled = std::is_same_v<Input, E4m3>;
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kNumKBlocks = KBlocks;
  static_assert(kFp8Block % kColumns == 0, "a tile must lie within one row of weight scales");

  // The narrowest tile has too few outputs for four warps. In FP8 each warp then multiplies one k-block of a
  // stage. A 16-bit chain cannot be cut, so two warps only load.
  static constexpr bool kSplitsStage = kScaled && kRows == 16;
  static constexpr int kWarpRows = kSplitsStage ? kRows : std::min(kRows / 2, 32);
  static constexpr int kWarpColumns = kColumns == 128 ? 64 : 16;
  static constexpr int kWarpsAcross = kColumns / kWarpColumns;
  static constexpr int kWarps = std::max(4, kRows / kWarpRows * kWarpsAcross);
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = kColumns == 128 ? 1 : 2;  // As shared memory allows.
  static_assert(!kSplitsStage || (kWarps == kNumKBlocks && kWarpsAcross == 1), "a warp for each k-block");

  struct KBlock {
    std::byte weights[kColumns * kKBlockBytes];
    std::byte rows[kRows * kKBlockBytes];
  };
  struct Stage {
    KBlock k_blocks[kNumKBlocks];
  };
  // Those of all stages follow the last stage.
  struct Scales {
    static constexpr int kOfWeights = kRows;  // After one for each row.
    alignas(8) float k_blocks[kNumKBlocks][kRows + 2];
  };
  // Takes the ring's place at the end of a tile. The padding spreads a warp's writes over all banks.
  struct Results {
    alignas(16) float rows[kRows][kColumns + 4];
  };

  static constexpr std::size_t shared_bytes(int stages) {
    return stages * (sizeof(Stage) + (kScaled ? sizeof(Scales) : 0));
  }
  static_assert(sizeof(Results) <= kMmaStages * sizeof(Stage), "the results must fit in the ring");
};

// The outputs that one block of threads works on.
struct MmaPlace {
  RowBlock block;
  int column;
  int columns;  // Those that exist.
};

}  // namespace samebits::grouped
