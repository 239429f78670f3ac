// Writing a row's chosen indices in ascending order, once it is known where the k-th score lies.
#pragma once

#include <cstdint>

#include "ops/rowwise/kernels/vec8.cuh"

namespace samebits::top_k {

// The sum over this lane and those below it.
__device__ __forceinline__ std::uint32_t sum_through_lane(std::uint32_t value) {
#pragma unroll
  for (unsigned distance = 1; distance < kWarpLanes; distance *= 2) {
    const std::uint32_t below = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % kWarpLanes >= distance) value += below;
  }
  return value;
}

// Scores that are surely chosen, and scores that are chosen by their place: as counts, or as masks.
struct AboveAndTied {
  std::uint32_t above;
  std::uint32_t tied;
};

// A block takes consecutive tiles of a row, each dealt to its threads in consecutive runs.
class Writer {
 public:
  // Calls alternate between the two, so that one barrier in each is enough.
  using WarpCounts = std::uint32_t[2][kWarpLanes];

  // The row's first `places` tied scores are chosen. `before` counts the scores ahead of the first tile.
  __device__ __forceinline__ Writer(std::int32_t* indices, std::uint32_t places, AboveAndTied before,
                                    WarpCounts& of_warps)
      : indices_(indices), places_(places), before_(before), of_warps_(of_warps) {}

  // For the whole block. Bit i of a mask stands for index first + i.
  __device__ __forceinline__ void write_tile(int first, AboveAndTied masks) {
    const unsigned lane = threadIdx.x % kWarpLanes;
    const unsigned warp = threadIdx.x / kWarpLanes;
    // A tile has at most 2^15 scores, so both counts are summed in one word.
    const std::uint32_t mine = __popc(masks.above) | __popc(masks.tied) << 16;
    const std::uint32_t through_me = sum_through_lane(mine);
    if (lane == kWarpLanes - 1) of_warps_[side_][warp] = through_me;
    __syncthreads();
    const std::uint32_t of_warp = lane < blockDim.x / kWarpLanes ? of_warps_[side_][lane] : 0;
    const AboveAndTied ahead =
        after(__reduce_add_sync(kAllLanes, lane < warp ? of_warp : 0) + through_me - mine);
    before_ = after(__reduce_add_sync(kAllLanes, of_warp));
    side_ ^= 1;

    const std::uint32_t taken = min(ahead.tied, places_);
    std::uint32_t chosen = masks.above | lowest_bits(masks.tied, places_ - taken);
    for (std::int32_t* slot = indices_ + ahead.above + taken; chosen != 0; chosen &= chosen - 1)
      *slot++ = first + __ffs(static_cast<int>(chosen)) - 1;
  }

 private:
  [[nodiscard]] __device__ __forceinline__ AboveAndTied after(std::uint32_t counts) const {
    return {before_.above + (counts & 0xFFFF), before_.tied + (counts >> 16)};
  }

  static __device__ __forceinline__ std::uint32_t lowest_bits(std::uint32_t mask, std::uint32_t count) {
    if (count >= static_cast<std::uint32_t>(__popc(mask))) return mask;
    std::uint32_t rest = mask;
#pragma unroll 1
    for (; count > 0; --count) rest &= rest - 1;
    return mask ^ rest;
  }

  std::int32_t* indices_;
  std::uint32_t places_;
  AboveAndTied before_;
  WarpCounts& of_warps_;
  int side_ = 0;
};

}  // namespace samebits::top_k
