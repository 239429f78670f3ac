// What the two tile kernels share: operands lie in shared memory as swizzled k-blocks of 64 columns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/launch.cuh"
#include "core/tensor_map.cuh"
#include "ops/hyper/kernels/launches.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace samebits::hyper {

inline constexpr int kKBlockBytes = 128;
inline constexpr int kKBlockColumns = kKBlockBytes / 2;
inline constexpr int kSwizzleBytes = 1024;

// Dynamic shared memory, which is kSwizzleBytes larger than `Layout`.
template <class Layout>
__device__ __forceinline__ Layout& shared_k_blocks() {
  extern __shared__ std::byte k_block_memory[];
  const auto address = static_cast<std::uint32_t>(__cvta_generic_to_shared(k_block_memory));
  return *reinterpret_cast<Layout*>(k_block_memory + (round_up(address, kSwizzleBytes) - address));
}

// The compiler knows that this is the same in all lanes.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpLanes), 0);
}

}  // namespace samebits::hyper
