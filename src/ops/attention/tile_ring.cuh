// The ring of stages through which tiles of keys and values reach the warps that multiply them.
#pragma once

#include "ops/attention/block.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/stage_ring.cuh"

namespace samebits::attention {

// For the whole block, which must then pass a barrier.
template <class Shape>
__device__ __forceinline__ void init_ring(BlockMemory<Shape>& memory) {
  if (threadIdx.x >= Shape::kStages) return;
  // Each thread arrives once its copies land, and each warp once for its ordinary stores.
  memory.barriers[threadIdx.x].full.init(Shape::kThreads + Shape::kWarps);
  memory.barriers[threadIdx.x].empty.init(1);
}

// The filling side, for the tiles from `start` to `end`. A Source has locate(tile_start), which starts the
// loads that say where a tile lies, and fetch(tile_start, place, stage).
template <class Shape, class Source>
class TileFeed {
 public:
  __device__ TileFeed(BlockMemory<Shape>& memory, const Source& source, int start, int end)
      : memory_(memory),
        source_(source),
        tile_(start),
        end_(end),
        place_(source.locate(start)),
        next_place_(source.locate(start + kTileKeys)) {}

  // Copies that the thread has started before this call land with the tile.
  __device__ __forceinline__ void fill_next() {
    if (tile_ >= end_) return;
    ptx::StageBarriers& barriers = memory_.barriers[at_.index];
    barriers.empty.wait(at_.lap ^ 1);
    source_.fetch(tile_, place_, memory_.stages[at_.index]);
    barriers.full.arrive_after_copies();
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) barriers.full.arrive();
    at_.advance(Shape::kStages);
    tile_ += kTileKeys;
    place_ = next_place_;
    next_place_ = source_.locate(tile_ + kTileKeys);
  }

  __device__ __forceinline__ void fill_all() {
    while (tile_ < end_) fill_next();
    ptx::wait_for_all_copies();
  }

 private:
  BlockMemory<Shape>& memory_;
  Source source_;
  ptx::Stage at_;
  int tile_;
  int end_;
  typename Source::Place place_;
  typename Source::Place next_place_;
};

// The emptying side. All multiplying threads call each member together.
template <class Shape>
class TileQueue {
 public:
  __device__ explicit TileQueue(BlockMemory<Shape>& memory) : memory_(memory) {}

  __device__ __forceinline__ Stage<Shape>& front() const {
    memory_.barriers[at_.index].full.wait(at_.lap);
    return memory_.stages[at_.index];
  }

  __device__ __forceinline__ void pop() {
    // An arrival alone could overtake an ldmatrix, which would then read the refill.
    Shape::sync();
    if (threadIdx.x == 0) memory_.barriers[at_.index].empty.arrive();
    at_.advance(Shape::kStages);
  }

 private:
  BlockMemory<Shape>& memory_;
  ptx::Stage at_;
};

}  // namespace samebits::attention
