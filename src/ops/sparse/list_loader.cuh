// Copies tiles of a list's keys and values from their slots to shared memory.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "ops/attention/block.cuh"
#include "ops/sparse/call.hpp"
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

// Each warp copies the 16 keys that it scores, so only it needs to know their holes.
template <class Shape, class List>
class ListLoader {
 public:
  static constexpr int kWarpKeys = Shape::kSliceKeys;
  static_assert(kWarpKeys == 16 && Shape::kTeams == 1);

  // Places from `end` on are holes, and are never read.
  __device__ ListLoader(const Queries& queries, const List& list, int kv_head, int end)
      : queries_(queries), list_(list), kv_head_(kv_head), end_(end) {}

  // The slot of this lane's key. Apart from fetch(), so that the list can be read a tile ahead.
  [[nodiscard]] __device__ __forceinline__ int locate(int tile_start) const {
    const int place = tile_start + seat_.warp * kWarpKeys + seat_.lane % kWarpKeys;
    return place < end_ ? list_.slot_at(place) : -1;
  }

  // Returns a bit for each of the warp's keys that is no hole. Holes become zeros.
  __device__ __forceinline__ unsigned fetch(int tile_start, int slot, attention::Stage<Shape>& stage) const {
    if (tile_start >= end_) return 0;
    const attention::Cache& cache = queries_.cache;
    const bool present = cache.has_slot(slot);
    const unsigned keys = __ballot_sync(attention::kAllLanes, present) & 0xFFFF;
    // The first half of the warp finds the keys, and the second the values.
    const int source = present ? slot : 0;
    const std::byte* own = seat_.lane < kWarpKeys ? queries_.head_at(cache.k, source, kv_head_)
                                                  : queries_.head_at(cache.v, source, kv_head_);
    const int chunk = seat_.lane % Shape::kHeadChunks;
#pragma unroll
    for (int first = 0; first < kWarpKeys; first += attention::kWarpSize / Shape::kHeadChunks) {
      const int key = first + seat_.lane / Shape::kHeadChunks;
      const int bytes = (keys >> key & 1) != 0 ? attention::kChunkBytes : 0;
      const auto copy = [&](auto& tile, int lane) {
        const auto head = __shfl_sync(attention::kAllLanes, reinterpret_cast<std::uintptr_t>(own), lane);
        ptx::copy_16_async(tile.at(seat_.warp * kWarpKeys, key, chunk),
                           std::bit_cast<const std::byte*>(head) + chunk * attention::kChunkBytes, bytes);
      };
      copy(stage.k, key);
      copy(stage.v, kWarpKeys + key);
    }
    return keys;
  }

 private:
  const Queries& queries_;
  List list_;
  int kv_head_;
  int end_;
  attention::Seat<Shape> seat_;
};

}  // namespace samebits::sparse
