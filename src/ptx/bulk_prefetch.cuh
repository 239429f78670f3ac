// Prefetches into L2 by the copy engine. Like those of prefetch.cuh, they are safe before
// wait_for_prior_kernels().
#pragma once

#include <cstdint>

#include "ptx/tma.cuh"

namespace samebits::ptx {

// For a box that will be loaded with the same hint.
__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, const BoxCorner& corner,
                                             Eviction eviction) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(&map),
      "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "l"(static_cast<std::uint64_t>(eviction))
      : "memory");
}

// `start` and `bytes` are multiples of 16.
__device__ __forceinline__ void prefetch_bytes(const void* start, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes) : "memory");
}

}  // namespace samebits::ptx
