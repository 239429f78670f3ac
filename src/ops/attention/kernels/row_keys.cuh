// Steps that the sources of row_attention.hpp's keys share.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "ops/attention/kernels/block.cuh"
#include "ops/rowwise/kernels/widen_codes.cuh"
#include "ptx/prefetch.cuh"

namespace samebits::attention {

inline constexpr int kGroupSize = 16;

// Sixteen adjacent values of a key, in 16 bits or as they are stored.
struct Group {
  uint4 low;
  uint4 high;
};

// From codes in `low`, and a scale in high.x.
template <class Half>
__device__ __forceinline__ Group widen_fp8_group(const Group& stored) {
  const float scale = float_from_bits(stored.high.x);
  return {widen_fp8<Half>({stored.low.x, stored.low.y}, scale),
          widen_fp8<Half>({stored.low.z, stored.low.w}, scale)};
}

// For a whole warp.
__device__ __forceinline__ const std::byte* pointer_of_lane(const std::byte* own, int lane) {
  return std::bit_cast<const std::byte*>(__shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(own), lane));
}

inline constexpr int kKeyLanes = 8;

// For a whole warp, whose lane i knows where key i of 16 lies. Calls visit(key, where, lane) in eight lanes
// for each.
template <class Visit>
__device__ __forceinline__ void for_each_key(const std::byte* own, const Visit& visit) {
#pragma unroll
  for (int first = 0; first < kTileKeys / 4; first += kWarpSize / kKeyLanes) {
    const int key = first + static_cast<int>(threadIdx.x % kWarpSize / kKeyLanes);
    visit(key, pointer_of_lane(own, key), static_cast<int>(threadIdx.x % kKeyLanes));
  }
}

// Two stages are too few to wait for DRAM in, so keys go to L2 first.
__device__ __forceinline__ void prefetch_key(const std::byte* key, int bytes) {
  constexpr int kLineBytes = 128;
  if (key == nullptr) return;
#pragma unroll 1
  for (int offset = 0; offset < bytes; offset += kLineBytes) ptx::prefetch_to_l2(key + offset);
  ptx::prefetch_to_l2(key + bytes - 1);
}

}  // namespace samebits::attention
