// A row of logits in a warp's registers. Lane l holds `Count` experts from l * Count, and later slot l.
#pragma once

#include <cmath>

#include "ops/moe/router/op.hpp"
#include "ops/rowwise/kernels/vec8.cuh"

namespace samebits::router {

// Blocks are one warp wide.
__device__ __forceinline__ int row_of_warp() {
  return static_cast<int>(blockIdx.x * blockDim.y + threadIdx.y);
}

// `source` is the lane's first logit, and the row has `remaining` from there on. Places past its end hold
// minus infinity: they score zero, and lose their ties.
template <bool Vector, int Count>
__device__ __forceinline__ void load_logits(const void* source, DType dtype, int remaining,
                                            float (&logits)[Count]) {
  constexpr int kVecs = Count / kVecSize;
  RawVec8 raw[kVecs];
#pragma unroll
  for (int i = 0; i < kVecs; ++i) raw[i] = load_raw<Vector>(source, dtype, i * kVecSize, remaining);
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    const Vec8 vec = widen(raw[i], dtype);
#pragma unroll
    for (int j = 0; j < kVecSize; ++j)
      logits[i * kVecSize + j] = i * kVecSize + (Vector ? 0 : j) < remaining ? vec[j] : -INFINITY;
  }
}

// The order's tree: neighbours first.
template <int Lanes>
__device__ __forceinline__ float sum_of_lanes(float term) {
#pragma unroll
  for (int step = 1; step < Lanes; step *= 2) term += __shfl_xor_sync(kAllLanes, term, step);
  return term;
}

}  // namespace samebits::router
