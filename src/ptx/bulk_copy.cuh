// Copies of plain byte ranges by the tensor memory accelerator. One thread issues each.
#pragma once

#include <cstdint>

#include "ptx/tma.cuh"

namespace samebits::ptx {

// Both addresses and `bytes` are multiples of 16.
__device__ __forceinline__ void load_bytes(void* target, const void* source, std::uint32_t bytes,
                                           Barrier& landed, Eviction eviction = Eviction::normal) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
      "%4;" ::"r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(target))),
      "l"(source), "r"(bytes), "r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(&landed))),
      "l"(static_cast<std::uint64_t>(eviction))
      : "memory");
}

// The other way. It joins the group that commit_stores() closes.
__device__ __forceinline__ void store_bytes(void* target, const void* source, std::uint32_t bytes) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared, target, source, bytes);
}

// Returns once this thread's committed stores can be read.
__device__ __forceinline__ void wait_for_stores() {
  cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
}

// Orders ordinary accesses and the copy engine's, in global and shared memory alike.
__device__ __forceinline__ void order_with_copies() { asm volatile("fence.proxy.async;" ::: "memory"); }

}  // namespace samebits::ptx
