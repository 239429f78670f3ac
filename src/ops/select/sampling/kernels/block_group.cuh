// The blocks that share a row, and how their threads combine values.
#pragma once

#include <cstring>

#include "ops/rowwise/kernels/vec8.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cluster.cuh"

namespace samebits::sampling {

// More would spill registers, and repeat the work on a row's scalars more often.
inline constexpr int kWarps = 16;
inline constexpr int kThreads = kWarps * kWarpLanes;
inline constexpr int kMaxBlocks = 8;  // The largest cluster that needs no opting in.

struct BlockGroupMemory {
  struct Slot {
    float4 quads[2];
  };

  Slot of_warps[kWarps];
  // Two inboxes are enough: nobody sends round r + 2 before all have sent r + 1, and so have read r.
  Slot inboxes[2][kMaxBlocks];
  Slot result;
  ptx::Barrier landed[2];
};

// One block, or a cluster. Values travel as asynchronous stores, because a cluster's barrier would empty L1,
// which holds the row.
template <bool Clustered>
class BlockGroup {
 public:
  // `blocks` is the cluster's size, a power of two.
  __device__ __forceinline__ BlockGroup(BlockGroupMemory& memory, int blocks)
      : memory_(memory), blocks_(blocks), block_(static_cast<int>(blockIdx.x) & (blocks - 1)) {
    if constexpr (Clustered) {
      if (threadIdx.x == 0) {
        for (ptx::Barrier& barrier : memory.landed) barrier.init(1);
        ptx::publish_barriers();
      }
      __syncwarp();
      ptx::cluster_arrive();
      ptx::cluster_wait();
    }
  }

  [[nodiscard]] __device__ __forceinline__ int blocks() const { return Clustered ? blocks_ : 1; }
  [[nodiscard]] __device__ __forceinline__ int block() const { return Clustered ? block_ : 0; }
  // For the first block, once the others have no more to do.
  __device__ __forceinline__ void go_on_alone() { blocks_ = 1; }

  __device__ __forceinline__ void sync() const {
    if constexpr (Clustered) {
      if (blocks_ > 1) return ptx::sync_cluster();
    }
    __syncthreads();
  }

  template <class T>
  [[nodiscard]] __device__ __forceinline__ T& in_block(T& shared, int block) const {
    if constexpr (Clustered) {
      if (blocks_ > 1) return *ptx::in_cluster_block(&shared, block);
    }
    return shared;
  }

  // Gives every thread the combination of all threads' values. T has an identity T::none(), and a function
  // across_warp(T). Every block waits for all that is sent to it, so none ends while it is a target.
  template <class T>
  __device__ __forceinline__ T combine(T mine) {
    mine = across_warp(mine);
    if (threadIdx.x % kWarpLanes == 0) memory_.of_warps[threadIdx.x / kWarpLanes] = packed(mine);
    __syncthreads();
    if (threadIdx.x < kWarpLanes) {
      T all = across_warp(threadIdx.x < kWarps ? unpacked<T>(memory_.of_warps[threadIdx.x]) : T::none());
      if constexpr (Clustered) {
        if (blocks_ > 1) all = across_warp(exchange(all));
      }
      if (threadIdx.x == 0) memory_.result = packed(all);
    }
    ++round_;
    __syncthreads();
    return unpacked<T>(memory_.result);
  }

  // One block's part of the last combine(), in a group of several.
  template <class T>
  [[nodiscard]] __device__ __forceinline__ T part_of(int block) const {
    return unpacked<T>(memory_.inboxes[(round_ - 1) & 1][block]);
  }

 private:
  using Slot = BlockGroupMemory::Slot;

  template <class T>
  static __device__ __forceinline__ Slot packed(const T& value) {
    static_assert(sizeof(T) <= sizeof(Slot), "a combined value must fit in a slot");
    Slot slot{};
    std::memcpy(&slot, &value, sizeof(T));
    return slot;
  }
  template <class T>
  static __device__ __forceinline__ T unpacked(Slot slot) {
    T value;
    std::memcpy(&value, &slot, sizeof(T));
    return value;
  }

  // For the first warp. Lane b gets block b's value.
  template <class T>
  __device__ __forceinline__ T exchange(const T& mine) {
    constexpr int kQuads = ceil_div(sizeof(T), sizeof(float4));
    const int lane = static_cast<int>(threadIdx.x);
    Slot* inbox = memory_.inboxes[round_ & 1];
    ptx::Barrier& landed = memory_.landed[round_ & 1];
    if (lane == 0) landed.arrive_expecting(blocks_ * kQuads * sizeof(float4));
    if (lane < blocks_) {
      const Slot slot = packed(mine);
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        ptx::send_to_block(ptx::cluster_address(&inbox[block_].quads[i], lane), slot.quads[i],
                           ptx::cluster_address(&landed, lane));
      }
    }
    landed.wait(round_ >> 1 & 1);
    return lane < blocks_ ? unpacked<T>(inbox[lane]) : T::none();
  }

  BlockGroupMemory& memory_;
  int blocks_;
  int block_;
  int round_ = 0;
};

}  // namespace samebits::sampling
