// The ordered merge of one query's segments.
#pragma once

#include "ops/attention/block.cuh"
#include "ops/attention/order.hpp"

namespace samebits::attention {

struct ColumnSums {
  float level;
  float weight;
  float value;
};

// Where a segment's sums lie, and how far on those of the next.
template <class Stride>
struct SegmentAt {
  const float2* level_and_weight;
  Stride pair_stride;
  const float* column;  // The thread's.
  Stride column_stride;
};

// For a whole warp, with a column in each thread. It takes 32 segments at a time, from locate(segment): each
// lane works out the two factors of one, which leaves a multiply and an fma for each in the ordered chain.
// note(level) sees each segment in one lane.
template <class Locate, class Note>
__device__ __forceinline__ ColumnSums merge_column(int segments, int lane, const Locate& locate,
                                                   const Note& note) {
  float level = kEmptyLevel;
  float weight = 0.0F;
  float value = 0.0F;
  for (int first = 0; first < segments; first += kWarpSize) {
    const auto at = locate(first);
    const float2 part =
        first + lane < segments ? at.level_and_weight[lane * at.pair_stride] : float2{kEmptyLevel, 0.0F};
    if (first + lane < segments) note(part.x);
    float values[kWarpSize];
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i)
      values[i] = first + i < segments ? at.column[i * at.column_stride] : 0.0F;

    float after = fmaxf(level, part.x);
#pragma unroll
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2)
      after = fmaxf(after, __shfl_up_sync(kAllLanes, after, lanes));
    const float previous = __shfl_up_sync(kAllLanes, after, 1);
    const float lane_factor = level_factor(lane == 0 ? level : previous, after);
    const float lane_part_factor = level_factor(part.x, after);
    level = __shfl_sync(kAllLanes, after, kWarpSize - 1);
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      if (i % 8 == 0 && first + i >= segments) break;
      const float factor = __shfl_sync(kAllLanes, lane_factor, i);
      const float part_factor = __shfl_sync(kAllLanes, lane_part_factor, i);
      weight = merge(weight, factor, __shfl_sync(kAllLanes, part.y, i), part_factor);
      value = merge(value, factor, values[i], part_factor);
    }
  }
  return {level, weight, value};
}

}  // namespace samebits::attention
