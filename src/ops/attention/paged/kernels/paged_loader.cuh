// Copies tiles of one request's keys and values from their pages to shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/divisor.hpp"
#include "ops/attention/kernels/block.cuh"
#include "ops/attention/paged/op.hpp"
#include "ptx/async_copy.cuh"

namespace samebits::attention {

// Each warp copies a run of at most 16 keys, which lies in one page.
template <class Shape>
class PagedLoader {
 public:
  static constexpr int kTiles = kWarpSize;  // Each lane finds the page of one.

  // Positions from `end` on are never read.
  __device__ PagedLoader(const Call& call, Divisor page_size, const Request& request, int kv_head, int end)
      : cache_(call.cache),
        page_size_(page_size),
        pages_(call.kv_indices + request.first_page),
        kv_head_(kv_head),
        end_(end) {}

  __device__ __forceinline__ void look_up(int tile_start) {
    const int position = tile_start + coord_.lane * kTileKeys + coord_.warp * kWarpKeys;
    page_ = position < end_ ? pages_[page_size_.divide(position)] : 0;
  }

  template <class Between>
  __device__ __forceinline__ void fetch(int tile_start, unsigned which, Stage<Shape>& stage,
                                        ptx::Eviction eviction, const Between& between) const {
    const int position = tile_start + coord_.warp * kWarpKeys;
    const int offset = page_size_.remainder(position);
    const int page = __shfl_sync(kAllLanes, page_, static_cast<int>(which));
    const auto copy_run = [&](const Pages& pages, auto& tile, std::uint32_t missing) {
      if (!cache_.has_page(page)) {
        // The warp's rows are adjacent, and swizzling moves no chunk out of its row.
        uint4* run = tile.chunks[coord_.warp * kWarpKeys];
        const int chunks = coord_.lane == 0 ? kWarpKeys * Shape::kHeadChunks : 0;
#pragma unroll 1
        for (int i = 0; i < chunks; ++i) run[i] = {missing, missing, missing, missing};
        return;
      }
      const std::byte* source = pages.at(page, offset + key(0), kv_head_) + chunk() * kChunkBytes;
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy, source += kKeysInCopy * pages.token_bytes)
        ptx::copy_16_async(target(tile, copy), source, key(copy) < end_ - position ? kChunkBytes : 0,
                           eviction);
    };
    copy_run(cache_.k, stage.k,
             ~0U);  // NaN keys break exactly the rows that attend to a page outside the cache.
    between();
    copy_run(cache_.v, stage.v, 0);
  }

 private:
  static constexpr int kWarpKeys = kTileKeys / Shape::kWarps;
  static constexpr int kKeysInCopy = kWarpSize / Shape::kHeadChunks;
  static constexpr int kCopies = kWarpKeys / kKeysInCopy;
  static_assert(kWarpKeys == 8 || kWarpKeys == 16, "a warp's keys must be whole swizzle periods of one page");

  [[nodiscard]] __device__ int key(int copy) const {
    return copy * kKeysInCopy + coord_.lane / Shape::kHeadChunks;
  }
  [[nodiscard]] __device__ int chunk() const { return coord_.lane % Shape::kHeadChunks; }
  [[nodiscard]] __device__ uint4* target(SwizzledHeads<kTileKeys, Shape::kHeadChunks>& tile, int copy) const {
    return tile.at(coord_.warp * kWarpKeys, key(copy), chunk());
  }

  const Cache& cache_;
  Divisor page_size_;
  const int* pages_;
  int kv_head_;
  int end_;
  int page_ = 0;
  ThreadCoord<Shape> coord_;
};

}  // namespace samebits::attention
