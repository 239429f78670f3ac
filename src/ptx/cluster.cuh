// A block's place in its cluster. Unlike CUDA's own functions, these are declared for every target, so a
// template may name them in a branch that only Hopper's files instantiate.
#pragma once

#include <cstdint>

namespace samebits::ptx {

__device__ __forceinline__ unsigned cluster_index() {
  unsigned index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ unsigned cluster_blocks() {
  unsigned blocks;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  return blocks;
}

__device__ __forceinline__ unsigned rank_in_cluster() {
  unsigned rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The counterpart of `shared` in the cluster's block `rank`, for ordinary loads and stores.
template <class T>
__device__ __forceinline__ T* in_cluster_block(T* shared, unsigned rank) {
  T* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(shared), "r"(rank));
  return mapped;
}

// Every thread of the cluster then sees the writes of all the others.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

}  // namespace samebits::ptx
