#pragma once

#include "ptx/barrier.cuh"

namespace samebits::moe {

// 128 consecutive threads that work together: a whole small block, or a part of a persistent one.
struct Warpgroup {
  static constexpr int kThreads = 128;

  int barrier = 0;
  int thread = static_cast<int>(threadIdx.x % kThreads);

  __device__ __forceinline__ void sync() const { ptx::sync_numbered<kThreads>(barrier); }
};

}  // namespace samebits::moe
