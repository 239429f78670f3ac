// Copies tiles of a list's keys and values from their slots to shared memory.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "ops/attention/kernels/block.cuh"
#include "ops/attention/sparse/op.hpp"
#include "ptx/async_copy.cuh"

namespace samebits::sparse {

// A list that holds slots. Any list has this call and a constructor like it.
class ResolvedList {
 public:
  struct Table {};

  __device__ ResolvedList(const Queries& queries, const Table& /*table*/, int row)
      : slots_(queries.slots.row<const int>(row)) {}

  [[nodiscard]] __device__ __forceinline__ int slot_at(int place) const { return slots_[place]; }

 private:
  const int* slots_;
};

// The places of a list that one block takes: from `lead` to `end`, and then from `start` to `lead`.
struct KeyRange {
  int start;
  int lead;
  int end;

  // The tile that comes when `tile` would in ascending order.
  [[nodiscard]] __device__ __forceinline__ int in_turn_of(int tile) const {
    const int place = tile + (lead - start);
    return place < end ? place : place - round_up(end - start, attention::kTileKeys);
  }
};

// Each warp copies 16 keys, and notes which of them are holes.
template <class Shape, class List>
class ListLoader {
 public:
  static constexpr int kTiles = 8;
  static constexpr int kWarpKeys = Shape::kSliceKeys;
  static_assert(kWarpKeys == 16 && Shape::kWarpRows == 1);

  // Places from the end on are holes, and are never read.
  __device__ ListLoader(const Queries& queries, const List& list, int kv_head, const KeyRange& range)
      : queries_(queries), list_(list), kv_head_(kv_head), range_(range) {}

  __device__ __forceinline__ void look_up(int tile_start) {
    const int first = range_.in_turn_of(tile_start + coord_.lane / kTileLanes * attention::kTileKeys) +
                      coord_.warp * kWarpKeys + coord_.lane % kTileLanes * kLaneKeys;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) slots_[i] = first + i < range_.end ? list_.slot_at(first + i) : -1;
  }

  // Holes become zeros.
  template <class Between>
  __device__ __forceinline__ void fetch(int /*tile_start*/, unsigned which, attention::Stage<Shape>& stage,
                                        ptx::Eviction eviction, const Between& between) const {
    const int slot = slot_of(which, coord_.lane % kWarpKeys);
    const attention::Cache& cache = queries_.cache;
    const bool present = cache.has_slot(slot);
    const unsigned keys = __ballot_sync(attention::kAllLanes, present) & 0xFFFF;
    // The first half of the warp finds the keys, and the second the values.
    const int source = present ? slot : 0;
    const std::byte* own = coord_.lane < kWarpKeys ? queries_.head_at(cache.k, source, kv_head_)
                                                   : queries_.head_at(cache.v, source, kv_head_);
    const int chunk = coord_.lane % Shape::kHeadChunks;
    const auto copy_heads = [&](auto& tile, int first_lane) {
#pragma unroll
      for (int first = 0; first < kWarpKeys; first += attention::kWarpSize / Shape::kHeadChunks) {
        const int key = first + coord_.lane / Shape::kHeadChunks;
        const auto head =
            __shfl_sync(attention::kAllLanes, reinterpret_cast<std::uintptr_t>(own), first_lane + key);
        ptx::copy_16_async(tile.at(coord_.warp * kWarpKeys, key, chunk),
                           std::bit_cast<const std::byte*>(head) + chunk * attention::kChunkBytes,
                           (keys >> key & 1) != 0 ? attention::kChunkBytes : 0, eviction);
      }
    };
    copy_heads(stage.k, 0);
    if (coord_.lane == 0) reinterpret_cast<std::uint16_t*>(&stage.listed_keys)[coord_.warp] = keys;
    between();
    copy_heads(stage.v, kWarpKeys);
  }

 private:
  static constexpr int kTileLanes = attention::kWarpSize / kTiles;  // That hold the slots of one tile.
  static constexpr int kLaneKeys = kWarpKeys / kTileLanes;

  [[nodiscard]] __device__ __forceinline__ int slot_of(unsigned which, int key) const {
    int slot = 0;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      const int held = __shfl_sync(attention::kAllLanes, slots_[i],
                                   static_cast<int>(which) * kTileLanes + key / kLaneKeys);
      if (key % kLaneKeys == i) slot = held;
    }
    return slot;
  }

  const Queries& queries_;
  List list_;
  int kv_head_;
  KeyRange range_;
  int slots_[kLaneKeys] = {};
  attention::ThreadCoord<Shape> coord_;
};

}  // namespace samebits::sparse
