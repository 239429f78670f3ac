// The source of WindowAttention's keys, for the kernels of attention/kernels/row_*.cuh.
#pragma once

#include <type_traits>

#include "ops/attention/cache_formats.hpp"
#include "ops/attention/kernels/row_block.cuh"
#include "ops/attention/window/op.hpp"

namespace samebits::window {

// A warp takes 16 keys of each tile. Each of its halves finds those of one tile, two tiles ahead.
template <class Shape>
class KeyLoader {
 public:
  static constexpr int kTiles = 1;

  __device__ __forceinline__ explicit KeyLoader(const attention::RowWork<Call>& work)
      : call_(work.call), list_(work.list), kv_head_(work.kv_head), end_(work.end()) {
    find_two_tiles(work.start());
  }

  [[nodiscard]] __device__ bool widens() const { return call_.is_fp8; }

  __device__ __forceinline__ void look_up(int tile_start) {
    const int first = is_second_ ? attention::kWarpKeys : 0;
    keys_ = Keys(attention::or_hole(found_.key), first);
    if constexpr (!Shape::kKeysAreValues) values_ = Keys(attention::or_hole(found_.value), first);
    listed_ = __ballot_sync(kAllLanes, found_.key != nullptr) >> first;
    if (is_second_) find_two_tiles(tile_start + attention::kTileKeys);
    is_second_ = !is_second_;
  }

  template <class Between>
  __device__ __forceinline__ void fetch(int tile_start, unsigned /*which*/, attention::Stage<Shape>& stage,
                                        ptx::Eviction eviction, const Between& between) const {
    const bool is_fp8 = call_.is_fp8_at(list_, tile_start);
    move<Shape::kHeadSize>(keys_, stage.k, is_fp8, eviction);
    if (coord_.lane == 0)
      reinterpret_cast<std::uint16_t*>(&stage.listed_keys)[coord_.warp] = static_cast<std::uint16_t>(listed_);
    between();
    if constexpr (!Shape::kKeysAreValues) move<Shape::kValueSize>(values_, stage.v, is_fp8, eviction);
  }

 private:
  static constexpr int kLanes = 8;
  using Keys = attention::WarpKeys<kLanes>;

  __device__ __forceinline__ void find_two_tiles(int start) {
    constexpr int kKeys = attention::kWarpKeys;
    const int place =
        start + coord_.lane / kKeys * attention::kTileKeys + coord_.warp * kKeys + coord_.lane % kKeys;
    found_ = place < end_ ? call_.find(list_, kv_head_, place) : attention::KeyAndValue{};
    if (found_.key == nullptr) return;
    call_.is_fp8_at(list_, place) ? prefetch<1, sizeof(attention::Fp8HeadTail)>() : prefetch<2, 0>();
  }

  template <int ValueBytes, int TailBytes>
  __device__ __forceinline__ void prefetch() const {
    attention::prefetch_key<ValueBytes * Shape::kHeadSize + TailBytes>(found_.key);
    if constexpr (!Shape::kKeysAreValues)
      attention::prefetch_key<ValueBytes * Shape::kValueSize + TailBytes>(found_.value);
  }

  template <int Size, class Tile>
  static __device__ __forceinline__ void move(const Keys& heads, Tile& tile, bool is_fp8,
                                              ptx::Eviction eviction) {
    constexpr int kTurns = Size / kVecSize / kLanes;
    if (!is_fp8) return heads.copy<0, Size / kVecSize>(tile, 0, eviction);
#pragma unroll
    for (int i = 0; i < Keys::kCount; ++i) {
      uint2 codes[kTurns];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn)
        codes[turn] = (reinterpret_cast<const uint2*>(heads.rows[i]) + Keys::lane())[turn * kLanes];
      const float scale = *reinterpret_cast<const float*>(heads.rows[i] + Size);
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn)
        *Keys::place(tile, i, turn * kLanes, Keys::lane()) =
            widen_fp8<typename Shape::Half>(codes[turn], scale);
    }
  }

  const Call& call_;
  Call::List list_;
  int kv_head_;
  int end_;
  attention::ThreadCoord<Shape> coord_;
  attention::KeyAndValue found_;
  bool is_second_ = false;

  // Of the latest tile.
  Keys keys_;
  Keys values_;
  unsigned listed_ = 0;
};

struct KeyLoaders {
  template <class Shape, class Body>
  static __device__ __forceinline__ void with_source(const Call& /*call*/, const Body& body) {
    body(std::type_identity<KeyLoader<Shape>>{});
  }
};

}  // namespace samebits::window
