// Steps on a thread's share of a wgmma tile whose rows are queries. Element i belongs to query i / 2 % 2.
#pragma once

#include "ops/attention/kernels/block.cuh"
#include "ops/attention/order.hpp"

namespace samebits::attention {

// Whether next_level() would leave the level as it is.
__device__ __forceinline__ bool keeps_level(float level, float top_score, float to_logit) {
  return top_score * to_logit <= fminf(level + kHeadroom, kLevelLimit);
}

// Among the thread's own.
template <int Size>
__device__ __forceinline__ float own_top_score(const float (&tile)[Size], int which) {
  const float* scores = tile + 2 * which;
  float even = scores[0];
  float odd = scores[1];
#pragma unroll
  for (int i = 4; i < Size; i += 4) {
    even = max_or_nan(even, scores[i]);
    odd = max_or_nan(odd, scores[i + 1]);
  }
  return max_or_nan(even, odd);
}

// These two are for a whole warp.
__device__ __forceinline__ float top_of_query(float top) {
  top = max_or_nan(top, __shfl_xor_sync(kAllLanes, top, 1));
  return max_or_nan(top, __shfl_xor_sync(kAllLanes, top, 2));
}

template <int Size>
__device__ __forceinline__ float top_score(const float (&tile)[Size], int which) {
  return top_of_query(own_top_score(tile, which));
}

template <int Size>
__device__ __forceinline__ void scale_queries(float (&tile)[Size], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < Size; ++i) tile[i] *= factor[i / 2 % 2];
}

}  // namespace samebits::attention
