// Groups of a thread's asynchronous copies, which let a pipeline wait for its oldest stage alone.
#pragma once

#include <cstdint>

namespace samebits::ptx {

// Reads the first `bytes` of 16, and writes zeros for the rest.
__device__ __forceinline__ void copy_chunk_async(void* target, const void* source, int bytes) {
  const auto address = static_cast<std::uint32_t>(__cvta_generic_to_shared(target));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(bytes)
               : "memory");
}

// Closes a group, which may be empty.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once all groups but the latest `Pending` have landed.
template <int Pending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace samebits::ptx
