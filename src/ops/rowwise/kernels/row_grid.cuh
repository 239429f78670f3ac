// The grid of an op with no reduction: blockIdx.x is the row, and the row's items are dealt to threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/launch.cuh"
#include "ops/rowwise/kernels/vec8.cuh"

namespace samebits {

inline constexpr int kRowGridThreads = 256;

inline Grid row_grid(std::int64_t rows, std::int64_t items) {
  constexpr std::int64_t kMaxGridY = 65535;
  const std::int64_t blocks = std::min(ceil_div(items, kRowGridThreads), kMaxGridY);
  const std::int64_t threads =
      std::min<std::int64_t>(round_up(ceil_div(items, blocks), kWarpLanes), kRowGridThreads);
  return {.blocks = dim3(rows, blocks), .threads = dim3(threads)};
}

template <class Body>
__device__ __forceinline__ void for_each_item(int items, const Body& body) {
#pragma unroll 1
  for (int item = blockIdx.y * blockDim.x + threadIdx.x; item < items; item += gridDim.y * blockDim.x) {
    body(item);
  }
}

}  // namespace samebits
