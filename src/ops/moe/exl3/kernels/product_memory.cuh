// The shared memory of a block that multiplies: barriers and tasks, the totals of a tall tile, and a ring of
// stages, each with k-blocks of rows and of weights.
#pragma once

#include <algorithm>

#include "core/gpu.hpp"
#include "ops/moe/exl3/kernels/tasks.cuh"
#include "ptx/wgmma.cuh"

namespace samebits::exl3_moe {

inline constexpr int kMathWarps = kTaskColumns / exl3::kTileSize;
inline constexpr int kMathThreads = kMathWarps * 32;
inline constexpr int kProductThreads = kMathThreads + ptx::kWarpgroupThreads;
inline constexpr int kMaxStages = 16;

// A k-block of weights lies as four rows of 16 tiles. The padding puts their runs in different banks.
__host__ __device__ constexpr int tile_row_pitch(int half_bits) { return kTaskColumns * half_bits + 32; }

// The widest expert decides how many stages fit.
struct Ring {
  int stages;
  unsigned first_weights;  // In bytes from the start of shared memory.
  unsigned weight_bytes;   // For each stage.

  [[nodiscard]] __host__ __device__ unsigned weights(int stage) const {
    return first_weights + stage * weight_bytes;
  }
  [[nodiscard]] std::size_t shared_bytes() const { return weights(stages); }
};

struct alignas(1024) ProductControl {
  TaskQueue queue;
  ptx::StageBarriers stages[kMaxStages];

  // For one thread.
  __device__ __forceinline__ void init() {
    constexpr int kLoaders = 2;
    queue.init(kMathThreads + kLoaders);
    for (ptx::StageBarriers& stage : stages) {
      stage.full.init(kLoaders);
      stage.empty.init(kMathThreads);
    }
    ptx::publish_barriers();
  }
};

template <int Rows>
struct ProductMemory {
  static constexpr bool kHasTotals = Rows == kTallRows;
  // Decoding is bound by its count of instructions, and a stage costs about 25. The totals leave a tall tile
  // no room to spread those.
  static constexpr int kStageKBlocks = kHasTotals ? 1 : 4;
  static constexpr unsigned kTotals = sizeof(ProductControl);
  static constexpr unsigned kInputs = kTotals + (kHasTotals ? Rows * kTaskColumns * sizeof(float) : 0);
  static constexpr unsigned kInputBytes = Rows * kKBlockRowBytes;

  std::byte* start;

  static Ring ring_for(const Experts& experts) {
    const unsigned weight_bytes = kStageKBlocks * 4 * tile_row_pitch(experts.max_half_bits);
    const int stages =
        std::min<int>(kMaxStages / kStageKBlocks,
                      (kMaxSharedBytes - kInputs) / (kStageKBlocks * kInputBytes + weight_bytes));
    return {stages, kInputs + stages * kStageKBlocks * kInputBytes, weight_bytes};
  }

  [[nodiscard]] __device__ __forceinline__ ProductControl& control() const {
    return *reinterpret_cast<ProductControl*>(start);
  }
  [[nodiscard]] __device__ __forceinline__ float4* totals() const {
    return reinterpret_cast<float4*>(start + kTotals);
  }
  [[nodiscard]] __device__ __forceinline__ std::byte* input(int k_block) const {
    return start + (kInputs + k_block * kInputBytes);
  }
};

}  // namespace samebits::exl3_moe
