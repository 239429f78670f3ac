// The source of WindowAttention's keys, for the kernels of attention/kernels/row_*.cuh.
#pragma once

#include "ops/attention/kernels/row_block.cuh"
#include "ops/attention/window/op.hpp"

namespace samebits::window {

// Lane i knows where its warp's key i lies. Holes become zeros.
template <class Shape>
class KeyLoader {
 public:
  static constexpr int kWarpKeys = Shape::kSliceKeys;
  static constexpr int kTiles = 1;

  __device__ __forceinline__ KeyLoader(const attention::RowWork<Call>& work)
      : call_(work.call), list_(work.list), kv_head_(work.kv_head), end_(work.end()) {
    find_two_tiles(work.start());
  }

  [[nodiscard]] __device__ bool widens() const { return call_.is_fp8; }

  __device__ __forceinline__ void look_up(int tile_start) {
    const int lane = (is_second_ ? kWarpKeys : 0) + coord_.lane % kWarpKeys;
    own_ = {attention::pointer_of_lane(found_.key, lane), attention::pointer_of_lane(found_.value, lane)};
    if (is_second_) find_two_tiles(tile_start + attention::kTileKeys);
    is_second_ = !is_second_;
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

  // Each half of the warp takes one.
  __device__ __forceinline__ void find_two_tiles(int start) {
    const int place =
        start + coord_.lane / kWarpKeys * attention::kTileKeys + first_key() + coord_.lane % kWarpKeys;
    found_ = place < end_ ? call_.find(list_, kv_head_, place) : attention::KeyAndValue{};
    const int bytes = call_.is_fp8_at(list_, place) ? 1 : 2;
    attention::prefetch_key(found_.key, bytes * Shape::kHeadSize);
    if (!Shape::kKeysAreValues) attention::prefetch_key(found_.value, bytes * Shape::kValueSize);
  }

  template <int Size, class Tile>
  __device__ __forceinline__ void move(const std::byte* own, Tile& tile, bool is_fp8,
                                       ptx::Eviction eviction) const {
    constexpr int kTurns = Size / kVecSize / attention::kKeyLanes;
    attention::for_each_key(own, [&](int key, const std::byte* head, int lane) {
      const auto chunk = [&](int turn) { return turn * attention::kKeyLanes + lane; };
      if (is_fp8) {
        uint2 codes[kTurns] = {};
#pragma unroll
        for (int turn = 0; turn < kTurns && head != nullptr; ++turn)
          codes[turn] = reinterpret_cast<const uint2*>(head)[chunk(turn)];
        const float scale = head != nullptr ? *reinterpret_cast<const float*>(head + Size) : 0;
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn)
          *tile.at(first_key(), key, chunk(turn)) = widen_fp8<typename Shape::Half>(codes[turn], scale);
        return;
      }
      const std::byte* source = head != nullptr ? head : call_.queries.q.data;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        ptx::copy_16_async(tile.at(first_key(), key, chunk(turn)),
                           source + chunk(turn) * attention::kChunkBytes,
                           head != nullptr ? attention::kChunkBytes : 0, eviction);
      }
    });
  }

  const Call& call_;
  Call::List list_;
  int kv_head_;
  int end_;
  bool is_second_ = false;
  attention::KeyAndValue found_;
  attention::KeyAndValue own_;
  attention::ThreadCoord<Shape> coord_;
};

}  // namespace samebits::window
