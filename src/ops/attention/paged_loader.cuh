// Copies tiles of one request's keys and values from their pages to shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/attention/block.cuh"
#include "ops/attention/call.hpp"
#include "ptx/async_copy.cuh"

namespace samebits::attention {

// Each warp copies a run of at most 16 keys, which lies in one page.
template <class Shape>
class PagedLoader {
 public:
  struct Place {
    int page;
    int offset;
  };

  // Positions from `end` on are never read.
  __device__ PagedLoader(const Call& call, const Request& request, int kv_head, int end)
      : cache_(call.cache), pages_(call.kv_indices + request.first_page), kv_head_(kv_head), end_(end) {}

  [[nodiscard]] __device__ __forceinline__ Place locate(int tile_start) const {
    const unsigned position = tile_start + seat_.warp * kWarpKeys;
    const unsigned page_size = cache_.page_size;
    return {static_cast<int>(position) < end_ ? pages_[position / page_size] : 0,
            static_cast<int>(position % page_size)};
  }

  __device__ __forceinline__ void fetch(int tile_start, Place place, Stage<Shape>& stage) const {
    if (!cache_.has_page(place.page)) {
      // NaN keys break exactly the rows that attend to this page.
#pragma unroll 1
      for (int copy = 0; copy < kCopies; ++copy) {
        *target(stage.k, copy) = {~0U, ~0U, ~0U, ~0U};
        *target(stage.v, copy) = {};
      }
      return;
    }
    const int live_keys = end_ - tile_start - seat_.warp * kWarpKeys;
    const std::byte* k = cache_.k.at(place.page, place.offset + key(0), kv_head_) + chunk() * kChunkBytes;
    const std::byte* v = cache_.v.at(place.page, place.offset + key(0), kv_head_) + chunk() * kChunkBytes;
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      const int bytes = key(copy) < live_keys ? kChunkBytes : 0;
      ptx::copy_16_async(target(stage.k, copy), k, bytes);
      ptx::copy_16_async(target(stage.v, copy), v, bytes);
      k += kKeysInCopy * cache_.k.token_bytes;
      v += kKeysInCopy * cache_.v.token_bytes;
    }
  }

 private:
  static constexpr int kWarpKeys = kTileKeys / Shape::kWarps;
  static constexpr int kKeysInCopy = kWarpSize / Shape::kHeadChunks;
  static constexpr int kCopies = kWarpKeys / kKeysInCopy;
  static_assert(kWarpKeys == 8 || kWarpKeys == 16, "a warp's keys must be whole swizzle periods of one page");

  [[nodiscard]] __device__ int key(int copy) const {
    return copy * kKeysInCopy + seat_.lane / Shape::kHeadChunks;
  }
  [[nodiscard]] __device__ int chunk() const { return seat_.lane % Shape::kHeadChunks; }
  [[nodiscard]] __device__ uint4* target(SwizzledHeads<kTileKeys, Shape::kHeadChunks>& tile, int copy) const {
    return tile.at(seat_.warp * kWarpKeys, key(copy), chunk());
  }

  const Cache& cache_;
  const int* pages_;
  int kv_head_;
  int end_;
  Seat<Shape> seat_;
};

}  // namespace samebits::attention
