// The source of WindowAttention's keys, for the kernels of attention/kernels/row_*.cuh.
#pragma once

#include "ops/attention/kernels/row_block.cuh"
#include "ops/attention/window/op.hpp"
#include "ops/rowwise/kernels/widen_codes.cuh"

namespace samebits::window {

// Lane i knows where its warp's key i lies. Holes become zeros.
template <class Shape>
class KeyLoader {
 public:
  static constexpr int kWarpKeys = Shape::kSliceKeys;
  static constexpr int kTiles = 1;

  __device__ KeyLoader(const Call& call, const Call::List& list, int kv_head)
      : call_(call), list_(list), kv_head_(kv_head) {}

  [[nodiscard]] __device__ bool widens() const { return call_.is_fp8; }

  __device__ __forceinline__ void look_up(int tile_start) {
    own_ = call_.find(list_, kv_head_, tile_start + first_key() + coord_.lane % kWarpKeys);
  }

  template <class Between>
  __device__ __forceinline__ void fetch(int tile_start, unsigned /*which*/, attention::Stage<Shape>& stage,
                                        ptx::Eviction eviction, const Between& between) const {
    const bool is_fp8 = call_.is_fp8_at(list_, tile_start);
    const auto present = static_cast<std::uint16_t>(__ballot_sync(kAllLanes, own_.key != nullptr));
    move<Shape::kHeadSize>(own_.key, stage.k, is_fp8, eviction);
    if (coord_.lane == 0) reinterpret_cast<std::uint16_t*>(&stage.listed_keys)[coord_.warp] = present;
    between();
    if constexpr (!Shape::kKeysAreValues) move<Shape::kValueSize>(own_.value, stage.v, is_fp8, eviction);
  }

 private:
  [[nodiscard]] __device__ int first_key() const { return coord_.warp * kWarpKeys; }

  template <int Size, class Tile>
  __device__ __forceinline__ void move(const std::byte* own, Tile& tile, bool is_fp8,
                                       ptx::Eviction eviction) const {
    constexpr int kChunks = Size / kVecSize;
#pragma unroll 4
    for (int turn = 0; turn < kWarpKeys * kChunks / kWarpLanes; ++turn) {
      const int key = (turn * kWarpLanes + coord_.lane) / kChunks;
      const int chunk = (turn * kWarpLanes + coord_.lane) % kChunks;
      const std::byte* head = attention::pointer_of_lane(own, key);
      uint4* target = tile.at(first_key(), key, chunk);
      if (head == nullptr) {
        ptx::copy_16_async(target, call_.queries.q.data, 0, eviction);
      } else if (is_fp8) {
        *target = widen_fp8<typename Shape::Half>(reinterpret_cast<const uint2*>(head)[chunk],
                                                  *reinterpret_cast<const float*>(head + Size));
      } else {
        ptx::copy_16_async(target, head + chunk * attention::kChunkBytes, attention::kChunkBytes, eviction);
      }
    }
  }

  const Call& call_;
  Call::List list_;
  int kv_head_;
  attention::KeyAndValue own_;
  attention::ThreadCoord<Shape> coord_;
};

}  // namespace samebits::window
