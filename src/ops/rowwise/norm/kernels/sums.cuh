// The sum of squares in kernels. A thread's vector is one chain of the order, and butterflies over adjacent
// lanes, then adjacent warps, are its tree. Absent columns add +0, which changes no sum of squares.
#pragma once

#include "ops/rowwise/kernels/vec8.cuh"
#include "ops/rowwise/norm/order.hpp"

namespace samebits {

static_assert(kNormChain == kVecSize, "a thread sums one chain");

__device__ __forceinline__ float chain_of_squares(const Vec8& x) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) sum = fmaf(x[i], x[i], sum);
  return sum;
}

// The tree over each run of `lanes` lanes, a power of two. Every lane gets its run's sum.
__device__ __forceinline__ float tree_over_lanes(float sum, int lanes = kWarpLanes) {
#pragma unroll
  for (int step = 1; step < kWarpLanes; step *= 2) {
    if (step < lanes) sum += __shfl_xor_sync(kAllLanes, sum, step);
  }
  return sum;
}

__device__ __forceinline__ Vec8 normalized(Vec8 x, float inverse, const Vec8& weight) {
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) x[i] = normalized(x[i], inverse, weight[i]);
  return x;
}

}  // namespace samebits
