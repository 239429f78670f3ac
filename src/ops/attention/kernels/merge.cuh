// The ordered merge of one query's segments.
#pragma once

#include <cstdint>

#include "ops/attention/kernels/block.cuh"
#include "ops/attention/order.hpp"

namespace samebits::attention {

// A merging block takes one query, with two neighbouring columns in each thread.
inline constexpr int kMergedColumns = 2;
inline constexpr int kMaxMergeThreads = 256 / kMergedColumns;

struct MergedSums {
  float level = kEmptyLevel;
  float weight = 0.0F;
  float2 values{};
  bool saw_keys = false;  // In this lane, a segment whose level is not -infinity.
};

// Where the first segment's sums lie, and how far on those of the next.
struct Segments {
  const float2* level_and_weight;
  std::int64_t pair_stride;
  const float2* columns;  // The thread's.
  std::int64_t column_stride;
};

// For a whole warp, which reads past L1, since it may have looked before. It takes 32 segments at a time:
// each lane works out the two factors of one, which leaves a multiply and an fma for each in the ordered
// chain.
__device__ __forceinline__ MergedSums merge_segments(Segments at, int segments) {
  const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
  at.level_and_weight += lane * at.pair_stride;
  MergedSums total;
  for (int left = segments; left > 0; left -= kWarpSize, at.level_and_weight += kWarpSize * at.pair_stride) {
    const float2 part = lane < left ? __ldcg(at.level_and_weight) : float2{kEmptyLevel, 0.0F};
    float2 values[kWarpSize] = {};
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i, at.columns += at.column_stride) {
      if (i % 8 == 0 && i >= left) break;
      if (i < left) values[i] = __ldcg(at.columns);
    }
    total.saw_keys |= lane < left && part.x != -INFINITY;

    float after = fmaxf(total.level, part.x);
#pragma unroll
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2)
      after = fmaxf(after, __shfl_up_sync(kAllLanes, after, lanes));
    const float previous = __shfl_up_sync(kAllLanes, after, 1);
    const float lane_factor = level_factor(lane == 0 ? total.level : previous, after);
    const float lane_part_factor = level_factor(part.x, after);
    total.level = __shfl_sync(kAllLanes, after, kWarpSize - 1);
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      if (i % 8 == 0 && i >= left) break;
      const float factor = __shfl_sync(kAllLanes, lane_factor, i);
      const float part_factor = __shfl_sync(kAllLanes, lane_part_factor, i);
      total.weight = merge(total.weight, factor, __shfl_sync(kAllLanes, part.y, i), part_factor);
      total.values.x = merge(total.values.x, factor, values[i].x, part_factor);
      total.values.y = merge(total.values.y, factor, values[i].y, part_factor);
    }
  }
  return total;
}

// The thread's columns of a head.
__device__ __forceinline__ void store_merged(std::byte* head, DType dtype, float2 values) {
  if (dtype == DType::f32) {
    reinterpret_cast<float2*>(head)[threadIdx.x] = {narrow<float>(values.x), narrow<float>(values.y)};
  } else {
    reinterpret_cast<std::uint32_t*>(head)[threadIdx.x] =
        dtype == DType::bf16 ? narrow_pair<Bf16>(values.x, values.y) : narrow_pair<F16>(values.x, values.y);
  }
}

}  // namespace samebits::attention
