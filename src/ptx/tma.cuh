// Box copies by the tensor memory accelerator. One thread issues each.
#pragma once

#include <cuda.h>
#include <cuda/ptx>

#include <cstdint>

#include "ptx/barrier.cuh"
#include "ptx/eviction.cuh"
#include "ptx/prefetch.cuh"

namespace samebits::ptx {

using BoxCorner = std::int32_t[3];

// True in one lane of a converged warp. Unlike a lane test, it lets the compiler use uniform registers.
__device__ __forceinline__ bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
  return elected != 0;
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// cuda::ptx has no overload of these two that takes the hint.
__device__ __forceinline__ void load_box(void* target, const CUtensorMap& map, const BoxCorner& corner,
                                         Barrier& landed, Eviction eviction = Eviction::normal) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, "
      "{%2, %3, %4}], [%5], %6;" ::"r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(target))),
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]),
      "r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(&landed))),
      "l"(static_cast<std::uint64_t>(eviction))
      : "memory");
}

// To the same place and barrier in each block of the cluster whose rank has its bit in `blocks`.
__device__ __forceinline__ void multicast_box(void* target, const CUtensorMap& map, const BoxCorner& corner,
                                              Barrier& landed, std::uint16_t blocks, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::"
      "cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
          static_cast<std::uint32_t>(__cvta_generic_to_shared(target))),
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]),
      "r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(&landed))), "h"(blocks),
      "l"(static_cast<std::uint64_t>(eviction))
      : "memory");
}

// L2 is coherent, so this is safe even while an earlier kernel still writes the memory.
__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, const BoxCorner& corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(corner[0]),
               "r"(corner[1]), "r"(corner[2])
               : "memory");
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, const BoxCorner& corner,
                                          const void* source) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &map, corner, source);
}

__device__ __forceinline__ void commit_stores() { cuda::ptx::cp_async_bulk_commit_group(); }

// Returns once this thread's committed stores have read their shared memory.
__device__ __forceinline__ void wait_for_store_reads() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
}

// Four 8x8 matrices of 16-bit values from accumulator layout; lane 8i + r gives the address of matrix i's row
// r.
__device__ __forceinline__ void store_matrices(void* row, const std::uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   static_cast<std::uint32_t>(__cvta_generic_to_shared(row))),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

}  // namespace samebits::ptx
