// For kernels that give each row of logits one block.
#pragma once

#include <cub/block/block_reduce.cuh>

namespace samebits {

inline constexpr int kLogitRowThreads = 1024;

// Gives every thread the combination of all threads' values, in no stated order.
template <class T, class Combine>
__device__ __forceinline__ T across_block(T mine, Combine combine) {
  using Reduce = cub::BlockReduce<T, kLogitRowThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ T shared;
  const T combined = Reduce(storage).Reduce(mine, combine);
  if (threadIdx.x == 0) shared = combined;
  __syncthreads();
  const T result = shared;
  __syncthreads();  // The next call writes it again.
  return result;
}

template <class T>
__device__ __forceinline__ T largest_in_block(T mine) {
  return across_block(mine, cuda::maximum<T>{});
}

}  // namespace samebits
