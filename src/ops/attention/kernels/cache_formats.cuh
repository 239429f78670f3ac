// Quantized cache rows in kernels, eight values at a time.
#pragma once

#include <cstdint>

#include "ops/attention/cache_formats.hpp"
#include "ops/rowwise/kernels/vec8.cuh"
#include "ops/rowwise/kernels/widen_codes.cuh"

namespace samebits::attention {

__device__ __forceinline__ std::uint32_t largest_magnitude(const Vec8& values) {
  std::uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) largest = max(largest, magnitude_bits(values[i]));
  return largest;
}

// Of each run of `lanes` lanes, a power of two. For a whole warp.
__device__ __forceinline__ std::uint32_t largest_over_lanes(std::uint32_t largest, int lanes) {
#pragma unroll
  for (int step = 1; step < kWarpLanes; step *= 2) {
    if (step < lanes) largest = max(largest, __shfl_xor_sync(samebits::kAllLanes, largest, step));
  }
  return largest;
}

__device__ __forceinline__ uint2 fp8_cache_codes(const Vec8& values, float scale) {
  std::uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kVecSize; ++i)
    words[i / 4] |= std::uint32_t{fp8_cache_code(values[i], scale).bits} << i % 4 * 8;
  return {words[0], words[1]};
}

// For a whole warp, in which a head's vectors lie in `lanes` adjacent lanes. A null `head` stores nothing.
__device__ __forceinline__ void store_fp8_head(std::byte* head, int column, const Vec8& values, int lanes) {
  const float scale = fp8_cache_scale(largest_over_lanes(largest_magnitude(values), lanes));
  if (head == nullptr) return;
  *reinterpret_cast<uint2*>(head + column) = fp8_cache_codes(values, scale);
  if (column == 0) *reinterpret_cast<Fp8HeadTail*>(head + lanes * kVecSize) = {scale, 0};
}

// A warp's run of `Keys` heads on its way from an FP8 cache to a tile. The steps are apart so that loads
// overlap.
template <class Shape, int Keys>
class Fp8Run {
 public:
  // head_of(key) is null for a head of zeros. It reads past L1, where a line may be older than its last
  // tokens.
  template <class HeadOf>
  __device__ __forceinline__ explicit Fp8Run(const HeadOf& head_of) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const std::byte* head = head_of(key(turn));
      if (head == nullptr) continue;
      codes_[turn] = __ldcg(reinterpret_cast<const uint2*>(head) + chunk());
      scales_[turn] = __ldcg(reinterpret_cast<const float*>(head + Shape::kHeadSize));
    }
  }

  template <class Tile>
  __device__ __forceinline__ void store(Tile& tile, int first_key) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      *tile.at(first_key, key(turn), chunk()) = widen_fp8<typename Shape::Half>(codes_[turn], scales_[turn]);
  }

 private:
  static constexpr int kKeysInTurn = kWarpLanes / Shape::kHeadChunks;
  static constexpr int kTurns = Keys / kKeysInTurn;

  static __device__ int chunk() { return static_cast<int>(threadIdx.x) % Shape::kHeadChunks; }
  static __device__ int key(int turn) {
    return turn * kKeysInTurn + static_cast<int>(threadIdx.x) % kWarpLanes / Shape::kHeadChunks;
  }

  uint2 codes_[kTurns] = {};
  float scales_[kTurns] = {};
};

}  // namespace samebits::attention
