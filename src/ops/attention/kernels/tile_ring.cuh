// The ring of stages through which tiles of keys and values reach the warps that multiply them.
#pragma once

#include "ops/attention/kernels/block.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/stage_ring.cuh"

namespace samebits::attention {

// For the whole block, which must then pass a barrier.
template <class Shape>
__device__ __forceinline__ void init_ring(BlockMemory<Shape>& memory) {
  if (threadIdx.x >= Shape::kMaxStages) return;
  // Each thread arrives once its copies land, and the first of each warp once more for its ordinary stores.
  memory.barriers[threadIdx.x].keys.init(Shape::kThreads + Shape::kWarps);
  memory.barriers[threadIdx.x].values.init(Shape::kThreads + Shape::kWarps);
  memory.barriers[threadIdx.x].empty.init(Shape::kThreads);
}

// Where keys are split, they would push the segments' sums out of L2 before those are merged.
constexpr ptx::Eviction eviction_of_keys(bool split) {
  return split ? ptx::Eviction::first : ptx::Eviction::normal;
}

// The filling side, for the tiles from `start` to `end`. A Source finds kTiles tiles at a time, with
// look_up(tile_start), as that load queues behind the copies. Then fetch(tile_start, which, stage, eviction,
// between) copies the keys of one, calls between(), and copies its values. Only a warp's first lane may store
// otherwise, unless widens(). With kWidensLater, what it fetched is ready only after widen(stage, between).
template <class Shape, class Source>
class TileProducer {
 public:
  __device__ TileProducer(BlockMemory<Shape>& memory, int stages, const Source& source, int start, int end,
                          ptx::Eviction eviction)
      : memory_(memory), stages_(stages), source_(source), eviction_(eviction), tile_(start), end_(end) {
    source_.look_up(start);
  }

  // Copies that the thread has started before this call land with the keys.
  __device__ __forceinline__ void fill_next() {
    if (tile_ >= end_) return;
    StageBarriers& barriers = memory_.barriers[at_.index];
    // Where the same threads multiply, the barrier of pop() has freed the stage.
    if constexpr (Shape::kHasLoaders) barriers.empty.wait(at_.lap ^ 1);
    if constexpr (kWidensLater) {
      source_.fetch(tile_, which_, memory_.stages[at_.index], eviction_, [] {});
      ptx::commit_copies();
      ++waiting_;
    } else {
      source_.fetch(tile_, which_, memory_.stages[at_.index], eviction_, [&] { publish(barriers.keys); });
      publish(barriers.values);
    }
    at_.advance(stages_);
    tile_ += kTileKeys;
    which_ = (which_ + 1) % Source::kTiles;
    if (which_ == 0) source_.look_up(tile_);
  }

  // Of the tiles that wait for it, the first.
  __device__ __forceinline__ void widen_next() {
    if constexpr (kWidensLater) {
      --waiting_;
      if (waiting_ == 0) ptx::wait_for_copy_groups<0>();
      if (waiting_ == 1) ptx::wait_for_copy_groups<1>();
      ptx::wait_for_copy_groups<2>();
      __syncwarp();
      StageBarriers& barriers = memory_.barriers[widening_.index];
      source_.widen(memory_.stages[widening_.index], [&] { publish(barriers.keys); });
      publish(barriers.values);
      widening_.advance(stages_);
    }
  }

  // Starts so many tiles beside the kernel before. One that it may still write, past `settled`, or that has
  // no stage yet, only goes to L2.
  __device__ __forceinline__ void start_early(int tiles, int settled) {
    int filled = 0;
#pragma unroll 1
    for (; filled < min(tiles, stages_) && tile_ + kTileKeys <= settled; ++filled) fill_next();
#pragma unroll 1
    for (int i = 0; filled + i < tiles; ++i) prefetch(i);
  }
  __device__ __forceinline__ void prefetch(int i) { source_.prefetch(tile_ + i * kTileKeys, which_ + i); }

  __device__ __forceinline__ void fill_all() {
    if constexpr (kWidensLater) {
      // One stage is left to the threads that multiply.
      while (tile_ < end_ || waiting_ > 0)
        tile_ < end_&& waiting_ < max(stages_ - 1, 1) ? fill_next() : widen_next();
    } else {
      while (tile_ < end_) fill_next();
    }
    ptx::allow_next_kernel();  // Unless the block has done so before.
    ptx::wait_for_all_copies();
  }

 private:
  static constexpr bool kWidensLater = requires { requires Source::kWidensLater; };

  __device__ __forceinline__ void publish(ptx::Barrier& landed) const {
    if (source_.widens()) {
      if (!kWidensLater) ptx::wait_for_all_copies();
      landed.arrive();
    } else {
      landed.arrive_after_copies();
    }
    if (threadIdx.x % kWarpSize == 0) landed.arrive();
  }

  BlockMemory<Shape>& memory_;
  int stages_;
  Source source_;
  ptx::Eviction eviction_;
  ptx::Stage at_;
  int tile_;
  int end_;
  unsigned which_ = 0;
  int waiting_ = 0;
  ptx::Stage widening_;
};

// The emptying side. All multiplying threads call each member together.
template <class Shape>
class TileQueue {
 public:
  __device__ TileQueue(BlockMemory<Shape>& memory, int stages) : memory_(memory), stages_(stages) {}

  // Once its keys have landed.
  __device__ __forceinline__ Stage<Shape>& front() const {
    memory_.barriers[at_.index].keys.wait(at_.lap);
    return memory_.stages[at_.index];
  }

  __device__ __forceinline__ void await_values() const { memory_.barriers[at_.index].values.wait(at_.lap); }

  // After await_values().
  __device__ __forceinline__ void pop() {
    // An arrival alone could overtake an ldmatrix, which would then read the refill.
    Shape::sync();
    // One thread could arrive for all, but racecheck would credit only that one.
    if constexpr (Shape::kHasLoaders) memory_.barriers[at_.index].empty.arrive();
    at_.advance(stages_);
  }

 private:
  BlockMemory<Shape>& memory_;
  int stages_;
  ptx::Stage at_;
};

}  // namespace samebits::attention
