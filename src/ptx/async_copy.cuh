// Per-thread copies from global to shared memory that bypass registers.
#pragma once

#include <cstdint>

#include "ptx/eviction.cuh"

namespace samebits::ptx {

__device__ __forceinline__ void copy_word_async(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(
                   static_cast<std::uint32_t>(__cvta_generic_to_shared(target))),
               "l"(source)
               : "memory");
}

// Reads the first `bytes` of 16, and writes zeros for the rest.
__device__ __forceinline__ void copy_16_async(void* target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   static_cast<std::uint32_t>(__cvta_generic_to_shared(target))),
               "l"(source), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void copy_16_async(void* target, const void* source, int bytes,
                                              Eviction eviction) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                   static_cast<std::uint32_t>(__cvta_generic_to_shared(target))),
               "l"(source), "r"(bytes), "l"(static_cast<std::uint64_t>(eviction))
               : "memory");
}

// Closes a group, which may be empty.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once all groups but the latest `Pending` have landed.
template <int Pending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

__device__ __forceinline__ void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace samebits::ptx
